//! A client's socket, which its requests can ask whether the client has hung up.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::either::Either;

use crate::auth::Socket;

/// One clone reads the socket and another writes it. It is shared, and not duplicated, because a second file descriptor
/// would halve the connections that a node can have.
#[derive(Clone)]
pub(super) struct SharedSocket(Arc<Mutex<Socket>>);

/// Asks a socket whether its client has hung up, and does not keep that socket open.
pub(super) struct HangUpDetector(Weak<Mutex<Socket>>);

impl SharedSocket {
    pub fn new(socket: Socket) -> Self {
        Self(Arc::new(Mutex::new(socket)))
    }

    pub fn hang_up_detector(&self) -> HangUpDetector {
        HangUpDetector(Arc::downgrade(&self.0))
    }
}

impl HangUpDetector {
    /// Whether the kernel has received the end of the connection or its reset, even behind bytes that are still unread.
    /// The runtime is not asked, because after a pause of the process it knows only what was true before.
    pub fn has_hung_up(&self) -> bool {
        let Some(socket) = self.0.upgrade() else { return true };
        let socket = socket.lock();
        let tcp = match &*socket {
            Either::Left(tcp) => tcp,
            Either::Right(tls) => tls.get_ref().0,
        };
        // A reset and an error are reported without being asked for. If the poll itself fails, the client is taken to
        // be gone, since a refused request is sent again.
        let mut polled = [PollFd::new(tcp, PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut polled, Some(&Timespec::default()))) != Ok(0)
    }
}

impl AsyncRead for SharedSocket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(context, buffer)
    }
}

impl AsyncWrite for SharedSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.lock().is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Shutdown, TcpStream};

    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_hang_up_is_seen_behind_unread_bytes_and_without_the_runtime() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut socket = SharedSocket::new(Either::Left(listener.accept().await.unwrap().0));
        let detector = socket.hang_up_detector();
        client.write_all(b"ab").unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), b'a');
        assert!(!detector.has_hung_up(), "an unread byte is no hang-up");

        client.shutdown(Shutdown::Write).unwrap();
        // The runtime's only thread is kept busy here, so it cannot notice anything.
        while !detector.has_hung_up() {
            std::thread::yield_now();
        }
        assert_eq!(socket.read_u8().await.unwrap(), b'b');
    }
}

//! Serves one client's connection, from its login to its close. Responses go out in the order of the requests.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use siltlog_segment::Rope;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_util::either::Either;

use super::client::Client;
use super::context::Reply;
use super::login;
use super::requests::{self, PendingReply, UnstartedRequests};
use super::server::KafkaServer;
use super::socket::SharedSocket;
use crate::auth::LOGIN_TIMEOUT;
use crate::stall;

/// Responses that are ready together go out in one write, up to about this size.
const COALESCE_BYTES: usize = 64 << 10;
/// kafka-python discards a response that it reads together with the close, and sends the records again. So a producer
/// gets this long to read its last response before the connection is closed.
const LAST_READ_DELAY: Duration = Duration::from_millis(500);
/// How long a connection that has closed its own end waits for the client to close the other.
const LINGER_TIMEOUT: Duration = Duration::from_millis(500);

/// Runs the TLS handshake if the node has TLS, and then serves the connection until it closes.
pub(super) async fn serve(server: Arc<KafkaServer>, socket: TcpStream, peer: SocketAddr) {
    let Ok(local) = socket.local_addr() else { return };
    let client = Arc::new(Client::new(server.clone(), local, peer));
    let deadline = Instant::now() + LOGIN_TIMEOUT;
    let socket = SharedSocket::new(match &server.frontend.tls {
        None => Either::Left(socket),
        Some(tls) => match before_login(&client, deadline, tls.accept(socket)).await {
            Ok(Some(stream)) => Either::Right(stream),
            Ok(None) => return,
            Err(error) => return log_error(peer, &error),
        },
    });
    client.hang_up_detector.get_or_init(|| socket.hang_up_detector());
    serve_stream(&client, socket.clone(), socket, deadline).await;
}

/// Runs the TLS handshake or the login, which must end by `deadline`. Returns `None` if the node begins to stop
/// meanwhile.
async fn before_login<T>(
    client: &Client,
    deadline: Instant,
    step: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<Option<T>> {
    let timed_out = |_| anyhow!("it did not get through TLS and its login in {} s", LOGIN_TIMEOUT.as_secs());
    timeout_at(deadline, client.closing.run_until_cancelled(step)).await.map_err(timed_out)?.transpose()
}

/// Logs the client in, serves its requests, and closes the connection in step with the node's shutdown.
pub(super) async fn serve_stream(
    client: &Arc<Client>,
    input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    login_deadline: Instant,
) {
    let mut input = BufReader::with_capacity(16 << 10, input);
    let (answering, open) = client.node().shutdown.register_connection();
    let producer = client.node().track_producer_connection();
    let is_logged_in = log_in_if_needed(client, &mut input, &mut output, login_deadline).await;
    {
        let (sender, requests) = mpsc::unbounded_channel();
        let reading = async {
            if is_logged_in {
                requests::read(client, &mut input, sender, &producer).await;
            }
            // The rest is read and discarded. Closing with unread bytes would reset the connection, and the client
            // could lose its last responses.
            let _ = tokio::io::copy(&mut input, &mut tokio::io::sink()).await;
        };
        let serving = async {
            if is_logged_in {
                serve_requests(client, requests, &mut output).await;
            }
            drop(answering);
            // A producer without acks is not kept connected until the shutdown's next step. It never sends a batch
            // again, so all that it sent meanwhile would be lost.
            if !client.produces_without_acks.load(Relaxed) {
                client.node().shutdown.may_close_connection().await;
            }
        };
        let mut reading = std::pin::pin!(reading.fuse());
        tokio::select! {
            biased;
            () = (&mut reading).then(|()| std::future::pending()) => {}
            () = serving => {}
        }
        // A stopping node waits for the client to close its end only if that client has Produce requests to send again.
        let _open = producer.has_unanswered().then_some(open);
        let lingering = async {
            if output.shutdown().await.is_ok() && !reading.is_terminated() {
                reading.await;
            }
        };
        let _ = tokio::time::timeout(LINGER_TIMEOUT, lingering).await;
    }
    producer.close();
}

/// Returns whether the client may send requests, which on a node without logins it always may.
async fn log_in_if_needed(
    client: &Arc<Client>,
    input: &mut (impl AsyncRead + Unpin),
    output: &mut (impl AsyncWrite + Unpin),
    deadline: Instant,
) -> bool {
    if !client.server.frontend.authenticator.needs_login() {
        return true;
    }
    let outcome = before_login(client, deadline, Box::pin(login::log_in(client, input, output))).await;
    matches!(outcome.inspect_err(|error| log_error(client.peer, error)), Ok(Some(true)))
}

/// Ends when every request that was started has its answer, and the client has had time to read that.
async fn serve_requests(client: &Arc<Client>, requests: UnstartedRequests, output: &mut (impl AsyncWrite + Unpin)) {
    let ((replies, queue), closing, mut is_interrupted) = (mpsc::unbounded_channel(), &client.closing, false);
    let starting = async {
        let outcome = tokio::select! {
            biased;
            () = closing.cancelled() => {
                is_interrupted = true;
                Ok(())
            }
            () = client.server.frontend.authenticator.revoked(client.principal()) => Err(anyhow!("its user has been deleted")),
            outcome = requests::start(client, requests, replies) => outcome,
        };
        closing.cancel();
        outcome
    };
    let answering = write_replies(output, queue).inspect(|_| closing.cancel());
    let (started, answered) = tokio::join!(biased; starting, answering);
    match started.and(answered) {
        Ok(()) if is_interrupted && client.produces_with_acks.load(Relaxed) => {
            tokio::time::sleep(LAST_READ_DELAY).await
        }
        Ok(()) => {}
        Err(error) => log_error(client.peer, &error),
    }
}

/// An I/O error only means that the client has gone, so it is not worth a warning.
fn log_error(peer: SocketAddr, error: &anyhow::Error) {
    match error.downcast_ref::<std::io::Error>() {
        Some(error) => tracing::debug!("lost the Kafka connection from {peer}: {error}"),
        None => tracing::warn!("closed the Kafka connection from {peer}: {error:#}"),
    }
}

/// Awaits the replies in order and writes them. Ends when the queue does, or with the first reply that fails.
async fn write_replies(
    output: &mut (impl AsyncWrite + Unpin),
    mut queue: mpsc::UnboundedReceiver<PendingReply>,
) -> anyhow::Result<()> {
    let mut unsent = Rope::default();
    loop {
        let mut next = std::pin::pin!(async { Some(queue.recv().await?.await) });
        let next = match futures_util::poll!(&mut next) {
            std::task::Poll::Ready(next) => next,
            std::task::Poll::Pending => {
                // The next reply is polled during the write, because it may hold a place in a queue that other
                // connections share.
                tokio::try_join!(biased; stall::write(output, std::mem::take(&mut unsent), None), next.map(Ok))?.1
            }
        };
        match next {
            Some(Ok(None)) => {}
            Some(Ok(Some(Reply { frame, memory }))) => {
                unsent.append(frame);
                if memory.is_some() || unsent.len() >= COALESCE_BYTES {
                    stall::write(output, std::mem::take(&mut unsent), memory.as_ref()).await?;
                }
            }
            last => {
                stall::write(output, unsent, None).await?;
                return last.transpose().map(drop);
            }
        }
    }
}

//! A TCP link that a test can cut.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::RUNTIME;
use crate::port::unused_address;

/// While it is cut, bytes wait and nothing says why, as when a firewall drops packets.
pub struct Cable {
    near_end: String,
    far_end: String,
    is_cut: Arc<watch::Sender<bool>>,
    server: JoinHandle<()>,
}

impl Cable {
    pub fn lay() -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).expect("bind the cable");
        let (near_end, far_end) = (listener.local_addr().expect("its address").to_string(), unused_address());
        let is_cut = Arc::new(watch::Sender::new(false));
        let server = RUNTIME.spawn(carry(listener, far_end.clone(), is_cut.subscribe()));
        Self { near_end, far_end, is_cut, server }
    }

    /// The flags that put a node's peer channel behind it.
    pub fn peer_flags(&self) -> [&str; 4] {
        ["--peer-listen", &self.far_end, "--peer-advertise", &self.near_end]
    }

    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    pub fn mend(&self) {
        self.is_cut.send_replace(false);
    }
}

async fn carry(listener: TcpListener, far_end: String, is_cut: watch::Receiver<bool>) {
    let mut connections = JoinSet::new();
    while let Ok((mut near, _)) = listener.accept().await {
        let (far_end, mut is_cut) = (far_end.clone(), is_cut.clone());
        connections.spawn(async move {
            let mut copy = std::pin::pin!(async {
                let mut far = TcpStream::connect(far_end).await?;
                near.set_nodelay(true).and(far.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut near, &mut far).await
            });
            while is_cut.wait_for(|is_cut| !is_cut).await.is_ok() {
                tokio::select! {
                    _ = &mut copy => return,
                    _ = is_cut.changed() => {}
                }
            }
        });
        while connections.try_join_next().is_some() {}
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.server.abort();
    }
}

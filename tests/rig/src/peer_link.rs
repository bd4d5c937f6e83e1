//! A TCP link that a test can cut.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::RUNTIME;
use crate::port::unused_address;

/// A TCP relay in front of one node's peer listener. While it is cut, bytes wait and neither side gets an error, as
/// when a firewall drops packets.
pub struct PeerLink {
    relay_address: String,
    node_address: String,
    is_cut: Arc<watch::Sender<bool>>,
    server: JoinHandle<()>,
}

impl PeerLink {
    pub fn start() -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).expect("bind the link");
        let (relay_address, node_address) = (listener.local_addr().expect("its address").to_string(), unused_address());
        let is_cut = Arc::new(watch::Sender::new(false));
        let server = RUNTIME.spawn(relay(listener, node_address.clone(), is_cut.subscribe()));
        Self { relay_address, node_address, is_cut, server }
    }

    /// Returns the flags that put a node's peer listener behind this link.
    pub fn peer_flags(&self) -> [&str; 4] {
        ["--peer-listen", &self.node_address, "--peer-advertise", &self.relay_address]
    }

    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    pub fn restore(&self) {
        self.is_cut.send_replace(false);
    }
}

async fn relay(listener: TcpListener, node_address: String, is_cut: watch::Receiver<bool>) {
    let mut connections = JoinSet::new();
    while let Ok((mut inbound, _)) = listener.accept().await {
        let (node_address, mut is_cut) = (node_address.clone(), is_cut.clone());
        connections.spawn(async move {
            let mut copy = std::pin::pin!(async {
                let mut outbound = TcpStream::connect(node_address).await?;
                inbound.set_nodelay(true).and(outbound.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut inbound, &mut outbound).await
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

impl Drop for PeerLink {
    fn drop(&mut self) {
        self.server.abort();
    }
}

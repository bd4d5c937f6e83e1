//! One address that a test moves from server to server, as a team moves a DNS name or a load balancer.

use tokio::io::copy;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::RUNTIME;

/// A TCP relay whose server can be changed under running clients.
pub struct Switch {
    address: String,
    /// The server's address. Without one, each connection is closed at once.
    server: watch::Sender<Option<String>>,
    loses_responses: watch::Sender<bool>,
    relay: JoinHandle<()>,
}

impl Switch {
    pub fn start() -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).expect("bind the switch");
        let address = listener.local_addr().expect("its address").to_string();
        let (server, loses_responses) = (watch::Sender::new(None), watch::Sender::new(false));
        let relay = RUNTIME.spawn(relay(listener, server.subscribe(), loses_responses.subscribe()));
        Self { address, server, loses_responses, relay }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Closes all connections, and sends new ones to `server`.
    pub fn move_to(&self, server: Option<&str>) {
        self.server.send_replace(server.map(str::to_owned));
        self.loses_responses.send_replace(false);
    }

    /// Until the next move, requests still reach the server, and its responses never come back.
    pub fn lose_responses(&self) {
        self.loses_responses.send_replace(true);
    }
}

async fn relay(listener: TcpListener, server: watch::Receiver<Option<String>>, loses_responses: watch::Receiver<bool>) {
    let mut connections = JoinSet::new();
    while let Ok((mut inbound, _)) = listener.accept().await {
        let (mut server, mut loses_responses) = (server.clone(), loses_responses.clone());
        connections.spawn(async move {
            let address = server.borrow_and_update().clone()?;
            let mut outbound = TcpStream::connect(address).await.ok()?;
            inbound.set_nodelay(true).and(outbound.set_nodelay(true)).ok()?;
            let ((mut requests, mut to_client), (mut responses, mut to_server)) = (inbound.split(), outbound.split());
            let answer = async {
                tokio::select! {
                    biased;
                    _ = loses_responses.wait_for(|loses| *loses) => {}
                    _ = copy(&mut responses, &mut to_client) => return,
                }
                std::future::pending().await
            };
            tokio::select! {
                _ = server.changed() => {}
                _ = copy(&mut requests, &mut to_server) => {}
                () = answer => {}
            }
            Some(())
        });
        while connections.try_join_next().is_some() {}
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        self.relay.abort();
    }
}

//! Accepts Kafka connections until the node shuts down.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio_util::task::TaskTracker;

use super::server::{KafkaOptions, KafkaServer};
use super::{apis, connection};
use crate::acceptor::Acceptor;
use crate::frontend::Frontend;

pub(super) fn new_server(frontend: Frontend, options: KafkaOptions) -> Arc<KafkaServer> {
    let advertised = apis::all(frontend.authenticator.needs_login()).map(|api| api.info.clone()).collect();
    Arc::new(KafkaServer { frontend, options, advertised, stuck_producers: Default::default() })
}

/// Ends when the node is shutting down and the last connection has closed.
pub async fn serve(listener: TcpListener, frontend: Frontend, options: KafkaOptions) {
    let shutdown = frontend.node.shutdown.clone();
    let (stopping, port) = (shutdown.token(), shutdown.register_port());
    let mut acceptor = Acceptor::new(listener, "Kafka", &frontend);
    let (server, connections) = (new_server(frontend, options), TaskTracker::new());
    while let Some((socket, peer, permit)) = stopping.run_until_cancelled(acceptor.next()).await {
        // The protocol has no way to say why a connection is refused.
        if let Ok(permit) = permit {
            connections.spawn(connection::serve(server.clone(), socket, peer).map(|()| drop(permit)));
        }
    }
    shutdown.may_close_port().await;
    drop((acceptor, port));
    connections.close();
    connections.wait().await;
}

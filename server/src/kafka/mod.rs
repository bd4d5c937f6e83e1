//! The Kafka door.

mod api;
mod brokers;
mod codes;
mod connection;
mod frame;
mod guard;
mod table;

use std::sync::Arc;
use std::time::Duration;

use siltlog_store::Budget;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::brokers::MAX_LANES;
use crate::Node;

#[derive(Debug, Clone)]
pub struct KafkaOptions {
    /// The host that clients are told to connect to. By default, the address that each one reached.
    pub advertised_host: Option<String>,
    pub advertised_port: u16,
    /// How many brokers this node appears to be, to clients that gain by it.
    pub lanes: u8,
    pub auto_create: bool,
    /// For large requests that are still arriving.
    pub memory_bytes: usize,
}

struct Door {
    node: Node,
    options: KafkaOptions,
    first_broker_id: i32,
    arriving: Budget,
}

/// Serves until `stop`, then answers the requests that it has already read.
pub async fn serve(
    listener: TcpListener,
    node: Node,
    options: KafkaOptions,
    stop: CancellationToken,
) -> std::io::Result<()> {
    let host = options.advertised_host.clone().unwrap_or(listener.local_addr()?.ip().to_string());
    let door = Arc::new(Door {
        arriving: Budget::new(options.memory_bytes),
        first_broker_id: brokers::first_id(&host, options.advertised_port),
        node,
        options,
    });
    let connections = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((socket, peer)) => {
                drop(connections.spawn(connection::serve(door.clone(), socket, peer, stop.child_token())))
            }
            Err(error) => {
                // Most likely out of file descriptors, which trying again at once would not mend.
                tracing::warn!("cannot accept a Kafka connection: {error}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
    Ok(())
}

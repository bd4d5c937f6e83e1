//! The Kafka door.

mod api;
mod brokers;
mod codes;
mod connection;
mod frame;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod guard;
mod handover;
mod pulse;
mod requests;
mod shutdown;
mod table;

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::api::{answer_relayed, submit_relayed};
pub use self::brokers::{MAX_LANES, broker_id};
pub use self::handover::ProducerConnections;
pub(crate) use self::handover::answer_handover;
use self::pulse::PauseDetector;
use self::shutdown::Shutdown;
use crate::Node;
use crate::porter::Acceptor;

#[derive(Debug, Clone)]
pub struct KafkaOptions {
    /// The host that clients are told to connect to. By default, the address that each one reached.
    pub advertised_host: Option<String>,
    pub auto_create: bool,
}

struct Door {
    node: Node,
    options: KafkaOptions,
    pulse: PauseDetector,
    stuck_producers: api::StuckProducers,
    shutdown: Shutdown,
}

impl Door {
    fn new(node: Node, options: KafkaOptions, stop: CancellationToken) -> Self {
        Self {
            pulse: PauseDetector::new(&node.manifest),
            shutdown: Shutdown::new(stop),
            node,
            options,
            stuck_producers: Default::default(),
        }
    }
}

/// Serves until `stop`, then answers the requests that it has already started. It cancels `closed` once the node may leave
/// Metadata.
pub async fn serve(
    listener: TcpListener,
    node: Node,
    options: KafkaOptions,
    stop: CancellationToken,
    closed: CancellationToken,
) {
    let door = Arc::new(Door::new(node, options, stop.clone()));
    let connections = TaskTracker::new();
    let (beating, until) = (door.clone(), stop.clone());
    connections.spawn(until.run_until_cancelled_owned(async move { beating.pulse.beat(&beating.node.manifest).await }));
    let mut porter = Acceptor::new(listener, "Kafka", &door.node);
    while let Some((socket, peer, seat)) = stop.run_until_cancelled(porter.next()).await {
        // The protocol has no way to say why a connection is refused.
        if let Ok(seat) = seat {
            connections.spawn(connection::serve(door.clone(), socket, peer, stop.child_token()).map(|()| drop(seat)));
        }
    }
    door.shutdown.answered(&door.node.writer).await;
    drop(porter);
    door.shutdown.close().await;
    closed.cancel();
    connections.close();
    connections.wait().await;
}

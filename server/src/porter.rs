//! Takes a door's connections, as many as its limits allow.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use crate::Node;

/// What a node's flags limit at its doors.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// At each door, so that a crowd at one leaves the others open.
    pub connections: usize,
    pub connections_per_host: usize,
    /// At all doors together, so that the store and the cache can still open files.
    pub sockets: usize,
    pub request_bytes: usize,
    pub idle: Duration,
}

pub(crate) struct Acceptor {
    listener: TcpListener,
    door: &'static str,
    limits: Limits,
    seats: Arc<ConnectionCounts>,
    refused: IntCounter,
    warned_at: Option<Instant>,
}

struct ConnectionCounts {
    by_host: Mutex<HashMap<IpAddr, usize>>,
    taken: IntGauge,
    at_all_doors: Arc<AtomicUsize>,
}

/// A connection counts until this is dropped.
pub(crate) struct ConnectionPermit(Arc<ConnectionCounts>, IpAddr);

const WARNING_SPACING: Duration = Duration::from_secs(1);

impl Limits {
    pub const CONNECTIONS: usize = 20_000;
    /// Kafka's `socket.request.max.bytes`.
    pub const REQUEST_BYTES: usize = 100 << 20;
}

impl Acceptor {
    pub fn new(listener: TcpListener, door: &'static str, node: &Node) -> Self {
        let (taken, refused) = node.meters.connections(&door.to_ascii_lowercase());
        let seats =
            Arc::new(ConnectionCounts { by_host: Mutex::default(), taken, at_all_doors: node.meters.sockets.clone() });
        Self { listener, door, limits: node.limits, seats, refused, warned_at: None }
    }

    /// The next connection, with its seat or the reason that it gets none.
    pub async fn next(&mut self) -> (TcpStream, SocketAddr, Result<ConnectionPermit, String>) {
        loop {
            match self.listener.accept().await {
                Ok((socket, from)) if socket.set_nodelay(true).is_ok() => return (socket, from, self.seat(from)),
                Ok(_) => {}
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once would not mend.
                    tracing::warn!("cannot accept a connection at the {} port: {error}", self.door);
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
    }

    fn seat(&mut self, from: SocketAddr) -> Result<ConnectionPermit, String> {
        let (host, mut by_host) = (from.ip().to_canonical(), self.seats.by_host.lock());
        let (door, Limits { connections, connections_per_host, sockets, .. }) = (self.door, self.limits);
        let why = if self.seats.taken.get() as usize >= connections {
            format!("the {door} port has its --max-connections of {connections}")
        } else if by_host.get(&host).is_some_and(|count| *count >= connections_per_host) {
            format!("the {door} port has its --max-connections-per-host of {connections_per_host} from {host}")
        } else if self.seats.at_all_doors.load(Relaxed) >= sockets {
            format!("the node has the {sockets} connections that its limit on open files allows")
        } else {
            *by_host.entry(host).or_default() += 1;
            self.seats.taken.inc();
            self.seats.at_all_doors.fetch_add(1, Relaxed);
            return Ok(ConnectionPermit(self.seats.clone(), host));
        };
        self.refused.inc();
        if self.warned_at.is_none_or(|at| at.elapsed() >= WARNING_SPACING) {
            self.warned_at = Some(Instant::now());
            tracing::warn!("refused a connection from {from}: {why}");
        }
        Err(why)
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let Self(seats, host) = self;
        let mut by_host = seats.by_host.lock();
        match by_host.get_mut(host) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = by_host.remove(host),
        }
        seats.taken.dec();
        seats.at_all_doors.fetch_sub(1, Relaxed);
    }
}

//! Accepts a listener's connections, as many as its limits allow.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use crate::frontend::Frontend;
use crate::limits::Limits;

/// A listening socket that counts its connections, and refuses those over a limit.
pub(crate) struct Acceptor {
    listener: TcpListener,
    /// The listener's name in messages. In lower case, it is also the listener's label in the metrics.
    name: &'static str,
    limits: Limits,
    counts: Arc<ConnectionCounts>,
    refused: IntCounter,
    last_warning_at: Option<Instant>,
}

/// The open connections of one listener.
struct ConnectionCounts {
    by_host: Mutex<HashMap<IpAddr, usize>>,
    open: IntGauge,
    /// This count is shared with the node's other listeners.
    at_all_listeners: Arc<AtomicUsize>,
}

/// A connection counts against the limits until this is dropped.
pub(crate) struct ConnectionPermit(Arc<ConnectionCounts>, IpAddr);

/// At most one refusal in this time is logged.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

impl Acceptor {
    pub fn new(listener: TcpListener, name: &'static str, frontend: &Frontend) -> Self {
        let (open, refused) = frontend.metrics.connections(&name.to_ascii_lowercase());
        let counts = Arc::new(ConnectionCounts {
            by_host: Mutex::default(),
            open,
            at_all_listeners: frontend.metrics.all_connections.clone(),
        });
        Self { listener, name, limits: frontend.limits, counts, refused, last_warning_at: None }
    }

    /// Returns the next connection, with its permit or the reason why it is refused.
    pub async fn next(&mut self) -> (TcpStream, SocketAddr, Result<ConnectionPermit, String>) {
        loop {
            match self.listener.accept().await {
                Ok((socket, from)) if socket.set_nodelay(true).is_ok() => return (socket, from, self.admit(from)),
                Ok(_) => {}
                Err(error) => {
                    // The process is most likely out of file descriptors, so trying again at once would only spin.
                    tracing::warn!("cannot accept a connection at the {} port: {error}", self.name);
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
    }

    fn admit(&mut self, from: SocketAddr) -> Result<ConnectionPermit, String> {
        let (host, mut by_host) = (from.ip().to_canonical(), self.counts.by_host.lock());
        let (name, Limits { connections, connections_per_host, sockets, .. }) = (self.name, self.limits);
        let why = if self.counts.open.get() as usize >= connections {
            format!("the {name} port has its --max-connections of {connections}")
        } else if by_host.get(&host).is_some_and(|count| *count >= connections_per_host) {
            format!("the {name} port has its --max-connections-per-host of {connections_per_host} from {host}")
        } else if self.counts.at_all_listeners.load(Relaxed) >= sockets {
            format!("the node has the {sockets} connections that its limit on open files allows")
        } else {
            *by_host.entry(host).or_default() += 1;
            self.counts.open.inc();
            self.counts.at_all_listeners.fetch_add(1, Relaxed);
            return Ok(ConnectionPermit(self.counts.clone(), host));
        };
        self.refused.inc();
        if self.last_warning_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.last_warning_at = Some(Instant::now());
            tracing::warn!("refused a connection from {from}: {why}");
        }
        Err(why)
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let Self(counts, host) = self;
        let mut by_host = counts.by_host.lock();
        match by_host.get_mut(host) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = by_host.remove(host),
        }
        counts.open.dec();
        counts.at_all_listeners.fetch_sub(1, Relaxed);
    }
}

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

pub(crate) struct Acceptor {
    listener: TcpListener,
    name: &'static str,
    limits: Limits,
    counts: Arc<ConnectionCounts>,
    refused: IntCounter,
    warned_at: Option<Instant>,
}

struct ConnectionCounts {
    by_host: Mutex<HashMap<IpAddr, usize>>,
    taken: IntGauge,
    at_all_listeners: Arc<AtomicUsize>,
}

/// A connection counts until this is dropped.
pub(crate) struct ConnectionPermit(Arc<ConnectionCounts>, IpAddr);

const WARNING_SPACING: Duration = Duration::from_secs(1);

impl Acceptor {
    pub fn new(listener: TcpListener, name: &'static str, frontend: &Frontend) -> Self {
        let (taken, refused) = frontend.meters.connections(&name.to_ascii_lowercase());
        let counts = Arc::new(ConnectionCounts {
            by_host: Mutex::default(),
            taken,
            at_all_listeners: frontend.meters.sockets.clone(),
        });
        Self { listener, name, limits: frontend.limits, counts, refused, warned_at: None }
    }

    /// The next connection, with its permit or the reason that it gets none.
    pub async fn next(&mut self) -> (TcpStream, SocketAddr, Result<ConnectionPermit, String>) {
        loop {
            match self.listener.accept().await {
                Ok((socket, from)) if socket.set_nodelay(true).is_ok() => return (socket, from, self.admit(from)),
                Ok(_) => {}
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once would not mend.
                    tracing::warn!("cannot accept a connection at the {} port: {error}", self.name);
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
    }

    fn admit(&mut self, from: SocketAddr) -> Result<ConnectionPermit, String> {
        let (host, mut by_host) = (from.ip().to_canonical(), self.counts.by_host.lock());
        let (name, Limits { connections, connections_per_host, sockets, .. }) = (self.name, self.limits);
        let why = if self.counts.taken.get() as usize >= connections {
            format!("the {name} port has its --max-connections of {connections}")
        } else if by_host.get(&host).is_some_and(|count| *count >= connections_per_host) {
            format!("the {name} port has its --max-connections-per-host of {connections_per_host} from {host}")
        } else if self.counts.at_all_listeners.load(Relaxed) >= sockets {
            format!("the node has the {sockets} connections that its limit on open files allows")
        } else {
            *by_host.entry(host).or_default() += 1;
            self.counts.taken.inc();
            self.counts.at_all_listeners.fetch_add(1, Relaxed);
            return Ok(ConnectionPermit(self.counts.clone(), host));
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
        let Self(counts, host) = self;
        let mut by_host = counts.by_host.lock();
        match by_host.get_mut(host) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = by_host.remove(host),
        }
        counts.taken.dec();
        counts.at_all_listeners.fetch_sub(1, Relaxed);
    }
}

//! The limits that a node's flags set on its clients.

use std::time::Duration;

/// The limits on connections and requests, which apply to every listener.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The most connections at each listener. Each has its own count, so that a crowd at one leaves the others open.
    pub connections: usize,
    /// The most connections at each listener from one address.
    pub connections_per_host: usize,
    /// The most connections at all listeners together, so that the store and the cache can still open files.
    pub sockets: usize,
    /// The size of the largest Kafka request or HTTP body.
    pub request_bytes: usize,
    /// A connection that sends nothing for this long is closed.
    pub idle_timeout: Duration,
}

impl Limits {
    /// The default for `connections`, where the limit on open files allows it.
    pub const CONNECTIONS: usize = 20_000;
    /// This is Kafka's default for `socket.request.max.bytes`.
    pub const REQUEST_BYTES: usize = 100 << 20;
}

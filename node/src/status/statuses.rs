//! What one node knows of every node, itself included.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::{DecodeError, Message};
use siltlog_admin::{NodeRequests, RequestCounts};
use siltlog_cluster::protocol::status::{NodeStatus, StatusExchange};

use super::own_counts::OwnCounts;
use super::replica::Replica;

/// The statuses, behind the lock that the reporter and other nodes' calls share.
#[derive(Default)]
pub(crate) struct Statuses(pub(super) Mutex<KnownStatuses>);

#[derive(Default)]
pub(super) struct KnownStatuses {
    pub replica: Replica,
    /// This is `None` until the node makes its first status.
    pub own: Option<OwnCounts>,
    pub has_stopped: bool,
}

impl Statuses {
    /// Takes the news in another node's call, and returns the news that it lacks.
    pub fn answer(&self, message: Bytes) -> Result<Bytes, DecodeError> {
        let call = StatusExchange::decode(message)?;
        Ok(self.0.lock().replica.answer(call).encode_to_vec().into())
    }
}

/// The requests that a node has made of the store, as the bill counts them.
pub fn requests_of(status: &NodeStatus) -> NodeRequests {
    NodeRequests {
        since_ms: status.since_ms,
        this_month: RequestCounts { writes: status.writes, reads: status.reads },
        recent: RequestCounts { writes: status.recent_writes, reads: status.recent_reads },
        recent_span: Duration::from_millis(status.recent_span_ms),
        stopped_for: Duration::from_millis(if status.is_reporting() { 0 } else { status.age_ms }),
    }
}

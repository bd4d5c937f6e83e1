//! The messages with which nodes tell each other their roles and how many requests they have made of the store.
//!
//! A status carries its age instead of a time, so that a wrong clock does not make a node look dead or alive.

use std::time::Duration;

use prost::Message;
use siltlog_metadata::NodeInfo;

/// Both the call and its answer have this form.
#[derive(Clone, PartialEq, Message)]
pub struct StatusExchange {
    /// A call gives the version of the callee's table that the caller has seen. An answer gives its present version.
    #[prost(uint64, tag = "1")]
    pub version: u64,
    /// The statuses that the other node has not seen yet.
    #[prost(message, repeated, tag = "2")]
    pub statuses: Vec<NodeStatus>,
}

/// What a node last said of itself.
#[derive(Clone, PartialEq, Message)]
pub struct NodeStatus {
    #[prost(message, required, tag = "1")]
    pub node: NodeInfo,
    /// Of two statuses of one node, the one with the greater sequence is newer.
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    /// How long ago the node made this status.
    #[prost(uint64, tag = "3")]
    pub age_ms: u64,
    #[prost(bool, tag = "4")]
    pub is_compactor: bool,
    /// The node has shut down cleanly, so its counts are final.
    #[prost(bool, tag = "5")]
    pub has_stopped: bool,
    /// What the node found when it last listed the bucket.
    #[prost(message, optional, tag = "6")]
    pub storage: Option<StorageCost>,
    /// The node has counted `writes` and `reads` since this time, which is when it started or when the month began.
    #[prost(int64, tag = "7")]
    pub since_ms: i64,
    #[prost(uint64, tag = "8")]
    pub writes: u64,
    #[prost(uint64, tag = "9")]
    pub reads: u64,
    #[prost(uint64, tag = "10")]
    pub recent_writes: u64,
    #[prost(uint64, tag = "11")]
    pub recent_reads: u64,
    /// The time over which the recent requests were counted.
    #[prost(uint64, tag = "12")]
    pub recent_span_ms: u64,
}

/// What the bucket's objects cost, as one listing has found.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct StorageCost {
    #[prost(double, tag = "1")]
    pub dollars_per_month: f64,
    /// When the listing was made, by the clock of the node that made it.
    #[prost(int64, tag = "2")]
    pub listed_ms: i64,
    #[prost(uint64, tag = "3")]
    pub age_ms: u64,
    /// Another listing is due when this one reaches this age.
    #[prost(uint64, tag = "4")]
    pub max_age_ms: u64,
}

/// A status takes up to two intervals to reach every node, and a call that times out adds a third.
const REPORTING_MS: u64 = 15_000;
/// A node that falls silent without saying that it stops stays in the list of nodes for this long.
const LISTED_MS: u64 = 60_000;

impl NodeStatus {
    /// Whether the node is running, as far as is known.
    pub fn is_reporting(&self) -> bool {
        !self.has_stopped && self.age_ms < REPORTING_MS
    }

    /// Whether the node belongs in a list of the cluster's nodes.
    pub fn is_listed(&self) -> bool {
        !self.has_stopped && self.age_ms < LISTED_MS
    }
}

impl StorageCost {
    pub fn new(dollars_per_month: f64, listed_ms: i64, max_age: Duration) -> Self {
        Self { dollars_per_month, listed_ms, age_ms: 0, max_age_ms: max_age.as_millis() as u64 }
    }

    pub fn is_current(&self) -> bool {
        self.age_ms < self.max_age_ms
    }
}

//! The doors. Only this crate knows a wire protocol, and it holds no log logic.
//!
//! Invariant: whatever bytes a client sends, they cost at most its own connection.

pub mod auth;
pub mod http;
pub mod kafka;
pub mod metrics;
pub mod peer;
mod placement;
mod porter;
mod source;
mod stall;

use std::sync::Arc;

use siltlog_admin::Admin;
use siltlog_groups::Coordinator;
use siltlog_manifest::Manifest;
use siltlog_metadata::NodeInfo;
use siltlog_reader::Reader;
use siltlog_store::Budget;
use siltlog_writer::Writer;

use crate::auth::{Authenticator, Tls};
use crate::metrics::Meters;
pub use crate::porter::Limits;

/// What stands behind the doors.
#[derive(Clone)]
pub struct Node {
    pub manifest: Manifest,
    pub admin: Admin,
    pub writer: Writer,
    pub reader: Reader,
    pub groups: Coordinator,
    /// Its roles and addresses.
    pub me: Arc<NodeInfo>,
    pub channel: peer::Channel,
    pub statuses: Arc<peer::Statuses>,
    pub producers: Arc<kafka::ProducerConnections>,
    /// For large requests that are still arriving, at either door.
    pub arriving: Budget,
    pub meters: Arc<Meters>,
    pub authenticator: Arc<Authenticator>,
    pub tls: Option<Tls>,
    pub limits: Limits,
}

/// A Kafka answer repeats them for each partition.
const NAMED_WRITERS: usize = 8;

impl Node {
    /// What to tell a client that has brought a write to a node which is no writer.
    fn not_a_writer(&self, verb: &str, address: fn(&NodeInfo) -> String) -> String {
        let name = |writers: Vec<&Arc<NodeInfo>>| {
            Vec::from_iter(writers.iter().take(NAMED_WRITERS).map(|writer| address(writer))).join(" or ")
        };
        let reachable = name(self.manifest.servers().iter().filter(|server| server.is_writer).collect());
        let advice = match (reachable.as_str(), name(self.manifest.writers().iter().collect()).as_str()) {
            ("", "") => "none is running, so start one with --roles writer".to_owned(),
            ("", listed) => format!("none answers it, so try {listed}, or start one with --roles writer"),
            (reachable, _) => format!("{verb} {reachable}"),
        };
        format!("this node is not a writer; {advice}")
    }
}

//! What the Kafka, HTTP and peer listeners of one node share.

use std::sync::Arc;

use siltlog_metadata::NodeInfo;
use siltlog_node::Node;
use siltlog_store::Budget;

use crate::auth::{Authenticator, Tls};
use crate::limits::Limits;
use crate::metrics::Metrics;
use crate::peer::PeerChannel;

/// A node, together with what its listeners need to serve clients. Clones share everything.
#[derive(Clone)]
pub struct Frontend {
    pub node: Node,
    /// The connections to other nodes.
    pub channel: PeerChannel,
    /// The memory for large requests that are still arriving. It is apart from the writer's budget, so that requests
    /// which have arrived never wait behind one that may not.
    pub receive_budget: Budget,
    pub metrics: Arc<Metrics>,
    pub authenticator: Arc<Authenticator>,
    pub tls: Option<Tls>,
    pub limits: Limits,
}

/// A Kafka response repeats the advice for each partition, so it names only a few writers.
const MAX_NAMED_WRITERS: usize = 8;

impl Frontend {
    /// Returns the message for a client that has sent a write to a node which is not a writer. It tells the client to
    /// `verb` one of the writers, each shown by its `address`.
    pub(crate) fn not_a_writer(&self, verb: &str, address: fn(&NodeInfo) -> String) -> String {
        let list = |writers: Vec<&Arc<NodeInfo>>| {
            Vec::from_iter(writers.iter().take(MAX_NAMED_WRITERS).map(|writer| address(writer))).join(" or ")
        };
        let cluster = &self.node.cluster;
        let reachable = list(cluster.nodes().iter().filter(|node| node.is_writer).collect());
        let advice = match (reachable.as_str(), list(cluster.writers().iter().collect()).as_str()) {
            ("", "") => "none is running, so start one with --roles writer".to_owned(),
            ("", listed) => format!("none answers it, so try {listed}, or start one with --roles writer"),
            (reachable, _) => format!("{verb} {reachable}"),
        };
        format!("this node is not a writer; {advice}")
    }
}

//! What all of a node's Kafka connections share.

use siltlog_node::Node;

use super::api_info::ApiInfo;
use super::stuck_producers::StuckProducers;
use crate::frontend::Frontend;

/// The settings of a node's Kafka listener.
#[derive(Debug, Clone)]
pub struct KafkaOptions {
    /// The host that clients are told to connect to. By default each is told the address that it reached.
    pub advertised_host: Option<String>,
    /// Whether a Metadata request may create a missing topic.
    pub auto_create: bool,
}

/// The state behind a node's Kafka listener.
pub(super) struct KafkaServer {
    pub frontend: Frontend,
    pub options: KafkaOptions,
    /// The APIs that ApiVersions lists.
    pub advertised: Vec<ApiInfo>,
    pub stuck_producers: StuckProducers,
}

impl KafkaServer {
    pub fn node(&self) -> &Node {
        &self.frontend.node
    }
}

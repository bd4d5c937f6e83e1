//! Tags are part of the format.

use prost::Message;
use serde::Serialize;

use crate::NodeId;

/// A server, and where it is found.
#[derive(Clone, PartialEq, Eq, Serialize, Message)]
pub struct NodeInfo {
    #[prost(message, required, tag = "1")]
    pub id: NodeId,
    /// `host:port` of its peer channel; empty if it has none.
    #[prost(string, tag = "2")]
    pub peer_address: String,
    /// Empty if it listens on every address of a machine that it shares with all its peers.
    #[prost(string, tag = "3")]
    pub kafka_host: String,
    #[prost(uint32, tag = "4")]
    pub kafka_port: u32,
    #[prost(int32, tag = "5")]
    pub broker_id: i32,
    #[prost(uint32, tag = "6")]
    pub lanes: u32,
    #[prost(bool, tag = "7")]
    pub is_writer: bool,
    #[prost(bool, tag = "8")]
    pub is_reader: bool,
    #[prost(uint32, tag = "9")]
    pub http_port: u32,
    /// On all its ports.
    #[prost(bool, tag = "10")]
    pub has_tls: bool,
}

impl NodeInfo {
    /// As `host:port`.
    pub fn kafka_address(&self) -> String {
        self.address(self.kafka_port)
    }

    /// Its HTTP port, at the host that Kafka clients are told.
    pub fn http_address(&self) -> String {
        self.address(self.http_port)
    }

    fn address(&self, port: u32) -> String {
        show_address(if self.kafka_host.is_empty() { "0.0.0.0" } else { &self.kafka_host }, port)
    }
}

/// As `host:port`, with an IPv6 host in brackets.
pub fn show_address(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

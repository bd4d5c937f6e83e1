//! The messages that carry Kafka requests to their group's coordinator, and the responses back. The requests travel as
//! the client sent them, so the coordinator runs the same handlers as for its own clients.

use bytes::Bytes;
use prost::Message;
use siltlog_metadata::Slot;
use siltlog_metadata::access::Login;

/// One request about a group, or several of its OffsetCommit requests in the order in which they came.
#[derive(Clone, PartialEq, Message)]
pub struct ForwardedRequest {
    /// Kafka's API key.
    #[prost(int32, tag = "1")]
    pub api_key: i32,
    #[prost(string, tag = "2")]
    pub client_id: String,
    #[prost(string, tag = "3")]
    pub client_host: String,
    #[prost(message, repeated, tag = "4")]
    pub bodies: Vec<RequestBody>,
    /// Every commit before this slot was in the chain before the first of the requests arrived.
    #[prost(message, required, tag = "5")]
    pub next_slot_before_arrival: Slot,
    /// The user who sent them. The coordinator checks the user's rights.
    #[prost(message, optional, tag = "6")]
    pub login: Option<Login>,
}

/// A Kafka request without its header. The node that received it has checked its sizes, so it is safe to decode.
#[derive(Clone, PartialEq, Message)]
pub struct RequestBody {
    #[prost(int32, tag = "1")]
    pub version: i32,
    #[prost(bytes = "bytes", tag = "2")]
    pub bytes: Bytes,
}

/// One Kafka response, without its header, for each of the requests.
#[derive(Clone, PartialEq, Message)]
pub struct ForwardedResponse {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub bodies: Vec<Bytes>,
}

//! The transport between nodes, which is passed in, and the ways in which a call can fail.

use bytes::Bytes;
use futures_util::future::BoxFuture;
use siltlog_metadata::NodeInfo;

use crate::protocol::PeerApi;

/// The peer channel, as a caller sees it.
pub trait Network: Send + Sync {
    /// Brings `message` to the node `to`, and returns its answer. Another node that has
    /// taken over the address must not get it. The call may arrive twice only if `api` is idempotent.
    fn call(&self, to: &NodeInfo, api: PeerApi, message: Bytes) -> BoxFuture<'static, Result<Bytes, PeerError>>;
}

/// Why a call to a peer has failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum PeerError {
    /// Nothing listens at the peer's address, or another node does.
    #[error("{0}")]
    Gone(String),
    /// The peer is alive, but has another secret or version.
    #[error("{0}")]
    Refused(String),
    /// The peer belongs to another store, or has an address that this node may not call.
    #[error("{0}")]
    Foreign(String),
    /// The call may or may not have arrived.
    #[error("{0}")]
    Lost(String),
}

/// Peers send this text to each other and recognise it, so it is part of the protocol and must not change.
const OTHER_STORE: &str = "one of the two has a copy of the other's store, or another store";

impl PeerError {
    pub(crate) fn other_store() -> Self {
        Self::Foreign(OTHER_STORE.into())
    }

    /// Whether this node or its peer has found that the two have different stores.
    pub(crate) fn is_other_store(&self) -> bool {
        matches!(self, Self::Foreign(why) if why == OTHER_STORE)
    }

    pub(crate) fn not_understood() -> Self {
        Self::Refused("a message was not understood; the two may be different versions of Siltlog".into())
    }
}

//! Stores a request's loose records atomically: all of them land in one commit, across partitions too, or none does.
//! A request with an idempotency key is stored once, at whichever writer and however often it is sent.
//!
//! The HTTP API produces in this way.

mod key;
mod pack;
mod request;
mod store;

pub use key::RequestKey;
pub use request::{AppendClient, AppendRequest, AppendRequestError, RecordSource, StoredRecords};

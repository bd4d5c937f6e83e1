//! Builds, runs and drains a node: one `siltlog serve` process, without its sockets.
//!
//! A [`Node`] joins the manifest, the cluster, the writer, the reader and the group coordinator. The rules that need
//! several of them, or that depend on a client's connection, live here:
//!
//! - `atomic_append/` stores a request's records atomically, and once for each idempotency key.
//! - `transactions.rs` keeps a delayed request out of its producer's next transaction.
//! - `handover/` keeps a producer's records in order when a partition moves to another writer.
//! - `groups.rs` decides which node runs a request about a group.
//! - `offsets.rs` keeps a look-up by time within what its consumer may read.
//! - `lifecycle.rs` and `shutdown.rs` have the order in which a node starts and stops.
//!
//! Invariant: nothing here knows a socket or a client's wire protocol, so the simulation runs the same nodes as
//! `siltlog serve` does.

mod atomic_append;
mod groups;
mod handover;
mod lifecycle;
mod node;
mod offsets;
mod pause;
mod peers;
mod shutdown;
mod status;
mod transactions;

pub use atomic_append::{AppendClient, AppendRequest, AppendRequestError, RecordSource, RequestKey, StoredRecords};
pub use groups::{GroupRequestKind, GroupRoute, check_offset_deletion, check_offset_fetch};
pub use handover::{ProducerConnection, UnansweredRequest};
pub use lifecycle::NodeOptions;
pub use node::Node;
pub use pause::ArrivalBound;
pub use shutdown::Shutdown;
pub use status::requests_of;
pub use transactions::{TransactionTracker, abort_operation};

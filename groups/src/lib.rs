//! The group coordinator: consumer groups, in the classic protocol and in KIP-848's.
//!
//! Invariant: a member hears of a generation or an assignment only once it is in the chain. So `decide` can check its
//! offset commits from the chain alone, and any writer can carry on where a dead coordinator stopped.
//!
//! A member's request (`request.rs`) reaches the [`GroupCoordinator`] (`coordinator.rs`), which passes it to the
//! group's own task (`group_task.rs`). The task feeds requests and the time to the group's state machine (`machine/`),
//! which does no I/O. It commits the machine's membership changes to the chain, and only then sends the responses that
//! depend on them.
//!
//! A classic rebalance takes these steps:
//!
//! 1. A member joins, leaves or times out, and the group enters `PreparingRebalance`. The other members learn that from
//!    their next heartbeat, and join again (`machine/classic.rs`).
//! 2. The JoinGroup responses are delayed until every member has joined or the rebalance timeout has passed. Then the
//!    group starts a new generation, chooses a leader and enters `CompletingRebalance` (`machine/rebalance.rs`).
//! 3. Every member sends SyncGroup. The leader's carries the assignment, upon which each member gets its own and the
//!    group is `Stable` (`machine/classic.rs`).
//!
//! Under KIP-848 members only send heartbeats (`machine/consumer_heartbeat.rs`). When the members or their topics
//! change, the coordinator computes a target assignment (`assign/`). Each heartbeat moves its member towards that
//! target: it first revokes what it must give up, and gets a new partition once the previous owner has revoked it
//! (`machine/reconcile.rs`). `machine/migration.rs` converts a running group from one protocol to the other.
//!
//! Offset commits bypass the state machine. `offsets.rs` submits them, and `decide` checks them against the membership.

mod assign;
mod coordinator;
mod embedded;
mod error;
mod group_task;
mod in_flight;
mod machine;
mod offsets;
mod request;
#[cfg(test)]
mod tests;

pub use assign::compile as compile_pattern;
pub use coordinator::{GroupCoordinator, GroupOptions};
pub use error::GroupError;
pub use machine::{MAX_MEMBERS, SESSION_TIMEOUTS};
pub use offsets::CommitOffsets;
pub use request::{
    ClientInfo, ConsumerHeartbeat, ConsumerHeartbeatResult, JoinGroup, JoinGroupResult, MembershipRequest,
    MembershipResponse, SyncGroup, SyncGroupResult,
};

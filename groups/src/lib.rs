//! Consumer groups, in the classic protocol and in KIP-848's.
//!
//! A group's state machine is pure, and takes the time as an argument. The [`Coordinator`] runs one for each of its groups
//! that has members, and commits their offsets.
//!
//! Invariant: a member hears of a generation or an assignment only once it is in the chain. So `decide` can judge its
//! offsets from the chain alone, and any writer can carry on where a dead coordinator stopped.

mod assign;
mod call;
mod coordinator;
mod embedded;
mod error;
mod machine;
mod offsets;
mod steward;
#[cfg(test)]
mod tests;
mod traffic;

pub use assign::compile as compile_pattern;
pub use call::{Answer, Call, ConsumerHeartbeat, ConsumerHeartbeatResult, Join, Joined, Origin, Sync, Synced};
pub use coordinator::{Coordinator, GroupOptions};
pub use error::GroupError;
pub use machine::{MAX_MEMBERS, SESSION_TIMEOUTS};
pub use offsets::Commit;

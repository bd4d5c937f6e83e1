//! The group APIs. Any node answers those that only read, from the chain. The others run at the group's coordinator.

mod delete;
mod describe;
mod members;
pub(super) mod offset_commit;
mod offset_fetch;

pub(in crate::kafka) use self::delete::{delete_groups, offset_delete};
pub(in crate::kafka) use self::describe::{consumer_group_describe, describe_groups, list_groups};
pub(in crate::kafka) use self::members::{consumer_group_heartbeat, heartbeat, join_group, leave_group, sync_group};
pub(in crate::kafka) use self::offset_commit::offset_commit;
pub(in crate::kafka) use self::offset_fetch::offset_fetch;

//! The administrative operations, each with its preview, and the reports that the commands, the Kafka API and the HTTP
//! API share.
//!
//! Invariant: an operation is refused, or found to change nothing, only against a state that is confirmed to be the
//! head, and neither outcome costs a write. A report is as fresh as the state that it is made from.

mod acls;
mod admin;
mod bill;
mod compression;
mod config;
mod cost;
mod describe;
mod erase;
mod error;
mod estimate;
mod groups;
mod inspect;
mod lag;
mod mirror;
mod operation;
mod preview;
mod prices;
mod reset;
mod retry;
pub mod schemas;
pub mod scram;
pub mod tables;
#[cfg(test)]
mod tests;
mod topics;
mod transactions;
mod upgrade;
mod usage;
mod users;

pub use acls::{AclReport, check_acl};
pub use admin::{Admin, ExecutionMode};
pub use bill::{Bill, NodeRequests, RequestCounts, month_of};
pub use compression::Compression;
pub use config::{ConfigEdit, EditOp, check_config};
pub use cost::{Cost, CostReport, HoldCost, TopicCost};
pub use describe::{PartitionReport, TopicReport};
pub use erase::{
    BytesStatus, ErasureImpact, ErasurePlan, ErasureReport, KeysToErase, MAX_ERASED_KEYS, Place, PlaceReport,
    UnsearchedOffsets,
};
pub use error::AdminError;
pub use estimate::{Estimate, KafkaCost, RequestCost, UnitPrices, Workload};
pub use groups::{GroupChange, check_group_name, hold_ms, must_evict, topics_outside_hold};
pub use inspect::{StoreReport, inspect_object};
pub use lag::{GroupReport, LagReport, MemberReport};
pub use mirror::{MirrorStatus, TopicMirrorReport};
pub use operation::{AdminOperation, PlanError};
pub use preview::{
    GroupImpact, PartitionImpact, Preview, PreviewError, RemovedRecords, SOON_MS, StricterSetting, TableImpact,
};
pub use prices::{ClassComparison, ClassPrice, Prices};
pub use reset::{GroupReset, PartitionReset, ResetPlan, ResetTo};
pub use retry::retry_if_collected;
pub use topics::{
    NewTopic, TopicChange, TopicDefaults, check_partition_count, check_topic_name, check_trimmable, find_deleted,
};
pub use transactions::{TransactionPartition, TransactionReport};
pub use upgrade::UpgradeReport;
pub use usage::{Tier, TopicUsage, fresh_bytes};
pub use users::{MAX_PASSWORD_BYTES, UserEdit, UserReport, check_password, check_user_name};

//! The operations and reports that every door shares.
//!
//! Invariant: a refusal, a no-op or a report comes from a state confirmed to be the head, and costs no write.

mod config;
mod cost;
mod error;
mod estimate;
mod groups;
mod inspect;
mod lag;
mod outlook;
mod report;
#[cfg(test)]
mod tests;
mod topics;
mod transactions;

pub use config::{ConfigEdit, EditOp, check_config};
pub use cost::{Cost, CostReport, HoldCost, Prices, TopicCost};
pub use error::AdminError;
pub use estimate::{Estimate, KafkaCost, Load, RequestCost, Tariff};
pub use groups::check_group_name;
pub use inspect::{StoreReport, inspect_object};
pub use lag::{GroupReport, LagReport, MemberReport};
pub use outlook::{Outlook, Stake};
pub use report::{PartitionReport, TopicReport};
pub use topics::{Admin, Alteration, Mode, NewTopic, TopicDefaults, check_topic_name, check_trimmable};
pub use transactions::{TransactionPart, TransactionReport};

//! Finds the changes to a topic's settings that keep its records for a shorter time.

use serde::Serialize;
use siltlog_metadata::TopicConfig;
use utoipa::ToSchema;

/// A setting whose new value keeps records for a shorter time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, ToSchema)]
pub struct StricterSetting {
    pub name: &'static str,
    /// The value that was in force. For a limit that was not in force, it is `-1`.
    pub before: String,
    pub after: String,
}

/// The retention limits that are new or lower in `after`.
pub(super) fn stricter_retention(before: &TopicConfig, after: &TopicConfig) -> Vec<StricterSetting> {
    let limits = |config: &TopicConfig| [config.retention_ms.map(i64::cast_unsigned), config.retention_bytes];
    let changes = ["retention.ms", "retention.bytes"].into_iter().zip(limits(before).into_iter().zip(limits(after)));
    let stricter = changes.filter_map(|(name, (before, after))| {
        let after = after.filter(|after| before.is_none_or(|before| *after < before))?.to_string();
        Some(StricterSetting { name, before: before.map_or("-1".into(), |limit| limit.to_string()), after })
    });
    stricter.collect()
}

/// The settings that turn key compaction on in `after`, or make it remove records sooner.
pub(super) fn stricter_compaction(before: &TopicConfig, after: &TopicConfig) -> Vec<StricterSetting> {
    let names = match (before.compacts, after.compacts) {
        (_, false) => Vec::new(),
        (false, true) => vec!["cleanup.policy"],
        (true, true) => {
            let spans = ["min.compaction.lag.ms", "max.compaction.lag.ms", "delete.retention.ms"].into_iter();
            let ratio = (after.min_dirty_ratio() < before.min_dirty_ratio()).then_some("min.cleanable.dirty.ratio");
            spans.filter(|name| after.number(name) < before.number(name)).chain(ratio).collect()
        }
    };
    let change = |name| StricterSetting { name, before: before.value(name).into(), after: after.value(name).into() };
    names.into_iter().map(change).collect()
}

//! Asks before records are stored that the topic's retention would remove at once.

use std::time::Duration;

use anyhow::Result;
use siltlog_metadata::Topic;

use super::input::InputPosition;
use crate::terminal;
use crate::values::show_time;

/// Whether the compactor would remove a record with this timestamp now.
pub fn is_expired(topic: &Topic, timestamp_ms: i64, now_ms: i64) -> bool {
    retention_ms(topic).is_some_and(|retention_ms| (0..now_ms.saturating_sub(retention_ms)).contains(&timestamp_ms))
}

/// Returns the topic's retention, or `None` if a record's own timestamp never makes it expire.
pub fn retention_ms(topic: &Topic) -> Option<i64> {
    topic.config.retention_ms.filter(|_| !topic.config.log_append_time)
}

pub fn warning(topic: &Topic, position: &InputPosition, timestamp_ms: i64) -> String {
    format!(
        "warning: {position} is dated {}, which is already older than the topic's retention of {}; the compactor will \
         remove it and any like it, unless a group's hold keeps them. To keep them: siltlog topic alter {} -c retention.ms=-1",
        show_time(timestamp_ms),
        humantime::format_duration(Duration::from_millis(retention_ms(topic).unwrap_or(0) as u64)),
        topic.name
    )
}

pub fn confirm(yes: bool) -> Result<()> {
    terminal::confirm("Store them anyway?", yes)
}

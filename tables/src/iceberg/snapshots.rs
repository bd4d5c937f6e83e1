//! A table's snapshots, and the choice of those that its metadata keeps.
//!
//! The oldest snapshot that is kept is the *floor*. Files are swept by the floor alone, so a snapshot that is thinned
//! out from above it can no longer be found, but a query that has begun on it keeps its files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The table's contents after one commit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Snapshot {
    /// The id of the attempt that made it.
    pub snapshot_id: i64,
    /// The snapshot that it replaced, even if that has been thinned out. An engine that reads only what is new then
    /// sees the gap and fails, instead of missing rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent_snapshot_id: Option<i64>,
    /// The version that it was committed in.
    pub sequence_number: u64,
    pub timestamp_ms: i64,
    /// The URL of its manifest list.
    pub manifest_list: String,
    pub summary: BTreeMap<String, String>,
    pub schema_id: i32,
}

/// What a snapshot did, which tells engines that follow a table whether its rows changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// It only added data files.
    Append,
    /// It added rows and removed others.
    Overwrite,
    /// It changed files, but no rows.
    Replace,
    /// It only removed rows.
    Delete,
}

/// This many of the newest snapshots are all kept, unless their summaries are long.
const RECENT_SNAPSHOTS: usize = 100;
const MIN_RECENT_SNAPSHOTS: usize = 10;
/// A summary has an offset for each partition, so a topic with thousands of them keeps fewer snapshots.
const RECENT_SUMMARY_BYTES: usize = 128 << 10;
const HOUR_MS: i64 = 3_600_000;

impl Operation {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Append => "append",
            Self::Overwrite => "overwrite",
            Self::Replace => "replace",
            Self::Delete => "delete",
        }
    }
}

/// Returns how many of `snapshots`, from the oldest, were replaced at least `retention_ms` ago.
pub(super) fn count_expired(snapshots: &[Snapshot], removal_ms: i64, retention_ms: i64) -> usize {
    let cutoff_ms = removal_ms.saturating_sub(retention_ms);
    snapshots.iter().skip(1).take_while(|successor| successor.timestamp_ms <= cutoff_ms).count()
}

/// Keeps the floor, the newest snapshots, and the first of each hour. A long retention has longer spans than hours, so
/// that it never has more of them than there are recent snapshots.
pub(super) fn thin(snapshots: &mut Vec<Snapshot>, retention_ms: i64) {
    let summary = snapshots.last().into_iter().flat_map(|snapshot| &snapshot.summary);
    let summary_bytes: usize = summary.map(|(name, value)| name.len() + value.len()).sum();
    let recent = (RECENT_SUMMARY_BYTES / summary_bytes.max(1)).clamp(MIN_RECENT_SNAPSHOTS, RECENT_SNAPSHOTS);
    let newest = snapshots.split_off(snapshots.len().saturating_sub(recent));
    let (Some(first), Some(last)) = (snapshots.first(), snapshots.last()) else { return *snapshots = newest };
    // The spans double as the history grows, so that the first snapshot of a longer span was the first of a shorter one.
    let history_ms = (last.timestamp_ms - first.timestamp_ms).min(retention_ms).max(0);
    let hours = (history_ms as u64).div_ceil(HOUR_MS as u64 * recent as u64).next_power_of_two();
    snapshots.dedup_by_key(|snapshot| snapshot.timestamp_ms.div_euclid(HOUR_MS * hours as i64));
    snapshots.extend(newest);
}

/// Returns the newest snapshots that have no gap between them. Only for their times is it known which was current.
pub(super) fn unbroken_tail(snapshots: &[Snapshot]) -> &[Snapshot] {
    let gap = snapshots.windows(2).rposition(|pair| pair[1].parent_snapshot_id != Some(pair[0].snapshot_id));
    &snapshots[gap.map_or(0, |before| before + 1)..]
}

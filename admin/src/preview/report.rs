//! The contents of a preview. The field names are part of the product's interface.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::Serialize;
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::tables::Table;
use siltlog_metadata::{Offset, Partition, Topic};
use utoipa::ToSchema;

use super::StricterSetting;
use crate::ErasureImpact;

/// The records that an operation removes, and the groups that have not read them.
#[derive(Debug, Default, Clone, Serialize, ToSchema)]
pub struct Preview {
    /// Whether the operation itself removes records, now or later, or makes a group skip some.
    pub needs_confirmation: bool,
    #[serde(flatten)]
    pub removed: RemovedRecords,
    /// How far the partitions' start offsets move in total. It exceeds the number of their records where there are gaps
    /// or transactions.
    pub offsets: u64,
    /// The size of the batches that retention would remove if no group held them.
    pub held_bytes: u64,
    /// The partitions from which records are removed.
    pub partitions: Vec<PartitionImpact>,
    /// The groups that lose, skip or hold records, by name.
    pub groups: BTreeMap<String, GroupImpact>,
    /// The tables that have not read records which are removed, by name. For a topic's deletion it has all its tables.
    pub tables: BTreeMap<String, TableImpact>,
    /// Whether `groups` leaves out some groups that the user may not describe.
    pub has_hidden_groups: bool,
    /// Whether records are also removed or skipped in topics that the user may not describe. No figure counts them.
    pub has_hidden_topics: bool,
    /// The changed settings that keep records for a shorter time than before.
    pub stricter_settings: Vec<StricterSetting>,
    /// Only an erasure has it. Its `records` include aborted ones, and it leaves `groups` and `tables` empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub erasure: Option<ErasureImpact>,
}

/// How many records an operation removes, and why.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
pub struct RemovedRecords {
    /// The records that are removed for any reason. They include the superseded, keyless, unblocked and aborted records
    /// and the expired tombstones.
    pub records: u64,
    /// Key compaction removes these because a later record has the same key.
    pub superseded_records: u64,
    /// Key compaction removes these because they have no key.
    pub keyless_records: u64,
    /// Key compaction removes these because they have been kept for `delete.retention.ms`.
    pub expired_tombstones: u64,
    /// Retention removes these because a trim or key compaction removes the younger records that they have waited
    /// behind.
    pub unblocked_records: u64,
    /// These belong to the transaction that is aborted.
    pub aborted_records: u64,
    /// The preview had no time or memory to judge these for key compaction, so more records may be removed than it
    /// says.
    pub uncounted_records: u64,
    /// No removed record has a later timestamp than this. It is null if none has a timestamp, and for an abort.
    pub newest_timestamp: Option<i64>,
}

/// What an operation removes from one partition.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct PartitionImpact {
    pub topic: String,
    pub partition: u32,
    #[schema(value_type = i64)]
    pub start_offset: Offset,
    #[schema(value_type = i64)]
    pub new_start_offset: Offset,
    #[schema(value_type = i64)]
    pub end_offset: Offset,
    #[serde(flatten)]
    pub removed: RemovedRecords,
}

/// What an operation means for one group's unread records.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
pub struct GroupImpact {
    /// The number of partitions that contribute to any of the other figures.
    pub partitions: u32,
    /// Unread records that are removed from the start of their partitions.
    pub lost_records: u64,
    /// Further unread records that retention removes within ten minutes, unless the group reads on.
    pub soon_lost_records: u64,
    /// Unread records that key compaction removes.
    pub compacted_records: u64,
    /// Further unread records that key compaction may remove, in partitions where not all were judged.
    pub uncounted_records: u64,
    /// Unread records that a hold keeps for the time being. The hold may be another group's.
    pub held_records: u64,
    /// The size of the batches that the group's own hold keeps.
    pub held_bytes: u64,
    /// Unread records that the group skips. If its offsets are deleted, these are the records that a consumer which
    /// starts at the end skips.
    pub skipped_records: u64,
    /// No skipped record has a later timestamp than this.
    pub newest_skipped_timestamp: Option<i64>,
}

/// What an operation means for the records that one table has not read. A table keeps the rows that it has.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
pub struct TableImpact {
    /// Unread records that a trim or a purge removes, and that the table will never have.
    pub missed_records: u64,
    /// Unread records that retention or key compaction removes only once the table has read them. The preview counts
    /// them as removed.
    pub held_records: u64,
    /// Unread records of a topic that is deleted. The table misses those that it has not read when the topic is purged.
    pub pending_records: u64,
}

/// What an operation does in one partition.
pub(super) struct PartitionPreview {
    pub impact: PartitionImpact,
    pub held_bytes: u64,
    pub groups: BTreeMap<String, GroupImpact>,
    pub tables: BTreeMap<String, TableImpact>,
}

impl Preview {
    /// Leaves out the groups and partitions that `authorizer` does not allow describing. The totals stay, because
    /// whoever may change a topic's settings must be told what that removes from it.
    pub(super) fn visible_to(mut self, authorizer: &Authorizer) -> Self {
        let group_count = self.groups.len();
        self.groups.retain(|group, _| authorizer.may(Describe, Resource::Group(group)));
        self.has_hidden_groups = self.groups.len() < group_count;
        self.partitions.retain(|partition| authorizer.may(Describe, Resource::Topic(&partition.topic)));
        self
    }

    pub(super) fn add(&mut self, PartitionPreview { impact, held_bytes, groups, tables }: PartitionPreview) {
        self.removed += impact.removed;
        self.offsets += (impact.new_start_offset - impact.start_offset) as u64;
        self.held_bytes += held_bytes;
        for (group, group_impact) in
            groups.into_iter().filter(|(_, group_impact)| *group_impact != GroupImpact::default())
        {
            *self.groups.entry(group).or_default() += GroupImpact { partitions: 1, ..group_impact };
        }
        for (table, table_impact) in tables.into_iter().filter(|(_, impact)| *impact != TableImpact::default()) {
            *self.tables.entry(table).or_default() += table_impact;
        }
        if impact.new_start_offset > impact.start_offset || impact.removed != RemovedRecords::default() {
            self.partitions.push(impact);
        }
    }
}

impl PartitionImpact {
    pub(crate) fn unchanged(topic: &Topic, index: u32, partition: &Partition) -> Self {
        Self {
            topic: topic.name.to_string(),
            partition: index,
            start_offset: partition.start_offset(),
            new_start_offset: partition.start_offset(),
            end_offset: partition.end_offset(),
            removed: RemovedRecords::default(),
        }
    }
}

impl PartitionPreview {
    /// A preview in which nothing happens to the partition.
    pub fn new(topic: &Topic, index: u32, partition: &Partition) -> Self {
        let impact = PartitionImpact::unchanged(topic, index, partition);
        Self { impact, held_bytes: 0, groups: BTreeMap::new(), tables: BTreeMap::new() }
    }

    /// The impact on the named group, which starts out empty.
    pub fn group(&mut self, name: &str) -> &mut GroupImpact {
        self.groups.entry(name.to_owned()).or_default()
    }

    /// The impact on a table, which starts out empty.
    pub fn table(&mut self, table: &Table) -> &mut TableImpact {
        self.tables.entry(table.definition.name.clone()).or_default()
    }
}

impl AddAssign for RemovedRecords {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.superseded_records += other.superseded_records;
        self.keyless_records += other.keyless_records;
        self.expired_tombstones += other.expired_tombstones;
        self.unblocked_records += other.unblocked_records;
        self.aborted_records += other.aborted_records;
        self.uncounted_records += other.uncounted_records;
        self.newest_timestamp = self.newest_timestamp.max(other.newest_timestamp);
    }
}

impl AddAssign for GroupImpact {
    fn add_assign(&mut self, other: Self) {
        self.partitions += other.partitions;
        self.lost_records += other.lost_records;
        self.soon_lost_records += other.soon_lost_records;
        self.compacted_records += other.compacted_records;
        self.uncounted_records += other.uncounted_records;
        self.held_records += other.held_records;
        self.held_bytes += other.held_bytes;
        self.skipped_records += other.skipped_records;
        self.newest_skipped_timestamp = self.newest_skipped_timestamp.max(other.newest_skipped_timestamp);
    }
}

impl AddAssign for TableImpact {
    fn add_assign(&mut self, other: Self) {
        self.missed_records += other.missed_records;
        self.held_records += other.held_records;
        self.pending_records += other.pending_records;
    }
}

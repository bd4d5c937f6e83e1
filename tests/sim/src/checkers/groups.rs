//! Checks consumer groups and holds. It reads the true chain fact by fact, and compares that with what the members were
//! told.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::groups::OffsetAndMetadata;
use siltlog_metadata::{Fact, State, TopicIdPartition};

use crate::topics::SIZE_LIMITED;

/// The group whose members share the plain partitions.
pub const SHARED_GROUP: &str = "shared";
/// A group without members. The operator commits its offset in `SIZE_LIMITED`, and sets and releases its hold.
pub const HOLDING_GROUP: &str = "keeper";
/// A member commits `generation * OFFSETS_PER_GENERATION + sequence`. The generation is the one in which the member got
/// the partition, and the sequence only grows. So an offset shows who sent it, and in what order.
pub const OFFSETS_PER_GENERATION: i64 = 1_000_000;

/// A model of the offsets of `SHARED_GROUP`, and of the hold and the losses of `HOLDING_GROUP`.
#[derive(Default)]
pub struct GroupChecker {
    last_sequence: i64,
    /// For each partition, the latest generation in which a member was told that it owns the partition.
    assigned_generations: BTreeMap<TopicIdPartition, i64>,
    committed: BTreeMap<TopicIdPartition, i64>,
    /// The partitions that have had an acknowledged offset commit since this set was last cleared.
    pub acknowledged_partitions: BTreeSet<TopicIdPartition>,
    is_held: bool,
    /// The committed offset of `HOLDING_GROUP`.
    holder_offset: i64,
    /// The start offset of `SIZE_LIMITED`.
    start_offset: i64,
    /// How many records retention has removed that `HOLDING_GROUP` had not read.
    lost_records: u64,
}

impl GroupChecker {
    pub fn next_sequence(&mut self) -> i64 {
        self.last_sequence += 1;
        self.last_sequence
    }

    /// Notes that a member was given `partition` in `generation`.
    pub fn on_assigned(&mut self, partition: TopicIdPartition, generation: i32) {
        let latest = self.assigned_generations.entry(partition).or_default();
        *latest = i64::from(generation).max(*latest);
    }

    /// Checks that an offset whose commit was acknowledged to a member is in the chain.
    pub fn on_acknowledged(&mut self, offset: &OffsetAndMetadata) {
        assert!(
            self.committed.get(&offset.topic_partition) >= Some(&offset.offset),
            "an acknowledged offset is not in the chain"
        );
        self.acknowledged_partitions.insert(offset.topic_partition);
    }

    pub fn on_fact(&mut self, fact: &Fact) {
        match fact {
            Fact::OffsetsCommitted(committed) if committed.group == SHARED_GROUP => {
                for OffsetAndMetadata { topic_partition: partition, offset, .. } in &committed.offsets {
                    assert!(
                        offset / OFFSETS_PER_GENERATION >= self.assigned_generations[partition],
                        "a member committed after its partition was another's"
                    );
                    assert!(self.committed.insert(*partition, *offset) <= Some(*offset), "an offset has gone back");
                }
            }
            Fact::OffsetsCommitted(committed) if committed.group == HOLDING_GROUP => {
                self.holder_offset = committed.offsets[0].offset
            }
            Fact::HoldChanged(changed) => self.is_held = changed.hold_ms.is_some(),
            Fact::Trimmed(trimmed) if trimmed.topic == SIZE_LIMITED.topic() => {
                let unread = trimmed.start_offset - self.holder_offset.max(self.start_offset);
                assert!(!self.is_held || unread <= 0, "retention has passed a hold");
                (self.start_offset, self.lost_records) =
                    (trimmed.start_offset, self.lost_records + unread.max(0) as u64);
            }
            _ => {}
        }
    }

    /// Asserts that the state records exactly the loss that this model has counted.
    pub fn assert_agrees_with(&self, head: &State) {
        let lost_records =
            head.group(HOLDING_GROUP).map_or(0, |group| group.positions().map(|position| position.lost_records).sum());
        assert_eq!(lost_records, self.lost_records, "a group's loss is not what retention took from it");
    }
}

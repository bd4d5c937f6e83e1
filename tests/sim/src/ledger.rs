//! What must hold of groups. It reads the true chain fact by fact, and hears from the members.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::groups::OffsetAndMetadata;
use siltlog_metadata::{Fact, State, TopicIdPartition};

use crate::history::AGED;

/// The group whose members share the plain partitions.
pub const SHARED: &str = "shared";
/// The group that is no member's, reads the aged partition, and holds it now and then.
pub const KEEPER: &str = "keeper";
/// A member's offset is the generation in which it got the partition, times this, plus a number that only grows.
pub const SPAN: i64 = 1_000_000;

#[derive(Default)]
pub struct Ledger {
    numbers: i64,
    /// The latest generation in which a member was told that it has the partition.
    granted: BTreeMap<TopicIdPartition, i64>,
    committed: BTreeMap<TopicIdPartition, i64>,
    /// Those that have had an acknowledged commit since this was last cleared.
    pub heard: BTreeSet<TopicIdPartition>,
    is_held: bool,
    kept_from: i64,
    start_offset: i64,
    lost: u64,
}

impl Ledger {
    pub fn next_number(&mut self) -> i64 {
        self.numbers += 1;
        self.numbers
    }

    pub fn granted(&mut self, part: TopicIdPartition, generation: i32) {
        let latest = self.granted.entry(part).or_default();
        *latest = i64::from(generation).max(*latest);
    }

    pub fn acknowledged(&mut self, offset: &OffsetAndMetadata) {
        assert!(
            self.committed.get(&offset.topic_partition) >= Some(&offset.offset),
            "an acknowledged offset is not in the chain"
        );
        self.heard.insert(offset.topic_partition);
    }

    pub fn read(&mut self, fact: &Fact) {
        match fact {
            Fact::OffsetsCommitted(committed) if committed.group == SHARED => {
                for OffsetAndMetadata { topic_partition: part, offset, .. } in &committed.offsets {
                    assert!(
                        offset / SPAN >= self.granted[part],
                        "a member committed after its partition was another's"
                    );
                    assert!(self.committed.insert(*part, *offset) <= Some(*offset), "an offset has gone back");
                }
            }
            Fact::OffsetsCommitted(committed) if committed.group == KEEPER => {
                self.kept_from = committed.offsets[0].offset
            }
            Fact::HoldChanged(changed) => self.is_held = changed.hold_ms.is_some(),
            Fact::Trimmed(trimmed) if trimmed.topic == AGED.topic() => {
                let unread = trimmed.start_offset - self.kept_from.max(self.start_offset);
                assert!(!self.is_held || unread <= 0, "retention has passed a hold");
                (self.start_offset, self.lost) = (trimmed.start_offset, self.lost + unread.max(0) as u64);
            }
            _ => {}
        }
    }

    pub fn assert_agrees_with(&self, head: &State) {
        let lost = head.group(KEEPER).map_or(0, |group| group.positions().map(|position| position.lost_records).sum());
        assert_eq!(lost, self.lost, "a group's loss is not what retention took from it");
    }
}

//! Where a partition's start meets the groups that have not read that far: holds stop it, and the rest lose records.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use siltlog_store::Guard;

use super::fact::OffsetsLost;
use super::{Group, Part};
use crate::TopicId;
use crate::state::fact::{Fact, Trimmed};
use crate::state::{Partition, Refusal, State, Topic};

/// A new start for a partition, with what `decide` needs to know of it and cannot read.
#[derive(Clone, PartialEq, Message)]
pub struct Cut {
    #[prost(uint32, tag = "1")]
    pub partition: u32,
    #[prost(int64, tag = "2")]
    pub before: i64,
    #[prost(message, repeated, tag = "3")]
    pub overdue: Vec<Overdue>,
    #[prost(message, repeated, tag = "4")]
    pub tallies: Vec<Tally>,
}

/// Retention would have taken the records before an offset this long ago.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Overdue {
    #[prost(int64, tag = "1")]
    pub by_ms: i64,
    #[prost(int64, tag = "2")]
    pub before: i64,
}

/// How many records lie between an offset and the cut, where key compaction has left gaps.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Tally {
    #[prost(int64, tag = "1")]
    pub from_offset: i64,
    #[prost(uint64, tag = "2")]
    pub records: u64,
}

/// The groups that hold one topic.
pub struct Holds<'a> {
    topic: TopicId,
    groups: Vec<(&'a Group, i64)>,
}

impl From<(u32, i64)> for Cut {
    fn from((partition, before): (u32, i64)) -> Self {
        Self { partition, before, ..Self::default() }
    }
}

impl<'a> Holds<'a> {
    /// Each group with its hold and its first unread offset. Where it has committed nothing, it has read nothing.
    pub fn on(&self, partition: u32) -> impl Iterator<Item = (&'a Group, i64, i64)> + Send {
        let part = Part { topic: self.topic, partition };
        let unread_from = move |group: &Group| group.position(part).map_or(0, |position| position.committed.offset);
        self.groups.iter().map(move |&(group, hold_ms)| (group, hold_ms, unread_from(group)))
    }

    /// How far they let `cut` go.
    pub fn allow(&self, cut: &Cut) -> i64 {
        let allowed = self.on(cut.partition).map(|(_, hold_ms, unread_from)| {
            let overdue = cut.overdue.iter().filter(|overdue| overdue.by_ms >= hold_ms);
            overdue.map(|overdue| overdue.before).fold(unread_from, i64::max)
        });
        allowed.fold(cut.before, i64::min)
    }
}

impl State {
    pub fn holds(&self, topic: TopicId) -> Holds<'_> {
        Holds { topic, groups: self.groups_of(topic).filter_map(|group| Some((group, group.hold_ms?))).collect() }
    }

    /// The offsets that each group loses if `part` comes to start at `before`.
    pub fn unread(&self, part: Part, before: i64) -> impl Iterator<Item = (&Group, Range<i64>)> + Send {
        let partition = self.any_topic(part.topic).and_then(|topic| topic.partition(part.partition));
        let start_offset = partition.map_or(before, Partition::start_offset);
        self.groups_of(part.topic).filter_map(move |group| {
            let committed = Some(group.position(part)?.committed.offset).filter(|offset| *offset >= 0)?;
            Some((group, committed.max(start_offset)..before)).filter(|(_, offsets)| !offsets.is_empty())
        })
    }

    /// An operator's trim goes through holds, and retention's does not.
    pub(in crate::state) fn trims(
        &self,
        topic: &Topic,
        cuts: &[Cut],
        is_retention: bool,
    ) -> Result<Vec<Fact>, Refusal> {
        let holds = (is_retention && Guard::HonoursHolds.is_on()).then(|| self.holds(topic.id));
        let mut starts = BTreeMap::<u32, (i64, &Cut, &Partition)>::new();
        for cut in cuts {
            let partition = topic.partition(cut.partition).ok_or(Refusal::NoSuchPartition)?;
            if cut.before > partition.end_offset() {
                return Err(Refusal::OffsetOutOfRange);
            }
            let start_offset = holds.as_ref().map_or(cut.before, |holds| holds.allow(cut));
            if start_offset > starts.get(&cut.partition).map_or(partition.start_offset(), |start| start.0) {
                starts.insert(cut.partition, (start_offset, cut, partition));
            }
        }
        let mut facts = Vec::new();
        for (index, (start_offset, cut, partition)) in starts {
            let part = Part { topic: topic.id, partition: index };
            for (group, offsets) in self.unread(part, start_offset) {
                let tally = cut.tallies.iter().find(|tally| (tally.from_offset..cut.before) == offsets);
                let records = tally.map_or_else(|| partition.records_in(offsets.clone()), |tally| tally.records);
                facts.extend((records > 0).then(|| Fact::lost(&group.name, part, offsets, records)));
            }
            facts.push(Fact::Trimmed(Trimmed { topic: topic.id, partition: index, start_offset }));
        }
        Ok(facts)
    }
}

impl Fact {
    pub(super) fn lost(group: &str, part: Part, offsets: Range<i64>, records: u64) -> Self {
        let (from_offset, until_offset) = (offsets.start, offsets.end);
        Self::OffsetsLost(OffsetsLost { group: group.to_owned(), part, from_offset, until_offset, records })
    }
}

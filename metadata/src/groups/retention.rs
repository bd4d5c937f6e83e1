//! Where a partition's start meets the groups that have not read that far: holds stop it, and the rest lose records.

use std::collections::BTreeMap;
use std::ops::Range;

use prost::Message;
use siltlog_guards::Guard;

use super::fact::{OffsetsLost, Run};
use super::position::POSITION_BYTES;
use super::{Group, MAX_GROUPS_BYTES, Position, TopicIdPartition};
use crate::fact::{Fact, Trimmed};
use crate::{Partition, Refusal, State, Topic, TopicId};

/// A new start for a partition, with what `decide` needs to know of it and cannot read.
#[derive(Clone, PartialEq, Message)]
pub struct Cut {
    #[prost(uint32, tag = "1")]
    pub partition: u32,
    #[prost(int64, tag = "2")]
    pub before: i64,
    #[prost(message, repeated, tag = "3")]
    pub overdue: Vec<Overdue>,
    /// By offset.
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

/// How many records lie between an offset and the cut, where there are gaps or transactions.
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

impl Cut {
    fn tally(&self, from_offset: i64) -> Option<u64> {
        let at = self.tallies.binary_search_by_key(&from_offset, |tally| tally.from_offset).ok()?;
        Some(self.tallies[at].records)
    }
}

impl From<(u32, i64)> for Cut {
    fn from((partition, before): (u32, i64)) -> Self {
        Self { partition, before, ..Self::default() }
    }
}

impl<'a> Holds<'a> {
    /// Each group with its hold and its first unread offset. Where it has committed nothing, it has read nothing.
    pub fn on(&self, partition: u32) -> impl Iterator<Item = (&'a Group, i64, i64)> + Send {
        let part = TopicIdPartition { topic: self.topic, partition };
        self.groups.iter().map(move |&(group, hold_ms)| (group, hold_ms, group.unread_from(part).unwrap_or(0)))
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

    /// The offsets that each group will never read if `part` comes to start at `before`.
    pub fn unread(&self, part: TopicIdPartition, before: i64) -> impl Iterator<Item = (&Group, Range<i64>)> + Send {
        let partition = self.any_partition(part.topic, part.partition);
        let start_offset = partition.map_or(before, Partition::start_offset);
        self.groups_of(part.topic).filter_map(move |group| {
            Some((group, group.unread_from(part)?.max(start_offset)..before)).filter(|(_, offsets)| !offsets.is_empty())
        })
    }

    /// An operator's trim goes through holds and open transactions, and retention's does not.
    pub(crate) fn trims(&self, topic: &Topic, cuts: &[Cut], is_retention: bool) -> Result<Vec<Fact>, Refusal> {
        let holds = (is_retention && Guard::HonoursHolds.is_on()).then(|| self.holds(topic.id));
        let mut starts = BTreeMap::<u32, (i64, &Cut, &Partition)>::new();
        for cut in cuts {
            let partition = topic.partition(cut.partition).ok_or(Refusal::NoSuchPartition)?;
            if cut.before > partition.end_offset() {
                return Err(Refusal::OffsetOutOfRange);
            }
            let start_offset = holds.as_ref().map_or(cut.before, |holds| holds.allow(cut));
            let start_offset = if is_retention { start_offset.min(partition.stable_offset()) } else { start_offset };
            if start_offset > starts.get(&cut.partition).map_or(partition.start_offset(), |start| start.0) {
                starts.insert(cut.partition, (start_offset, cut, partition));
            }
        }
        let (mut facts, mut size_bytes) = (Vec::new(), self.groups.size_bytes);
        for group in self.groups_of(topic.id).take_while(|_| !starts.is_empty()) {
            let runs = starts.iter().filter_map(|(&index, &(until_offset, cut, partition))| {
                let part = TopicIdPartition { topic: topic.id, partition: index };
                let from_offset = group.unread_from(part)?.max(partition.start_offset());
                let tally = || cut.tally(from_offset).filter(|_| cut.before == until_offset);
                let count = || tally().unwrap_or_else(|| partition.records_in(from_offset..until_offset));
                let records = (from_offset < until_offset).then(count).filter(|records| *records > 0)?;
                if group.position(part).is_none() {
                    size_bytes = Some(size_bytes + POSITION_BYTES).filter(|size| *size <= MAX_GROUPS_BYTES)?;
                }
                Some(Run { part, from_offset, until_offset, records })
            });
            facts.extend(Fact::lost(&group.name, runs.collect()));
        }
        let trimmed = |(partition, (start_offset, _, _))| Trimmed { topic: topic.id, partition, start_offset };
        facts.extend(starts.into_iter().map(trimmed).map(Fact::Trimmed));
        Ok(facts)
    }
}

impl Group {
    /// For a topic in which it has an offset. With no commit in `part`, a group that only assigns itself partitions is
    /// taken not to want this one.
    pub fn unread_from(&self, part: TopicIdPartition) -> Option<i64> {
        let position = self.position(part);
        position.and_then(Position::offset).or_else(|| match self.hold_ms {
            Some(_) => Some(0),
            None => self.subscribes().then(|| position.map_or(0, |position| position.awaited_from)),
        })
    }

    /// Whether its members, present or last, are consumers.
    pub fn subscribes(&self) -> bool {
        self.membership.metadata.protocol_type == super::CONSUMER
    }
}

impl Fact {
    pub(super) fn lost(group: &str, runs: Vec<Run>) -> Option<Self> {
        (!runs.is_empty()).then(|| Self::OffsetsLost(OffsetsLost { group: group.to_owned(), runs }))
    }
}

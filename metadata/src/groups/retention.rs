//! What happens when a partition's start reaches records that a group has not read: a hold stops retention, and any
//! other group loses the records.

use std::collections::BTreeMap;
use std::ops::Range;

use super::position::POSITION_BYTES;
use super::{CONSUMER, Group, LostRange, MAX_GROUPS_BYTES, OffsetsLost, Position};
use crate::log::AcceptedCut;
use crate::{Cut, Fact, Offset, Overdue, Partition, State, TopicId, TopicIdPartition};

/// The groups that hold one topic's records back from retention.
pub struct Holds<'a> {
    topic: TopicId,
    /// Each group with its hold in milliseconds.
    groups: Vec<(&'a Group, i64)>,
}

impl<'a> Holds<'a> {
    /// Each group with its hold and its first unread offset in `partition`. A group that has committed nothing there
    /// has read nothing.
    pub fn on(&self, partition: u32) -> impl Iterator<Item = (&'a Group, i64, Offset)> + Send {
        let topic_partition = TopicIdPartition { topic: self.topic, partition };
        self.groups
            .iter()
            .map(move |&(group, hold_ms)| (group, hold_ms, group.unread_from(topic_partition).unwrap_or(Offset::ZERO)))
    }

    /// The offset up to which the holds let `cut` go.
    pub fn allow(&self, cut: &Cut) -> Offset {
        let allowed = self.on(cut.partition).map(|(_, hold_ms, unread_from)| {
            let overdue = cut.overdue.iter().filter(|overdue| overdue.by_ms >= hold_ms);
            overdue.map(Overdue::before).fold(unread_from, Offset::max)
        });
        allowed.fold(cut.before(), Offset::min)
    }
}

impl State {
    pub fn holds(&self, topic: TopicId) -> Holds<'_> {
        Holds { topic, groups: self.groups_of(topic).filter_map(|group| Some((group, group.hold_ms?))).collect() }
    }

    /// The offsets that each group will never read if the partition comes to start at `before`.
    pub fn unread(
        &self,
        topic_partition: TopicIdPartition,
        before: Offset,
    ) -> impl Iterator<Item = (&Group, Range<Offset>)> + Send {
        let partition = self.any_partition(topic_partition.topic, topic_partition.partition);
        let start_offset = partition.map_or(before, Partition::start_offset);
        self.groups_of(topic_partition.topic).filter_map(move |group| {
            Some((group, group.unread_from(topic_partition)?.max(start_offset)..before))
                .filter(|(_, offsets)| !offsets.is_empty())
        })
    }
}

impl Group {
    /// The group's first unread offset in a partition of a topic in which it has some offset. Returns `None` if the
    /// group does not want the partition: it has no commit there and no hold, and only assigns partitions to itself.
    pub fn unread_from(&self, topic_partition: TopicIdPartition) -> Option<Offset> {
        let position = self.position(topic_partition);
        position.and_then(Position::offset).or_else(|| match self.hold_ms {
            Some(_) => Some(Offset::ZERO),
            None => self.subscribes().then(|| position.map_or(Offset::ZERO, Position::awaited_from)),
        })
    }

    /// Whether the group's members are consumers, or its last members were.
    pub fn subscribes(&self) -> bool {
        self.membership.metadata.protocol_type == CONSUMER
    }
}

/// The facts that record what each group loses by these cuts, which are keyed by partition.
pub(crate) fn losses_from_cuts(state: &State, topic: TopicId, cuts: &BTreeMap<u32, AcceptedCut<'_>>) -> Vec<Fact> {
    let (mut facts, mut size_bytes) = (Vec::new(), state.groups.size_bytes);
    for group in state.groups_of(topic).take_while(|_| !cuts.is_empty()) {
        let ranges = cuts.iter().filter_map(|(&partition, cut)| {
            let topic_partition = TopicIdPartition { topic, partition };
            let from_offset = group.unread_from(topic_partition)?.max(cut.partition.start_offset());
            let until_offset = cut.start_offset;
            let records =
                (from_offset < until_offset).then(|| cut.records_from(from_offset)).filter(|records| *records > 0)?;
            // A loss needs a position to be kept in. It goes unrecorded if the groups have no room for another.
            if group.position(topic_partition).is_none() {
                size_bytes = Some(size_bytes + POSITION_BYTES).filter(|size| *size <= MAX_GROUPS_BYTES)?;
            }
            Some(LostRange { topic_partition, from_offset: from_offset.0, until_offset: until_offset.0, records })
        });
        facts.extend(loss_fact(&group.name, ranges.collect()));
    }
    facts
}

/// One fact for these losses, unless there are none.
pub(super) fn loss_fact(group: &str, ranges: Vec<LostRange>) -> Option<Fact> {
    (!ranges.is_empty()).then(|| Fact::OffsetsLost(OffsetsLost { group: group.to_owned(), ranges }))
}

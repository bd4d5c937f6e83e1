//! What moving a group's offsets would do. The field names are part of the product's interface.

use std::ops::Range;

use serde::Serialize;
use siltlog_metadata::groups::{Position, TopicIdPartition};
use siltlog_metadata::{State, Topic};
use siltlog_reader::{Place, ReadError, Reader};
use utoipa::ToSchema;

use crate::GroupChange;

#[derive(Debug, Default, Serialize, ToSchema)]
pub struct ResetPlan {
    pub partitions: Vec<PartitionReset>,
    /// Offsets that the group passes over. Where it has no commit, they count from the partition's start.
    pub skipped: i64,
    /// Offsets that it reads again.
    pub repeated: i64,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct PartitionReset {
    pub partition: u32,
    pub start_offset: i64,
    pub end_offset: i64,
    /// Before the reset.
    pub committed: Option<i64>,
    /// After it.
    pub offset: Option<i64>,
    /// The count of lost records that it clears.
    pub lost: u64,
    /// Whether records have been removed, and the place that was asked for lies before all that are left.
    pub is_no_longer_kept: bool,
}

impl ResetPlan {
    /// With no place to go `to`, the offsets stay where they are.
    pub async fn new(
        reader: &Reader,
        state: &State,
        group: &str,
        topic: &Topic,
        partitions: Range<u32>,
        to: Option<Place>,
        now_ms: i64,
    ) -> Result<Self, ReadError> {
        let (offsets, removed) = match to {
            Some(to) => (
                reader.offsets_of(state, topic, partitions.clone(), to, now_ms).await?,
                reader.removed(state, topic, partitions.clone(), to, now_ms).await?,
            ),
            None => Default::default(),
        };
        let mut plan = Self::moving(state, group, topic, partitions, &offsets);
        for one in &mut plan.partitions {
            one.is_no_longer_kept = removed.binary_search_by_key(&one.partition, |other| other.partition).is_ok();
        }
        Ok(plan)
    }

    /// Each of `partitions` goes to its own offset, or to its start if that is later. An error says what is wrong.
    pub fn to_offsets(
        state: &State,
        group: &str,
        topic: &Topic,
        partitions: Range<u32>,
        offsets: &[i64],
    ) -> Result<Self, String> {
        if offsets.len() != partitions.len() {
            return Err(format!("there must be one offset for each partition, which makes {}", partitions.len()));
        }
        let chosen = topic.partitions().filter(|(index, _)| partitions.contains(index));
        let kept = chosen.zip(offsets).map(|((index, partition), &offset)| match partition.end_offset() {
            end_offset if (0..=end_offset).contains(&offset) => Ok(offset.max(partition.start_offset())),
            end_offset => Err(format!("partition {index} has no offset {offset}; its end is {end_offset}")),
        });
        let kept: Vec<_> = kept.collect::<Result<_, _>>()?;
        let mut plan = Self::moving(state, group, topic, partitions, &kept);
        for (one, offset) in plan.partitions.iter_mut().zip(offsets) {
            one.is_no_longer_kept = *offset < one.start_offset;
        }
        Ok(plan)
    }

    /// With no `offsets`, nothing moves.
    fn moving(state: &State, group: &str, topic: &Topic, partitions: Range<u32>, offsets: &[i64]) -> Self {
        let (mut plan, mut offsets, group) = (Self::default(), offsets.iter().copied(), state.group(group));
        for (index, partition) in topic.partitions().filter(|(index, _)| partitions.contains(index)) {
            let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
            let position =
                group.and_then(|group| group.position(TopicIdPartition { topic: topic.id, partition: index }));
            let (committed, new) = (position.and_then(Position::offset), offsets.next());
            let moved = new.map_or(0, |new| new - committed.unwrap_or(0).clamp(start_offset, end_offset));
            plan.skipped += moved.max(0);
            plan.repeated += (-moved).max(0);
            plan.partitions.push(PartitionReset {
                partition: index,
                start_offset,
                end_offset,
                committed,
                offset: new.or(committed),
                lost: position.map_or(0, |position| position.lost_records),
                is_no_longer_kept: false,
            });
        }
        plan
    }

    /// The furthest end of the partitions, if `to` is an offset beyond it. That is more likely a slip than a wish.
    pub fn overshoot(topic: &Topic, partitions: &Range<u32>, to: Place) -> Option<i64> {
        let last_end = partitions.clone().filter_map(|index| Some(topic.partition(index)?.end_offset())).max()?;
        matches!(to, Place::Offset(offset) if offset > last_end).then_some(last_end)
    }

    /// The change that carries it out.
    pub fn change(&self, topic: &Topic, evicts: bool) -> GroupChange {
        let offset =
            |one: &PartitionReset| Some((TopicIdPartition { topic: topic.id, partition: one.partition }, one.offset?));
        GroupChange::Reset { offsets: self.partitions.iter().filter_map(offset).collect(), evicts }
    }
}

/// The records of a topic, or of one partition, that retention took before the group had read them.
pub fn lost_in(state: &State, group: &str, topic: &Topic, only: Option<u32>) -> u64 {
    let positions = state.group(group).into_iter().flat_map(|group| group.positions_in(topic.id));
    positions
        .filter(|one| only.is_none_or(|only| only == one.committed.part.partition))
        .map(|one| one.lost_records)
        .sum()
}

//! Plans a reset of a group's offsets, for `siltlog group reset` and the HTTP API. The plan's field names are part of
//! the product's interface.

use std::ops::Range;

use serde::Serialize;
use siltlog_metadata::groups::Position;
use siltlog_metadata::{Offset, State, Topic, TopicIdPartition};
use siltlog_reader::{OffsetSpec, ReadError, Reader};
use utoipa::ToSchema;

use crate::operation::check_not_past_end;
use crate::{AdminError, AdminOperation, GroupChange, PlanError, must_evict};

/// A request to move a group's offsets in one topic, and to clear the losses that are recorded for it there.
pub struct GroupReset<'a> {
    pub group: &'a str,
    pub topic: &'a Topic,
    /// The only partition to reset. `None` resets all of them.
    pub partition: Option<u32>,
    pub to: ResetTo,
    /// Evict the group's members. Without it, a group with active members is refused.
    pub force: bool,
    /// Create the group if it does not exist.
    pub may_create: bool,
}

/// The next record that a group is to read after a reset.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ResetTo {
    /// No offset moves and only the losses are cleared, so the group may have active members.
    Current,
    /// The same place in each partition.
    Place(OffsetSpec),
    /// One offset for each partition, in order.
    Offsets(Vec<Offset>),
}

/// What a reset does to each partition, and how many offsets the group skips or reads again because of it.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct ResetPlan {
    pub partitions: Vec<PartitionReset>,
    /// The number of offsets that the group skips. Where it has no commit, they count from the partition's start.
    pub skipped: i64,
    /// The number of offsets that the group reads again.
    pub repeated: i64,
}

/// What a reset does to one partition.
#[derive(Debug, Serialize, ToSchema)]
pub struct PartitionReset {
    pub partition: u32,
    #[schema(value_type = i64)]
    pub start_offset: Offset,
    #[schema(value_type = i64)]
    pub end_offset: Offset,
    /// The committed offset before the reset.
    #[schema(value_type = Option<i64>)]
    pub committed: Option<Offset>,
    /// The committed offset after the reset.
    #[schema(value_type = Option<i64>)]
    pub offset: Option<Offset>,
    /// The count of lost records that the reset clears.
    pub lost: u64,
    /// Whether records have been removed, and the place that was asked for lies before all that are left.
    pub is_no_longer_kept: bool,
}

impl GroupReset<'_> {
    /// Checks the reset and changes nothing. Returns what it would do, and the operation that does it. `head` must be a
    /// state that is confirmed to be the head.
    pub async fn plan(
        &self,
        reader: &Reader,
        head: &State,
        now_ms: i64,
    ) -> Result<(ResetPlan, AdminOperation), PlanError> {
        let partitions = self.topic.partition_range(self.partition).ok_or(AdminError::NoSuchPartition)?;
        let (plan, change) = match &self.to {
            ResetTo::Current => {
                head.group(self.group).ok_or_else(|| self.no_such_group())?;
                let change = GroupChange::ClearLosses { topic: self.topic.id, partition: self.partition };
                (self.plan_moves(head, partitions, &[]), change)
            }
            ResetTo::Place(place) => {
                check_not_past_end(self.topic, &partitions, *place)?;
                let evicts = self.evicts(head)?;
                self.with_change(self.plan_to_place(reader, head, partitions, *place, now_ms).await?, evicts)
            }
            ResetTo::Offsets(offsets) => {
                let evicts = self.evicts(head)?;
                self.with_change(self.plan_to_offsets(head, partitions, offsets)?, evicts)
            }
        };
        Ok((plan, AdminOperation::ChangeGroup { group: self.group.to_owned(), change }))
    }

    /// How many records of the reset's partitions retention removed before the group had read them, according to
    /// `state`.
    pub fn lost_records(&self, state: &State) -> u64 {
        let positions = state.group(self.group).into_iter().flat_map(|group| group.positions_in(self.topic.id));
        positions
            .filter(|position| self.partition.is_none_or(|index| index == position.committed.topic_partition.partition))
            .map(|position| position.lost_records)
            .sum()
    }

    /// Whether moving the offsets evicts the group's members. It fails if the group's offsets may not be moved.
    fn evicts(&self, head: &State) -> Result<bool, AdminError> {
        match head.group(self.group) {
            Some(group) => must_evict(head, group, self.force),
            None if self.may_create => Ok(false),
            None => Err(self.no_such_group()),
        }
    }

    fn no_such_group(&self) -> AdminError {
        AdminError::NoSuchGroup(self.group.to_owned())
    }

    /// Pairs `plan` with the change that commits its offsets.
    fn with_change(&self, plan: ResetPlan, evicts: bool) -> (ResetPlan, GroupChange) {
        let offset = |reset: &PartitionReset| {
            Some((TopicIdPartition { topic: self.topic.id, partition: reset.partition }, reset.offset?))
        };
        let offsets = plan.partitions.iter().filter_map(offset).collect();
        (plan, GroupChange::Reset { offsets, evicts })
    }

    async fn plan_to_place(
        &self,
        reader: &Reader,
        state: &State,
        partitions: Range<u32>,
        place: OffsetSpec,
        now_ms: i64,
    ) -> Result<ResetPlan, ReadError> {
        let offsets = reader.offsets_of(state, self.topic, partitions.clone(), place, now_ms).await?;
        let removed = reader.trimmed_partitions(state, self.topic, partitions.clone(), place, now_ms).await?;
        let mut plan = self.plan_moves(state, partitions, &offsets);
        for reset in &mut plan.partitions {
            reset.is_no_longer_kept = removed.binary_search_by_key(&reset.partition, |other| other.partition).is_ok();
        }
        Ok(plan)
    }

    /// Moves each of `partitions` to its own offset, or to its start if that is later.
    fn plan_to_offsets(
        &self,
        state: &State,
        partitions: Range<u32>,
        offsets: &[Offset],
    ) -> Result<ResetPlan, PlanError> {
        if offsets.len() != partitions.len() {
            let why = format!("there must be one offset for each partition, which makes {}", partitions.len());
            return Err(PlanError::InvalidOffsets(why));
        }
        let chosen = self.topic.partitions().filter(|(index, _)| partitions.contains(index));
        let kept = chosen.zip(offsets).map(|((index, partition), &offset)| match partition.end_offset() {
            end_offset if (Offset::ZERO..=end_offset).contains(&offset) => Ok(offset.max(partition.start_offset())),
            end_offset => Err(format!("partition {index} has no offset {offset}; its end is {end_offset}")),
        });
        let kept: Vec<_> = kept.collect::<Result<_, _>>().map_err(PlanError::InvalidOffsets)?;
        let mut plan = self.plan_moves(state, partitions, &kept);
        for (reset, offset) in plan.partitions.iter_mut().zip(offsets) {
            reset.is_no_longer_kept = *offset < reset.start_offset;
        }
        Ok(plan)
    }

    /// Moves `partitions` to `offsets`, in order. If `offsets` is empty, every partition keeps its committed offset.
    fn plan_moves(&self, state: &State, partitions: Range<u32>, offsets: &[Offset]) -> ResetPlan {
        let (topic, group) = (self.topic, state.group(self.group));
        let (mut plan, mut offsets) = (ResetPlan::default(), offsets.iter().copied());
        for (index, partition) in topic.partitions().filter(|(index, _)| partitions.contains(index)) {
            let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
            let position =
                group.and_then(|group| group.position(TopicIdPartition { topic: topic.id, partition: index }));
            let (committed, new) = (position.and_then(Position::offset), offsets.next());
            let moved = new.map_or(0, |new| new - committed.unwrap_or(Offset::ZERO).clamp(start_offset, end_offset));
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
}

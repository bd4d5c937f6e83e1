//! Tracks the offset commits that this node has received and that the state does not show yet.
//!
//! A commit that matches the state must still be written if one in flight would change the offset first. And a commit
//! that has waited for a read of the head must not be submitted after a later one for the same partition.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_metadata::TopicIdPartition;
use siltlog_metadata::groups::OffsetAndMetadata;

use crate::GroupError;

/// The budget for offsets that have been submitted and have no outcome yet.
const MAX_SUBMITTED_BYTES: u64 = 64 << 20;

/// The offset commits in flight on this node, for all groups.
#[derive(Clone, Default)]
pub(crate) struct InFlightOffsetCommits(Arc<Mutex<InFlightState>>);

/// What [`InFlightOffsetCommits`] keeps under its lock.
#[derive(Default)]
struct InFlightState {
    /// Sets are numbered in order of arrival, and this is the latest number.
    last_number: u64,
    submitted_bytes: u64,
    /// A group has an entry only while it has a [`OffsetCommitSet`].
    groups: BTreeMap<String, GroupInFlight>,
}

/// One group's offset commits in flight.
#[derive(Default)]
struct GroupInFlight {
    /// How many [`OffsetCommitSet`]s the group has.
    set_count: usize,
    partitions: BTreeMap<TopicIdPartition, PartitionInFlight>,
}

/// What one group has submitted for one partition.
#[derive(Default)]
struct PartitionInFlight {
    /// The offsets that have been submitted and have no outcome yet, by the number of their set.
    submitted: BTreeMap<u64, Vec<OffsetAndMetadata>>,
    /// The greatest number of any set that has been submitted for this partition.
    last_number: u64,
}

/// Offset commits that arrived together. They count as in flight until this is dropped.
pub(crate) struct OffsetCommitSet {
    in_flight: InFlightOffsetCommits,
    group: String,
    number: u64,
    offsets: Vec<OffsetAndMetadata>,
    submitted_bytes: u64,
}

impl InFlightOffsetCommits {
    /// Numbers a set that has just arrived.
    pub fn register(&self, group: &str, offsets: Vec<OffsetAndMetadata>) -> OffsetCommitSet {
        let mut state = self.0.lock();
        state.last_number += 1;
        state.groups.entry(group.to_owned()).or_default().set_count += 1;
        OffsetCommitSet {
            in_flight: self.clone(),
            group: group.to_owned(),
            number: state.last_number,
            offsets,
            submitted_bytes: 0,
        }
    }
}

impl OffsetCommitSet {
    /// Whether a commit in flight has a different offset or metadata for one of this set's partitions.
    pub fn has_conflict(&self) -> bool {
        let state = self.in_flight.0.lock();
        self.offsets.iter().any(|own| {
            let partition = state.groups[&self.group].partitions.get(&own.topic_partition);
            partition.is_some_and(|partition| partition.submitted.values().flatten().any(|other| other != own))
        })
    }

    /// Calls `submit`, unless the set would then land after one that arrived later, or the budget is used up.
    pub fn submit<T>(&mut self, submit: impl FnOnce() -> T) -> Result<T, GroupError> {
        let state = &mut *self.in_flight.0.lock();
        let partitions = &mut state.groups.get_mut(&self.group).expect("this set keeps it there").partitions;
        let mut submitted = self.offsets.iter().filter_map(|own| partitions.get(&own.topic_partition));
        if submitted.any(|partition| partition.last_number > self.number) {
            return Err(GroupError::Superseded);
        }
        if state.submitted_bytes >= MAX_SUBMITTED_BYTES {
            return Err(GroupError::Busy);
        }
        for offset in &self.offsets {
            let partition = partitions.entry(offset.topic_partition).or_default();
            partition.submitted.entry(self.number).or_default().push(offset.clone());
            partition.last_number = self.number;
        }
        self.submitted_bytes =
            self.group.len() as u64 + self.offsets.iter().map(OffsetAndMetadata::size_bytes).sum::<u64>();
        state.submitted_bytes += self.submitted_bytes;
        Ok(submit())
    }
}

impl Drop for OffsetCommitSet {
    fn drop(&mut self) {
        let state = &mut *self.in_flight.0.lock();
        state.submitted_bytes -= self.submitted_bytes;
        let group = state.groups.get_mut(&self.group).expect("this set keeps it there");
        group.set_count -= 1;
        for offset in &self.offsets {
            group
                .partitions
                .entry(offset.topic_partition)
                .and_modify(|partition| _ = partition.submitted.remove(&self.number));
        }
        if group.set_count == 0 {
            state.groups.remove(&self.group);
        }
    }
}

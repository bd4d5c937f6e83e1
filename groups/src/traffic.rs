//! The offset commits that a node has in hand, of which the state cannot tell.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_metadata::groups::{OffsetAndMetadata, TopicIdPartition};

use crate::GroupError;

/// For offsets that have been submitted and have no outcome yet.
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Default)]
pub(crate) struct Traffic(Arc<Mutex<Board>>);

#[derive(Default)]
struct Board {
    last_number: u64,
    submitted_bytes: u64,
    /// Only those that have a [`Batch`].
    groups: BTreeMap<String, Road>,
}

#[derive(Default)]
struct Road {
    batches: usize,
    lanes: BTreeMap<TopicIdPartition, Lane>,
}

#[derive(Default)]
struct Lane {
    /// By the number of their batch.
    submitted: BTreeMap<u64, Vec<OffsetAndMetadata>>,
    /// The greatest number that has been among them.
    last_number: u64,
}

/// Commits that came together, from their arrival until they have an outcome.
pub(crate) struct Batch {
    traffic: Traffic,
    group: String,
    number: u64,
    offsets: Vec<OffsetAndMetadata>,
    submitted_bytes: u64,
}

impl Traffic {
    pub fn admit(&self, group: &str, offsets: Vec<OffsetAndMetadata>) -> Batch {
        let mut board = self.0.lock();
        board.last_number += 1;
        board.groups.entry(group.to_owned()).or_default().batches += 1;
        Batch { traffic: self.clone(), group: group.to_owned(), number: board.last_number, offsets, submitted_bytes: 0 }
    }
}

impl Batch {
    /// Whether a commit is on its way that would change what this one says.
    pub fn is_contested(&self) -> bool {
        let board = self.traffic.0.lock();
        self.offsets.iter().any(|own| {
            let lane = board.groups[&self.group].lanes.get(&own.part);
            lane.is_some_and(|lane| lane.submitted.values().flatten().any(|other| other != own))
        })
    }

    /// Calls `submit`, unless the batch would then land after one that came later, or too much is waiting.
    pub fn submit<T>(&mut self, submit: impl FnOnce() -> T) -> Result<T, GroupError> {
        let board = &mut *self.traffic.0.lock();
        let lanes = &mut board.groups.get_mut(&self.group).expect("this batch keeps it there").lanes;
        if self.offsets.iter().filter_map(|own| lanes.get(&own.part)).any(|lane| lane.last_number > self.number) {
            return Err(GroupError::Overtaken);
        }
        if board.submitted_bytes >= MAX_BYTES {
            return Err(GroupError::Busy);
        }
        for offset in &self.offsets {
            let lane = lanes.entry(offset.part).or_default();
            lane.submitted.entry(self.number).or_default().push(offset.clone());
            lane.last_number = self.number;
        }
        self.submitted_bytes =
            self.group.len() as u64 + self.offsets.iter().map(OffsetAndMetadata::size_bytes).sum::<u64>();
        board.submitted_bytes += self.submitted_bytes;
        Ok(submit())
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let board = &mut *self.traffic.0.lock();
        board.submitted_bytes -= self.submitted_bytes;
        let road = board.groups.get_mut(&self.group).expect("this batch keeps it there");
        road.batches -= 1;
        for offset in &self.offsets {
            road.lanes.entry(offset.part).and_modify(|lane| _ = lane.submitted.remove(&self.number));
        }
        if road.batches == 0 {
            board.groups.remove(&self.group);
        }
    }
}

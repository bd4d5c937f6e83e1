//! Which records belong to aborted transactions. The index says so, in the same state that leads to the records.

use std::ops::Range;

use siltlog_metadata::{Abort, Extent, Partition};
use siltlog_segment::Placed;

use crate::{ReadError, Reader};

/// The aborted transactions that overlap some offsets of a partition.
#[derive(Debug, Default, Clone)]
pub struct Aborted {
    /// By producer and offset. One producer's never overlap.
    aborts: Vec<Abort>,
}

impl Aborted {
    pub fn new(mut aborts: Vec<Abort>) -> Self {
        aborts.sort_unstable_by_key(|abort| (abort.producer_id, abort.marker_offset));
        Self { aborts }
    }

    pub fn all(&self) -> &[Abort] {
        &self.aborts
    }

    /// The one that the batch is part of, or is the marker of.
    pub fn of(&self, placed: &Placed) -> Option<&Abort> {
        let place = (placed.batch.transactor()?, placed.base_offset);
        let next =
            self.aborts.get(self.aborts.partition_point(|abort| (abort.producer_id, abort.marker_offset) < place))?;
        (next.producer_id == place.0 && next.first_offset <= place.1).then_some(next)
    }

    /// Whether a reader of committed records passes over the batch.
    pub fn hides(&self, placed: &Placed) -> bool {
        placed.batch.is_marker() || self.of(placed).is_some()
    }
}

impl Reader {
    /// Reads only the lists that have such an abort, and no block of records.
    pub async fn aborted(&self, partition: &Partition, offsets: Range<i64>) -> Result<Aborted, ReadError> {
        let mut aborts = Vec::new();
        for top in partition.extents_aborting(offsets.clone()) {
            let mut walk = self.walk_within(top, offsets.start.max(partition.start_offset()));
            while let Some(leaf) = walk.next_where(0, |extent| extent.aborts_before(offsets.end)).await? {
                aborts.extend(leaf.abort_list().iter().filter(|abort| abort.overlaps(&offsets)));
            }
        }
        Ok(Aborted::new(aborts))
    }

    /// The batches of an extent of height 0, but for markers and those that are aborted or not yet stable.
    pub async fn committed_batches(&self, partition: &Partition, leaf: &Extent) -> Result<Vec<Placed>, ReadError> {
        let (aborted, mut batches) = (self.aborted(partition, leaf.offsets.clone()).await?, self.batches(leaf).await?);
        batches.retain(|placed| placed.end_offset() <= partition.stable_offset() && !aborted.hides(placed));
        Ok(batches)
    }
}

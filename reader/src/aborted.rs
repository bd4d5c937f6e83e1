//! Finds out which records belong to aborted transactions. The aborts are kept in the index, so they come from the same
//! state as the records.

use std::ops::Range;

use bytes::Bytes;
use siltlog_metadata::{Abort, Extent, Offset, Partition};
use siltlog_segment::PlacedBatch;

use crate::{ReadError, Reader, batches_in};

/// The aborted transactions that overlap some offsets of a partition.
#[derive(Debug, Default, Clone)]
pub struct AbortedTransactions {
    /// The aborts are sorted by producer and then by offset. The transactions of one producer never overlap.
    aborts: Vec<Abort>,
}

impl AbortedTransactions {
    pub fn new(mut aborts: Vec<Abort>) -> Self {
        aborts.sort_unstable_by_key(|abort| (abort.producer_id, abort.marker_offset));
        Self { aborts }
    }

    pub fn all(&self) -> &[Abort] {
        &self.aborts
    }

    /// The aborted transaction that the batch belongs to, or whose marker it is.
    pub fn abort_of(&self, placed: &PlacedBatch) -> Option<&Abort> {
        let key = (placed.batch.transactional_producer_id()?, placed.base_offset);
        let next =
            self.aborts.get(self.aborts.partition_point(|abort| (abort.producer_id, abort.marker_offset()) < key))?;
        (next.producer_id == key.0 && next.first_offset() <= key.1).then_some(next)
    }

    /// Whether a reader of committed records skips the batch, because it is a marker or was aborted.
    pub fn hides(&self, placed: &PlacedBatch) -> bool {
        placed.batch.is_marker() || self.abort_of(placed).is_some()
    }
}

impl Reader {
    /// Finds the aborted transactions that overlap `offsets`. It reads only the extent lists that hold such an abort,
    /// and no block of records.
    pub async fn aborted(
        &self,
        partition: &Partition,
        offsets: Range<Offset>,
    ) -> Result<AbortedTransactions, ReadError> {
        let mut aborts = Vec::new();
        for top in partition.extents_aborting(offsets.clone()) {
            let mut walk = self.walk_within(&top, offsets.start.max(partition.start_offset()));
            while let Some(leaf) = walk.next_where(0, |extent| extent.aborts_before(offsets.end)).await? {
                aborts.extend(leaf.abort_list().iter().filter(|abort| abort.overlaps(&offsets)));
            }
        }
        Ok(AbortedTransactions::new(aborts))
    }

    /// The batches of a leaf extent, leaving out markers, aborted batches, those beyond the last stable offset, and
    /// erased records.
    pub async fn committed_batches(&self, partition: &Partition, leaf: &Extent) -> Result<Vec<PlacedBatch>, ReadError> {
        let (aborted, mut batches) = (self.aborted(partition, leaf.offsets.clone()).await?, self.batches(leaf).await?);
        batches.retain(|placed| placed.end_offset() <= partition.stable_offset() && !aborted.hides(placed));
        self.hide_erased(partition, leaf, batches).await
    }

    /// Like [`Self::committed_batches`], from the leaf's own bytes. The caller must stop at the last stable offset.
    pub async fn committed_batches_in(
        &self,
        partition: &Partition,
        leaf: &Extent,
        bytes: Result<Bytes, ReadError>,
    ) -> Result<Vec<PlacedBatch>, ReadError> {
        let (aborted, mut batches) = (self.aborted(partition, leaf.offsets.clone()).await?, batches_in(leaf, bytes?)?);
        batches.retain(|placed| !aborted.hides(placed));
        self.hide_erased(partition, leaf, batches).await
    }
}

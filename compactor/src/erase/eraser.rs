//! Leaves erased records out of a copy, and keeps the counts of aborted records right.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use siltlog_metadata::erasures::ErasureFilter;
use siltlog_metadata::{Abort, Extent, Offset, OpenTransaction, Partition, Removal};
use siltlog_reader::{AbortedTransactions, PartitionExtent, ReadError, Reader};
use siltlog_segment::{BatchError, PlacedBatch};
use siltlog_store::Host;

use crate::PartitionId;
use crate::segment_writer::ExtentEdit;
use crate::swap::Swap;

/// What one copy removes. It removes nothing from the partitions that have not been added.
#[derive(Default)]
pub(crate) struct Eraser {
    partitions: BTreeMap<PartitionId, PartitionEraser>,
}

struct PartitionEraser {
    /// The partition as it was when the copy was planned.
    partition: Partition,
    filter: Arc<ErasureFilter>,
    /// The aborts that overlap each input, by the input's end offset.
    aborted: BTreeMap<Offset, AbortedTransactions>,
    removed_records: u64,
    /// How many records have been removed from each aborted transaction whose count is yet to be corrected, by the
    /// offset of its marker.
    uncounted: BTreeMap<Offset, u64>,
}

pub(super) fn is_in_open_transaction(placed: &PlacedBatch, open: &[OpenTransaction]) -> bool {
    let producer_id = placed.batch.transactional_producer_id();
    open.iter().any(|open| Some(open.producer_id) == producer_id && open.first_offset() < placed.end_offset())
}

impl Eraser {
    /// Has the records that `filter` names removed from an input of the copy.
    pub async fn add(
        &mut self,
        reader: &Reader,
        input: &PartitionExtent<'_>,
        filter: &Arc<ErasureFilter>,
    ) -> Result<(), ReadError> {
        let offsets = input.extent.offsets.clone();
        let aborted = reader.aborted(input.partition, offsets.clone()).await?;
        let eraser =
            self.partitions.entry((input.topic.id, input.partition_index)).or_insert_with(|| PartitionEraser {
                partition: input.partition.clone(),
                filter: filter.clone(),
                aborted: BTreeMap::new(),
                removed_records: 0,
                uncounted: BTreeMap::new(),
            });
        eraser.aborted.insert(offsets.end, aborted);
        Ok(())
    }

    /// Filters the batches of a leaf, and corrects the leaf's counts of aborted records. A partition's leaves must come
    /// in order.
    pub async fn filter(
        &mut self,
        host: &Host,
        partition_id: PartitionId,
        leaf: &mut Extent,
        mut batches: Vec<PlacedBatch>,
    ) -> Result<Vec<PlacedBatch>, ReadError> {
        let Some(eraser) = self.partitions.get_mut(&partition_id) else { return Ok(batches) };
        if eraser.filter.overlaps(leaf.offsets.clone()) {
            let (filter, open) = (eraser.filter.clone(), eraser.partition.open_transactions().to_vec());
            let thin = move |placed: PlacedBatch| {
                let stays =
                    !filter.overlaps(placed.base_offset..placed.end_offset()) || is_in_open_transaction(&placed, &open);
                let is_erased = |offset, key: &[u8]| filter.is_erased(offset, key);
                let kept = if stays { Some(placed.clone()) } else { placed.without_erased(is_erased)? };
                Ok((placed, kept))
            };
            let thinned: Result<Vec<_>, BatchError> =
                host.offload(move || batches.into_iter().map(thin).collect()).await;
            let thinned = thinned.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            thinned.iter().for_each(|(placed, kept)| eraser.count(placed, kept.as_ref()));
            batches = thinned.into_iter().filter_map(|(_, kept)| kept).collect();
        }
        correct_aborts(leaf, &mut eraser.uncounted);
        Ok(batches)
    }

    /// Tells the swap which partitions lose records, and corrects the aborts whose markers were not among the inputs.
    pub async fn finish(&mut self, reader: &Reader, swap: &mut Swap<'_>) -> Result<(), ReadError> {
        for (&partition_id, eraser) in self.partitions.iter_mut().filter(|(_, eraser)| eraser.removed_records > 0) {
            swap.remove(partition_id, Removal::erasure());
            recount_aborts(reader, (partition_id, &eraser.partition), &mut eraser.uncounted, swap).await?;
        }
        Ok(())
    }

    /// How many records a swap has removed that landed in all partitions but those `left_out`.
    pub fn removed_records(&self, left_out: &BTreeSet<PartitionId>) -> u64 {
        self.partitions.iter().filter(|(id, _)| !left_out.contains(id)).map(|(_, eraser)| eraser.removed_records).sum()
    }
}

impl PartitionEraser {
    fn count(&mut self, placed: &PlacedBatch, kept: Option<&PlacedBatch>) {
        let removed = (placed.batch.record_count() - kept.map_or(0, |kept| kept.batch.record_count())) as u64;
        self.removed_records += removed;
        let aborted = self.aborted.range(placed.records_end_offset()..).next().filter(|_| removed > 0);
        if let Some(marker_offset) = aborted.and_then(|(_, aborted)| aborted.abort_of(placed)).map(Abort::marker_offset)
        {
            *self.uncounted.entry(marker_offset).or_default() += removed;
        }
    }
}

/// Takes removed records off the counts of aborts, which `uncounted` names by the offsets of their markers. Only the
/// index changes, since a marker's batch does not hold the count.
pub(super) async fn recount_aborts(
    reader: &Reader,
    (partition_id, partition): (PartitionId, &Partition),
    uncounted: &mut BTreeMap<Offset, u64>,
    swap: &mut Swap<'_>,
) -> Result<(), ReadError> {
    while let Some((&marker_offset, _)) = uncounted.first_key_value() {
        let old = reader.walk(partition, marker_offset).next_leaf().await?;
        let old = old.filter(|old| old.abort_at(marker_offset).is_some()).expect("the abort came from there");
        let mut new = old.clone();
        correct_aborts(&mut new, uncounted);
        swap.add(ExtentEdit { partition_id, old: vec![old], new: vec![new] });
    }
    Ok(())
}

fn correct_aborts(leaf: &mut Extent, uncounted: &mut BTreeMap<Offset, u64>) {
    let Some(aborts) = leaf.aborts.as_mut().filter(|_| !uncounted.is_empty()) else { return };
    for abort in &mut Arc::make_mut(aborts).list {
        let removed = uncounted.remove(&abort.marker_offset()).unwrap_or(0).min(abort.records);
        abort.records -= removed;
        leaf.totals.hidden -= removed;
    }
}

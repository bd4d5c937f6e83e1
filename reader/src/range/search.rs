//! Reads every block of a partition that can hold some keys, for an erasure. Unlike a range, it includes aborted and
//! uncommitted records, and it goes on past damage and reports which offsets that has hidden.

use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::join_all;
use siltlog_metadata::{Extent, Offset, Partition, TopicId};
use siltlog_segment::{BatchError, PlacedBatch};

use super::by_key::MAX_EXTENTS;
use super::step::MAX_LEAVES;
use crate::{KeyLookup, Progress, ReadError, Reader, batches_in};

/// What to look for, and what to make of the batches that are read.
pub struct KeySearch<'a, T> {
    pub lookup: &'a KeyLookup,
    /// It gets the batches of one leaf, without markers and erased records, and the offsets that are searched. It
    /// is called on a thread that may block.
    pub examine: Arc<LeafExaminer<T>>,
    pub on_progress: &'a (dyn Fn(Progress) + Sync),
}

pub type LeafExaminer<T> = dyn Fn(&[PlacedBatch], Range<Offset>) -> Result<T, BatchError> + Send + Sync;

/// Offsets that could not be searched, and the damage that is the cause.
pub type UnsearchedRange = (Range<Offset>, ReadError);

/// About how much is loaded together, and how many such loads one partition has in flight.
const LOAD_BYTES: usize = 4 << 20;
const PARALLEL_LOADS: usize = 3;

impl Reader {
    /// Gives `take` the result for each leaf of `offsets` that the key indexes do not rule out, in any order.
    pub async fn search_keys<T: Send + 'static>(
        &self,
        (topic, index): (TopicId, u32),
        partition: &Partition,
        offsets: Range<Offset>,
        search: &KeySearch<'_, T>,
        mut take: impl FnMut(T),
    ) -> Result<Vec<UnsearchedRange>, ReadError> {
        let mut unsearched = self.search_offsets(partition, offsets, search, &mut take).await?;
        // The compactor may have replaced an object since the search began, so damage counts only if it is met again.
        let mut earlier = Vec::new();
        while !unsearched.is_empty() && unsearched != earlier {
            let latest = self.latest_partition(topic, index).await?;
            earlier = std::mem::take(&mut unsearched);
            for (offsets, _) in &earlier {
                unsearched.extend(self.search_offsets(&latest, offsets.clone(), search, &mut take).await?);
            }
        }
        Ok(unsearched)
    }

    async fn search_offsets<T: Send + 'static>(
        &self,
        partition: &Partition,
        offsets: Range<Offset>,
        search: &KeySearch<'_, T>,
        take: &mut impl FnMut(T),
    ) -> Result<Vec<UnsearchedRange>, ReadError> {
        let within = |extent: &Extent| extent.offsets.start.max(offsets.start)..extent.offsets.end.min(offsets.end);
        let mut unsearched = Vec::new();
        let mut note = |extent: &Extent, error| match error {
            ReadError::Damaged { .. } => {
                unsearched.push((within(extent), error));
                Ok(())
            }
            error => Err(error),
        };
        let mut walk = self.walk(partition, offsets.start);
        loop {
            let mut extents = Vec::new();
            while extents.len() < MAX_EXTENTS
                && let Some(extent) = walk.next().filter(|extent| extent.offsets.start < offsets.end)
            {
                if !extent.is_page() {
                    extents.push(extent);
                } else if let Err(error) = walk.enter(&extent).await {
                    note(&extent, error)?;
                }
            }
            if extents.is_empty() {
                return Ok(unsearched);
            }
            let lists = join_all(extents.iter().map(|extent| self.leaves_with_keys(search.lookup, extent))).await;
            let mut leaves = Vec::new();
            for (extent, list) in extents.iter().zip(lists) {
                match list {
                    Ok(list) => leaves.extend(list.into_iter().filter(|leaf| !within(leaf).is_empty())),
                    Err(error) => note(extent, error)?,
                }
            }
            let advance = |bytes| (search.on_progress)(Progress::Advanced { bytes });
            advance(batch_bytes(&extents).saturating_sub(batch_bytes(&leaves)));
            let loads = loads_of(&leaves).map(|leaves| self.examine_leaves(partition, leaves, &offsets, search));
            let mut loads = futures_util::stream::iter(Vec::from_iter(loads)).buffered(PARALLEL_LOADS);
            while let Some(results) = loads.next().await {
                for (leaf, result) in results {
                    advance(leaf.totals.batch_bytes);
                    match result {
                        Ok(found) => take(found),
                        Err(error) => note(leaf, error)?,
                    }
                }
            }
        }
    }

    async fn leaves_with_keys(&self, lookup: &KeyLookup, extent: &Extent) -> Result<Vec<Extent>, ReadError> {
        let candidates = self.candidates(lookup, extent).await?;
        if candidates.may_be_in(extent) {
            self.candidate_leaves(lookup, extent, &candidates).await
        } else {
            Ok(Vec::new())
        }
    }

    async fn examine_leaves<'a, T: Send + 'static>(
        &self,
        partition: &Partition,
        leaves: &'a [Extent],
        offsets: &Range<Offset>,
        search: &KeySearch<'_, T>,
    ) -> Vec<(&'a Extent, Result<T, ReadError>)> {
        let (loaded, _memory) = self.load_step(leaves, LOAD_BYTES).await;
        let mut results = Vec::with_capacity(leaves.len());
        for (leaf, bytes) in leaves.iter().zip(loaded) {
            let result = async {
                let mut batches = self.hide_erased(partition, leaf, batches_in(leaf, bytes?)?).await?;
                batches.retain(|placed| !placed.batch.is_marker());
                let (examine, offsets) = (search.examine.clone(), offsets.clone());
                let _permit = self.decompression.core_permits.acquire().await;
                let found = self.manifest.host().offload(move || examine(&batches, offsets)).await;
                found.map_err(|error| ReadError::damaged(&leaf.block, error))
            };
            results.push((leaf, result.await));
        }
        results
    }
}

fn batch_bytes(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.totals.batch_bytes).sum()
}

/// Divides `leaves` into runs that are loaded together.
fn loads_of(mut leaves: &[Extent]) -> impl Iterator<Item = &[Extent]> {
    std::iter::from_fn(move || {
        let mut size_bytes = 0;
        let fits = |leaf: &&Extent| {
            let has_room = size_bytes < LOAD_BYTES;
            size_bytes += leaf.bytes.len();
            has_room
        };
        let count = leaves.iter().take(MAX_LEAVES).take_while(fits).count();
        leaves.split_off(..count).filter(|load| !load.is_empty())
    })
}

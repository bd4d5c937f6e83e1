//! Leaves erased records out of what is read, until the compactor has removed them.
//!
//! Invariant: whatever gives records to a user takes its batches through [`without_erased`]. [`Reader::batches`] and
//! [`batches_in`](crate::batches_in) give the stored ones, for the compactor and for measurements.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::erasures::ErasureFilter;
use siltlog_metadata::{Extent, Offset, Partition, State, TopicId};
use siltlog_segment::{BatchError, PlacedBatch};

use crate::fetch::resolve;
use crate::{Fetch, FetchPartition, FetchedPartition, ReadError, Reader};

/// For each partition in which one consumer's last answer had only erased records, the offsets that it passed.
///
/// Some clients cannot get past an empty batch, and ask for the same offset again. Their next fetch goes on from the
/// end of the run, so they get through any number of erased records, and no single fetch takes long.
#[derive(Default)]
pub(crate) struct ErasedRuns(BTreeMap<(TopicId, u32), Range<Offset>>);

/// The partition's filter, if `offsets` may hold an erased record.
pub(crate) fn filter_over(partition: &Partition, offsets: Range<Offset>) -> Option<&Arc<ErasureFilter>> {
    partition.erasure_filter().filter(|filter| filter.overlaps(offsets))
}

/// The batch without its erased records, or `None` if it has no others. It may take long.
pub(crate) fn without_erased(filter: &ErasureFilter, placed: PlacedBatch) -> Result<Option<PlacedBatch>, BatchError> {
    if !filter.overlaps(placed.base_offset..placed.records_end_offset()) {
        return Ok(Some(placed));
    }
    placed.without_erased(|offset, key| filter.is_erased(offset, key))
}

impl Reader {
    /// Removes the erased records from `batches`, which belong to `leaf`.
    pub async fn hide_erased(
        &self,
        partition: &Partition,
        leaf: &Extent,
        batches: Vec<PlacedBatch>,
    ) -> Result<Vec<PlacedBatch>, ReadError> {
        let Some(filter) = filter_over(partition, leaf.offsets.clone()).cloned() else { return Ok(batches) };
        let hide = move || -> Result<_, BatchError> {
            batches.into_iter().filter_map(|placed| without_erased(&filter, placed).transpose()).collect()
        };
        let _permit = self.decompression.core_permits.acquire().await;
        self.manifest.host().offload(hide).await.map_err(|error| ReadError::damaged(&leaf.block, error))
    }
}

impl ErasedRuns {
    /// Moves each offset of `fetch` past the run in which it lies.
    pub fn skip<'a>(&self, state: &State, fetch: &'a Fetch) -> Cow<'a, Fetch> {
        if self.0.is_empty() {
            return Cow::Borrowed(fetch);
        }
        let run_end = |request: &FetchPartition| {
            let (topic, partition) = resolve(state, request).ok()?;
            let run = self.0.get(&(topic.id, request.partition)).filter(|run| run.contains(&request.offset))?;
            Some(run.end).filter(|end| *end <= fetch.isolation.end_of(partition))
        };
        let past_run = |request: &FetchPartition| FetchPartition {
            offset: run_end(request).unwrap_or(request.offset),
            ..request.clone()
        };
        Cow::Owned(Fetch { partitions: fetch.partitions.iter().map(past_run).collect(), ..*fetch })
    }

    /// Remembers the runs in `results`, which answer what [`Self::skip`] has made of `fetch`.
    pub fn record(&mut self, state: &State, fetch: &Fetch, results: &mut [Result<FetchedPartition, ReadError>]) {
        for (request, result) in fetch.partitions.iter().zip(results) {
            let Ok(fetched) = result else { continue };
            let is_run = fetched.batches.is_empty() && fetched.next_offset > request.offset;
            if !is_run && self.0.is_empty() {
                continue;
            }
            let Ok((topic, partition)) = resolve(state, request) else { continue };
            let (key, passed) = ((topic.id, request.partition), request.offset..fetched.next_offset);
            fetched.ends_in_gap |= is_run;
            if is_run && filter_over(partition, passed.clone()).is_some() {
                self.0.insert(key, passed);
            } else {
                self.0.remove(&key);
            }
        }
    }
}

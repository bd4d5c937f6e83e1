//! Finds the segments in which extents have erased records. It reads only the blocks in the erasures' ranges, and no
//! more of a segment once it has found one.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::StreamExt;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::erasures::ErasureFilter;
use siltlog_metadata::{BlockLocation, Extent, Offset, Partition, TopicId};
use siltlog_reader::ReadError;
use siltlog_segment::{BatchError, PlacedBatch};

use super::eraser::is_in_open_transaction;
use super::{Findings, Obstacle, Targets};
use crate::prefetch::{LeafReader, leaves};
use crate::{CompactError, Compactor, PassMode, Progress};

/// What some batches hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Held {
    Nothing,
    /// They have erased records, but only in open transactions.
    Uncommitted,
    Erased,
}

/// An extent that overlaps its partition's ranges.
struct Candidate<'a> {
    index: u32,
    partition: &'a Partition,
    filter: &'a Arc<ErasureFilter>,
    extent: Extent,
}

/// How many segments are searched at once.
pub(super) const PARALLEL_SEARCHES: usize = 4;

impl Compactor {
    /// Searches the live extents of one state.
    pub(super) async fn search_live(&self, mode: PassMode, targets: &Targets) -> Result<Findings, CompactError> {
        let (state, mut findings) = (self.manifest.snapshot(), Findings::default());
        let mut candidates = BTreeMap::<(Object, TopicId), Vec<Candidate<'_>>>::new();
        for (&topic, target) in targets {
            for (&index, filter) in &target.filters {
                let Some(partition) = state.any_partition(topic, index) else { continue };
                let mut walk = self.reader.walk(partition, filter.ranges()[0].start);
                loop {
                    match walk.next_where(1, |extent| filter.overlaps(extent.offsets.clone())).await {
                        Ok(None) => break,
                        Ok(Some(extent)) if self.is_known_clean(topic, index, &extent) => {}
                        Ok(Some(extent)) => {
                            let entry = candidates.entry((Object::of(&extent.block), topic)).or_default();
                            entry.push(Candidate { index, partition, filter, extent });
                        }
                        Err(error) => {
                            self.note_unreadable(error)?;
                            findings.obstruct(topic, Obstacle::Damage);
                        }
                    }
                }
            }
        }
        // The segments are taken in groups, so that a backlog can be sealed in between.
        for group in Vec::from_iter(candidates).chunks(8 * PARALLEL_SEARCHES) {
            let searches = Vec::from_iter(group.iter().map(|((_, topic), found)| self.search_extents(*topic, found)));
            let outcomes: Vec<_> = futures_util::stream::iter(searches).buffered(PARALLEL_SEARCHES).collect().await;
            for (&((object, topic), ref found), outcome) in group.iter().zip(outcomes) {
                match (outcome, &found[0].extent.block.location) {
                    (Ok(Held::Nothing), _) => {}
                    (Ok(Held::Uncommitted), _) => findings.obstruct(topic, Obstacle::OpenTransaction),
                    (Ok(Held::Erased), BlockLocation::Sealed(sealed)) => {
                        findings.add(topic, object, sealed, self.is_damaged(&found[0].extent));
                    }
                    // An extent is still fresh only if it could not be sealed.
                    (Ok(Held::Erased), _) => findings.obstruct(topic, Obstacle::Damage),
                    (Err(error), _) => {
                        self.note_unreadable(error)?;
                        findings.obstruct(topic, Obstacle::Damage);
                    }
                }
            }
            Box::pin(self.seal_if_urgent(mode)).await?;
        }
        Ok(findings)
    }

    fn is_known_clean(&self, topic: TopicId, index: u32, extent: &Extent) -> bool {
        let key = (extent.block.segment, index, extent.offsets.end);
        self.hints.lock().erasures.by_topic.get(&topic).is_some_and(|known| known.clean_extents.contains(&key))
    }

    /// Searches the extents that one topic has in one segment.
    async fn search_extents(&self, topic: TopicId, candidates: &[Candidate<'_>]) -> Result<Held, ReadError> {
        let mut most = Held::Nothing;
        for Candidate { index, partition, filter, extent } in candidates {
            let mut leaves = leaves(&self.reader, [(extent, partition.start_offset())]).await?.concat();
            leaves.retain(|leaf| filter.overlaps(leaf.offsets.clone()));
            let (filter, open) = (Arc::clone(filter), partition.open_transactions().to_vec());
            let examine = move |placed: &PlacedBatch| {
                let has_any = filter.overlaps(placed.base_offset..placed.end_offset())
                    && has_erased(placed, |offset, key| filter.is_erased(offset, key))?;
                Ok(match has_any {
                    false => Held::Nothing,
                    true if is_in_open_transaction(placed, &open) => Held::Uncommitted,
                    true => Held::Erased,
                })
            };
            match self.search_leaves(leaves, examine).await? {
                Held::Erased => return Ok(Held::Erased),
                Held::Uncommitted => most = Held::Uncommitted,
                Held::Nothing => {
                    let key = (extent.block.segment, *index, extent.offsets.end);
                    self.hints.lock().erasures.by_topic.entry(topic).or_default().clean_extents.insert(key);
                }
            }
        }
        Ok(most)
    }

    /// Examines each batch of the leaves, until one is found to hold erased records that can be removed.
    pub(super) async fn search_leaves(
        &self,
        leaves: Vec<Extent>,
        examine: impl Fn(&PlacedBatch) -> Result<Held, BatchError> + Send + Sync + 'static,
    ) -> Result<Held, ReadError> {
        let window_bytes = (self.window_bytes() / PARALLEL_SEARCHES).min(8 << 20);
        let (mut leaf_reader, examine) = (LeafReader::new(&self.reader, leaves, window_bytes), Arc::new(examine));
        let mut most = Held::Nothing;
        while most < Held::Erased
            && let Some((leaf, batches)) = leaf_reader.next().await?
        {
            let examine = examine.clone();
            let examine_all = move || batches.iter().try_fold(most, |most, placed| Ok(most.max(examine(placed)?)));
            let outcome: Result<Held, BatchError> = self.manifest.host().offload(examine_all).await;
            most = outcome.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            self.report_progress(Progress::Advanced { bytes: leaf.totals.batch_bytes });
        }
        Ok(most)
    }
}

/// Whether the batch has a record whose offset and key `is_erased` accepts.
fn has_erased(placed: &PlacedBatch, is_erased: impl Fn(Offset, &[u8]) -> bool) -> Result<bool, BatchError> {
    let mut has_any = false;
    if !placed.batch.is_marker() {
        placed.for_each_key(|offset, record| has_any |= record.key.is_some_and(|key| is_erased(offset, key)))?;
    }
    Ok(has_any)
}

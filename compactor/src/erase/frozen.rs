//! Removes erased records from frozen states that share their objects, as the points of a backup do.
//!
//! Such a state has no chain, so its swaps are applied to it directly. An extent that several states have is rewritten
//! once, and they share the result. The log's ranges say nothing about records that it has dropped since, so whole
//! segments are searched.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::erasures::ErasureStage;
use siltlog_metadata::{Abort, BlockLocation, Extent, Offset, SegmentId, State, StorageClass};
use siltlog_reader::{PartitionExtent, ReadError};
use siltlog_records::erased::ErasedRecords;
use siltlog_segment::{BatchError, PlacedBatch};

use super::eraser::recount_aborts;
use super::{Target, Targets};
use crate::prefetch::{EXTENT_OVERHEAD_BYTES, LeafReader, leaves};
use crate::segment_writer::{ExtentEdit, SegmentOptions, SegmentWriter};
use crate::sizing::SegmentAffinity;
use crate::swap::Swap;
use crate::{CompactError, Compactor, PartitionId, Progress};

/// Applies one set of erasures to frozen states. It does least work if it is given the oldest state first.
pub struct FrozenEraser {
    /// The state that has the erasures.
    latest: Arc<State>,
    /// Whether each object that has been searched holds erased records.
    searched: BTreeMap<Object, bool>,
    rewritten: BTreeMap<ExtentKey, RewrittenExtent>,
}

/// An extent's partition, segment and end offset.
type ExtentKey = (PartitionId, SegmentId, Offset);

/// The copy of an extent that has no erased records.
struct RewrittenExtent {
    old: Extent,
    new: Vec<Extent>,
    thinned: Vec<ThinnedBatch>,
}

/// A transactional batch that has lost records. Whether those count as open or as aborted differs from state to state.
struct ThinnedBatch {
    producer_id: i64,
    base_offset: Offset,
    removed_records: u64,
}

impl FrozenEraser {
    /// `objects` are those that `latest` refers to. They need no search if the log has been rewritten.
    pub fn new(latest: Arc<State>, objects: impl Iterator<Item = Object>) -> Self {
        let is_rewritten = latest.all_erasures().all(|erasures| erasures.last().stage() > ErasureStage::Hidden);
        let searched = objects.filter(|_| is_rewritten).map(|object| (object, false)).collect();
        Self { latest, searched, rewritten: BTreeMap::new() }
    }

    /// Returns the state of the compactor's manifest without its erased records, or `None` if it needs no change. The
    /// compactor must be able to read what it has written, and what those of earlier calls have.
    pub async fn erase(&mut self, compactor: &Compactor) -> Result<Option<State>, CompactError> {
        let state = compactor.manifest.snapshot();
        let targets = self.targets(&state);
        if targets.is_empty() {
            return Ok(None);
        }
        let inputs = self.search(compactor, &state, &targets).await?;
        let is_new = |input: &&PartitionExtent<'_>| self.rewritten_copy(input).is_none();
        for group in groups(inputs.values().map(|extents| extents.iter().filter(is_new)), compactor.window_bytes()) {
            Box::pin(self.rewrite(compactor, group)).await?;
        }

        let (mut edited, mut swap) = (state.with_erasures_of(&self.latest), Swap::new(compactor));
        let mut uncounted = BTreeMap::<PartitionId, BTreeMap<Offset, u64>>::new();
        for input in inputs.values().flatten() {
            let (id, copy) = (partition_id(input), self.rewritten_copy(input).expect("each input has been rewritten"));
            swap.add(ExtentEdit { partition_id: id, old: vec![copy.old.clone()], new: copy.new.clone() });
            for &ThinnedBatch { producer_id, base_offset, removed_records } in &copy.thinned {
                let aborted = compactor.reader.aborted(input.partition, base_offset..base_offset + 1).await?;
                match aborted.all().iter().find(|abort| abort.producer_id == producer_id).map(Abort::marker_offset) {
                    // The leaf of a marker that has been trimmed may leave the index.
                    Some(marker_offset) if marker_offset < input.partition.start_offset() => {}
                    Some(marker_offset) => {
                        *uncounted.entry(id).or_default().entry(marker_offset).or_default() += removed_records;
                    }
                    None => edited.uncount_open_records(id, producer_id, base_offset, removed_records),
                }
            }
        }
        swap.apply_to(&mut edited).await?;

        let mut swap = Swap::new(compactor);
        for (id, mut uncounted) in uncounted {
            let partition = edited.any_partition(id.0, id.1).expect("an input came from it");
            recount_aborts(&compactor.reader, (id, partition), &mut uncounted, &mut swap).await?;
        }
        swap.apply_to(&mut edited).await?;
        Ok(Some(edited))
    }

    /// The topics with an erasure that `state` does not show to have been rewritten.
    fn targets(&self, state: &State) -> Targets {
        let rewritten = |topic| state.erasures(topic).map_or(0, |known| known.reached(ErasureStage::Rewritten));
        let pending =
            self.latest.all_erasures().filter(|erasures| rewritten(erasures.topic()) < erasures.last().number);
        pending.map(|it| (it.topic(), Target { erasures: it.clone(), filters: BTreeMap::new() })).collect()
    }

    /// Finds the objects that may hold erased records, live or dead, and returns the extents that point into each.
    async fn search<'a>(
        &mut self,
        compactor: &Compactor,
        state: &'a State,
        targets: &Targets,
    ) -> Result<BTreeMap<Object, Vec<PartitionExtent<'a>>>, ReadError> {
        let mut by_object = BTreeMap::<Object, Vec<PartitionExtent<'a>>>::new();
        let visit = |entry: &PartitionExtent<'a>| {
            let object = Object::of(&entry.extent.block);
            let is_foreign = entry.extent.sealed().is_some_and(|sealed| sealed.is_exclusive)
                && !targets.contains_key(&entry.topic.id);
            if !entry.extent.is_page() && !is_foreign && self.searched.get(&object) != Some(&false) {
                by_object.entry(object).or_default().push(entry.clone());
            }
        };
        if let Some((_, error)) = compactor.reader.visit_extents(state, visit).await.into_iter().next() {
            return Err(error);
        }
        for (object, extents) in &by_object {
            // A fresh object is always rewritten, since nothing says which topic its refused batches were for.
            if let BlockLocation::Sealed(sealed) = &extents[0].extent.block.location
                && !self.searched.contains_key(object)
            {
                let topics = compactor.search_segment(None, &self.schemas(compactor), *object, sealed, targets).await?;
                self.searched.insert(*object, !topics.is_empty());
            }
        }
        by_object.retain(|object, _| self.searched.get(object) != Some(&false));
        Ok(by_object)
    }

    /// The latest state and the frozen one, which may have schemas that have been deleted since.
    fn schemas(&self, compactor: &Compactor) -> [Arc<State>; 2] {
        [self.latest.clone(), compactor.manifest.snapshot()]
    }

    fn rewritten_copy(&self, input: &PartitionExtent<'_>) -> Option<&RewrittenExtent> {
        self.rewritten.get(&extent_key(input)).filter(|copy| copy.old == input.extent)
    }

    /// Writes one segment that has what the inputs have, less the erased records.
    async fn rewrite(
        &mut self,
        compactor: &Compactor,
        mut inputs: Vec<&PartitionExtent<'_>>,
    ) -> Result<(), CompactError> {
        inputs.sort_unstable_by_key(|input| (partition_id(input), input.extent.offsets.end));
        let sealed = inputs[0].extent.sealed().cloned().unwrap_or_default();
        let mut affinity = SegmentAffinity::new(inputs[0].topic, sealed.is_exclusive);
        affinity.class = StorageClass::Standard;
        let (epoch, options) =
            (compactor.manifest.snapshot().epoch(), SegmentOptions { merges: sealed.merges, is_final: false });
        let mut output = SegmentWriter::new(compactor, epoch, affinity, options, sealed.is_repacked);
        // Each state has its own start offsets, so the copy keeps even the records before them.
        let leaves = leaves(&compactor.reader, inputs.iter().map(|input| (&input.extent, Offset::ZERO))).await?;
        let mut leaf_reader = LeafReader::new(&compactor.reader, leaves.concat(), compactor.window_bytes());
        let mut thinned = Vec::new();
        for (input, leaves) in inputs.iter().zip(leaves) {
            output.begin(partition_id(input), &input.extent, false).await?;
            let thinned = thinned.push_mut(Vec::new());
            for _ in leaves {
                let (leaf, batches) = leaf_reader.next().await?.expect("the leaves were counted");
                let (states, id) = (self.schemas(compactor), partition_id(input));
                let filtered = compactor.manifest.host().offload(move || without_erased(&states, id, batches)).await;
                let (kept, more_thinned) = filtered.map_err(|error| ReadError::damaged(&leaf.block, error))?;
                thinned.extend(more_thinned);
                output.push(kept, &leaf, Offset::ZERO).await?;
                compactor.report_progress(Progress::Advanced { bytes: leaf.totals.batch_bytes });
            }
        }
        let (_, edits) = output.finish().await?;
        for ((input, edit), thinned) in inputs.into_iter().zip(edits).zip(thinned) {
            let copy = RewrittenExtent { old: input.extent.clone(), new: edit.new, thinned };
            self.rewritten.insert(extent_key(input), copy);
        }
        Ok(())
    }
}

/// Divides the extents of some objects among the segments to be written. Each sealed segment gives one, and fresh
/// objects share one until it has `window_bytes`.
fn groups<'a, 'b: 'a>(
    objects: impl Iterator<Item = impl Iterator<Item = &'a PartitionExtent<'b>>>,
    window_bytes: usize,
) -> Vec<Vec<&'a PartitionExtent<'b>>> {
    let (mut groups, mut fresh, mut fresh_bytes) = (Vec::new(), Vec::new(), 0);
    for extents in objects {
        let (more_fresh, sealed): (Vec<_>, Vec<_>) = extents.partition(|input| input.extent.is_fresh());
        fresh_bytes += more_fresh.iter().map(|input| input.extent.bytes.len() + EXTENT_OVERHEAD_BYTES).sum::<usize>();
        fresh.extend(more_fresh);
        groups.push(sealed);
        if fresh_bytes >= window_bytes {
            groups.push(std::mem::take(&mut fresh));
            fresh_bytes = 0;
        }
    }
    groups.push(fresh);
    groups.retain(|group| !group.is_empty());
    groups
}

/// Returns what is left of some batches, and the transactional ones among them that have lost records.
fn without_erased(
    states @ [latest, _]: &[Arc<State>; 2],
    (topic, index): PartitionId,
    batches: Vec<PlacedBatch>,
) -> Result<(Vec<PlacedBatch>, Vec<ThinnedBatch>), BatchError> {
    let Some(erasures) = latest.erasures(topic) else { return Ok((batches, Vec::new())) };
    let mut erased = ErasedRecords::new(states, erasures.clone(), index);
    let (mut kept, mut thinned) = (Vec::new(), Vec::new());
    for placed in batches {
        let offsets = erased.offsets_in(&placed)?;
        let removed = offsets.len();
        if removed == 0 {
            kept.push(placed);
            continue;
        }
        if let Some(producer_id) = placed.batch.transactional_producer_id() {
            thinned.push(ThinnedBatch {
                producer_id,
                base_offset: placed.base_offset,
                removed_records: removed as u64,
            });
        }
        kept.extend(placed.without_erased(|offset, _| offsets.binary_search(&offset).is_ok())?);
    }
    Ok((kept, thinned))
}

fn partition_id(input: &PartitionExtent<'_>) -> PartitionId {
    (input.topic.id, input.partition_index)
}

fn extent_key(input: &PartitionExtent<'_>) -> ExtentKey {
    (partition_id(input), input.extent.block.segment, input.extent.offsets.end)
}

//! Puts a job's output in place of its input, in one commit. Any page on the way to an input is written again.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::{
    BlockLocation, Epoch, Extent, Offset, Partition, Removal, Replacement, Request, State, Swap as SwapRequest, TopicId,
};
use siltlog_store::StoreError;

use crate::object_writer::ObjectWriter;
use crate::segment_writer::{ExtentEdit, SegmentOptions, SegmentWriter};
use crate::sizing::SegmentAffinity;
use crate::{CompactError, Compactor, PartitionId};

/// The edits of one job, and the objects that it has uploaded for them.
pub(crate) struct Swap<'a> {
    compactor: &'a Compactor,
    /// The epoch of all the objects that this swap uploads.
    epoch: Epoch,
    /// The page that takes the lists which this swap writes.
    pub pages: ObjectWriter<'a>,
    /// The keys of the uploaded objects, which are deleted if the swap is refused.
    uploaded: Vec<String>,
    /// For each uploaded segment that has any, the size of the batches that it repacks for the first time.
    newly_repacked: Vec<u64>,
    changes: BTreeMap<PartitionId, PartitionChange>,
    abandoned: BTreeSet<PartitionId>,
    /// The topics whose records have been copied into the uploaded objects.
    copied_topics: BTreeSet<TopicId>,
    /// Whether the new extents were found by going through the bucket.
    pub is_salvaged: bool,
}

/// What a swap does to one partition.
#[derive(Default, Clone)]
struct PartitionChange {
    /// Each extent that must still be there, with the extents that replace it, by its end offset.
    edits: BTreeMap<Offset, (Extent, Vec<Extent>)>,
    removal: Option<Removal>,
    /// Whether to write the first pages again, without the extents that have been trimmed away.
    prunes: bool,
}

/// How often a swap is built and submitted, while others keep changing the extents around its inputs.
const MAX_ATTEMPTS: u32 = 4;

impl<'a> Swap<'a> {
    pub fn new(compactor: &'a Compactor) -> Self {
        let epoch = compactor.manifest.snapshot().epoch();
        let pages = ObjectWriter::new(compactor, BlockLocation::Page { epoch }, Default::default());
        Self {
            compactor,
            epoch,
            pages,
            uploaded: Vec::new(),
            newly_repacked: Vec::new(),
            changes: BTreeMap::new(),
            abandoned: BTreeSet::new(),
            copied_topics: BTreeSet::new(),
            is_salvaged: false,
        }
    }

    /// Starts a segment in this swap's epoch. It is repacked if it is final or `wants_repacking`, where that is
    /// allowed.
    pub fn output(
        &self,
        affinity: SegmentAffinity,
        options: SegmentOptions,
        wants_repacking: bool,
    ) -> SegmentWriter<'a> {
        SegmentWriter::new(self.compactor, self.epoch, affinity, options, wants_repacking)
    }

    /// Must be called before any of the topic's records go into an output. It fails if an erasure has removed records
    /// since the job was planned. `decide` would refuse the swap too, but the output could by then be an orphan of a
    /// later epoch than the erasure's sweep goes up to.
    pub fn will_copy(&mut self, topic: TopicId) -> Result<(), CompactError> {
        let planned_at = *self.compactor.planned_at.lock();
        if self.copied_topics.insert(topic) && self.compactor.manifest.snapshot().is_behind_fence(topic, planned_at) {
            return Err(CompactError::Conflict);
        }
        Ok(())
    }

    /// Finishes the segment, and adds its edits.
    pub async fn add_output(&mut self, output: SegmentWriter<'_>) -> Result<(), StoreError> {
        self.newly_repacked.extend(Some(output.newly_repacked_bytes).filter(|size_bytes| *size_bytes > 0));
        let (key, edits) = output.finish().await?;
        self.uploaded.extend(key);
        edits.into_iter().for_each(|edit| self.add(edit));
        Ok(())
    }

    pub fn add(&mut self, ExtentEdit { partition_id, old, mut new }: ExtentEdit) {
        let edits = &mut self.changes.entry(partition_id).or_default().edits;
        // The new extents are filed under the last of the old ones, which is the last that a trim would take away.
        edits.extend(old.into_iter().rev().map(|old| (old.offsets.end, (old, std::mem::take(&mut new)))));
    }

    /// Declares that the partition's edits remove records, so that `decide` refuses them if the topic's settings have
    /// changed.
    pub fn remove(&mut self, partition_id: PartitionId, removal: Removal) {
        self.changes.entry(partition_id).or_default().removal = Some(removal);
    }

    /// Leaves the partition as it is, whatever has been added for it or will be.
    pub fn abandon(&mut self, partition_id: PartitionId) {
        self.abandoned.insert(partition_id);
    }

    /// Has the partition's first pages written again, without the extents that have been trimmed away.
    pub fn prune(&mut self, partition_id: PartitionId) {
        self.changes.entry(partition_id).or_default().prunes = true;
    }

    /// Submits the swap. Returns the partitions that were left out because their inputs had changed, or fails with
    /// [`CompactError::Conflict`] if the swap as a whole did not land.
    pub async fn commit(mut self) -> Result<BTreeSet<PartitionId>, CompactError> {
        self.changes.retain(|partition_id, _| !self.abandoned.contains(partition_id));
        if self.changes.is_empty() {
            self.compactor.manifest.store().delete(&self.uploaded).await?;
            return Ok(BTreeSet::new());
        }
        let (compactor, count) = (self.compactor, self.changes.len());
        // Another compactor's swap may replace a page above the inputs, or an extent between them. The output is still
        // good then, unless it refers to lists in this swap's own page.
        let may_retry = self.pages.is_empty() && compactor.has_rivals(&compactor.manifest.snapshot());
        let mut left_out = BTreeSet::from_iter(self.changes.keys().copied());
        let mut tried = BTreeMap::new();
        for _ in 0..if may_retry { MAX_ATTEMPTS } else { 1 } {
            let state = if may_retry { compactor.manifest.sync().await? } else { compactor.manifest.snapshot() };
            let mut replacements = Vec::new();
            for (partition_id, change) in std::mem::take(&mut self.changes) {
                let Some(partition) = state.any_partition(partition_id.0, partition_id.1) else { continue };
                let kept = may_retry.then(|| change.clone());
                let Some(replacement) = self.replacement(partition_id, partition, change).await? else { continue };
                // The same extents would only be refused again.
                if !may_retry || tried.insert(partition_id, replacement.old.clone()).as_ref() != Some(&replacement.old)
                {
                    self.changes.extend(kept.map(|change| (partition_id, change)));
                    replacements.push(replacement);
                }
            }
            drop(state);
            if replacements.is_empty() {
                break;
            }
            for landed in self.submit(replacements).await? {
                self.changes.remove(&landed);
                left_out.remove(&landed);
            }
            if self.changes.is_empty() {
                break;
            }
        }
        if left_out.len() < count {
            {
                let mut summary = compactor.summary.lock();
                summary.repacked_segments += self.newly_repacked.len() as u64;
                summary.repacked_bytes += self.newly_repacked.iter().sum::<u64>();
            }
            compactor.hints.lock().needs_another_round |= !left_out.is_empty();
            return Ok(left_out);
        }
        // The swap was refused or never submitted, so nothing refers to these objects, and nobody else knows of them.
        compactor.manifest.store().delete(&self.uploaded).await?;
        Err(CompactError::Conflict)
    }

    /// Makes the edits in a state that has no chain. They may remove erased records.
    pub async fn apply_to(mut self, state: &mut State) -> Result<(), CompactError> {
        for (partition_id, change) in std::mem::take(&mut self.changes) {
            let partition = state.any_partition(partition_id.0, partition_id.1).expect("the inputs came from it");
            let replacement = self.replacement(partition_id, partition, change).await?;
            let mut replacement = replacement.expect("nothing else changes this state");
            self.pages.resolve(&mut replacement.new).await?;
            state.replace_erased(replacement).expect("about to store a state whose extents do not fit together");
        }
        if !self.pages.is_empty() {
            self.pages.finish(&[]).await?;
        }
        Ok(())
    }

    /// Uploads the page, and submits the replacements. Returns the partitions in which they have landed.
    async fn submit(&mut self, mut replacements: Vec<Replacement>) -> Result<Vec<PartitionId>, CompactError> {
        let next_page =
            ObjectWriter::new(self.compactor, BlockLocation::Page { epoch: self.epoch }, Default::default());
        let mut page = std::mem::replace(&mut self.pages, next_page);
        for replacement in &mut replacements {
            page.resolve(&mut replacement.new).await?;
        }
        let page_key = if page.is_empty() { None } else { Some(page.finish(&[]).await?.key) };
        let partition_ids = Vec::from_iter(replacements.iter().map(|new| (new.topic, new.partition)));
        let request = SwapRequest {
            copied_topics: self.copied_topics.iter().copied().collect(),
            planned_at: Some(*self.compactor.planned_at.lock()),
            is_salvaged: self.is_salvaged,
            ..SwapRequest::new(self.epoch, replacements)
        };
        let decided = self.compactor.submit(Request::Swap(request)).await?;
        if decided.refusal().is_some() {
            self.compactor.manifest.store().delete(page_key.as_slice()).await?;
            return Ok(Vec::new());
        }
        let left_out = BTreeSet::from_iter(decided.left_out);
        Ok((0..).zip(partition_ids).filter(|(index, _)| !left_out.contains(index)).map(|(_, id)| id).collect())
    }

    /// Expresses the change in terms of the top-level extents that the state itself holds. Returns `None` if an input
    /// is not there any more.
    async fn replacement(
        &mut self,
        (topic, index): PartitionId,
        partition: &Partition,
        mut change: PartitionChange,
    ) -> Result<Option<Replacement>, CompactError> {
        let start_offset = partition.start_offset();
        let live = change.edits.split_off(&(start_offset + 1));
        let trimmed = std::mem::replace(&mut change.edits, live);
        let pruned = change.prunes.then_some(start_offset..start_offset + 1);
        let edited = change.edits.values().map(|(old, _)| old.offsets.clone()).chain(pruned);
        let offsets = edited.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let top_level: Vec<Extent> = offsets.into_iter().flat_map(|offsets| partition.extents_in(offsets)).collect();
        let new = self.apply_edits(&top_level, &mut change, start_offset).await?;
        // Inputs that have been trimmed away since are named all the same, since the output has their records.
        let first_offset = top_level.first().map_or(Offset::ZERO, |first| first.offsets.start);
        let old = trimmed
            .into_values()
            .map(|(old, _)| old)
            .filter(|old| old.offsets.end <= first_offset)
            .chain(top_level)
            .collect();
        Ok(change.edits.is_empty().then_some(Replacement {
            topic,
            partition: index,
            old,
            new,
            removal: change.removal,
        }))
    }

    /// Returns `extents` with the edits applied, and writes again each list that holds one. The edits that it applies
    /// are taken out of `change`.
    async fn apply_edits(
        &mut self,
        extents: &[Extent],
        change: &mut PartitionChange,
        start_offset: Offset,
    ) -> Result<Vec<Extent>, CompactError> {
        let mut rebuilt = Vec::new();
        for extent in extents.iter().filter(|extent| extent.offsets.end > start_offset) {
            let offsets = &extent.offsets;
            if change.edits.get(&offsets.end).is_some_and(|(old, _)| old == extent) {
                rebuilt.extend(change.edits.remove(&offsets.end).into_iter().flat_map(|(_, new)| new));
                continue;
            }
            let holds_edit = extent.height > 0 && change.edits.range(offsets.start + 1..=offsets.end).next().is_some();
            let holds_dead = change.prunes && extent.is_page() && offsets.start < start_offset;
            if !holds_edit && !holds_dead {
                rebuilt.push(extent.clone());
                continue;
            }
            let children = self.compactor.reader.children(extent).await?;
            let mut children = Box::pin(self.apply_edits(&children, change, start_offset)).await?;
            if change.edits.range(..=offsets.end).next().is_some() {
                // An input is gone, so the caller throws all this away.
                return Ok(Vec::new());
            }
            // A list in a segment's footer cannot be written again, so its remaining children move up a level.
            // So do those of a list that another compactor wrote while this one was folding the same extents, since a
            // list must be higher than its children.
            if extent.is_page() && children.len() > 1 && children.iter().all(|child| child.height < extent.height) {
                children = vec![self.pages.list(&mut children, extent.height).await?];
            }
            rebuilt.extend(children);
        }
        Ok(rebuilt)
    }
}

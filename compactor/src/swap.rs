//! Puts a job's output in place of its input, in one commit. Pages on the way to an input are written again.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_metadata::{BlockLocation, Extent, Partition, Removal, Replacement, Request, Swap as SwapRequest};
use siltlog_store::StoreError;

use crate::output::{Edit, Output, Purpose};
use crate::pack::Pack;
use crate::shape::Pool;
use crate::{CompactError, Compactor, Part};

pub(crate) struct Swap<'a> {
    compactor: &'a Compactor,
    /// Of all its objects.
    epoch: u64,
    pub pages: Pack<'a>,
    uploaded: Vec<String>,
    changes: BTreeMap<Part, Change>,
    abandoned: BTreeSet<Part>,
}

#[derive(Default)]
struct Change {
    /// By end offset: an extent that must be found, and what to put there.
    edits: BTreeMap<i64, (Extent, Vec<Extent>)>,
    removal: Option<Removal>,
    /// Whether to write the first pages again, without the extents that have been trimmed away.
    prunes: bool,
}

impl<'a> Swap<'a> {
    pub fn new(compactor: &'a Compactor) -> Self {
        let epoch = compactor.manifest.snapshot().epoch();
        let pages = Pack::new(compactor, BlockLocation::Page { epoch }, Default::default());
        Self { compactor, epoch, pages, uploaded: Vec::new(), changes: BTreeMap::new(), abandoned: BTreeSet::new() }
    }

    pub fn output(&self, pool: Pool, purpose: Purpose) -> Output<'a> {
        Output::new(self.compactor, self.epoch, pool, purpose)
    }

    pub async fn add_output(&mut self, output: Output<'_>) -> Result<(), StoreError> {
        let (key, edits) = output.finish().await?;
        self.uploaded.extend(key);
        edits.into_iter().for_each(|edit| self.add(edit));
        Ok(())
    }

    pub fn add(&mut self, Edit { part, old, mut new }: Edit) {
        let edits = &mut self.changes.entry(part).or_default().edits;
        // The last is the one that a trim takes last.
        edits.extend(old.into_iter().rev().map(|old| (old.offsets.end, (old, std::mem::take(&mut new)))));
    }

    pub fn remove(&mut self, part: Part, removal: Removal) {
        self.changes.entry(part).or_default().removal = Some(removal);
    }

    /// Leaves the partition as it is, whatever has been added for it or will be.
    pub fn abandon(&mut self, part: Part) {
        self.abandoned.insert(part);
    }

    pub fn prune(&mut self, part: Part) {
        self.changes.entry(part).or_default().prunes = true;
    }

    /// Returns the partitions that were left out, because their inputs had changed. If all were, that is an error.
    pub async fn commit(mut self) -> Result<BTreeSet<Part>, CompactError> {
        self.changes.retain(|part, _| !self.abandoned.contains(part));
        if self.changes.is_empty() {
            self.compactor.manifest.store().delete(&self.uploaded).await?;
            return Ok(BTreeSet::new());
        }
        let (compactor, state) = (self.compactor, self.compactor.manifest.snapshot());
        let (mut replacements, mut left_out) = (Vec::new(), BTreeSet::new());
        for (part, change) in std::mem::take(&mut self.changes) {
            let replacement = match state.any_partition(part.0, part.1) {
                Some(partition) => self.replacement(part, partition, change).await?,
                None => None,
            };
            match replacement {
                Some(replacement) => replacements.push(replacement),
                None => drop(left_out.insert(part)),
            }
        }
        let parts: Vec<Part> = replacements.iter().map(|one| (one.topic, one.partition)).collect();
        if !replacements.is_empty() {
            for replacement in &mut replacements {
                self.pages.resolve(&mut replacement.new).await?;
            }
            if !self.pages.is_empty() {
                self.uploaded.push(self.pages.finish(&[]).await?.key);
            }
            let decided = compactor.submit(Request::Swap(SwapRequest { epoch: self.epoch, replacements })).await?;
            if decided.refusal().is_none() {
                left_out.extend(decided.left_out.iter().map(|place| parts[*place as usize]));
                compactor.notes.lock().needs_round |= !left_out.is_empty();
                return Ok(left_out);
            }
        }
        // Nobody else knows of these, and the chain has said that we never referred to them.
        compactor.manifest.store().delete(&self.uploaded).await?;
        Err(CompactError::Overtaken)
    }

    /// The change in terms of the extents that the state itself holds; `None` if an input is not there any more.
    async fn replacement(
        &mut self,
        (topic, index): Part,
        partition: &Partition,
        mut change: Change,
    ) -> Result<Option<Replacement>, CompactError> {
        let start_offset = partition.start_offset();
        let live = change.edits.split_off(&(start_offset + 1));
        let trimmed = std::mem::replace(&mut change.edits, live);
        let pruned = change.prunes.then_some(start_offset..start_offset + 1);
        let edited = change.edits.values().map(|(old, _)| old.offsets.clone()).chain(pruned);
        let offsets = edited.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let held: Vec<Extent> =
            offsets.into_iter().flat_map(|offsets| partition.extents_in(offsets)).cloned().collect();
        let new = self.rebuild(&held, &mut change, start_offset).await?;
        // Inputs that have been trimmed away since are named all the same, since the output has their records.
        let first_offset = held.first().map_or(0, |first| first.offsets.start);
        let old = trimmed
            .into_values()
            .map(|(old, _)| old)
            .filter(|old| old.offsets.end <= first_offset)
            .chain(held)
            .collect();
        Ok(change.edits.is_empty().then_some(Replacement {
            topic,
            partition: index,
            old,
            new,
            removal: change.removal,
        }))
    }

    /// Takes the edits that it makes out of `change`.
    async fn rebuild(
        &mut self,
        extents: &[Extent],
        change: &mut Change,
        start_offset: i64,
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
            let mut children = Box::pin(self.rebuild(&children, change, start_offset)).await?;
            if change.edits.range(..=offsets.end).next().is_some() {
                // An input is gone, so the caller throws all this away.
                return Ok(Vec::new());
            }
            // A list in a footer cannot be written again, so what remains of one moves up.
            if extent.is_page() && children.len() > 1 {
                children = vec![self.pages.list(&mut children, extent.height).await?];
            }
            rebuilt.extend(children);
        }
        Ok(rebuilt)
    }
}

//! Works out which objects a sweep must keep, from the whole index or from what has changed since the baseline.
//!
//! Without the whole index, an object is dead only on one of these proofs:
//!
//! - A commit or a fresh segment is not among the state's own extents. Those are never moved into pages.
//! - An object that came after the baseline is not in any part of the index that differs from the baseline's.
//! - An older sealed segment is at none of the offsets that its table of contents lists.
//! - An older page is in none of the lists that can point at a page.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Block, BlockLocation, Epoch, State};
use siltlog_reader::{PartitionExtent, ReadError};
use siltlog_store::{ListedObject, StoreError};

use crate::baseline::{BaselineState, unless_damaged};
use crate::index_diff::{Side, diff_indexes};
use crate::placements::PARALLEL_SEGMENTS;
use crate::{CompactError, Compactor};

/// What a sweep knows about the references to objects.
pub(crate) struct Liveness {
    pub in_head: BTreeSet<Object>,
    /// The objects that the checkpoint at the start of the epoch refers to.
    pub in_base: BTreeSet<Object>,
    /// Whether a page of that checkpoint could not be read.
    pub lacks_base: bool,
    /// Whether the sweep has left a dead object alone, because a backup may still copy it.
    pub is_held_back: bool,
    scope: Scope,
}

/// The segments and pages for which a [`Liveness`] is exact. Any other may be in use.
enum Scope {
    All,
    /// A page of the head could not be read, and it may refer to any segment or page.
    Nothing,
    /// The objects that came after the baseline, and these older ones.
    Since(Box<BaselineState>, BTreeSet<Object>),
}

/// How the index has changed between the baseline and a later state.
#[derive(Default)]
pub(crate) struct IndexChanges {
    /// The objects that have lost an extent, each with one of its blocks. They may have others below a shared page.
    dropped: BTreeMap<Object, Arc<Block>>,
    /// The objects that the later state refers to, other than from below a shared page.
    kept: BTreeSet<Object>,
}

const PARALLEL_HEADS: usize = 32;

impl Liveness {
    /// Whether the sets say for certain if `object` is referred to.
    pub fn covers(&self, object: Object) -> bool {
        match &self.scope {
            _ if matches!(object, Object::Commit(_)) => true,
            Scope::All => true,
            Scope::Nothing => false,
            Scope::Since(baseline, older) => baseline.predates(object) || older.contains(&object),
        }
    }

    /// Whether every dead object has been found and deleted, so that the sweep may be recorded.
    pub fn is_complete(&self) -> bool {
        !self.lacks_base && !self.is_held_back && !matches!(self.scope, Scope::Nothing)
    }
}

impl IndexChanges {
    /// The first epoch to list. Dead fresh segments are listed too, since there can be too many to ask for one by one.
    pub fn first_epoch(&self, baseline: &BaselineState) -> Epoch {
        let fresh_epoch = |block: &Arc<Block>| match block.location {
            BlockLocation::Object { epoch } => Some(epoch),
            _ => None,
        };
        self.dropped.values().filter_map(fresh_epoch).fold(baseline.state.floor(), Epoch::min)
    }
}

impl Compactor {
    /// Walks the whole index of both states.
    pub(crate) async fn full_liveness(&self, head: &State, base: Option<&State>) -> Result<Liveness, CompactError> {
        let referenced = self.referenced_objects(head).await;
        let scope = if referenced.errors.is_empty() { Scope::All } else { Scope::Nothing };
        referenced.errors.into_iter().try_for_each(|error| self.note_unreadable(error).map(drop))?;
        let base = match base {
            Some(base) => self.referenced_objects(base).await,
            None => Default::default(),
        };
        let lacks_base = !base.errors.is_empty();
        Ok(Liveness { in_head: referenced.objects, in_base: base.objects, lacks_base, is_held_back: false, scope })
    }

    /// Compares `state` with the baseline. Returns `None` if that takes a page which cannot be read.
    pub(crate) async fn index_changes(
        &self,
        baseline: &BaselineState,
        state: &State,
    ) -> Result<Option<IndexChanges>, CompactError> {
        let mut changes = IndexChanges::default();
        let visit = |side, PartitionExtent { extent, .. }: &PartitionExtent<'_>| match side {
            Side::Old => _ = changes.dropped.entry(Object::of(&extent.block)).or_insert_with(|| extent.block.clone()),
            Side::New | Side::Both => _ = changes.kept.insert(Object::of(&extent.block)),
        };
        let outcome = diff_indexes(&self.reader, [&baseline.state, state], visit).await;
        changes.dropped.retain(|object, _| object.epoch().is_some() && !changes.kept.contains(object));
        Ok(unless_damaged(outcome)?.map(|()| changes))
    }

    /// Works from `changes`, which lead from the baseline to `base`. It adds to `listed` the objects that have lost an
    /// extent and lie before the listing. Returns `None` if a proof takes an object that cannot be read.
    pub(crate) async fn liveness_since(
        &self,
        (baseline, changes): (BaselineState, IndexChanges),
        [head, base]: [&State; 2],
        listed: &mut Vec<ListedObject>,
    ) -> Result<Option<Liveness>, CompactError> {
        let Some(IndexChanges { kept: mut in_head, .. }) = self.index_changes(&baseline, head).await? else {
            return Ok(None);
        };
        let IndexChanges { mut dropped, kept: mut in_base } = changes;
        let mut existing = BTreeSet::from_iter(listed.iter().filter_map(|object| Object::parse(&object.key)));
        let unlisted = Vec::from_iter(dropped.keys().copied().filter(|object| !existing.contains(object)));
        let found = futures_util::stream::iter(unlisted).map(|object| self.find(object)).buffered(PARALLEL_HEADS);
        for object in found.try_collect::<Vec<_>>().await?.into_iter().flatten() {
            existing.extend(Object::parse(&object.key));
            listed.push(object);
        }
        dropped.retain(|object, _| existing.contains(object));
        let Some([more_in_head, more_in_base]) = unless_damaged(self.referenced_among(&dropped, [head, base]).await)?
        else {
            return Ok(None);
        };
        in_head.extend(more_in_head);
        in_base.extend(more_in_base);
        let scope = Scope::Since(Box::new(baseline), dropped.into_keys().collect());
        Ok(Some(Liveness { in_head, in_base, lacks_base: false, is_held_back: false, scope }))
    }

    /// The object as a listing would show it, if it exists.
    async fn find(&self, object: Object) -> Result<Option<ListedObject>, StoreError> {
        let key = object.key();
        let size_bytes = self.manifest.store().size(&key).await?;
        Ok(size_bytes.map(|size_bytes| ListedObject { key, size_bytes, modified_ms: 0, e_tag: None }))
    }

    /// Finds the sealed segments and pages among `objects` that each state refers to.
    async fn referenced_among(
        &self,
        objects: &BTreeMap<Object, Arc<Block>>,
        [head, base]: [&State; 2],
    ) -> Result<[BTreeSet<Object>; 2], ReadError> {
        let pages = objects.keys().copied().filter(|object| matches!(object, Object::Page { .. })).collect();
        let (mut in_head, mut in_base) =
            (self.referenced_pages(head, &pages).await?, self.referenced_pages(base, &pages).await?);
        let look_up = |block| self.is_sealed_and_referenced(block, [head, base]);
        let blocks = Vec::from_iter(objects.values().cloned());
        let answers: Vec<_> =
            futures_util::stream::iter(blocks).map(look_up).buffered(PARALLEL_SEGMENTS).try_collect().await?;
        for (object, [is_in_head, is_in_base]) in objects.keys().zip(answers) {
            in_head.extend(is_in_head.then_some(object));
            in_base.extend(is_in_base.then_some(object));
        }
        Ok([in_head, in_base])
    }

    async fn is_sealed_and_referenced(&self, block: Arc<Block>, states: [&State; 2]) -> Result<[bool; 2], ReadError> {
        let BlockLocation::Sealed(sealed) = &block.location else { return Ok([false; 2]) };
        let placements = self.placements(Object::of(&block), sealed.clone()).await?;
        let is_in_first = !self.extents_at(states[0], &placements).await?.is_empty();
        Ok([is_in_first, !self.extents_at(states[1], &placements).await?.is_empty()])
    }
}

//! Finds the objects that a state refers to, with the blocks by which their bytes can be checked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use siltlog_manifest::Manifest;
use siltlog_manifest::chain::keys::{Object, block_range};
use siltlog_metadata::{Block, BlockLocation, Sealed, State};
use siltlog_reader::{PartitionExtent, Reader};

use crate::{BackupError, CopyKey, CopyOptions};

/// An object that a state refers to.
pub(crate) struct ReferencedObject {
    pub object: Object,
    /// Every fresh block that is in use. For a sealed segment or a page, one block shows that it is the right object,
    /// and its table of contents lists the others.
    pub blocks: BTreeSet<Arc<Block>>,
}

impl ReferencedObject {
    pub fn first_block(&self) -> &Block {
        self.blocks.first().expect("an object is referred to through a block")
    }

    pub fn copy_key(&self) -> CopyKey {
        let inline_segment = matches!(self.object, Object::Commit(_)).then(|| self.first_block().segment);
        CopyKey { object: self.object, inline_segment }
    }

    pub fn sealed(&self) -> Option<&Sealed> {
        if let BlockLocation::Sealed(sealed) = &self.first_block().location { Some(sealed) } else { None }
    }

    pub fn has_contents(&self) -> bool {
        matches!(self.first_block().location, BlockLocation::Sealed(_) | BlockLocation::Page { .. })
    }

    /// The size of a sealed segment, and the least size that any other object can have.
    pub fn least_bytes(&self) -> u64 {
        let ends = self.blocks.iter().map(|block| block_range(block).end);
        ends.chain(self.sealed().map(|sealed| sealed.size_bytes)).max().unwrap_or(0)
    }
}

/// Walks the whole index of `state`, through the pages in the store of `manifest`. The objects come newest first, since
/// a compactor replaces those soonest.
pub(crate) async fn referenced_objects(
    manifest: &Manifest,
    state: &State,
    options: &CopyOptions,
) -> Result<Vec<ReferencedObject>, BackupError> {
    options.begin("reading the index", None);
    let mut objects = BTreeMap::<Object, ReferencedObject>::new();
    let visit = |PartitionExtent { extent, .. }: &PartitionExtent<'_>| {
        let object = Object::of(&extent.block);
        let found = objects.entry(object).or_insert_with(|| ReferencedObject { object, blocks: BTreeSet::new() });
        if object != Object::TransactionMarker && (extent.is_fresh() || found.blocks.is_empty()) {
            found.blocks.insert(extent.block.clone());
        }
    };
    let reader = Reader::new(manifest.clone(), options.memory_bytes / 4, None);
    if let Some((_, error)) = reader.visit_extents(state, visit).await.into_iter().next() {
        return Err(BackupError::of_read(manifest.store(), error));
    }
    objects.remove(&Object::TransactionMarker);
    let mut objects = Vec::from_iter(objects.into_values());
    objects.sort_by_key(|found| (found.has_contents(), std::cmp::Reverse(found.object.epoch())));
    Ok(objects)
}

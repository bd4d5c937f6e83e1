//! Checks collection against the whole index, which the collector itself seldom walks.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use siltlog_manifest::chain::keys::{self, Object};
use siltlog_metadata::{Baseline, Extent, Offset, State};
use siltlog_segment::decompress_block;

/// Knows which segments and pages are in the bucket, and can read every page that has ever been there.
#[derive(Default)]
pub struct CollectionChecker {
    /// The objects in the bucket, except those that arrived after the floor had passed them. Only a full scan has to
    /// find those.
    stored: BTreeSet<Object>,
    pages: BTreeMap<Object, Bytes>,
}

impl CollectionChecker {
    pub fn on_put(&mut self, object: Object, bytes: &Bytes, head: &State) {
        if object.epoch().is_some_and(|epoch| epoch >= head.floor()) {
            self.stored.insert(object);
        }
        if matches!(object, Object::Page { .. }) {
            self.pages.insert(object, bytes.clone());
        }
    }

    /// Whether the object is in the bucket, and arrived before the floor had passed it.
    pub fn is_stored(&self, object: Object) -> bool {
        self.stored.contains(&object)
    }

    pub fn on_delete(&mut self, object: Object, head: &State) {
        let is_referenced = self.referenced_objects(head).contains(&object);
        assert!(!is_referenced, "{} was deleted while it held records", object.key());
        self.stored.remove(&object);
    }

    /// Asserts what a recorded baseline promises about the state in its `checkpoint`.
    pub fn on_baseline(&self, baseline: &Baseline, checkpoint: &State) {
        let referenced = self.referenced_objects(checkpoint);
        let late = BTreeSet::from_iter(baseline.late_keys.iter().filter_map(|key| Object::parse(key)));
        assert!(late.is_disjoint(&referenced), "a baseline calls an object late that its checkpoint refers to");
        for object in self.stored.iter().filter(|object| object.epoch() < Some(checkpoint.epoch())) {
            let is_needed = referenced.contains(object) || late.contains(object);
            assert!(is_needed, "a sweep has left {} behind", object.key());
        }
    }

    pub fn referenced_objects(&self, state: &State) -> BTreeSet<Object> {
        let mut objects = BTreeSet::new();
        for (_, partition) in state.all_topics().flat_map(|topic| topic.partitions()) {
            partition.extents().for_each(|extent| self.add(&extent, partition.start_offset(), &mut objects));
        }
        objects
    }

    fn add(&self, extent: &Extent, start_offset: Offset, objects: &mut BTreeSet<Object>) {
        let object = Object::of(&extent.block);
        objects.insert(object);
        if extent.is_page() {
            let range = keys::block_range(&extent.block);
            let stored = &self.pages[&object][range.start as usize..range.end as usize];
            let plain = extent.block.plain_bytes.map(|size| decompress_block(stored, size as usize).unwrap());
            let children = extent.children(plain.as_deref().unwrap_or(stored)).unwrap();
            for child in children.iter().filter(|child| child.offsets.end > start_offset) {
                self.add(child, start_offset, objects);
            }
        }
    }
}

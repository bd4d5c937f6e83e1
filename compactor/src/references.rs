//! Walks the whole index, to find which objects a state refers to.

use std::collections::BTreeSet;

use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::State;
use siltlog_reader::{PartitionExtent, ReadError};

use crate::Compactor;

/// The objects that a state refers to.
#[derive(Default)]
pub(crate) struct ReferencedObjects {
    pub objects: BTreeSet<Object>,
    /// The errors from pages that could not be read. If there are any, `objects` is incomplete.
    pub errors: Vec<ReadError>,
}

impl Compactor {
    /// Finds every object that `state` refers to. A deleted topic's objects count until it is purged, or it could not
    /// be restored.
    pub(crate) async fn referenced_objects(&self, state: &State) -> ReferencedObjects {
        let mut objects = BTreeSet::new();
        let visit = |located: &PartitionExtent<'_>| {
            if located.topic.deleted_at_ms.is_none() || Guard::KeepsDeletedTopics.is_on() {
                objects.insert(Object::of(&located.extent.block));
            }
        };
        let unreadable = self.reader.visit_extents(state, visit).await;
        ReferencedObjects { objects, errors: unreadable.into_iter().map(|(_, error)| error).collect() }
    }

    /// Finds the extents, in the state or in a page, that lie in objects which `is_wanted` accepts. Also returns the
    /// pages that could not be read.
    pub(crate) async fn extents_in<'a>(
        &self,
        state: &'a State,
        is_wanted: impl Fn(Object) -> bool,
    ) -> (Vec<PartitionExtent<'a>>, Vec<(PartitionExtent<'a>, ReadError)>) {
        let mut found = Vec::new();
        let visit = |located: &PartitionExtent<'a>| {
            found.extend(is_wanted(Object::of(&located.extent.block)).then(|| located.clone()))
        };
        let unreadable = self.reader.visit_extents(state, visit).await;
        (found, unreadable)
    }
}

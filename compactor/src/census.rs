//! Which objects a state refers to, and how much of each sealed segment is still wanted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{BlockLocation, Sealed, State};
use siltlog_reader::{Held, ReadError};

use crate::Compactor;

/// The objects that a state refers to.
pub(crate) struct Census {
    pub objects: BTreeSet<Object>,
    /// Of pages that could not be read. If there are any, `objects` is not all.
    pub errors: Vec<ReadError>,
}

impl Compactor {
    pub(crate) async fn census(&self, state: &State) -> Census {
        let mut objects = BTreeSet::new();
        let visit = |held: &Held<'_>| {
            if held.topic.deleted_at_ms.is_none() || Guard::KeepsDeletedTopics.is_on() {
                objects.insert(Object::of(&held.extent.block));
            }
        };
        let unreadable = self.reader.survey(state, visit).await;
        Census { objects, errors: unreadable.into_iter().map(|(_, error)| error).collect() }
    }

    /// Folds the extents of each sealed segment into a `T`. Also returns the errors of pages that could not be read.
    pub(crate) async fn tally<T: Default>(
        &self,
        state: &State,
        mut add: impl FnMut(&mut T, &Sealed, &Held<'_>),
    ) -> (BTreeMap<Object, (Arc<Sealed>, T)>, Vec<ReadError>) {
        let mut segments = BTreeMap::new();
        let visit = |held: &Held<'_>| {
            if let BlockLocation::Sealed(sealed) = &held.extent.block.home {
                let entry = segments.entry(Object::of(&held.extent.block));
                add(&mut entry.or_insert_with(|| (sealed.clone(), T::default())).1, sealed, held);
            }
        };
        let unreadable = self.reader.survey(state, visit).await;
        (segments, unreadable.into_iter().map(|(_, error)| error).collect())
    }

    /// The extents in the state or in a page that lie in the objects which `is_wanted` accepts.
    pub(crate) async fn extents_in<'a>(
        &self,
        state: &'a State,
        is_wanted: impl Fn(Object) -> bool,
    ) -> (Vec<Held<'a>>, Vec<(Held<'a>, ReadError)>) {
        let mut found = Vec::new();
        let visit = |held: &Held<'a>| found.extend(is_wanted(Object::of(&held.extent.block)).then(|| held.clone()));
        let unreadable = self.reader.survey(state, visit).await;
        (found, unreadable)
    }
}

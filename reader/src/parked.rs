//! Fetches that wait for records. A commit wakes only those whose partitions it has changed, so ten thousand idle
//! consumers cost a busy topic next to nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use siltlog_metadata::{State, TopicId};
use tokio::sync::{Notify, watch};

#[derive(Clone, Default)]
pub(crate) struct Parked(Arc<Mutex<Lot>>);

#[derive(Default)]
struct Lot {
    /// By topic, then by partition and the number of the spot.
    bells: BTreeMap<TopicId, BTreeMap<(u32, u64), Arc<Notify>>>,
    last_number: u64,
    /// Whether a task is following the commits. It stops at the first that finds nobody here.
    is_watched: bool,
}

/// One fetch's place, until it is dropped.
pub(crate) struct Spot {
    parked: Parked,
    number: u64,
    parts: Vec<(TopicId, u32)>,
    bell: Arc<Notify>,
}

impl Parked {
    /// The spot hears of every change after a snapshot that is taken from now on.
    pub fn park(&self, manifest: &Manifest, parts: Vec<(TopicId, u32)>) -> Spot {
        let (mut lot, bell) = (self.0.lock(), Arc::<Notify>::default());
        lot.last_number += 1;
        let number = lot.last_number;
        for (topic, partition) in &parts {
            lot.bells.entry(*topic).or_default().insert((*partition, number), bell.clone());
        }
        if !std::mem::replace(&mut lot.is_watched, true) {
            let mut states = manifest.subscribe();
            let state = states.borrow_and_update().clone();
            manifest.host().spawn(self.clone().watch(states, state));
        }
        Spot { parked: self.clone(), number, parts, bell }
    }

    async fn watch(self, mut states: watch::Receiver<Arc<State>>, mut before: Arc<State>) {
        while states.changed().await.is_ok() {
            let after = states.borrow_and_update().clone();
            let mut lot = self.0.lock();
            if lot.bells.is_empty() {
                lot.is_watched = false;
                return;
            }
            lot.ring(&before, &after);
            drop(lot);
            before = after;
        }
    }
}

impl Lot {
    /// States share what has not changed, so an address tells.
    fn ring(&self, before: &State, after: &State) {
        for (topic, bells) in &self.bells {
            let [before, after] = [before, after].map(|state| state.topic(*topic));
            if before.is_some() && before.map(std::ptr::from_ref) == after.map(std::ptr::from_ref) {
                continue;
            }
            for ((index, _), bell) in bells {
                let [before, after] = [before, after].map(|topic| topic?.partition(*index).map(std::ptr::from_ref));
                if before.is_none() || before != after {
                    bell.notify_one();
                }
            }
        }
    }
}

impl Spot {
    pub fn is_for(&self, parts: &[(TopicId, u32)]) -> bool {
        self.parts == parts
    }

    /// It may also resolve when nothing has changed.
    pub async fn changed(&self) {
        self.bell.notified().await;
    }
}

impl Drop for Spot {
    fn drop(&mut self) {
        let mut lot = self.parked.0.lock();
        for (topic, partition) in &self.parts {
            let Some(bells) = lot.bells.get_mut(topic) else { continue };
            bells.remove(&(*partition, self.number));
            if bells.is_empty() {
                lot.bells.remove(topic);
            }
        }
    }
}

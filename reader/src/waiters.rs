//! Fetches that are waiting for records, as in Kafka's fetch purgatory. A commit wakes only those whose partitions it
//! has changed, so ten thousand idle consumers cost a busy topic next to nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_manifest::Manifest;
use siltlog_metadata::{State, TopicId};
use tokio::sync::{Notify, watch};

/// All the fetches that are waiting on this node.
#[derive(Clone, Default)]
pub(crate) struct FetchWaiters(Arc<Mutex<WaiterTable>>);

#[derive(Default)]
struct WaiterTable {
    /// Each waiter's wake-up signal, by topic and then by partition and waiter id.
    signals: BTreeMap<TopicId, BTreeMap<(u32, u64), Arc<Notify>>>,
    last_id: u64,
    /// Whether a task is following the commits. That task stops at the first commit that finds no waiter.
    is_watched: bool,
}

/// One waiting fetch. Dropping it removes its registration.
pub(crate) struct FetchWaiter {
    waiters: FetchWaiters,
    id: u64,
    partitions: Vec<(TopicId, u32)>,
    signal: Arc<Notify>,
}

impl FetchWaiters {
    /// Registers a fetch. The waiter is woken by every change to `partitions` that a snapshot taken after this call
    /// lacks.
    pub fn register(&self, manifest: &Manifest, partitions: Vec<(TopicId, u32)>) -> FetchWaiter {
        let (mut table, signal) = (self.0.lock(), Arc::<Notify>::default());
        table.last_id += 1;
        let id = table.last_id;
        for (topic, partition) in &partitions {
            table.signals.entry(*topic).or_default().insert((*partition, id), signal.clone());
        }
        if !std::mem::replace(&mut table.is_watched, true) {
            let mut states = manifest.subscribe();
            let state = states.borrow_and_update().clone();
            manifest.host().spawn(self.clone().watch(states, state));
        }
        FetchWaiter { waiters: self.clone(), id, partitions, signal }
    }

    /// Follows the commits and wakes their waiters, until no waiter is left.
    async fn watch(self, mut states: watch::Receiver<Arc<State>>, mut before: Arc<State>) {
        while states.changed().await.is_ok() {
            let after = states.borrow_and_update().clone();
            let mut table = self.0.lock();
            if table.signals.is_empty() {
                table.is_watched = false;
                return;
            }
            table.wake_changed(&before, &after);
            drop(table);
            before = after;
        }
    }
}

impl WaiterTable {
    /// Wakes the waiters whose partitions differ between the two states. States share whatever has not changed, so
    /// comparing addresses is enough.
    fn wake_changed(&self, before: &State, after: &State) {
        for (topic, signals) in &self.signals {
            let [before, after] = [before, after].map(|state| state.topic(*topic));
            if before.is_some() && before.map(std::ptr::from_ref) == after.map(std::ptr::from_ref) {
                continue;
            }
            for ((index, _), signal) in signals {
                let [before, after] = [before, after].map(|topic| topic?.partition(*index).map(std::ptr::from_ref));
                if before.is_none() || before != after {
                    signal.notify_one();
                }
            }
        }
    }
}

impl FetchWaiter {
    pub fn is_for(&self, partitions: &[(TopicId, u32)]) -> bool {
        self.partitions == partitions
    }

    /// Resolves when one of the partitions has changed. It may also resolve when nothing has.
    pub async fn changed(&self) {
        self.signal.notified().await;
    }
}

impl Drop for FetchWaiter {
    fn drop(&mut self) {
        let mut table = self.waiters.0.lock();
        for (topic, partition) in &self.partitions {
            let Some(signals) = table.signals.get_mut(topic) else { continue };
            signals.remove(&(*partition, self.id));
            if signals.is_empty() {
                table.signals.remove(topic);
            }
        }
    }
}

//! Keeps collection away from the objects that a running backup may still copy.
//!
//! A cycle does not end while a pin from before its checkpoint is live. A later pin only makes the sweep spare what a
//! state after that checkpoint can refer to. So backups that follow each other without a pause delay each dead object
//! by one cycle, and never stop collection.

use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::State;
use siltlog_metadata::backups::BackupPin;
use siltlog_store::ListedObject;

use crate::Compactor;
use crate::liveness::Liveness;

impl Compactor {
    /// The pins that count. None does while the store is full, since a backup can go on from a newer state and
    /// producers cannot go on at all.
    pub(crate) fn pins(&self, state: &State) -> Vec<BackupPin> {
        let is_honoured = Guard::HonoursPins.is_on() && !self.hints.lock().is_full;
        state.live_pins(self.now_ms()).filter(|_| is_honoured).collect()
    }

    /// Whether a cycle is under way, and a backup that began before it is still running.
    pub(crate) fn waits_for_backup(&self, state: &State) -> bool {
        let is_earlier = |pin: &BackupPin| Some(pin.slot.volume) <= state.epoch_info().closed_volume;
        state.floor() < state.epoch() && self.pins(state).iter().any(is_earlier)
    }

    /// Takes out of `dead` whatever a pinned state may refer to. The objects are dead in `head`, so a pin that is set
    /// later cannot need them.
    pub(crate) fn spare_pinned(
        &self,
        dead: &mut Vec<ListedObject>,
        (head, base): (&State, Option<&State>),
        liveness: &mut Liveness,
    ) {
        let Some(first_slot) = self.pins(head).iter().map(|pin| pin.slot).min() else { return };
        let count = dead.len();
        match base.filter(|base| base.next_slot() <= first_slot && !liveness.lacks_base) {
            // An object that the checkpoint lacks can have been committed later only if the floor had not passed it.
            Some(base) => dead.retain(|listed| {
                !Object::parse(&listed.key)
                    .is_some_and(|object| liveness.in_base.contains(&object) || object.epoch() >= Some(base.floor()))
            }),
            None => dead.clear(),
        }
        liveness.is_held_back = dead.len() < count;
    }
}

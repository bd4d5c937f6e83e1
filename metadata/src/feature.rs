//! The list of features, and the hooks through which work on the whole state reaches each of them.

use crate::apply::CommitInfo;
use crate::checkpoint::CheckpointSize;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Request, Salvage, State, TopicId};
use crate::{
    access, backups, claims, cluster, collection, erasures, groups, idempotency_keys, level, log, producers, schemas,
    sessions, tables, topics, transactions,
};

/// Every feature. Hooks are called in this order.
pub(crate) const FEATURES: &[&dyn Feature] = &[
    &transactions::Hooks,
    &access::Hooks,
    &schemas::Hooks,
    &tables::Hooks,
    &level::Hooks,
    &groups::Hooks,
    &idempotency_keys::Hooks,
    &topics::Hooks,
    &crate::mirrors::Hooks,
    &log::Hooks,
    &erasures::Hooks,
    &producers::Hooks,
    &sessions::Hooks,
    &collection::Hooks,
    &cluster::Hooks,
    &claims::Hooks,
    &backups::Hooks,
];

/// What a feature does beside deciding its requests and applying its facts. It must say how it is checkpointed; the
/// other hooks do nothing unless it overrides them.
pub(crate) trait Feature {
    /// Fills in the feature's fields of a checkpoint.
    fn store(&self, state: &State, checkpoint: &mut Checkpoint);

    /// Takes the feature's fields out of a checkpoint, and rebuilds its part of the state from them.
    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction>;

    /// Adds the feature's share of a checkpoint's size. The larger a checkpoint is, the less often one is written.
    fn measure(&self, _state: &State, _size: &mut CheckpointSize) {}

    /// The format level that the store must have for this request. Other features' requests get the first level.
    fn required_level(&self, _request: &Request) -> FormatLevel {
        FormatLevel::FIRST
    }

    /// Checks a request that came from another process, before `decide` relies on its shape. A nested kind that this
    /// version does not know must give [`Contradiction::UNKNOWN_KIND`].
    fn check_forwarded(&self, _request: &Request) -> Result<(), Contradiction> {
        Ok(())
    }

    /// Adds housekeeping facts to a commit that is being written anyway, so that an idle cluster writes nothing.
    /// `state` is the state before that commit.
    fn housekeep(&self, _state: &State, _removal_ms: i64, _closes_volume: bool, _facts: &mut Vec<Fact>) {}

    /// Forgets what the feature holds about a topic that has been purged.
    fn purge_topic(&self, _state: &mut State, _topic: TopicId) {}

    /// The latest of the times from which something of this feature expires, if [`Self::clamp_times`] would move it.
    /// Times that are not after `now_ms` may be included.
    fn latest_time_ms(&self, _state: &State, _now_ms: i64) -> Option<i64> {
        None
    }

    /// Brings back to `now_ms` each later time from which something expires.
    fn clamp_times(&self, _state: &mut State, _now_ms: i64) {}

    /// After a lost commit, makes true whatever `fact` takes for granted, so that it can be applied.
    fn prepare_salvage(&self, _salvage: &mut Salvage, _fact: &Fact, _commit: CommitInfo) {}

    /// Splits a fact into parts that stand alone, so that in a salvage one part that no longer fits does not take the
    /// others with it.
    fn split_for_salvage(&self, _fact: &Fact) -> Option<Vec<Fact>> {
        None
    }
}

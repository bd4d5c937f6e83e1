//! The state as a whole, and its position in the chain. Each feature adds its own accessors to [`State`].

use imbl::Vector;

use crate::access::Access;
use crate::backups::Backups;
use crate::claims::Claims;
use crate::cluster::Cluster;
use crate::collection::Sweeps;
use crate::erasures::Erasures;
use crate::groups::Groups;
use crate::idempotency_keys::IdempotencyRecords;
use crate::mirrors::Mirrors;
use crate::schemas::Schemas;
use crate::sessions::Sessions;
use crate::tables::Tables;
use crate::topics::Topics;
use crate::transactions::Transactions;
use crate::{Commit, CommitId, FormatLevel, Slot};

/// How many of the latest commits the state remembers. This lets a process learn whether its commit landed even if the
/// volume was retired before it could look.
pub const REMEMBERED_COMMITS: usize = 256;

/// The log as of one commit. Its maps are persistent, so a clone is cheap and a snapshot needs no lock.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct State {
    pub(crate) next_slot: Slot,
    pub(crate) last_commit: CommitId,
    pub(crate) last_commit_ms: i64,
    /// The latest commits, oldest first.
    pub(crate) recent_commits: Vector<(Slot, CommitId)>,

    pub(crate) access: Access,
    pub(crate) backups: Backups,
    pub(crate) claims: Claims,
    pub(crate) cluster: Cluster,
    pub(crate) collection: Sweeps,
    pub(crate) erasures: Erasures,
    pub(crate) format_level: FormatLevel,
    pub(crate) groups: Groups,
    pub(crate) idempotency: IdempotencyRecords,
    pub(crate) mirrors: Mirrors,
    pub(crate) schemas: Schemas,
    pub(crate) sessions: Sessions,
    pub(crate) tables: Tables,
    pub(crate) topics: Topics,
    pub(crate) transactions: Transactions,
}

impl State {
    pub fn next_slot(&self) -> Slot {
        self.next_slot
    }

    pub fn last_commit(&self) -> CommitId {
        self.last_commit
    }

    /// The slot of the last commit, or the first slot if there has been none.
    pub fn last_slot(&self) -> Slot {
        self.recent_commits.back().map(|(slot, _)| *slot).unwrap_or_default()
    }

    pub fn last_commit_ms(&self) -> i64 {
        self.last_commit_ms
    }

    /// Whether the commit `id`, which was sent for `slot`, is in the chain; `None` if that is too long ago to tell.
    pub fn has_commit(&self, slot: Slot, id: CommitId) -> Option<bool> {
        (slot >= self.recent_commits.front()?.0).then(|| self.recent_commits.contains(&(slot, id)))
    }

    /// Records `commit`, whose facts have been applied, as the last one.
    pub(crate) fn advance_past(&mut self, commit: &Commit) {
        self.next_slot = commit.slot.next(commit.closes_volume);
        self.last_commit = commit.id;
        self.recent_commits.push_back((commit.slot, commit.id));
        if self.recent_commits.len() > REMEMBERED_COMMITS {
            self.recent_commits.pop_front();
        }
        self.last_commit_ms = commit.time_ms;
    }
}

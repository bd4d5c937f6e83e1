//! Chooses the way by which a process's submissions reach the chain.
//!
//! This decides only how fast they land. Every route is safe at any time, and so are several at once.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::{NodeInfo, State};
use tokio::time::Instant;

use super::pacing::SequencerTiming;
use crate::node::{Reachability, SequencerContact};

/// A way for submissions to reach the chain.
#[derive(Debug, Clone, PartialEq)]
pub enum CommitRoute {
    /// Commit them as the sequencer.
    Sequence,
    /// Commit them, and take the sequencer's role in doing so.
    Claim {
        /// The old sequencer does not answer, so it is also taken off the list of writers.
        evicts: bool,
    },
    /// Send them to the sequencer.
    Forward(Arc<NodeInfo>),
    /// Leave them in the inbox, for a sequencer that is committing but is out of reach.
    Inbox,
    /// Commit them without the role. After a few losses, use the inbox as well.
    Race,
}

/// What a node knows of itself and of the sequencer when it chooses a route.
pub(crate) struct RouteInputs<'a> {
    pub me: &'a NodeInfo,
    pub joined_at: Instant,
    pub is_leaving: bool,
    pub contact: SequencerContact,
    pub timing: SequencerTiming,
    /// How long this node's first submission has been ready to land, if it has one.
    pub ready_for: Option<Duration>,
}

/// A sequencer that has committed within this time is active, and empties the inbox.
const ACTIVE_PERIOD: Duration = Duration::from_secs(1);
/// A sequencer that commits nothing for this long while a submission waits is paused or has lost the store, even if it
/// answers.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// After this long, a submission no longer relies on any other process.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(6);

impl CommitRoute {
    /// Whether this process writes the commit itself.
    pub(crate) fn commits_here(&self) -> bool {
        matches!(self, Self::Sequence | Self::Claim { .. } | Self::Race)
    }
}

impl RouteInputs<'_> {
    pub fn choose(&self, now: Instant, state: &State) -> CommitRoute {
        let may_claim = self.me.is_writer && !self.is_leaving;
        let Some(sequencer) = state.sequencer() else {
            return if may_claim { CommitRoute::Claim { evicts: false } } else { CommitRoute::Race };
        };
        if sequencer.id == self.me.id {
            return CommitRoute::Sequence;
        }
        // One node with the wrong secret must not take the role from all the others.
        let may_claim = may_claim && self.contact.reachability != Reachability::Refusing;
        let is_silent = self.contact.reachability != Reachability::Answering;
        let (waited, idle_for, spacing) = (self.ready_for.unwrap_or_default(), self.idle_for(now), self.timing.spacing);
        // Two idle writers that cannot reach each other must not pass the role back and forth forever.
        let is_dead = is_silent && idle_for > ACTIVE_PERIOD && (self.ready_for.is_some() || self.was_in_touch());
        let has_stalled = waited.min(idle_for) > STALL_TIMEOUT + spacing;
        if may_claim && (is_dead || has_stalled) {
            CommitRoute::Claim { evicts: is_silent }
        } else if has_stalled || waited > FORWARD_TIMEOUT + spacing {
            CommitRoute::Race
        } else if !is_silent && state.is_listed(self.me.id) {
            CommitRoute::Forward(sequencer.clone())
        } else if is_silent && idle_for <= ACTIVE_PERIOD {
            CommitRoute::Inbox
        } else {
            CommitRoute::Race
        }
    }

    /// The time since the sequencer's last commit, as far as this node has watched.
    fn idle_for(&self, now: Instant) -> Duration {
        // A node that restarts after a kill has no reason to watch its predecessor first.
        let watched_since = (self.contact.reachability != Reachability::Gone).then_some(self.joined_at);
        self.timing.committed_at.or(watched_since).map_or(Duration::MAX, |at| now - at)
    }

    /// Whether the sequencer has answered since it took the role, or already had the role when this node joined.
    fn was_in_touch(&self) -> bool {
        self.contact.answered_at >= self.timing.changed_at
    }
}

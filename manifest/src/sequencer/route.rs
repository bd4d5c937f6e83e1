//! Which way a process's submissions take into the chain. No I/O.
//!
//! This decides only how fast they land. Every way is safe at any time, and so are several at once.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::{NodeInfo, State};

use super::peers::Standing;

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Route {
    /// We are the sequencer.
    Sequence,
    /// Commit, and take the role in doing so.
    Claim {
        evicts: bool,
    },
    Forward(Arc<NodeInfo>),
    /// Leave them for a sequencer that is at work but out of reach.
    Inbox,
    /// Commit without the role. After a few losses, use the inbox as well.
    Race,
}

/// What a server has seen of the sequencer.
pub(super) struct Outlook<'a> {
    pub me: &'a NodeInfo,
    pub is_leaving: bool,
    pub standing: Standing,
    /// It has answered since it took the role, or it had the role when we started.
    pub was_in_touch: bool,
    /// The time since its last commit, as far as we have watched.
    pub quiet: Duration,
    /// The time that it leaves between commits.
    pub spacing: Duration,
    /// How long our first submission has been ready to land.
    pub waited: Option<Duration>,
}

/// A sequencer that has committed within this time is at work, and empties the inbox.
pub(super) const QUIET: Duration = Duration::from_secs(1);
/// One that answers, and commits nothing for this long, is paused or has lost the store.
const STALL: Duration = Duration::from_secs(2);
/// After this long, a submission no longer relies on anyone else.
const NEGLECT: Duration = Duration::from_secs(6);

impl Route {
    pub fn commits(&self) -> bool {
        matches!(self, Self::Sequence | Self::Claim { .. } | Self::Race)
    }
}

impl Outlook<'_> {
    pub fn route(&self, state: &State) -> Route {
        let may_claim = self.me.is_writer && !self.is_leaving;
        let Some(sequencer) = state.sequencer() else {
            return if may_claim { Route::Claim { evicts: false } } else { Route::Race };
        };
        if sequencer.id == self.me.id {
            return Route::Sequence;
        }
        // One node with the wrong secret must not take the role from all the others.
        let may_claim = may_claim && self.standing != Standing::Refuses;
        let (waited, is_silent) = (self.waited.unwrap_or_default(), self.standing != Standing::Answers);
        // Two idle writers that cannot reach each other must not pass the role back and forth for ever.
        let is_dead = is_silent && self.quiet > QUIET && (self.waited.is_some() || self.was_in_touch);
        let has_stalled = waited.min(self.quiet) > STALL + self.spacing;
        if may_claim && (is_dead || has_stalled) {
            Route::Claim { evicts: is_silent }
        } else if has_stalled || waited > NEGLECT + self.spacing {
            Route::Race
        } else if !is_silent && state.lists(self.me.id) {
            Route::Forward(sequencer.clone())
        } else if is_silent && self.quiet <= QUIET {
            Route::Inbox
        } else {
            Route::Race
        }
    }
}

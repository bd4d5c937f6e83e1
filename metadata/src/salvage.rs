//! Rebuilds a state past commits that cannot be read. Where possible, each feature infers what a lost commit did from
//! the commits after it. The offsets that a lost commit gave out become gaps.

use std::ops::Range;
use std::sync::Arc;

use crate::apply::CommitInfo;
use crate::feature::FEATURES;
use crate::{ClusterId, Commit, Contradiction, Fact, FormatLevel, Offset, Slot, State, TopicIdPartition};
use crate::{erasures, log, schemas, transactions};

/// A state that is being rebuilt from a damaged chain.
pub struct Salvage {
    pub(crate) state: State,
    /// Offsets that a lost commit gave out, and whose records no later commit has pointed at.
    pub(crate) gaps: Vec<(TopicIdPartition, Range<Offset>)>,
    pub(crate) notes: Vec<String>,
    /// The transactional ids whose open transaction may or may not have ended in a lost commit.
    pub(crate) undecided_transactions: Vec<Arc<str>>,
    has_lost_commit: bool,
}

/// The result of a salvage.
pub struct Salvaged {
    /// This state ends a volume, so that it can be stored as a checkpoint.
    pub state: State,
    /// The offsets whose records are lost.
    pub gaps: Vec<(TopicIdPartition, Range<Offset>)>,
    /// Tells the operator what else had to be assumed or left out.
    pub notes: Vec<String>,
}

impl Salvage {
    pub fn new(state: State) -> Self {
        Self { state, gaps: Vec::new(), notes: Vec::new(), undecided_transactions: Vec::new(), has_lost_commit: false }
    }

    /// Passes over a lost commit. `later` are the commits after it that can be read.
    pub fn skip<'a>(&mut self, later: impl Iterator<Item = &'a Commit> + Clone) {
        self.has_lost_commit = true;
        transactions::review_open_transactions(self, later);
    }

    /// Applies the next commit that can be read, which is stamped with `level`. A fact that does not fit is left out.
    pub fn apply(&mut self, commit: &Commit, records_position: u64, level: FormatLevel) {
        let info = CommitInfo { slot: commit.slot, time_ms: commit.time_ms, records_position };
        let split = |fact: &Fact| {
            FEATURES.iter().find_map(|feature| feature.split_for_salvage(fact)).unwrap_or_else(|| vec![fact.clone()])
        };
        for fact in commit.known_facts().flat_map(split) {
            if self.has_lost_commit {
                FEATURES.iter().for_each(|feature| feature.prepare_salvage(self, &fact, info));
            }
            match (self.try_apply(&fact, info), &fact) {
                (Ok(()), Fact::Swapped(swapped)) => log::close_gaps(self, swapped),
                // The list of writers and tables' owners correct themselves, so the operator need not hear of them.
                (Ok(()), _) | (Err(_), Fact::WriterLeft(_) | Fact::SequencerChanged(_) | Fact::TableAssigned(_)) => {}
                (Err(why), _) => self.notes.push(format!("a change in a later commit is left out, because {why}")),
            }
        }
        self.state.format_level = self.state.format_level.max(level);
        self.state.advance_past(commit);
    }

    /// Makes the state the end of `volume`. The cluster gets `spare_cluster` as its id if the first commit is lost.
    pub fn finish(mut self, volume: u64, spare_cluster: ClusterId) -> Salvaged {
        transactions::abort_undecided_transactions(&mut self);
        if self.has_lost_commit {
            schemas::skip_lost_ids(&mut self);
            erasures::restart_after_loss(&mut self);
        }
        self.state.cluster.id.get_or_insert(spare_cluster);
        self.state.next_slot = Slot { volume: volume + 1, index: 0 };
        self.state.sessions.end_all(volume, self.state.last_commit_ms);
        // A rebuilt state need not follow from the collector's baseline, so the next sweep is a full scan.
        self.state.collection = Default::default();
        self.notes.dedup();
        Salvaged { gaps: log::retained_gaps(&self), state: self.state, notes: self.notes }
    }

    /// Applies something that a lost commit must have done, unless the state shows that it has been done already.
    pub(crate) fn assume(&mut self, fact: Fact, commit: CommitInfo) {
        let _ = self.try_apply(&fact, commit);
    }

    /// Applies a fact, or leaves the state as it was if the fact does not fit.
    fn try_apply(&mut self, fact: &Fact, commit: CommitInfo) -> Result<(), Contradiction> {
        let mut next = self.state.clone();
        next.apply_fact(fact, commit)?;
        self.state = next;
        Ok(())
    }
}

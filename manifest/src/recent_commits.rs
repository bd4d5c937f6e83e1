//! The latest commits, which a writer keeps in memory so that it can feed them to its followers as the sequencer.

use std::collections::VecDeque;

use bytes::Bytes;
use siltlog_metadata::Slot;

use crate::chain::StoredCommit;

/// The envelopes of the latest confirmed commits, with no gap.
#[derive(Default)]
pub(crate) struct RecentCommits {
    envelopes: VecDeque<(Slot, Bytes)>,
    size_bytes: usize,
}

const MAX_COMMITS: usize = 1024;
/// The newest commit may pass this budget.
const MAX_BYTES: usize = 2 << 20;

impl RecentCommits {
    pub fn push(&mut self, stored: &StoredCommit) {
        while self.envelopes.len() >= MAX_COMMITS || self.size_bytes > MAX_BYTES {
            self.size_bytes -= self.envelopes.pop_front().map_or(0, |(_, envelope)| envelope.len());
        }
        self.size_bytes += stored.envelope.len();
        self.envelopes.push_back((stored.commit.slot, stored.envelope.clone()));
    }

    /// The envelopes from `from` on, or `None` if that commit is not here.
    pub fn since(&self, from: Slot) -> Option<Vec<Bytes>> {
        let at = self.envelopes.binary_search_by_key(&from, |(slot, _)| *slot).ok()?;
        Some(self.envelopes.range(at..).map(|(_, envelope)| envelope.clone()).collect())
    }
}

//! Other processes' submissions, which wait at the sequencer for a commit.
//!
//! Any of them may be dropped at any time, because its submitter sends it again until the chain shows an outcome.

use std::collections::BTreeMap;
use std::time::Duration;

use siltlog_guards::Guard;
use siltlog_metadata::{Expire, ForwardedSubmission, Request, SessionId, State};
use tokio::time::Instant;

use super::draft::CommitDraft;

/// The submissions that have come from peers or from the inbox.
#[derive(Default)]
pub(crate) struct ForwardedSubmissions {
    /// Each session's submissions, by their numbers.
    sessions: BTreeMap<SessionId, BTreeMap<u64, Entry>>,
    size_bytes: usize,
}

struct Entry {
    forwarded: ForwardedSubmission,
    received_at: Instant,
    size_bytes: usize,
}

/// A submission that is still here after this long is waiting for a predecessor that was lost.
const MAX_AGE: Duration = Duration::from_secs(10);
/// About what a record batch or an extent takes in memory.
const ITEM_BYTES: usize = 160;

impl ForwardedSubmissions {
    /// Takes `submissions` if there is room, and returns whether there was. The submissions that are taken last may
    /// exceed the budget.
    pub fn accept(
        &mut self,
        now: Instant,
        submissions: Vec<ForwardedSubmission>,
        state: &State,
        budget_bytes: usize,
    ) -> bool {
        self.prune(now, state);
        if self.size_bytes >= budget_bytes {
            return false;
        }
        for forwarded in submissions {
            let (session, number) = (forwarded.submission.session, forwarded.submission.number);
            if state.is_number_spent(session, number) && Guard::DecidesInOrder.is_on() {
                continue;
            }
            let size_bytes = forwarded.records.len() + ITEM_BYTES * (1 + item_count(&forwarded.submission.request));
            self.sessions.entry(session.id).or_default().entry(number).or_insert_with(|| {
                self.size_bytes += size_bytes;
                Entry { forwarded, received_at: now, size_bytes }
            });
        }
        true
    }

    /// Drops the submissions that `state` has settled, and those that have waited too long.
    pub fn prune(&mut self, now: Instant, state: &State) {
        self.sessions.retain(|_, entries| {
            entries.retain(|number, entry| {
                let stays = !state.is_number_spent(entry.forwarded.submission.session, *number)
                    && now - entry.received_at < MAX_AGE;
                self.size_bytes -= if stays { 0 } else { entry.size_bytes };
                stays
            });
            !entries.is_empty()
        });
    }

    /// Adds what can go into the commit after `base`. The sessions that have waited longest go first.
    pub fn add_to_draft(&self, base: &State, draft: &mut CommitDraft) {
        let mut by_session: Vec<Vec<&Entry>> = Vec::new();
        for (session, entries) in &self.sessions {
            let next_number = base.next_number(*session);
            let numbered = entries.range(next_number..).zip(next_number..);
            let consecutive = numbered.take_while(|((number, _), due)| *number == due).map(|((_, entry), _)| entry);
            by_session.push(match Guard::DecidesInOrder.is_on() {
                true => consecutive.filter(|entry| !base.has_forgotten(entry.forwarded.submission.session)).collect(),
                false => entries.values().collect(),
            });
        }
        by_session.sort_by_key(|entries| entries.first().map(|entry| entry.received_at));
        for Entry { forwarded, .. } in by_session.into_iter().flatten() {
            if !draft.try_push(&forwarded.submission, &forwarded.records) {
                return;
            }
        }
    }
}

/// Counts the batches, extents or expiries in a request, to estimate its size in memory.
fn item_count(request: &Request) -> usize {
    match request {
        Request::AppendSegment(segment) => segment.blocks.iter().map(|block| block.batches.len()).sum(),
        Request::Swap(swap) => swap.replacements.iter().map(|change| change.old.len() + change.new.len()).sum(),
        Request::AppendMirrored(append) => append.mirrored.runs.iter().map(|run| 1 + run.producer_batches.len()).sum(),
        Request::MirrorOffsets(offsets) => offsets.groups.iter().map(|group| group.offsets.len()).sum(),
        Request::Expire(Expire { expiries }) => expiries.len(),
        _ => 0,
    }
}

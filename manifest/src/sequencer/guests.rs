//! Other processes' submissions, waiting at the sequencer for a commit. No I/O.
//!
//! Any of them may be dropped at any time: its submitter sends it again until the chain shows an outcome.

use std::collections::BTreeMap;
use std::time::Duration;

use siltlog_guards::Guard;
use siltlog_metadata::wire::ForwardedSubmission;
use siltlog_metadata::{Request, SessionId, State};
use tokio::time::Instant;

use super::queue::Load;

#[derive(Default)]
pub(super) struct Guests {
    /// By number.
    sessions: BTreeMap<SessionId, BTreeMap<u64, Guest>>,
    size_bytes: usize,
}

struct Guest {
    handed: ForwardedSubmission,
    came_at: Instant,
    size_bytes: usize,
}

/// The most that a commit carries, the sequencer's own share included.
const COMMIT_RECORD_BYTES: usize = 8 << 20;
const COMMIT_SUBMISSIONS: usize = 4096;
/// One that is still here by then is waiting for a predecessor that was lost.
const STAY: Duration = Duration::from_secs(10);
/// About what a batch or an extent takes in memory.
const PART_BYTES: usize = 160;

impl Guests {
    /// Returns whether there was room. The last parcel may pass the budget.
    pub fn admit(&mut self, parcel: Vec<ForwardedSubmission>, state: &State, budget_bytes: usize) -> bool {
        self.prune(state);
        if self.size_bytes >= budget_bytes {
            return false;
        }
        for handed in parcel {
            let (session, number) = (handed.submission.session, handed.submission.number);
            if state.has_passed(session, number) && Guard::TakesInTurn.is_on() {
                continue;
            }
            let size_bytes = handed.records.len() + PART_BYTES * (1 + parts(&handed.submission.request));
            self.sessions.entry(session.id).or_default().entry(number).or_insert_with(|| {
                self.size_bytes += size_bytes;
                Guest { handed, came_at: Instant::now(), size_bytes }
            });
        }
        true
    }

    /// Drops those that `state` has settled, and those that have waited too long.
    pub fn prune(&mut self, state: &State) {
        self.sessions.retain(|_, guests| {
            guests.retain(|number, guest| {
                let stays =
                    !state.has_passed(guest.handed.submission.session, *number) && guest.came_at.elapsed() < STAY;
                self.size_bytes -= if stays { 0 } else { guest.size_bytes };
                stays
            });
            !guests.is_empty()
        });
    }

    /// Adds what can go into the commit after `base`. Those that have waited longest go first.
    pub fn load(&self, base: &State, load: &mut Load) {
        let mut runs: Vec<Vec<&Guest>> = Vec::new();
        for (session, guests) in &self.sessions {
            let next_number = base.next_number(*session);
            let in_turn =
                guests.range(next_number..).zip(next_number..).take_while(|((number, _), due)| *number == due);
            let run = in_turn.map(|((_, guest), _)| guest);
            runs.push(match Guard::TakesInTurn.is_on() {
                true => run.filter(|guest| !base.has_forgotten(guest.handed.submission.session)).collect(),
                false => guests.values().collect(),
            });
        }
        runs.sort_by_key(|run| run.first().map(|guest| guest.came_at));
        for Guest { handed, .. } in runs.into_iter().flatten() {
            if load.riding_bytes + handed.records.len() > COMMIT_RECORD_BYTES
                || load.submissions.len() >= COMMIT_SUBMISSIONS
            {
                load.is_full = true;
                return;
            }
            load.push(&handed.submission, std::slice::from_ref(&handed.records));
        }
    }
}

fn parts(request: &Request) -> usize {
    match request {
        Request::Append(segment) => segment.blocks.iter().map(|block| block.batches.len()).sum(),
        Request::Swap(swap) => swap.replacements.iter().map(|one| one.old.len() + one.new.len()).sum(),
        Request::Expire(expiries) => expiries.len(),
        _ => 0,
    }
}

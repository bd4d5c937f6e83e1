//! A process's submissions that have no outcome yet, in the order in which they must land.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_guards::Guard;
use siltlog_metadata::{
    Commit, CommitId, Fact, ForwardedSubmission, Request, Session, SessionId, Slot, State, Submission,
    SubmissionOutcome,
};
use siltlog_store::Host;
use tokio::time::Instant;

use super::draft::{CommitDraft, total_bytes};
use super::ordering::OrderingGroup;
use super::pending::Reply;
use crate::chain::keys;
use crate::error::SubmitError;

/// The most of its own record bytes that a process inlines in one commit. A larger segment is uploaded first.
pub const MAX_INLINE_BYTES: usize = 2 << 20;
/// This limit keeps a commit's facts to a size that followers read quickly.
const SUBMISSIONS_PER_COMMIT: usize = 1024;

/// Numbers a process's submissions, and holds each until the chain shows its outcome or it fails.
pub(crate) struct SubmissionQueue {
    /// The source of random session ids.
    host: Host,
    entries: VecDeque<Entry>,
    /// The session that new submissions join, and the number of the next one.
    current: Option<(Session, u64)>,
    /// Once this is set, every submission fails with it.
    stop_cause: Option<String>,
    last_outcome_at: Instant,
}

struct Entry {
    submission: Submission,
    payload: Payload,
    queued_at: Instant,
    /// Since when the submission could land. It is `None` while the segment is being uploaded.
    ready_at: Option<Instant>,
    /// The submission has been in a draft or has been forwarded, so it may be in the chain.
    is_dispatched: bool,
    /// The submission has been forwarded, so another process may commit it.
    is_forwarded: bool,
    last_attempt: Option<Attempt>,
    reply: Option<Reply>,
}

/// A commit by this process that had a submission in it.
struct Attempt {
    slot: Slot,
    commit: CommitId,
    /// The submission's outcome, if this commit is in the chain.
    decided: SubmissionOutcome,
}

/// A submission's session, and its number in that session.
pub(crate) type SubmissionId = (SessionId, u64);

/// A segment's bytes, and the groups whose order it must keep. It is empty for a request without records.
#[derive(Default)]
pub(crate) struct Payload {
    pub body: Vec<Bytes>,
    pub is_inline: bool,
    pub ordering_groups: Vec<OrderingGroup>,
}

/// A segment that must be in the bucket before its submission may leave the process.
pub(crate) struct Upload {
    key: String,
    body: Vec<Bytes>,
    submission: SubmissionId,
}

impl Upload {
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn body(&self) -> &[Bytes] {
        &self.body
    }
}

impl SubmissionQueue {
    pub fn new(now: Instant, host: Host) -> Self {
        Self { host, entries: VecDeque::new(), current: None, stop_cause: None, last_outcome_at: now }
    }

    /// Numbers a submission, which fixes its place before its upload begins. Returns the upload, if it needs one.
    pub fn push(
        &mut self,
        now: Instant,
        state: &State,
        request: Request,
        payload: Payload,
        reply: Reply,
    ) -> Option<Upload> {
        let current = self.current.filter(|(session, _)| session.epoch == state.epoch());
        let (session, number) = current.unwrap_or_else(|| (self.new_session(state), 0));
        let submission = Submission { session, number, request: Arc::new(request), inline_at: None, in_doubt: false };
        let mut entry = Entry {
            submission,
            payload,
            queued_at: now,
            ready_at: None,
            is_dispatched: false,
            is_forwarded: false,
            last_attempt: None,
            reply: Some(reply),
        };
        let follows_failure = entry.payload.ordering_groups.iter().any(OrderingGroup::has_failed);
        if let Some(cause) = self.stop_cause.as_deref().or(follows_failure.then_some("an earlier write failed")) {
            entry.fail(cause);
            return None;
        }
        self.current = Some((session, number + 1));
        let upload = entry.begin_upload(now);
        self.entries.push_back(entry);
        upload
    }

    fn new_session(&self, state: &State) -> Session {
        Session { id: SessionId::from_random(self.host.random()), epoch: state.epoch() }
    }

    /// Notes how an upload has ended. One that has failed for good ends the session, and fails everything behind it.
    pub fn finish_upload(&mut self, now: Instant, upload: &Upload, outcome: Result<(), String>) {
        let Some(at) = self.entries.iter().position(|entry| entry.id() == upload.submission) else { return };
        match outcome {
            Ok(()) => self.entries[at].ready_at = Some(now),
            Err(cause) => self.fail_from(at, &cause),
        }
    }

    /// Fails the first submission in `group` that no other process can have seen, and everything behind it, as a failed
    /// upload does. Returns whether there was one.
    pub fn withdraw(&mut self, group: &OrderingGroup, cause: &str) -> bool {
        let first = self.entries.iter().rposition(Entry::may_land).map_or(0, |at| at + 1);
        let found = (first..self.entries.len()).find(|at| self.entries[*at].payload.ordering_groups.contains(group));
        found.inspect(|at| self.fail_from(*at, cause)).is_some()
    }

    /// Fails the entries from `at` on. That ends the session, because its numbers must have no gap.
    fn fail_from(&mut self, at: usize, cause: &str) {
        self.entries.drain(at..).for_each(|entry| entry.fail(cause));
        self.current = None;
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How long the first submission has been both first and ready to land.
    pub fn first_ready_for(&self, now: Instant) -> Option<Duration> {
        Some(now - self.entries.front()?.ready_at?.max(self.last_outcome_at))
    }

    /// How long the first submission has been first, its upload included.
    pub fn first_queued_for(&self, now: Instant) -> Option<Duration> {
        Some(now - self.entries.front()?.queued_at.max(self.last_outcome_at))
    }

    /// Adds what can go into the commit after `base`. Returns whether nothing is left waiting for a later commit.
    pub fn add_to_draft(&mut self, base: &State, draft: &mut CommitDraft) -> bool {
        self.dispatch(base, None, |entry| draft.push(&entry.submission, entry.inline_records()))
    }

    /// Returns what can be sent to the sequencer, from the submission `from` on. It is all of one session.
    pub fn next_to_forward(&mut self, state: &State, from: Option<SubmissionId>) -> Vec<ForwardedSubmission> {
        let mut batch = Vec::<ForwardedSubmission>::new();
        self.dispatch(state, from, |entry| {
            if batch.first().is_none_or(|first| first.submission.session == entry.submission.session) {
                entry.is_forwarded = true;
                batch.push(ForwardedSubmission {
                    submission: entry.submission.clone(),
                    records: entry.inline_records().concat().into(),
                });
            }
        });
        batch
    }

    /// Gives `take` as many submissions as fit in the commit after `base`. Returns whether that was all of them.
    fn dispatch(&mut self, base: &State, from: Option<SubmissionId>, mut take: impl FnMut(&mut Entry)) -> bool {
        let Some(first_session) = self.entries.front().map(|entry| entry.submission.session) else { return true };
        let (mut count, mut inline_bytes, mut blocked_session) = (0, 0, None);
        for entry in &mut self.entries {
            let Submission { session, number, .. } = entry.submission;
            // A later session waits until the chain has confirmed all of this one, or it could overtake it.
            if session != first_session && Guard::NewSessionWaits.is_on() {
                return false;
            }
            if blocked_session == Some(session) || base.has_forgotten(session) || entry.ready_at.is_none() {
                blocked_session = Some(session);
                continue;
            }
            if number < base.next_number(session.id) || from.is_some_and(|from| session.id == from.0 && number < from.1)
            {
                continue;
            }
            (count, inline_bytes) = (count + 1, inline_bytes + total_bytes(entry.inline_records()));
            if inline_bytes > MAX_INLINE_BYTES || count > SUBMISSIONS_PER_COMMIT {
                return false;
            }
            entry.is_dispatched = true;
            take(entry);
        }
        blocked_session.is_none()
    }

    /// Passes on an outcome from a confirmed commit, if it is for a submission here. That need not be the first: one
    /// that was forwarded can land while an earlier one that is in doubt is being sent again.
    pub fn complete(&mut self, now: Instant, decided: &SubmissionOutcome) {
        if let Some(at) = self.entries.iter().position(|entry| entry.is_dispatched && entry.is_subject_of(decided)) {
            self.entries.remove(at).into_iter().for_each(|mut entry| entry.send_outcome(Ok(decided.clone())));
            self.last_outcome_at = now;
        }
    }

    /// Notes the commit that is about to be sent. It replaces its submissions' earlier attempts, which have all been
    /// seen to lose. One pass over the queue is enough, since a commit has forwarded submissions only after this
    /// process's own.
    pub fn record_attempt(&mut self, commit: &Commit) {
        let mut entries = self.entries.iter_mut();
        for fact in commit.known_facts() {
            if let Fact::Decided(decided) = fact
                && let Some(entry) = entries.find(|entry| entry.is_subject_of(decided))
            {
                entry.last_attempt = Some(Attempt { slot: commit.slot, commit: commit.id, decided: decided.clone() });
                if !Guard::RefusalIsFact.is_on() && decided.batches.len() == 1 && decided.batches[0].refused.is_some() {
                    entry.send_outcome(Ok(decided.clone()));
                }
            }
        }
    }

    /// Notes that the commits before `state` were retired before this process read them. Whatever may have landed in
    /// those is now in doubt, unless the state still remembers which commits they were.
    pub fn skip_to(&mut self, state: &State) {
        let has_landed =
            |entry: &Entry| entry.last_attempt.as_ref().and_then(|last| state.has_commit(last.slot, last.commit));
        while let Some(mut entry) = self.entries.pop_front_if(|entry| has_landed(entry) == Some(true)) {
            let attempt = entry.last_attempt.take().expect("its attempt has landed");
            entry.send_outcome(Ok(attempt.decided));
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.is_dispatched && entry.is_number_spent_in(state)) {
            let may_have_landed = entry.is_forwarded || has_landed(entry) != Some(false);
            entry.submission.in_doubt |= may_have_landed && Guard::ResendsOnlyIdempotent.is_on();
        }
    }

    /// Moves the submissions that can no longer land under their numbers to a new session. They keep their places.
    /// Their segments must be uploaded again, since objects below the floor may have been collected.
    pub fn renew_session(&mut self, now: Instant, state: &State) -> Vec<Upload> {
        let passed_count = self.entries.iter().take_while(|entry| entry.is_number_spent_in(state)).count();
        if passed_count == 0 {
            return Vec::new();
        }
        let session = self.new_session(state);
        let uploads = self.entries.iter_mut().take(passed_count).zip(0..).filter_map(|(entry, number)| {
            (entry.submission.session, entry.submission.number) = (session, number);
            (entry.is_dispatched, entry.is_forwarded, entry.last_attempt) = (false, false, None);
            entry.begin_upload(now)
        });
        uploads.collect()
    }

    pub fn is_stopped(&self) -> bool {
        self.stop_cause.is_some()
    }

    /// Fails every submission, now and later, with `cause`.
    pub fn stop(&mut self, cause: String) {
        self.entries.drain(..).for_each(|entry| entry.fail(&cause));
        self.stop_cause = Some(cause);
    }
}

impl Entry {
    fn id(&self) -> SubmissionId {
        (self.submission.session.id, self.submission.number)
    }

    fn inline_records(&self) -> &[Bytes] {
        if self.payload.is_inline { &self.payload.body } else { &[] }
    }

    fn is_subject_of(&self, decided: &SubmissionOutcome) -> bool {
        self.id() == (decided.session, decided.number)
    }

    /// Whether the submission may be in the chain, now or later, whatever this process does.
    fn may_land(&self) -> bool {
        self.is_dispatched || self.submission.in_doubt
    }

    /// Whether no commit after `state` can take the submission under its present number.
    fn is_number_spent_in(&self, state: &State) -> bool {
        state.is_number_spent(self.submission.session, self.submission.number)
    }

    /// Returns the upload that the submission must wait for. If it needs none, it is ready now.
    fn begin_upload(&mut self, now: Instant) -> Option<Upload> {
        let upload = match &*self.submission.request {
            Request::AppendSegment(segment) if !self.payload.is_inline => {
                let key = keys::segment(self.submission.session.epoch, segment.id);
                Some(Upload { key, body: self.payload.body.clone(), submission: self.id() })
            }
            _ => None,
        };
        self.ready_at = upload.is_none().then_some(now);
        upload
    }

    fn send_outcome(&mut self, outcome: Result<SubmissionOutcome, SubmitError>) {
        if let Some(reply) = self.reply.take() {
            // The submitter may have gone away, which changes nothing.
            let _ = reply.send(outcome);
        }
    }

    fn fail(mut self, cause: &str) {
        self.payload.ordering_groups.iter().for_each(OrderingGroup::mark_failed);
        let error = if self.may_land() { SubmitError::OutcomeUnknown } else { SubmitError::NotStored };
        self.send_outcome(Err(error(cause.to_owned())));
    }
}

//! A process's submissions that have no outcome yet, in the order in which they must land. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use siltlog_guards::Guard;
use siltlog_metadata::fact::Fact;
use siltlog_metadata::wire::ForwardedSubmission;
use siltlog_metadata::{Commit, CommitId, Decided, Request, Session, SessionId, Slot, State, Submission};
use siltlog_store::Host;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::SubmitError;
use crate::chain::keys;

/// The most of its own record bytes that a process lets ride inside one commit. A larger segment is uploaded first.
pub const MAX_INLINE_BYTES: usize = 2 << 20;
/// Keeps a commit's facts to a size that followers read quickly.
const SUBMISSIONS_PER_COMMIT: usize = 1024;

/// Submissions that must not overtake one another, such as those of one connection. Once one has failed, all that
/// follow on its line fail too, even those that were not yet submitted.
#[derive(Debug, Default, Clone)]
pub struct OrderingGroup(Arc<AtomicBool>);

impl OrderingGroup {
    pub fn is_broken(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn break_off(&self) {
        self.0.store(true, Relaxed);
    }
}

impl PartialEq for OrderingGroup {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

pub(super) struct Queue {
    host: Host,
    entries: VecDeque<Entry>,
    /// Where new submissions go, and the number of the next.
    current: Option<(Session, u64)>,
    /// Once set, nothing more can land.
    stopped: Option<String>,
    /// When the last outcome came.
    moved_at: Instant,
}

struct Entry {
    submission: Submission,
    segment: Vec<Bytes>,
    lines: Vec<OrderingGroup>,
    rides: bool,
    queued_at: Instant,
    /// Since when it could land; `None` while its segment is being uploaded.
    ready_at: Option<Instant>,
    has_left: bool,
    /// Another process may commit it.
    is_handed_over: bool,
    /// The last commit of ours that it was in, and the outcome if that one is in the chain.
    attempt: Option<(Slot, CommitId, Decided)>,
    reply: Option<Reply>,
}

pub(super) type Reply = oneshot::Sender<Result<Decided, SubmitError>>;

/// A segment's bytes, and those on whose behalf it is submitted.
#[derive(Default)]
pub(super) struct Cargo {
    pub body: Vec<Bytes>,
    pub rides: bool,
    pub lines: Vec<OrderingGroup>,
}

/// A segment that must be in the bucket before its submission may leave.
pub(super) struct Upload {
    pub key: String,
    pub body: Vec<Bytes>,
    session: SessionId,
    number: u64,
}

/// The makings of one commit.
#[derive(Default)]
pub(super) struct Load {
    pub submissions: Vec<Submission>,
    pub records: Vec<Bytes>,
    pub riding_bytes: usize,
    /// Whether none of the process's own submissions is left waiting for a later commit.
    pub is_all: bool,
    /// Whether a guest was left out for want of room.
    pub is_full: bool,
}

impl Load {
    /// `records` ride in the commit, if there are any.
    pub fn push(&mut self, submission: &Submission, records: &[Bytes]) {
        let size_bytes = size_bytes(records);
        let rides_at = (size_bytes > 0).then_some(self.riding_bytes as u64);
        self.submissions.push(Submission { inline_at: rides_at, ..submission.clone() });
        self.records.extend(records.iter().filter(|piece| !piece.is_empty()).cloned());
        self.riding_bytes += size_bytes;
    }
}

pub(super) fn size_bytes(pieces: &[Bytes]) -> usize {
    pieces.iter().map(Bytes::len).sum()
}

impl Queue {
    pub fn new(host: Host) -> Self {
        Self { host, entries: VecDeque::new(), current: None, stopped: None, moved_at: Instant::now() }
    }

    /// Numbers a submission, which fixes its place before its upload begins.
    pub fn push(&mut self, state: &State, request: Request, cargo: Cargo, reply: Reply) -> Option<Upload> {
        let fresh = || (Session { id: SessionId::from_random(self.host.random()), epoch: state.epoch() }, 0);
        let (session, number) =
            self.current.filter(|(session, _)| session.epoch == state.epoch()).unwrap_or_else(fresh);
        let submission = Submission { session, number, request: Arc::new(request), inline_at: None, in_doubt: false };
        let mut entry = Entry {
            submission,
            segment: cargo.body,
            lines: cargo.lines,
            rides: cargo.rides,
            queued_at: Instant::now(),
            ready_at: None,
            has_left: false,
            is_handed_over: false,
            attempt: None,
            reply: Some(reply),
        };
        let behind_failure = entry.lines.iter().any(OrderingGroup::is_broken).then_some("an earlier write failed");
        if let Some(cause) = self.stopped.as_deref().or(behind_failure) {
            entry.fail(cause);
            return None;
        }
        self.current = Some((session, number + 1));
        let upload = entry.begin_upload();
        self.entries.push_back(entry);
        upload
    }

    /// An upload that has failed for good ends the session, and fails everything behind it.
    pub fn uploaded(&mut self, upload: &Upload, outcome: Result<(), String>) {
        let is_it =
            |entry: &Entry| (entry.submission.session.id, entry.submission.number) == (upload.session, upload.number);
        let Some(at) = self.entries.iter().position(is_it) else { return };
        match outcome {
            Ok(()) => self.entries[at].ready_at = Some(Instant::now()),
            Err(cause) => self.fail_from(at, &cause),
        }
    }

    /// Fails the first submission on `line` that nobody else can have seen, and everything behind it, as a failed upload
    /// does. Returns whether there was one.
    pub fn withdraw(&mut self, line: &OrderingGroup, cause: &str) -> bool {
        let first = self.entries.iter().rposition(Entry::may_land).map_or(0, |at| at + 1);
        let found = (first..self.entries.len()).find(|at| self.entries[*at].lines.contains(line));
        found.inspect(|at| self.fail_from(*at, cause)).is_some()
    }

    /// The session ends, because its numbers may have no gap.
    fn fail_from(&mut self, at: usize, cause: &str) {
        self.entries.drain(at..).for_each(|entry| entry.fail(cause));
        self.current = None;
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How long the first submission has been first, and ready.
    pub fn waited(&self) -> Option<Duration> {
        Some(self.entries.front()?.ready_at?.max(self.moved_at).elapsed())
    }

    /// How long the first submission has been first, its upload included.
    pub fn stood(&self) -> Option<Duration> {
        Some(self.entries.front()?.queued_at.max(self.moved_at).elapsed())
    }

    /// What can go into the commit after `base`.
    pub fn load(&mut self, base: &State) -> Load {
        let mut load = Load::default();
        let is_all = self.send(base, None, |entry| load.push(&entry.submission, entry.riding()));
        Load { is_all, ..load }
    }

    /// What can go to the sequencer, from the submission `from` on.
    pub fn hand_over(&mut self, state: &State, from: Option<(SessionId, u64)>) -> Vec<ForwardedSubmission> {
        let mut handed = Vec::<ForwardedSubmission>::new();
        self.send(state, from, |entry| {
            if handed.first().is_none_or(|first| first.submission.session == entry.submission.session) {
                entry.is_handed_over = true;
                handed.push(ForwardedSubmission {
                    submission: entry.submission.clone(),
                    records: entry.riding().concat().into(),
                });
            }
        });
        handed
    }

    /// Lets as many submissions leave as one commit takes. Returns whether that was all of them.
    fn send(&mut self, base: &State, from: Option<(SessionId, u64)>, mut take: impl FnMut(&mut Entry)) -> bool {
        let Some(first) = self.entries.front().map(|entry| entry.submission.session) else { return true };
        let (mut count, mut riding_bytes, mut held_up) = (0, 0, None);
        for entry in &mut self.entries {
            let Submission { session, number, .. } = entry.submission;
            // A later session waits until the chain has confirmed all of this one, lest it overtake.
            if session != first && Guard::NewSessionWaits.is_on() {
                return false;
            }
            if held_up == Some(session) || base.has_forgotten(session) || entry.ready_at.is_none() {
                held_up = Some(session);
                continue;
            }
            if number < base.next_number(session.id) || from.is_some_and(|from| session.id == from.0 && number < from.1)
            {
                continue;
            }
            (count, riding_bytes) = (count + 1, riding_bytes + size_bytes(entry.riding()));
            if riding_bytes > MAX_INLINE_BYTES || count > SUBMISSIONS_PER_COMMIT {
                return false;
            }
            entry.has_left = true;
            take(entry);
        }
        held_up.is_none()
    }

    /// Passes on an outcome from a confirmed commit, if it is ours. It need not be for the first submission: one that
    /// was handed over can land while a doubtful one before it is being sent again.
    pub fn decided(&mut self, decided: &Decided) {
        let mut left = self.entries.iter().enumerate().filter(|(_, entry)| entry.has_left);
        if let Some((at, _)) = left.find(|(_, entry)| entry.is_subject_of(decided)) {
            self.entries.remove(at).into_iter().for_each(|mut entry| entry.tell(Ok(decided.clone())));
            self.moved_at = Instant::now();
        }
    }

    /// Notes the commit that is about to be sent. Each earlier one of its submissions has been seen to lose. Guests' come
    /// after ours.
    pub fn attempt(&mut self, commit: &Commit) {
        let mut entries = self.entries.iter_mut();
        for fact in commit.known_facts() {
            if let Fact::Decided(decided) = fact
                && let Some(entry) = entries.find(|entry| entry.is_subject_of(decided))
            {
                entry.attempt = Some((commit.slot, commit.id, decided.clone()));
                if !Guard::RefusalIsFact.is_on() && decided.batches.len() == 1 && decided.batches[0].refused.is_some() {
                    entry.tell(Ok(decided.clone()));
                }
            }
        }
    }

    /// Notes that commits were retired before we read them. Whatever may have landed in those is now in doubt, unless
    /// the state still remembers which commits they were.
    pub fn skipped_to(&mut self, state: &State) {
        let fate = |entry: &Entry| entry.attempt.as_ref().and_then(|(slot, id, _)| state.has_commit(*slot, *id));
        while let Some(mut entry) = self.entries.pop_front_if(|entry| fate(entry) == Some(true)) {
            let (_, _, decided) = entry.attempt.take().expect("it has a fate");
            entry.tell(Ok(decided));
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.has_left && entry.is_stranded(state)) {
            let may_have_landed = entry.is_handed_over || fate(entry) != Some(false);
            entry.submission.in_doubt |= may_have_landed && Guard::DoubtsMissedCommits.is_on();
        }
    }

    /// Moves the submissions that can no longer land under their numbers to a new session. They keep their places.
    /// Their segments are uploaded again, since objects below the floor may have been collected.
    pub fn renew(&mut self, state: &State) -> Vec<Upload> {
        let stranded = self.entries.iter().take_while(|entry| entry.is_stranded(state)).count();
        if stranded == 0 {
            return Vec::new();
        }
        let session = Session { id: SessionId::from_random(self.host.random()), epoch: state.epoch() };
        let renewed = self.entries.iter_mut().take(stranded).zip(0..).filter_map(|(entry, number)| {
            (entry.submission.session, entry.submission.number) = (session, number);
            (entry.has_left, entry.is_handed_over, entry.attempt) = (false, false, None);
            entry.begin_upload()
        });
        renewed.collect()
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.is_some()
    }

    pub fn stop(&mut self, cause: String) {
        self.entries.drain(..).for_each(|entry| entry.fail(&cause));
        self.stopped = Some(cause);
    }
}

impl Entry {
    fn riding(&self) -> &[Bytes] {
        if self.rides { &self.segment } else { &[] }
    }

    fn is_subject_of(&self, decided: &Decided) -> bool {
        (self.submission.session.id, self.submission.number) == (decided.session, decided.number)
    }

    /// Whether it may be in the chain, now or later, whatever this process does.
    fn may_land(&self) -> bool {
        self.has_left || self.submission.in_doubt
    }

    fn is_stranded(&self, state: &State) -> bool {
        state.has_passed(self.submission.session, self.submission.number)
    }

    fn begin_upload(&mut self) -> Option<Upload> {
        let Submission { session, number, ref request, .. } = self.submission;
        let upload = match &**request {
            Request::Append(segment) if !self.rides => {
                let key = keys::segment(session.epoch, segment.id);
                Some(Upload { key, body: self.segment.clone(), session: session.id, number })
            }
            _ => None,
        };
        self.ready_at = upload.is_none().then(Instant::now);
        upload
    }

    fn tell(&mut self, outcome: Result<Decided, SubmitError>) {
        // The submitter may have gone away; that changes nothing.
        let _ = self.reply.take().map(|reply| reply.send(outcome));
    }

    fn fail(mut self, cause: &str) {
        self.lines.iter().for_each(OrderingGroup::break_off);
        let error = if self.may_land() { SubmitError::OutcomeUnknown } else { SubmitError::NotStored };
        self.tell(Err(error(cause.to_owned())));
    }
}

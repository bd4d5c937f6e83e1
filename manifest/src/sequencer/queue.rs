//! A process's submissions that have no outcome yet, in the order in which they must land. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use siltlog_store::Host;
use tokio::sync::oneshot;

use crate::chain::keys;
use crate::state::fact::{Decided, Fact};
use crate::state::{Commit, Request, Session, State, Submission};
use crate::{CommitId, SessionId, Slot, SubmitError};

/// The most record bytes that ride inside one commit. A larger segment is uploaded as an object first.
pub const RIDE_BYTES: usize = 2 << 20;
/// Keeps a commit's facts to a size that followers read quickly.
const SUBMISSIONS_PER_COMMIT: usize = 1024;

/// Submissions that must not overtake one another, such as those of one connection. Once one has failed, all that
/// follow on its line fail too, even those that were not yet submitted.
#[derive(Debug, Default, Clone)]
pub struct Line(Arc<AtomicBool>);

impl Line {
    pub fn is_broken(&self) -> bool {
        self.0.load(Relaxed)
    }
}

pub(super) struct Queue {
    host: Host,
    entries: VecDeque<Entry>,
    /// Where new submissions go, and the number of the next.
    current: Option<(Session, u64)>,
    /// Once set, nothing more can land.
    stopped: Option<String>,
}

struct Entry {
    submission: Submission,
    segment: Vec<Bytes>,
    lines: Vec<Line>,
    uploading: bool,
    /// It has been in a commit that was sent to the store.
    has_left: bool,
    /// The last such commit, and the outcome if that one is in the chain.
    attempt: Option<(Slot, CommitId, Decided)>,
    reply: oneshot::Sender<Result<Decided, SubmitError>>,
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
    /// Whether no submission is left waiting for a later commit.
    pub is_all: bool,
}

impl Queue {
    pub fn new(host: Host) -> Self {
        Self { host, entries: VecDeque::new(), current: None, stopped: None }
    }

    /// Numbers a submission, which fixes its place before its upload begins.
    pub fn push(
        &mut self,
        state: &State,
        request: Request,
        segment: Vec<Bytes>,
        lines: Vec<Line>,
        reply: oneshot::Sender<Result<Decided, SubmitError>>,
    ) -> Option<Upload> {
        let fresh = || (Session { id: SessionId::random(&self.host), epoch: state.epoch() }, 0);
        let (session, number) =
            self.current.filter(|(session, _)| session.epoch == state.epoch()).unwrap_or_else(fresh);
        let submission = Submission { session, number, request: Arc::new(request), rides_at: None, in_doubt: false };
        let mut entry = Entry { submission, segment, lines, uploading: false, has_left: false, attempt: None, reply };
        let behind_failure = entry.lines.iter().any(Line::is_broken).then_some("an earlier write failed");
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
            Ok(()) => self.entries[at].uploading = false,
            Err(cause) => {
                self.entries.drain(at..).for_each(|entry| entry.fail(&cause));
                self.current = None;
            }
        }
    }

    /// What can go into the commit after `base`.
    pub fn load(&mut self, base: &State) -> Load {
        let mut load = Load { is_all: true, ..Load::default() };
        let Some(session) = self.entries.front().map(|entry| entry.submission.session) else { return load };
        let next_number = base.next_number(session.id);
        let mut riding_bytes = 0;
        for entry in &mut self.entries {
            // A later session waits until the chain has confirmed all of this one, lest it overtake.
            let is_due = entry.submission.session == session && session.epoch >= base.floor() && !entry.uploading;
            if is_due && entry.submission.number < next_number {
                continue;
            }
            let rides = entry.rides();
            let size_bytes = if rides { entry.size_bytes() } else { 0 };
            if !is_due || riding_bytes + size_bytes > RIDE_BYTES || load.submissions.len() == SUBMISSIONS_PER_COMMIT {
                load.is_all = false;
                break;
            }
            entry.has_left = true;
            load.submissions
                .push(Submission { rides_at: rides.then_some(riding_bytes as u64), ..entry.submission.clone() });
            if rides {
                load.records.extend_from_slice(&entry.segment);
                riding_bytes += size_bytes;
            }
        }
        load
    }

    /// Passes on an outcome from a confirmed commit, if it is ours.
    pub fn decided(&mut self, decided: &Decided) {
        if let Some(entry) = self.entries.pop_front_if(|entry| entry.is_subject_of(decided)) {
            // The submitter may have gone away; that changes nothing.
            let _ = entry.reply.send(Ok(decided.clone()));
        }
    }

    /// Notes the commit that is about to be sent. Each earlier one of its submissions has been seen to lose.
    pub fn attempt(&mut self, commit: &Commit) {
        let mut entries = self.entries.iter_mut();
        for fact in commit.known_facts() {
            if let Fact::Decided(decided) = fact
                && let Some(entry) = entries.find(|entry| entry.is_subject_of(decided))
            {
                entry.attempt = Some((commit.slot, commit.id, decided.clone()));
            }
        }
    }

    /// Notes that commits were retired before we read them. Whatever may have landed in those is now in doubt, unless
    /// the state still remembers which commits they were.
    pub fn skipped_to(&mut self, state: &State) {
        let fate = |entry: &Entry| entry.attempt.as_ref().and_then(|(slot, id, _)| state.has_commit(*slot, *id));
        while let Some(entry) = self.entries.pop_front_if(|entry| fate(entry) == Some(true)) {
            let (_, _, decided) = entry.attempt.expect("it has a fate");
            let _ = entry.reply.send(Ok(decided));
        }
        for entry in self.entries.iter_mut().filter(|entry| entry.has_left && entry.is_stranded(state)) {
            entry.submission.in_doubt |= fate(entry) != Some(false);
        }
    }

    /// Moves the submissions that can no longer land under their numbers to a new session. They keep their places.
    /// Their segments are uploaded again, since objects below the floor may have been collected.
    pub fn renew(&mut self, state: &State) -> Vec<Upload> {
        let stranded = self.entries.iter().take_while(|entry| entry.is_stranded(state)).count();
        if stranded == 0 {
            return Vec::new();
        }
        let session = Session { id: SessionId::random(&self.host), epoch: state.epoch() };
        let renewed = self.entries.iter_mut().take(stranded).zip(0..).filter_map(|(entry, number)| {
            (entry.submission.session, entry.submission.number, entry.has_left) = (session, number, false);
            entry.attempt = None;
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
    fn size_bytes(&self) -> usize {
        self.segment.iter().map(Bytes::len).sum()
    }

    fn rides(&self) -> bool {
        (1..=RIDE_BYTES).contains(&self.size_bytes())
    }

    fn is_subject_of(&self, decided: &Decided) -> bool {
        (self.submission.session.id, self.submission.number) == (decided.session, decided.number)
    }

    fn is_stranded(&self, state: &State) -> bool {
        let Submission { session, number, .. } = self.submission;
        session.epoch < state.floor() || number < state.next_number(session.id)
    }

    fn begin_upload(&mut self) -> Option<Upload> {
        let Submission { session, number, ref request, .. } = self.submission;
        let Request::Append(segment) = &**request else { return None };
        self.uploading = self.size_bytes() > RIDE_BYTES;
        let key = keys::segment(session.epoch, segment.id);
        self.uploading.then(|| Upload { key, body: self.segment.clone(), session: session.id, number })
    }

    fn fail(self, cause: &str) {
        self.lines.iter().for_each(|line| line.0.store(true, Relaxed));
        let may_have_landed = self.has_left || self.submission.in_doubt;
        let error = if may_have_landed { SubmitError::OutcomeUnknown } else { SubmitError::NotStored };
        let _ = self.reply.send(Err(error(cause.to_owned())));
    }
}

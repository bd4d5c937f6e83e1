//! The submissions and inline records that are gathered for one commit.

use bytes::Bytes;
use siltlog_metadata::Submission;

/// What goes into one commit: first the process's own submissions, then those that were forwarded to it.
#[derive(Default)]
pub(crate) struct CommitDraft {
    submissions: Vec<Submission>,
    records: Vec<Bytes>,
    inline_bytes: usize,
    is_full: bool,
}

/// The most record bytes that a commit carries, the sequencer's own share included.
const MAX_RECORD_BYTES: usize = 8 << 20;
const MAX_SUBMISSIONS: usize = 4096;

impl CommitDraft {
    /// Adds a submission, and inlines `records` if there are any. The caller keeps within the commit's limits.
    pub fn push(&mut self, submission: &Submission, records: &[Bytes]) {
        let size_bytes = total_bytes(records);
        let inline_at = (size_bytes > 0).then_some(self.inline_bytes as u64);
        self.submissions.push(Submission { inline_at, ..submission.clone() });
        self.records.extend(records.iter().filter(|piece| !piece.is_empty()).cloned());
        self.inline_bytes += size_bytes;
    }

    /// Adds a submission if the commit has room for it, and returns whether it had.
    pub fn try_push(&mut self, submission: &Submission, records: &Bytes) -> bool {
        if self.inline_bytes + records.len() > MAX_RECORD_BYTES || self.submissions.len() >= MAX_SUBMISSIONS {
            self.is_full = true;
            return false;
        }
        self.push(submission, std::slice::from_ref(records));
        true
    }

    pub fn is_empty(&self) -> bool {
        self.submissions.is_empty()
    }

    /// Whether [`Self::try_push`] has left a submission out.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Returns the submissions, and the records that follow the commit's envelope in its object.
    pub fn into_parts(self) -> (Vec<Submission>, Vec<Bytes>) {
        (self.submissions, self.records)
    }
}

pub(crate) fn total_bytes(pieces: &[Bytes]) -> usize {
    pieces.iter().map(Bytes::len).sum()
}

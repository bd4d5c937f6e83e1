//! Submissions: how they travel to the sequencer, and what became of them.

use std::sync::Arc;

use bytes::Bytes;

use crate::apply::require;
use crate::feature::FEATURES;
pub use crate::proto::outcome::*;
use crate::proto::submission::StoredSubmission;
pub use crate::proto::submission::SubmissionBatch;
pub use crate::proto::submission::stored_submission::Request;
use crate::{Contradiction, Session};

/// A request with its number in a session. `decide` takes each submission at most once, and in order.
#[derive(Debug, Clone, PartialEq)]
pub struct Submission {
    pub session: Session,
    pub number: u64,
    pub request: Arc<Request>,
    /// Where its segment begins among the commit's records; `None` if the segment is an object, or there is none.
    pub inline_at: Option<u64>,
    /// The submission may have landed before, in commits that are now retired. So only the batches that can be told
    /// from a repeat may land now.
    pub in_doubt: bool,
}

/// A submission on its way to the sequencer.
#[derive(Debug, Clone, PartialEq)]
pub struct ForwardedSubmission {
    pub submission: Submission,
    /// The bytes of its segment if that is to be inlined in the commit, and otherwise empty.
    pub records: Bytes,
}

impl SubmissionBatch {
    /// Packs consecutive submissions of one session. There must be at least one.
    pub fn pack(forwarded: &[ForwardedSubmission]) -> Self {
        let Submission { session, number, .. } = forwarded[0].submission;
        let store = |ForwardedSubmission { submission, records }: &ForwardedSubmission| StoredSubmission {
            in_doubt: submission.in_doubt,
            records: records.clone(),
            request: Some(Request::clone(&submission.request)),
        };
        let submissions = forwarded.iter().map(store).collect();
        Self { session: session.id, epoch: session.epoch.0, first_number: number, submissions }
    }

    /// Unpacks the submissions, and checks that `decide` can rely on their shape.
    pub fn unpack(self) -> Result<Vec<ForwardedSubmission>, Contradiction> {
        let session = Session { id: self.session, epoch: self.epoch() };
        let unpack = |(stored, index): (StoredSubmission, u64)| {
            let request = stored.request.ok_or(Contradiction::UNKNOWN_KIND)?;
            FEATURES.iter().try_for_each(|feature| feature.check_forwarded(&request))?;
            let size_bytes = if let Request::AppendSegment(segment) = &request { segment.size_bytes() } else { 0 };
            require([0, size_bytes].contains(&(stored.records.len() as u64)), "its records are not its segment's")?;
            let (number, request) = (self.first_number.saturating_add(index), Arc::new(request));
            let submission = Submission { session, number, request, inline_at: None, in_doubt: stored.in_doubt };
            Ok(ForwardedSubmission { submission, records: stored.records })
        };
        self.submissions.into_iter().zip(0..).map(unpack).collect()
    }
}

/// Checks a repeated field that holds either nothing, or an old value and a new one.
pub(crate) fn require_pair<T>(values: &[T]) -> Result<(), Contradiction> {
    require(matches!(values, [] | [_, _]), "it has half of a pair")
}

impl Refusal {
    pub(crate) fn from_code(code: i32) -> Self {
        Self::try_from(code).unwrap_or(Self::OutcomeUnknown)
    }
}

impl SubmissionOutcome {
    pub fn refusal(&self) -> Option<Refusal> {
        self.refused.map(Refusal::from_code)
    }
}

impl BatchOutcome {
    pub fn refusal(&self) -> Option<Refusal> {
        self.refused.map(Refusal::from_code)
    }
}

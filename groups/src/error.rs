//! Why a group request or an offset commit failed.

use siltlog_manifest::{ManifestError, SubmitError};
use siltlog_metadata::access::Denied;
use siltlog_metadata::groups::{MAX_GROUPS, MAX_GROUPS_BYTES};
use siltlog_metadata::{Refusal, SubmissionOutcome};

use crate::machine::MAX_MEMBERSHIP_BYTES;

/// Why a request failed. Nothing was changed, except perhaps with [`Self::NotCoordinator`] and
/// [`Self::OutcomeUnknown`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum GroupError {
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error("a group's id must not be empty")]
    InvalidGroupId,
    #[error("{0}")]
    InvalidRequest(&'static str),
    #[error("the session timeout must be from 6 seconds to 30 minutes")]
    InvalidSessionTimeout,
    #[error("the member has no protocol in common with the group")]
    InconsistentProtocol,
    #[error("there is no assignor {0:?}; there are uniform and range")]
    UnknownAssignor(String),
    #[error("the subscription is not a regular expression: {0}")]
    InvalidRegex(String),
    #[error("join again, with the member id {0}")]
    MemberIdRequired(String),
    #[error("{0}")]
    NoSuchGroup(&'static str),
    #[error("the group has no such member")]
    UnknownMember,
    #[error("another member has taken over this instance id")]
    FencedInstance,
    #[error("the instance id {0:?} is still in use by member {1:?}")]
    UnreleasedInstance(String, String),
    #[error("the group is in another generation")]
    IllegalGeneration,
    #[error("the member has another epoch; it must give up its partitions and join again")]
    FencedEpoch,
    #[error("the member has a later epoch")]
    StaleEpoch,
    #[error("the group is rebalancing")]
    Rebalancing,
    #[error("the group has as many members as --max-group-members allows, or {} MiB of subscriptions and assignments", MAX_MEMBERSHIP_BYTES >> 20)]
    GroupFull,
    #[error("a store has at most {MAX_GROUPS} groups, with {} MiB of members and offsets", MAX_GROUPS_BYTES >> 20)]
    StoreFull,
    #[error("the coordinator cannot reach the store: {0}")]
    Unavailable(String),
    #[error("too many joins or offsets are waiting at the coordinator")]
    Busy,
    #[error("a later commit for the same partition has gone first")]
    Superseded,
    /// A change of membership may have been committed all the same, and the next coordinator will find it in the chain.
    #[error("another node is the group's coordinator")]
    NotCoordinator,
    #[error("the offsets may or may not be committed: {0}")]
    OutcomeUnknown(String),
}

impl GroupError {
    /// Whether the error says something about the group that may no longer be true, if this node has fallen behind.
    pub(crate) fn depends_on_membership(&self) -> bool {
        use GroupError::*;
        matches!(
            self,
            InconsistentProtocol
                | NoSuchGroup(_)
                | UnknownMember
                | FencedInstance
                | UnreleasedInstance(..)
                | IllegalGeneration
                | FencedEpoch
                | GroupFull
        )
    }
}

/// Turns a submission's outcome into a result, in which a refusal by `decide` is an error too.
pub(crate) fn require_accepted(outcome: Result<SubmissionOutcome, SubmitError>) -> Result<(), GroupError> {
    outcome?.refusal().map_or(Ok(()), |refusal| Err(refusal.into()))
}

impl From<Refusal> for GroupError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoSuchGroup => Self::NoSuchGroup("there is no such group"),
            Refusal::NotCoordinator | Refusal::Changed => Self::NotCoordinator,
            Refusal::UnknownMember => Self::UnknownMember,
            Refusal::FencedInstance => Self::FencedInstance,
            Refusal::IllegalGeneration => Self::IllegalGeneration,
            Refusal::StaleMemberEpoch => Self::StaleEpoch,
            Refusal::Rebalancing => Self::Rebalancing,
            Refusal::GroupsFull => Self::StoreFull,
            _ => Self::OutcomeUnknown("the commits that would tell are gone".into()),
        }
    }
}

impl From<ManifestError> for GroupError {
    fn from(error: ManifestError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<SubmitError> for GroupError {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::NotStored(cause) => Self::Unavailable(cause),
            SubmitError::OutcomeUnknown(cause) => Self::OutcomeUnknown(cause),
        }
    }
}

//! Why an operation on the registry failed.

use siltlog_manifest::ManifestError;
use siltlog_metadata::access::Denied;
use siltlog_metadata::schemas::{MAX_REGISTRY_BYTES, MAX_SCHEMA_VERSIONS, RegistryMode};
use siltlog_metadata::{Refusal, SchemaId, SchemaVersion};

use super::{Incompatibilities, MAX_SCHEMA_BYTES};
use crate::AdminError;

/// Why an operation on the registry failed. Unless it holds [`AdminError::OutcomeUnknown`], nothing was changed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SchemaError {
    #[error("there is no subject {0:?}")]
    NoSuchSubject(String),
    #[error("subject {0:?} has no version {1}")]
    NoSuchVersion(String, SchemaVersion),
    #[error("subject {0:?} does not have this schema")]
    NoSuchSchema(String),
    #[error("subject {0:?} is already soft-deleted")]
    SubjectDeleted(String),
    #[error("subject {0:?} must be soft-deleted before it can be deleted permanently")]
    SubjectNotDeleted(String),
    #[error("version {1} of {0:?} is already soft-deleted")]
    VersionDeleted(String, SchemaVersion),
    #[error("version {1} of {0:?} must be soft-deleted before it can be deleted permanently")]
    VersionNotDeleted(String, SchemaVersion),
    #[error("{0}")]
    Incompatible(Incompatibilities),
    #[error("{0}")]
    InvalidSchema(String),
    #[error("{0}")]
    InvalidSubject(&'static str),
    #[error("a schema's text may take at most {} MiB", MAX_SCHEMA_BYTES >> 20)]
    TooLarge,
    /// The subject is absent if the mode is that of the whole registry.
    #[error("{} is in mode {}, {}", describe_owner(subject), mode.name(), describe_mode(*mode))]
    WrongMode { subject: Option<String>, mode: RegistryMode },
    #[error("mode IMPORT is refused where there are schemas already, unless it is forced")]
    SubjectsExist,
    /// The version that refers to what was to be deleted is named only to those who may see it.
    #[error("{} refers to what would be deleted, and must be deleted first", describe_referrer(.0))]
    Referenced(Option<(String, SchemaVersion)>),
    #[error("the subject has this schema under id {0}")]
    IdMismatch(SchemaId),
    /// An id, a GUID or a version that was to be imported means something else here.
    #[error("{0}")]
    Conflict(String),
    #[error(
        "a store holds at most {MAX_SCHEMA_VERSIONS} versions of schemas, in {} MiB and with ids up to {}; \
         soft-deleted versions count until they are deleted permanently",
        MAX_REGISTRY_BYTES >> 20, SchemaId::MAX
    )]
    Full,
    #[error("the subject keeps being changed by someone else; try again")]
    Contended,
    #[error(transparent)]
    Denied(#[from] Denied),
    #[error(transparent)]
    Admin(#[from] AdminError),
}

fn describe_owner(subject: &Option<String>) -> String {
    subject.as_ref().map_or("the registry".into(), |subject| format!("subject {subject:?}"))
}

fn describe_mode(mode: RegistryMode) -> &'static str {
    match mode {
        RegistryMode::ReadWrite => "in which a new schema cannot choose its id, its GUID or its version",
        RegistryMode::ReadOnly => "in which nothing can be changed",
        RegistryMode::Import => "in which a new schema must come with its id",
    }
}

fn describe_referrer(referrer: &Option<(String, SchemaVersion)>) -> String {
    referrer.as_ref().map_or("another schema".into(), |(subject, version)| format!("version {version} of {subject:?}"))
}

impl From<Refusal> for SchemaError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::SchemasFull => Self::Full,
            Refusal::SubjectsExist => Self::SubjectsExist,
            Refusal::NeedsUpgrade => AdminError::NeedsUpgrade.into(),
            _ if super::was_overtaken(refusal) => Self::Contended,
            _ => AdminError::outcome_unknown().into(),
        }
    }
}

impl From<ManifestError> for SchemaError {
    fn from(error: ManifestError) -> Self {
        Self::Admin(error.into())
    }
}

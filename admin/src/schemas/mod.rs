//! The schema registry's operations, which the REST API and `siltlog schema` share.
//!
//! Invariant: a schema becomes a version only if it is compatible with the subject as that is when the version lands.
//! Schemas are parsed on other threads than the runtime's, a few at a time.

mod compatibility;
mod delete;
mod error;
mod find;
mod fingerprint;
mod import;
mod parse;
mod register;
mod settings;

use siltlog_metadata::schemas::{RegistryMode, SchemaChange, Schemas};
use siltlog_metadata::{FormatLevel, Refusal, Request, State, SubmissionOutcome};
pub use siltlog_registry::limits::MAX_SCHEMA_BYTES;

pub use self::compatibility::Incompatibilities;
pub use self::delete::{Deletion, SchemaDeletion};
pub use self::error::SchemaError;
pub use self::find::{VersionSpec, check_subject, find_subject, find_version};
pub(crate) use self::fingerprint::NormalizedHashes;
pub use self::import::{ForeignVersion, ImportPlan, ImportReport};
pub use self::parse::{NewReference, NewSchema, asks_for_nothing};
pub use self::register::{GivenIds, Registration};
use crate::{Admin, AdminError};

/// How many schemas are parsed or compared at once. It bounds the memory and the threads that large schemas take.
pub(crate) const MAX_PARSERS: usize = 4;
/// How often a change is planned again because a rival has changed its subject. Each time, one of the rivals succeeds.
const MAX_ATTEMPTS: usize = 100;

impl Admin {
    /// Runs `work`, which parses schemas, where it holds up no other request.
    async fn parsing<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let permit = self.parser_permits.clone().acquire_owned().await;
        self.manifest.host().offload(move || (work(), permit).0).await
    }

    /// Commits `change` unless `head`, which must be confirmed to be the head, shows that it would be refused or change
    /// nothing. The inner result has the outcome if there was a commit.
    async fn commit_schemas(
        &self,
        head: &State,
        change: SchemaChange,
    ) -> Result<Result<Option<SubmissionOutcome>, Refusal>, AdminError> {
        let request = Request::from(change);
        match head.effects(&request) {
            Err(refusal) => return Ok(Err(refusal)),
            Ok(facts) if facts.is_empty() => return Ok(Ok(None)),
            Ok(_) => {}
        }
        let outcome = self.manifest.submit_within(self.commit_timeout, request).await?;
        Ok(outcome.refusal().map_or(Ok(Some(outcome)), Err))
    }
}

/// Fails if the store's format has no place for schemas yet.
fn check_format(state: &State) -> Result<(), SchemaError> {
    if state.format_level() < FormatLevel::SECOND { Err(AdminError::NeedsUpgrade.into()) } else { Ok(()) }
}

/// Fails unless the subject is in one of the modes that allow a change.
fn check_mode(schemas: &Schemas, subject: &str, allowed: &[RegistryMode]) -> Result<(), SchemaError> {
    if allowed.contains(&schemas.mode(subject)) { Ok(()) } else { Err(wrong_mode(schemas, subject)) }
}

/// The error for a change that the subject's mode forbids. It says where that mode is set.
fn wrong_mode(schemas: &Schemas, subject: &str) -> SchemaError {
    let owner = schemas.own_mode(subject).filter(|_| !subject.is_empty()).map(|_| subject.to_owned());
    SchemaError::WrongMode { subject: owner, mode: schemas.mode(subject) }
}

/// Whether the refusal means only that a rival has landed first. Planning again then succeeds, or finds the error.
fn was_overtaken(refusal: Refusal) -> bool {
    matches!(refusal, Refusal::Changed | Refusal::WrongMode | Refusal::SchemaReferenced | Refusal::SchemaConflict)
}

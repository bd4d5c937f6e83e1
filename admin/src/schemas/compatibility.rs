//! Compares a schema with the versions that its subject's level names.

use std::fmt;
use std::sync::Arc;

use siltlog_metadata::State;
use siltlog_metadata::access::Authorizer;
use siltlog_metadata::schemas::{CompatibilityLevel, Schemas, SubjectVersion};
use siltlog_registry::ParsedSchema;

use super::parse::{Candidate, check_readable, parse_stored};
use super::{NewSchema, SchemaError, VersionSpec, check_subject};
use crate::Admin;

/// Why a schema is not compatible with a subject. It is compatible if there are no messages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Incompatibilities {
    pub level: CompatibilityLevel,
    /// They are about the newest version that the schema does not fit.
    pub messages: Vec<String>,
}

impl Admin {
    /// Compares `new` with one version, or else with those that a registration would. `state` should be the head.
    pub async fn check_compatibility(
        &self,
        state: Arc<State>,
        subject: &str,
        version: Option<VersionSpec>,
        new: NewSchema,
        authorizer: &Authorizer,
    ) -> Result<Incompatibilities, SchemaError> {
        check_subject(subject)?;
        let (subject, authorizer, hashes) = (subject.to_owned(), authorizer.clone(), self.normalized_hashes.clone());
        self.parsing(move || {
            let schemas = state.schemas();
            let (candidate, level) = (Candidate::parse(schemas, &new, &authorizer)?, schemas.level(&subject));
            let versions = match version {
                // Registering a schema that the subject has already succeeds, whatever has come after it.
                None if candidate.find_in(schemas, &subject, false, &hashes).is_some() => Vec::new(),
                None => return Ok(compare_with_subject(schemas, &subject, &candidate.parsed, &authorizer)),
                // Build tools check a new subject against its latest version before they register its first.
                Some(VersionSpec::Latest) => Vec::from_iter(schemas.latest(&subject)),
                Some(VersionSpec::Number(number)) => {
                    let found = schemas.version(&subject, number).filter(|found| !found.is_deleted);
                    vec![found.ok_or_else(|| SchemaError::NoSuchVersion(subject.clone(), number))?]
                }
            };
            Ok(compare(schemas, level, &candidate.parsed, versions.into_iter(), &authorizer))
        })
        .await
    }
}

pub(super) fn compare_with_subject(
    schemas: &Schemas,
    subject: &str,
    new: &ParsedSchema,
    authorizer: &Authorizer,
) -> Incompatibilities {
    use CompatibilityLevel::*;
    let level = schemas.level(subject);
    let count = if matches!(level, BackwardTransitive | ForwardTransitive | FullTransitive) { usize::MAX } else { 1 };
    compare(schemas, level, new, schemas.live_versions(subject).rev().take(count), authorizer)
}

fn compare<'a>(
    schemas: &Schemas,
    level: CompatibilityLevel,
    new: &ParsedSchema,
    versions: impl Iterator<Item = SubjectVersion<'a>>,
    authorizer: &Authorizer,
) -> Incompatibilities {
    let compared = versions.filter(|_| level != CompatibilityLevel::None);
    let mut found = compared.map(|old| (old, compare_with_version(schemas, level, new, old)));
    let messages = match found.find(|(_, messages)| !messages.is_empty()) {
        None => Vec::new(),
        // The messages may quote anything that the version refers to.
        Some((old, _)) if check_readable(&schemas.resolve(&old.schema.references), authorizer).is_err() => {
            let why = "the details are left out, because that version refers to a subject that you may not read";
            vec![format!("the new schema does not fit version {}; {why}", old.version)]
        }
        Some((_, messages)) => messages,
    };
    Incompatibilities { level, messages }
}

fn compare_with_version(
    schemas: &Schemas,
    level: CompatibilityLevel,
    new: &ParsedSchema,
    SubjectVersion { version, schema, .. }: SubjectVersion<'_>,
) -> Vec<String> {
    use CompatibilityLevel::*;
    let old = match parse_stored(schemas, schema) {
        Ok(old) => old,
        // An import keeps schemas that cannot be parsed here.
        Err(error) => return vec![format!("nothing can be compared with version {version}, because {error}")],
    };
    let mut messages = Vec::new();
    if matches!(level, Backward | BackwardTransitive | Full | FullTransitive) {
        let found = new.incompatibilities(&old).into_iter();
        messages.extend(found.map(|why| format!("the new schema cannot read data of version {version}: {why}")));
    }
    if matches!(level, Forward | ForwardTransitive | Full | FullTransitive) {
        let found = old.incompatibilities(new).into_iter();
        messages.extend(found.map(|why| format!("version {version} cannot read data of the new schema: {why}")));
    }
    messages
}

impl fmt::Display for Incompatibilities {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the schema is incompatible at level {}: {}", self.level.name(), self.messages.join("; "))
    }
}

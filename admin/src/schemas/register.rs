//! Makes a schema a version of a subject, and looks up the version that a schema is.

use std::sync::Arc;

use serde::Serialize;
use siltlog_metadata::access::Authorizer;
use siltlog_metadata::schemas::{
    ImportSchemas, ImportedVersion, RegisterSchema, RegistryMode, Schema, SchemaChange, Schemas, SubjectVersion,
};
use siltlog_metadata::{SchemaGuid, SchemaId, SchemaVersion, State};

use super::compatibility::compare_with_subject;
use super::import::check_imported_id;
use super::parse::Candidate;
use super::{
    MAX_ATTEMPTS, NewSchema, NormalizedHashes, SchemaError, check_format, check_mode, check_subject, find_subject,
    was_overtaken, wrong_mode,
};
use crate::{Admin, ExecutionMode};

/// The version that has a schema. The field names are part of the product's interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Registration {
    pub id: SchemaId,
    pub version: SchemaVersion,
    pub guid: SchemaGuid,
    /// It is false if the subject had the schema already.
    pub created: bool,
}

/// What a client in mode IMPORT chooses for a new version.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct GivenIds {
    pub id: Option<SchemaId>,
    pub version: Option<SchemaVersion>,
    pub guid: Option<SchemaGuid>,
}

impl Admin {
    /// Makes `new` the subject's next version, unless it is one of its versions already. A dry run gives `None` if a
    /// version would have to be made.
    pub async fn register_schema(
        &self,
        subject: &str,
        new: NewSchema,
        given: GivenIds,
        authorizer: &Authorizer,
        mode: ExecutionMode,
    ) -> Result<Option<Registration>, SchemaError> {
        check_subject(subject)?;
        let shared = Arc::new((subject.to_owned(), new, authorizer.clone(), self.normalized_hashes.clone()));
        for _ in 0..MAX_ATTEMPTS {
            let head = self.manifest.sync().await?;
            check_format(&head)?;
            let (state, shared) = (head.clone(), shared.clone());
            let planning = move || {
                let (subject, new, authorizer, hashes) = &*shared;
                plan(state.schemas(), subject, new, given, authorizer, hashes)
            };
            let (change, planned) = match self.parsing(planning).await? {
                Plan::Exists(existing) => return Ok(Some(existing)),
                Plan::Commit(..) if mode == ExecutionMode::DryRun => return Ok(None),
                Plan::Commit(change, planned) => (*change, planned),
            };
            match self.commit_schemas(&head, change).await? {
                Ok(outcome) => {
                    let decided = outcome.and_then(|outcome| outcome.registered);
                    let (id, version) = decided.map_or((planned.id, planned.version), |to| (to.id(), to.version()));
                    // Another subject may have had the schema already, under an imported GUID.
                    let guid = self.manifest.snapshot().schemas().by_id(id).map_or(planned.guid, |schema| schema.guid);
                    return Ok(Some(Registration { id, version, guid, created: true }));
                }
                Err(refusal) if was_overtaken(refusal) => {}
                Err(refusal) => return Err(refusal.into()),
            }
        }
        Err(SchemaError::Contended)
    }

    /// The number of the subject's version that has this schema. `state` should be the head.
    pub async fn look_up_schema(
        &self,
        state: Arc<State>,
        subject: &str,
        new: NewSchema,
        with_deleted: bool,
        authorizer: &Authorizer,
    ) -> Result<SchemaVersion, SchemaError> {
        let (subject, authorizer, hashes) = (subject.to_owned(), authorizer.clone(), self.normalized_hashes.clone());
        self.parsing(move || {
            let schemas = state.schemas();
            find_subject(schemas, &subject, with_deleted).map(drop)?;
            let find = |normalize| {
                let candidate = Candidate::parse(schemas, &NewSchema { normalize, ..new.clone() }, &authorizer)?;
                let found = candidate.find_in(schemas, &subject, with_deleted, &hashes);
                Ok::<_, SchemaError>(found.map(|found| found.version))
            };
            let found = match find(new.normalize)? {
                // Some registries reorder a schema when they store it. After an import from one of those, a client that
                // may not register would never find its schema again.
                None if !new.normalize => find(true)?,
                found => found,
            };
            found.ok_or(SchemaError::NoSuchSchema(subject))
        })
        .await
    }
}

enum Plan {
    Exists(Registration),
    /// The id and the version are only placeholders unless the change is an import, since `decide` gives them.
    Commit(Box<SchemaChange>, Registration),
}

fn plan(
    schemas: &Schemas,
    subject: &str,
    new: &NewSchema,
    given: GivenIds,
    authorizer: &Authorizer,
    hashes: &NormalizedHashes,
) -> Result<Plan, SchemaError> {
    let candidate = Candidate::parse(schemas, new, authorizer)?;
    let existing = candidate.find_in(schemas, subject, false, hashes).map(Registration::from);
    if let Some(existing) = existing.filter(|existing| given.allows(existing)) {
        return Ok(Plan::Exists(existing));
    }
    match (given.id, existing) {
        (Some(id), _) if schemas.mode(subject) == RegistryMode::Import => {
            // Records elsewhere may depend on the text as it is, so it is not replaced by our own spelling.
            let text = if new.normalize { candidate.schema.text.clone() } else { new.text.clone() };
            return plan_import(schemas, subject, Schema { id: id.0, text, ..candidate.schema }, given);
        }
        (Some(id), Some(existing)) if id != existing.id => return Err(SchemaError::IdMismatch(existing.id)),
        // Only mode IMPORT lets a client choose anything, and there it must choose the id.
        _ if given != GivenIds::default() => return Err(wrong_mode(schemas, subject)),
        _ => check_mode(schemas, subject, &[RegistryMode::ReadWrite])?,
    }
    let mut referenced = candidate.schema.references.iter().filter_map(|to| schemas.version(&to.subject, to.version()));
    if let Some(SubjectVersion { subject, version, .. }) = referenced.find(|version| version.is_deleted) {
        return Err(SchemaError::InvalidSchema(format!(
            "it refers to version {version} of {subject:?}, which is deleted"
        )));
    }
    let incompatibilities = compare_with_subject(schemas, subject, &candidate.parsed, authorizer);
    if !incompatibilities.messages.is_empty() {
        return Err(SchemaError::Incompatible(incompatibilities));
    }
    let planned =
        Registration { id: SchemaId::MIN, version: SchemaVersion::MIN, guid: candidate.schema.guid, created: true };
    let request = RegisterSchema::checked_against(schemas, subject, candidate.schema);
    Ok(Plan::Commit(Box::new(SchemaChange::Register(request)), planned))
}

fn plan_import(schemas: &Schemas, subject: &str, mut schema: Schema, given: GivenIds) -> Result<Plan, SchemaError> {
    check_imported_id(subject, schema.id())?;
    let stored_guid = schemas.by_id(schema.id()).map(|stored| stored.guid);
    schema.guid = given.guid.or(stored_guid).unwrap_or(schema.guid);
    let next =
        || schemas.versions(subject).next_back().map_or(0, |last| last.version.0).checked_add(1).map(SchemaVersion);
    let version = given.version.or_else(next).ok_or(SchemaError::Full)?;
    let planned = Registration { id: schema.id(), version, guid: schema.guid, created: true };
    let versions = vec![ImportedVersion { subject: subject.to_owned(), version: version.0, is_deleted: false, schema }];
    if let Some((_, conflict)) = schemas.with_imported(&versions).err().and_then(|mut conflicts| conflicts.pop()) {
        return Err(SchemaError::Conflict(format!("version {version} cannot be imported: {conflict}")));
    }
    let request = ImportSchemas { versions, needs_import_mode: true, ..ImportSchemas::default() };
    Ok(Plan::Commit(Box::new(SchemaChange::Import(request)), planned))
}

impl GivenIds {
    fn allows(&self, existing: &Registration) -> bool {
        self.id.is_none_or(|id| id == existing.id)
            && self.version.is_none_or(|version| version == existing.version)
            && self.guid.is_none_or(|guid| guid == existing.guid)
    }
}

impl From<SubjectVersion<'_>> for Registration {
    fn from(existing: SubjectVersion<'_>) -> Self {
        Self { id: existing.id(), version: existing.version, guid: existing.schema.guid, created: false }
    }
}

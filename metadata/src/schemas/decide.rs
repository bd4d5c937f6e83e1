//! Decides requests about schemas. Ids and versions are given here, so no two nodes can give the same one.

use std::collections::BTreeSet;

use siltlog_guards::Guard;

use super::{
    CompatibilityLevel, DeleteVersions, MAX_REGISTRY_BYTES, MAX_SCHEMA_VERSIONS, RegisterSchema, RegistryMode, Schema,
    SchemaChange, SchemaRequest, SchemaSettings, Schemas, SetLevel, SetMode, StoredVersion, SubjectVersion,
    VersionAndId, WHOLE_REGISTRY,
};
use crate::{Fact, Refusal, State};

/// What a request about schemas comes to.
pub(crate) struct SchemaDecision {
    pub facts: Vec<Fact>,
    /// For a registration, the version that has the schema, which may be one that had it already.
    pub registered: Option<VersionAndId>,
}

/// The registry as the facts of one request have left it so far.
pub(super) struct Draft {
    pub schemas: Schemas,
    pub facts: Vec<Fact>,
}

pub(crate) fn decide(state: &State, request: &SchemaRequest) -> Result<SchemaDecision, Refusal> {
    let (mut draft, mut registered) = (Draft::new(&state.schemas), None);
    match request.change.as_ref().filter(|change| change.is_valid()).ok_or(Refusal::Invalid)? {
        SchemaChange::Register(register) => registered = Some(draft.register(register)?),
        SchemaChange::Import(import) => draft.import(import)?,
        SchemaChange::Delete(delete) => draft.delete(delete)?,
        SchemaChange::SetLevel(set) => {
            draft.require_writable(&set.subject)?;
            draft.set_level(set);
        }
        SchemaChange::SetMode(set) => draft.set_mode(set)?,
    }
    // Only growth is refused, so that a full registry can always be made smaller.
    let (before, after) = (&state.schemas, &draft.schemas);
    if after.version_count() > before.version_count().max(MAX_SCHEMA_VERSIONS)
        || after.size_bytes() > before.size_bytes().max(MAX_REGISTRY_BYTES)
    {
        return Err(Refusal::SchemasFull);
    }
    Ok(SchemaDecision { facts: draft.facts, registered })
}

impl Draft {
    pub fn new(schemas: &Schemas) -> Self {
        Self { schemas: schemas.clone(), facts: Vec::new() }
    }

    pub fn push(&mut self, fact: Fact) {
        self.schemas.apply_own(&fact);
        self.facts.push(fact);
    }

    fn register(&mut self, request: &RegisterSchema) -> Result<VersionAndId, Refusal> {
        let (schemas, RegisterSchema { subject, schema, .. }) = (&self.schemas, request);
        if let Some(existing) = schemas.find(subject, schema.fingerprint).filter(|found| !found.is_deleted) {
            return Ok(existing.into());
        }
        if schemas.mode(subject) != RegistryMode::ReadWrite {
            return Err(Refusal::WrongMode);
        }
        if !request.was_checked_against(schemas) && Guard::RechecksSchemas.is_on() {
            return Err(Refusal::Changed);
        }
        let last_version = schemas.versions(subject).next_back().map_or(0, |last| last.version.0);
        let version = last_version.checked_add(1).ok_or(Refusal::SchemasFull)?;
        let known_id = schemas.ids_with(schema.fingerprint).next();
        let id = match known_id {
            Some(id) => id.0,
            None if schemas.has_other_with_guid(schema) => return Err(Refusal::SchemaConflict),
            None => {
                let id = schemas.last_id.0.checked_add(1).ok_or(Refusal::SchemasFull)?;
                self.push(Fact::SchemaAdded(Schema { id, ..schema.clone() }));
                id
            }
        };
        self.push(Fact::SchemaVersionChanged(StoredVersion {
            subject: subject.clone(),
            version,
            id,
            is_deleted: false,
        }));
        Ok(VersionAndId { version, id })
    }

    fn delete(&mut self, request: &DeleteVersions) -> Result<(), Refusal> {
        let DeleteVersions { subject, is_permanent, .. } = request;
        self.require_writable(subject)?;
        if self.schemas.blocking_referrer(request).is_some() {
            return Err(Refusal::SchemaReferenced);
        }
        for named in &request.versions {
            let found = self.schemas.version(subject, named.version());
            let found = found.filter(|found| found.id() == named.id() && found.is_deleted == *is_permanent);
            let deleted = StoredVersion { is_deleted: true, ..found.ok_or(Refusal::Changed)?.stored() };
            self.push(if *is_permanent {
                Fact::SchemaVersionPurged(deleted)
            } else {
                Fact::SchemaVersionChanged(deleted)
            });
        }
        let is_gone = self.schemas.versions(subject).next().is_none();
        let is_emptied = if *is_permanent { is_gone } else { self.schemas.latest(subject).is_none() };
        if request.is_whole_subject && !is_emptied {
            return Err(Refusal::Changed);
        }
        if is_gone {
            self.change_settings(subject, |settings| (settings.level, settings.mode) = (None, None));
        }
        Ok(())
    }

    pub fn set_level(&mut self, request: &SetLevel) {
        self.change_settings(&request.subject, |settings| settings.level = request.level);
    }

    fn set_mode(&mut self, request: &SetMode) -> Result<(), Refusal> {
        let (schemas, subject) = (&self.schemas, request.subject.as_str());
        let has_versions = || match subject {
            WHOLE_REGISTRY => schemas.subjects().any(|subject| schemas.latest(subject).is_some()),
            _ => schemas.latest(subject).is_some(),
        };
        let begins_import = request.mode() == RegistryMode::Import && schemas.mode(subject) != RegistryMode::Import;
        if begins_import && !request.force && has_versions() {
            return Err(Refusal::SubjectsExist);
        }
        self.change_settings(subject, |settings| settings.mode = request.mode);
        Ok(())
    }

    fn change_settings(&mut self, subject: &str, change: impl FnOnce(&mut SchemaSettings)) {
        let unset = || SchemaSettings { subject: subject.to_owned(), level: None, mode: None };
        let old = self.schemas.settings.get(subject).cloned().unwrap_or_else(unset);
        let mut new = old.clone();
        change(&mut new);
        if new != old {
            self.push(Fact::SchemaSettingsChanged(new));
        }
    }

    fn require_writable(&self, subject: &str) -> Result<(), Refusal> {
        if self.schemas.mode(subject) == RegistryMode::ReadOnly { Err(Refusal::WrongMode) } else { Ok(()) }
    }
}

impl Schemas {
    /// A version that stays after this deletion and refers to one that goes. A soft-deleted version stands only in the
    /// way of a permanent deletion, since its records can still be decoded until then.
    pub fn blocking_referrer(&self, request: &DeleteVersions) -> Option<SubjectVersion<'_>> {
        let going = BTreeSet::from_iter(request.versions.iter().map(VersionAndId::version));
        let mut referrers = going.iter().flat_map(|version| self.referrers(&request.subject, *version));
        referrers.find(|referrer| {
            let goes_too = referrer.subject == request.subject && going.contains(&referrer.version);
            !goes_too && (request.is_permanent || !referrer.is_deleted)
        })
    }

    pub(super) fn has_other_with_guid(&self, schema: &Schema) -> bool {
        self.with_guid(schema.guid).any(|other| !other.is_same_as(schema))
    }
}

impl RegisterSchema {
    /// A request that rests on the subject and the references as they are in `schemas`.
    pub fn checked_against(schemas: &Schemas, subject: &str, schema: Schema) -> Self {
        let level = schemas.level(subject);
        // No version is compared at level NONE, so racing registrations need not make each other start again.
        let compared = schemas.live_versions(subject).filter(|_| level != CompatibilityLevel::None);
        let referenced = schema.references.iter().filter_map(|to| schemas.version(&to.subject, to.version()));
        Self {
            subject: subject.to_owned(),
            checked_level: level.into(),
            checked_ids: compared.map(|version| version.schema.id).collect(),
            referenced_ids: referenced.filter(|found| !found.is_deleted).map(|found| found.schema.id).collect(),
            schema,
        }
    }

    fn was_checked_against(&self, schemas: &Schemas) -> bool {
        self.referenced_ids.len() == self.schema.references.len()
            && *self == Self::checked_against(schemas, &self.subject, self.schema.clone())
    }
}

impl SchemaChange {
    /// Whether the facts that the request would give could be applied.
    fn is_valid(&self) -> bool {
        match self {
            Self::Register(register) => !register.subject.is_empty() && register.schema.is_valid(),
            Self::Import(import) => {
                import.versions.iter().all(|version| version.is_valid()) && import.levels.iter().all(SetLevel::is_valid)
            }
            Self::Delete(delete) => !delete.versions.is_empty(),
            Self::SetLevel(set) => set.is_valid(),
            Self::SetMode(set) => set.mode.is_none_or(|mode| RegistryMode::try_from(mode).is_ok()),
        }
    }
}

impl SetLevel {
    fn is_valid(&self) -> bool {
        self.level.is_none_or(|level| CompatibilityLevel::try_from(level).is_ok())
    }
}

//! Decides imports, which bring their own ids and versions. An import that has landed gives no facts a second time.

use super::decide::Draft;
use super::{ImportSchemas, ImportedVersion, RegistryMode, Schema, SchemaId, SchemaVersion, Schemas, StoredVersion};
use crate::{Fact, Refusal, SchemaGuid};

/// Why a version cannot be imported.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ImportConflict {
    #[error("id {0} belongs to another schema here")]
    IdTaken(SchemaId),
    #[error("id {0} belonged to another schema here, which was deleted permanently")]
    IdRetired(SchemaId),
    #[error("id {0} has another GUID here")]
    OtherGuid(SchemaId),
    #[error("GUID {0} belongs to another schema here")]
    GuidTaken(SchemaGuid),
    #[error("that version has id {0} here")]
    VersionTaken(SchemaId),
    #[error("it refers to version {version} of {subject:?}, which does not exist")]
    MissingReference { subject: String, version: SchemaVersion },
    #[error("its subject is empty, its id is negative or its version is not positive")]
    Invalid,
}

impl Schemas {
    /// The registry as an import would leave it, or else each version that could not be stored, with its reason.
    pub fn with_imported<'a>(
        &self,
        versions: &'a [ImportedVersion],
    ) -> Result<Self, Vec<(&'a ImportedVersion, ImportConflict)>> {
        let mut draft = Draft::new(self);
        let conflict = |version| {
            draft.facts.clear();
            Some((version, draft.import_version(version).err()?))
        };
        let conflicts = Vec::from_iter(versions.iter().filter_map(conflict));
        if conflicts.is_empty() { Ok(draft.schemas) } else { Err(conflicts) }
    }

    fn check_import(&self, imported: &ImportedVersion) -> Result<(), ImportConflict> {
        let (schema, id) = (&imported.schema, imported.schema.id());
        let is_retired = self.retired_ids.get(&id).is_some_and(|fingerprint| *fingerprint != schema.fingerprint);
        let missing = schema.references.iter().find(|to| self.version(&to.subject, to.version()).is_none());
        Err(match (self.by_id(id), self.version(&imported.subject, imported.version()), missing) {
            _ if !imported.is_valid() => ImportConflict::Invalid,
            (Some(stored), ..) if !stored.is_same_as(schema) => ImportConflict::IdTaken(id),
            (Some(stored), ..) if stored.guid != schema.guid => ImportConflict::OtherGuid(id),
            _ if is_retired => ImportConflict::IdRetired(id),
            _ if self.has_other_with_guid(schema) => ImportConflict::GuidTaken(schema.guid),
            (_, Some(stored), _) if stored.id() != id => ImportConflict::VersionTaken(stored.id()),
            (.., Some(to)) => ImportConflict::MissingReference { subject: to.subject.clone(), version: to.version() },
            _ => return Ok(()),
        })
    }
}

impl Draft {
    pub fn import(&mut self, request: &ImportSchemas) -> Result<(), Refusal> {
        let is_importable = |version: &ImportedVersion| self.schemas.mode(&version.subject) == RegistryMode::Import;
        if request.needs_import_mode && !request.versions.iter().all(is_importable) {
            return Err(Refusal::WrongMode);
        }
        for version in &request.versions {
            self.import_version(version).map_err(|_| Refusal::SchemaConflict)?;
        }
        request.levels.iter().for_each(|level| self.set_level(level));
        if request.reserve_through() > self.schemas.last_id {
            self.push(Fact::SchemaIdsReserved(request.reserve_through));
        }
        Ok(())
    }

    fn import_version(&mut self, imported: &ImportedVersion) -> Result<(), ImportConflict> {
        self.schemas.check_import(imported)?;
        let ImportedVersion { subject, version, is_deleted, schema } = imported;
        if self.schemas.by_id(schema.id()).is_none() {
            self.push(Fact::SchemaAdded(schema.clone()));
        }
        let wanted =
            StoredVersion { subject: subject.clone(), version: *version, id: schema.id, is_deleted: *is_deleted };
        if self.schemas.version(subject, imported.version()).is_none_or(|stored| stored.stored() != wanted) {
            self.push(Fact::SchemaVersionChanged(wanted));
        }
        Ok(())
    }
}

impl ImportedVersion {
    pub(super) fn is_valid(&self) -> bool {
        !self.subject.is_empty() && self.version() >= SchemaVersion::MIN && self.schema.is_valid()
    }
}

impl Schema {
    /// The texts are compared too, because a later release may derive another fingerprint from the same text.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
            || (self.kind, &self.text, &self.references) == (other.kind, &other.text, &other.references)
    }
}

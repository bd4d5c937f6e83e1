//! Applies the facts about schemas, and keeps the indexes and the registry's size in step.

use std::sync::Arc;

use super::{
    CompatibilityLevel, RegistryMode, Schema, SchemaId, SchemaSettings, SchemaType, SchemaVersion, Schemas,
    StoredVersion, VersionEntry,
};
use crate::apply::{require, require_known};
use crate::{Contradiction, Fact, SchemaFingerprint};

/// About how much memory a schema, a reference, a version or a subject's settings take beside their text.
const ENTRY_BYTES: usize = 128;
/// About how much memory a retired id takes.
const RETIRED_ID_BYTES: usize = 32;

impl Schemas {
    pub(crate) fn add_schema(&mut self, schema: Schema) -> Result<(), Contradiction> {
        require_known::<SchemaType>(schema.kind)?;
        require(schema.is_valid(), "it has a schema that cannot be used")?;
        let id = schema.id();
        require(!self.schemas.contains_key(&id), "it gives a schema's id again")?;
        if self.retired_ids.remove(&id).is_some() {
            self.size_bytes -= RETIRED_ID_BYTES;
        }
        self.reserve_ids(id);
        self.by_guid.insert((schema.guid, id));
        self.by_fingerprint.insert((schema.fingerprint, id));
        for reference in &schema.references {
            self.referrers.insert((reference.subject.as_str().into(), reference.version(), id));
        }
        self.size_bytes += schema.size_bytes();
        self.schemas.insert(id, Arc::new(schema));
        Ok(())
    }

    pub(crate) fn put_version(&mut self, stored: &StoredVersion) -> Result<(), Contradiction> {
        let (id, version) = (stored.id(), stored.version());
        require(!stored.subject.is_empty() && version >= SchemaVersion::MIN, "it has a version that cannot be used")?;
        require(self.schemas.contains_key(&id), "it gives a subject a schema that does not exist")?;
        let known_name = self.subjects.get_key_value(&*stored.subject).map(|(name, _)| name.clone());
        let subject = known_name.unwrap_or_else(|| stored.subject.as_str().into());
        let entry = VersionEntry { id, is_deleted: stored.is_deleted };
        match self.subjects.entry(subject.clone()).or_default().insert(version, entry) {
            Some(old) => require(old.id == id, "it gives a subject's version another schema"),
            None => {
                self.size_bytes += ENTRY_BYTES + subject.len();
                self.uses.insert((id, subject, version));
                Ok(())
            }
        }
    }

    /// Removes a version, and its schema too if no other version has that.
    pub(crate) fn purge_version(&mut self, stored: &StoredVersion) -> Result<(), Contradiction> {
        let missing = Contradiction("it deletes a subject's version that does not exist");
        let versions = self.subjects.get_mut(&*stored.subject).ok_or(missing)?;
        versions.remove(&stored.version()).filter(|entry| entry.id == stored.id()).ok_or(missing)?;
        if versions.is_empty() {
            self.subjects.remove(&*stored.subject);
        }
        self.uses.remove(&(stored.id(), stored.subject.as_str().into(), stored.version()));
        self.size_bytes -= ENTRY_BYTES + stored.subject.len();
        if self.uses(stored.id()).next().is_none() {
            self.remove_schema(stored.id());
        }
        Ok(())
    }

    fn remove_schema(&mut self, id: SchemaId) {
        let Some(schema) = self.schemas.remove(&id) else { return };
        self.by_guid.remove(&(schema.guid, id));
        self.by_fingerprint.remove(&(schema.fingerprint, id));
        for reference in &schema.references {
            self.referrers.remove(&(reference.subject.as_str().into(), reference.version(), id));
        }
        self.size_bytes -= schema.size_bytes();
        self.retire_id(id, schema.fingerprint);
    }

    pub(super) fn retire_id(&mut self, id: SchemaId, fingerprint: SchemaFingerprint) {
        if self.retired_ids.insert(id, fingerprint).is_none() {
            self.size_bytes += RETIRED_ID_BYTES;
        }
    }

    pub(crate) fn put_settings(&mut self, settings: &SchemaSettings) -> Result<(), Contradiction> {
        settings.level.map_or(Ok(()), require_known::<CompatibilityLevel>)?;
        settings.mode.map_or(Ok(()), require_known::<RegistryMode>)?;
        let size_bytes = ENTRY_BYTES + settings.subject.len();
        if self.settings.remove(&*settings.subject).is_some() {
            self.size_bytes -= size_bytes;
        }
        if settings.level.is_some() || settings.mode.is_some() {
            self.settings.insert(settings.subject.as_str().into(), settings.clone());
            self.size_bytes += size_bytes;
        }
        Ok(())
    }

    pub(crate) fn reserve_ids(&mut self, through: SchemaId) {
        self.last_id = self.last_id.max(through);
    }

    /// Applies a fact that `decide` has just drawn from this registry.
    pub(super) fn apply_own(&mut self, fact: &Fact) {
        let applied = match fact {
            Fact::SchemaAdded(schema) => self.add_schema(schema.clone()),
            Fact::SchemaVersionChanged(version) => self.put_version(version),
            Fact::SchemaVersionPurged(version) => self.purge_version(version),
            Fact::SchemaSettingsChanged(settings) => self.put_settings(settings),
            Fact::SchemaIdsReserved(through) => {
                self.reserve_ids(SchemaId(*through));
                Ok(())
            }
            _ => Err(Contradiction("it is not about schemas")),
        };
        applied.expect("a request's effects fit the registry that they come from");
    }
}

impl Schema {
    pub(super) fn is_valid(&self) -> bool {
        SchemaType::try_from(self.kind).is_ok() && self.id() >= SchemaId::MIN
    }

    fn size_bytes(&self) -> usize {
        let references = self.references.iter().map(|to| ENTRY_BYTES + to.name.len() + to.subject.len());
        ENTRY_BYTES + self.text.len() + references.sum::<usize>()
    }
}

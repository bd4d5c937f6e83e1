//! The schema registry: schemas by id, and subjects with their versions and settings.
//!
//! Promise: an id means one schema for ever, on every node. Nothing here parses a schema. Whoever submits one checks
//! its compatibility, and `decide` refuses it if what that check rested on has changed since.

mod apply;
mod decide;
mod hooks;
mod import;
mod names;

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

pub(crate) use self::decide::decide;
pub(crate) use self::hooks::{Hooks, skip_lost_ids};
pub use self::import::ImportConflict;
pub use self::names::{SchemaId, SchemaVersion};
pub use crate::proto::schemas::schema_request::Change as SchemaChange;
pub use crate::proto::schemas::*;
use crate::{Request, SchemaFingerprint, SchemaGuid, State};

/// The most versions that all subjects have together, including soft-deleted ones.
pub const MAX_SCHEMA_VERSIONS: usize = 100_000;
/// The most memory that the registry takes. Every node holds all of it, and so does every checkpoint.
pub const MAX_REGISTRY_BYTES: usize = 128 << 20;
/// In place of a subject, this names the settings of the whole registry.
pub const WHOLE_REGISTRY: &str = "";

/// The registry's part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Schemas {
    schemas: OrdMap<SchemaId, Arc<Schema>>,
    /// A subject is listed only while it has a version, which may be soft-deleted.
    subjects: OrdMap<Arc<str>, OrdMap<SchemaVersion, VersionEntry>>,
    settings: OrdMap<Arc<str>, SchemaSettings>,
    retired_ids: OrdMap<SchemaId, SchemaFingerprint>,
    last_id: SchemaId,

    // The rest follows from the fields above. An import can give one schema several ids, so no key here is unique.
    by_guid: OrdSet<(SchemaGuid, SchemaId)>,
    by_fingerprint: OrdSet<(SchemaFingerprint, SchemaId)>,
    /// Every version, by the id of its schema.
    uses: OrdSet<(SchemaId, Arc<str>, SchemaVersion)>,
    /// Each referenced version, with a schema that refers to it.
    referrers: OrdSet<(Arc<str>, SchemaVersion, SchemaId)>,
    size_bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct VersionEntry {
    id: SchemaId,
    is_deleted: bool,
}

/// One version of a subject, with its schema.
#[derive(Debug, Clone, Copy)]
pub struct SubjectVersion<'a> {
    pub subject: &'a str,
    pub version: SchemaVersion,
    /// The version is soft-deleted: its schema can still be read by id, but new versions are not compared with it.
    pub is_deleted: bool,
    pub schema: &'a Arc<Schema>,
}

impl State {
    pub fn schemas(&self) -> &Schemas {
        &self.schemas
    }
}

impl Schemas {
    /// The schema with this id, even if all its versions are soft-deleted.
    pub fn by_id(&self, id: SchemaId) -> Option<&Arc<Schema>> {
        self.schemas.get(&id)
    }

    /// The schema with this GUID, even if all its versions are soft-deleted.
    pub fn by_guid(&self, guid: [u8; 16]) -> Option<&Arc<Schema>> {
        self.with_guid(guid.into()).next()
    }

    /// Every schema with this GUID. They differ only in their ids.
    pub fn with_guid(&self, guid: SchemaGuid) -> impl Iterator<Item = &Arc<Schema>> {
        self.by_guid.range((guid, SchemaId::MIN)..=(guid, SchemaId::MAX)).map(|(_, id)| &self.schemas[id])
    }

    /// The name and the text of everything that `schema` refers to, directly or not, each before whatever refers to it.
    pub fn dependencies<'a>(&'a self, schema: &'a Schema) -> Vec<(&'a str, &'a str)> {
        let resolved = self.resolve(&schema.references).into_iter();
        resolved.map(|(name, version)| (name, version.schema.text.as_str())).collect()
    }

    /// The versions that `references` lead to, directly or not, each before whatever refers to it. A name that leads to
    /// different schemas is listed with each of them, for the parser to refuse. A reference that a salvage has left
    /// without its version is passed over.
    pub fn resolve<'a>(&'a self, references: &'a [SchemaReference]) -> Vec<(&'a str, SubjectVersion<'a>)> {
        let (mut resolved, mut seen) = (Vec::new(), BTreeSet::new());
        // The path is kept on the heap, because a chain of references can be longer than the stack is deep.
        let mut path = vec![(None, references.iter())];
        while let Some((_, unvisited)) = path.last_mut() {
            match unvisited.next() {
                Some(reference) => {
                    let (name, found) =
                        (reference.name.as_str(), self.version(&reference.subject, reference.version()));
                    if let Some(found) = found.filter(|found| seen.insert((name, found.schema.fingerprint))) {
                        path.push((Some((name, found)), found.schema.references.iter()));
                    }
                }
                None => resolved.extend(path.pop().and_then(|(finished, _)| finished)),
            }
        }
        resolved
    }

    /// The names of all subjects in order, including those whose versions are all soft-deleted.
    pub fn subjects(&self) -> impl Iterator<Item = &str> {
        self.subjects.keys().map(Arc::as_ref)
    }

    /// A subject's versions, oldest first, including soft-deleted ones.
    pub fn versions<'a>(&'a self, subject: &str) -> impl DoubleEndedIterator<Item = SubjectVersion<'a>> + use<'a> {
        self.subjects.get_key_value(subject).into_iter().flat_map(move |(subject, versions)| {
            versions.iter().map(move |(version, entry)| self.view(subject, *version, *entry))
        })
    }

    /// A subject's versions that are not deleted, oldest first.
    pub fn live_versions<'a>(&'a self, subject: &str) -> impl DoubleEndedIterator<Item = SubjectVersion<'a>> + use<'a> {
        self.versions(subject).filter(|version| !version.is_deleted)
    }

    /// One version, even if it is soft-deleted.
    pub fn version(&self, subject: &str, version: SchemaVersion) -> Option<SubjectVersion<'_>> {
        let (subject, versions) = self.subjects.get_key_value(subject)?;
        Some(self.view(subject, version, *versions.get(&version)?))
    }

    /// The subject's newest version that is not deleted.
    pub fn latest(&self, subject: &str) -> Option<SubjectVersion<'_>> {
        self.live_versions(subject).next_back()
    }

    /// Whether the schema is a version of the subject that is not deleted.
    pub fn has_schema(&self, subject: &str, id: SchemaId) -> bool {
        self.uses_in(subject, id).any(|version| !version.is_deleted)
    }

    /// The versions that have this schema, by subject, including soft-deleted ones.
    pub fn uses(&self, id: SchemaId) -> impl Iterator<Item = SubjectVersion<'_>> {
        let from_here = self.uses.range((id, Arc::from(""), SchemaVersion::MIN)..);
        let uses = from_here.take_while(move |(used, ..)| *used == id);
        uses.filter_map(|(_, subject, version)| self.version(subject, *version))
    }

    fn uses_in<'a>(&'a self, subject: &str, id: SchemaId) -> impl Iterator<Item = SubjectVersion<'a>> + use<'a> {
        let uses = self.subjects.get_key_value(subject).into_iter().flat_map(move |(subject, _)| {
            self.uses.range((id, subject.clone(), SchemaVersion::MIN)..=(id, subject.clone(), SchemaVersion::MAX))
        });
        uses.filter_map(|(_, subject, version)| self.version(subject, *version))
    }

    /// The subject's newest version with this fingerprint. One that is not deleted is preferred to any that is.
    pub fn find(&self, subject: &str, fingerprint: SchemaFingerprint) -> Option<SubjectVersion<'_>> {
        let versions = self.ids_with(fingerprint).flat_map(|id| self.uses_in(subject, id));
        versions.max_by_key(|found| (!found.is_deleted, found.version))
    }

    fn ids_with(&self, fingerprint: SchemaFingerprint) -> impl Iterator<Item = SchemaId> {
        self.by_fingerprint.range((fingerprint, SchemaId::MIN)..=(fingerprint, SchemaId::MAX)).map(|(_, id)| *id)
    }

    /// The versions whose schemas refer directly to this version, including soft-deleted ones.
    pub fn referrers<'a>(
        &'a self,
        subject: &str,
        version: SchemaVersion,
    ) -> impl Iterator<Item = SubjectVersion<'a>> + use<'a> {
        let subject = Arc::<str>::from(subject);
        let referrers =
            self.referrers.range((subject.clone(), version, SchemaId::MIN)..=(subject, version, SchemaId::MAX));
        referrers.flat_map(|(.., id)| self.uses(*id))
    }

    /// The level that is set on exactly this subject, or on [`WHOLE_REGISTRY`].
    pub fn own_level(&self, subject: &str) -> Option<CompatibilityLevel> {
        self.settings.get(subject).and_then(|settings| settings.level.map(|_| settings.level()))
    }

    /// The mode that is set on exactly this subject, or on [`WHOLE_REGISTRY`].
    pub fn own_mode(&self, subject: &str) -> Option<RegistryMode> {
        self.settings.get(subject).and_then(|settings| settings.mode.map(|_| settings.mode()))
    }

    /// The level that applies to the subject.
    pub fn level(&self, subject: &str) -> CompatibilityLevel {
        self.own_level(subject).or_else(|| self.own_level(WHOLE_REGISTRY)).unwrap_or_default()
    }

    /// The mode that applies to the subject.
    pub fn mode(&self, subject: &str) -> RegistryMode {
        self.own_mode(subject).or_else(|| self.own_mode(WHOLE_REGISTRY)).unwrap_or_default()
    }

    /// The greatest id that has been used or reserved, or zero.
    pub fn last_id(&self) -> SchemaId {
        self.last_id
    }

    /// What counts towards [`MAX_SCHEMA_VERSIONS`].
    pub fn version_count(&self) -> usize {
        self.uses.len()
    }

    /// What counts towards [`MAX_REGISTRY_BYTES`].
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    fn view<'a>(&'a self, subject: &'a str, version: SchemaVersion, entry: VersionEntry) -> SubjectVersion<'a> {
        SubjectVersion { subject, version, is_deleted: entry.is_deleted, schema: &self.schemas[&entry.id] }
    }
}

impl SubjectVersion<'_> {
    pub fn id(&self) -> SchemaId {
        self.schema.id()
    }

    fn stored(&self) -> StoredVersion {
        let (version, id) = (self.version.0, self.schema.id);
        StoredVersion { subject: self.subject.to_owned(), version, id, is_deleted: self.is_deleted }
    }
}

impl From<SubjectVersion<'_>> for VersionAndId {
    fn from(version: SubjectVersion<'_>) -> Self {
        Self { version: version.version.0, id: version.schema.id }
    }
}

impl From<SchemaChange> for Request {
    fn from(change: SchemaChange) -> Self {
        Self::Schema(SchemaRequest { change: Some(change) })
    }
}

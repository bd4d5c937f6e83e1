//! Moves another registry's versions in, with their ids, numbers, GUIDs and text.
//!
//! Invariant: every conflict is found before anything is changed. An import that was cut short leaves no reference
//! without its target, and running it again stores only what is missing.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use siltlog_metadata::schemas::{
    CompatibilityLevel, ImportConflict, ImportSchemas, ImportedVersion, Schema, SchemaChange, SchemaReference,
    SchemaType, Schemas, SetLevel, WHOLE_REGISTRY,
};
use siltlog_metadata::{Refusal, SchemaGuid, SchemaId, SchemaVersion, State};

use super::fingerprint::fingerprint;
use super::parse::parse_stored;
use super::{SchemaError, check_format, check_subject};
use crate::Admin;

/// One version of a subject in another registry.
#[derive(Debug, Clone)]
pub struct ForeignVersion {
    pub subject: String,
    pub version: SchemaVersion,
    pub is_deleted: bool,
    pub id: SchemaId,
    /// Older registries have none, and then one is derived as for a new schema.
    pub guid: Option<SchemaGuid>,
    pub kind: SchemaType,
    pub text: String,
    pub references: Vec<SchemaReference>,
}

/// What an import has to store.
pub struct ImportPlan {
    pub report: ImportReport,
    /// Says for each schema that cannot be parsed here why not. It is stored all the same, since clients can use it.
    pub warnings: Vec<String>,
    batches: Vec<ImportSchemas>,
}

/// What an import finds and changes. The field names are part of the product's interface.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct ImportReport {
    /// The number of subjects in the other registry.
    pub subjects: usize,
    /// The number of versions in the other registry.
    pub versions: usize,
    /// How many of those were missing here, or differed in being soft-deleted.
    pub changed_versions: usize,
    pub changed_levels: usize,
}

/// A batch is cut at about this size, and is one commit.
const BATCH_BYTES: usize = 2 << 20;
/// About how many bytes a version takes in a request, beside its text.
const VERSION_BYTES: usize = 256;
const MAX_LISTED_CONFLICTS: usize = 10;
/// How many ids are passed over after the other registry's greatest. It may have given some of them to schemas that it
/// has since deleted permanently, and records that carry those must not be decoded with a new schema.
const IDS_SKIPPED_BY_IMPORT: i32 = 1000;
/// New schemas get greater ids than all imported ones, so this leaves them more than 100 million.
const MAX_IMPORTED_ID: SchemaId = SchemaId(2_000_000_000);

impl Admin {
    /// Checks an import against the head, and changes nothing. Each level is that of a subject, or of the registry.
    /// A subject of `versions` that is given no level loses the one that it has here.
    pub async fn plan_import(
        &self,
        versions: Vec<ForeignVersion>,
        levels: Vec<(Option<String>, CompatibilityLevel)>,
    ) -> Result<ImportPlan, SchemaError> {
        let head = self.manifest.sync().await?;
        check_format(&head)?;
        self.parsing(move || plan(&head, versions, levels)).await
    }

    /// Stores what was planned. If it fails, the batches before the failure stay.
    pub async fn import_schemas(&self, plan: ImportPlan) -> Result<(), SchemaError> {
        for batch in plan.batches {
            let outcome = self.commit_schemas(&*self.manifest.sync().await?, SchemaChange::Import(batch)).await?;
            outcome.map_err(|refusal| match refusal {
                Refusal::SchemaConflict => SchemaError::Conflict(
                    "a client has just registered a version that conflicts with the import; run it again to see which"
                        .into(),
                ),
                _ => refusal.into(),
            })?;
        }
        Ok(())
    }
}

fn plan(
    head: &State,
    foreign: Vec<ForeignVersion>,
    levels: Vec<(Option<String>, CompatibilityLevel)>,
) -> Result<ImportPlan, SchemaError> {
    let schemas = head.schemas();
    let subjects = BTreeSet::from_iter(foreign.iter().map(|version| &version.subject));
    for subject in &subjects {
        check_subject(subject)
            .map_err(|why| SchemaError::Conflict(format!("{subject:?} cannot be imported: {why}")))?;
    }
    foreign.iter().try_for_each(|version| check_imported_id(&version.subject, version.id))?;
    let reserve_through = foreign.iter().map(|version| version.id.0 + IDS_SKIPPED_BY_IMPORT).max().unwrap_or_default();
    let levels = changed_levels(schemas, &subjects, levels);
    let mut report = ImportReport { subjects: subjects.len(), versions: foreign.len(), ..ImportReport::default() };
    let (versions, warnings) = identify(schemas, references_first(foreign))?;
    schemas.with_imported(&versions).map_err(list_conflicts)?;

    let is_changed = |new: &ImportedVersion| {
        schemas.version(&new.subject, new.version()).is_none_or(|old| old.is_deleted != new.is_deleted)
    };
    let versions = Vec::from_iter(versions.into_iter().filter(is_changed));
    let whole = ImportSchemas { versions, levels, reserve_through, needs_import_mode: false };
    (report.changed_versions, report.changed_levels) = (whole.versions.len(), whole.levels.len());
    // This finds out whether all of it fits.
    head.effects(&SchemaChange::Import(whole.clone()).into())?;
    Ok(ImportPlan { report, warnings, batches: split(whole) })
}

pub(super) fn check_imported_id(subject: &str, id: SchemaId) -> Result<(), SchemaError> {
    if id > MAX_IMPORTED_ID {
        return Err(SchemaError::Conflict(format!(
            "id {id} of {subject:?} cannot be imported: the limit is {MAX_IMPORTED_ID}, to leave ids for new schemas"
        )));
    }
    Ok(())
}

/// What has to be set or removed for the registry and for `subjects` to have the other registry's levels.
fn changed_levels(
    schemas: &Schemas,
    subjects: &BTreeSet<&String>,
    levels: Vec<(Option<String>, CompatibilityLevel)>,
) -> Vec<SetLevel> {
    let mut wanted = BTreeMap::from_iter(subjects.iter().map(|&subject| (Some(subject.clone()), None)));
    wanted.extend(levels.into_iter().map(|(subject, level)| (subject, Some(level))));
    let changed = wanted.into_iter().filter(|(subject, level)| match subject {
        Some(subject) => schemas.own_level(subject) != *level,
        None => Some(schemas.level(WHOLE_REGISTRY)) != *level,
    });
    changed
        .map(|(subject, level)| SetLevel { subject: subject.unwrap_or_default(), level: level.map(i32::from) })
        .collect()
}

/// Sorts the versions so that each comes after those that it refers to. Versions in a circle of references cannot be
/// sorted, and are later refused for a reference that leads nowhere.
fn references_first(versions: Vec<ForeignVersion>) -> Vec<ForeignVersion> {
    let keyed = versions.into_iter().map(|version| ((version.subject.clone(), version.version), version));
    let (mut waiting, mut sorted) = (BTreeMap::from_iter(keyed), Vec::new());
    while let Some((_, first)) = waiting.pop_first() {
        let mut path = vec![(first, 0)];
        while let Some((version, visited)) = path.last_mut() {
            let next = version.references.get(*visited).map(|to| (to.subject.clone(), to.version()));
            *visited += 1;
            match next {
                Some(key) => path.extend(waiting.remove(&key).map(|target| (target, 0))),
                None => sorted.extend(path.pop().map(|(finished, _)| finished)),
            }
        }
    }
    sorted
}

/// Gives each schema its fingerprint, and a GUID if it has none. Also returns the warnings.
fn identify(
    schemas: &Schemas,
    foreign: Vec<ForeignVersion>,
) -> Result<(Vec<ImportedVersion>, Vec<String>), SchemaError> {
    // A schema is parsed with what it refers to, so the versions are first put into a registry of their own. Until
    // then, a hash of the text as it is stands in for the fingerprint.
    let guids = Vec::from_iter(foreign.iter().map(|version| version.guid));
    let mut versions = Vec::from_iter(foreign.into_iter().map(ImportedVersion::from));
    let staged = Schemas::default().with_imported(&versions).map_err(list_conflicts)?;
    let (mut fingerprints, mut warnings) = (BTreeMap::new(), Vec::new());
    for (ImportedVersion { subject, version, schema, .. }, guid) in versions.iter_mut().zip(guids) {
        let stored = schemas.by_id(schema.id());
        let same = stored.filter(|stored| stored.is_same_as(schema)).map(|stored| stored.fingerprint);
        schema.fingerprint = fingerprints.get(&schema.id()).copied().or(same).unwrap_or_else(|| {
            let text = parse_stored(&staged, schema).map(|parsed| parsed.canonical_text()).unwrap_or_else(|error| {
                warnings.push(format!("version {version} of {subject:?} is kept as it is, but {error}"));
                schema.text.clone()
            });
            // What it refers to has come before it, and so has its final fingerprint.
            let referenced =
                |to: &SchemaReference| fingerprints.get(&staged.version(&to.subject, to.version())?.id()).copied();
            fingerprint(schema.kind(), &text, &schema.references, referenced)
        });
        fingerprints.insert(schema.id(), schema.fingerprint);
        schema.guid = guid.or(stored.map(|stored| stored.guid)).unwrap_or(u128::from(schema.fingerprint).into());
    }
    Ok((versions, warnings))
}

fn list_conflicts(conflicts: Vec<(&ImportedVersion, ImportConflict)>) -> SchemaError {
    let lines = conflicts
        .iter()
        .take(MAX_LISTED_CONFLICTS)
        .map(|(ImportedVersion { subject, version, .. }, why)| format!("\n  version {version} of {subject:?}: {why}"));
    let more = Some(conflicts.len().saturating_sub(MAX_LISTED_CONFLICTS)).filter(|more| *more > 0);
    let lines = String::from_iter(lines.chain(more.map(|more| format!("\n  and {more} more"))));
    SchemaError::Conflict(format!("nothing was imported, because these versions cannot be:{lines}"))
}

/// Cuts an import into batches. The first one reserves all the ids, and has the levels.
fn split(whole: ImportSchemas) -> Vec<ImportSchemas> {
    let (mut batches, mut size_bytes) = (vec![ImportSchemas { versions: Vec::new(), ..whole }], 0);
    for version in whole.versions {
        if size_bytes >= BATCH_BYTES {
            batches.push(ImportSchemas::default());
            size_bytes = 0;
        }
        size_bytes += VERSION_BYTES + version.schema.text.len();
        batches.last_mut().expect("there is a first batch").versions.push(version);
    }
    batches
}

impl From<ForeignVersion> for ImportedVersion {
    fn from(ForeignVersion { subject, version, is_deleted, id, kind, text, references, .. }: ForeignVersion) -> Self {
        let fingerprint = fingerprint(kind, &text, &references, |_| None);
        let guid = u128::from(fingerprint).into();
        let schema = Schema { id: id.0, guid, fingerprint, kind: kind.into(), text, references };
        Self { subject, version: version.0, is_deleted, schema }
    }
}

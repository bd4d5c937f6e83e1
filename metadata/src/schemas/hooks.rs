//! How the registry is checkpointed and salvaged.

use super::{RetiredId, Schema, SchemaId, SchemaRequest, Schemas, StoredSchemas};
use crate::apply::CommitInfo;
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Request, Salvage, State};

/// How many ids a salvage passes over. It is far more than clients can register in a few commits.
const IDS_SKIPPED_BY_SALVAGE: i32 = 10_000;

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        let schemas = &state.schemas;
        let versions = schemas.subjects().flat_map(|subject| schemas.versions(subject));
        let retired_ids = schemas.retired_ids.iter().map(|(id, &fingerprint)| RetiredId { id: id.0, fingerprint });
        // An unused registry is left out, because a checkpoint of the first level has no such field.
        checkpoint.schemas = (*schemas != Schemas::default()).then(|| StoredSchemas {
            schemas: schemas.schemas.values().map(|schema| Schema::clone(schema)).collect(),
            versions: versions.map(|version| version.stored()).collect(),
            settings: schemas.settings.values().cloned().collect(),
            retired_ids: retired_ids.collect(),
            last_id: schemas.last_id.0,
        });
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        let (schemas, stored) = (&mut state.schemas, checkpoint.schemas.take().unwrap_or_default());
        schemas.reserve_ids(stored.last_id());
        stored.retired_ids.iter().for_each(|retired| schemas.retire_id(retired.id(), retired.fingerprint));
        stored.schemas.into_iter().try_for_each(|schema| schemas.add_schema(schema))?;
        stored.versions.iter().try_for_each(|version| schemas.put_version(version))?;
        stored.settings.iter().try_for_each(|settings| schemas.put_settings(settings))
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.other_bytes += state.schemas.size_bytes as u64;
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        if matches!(request, Request::Schema(_)) { FormatLevel::SECOND } else { FormatLevel::FIRST }
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        match request {
            Request::Schema(SchemaRequest { change: None }) => Err(Contradiction::UNKNOWN_KIND),
            _ => Ok(()),
        }
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        let (Fact::SchemaVersionChanged(version) | Fact::SchemaVersionPurged(version)) = fact else { return };
        // The id was given, even if its schema was in the lost commit and this fact has to be left out.
        salvage.assume(Fact::SchemaIdsReserved(version.id), commit);
        // If the version has another schema here, a lost commit must have deleted that one permanently.
        let stored = salvage.state.schemas.version(&version.subject, version.version()).map(|found| found.stored());
        if let Some(stored) = stored.filter(|stored| stored.id != version.id) {
            salvage.assume(Fact::SchemaVersionPurged(stored), commit);
        }
    }
}

/// Passes over the ids that a lost commit may have given. Records that carry such an id would otherwise be decoded with
/// whichever schema got it next.
pub(crate) fn skip_lost_ids(salvage: &mut Salvage) {
    if salvage.state.format_level < FormatLevel::SECOND {
        return;
    }
    let schemas = &mut salvage.state.schemas;
    schemas.reserve_ids(SchemaId(schemas.last_id.0.saturating_add(IDS_SKIPPED_BY_SALVAGE)));
    if schemas.version_count() > 0 {
        let last_id = schemas.last_id;
        salvage.notes.push(format!("the lost commit may have registered schemas, so new ones get ids above {last_id}"));
    }
}

//! Encodes values with a subject's schema, and checks records for a topic that validates schemas.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use siltlog_manifest::Manifest;
use siltlog_metadata::schemas::SchemaVersion;
use siltlog_metadata::{State, TopicId};
use siltlog_records::decode::{FoundSchema, SchemaKey};
use siltlog_records::encode::Encoder;
use siltlog_records::validate::SchemaValidator;
use siltlog_segment::Record;
use tokio::runtime::Handle;

use super::args::Args;
use super::parse::ParsedRecord;

/// Encodes with the schema that `--subject` names.
pub struct SubjectEncoder {
    encoder: Encoder,
    /// The version and the subject, for messages.
    pub name: String,
    encoded: Vec<u8>,
}

/// Checks each record as the writer will, so that a refusal can name its line.
pub struct SchemaPrecheck {
    manifest: Manifest,
    runtime: Handle,
    validator: SchemaValidator,
    topic: TopicId,
}

impl SubjectEncoder {
    pub fn new(state: &State, subject: &str, args: &Args) -> Result<Self> {
        let schemas = state.schemas();
        let latest = schemas.latest(subject);
        let latest =
            latest.with_context(|| format!("there is no subject {subject:?}; `siltlog schema add` makes one"))?;
        let chosen = match args.subject_version {
            Some(number) => schemas
                .version(subject, SchemaVersion(number))
                .filter(|version| !version.is_deleted)
                .with_context(|| format!("the subject {subject:?} has no version {number}"))?,
            None => latest,
        };
        let (name, id) = (format!("version {} of {subject:?}", chosen.version.0), chosen.schema.id().0);
        let found = FoundSchema::in_state(state, SchemaKey::Id(id)).expect("the schema is from this state");
        let encoder = (|| anyhow::Ok(Encoder::new(id, found.parse()?, args.message.as_deref())?))();
        Ok(Self { encoder: encoder.with_context(|| format!("cannot encode with {name}"))?, name, encoded: Vec::new() })
    }

    /// Returns the bytes for the record's value. A tombstone stays one.
    pub fn encode(&mut self, parsed: &ParsedRecord<'_>) -> Result<Option<&[u8]>> {
        let Some(value) = parsed.value.as_deref() else { return Ok(None) };
        // A string in a whole record is the value itself if the schema takes a string, and otherwise holds its JSON.
        let spellings = parsed.quoted_value.into_iter().chain([value]);
        let mut error = None;
        for json in spellings {
            match self.encoder.encode(json) {
                Ok(encoded) => {
                    encoded.clone_into(&mut self.encoded);
                    return Ok(Some(&self.encoded));
                }
                Err(misfit) if error.is_none() || value.starts_with(b"{") => error = Some(misfit),
                Err(_) => {}
            }
        }
        bail!("it does not fit {}: {}", self.name, error.expect("one spelling has been tried"))
    }
}

impl SchemaPrecheck {
    pub fn new(manifest: &Manifest, validator: &SchemaValidator, topic: TopicId) -> Self {
        Self { manifest: manifest.clone(), runtime: Handle::current(), validator: validator.clone(), topic }
    }

    /// Blocks to read the head of the chain before it refuses a record, since its schema may just have been registered.
    pub fn check(&self, record: &Record<'_>) -> Result<()> {
        let check = |state: Arc<State>| match state.topic(self.topic) {
            Some(topic) => self.validator.for_topic(&state, topic).check(record).map_err(|reason| anyhow!(reason)),
            None => Ok(()),
        };
        check(self.manifest.snapshot()).or_else(|_| check(self.runtime.block_on(self.manifest.sync())?))
    }
}

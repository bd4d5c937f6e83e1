//! Checks that a topic's keys and values carry a schema of the topic's subjects, for the topics that ask for that.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_metadata::schemas::{Schema, SchemaType, Schemas};
use siltlog_metadata::{SchemaId, State, Topic};
use siltlog_registry::{ParsedSchema, json};
use siltlog_segment::{Batch, Record, RefusedRecords};

use crate::decode::{DecodeError, Decoded, Decoder, FoundSchema, Frame, MAX_VALUES, Part, SchemaCatalog, SchemaKey};

/// Keeps schemas compiled between batches. Clones share them.
#[derive(Clone, Default)]
pub struct SchemaValidator(Arc<Mutex<Cache>>);

#[derive(Default)]
struct Cache {
    schemas: HashMap<SchemaId, CompiledSchema>,
    size_bytes: usize,
}

#[derive(Clone)]
struct CompiledSchema {
    /// An import may give a deleted schema's id to another, so an entry counts only for this very schema.
    source: Arc<Schema>,
    /// Gives this schema for any id.
    catalog: SchemaCatalog,
    /// The decoder takes any JSON, so a JSON Schema is applied separately.
    json: Option<Arc<json::Schema>>,
}

/// Checks the records of one topic, as one state has it.
pub struct TopicValidator<'a> {
    shared: &'a SchemaValidator,
    state: &'a State,
    parts: Vec<PartCheck>,
}

struct PartCheck {
    part: Part,
    subject: String,
    /// The schemas that records have named, and that the subject has.
    decoders: HashMap<SchemaKey, (Decoder, Option<Arc<json::Schema>>)>,
}

/// The cache is emptied when its schemas' texts reach this size.
const MAX_CACHED_BYTES: usize = 16 << 20;
/// Each decoder keeps the memory of the largest value that it has read.
const MAX_DECODERS: usize = 16;
/// A value may have this many parts, and more for each of its bytes. So a batch's work is in proportion to its size.
const FREE_VALUES: usize = 5000;
const VALUES_PER_BYTE: usize = 100;

impl SchemaValidator {
    pub fn for_topic<'a>(&'a self, state: &'a State, topic: &Topic) -> TopicValidator<'a> {
        let parts = [(Part::Key, topic.config.validates_keys), (Part::Value, topic.config.validates_values)];
        let parts = parts.into_iter().filter(|(_, is_validated)| *is_validated).map(|(part, _)| PartCheck {
            part,
            subject: format!("{}-{}", topic.name, part_name(part)),
            decoders: HashMap::new(),
        });
        TopicValidator { shared: self, state, parts: parts.collect() }
    }

    pub fn check_batch(&self, state: &State, topic: &Topic, batch: &Batch) -> Result<(), RefusedRecords> {
        let (mut validator, mut refused, mut first_reason) = (self.for_topic(state, topic), Vec::new(), None);
        let visited = batch.visit(|index, record| {
            if let Err(reason) = validator.check(record) {
                refused.push(index);
                first_reason.get_or_insert(reason);
            }
            ControlFlow::<()>::Continue(())
        });
        first_reason
            .or(visited.err().map(|error| error.to_string()))
            .map_or(Ok(()), |reason| Err(RefusedRecords { records: refused, reason }))
    }

    fn compiled(&self, state: &State, schema: &Arc<Schema>) -> Result<CompiledSchema, String> {
        let id = schema.id();
        if let Some(known) = self.0.lock().schemas.get(&id).filter(|known| Arc::ptr_eq(&known.source, schema)) {
            return Ok(known.clone());
        }
        let found = FoundSchema::in_state(state, SchemaKey::Id(id.0)).expect("the schema is from this state");
        let json = match (found.kind == SchemaType::Json).then(|| found.parse()).transpose() {
            Ok(Some(ParsedSchema::Json(json))) => Some(json),
            Ok(_) => None,
            Err(error) => return Err(format!("its schema cannot be used: {error}")),
        };
        let size_bytes = found.size_bytes();
        let catalog = SchemaCatalog::new(move |_| Ok(Some(found.clone())));
        let (compiled, mut cache) = (CompiledSchema { source: schema.clone(), catalog, json }, self.0.lock());
        if cache.size_bytes >= MAX_CACHED_BYTES {
            *cache = Cache::default();
        }
        cache.size_bytes += size_bytes;
        cache.schemas.insert(id, compiled.clone());
        Ok(compiled)
    }
}

impl TopicValidator<'_> {
    /// Says why the topic refuses the record. A null key or value is never refused.
    pub fn check(&mut self, record: &Record<'_>) -> Result<(), String> {
        for check in self.parts.iter_mut().filter(|check| check.part.bytes(record).is_some()) {
            check.check(self.shared, self.state, record).map_err(|reason| {
                let part = part_name(check.part);
                format!("the topic needs each {part} to have a schema of the subject {:?}, and {reason}", check.subject)
            })?;
        }
        Ok(())
    }
}

impl PartCheck {
    fn check(&mut self, shared: &SchemaValidator, state: &State, record: &Record<'_>) -> Result<(), String> {
        let frame = Frame::of(self.part, record).ok_or("this one names no schema")?;
        let key = frame.schema;
        if !self.decoders.contains_key(&key) {
            let schema = find(state.schemas(), &self.subject, key);
            let schema = schema.ok_or_else(|| format!("this one names the schema {key}, which the subject lacks"))?;
            let CompiledSchema { catalog, json, .. } = shared.compiled(state, schema)?;
            if self.decoders.len() == MAX_DECODERS {
                self.decoders.clear();
            }
            self.decoders.insert(key, (Decoder::new(catalog), json));
        }
        let (decoder, json) = self.decoders.get_mut(&key).expect("it has just been added");
        let misfit = |reason: &dyn std::fmt::Display| format!("this one does not fit the schema {key}: {reason}");
        decoder.set_max_values(MAX_VALUES.min(FREE_VALUES + VALUES_PER_BYTE * frame.payload.len()));
        match decoder.decode(self.part, record) {
            Decoded::Failed(DecodeError::TooLarge) => return Err("this one has too many levels or parts".into()),
            Decoded::Failed(error) => return Err(misfit(&error)),
            _ => {}
        }
        let Some(json) = json else { return Ok(()) };
        json.validate(&serde_json::from_slice(frame.payload).map_err(|error| misfit(&error))?)
            .map_err(|why| misfit(&why))
    }
}

/// Finds a schema among the subject's versions that are not deleted.
fn find<'a>(schemas: &'a Schemas, subject: &str, key: SchemaKey) -> Option<&'a Arc<Schema>> {
    let is_in_subject = |schema: &&Arc<Schema>| schemas.has_schema(subject, schema.id());
    match key {
        SchemaKey::Id(id) => schemas.by_id(SchemaId(id)).filter(is_in_subject),
        SchemaKey::Guid(guid) => schemas.with_guid(guid.into()).find(is_in_subject),
    }
}

fn part_name(part: Part) -> &'static str {
    if part == Part::Key { "key" } else { "value" }
}

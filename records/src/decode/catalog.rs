//! Finds the schemas that records name, and compiles each only once for all the threads that decode.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_metadata::schemas::SchemaType;
use siltlog_metadata::{SchemaId, State};
use siltlog_registry::{Dependency, InvalidSchema, ParsedSchema};
use siphasher::sip::SipHasher13;

use super::avro::AvroReader;
use super::json::JsonReader;
use super::protobuf::ProtobufReader;
use super::{DecodeError, SchemaKey, SchemaOrigin};

/// The schemas of one registry. It remembers that a schema was missing too, so every record that names one schema gets
/// the same answer. Clones share what has been found.
#[derive(Clone)]
pub struct SchemaCatalog(Arc<Shared>);

/// A schema as a registry has it.
#[derive(Debug, Clone)]
pub struct FoundSchema {
    /// A registry need not give the id of a schema that was asked for by its GUID.
    pub id: Option<i32>,
    pub kind: SchemaType,
    pub text: String,
    /// The name and the text of everything that it refers to, each before whatever refers to it.
    pub dependencies: Vec<(String, String)>,
}

/// Asks a registry for a schema, and may block. An error says why the registry could not tell whether it has one.
type SchemaSource = dyn Fn(SchemaKey) -> Result<Option<FoundSchema>, String> + Send + Sync;

struct Shared {
    source: Box<SchemaSource>,
    /// Gives the newest state, if the registry is the built-in one.
    newest_state: Option<Arc<dyn Fn() -> Arc<State> + Send + Sync>>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    readers: HashMap<SchemaKey, Result<Arc<CompiledSchema>, DecodeError>>,
    /// The size of the schemas in `readers`.
    size_bytes: usize,
    missing_count: usize,
    failure: Option<Arc<str>>,
}

pub(super) struct CompiledSchema {
    pub reader: SchemaReader,
    fingerprint: u64,
}

pub(super) enum SchemaReader {
    Avro(AvroReader),
    Protobuf(ProtobufReader),
    Json(JsonReader),
}

/// The cache is emptied when it reaches either limit. Binary values that only look framed can name any number of ids.
const MAX_CACHED_SCHEMAS: usize = 100_000;
const MAX_CACHED_BYTES: usize = 16 << 20;
/// After this many missing schemas, bytes that may be a plain long no longer cause a question to the registry.
const MAX_MISSING_FOR_LONGS: usize = 1000;

impl SchemaCatalog {
    pub fn new(source: impl Fn(SchemaKey) -> Result<Option<FoundSchema>, String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared { source: Box::new(source), newest_state: None, cache: Mutex::default() }))
    }

    /// The built-in registry, as the state that `newest` gives has it when a schema is first asked for. A schema is
    /// committed before the records that name it, so any state that has a record has its schema too.
    pub fn of_state(newest: impl Fn() -> Arc<State> + Send + Sync + 'static) -> Self {
        Self::of_state_where(newest, |_, _| true)
    }

    /// Like [`Self::of_state`], with only the schemas that `is_visible` accepts.
    pub fn of_state_where(
        newest: impl Fn() -> Arc<State> + Send + Sync + 'static,
        is_visible: impl Fn(&Arc<State>, SchemaId) -> bool + Send + Sync + 'static,
    ) -> Self {
        let newest: Arc<dyn Fn() -> Arc<State> + Send + Sync> = Arc::new(newest);
        let newest_state = Some(newest.clone());
        let source = move |key| {
            let state = newest();
            let found = FoundSchema::in_state(&state, key);
            Ok(found.filter(|found| found.id.is_some_and(|id| is_visible(&state, SchemaId(id)))))
        };
        Self(Arc::new(Shared { source: Box::new(source), newest_state, cache: Mutex::default() }))
    }

    /// The newest state, if the registry is the built-in one.
    pub(crate) fn state(&self) -> Option<Arc<State>> {
        self.0.newest_state.as_ref().map(|newest| newest())
    }

    pub fn is_built_in(&self) -> bool {
        self.0.newest_state.is_some()
    }

    /// Why the registry could not be asked, if that has happened. Records that were read since then may have been left
    /// undecoded although their schemas exist.
    pub fn failure(&self) -> Option<Arc<str>> {
        self.0.cache.lock().failure.clone()
    }

    /// The fingerprint that declarations of this schema have, or `None` if it cannot be had.
    pub fn fingerprint(&self, key: SchemaKey) -> Option<u64> {
        self.compiled(key).ok().map(|compiled| compiled.fingerprint)
    }

    /// Whether so many schemas were missing that this one, which has not been asked for, is most likely a number too.
    pub(super) fn is_not_worth_asking(&self, key: SchemaKey) -> bool {
        let cache = self.0.cache.lock();
        cache.missing_count >= MAX_MISSING_FOR_LONGS && !cache.readers.contains_key(&key)
    }

    pub(super) fn compiled(&self, key: SchemaKey) -> Result<Arc<CompiledSchema>, DecodeError> {
        let mut cache = self.0.cache.lock();
        if let Some(known) = cache.readers.get(&key) {
            return known.clone();
        }
        let found = match &cache.failure {
            Some(failure) => return Err(DecodeError::Unavailable(failure.clone())),
            None => (self.0.source)(key)
                .map_err(|why| DecodeError::Unavailable(cache.failure.insert(why.into()).clone()))?,
        };
        if cache.readers.len() == MAX_CACHED_SCHEMAS || cache.size_bytes >= MAX_CACHED_BYTES {
            *cache = Cache::default();
        }
        cache.size_bytes += found.as_ref().map_or(0, FoundSchema::size_bytes);
        cache.missing_count += usize::from(found.is_none());
        let reader = found.ok_or(DecodeError::UnknownSchema(key)).and_then(|found| {
            found.compile().map(Arc::new).map_err(|why| DecodeError::InvalidSchema(key, why.to_string().into()))
        });
        cache.readers.insert(key, reader.clone());
        reader
    }
}

impl fmt::Debug for SchemaCatalog {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("SchemaCatalog").finish_non_exhaustive()
    }
}

/// The parsers' name for a kind of schema that the state stores.
pub fn schema_language(kind: SchemaType) -> siltlog_registry::SchemaType {
    match kind {
        SchemaType::Avro => siltlog_registry::SchemaType::Avro,
        SchemaType::Protobuf => siltlog_registry::SchemaType::Protobuf,
        SchemaType::Json => siltlog_registry::SchemaType::Json,
    }
}

impl FoundSchema {
    /// Looks a schema up in the built-in registry.
    pub fn in_state(state: &State, key: SchemaKey) -> Option<Self> {
        let schema = match key {
            SchemaKey::Id(id) => state.schemas().by_id(SchemaId(id)),
            SchemaKey::Guid(guid) => state.schemas().by_guid(guid),
        }?;
        let dependencies = state.schemas().dependencies(schema).into_iter();
        let dependencies = dependencies.map(|(name, text)| (name.to_owned(), text.to_owned())).collect();
        Some(Self { id: Some(schema.id().0), kind: schema.kind(), text: schema.text.clone(), dependencies })
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.text.len() + self.dependencies.iter().map(|(_, text)| text.len()).sum::<usize>()
    }

    pub fn parse(&self) -> Result<ParsedSchema, InvalidSchema> {
        let dependencies = self.dependencies.iter().cloned().map(|(name, text)| Dependency { name, text });
        ParsedSchema::parse(schema_language(self.kind), &self.text, &Vec::from_iter(dependencies))
    }

    fn compile(self) -> Result<CompiledSchema, InvalidSchema> {
        let parsed = self.parse()?;
        // An export's ledger stores this, so the hash function must never change.
        let mut texts = Vec::from_iter(self.dependencies.iter().map(|(_, text)| text.clone()));
        texts.sort_unstable();
        texts.push(parsed.canonical_text());
        let fingerprint = SipHasher13::new().hash(texts.join("\0").as_bytes());
        let origin = SchemaOrigin { id: self.id, fingerprint };
        let reader = match parsed {
            ParsedSchema::Avro(schema) => SchemaReader::Avro(AvroReader::compile(origin, &schema)),
            ParsedSchema::Protobuf(schema) => SchemaReader::Protobuf(ProtobufReader::compile(origin, &schema)),
            ParsedSchema::Json(schema) => SchemaReader::Json(JsonReader::compile_schema(origin, &schema)),
        };
        Ok(CompiledSchema { reader, fingerprint })
    }
}

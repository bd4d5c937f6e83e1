//! Decides which records have the same key. A key that has a schema is compared by its value, so that it stays the same
//! key when its schema changes.
//!
//! An upsert table stores the hashes of deleted keys, so the hash that a key has under a seed must never change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use siltlog_metadata::TopicId;
use siltlog_metadata::erasures::ErasedKeyHash;
use siltlog_records::decode::{
    Declaration, DecodeError, Decoded, Decoder, JsonStyle, Part, SchemaCatalog, SchemaKey, TypedValue, Value,
};
use siltlog_records::erased::bare_string;
use siltlog_records::json::Parser;
use siltlog_segment::Record;
use siphasher::sip128::SipHasher13;

use crate::table::{CanonicalWriter, LongCounts};

/// A key's hash. The hash function is keyed at random, so that nobody can make two keys collide.
pub type KeyHash = [u64; 2];

/// The prefixes of the hashes by which an erasure may name a key: that of its bytes, and that of its JSON form. An
/// upsert table needs them for a deleted key, which has no row to take the key from.
pub type ErasureHashes = [u64; 2];

pub struct KeyHasher {
    of_bytes: SipHasher13,
    of_values: ValueHasher,
    decoder: Option<Decoder>,
    last_schema: Option<Arc<Declaration>>,
    pub schemas: KeySchemas,
    /// The schema that the last key named, if the registry lacks it.
    pub missing_schema: Option<SchemaKey>,
}

struct ValueHasher {
    hasher: SipHasher13,
    parser: Parser,
    canonical: CanonicalWriter,
}

/// What the keys' schemas show of keys that may be the same, and yet are not equal.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeySchemas {
    /// The names of the fields that each type of key has had.
    fields_by_type: BTreeMap<String, BTreeSet<Vec<String>>>,
    /// A hash of each declared type that keys of that name have had.
    declared_by_type: BTreeMap<String, BTreeSet<u64>>,
    undecoded_count: u64,
    pub longs: LongCounts,
}

impl KeyHasher {
    pub fn new(seed: u128, catalog: Option<SchemaCatalog>) -> Self {
        // With two hash functions, no key's bytes can be mistaken for another key's value.
        let [of_bytes, hasher] = [seed, !seed].map(|key| SipHasher13::new_with_key(&key.to_le_bytes()));
        let of_values = ValueHasher { hasher, parser: Parser::default(), canonical: CanonicalWriter::default() };
        let decoder = catalog.map(Decoder::new);
        Self { of_bytes, of_values, decoder, last_schema: None, schemas: KeySchemas::default(), missing_schema: None }
    }

    /// Returns `None` if the record has no key.
    pub fn hash(&mut self, record: &Record<'_>) -> Option<KeyHash> {
        let decoded = self.decoder.as_mut().map(|decoder| decoder.decode(Part::Key, record));
        self.schemas.longs.add(record.key, matches!(decoded, Some(Decoded::Typed(_))));
        self.missing_schema = match decoded {
            Some(Decoded::Failed(DecodeError::UnknownSchema(key))) => Some(key),
            _ => None,
        };
        let Some(Decoded::Typed(key)) = decoded else {
            self.schemas.undecoded_count += u64::from(matches!(decoded, Some(Decoded::Failed(_))));
            return Some(self.of_bytes.hash(record.key?).as_u64().into());
        };
        if self.last_schema.as_ref().is_none_or(|last| !Arc::ptr_eq(last, key.declaration)) {
            self.last_schema = Some(key.declaration.clone());
            self.schemas.add(&key);
        }
        match key.stable_bytes {
            _ if key.value == Value::Null => None,
            Some(bytes) => Some(self.of_values.hash(key.name, |canonical, _| canonical.text.extend_from_slice(bytes))),
            None => Some(self.of_values.hash_json(&key, &key.value.to_json(JsonStyle::Table))),
        }
    }

    pub(super) fn erasure_hashes(&mut self, topic: TopicId, record: &Record<'_>) -> ErasureHashes {
        let decoded = self.decoder.as_mut().and_then(|decoder| decoder.readable(Part::Key, record)?.ok());
        let text = decoded.map(|decoded| bare_string(decoded.json.as_bytes()).unwrap_or(decoded.json));
        let bytes = record.key.unwrap_or_default();
        [bytes, text.as_ref().map_or(bytes, String::as_bytes)].map(|key| ErasedKeyHash::of(topic, key).prefix())
    }

    /// Hashes the key that the record's row had before, which Debezium gives as JSON.
    pub fn hash_old_key(&mut self, record: &Record<'_>, json: &[u8]) -> KeyHash {
        match self.decoder.as_mut().map(|decoder| decoder.decode(Part::Key, record)) {
            Some(Decoded::Typed(key)) => self.of_values.hash_json(&key, json),
            _ => self.of_bytes.hash(json).as_u64().into(),
        }
    }
}

impl ValueHasher {
    /// Records of two types are different keys, while an `int` and a `long` may be the same.
    fn hash_json(&mut self, like: &TypedValue<'_>, json: &[u8]) -> KeyHash {
        let type_name = if matches!(like.value, Value::Struct(_)) { like.name } else { "" };
        self.hash(type_name, |canonical, parser| match parser.parse(json) {
            Some(parsed) => canonical.value(parsed),
            None => canonical.text.extend_from_slice(json),
        })
    }

    fn hash(&mut self, type_name: &str, write: impl FnOnce(&mut CanonicalWriter, &mut Parser)) -> KeyHash {
        self.canonical.text.clear();
        // No text has this byte, so it ends the name.
        self.canonical.text.extend(type_name.bytes().chain([0xff]));
        write(&mut self.canonical, &mut self.parser);
        self.hasher.hash(&self.canonical.text).as_u64().into()
    }
}

impl KeySchemas {
    fn add(&mut self, key: &TypedValue<'_>) {
        let fields = key.value.members().iter().filter(|_| key.stable_bytes.is_none());
        let mut names = Vec::from_iter(fields.map(|(name, _)| name.to_string()));
        names.sort_unstable();
        if matches!(key.value, Value::Struct(_)) {
            self.fields_by_type.entry(key.name.into()).or_default().insert(names);
            let declared = serde_json::to_vec(&key.declaration.value_type).expect("a type is plain data");
            self.declared_by_type.entry(key.name.into()).or_default().insert(SipHasher13::new().hash(&declared).h1);
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (name, fields) in other.fields_by_type {
            self.fields_by_type.entry(name).or_default().extend(fields);
        }
        for (name, declared) in other.declared_by_type {
            self.declared_by_type.entry(name).or_default().extend(declared);
        }
        self.undecoded_count += other.undecoded_count;
        self.longs.merge(other.longs);
    }

    /// Warns of keys whose type has changed, for a reader that came after key compaction.
    pub fn compaction_warnings(&self) -> impl Iterator<Item = String> {
        self.declared_by_type.iter().filter(|(_, declared)| declared.len() > 1).map(|(name, _)| {
            format!(
                "the key {name:?} has had several types, which key compaction takes for different keys. A row that was \
                 deleted after the change may be back, if its tombstone has expired"
            )
        })
    }

    pub fn warnings(&self) -> Vec<String> {
        const RISK: &str = "so the table may have a row twice, or a row that was deleted";
        let changed = self.fields_by_type.iter().filter(|(_, fields)| fields.len() > 1);
        let mut warnings =
            Vec::from_iter(changed.map(|(name, _)| format!("the key {name:?} has had other fields, {RISK}")));
        if let [first, second, ..] = Vec::from_iter(self.fields_by_type.keys())[..] {
            warnings.push(format!("keys of different types, such as {first:?} and {second:?}, are different keys"));
        }
        if self.longs.has_schemas && self.undecoded_count > 0 {
            let count = self.undecoded_count;
            warnings.push(format!(
                "the keys of {count} of the records could not be decoded and were compared as bytes, {RISK}"
            ));
        }
        warnings
    }
}

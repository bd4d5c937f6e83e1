//! Says what a key index has of each key, and what a look-up asks it for.
//!
//! Invariant: if a filter matches a record's key, then either one of the filter's hashes is among those of the record's
//! block, or the index says that the block was not decoded as the look-up would decode it.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::{SchemaId, State};
use siltlog_reader::{BlockKeys, IndexedSchema, KeyDecoding, KeyLookup};
use siltlog_segment::{Batch, BatchError, Record};
use siphasher::sip::SipHasher13;

use crate::Filter;
use crate::decode::{Decoder, Frame, Part, SchemaCatalog, SchemaKey};
use crate::selector::decoder_of;

/// Key indexes store this. Raise it whenever a key could get another JSON form than before, or get one for the first
/// time. Look-ups then read the older blocks that have keys with a schema, instead of missing them.
pub const DECODER_VERSION: u32 = 1;

/// A block with more keys than this, or with a larger record, is left incomplete, so that indexing it takes bounded
/// memory.
const MAX_HASHES: usize = 1 << 19;
const MAX_RECORD_BYTES: usize = 8 << 20;

/// Gathers the keys of one block.
struct KeyGatherer {
    catalog: SchemaCatalog,
    decoder: Decoder,
    fingerprints: BTreeMap<SchemaKey, u64>,
    keys: BlockKeys,
}

/// The hash of a key's bytes. It is stored, so it must never change.
pub fn key_hash(key: &[u8]) -> u64 {
    SipHasher13::new().hash(key)
}

/// The hash of a key's JSON form. A string's quotes are left out, so that most typed keys need only one hash. Each
/// further one would add its own false positives.
fn json_hash(json: &str) -> u64 {
    key_hash(json.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(json).as_bytes())
}

/// Hashes the keys of a block's batches, both as they are stored and as the registry of `state` decodes them.
pub fn block_keys(batches: impl Iterator<Item = Result<Batch, BatchError>>, state: Arc<State>) -> BlockKeys {
    let catalog = SchemaCatalog::of_state(move || state.clone());
    let decoder = decoder_of(&catalog);
    let mut gatherer = KeyGatherer { catalog, decoder, fingerprints: BTreeMap::new(), keys: BlockKeys::default() };
    for batch in batches.filter(|batch| !batch.as_ref().is_ok_and(Batch::is_marker)) {
        // A look-up that reads a batch which cannot be parsed reports it.
        if !batch.and_then(|batch| gatherer.add_batch(&batch)).unwrap_or(false) {
            return BlockKeys { is_incomplete: true, ..BlockKeys::default() };
        }
    }
    gatherer.remove_repeats();
    let schema = |(key, fingerprint): (SchemaKey, u64)| IndexedSchema { name: key.to_bytes(), fingerprint };
    BlockKeys { schemas: gatherer.fingerprints.into_iter().map(schema).collect(), ..gatherer.keys }
}

/// The look-up that finds every key that `filter` matches, or `None` if it has no key.
pub(crate) fn lookup_of(filter: &Filter, catalog: &SchemaCatalog) -> Option<KeyLookup> {
    lookup_of_keys(filter.stored_keys(), filter.json_keys(), catalog)
}

/// The look-up that finds the keys which are stored as one of `stored`, or are decoded as one of `json`.
pub(crate) fn lookup_of_keys<'a>(
    stored: impl Iterator<Item = &'a [u8]>,
    json: impl Iterator<Item = &'a str>,
    catalog: &SchemaCatalog,
) -> Option<KeyLookup> {
    let mut hashes = Vec::from_iter(stored.map(key_hash).chain(json.map(json_hash)));
    hashes.sort_unstable();
    hashes.dedup();
    (!hashes.is_empty()).then(|| KeyLookup::new(hashes, catalog.clone()))
}

impl KeyGatherer {
    /// Returns whether the batch was within the limits.
    fn add_batch(&mut self, batch: &Batch) -> Result<bool, BatchError> {
        let mut records = batch.records()?;
        while let Some(next) = records.peek()? {
            if next.size_bytes > MAX_RECORD_BYTES
                || (self.keys.hashes.len() >= MAX_HASHES && self.remove_repeats() > MAX_HASHES / 4 * 3)
            {
                return Ok(false);
            }
            self.add_record(&records.read(next)?);
        }
        Ok(true)
    }

    fn add_record(&mut self, record: &Record<'_>) {
        let Some(key) = record.key else { return };
        self.keys.hashes.push(key_hash(key));
        if let Some(Frame { schema, .. }) = Frame::of(Part::Key, record) {
            let Some(fingerprint) = self.catalog.fingerprint(schema) else {
                let least = self.keys.least_unknown_schema.get_or_insert(u32::MAX);
                *least = least_possible_id(schema).min(*least);
                return;
            };
            self.fingerprints.insert(schema, fingerprint);
        }
        // A key that these decoders refuse counts as decoded too, since other decoders or schemas might accept it.
        if let Some(decoded) = self.decoder.readable(Part::Key, record) {
            self.keys.has_decoded_keys = true;
            self.keys.hashes.extend(decoded.ok().map(|decoded| json_hash(&decoded.json)));
        }
    }

    /// Sorts the hashes, and returns how many differ.
    fn remove_repeats(&mut self) -> usize {
        self.keys.hashes.sort_unstable();
        self.keys.hashes.dedup();
        self.keys.hashes.len()
    }
}

/// The least id that the schema could have. Keys that are small plain numbers seem to name id 0, which few registries
/// have, so ids below 1 count as the greatest.
fn least_possible_id(schema: SchemaKey) -> u32 {
    match schema {
        SchemaKey::Id(id @ 1..) => id.unsigned_abs(),
        SchemaKey::Id(_) => u32::MAX,
        SchemaKey::Guid(_) => 1,
    }
}

impl KeyDecoding for SchemaCatalog {
    fn agrees_with(&self, decoder_version: u32, schemas: &[IndexedSchema]) -> bool {
        let is_unchanged = |schema: &IndexedSchema| {
            SchemaKey::split(&schema.name)
                .is_some_and(|(key, _)| self.fingerprint(key).is_none_or(|found| found == schema.fingerprint))
        };
        decoder_version == DECODER_VERSION && schemas.iter().all(is_unchanged)
    }

    fn may_have_schema_from(&self, id: u32) -> bool {
        self.state().is_none_or(|state| {
            i64::from(id) <= i64::from(state.schemas().last_id().0) || state.schemas().by_id(SchemaId(0)).is_some()
        })
    }
}

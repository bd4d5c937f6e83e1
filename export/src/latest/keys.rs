//! Reads what each record does to its key.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use roaring::RoaringTreemap;
use siltlog_metadata::{Offset, TopicId};
use siltlog_records::decode::change::{self, AFTER, ChangeEvent, Operation};
use siltlog_records::decode::{Declaration, Decoded, Decoder, Part, SchemaCatalog, SchemaKey, Value};
use siltlog_segment::Record;

use super::LatestOrder;
use super::columns::SourceColumns;
use super::key_hash::{KeyHasher, KeySchemas};
use super::sort::{KeyEntry, keep_latest};
use super::truncates::{EventPlace, Truncates};
use crate::coverage::Area;
use crate::scan::Accumulator;

/// What all of a run's workers must share to read keys and changes alike.
#[derive(Clone)]
pub struct KeyReading {
    pub topic: TopicId,
    pub seed: u128,
    pub catalog: Option<SchemaCatalog>,
    /// The keys are compared as bytes, even if some of them look as if they had a schema.
    pub has_plain_keys: bool,
}

/// Reads what a record's value does.
pub(super) struct ChangeReader(Option<Decoder>);

pub(super) enum Change<'a> {
    /// The value is the key's row.
    Put,
    Delete,
    /// The value is Debezium's envelope.
    Event {
        event: ChangeEvent,
        envelope: Value<'a>,
        declaration: Option<&'a Arc<Declaration>>,
    },
}

/// Hashes the keys of one worker's share of the records.
pub(super) struct KeyCollector {
    topic: TopicId,
    hasher: KeyHasher,
    changes: ChangeReader,
    order: LatestOrder,
    requested: Arc<[Area]>,
    known_truncates: Arc<Truncates>,
    pub entries: Vec<KeyEntry>,
    pub findings: KeyFindings,
}

/// What was noticed while the keys were read.
#[derive(Default)]
pub struct KeyFindings {
    pub keyless_count: u64,
    /// The offsets, by partition, of the records without a key that would otherwise make rows.
    pub keyless_rows: BTreeMap<u32, RoaringTreemap>,
    /// Some of the schemas that keys name and the registry lacks.
    pub missing_key_schemas: BTreeSet<SchemaKey>,
    pub has_events: bool,
    pub has_unavailable_values: bool,
    /// A record that is not a change event has the placeholder for such a value, so nothing says where that is.
    pub has_unresolvable_values: bool,
    pub key_schemas: KeySchemas,
    pub truncates: Truncates,
    pub columns: SourceColumns,
}

/// Only the lowest ids are kept, since binary keys that only look framed can name any number.
const MAX_MISSING_SCHEMAS: usize = 100;

impl KeyReading {
    pub fn hasher(&self) -> KeyHasher {
        KeyHasher::new(self.seed, self.catalog.clone().filter(|_| !self.has_plain_keys))
    }

    pub(super) fn changes(&self) -> ChangeReader {
        ChangeReader(self.catalog.clone().map(Decoder::new))
    }
}

impl ChangeReader {
    pub fn read<'a>(&'a mut self, record: &Record<'a>) -> Change<'a> {
        let decoder = self.0.as_mut().filter(|_| change::may_matter(record));
        let Some(decoded) = decoder.map(|decoder| decoder.decode(Part::Value, record)) else {
            return if record.value.is_some() { Change::Put } else { Change::Delete };
        };
        let (envelope, declaration) = match decoded {
            _ if change::is_deleted_row(&decoded) => return Change::Delete,
            Decoded::Typed(typed) => (typed.value, Some(typed.declaration)),
            Decoded::Json(document) if let Some(envelope) = change::schemaless_event(document) => (envelope, None),
            _ => return Change::Put,
        };
        let event = ChangeEvent::of(&envelope, record.timestamp_ms);
        event.map_or(Change::Put, |event| Change::Event { event, envelope, declaration })
    }
}

impl KeyCollector {
    pub fn new(reading: &KeyReading, order: LatestOrder, requested: Arc<[Area]>, truncates: Arc<Truncates>) -> Self {
        let (hasher, changes, (entries, findings)) = (reading.hasher(), reading.changes(), Default::default());
        Self { topic: reading.topic, hasher, changes, order, requested, known_truncates: truncates, entries, findings }
    }
}

impl Accumulator for KeyCollector {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let (area, timestamp_ms, findings) =
            (&self.requested[partition as usize], record.timestamp_ms, &mut self.findings);
        let is_requested = area.offsets.contains(&offset) && area.contains_time(timestamp_ms);
        let (is_row, max_log_position) = match self.changes.read(record) {
            Change::Put => {
                findings.has_unresolvable_values |= record.value.is_some_and(change::mentions_unavailable);
                (true, 0)
            }
            Change::Delete => (false, 0),
            Change::Event { event, envelope, declaration } => {
                let place = EventPlace { position: event.position, timestamp_ms, partition, offset };
                if event.operation == Operation::Truncate {
                    return findings.truncates.add(event.table, place);
                }
                findings.has_events = true;
                declaration.inspect(|declaration| findings.columns.add(&event, declaration));
                let mut columns = envelope.member(AFTER).into_iter().flat_map(Value::members);
                findings.has_unavailable_values |= columns.any(|(_, value)| change::is_unavailable(value));
                let is_row = event.operation == Operation::Upsert && !self.known_truncates.deletes(&event.table, place);
                (is_row, event.position.log_position)
            }
        };
        let (rank, makes_row) = (self.order.arrange([offset.0, timestamp_ms]), is_requested && is_row);
        let Some(hash) = self.hasher.hash(record) else {
            findings.keyless_rows.entry(partition).or_default().extend(makes_row.then_some(offset.0 as u64));
            return findings.keyless_count += u64::from(is_requested);
        };
        findings.add_missing(self.hasher.missing_schema);
        self.entries.push(KeyEntry {
            hash,
            partition,
            rank: Reverse(rank),
            max_secondary: rank[1],
            max_log_position,
            makes_row,
            erasure_hashes: if is_row { [0; 2] } else { self.hasher.erasure_hashes(self.topic, record) },
        });
    }

    fn end(&mut self) {
        keep_latest(&mut self.entries);
        self.findings.key_schemas = std::mem::take(&mut self.hasher.schemas);
    }
}

impl KeyFindings {
    pub fn placeholder_warning(&self) -> Option<String> {
        let warning = "some records have Debezium's placeholder for a large value but not its envelope, so the \
                       placeholder may be in the table. Set REPLICA IDENTITY FULL on the source table";
        self.has_unresolvable_values.then(|| warning.into())
    }

    fn add_missing(&mut self, keys: impl IntoIterator<Item = SchemaKey>) {
        for key in keys {
            if self.missing_key_schemas.insert(key) && self.missing_key_schemas.len() > MAX_MISSING_SCHEMAS {
                self.missing_key_schemas.pop_last();
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.keyless_count += other.keyless_count;
        other.keyless_rows.into_iter().for_each(|(at, rows)| *self.keyless_rows.entry(at).or_default() |= rows);
        self.add_missing(other.missing_key_schemas);
        self.has_events |= other.has_events;
        self.has_unavailable_values |= other.has_unavailable_values;
        self.has_unresolvable_values |= other.has_unresolvable_values;
        self.key_schemas.merge(other.key_schemas);
        self.truncates.merge(other.truncates);
        self.columns.merge(other.columns);
    }
}

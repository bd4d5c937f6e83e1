//! Finds the large values that latest events lack.
//!
//! PostgreSQL stores a large value apart from its row (TOAST), and leaves it out of an update that does not change it.
//! Debezium then sends a placeholder, and the value is in the key's last event that has one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use siltlog_metadata::Offset;
use siltlog_records::decode::change::{self, AFTER, Operation};
use siltlog_records::decode::{JsonStyle, Value};
use siltlog_segment::Record;

use super::LatestSearch;
use super::key_hash::{KeyHash, KeyHasher};
use super::keys::{Change, ChangeReader, KeyReading};
use super::truncates::EventPlace;
use crate::ExportError;
use crate::scan::{Accumulator, PartitionScope, ScanMode};
use crate::spill::{SpillWriter, SpilledChunk};

/// The values that were found, as JSON in temporary files, by the partition and offset of the row and by column.
#[derive(Default)]
pub struct LargeValues {
    values: HashMap<(u32, Offset, String), SpilledChunk>,
    /// One of them was found under a key that its row had before.
    pub(super) has_moved: bool,
}

/// One column of one row, whose value is in an event of the key that is before `place`.
#[derive(Clone)]
pub struct WantedValue {
    row: (u32, Offset),
    pub column: String,
    pub place: EventPlace,
    /// The key is one that the row had before.
    pub is_of_old_key: bool,
}

/// A key, and an index among the values that are wanted for it.
type WantedId = (KeyHash, usize);
pub type WantedValues = BTreeMap<KeyHash, Vec<WantedValue>>;

/// What an earlier event says about a wanted value.
enum Clue<V> {
    Value(V),
    /// The row got its key in this event, and had this key before.
    OldKey(Option<KeyHash>),
    /// A record that could not be read may have changed the value.
    Unreadable,
}

/// Looks at the columns of each insert and update in one worker's share of the records.
struct EventScan {
    hasher: KeyHasher,
    changes: ChangeReader,
    /// It is `None` in the pass that finds out what is wanted.
    wanted: Option<Arc<WantedValues>>,
    newly_wanted: Vec<(KeyHash, WantedValue)>,
    clues: Vec<(WantedId, EventPlace, Clue<Vec<u8>>)>,
    /// The wanted keys' records that could not be read as events, by their places in the topic.
    unreadable: Vec<(KeyHash, (i64, u32, Offset))>,
}

/// The header of the insert that follows a change of a row's primary key.
const OLD_KEY_HEADER: &[u8] = b"__debezium.oldkey";
/// Each change of a row's key takes another pass to follow.
const MAX_KEY_CHANGES: usize = 8;
/// About how much memory one wanted value takes.
const WANTED_VALUE_BYTES: usize = 512;

impl LargeValues {
    /// Gives `wanted` its value, in place of any that it had.
    pub fn insert(&mut self, wanted: &WantedValue, json: SpilledChunk) {
        self.has_moved |= wanted.is_of_old_key;
        self.values.insert((wanted.row.0, wanted.row.1, wanted.column.clone()), json);
    }

    /// This blocks.
    pub fn read(&self, (partition, offset): (u32, Offset), column: &str) -> Option<Result<Vec<u8>, ExportError>> {
        self.values.get(&(partition, offset, column.to_owned())).map(SpilledChunk::read)
    }
}

impl LatestSearch<'_> {
    /// Returns the values for which the records of `latest` have a placeholder.
    pub async fn wanted_values(
        &self,
        latest: &[PartitionScope],
        reading: &KeyReading,
    ) -> Result<WantedValues, ExportError> {
        let (mut wanted, mut count) = (WantedValues::new(), 0);
        let note = async |scan: EventScan| {
            count += scan.newly_wanted.len();
            scan.newly_wanted.into_iter().for_each(|(hash, value)| wanted.entry(hash).or_default().push(value));
            let is_too_many = count * WANTED_VALUE_BYTES > self.scanner.limits.unavailable_values_bytes;
            if is_too_many { Err(ExportError::TooManyIncompleteRows) } else { Ok(()) }
        };
        self.scan_events(&latest.into(), reading, None, note).await?;
        Ok(wanted)
    }

    /// Adds to `found` the wanted values that the records of `own` have. Where a row has had another key, it looks for
    /// that key in `others`. Returns the values of which it has found no trace.
    pub async fn trace_values(
        &self,
        mut wanted: WantedValues,
        reading: &KeyReading,
        [own, others]: [&Arc<[PartitionScope]>; 2],
        found: &mut LargeValues,
    ) -> Result<WantedValues, ExportError> {
        let mut untraced = WantedValues::new();
        for history in [own].into_iter().chain([others; MAX_KEY_CHANGES]) {
            if wanted.is_empty() {
                break;
            }
            let asked = Arc::new(std::mem::take(&mut wanted));
            let mut clues = self.last_clues(history, reading, &asked).await?;
            for (hash, values) in asked.iter() {
                for (at, value) in values.iter().enumerate() {
                    match clues.remove(&(*hash, at)) {
                        Some((_, Clue::Value(json))) => found.insert(value, json),
                        Some((place, Clue::OldKey(Some(old)))) => wanted.entry(old).or_default().push(WantedValue {
                            place,
                            is_of_old_key: true,
                            ..value.clone()
                        }),
                        Some((_, Clue::OldKey(None) | Clue::Unreadable)) => {}
                        None => untraced.entry(*hash).or_default().push(value.clone()),
                    }
                }
            }
        }
        Ok(untraced)
    }

    /// Returns the last clue to each wanted value, with values spilled to disk.
    async fn last_clues(
        &self,
        history: &Arc<[PartitionScope]>,
        reading: &KeyReading,
        wanted: &Arc<WantedValues>,
    ) -> Result<HashMap<WantedId, (EventPlace, Clue<SpilledChunk>)>, ExportError> {
        let (mut last, mut spill) = (HashMap::<_, (EventPlace, _)>::new(), SpillWriter::new(self.temp_dir));
        let mut last_unreadable = HashMap::<KeyHash, (i64, u32, Offset)>::new();
        let keep = async |scan: EventScan| {
            for (hash, at) in scan.unreadable {
                last_unreadable.entry(hash).and_modify(|last| *last = at.max(*last)).or_insert(at);
            }
            for (id, place, clue) in scan.clues.into_iter().rev() {
                if last.get(&id).is_none_or(|(known, _)| known.is_before(place)) {
                    let clue = match clue {
                        Clue::Value(json) => Clue::Value(spill.put(&json)?),
                        Clue::OldKey(old) => Clue::OldKey(old),
                        Clue::Unreadable => Clue::Unreadable,
                    };
                    last.insert(id, (place, clue));
                }
            }
            Ok(())
        };
        self.scan_events(history, reading, Some(wanted.clone()), keep).await?;
        for (hash, unreadable_at) in last_unreadable {
            for (at, value) in wanted[&hash].iter().enumerate() {
                if last.get(&(hash, at)).is_none_or(|(place, _)| place.in_topic() <= unreadable_at) {
                    last.insert((hash, at), (value.place, Clue::Unreadable));
                }
            }
        }
        Ok(last)
    }

    async fn scan_events(
        &self,
        scope: &Arc<[PartitionScope]>,
        reading: &KeyReading,
        wanted: Option<Arc<WantedValues>>,
        merge: impl AsyncFnMut(EventScan) -> Result<(), ExportError>,
    ) -> Result<(), ExportError> {
        let reading = reading.clone();
        let new_scan = move || EventScan {
            hasher: reading.hasher(),
            changes: reading.changes(),
            wanted: wanted.clone(),
            newly_wanted: Vec::new(),
            clues: Vec::new(),
            unreadable: Vec::new(),
        };
        let pass = ("finding unchanged large values", ScanMode::All);
        self.scanner.scan(pass, scope, &mut |_, _| Ok(()), new_scan, merge).await
    }
}

impl Accumulator for EventScan {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let Some(hash) = self.hasher.hash(record) else { return };
        if self.wanted.as_ref().is_some_and(|wanted| !wanted.contains_key(&hash)) {
            return;
        }
        let (event, envelope) = match self.changes.read(record) {
            Change::Event { event, envelope, .. } => (event, envelope),
            Change::Put => return self.unreadable.push((hash, (record.timestamp_ms, partition, offset))),
            Change::Delete => return,
        };
        let Some(row) = envelope.member(AFTER).filter(|_| event.operation == Operation::Upsert) else { return };
        let place = EventPlace { position: event.position, timestamp_ms: record.timestamp_ms, partition, offset };
        let Some(wanted) = &self.wanted else {
            let columns = row.members().iter().filter(|(_, value)| change::is_unavailable(value));
            let want = |column: &str| {
                (hash, WantedValue { row: (partition, offset), column: column.into(), place, is_of_old_key: false })
            };
            return self.newly_wanted.extend(columns.map(|(name, _)| want(name)));
        };
        for (at, value) in wanted[&hash].iter().enumerate().filter(|(_, value)| !value.place.is_before(place)) {
            let clue = match row.member(&value.column) {
                Some(found) if !change::is_unavailable(found) => Clue::Value(found.to_json(JsonStyle::Table)),
                // The values that this key had in an earlier row are not this row's.
                _ if envelope.member("op").and_then(Value::as_str) == Some("c") => {
                    let old_key = record.headers.iter().rfind(|header| header.key == OLD_KEY_HEADER);
                    Clue::OldKey(old_key.and_then(|header| Some(self.hasher.hash_old_key(record, header.value?))))
                }
                _ => continue,
            };
            self.clues.push(((hash, at), place, clue));
        }
    }
}

//! Checks every version of every table as it reaches the bucket, against the records that the chain has committed.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use parquet::record::Field;
use serde_json::Value;
use serde_json::value::RawValue;
use siltlog_metadata::erasures::{ErasedKeyHash, Erasure};
use siltlog_metadata::tables::{TableDefinition, TableReported};
use siltlog_metadata::{Commit, Fact, State, TableId, TopicId};

use super::engine::{Engine, Row, current_snapshot, holds_value, number};
use super::true_log::{TrueLog, TrueRecord};
use super::{DAY_MS, EXPIRED_BEFORE_MS};
use crate::executor::Pid;

/// A record's partition and offset.
type Place = (u32, i64);

/// A model of all the tables of a run.
#[derive(Default)]
pub struct TableChecker {
    engine: Engine,
    /// When each object was written, by the store's clock.
    pub modified_ms: BTreeMap<String, i64>,
    /// How many PUTs have taken effect in the tables' folders.
    pub puts: u64,
    logs: BTreeMap<(TopicId, u32), TrueLog>,
    /// Every generation of every table that was ever created.
    generations: BTreeMap<(TableId, u64), Generation>,
    /// The tables' folders, by name.
    folders: BTreeMap<String, Folder>,
    /// The greatest offset to which the operator has asked to trim each partition.
    pub trimmed_to: BTreeMap<(TopicId, u32), i64>,
}

/// A table from its creation or a rebuild until the next rebuild or its deletion.
struct Generation {
    definition: TableDefinition,
    is_compacted: bool,
    /// By partition, the start offset and the end of the gaps when this generation last held nothing back. It may lack
    /// the records that were removed by then, and no others.
    unprotected: Vec<(i64, i64)>,
}

/// The history of one location.
#[derive(Default)]
struct Folder {
    /// The committed versions. The first is number 1.
    versions: Vec<Version>,
    /// The files of all the snapshots that the newest version lists, by each snapshot's id.
    snapshots: BTreeMap<i64, BTreeSet<String>>,
    /// The files that a query which began at any time during the run may still open.
    queried: BTreeSet<String>,
    /// The sequence number of the oldest snapshot that the newest version lists.
    floor: usize,
    /// The numbers that paused processes have taken again, after the true versions' files were deleted.
    retaken: BTreeSet<(Pid, usize)>,
    /// The objects that an erasure has left without a use and that still have their contents, each with its number.
    to_erase: BTreeMap<String, u64>,
}

/// What one committed version holds.
#[derive(Default)]
pub struct Version {
    /// The table and its generation, or `None` for the last version of a deleted table.
    pub owner: Option<(TableId, u64)>,
    pub offsets: Vec<i64>,
    /// The number of the last erasure that it has applied.
    erased_through: u64,
    rows: BTreeSet<Place>,
    json: Bytes,
}

/// What follows a table's name in the key of its version hint.
const HINT_PATH: &str = "/metadata/version-hint.text";

impl TableChecker {
    /// Takes note of a PUT that has taken effect. If it makes a table's next version, that is checked.
    pub fn on_put(&mut self, key: &str, bytes: &Bytes, writer: Pid, now_ms: i64) {
        self.puts += u64::from(key.starts_with("tables/"));
        self.modified_ms.insert(key.to_owned(), now_ms);
        let replaced = self.engine.objects.insert(key.to_owned(), bytes.clone());
        let Some((name, number)) = parse_metadata_key(key) else {
            if let Some(name) = key.strip_prefix("tables/").and_then(|key| key.strip_suffix(HINT_PATH)) {
                let named = (writer, str::from_utf8(bytes).unwrap().parse().unwrap());
                let is_false = |folder: &Folder| named.1 > folder.versions.len() || folder.retaken.contains(&named);
                assert!(
                    !self.folders.get(name).is_none_or(is_false),
                    "the hint names a version that was never committed"
                );
            }
            let is_changed = replaced.is_some_and(|replaced| replaced != bytes);
            return assert!(!(is_changed && self.is_needed(key)), "{key} was overwritten while a table needed it");
        };
        let newest = self.folders.entry(name.to_owned()).or_default().versions.len();
        assert!(number <= newest + 1, "{key} follows a version that was never committed");
        assert!(number != newest, "{key} was overwritten while a table needed it");
        if number > newest {
            self.on_version(name, bytes);
        } else if bytes.is_empty() {
            self.folders.get_mut(name).unwrap().to_erase.remove(key);
        } else if self.folders[name].versions[number - 1].json != bytes {
            self.folders.get_mut(name).unwrap().retaken.insert((writer, number));
        }
    }

    pub fn on_delete(&mut self, key: &str) {
        assert!(!self.is_needed(key), "{key} was deleted while a table needed it");
        self.engine.objects.remove(key);
        self.folders.values_mut().for_each(|folder| _ = folder.to_erase.remove(key));
    }

    /// Takes in a commit of the chain, which has led to `head`.
    pub fn on_commit(&mut self, commit: &Commit, head: &State) {
        for topic in head.all_topics() {
            for (index, partition) in topic.partitions() {
                self.logs.entry((topic.id, index)).or_default().extend(partition, &self.engine.objects);
            }
        }
        let removed = |topic: TopicId| {
            let partitions = head.any_topic(topic).unwrap().partitions();
            Vec::from_iter(partitions.map(|(_, partition)| (partition.start_offset().0, partition.gaps_until().0)))
        };
        for fact in commit.known_facts() {
            let (definition, generation) = match fact {
                Fact::TableCreated(definition) => (TableDefinition::clone(definition), 0),
                Fact::TableRebuilt(rebuilt) => {
                    (self.generations[&(rebuilt.table, 0)].definition.clone(), rebuilt.generation)
                }
                Fact::TableReported(reported) => {
                    self.check_report(reported);
                    continue;
                }
                Fact::ErasureBegun(erasure) => {
                    self.mark_erased(erasure);
                    continue;
                }
                _ => continue,
            };
            let is_compacted = head.any_topic(definition.topic).unwrap().config.compacts;
            let (id, unprotected) = (definition.id, removed(definition.topic));
            self.generations.insert((id, generation), Generation { definition, is_compacted, unprotected });
        }
        for ((id, number), generation) in &mut self.generations {
            if head.any_table(*id).is_none_or(|table| table.is_deleted || table.generation != *number) {
                generation.unprotected = removed(generation.definition.topic);
            }
        }
    }

    fn mark_erased(&mut self, erasure: &Erasure) {
        let is_named =
            |key: &Vec<u8>| ErasedKeyHash::pack([ErasedKeyHash::of(erasure.topic, key)]) == erasure.key_hashes;
        for (partition, end_offset) in (0..).zip(&erasure.end_offsets) {
            for (_, record) in self.logs.get_mut(&(erasure.topic, partition)).unwrap().records.range_mut(..end_offset) {
                record.erased_by =
                    record.erased_by.or(record.key.as_ref().is_some_and(is_named).then_some(erasure.number));
            }
        }
    }

    /// The number and the contents of the newest version in the folder `name`.
    pub fn newest(&self, name: &str) -> Option<(usize, &Version)> {
        let versions = &self.folders.get(name)?.versions;
        Some((versions.len(), versions.last()?))
    }

    /// The table whose files are in the folder `name`.
    pub fn occupant(&self, name: &str) -> Option<&TableDefinition> {
        Some(&self.generations[&self.newest(name)?.1.owner?].definition)
    }

    /// Whether the newest version of the table has no row that is past the table's retention.
    pub fn has_expired_all(&self, definition: &TableDefinition) -> bool {
        let mut rows = self.newest(&definition.name).into_iter().flat_map(|(_, version)| &version.rows);
        !rows.any(|(partition, offset)| {
            is_expired(definition, &self.logs[&(definition.topic, *partition)].records[offset])
        })
    }

    pub fn hint(&self, name: &str) -> Option<&Bytes> {
        self.engine.objects.get(&format!("tables/{name}{HINT_PATH}"))
    }

    /// A file in the folder `name` that no snapshot has, although the oldest snapshot is at least as new.
    pub fn find_garbage(&self, name: &str) -> Option<&String> {
        let (folder, prefix) = (&self.folders[name], format!("tables/{name}/"));
        let is_garbage = |key: &&String| {
            let version = key.rsplit('-').nth(2).and_then(|part| part.strip_prefix('v')?.parse::<usize>().ok());
            version.is_some_and(|version| version <= folder.floor)
                && !folder.snapshots.values().any(|files| files.contains(*key))
        };
        // The side files of an upsert table are in no snapshot.
        self.engine.objects.keys().filter(|key| key.starts_with(&prefix) && !key.ends_with(".bin")).find(is_garbage)
    }

    fn is_needed(&self, key: &str) -> bool {
        let is_newest = |(name, number)| self.newest(name).is_some_and(|(newest, _)| newest == number);
        let has_key =
            |folder: &Folder| folder.snapshots.values().chain([&folder.queried]).any(|files| files.contains(key));
        parse_metadata_key(key).is_some_and(is_newest) || self.folders.values().any(has_key)
    }

    /// Retention acts on a report, so the report must be true of a version that was committed.
    fn check_report(&self, reported: &TableReported) {
        let Some(progress) = &reported.progress else { return };
        let name = &self.generations[&(reported.table, 0)].definition.name;
        let mut left = self.folders.get(name).into_iter().flat_map(|folder| &folder.to_erase);
        let left = left.find(|(_, number)| **number <= progress.erased_through);
        assert!(left.is_none(), "a table reports an erasure whose files remain: {left:?}");
        // A report without offsets is only of an erasure, and lets retention remove nothing.
        if progress.offsets.is_empty() {
            return;
        }
        let version = self.folders.get(name).and_then(|folder| folder.versions.get(progress.version as usize - 1));
        let is_true = version.is_some_and(|version| {
            version.owner == Some((reported.table, reported.generation))
                && (&version.offsets, version.rows.len() as u64) == (&progress.offsets, progress.rows)
        });
        assert!(is_true, "a table reports a version that was never committed: {name} {reported:?}");
    }

    fn on_version(&mut self, name: &str, json: &Bytes) {
        let metadata: &Value = &serde_json::from_slice(json).unwrap();
        let mut snapshots = std::mem::take(&mut self.folders.get_mut(name).unwrap().snapshots);
        let listed = metadata["snapshots"].as_array().unwrap().iter().map(|snapshot| {
            let id = snapshot["snapshot-id"].as_i64().unwrap();
            (id, snapshots.remove(&id).unwrap_or_else(|| self.engine.files(snapshot)))
        });
        let (snapshots, rows) = (BTreeMap::from_iter(listed), self.engine.rows(metadata));
        // The id has too many digits for a JSON value.
        let identity: BTreeMap<&str, &RawValue> =
            serde_json::from_str(metadata["properties"]["siltlog.table"].as_str().unwrap()).unwrap();
        let version = if identity["is_dropped"].get() == "true" {
            assert!(rows.is_empty(), "{name} has been deleted, and has rows");
            Version { json: json.clone(), ..Version::default() }
        } else {
            let id = TableId::from(identity["table"].get().parse::<u128>().unwrap());
            let owner = (id, identity["generation"].get().parse().unwrap());
            let offsets = current_snapshot(metadata)["summary"]["siltlog.offsets"].as_str().unwrap();
            let offsets: Vec<i64> = serde_json::from_str(offsets).unwrap();
            let contents: Value =
                serde_json::from_str(metadata["properties"]["siltlog.contents"].as_str().unwrap()).unwrap();
            let erased_through = contents["erased"]["number"].as_u64().unwrap();
            let rows = self.check_rows(&self.generations[&owner], &offsets, erased_through, &rows);
            Version { owner: Some(owner), offsets, erased_through, rows, json: json.clone() }
        };
        self.check_succession(name, &version);
        let is_continued = self.newest(name).is_some_and(|(_, last)| last.table() == version.table());
        let keeps_snapshots = |owner| self.generations[&owner].definition.settings.snapshot_retention_ms >= DAY_MS;
        let erases = version.erased_through > self.newest(name).map_or(0, |(_, last)| last.erased_through);
        let keeps_files = is_continued && !erases && version.owner.is_some_and(keeps_snapshots);
        let (folder, prefix) = (self.folders.get_mut(name).unwrap(), format!("tables/{name}/"));
        let (files, number) =
            (&snapshots[&metadata["current-snapshot-id"].as_i64().unwrap()], folder.versions.len() + 1);
        for (key, bytes) in self.engine.objects.iter().filter(|(key, _)| erases && key.starts_with(&prefix)) {
            let is_old_metadata = parse_metadata_key(key).is_some_and(|(_, old)| old < number && !bytes.is_empty());
            if is_old_metadata || (key.ends_with(".parquet") || key.ends_with(".avro")) && !files.contains(key) {
                folder.to_erase.entry(key.clone()).or_insert(version.erased_through);
            }
        }
        folder.queried.retain(|_| keeps_files);
        folder.queried.extend(files.clone());
        folder.snapshots = snapshots;
        folder.floor = metadata["snapshots"][0]["sequence-number"].as_u64().unwrap() as usize;
        folder.versions.push(version);
    }

    /// Checks that `next` may follow the folder's newest version.
    fn check_succession(&self, name: &str, next: &Version) {
        let Some((number, last)) = self.newest(name) else { return };
        let (Some(old), Some(new)) = (last.owner, next.owner) else { return };
        let definition = &self.generations[&new].definition;
        let adopts = definition.predecessor == Some(old.0);
        assert!(adopts || (old.0 == new.0 && old.1 <= new.1), "version {number} of {name} is followed by a stranger's");
        if old == new || (adopts && new.1 == 0) {
            let goes_on = last.offsets.iter().enumerate().all(|(index, old)| next.offsets.get(index) >= Some(old));
            assert!(goes_on, "the offsets of {name} go back after version {number}");
            let record = |(partition, offset): &Place| &self.logs[&(definition.topic, *partition)].records[offset];
            let may_go = |record: &TrueRecord| is_expired(definition, record) || record.erased_by.is_some();
            let mut gone = last.rows.difference(&next.rows).filter(|place| !may_go(record(place)));
            assert!(definition.is_upsert || gone.next().is_none(), "{name} loses a row after version {number}");
        }
    }

    /// Checks that `rows` are what the records before `offsets` give. Returns the places of their records.
    fn check_rows(
        &self,
        generation: &Generation,
        offsets: &[i64],
        erased_through: u64,
        rows: &[Row],
    ) -> BTreeSet<Place> {
        let definition @ TableDefinition { name, topic, .. } = &generation.definition;
        let (mut places, mut prefix) = (BTreeSet::new(), BTreeMap::<Place, &TrueRecord>::new());
        for (partition, next_offset) in (0..).zip(offsets) {
            let log = &self.logs[&(*topic, partition)];
            let read_until = log.stable_offset().max(self.trimmed_to.get(&(*topic, partition)).copied().unwrap_or(0));
            assert!(*next_offset <= read_until, "{name} has passed an open transaction, or the end of a partition");
            prefix.extend(log.records.range(..next_offset).map(|(offset, record)| ((partition, *offset), record)));
        }
        for row in rows {
            let place = (number(&row["_kafka_partition"]) as u32, number(&row["_kafka_offset"]));
            assert!(places.insert(place), "{name} has two rows for the record at {place:?}");
            let record = prefix.get(&place).unwrap_or_else(|| panic!("{name} has a row that is no record: {row:?}"));
            assert!(record.erased_by.is_none_or(|by| by > erased_through), "{name} has an erased row: {row:?}");
            let is_equal = number(&row["_kafka_timestamp"]) == record.timestamp_ms * 1000
                && row.get("_kafka_key").cloned() == record.key.clone().map(|key| Field::Bytes(key.into()))
                && holds_value(row, record.value.as_deref());
            assert!(is_equal, "{name} has a row that differs from its record: {row:?} {record:?}");
        }

        // Each group has the records of one key, latest first, or else a single record.
        let mut groups = BTreeMap::<Result<&[u8], Place>, Vec<(Place, &TrueRecord)>>::new();
        for (place, record) in prefix.into_iter().rev() {
            let key = record.key.as_deref().filter(|_| definition.is_upsert).ok_or(place);
            groups.entry(key).or_default().push((place, record));
        }
        for mut group in groups.into_values() {
            if definition.is_ordered_by_time {
                group.sort_by_key(|(_, record)| std::cmp::Reverse(record.timestamp_ms));
            }
            let found = Vec::from_iter(group.iter().map(|(place, _)| *place).filter(|place| places.contains(place)));
            assert!(found.len() <= 1, "{name} has several rows for one key: {found:?}");
            // The table has read the first record of the group that it had to, and perhaps any of those before it.
            let required = group.iter().position(|(place, _)| !self.may_have_missed(generation, *place));
            let possible = &group[..required.map_or(group.len(), |index| index + 1)];
            let deletes = |record: &TrueRecord| definition.is_upsert && record.value.is_none();
            if let Some(row) = found.first() {
                let is_latest = possible.iter().any(|(place, record)| place == row && !deletes(record))
                    // The key's later row may have expired, and a slow clock then lets an older one in for a while.
                    || group.iter().any(|(place, record)| place == row && is_expired(definition, record));
                assert!(is_latest, "{name} has a row that is not its key's latest: {row:?} of {group:?}");
            } else if required.is_some() {
                let is_gone = possible.iter().any(|(_, record)| deletes(record) || is_expired(definition, record));
                let kind = if generation.is_compacted { "compacted" } else { "limited" };
                assert!(is_gone, "a table lacks a record of a {kind} topic: {name} {possible:?}");
            }
        }
        places
    }

    /// Whether the record may have left its topic while the table did not hold it back.
    fn may_have_missed(&self, generation: &Generation, (partition, offset): Place) -> bool {
        let id = (generation.definition.topic, partition);
        let (start_offset, gaps_until) = generation.unprotected.get(partition as usize).copied().unwrap_or_default();
        offset < start_offset.max(self.trimmed_to.get(&id).copied().unwrap_or(0))
            || self.logs[&id].records[&offset].erased_by.is_some()
            || self.logs[&id].is_compactable(offset, gaps_until)
    }
}

impl Version {
    fn table(&self) -> Option<TableId> {
        self.owner.map(|(table, _)| table)
    }
}

/// No record's age is within days of a table's retention, so this does not change during a run.
fn is_expired(definition: &TableDefinition, record: &TrueRecord) -> bool {
    definition.settings.retention_ms.is_some() && record.timestamp_ms < EXPIRED_BEFORE_MS
}

/// The table's name and the version, if `key` is that of a metadata file.
fn parse_metadata_key(key: &str) -> Option<(&str, usize)> {
    let (name, number) = key.strip_prefix("tables/")?.strip_suffix(".metadata.json")?.split_once("/metadata/v")?;
    Some((name, number.parse().ok()?))
}

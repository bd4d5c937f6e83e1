//! Tests that an upsert table of Debezium's change events equals the database, however the events fall into syncs.

use std::collections::BTreeMap;

use rand::prelude::*;
use siltlog_metadata::tables::RebuildTable;
use siltlog_segment::Header;
use siltlog_store::faulty::seeds;

use super::*;

const PLACEHOLDER: &str = "__debezium_unavailable_value";
const PARTITIONS: u32 = 3;

/// A database table whose column `note` is large, and the connector that sends its changes as Connect's JSON.
struct Source {
    rows: BTreeMap<i64, Value>,
    columns: Vec<Value>,
    lsn: i64,
    /// The events that have not reached each partition yet.
    pending: [Vec<Event>; PARTITIONS as usize],
}

struct Event {
    timestamp_ms: i64,
    key: Option<String>,
    value: String,
    old_key: Option<String>,
}

impl Source {
    fn new() -> Self {
        let columns = vec![json!({"field": "id", "type": "int32"}), json!({"field": "note", "type": "string"})];
        Self { rows: BTreeMap::new(), columns, lsn: 0, pending: Default::default() }
    }

    fn send(&mut self, op: &str, id: Option<i64>, after: Value, old_id: Option<i64>) {
        self.lsn += 1;
        let text = |name| json!({"field": name, "type": "string"});
        let number = |name| json!({"field": name, "type": "int64"});
        let fields = json!([
            {"field": "after", "type": "struct", "fields": self.columns},
            {"field": "source", "type": "struct", "fields": [text("connector"), number("ts_ms"), number("lsn")]},
            text("op"),
        ]);
        let payload =
            json!({"after": after, "source": {"connector": "postgresql", "ts_ms": 1, "lsn": self.lsn}, "op": op});
        let key_schema = json!({"type": "struct", "name": "db.t.Key", "fields": [self.columns[0]]});
        self.pending[id.unwrap_or(self.lsn) as usize % PARTITIONS as usize].push(Event {
            timestamp_ms: PAST_MS + self.lsn,
            key: id.map(|id| json!({"schema": key_schema, "payload": {"id": id}}).to_string()),
            value: json!({"schema": {"type": "struct", "fields": fields}, "payload": payload}).to_string(),
            old_key: old_id.map(|id| json!({"id": id}).to_string()),
        });
    }

    /// Makes one random change. Keys change only if `changes_keys`.
    fn change(&mut self, rng: &mut StdRng, changes_keys: bool) {
        let (id, other, note) = (rng.random_range(0..9), rng.random_range(0..9), json!(format!("n{}", self.lsn)));
        let without_note = |row: &Value| {
            let mut row = row.clone();
            row["note"] = PLACEHOLDER.into();
            row
        };
        match (self.rows.get(&id).cloned(), rng.random_range(0..40)) {
            (_, 0) => {
                self.rows.clear();
                self.send("t", None, Value::Null, None);
            }
            (_, 1 | 2) if self.columns.len() < 5 => {
                let name = format!("c{}", self.columns.len());
                self.rows.values_mut().for_each(|row| row[&name] = 7.into());
                self.columns.push(json!({"field": name, "type": "int32", "default": 7}));
            }
            (_, 3) => self.columns[0]["type"] = "int64".into(),
            (Some(_), 4..8) => {
                self.rows.remove(&id);
                self.send("d", Some(id), Value::Null, None);
            }
            (Some(mut row), 8..14) if changes_keys && !self.rows.contains_key(&other) => {
                row["id"] = other.into();
                self.send("d", Some(id), Value::Null, None);
                self.send("c", Some(other), without_note(&row), Some(id));
                self.rows.remove(&id);
                self.rows.insert(other, row);
            }
            (Some(row), 14..30) => self.send("u", Some(id), without_note(&row), None),
            (old, _) => {
                let mut row = json!({"id": id, "note": note});
                self.columns[2..].iter().for_each(|column| row[column["field"].as_str().unwrap()] = self.lsn.into());
                self.send(if old.is_some() { "u" } else { "c" }, Some(id), row.clone(), None);
                self.rows.insert(id, row);
            }
        }
    }

    async fn deliver(&mut self, world: &World, partition: u32) {
        for Event { timestamp_ms, key, value, old_key } in std::mem::take(&mut self.pending[partition as usize]) {
            let header = old_key.as_ref().map(|key| Header { key: b"__debezium.oldkey", value: Some(key.as_bytes()) });
            let (key, value) = (key.as_deref().map(str::as_bytes), Some(value.as_bytes()));
            world
                .write_records(partition, &[Record { timestamp_ms, key, value, headers: Vec::from_iter(header) }])
                .await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn random_changes_leave_the_table_equal_to_the_database() {
    for seed in seeds(0..12) {
        let (mut rng, mut source, mut world) =
            (StdRng::seed_from_u64(seed), Source::new(), World::new(3, upsert).await);
        // Partitions fall behind each other, or the topic is emptied after each sync, or keys change.
        let (lags, trims, changes_keys) = (seed % 3 == 0, seed % 3 == 1, seed % 3 == 2);
        world.sizes.step_bytes = if seed % 2 == 0 { 1 << 20 } else { 2000 };
        for round in 0..16 {
            (0..rng.random_range(1..8)).for_each(|_| source.change(&mut rng, changes_keys));
            // A column's default is known only from an event that has the column.
            source.send("d", Some(100), Value::Null, None);
            let is_whole = !lags || round % 4 == 3;
            for partition in 0..PARTITIONS {
                if is_whole || rng.random() {
                    source.deliver(&world, partition).await;
                }
            }
            world.sync().await;
            for (partition, offset) in (0..).zip(world.state().await.progress.offsets).filter(|_| trims) {
                world.trim(partition, offset).await;
            }
            let mut rows = world.values().await.as_array().unwrap().clone();
            rows.sort_by_key(|row| row["id"].as_i64());
            assert!(
                !is_whole || rows.iter().eq(source.rows.values()),
                "seed {seed}: {rows:?} is not {:?}",
                source.rows
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_value_follows_a_change_of_key_whose_earlier_events_have_left_the_topic() {
    let (mut source, world) = (Source::new(), World::new(3, upsert).await);
    source.send("c", Some(0), json!({"id": 0, "note": "large"}), None);
    source.deliver(&world, 0).await;
    world.sync().await;
    world.trim(0, 1).await;
    source.send("d", Some(0), Value::Null, None);
    source.send("c", Some(3), json!({"id": 3, "note": PLACEHOLDER}), Some(0));
    source.send("u", Some(6), json!({"id": 6, "note": PLACEHOLDER}), None);
    source.deliver(&world, 0).await;
    let warnings = world.sync().await.warnings;
    assert_eq!(world.values().await, json!([{"id": 3, "note": "large"}, {"id": 6, "note": PLACEHOLDER}]));
    assert!(matches!(&warnings[..], [only] if only.contains("placeholder in \"note\"")), "{warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn a_change_of_key_never_takes_a_large_value_from_a_row_that_had_been_replaced() {
    let (mut source, mut world) = (Source::new(), World::new(3, upsert).await);
    world.sizes.finished_file_bytes = 1;
    (0..20).for_each(|id| source.send("c", Some(3 * id), json!({"id": 3 * id, "note": "old"}), None));
    for (op, id, after, old_id) in [
        ("u", 0, json!({"id": 0, "note": "new"}), None),
        ("d", 0, Value::Null, None),
        ("c", 99, json!({"id": 99, "note": PLACEHOLDER}), Some(0)),
    ] {
        source.deliver(&world, 0).await;
        world.sync().await;
        world.trim(0, world.state().await.progress.offsets[0]).await;
        source.send(op, Some(id), after, old_id);
    }
    source.deliver(&world, 0).await;
    assert_eq!(world.sync().await.warnings.len(), 1);
    assert_eq!(world.values().await[19], json!({"id": 99, "note": PLACEHOLDER}));
}

#[tokio::test(start_paused = true)]
async fn a_bulk_update_that_lacks_more_large_values_than_memory_holds_takes_several_commits() {
    let (mut source, mut world) = (Source::new(), World::new(3, upsert).await);
    world.sizes.limits = Some(ExportLimits { unavailable_values_bytes: 4 * 512, ..TINY_LIMITS });
    for (op, note) in [("c", "large"), ("u", PLACEHOLDER)] {
        (0..20).for_each(|id| source.send(op, Some(3 * id), json!({"id": 3 * id, "note": note}), None));
        source.deliver(&world, 0).await;
        world.sync().await;
    }
    let expected = Value::from_iter((0..20).map(|id| json!({"id": 3 * id, "note": "large"})));
    assert_eq!((world.values().await, world.rows().await[0].offset), (expected.clone(), 20));
    world.submit(Request::RebuildTable(RebuildTable { table: world.table })).await;
    world.sync().await;
    assert_eq!(world.values().await, expected);
}

#[tokio::test(start_paused = true)]
async fn an_event_that_is_read_late_gets_the_default_of_a_column_that_was_added_after_it() {
    let (mut source, world) = (Source::new(), World::new(3, upsert).await);
    source.send("c", Some(0), json!({"id": 0}), None);
    source.columns.push(json!({"field": "rank", "type": "int32", "default": 7}));
    source.send("c", Some(1), json!({"id": 1, "rank": 1}), None);
    for partition in [1, 0] {
        source.deliver(&world, partition).await;
        world.sync().await;
    }
    assert_eq!(world.values().await, json!([{"id": 0, "rank": 7}, {"id": 1, "rank": 1}]));
}

#[tokio::test(start_paused = true)]
async fn a_large_value_of_a_renamed_column_is_not_taken_for_null() {
    let (mut source, world) = (Source::new(), World::new(3, upsert).await);
    source.send("c", Some(0), json!({"id": 0, "note": "large"}), None);
    source.deliver(&world, 0).await;
    world.sync().await;
    source.columns[1]["field"] = "text".into();
    source.send("u", Some(0), json!({"id": 0, "text": PLACEHOLDER}), None);
    source.deliver(&world, 0).await;
    assert_eq!(world.sync().await.warnings.len(), 1);
    assert_eq!(world.values().await, json!([{"id": 0, "text": PLACEHOLDER}]));
}

#[tokio::test(start_paused = true)]
async fn a_later_update_takes_no_large_value_from_an_erased_row_and_one_that_has_moved_draws_a_warning() {
    let (mut source, world) = (Source::new(), World::new(3, upsert).await);
    source.send("c", Some(0), json!({"id": 0, "note": "erased"}), None);
    source.send("c", Some(3), json!({"id": 3, "note": "moved"}), None);
    source.send("d", Some(3), Value::Null, None);
    source.send("c", Some(6), json!({"id": 6, "note": PLACEHOLDER}), Some(3));
    source.deliver(&world, 0).await;
    world.sync().await;
    world.trim(0, 4).await;
    world.erase(r#"{"id":0}"#).await;
    source.send("u", Some(0), json!({"id": 0, "note": PLACEHOLDER}), None);
    source.deliver(&world, 0).await;
    assert!(world.sync().await.warnings.concat().contains("Erase the new key too"));
    assert_eq!(world.values().await, json!([{"id": 6, "note": "moved"}, {"id": 0, "note": PLACEHOLDER}]));
}

//! Tests that a table of latest values follows Debezium's change events.

use serde_json::{Value, json};
use siltlog_segment::Header;

use super::*;

const PLACEHOLDER: &str = "__debezium_unavailable_value";

/// A source table, whose changes are written as Connect's JSON. They all have one timestamp, as a quick batch's do.
struct Source {
    world: World,
    columns: Vec<Value>,
    lsn: i64,
    old_key: Option<String>,
}

impl Source {
    async fn new() -> Self {
        let columns = vec![json!({"field": "id", "type": "int32"}), json!({"field": "note", "type": "string"})];
        Self { world: World::new(3, &[]).await, columns, lsn: 0, old_key: None }
    }

    fn key(&self, id: i64) -> String {
        json!({"schema": {"type": "struct", "name": "db.t.Key", "fields": [self.columns[0]]}, "payload": {"id": id}})
            .to_string()
    }

    async fn change(&mut self, partition: u32, op: &str, id: Option<i64>, after: Value) {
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
        let value = json!({"schema": {"type": "struct", "fields": fields}, "payload": payload}).to_string();
        let (key, old_key) = (id.map(|id| self.key(id)), self.old_key.take());
        let headers =
            Vec::from_iter(old_key.iter().map(|key| Header { key: b"__debezium.oldkey", value: Some(key.as_bytes()) }));
        let record = Record {
            timestamp_ms: PAST_MS,
            key: key.as_deref().map(str::as_bytes),
            value: Some(value.as_bytes()),
            headers,
        };
        self.world.write_records(partition, &[record]).await;
    }

    async fn put(&mut self, partition: u32, op: &str, id: i64, note: &str) {
        self.change(partition, op, Some(id), json!({"id": id, "note": note})).await;
    }

    /// Exports the latest values, and returns the rows as sorted JSON, and the warnings.
    async fn table(&self) -> (String, Vec<String>) {
        let summary = self.world.export(&ExportOptions { latest_per_key: true, ..typed("{}") }).await.unwrap();
        assert_eq!((summary.keyless_records, summary.raw_records, &summary.rest[..]), (0, 0, &[][..]));
        let mut rows = Vec::from_iter(self.world.rebuilt().await.into_iter().filter_map(|row| row.value));
        rows.sort();
        (rows.concat(), summary.warnings)
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_in_any_spelling_leaves_no_row() {
    let mut source = Source::new().await;
    for id in 1..=5 {
        source.put(0, "c", id, "new").await;
    }
    source.change(0, "d", Some(1), Value::Null).await;
    for (id, value) in [(2, "null"), (3, r#"{"schema":null,"payload":null}"#), (4, r#"{"id":4,"__deleted":"true"}"#)] {
        source.world.write(0, &[row(PAST_MS, &source.key(id), Some(value))]).await;
    }
    source.put(0, "u", 5, "changed").await;
    assert_eq!(source.table().await.0, r#"{"id":5,"note":"changed"}"#);
}

#[tokio::test(start_paused = true)]
async fn a_widened_key_is_the_same_key_in_whichever_partition_it_now_is() {
    for (before, after) in [(0, 0), (0, 1), (1, 0)] {
        let mut source = Source::new().await;
        source.put(before, "c", 1, "old").await;
        source.put(before, "c", 2, "old").await;
        source.columns[0]["type"] = "int64".into();
        source.put(after, "u", 1, "new").await;
        source.change(after, "d", Some(2), Value::Null).await;
        source.world.write(after, &[row(PAST_MS, &source.key(2), None)]).await;
        assert_eq!(source.table().await.0, r#"{"id":1,"note":"new"}"#);
    }
}

#[tokio::test(start_paused = true)]
async fn a_truncate_in_one_partition_removes_the_earlier_rows_of_all_even_those_that_are_sent_again() {
    let mut source = Source::new().await;
    for partition in 0..3 {
        source.put(partition, "c", partition.into(), "before").await;
    }
    source.change(1, "t", None, Value::Null).await;
    source.put(0, "c", 3, "after").await;
    source.put(2, "c", 2, "after").await;
    source.lsn = 1;
    source.put(1, "c", 1, "before").await;
    assert_eq!(source.table().await.0, r#"{"id":2,"note":"after"}{"id":3,"note":"after"}"#);
}

#[tokio::test(start_paused = true)]
async fn older_rows_get_the_default_that_a_column_was_added_with() {
    let mut source = Source::new().await;
    source.put(0, "c", 1, "a").await;
    let now = json!({"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp", "default": 0});
    source.columns.extend([json!({"field": "rank", "type": "int32", "default": 5}), now]);
    source.change(1, "c", Some(2), json!({"id": 2, "note": "b", "rank": null, "at": 1})).await;
    source.columns[2]["default"] = 6.into();
    source.change(1, "d", Some(3), Value::Null).await;
    let (rows, warnings) = source.table().await;
    assert_eq!(rows, r#"{"at":"1970-01-01T00:00:00.000001","id":2,"note":"b"}{"id":1,"note":"a","rank":5}"#);
    assert!(matches!(&warnings[..], [only] if only.contains("\"rank\" was added")), "{warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn an_unchanged_large_value_comes_from_the_rows_earlier_events_across_a_change_of_key() {
    let mut source = Source::new().await;
    for (op, id, note) in
        [("c", 1, "first"), ("u", 1, "second"), ("u", 1, PLACEHOLDER), ("c", 2, "moved"), ("c", 3, "dead")]
    {
        source.put(0, op, id, note).await;
    }
    source.change(0, "d", Some(3), Value::Null).await;
    source.change(0, "d", Some(2), Value::Null).await;
    source.old_key = Some(r#"{"id":2}"#.into());
    source.put(0, "c", 3, PLACEHOLDER).await;
    source.put(0, "u", 3, PLACEHOLDER).await;
    let found = r#"{"id":1,"note":"second"}{"id":3,"note":"moved"}"#;
    assert_eq!(source.table().await, (found.into(), Vec::new()));

    source.put(0, "u", 4, PLACEHOLDER).await;
    let (rows, warnings) = source.table().await;
    assert_eq!(rows, format!(r#"{found}{{"id":4,"note":"{PLACEHOLDER}"}}"#));
    assert!(matches!(&warnings[..], [only] if only.contains("placeholder in \"note\"")), "{warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn an_envelope_without_a_schema_is_followed_too_unless_values_are_taken_as_they_are() {
    let mut world = World::new(1, &[]).await;
    let event =
        |op: &str, after: Value| json!({"after": after, "source": {"connector": "mysql"}, "op": op}).to_string();
    let events =
        [("1", event("c", json!({"n": 1}))), ("2", event("r", json!({"n": 2}))), ("1", event("d", Value::Null))];
    world.write(0, &events.map(|(key, value)| row(PAST_MS, key, Some(&value)))).await;
    let options = ExportOptions { latest_per_key: true, ..typed("{}") };
    world.export(&options).await.unwrap();
    assert_eq!(Vec::from_iter(world.rebuilt().await.into_iter().filter_map(|row| row.value)), [r#"{"n":2}"#]);
    world.target = Bucket::default();
    assert_eq!(world.export(&ExportOptions { values: ValueMode::Json, ..options }).await.unwrap().records, 2);
}

#[tokio::test(start_paused = true)]
async fn keys_of_two_tables_are_different_keys_and_a_key_that_changes_its_fields_draws_a_warning() {
    let mut source = Source::new().await;
    source.put(0, "c", 1, "a").await;
    let of_other_table = source.key(1).replace("db.t.Key", "db.u.Key");
    let renamed = source.key(1).replace("\"id\"", "\"item\"");
    for key in [of_other_table, renamed] {
        source.world.write(0, &[row(PAST_MS, &key, Some(r#"{"id":1}"#))]).await;
    }
    let (rows, warnings) = source.table().await;
    assert_eq!(rows, r#"{"id":1,"note":"a"}{"id":1}{"id":1}"#);
    assert!(warnings[0].starts_with("the key \"db.t.Key\" has had other fields"), "{warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn a_large_value_is_not_taken_from_before_an_event_that_cannot_be_read() {
    let mut source = Source::new().await;
    source.put(0, "c", 1, "stale").await;
    source.world.write(0, &[row(PAST_MS, &source.key(1), Some("damaged"))]).await;
    source.put(0, "u", 1, PLACEHOLDER).await;
    let (rows, warnings) = source.table().await;
    assert!(rows.contains(PLACEHOLDER) && warnings.len() == 1, "{rows} {warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn a_large_value_that_came_from_an_erased_key_goes_although_that_key_has_no_row() {
    let mut source = Source::new().await;
    source.put(0, "c", 1, "moved").await;
    source.change(0, "d", Some(1), Value::Null).await;
    source.old_key = Some(r#"{"id":1}"#.into());
    source.put(0, "c", 2, PLACEHOLDER).await;
    assert_eq!(source.table().await.0, r#"{"id":2,"note":"moved"}"#);
    source.world.erase(&source.key(1)).await;
    assert_eq!(source.table().await.0, format!(r#"{{"id":2,"note":"{PLACEHOLDER}"}}"#));
}

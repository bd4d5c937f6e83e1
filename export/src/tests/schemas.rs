//! Tests how records with schemas get their columns, from run to run.

use siltlog_metadata::schemas::SchemaType;
use siltlog_records::decode::{FoundSchema, SchemaKey};

use super::*;

const INT: &str = r#"{"type":"record","name":"A","fields":[{"name":"n","type":"int"},{"name":"f","type":"float"},
    {"name":"m","type":{"type":"map","values":{"type":"record","name":"P","fields":[{"name":"x","type":"int"}]}}}]}"#;
const LONG: &str = r#"{"type":"record","name":"B","fields":[{"name":"n","type":"long"},{"name":"f","type":"double"},
    {"name":"m","type":{"type":"map","values":{"type":"record","name":"P","fields":[{"name":"y","type":"bytes"}]}}}]}"#;
/// `n` is 1, `f` is the float 0.1, and `m` is `{"k": {"x": 2}}`.
const INT_VALUE: &[u8] = b"\0\0\0\0\x01\x02\xcd\xcc\xcc\x3d\x02\x02k\x04\0";
/// `n` is 2, `f` is the smallest double, and `m` is `{"k": {"y": [255]}}`.
const LONG_VALUE: &[u8] = b"\0\0\0\0\x02\x04\x01\0\0\0\0\0\0\0\x02\x02k\x02\xff\0";

/// Options for a registry whose schemas have the ids 1 and up.
fn with_schemas(texts: &'static [&'static str]) -> ExportOptions {
    let find = move |key| {
        let (id, text) = (1..).zip(texts).find(|(id, _)| SchemaKey::Id(*id) == key)?;
        Some(FoundSchema { id: Some(id), kind: SchemaType::Avro, text: text.to_string(), dependencies: Vec::new() })
    };
    let registry = SchemaCatalog::new(move |key| Ok(find(key)));
    ExportOptions { registry: Some(registry), ..typed("{}") }
}

impl World {
    async fn write_values(&self, values: &[&[u8]]) {
        let record =
            |value| Record { timestamp_ms: PAST_MS, key: Some(INT_VALUE), value: Some(value), headers: Vec::new() };
        self.write_records(0, &Vec::from_iter(values.iter().copied().map(record))).await;
    }

    /// Asserts that the destination has what a fresh export gives, and returns its columns and their types.
    async fn assert_as_fresh(&mut self, options: &ExportOptions) -> String {
        let grown = self.cells().await;
        self.target = Bucket::default();
        self.export(options).await.unwrap();
        assert_eq!(grown.1, self.cells().await.1);
        Vec::from_iter(grown.0.iter().map(|field| format!("{}: {}", field.column, field.kind))).join(", ")
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_version_widens_the_earlier_files_without_their_schema() {
    let mut world = World::new(1, &[]).await;
    world.write_values(&[INT_VALUE]).await;
    world.export(&with_schemas(&[INT])).await.unwrap();
    world.write_records(0, &[Record { timestamp_ms: PAST_MS, value: Some(LONG_VALUE), ..Record::default() }]).await;
    let summary = world.export(&with_schemas(&["gone", LONG])).await.unwrap();
    assert_eq!((summary.rewritten_files, summary.raw_records, &summary.rest[..]), (1, 0, &[][..]));
    assert_eq!(
        world.assert_as_fresh(&with_schemas(&[INT, LONG])).await,
        "n: int64, f: double, m: a map of an object, _schema_id: int32, _schema_name: string, _key_decoded: an object"
    );
}

#[tokio::test(start_paused = true)]
async fn a_bad_record_stays_raw_and_is_counted_and_its_neighbours_are_decoded() {
    let world = World::new(1, &[]).await;
    let (cut, longer) = (&INT_VALUE[..8], &[INT_VALUE, b"\0"].concat()[..]);
    world.write_values(&[INT_VALUE, cut, INT_VALUE, longer, LONG_VALUE, b"text", INT_VALUE]).await;
    let summary = world.export(&with_schemas(&[INT])).await.unwrap();
    assert_eq!((summary.records, summary.raw_records, summary.undecoded_records), (7, 4, 3));
    assert!(summary.undecoded_example.unwrap().starts_with("at offset 1 of partition 0"));
}

#[tokio::test(start_paused = true)]
async fn rows_whose_schema_was_missing_are_decoded_once_it_turns_up_even_if_no_column_changes() {
    let mut world = World::new(1, &[]).await;
    let of_second_id = [b"\0\0\0\0\x02", &INT_VALUE[5..]].concat();
    world.write_values(&[INT_VALUE, &of_second_id]).await;
    assert_eq!(world.export(&with_schemas(&[INT])).await.unwrap().undecoded_records, 1);
    for rewritten_files in [1, 0, 0] {
        assert_eq!(world.export(&with_schemas(&[INT, INT])).await.unwrap().rewritten_files, rewritten_files);
    }
    world.assert_as_fresh(&with_schemas(&[INT, INT])).await;
}

#[tokio::test(start_paused = true)]
async fn a_destination_that_keeps_its_columns_decodes_nothing_until_it_may_rewrite() {
    let mut world = World::new(1, &[]).await;
    world.write_json(&[r#"{"n":5}"#]).await;
    world.export(&with_schemas(&[INT])).await.unwrap();
    world.write_values(&[INT_VALUE]).await;
    let kept = ExportOptions { drift: DriftPolicy::KeepColumns, ..with_schemas(&[INT]) };
    assert_eq!(world.export(&kept).await.unwrap().raw_records, 1);
    assert_eq!(world.export(&with_schemas(&[INT])).await.unwrap().rewritten_files, 2);
    assert!(world.assert_as_fresh(&with_schemas(&[INT])).await.starts_with("n: int32, f: float"));
}

#[tokio::test(start_paused = true)]
async fn a_registry_that_cannot_be_asked_fails_the_run_and_leaves_nothing_raw() {
    let world = World::new(1, &[]).await;
    world.write_values(&[INT_VALUE]).await;
    for latest_per_key in [false, true] {
        let registry = Some(SchemaCatalog::new(|_| Err("it is down".into())));
        let outcome = world.export(&ExportOptions { registry, latest_per_key, ..typed("{}") }).await;
        assert!(matches!(outcome, Err(ExportError::Registry(_))), "{outcome:?}");
    }
    assert!(world.files().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_pin_wins_over_a_declared_type_and_a_field_may_be_named_like_the_schema_column() {
    const CLASH: &str = r#"{"type":"record","name":"C","fields":[{"name":"_schema_id","type":"long"}]}"#;
    let mut world = World::new(1, &[]).await;
    world
        .write_records(0, &[Record { timestamp_ms: PAST_MS, value: Some(b"\0\0\0\0\x01\x0e"), ..Record::default() }])
        .await;
    world.export(&with_schemas(&[CLASH])).await.unwrap();
    let pinned = ExportOptions { pins: r#"{"_schema_id":"epoch_ms"}"#.parse().unwrap(), ..with_schemas(&[CLASH]) };
    assert_eq!(world.export(&pinned).await.unwrap().rewritten_files, 1);
    assert_eq!(world.assert_as_fresh(&pinned).await, "_schema_id_: epoch_ms, _schema_id: int32, _schema_name: string");
}

#[tokio::test(start_paused = true)]
async fn a_registry_that_has_another_schema_under_a_used_id_is_refused() {
    for latest_per_key in [false, true] {
        let world = World::new(1, &[]).await;
        world.write_values(&[INT_VALUE]).await;
        world.export(&ExportOptions { latest_per_key, ..with_schemas(&[INT]) }).await.unwrap();
        world.write_values(&[INT_VALUE]).await;
        let outcome = world.export(&ExportOptions { latest_per_key, ..with_schemas(&[LONG]) }).await;
        assert!(outcome.unwrap_err().to_string().contains("pass the same --registry"));
    }
}

#[tokio::test(start_paused = true)]
async fn plain_longs_are_not_decoded_even_if_some_of_them_could_be() {
    let mut world = World::new(1, &[]).await;
    // With the ids 1 and 2, the first two both decode as 16,384.
    let longs = [0x0180_8002, 0x0280_8002, 0x0100_0000, 0x0300_0000, 7].map(i64::to_be_bytes);
    let records = longs.each_ref().map(|long| Record {
        timestamp_ms: PAST_MS,
        key: Some(long),
        value: Some(long),
        headers: Vec::new(),
    });
    world.write_records(0, &records).await;
    for schemas in [&["\"int\""][..], &["\"int\"", "\"long\""]] {
        assert_eq!(world.export(&with_schemas(schemas)).await.unwrap().rewritten_files, 0);
    }
    assert_eq!(world.assert_as_fresh(&with_schemas(&["\"int\"", "\"long\""])).await, "");
    world.target = Bucket::default();
    let latest = ExportOptions { latest_per_key: true, ..with_schemas(&["\"int\"", "\"long\""]) };
    assert_eq!(world.export(&latest).await.unwrap().records, 5);
}

#[tokio::test(start_paused = true)]
async fn a_protobuf_key_stays_the_same_key_when_its_message_gains_a_field() {
    let world = World::new(1, &[]).await;
    let registry = SchemaCatalog::new(|key| {
        let more = if key == SchemaKey::Id(2) { "string region = 2;" } else { "" };
        let text = format!(r#"syntax = "proto3"; message K {{ int64 id = 1; {more} }}"#);
        Ok(Some(FoundSchema { id: None, kind: SchemaType::Protobuf, text, dependencies: Vec::new() }))
    });
    let keys: [&[u8]; 3] =
        [b"\0\0\0\0\x01\0\x08\x80\x01", b"\0\0\0\0\x02\0\x08\x80\x01", b"\0\0\0\0\x02\0\x08\x81\x01"];
    world.write_records(0, &keys.map(|key| Record { key: Some(key), value: Some(b"{}"), ..Record::default() })).await;
    let options = ExportOptions { latest_per_key: true, registry: Some(registry), ..typed("{}") };
    let summary = world.export(&options).await.unwrap();
    assert_eq!((summary.records, summary.warnings), (2, Vec::new()));
}

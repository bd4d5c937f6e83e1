//! Tests of column ids, bounds and the snapshots that metadata keeps. Real engines check the bytes in the suite.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryArray, Decimal128Array, Float64Array, Int32Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema as ArrowSchema};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use serde_json::{Value, json};
use siltlog_export::Partitioning;
use siltlog_store::Now;

use super::*;

const MINUTE_MS: i64 = 60_000;
const DAY_MS: i64 = 24 * 60 * MINUTE_MS;

fn column(name: &str, kind: DataType) -> Field {
    Field::new(name, kind, true)
}

fn list(element: DataType) -> DataType {
    DataType::List(column("element", element).into())
}

#[test]
fn a_column_keeps_its_id_until_its_type_changes() {
    let columns = |number: DataType, more: &[Field]| {
        let stop =
            DataType::Struct([&[column("city", DataType::Utf8), column("fee", number.clone())], more].concat().into());
        let key = Field::new("key", DataType::Utf8, false);
        let tags = Field::new_map("tags", "key_value", key, column("value", DataType::Date32), false, true);
        ArrowSchema::new(vec![column("stops", list(stop)), column("sums", list(number)), tags])
    };
    let mut last_id = 0;
    let first = Schema::default().evolve(&columns(DataType::Int64, &[]), &mut last_id);
    assert_eq!((first.evolve(&columns(DataType::Int64, &[]), &mut last_id), last_id), (first.clone(), 9));

    let drifted = columns(DataType::Float64, &[column("zip", DataType::Decimal128(5, 0))]);
    let second = first.evolve(&drifted, &mut last_id);
    assert_eq!(["stops", "sums", "tags"].map(|name| second.id_of(name).unwrap()), [1, 12, 7]);
    assert_eq!(second.columns()[0].1, "list<struct<city: string, fee: double, zip: decimal(5, 0)>>");
    let leaves = parquet::arrow::ArrowSchemaConverter::new().convert(&second.add_ids_to(&drifted)).unwrap();
    let ids = Vec::from_iter(leaves.columns().iter().map(|leaf| leaf.self_type().get_basic_info().id()));
    assert_eq!(ids, [3, 10, 11, 13, 8, 9]);
    assert_eq!(serde_json::from_value::<Schema>(json!(second)).unwrap(), second);
}

/// Returns the metrics of a file with `columns`, in row groups of two rows.
fn metrics_of(columns: Vec<(String, ArrayRef)>) -> Metrics {
    let rows = RecordBatch::try_from_iter(columns).unwrap();
    let schema = Schema::default().evolve(&rows.schema(), &mut 0);
    let with_ids = Arc::new(schema.add_ids_to(&rows.schema()));
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(2)).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), with_ids.clone(), Some(properties)).unwrap();
    writer.write(&RecordBatch::try_new(with_ids, rows.columns().into()).unwrap()).unwrap();
    Metrics::of_data_file(&writer.close().unwrap(), &schema)
}

fn bounds_of(values: impl arrow_array::Array + 'static) -> Option<[Vec<u8>; 2]> {
    metrics_of(vec![("c".into(), Arc::new(values))]).bounds(1)
}

#[test]
fn bounds_hold_for_every_value_or_are_left_out() {
    let pair = |lower: &[u8], upper: &[u8]| Some([lower.to_vec(), upper.to_vec()]);
    assert_eq!(bounds_of(Int32Array::from(vec![None, None, Some(2), Some(-1)])), pair(&[255; 4], &[2, 0, 0, 0]));
    assert_eq!(bounds_of(Int32Array::from(vec![None])), None);
    assert_eq!(bounds_of(Float64Array::from(vec![1.0, f64::NAN])), None);
    for precision in [3, 18, 38] {
        let decimals = Decimal128Array::from(vec![5, 128, -129, -1]).with_precision_and_scale(precision, 1).unwrap();
        assert_eq!(bounds_of(decimals), pair(&[0xff, 0x7f], &[0, 0x80]));
    }
    let long = |last: char| format!("{}{last}{}", "é".repeat(15), "z".repeat(100));
    let cut = |last: char| format!("{}{last}", "é".repeat(15)).into_bytes();
    assert_eq!(bounds_of(StringArray::from(vec![long('a'), long('\u{d7ff}')])), pair(&cut('a'), &cut('\u{e000}')));
    let raised_earlier = format!("{}ê", "é".repeat(14));
    assert_eq!(
        bounds_of(StringArray::from(vec![String::new(), long(char::MAX)])),
        pair(b"", raised_earlier.as_bytes())
    );
    assert_eq!(bounds_of(BinaryArray::from_vec(vec![&[1], &[0x80; 17]])).unwrap()[1][14..], [0x80, 0x81]);
    assert_eq!(bounds_of(BinaryArray::from_vec(vec![&[1], &[0xff; 17]])), None);
}

#[test]
fn a_wide_file_has_metrics_for_its_first_columns_and_for_siltlogs_own() {
    let names = (1..=300).map(|id| format!("c{id}")).chain(["_value".into()]);
    let metrics = metrics_of(names.map(|name| (name, Arc::new(Int32Array::from(vec![Some(1), None])) as _)).collect());
    assert_eq!([100, 101, 301].map(|id| metrics.value_count(id)), [Some(1), None, Some(1)]);
    assert!(metrics.as_bytes().len() < 2000);
}

/// Returns the version after `base`, which has a new snapshot and a column that is named `name`.
fn commit(base: Option<&TableMetadata>, now: Now, retention_ms: i64, name: &str) -> TableMetadata {
    let version = base.map_or(0, |base| base.last_sequence_number) + 1;
    let snapshot = Snapshot {
        snapshot_id: version as i64,
        parent_snapshot_id: None,
        sequence_number: version,
        timestamp_ms: 0,
        manifest_list: String::new(),
        summary: BTreeMap::new(),
        schema_id: 0,
    };
    TableMetadata::next(MetadataUpdate {
        base: base.map(|base| (base, "")),
        version,
        table_uuid: String::new(),
        location: "",
        partitioning: Partitioning::None,
        schema: Schema::default().evolve(&ArrowSchema::new(vec![column(name, DataType::Utf8)]), &mut 0),
        last_column_id: 1,
        properties: BTreeMap::new(),
        snapshot: Some(snapshot),
        now,
        snapshot_retention_ms: retention_ms,
        forgets_snapshots: false,
    })
}

fn at(time_ms: i64) -> Now {
    Now { stamp_ms: time_ms, removal_ms: time_ms }
}

#[test]
fn metadata_stays_small_and_reaches_back_for_the_whole_retention() {
    for (every_ms, retention_ms, most) in [(MINUTE_MS, DAY_MS, 125), (DAY_MS / 4, 365 * DAY_MS, 202)] {
        let mut metadata = commit(None, at(0), retention_ms, "first");
        for now_ms in (1..3000).map(|count| count * every_ms) {
            metadata = commit(Some(&metadata), at(now_ms), retention_ms, "later");
            assert!(metadata.snapshots.len() <= most, "{} snapshots", metadata.snapshots.len());
            let floor_age_ms = now_ms - metadata.snapshots[0].timestamp_ms;
            assert!((retention_ms.min(now_ms)..retention_ms + retention_ms / 20).contains(&floor_age_ms));
        }
        let json: Value = serde_json::from_slice(&metadata.encode()).unwrap();
        let lengths =
            ["schemas", "metadata-log", "snapshot-log", "snapshots"].map(|name| json[name].as_array().unwrap().len());
        assert!(matches!(lengths, [1, 5, 100 | 101, listed] if listed == lengths[2]), "{lengths:?}");
        assert_eq!(TableMetadata::decode(&metadata.encode(), metadata.last_sequence_number), Ok(metadata));
    }
}

#[test]
fn a_wrong_clock_neither_reorders_snapshots_nor_expires_them_early_nor_stops_their_expiry() {
    let times = |metadata: &TableMetadata| Vec::from_iter(metadata.snapshots.iter().map(|at| at.timestamp_ms));
    let first = commit(None, at(DAY_MS), DAY_MS, "c");
    let behind = commit(Some(&first), at(DAY_MS - MINUTE_MS), DAY_MS, "c");
    let ahead = commit(Some(&behind), Now { stamp_ms: 999 * DAY_MS, removal_ms: DAY_MS }, DAY_MS, "c");
    assert_eq!(times(&ahead), [DAY_MS, DAY_MS + 1, 999 * DAY_MS]);
    let right = commit(Some(&ahead), at(2 * DAY_MS), DAY_MS, "c");
    assert_eq!(times(&right), [DAY_MS, DAY_MS + 1, 2 * DAY_MS, 2 * DAY_MS]);
    assert_eq!(times(&commit(Some(&right), at(3 * DAY_MS), DAY_MS, "c")), [2 * DAY_MS, 3 * DAY_MS]);
}

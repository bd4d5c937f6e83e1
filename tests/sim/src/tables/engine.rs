//! Reads a table as a query engine would, by Iceberg's specification and without the product's code.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::{Map, Value};

use super::avro;

/// A row's cells by the names of their columns. Null cells are left out.
pub type Row = BTreeMap<String, Field>;
/// A row of a file, by field id.
type StoredRow = BTreeMap<i64, Field>;

/// The objects of the bucket, and what has been decoded from them.
#[derive(Default)]
pub struct Engine {
    pub objects: BTreeMap<String, Bytes>,
    avro_files: BTreeMap<String, Arc<[Value]>>,
    parquet_files: BTreeMap<String, Arc<[StoredRow]>>,
}

/// A data file or a delete file that is in a snapshot.
struct LiveFile {
    sequence_number: i64,
    /// The `data_file` of its manifest entry.
    entry: Value,
}

/// The field ids that Iceberg gives the columns of a position delete file.
const DELETE_PATH_ID: i64 = 2_147_483_546;
const DELETE_POSITION_ID: i64 = 2_147_483_545;
const DELETED_STATUS: i64 = 2;

pub fn current_snapshot(metadata: &Value) -> &Value {
    find(&metadata["snapshots"], "snapshot-id", &metadata["current-snapshot-id"])
}

fn find<'a>(list: &'a Value, name: &str, value: &Value) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item[name] == *value).unwrap_or_else(|| panic!("no {name} is {value}"))
}

/// The key of the object at a URL.
fn key_of(url: &Value) -> &str {
    let url = url.as_str().unwrap();
    &url[url.find("tables/").expect("every simulated table lies in the store")..]
}

impl Engine {
    /// The keys of all the files that a query of `snapshot` opens. Each of them must exist.
    pub fn files(&mut self, snapshot: &Value) -> BTreeSet<String> {
        let (manifests, live) = (self.avro(&snapshot["manifest-list"]), self.live_files(snapshot));
        let manifests = manifests.iter().map(|manifest| &manifest["manifest_path"]);
        let urls =
            manifests.chain(live.iter().map(|file| &file.entry["file_path"])).chain([&snapshot["manifest-list"]]);
        urls.inspect(|url| _ = self.get(url)).map(|url| key_of(url).to_owned()).collect()
    }

    /// The rows of the current snapshot, under the current schema.
    pub fn rows(&mut self, metadata: &Value) -> Vec<Row> {
        let columns = find(&metadata["schemas"], "schema-id", &metadata["current-schema-id"])["fields"].as_array();
        let transform = &find(&metadata["partition-specs"], "spec-id", &metadata["default-spec-id"])["fields"][0];
        let live = self.live_files(current_snapshot(metadata));
        let (data_files, delete_files): (Vec<_>, Vec<_>) = live.iter().partition(|file| file.entry["content"] == 0);
        let mut rows = Vec::new();
        for LiveFile { sequence_number, entry } in data_files {
            let (mut deleted, url) = (BTreeSet::new(), Field::Str(entry["file_path"].as_str().unwrap().to_owned()));
            for deletes in &delete_files {
                if deletes.sequence_number >= *sequence_number && deletes.entry["partition"] == entry["partition"] {
                    let all = self.parquet(&deletes.entry);
                    let own = all.iter().filter(|delete| delete[&DELETE_PATH_ID] == url);
                    deleted.extend(own.map(|delete| number(&delete[&DELETE_POSITION_ID])));
                }
            }
            for (stored, _) in self.parquet(entry).iter().zip(0..).filter(|(_, position)| !deleted.contains(position)) {
                let row = Row::from_iter(columns.unwrap().iter().filter_map(|column| cell(stored, column, entry)));
                assert_in_partition(&row, transform, entry);
                rows.push(row);
            }
        }
        rows
    }

    fn live_files(&mut self, snapshot: &Value) -> Vec<LiveFile> {
        let mut files = Vec::new();
        for manifest in self.avro(&snapshot["manifest-list"]).iter() {
            for entry in self.avro(&manifest["manifest_path"]).iter().filter(|entry| entry["status"] != DELETED_STATUS)
            {
                let sequence_number = entry["sequence_number"].as_i64().or(manifest["sequence_number"].as_i64());
                let kept = ["content", "file_path", "partition", "record_count", "file_size_in_bytes"];
                let kept = kept.into_iter().chain(["lower_bounds", "upper_bounds"]);
                let entry = Map::from_iter(kept.map(|name| (name.to_owned(), entry["data_file"][name].clone()))).into();
                files.push(LiveFile { sequence_number: sequence_number.unwrap(), entry });
            }
        }
        files
    }

    fn get(&self, url: &Value) -> &Bytes {
        self.objects.get(key_of(url)).unwrap_or_else(|| panic!("a table refers to a file that is missing: {url}"))
    }

    fn avro(&mut self, url: &Value) -> Arc<[Value]> {
        let bytes = self.get(url).clone();
        self.avro_files.entry(key_of(url).to_owned()).or_insert_with(|| avro::records(&bytes).into()).clone()
    }

    fn parquet(&mut self, entry: &Value) -> Arc<[StoredRow]> {
        let (url, bytes) = (&entry["file_path"], self.get(&entry["file_path"]).clone());
        assert_eq!(entry["file_size_in_bytes"], bytes.len(), "a manifest has the wrong size for {url}");
        let rows = self.parquet_files.entry(key_of(url).to_owned()).or_insert_with(|| read_parquet(bytes));
        assert_eq!(entry["record_count"], rows.len(), "a manifest has the wrong number of rows for {url}");
        rows.clone()
    }
}

fn read_parquet(bytes: Bytes) -> Arc<[StoredRow]> {
    let file = SerializedFileReader::new(bytes).unwrap();
    let columns = file.metadata().file_metadata().schema().get_fields().iter().map(|column| column.get_basic_info());
    let ids = Vec::from_iter(columns.map(|column| column.has_id().then(|| i64::from(column.id()))));
    let by_id = |row: parquet::record::Row| {
        let cells = ids.iter().zip(row.into_columns()).filter(|(_, (_, cell))| *cell != Field::Null);
        cells.filter_map(|(id, (_, cell))| Some(((*id)?, cell))).collect()
    };
    file.get_row_iter(None).unwrap().map(|row| by_id(row.unwrap())).collect()
}

/// A row's cell in `column`, with that column's name. It must have the column's type, and lie within its file's bounds.
fn cell(stored: &StoredRow, column: &Value, entry: &Value) -> Option<(String, Field)> {
    let cell = stored.get(&column["id"].as_i64().unwrap())?;
    let kind = match cell {
        Field::Bool(_) => "boolean",
        Field::Int(_) => "int",
        Field::Long(_) => "long",
        Field::Double(_) => "double",
        Field::Str(_) => "string",
        Field::Bytes(_) => "binary",
        Field::TimestampMicros(_) => "timestamptz",
        // No simulated record has headers, or any other list.
        _ => return None,
    };
    assert_eq!(column["type"], kind, "a file has another type than its table for {column}");
    if let Field::Long(value) | Field::TimestampMicros(value) = cell {
        let bound = |name: &str| {
            let pair = entry[name].as_array()?.iter().find(|pair| pair["key"] == column["id"])?;
            Some(i64::from_le_bytes(serde_json::from_value(pair["value"].clone()).unwrap()))
        };
        let bounds = bound("lower_bounds").unwrap_or(i64::MIN)..=bound("upper_bounds").unwrap_or(i64::MAX);
        assert!(bounds.contains(value), "an engine would skip a file that has {value} in {column}");
    }
    Some((column["name"].as_str().unwrap().to_owned(), cell.clone()))
}

fn assert_in_partition(row: &Row, field: &Value, entry: &Value) {
    let span_micros = match field["transform"].as_str() {
        Some("day") => 86_400_000_000,
        Some("hour") => 3_600_000_000,
        _ => return,
    };
    let period = number(&row["_kafka_timestamp"]).div_euclid(span_micros);
    assert_eq!(entry["partition"][field["name"].as_str().unwrap()], period, "a row is in the wrong partition");
}

pub fn number(cell: &Field) -> i64 {
    match cell {
        Field::Int(number) => (*number).into(),
        Field::Long(number) | Field::TimestampMicros(number) => *number,
        other => panic!("{other} is not a whole number"),
    }
}

/// Whether the row holds `value`, by the rules with which `docs/export.md` rebuilds a value from a row.
pub fn holds_value(row: &Row, value: Option<&[u8]>) -> bool {
    let is_tombstone = row.get("_tombstone") == Some(&Field::Bool(true));
    let Some(value) = value.filter(|_| !is_tombstone) else { return is_tombstone == value.is_none() };
    if let Some(Field::Bytes(raw)) = row.get("_value") {
        return raw.data() == value;
    }
    let to_json = |cell: &Field| match cell {
        Field::Bool(flag) => Value::from(*flag),
        Field::Double(number) => Value::from(*number),
        Field::Str(text) => Value::from(text.as_str()),
        other => Value::from(number(other)),
    };
    let fields = row.iter().filter(|(name, _)| !name.starts_with('_'));
    let mut rebuilt = Map::from_iter(fields.map(|(name, cell)| (name.clone(), to_json(cell))));
    let Ok(value) = serde_json::from_slice::<Value>(value) else { return false };
    if let Some(Field::Str(rest)) = row.get("_rest") {
        match serde_json::from_str(rest).unwrap() {
            Value::Object(rest) => rebuilt.extend(rest),
            other => return other == value,
        }
    }
    let is_same = |a: &Value, b: &Value| a == b || (a.is_number() && a.as_f64() == b.as_f64());
    value.as_object().is_some_and(|fields| {
        fields.len() == rebuilt.len() && fields.iter().all(|(name, a)| rebuilt.get(name).is_some_and(|b| is_same(a, b)))
    })
}

//! Manifests: Avro files that list data files, or delete files, with their partitions and metrics.

use serde_json::{Value, json};
use siltlog_export::{Partitioning, Period};

use super::avro::{AvroWriter, list, optional, read_file, record, required};
use super::partition::{PARTITION_FIELD_ID, PartitionSpec, partition_value, period_of};
use super::{Malformed, ManifestFile, Metrics, Schema};

/// One file in a manifest. Its paths are relative to the table's location, which is added only in the stored form.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ManifestEntry {
    pub status: EntryStatus,
    /// The snapshot that added the file or, if the status is `Deleted`, the one that removed it.
    pub snapshot_id: i64,
    /// The sequence number of the snapshot that added the file.
    pub sequence_number: u64,
    pub path: String,
    pub period: Period,
    pub rows: u64,
    pub size_bytes: u64,
    pub metrics: Metrics,
    /// The data file that a delete file applies to. It is `None` in the entry of a data file.
    pub referenced_path: Option<String>,
}

/// What the snapshot that wrote a manifest did with a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum EntryStatus {
    Existing = 0,
    Added = 1,
    Deleted = 2,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ManifestContent {
    Data = 0,
    Deletes = 1,
}

/// Encodes the manifests of one snapshot.
pub(crate) struct ManifestEncoder<'a> {
    pub location: &'a str,
    pub schema: &'a Schema,
    pub schema_id: i32,
    pub partitioning: Partitioning,
    pub snapshot_id: i64,
    pub sequence_number: u64,
}

impl ManifestEntry {
    pub fn is_live(&self) -> bool {
        self.status != EntryStatus::Deleted
    }

    /// About how many bytes the entry takes in a manifest, before compression.
    pub fn weight_bytes(&self) -> usize {
        self.metrics.as_bytes().len() + 2 * self.path.len()
    }
}

impl ManifestEncoder<'_> {
    /// Returns the bytes of the manifest at `path`, and its entry in the manifest list.
    pub fn encode(&self, path: String, content: ManifestContent, entries: &[ManifestEntry]) -> (Vec<u8>, ManifestFile) {
        let mut out = AvroWriter::default();
        entries.iter().for_each(|entry| self.write_entry(&mut out, content, entry));
        let spec = PartitionSpec::new(self.partitioning, self.schema);
        let mut schema = json!(self.schema);
        schema["schema-id"] = self.schema_id.into();
        let properties = [
            ("schema", schema.to_string()),
            ("schema-id", self.schema_id.to_string()),
            ("partition-spec", json!(spec.fields).to_string()),
            ("partition-spec-id", "0".into()),
            ("format-version", "2".into()),
            ("content", if content == ManifestContent::Data { "data" } else { "deletes" }.into()),
        ];
        let bytes = out.into_file(&avro_schema(&spec), entries.len(), &properties);

        let statuses = [EntryStatus::Added, EntryStatus::Existing, EntryStatus::Deleted];
        let with_status = |status| entries.iter().filter(move |entry| entry.status == status);
        let values = || entries.iter().filter_map(|entry| partition_value(self.partitioning, entry.period));
        let live_numbers = entries.iter().filter(|entry| entry.is_live()).map(|entry| entry.sequence_number);
        let file = ManifestFile {
            path,
            size_bytes: bytes.len() as u64,
            content,
            sequence_number: self.sequence_number,
            min_sequence_number: live_numbers.min().unwrap_or(self.sequence_number),
            snapshot_id: self.snapshot_id,
            files: statuses.map(|status| with_status(status).count() as u64),
            rows: statuses.map(|status| with_status(status).map(|entry| entry.rows).sum()),
            partition_bounds: values().min().zip(values().max()).map(Into::into),
        };
        (bytes, file)
    }

    fn write_entry(&self, out: &mut AvroWriter, content: ManifestContent, entry: &ManifestEntry) {
        assert_eq!(
            entry.referenced_path.is_some(),
            content == ManifestContent::Deletes,
            "a file is in the wrong manifest"
        );
        out.long(entry.status as i32);
        out.some().long(entry.snapshot_id);
        out.some().count(entry.sequence_number);
        out.some().count(entry.sequence_number);
        out.long(content as i32);
        out.bytes(format!("{}/{}", self.location, entry.path));
        out.bytes("PARQUET");
        if let Some(value) = partition_value(self.partitioning, entry.period) {
            out.some().long(value);
        }
        out.count(entry.rows);
        out.count(entry.size_bytes);
        out.0.extend_from_slice(entry.metrics.as_bytes());
        out.null();
        out.null();
        match &entry.referenced_path {
            Some(path) => out.some().bytes(format!("{}/{path}", self.location)),
            None => out.null(),
        }
    }
}

/// Decodes a manifest that was written for the table at `location`.
pub(crate) fn decode_manifest(
    file: &[u8],
    location: &str,
    partitioning: Partitioning,
) -> Result<Vec<ManifestEntry>, Malformed> {
    read_file(file, |input| {
        let statuses = [EntryStatus::Existing, EntryStatus::Added, EntryStatus::Deleted];
        let status = *statuses.get(input.number::<usize>()?).ok_or("a file has an unknown status")?;
        let (snapshot_id, sequence_number) = (input.some()?.long()?, input.some()?.number()?);
        let (_file_sequence_number, _content) = (input.some()?.long()?, input.long()?);
        let (path, _format) = (relative_path(input.string()?, location)?, input.string()?);
        let value = if partitioning == Partitioning::None { 0 } else { input.some()?.number()? };
        let (rows, size_bytes, metrics) = (input.number()?, input.number()?, Metrics::read(input)?);
        if input.is_some()? || input.is_some()? {
            return Err("a file has equality ids or a sort order");
        }
        let referenced_path = if input.is_some()? { Some(relative_path(input.string()?, location)?) } else { None };
        let period = period_of(partitioning, value);
        Ok(ManifestEntry {
            status,
            snapshot_id,
            sequence_number,
            path,
            period,
            rows,
            size_bytes,
            metrics,
            referenced_path,
        })
    })
}

pub(super) fn relative_path(url: &str, location: &str) -> Result<String, Malformed> {
    let path = url.strip_prefix(location).and_then(|path| path.strip_prefix('/'));
    path.map(Into::into).ok_or("it names a file outside the table")
}

fn avro_schema(spec: &PartitionSpec) -> Value {
    let kind = match spec.partitioning() {
        Partitioning::Day => json!({"type": "int", "logicalType": "date"}),
        _ => "int".into(),
    };
    let partition = spec.fields.iter().map(|field| optional(PARTITION_FIELD_ID, &field.name, kind.clone()));
    let mut file = vec![
        required(134, "content", "int"),
        required(100, "file_path", "string"),
        required(101, "file_format", "string"),
        required(102, "partition", record("r102", partition.collect())),
        required(103, "record_count", "long"),
        required(104, "file_size_in_bytes", "long"),
    ];
    file.extend(Metrics::avro_fields());
    file.extend([
        optional(135, "equality_ids", list(136, "int")),
        optional(140, "sort_order_id", "int"),
        optional(143, "referenced_data_file", "string"),
    ]);
    let entry = vec![
        required(0, "status", "int"),
        optional(1, "snapshot_id", "long"),
        optional(3, "sequence_number", "long"),
        optional(4, "file_sequence_number", "long"),
        required(2, "data_file", record("r2", file)),
    ];
    record("manifest_entry", entry)
}

//! Manifest lists: the Avro file of each snapshot that names its manifests, and the partitions that each of them covers.

use serde_json::Value;

use super::avro::{AvroReader, AvroWriter, list, optional, read_file, record, required};
use super::manifest::relative_path;
use super::{Malformed, ManifestContent};

/// One manifest in a manifest list.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ManifestFile {
    /// The path from the table's location.
    pub path: String,
    pub size_bytes: u64,
    pub content: ManifestContent,
    /// The sequence number of the snapshot that wrote the manifest.
    pub sequence_number: u64,
    pub min_sequence_number: u64,
    pub snapshot_id: i64,
    /// How many files are added, existing and deleted, in that order.
    pub files: [u64; 3],
    /// How many rows those files have.
    pub rows: [u64; 3],
    /// The least and the greatest partition value, if the table is partitioned.
    pub partition_bounds: Option<[i32; 2]>,
}

pub(crate) fn encode_manifest_list<'a>(
    manifests: impl ExactSizeIterator<Item = &'a ManifestFile>,
    location: &str,
    snapshot_id: i64,
    sequence_number: u64,
) -> Vec<u8> {
    let (mut out, count) = (AvroWriter::default(), manifests.len());
    for manifest in manifests {
        out.bytes(format!("{location}/{}", manifest.path));
        out.count(manifest.size_bytes);
        out.long(0);
        out.long(manifest.content as i32);
        out.count(manifest.sequence_number);
        out.count(manifest.min_sequence_number);
        out.long(manifest.snapshot_id);
        manifest.files.iter().chain(&manifest.rows).for_each(|count| out.count(*count));
        out.some().array(manifest.partition_bounds, |out, bounds| {
            // No partition value is null or NaN. A boolean that is false has the encoding of a zero.
            out.long(0);
            out.some().long(0);
            bounds.iter().for_each(|bound| out.some().bytes(bound.to_le_bytes()));
        });
        out.null();
    }
    let properties = [
        ("snapshot-id", snapshot_id.to_string()),
        ("sequence-number", sequence_number.to_string()),
        ("format-version", "2".into()),
    ];
    out.into_file(&avro_schema(), count, &properties)
}

/// Decodes a manifest list that was written for the table at `location`.
pub(crate) fn decode_manifest_list(file: &[u8], location: &str) -> Result<Vec<ManifestFile>, Malformed> {
    read_file(file, |input| {
        let (path, size_bytes, _spec_id) = (relative_path(input.string()?, location)?, input.number()?, input.long()?);
        let content = if input.long()? == 0 { ManifestContent::Data } else { ManifestContent::Deletes };
        let (sequence_number, min_sequence_number, snapshot_id) = (input.number()?, input.number()?, input.long()?);
        let mut counts = || Ok::<_, Malformed>([input.number()?, input.number()?, input.number()?]);
        let (files, rows, mut partition_bounds) = (counts()?, counts()?, None);
        input.some()?.array(|input| {
            let (_has_null, _has_nan) = (input.long()?, input.some()?.long()?);
            partition_bounds = Some([read_bound(input)?, read_bound(input)?]);
            Ok(())
        })?;
        if input.is_some()? {
            return Err("a manifest is encrypted");
        }
        Ok(ManifestFile {
            path,
            size_bytes,
            content,
            sequence_number,
            min_sequence_number,
            snapshot_id,
            files,
            rows,
            partition_bounds,
        })
    })
}

fn read_bound(input: &mut AvroReader) -> Result<i32, Malformed> {
    input.some()?.bytes()?.try_into().map(i32::from_le_bytes).map_err(|_| "a partition's bound is not an int")
}

fn avro_schema() -> Value {
    let summary = vec![
        required(509, "contains_null", "boolean"),
        optional(518, "contains_nan", "boolean"),
        optional(510, "lower_bound", "bytes"),
        optional(511, "upper_bound", "bytes"),
    ];
    let fields = vec![
        required(500, "manifest_path", "string"),
        required(501, "manifest_length", "long"),
        required(502, "partition_spec_id", "int"),
        required(517, "content", "int"),
        required(515, "sequence_number", "long"),
        required(516, "min_sequence_number", "long"),
        required(503, "added_snapshot_id", "long"),
        required(504, "added_files_count", "int"),
        required(505, "existing_files_count", "int"),
        required(506, "deleted_files_count", "int"),
        required(512, "added_rows_count", "long"),
        required(513, "existing_rows_count", "long"),
        required(514, "deleted_rows_count", "long"),
        optional(507, "partitions", list(508, record("r508", summary))),
        optional(519, "key_metadata", "bytes"),
    ];
    record("manifest_file", fields)
}

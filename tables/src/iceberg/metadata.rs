//! Table metadata: the JSON file of each version, which has the table's schemas, snapshots and properties.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use siltlog_export::Partitioning;
use siltlog_store::Now;

use super::partition::{PARTITION_FIELD_ID, PartitionSpec};
use super::snapshots::{count_expired, thin, unbroken_tail};
use super::{CHECKSUM_KEY, Schema, Snapshot, WRONG_CHECKSUM, checksum};

/// One version of a table. It always has a current snapshot, which may be empty.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct TableMetadata {
    format_version: u32,
    pub table_uuid: String,
    /// The URL that every path in this version begins with.
    pub location: String,
    /// The version's number.
    pub last_sequence_number: u64,
    pub last_updated_ms: i64,
    pub last_column_id: i32,
    current_schema_id: i32,
    /// The schemas that are in use. The current one is last.
    schemas: Vec<NumberedSchema>,
    default_spec_id: i32,
    partition_specs: [PartitionSpec; 1],
    last_partition_id: i32,
    default_sort_order_id: i32,
    sort_orders: Value,
    pub properties: BTreeMap<String, String>,
    pub current_snapshot_id: i64,
    refs: Value,
    /// The snapshots that are kept, from the floor to the current one.
    pub snapshots: Vec<Snapshot>,
    /// In the JSON, the snapshots from before the last gap are here and not in `snapshots`. An engine that was asked for
    /// a time in a gap would otherwise quietly answer with an earlier snapshot.
    #[serde(rename = "siltlog-earlier-snapshots", default, skip_serializing_if = "Vec::is_empty")]
    unlisted_snapshots: Vec<Snapshot>,
    snapshot_log: Vec<SnapshotLogEntry>,
    metadata_log: Vec<MetadataLogEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct NumberedSchema {
    schema_id: i32,
    #[serde(flatten)]
    schema: Schema,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct SnapshotLogEntry {
    snapshot_id: i64,
    timestamp_ms: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct MetadataLogEntry {
    metadata_file: String,
    timestamp_ms: i64,
}

/// What the next version of a table is made from.
pub(crate) struct MetadataUpdate<'a> {
    /// The version before it and that version's URL, unless the table starts afresh.
    pub base: Option<(&'a TableMetadata, &'a str)>,
    pub version: u64,
    pub table_uuid: String,
    pub location: &'a str,
    pub partitioning: Partitioning,
    pub schema: Schema,
    pub last_column_id: i32,
    pub properties: BTreeMap<String, String>,
    /// The new snapshot. Its parent, time and schema are filled in.
    pub snapshot: Option<Snapshot>,
    pub now: Now,
    pub snapshot_retention_ms: i64,
    pub forgets_snapshots: bool,
}

/// Why a metadata file cannot be used.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum MetadataError {
    Malformed(String),
    /// It has a later format than this program's.
    Newer,
    /// Another program wrote it.
    Foreign,
}

/// The number of the layout and protocol that Siltlog adds to Iceberg's.
const FORMAT: u32 = 1;
const FORMAT_KEY: &str = "siltlog.format";
/// Another program's commit copies the properties, so there this one differs from the number in the file's name.
const VERSION_KEY: &str = "siltlog.version";
const BLANK_CHECKSUM: &str = "00000000";
const METADATA_LOG_LENGTH: usize = 5;
/// A stored time this far ahead is taken to come from a wrong clock. Left alone, it would hold back every later
/// snapshot's time, and so stop their expiry.
const MAX_AHEAD_MS: i64 = 3_600_000;

impl TableMetadata {
    pub(crate) fn next(update: MetadataUpdate) -> Self {
        let MetadataUpdate { base, version, now, mut properties, .. } = update;
        let (mut snapshots, mut schemas, mut metadata_log) = (Vec::new(), Vec::new(), Vec::new());
        let mut time_ms = now.stamp_ms;
        if let Some((base, url)) = base {
            (snapshots, schemas, metadata_log) =
                (base.snapshots.clone(), base.schemas.clone(), base.metadata_log.clone());
            metadata_log.push(MetadataLogEntry { metadata_file: url.into(), timestamp_ms: base.last_updated_ms });
            if base.last_updated_ms <= now.stamp_ms.saturating_add(MAX_AHEAD_MS) {
                time_ms = time_ms.max(base.last_updated_ms + 1);
            }
            let logged = metadata_log.iter_mut().map(|entry| &mut entry.timestamp_ms);
            for stored_ms in snapshots.iter_mut().map(|snapshot| &mut snapshot.timestamp_ms).chain(logged) {
                *stored_ms = time_ms.min(*stored_ms);
            }
        }

        let schema_id = Self::schema_id_after(base.map(|(base, _)| base), &update.schema);
        let spec = PartitionSpec::new(update.partitioning, &update.schema);
        schemas.retain(|earlier: &NumberedSchema| earlier.schema_id != schema_id);
        schemas.push(NumberedSchema { schema_id, schema: update.schema });
        if let Some(snapshot) = update.snapshot {
            let parent_snapshot_id = snapshots.last().map(|parent: &Snapshot| parent.snapshot_id);
            snapshots.push(Snapshot { parent_snapshot_id, timestamp_ms: time_ms, schema_id, ..snapshot });
        }
        let current_snapshot_id = snapshots.last().expect("a table's first version has a snapshot").snapshot_id;
        let expired = match update.forgets_snapshots {
            true => snapshots.len() - 1,
            false => count_expired(&snapshots, now.removal_ms, update.snapshot_retention_ms),
        };
        snapshots.drain(..expired);
        thin(&mut snapshots, update.snapshot_retention_ms);
        schemas.retain(|kept| kept.schema_id == schema_id || snapshots.iter().any(|at| at.schema_id == kept.schema_id));
        // The files of versions below the floor may be deleted at any time.
        let logged = METADATA_LOG_LENGTH.min((version - snapshots[0].sequence_number) as usize);
        metadata_log.drain(..metadata_log.len().saturating_sub(logged));

        let own = [
            (FORMAT_KEY, FORMAT.to_string()),
            (VERSION_KEY, version.to_string()),
            // This makes Spark refuse to expire snapshots, remove orphans or purge the table.
            ("gc.enabled", "false".into()),
        ];
        properties.extend(own.map(|(name, value)| (name.to_owned(), value)));
        properties.remove(CHECKSUM_KEY);
        let log_entry = |at: &Snapshot| SnapshotLogEntry { snapshot_id: at.snapshot_id, timestamp_ms: at.timestamp_ms };
        Self {
            format_version: 2,
            table_uuid: update.table_uuid,
            location: update.location.into(),
            last_sequence_number: version,
            last_updated_ms: time_ms,
            last_column_id: update.last_column_id.max(base.map_or(0, |(base, _)| base.last_column_id)),
            current_schema_id: schema_id,
            schemas,
            default_spec_id: 0,
            last_partition_id: PARTITION_FIELD_ID - i32::from(spec.fields.is_empty()),
            partition_specs: [spec],
            default_sort_order_id: 0,
            sort_orders: json!([{"order-id": 0, "fields": []}]),
            properties,
            current_snapshot_id,
            refs: json!({"main": {"snapshot-id": current_snapshot_id, "type": "branch"}}),
            snapshot_log: unbroken_tail(&snapshots).iter().map(log_entry).collect(),
            snapshots,
            unlisted_snapshots: Vec::new(),
            metadata_log,
        }
    }

    /// Returns the id that `schema` has in the version after `base`.
    pub(crate) fn schema_id_after(base: Option<&Self>, schema: &Schema) -> i32 {
        base.map_or(0, |base| base.current_schema_id + i32::from(base.schema() != schema))
    }

    pub fn schema(&self) -> &Schema {
        &self.schemas.last().expect("a table has a schema").schema
    }

    pub fn partitioning(&self) -> Partitioning {
        self.partition_specs[0].partitioning()
    }

    pub fn current_snapshot(&self) -> &Snapshot {
        self.snapshots.last().expect("a table has a snapshot")
    }

    /// How many snapshots engines can travel back to.
    pub fn listed_count(&self) -> usize {
        unbroken_tail(&self.snapshots).len()
    }

    pub(crate) fn has_expired_snapshots(&self, removal_ms: i64, retention_ms: i64) -> bool {
        count_expired(&self.snapshots, removal_ms, retention_ms) > 0
    }

    /// Returns the JSON. One of its properties is the checksum that it has while that property is all zeros.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut blank = self.clone();
        blank.unlisted_snapshots = blank.snapshots.drain(..self.snapshots.len() - self.listed_count()).collect();
        blank.properties.insert(CHECKSUM_KEY.into(), BLANK_CHECKSUM.into());
        let mut json = serde_json::to_vec(&blank).expect("metadata is plain data");
        let (at, sum) = (find_checksum(&json).expect("it was just added"), checksum([&json[..]]));
        json[at..at + sum.len()].copy_from_slice(sum.as_bytes());
        json
    }

    /// Decodes the file that has the number `version` in its name.
    pub(crate) fn decode(json: &[u8], version: u64) -> Result<Self, MetadataError> {
        #[derive(Deserialize)]
        struct AnyMetadata {
            #[serde(default)]
            properties: BTreeMap<String, String>,
        }
        let malformed = |error: serde_json::Error| MetadataError::Malformed(error.to_string());
        let AnyMetadata { properties } = serde_json::from_slice(json).map_err(malformed)?;
        let number = |name| properties.get(name).and_then(|text| text.parse::<u64>().ok());
        if number(FORMAT_KEY) > Some(FORMAT.into()) {
            return Err(MetadataError::Newer);
        }
        if number(VERSION_KEY) != Some(version) {
            return Err(MetadataError::Foreign);
        }
        let is_intact = find_checksum(json).is_some_and(|at| {
            json[at..].split_at_checked(BLANK_CHECKSUM.len()).is_some_and(|(stored, after)| {
                checksum([&json[..at], BLANK_CHECKSUM.as_bytes(), after]).as_bytes() == stored
            })
        });
        if !is_intact {
            return Err(MetadataError::Malformed(WRONG_CHECKSUM.into()));
        }
        let mut metadata: Self = serde_json::from_slice(json).map_err(malformed)?;
        metadata.properties.remove(CHECKSUM_KEY);
        metadata.snapshots.splice(..0, std::mem::take(&mut metadata.unlisted_snapshots));
        match metadata.snapshots.is_empty() || metadata.schemas.is_empty() {
            true => Err(MetadataError::Malformed("it has no snapshot or no schema".into())),
            false => Ok(metadata),
        }
    }
}

/// Returns where the checksum's digits begin. No name or value can contain the pattern, since its quotes are escaped.
fn find_checksum(json: &[u8]) -> Option<usize> {
    let pattern = format!("\"{CHECKSUM_KEY}\":\"");
    memchr::memmem::find(json, pattern.as_bytes()).map(|at| at + pattern.len())
}

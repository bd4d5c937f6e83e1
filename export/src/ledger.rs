//! The ledger: the record that each run commits at the destination, which says what has been exported and how.
//!
//! It is a released stored format. The serialized names of these types, and of the types in them, must never change.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use serde::{Deserialize, Serialize};
use siltlog_metadata::Offset;

use crate::coverage::{Area, Coverage};
use crate::erasure::ErasureMark;
use crate::history::LogHistory;
use crate::table::{
    DeclaredTypes, Field, FieldStats, PinCheck, Pins, TableEncoder, TableLayout, ValueMode, metadata_value,
};
use crate::{ExportError, LatestOrder};

/// One committed run, together with the state of the whole export after it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub format: u32,
    /// The run's number, counted from 1.
    pub run: u64,
    /// The id of the attempt that committed this run, by which a process tells its own ledger from a competitor's.
    pub attempt: String,
    pub origin: ExportOrigin,
    pub contents: TableContents,
    #[serde(default)]
    pub history: LogHistory,
    /// The keys of the run's files.
    pub files: Vec<String>,
    /// The keys of the earlier files that must be rewritten to have this run's columns.
    #[serde(default)]
    pub rewrites: Vec<String>,
    /// The keys of the earlier files from which rows of erased records must be removed.
    #[serde(default)]
    pub erasures: Vec<String>,
    /// Whether this run's files replace those of all earlier runs.
    pub is_replacement: bool,
    /// Whether the run's files are all in place. Until then, some may still be under their staged names.
    pub is_published: bool,
}

/// What every run on a destination must have in common.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExportOrigin {
    /// The store of the last run. A restored store has another id, and the same ids for its topics.
    pub cluster: String,
    pub topic_id: String,
    /// The topic's name, which is used only in messages, since a topic can be restored under another name.
    pub topic: String,
    pub latest_per_key: bool,
    /// The partition of a table of latest values that covers only one. It is `None` for other exports, which may add
    /// one partition after another.
    pub partition: Option<u32>,
    pub values: ValueMode,
    #[serde(default)]
    pub layout: TableLayout,
}

/// What the destination holds after a run. The next run plans from it.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TableContents {
    /// What has been exported, by partition. It is empty until a run has completed.
    pub exported: Vec<Coverage>,
    /// One anchor for each relative `--from` that has been given.
    pub anchors: Vec<FromAnchor>,
    /// The table's columns, or `None` until it has a file.
    pub fields: Option<Vec<Field>>,
    /// A digest of the data files' names and sizes, if they all have those columns. It reveals a file that was moved
    /// away during a rewrite and has been put back since.
    pub listing_digest: Option<u64>,
    /// The statistics of all the records that have been exported. An export that began in format 1 has none until its
    /// files are read.
    #[serde(rename = "survey")]
    pub field_stats: Option<FieldStats>,
    /// The types that the schemas of those records declare.
    pub declared: DeclaredTypes,
    /// The pins of all runs so far.
    pub pins: Pins,
    /// How well the pins of the last `--schema` have fitted.
    pub pin_check: PinCheck,
    /// What made a record the latest, in a table of latest values.
    pub order: LatestOrder,
    /// By partition, the records that a table of latest values was made from.
    pub sources: Vec<Area>,
    /// For each partition that has a row in that table, the lowest offset of one.
    pub first_rows: BTreeMap<u32, Offset>,
    /// Some row of that table has a large value from an event of another key, which the row had before.
    pub has_moved_values: bool,
    /// That table must be made afresh, since its columns or values may come from records that have been erased.
    pub is_outdated: bool,
    /// The last erasure that has been applied.
    pub erased: ErasureMark,
    /// A digest of the data files' names and sizes, once the topic has had an erasure. It reveals a file that the
    /// erasure missed because it had been moved away.
    pub erased_listing: Option<u64>,
}

/// What a relative `--from` stood for when it was first given. If each run worked it out afresh, records that arrived
/// between two runs could fall before it and never be exported.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FromAnchor {
    Ago { span: Duration, time_ms: i64 },
    End { offsets: Vec<Offset> },
}

/// The ledger format that this binary writes. A ledger with a higher one is refused.
pub(crate) const LEDGER_FORMAT: u32 = 2;
const LEDGER_KEY: &str = "siltlog.ledger";

impl Ledger {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a ledger is plain data")
    }

    /// Wraps the ledger in a Parquet file with the table's columns and no rows, so that an engine which reads it as
    /// data gets the same answers.
    pub fn to_parquet(&self) -> Result<Bytes, ExportError> {
        let encoder =
            TableEncoder::new(self.origin.values, self.contents.fields().to_vec(), &self.origin.layout.prefix)?;
        let mut file = encoder.begin_file(Vec::new())?;
        file.append_key_value_metadata(KeyValue::new(LEDGER_KEY.into(), self.to_json()));
        Ok(file.into_inner()?.into())
    }

    /// Returns the ledger's JSON from the footer of a file that [`Self::to_parquet`] wrote.
    pub fn json_in(metadata: &ParquetMetaData) -> &[u8] {
        metadata_value(metadata, LEDGER_KEY).unwrap_or_default().as_bytes()
    }
}

impl TableContents {
    pub fn fields(&self) -> &[Field] {
        self.fields.as_deref().unwrap_or_default()
    }
}

impl ExportOrigin {
    /// Describes this export if an export of `requested` cannot add to it, and returns `None` if it can.
    pub fn conflict_with(&self, requested: &Self) -> Option<String> {
        let Self { topic, values, .. } = self;
        Some(if self.topic_id != requested.topic_id && self.cluster != requested.cluster {
            format!("an export of topic {topic:?} in another store")
        } else if self.topic_id != requested.topic_id && *topic == requested.topic {
            format!("an export of an earlier topic that was also named {topic:?}")
        } else if self.topic_id != requested.topic_id {
            format!("an export of topic {topic:?}")
        } else if self.latest_per_key != requested.latest_per_key {
            format!("an export made {} --latest-per-key", if self.latest_per_key { "with" } else { "without" })
        } else if self.partition != requested.partition {
            let which = self.partition.map_or("all partitions".into(), |index| format!("partition {index} alone"));
            format!("a table of the latest values in {which}")
        } else if *values != requested.values {
            format!("an export made with --values {values}")
        } else if self.layout.partitioning != requested.layout.partitioning {
            format!("an export made with --partition-by {}", self.layout.partitioning)
        } else if self.layout.prefix != requested.layout.prefix {
            format!("an export made with --prefix {:?}", self.layout.prefix.to_string())
        } else {
            return None;
        })
    }
}

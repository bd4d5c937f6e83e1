//! What a destination says of itself after each run.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use serde::{Deserialize, Serialize};

use crate::coverage::{Area, Coverage};
use crate::history::History;
use crate::table::{Encoder, Field, Layout, PinCheck, Pins, Survey, Values, metadata_value};
use crate::{ExportError, Order};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub format: u32,
    pub run: u64,
    /// Tells the process that made this run from others that tried to.
    pub attempt: String,
    pub origin: Origin,
    pub contents: Contents,
    #[serde(default)]
    pub history: History,
    /// The keys of the run's files.
    pub files: Vec<String>,
    /// The keys of the earlier files that are to be given its columns.
    #[serde(default)]
    pub rewrites: Vec<String>,
    /// Whether its files take the place of all earlier runs' files.
    pub is_replacement: bool,
    /// Until then, its files may still be under their staged names.
    pub is_published: bool,
}

/// What every run on a destination must have in common.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub cluster: String,
    pub topic_id: String,
    /// For messages. A topic can be restored under another name.
    pub topic: String,
    pub latest_per_key: bool,
    /// If a table of latest values is of one partition. Other exports may add one partition after another.
    pub partition: Option<u32>,
    pub values: Values,
    #[serde(default)]
    pub layout: Layout,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Contents {
    /// By partition. Empty until a run has come to its end.
    pub exported: Vec<Coverage>,
    /// One for each such `--from` that has been given.
    pub anchors: Vec<Anchor>,
    /// `None` until there is a file.
    pub fields: Option<Vec<Field>>,
    /// Of the data files' names and sizes, if they all have those columns. It shows a file that has been put back since.
    pub listing_digest: Option<u64>,
    /// Of all the records that have been exported. An export that began in format 1 has none until its files are read.
    pub survey: Option<Survey>,
    /// Those of all runs so far.
    pub pins: Pins,
    pub pin_check: PinCheck,
    /// What made a record the latest, in a table of latest values.
    pub order: Order,
    /// By partition, the records that a table of latest values was made from.
    pub sources: Vec<Area>,
    /// For each partition that has a row in that table, the lowest offset of one.
    pub first_rows: BTreeMap<u32, i64>,
}

/// What a `--from` that depends on the moment stood for when it was first given. Were it worked out afresh, records
/// that came between two runs could fall before it, and never be exported.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Anchor {
    Ago { span: Duration, time_ms: i64 },
    End { offsets: Vec<i64> },
}

pub(crate) const FORMAT: u32 = 2;
const LEDGER_KEY: &str = "siltlog.ledger";

impl Ledger {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a ledger is plain data")
    }

    /// A file with the table's columns and no rows, so that an engine which reads it as data gets the same answers.
    pub fn to_parquet(&self) -> Result<Bytes, ExportError> {
        let encoder = Encoder::new(self.origin.values, self.contents.fields().to_vec(), &self.origin.layout.prefix)?;
        let mut file = encoder.begin_file(Vec::new())?;
        file.append_key_value_metadata(KeyValue::new(LEDGER_KEY.into(), self.to_json()));
        Ok(file.into_inner()?.into())
    }

    /// The other way from [`Self::to_parquet`].
    pub fn json_in(metadata: &ParquetMetaData) -> &[u8] {
        metadata_value(metadata, LEDGER_KEY).unwrap_or_default().as_bytes()
    }
}

impl Contents {
    pub fn fields(&self) -> &[Field] {
        self.fields.as_deref().unwrap_or_default()
    }
}

impl Origin {
    /// Why an export of `wanted` cannot add to this one.
    pub fn conflict_with(&self, wanted: &Self) -> Option<String> {
        let Self { topic, values, .. } = self;
        Some(if self.cluster != wanted.cluster {
            format!("an export of topic {topic:?} in another store")
        } else if self.topic_id != wanted.topic_id && *topic == wanted.topic {
            format!("an export of an earlier topic that was also named {topic:?}")
        } else if self.topic_id != wanted.topic_id {
            format!("an export of topic {topic:?}")
        } else if self.latest_per_key != wanted.latest_per_key {
            format!("an export made {} --latest-per-key", if self.latest_per_key { "with" } else { "without" })
        } else if self.partition != wanted.partition {
            let which = self.partition.map_or("all partitions".into(), |index| format!("partition {index} alone"));
            format!("a table of the latest values in {which}")
        } else if *values != wanted.values {
            format!("an export made with --values {values}")
        } else if self.layout.partitioning != wanted.layout.partitioning {
            format!("an export made with --partition-by {}", self.layout.partitioning)
        } else if self.layout.prefix != wanted.layout.prefix {
            format!("an export made with --prefix {:?}", self.layout.prefix.to_string())
        } else {
            return None;
        })
    }
}

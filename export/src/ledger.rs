//! What a destination says of itself after each run.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::coverage::{Area, Coverage};
use crate::table::{Field, Values};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub format: u32,
    pub run: u64,
    /// Tells the process that made this run from others that tried to.
    pub attempt: String,
    pub origin: Origin,
    pub contents: Contents,
    /// The keys of the run's files.
    pub files: Vec<String>,
    /// Whether they take the place of all earlier runs' files.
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
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contents {
    /// By partition. Empty until a run has come to its end.
    pub exported: Vec<Coverage>,
    /// One for each such `--from` that has been given.
    pub anchors: Vec<Anchor>,
    /// `None` until there is a file.
    pub fields: Option<Vec<Field>>,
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

pub(crate) const FORMAT: u32 = 1;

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
        } else {
            return None;
        })
    }
}

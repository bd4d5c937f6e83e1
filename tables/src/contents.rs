//! What a table remembers beside its files: how far it has read, and what it has learned from the records.

use serde::{Deserialize, Serialize};
use siltlog_export::erasure::ErasureMark;
use siltlog_export::history::LogHistory;
use siltlog_metadata::Offset;
use siltlog_metadata::tables::TableProgress;

use crate::columns::TableColumns;
use crate::identity::parse_property;
use crate::upsert::UpsertContents;
use crate::{StoredMetadata, TableError};

/// It is stored in a property of each metadata version, and so lands together with the rows. The serialized names of
/// this type, and of the types in it, must never change.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableContents {
    /// The first offset that has not been read, by partition.
    pub offsets: Vec<Offset>,
    /// Where each partition started when the table began.
    pub first_offsets: Vec<Offset>,
    /// How many offsets were trimmed before they had been read.
    pub missed_offsets: u64,
    pub history: LogHistory,
    pub columns: TableColumns,
    pub upsert: UpsertContents,
    /// The last version that added records. The periods that it wrote to are likely to get more.
    pub last_ingest_version: u64,
    pub totals: TableTotals,
    /// The last erasure that the current snapshot has applied. Earlier snapshots' files may not have been swept yet.
    #[serde(default)]
    pub erased: ErasureMark,
}

/// The sums over a version's files, which spare a report from reading its manifests.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableTotals {
    pub committed_ms: i64,
    pub rows: u64,
    pub data_files: u64,
    pub delete_files: u64,
    pub bytes: u64,
    pub raw_records: u64,
}

pub(crate) const CONTENTS_PROPERTY: &str = "siltlog.contents";

impl TableContents {
    pub fn of(stored: &StoredMetadata) -> Result<Self, TableError> {
        parse_property(stored, CONTENTS_PROPERTY)
    }

    pub fn next_offset(&self, partition: u32) -> Offset {
        self.offsets.get(partition as usize).copied().unwrap_or(Offset::ZERO)
    }

    /// What the log's state is told about the metadata file `version`, which has these contents.
    pub fn progress(&self, version: u64, erased_through: u64) -> TableProgress {
        let TableTotals { committed_ms, rows, data_files, delete_files, bytes, raw_records } = self.totals;
        let (offsets, missed_offsets) = (self.offsets.iter().map(|offset| offset.0).collect(), self.missed_offsets);
        TableProgress {
            version,
            offsets,
            committed_ms,
            rows,
            data_files,
            delete_files,
            bytes,
            raw_records,
            missed_offsets,
            erased_through,
        }
    }

    /// What someone who queries the table should know about its rows.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.columns.warnings();
        if self.missed_offsets > 0 {
            warnings.push(format!("{} offsets were trimmed before the table had read them", self.missed_offsets));
        }
        if self.totals.raw_records > 0 {
            let example = self.columns.undecoded_example.iter();
            warnings
                .extend(example.map(|example| format!("a value could not be decoded, and is in _value: {example}")));
        }
        warnings.extend(self.upsert.warnings());
        warnings
    }
}

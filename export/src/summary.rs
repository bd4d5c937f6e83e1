//! What a run reports to its caller.

use serde::Serialize;

use crate::table::{RestCounts, RowCounts};
use crate::write::WrittenFiles;
use crate::{Gap, LatestOrder};

/// What a run did. The field names are those of the `--json` output, so they must not change.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct ExportSummary {
    pub records: u64,
    pub files: u64,
    pub bytes: u64,
    /// How many columns hold JSON fields, counting each field of a struct.
    pub columns: u64,
    /// Whether the columns were kept as they were, whatever fields the new records had.
    pub kept_columns: bool,
    /// Whether the files took the place of an earlier table of latest values.
    pub replaced: bool,
    /// How many earlier files were given the new columns, or in a dry run would be.
    pub rewritten_files: u64,
    /// The size of those files before they were rewritten.
    pub rewritten_bytes: u64,
    /// How many rows of erased records were removed from earlier files, or in a dry run would be.
    pub erased_rows: u64,
    /// How many files had those rows.
    pub erased_files: u64,
    /// How many records have their value in `_value`.
    pub raw_records: u64,
    /// How many records in new and rewritten files have a value that is neither null nor something that could be
    /// split into columns.
    pub records_without_columns: u64,
    /// How many of those values name a schema, but could not be decoded with it.
    pub undecoded_records: u64,
    /// Where one of them is, and why it was not decoded.
    #[serde(skip)]
    pub undecoded_example: Option<String>,
    /// How many records were left out of a table of latest values because they have no key.
    pub keyless_records: u64,
    /// In a table of latest values, the keys whose highest offset and latest timestamp belong to different records.
    pub keys_out_of_order: u64,
    /// The order that chose the latest record of those keys.
    #[serde(skip)]
    pub order: LatestOrder,
    /// The fields with values that fit no column, in new and rewritten files. The most common come first.
    pub rest: Vec<RestField>,
    pub gaps: Vec<Gap>,
    /// How many files of an interrupted run this run put in place. The other counts leave them out.
    pub finished_files: u64,
    /// How much was written to temporary files while rows waited for the rest of their period.
    pub spilled_bytes: u64,
    /// Warnings about anything that the counts do not show.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// A field with values that are only in `_rest`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct RestField {
    pub field: String,
    pub values: u64,
}

/// A rewrite of earlier files that is about to begin.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RewriteNotice {
    pub files: u64,
    pub bytes: u64,
    pub cause: RewriteCause,
}

/// Why earlier files are rewritten.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RewriteCause {
    /// The columns change, as these phrases describe. If there are none, some files are behind the table's current
    /// columns.
    Columns(Vec<String>),
    /// An earlier run began the rewrite and was interrupted.
    Unfinished,
    /// The files have this many rows of records that have been erased.
    Erasure { rows: u64 },
}

impl ExportSummary {
    /// Records the run's new files, and returns their keys.
    pub(crate) fn record_written(&mut self, written: WrittenFiles) -> Vec<String> {
        let WrittenFiles { files, size_bytes, spilled_bytes, counts } = written;
        (self.records, self.files, self.bytes) = (counts.rows, files.len() as u64, size_bytes);
        (self.raw_records, self.spilled_bytes) = (counts.raw, spilled_bytes);
        self.add_counts(counts);
        files
    }

    pub(crate) fn record_rewritten(&mut self, size_bytes: u64, counts: RowCounts) {
        self.rewritten_files += 1;
        self.rewritten_bytes += size_bytes;
        self.add_counts(counts);
    }

    pub(crate) fn record_erased(&mut self, rows: u64) {
        self.erased_files += 1;
        self.erased_rows += rows;
    }

    /// Records a rewrite that a dry run has found but does not perform.
    pub(crate) fn record_dry_run(&mut self, rewrite: &RewriteNotice) {
        (self.rewritten_files, self.rewritten_bytes) = (rewrite.files, rewrite.bytes);
    }

    fn add_counts(&mut self, counts: RowCounts) {
        self.records_without_columns += counts.columnless;
        self.undecoded_records += counts.undecoded;
        self.undecoded_example = self.undecoded_example.take().or(counts.undecoded_example);
        let mut rest_counts = RestCounts(self.rest.drain(..).map(|rest| (rest.field, rest.values)).collect());
        rest_counts.merge(counts.rest_counts);
        self.rest = rest_counts.0.into_iter().map(|(field, values)| RestField { field, values }).collect();
        self.rest.sort_by_key(|rest| std::cmp::Reverse(rest.values));
    }
}

impl RewriteNotice {
    /// Sums up `files`, which are keys with their sizes.
    pub(crate) fn new(files: &[(String, u64)], cause: RewriteCause) -> Self {
        Self { files: files.len() as u64, bytes: files.iter().map(|(_, bytes)| bytes).sum(), cause }
    }
}

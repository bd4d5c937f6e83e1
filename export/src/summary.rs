use serde::Serialize;

use crate::table::{Counts, Leftovers};
use crate::write::Written;
use crate::{Gap, Order};

/// What a run did. The field names are part of the product's interface.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub records: u64,
    pub files: u64,
    pub bytes: u64,
    /// For JSON fields, counting each field of a struct.
    pub columns: u64,
    /// Whether they were taken as an earlier run left them, whatever fields there were.
    pub kept_columns: bool,
    /// Whether the files took the place of an earlier table of latest values.
    pub replaced: bool,
    /// Earlier files that were given the new columns, or in a dry run would be.
    pub rewritten_files: u64,
    /// Their size before that.
    pub rewritten_bytes: u64,
    /// Those whose value is in `_value`.
    pub raw_records: u64,
    /// Those, in new and rewritten files, whose value is neither null nor a JSON object that could be taken apart.
    pub records_without_columns: u64,
    /// Left out of a table of latest values.
    pub keyless_records: u64,
    /// In a table of latest values, the keys whose highest offset and latest timestamp belong to different records.
    pub keys_out_of_order: u64,
    /// The one that chose between those.
    #[serde(skip)]
    pub order: Order,
    /// In new and rewritten files. The most common come first.
    pub rest: Vec<Leftover>,
    pub gaps: Vec<Gap>,
    /// An interrupted run's files that this one put in place. The other counts leave them out.
    pub finished_files: u64,
    /// Written to temporary files while rows waited for the rest of their period.
    pub spilled_bytes: u64,
    /// What the counts do not show.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// A field with values that are only in `_rest`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Leftover {
    pub field: String,
    pub values: u64,
}

/// A rewrite of earlier files that is about to begin.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rewrite {
    pub files: u64,
    pub bytes: u64,
    pub cause: Cause,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    /// How the columns change, in words. With none, some files have fallen behind the others.
    Columns(Vec<String>),
    /// An earlier run has begun it.
    Unfinished,
}

impl Summary {
    pub(crate) fn note(&mut self, written: Written) -> Vec<String> {
        let Written { files, size_bytes, spilled_bytes, counts } = written;
        (self.records, self.files, self.bytes) = (counts.rows, files.len() as u64, size_bytes);
        (self.raw_records, self.spilled_bytes) = (counts.raw, spilled_bytes);
        self.note_counts(counts);
        files
    }

    pub(crate) fn note_rewritten(&mut self, size_bytes: u64, counts: Counts) {
        self.rewritten_files += 1;
        self.rewritten_bytes += size_bytes;
        self.note_counts(counts);
    }

    /// For a dry run. `files` come with their sizes.
    pub(crate) fn note_due(&mut self, files: &[(String, u64)]) {
        (self.rewritten_files, self.rewritten_bytes) = (files.len() as u64, files.iter().map(|(_, size)| size).sum());
    }

    fn note_counts(&mut self, counts: Counts) {
        self.records_without_columns += counts.columnless;
        let mut leftovers = Leftovers(self.rest.drain(..).map(|one| (one.field, one.values)).collect());
        leftovers.merge(counts.leftovers);
        self.rest = leftovers.0.into_iter().map(|(field, values)| Leftover { field, values }).collect();
        self.rest.sort_by_key(|leftover| std::cmp::Reverse(leftover.values));
    }
}

impl Rewrite {
    /// `files` come with their sizes.
    pub(crate) fn new(files: &[(String, u64)], cause: Cause) -> Self {
        Self { files: files.len() as u64, bytes: files.iter().map(|(_, bytes)| bytes).sum(), cause }
    }
}

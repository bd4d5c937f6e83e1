use serde::Serialize;

use crate::Gap;
use crate::write::Written;

/// What a run did. The field names are part of the product's interface.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
pub struct Summary {
    pub records: u64,
    pub files: u64,
    pub bytes: u64,
    /// For JSON fields, counting each field of a struct.
    pub columns: u64,
    /// Whether they were taken as an earlier run left them, without looking for new fields.
    pub kept_columns: bool,
    /// Whether the files took the place of an earlier table of latest values.
    pub replaced: bool,
    /// Those whose value is in `_value`.
    pub raw_records: u64,
    /// Left out of a table of latest values.
    pub keyless_records: u64,
    /// The most common first.
    pub rest: Vec<Leftover>,
    pub gaps: Vec<Gap>,
    /// An interrupted run's files that this one put in place. The other counts leave them out.
    pub finished_files: u64,
    /// Written to temporary files while rows waited for the rest of their date.
    pub spilled_bytes: u64,
}

/// A field with values that are only in `_rest`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Leftover {
    pub field: String,
    pub values: u64,
}

impl Summary {
    pub(crate) fn note(&mut self, written: &Written) {
        (self.records, self.files, self.bytes) = (written.row_count, written.files.len() as u64, written.size_bytes);
        (self.raw_records, self.spilled_bytes) = (written.raw_count, written.spilled_bytes);
        self.rest =
            written.leftovers.0.iter().map(|(field, &values)| Leftover { field: field.clone(), values }).collect();
        self.rest.sort_by_key(|leftover| std::cmp::Reverse(leftover.values));
    }
}

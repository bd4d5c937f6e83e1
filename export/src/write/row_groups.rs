//! Cuts a stream of rows into row groups that fit in memory.

use super::TableWriter;
use crate::ExportError;
use crate::table::{EncodedRowGroup, Row, RowGroupBuilder};

/// The row groups that have been encoded, and the one that is being built.
pub(super) struct RowGroups<'a> {
    table: &'a TableWriter,
    encoded: Vec<EncodedRowGroup>,
    open: RowGroupBuilder<'a>,
    /// The size of the open row group's records.
    size_bytes: usize,
    max_bytes: usize,
}

impl<'a> RowGroups<'a> {
    pub fn new(table: &'a TableWriter, max_bytes: usize) -> Self {
        let open = RowGroupBuilder::new(&table.encoder, &table.decoding);
        Self { table, encoded: Vec::new(), open, size_bytes: 0, max_bytes }
    }

    pub fn push(&mut self, row: Row<'_>) -> Result<(), ExportError> {
        if self.size_bytes >= self.max_bytes || self.open.value_count() >= self.table.limits.row_group_values {
            let next = RowGroupBuilder::new(&self.table.encoder, &self.table.decoding);
            self.encoded.push(std::mem::replace(&mut self.open, next).finish()?);
            self.size_bytes = 0;
        }
        self.size_bytes += row.record.max_encoded_bytes();
        self.open.push(row);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<EncodedRowGroup>, ExportError> {
        self.table.decoding.check()?;
        self.encoded.push(self.open.finish()?);
        Ok(self.encoded)
    }
}

//! A table's data files, and the files that delete rows from them.

use std::ops::RangeInclusive;

use parquet::file::metadata::ParquetMetaData;
use roaring::RoaringBitmap;
use siltlog_export::{ExportError, Period};

use super::names::DATA_FOLDER;
use super::{Attempt, TableStore};
use crate::TableError;
use crate::iceberg::{Metrics, Schema, decode_deletes, encode_deletes};

/// A Parquet file of rows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DataFile {
    pub key: String,
    pub period: Period,
    /// The number of rows in the file, with those that have been deleted.
    pub rows: u64,
    pub size_bytes: u64,
    /// The version that added the file.
    pub version: u64,
    pub deletes: Option<DeleteFile>,
    pub(super) metrics: Metrics,
}

/// The file that lists all the deleted rows of one data file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeleteFile {
    pub key: String,
    pub rows: u64,
    pub size_bytes: u64,
}

impl DataFile {
    /// Describes a file that `attempt` has written. `schema` has the columns that engines see.
    pub fn new(
        key: String,
        period: Period,
        size_bytes: u64,
        footer: &ParquetMetaData,
        schema: &Schema,
        attempt: &Attempt,
    ) -> Self {
        let rows = footer.row_groups().iter().map(|group| group.num_rows() as u64).sum();
        let metrics = Metrics::of_data_file(footer, schema);
        Self { key, period, rows, size_bytes, version: attempt.version, deletes: None, metrics }
    }

    /// Returns how many of a column's values are not null, with those in deleted rows. It is unknown for a column that
    /// the file lacks, for lists, maps and structs, and for the fields after the first hundred.
    pub fn value_count(&self, field_id: i32) -> Option<u64> {
        self.metrics.value_count(field_id)
    }

    /// Returns the least and the greatest value in a column of integers, dates or timestamps.
    pub fn long_bounds(&self, field_id: i32) -> Option<RangeInclusive<i64>> {
        self.metrics.long_bounds(field_id)
    }
}

impl TableStore {
    /// Returns the positions of the deleted rows.
    pub async fn read_deletes(&self, file: &DeleteFile) -> Result<RoaringBitmap, TableError> {
        let path = self.path(&file.key);
        let bytes = self.get(path).await?;
        match self.store.host().offload(move || decode_deletes(bytes)).await {
            Ok(positions) if positions.len() == file.rows => Ok(positions),
            Ok(_) => Err(TableError::damaged(&self.url_of(path), "its rows are not as many as its manifest says")),
            Err(error) => Err(TableError::damaged(&self.url_of(path), error)),
        }
    }

    /// Writes a delete file for `file`. It replaces any earlier one, so `positions` must have that one's too.
    pub async fn write_deletes(
        &self,
        attempt: &Attempt,
        file: &DataFile,
        positions: &RoaringBitmap,
    ) -> Result<DeleteFile, TableError> {
        assert!(positions.max().is_none_or(|last| u64::from(last) < file.rows), "about to delete a row past the end");
        let (rows, positions, data_url) = (positions.len(), positions.clone(), self.url_of(self.path(&file.key)));
        let encoding = self.store.host().offload(move || encode_deletes(&data_url, &positions));
        let bytes = encoding.await.map_err(ExportError::Parquet)?;
        let (path, size_bytes) = (attempt.new_path(DATA_FOLDER, "deletes", "parquet"), bytes.len() as u64);
        self.put(&path, bytes).await?;
        Ok(DeleteFile { key: self.key(&path), rows, size_bytes })
    }
}

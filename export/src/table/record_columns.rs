//! Reads the columns that every row has, whatever its value: its partition, offset, timestamp, key and headers.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type, TimestampMicrosecondType, TimestampMillisecondType};
use arrow_array::{Array, ArrayRef, Int32Array, Int64Array, ListArray, RecordBatch};
use parquet::errors::ParquetError;
use siltlog_metadata::Offset;
use siltlog_segment::{Header, Record};

use super::row::Row;
use crate::ExportError;

/// Those columns of one batch, whose types have been checked.
pub(super) struct RecordColumns<'a> {
    partitions: &'a Int32Array,
    offsets: &'a Int64Array,
    times: &'a ArrayRef,
    keys: &'a ArrayRef,
    headers: &'a ListArray,
    far_times: &'a Int64Array,
}

impl<'a> RecordColumns<'a> {
    pub fn of(batch: &'a RecordBatch) -> Result<Self, ExportError> {
        let [partitions, offsets, times, keys, .., headers, far_times] = batch.columns() else {
            return Err(damaged("it lacks a row's own columns"));
        };
        Ok(Self {
            partitions: partitions.as_primitive::<Int32Type>(),
            offsets: offsets.as_primitive::<Int64Type>(),
            times,
            keys,
            headers: headers.as_list(),
            far_times: far_times.as_primitive::<Int64Type>(),
        })
    }

    /// Returns the row's partition and offset, and its record with `value`.
    pub fn record<'r>(&self, row: usize, value: Option<&'r [u8]>) -> (u32, Offset, Record<'r>)
    where
        'a: 'r,
    {
        let pairs = self.headers.values().as_struct();
        let header =
            |at| Header { key: bytes(pairs.column(0), at).unwrap_or_default(), value: bytes(pairs.column(1), at) };
        let [first, end] = [row, row + 1].map(|row| self.headers.value_offsets()[row] as usize);
        let timestamp_ms = match self.times.as_primitive_opt::<TimestampMillisecondType>() {
            _ if self.far_times.is_valid(row) => self.far_times.value(row),
            Some(times) => times.value(row),
            None => self.times.as_primitive::<TimestampMicrosecondType>().value(row) / 1000,
        };
        let headers = (first..end).map(header).collect();
        let record = Record { timestamp_ms, key: bytes(self.keys, row), value, headers };
        (self.partitions.value(row) as u32, Offset(self.offsets.value(row)), record)
    }
}

/// Gives `visit` each row of `batch`, which need not have the columns of the values, without its value.
pub(crate) fn for_each_key(
    batch: &RecordBatch,
    mut visit: impl FnMut(Row<'_>) -> Result<(), ExportError>,
) -> Result<(), ExportError> {
    let columns = RecordColumns::of(batch)?;
    for row in 0..batch.num_rows() {
        let (partition, offset, record) = columns.record(row, None);
        visit(Row::of_log(partition, offset, &record))?;
    }
    Ok(())
}

pub(super) fn bytes(column: &ArrayRef, row: usize) -> Option<&[u8]> {
    column.is_valid(row).then(|| column.as_binary::<i32>().value(row))
}

pub(super) fn damaged(why: &str) -> ExportError {
    ExportError::Decode(ParquetError::General(why.into()))
}

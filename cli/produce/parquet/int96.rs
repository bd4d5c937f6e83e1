//! Chooses the unit in which the INT96 timestamps of Spark and Hive are read.
//!
//! The library reads them as nanoseconds, which silently wrap outside the years 1677 to 2262, and such tables often
//! have 9999-12-31 for "no end".

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow_schema::{DataType, FieldRef, Fields, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::Type;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::pages::PageSource;

/// Returns metadata that reads each INT96 column as microseconds if nanoseconds cannot hold its times.
pub fn choose_units(pages: &PageSource, metadata: ArrowReaderMetadata) -> Result<ArrowReaderMetadata> {
    let columns = 0..metadata.parquet_schema().num_columns();
    let wanted =
        columns.map(|index| needs_microseconds(pages, metadata.metadata(), index)).collect::<Result<Vec<_>>>()?;
    if !wanted.contains(&true) {
        return Ok(metadata);
    }
    let mut wanted = wanted.into_iter();
    let fields = Fields::from_iter(metadata.schema().fields().iter().map(|field| convert(field, &mut wanted)));
    let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
    Ok(ArrowReaderMetadata::try_new(metadata.metadata().clone(), options)?)
}

fn needs_microseconds(pages: &PageSource, footer: &ParquetMetaData, index: usize) -> Result<bool> {
    let column = footer.file_metadata().schema_descr().column(index);
    if column.physical_type() != Type::INT96 {
        return Ok(false);
    }
    let (mut is_out_of_range, mut has_nanoseconds) = (false, false);
    for group in footer.row_groups() {
        let pages =
            SerializedPageReader::new(Arc::new(pages.clone()), group.column(index), group.num_rows() as usize, None)?;
        let mut reader = ColumnReaderImpl::<Int96Type>::new(column.clone(), Box::new(pages));
        loop {
            let (mut definitions, mut repetitions, mut times) = (Vec::new(), Vec::new(), Vec::new());
            if reader.read_records(4096, Some(&mut definitions), Some(&mut repetitions), &mut times)?.2 == 0 {
                break;
            }
            is_out_of_range |=
                times.iter().any(|time| time.to_seconds().unsigned_abs() >= i64::MAX as u64 / 1_000_000_000);
            has_nanoseconds |= times.iter().any(|time| time.to_nanos() != time.to_micros().wrapping_mul(1000));
        }
    }
    ensure!(
        !(is_out_of_range && has_nanoseconds),
        "its column {} has both nanoseconds and times outside the years 1677 to 2262; write it as text",
        column.path()
    );
    Ok(is_out_of_range)
}

/// Changes the chosen leaves of `field` to microseconds. `wanted` has a flag for each leaf, in the order of the file's
/// columns.
fn convert(field: &FieldRef, wanted: &mut impl Iterator<Item = bool>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| convert(field, wanted)).collect()),
        DataType::List(element) => DataType::List(convert(element, wanted)),
        DataType::Map(entries, is_sorted) => DataType::Map(convert(entries, wanted), *is_sorted),
        _ if wanted.next() == Some(true) => DataType::Timestamp(TimeUnit::Microsecond, None),
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

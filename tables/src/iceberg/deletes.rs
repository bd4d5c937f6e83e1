//! Position delete files: Parquet files that list the deleted rows of one data file.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY, ProjectionMask};
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use roaring::RoaringBitmap;

use super::{CHECKSUM_KEY, WRONG_CHECKSUM};

/// The id that Iceberg reserves for the column of paths.
pub(super) const PATH_ID: i32 = 2_147_483_546;
const POSITION_ID: i32 = 2_147_483_545;
const BATCH_ROWS: usize = 4096;

/// Encodes the file that deletes the rows at `positions` of the data file at `data_url`.
pub(crate) fn encode_deletes(data_url: &str, positions: &RoaringBitmap) -> Result<Vec<u8>, ParquetError> {
    let column = |name, kind, id: i32| {
        Field::new(name, kind, false).with_metadata([(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())].into())
    };
    let columns = vec![column("file_path", DataType::Utf8, PATH_ID), column("pos", DataType::Int64, POSITION_ID)];
    let schema = Arc::new(Schema::new(columns));
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_column_dictionary_enabled("pos".into(), false)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_statistics_truncate_length(None)
        .set_offset_index_disabled(true)
        .set_key_value_metadata(Some(vec![KeyValue::new(CHECKSUM_KEY.into(), checksum(positions))]));
    let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?;
    let paths = StringArray::from_iter_values(std::iter::repeat_n(data_url, BATCH_ROWS.min(positions.len() as usize)));
    let mut rest = positions.iter().map(i64::from).peekable();
    while rest.peek().is_some() {
        let batch = Int64Array::from_iter_values(Vec::from_iter(rest.by_ref().take(BATCH_ROWS)));
        let paths = paths.slice(0, batch.len());
        writer.write(&RecordBatch::try_new(schema.clone(), vec![Arc::new(paths), Arc::new(batch)])?)?;
    }
    writer.into_inner()
}

/// Returns the positions in a delete file. Its paths are not read, since they differ in a table that has been moved.
pub(crate) fn decode_deletes(file: Bytes) -> Result<RoaringBitmap, ParquetError> {
    let malformed = |why: &str| ParquetError::General(why.into());
    let reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let mut pairs = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let stored_checksum = pairs.find(|pair| pair.key == CHECKSUM_KEY).and_then(|pair| pair.value.clone());
    let mask = ProjectionMask::columns(reader.parquet_schema(), ["pos"]);
    let mut positions = RoaringBitmap::new();
    for batch in reader.with_projection(mask).with_batch_size(BATCH_ROWS).build()? {
        let batch = batch?;
        let column = batch.columns().first().and_then(|column| column.as_primitive_opt::<Int64Type>());
        let column = column.ok_or_else(|| malformed("it has no column of positions"))?;
        positions.extend(column.values().iter().map(|position| *position as u32));
    }
    if stored_checksum == Some(checksum(&positions)) { Ok(positions) } else { Err(malformed(WRONG_CHECKSUM)) }
}

fn checksum(positions: &RoaringBitmap) -> String {
    super::checksum([&Vec::from_iter(positions.iter().flat_map(u32::to_le_bytes))[..]])
}

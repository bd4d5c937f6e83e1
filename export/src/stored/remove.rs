//! Takes rows out of a stored row group. It copies each column's values and levels without interpreting them, so the
//! other rows stay exactly as they were, whichever version wrote them and whether or not their schemas can be had.

use std::ops::Range;
use std::sync::Arc;

use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use roaring::RoaringBitmap;

use super::{BATCH_ROWS, FileSlice, FileSlices, StoredRowGroup, positions};
use crate::ExportError;
use crate::table::ZSTD_LEVEL;

/// Consecutive rows that are either all kept or all removed.
struct RowSpan {
    rows: usize,
    is_kept: bool,
}

impl StoredRowGroup {
    /// Returns the row group without the rows at the `removed` positions of its file. This blocks.
    pub(crate) fn without(self, removed: &RoaringBitmap) -> Result<Self, ExportError> {
        let key = self.key.clone();
        self.copy_without(removed).map_err(|error| ExportError::Decode(error).in_file(&key))
    }

    fn copy_without(self, removed: &RoaringBitmap) -> Result<Self> {
        let Self { key, index, bytes, metadata } = self;
        let (group, bytes) = (metadata.metadata().row_group(index), Arc::new(bytes));
        let spans = spans(positions(metadata.metadata(), index), removed);
        let schema = metadata.parquet_schema().root_schema_ptr();
        let mut file = SerializedFileWriter::new(Vec::new(), schema, properties_like(group)?.into())?;
        let mut copy = file.next_row_group()?;
        for column in group.columns() {
            let pages = SerializedPageReader::new(bytes.clone(), column, group.num_rows() as usize, None)?;
            let mut to = copy.next_column()?.expect("the copy has the same columns");
            match get_column_reader(column.column_descr_ptr(), Box::new(pages)) {
                ColumnReader::BoolColumnReader(from) => copy_column(from, &mut to, &spans),
                ColumnReader::Int32ColumnReader(from) => copy_column(from, &mut to, &spans),
                ColumnReader::Int64ColumnReader(from) => copy_column(from, &mut to, &spans),
                ColumnReader::Int96ColumnReader(from) => copy_column(from, &mut to, &spans),
                ColumnReader::FloatColumnReader(from) => copy_column(from, &mut to, &spans),
                ColumnReader::DoubleColumnReader(from) => copy_column(from, &mut to, &spans),
                ColumnReader::ByteArrayColumnReader(from) => copy_column(from, &mut to, &spans),
                ColumnReader::FixedLenByteArrayColumnReader(from) => copy_column(from, &mut to, &spans),
            }?;
            to.close()?;
        }
        copy.close()?;
        let bytes = FileSlices(vec![FileSlice { position: 0, bytes: file.into_inner()?.into() }]);
        let metadata = ArrowReaderMetadata::load(&bytes, ArrowReaderOptions::new())?;
        Ok(Self { key, index: 0, bytes, metadata })
    }
}

fn spans(positions: Range<u32>, removed: &RoaringBitmap) -> Vec<RowSpan> {
    let mut spans = Vec::<RowSpan>::new();
    for is_kept in positions.map(|position| !removed.contains(position)) {
        match spans.last_mut().filter(|last| last.is_kept == is_kept && last.rows < BATCH_ROWS) {
            Some(last) => last.rows += 1,
            None => spans.push(RowSpan { rows: 1, is_kept }),
        }
    }
    spans
}

/// Gives each column the encoding that it has, since older readers of Iceberg tables refuse some encodings.
fn properties_like(group: &RowGroupMetaData) -> Result<WriterProperties> {
    let mut builder = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true);
    for column in group.columns() {
        let (path, has) = (column.column_path(), |wanted| column.encodings().any(|found| found == wanted));
        builder = builder.set_column_dictionary_enabled(path.clone(), has(Encoding::RLE_DICTIONARY));
        if has(Encoding::DELTA_BINARY_PACKED) {
            builder = builder.set_column_encoding(path.clone(), Encoding::DELTA_BINARY_PACKED);
        }
        // The column has a NaN, which engines would skip if it had bounds.
        if column.statistics().is_none() {
            builder = builder.set_column_statistics_enabled(path.clone(), EnabledStatistics::None);
        }
    }
    Ok(builder.build())
}

fn copy_column<T: DataType>(
    mut from: ColumnReaderImpl<T>,
    to: &mut SerializedColumnWriter<'_>,
    spans: &[RowSpan],
) -> Result<()> {
    let to = to.typed::<T>();
    let (is_optional, is_repeated) = (to.get_descriptor().max_def_level() > 0, to.get_descriptor().max_rep_level() > 0);
    let (mut values, mut definitions, mut repetitions) = (Vec::new(), Vec::new(), Vec::new());
    for span in spans {
        let (rows, ..) = from.read_records(span.rows, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
        if rows != span.rows {
            return Err(ParquetError::EOF("a column has fewer rows than its footer says".into()));
        }
        if span.is_kept {
            to.write_batch(&values, is_optional.then_some(&definitions), is_repeated.then_some(&repetitions))?;
        }
        values.clear();
        definitions.clear();
        repetitions.clear();
    }
    Ok(())
}

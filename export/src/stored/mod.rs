//! Reads a file of an export or a table, one row group at a time. Another export may replace its file at any moment.

mod remove;

use std::io::Write;
use std::ops::Range;

use arrow_array::RecordBatch;
use bytes::{Buf, Bytes};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::writer::SerializedRowGroupWriter;
use roaring::RoaringBitmap;
use siltlog_store::Store;

use crate::ExportError;
use crate::table::{DECODED_KEY, Field, RUN_KEY, Row, RowReader, for_each_key, metadata_value};

/// A stored Parquet file, whose footer has been read.
pub struct StoredFile {
    store: Store,
    pub key: String,
    /// The end of the file, which includes its whole footer.
    tail: FileSlice,
    metadata: ArrowReaderMetadata,
    /// Nothing ever replaces the file, although it may be deleted.
    is_immutable: bool,
}

/// One row group of a [`StoredFile`], read into memory but not yet decoded.
pub struct StoredRowGroup {
    key: String,
    index: usize,
    bytes: FileSlices,
    metadata: ArrowReaderMetadata,
}

/// The bytes of a file from `position` on, which the Parquet reader addresses by their positions in the whole file.
#[derive(Clone)]
struct FileSlice {
    position: u64,
    bytes: Bytes,
}

/// The parts of a file that have been read.
struct FileSlices(Vec<FileSlice>);

/// The size of the first read, which covers most footers and the whole of a small file.
const TAIL_BYTES: u64 = 64 << 10;
const BATCH_ROWS: usize = 256;
/// `_value` is followed by the leaves of `_tombstone`, the headers and the far timestamp.
const RAW_LEAF_FROM_END: usize = 5;

impl StoredFile {
    /// Reads the file's footer. Returns `None` if there is no such file.
    pub(crate) async fn open(store: &Store, key: &str) -> Result<Option<Self>, ExportError> {
        let mut tail_bytes = TAIL_BYTES;
        while let Some(size_bytes) = store.size(key).await? {
            let position = size_bytes.saturating_sub(tail_bytes);
            // Asking for one byte beyond the end reveals a larger file that has replaced this one.
            let bytes = store.get_range(key, position..size_bytes + 1).await?;
            let Some(bytes) = bytes.filter(|bytes| position + bytes.len() as u64 == size_bytes) else { continue };
            let footer_bytes = bytes.last_chunk::<8>().map_or(0, |end| 8 + u64::from((&end[..]).get_u32_le()));
            if (bytes.len() as u64 + 1..=size_bytes).contains(&footer_bytes) {
                tail_bytes = footer_bytes;
                continue;
            }
            let tail = FileSlice { position, bytes };
            let metadata = ArrowReaderMetadata::load(&FileSlices(vec![tail.clone()]), ArrowReaderOptions::new());
            let metadata = metadata.map_err(|error| ExportError::Decode(error).in_file(key))?;
            return Ok(Some(Self { store: store.clone(), key: key.to_owned(), tail, metadata, is_immutable: false }));
        }
        Ok(None)
    }

    /// Reads the footer of a file that is never replaced. It is an error if the file is missing.
    pub async fn open_immutable(store: &Store, key: &str) -> Result<Self, ExportError> {
        let file = Self::open(store, key).await?.ok_or_else(|| missing(key))?;
        Ok(Self { is_immutable: true, ..file })
    }

    pub fn row_count(&self) -> u64 {
        self.metadata().file_metadata().num_rows() as u64
    }

    pub fn size_bytes(&self) -> u64 {
        self.tail.end()
    }

    pub fn metadata(&self) -> &ParquetMetaData {
        self.metadata.metadata()
    }

    /// Whether the file must be rewritten: it has other columns than `fields`, or the run `run` found it `outdated` and
    /// it has not been rewritten since. That list is sorted.
    pub(crate) fn is_stale(&self, fields: &[Field], outdated: &[String], run: u64) -> Result<bool, ExportError> {
        let reader = reader(&self.key, self.metadata())?;
        // A replacement is staged for the run after the one that asks for it.
        let staged_for = metadata_value(self.metadata(), RUN_KEY).and_then(|run| run.parse().ok()).unwrap_or(0);
        Ok(reader.fields() != fields || (staged_for <= run && outdated.binary_search(&self.key).is_ok()))
    }

    /// Whether the file has a column for keys that were decoded with a schema.
    pub(crate) fn has_decoded_keys(&self) -> Result<bool, ExportError> {
        let reader = reader(&self.key, self.metadata())?;
        Ok(reader.fields().iter().any(|field| field.is_from_decoder && field.name == DECODED_KEY))
    }

    /// Reads a row group. Fails with [`ExportError::FileReplaced`] unless the file is still the one that was opened.
    pub async fn row_group(&self, index: usize) -> Result<StoredRowGroup, ExportError> {
        self.read_leaves(index, std::slice::from_ref(&(0..self.leaf_count()))).await
    }

    /// Reads only what [`StoredRowGroup::for_each_key`] needs of a row group.
    pub async fn keys(&self, index: usize) -> Result<StoredRowGroup, ExportError> {
        self.read_leaves(index, &key_leaves(self.leaf_count())).await
    }

    /// Returns the positions of the rows that have a `_value`.
    pub async fn raw_positions(&self) -> Result<RoaringBitmap, ExportError> {
        let (leaf, mut positions) = (self.leaf_count().saturating_sub(RAW_LEAF_FROM_END), RoaringBitmap::new());
        for index in 0..self.metadata().num_row_groups() {
            let group = self.read_leaves(index, std::slice::from_ref(&(leaf..leaf + 1))).await?;
            let find = move || {
                let (mut found, mut first) = (RoaringBitmap::new(), group.first_position());
                let add = |batch: RecordBatch| {
                    let rows = 0..batch.num_rows() as u32;
                    found.extend(
                        rows.clone().filter(|row| batch.column(0).is_valid(*row as usize)).map(|row| first + row),
                    );
                    first += rows.end;
                    Ok(())
                };
                group.for_each_batch(leaf..leaf + 1, add).map(|()| found)
            };
            positions |= self.store.host().offload(find).await?;
        }
        Ok(positions)
    }

    /// The positions in the file of a row group's rows.
    pub fn positions(&self, index: usize) -> Range<u32> {
        positions(self.metadata(), index)
    }

    fn leaf_count(&self) -> usize {
        self.metadata.parquet_schema().num_columns()
    }

    async fn read_leaves(&self, index: usize, leaves: &[Range<usize>]) -> Result<StoredRowGroup, ExportError> {
        let mut slices = vec![self.tail.clone()];
        for leaves in leaves {
            let columns = self.metadata().row_group(index).columns().get(leaves.clone()).unwrap_or_default();
            let chunks = columns.iter().map(|column| column.byte_range());
            let (start, end) =
                chunks.fold((u64::MAX, 0), |(start, end), (at, size)| (start.min(at), end.max(at + size)));
            if start < self.tail.position {
                slices.push(FileSlice { position: start, bytes: self.read(start..end).await? });
            }
        }
        let (key, metadata) = (self.key.clone(), self.metadata.clone());
        Ok(StoredRowGroup { key, index, bytes: FileSlices(slices), metadata })
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes, ExportError> {
        let read = self.store.get_range(&self.key, range).await?;
        if self.is_immutable {
            return read.ok_or_else(|| missing(&self.key));
        }
        // If the footer is unchanged after that read, the bytes came from this file and not from a replacement.
        let tail = self.store.get_range(&self.key, self.tail.position..self.size_bytes() + 1).await?;
        read.filter(|_| tail.as_ref() == Some(&self.tail.bytes)).ok_or(ExportError::FileReplaced)
    }
}

impl StoredRowGroup {
    /// The position in the file of the row group's first row.
    pub fn first_position(&self) -> u32 {
        positions(self.metadata.metadata(), self.index).start
    }

    pub fn row_count(&self) -> u64 {
        self.metadata.metadata().row_group(self.index).num_rows() as u64
    }

    /// Gives `visit` each row, and returns the reader that decoded them. This blocks.
    pub fn for_each(self, mut visit: impl FnMut(Row<'_>) -> Result<(), ExportError>) -> Result<RowReader, ExportError> {
        let mut rows = reader(&self.key, self.metadata.metadata())?;
        let leaves = 0..self.metadata.parquet_schema().num_columns();
        self.for_each_batch(leaves, |batch| rows.for_each_row(&batch, &mut visit))?;
        Ok(rows)
    }

    /// Gives `visit` each row without its value. This blocks.
    pub fn for_each_key(self, mut visit: impl FnMut(Row<'_>) -> Result<(), ExportError>) -> Result<(), ExportError> {
        reader(&self.key, self.metadata.metadata())?;
        let leaves = key_leaves(self.metadata.parquet_schema().num_columns()).into_iter().flatten();
        self.for_each_batch(leaves, |batch| for_each_key(&batch, &mut visit))
    }

    /// Appends the column chunks to a row group of a file with the same columns, and returns how many they are.
    pub(crate) fn append_to<W: Write + Send>(
        &self,
        group: &mut SerializedRowGroupWriter<'_, W>,
    ) -> Result<usize, ExportError> {
        let columns = self.metadata.metadata().row_group(self.index).columns();
        for column in columns {
            let chunk = ColumnCloseResult {
                bytes_written: column.compressed_size() as u64,
                rows_written: self.row_count(),
                metadata: column.clone(),
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(&self.bytes, chunk).map_err(|error| ExportError::Decode(error).in_file(&self.key))?;
        }
        Ok(columns.len())
    }

    fn for_each_batch(
        self,
        leaves: impl IntoIterator<Item = usize>,
        mut visit: impl FnMut(RecordBatch) -> Result<(), ExportError>,
    ) -> Result<(), ExportError> {
        let Self { key, index, bytes, metadata } = self;
        let projection = ProjectionMask::leaves(metadata.parquet_schema(), leaves);
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata).with_projection(projection);
        let read = || {
            let mut batches = builder
                .with_row_groups(vec![index])
                .with_batch_size(BATCH_ROWS)
                .build()
                .map_err(ExportError::Decode)?;
            batches.try_for_each(|batch| visit(batch.map_err(|error| ExportError::Decode(error.into()))?))
        };
        read().map_err(|error| error.in_file(&key))
    }
}

/// The leaves of a row's partition, offset, timestamp and key, and those of its headers and its far timestamp.
fn key_leaves(leaf_count: usize) -> [Range<usize>; 2] {
    [0..4, leaf_count.saturating_sub(3)..leaf_count]
}

fn positions(metadata: &ParquetMetaData, index: usize) -> Range<u32> {
    let first: i64 = metadata.row_groups()[..index].iter().map(|group| group.num_rows()).sum();
    first as u32..(first + metadata.row_group(index).num_rows()) as u32
}

fn missing(key: &str) -> ExportError {
    ExportError::Decode(ParquetError::General("it is missing".into())).in_file(key)
}

fn reader(key: &str, metadata: &ParquetMetaData) -> Result<RowReader, ExportError> {
    let foreign = || Err(ExportError::Decode(ParquetError::General("Siltlog did not write it".into())));
    RowReader::of(metadata).unwrap_or_else(foreign).map_err(|error| error.in_file(key))
}

impl FileSlice {
    fn end(&self) -> u64 {
        self.position + self.bytes.len() as u64
    }
}

impl FileSlices {
    /// The bytes from `position` to the end of the slice that reaches furthest from there.
    fn bytes_from(&self, position: u64) -> Option<Bytes> {
        let slices = self.0.iter().filter(|slice| (slice.position..=slice.end()).contains(&position));
        slices.max_by_key(|slice| slice.end()).map(|slice| slice.bytes.slice((position - slice.position) as usize..))
    }
}

impl Length for FileSlices {
    fn len(&self) -> u64 {
        self.0.iter().map(FileSlice::end).max().unwrap_or(0)
    }
}

impl ChunkReader for FileSlices {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, position: u64) -> Result<Self::T, ParquetError> {
        self.bytes_from(position).map(Buf::reader).ok_or_else(out_of_bounds)
    }

    fn get_bytes(&self, position: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.bytes_from(position)
            .filter(|bytes| bytes.len() >= length)
            .map(|bytes| bytes.slice(..length))
            .ok_or_else(out_of_bounds)
    }
}

fn out_of_bounds() -> ParquetError {
    ParquetError::EOF("its footer points outside the data".into())
}

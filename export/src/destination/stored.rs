//! Reads a file that is at the destination, one row group at a time. Another run may replace the file at any moment.

use bytes::{Buf, Bytes};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, Length};
use siltlog_store::Store;

use crate::ExportError;
use crate::table::{Field, RUN_KEY, Row, RowReader, metadata_value};

/// A Parquet file at the destination, whose footer has been read.
pub(crate) struct StoredFile {
    store: Store,
    pub key: String,
    /// The end of the file, which includes its whole footer.
    tail: FileSlice,
    metadata: ArrowReaderMetadata,
}

/// One row group of a [`StoredFile`], read into memory but not yet decoded.
pub(crate) struct StoredRowGroup {
    key: String,
    index: usize,
    bytes: FileSlice,
    metadata: ArrowReaderMetadata,
}

/// The bytes of a file from `position` on, which the Parquet reader addresses by their positions in the whole file.
#[derive(Clone)]
struct FileSlice {
    position: u64,
    bytes: Bytes,
}

/// The size of the first read, which covers most footers and the whole of a small file.
const TAIL_BYTES: u64 = 64 << 10;
const BATCH_ROWS: usize = 256;

impl StoredFile {
    /// Reads the file's footer. Returns `None` if there is no such file.
    pub(super) async fn open(store: &Store, key: &str) -> Result<Option<Self>, ExportError> {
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
            let metadata = ArrowReaderMetadata::load(&tail, ArrowReaderOptions::new());
            let metadata = metadata.map_err(|error| ExportError::Decode(error).in_file(key))?;
            return Ok(Some(Self { store: store.clone(), key: key.to_owned(), tail, metadata }));
        }
        Ok(None)
    }

    pub fn size_bytes(&self) -> u64 {
        self.tail.len()
    }

    pub fn metadata(&self) -> &ParquetMetaData {
        self.metadata.metadata()
    }

    /// Whether the file must be rewritten: it has other columns than `fields`, or the run `run` found it `outdated` and
    /// it has not been rewritten since. That list is sorted.
    pub fn is_stale(&self, fields: &[Field], outdated: &[String], run: u64) -> Result<bool, ExportError> {
        let reader = reader(&self.key, self.metadata())?;
        // A replacement is staged for the run after the one that asks for it.
        let staged_for = metadata_value(self.metadata(), RUN_KEY).and_then(|run| run.parse().ok()).unwrap_or(0);
        Ok(reader.fields() != fields || (staged_for <= run && outdated.binary_search(&self.key).is_ok()))
    }

    /// Reads a row group. Fails with [`ExportError::FileReplaced`] unless the file is still the one that was opened.
    pub async fn row_group(&self, index: usize) -> Result<StoredRowGroup, ExportError> {
        let chunks = self.metadata().row_group(index).columns().iter().map(|column| column.byte_range());
        let (start, end) = chunks.fold((u64::MAX, 0), |(start, end), (at, size)| (start.min(at), end.max(at + size)));
        let mut bytes = self.tail.clone();
        if start < self.tail.position {
            let read = self.store.get_range(&self.key, start..end).await?;
            // If the footer is unchanged after that read, the bytes came from this file and not from a replacement.
            let tail = self.store.get_range(&self.key, self.tail.position..self.size_bytes() + 1).await?;
            let read = read.filter(|_| tail.as_ref() == Some(&self.tail.bytes)).ok_or(ExportError::FileReplaced)?;
            bytes = FileSlice { position: start, bytes: read };
        }
        Ok(StoredRowGroup { key: self.key.clone(), index, bytes, metadata: self.metadata.clone() })
    }
}

impl StoredRowGroup {
    /// Gives `visit` each row, and returns the reader that decoded them. This blocks.
    pub fn for_each(self, mut visit: impl FnMut(Row<'_>) -> Result<(), ExportError>) -> Result<RowReader, ExportError> {
        let Self { key, index, bytes, metadata } = self;
        let mut rows = reader(&key, metadata.metadata())?;
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata);
        let read = || {
            for batch in
                builder.with_row_groups(vec![index]).with_batch_size(BATCH_ROWS).build().map_err(ExportError::Decode)?
            {
                rows.for_each_row(&batch.map_err(|error| ExportError::Decode(error.into()))?, &mut visit)?;
            }
            Ok::<_, ExportError>(())
        };
        read().map_err(|error| error.in_file(&key))?;
        Ok(rows)
    }
}

fn reader(key: &str, metadata: &ParquetMetaData) -> Result<RowReader, ExportError> {
    let foreign = || Err(ExportError::Decode(ParquetError::General("Siltlog did not write it".into())));
    RowReader::of(metadata).unwrap_or_else(foreign).map_err(|error| error.in_file(key))
}

impl FileSlice {
    fn bytes_from(&self, position: u64) -> Option<Bytes> {
        let start = usize::try_from(position.checked_sub(self.position)?).ok()?;
        (start <= self.bytes.len()).then(|| self.bytes.slice(start..))
    }
}

impl Length for FileSlice {
    fn len(&self) -> u64 {
        self.position + self.bytes.len() as u64
    }
}

impl ChunkReader for FileSlice {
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

//! Writes one Parquet file, and uploads it as it grows.

use std::io::Write;

use bytes::Bytes;
use parquet::arrow::arrow_writer::ArrowColumnChunk;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use siltlog_store::Upload;

use super::TableWriter;
use crate::ExportError;
use crate::stored::StoredRowGroup;
use crate::table::Period;

/// A Parquet file that is being written. A small one is uploaded in one request, and a large one in parts.
pub(super) struct StagedFile<'a> {
    table: &'a TableWriter,
    key: String,
    period: Period,
    writer: SerializedFileWriter<UploadBuffer>,
    /// The multipart upload, which is begun only if the file outgrows one part.
    upload: Option<Upload>,
    chunk_count: usize,
}

/// The bytes that have been written but not yet uploaded. They are kept in fixed-size pieces, because one growing
/// buffer would be copied again and again.
struct UploadBuffer {
    full: Vec<Bytes>,
    open: Vec<u8>,
    piece_bytes: usize,
}

/// Every part is made of this many full pieces, since some stores want all of an object's parts but the last to be of
/// one size.
const PIECES_PER_PART: usize = 8;
/// A tiny file still takes a request, so at most this many files are uploaded at once.
const PARALLEL_FILES: usize = 32;

impl<'a> StagedFile<'a> {
    pub fn new(table: &'a TableWriter, period: Period) -> Result<Self, ExportError> {
        let mut writer = table.encoder.begin_file(UploadBuffer::new(table))?;
        table.target.footer().into_iter().for_each(|pair| writer.append_key_value_metadata(pair));
        Ok(Self { table, key: table.target.next_key(period), period, writer, upload: None, chunk_count: 0 })
    }

    /// Begins a file with the columns and the footer's descriptions that a stored one has, and not the table's. It
    /// takes only row groups that are copied.
    pub fn like(table: &'a TableWriter, period: Period, stored: &ParquetMetaData) -> Result<Self, ExportError> {
        let (stored, properties) = (stored.file_metadata(), WriterProperties::builder());
        let properties = properties.set_key_value_metadata(stored.key_value_metadata().cloned()).build();
        let schema = stored.schema_descr().root_schema_ptr();
        let writer = SerializedFileWriter::new(UploadBuffer::new(table), schema, properties.into())?;
        Ok(Self { table, key: table.target.next_key(period), period, writer, upload: None, chunk_count: 0 })
    }

    pub fn size_bytes(&self) -> usize {
        self.writer.bytes_written()
    }

    pub fn chunk_count(&self) -> usize {
        self.chunk_count
    }

    /// Appends a row group. It waits while the budget for uploads has no room for another part.
    pub async fn add(&mut self, columns: Vec<ArrowColumnChunk>) -> Result<(), ExportError> {
        self.chunk_count += columns.len();
        let mut group = self.writer.next_row_group()?;
        columns.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        group.close()?;
        self.send_parts().await
    }

    /// Appends a row group of another file that has the same columns, without decoding it.
    pub async fn copy(&mut self, stored: &StoredRowGroup) -> Result<(), ExportError> {
        let mut group = self.writer.next_row_group()?;
        self.chunk_count += stored.append_to(&mut group)?;
        group.close()?;
        self.send_parts().await
    }

    /// Writes the footer and uploads the rest, and returns the file's key and size. It drops `held` as soon as the
    /// budget for uploads has taken over the remaining bytes.
    pub async fn finish(mut self, held: impl Send) -> Result<(String, u64), ExportError> {
        let metadata = self.writer.finish()?;
        self.table.target.on_file(&self.key, self.period, self.size_bytes() as u64, &metadata);
        drop(metadata);
        self.send_parts().await?;
        let (size_bytes, pieces) = (self.size_bytes(), self.writer.inner_mut());
        let mut body = std::mem::take(&mut pieces.full);
        body.push(std::mem::take(&mut pieces.open).into());
        let Self { table, key, writer, upload, .. } = self;
        drop(writer);
        let body_bytes: usize = body.iter().map(Bytes::len).sum();
        let _grant = table.uploads.take(body_bytes.max(table.uploads.total_bytes() / PARALLEL_FILES)).await;
        drop(held);
        match upload {
            None => table.target.store().upload(&table.target.upload_key(&key), &body).await?,
            Some(upload) => upload.finish(body).await?,
        }
        Ok((key, size_bytes as u64))
    }

    async fn send_parts(&mut self) -> Result<(), ExportError> {
        while self.writer.inner().full.len() >= PIECES_PER_PART {
            let upload = match &mut self.upload {
                Some(upload) => upload,
                none => {
                    let (notes, key) = (self.table.target.uploads_folder(), self.table.target.upload_key(&self.key));
                    none.insert(self.table.target.store().begin_upload(&notes, &key, None).await?)
                }
            };
            let grant = self.table.uploads.take(self.table.limits.part_bytes).await;
            upload.send_part(self.writer.inner_mut().full.drain(..PIECES_PER_PART).collect(), grant)?;
        }
        Ok(())
    }
}

impl UploadBuffer {
    fn new(table: &TableWriter) -> Self {
        Self { full: Vec::new(), open: Vec::new(), piece_bytes: table.limits.part_bytes.div_ceil(PIECES_PER_PART) }
    }
}

impl Write for UploadBuffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let taken = bytes.len().min(self.piece_bytes - self.open.len());
        self.open.extend_from_slice(&bytes[..taken]);
        if self.open.len() == self.piece_bytes {
            self.full.push(std::mem::replace(&mut self.open, Vec::with_capacity(self.piece_bytes)).into());
        }
        Ok(taken)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

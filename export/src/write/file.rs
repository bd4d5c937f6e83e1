//! One Parquet file, sent to its staged name as it grows.

use std::io::Write;

use bytes::Bytes;
use parquet::arrow::arrow_writer::ArrowColumnChunk;
use parquet::file::writer::SerializedFileWriter;
use siltlog_store::{StoreError, Upload};
use tokio::task::JoinSet;

use super::Outlet;
use crate::ExportError;

pub(super) struct File<'a> {
    outlet: &'a Outlet,
    key: String,
    writer: SerializedFileWriter<Pieces>,
    /// Begun only if the file outgrows one request.
    upload: Option<Upload>,
    parts: JoinSet<Result<(), StoreError>>,
    chunk_count: usize,
}

/// What has been written and not sent. One growing buffer would be copied again and again.
struct Pieces {
    full: Vec<Bytes>,
    open: Vec<u8>,
    piece_bytes: usize,
}

/// Some stores want all of an object's parts but the last to be of one size.
const PIECES_PER_PART: usize = 8;
/// A tiny file still takes a request, so at most this many are on their way.
const PARALLEL_FILES: usize = 32;

impl<'a> File<'a> {
    pub fn new(outlet: &'a Outlet, key: String) -> Result<Self, ExportError> {
        let piece_bytes = outlet.shape.part_bytes.div_ceil(PIECES_PER_PART);
        let writer = outlet.encoder.begin_file(Pieces { full: Vec::new(), open: Vec::new(), piece_bytes })?;
        Ok(Self { outlet, key, writer, upload: None, parts: JoinSet::new(), chunk_count: 0 })
    }

    pub fn size_bytes(&self) -> usize {
        self.writer.bytes_written()
    }

    pub fn chunk_count(&self) -> usize {
        self.chunk_count
    }

    /// Waits while there is no room for more parts to be on their way.
    pub async fn add(&mut self, columns: Vec<ArrowColumnChunk>) -> Result<(), ExportError> {
        self.chunk_count += columns.len();
        let mut group = self.writer.next_row_group()?;
        columns.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        group.close()?;
        self.send_parts().await
    }

    /// Drops `held` once the rest of the file has room to be on its way. Returns its key and size.
    pub async fn finish(mut self, held: impl Send) -> Result<(String, u64), ExportError> {
        self.writer.finish()?;
        self.send_parts().await?;
        let (size_bytes, pieces) = (self.size_bytes(), self.writer.inner_mut());
        let mut body = std::mem::take(&mut pieces.full);
        body.push(std::mem::take(&mut pieces.open).into());
        let Self { outlet, key, writer, upload, mut parts, .. } = self;
        drop(writer);
        let body_bytes: usize = body.iter().map(Bytes::len).sum();
        let _room = outlet.uploads.take(body_bytes.max(outlet.uploads.total_bytes() / PARALLEL_FILES)).await;
        drop(held);
        match upload {
            None => outlet.destination.stage(&key, &body).await?,
            Some(mut upload) => {
                if body_bytes > 0 {
                    upload.add(body).await?;
                }
                while let Some(sent) = parts.join_next().await {
                    sent.expect("an upload does not panic")?;
                }
                upload.finish().await?;
            }
        }
        Ok((key, size_bytes as u64))
    }

    async fn send_parts(&mut self) -> Result<(), ExportError> {
        while self.writer.inner().full.len() >= PIECES_PER_PART {
            let upload = match &mut self.upload {
                Some(upload) => upload,
                none => none.insert(self.outlet.destination.stage_in_parts(&self.key).await?),
            };
            let room = self.outlet.uploads.take(self.outlet.shape.part_bytes).await;
            let part = upload.add(self.writer.inner_mut().full.drain(..PIECES_PER_PART).collect());
            self.parts.spawn(async move {
                let _room = room;
                part.await
            });
            while let Some(sent) = self.parts.try_join_next() {
                sent.expect("an upload does not panic")?;
            }
        }
        Ok(())
    }
}

impl Write for Pieces {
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

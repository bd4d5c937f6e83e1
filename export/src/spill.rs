//! Spills to the local disk what memory cannot hold. The files have no names, so a killed run leaves nothing behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use crate::ExportError;

/// Compresses chunks and appends them to temporary files.
pub struct SpillWriter {
    folder: PathBuf,
    /// The file that is being appended to. Its chunks own it, so its space is freed when the last of them is dropped.
    open: Weak<SpillFile>,
    position: u64,
    total_bytes: u64,
}

/// One temporary file. Its folder is kept for error messages.
struct SpillFile {
    file: File,
    folder: PathBuf,
}

/// A chunk on disk. Its space is freed once it and the other chunks of its file are dropped.
pub struct SpilledChunk {
    spill_file: Arc<SpillFile>,
    position: u64,
    size_bytes: u32,
    pub plain_bytes: u32,
    crc32c: u32,
}

/// A file grows to this size, or to a sixteenth of all that has been spilled if that is more, so that there are never
/// many.
const SPILL_FILE_BYTES: u64 = 256 << 20;

impl SpillWriter {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), open: Weak::new(), position: 0, total_bytes: 0 }
    }

    /// Writes one chunk. This blocks.
    pub fn put(&mut self, plain: &[u8]) -> Result<SpilledChunk, ExportError> {
        let spill_file =
            match self.open.upgrade().filter(|_| self.position < SPILL_FILE_BYTES.max(self.total_bytes / 16)) {
                Some(spill_file) => spill_file,
                None => {
                    let file =
                        tempfile::tempfile_in(&self.folder).map_err(|error| temp_file_error(&self.folder, error))?;
                    let spill_file = Arc::new(SpillFile { file, folder: self.folder.clone() });
                    (self.open, self.position) = (Arc::downgrade(&spill_file), 0);
                    spill_file
                }
            };
        let (bytes, position) = (lz4_flex::block::compress(plain), self.position);
        spill_file.file.write_all_at(&bytes, position).map_err(|error| temp_file_error(&self.folder, error))?;
        self.position += bytes.len() as u64;
        self.total_bytes += bytes.len() as u64;
        let crc32c = siltlog_segment::checksum(&bytes);
        Ok(SpilledChunk {
            spill_file,
            position,
            size_bytes: bytes.len() as u32,
            plain_bytes: plain.len() as u32,
            crc32c,
        })
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }
}

impl SpilledChunk {
    /// Reads the chunk back, and checks its checksum. This blocks.
    pub fn read(&self) -> Result<Vec<u8>, ExportError> {
        let mut bytes = vec![0; self.size_bytes as usize];
        let plain = self.spill_file.file.read_exact_at(&mut bytes, self.position).and_then(|()| {
            if siltlog_segment::checksum(&bytes) != self.crc32c {
                return Err(io::Error::other("it did not read back as it was written"));
            }
            lz4_flex::block::decompress(&bytes, self.plain_bytes as usize).map_err(io::Error::other)
        });
        plain.map_err(|error| temp_file_error(&self.spill_file.folder, error))
    }
}

fn temp_file_error(folder: &Path, error: io::Error) -> ExportError {
    ExportError::TempFile { folder: folder.to_owned(), error }
}

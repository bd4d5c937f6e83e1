//! Room on the local disk for what memory cannot hold. The files have no names, so a killed run leaves nothing.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use crate::ExportError;

pub(crate) struct Scratch {
    folder: PathBuf,
    /// A file goes, and gives back its room, with the last thing that was put in it.
    open: Weak<Sheet>,
    position: u64,
    total_bytes: u64,
}

struct Sheet {
    file: File,
    folder: PathBuf,
}

pub(crate) struct Spilled {
    sheet: Arc<Sheet>,
    position: u64,
    size_bytes: u32,
    pub plain_bytes: u32,
    crc32c: u32,
}

/// A file takes this much, or a sixteenth of all that came before it, so that there are never many.
const SHEET_BYTES: u64 = 256 << 20;

impl Scratch {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), open: Weak::new(), position: 0, total_bytes: 0 }
    }

    /// Blocks.
    pub fn put(&mut self, plain: &[u8]) -> Result<Spilled, ExportError> {
        let sheet = match self.open.upgrade().filter(|_| self.position < SHEET_BYTES.max(self.total_bytes / 16)) {
            Some(sheet) => sheet,
            None => {
                let file = tempfile::tempfile_in(&self.folder).map_err(|error| failure(&self.folder, error))?;
                let sheet = Arc::new(Sheet { file, folder: self.folder.clone() });
                (self.open, self.position) = (Arc::downgrade(&sheet), 0);
                sheet
            }
        };
        let (bytes, position) = (lz4_flex::block::compress(plain), self.position);
        sheet.file.write_all_at(&bytes, position).map_err(|error| failure(&self.folder, error))?;
        self.position += bytes.len() as u64;
        self.total_bytes += bytes.len() as u64;
        let crc32c = siltlog_segment::checksum(&bytes);
        Ok(Spilled { sheet, position, size_bytes: bytes.len() as u32, plain_bytes: plain.len() as u32, crc32c })
    }

    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }
}

impl Spilled {
    /// Blocks.
    pub fn read(self) -> Result<Vec<u8>, ExportError> {
        let mut bytes = vec![0; self.size_bytes as usize];
        let plain = self.sheet.file.read_exact_at(&mut bytes, self.position).and_then(|()| {
            if siltlog_segment::checksum(&bytes) != self.crc32c {
                return Err(io::Error::other("it did not read back as it was written"));
            }
            lz4_flex::block::decompress(&bytes, self.plain_bytes as usize).map_err(io::Error::other)
        });
        plain.map_err(|error| failure(&self.sheet.folder, error))
    }
}

fn failure(folder: &Path, error: io::Error) -> ExportError {
    ExportError::Scratch { folder: folder.to_owned(), error }
}

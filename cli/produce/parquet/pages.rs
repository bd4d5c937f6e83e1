//! Gives the Parquet library the bytes of a file, and refuses a page that would not fit in memory.

use std::io::{self, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, Length};

use crate::produce::input::Seekable;
use crate::terminal::size;

/// The file as the Parquet library reads it, with a limit on the size of each page.
#[derive(Clone)]
pub struct PageSource {
    file: Arc<Seekable>,
    memory_bytes: usize,
}

/// Reads the file from a page's header onwards, a little at a time.
pub struct HeaderReader {
    pages: PageSource,
    buffer: Bytes,
    next_start: u64,
}

/// A page header is read this much at a time, which is enough for most.
const HEADER_BYTES: u64 = 1024;
/// In Thrift's compact protocol, this begins the next field of a struct if that is a 32-bit integer.
const NEXT_INTEGER: u8 = 0x15;

impl PageSource {
    pub fn new(file: Seekable, memory_bytes: usize) -> Self {
        Self { file: Arc::new(file), memory_bytes }
    }

    fn check_size(&self, size_bytes: u64) -> Result<()> {
        if size_bytes > self.memory_bytes as u64 / 4 {
            let why = format!("a page or footer of {} is over a quarter of --memory", size(size_bytes));
            return Err(ParquetError::General(why));
        }
        Ok(())
    }
}

impl Length for PageSource {
    fn len(&self) -> u64 {
        self.file.size_bytes()
    }
}

impl ChunkReader for PageSource {
    type T = HeaderReader;

    fn get_read(&self, start: u64) -> Result<HeaderReader> {
        let mut reader = HeaderReader { pages: self.clone(), buffer: Bytes::new(), next_start: start };
        reader.refill()?;
        // The library allocates whatever a header asks for, and has no limit of its own. It also reads the file's last
        // eight bytes through here, which are no header.
        if start + 8 < self.len() {
            self.check_size(decompressed_bytes(&reader.buffer).unwrap_or(0))?;
        }
        Ok(reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.check_size(length as u64)?;
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("the file is cut short".into()));
        }
        Ok(self.file.read(start, length, self.memory_bytes / 8)?)
    }
}

impl HeaderReader {
    fn refill(&mut self) -> Result<()> {
        let length = self.pages.len().saturating_sub(self.next_start).min(HEADER_BYTES);
        if length > 0 {
            self.buffer = self.pages.get_bytes(self.next_start, length as usize)?;
            self.next_start += length;
        }
        Ok(())
    }
}

impl Read for HeaderReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.buffer.is_empty() {
            self.refill()?;
        }
        (&mut self.buffer).reader().read(buffer)
    }
}

/// Returns a page's decompressed size. Its header begins with its type and then this size, as a zigzag varint.
fn decompressed_bytes(header: &[u8]) -> Option<u64> {
    let [NEXT_INTEGER, _, NEXT_INTEGER, varint @ ..] = header else { return None };
    let last = varint.iter().take(5).position(|byte| *byte < 0x80)?;
    Some(varint[..=last].iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)) >> 1)
}

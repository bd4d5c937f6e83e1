//! The body of a packed block: its columns, back to back, in one zstd frame.
//!
//! A single frame lets zstd find a column that repeats another, as a record's key often repeats a field of its value.

use std::io::{self, Write};

use crate::{TRUNCATED, UnpackError, varint};

/// A stream of this size is given zstd blocks of its own, and with them Huffman tables that fit it alone.
const OWN_BLOCK_BYTES: usize = 256;
/// Fewer bytes than this, such as a column's header, share the block of the stream that follows them.
const MIN_BLOCK_BYTES: usize = 64;

/// The most bytes that the body of a block may have.
pub fn max_body_bytes(plain_bytes: usize) -> usize {
    2 * plain_bytes + 1024
}

/// The most items that the columns of a block may have in all. A constant column takes no room in the body, so
/// without this limit a few damaged bytes could ask for any amount of memory.
fn max_items(plain_bytes: usize) -> usize {
    plain_bytes + 1024
}

#[derive(Default)]
pub struct BodyWriter {
    bytes: Vec<u8>,
    /// The positions at which a zstd block must end.
    block_ends: Vec<usize>,
    item_count: usize,
}

impl BodyWriter {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn put_varint(&mut self, value: u64) {
        varint::put(value, &mut self.bytes);
    }

    /// Writes how many items a column has.
    pub fn put_count(&mut self, count: usize) {
        self.item_count += count;
        self.put_varint(count as u64);
    }

    /// Writes bytes that resemble each other more than they do the rest of the body.
    pub fn put_stream<'a>(&mut self, parts: impl IntoIterator<Item = &'a [u8]>) {
        let start = self.len();
        parts.into_iter().for_each(|part| self.bytes.extend_from_slice(part));
        if self.len() - start >= OWN_BLOCK_BYTES {
            if start - self.block_ends.last().unwrap_or(&0) >= MIN_BLOCK_BYTES {
                self.block_ends.push(start);
            }
            self.block_ends.push(self.len());
        }
    }

    /// Whether a reader will accept this body for a block of `plain_bytes`.
    pub fn is_within_limits(&self, plain_bytes: usize) -> bool {
        self.len() <= max_body_bytes(plain_bytes) && self.item_count <= max_items(plain_bytes)
    }

    pub fn compress(&self, level: i32) -> io::Result<Vec<u8>> {
        let mut encoder = zstd::Encoder::new(Vec::new(), level)?;
        encoder.set_pledged_src_size(Some(self.len() as u64))?;
        let mut start = 0;
        for &end in &self.block_ends {
            encoder.write_all(&self.bytes[start..end])?;
            encoder.flush()?;
            start = end;
        }
        encoder.write_all(&self.bytes[start..])?;
        encoder.finish()
    }
}

/// Decompresses a zstd frame, which must declare a size of at most `limit_bytes`.
pub fn decompress(frame: &[u8], limit_bytes: usize) -> Result<Vec<u8>, UnpackError> {
    match zstd::zstd_safe::get_frame_content_size(frame) {
        Ok(Some(size)) if size <= limit_bytes as u64 => zstd::bulk::decompress(frame, size as usize)
            .map_err(|_| UnpackError::Damaged("its zstd frame cannot be decompressed")),
        _ => Err(UnpackError::Damaged("its zstd frame does not declare a possible size")),
    }
}

pub struct BodyReader<'a> {
    rest: &'a [u8],
    items_left: usize,
}

impl<'a> BodyReader<'a> {
    pub fn new(body: &'a [u8], plain_bytes: usize) -> Self {
        Self { rest: body, items_left: max_items(plain_bytes) }
    }

    /// The bytes that have not been read yet.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn varint(&mut self) -> Result<u64, UnpackError> {
        varint::take(&mut self.rest).ok_or(TRUNCATED)
    }

    /// Reads how many items a column has.
    pub fn count(&mut self) -> Result<usize, UnpackError> {
        let count = usize::try_from(self.varint()?).ok().filter(|&count| count <= self.items_left);
        let count = count.ok_or(UnpackError::Damaged("its columns hold more items than its size allows"))?;
        self.items_left -= count;
        Ok(count)
    }

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], UnpackError> {
        self.rest.split_off(..len).ok_or(TRUNCATED)
    }
}

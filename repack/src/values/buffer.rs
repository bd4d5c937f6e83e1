//! The buffer in which one value is put together. Unpacking spends most of its time here.
//!
//! Most items are a few bytes long, and writing a fixed number of bytes is several times quicker than writing an exact
//! number. So a write may leave junk after its item, which the next write covers.

use crate::texts::Span;
use crate::{UnpackError, WRONG_SIZE, varint};

/// The size of a fixed write. It is enough for any number.
const CHUNK_BYTES: usize = 32;

/// Each `put` method writes at the position `at`, and returns the position after what it wrote.
pub struct Buffer {
    bytes: Vec<u8>,
    limit_bytes: usize,
}

impl Buffer {
    pub fn new(limit_bytes: usize) -> Self {
        Self { bytes: Vec::new(), limit_bytes }
    }

    pub fn first(&self, len: usize) -> &[u8] {
        &self.bytes[..len]
    }

    #[inline(always)]
    pub fn put_text(&mut self, at: usize, text: Span, body: &[u8]) -> Result<usize, UnpackError> {
        let source = text.onwards(body);
        match source.first_chunk::<CHUNK_BYTES>() {
            Some(chunk) if text.len() <= CHUNK_BYTES => self.room(at, CHUNK_BYTES)?.copy_from_slice(chunk),
            _ => self.room(at, text.len())?.copy_from_slice(&source[..text.len()]),
        }
        Ok(at + text.len())
    }

    #[inline(always)]
    pub fn put_decimal(&mut self, at: usize, number: i64) -> Result<usize, UnpackError> {
        const GROUP: u64 = 100_000_000;
        const ASCII_ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);
        let room = self.room(at, CHUNK_BYTES)?;
        room[0] = b'-';
        let mut len = usize::from(number < 0);
        let mut put_group = |group: u64, is_first: bool| {
            let digits = eight_digits(group);
            let leading_zeros = if is_first { (digits | 1 << 56).trailing_zeros() as usize / 8 } else { 0 };
            room[len..len + 8].copy_from_slice(&((digits | ASCII_ZEROS) >> (8 * leading_zeros)).to_le_bytes());
            len += 8 - leading_zeros;
        };
        let magnitude = number.unsigned_abs();
        if magnitude < GROUP {
            put_group(magnitude, true);
        } else {
            let (high, middle) = (magnitude / GROUP / GROUP, magnitude / GROUP % GROUP);
            if high > 0 {
                put_group(high, true);
            }
            put_group(middle, high == 0);
            put_group(magnitude % GROUP, false);
        }
        Ok(at + len)
    }

    #[inline(always)]
    pub fn put_varint(&mut self, at: usize, number: i64) -> Result<usize, UnpackError> {
        let (room, mut len) = (self.room(at, varint::MAX_BYTES)?, 0);
        varint::spell(number as u64, |byte| {
            room[len] = byte;
            len += 1;
        });
        Ok(at + len)
    }

    #[inline(always)]
    fn room(&mut self, at: usize, len: usize) -> Result<&mut [u8], UnpackError> {
        if at + len > self.bytes.len() {
            self.grow(at + len)?;
        }
        Ok(&mut self.bytes[at..at + len])
    }

    #[cold]
    fn grow(&mut self, needed_bytes: usize) -> Result<(), UnpackError> {
        let max_bytes = self.limit_bytes + CHUNK_BYTES;
        if needed_bytes > max_bytes {
            return Err(WRONG_SIZE);
        }
        self.bytes.resize(max_bytes.min(2 * needed_bytes), 0);
        Ok(())
    }
}

/// Returns the digits of a number below 100,000,000, one in each byte, with the first digit in the lowest byte.
///
/// A loop over the digits would mispredict a branch for most numbers. Instead, the number is divided into halves of
/// four digits, then of two and then of one, each time by one multiplication for all the parts.
#[inline(always)]
fn eight_digits(number: u64) -> u64 {
    let fours = (number / 10_000) | ((number % 10_000) << 32);
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let twos = hundreds | ((fours - 100 * hundreds) << 16);
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | ((twos - 10 * tens) << 8)
}

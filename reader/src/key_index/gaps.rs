//! Codes a rising sequence of numbers by its gaps, in a Rice code: a gap's high bits as that many zeros, then a one,
//! then its low eight bits. Each byte is filled from its lowest bit, and the last is padded with zeros.

use bytes::{Buf, Bytes};

/// Writes the numbers of one bucket.
#[derive(Default, Clone)]
pub(super) struct GapWriter {
    bytes: Vec<u8>,
    bit_count: usize,
    /// The number from which the next gap is counted.
    next: u64,
}

/// Reads what a [`GapWriter`] has written.
#[derive(Default, Clone)]
pub(super) struct GapReader {
    bytes: Bytes,
    bit_position: usize,
    next: u64,
}

/// The one that ends a gap's zeros, and its low bits. They always lie in two bytes.
const TAIL_BITS: usize = 9;

impl GapWriter {
    /// Appends `number`, which must not be less than the last one. A repeat is left out.
    pub fn push(&mut self, number: u64) {
        let Some(gap) = number.checked_sub(self.next) else {
            return assert_eq!(number + 1, self.next, "about to leave a key out of its index");
        };
        let at = self.bit_count + (gap >> 8) as usize;
        (self.next, self.bit_count) = (number + 1, at + TAIL_BITS);
        self.bytes.resize(self.bit_count.div_ceil(8), 0);
        let [low, high] = ((u16::from(gap as u8) << 1 | 1) << (at % 8)).to_le_bytes();
        self.bytes[at / 8] |= low;
        self.bytes[at / 8 + 1] = high;
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Appends the bucket's number, size and gaps to `shard`. An empty bucket takes no room.
    pub fn write_into(&self, bucket: u8, shard: &mut Vec<u8>) {
        if !self.bytes.is_empty() {
            shard.push(bucket);
            prost::encode_length_delimiter(self.bytes.len(), shard).expect("a vector takes any write");
            shard.extend_from_slice(&self.bytes);
        }
    }
}

impl GapReader {
    /// Splits a shard into its buckets. Returns `None` if it is malformed.
    pub fn split_shard(mut shard: Bytes) -> Option<Vec<(u8, Self)>> {
        let mut buckets = Vec::<(u8, Self)>::new();
        while let Ok(bucket) = shard.try_get_u8() {
            let size_bytes = prost::decode_length_delimiter(&mut shard).ok()?;
            if size_bytes > shard.len() || buckets.last().is_some_and(|(last, _)| *last >= bucket) {
                return None;
            }
            buckets.push((bucket, Self { bytes: shard.split_to(size_bytes), ..Self::default() }));
        }
        Some(buckets)
    }
}

impl Iterator for GapReader {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let (bytes, mut at) = (&self.bytes[..], self.bit_position);
        while bytes.get(at / 8)? >> (at % 8) == 0 {
            at = (at + 1).next_multiple_of(8);
        }
        at += (bytes[at / 8] >> (at % 8)).trailing_zeros() as usize;
        let low_bits = (u16::from_le_bytes([bytes[at / 8], *bytes.get(at / 8 + 1)?]) >> (at % 8 + 1)) as u8;
        let number = self.next + (((at - self.bit_position) as u64) << 8 | u64::from(low_bits));
        (self.next, self.bit_position) = (number + 1, at + TAIL_BITS);
        Some(number)
    }
}

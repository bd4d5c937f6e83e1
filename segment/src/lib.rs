//! Kafka record batches, and their layout in a segment. No I/O.
//!
//! Invariant: bad bytes give an error, never a panic, and cost bounded memory.

mod batch;
mod block;
mod builder;
mod check;
mod codec;
mod error;
mod layout;
mod marker;
mod record;
mod records;
mod rope;
#[cfg(test)]
mod tests;
mod thin;

pub use batch::{Batch, Batches, HEADER_BYTES, LEADER_EPOCH, NO_TIMESTAMP, Sequence};
pub use block::{compress_block, decompress_block};
pub use builder::BatchBuilder;
pub use check::{CheckedBatch, MAX_DECOMPRESSED_BYTES, MAX_HEADERS};
pub use codec::Codec;
pub use error::BatchError;
pub use layout::{BLOCK_BYTES, BlockLayout, FreshSegment};
pub use record::{Header, Record, RecordKey};
pub use records::{RecordSummary, Records};
pub use rope::Rope;
pub use thin::{Placed, Thinned};

/// The CRC32C of `bytes`, as batches and blocks carry it.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC32C of the concatenation of `parts`.
fn checksum_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32Iscsi);
    parts.into_iter().for_each(|part| digest.update(part));
    digest.finalize() as u32
}

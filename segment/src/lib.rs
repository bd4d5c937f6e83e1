//! Validates, builds, reads and filters Kafka record batches, and lays them out in segments. It does no I/O.
//!
//! Invariant: bad bytes give an error, never a panic, and cost bounded memory.

mod batch;
mod block;
mod builder;
mod check;
mod codec;
mod cursor;
mod decompressed;
mod error;
mod filter;
mod foreign;
mod layout;
mod marker;
mod placed;
mod recompress;
mod record;
mod rope;
#[cfg(test)]
mod tests;

pub use batch::{Batch, BatchSequence, Batches, HEADER_BYTES, LEADER_EPOCH, NO_TIMESTAMP};
pub use block::{CompressionSample, compress_block, decompress_block, sample_compression};
pub use builder::BatchBuilder;
pub use check::{CheckedBatch, MAX_DECOMPRESSED_BYTES, MAX_HEADERS};
pub use codec::Codec;
pub use cursor::{RecordSummary, Records};
pub use decompressed::{BatchDecompressor, PRODUCED_PREFIX_BYTES};
pub use error::{BatchError, RefusedRecords};
pub use filter::FilterOutcome;
pub use layout::{BLOCK_BYTES, BlockLayout, FreshSegment};
pub use placed::PlacedBatch;
pub use recompress::{Recompressor, recompress_block};
pub use record::{Header, Record, RecordKey};
pub use rope::Rope;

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

//! Compresses the blocks of sealed segments. Clients never see this compression.

use crate::BatchError;

/// What two pieces of a block say about its size after compression.
pub struct CompressionSample {
    /// The size of the whole block if it compressed as the better of the pieces does.
    pub block_bytes: usize,
    plain_bytes: usize,
}

/// A large block is sampled in pieces of this size.
const SAMPLE_BYTES: usize = 64 << 10;

/// Compresses two pieces of a block. Returns `None` if the block is too small for that to save any time.
pub fn sample_compression(plain: &[u8]) -> Option<CompressionSample> {
    if plain.len() <= 4 * SAMPLE_BYTES {
        return None;
    }
    let size_from = |start: usize| compress(&plain[start..start + SAMPLE_BYTES]).map_or(SAMPLE_BYTES, |out| out.len());
    let sample_bytes = size_from(plain.len() / 8).min(size_from(plain.len() / 8 * 5));
    Some(CompressionSample { block_bytes: plain.len() * sample_bytes / SAMPLE_BYTES, plain_bytes: plain.len() })
}

impl CompressionSample {
    /// It is false for records that are random or already compressed, on which little time should be spent.
    pub fn is_worthwhile(&self) -> bool {
        self.block_bytes <= self.plain_bytes / 100 * 97
    }
}

fn compress(bytes: &[u8]) -> Option<Vec<u8>> {
    zstd::bulk::compress(bytes, zstd::DEFAULT_COMPRESSION_LEVEL).ok()
}

/// Compresses a block with zstd. Returns `None` if that would save less than a tenth of its size.
pub fn compress_block(plain: &[u8]) -> Option<Vec<u8>> {
    if sample_compression(plain).is_some_and(|sample| !sample.is_worthwhile()) {
        return None;
    }
    let compressed = compress(plain).filter(|compressed| compressed.len() <= plain.len() / 10 * 9)?;
    // The result is checked by decompressing it, because it is about to become the only copy of these records.
    decompress_block(&compressed, plain.len()).is_ok_and(|back| back == plain).then_some(compressed)
}

/// Decompresses a block, and fails unless it has exactly `plain_bytes`.
pub fn decompress_block(compressed: &[u8], plain_bytes: usize) -> Result<Vec<u8>, BatchError> {
    let plain = zstd::bulk::decompress(compressed, plain_bytes)?;
    if plain.len() != plain_bytes {
        return Err(BatchError::Decompress("a block is shorter than its index says".into()));
    }
    Ok(plain)
}

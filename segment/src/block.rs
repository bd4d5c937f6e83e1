//! Compresses the blocks of sealed segments. Clients never see this compression.

use crate::BatchError;

/// A large block is first sampled in pieces of this size, so that little time is spent on records that are already
/// compressed.
const SAMPLE_BYTES: usize = 64 << 10;

/// Compresses a block with zstd. Returns `None` if that would save less than a tenth of its size.
pub fn compress_block(plain: &[u8]) -> Option<Vec<u8>> {
    let compress = |bytes: &[u8]| zstd::bulk::compress(bytes, zstd::DEFAULT_COMPRESSION_LEVEL).ok();
    if plain.len() > 4 * SAMPLE_BYTES {
        let samples = [plain.len() / 8, plain.len() / 8 * 5].map(|start| &plain[start..start + SAMPLE_BYTES]);
        if samples.iter().all(|sample| compress(sample).is_none_or(|out| out.len() > SAMPLE_BYTES / 100 * 97)) {
            return None;
        }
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

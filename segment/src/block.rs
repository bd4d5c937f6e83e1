//! The compression of sealed blocks. Clients never see it.

use crate::BatchError;

/// Records that are already compressed are told by this much of a block.
const SAMPLE_BYTES: usize = 64 << 10;

/// The block as zstd, if that saves a tenth of it.
pub fn compress_block(plain: &[u8]) -> Option<Vec<u8>> {
    let compress = |bytes: &[u8]| zstd::bulk::compress(bytes, zstd::DEFAULT_COMPRESSION_LEVEL).ok();
    if plain.len() > 4 * SAMPLE_BYTES {
        let samples = [plain.len() / 8, plain.len() / 8 * 5].map(|start| &plain[start..start + SAMPLE_BYTES]);
        if samples.iter().all(|sample| compress(sample).is_none_or(|out| out.len() > SAMPLE_BYTES / 100 * 97)) {
            return None;
        }
    }
    let compressed = compress(plain).filter(|compressed| compressed.len() <= plain.len() / 10 * 9)?;
    // The plain bytes are about to lose their only other copy.
    decompress_block(&compressed, plain.len()).is_ok_and(|back| back == plain).then_some(compressed)
}

pub fn decompress_block(compressed: &[u8], plain_bytes: usize) -> Result<Vec<u8>, BatchError> {
    let plain = zstd::bulk::decompress(compressed, plain_bytes)?;
    if plain.len() != plain_bytes {
        return Err(BatchError::Decompress("a block is shorter than its index says".into()));
    }
    Ok(plain)
}

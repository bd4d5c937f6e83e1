//! Stores a block of uncompressed batches in few bytes, and gives back the very same bytes. It does no I/O.

/// Why a block cannot be unpacked.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a repacked block does not decode")]
pub struct UnpackError;

pub fn pack(plain: &[u8]) -> Option<Vec<u8>> {
    zstd::bulk::compress(plain, zstd::DEFAULT_COMPRESSION_LEVEL).ok()
}

pub fn unpack(packed: &[u8], plain_bytes: usize) -> Result<Vec<u8>, UnpackError> {
    zstd::bulk::decompress(packed, plain_bytes).ok().filter(|plain| plain.len() == plain_bytes).ok_or(UnpackError)
}

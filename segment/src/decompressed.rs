//! Batches as a repacked block holds them: uncompressed, each behind a prefix that says how it was produced.

use std::io::Read;

use bytes::{Buf, BufMut, Bytes};

use crate::batch::{at, finish_header, flag, set};
use crate::{Batch, BatchError, Codec, HEADER_BYTES};

/// What a batch was like before repacking decompressed it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Produced {
    pub codec: Codec,
    pub size_bytes: u32,
}

/// The size of the codec and the produced size, which come before each batch of a repacked block.
pub const PRODUCED_PREFIX_BYTES: usize = 5;

/// Decompresses batches for repacking. It keeps zstd's context, which takes longer to create than a small batch takes
/// to decompress.
#[derive(Default)]
pub struct BatchDecompressor {
    zstd: zstd::zstd_safe::DCtx<'static>,
}

impl Batch {
    /// Takes the first batch, with its prefix, off the bytes of a repacked block.
    pub fn split_from_repacked(bytes: &mut Bytes) -> Result<Self, BatchError> {
        if bytes.len() < PRODUCED_PREFIX_BYTES {
            return Err(BatchError::Truncated);
        }
        let produced = Produced { codec: Codec::from_id(bytes.get_u8())?, size_bytes: bytes.get_u32() };
        let mut batch = Self::split_from(bytes)?;
        if batch.codec()? != Codec::None {
            return Err(BatchError::Invalid("it lies in a repacked block, and is compressed"));
        }
        batch.produced = Some(produced).filter(|produced| produced.codec != Codec::None);
        Ok(batch)
    }

    /// Appends the prefix that comes before this batch in a repacked block.
    pub fn write_produced_prefix(&self, block: &mut Vec<u8>) {
        assert_eq!(self.codec(), Ok(Codec::None), "about to repack a batch that is still compressed");
        block.put_u8(self.produced.map_or(Codec::None, |produced| produced.codec) as u8);
        block.put_u32(self.produced_bytes() as u32);
    }

    /// Whether the producer compressed this batch, and repacking has decompressed it.
    pub fn is_decompressed(&self) -> bool {
        self.produced.is_some()
    }

    /// The codec that the producer used, and in which consumers get the batch.
    pub fn produced_codec(&self) -> Result<Codec, BatchError> {
        self.produced.map_or_else(|| self.codec(), |produced| Ok(produced.codec))
    }

    /// The size that `retention.bytes` and the index count. Repacking does not change it.
    pub fn produced_bytes(&self) -> usize {
        self.produced.map_or(self.bytes().len(), |produced| produced.size_bytes as usize)
    }
}

impl Produced {
    /// What is left of the produced size when a batch of `before_bytes` shrinks to `after_bytes`.
    pub fn scaled(self, before_bytes: usize, after_bytes: usize) -> Self {
        let body = |size_bytes: usize| size_bytes.saturating_sub(HEADER_BYTES) as u64;
        let body_bytes = (body(self.size_bytes as usize) * body(after_bytes)).div_ceil(body(before_bytes).max(1));
        Self { size_bytes: (HEADER_BYTES as u64 + body_bytes).try_into().unwrap_or(u32::MAX), ..self }
    }
}

impl BatchDecompressor {
    /// Returns the batch with its records uncompressed, unless it would then be larger than `limit_bytes`.
    pub fn decompress(&mut self, batch: &Batch, limit_bytes: usize) -> Result<Batch, BatchError> {
        // The batch's CRC is about to be computed anew, which would hide any damage that it reveals now.
        if !batch.passes_crc() {
            return Err(BatchError::BadCrc);
        }
        let codec = batch.codec()?;
        if codec == Codec::None {
            let fits = batch.bytes().len() <= limit_bytes;
            return if fits { Ok(batch.clone()) } else { Err(BatchError::TooLarge { limit_bytes }) };
        }
        let decoder = match codec {
            Codec::Zstd => {
                // The last batch may have been given up in the middle of a frame.
                let reset = self.zstd.reset(zstd::zstd_safe::ResetDirective::SessionOnly);
                reset.expect("zstd can always end a session");
                Box::new(zstd::stream::read::Decoder::with_context(batch.body(), &mut self.zstd))
            }
            codec => codec.decoder(batch.body(), limit_bytes)?,
        };
        let mut bytes = Vec::with_capacity(limit_bytes.min(4 * batch.bytes().len()));
        bytes.extend_from_slice(&batch.bytes()[..HEADER_BYTES]);
        decoder.take(limit_bytes as u64).read_to_end(&mut bytes)?;
        if bytes.len() > limit_bytes {
            return Err(BatchError::TooLarge { limit_bytes });
        }
        set(&mut bytes, at::ATTRIBUTES, &(batch.attributes() & !flag::CODEC).to_be_bytes());
        finish_header(&mut bytes, batch.record_count());
        let mut decompressed = Batch::split_from(&mut bytes.into())?;
        decompressed.produced = Some(Produced { codec, size_bytes: batch.bytes().len() as u32 });
        Ok(decompressed)
    }
}

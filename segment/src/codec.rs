use std::borrow::Cow;
use std::io::{self, BufReader, Cursor, Read, Write};

use crate::BatchError;

/// How a batch's records are compressed. The numbers are Kafka's.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

/// Opens the Java client's snappy framing; a version and a least compatible version follow.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// Snappy's best case is a three-byte copy of 64 bytes.
const SNAPPY_MAX_RATIO: usize = 22;

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(crate) fn from_id(id: u8) -> Result<Self, BatchError> {
        Self::ALL.get(usize::from(id)).copied().ok_or(BatchError::UnknownCodec(id))
    }

    /// Streams the records out of `body`.
    pub(crate) fn reader(self, body: &[u8], limit_bytes: usize) -> Result<BufReader<Box<dyn Read + '_>>, BatchError> {
        let stream: Box<dyn Read> = match self {
            Self::None => Box::new(body),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(body)),
            Self::Snappy => Box::new(Cursor::new(unsnap(body, limit_bytes)?)),
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(body)),
            Self::Zstd => Box::new(zstd::stream::read::Decoder::with_buffer(body)?),
        };
        Ok(BufReader::with_capacity(32 << 10, stream))
    }

    pub(crate) fn decompress(self, body: &[u8], limit_bytes: usize) -> Result<Cow<'_, [u8]>, BatchError> {
        if self == Self::None {
            return Ok(body.into());
        }
        let mut records = Vec::new();
        self.reader(body, limit_bytes)?.take(limit_bytes as u64 + 1).read_to_end(&mut records)?;
        if records.len() > limit_bytes {
            return Err(BatchError::TooLarge { limit_bytes });
        }
        Ok(records.into())
    }

    pub(crate) fn compress(self, records: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => out.write_all(records),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::default());
                encoder.write_all(records)?;
                encoder.try_finish()
            }
            Self::Snappy => out.write_all(&snap::raw::Encoder::new().compress_vec(records)?),
            Self::Lz4 => {
                let frame = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, out);
                encoder.write_all(records)?;
                Ok(encoder.try_finish()?)
            }
            Self::Zstd => out.write_all(&zstd::bulk::compress(records, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        }
    }
}

/// Snappy comes as one raw block (librdkafka) or as length-prefixed blocks behind a header (Java).
fn unsnap(body: &[u8], limit_bytes: usize) -> Result<Vec<u8>, BatchError> {
    let mut records = Vec::new();
    if !body.starts_with(XERIAL_MAGIC) {
        unsnap_block(body, limit_bytes, &mut records)?;
        return Ok(records);
    }
    let cut_short = || BatchError::Decompress("a snappy block is cut short".into());
    let mut rest = body;
    while !rest.is_empty() {
        if rest.starts_with(XERIAL_MAGIC) {
            rest.split_off(..XERIAL_HEADER_BYTES).ok_or_else(cut_short)?;
            continue;
        }
        let (len, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
        rest = after;
        let block = rest.split_off(..u32::from_be_bytes(*len) as usize).ok_or_else(cut_short)?;
        unsnap_block(block, limit_bytes, &mut records)?;
    }
    Ok(records)
}

fn unsnap_block(block: &[u8], limit_bytes: usize, out: &mut Vec<u8>) -> Result<(), BatchError> {
    let len = snap::raw::decompress_len(block).map_err(io::Error::from)?;
    // The length is the sender's word, and is allocated before the block proves it.
    if len > block.len() * SNAPPY_MAX_RATIO {
        return Err(BatchError::Decompress("a snappy block claims more than it can hold".into()));
    }
    let start = out.len();
    if start + len > limit_bytes {
        return Err(BatchError::TooLarge { limit_bytes });
    }
    out.resize(start + len, 0);
    snap::raw::Decoder::new().decompress(block, &mut out[start..]).map_err(io::Error::from)?;
    Ok(())
}

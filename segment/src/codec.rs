//! Kafka's compression codecs: streaming decoders, encoders, and the memory that a decoder needs.

use std::io::{self, BufReader, BufWriter, Cursor, Read, Write};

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

/// The Java client's snappy framing begins with these bytes. A version and a least compatible version follow.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// Snappy's best case is a three-byte copy of 64 bytes.
const SNAPPY_MAX_RATIO: usize = 22;
const STREAM_BUFFER_BYTES: usize = 32 << 10;
/// Records of up to this size are compressed in one call, which is quicker than a stream.
const MAX_UNSTREAMED_BYTES: usize = 1 << 20;
/// The zstd decoder refuses a frame that asks for a larger window than this.
const ZSTD_MAX_WINDOW_BYTES: u64 = 128 << 20;

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(crate) fn from_id(id: u8) -> Result<Self, BatchError> {
        Self::ALL.get(usize::from(id)).copied().ok_or(BatchError::UnknownCodec(id))
    }

    /// Returns a stream of the decompressed records. Snappy cannot be streamed, so it is decompressed at once, and
    /// fails beyond `limit_bytes`.
    pub(crate) fn decoder(self, body: &[u8], limit_bytes: usize) -> Result<Box<dyn Read + '_>, BatchError> {
        Ok(match self {
            Self::None => Box::new(body),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(body)),
            Self::Snappy => Box::new(Cursor::new(decompress_snappy(body, limit_bytes)?)),
            Self::Lz4 => Box::new(lz4_flex::frame::FrameDecoder::new(body)),
            Self::Zstd => Box::new(zstd::stream::read::Decoder::with_buffer(body)?),
        })
    }

    /// Like [`Self::decoder`], but buffered, for reading a byte at a time.
    pub(crate) fn reader(self, body: &[u8], limit_bytes: usize) -> Result<BufReader<Box<dyn Read + '_>>, BatchError> {
        Ok(BufReader::with_capacity(STREAM_BUFFER_BYTES, self.decoder(body, limit_bytes)?))
    }

    /// Estimates the memory that the decoder of `body` takes. It depends on the settings that the producer compressed
    /// with.
    pub(crate) fn decoder_bytes(self, body: &[u8]) -> Result<usize, BatchError> {
        match self {
            Self::None | Self::Gzip => Ok(0),
            Self::Snappy => {
                let mut total_bytes = 0;
                for_each_snappy_block(body, |block| snappy_plain_bytes(block).map(|len| total_bytes += len))?;
                Ok(total_bytes)
            }
            // The frame's sixth byte gives the size of its blocks, of which the decoder holds up to three.
            Self::Lz4 => Ok(body.get(5).map_or(0, |descriptor| 3 << (8 + 2 * (descriptor >> 4 & 7)))),
            Self::Zstd => Ok(zstd_window_bytes(body)),
        }
    }

    /// Like [`Self::compress`], for records that `write` supplies piece by piece. They must total exactly `size_bytes`.
    pub(crate) fn compress_stream(
        self,
        size_bytes: usize,
        out: &mut Vec<u8>,
        write: impl FnOnce(&mut dyn Write) -> Result<(), BatchError>,
    ) -> Result<(), BatchError> {
        if size_bytes <= MAX_UNSTREAMED_BYTES || self == Self::Snappy {
            let mut records = Vec::with_capacity(size_bytes);
            write(&mut records)?;
            return Ok(self.compress(&records, out)?);
        }
        let mut encoder: Box<dyn Write> = match self {
            Self::None | Self::Snappy => Box::new(out),
            // Each of these encoders ends its stream when it is dropped, which cannot fail in memory.
            Self::Gzip => Box::new(flate2::write::GzEncoder::new(out, flate2::Compression::default())),
            Self::Lz4 => Box::new(lz4_encoder(out).auto_finish()),
            Self::Zstd => {
                let mut encoder = zstd::stream::write::Encoder::new(out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
                // Some clients cannot read a large frame that does not state its size.
                encoder.set_pledged_src_size(Some(size_bytes as u64))?;
                Box::new(encoder.on_finish(drop))
            }
        };
        let mut buffered = BufWriter::with_capacity(STREAM_BUFFER_BYTES, &mut encoder);
        write(&mut buffered)?;
        Ok(buffered.into_inner().map(drop).map_err(io::IntoInnerError::into_error)?)
    }

    /// Appends the compressed `records` to `out`.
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
                let mut encoder = lz4_encoder(out);
                encoder.write_all(records)?;
                Ok(encoder.try_finish()?)
            }
            Self::Zstd => out.write_all(&zstd::bulk::compress(records, zstd::DEFAULT_COMPRESSION_LEVEL)?),
        }
    }
}

fn lz4_encoder(out: &mut Vec<u8>) -> lz4_flex::frame::FrameEncoder<&mut Vec<u8>> {
    let frame = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
    lz4_flex::frame::FrameEncoder::with_frame_info(frame, out)
}

/// The largest window among the frames of `body` (RFC 8878, section 3.1.1.1).
fn zstd_window_bytes(mut body: &[u8]) -> usize {
    let mut largest_bytes = 0;
    while let Ok(frame_bytes @ 1..) = zstd::zstd_safe::find_frame_compressed_size(body) {
        let content_bytes = zstd::zstd_safe::get_frame_content_size(body).ok().flatten();
        let window_bytes = match body {
            [_, _, _, _, flags, descriptor, ..] if flags & 0x20 == 0 => {
                (1u64 << (7 + (descriptor >> 3))) * u64::from(8 + (descriptor & 7))
            }
            // A frame with the single-segment flag has no window descriptor: its window is its whole content.
            _ => u64::MAX,
        };
        largest_bytes = largest_bytes.max(window_bytes.min(content_bytes.unwrap_or(u64::MAX)));
        body = body.get(frame_bytes..).unwrap_or_default();
    }
    largest_bytes.min(ZSTD_MAX_WINDOW_BYTES) as usize
}

/// Calls `visit` with each snappy block. librdkafka sends one raw block, and the Java client sends a header and then
/// length-prefixed blocks.
fn for_each_snappy_block(
    body: &[u8],
    mut visit: impl FnMut(&[u8]) -> Result<(), BatchError>,
) -> Result<(), BatchError> {
    if !body.starts_with(XERIAL_MAGIC) {
        return visit(body);
    }
    let cut_short = || BatchError::Decompress("a snappy block is cut short".into());
    let mut remaining = body;
    while !remaining.is_empty() {
        if remaining.starts_with(XERIAL_MAGIC) {
            remaining.split_off(..XERIAL_HEADER_BYTES).ok_or_else(cut_short)?;
            continue;
        }
        let (len, after) = remaining.split_first_chunk().ok_or_else(cut_short)?;
        remaining = after;
        visit(remaining.split_off(..u32::from_be_bytes(*len) as usize).ok_or_else(cut_short)?)?;
    }
    Ok(())
}

fn snappy_plain_bytes(block: &[u8]) -> Result<usize, BatchError> {
    let len = snap::raw::decompress_len(block).map_err(io::Error::from)?;
    // The sender states this length, and it is allocated before the block is decompressed, so a false one must not be
    // trusted.
    if len > block.len() * SNAPPY_MAX_RATIO {
        return Err(BatchError::Decompress("a snappy block claims more than it can hold".into()));
    }
    Ok(len)
}

fn decompress_snappy(body: &[u8], limit_bytes: usize) -> Result<Vec<u8>, BatchError> {
    let mut records = Vec::new();
    for_each_snappy_block(body, |block| {
        let (start, len) = (records.len(), snappy_plain_bytes(block)?);
        if start + len > limit_bytes {
            return Err(BatchError::TooLarge { limit_bytes });
        }
        records.resize(start + len, 0);
        snap::raw::Decoder::new().decompress(block, &mut records[start..]).map_err(io::Error::from)?;
        Ok(())
    })?;
    Ok(records)
}

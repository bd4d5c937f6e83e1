//! Decompresses gzip and zstd as a stream, and refuses a decompression bomb.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use flate2::read::MultiGzDecoder;

use super::Stream;
use crate::terminal::size;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Zstd,
}

/// Counts the compressed bytes as the decoder reads them.
struct CountingReader {
    stream: Stream,
    read_bytes: Arc<AtomicU64>,
}

/// A decoder's output, which fails if it grows too much against the compressed bytes read so far.
struct BoundedDecoder {
    codec: Codec,
    decoder: Stream,
    compressed_bytes: Arc<AtomicU64>,
    plain_bytes: u64,
    max_window_bytes: u64,
}

/// A gzip stream that grows more than this is taken for a bomb. Wide records that differ in one number shrink up to 150
/// times, while one repeated byte shrinks 230 times at the fastest level and 1,030 times at the best.
const MAX_GZIP_RATIO: u64 = 200;
/// The limit for zstd is higher: its matches are far longer, so those same records shrink thousands of times.
const MAX_ZSTD_RATIO: u64 = 5000;
/// Up to this decompressed size, any ratio is accepted.
const UNCHECKED_BYTES: u64 = 64 << 20;
/// The base-2 logarithm of the largest window that zstd supports.
const MAX_WINDOW_LOG: u32 = 31;

pub fn decompress(codec: Codec, stream: Stream, memory_bytes: usize) -> io::Result<Stream> {
    let compressed_bytes = Arc::<AtomicU64>::default();
    let counted = CountingReader { stream, read_bytes: compressed_bytes.clone() };
    let window_log = (memory_bytes / 4).ilog2().min(MAX_WINDOW_LOG);
    let decoder: Stream = match codec {
        Codec::Gzip => Box::new(MultiGzDecoder::new(counted)),
        Codec::Zstd => {
            let mut decoder = zstd::Decoder::new(counted)?;
            decoder.window_log_max(window_log)?;
            Box::new(decoder)
        }
    };
    Ok(Box::new(BoundedDecoder { codec, decoder, compressed_bytes, plain_bytes: 0, max_window_bytes: 1 << window_log }))
}

impl Read for CountingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).inspect(|count| _ = self.read_bytes.fetch_add(*count as u64, Relaxed))
    }
}

impl Read for BoundedDecoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| self.explain(error))?;
        self.plain_bytes += count as u64;
        let (max_ratio, program) = match self.codec {
            Codec::Gzip => (MAX_GZIP_RATIO, "zcat"),
            Codec::Zstd => (MAX_ZSTD_RATIO, "zstdcat"),
        };
        if self.plain_bytes > UNCHECKED_BYTES.max(max_ratio * self.compressed_bytes.load(Relaxed)) {
            return Err(io::Error::other(format!(
                "it grows over {max_ratio} times when decompressed, which is taken for a decompression bomb; if it is \
                 none, pipe it in through {program}"
            )));
        }
        Ok(count)
    }
}

impl BoundedDecoder {
    fn explain(&self, error: io::Error) -> io::Error {
        let name = if self.codec == Codec::Gzip { "gzip" } else { "zstd" };
        let why = match error.kind() {
            io::ErrorKind::Interrupted => return error,
            io::ErrorKind::UnexpectedEof => format!("its {name} stream is cut short"),
            _ if error.to_string().contains("too much memory") => format!(
                "its zstd window is over {}, and may take at most a quarter of --memory",
                size(self.max_window_bytes)
            ),
            _ => format!("its {name} stream cannot be read: {error}"),
        };
        io::Error::other(why)
    }
}

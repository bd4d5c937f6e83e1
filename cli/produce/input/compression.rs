//! Decompresses gzip and zstd as a stream, and refuses a bomb.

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

struct Counted {
    stream: Stream,
    read_bytes: Arc<AtomicU64>,
}

struct Decompressed {
    codec: Codec,
    decoder: Stream,
    compressed_bytes: Arc<AtomicU64>,
    plain_bytes: u64,
    max_window_bytes: u64,
}

/// Wide records that differ in one number shrink up to 150 times. One byte repeated shrinks 230 times at the fastest
/// level, and 1,030 times at the best.
const MAX_GZIP_RATIO: u64 = 200;
/// zstd's matches are far longer, so those same records shrink thousands of times.
const MAX_ZSTD_RATIO: u64 = 5000;
/// Up to this size, any ratio passes.
const FREE_BYTES: u64 = 64 << 20;
/// zstd has no larger window.
const MAX_WINDOW_LOG: u32 = 31;

pub fn decompress(codec: Codec, stream: Stream, memory_bytes: usize) -> io::Result<Stream> {
    let compressed_bytes = Arc::<AtomicU64>::default();
    let counted = Counted { stream, read_bytes: compressed_bytes.clone() };
    let window_log = (memory_bytes / 4).ilog2().min(MAX_WINDOW_LOG);
    let decoder: Stream = match codec {
        Codec::Gzip => Box::new(MultiGzDecoder::new(counted)),
        Codec::Zstd => {
            let mut decoder = zstd::Decoder::new(counted)?;
            decoder.window_log_max(window_log)?;
            Box::new(decoder)
        }
    };
    Ok(Box::new(Decompressed { codec, decoder, compressed_bytes, plain_bytes: 0, max_window_bytes: 1 << window_log }))
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).inspect(|count| _ = self.read_bytes.fetch_add(*count as u64, Relaxed))
    }
}

impl Read for Decompressed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| self.explain(error))?;
        self.plain_bytes += count as u64;
        let (max_ratio, program) = match self.codec {
            Codec::Gzip => (MAX_GZIP_RATIO, "zcat"),
            Codec::Zstd => (MAX_ZSTD_RATIO, "zstdcat"),
        };
        if self.plain_bytes > FREE_BYTES.max(max_ratio * self.compressed_bytes.load(Relaxed)) {
            return Err(io::Error::other(format!(
                "it grows over {max_ratio} times when decompressed, which is taken for a decompression bomb; if it is \
                 none, pipe it in through {program}"
            )));
        }
        Ok(count)
    }
}

impl Decompressed {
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

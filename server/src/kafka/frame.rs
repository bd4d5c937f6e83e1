//! Length-prefixed frames, in and out.

use std::io::IoSlice;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::{BufMut, Bytes};
use siltlog_segment::Rope;
use siltlog_store::{Budget, Grant};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

/// Kafka's `socket.request.max.bytes`.
pub(super) const MAX_FRAME_BYTES: usize = 100 << 20;
/// An API key, a version and a correlation id.
const MIN_FRAME_BYTES: usize = 8;
/// So much of a frame is read on trust. A claim of a great size with nothing behind it takes no room from anyone.
const TRUSTED_BYTES: usize = 64 << 10;
/// What a request costs beside its bytes while it waits for its commit.
const REQUEST_BYTES: usize = 1 << 10;
/// Kafka's `connections.max.idle.ms`.
const IDLE: Duration = Duration::from_secs(600);
/// A client that stops in the middle of a frame is holding memory that others may need.
const READ_STALL: Duration = Duration::from_secs(10);
const WRITE_STALL: Duration = Duration::from_secs(60);
const SLOWEST_BYTES_PER_SECOND: usize = 32 << 10;

pub(super) struct Frame {
    pub bytes: Bytes,
    /// Held for frames that are too large to read on trust.
    pub memory: Option<Grant>,
}

pub(super) fn cost(frame_bytes: usize) -> usize {
    frame_bytes + REQUEST_BYTES
}

/// The next frame, or `None` if the client has left or been idle for long.
pub(super) async fn read(socket: &mut (impl AsyncRead + Unpin), budget: &Budget) -> anyhow::Result<Option<Frame>> {
    let Ok(Ok(size)) = timeout(IDLE, socket.read_i32()).await else { return Ok(None) };
    let size_bytes = match usize::try_from(size) {
        Ok(size_bytes @ MIN_FRAME_BYTES..=MAX_FRAME_BYTES) => size_bytes,
        _ if size >> 16 == 0x1603 => bail!("it began a TLS handshake, and this port speaks plain text"),
        _ if matches!(&size.to_be_bytes(), b"GET " | b"POST" | b"HEAD") => {
            bail!("it spoke HTTP, and this is the Kafka port")
        }
        _ => bail!("it announced a request of {size} bytes; the limits are {MIN_FRAME_BYTES} and {MAX_FRAME_BYTES}"),
    };
    let mut bytes = Vec::with_capacity(size_bytes.min(TRUSTED_BYTES));
    fill(socket, &mut bytes, size_bytes.min(TRUSTED_BYTES)).await?;
    let mut memory = None;
    if size_bytes > TRUSTED_BYTES {
        memory = Some(budget.take(cost(size_bytes)).await);
        bytes.reserve_exact(size_bytes - bytes.len());
        fill(socket, &mut bytes, size_bytes).await?;
    }
    Ok(Some(Frame { bytes: bytes.into(), memory }))
}

async fn fill(socket: &mut (impl AsyncRead + Unpin), bytes: &mut Vec<u8>, size_bytes: usize) -> anyhow::Result<()> {
    let deadline = Instant::now() + READ_STALL + Duration::from_secs((size_bytes / SLOWEST_BYTES_PER_SECOND) as u64);
    while bytes.len() < size_bytes {
        let left = size_bytes - bytes.len();
        let read = timeout_at(deadline.min(Instant::now() + READ_STALL), socket.read_buf(&mut bytes.limit(left))).await;
        ensure!(read.context("it stalled in the middle of a request")?? > 0, "it left in the middle of a request");
    }
    Ok(())
}

pub(super) async fn write(socket: &mut (impl AsyncWrite + Unpin), frames: Rope) -> std::io::Result<()> {
    let pieces = frames.into_pieces();
    let mut slices: Vec<IoSlice<'_>> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match timeout(WRITE_STALL, socket.write_vectored(rest)).await?? {
            0 => return Err(std::io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut rest, written),
        }
    }
    Ok(())
}

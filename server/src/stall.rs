//! How long a door waits for a client that has stopped sending or reading.

use std::io::IoSlice;
use std::time::Duration;

use anyhow::Context;
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};

/// A request of up to this size is read on trust.
pub(crate) const TRUSTED_BYTES: usize = 64 << 10;
/// So is this much of a larger one. A claim of a great size with nothing behind it takes no room from anyone.
pub(crate) const EARNEST_BYTES: usize = 8 << 10;
pub(crate) const READ_STALL: Duration = Duration::from_secs(10);
pub(crate) const WRITE_STALL: Duration = Duration::from_secs(60);
/// A stalled client gets only this long if it holds memory that others are waiting for.
pub(crate) const STALL_WHEN_WANTED: Duration = Duration::from_secs(2);
/// A request that comes slower than this counts as stalled, for that purpose.
const SLOW_BYTES_PER_SECOND: f64 = 64.0 * 1024.0;

/// When more of a request was due, of which `size_bytes` have come since it `began`.
pub(crate) fn due(began: Instant, size_bytes: usize) -> Instant {
    (began + Duration::from_secs_f64(size_bytes as f64 / SLOW_BYTES_PER_SECOND)).min(Instant::now())
}

/// Gives up on a step after `patience`, or soon after it was `due` if others are waiting for `memory`.
pub(crate) async fn unless_stalled<T>(
    step: impl Future<Output = T>,
    patience: Duration,
    due: Instant,
    memory: Option<&Grant>,
) -> Option<T> {
    let wanted = async {
        let Some(memory) = memory else { return std::future::pending().await };
        sleep_until(due + STALL_WHEN_WANTED).await;
        memory.wanted().await;
    };
    tokio::select! {
        biased;
        done = timeout(patience, step) => done.ok(),
        () = wanted => None,
    }
}

/// `memory` is what the frames hold of a budget, if anything.
pub(crate) async fn write(
    socket: &mut (impl AsyncWrite + Unpin),
    frames: Rope,
    memory: Option<&Grant>,
) -> anyhow::Result<()> {
    let pieces = frames.into_pieces();
    let mut slices: Vec<IoSlice<'_>> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let written = unless_stalled(socket.write_vectored(rest), WRITE_STALL, Instant::now(), memory).await;
        match written.context("it is not reading its answer")?? {
            0 => return Err(std::io::Error::from(std::io::ErrorKind::WriteZero).into()),
            written => IoSlice::advance_slices(&mut rest, written),
        }
    }
    // TLS holds back what the socket has not taken.
    let flushed = unless_stalled(socket.flush(), WRITE_STALL, Instant::now(), memory).await;
    Ok(flushed.context("it is not reading its answer")??)
}

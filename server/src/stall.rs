//! Gives up on a client that has stopped sending or reading.

use std::io::IoSlice;
use std::time::Duration;

use anyhow::Context;
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep_until, timeout};

/// A client that reads nothing of its response for this long is given up on.
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// A stalled client gets only this long if it holds memory that others are waiting for.
pub(crate) const CONTENDED_TIMEOUT: Duration = Duration::from_secs(2);

/// Waits for one read or write, and returns `None` if that takes longer than `max_wait`. If others are waiting for
/// `memory`, it gives up as early as [`CONTENDED_TIMEOUT`] after `due_at`.
pub(crate) async fn unless_stalled<T>(
    io: impl Future<Output = T>,
    max_wait: Duration,
    due_at: Instant,
    memory: Option<&Grant>,
) -> Option<T> {
    let memory_is_needed = async {
        let Some(memory) = memory else { return std::future::pending().await };
        sleep_until(due_at + CONTENDED_TIMEOUT).await;
        memory.contended().await;
    };
    tokio::select! {
        biased;
        done = timeout(max_wait, io) => done.ok(),
        () = memory_is_needed => None,
    }
}

/// Writes and flushes all of `frames`, and fails if the other end stops reading. `memory` is the grant that covers the
/// frames, if they have one.
pub(crate) async fn write(
    socket: &mut (impl AsyncWrite + Unpin),
    frames: Rope,
    memory: Option<&Grant>,
) -> anyhow::Result<()> {
    let pieces = frames.into_pieces();
    let mut slices: Vec<IoSlice<'_>> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
    let mut unsent = &mut slices[..];
    while !unsent.is_empty() {
        let written = unless_stalled(socket.write_vectored(unsent), WRITE_TIMEOUT, Instant::now(), memory).await;
        match written.context("it is not reading its answer")?? {
            0 => return Err(std::io::Error::from(std::io::ErrorKind::WriteZero).into()),
            written => IoSlice::advance_slices(&mut unsent, written),
        }
    }
    // TLS buffers whatever the socket has not taken yet, and would not send it without a flush.
    let flushed = unless_stalled(socket.flush(), WRITE_TIMEOUT, Instant::now(), memory).await;
    Ok(flushed.context("it is not reading its answer")??)
}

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

/// Gives up on a step after `max_wait`, or soon after it was `due` if others are waiting for `memory`.
pub(crate) async fn unless_stalled<T>(
    step: impl Future<Output = T>,
    max_wait: Duration,
    due: Instant,
    memory: Option<&Grant>,
) -> Option<T> {
    let wanted = async {
        let Some(memory) = memory else { return std::future::pending().await };
        sleep_until(due + CONTENDED_TIMEOUT).await;
        memory.contended().await;
    };
    tokio::select! {
        biased;
        done = timeout(max_wait, step) => done.ok(),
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
        let written = unless_stalled(socket.write_vectored(rest), WRITE_TIMEOUT, Instant::now(), memory).await;
        match written.context("it is not reading its answer")?? {
            0 => return Err(std::io::Error::from(std::io::ErrorKind::WriteZero).into()),
            written => IoSlice::advance_slices(&mut rest, written),
        }
    }
    // TLS holds back what the socket has not taken.
    let flushed = unless_stalled(socket.flush(), WRITE_TIMEOUT, Instant::now(), memory).await;
    Ok(flushed.context("it is not reading its answer")??)
}

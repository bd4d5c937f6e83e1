//! Gathers the batches of all streams and partitions in the open segment, and decides when to cut it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::{Manifest, OrderingGroup, SubmitError, producer_reaction_time};
use siltlog_store::Grant;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::flush::{AdmittedBatch, BufferedAppend, OutcomeReceiver, flush};
use crate::waiter::StreamShared;
use crate::{DatedIdempotencyKey, WriterOptions};

/// A segment this large is cut without waiting for the flush interval.
const FULL_BYTES: usize = 8 << 20;
/// What has piled up during a stall is cut into segments of about this size.
const MAX_SEGMENT_BYTES: usize = 4 * FULL_BYTES;
/// The writer counts as stalled once its oldest submission has been first in the queue for this long plus a flush
/// interval.
const STALL_THRESHOLD: Duration = Duration::from_secs(1);
/// How often the flush task checks whether a stall is over. Watching for commits is not enough, because a stall also
/// ends when its submissions fail.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The handle through which appends enter the open segment. A background task, [`flush_forever`], cuts the segments.
pub(crate) struct SegmentCutter {
    shared: Arc<BatcherShared>,
    /// The flush task stops when this is dropped.
    _alive: oneshot::Sender<()>,
}

/// What the [`Batcher`] shares with its flush task.
struct BatcherShared {
    open: Mutex<OpenSegment>,
    /// Wakes the flush task when the open segment may have become ready to cut.
    grown: Notify,
    manifest: Manifest,
    flush_interval: Duration,
}

/// The appends that will make up the next segment, in order of arrival.
#[derive(Default)]
struct OpenSegment {
    appends: Vec<BufferedAppend>,
    size_bytes: usize,
    /// The flush task wants to be woken when `size_bytes` reaches this.
    wake_at_bytes: usize,
}

impl SegmentCutter {
    pub fn start(manifest: Manifest, options: WriterOptions) -> Self {
        let (open, grown, flush_interval) = (Mutex::default(), Notify::new(), options.flush_interval);
        let shared = Arc::new(BatcherShared { open, grown, manifest: manifest.clone(), flush_interval });
        let (alive, dropped) = oneshot::channel();
        let flush_task = flush_forever(shared.clone(), manifest.clone(), options);
        manifest.host().spawn(async {
            tokio::select! {
                biased;
                _ = dropped => {}
                () = flush_task => {}
            }
        });
        Self { shared, _alive: alive }
    }

    /// Adds an append to the open segment. Its batches all go into the same segment, and `memory` is held until they
    /// have an outcome.
    pub fn push(
        &self,
        batches: Vec<AdmittedBatch>,
        idempotency_key: Option<DatedIdempotencyKey>,
        stream: &StreamShared,
        memory: Grant,
    ) -> OutcomeReceiver {
        let (reply, outcomes) = oneshot::channel();
        let size_bytes = batches.iter().map(|admitted| admitted.batch.size_bytes()).sum();
        let mut open = self.shared.open.lock();
        let in_flight = stream.window.enter(size_bytes);
        open.size_bytes += size_bytes;
        if open.size_bytes >= open.wake_at_bytes || in_flight.is_producer_blocked() {
            self.shared.grown.notify_one();
        }
        let (batch_count, ordering_group) = (batches.len(), stream.ordering_group.clone());
        open.appends.push(BufferedAppend {
            batches,
            batch_count,
            size_bytes,
            ordering_group,
            idempotency_key,
            reply,
            in_flight,
            _memory: memory,
        });
        outcomes
    }

    /// Fails the appends of `ordering_group` that are still in the open segment. Returns whether there were any.
    pub fn withdraw(&self, ordering_group: &OrderingGroup, cause: &str) -> bool {
        self.shared.open.lock().fail_where(|append| append.ordering_group == *ordering_group, cause)
    }

    /// How long the store has kept this writer's submissions waiting, if that is longer than a commit should take.
    pub fn stalled_for(&self) -> Option<Duration> {
        self.shared.stalled_for()
    }
}

impl OpenSegment {
    /// Fails the matching appends with `cause`, and returns whether there were any. It also breaks their ordering
    /// groups, so that no later append overtakes their resends.
    fn fail_where(&mut self, should_fail: impl Fn(&BufferedAppend) -> bool, cause: &str) -> bool {
        let count = self.appends.len();
        for append in self.appends.extract_if(.., |append| should_fail(append)) {
            self.size_bytes -= append.size_bytes;
            append.ordering_group.mark_failed();
            let _ = append.reply.send(Err(SubmitError::NotStored(cause.into())));
        }
        self.appends.len() < count
    }

    /// Takes the appends for the next segment, oldest first.
    fn cut(&mut self) -> Vec<BufferedAppend> {
        // If an append of a broken ordering group went into the segment, the segment would fail for all the other
        // producers too.
        self.fail_where(|append| append.ordering_group.has_failed(), "an earlier write failed");
        let mut size_bytes = 0;
        let last = self.appends.iter().position(|append| {
            size_bytes += append.size_bytes;
            size_bytes >= MAX_SEGMENT_BYTES
        });
        let remaining = self.appends.split_off(last.map_or(self.appends.len(), |last| last + 1));
        self.size_bytes -= size_bytes;
        std::mem::replace(&mut self.appends, remaining)
    }

    /// Whether every producer in the segment has a full window, and so can send no more until it is acknowledged.
    fn are_all_producers_blocked(&self) -> bool {
        self.appends.iter().all(|append| append.in_flight.is_producer_blocked())
    }
}

impl BatcherShared {
    fn stalled_for(&self) -> Option<Duration> {
        self.manifest.oldest_submission_wait().filter(|waited| *waited > STALL_THRESHOLD + self.flush_interval)
    }

    /// Waits until the open segment holds at least `size_bytes`.
    async fn wait_for_size(&self, size_bytes: usize) {
        self.wait_for_size_or(size_bytes, |_| false).await;
    }

    /// Waits until the open segment holds at least `size_bytes`, or `is_ready` accepts it.
    async fn wait_for_size_or(&self, size_bytes: usize, is_ready: fn(&OpenSegment) -> bool) {
        loop {
            {
                let mut open = self.open.lock();
                if open.size_bytes >= size_bytes || is_ready(&open) {
                    return;
                }
                open.wake_at_bytes = size_bytes;
            }
            self.grown.notified().await;
        }
    }

    /// Waits until `due_at`, which is a flush interval after the last cut. A segment of `full_bytes` ends the wait at
    /// once. Blocked producers end it only in its second half, so they at most double the number of flushes.
    async fn wait_for_flush_interval(&self, due_at: Instant, full_bytes: usize) {
        if Instant::now() < due_at {
            let full = self.wait_for_size(full_bytes);
            let _ = tokio::time::timeout_at(due_at - self.flush_interval / 2, full).await;
            let full_or_blocked = self.wait_for_size_or(full_bytes, OpenSegment::are_all_producers_blocked);
            let _ = tokio::time::timeout_at(due_at, full_or_blocked).await;
        }
    }

    /// Waits until the last flush has been acknowledged, its producers have had a moment to react, and the manifest can
    /// commit at once. Producers with a full window send their backlog as soon as they are acknowledged, and it would
    /// otherwise wait a whole extra commit.
    async fn wait_until_ready_to_commit(&self, last_flush: &mut Option<oneshot::Receiver<Instant>>) {
        if let Some(last_flush) = last_flush.take()
            && let Ok(acknowledged_at) = last_flush.await
            && acknowledged_at.elapsed() < producer_reaction_time(self.flush_interval)
        {
            tokio::time::sleep_until(acknowledged_at + producer_reaction_time(self.flush_interval)).await;
        }
        self.manifest.wait_until_ready().await;
    }
}

/// Cuts and flushes one segment after another. Each PUT costs money and each wait costs latency, so a segment is cut at
/// once after a quiet spell or when it is full, and otherwise about once a flush interval.
async fn flush_forever(shared: Arc<BatcherShared>, manifest: Manifest, options: WriterOptions) {
    // Several segments must fit in memory, or uploads could not overlap.
    let full_bytes = FULL_BYTES.min(options.memory_bytes / 4).max(1);
    let mut due_at = Instant::now();
    let mut last_flush: Option<oneshot::Receiver<Instant>> = None;
    loop {
        shared.wait_for_size(1).await;
        let interval_elapsed = shared.wait_for_flush_interval(due_at, full_bytes);
        // A segment that will be inlined in a commit stays open until that commit can be written, so that late records
        // go with it. A larger one needs an upload of its own, which gains nothing by waiting for the commit.
        let too_large_to_inline = shared.wait_for_size(full_bytes.min(manifest.inline_bytes() + 1));
        if manifest.shares_commits() {
            // With several writers the sequencer paces the commits, so only uploads need pacing here.
            tokio::select! {
                biased;
                () = too_large_to_inline => interval_elapsed.await,
                () = manifest.wait_for_flush_deadline() => {}
            }
        } else {
            interval_elapsed.await;
            tokio::select! {
                biased;
                () = too_large_to_inline => {}
                () = shared.wait_until_ready_to_commit(&mut last_flush) => {}
            }
        }
        // No segment is cut during a stall. It could be forwarded to the sequencer at once, and its batches could then
        // no longer be withdrawn.
        while shared.stalled_for().is_some() {
            let _ = tokio::time::timeout(STALL_CHECK_INTERVAL, manifest.subscribe().changed()).await;
        }
        let appends = shared.open.lock().cut();
        if !appends.is_empty() {
            due_at = Instant::now() + options.flush_interval;
            last_flush = Some(flush(&manifest, appends, options.block_observer.as_ref()));
        }
    }
}

//! Gathers the batches of all streams and partitions into one segment, and decides when to cut it.

use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_manifest::state::{BatchInfo, BatchOutcome, BlockInfo, ProducerSequence, SegmentInfo, Ticketed};
use siltlog_manifest::{Line, Manifest, SegmentId, SubmitError, TopicId, echo};
use siltlog_segment::{CheckedBatch, FreshSegment, Rope};
use siltlog_store::Grant;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::WriterOptions;
use crate::whole::Dated;
use crate::window::{Place, Window};

/// A segment this large is cut without waiting for the flush interval.
const FULL_BYTES: usize = 8 << 20;

pub(crate) struct Batcher {
    shared: Arc<Shared>,
    /// The flusher stops when this is dropped.
    _alive: oneshot::Sender<()>,
}

pub(crate) struct Admitted {
    pub topic: TopicId,
    pub partition: u32,
    pub batch: CheckedBatch,
    pub sequence: Option<ProducerSequence>,
}

pub(crate) type Outcomes = oneshot::Receiver<Result<Vec<BatchOutcome>, SubmitError>>;

/// Sees each block before it is submitted, so that a reader in the same process need not fetch it back.
pub type Witness = Box<dyn Fn(FreshBlock<'_>) + Send + Sync>;

pub struct FreshBlock<'a> {
    pub segment: SegmentId,
    pub position: u64,
    pub info: &'a BlockInfo,
    pub bytes: &'a Rope,
}

struct Shared {
    open: Mutex<Open>,
    grown: Notify,
}

#[derive(Default)]
struct Open {
    batches: Vec<Admitted>,
    waiters: Vec<Waiter>,
    lines: Vec<Line>,
    size_bytes: usize,
    /// The size that the flusher is waiting for.
    wake_at_bytes: usize,
}

struct Waiter {
    batch_count: usize,
    ticket: Option<Dated>,
    reply: oneshot::Sender<Result<Vec<BatchOutcome>, SubmitError>>,
    place: Place,
    _memory: Grant,
}

impl Batcher {
    pub fn start(manifest: Manifest, options: WriterOptions) -> Self {
        let shared = Arc::new(Shared { open: Mutex::default(), grown: Notify::new() });
        let (alive, dropped) = oneshot::channel();
        let flusher = flush_for_ever(shared.clone(), manifest.clone(), options);
        manifest.host().spawn(async {
            tokio::select! {
                biased;
                _ = dropped => {}
                () = flusher => {}
            }
        });
        Self { shared, _alive: alive }
    }

    pub fn push(
        &self,
        batches: Vec<Admitted>,
        ticket: Option<Dated>,
        line: Line,
        window: &Window,
        memory: Grant,
    ) -> Outcomes {
        let (reply, outcomes) = oneshot::channel();
        let size_bytes = batches.iter().map(|one| one.batch.size_bytes()).sum();
        let mut open = self.shared.open.lock();
        let place = window.enter(size_bytes);
        open.size_bytes += size_bytes;
        if open.size_bytes >= open.wake_at_bytes || place.is_in_full_window() {
            self.shared.grown.notify_one();
        }
        open.waiters.push(Waiter { batch_count: batches.len(), ticket, reply, place, _memory: memory });
        open.batches.extend(batches);
        open.lines.push(line);
        outcomes
    }
}

impl Open {
    /// Whether none of its producers can send more until it is answered.
    fn is_stalled(&self) -> bool {
        self.waiters.iter().all(|waiter| waiter.place.is_in_full_window())
    }
}

impl Shared {
    async fn holds(&self, size_bytes: usize) {
        self.holds_or(size_bytes, |_| false).await;
    }

    async fn holds_or(&self, size_bytes: usize, is_ready: fn(&Open) -> bool) {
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
}

async fn flush_for_ever(shared: Arc<Shared>, manifest: Manifest, options: WriterOptions) {
    // Several segments must fit in memory, or uploads could not overlap.
    let full_bytes = FULL_BYTES.min(options.memory_bytes / 4).max(1);
    let mut due_at = Instant::now();
    let mut last_flush: Option<oneshot::Receiver<Instant>> = None;
    loop {
        shared.holds(1).await;
        let (full, stalled) = (shared.holds(full_bytes), shared.holds_or(full_bytes, Open::is_stalled));
        let spaced = async move {
            if Instant::now() < due_at {
                // Stalled producers at most double the number of flushes.
                let _ = tokio::time::timeout_at(due_at - options.flush_interval / 2, full).await;
                let _ = tokio::time::timeout_at(due_at, stalled).await;
            }
        };
        // A segment that will ride in a commit stays open until that commit can go, so late records go with it.
        let outgrown = shared.holds(full_bytes.min(manifest.ride_bytes() + 1));
        if manifest.has_company() {
            // The sequencer spaces the commits, so only uploads need spacing here.
            tokio::select! {
                biased;
                () = outgrown => spaced.await,
                () = manifest.beat() => {}
            }
        } else {
            spaced.await;
            let gathered = async {
                if let Some(last_flush) = last_flush.take()
                    && let Ok(acknowledged_at) = last_flush.await
                    && acknowledged_at.elapsed() < echo(options.flush_interval)
                {
                    tokio::time::sleep_until(acknowledged_at + echo(options.flush_interval)).await;
                }
                manifest.free().await;
            };
            tokio::select! {
                biased;
                () = outgrown => {}
                () = gathered => {}
            }
        }
        due_at = Instant::now() + options.flush_interval;
        let open = std::mem::take(&mut *shared.open.lock());
        last_flush = Some(flush(&manifest, open, options.witness.as_ref()));
    }
}

/// Submits the segment. What it returns says when the producers were told.
fn flush(manifest: &Manifest, open: Open, witness: Option<&Witness>) -> oneshot::Receiver<Instant> {
    let Open { batches, waiters, lines, .. } = open;
    // The sort is stable, so each partition's batches stay in order of arrival.
    let mut order: Vec<usize> = (0..batches.len()).collect();
    order.sort_by_key(|&at| (batches[at].topic, batches[at].partition));
    let layout =
        FreshSegment::lay_out(order.iter().map(|&at| &batches[at]).map(|one| ((one.topic, one.partition), &one.batch)));

    let tickets = tickets(&waiters, &order);
    let mut segment = SegmentInfo { id: SegmentId::random(manifest.host()), blocks: Vec::new(), tickets };
    let mut body = Vec::new();
    let mut position = 0;
    for block in layout.blocks {
        let info = BlockInfo {
            crc32c: block.crc32c,
            batches: order[block.batches].iter().map(|&at| batches[at].info()).collect(),
        };
        if let Some(witness) = witness {
            witness(FreshBlock { segment: segment.id, position, info: &info, bytes: &block.bytes });
        }
        position += block.bytes.len() as u64;
        segment.blocks.push(info);
        body.extend(block.bytes.into_pieces());
    }

    let pending = manifest.append(segment, body, lines);
    let (told, told_at) = oneshot::channel();
    manifest.host().spawn(async move {
        let mut arrived = pending.await.map(|decided| {
            assert_eq!(decided.batches.len(), order.len(), "the chain gives each batch an outcome");
            let mut arrived = decided.batches.clone();
            order.iter().zip(decided.batches).for_each(|(&at, outcome)| arrived[at] = outcome);
            arrived.into_iter()
        });
        for waiter in waiters {
            let own = arrived.as_mut().map(|rest| rest.take(waiter.batch_count).collect());
            // First, or the next request could seem to be one too many for its window.
            drop(waiter.place);
            let _ = waiter.reply.send(own.map_err(|error| error.clone()));
        }
        let _ = told.send(Instant::now());
    });
    told_at
}

/// `order` has each batch's place of arrival, by its place in the segment.
fn tickets(waiters: &[Waiter], order: &[usize]) -> Vec<Ticketed> {
    let (mut tickets, mut owners) = (Vec::new(), Vec::with_capacity(order.len()));
    for waiter in waiters {
        owners.extend(std::iter::repeat_n(waiter.ticket.map(|_| tickets.len()), waiter.batch_count));
        tickets.extend(waiter.ticket.map(|Dated { ticket, made_ms }| Ticketed { ticket, made_ms, places: Vec::new() }));
    }
    for (place, at) in (0..).zip(order) {
        owners[*at].inspect(|owner| tickets[*owner].places.push(place));
    }
    tickets
}

impl Admitted {
    fn info(&self) -> BatchInfo {
        BatchInfo {
            topic: self.topic,
            partition: self.partition,
            size_bytes: self.batch.size_bytes() as u32,
            record_count: self.batch.as_sent().record_count() as u32,
            min_timestamp_ms: self.batch.min_timestamp_ms(),
            max_timestamp_ms: self.batch.max_timestamp_ms(),
            sequence: self.sequence,
        }
    }
}

//! Gathers the batches of all streams and partitions into one segment, and decides when to cut it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::{Manifest, OrderingGroup, SubmitError, echo};
use siltlog_metadata::{
    BatchInfo, BatchOutcome, BlockInfo, IdempotentAppend, ProducerSequence, SegmentId, SegmentInfo, TopicId,
};
use siltlog_segment::{CheckedBatch, FreshSegment, Rope};
use siltlog_store::Grant;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::WriterOptions;
use crate::queued::Origin;
use crate::whole::Dated;
use crate::window::Place;

/// A segment this large is cut without waiting for the flush interval.
const FULL_BYTES: usize = 8 << 20;
/// What has gathered during a stall is cut into segments of about this size.
const MAX_SEGMENT_BYTES: usize = 4 * FULL_BYTES;
/// The writer is stalled once its oldest submission has been next to land for this long and a flush interval.
const STALL: Duration = Duration::from_secs(1);
/// A stall can also end with no commit, when its submissions fail.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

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
pub type BlockObserver = Box<dyn Fn(FreshBlock<'_>) + Send + Sync>;

pub struct FreshBlock<'a> {
    pub segment: SegmentId,
    pub position: u64,
    pub info: &'a BlockInfo,
    pub bytes: &'a Rope,
}

struct Shared {
    open: Mutex<Open>,
    grown: Notify,
    manifest: Manifest,
    flush_interval: Duration,
}

#[derive(Default)]
struct Open {
    waiters: Vec<Waiter>,
    size_bytes: usize,
    /// The size that the flusher is waiting for.
    wake_at_bytes: usize,
}

struct Waiter {
    /// They move into the segment when it is cut.
    batches: Vec<Admitted>,
    batch_count: usize,
    size_bytes: usize,
    line: OrderingGroup,
    ticket: Option<Dated>,
    reply: oneshot::Sender<Result<Vec<BatchOutcome>, SubmitError>>,
    place: Place,
    _memory: Grant,
}

impl Batcher {
    pub fn start(manifest: Manifest, options: WriterOptions) -> Self {
        let (open, grown, flush_interval) = (Mutex::default(), Notify::new(), options.flush_interval);
        let shared = Arc::new(Shared { open, grown, manifest: manifest.clone(), flush_interval });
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

    pub fn push(&self, batches: Vec<Admitted>, ticket: Option<Dated>, origin: &Origin, memory: Grant) -> Outcomes {
        let (reply, outcomes) = oneshot::channel();
        let size_bytes = batches.iter().map(|one| one.batch.size_bytes()).sum();
        let mut open = self.shared.open.lock();
        let place = origin.window.enter(size_bytes);
        open.size_bytes += size_bytes;
        if open.size_bytes >= open.wake_at_bytes || place.is_in_full_window() {
            self.shared.grown.notify_one();
        }
        let (batch_count, line) = (batches.len(), origin.line.clone());
        open.waiters.push(Waiter { batches, batch_count, size_bytes, line, ticket, reply, place, _memory: memory });
        outcomes
    }

    /// Refuses the appends on `line` that are not in a segment yet. Returns whether there were any.
    pub fn withdraw(&self, line: &OrderingGroup, cause: &str) -> bool {
        self.shared.open.lock().refuse(|waiter| waiter.line == *line, cause)
    }

    /// How long the store has kept this writer's submissions waiting, if that is longer than a commit should take.
    pub fn stalled_for(&self) -> Option<Duration> {
        self.shared.stalled_for()
    }
}

impl Open {
    /// Also breaks their lines, so that nothing overtakes their resends.
    fn refuse(&mut self, is_refused: impl Fn(&Waiter) -> bool, cause: &str) -> bool {
        let count = self.waiters.len();
        for waiter in self.waiters.extract_if(.., |waiter| is_refused(waiter)) {
            self.size_bytes -= waiter.size_bytes;
            waiter.line.break_off();
            let _ = waiter.reply.send(Err(SubmitError::NotStored(cause.into())));
        }
        self.waiters.len() < count
    }

    /// Takes the appends for the next segment.
    fn cut(&mut self) -> Vec<Waiter> {
        // In the segment, they would make it fail for all the other producers too.
        self.refuse(|waiter| waiter.line.is_broken(), "an earlier write failed");
        let mut size_bytes = 0;
        let last = self.waiters.iter().position(|waiter| {
            size_bytes += waiter.size_bytes;
            size_bytes >= MAX_SEGMENT_BYTES
        });
        let rest = self.waiters.split_off(last.map_or(self.waiters.len(), |last| last + 1));
        self.size_bytes -= size_bytes;
        std::mem::replace(&mut self.waiters, rest)
    }

    /// Whether none of its producers can send more until it is answered.
    fn is_stalled(&self) -> bool {
        self.waiters.iter().all(|waiter| waiter.place.is_in_full_window())
    }
}

impl Shared {
    fn stalled_for(&self) -> Option<Duration> {
        self.manifest.waited().filter(|waited| *waited > STALL + self.flush_interval)
    }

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
        let outgrown = shared.holds(full_bytes.min(manifest.inline_bytes() + 1));
        if manifest.shares_commits() {
            // The sequencer spaces the commits, so only uploads need spacing here.
            tokio::select! {
                biased;
                () = outgrown => spaced.await,
                () = manifest.flush_deadline() => {}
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
        // A segment could go to the sequencer at once, and its batches could then no longer be withdrawn.
        while shared.stalled_for().is_some() {
            let _ = tokio::time::timeout(STALL_CHECK_INTERVAL, manifest.subscribe().changed()).await;
        }
        let waiters = shared.open.lock().cut();
        if !waiters.is_empty() {
            due_at = Instant::now() + options.flush_interval;
            last_flush = Some(flush(&manifest, waiters, options.block_observer.as_ref()));
        }
    }
}

/// Submits the segment. What it returns says when the producers were told.
fn flush(manifest: &Manifest, mut waiters: Vec<Waiter>, witness: Option<&BlockObserver>) -> oneshot::Receiver<Instant> {
    let batches = Vec::from_iter(waiters.iter_mut().flat_map(|waiter| std::mem::take(&mut waiter.batches)));
    let lines = waiters.iter().map(|waiter| waiter.line.clone()).collect();
    // The sort is stable, so each partition's batches stay in order of arrival.
    let mut order: Vec<usize> = (0..batches.len()).collect();
    order.sort_by_key(|&at| (batches[at].topic, batches[at].partition));
    let layout =
        FreshSegment::lay_out(order.iter().map(|&at| &batches[at]).map(|one| ((one.topic, one.partition), &one.batch)));

    let tickets = tickets(&waiters, &order);
    let mut segment = SegmentInfo {
        id: SegmentId::from_random(manifest.host().random()),
        blocks: Vec::new(),
        idempotent_appends: tickets,
    };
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
fn tickets(waiters: &[Waiter], order: &[usize]) -> Vec<IdempotentAppend> {
    let (mut tickets, mut owners) = (Vec::new(), Vec::with_capacity(order.len()));
    for waiter in waiters {
        owners.extend(std::iter::repeat_n(waiter.ticket.map(|_| tickets.len()), waiter.batch_count));
        tickets.extend(waiter.ticket.map(|Dated { ticket, made_ms }| IdempotentAppend {
            key: ticket,
            made_ms,
            places: Vec::new(),
        }));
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

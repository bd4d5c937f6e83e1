//! Gathers the batches of all streams and partitions into one segment, and decides when to cut it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_manifest::state::{BatchInfo, BatchOutcome, BlockInfo, ProducerSequence, SegmentInfo};
use siltlog_manifest::{Line, Manifest, RIDE_BYTES, SegmentId, SubmitError, TopicId};
use siltlog_segment::{CheckedBatch, FreshSegment, Rope};
use siltlog_store::Grant;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::WriterOptions;

/// A segment this large is cut without waiting for the flush interval.
const FULL_BYTES: usize = 8 << 20;
/// The longest wait for producers to react to an acknowledgement.
const MAX_ECHO: Duration = Duration::from_millis(4);

pub(crate) struct Batcher {
    shared: Arc<Shared>,
    flusher: JoinHandle<()>,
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
    reply: oneshot::Sender<Result<Vec<BatchOutcome>, SubmitError>>,
    _memory: Grant,
}

impl Batcher {
    pub fn start(manifest: Manifest, options: WriterOptions) -> Self {
        let shared = Arc::new(Shared { open: Mutex::default(), grown: Notify::new() });
        Self { flusher: tokio::spawn(flush_for_ever(shared.clone(), manifest, options)), shared }
    }

    pub fn push(&self, batches: Vec<Admitted>, line: Line, memory: Grant) -> Outcomes {
        let (reply, outcomes) = oneshot::channel();
        let mut open = self.shared.open.lock();
        open.size_bytes += batches.iter().map(|one| one.batch.size_bytes()).sum::<usize>();
        open.waiters.push(Waiter { batch_count: batches.len(), reply, _memory: memory });
        open.batches.extend(batches);
        open.lines.push(line);
        if open.size_bytes >= open.wake_at_bytes {
            self.shared.grown.notify_one();
        }
        outcomes
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        self.flusher.abort();
    }
}

impl Shared {
    async fn holds(&self, size_bytes: usize) {
        loop {
            {
                let mut open = self.open.lock();
                if open.size_bytes >= size_bytes {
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
    // Timers cannot tell apart less than a millisecond.
    let echo = Duration::from_millis(options.flush_interval.as_millis() as u64 / 25).min(MAX_ECHO);
    let mut due_at = Instant::now();
    let mut last_flush: Option<JoinHandle<Instant>> = None;
    loop {
        shared.holds(1).await;
        if Instant::now() < due_at {
            let _ = tokio::time::timeout_at(due_at, shared.holds(full_bytes)).await;
        }
        // A segment that will ride in a commit stays open until that commit can go, so late records go with it.
        let gathered = async {
            // Producers with a full window send their backlog in answer to the last flush's acknowledgements.
            // Cutting just before that would cost those records a whole extra commit.
            if let Some(last_flush) = last_flush.take()
                && let Ok(acknowledged_at) = last_flush.await
                && acknowledged_at.elapsed() < echo
            {
                tokio::time::sleep_until(acknowledged_at + echo).await;
            }
            manifest.free().await;
        };
        tokio::select! {
            biased;
            () = shared.holds(full_bytes.min(RIDE_BYTES + 1)) => {}
            () = gathered => {}
        }
        due_at = Instant::now() + options.flush_interval;
        let open = std::mem::take(&mut *shared.open.lock());
        last_flush = Some(flush(&manifest, open, options.witness.as_ref()));
    }
}

/// Submits the segment. The task that it returns ends when the producers have been told, and says when that was.
fn flush(manifest: &Manifest, open: Open, witness: Option<&Witness>) -> JoinHandle<Instant> {
    let Open { batches, waiters, lines, .. } = open;
    // The sort is stable, so each partition's batches stay in order of arrival.
    let mut order: Vec<usize> = (0..batches.len()).collect();
    order.sort_by_key(|&at| (batches[at].topic, batches[at].partition));
    let layout =
        FreshSegment::lay_out(order.iter().map(|&at| &batches[at]).map(|one| ((one.topic, one.partition), &one.batch)));

    let mut segment = SegmentInfo { id: SegmentId::random(manifest.host()), blocks: Vec::new() };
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
    tokio::spawn(async move {
        let mut arrived = pending.await.map(|decided| {
            assert_eq!(decided.batches.len(), order.len(), "the chain gives each batch an outcome");
            let mut arrived = decided.batches.clone();
            order.iter().zip(decided.batches).for_each(|(&at, outcome)| arrived[at] = outcome);
            arrived.into_iter()
        });
        for waiter in waiters {
            let own = arrived.as_mut().map(|rest| rest.take(waiter.batch_count).collect());
            let _ = waiter.reply.send(own.map_err(|error| error.clone()));
        }
        Instant::now()
    })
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

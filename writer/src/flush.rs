//! Turns the appends that the cutter has cut into a segment, submits it, and hands each append its outcomes.

use siltlog_manifest::{Manifest, OrderingGroup, SubmitError};
use siltlog_metadata::{
    BatchInfo, BatchOutcome, BlockInfo, KeyedAppend, ProducerSequence, SegmentId, SegmentInfo, TopicId,
};
use siltlog_segment::{CheckedBatch, FreshSegment, Rope};
use siltlog_store::Grant;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::DatedIdempotencyKey;
use crate::window::InFlightGuard;

/// One append, from when it enters the open segment until it has an outcome.
pub(crate) struct BufferedAppend {
    /// The batches move into the segment when it is flushed, which leaves this empty.
    pub batches: Vec<AdmittedBatch>,
    pub batch_count: usize,
    pub size_bytes: usize,
    pub ordering_group: OrderingGroup,
    pub idempotency_key: Option<DatedIdempotencyKey>,
    pub reply: oneshot::Sender<Result<Vec<BatchOutcome>, SubmitError>>,
    pub in_flight: InFlightGuard,
    pub _memory: Grant,
}

/// A batch that has passed validation, and the partition that it is for.
pub(crate) struct AdmittedBatch {
    pub topic: TopicId,
    pub partition: u32,
    pub batch: CheckedBatch,
    pub sequence: Option<ProducerSequence>,
}

/// Receives the outcome of each of an append's batches, or the reason why their segment failed.
pub(crate) type OutcomeReceiver = oneshot::Receiver<Result<Vec<BatchOutcome>, SubmitError>>;

/// Sees each block before it is submitted, so that a reader in the same process need not fetch it back.
pub type BlockObserver = Box<dyn Fn(FreshBlock<'_>) + Send + Sync>;

/// A block of a segment that is about to be submitted.
pub struct FreshBlock<'a> {
    pub segment: SegmentId,
    /// The position of the block's first byte in the segment.
    pub position: u64,
    pub info: &'a BlockInfo,
    pub bytes: &'a Rope,
}

/// Submits the appends as one segment, and replies to each of them once the segment has an outcome. The returned
/// channel then receives the time of those replies.
pub(crate) fn flush(
    manifest: &Manifest,
    mut appends: Vec<BufferedAppend>,
    observer: Option<&BlockObserver>,
) -> oneshot::Receiver<Instant> {
    let batches = Vec::from_iter(appends.iter_mut().flat_map(|append| std::mem::take(&mut append.batches)));
    let ordering_groups = appends.iter().map(|append| append.ordering_group.clone()).collect();
    // `order` lists the indexes of `batches` as they will lie in the segment. The sort is stable, so each partition's
    // batches stay in order of arrival.
    let mut order: Vec<usize> = (0..batches.len()).collect();
    order.sort_by_key(|&index| (batches[index].topic, batches[index].partition));
    let sorted = order.iter().map(|&index| &batches[index]);
    let layout = FreshSegment::lay_out(sorted.map(|admitted| ((admitted.topic, admitted.partition), &admitted.batch)));

    let keyed_appends = keyed_appends(&appends, &order);
    let mut segment =
        SegmentInfo { id: SegmentId::from_random(manifest.host().random()), blocks: Vec::new(), keyed_appends };
    let mut body = Vec::new();
    let mut position = 0;
    for block in layout.blocks {
        let info = BlockInfo {
            crc32c: block.crc32c,
            batches: order[block.batches].iter().map(|&index| batches[index].info()).collect(),
        };
        if let Some(observer) = observer {
            observer(FreshBlock { segment: segment.id, position, info: &info, bytes: &block.bytes });
        }
        position += block.bytes.len() as u64;
        segment.blocks.push(info);
        body.extend(block.bytes.into_pieces());
    }

    let pending = manifest.append(segment, body, ordering_groups);
    let (acknowledged, acknowledged_at) = oneshot::channel();
    manifest.host().spawn(async move {
        // The commit lists the outcomes in the segment's order, and the appends need them in order of arrival.
        let mut outcomes = pending.await.map(|decided| {
            assert_eq!(decided.batches.len(), order.len(), "the chain gives each batch an outcome");
            let mut by_arrival = decided.batches.clone();
            order.iter().zip(decided.batches).for_each(|(&index, outcome)| by_arrival[index] = outcome);
            by_arrival.into_iter()
        });
        for append in appends {
            let own = outcomes.as_mut().map(|remaining| remaining.take(append.batch_count).collect());
            // The append leaves its window before the reply is sent, or the producer's next request could seem to be
            // one too many for that window.
            drop(append.in_flight);
            let _ = append.reply.send(own.map_err(|error| error.clone()));
        }
        let _ = acknowledged.send(Instant::now());
    });
    acknowledged_at
}

/// For each append that has an idempotency key, lists where its batches lie in the segment. `order` is as in [`flush`].
fn keyed_appends(appends: &[BufferedAppend], order: &[usize]) -> Vec<KeyedAppend> {
    // `owners` has an entry for each batch in order of arrival: the index of its append in `keyed`, if it has a key.
    let (mut keyed, mut owners) = (Vec::new(), Vec::with_capacity(order.len()));
    for append in appends {
        owners.extend(std::iter::repeat_n(append.idempotency_key.map(|_| keyed.len()), append.batch_count));
        keyed.extend(append.idempotency_key.map(|dated| KeyedAppend {
            key: dated.key,
            arrived_ms: dated.arrived_ms,
            batch_indexes: Vec::new(),
        }));
    }
    for (segment_index, arrival_index) in (0..).zip(order) {
        owners[*arrival_index].inspect(|owner| keyed[*owner].batch_indexes.push(segment_index));
    }
    keyed
}

impl AdmittedBatch {
    /// What `decide` needs to know about the batch, since it never sees the records.
    fn info(&self) -> BatchInfo {
        BatchInfo {
            topic: self.topic,
            partition: self.partition,
            size_bytes: self.batch.size_bytes() as u32,
            record_count: self.batch.as_sent().record_count() as u32,
            min_timestamp_ms: self.batch.min_timestamp_ms(),
            max_timestamp_ms: self.batch.max_timestamp_ms(),
            ..BatchInfo::with_sequence(self.sequence)
        }
    }
}

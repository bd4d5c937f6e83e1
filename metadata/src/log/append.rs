//! Appends: gives a fresh segment's batches their offsets, and adds their extents to the partitions.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use crate::apply::{CommitInfo, require};
use crate::idempotency_keys;
use crate::producers::SequenceCheck;
use crate::{
    Appended, AppendedBlock, AppendedExtent, BatchInfo, BatchOutcome, Block, BlockInfo, BlockLocation, CommitContext,
    Contradiction, Extent, ExtentSpan, Fact, Offset, Partition, ProducerBatch, ProducerSequence, ProducerState,
    Refusal, SegmentInfo, State, Submission, TopicId, TopicIdPartition, Totals,
};

/// The partitions as they stand after the appends that have been decided but not applied. Nothing iterates over the
/// map, so its random order cannot affect a decision.
#[derive(Default)]
pub(crate) struct PartitionDrafts<'a> {
    partitions: HashMap<(TopicId, u32), PartitionDraft<'a>, foldhash::fast::RandomState>,
    /// How many producers these appends have added to the state.
    new_producers: u64,
}

/// One partition, and what the appends that have not been applied change in it.
struct PartitionDraft<'a> {
    before: &'a Partition,
    end_offset: Offset,
    /// The producers that these appends involve, sorted by id.
    producers: Vec<(i64, ProducerState)>,
}

/// Where an accepted batch's records are.
enum BatchPosition {
    New {
        base_offset: Offset,
        producer_batch: Option<ProducerBatch>,
    },
    /// The batch repeats this stored one.
    Repeat(ProducerBatch),
}

/// Gives the segment's batches their offsets, and pushes one outcome for each. A batch that is refused or is a repeat
/// uses no offset and joins no extent.
pub(crate) fn decide_append<'a>(
    state: &'a State,
    drafts: &mut PartitionDrafts<'a>,
    submission: &Submission,
    segment: &SegmentInfo,
    CommitContext { now_ms, max_producers, .. }: CommitContext<'_>,
    outcomes: &mut Vec<BatchOutcome>,
) -> Vec<Fact> {
    let mut blocks = Vec::new();
    let mut position = 0;
    let refusals = state.idempotency.refusals(segment, now_ms);
    for info in &segment.blocks {
        let mut block = AppendedBlock { position, crc32c: info.crc32c, ..AppendedBlock::default() };
        for batch in &info.batches {
            let refusal = refusals.get(&(outcomes.len() as u32)).copied();
            let placement =
                refusal.map_or_else(|| place_batch(state, drafts, batch, submission.in_doubt, max_producers), Err);
            outcomes.push(match placement {
                Ok(BatchPosition::New { base_offset, producer_batch }) => {
                    add_to_block(&mut block, batch, base_offset).producer_batches.extend(producer_batch);
                    BatchOutcome { base_offset: base_offset.0, ..BatchOutcome::default() }
                }
                Ok(BatchPosition::Repeat(first)) => BatchOutcome {
                    refused: None,
                    base_offset: first.base_offset,
                    repeat_of_timestamp_ms: Some(first.max_timestamp_ms),
                },
                Err(refusal) => {
                    let refusal = if submission.in_doubt && refusal != Refusal::AlreadyStored {
                        Refusal::OutcomeUnknown
                    } else {
                        refusal
                    };
                    BatchOutcome { refused: Some(refusal.into()), base_offset: -1, repeat_of_timestamp_ms: None }
                }
            });
            block.size_bytes += batch.size_bytes;
        }
        position += u64::from(block.size_bytes);
        if !block.extents.is_empty() {
            blocks.push(block);
        }
    }
    idempotency_keys::share_refusals(segment, outcomes);
    if blocks.is_empty() {
        return Vec::new();
    }
    let appended =
        Appended { segment: segment.id, epoch: submission.session.epoch.0, inline_at: submission.inline_at, blocks };
    [Fact::Appended(appended)].into_iter().chain(idempotency_keys::used_keys(segment, outcomes, now_ms)).collect()
}

/// Checks one batch, and if it is new, gives it the partition's next offsets.
fn place_batch<'a>(
    state: &'a State,
    drafts: &mut PartitionDrafts<'a>,
    batch: &BatchInfo,
    in_doubt: bool,
    max_producers: u64,
) -> Result<BatchPosition, Refusal> {
    let draft = match drafts.partitions.entry((batch.topic, batch.partition)) {
        Entry::Occupied(draft) => draft.into_mut(),
        Entry::Vacant(entry) => {
            let topic = state.topic(batch.topic).ok_or(Refusal::NoSuchTopic)?;
            let before = topic.partition(batch.partition).ok_or(Refusal::NoSuchPartition)?;
            if state.is_mirrored(topic.id) {
                return Err(Refusal::Mirrored);
            }
            entry.insert(PartitionDraft { end_offset: before.end_offset, before, producers: Vec::new() })
        }
    };
    let placement = match batch.sequence() {
        Some(sequence) => {
            let has_room = state.producer_count() + drafts.new_producers < max_producers;
            place_producer_batch(state, draft, batch, &sequence, has_room.then_some(&mut drafts.new_producers))?
        }
        // Without a sequence number, nothing tells whether the batch has landed before.
        None if in_doubt => return Err(Refusal::OutcomeUnknown),
        None => BatchPosition::New { base_offset: draft.end_offset, producer_batch: None },
    };
    if matches!(placement, BatchPosition::New { .. }) {
        draft.end_offset += i64::from(batch.record_count);
    }
    Ok(placement)
}

/// Checks a batch of an idempotent producer, and if it is new, remembers it in the draft. `new_producers` is `None` if
/// the state has no room for another producer.
fn place_producer_batch(
    state: &State,
    draft: &mut PartitionDraft<'_>,
    batch: &BatchInfo,
    sequence: &ProducerSequence,
    new_producers: Option<&mut u64>,
) -> Result<BatchPosition, Refusal> {
    let (id, is_transactional, before) = (sequence.producer_id, sequence.transaction.is_some(), draft.before);
    if is_transactional {
        state
            .check_transactional_batch(sequence, TopicIdPartition { topic: batch.topic, partition: batch.partition })?;
    }
    let index = draft.producers.binary_search_by_key(&id, |(id, _)| *id).unwrap_or_else(|index| {
        let known = before.producers.get(&id).map(|known| known.clone_with_room());
        draft.producers.insert(index, (id, known.unwrap_or_default()));
        index
    });
    let producer = &mut draft.producers[index].1;
    if let SequenceCheck::Repeat(first) = producer.check_sequence(sequence, batch.record_count)? {
        // A producer that reuses a sequence after an abort is sending new records. Taken for a repeat, they would
        // be acknowledged and dropped.
        let open_from = before.open_transaction(id).map_or(before.end_offset, |open| open.first_offset());
        let has_ended = is_transactional && first.base_offset() < open_from;
        return if has_ended { Err(Refusal::OutOfOrderSequence) } else { Ok(BatchPosition::Repeat(first)) };
    }
    // A transaction that began in this draft is not yet among the partition's open ones.
    let is_in_draft = |last: &ProducerBatch| last.is_transactional && last.base_offset() >= before.end_offset;
    if !is_transactional && (before.open_transaction(id).is_some() || producer.recent.last().is_some_and(is_in_draft)) {
        return Err(Refusal::NotInTransaction);
    }
    if producer.recent.is_empty() {
        *new_producers.ok_or(Refusal::ProducersFull)? += 1;
    }
    let producer_batch = ProducerBatch {
        producer_id: id,
        producer_epoch: sequence.producer_epoch.0,
        first_sequence: sequence.first_sequence,
        record_count: batch.record_count,
        base_offset: draft.end_offset.0,
        max_timestamp_ms: batch.max_timestamp_ms,
        is_transactional,
    };
    producer.remember(producer_batch);
    Ok(BatchPosition::New { base_offset: draft.end_offset, producer_batch: Some(producer_batch) })
}

/// Adds the batch at the end of the block, to the extent that it adjoins or else to a new one.
fn add_to_block<'a>(block: &'a mut AppendedBlock, batch: &BatchInfo, base_offset: Offset) -> &'a mut AppendedExtent {
    let position = block.size_bytes;
    let adjoins = block.extents.last().is_some_and(|last| {
        (last.topic, last.partition, last.span.position + last.span.size_bytes)
            == (batch.topic, batch.partition, position)
            && last.span.offset_count.checked_add(batch.record_count).is_some()
    });
    if !adjoins {
        let span = ExtentSpan {
            base_offset: base_offset.0,
            position,
            min_timestamp_ms: i64::MAX,
            max_timestamp_ms: i64::MIN,
            ..ExtentSpan::default()
        };
        block.extents.push(AppendedExtent {
            topic: batch.topic,
            partition: batch.partition,
            span,
            producer_batches: Vec::new(),
        });
    }
    let extent = block.extents.last_mut().expect("an extent adjoins the batch or has just been added");
    extent.span.offset_count += batch.record_count;
    extent.span.size_bytes += batch.size_bytes;
    extent.span.min_timestamp_ms = extent.span.min_timestamp_ms.min(batch.min_timestamp_ms);
    extent.span.max_timestamp_ms = extent.span.max_timestamp_ms.max(batch.max_timestamp_ms);
    extent
}

pub(crate) fn apply_appended(state: &mut State, appended: &Appended, commit: CommitInfo) -> Result<(), Contradiction> {
    let location = match appended.inline_at {
        Some(position) => {
            BlockLocation::Commit { slot: commit.slot, position: commit.records_position.saturating_add(position) }
        }
        None => BlockLocation::Object { epoch: appended.epoch() },
    };
    for &AppendedBlock { position, size_bytes, crc32c, ref extents } in &appended.blocks {
        let (segment, location) = (appended.segment, location.clone());
        let block =
            Arc::new(Block { segment, position, size_bytes, plain_bytes: None, is_repacked: false, crc32c, location });
        extents.iter().try_for_each(|extent| apply_extent(state, extent, block.clone(), commit))?;
    }
    Ok(())
}

fn apply_extent(
    state: &mut State,
    appended: &AppendedExtent,
    block: Arc<Block>,
    commit: CommitInfo,
) -> Result<(), Contradiction> {
    let extent = Extent::fresh(&appended.span, block, commit.time_ms)?;
    state.topics.edit_partition(appended.topic, appended.partition, |partition| {
        let adjoins = extent.offsets.start == partition.end_offset;
        require(adjoins, "it leaves a gap or an overlap in a partition's offsets")?;
        partition.append(extent);
        for batch in &appended.producer_batches {
            let producer = Arc::make_mut(partition.producers.entry(batch.producer_id).or_default());
            producer.remember(*batch);
            (producer.last_write_ms, producer.last_write_volume) = (commit.time_ms, commit.slot.volume);
            if batch.is_transactional {
                partition.add_to_open_transaction(batch.producer_id, batch.base_offset(), batch.record_count.into());
            }
        }
        Ok(())
    })?;
    let topic_partition = TopicIdPartition { topic: appended.topic, partition: appended.partition };
    for batch in appended.producer_batches.iter().filter(|batch| batch.is_transactional) {
        state.transactions.add_partition(batch.producer_id, topic_partition, commit)?;
    }
    Ok(())
}

impl Extent {
    fn fresh(span: &ExtentSpan, block: Arc<Block>, written_ms: i64) -> Result<Self, Contradiction> {
        let (records, size_bytes) = (span.offset_count.into(), span.size_bytes.into());
        let (offsets, bytes) = block.locate_extent(span.base_offset(), records, span.position, span.size_bytes)?;
        Ok(Self {
            offsets,
            height: 0,
            block,
            bytes,
            min_timestamp_ms: span.min_timestamp_ms,
            max_timestamp_ms: span.max_timestamp_ms,
            written_ms,
            tombstones_since_ms: None,
            aborts: None,
            totals: Totals { records, batch_bytes: size_bytes, stored_bytes: size_bytes, ..Totals::default() },
        })
    }
}

impl SegmentInfo {
    pub fn size_bytes(&self) -> u64 {
        self.blocks.iter().flat_map(|block| &block.batches).map(|batch| u64::from(batch.size_bytes)).sum()
    }
}

impl BlockInfo {
    /// Checks a block that another process has described.
    pub(super) fn check(&self) -> Result<(), Contradiction> {
        let size_bytes: u64 = self.batches.iter().map(|batch| u64::from(batch.size_bytes)).sum();
        require(size_bytes <= u32::MAX.into(), "it has a block that is too large")?;
        require(self.batches.iter().all(|batch| batch.record_count > 0), "it has a batch with no records")
    }
}

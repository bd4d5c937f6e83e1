//! Gives a fresh segment's batches their offsets.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::fact::{Appended, AppendedBlock, AppendedExtent, Fact, Sequenced, Span};
use super::groups::TopicIdPartition;
use super::producer::{Producer, Verdict};
use super::{BatchInfo, BatchOutcome, CommitContext, Partition, Refusal, SegmentInfo, State, Submission, tickets};
use crate::TopicId;

/// The partitions that batches have been placed in since the state. Nothing goes through them, so their order is moot.
#[derive(Default)]
pub(super) struct Drafts<'a> {
    partitions: HashMap<(TopicId, u32), Draft<'a>, foldhash::fast::RandomState>,
    new_producers: u64,
}

struct Draft<'a> {
    before: &'a Partition,
    end_offset: i64,
    /// By id.
    producers: Vec<(i64, Producer)>,
}

enum Placed {
    New { base_offset: i64, sequenced: Option<Sequenced> },
    Repeat(Sequenced),
}

/// Pushes one outcome for each batch. A batch that is refused or repeated spends no offset and joins no extent.
pub(super) fn decide<'a>(
    state: &'a State,
    drafts: &mut Drafts<'a>,
    submission: &Submission,
    segment: &SegmentInfo,
    CommitContext { now_ms, max_producers, .. }: CommitContext<'_>,
    outcomes: &mut Vec<BatchOutcome>,
) -> Vec<Fact> {
    let mut blocks = Vec::new();
    let mut position = 0;
    let refusals = state.stubs.refusals(segment, now_ms);
    for info in &segment.blocks {
        let mut block = AppendedBlock { position, crc32c: info.crc32c, ..AppendedBlock::default() };
        for batch in &info.batches {
            let refusal = refusals.get(&(outcomes.len() as u32)).copied();
            let placed = refusal.map_or_else(|| place(state, drafts, batch, submission.in_doubt, max_producers), Err);
            outcomes.push(match placed {
                Ok(Placed::New { base_offset, sequenced }) => {
                    extend(&mut block, batch, base_offset).sequenced.extend(sequenced);
                    BatchOutcome { base_offset, ..BatchOutcome::default() }
                }
                Ok(Placed::Repeat(first)) => BatchOutcome {
                    refused: None,
                    base_offset: first.base_offset,
                    repeat_of_timestamp_ms: Some(first.max_timestamp_ms),
                },
                Err(refusal) => {
                    let refusal = if submission.in_doubt && refusal != Refusal::OldRepeat {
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
    tickets::share_refusals(segment, outcomes);
    if blocks.is_empty() {
        return Vec::new();
    }
    let appended =
        Appended { segment: segment.id, epoch: submission.session.epoch, rides_at: submission.inline_at, blocks };
    [Fact::Appended(appended)].into_iter().chain(tickets::stubs(segment, outcomes, now_ms)).collect()
}

fn place<'a>(
    state: &'a State,
    drafts: &mut Drafts<'a>,
    batch: &BatchInfo,
    in_doubt: bool,
    max_producers: u64,
) -> Result<Placed, Refusal> {
    let draft = match drafts.partitions.entry((batch.topic, batch.partition)) {
        Entry::Occupied(draft) => draft.into_mut(),
        Entry::Vacant(place) => {
            let topic = state.topic(batch.topic).ok_or(Refusal::NoSuchTopic)?;
            let before = topic.partition(batch.partition).ok_or(Refusal::NoSuchPartition)?;
            place.insert(Draft { end_offset: before.end_offset, before, producers: Vec::new() })
        }
    };
    let base_offset = draft.end_offset;
    let mut sequenced = None;
    if let Some(claim) = &batch.sequence {
        let id = claim.producer_id;
        if claim.transaction.is_some() {
            state.check_enlisted(claim, TopicIdPartition { topic: batch.topic, partition: batch.partition })?;
        }
        let at = draft.producers.binary_search_by_key(&id, |(id, _)| *id).unwrap_or_else(|at| {
            let known = draft.before.producers.get(&id).map(|known| Producer::with_room(known));
            draft.producers.insert(at, (id, known.unwrap_or_default()));
            at
        });
        let producer = &mut draft.producers[at].1;
        if let Verdict::Repeat(first) = producer.judge(claim, batch.record_count)? {
            // A producer that uses a sequence again after an abort has new records, which are not stored under it.
            let open = draft.before.open_transaction(id);
            let has_ended = first.base_offset < open.map_or(draft.before.end_offset, |open| open.first_offset);
            return match claim.transaction.is_some() && has_ended {
                true => Err(Refusal::OutOfOrderSequence),
                false => Ok(Placed::Repeat(first)),
            };
        }
        let has_just_joined = |last: &Sequenced| last.is_transactional && last.base_offset >= draft.before.end_offset;
        if claim.transaction.is_none()
            && (draft.before.open_transaction(id).is_some() || producer.recent.last().is_some_and(has_just_joined))
        {
            return Err(Refusal::NotInTransaction);
        }
        if producer.recent.is_empty() {
            if state.producer_count + drafts.new_producers >= max_producers {
                return Err(Refusal::ProducersFull);
            }
            drafts.new_producers += 1;
        }
        producer.remember(*sequenced.insert(Sequenced {
            producer_id: claim.producer_id,
            producer_epoch: claim.producer_epoch.into(),
            first_sequence: claim.first,
            record_count: batch.record_count,
            base_offset,
            max_timestamp_ms: batch.max_timestamp_ms,
            is_transactional: claim.transaction.is_some(),
        }));
    } else if in_doubt {
        return Err(Refusal::OutcomeUnknown);
    }
    draft.end_offset += i64::from(batch.record_count);
    Ok(Placed::New { base_offset, sequenced })
}

/// Adds the batch at the block's end to the extent that it adjoins, or to a new one.
fn extend<'a>(block: &'a mut AppendedBlock, batch: &BatchInfo, base_offset: i64) -> &'a mut AppendedExtent {
    let position = block.size_bytes;
    let adjoins = block.extents.last().is_some_and(|last| {
        (last.topic, last.partition, last.span.position + last.span.size_bytes)
            == (batch.topic, batch.partition, position)
            && last.span.offset_count.checked_add(batch.record_count).is_some()
    });
    if !adjoins {
        let span =
            Span { base_offset, position, min_timestamp_ms: i64::MAX, max_timestamp_ms: i64::MIN, ..Span::default() };
        block.extents.push(AppendedExtent {
            topic: batch.topic,
            partition: batch.partition,
            span,
            sequenced: Vec::new(),
        });
    }
    let extent = block.extents.last_mut().expect("there is one by now");
    extent.span.offset_count += batch.record_count;
    extent.span.size_bytes += batch.size_bytes;
    extent.span.min_timestamp_ms = extent.span.min_timestamp_ms.min(batch.min_timestamp_ms);
    extent.span.max_timestamp_ms = extent.span.max_timestamp_ms.max(batch.max_timestamp_ms);
    extent
}

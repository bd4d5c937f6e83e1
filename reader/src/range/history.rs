//! Reads the sealed part of a [`RangeReader`]'s range by key. A fetch cannot skip, so these rounds take its place until
//! only fresh records are left.

use futures_util::future::join_all;
use siltlog_metadata::{Extent, Offset, Partition, State};

use super::scan::Scan;
use super::step::ChosenLeaves;
use super::{Direction, PartitionCursor, RangeReader, RecordSink, RoundOutcome, StepRequest};
use crate::{KeyLookup, ReadError};

const PARALLEL_PARTITIONS: usize = 32;
/// The blocks that can hold a key are scattered, so each takes a read of its own, and this much is read at once.
const ROUND_BYTES: usize = 32 << 20;

/// What one round reads of one partition.
struct PartitionRound<'a> {
    partition: &'a Partition,
    step: StepRequest,
    leaves: Vec<Extent>,
    /// Where the cursor stands once the leaves have been scanned.
    end_offset: Offset,
    /// Why the round cannot go on from `end_offset`.
    failure: Option<ReadError>,
}

impl RangeReader {
    /// Whether some partition's next records are sealed, so that [`Self::read_by_key`] has something to read.
    pub fn is_in_sealed_history(&self) -> bool {
        self.sealed_steps(&self.reader.manifest.snapshot(), 0).next().is_some()
    }

    /// Makes a round without a fetch. `sink` gets the records of some of the blocks that can hold the key, and the
    /// cursors move past those blocks and the ones that cannot.
    pub async fn read_by_key<S: RecordSink>(&mut self, key: &KeyLookup, sink: S) -> RoundOutcome<S> {
        let max_bytes = ROUND_BYTES.min(self.reader.memory_bytes / 8);
        let (reader, state) = (self.reader.clone(), self.reader.manifest.snapshot());
        let mut rounds = self.plan_rounds(&state, key, max_bytes).await;
        let leaves = Vec::from_iter(rounds.iter().flat_map(|round| round.leaves.iter().cloned()));
        let (loaded, _blocks) = reader.load_step(&leaves, max_bytes).await;
        let (mut loaded, mut chunks) = (loaded.into_iter(), Vec::new());
        for round in &mut rounds {
            for (leaf, bytes) in round.leaves.iter().zip(Vec::from_iter(loaded.by_ref().take(round.leaves.len()))) {
                match reader.leaf_chunk(round.partition, &round.step, leaf, bytes).await {
                    Ok(chunk) => chunks.push(chunk),
                    Err(error) => {
                        (round.end_offset, round.failure) = (round.step.offsets_in(leaf).start, Some(error));
                        break;
                    }
                }
            }
        }

        let (Scan { chunks, sink, .. }, memory, scanned) =
            reader.run_scan(Scan::new(chunks, sink, self.times, Direction::Forward, max_bytes)).await;
        let mut unreadable_block = None;
        for PartitionRound { step, end_offset, failure: unreadable, .. } in rounds {
            let unfinished = chunks.iter().find(|chunk| chunk.partition == step.partition && !chunk.offsets.is_empty());
            self.cursor(step.partition).next_offset = unfinished.map_or(end_offset, |chunk| chunk.offsets.start);
            unreadable_block =
                unreadable_block.or(unreadable.filter(|_| unfinished.is_none()).map(|error| (step.partition, error)));
        }
        let is_at_end = |cursor: &PartitionCursor| {
            let partition = state.topic(self.topic).and_then(|topic| topic.partition(cursor.partition));
            partition.is_some_and(|partition| cursor.next_offset >= partition.stable_offset())
        };
        let is_caught_up = self.cursors.iter().all(is_at_end);
        // A batch that cannot be decoded is not tried again, since the sink has already had its first records.
        let failure = match scanned {
            Ok(()) => self.confirm_failure(unreadable_block).await,
            Err(failure) => Some(failure),
        };
        RoundOutcome { sink, memory, is_caught_up, failure }
    }

    /// Chooses the leaves of several partitions at once, and keeps the first `max_bytes` of them.
    async fn plan_rounds<'a>(&self, state: &'a State, key: &KeyLookup, max_bytes: usize) -> Vec<PartitionRound<'a>> {
        let steps = Vec::from_iter(self.sealed_steps(state, max_bytes).take(PARALLEL_PARTITIONS));
        let choices = steps.iter().map(|(partition, step)| self.reader.choose_leaves_by_key(partition, step, key));
        let choices = join_all(Vec::from_iter(choices)).await;
        let (mut rounds, mut size_bytes) = (Vec::new(), 0);
        for ((partition, step), choice) in steps.into_iter().zip(choices) {
            let (leaves, end_offset) = (Vec::new(), step.offsets.start);
            let round = rounds.push_mut(PartitionRound { partition, step, leaves, end_offset, failure: None });
            let Ok(ChosenLeaves { leaves, passed }) = choice.map_err(|error| round.failure = Some(error)) else {
                continue;
            };
            round.end_offset = round.step.far_edge(passed);
            for leaf in leaves {
                if size_bytes >= max_bytes.max(1) {
                    round.end_offset = round.step.offsets_in(&leaf).start;
                    break;
                }
                size_bytes += round.leaves.push_mut(leaf).bytes.len();
            }
        }
        rounds
    }

    /// The rest of the range, in each partition whose next records are sealed. A cursor that retention has overtaken is
    /// left to the next fetch, which reports that.
    fn sealed_steps<'a>(
        &self,
        state: &'a State,
        max_bytes: usize,
    ) -> impl Iterator<Item = (&'a Partition, StepRequest)> {
        self.cursors.iter().filter_map(move |cursor| {
            let partition = state.topic(self.topic)?.partition(cursor.partition)?;
            let offsets =
                cursor.next_offset.max(cursor.offsets.start)..cursor.offsets.end.min(partition.stable_offset());
            if offsets.is_empty() || cursor.next_offset < partition.start_offset() {
                return None;
            }
            partition.extents_from(offsets.start).next().filter(|extent| !extent.is_fresh())?;
            let (index, times, direction) = (cursor.partition, self.times, Direction::Forward);
            Some((
                partition,
                StepRequest { partition: index, offsets, times, direction, max_bytes, max_records: u64::MAX },
            ))
        })
    }

    /// Reports damage only when it is met again after catching up with the chain, because the compactor may just have
    /// replaced the object.
    async fn confirm_failure(&mut self, failure: Option<(u32, ReadError)>) -> Option<(u32, ReadError)> {
        let (partition, error) = failure?;
        if !matches!(error, ReadError::Damaged { .. }) || self.last_damage.as_ref() == Some(&error) {
            return Some((partition, error));
        }
        let synced = self.reader.manifest.sync().await;
        self.last_damage = synced.is_ok().then_some(error);
        synced.err().map(|error| (partition, error.into()))
    }
}

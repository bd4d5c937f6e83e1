//! Finds the earlier run in a topic, and reads back what it stored.
//!
//! The manifest remembers a producer's record count in each partition for a day. After that only the batches themselves
//! show what it stored, and they are complete only where retention and key compaction have removed nothing.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use anyhow::{Context, Result, bail, ensure};
use siltlog_manifest::Manifest;
use siltlog_manifest::chain::{envelope, keys};
use siltlog_metadata::{Offset, Partition, ProducerState, Request, SubmissionBatch, Topic};
use siltlog_reader::Reader;
use tokio::runtime::Handle;

use super::{Fingerprint, InputMatch, RunId, digest};
use crate::store::COMMAND_TIMEOUT;

/// The topic as it is once no commit of an earlier run can still land unnoticed.
pub struct RunHistory {
    pub topic: Topic,
    reader: Reader,
    /// The runs with submissions in the inbox, which a sequencer may commit at any later time.
    pending: Vec<RunId>,
    runtime: Handle,
}

/// What a run stored in one partition.
#[derive(Default)]
pub struct StoredRecords {
    pub record_count: u64,
    /// The digests of the run's records that are still in the log, the last range first.
    pub ranges: Vec<DigestRange>,
}

/// Records with consecutive sequences, and the sum of their digests.
pub struct DigestRange {
    pub sequences: Range<u64>,
    pub digest: u64,
}

/// A run that may be the one to resume. Candidates are ordered by how well they match, and then by the time and the
/// offset of their last writes.
type Candidate = (InputMatch, i64, Offset, RunId);

impl RunHistory {
    pub async fn open(manifest: &Manifest, topic: &Topic, memory_bytes: usize) -> Result<Self> {
        let pending = pending_runs(manifest, topic).await?;
        take_next_slot(manifest).await?;
        let topic = manifest.sync().await?.topic(topic.id).context("the topic has been deleted")?.clone();
        Ok(Self {
            topic,
            reader: Reader::new(manifest.clone(), memory_bytes, None),
            pending,
            runtime: Handle::current(),
        })
    }

    /// Returns the last run of this input and what it stored, by partition, or `None` if it is certain that there was
    /// no such run.
    ///
    /// A partition that is left out has no record of the run that is newer than those in the other partitions.
    pub fn find(&self, fingerprint: Fingerprint) -> Result<Option<(RunId, BTreeMap<u32, StoredRecords>)>> {
        let remembered = self.topic.partitions().flat_map(|(_, partition)| partition.producers());
        let candidate = |producer: &ProducerState| {
            let (run, last) = (run_of(producer)?, producer.recent.last()?);
            Some((fingerprint.input_match(run)?, producer.last_write_ms, last.base_offset(), run))
        };
        let pending =
            self.pending.iter().filter_map(|run| Some((fingerprint.input_match(*run)?, i64::MAX, Offset::ZERO, *run)));
        let mut best = remembered.filter_map(candidate).chain(pending).max();
        if best.is_none_or(|(input_match, ..)| input_match == InputMatch::SameName) {
            best = best.max(self.runtime.block_on(self.search(fingerprint))?);
        }
        let Some((input_match, .., run)) = best else {
            ensure!(
                self.topic.partitions().all(|(_, partition)| is_intact_from(partition, Offset::ZERO)),
                "no run of this input has stored anything in the last day, and the topic has since lost records that \
                 an older run may have stored; if the failed run was within the last day, leave out --resume"
            );
            return Ok(None);
        };
        ensure!(
            input_match != InputMatch::SameName,
            "the run that read a file of this name began with another record; if this is a new file, leave out --resume"
        );
        // Only a file's name ties a run to an input. Without one, a later trial of the first lines looks like the
        // input's last run, and resuming the trial would store the rest of the real run again.
        ensure!(
            (input_match == InputMatch::Same && fingerprint.name.is_some()) || !self.has_longer_run(fingerprint, run),
            "several runs began with the same value, and the last is not the longest, so it is unclear which one read \
             this input; if that was a file, give it its old name"
        );
        let remembering = self.topic.partitions().filter(|(_, partition)| producer(partition, run).is_some());
        let mut indexes = Vec::from_iter(remembering.map(|(index, _)| index));
        if indexes.is_empty() && !self.pending.contains(&run) {
            indexes.extend(0..self.topic.partition_count());
        }
        let stored = indexes.into_iter().map(|index| Ok((index, self.stored(run, index)?)));
        Ok(Some((run, stored.collect::<Result<_>>()?)))
    }

    /// Whether the manifest knows a run with the same first value that has stored more records than `run` has.
    fn has_longer_run(&self, fingerprint: Fingerprint, run: RunId) -> bool {
        let mut record_counts = BTreeMap::<RunId, u64>::new();
        for producer in self.topic.partitions().flat_map(|(_, partition)| partition.producers()) {
            if let Some(other) =
                run_of(producer).filter(|other| fingerprint.input_match(*other) > Some(InputMatch::SameName))
            {
                *record_counts.entry(other).or_default() += producer.record_count;
            }
        }
        record_counts.values().max() > record_counts.get(&run)
    }

    /// Reads back what `run` stored in partition `index`. Fails if that cannot be known any more.
    pub fn stored(&self, run: RunId, index: u32) -> Result<StoredRecords> {
        let partition = self.topic.partition(index).context("the topic has no such partition")?;
        let known = producer(partition, run);
        let last = known.and_then(|producer| producer.recent.last());
        let until_offset = last.map_or(Offset::MAX, |last| last.base_offset() + i64::from(last.record_count));
        let read = self.runtime.block_on(self.read_back(run, partition, until_offset));
        let (mut stored, end_offset) = read.with_context(|| format!("cannot read partition {index}"))?;
        match (known, last) {
            (Some(known), Some(last)) => {
                stored.record_count = last.first_sequence as u64 + u64::from(last.record_count);
                ensure!(known.record_count <= stored.record_count, "its sequences in partition {index} have wrapped");
            }
            _ if is_intact_from(partition, end_offset) => {}
            _ => bail!(
                "the earlier run is over a day old, and partition {index} has since lost records that it may \
                 have stored"
            ),
        }
        Ok(stored)
    }

    /// Reads the whole topic for runs that the manifest has forgotten.
    async fn search(&self, fingerprint: Fingerprint) -> Result<Option<Candidate>> {
        let mut best = None;
        for (_, partition) in self.topic.partitions() {
            let mut walk = self.reader.walk_back(partition);
            while let Some(leaf) = walk.next_where(0, |extent| extent.offsets.end > partition.start_offset()).await? {
                for placed in self.reader.batches(&leaf).await? {
                    let run = placed.batch.sequence().filter(|_| !placed.batch.is_transactional()).map(RunId::from);
                    let found = |run| Some((fingerprint.input_match(run)?, leaf.written_ms, placed.base_offset, run));
                    best = best.max(run.and_then(found));
                }
            }
        }
        Ok(best)
    }

    /// Reads the partition backwards as far as the run's first batch. Also returns the offset after its last batch, or
    /// 0.
    async fn read_back(
        &self,
        run: RunId,
        partition: &Partition,
        until_offset: Offset,
    ) -> Result<(StoredRecords, Offset)> {
        let (mut stored, mut end_offset, mut walk) =
            (StoredRecords::default(), Offset::ZERO, self.reader.walk_back(partition));
        let offsets = partition.start_offset()..until_offset;
        let overlaps = |own: &Range<Offset>| own.start < offsets.end && offsets.start < own.end;
        while let Some(leaf) = walk.next_where(0, |extent| overlaps(&extent.offsets)).await? {
            for placed in self.reader.batches(&leaf).await?.into_iter().rev() {
                let Some(sequence) = placed.batch.sequence().filter(|own| RunId::from(*own) == run) else { continue };
                let (first, mut ranges) = (sequence.base_sequence as u64, Vec::<DigestRange>::new());
                if end_offset == Offset::ZERO {
                    (stored.record_count, end_offset) =
                        (first + placed.batch.offset_count() as u64, placed.end_offset());
                }
                placed.batch.visit(|offset_delta, record| {
                    let sequence = first + offset_delta as u64;
                    let digest = digest(sequence, record);
                    match ranges.last_mut().filter(|last| last.sequences.end == sequence) {
                        Some(last) => {
                            (last.sequences.end, last.digest) = (sequence + 1, last.digest.wrapping_add(digest))
                        }
                        None => ranges.push(DigestRange { sequences: sequence..sequence + 1, digest }),
                    }
                    ControlFlow::<()>::Continue(())
                })?;
                stored.ranges.extend(ranges.into_iter().rev());
                if first == 0 {
                    return Ok((stored, end_offset));
                }
            }
        }
        Ok((stored, end_offset))
    }
}

/// Commits something that changes nothing, so that a killed run's last commit cannot land after the topic has been
/// read.
async fn take_next_slot(manifest: &Manifest) -> Result<()> {
    let no_change = Request::RaiseFormatLevel(manifest.snapshot().format_level().0);
    Ok(manifest.submit_within(COMMAND_TIMEOUT, no_change).await.map(drop)?)
}

/// Whether retention and key compaction have removed no record at or after `offset`.
fn is_intact_from(partition: &Partition, offset: Offset) -> bool {
    partition.start_offset().max(partition.gaps_until()) <= offset
}

fn run_of(producer: &ProducerState) -> Option<RunId> {
    let last = producer.recent.last().filter(|last| !last.is_transactional)?;
    Some(RunId { producer_id: last.producer_id, epoch: last.producer_epoch.try_into().ok()? })
}

fn producer(partition: &Partition, run: RunId) -> Option<&ProducerState> {
    partition.producers().find(|producer| run_of(producer) == Some(run))
}

/// Returns the runs whose first batch is waiting in the inbox. Such a run may have left no other trace, and a new id
/// would store its records a second time.
async fn pending_runs(manifest: &Manifest, topic: &Topic) -> Result<Vec<RunId>> {
    let (store, floor, mut runs) = (manifest.store(), manifest.snapshot().floor(), Vec::new());
    for key in store.list(keys::INBOX, "").await? {
        if keys::parse_inbox_object(&key).is_none_or(|epoch| epoch < floor) {
            continue;
        }
        let Some(bytes) = store.get(&key).await? else { continue };
        // A damaged inbox object is skipped, since no sequencer commits it.
        let inbox_batch = envelope::decode::<SubmissionBatch>(&key, envelope::SUBMISSION_BATCH_MAGIC, &bytes).ok();
        for forwarded in inbox_batch.and_then(|inbox_batch| inbox_batch.unpack().ok()).unwrap_or_default() {
            let Request::AppendSegment(segment) = &*forwarded.submission.request else { continue };
            let batches = segment.blocks.iter().flat_map(|block| &block.batches);
            let sequences = batches.filter(|batch| batch.topic == topic.id).filter_map(|batch| batch.sequence());
            // A run with a later batch has stored an earlier one, and is found by that.
            let firsts = sequences.filter(|sequence| sequence.first_sequence == 0 && sequence.transaction.is_none());
            runs.extend(
                firsts.map(|sequence| RunId {
                    producer_id: sequence.producer_id,
                    epoch: sequence.producer_epoch.to_wire(),
                }),
            );
        }
    }
    Ok(runs)
}

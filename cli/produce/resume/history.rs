//! Finds the earlier run in a topic, and reads back what it stored.
//!
//! The manifest knows a producer's count in each partition for a day. After that only the batches tell, and they tell
//! the whole truth only where retention and key compaction have removed nothing.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use anyhow::{Context, Result, bail, ensure};
use siltlog_manifest::Manifest;
use siltlog_manifest::chain::{envelope, keys};
use siltlog_metadata::wire::SubmissionBatch;
use siltlog_metadata::{Partition, Producer, Request, Topic};
use siltlog_reader::Reader;
use tokio::runtime::Handle;

use super::{Fingerprint, Likeness, RunId, digest};
use crate::store::PATIENCE;

/// The topic, once no commit of a run that has ended can still be on its way unseen.
pub struct History {
    pub topic: Topic,
    reader: Reader,
    /// The runs with submissions in the inbox, which a sequencer may commit at any later time.
    pending: Vec<RunId>,
    runtime: Handle,
}

/// What a run stored in one partition.
#[derive(Default)]
pub struct Stored {
    pub record_count: u64,
    /// The records that are still there, the last first.
    pub stretches: Vec<Stretch>,
}

/// Records with consecutive sequences, and the sum of their digests.
pub struct Stretch {
    pub sequences: Range<u64>,
    pub digest: u64,
}

/// Runs are ordered by how well they fit, and then by the time and the offset of their last writes.
type Candidate = (Likeness, i64, i64, RunId);

impl History {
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

    /// The last run of this input and what it stored, by partition. `None` if it is certain that there was none.
    ///
    /// A partition that is left out has had no record of the run since those in the others.
    pub fn find(&self, fingerprint: Fingerprint) -> Result<Option<(RunId, BTreeMap<u32, Stored>)>> {
        let remembered = self.topic.partitions().flat_map(|(_, partition)| partition.producers());
        let candidate = |producer: &Producer| {
            let (run, last) = (run_of(producer)?, producer.recent.last()?);
            Some((fingerprint.likeness(run)?, producer.last_write_ms, last.base_offset, run))
        };
        let pending = self.pending.iter().filter_map(|run| Some((fingerprint.likeness(*run)?, i64::MAX, 0, *run)));
        let mut best = remembered.filter_map(candidate).chain(pending).max();
        if best.is_none_or(|(likeness, ..)| likeness == Likeness::SameName) {
            best = best.max(self.runtime.block_on(self.search(fingerprint))?);
        }
        let Some((likeness, .., run)) = best else {
            ensure!(
                self.topic.partitions().all(|(_, partition)| is_intact_from(partition, 0)),
                "no run of this input has stored anything in the last day, and the topic has since lost records that \
                 an older run may have stored; if the failed run was within the last day, leave out --resume"
            );
            return Ok(None);
        };
        ensure!(
            likeness != Likeness::SameName,
            "the run that read a file of this name began with another record; if this is a new file, leave out --resume"
        );
        // Only a file's name ties a run to an input. Without one, a later trial of the first lines looks like the input's
        // last run, and resuming the trial would store the rest of the real run again.
        ensure!(
            (likeness == Likeness::Same && fingerprint.name.is_some()) || !self.has_longer_run(fingerprint, run),
            "several runs began with the same value, and the last is not the longest, so it is unclear which one read \
             this input; if that was a file, give it its old name"
        );
        let knowing = self.topic.partitions().filter(|(_, partition)| producer(partition, run).is_some());
        let mut indexes = Vec::from_iter(knowing.map(|(index, _)| index));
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
                run_of(producer).filter(|other| fingerprint.likeness(*other) > Some(Likeness::SameName))
            {
                *record_counts.entry(other).or_default() += producer.record_count;
            }
        }
        record_counts.values().max() > record_counts.get(&run)
    }

    pub fn stored(&self, run: RunId, index: u32) -> Result<Stored> {
        let partition = self.topic.partition(index).context("the topic has no such partition")?;
        let known = producer(partition, run);
        let last = known.and_then(|producer| producer.recent.last());
        let until_offset = last.map_or(i64::MAX, |last| last.base_offset + i64::from(last.record_count));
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
                    let found = |run| Some((fingerprint.likeness(run)?, leaf.written_ms, placed.base_offset, run));
                    best = best.max(run.and_then(found));
                }
            }
        }
        Ok(best)
    }

    /// Goes back as far as the run's first batch. Also returns the offset after its last one, or 0.
    async fn read_back(&self, run: RunId, partition: &Partition, until_offset: i64) -> Result<(Stored, i64)> {
        let (mut stored, mut end_offset, mut walk) = (Stored::default(), 0, self.reader.walk_back(partition));
        let offsets = partition.start_offset()..until_offset;
        let overlaps = |own: &Range<i64>| own.start < offsets.end && offsets.start < own.end;
        while let Some(leaf) = walk.next_where(0, |extent| overlaps(&extent.offsets)).await? {
            for placed in self.reader.batches(&leaf).await?.into_iter().rev() {
                let Some(sequence) = placed.batch.sequence().filter(|own| RunId::from(*own) == run) else { continue };
                let (first, mut stretches) = (sequence.first as u64, Vec::<Stretch>::new());
                if end_offset == 0 {
                    (stored.record_count, end_offset) =
                        (first + placed.batch.offset_count() as u64, placed.end_offset());
                }
                placed.batch.visit(|offset_delta, record| {
                    let sequence = first + offset_delta as u64;
                    let digest = digest(sequence, record);
                    match stretches.last_mut().filter(|last| last.sequences.end == sequence) {
                        Some(last) => {
                            (last.sequences.end, last.digest) = (sequence + 1, last.digest.wrapping_add(digest))
                        }
                        None => stretches.push(Stretch { sequences: sequence..sequence + 1, digest }),
                    }
                    ControlFlow::<()>::Continue(())
                })?;
                stored.stretches.extend(stretches.into_iter().rev());
                if first == 0 {
                    return Ok((stored, end_offset));
                }
            }
        }
        Ok((stored, end_offset))
    }
}

/// Commits something that changes nothing, so that a killed run's last commit cannot land after the topic has been read.
async fn take_next_slot(manifest: &Manifest) -> Result<()> {
    let no_change = manifest.submit(Request::RaiseFormatLevel(manifest.snapshot().format_level()));
    Ok(manifest.within(PATIENCE, no_change).await.map(drop)?)
}

fn is_intact_from(partition: &Partition, offset: i64) -> bool {
    partition.start_offset().max(partition.gaps_until()) <= offset
}

fn run_of(producer: &Producer) -> Option<RunId> {
    let last = producer.recent.last().filter(|last| !last.is_transactional)?;
    Some(RunId { producer_id: last.producer_id, epoch: last.producer_epoch.try_into().ok()? })
}

fn producer(partition: &Partition, run: RunId) -> Option<&Producer> {
    partition.producers().find(|producer| run_of(producer) == Some(run))
}

/// A run whose only submission is here has left no other trace, and a new id would store its records a second time.
async fn pending_runs(manifest: &Manifest, topic: &Topic) -> Result<Vec<RunId>> {
    let (store, floor, mut runs) = (manifest.store(), manifest.snapshot().floor(), Vec::new());
    for key in store.list(keys::INBOX, "").await? {
        if keys::parse_letter(&key).is_none_or(|epoch| epoch < floor) {
            continue;
        }
        let Some(bytes) = store.get(&key).await? else { continue };
        // No sequencer commits one that is damaged.
        let parcel = envelope::open::<SubmissionBatch>(&key, envelope::PARCEL_MAGIC, &bytes).ok();
        for handed in parcel.and_then(|parcel| parcel.unpack().ok()).unwrap_or_default() {
            let Request::Append(segment) = &*handed.submission.request else { continue };
            let batches = segment.blocks.iter().flat_map(|block| &block.batches);
            let sequences = batches.filter(|batch| batch.topic == topic.id).filter_map(|batch| batch.sequence);
            // A run with a later batch has stored an earlier one, and is found by that.
            let firsts = sequences.filter(|one| one.first == 0 && one.transaction.is_none());
            runs.extend(firsts.map(|one| RunId { producer_id: one.producer_id, epoch: one.producer_epoch }));
        }
    }
    Ok(runs)
}

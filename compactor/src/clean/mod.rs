//! Compact: keeps the latest record of each key.
//!
//! A pass notes the latest offset of as many of a partition's new keys as memory holds, then goes through the partition
//! from its start and leaves out what they supersede. Its swaps land in order of offset, and it stops at the first that
//! does not, so a tombstone is never marked while something that it deletes is still there.

mod due;
mod judge;
mod keys;
mod source;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::{Cleaning, Extent, Partition, Removal};
use siltlog_reader::ReadError;
use tokio::time::Instant;

pub(crate) use self::due::Dirty;
use self::judge::{Gain, Judge, Trail};
use self::keys::KeyMap;
use self::source::Source;
use crate::output::{Output, Purpose};
use crate::shape::Pool;
use crate::swap::Swap;
use crate::{CompactError, Compactor, Part, PassMode, Progress};

/// Goes through partitions of one pool, which share its segments and commits.
struct Cleaner<'a> {
    compactor: &'a Compactor,
    zeal: PassMode,
    pool: Pool,
    swap: Swap<'a>,
    output: Output<'a>,
    opened_at: Instant,
    /// In the open swap.
    removed_records: BTreeMap<Part, u64>,
}

/// An extent is left alone if rewriting it would remove less than one part in this many.
const WORTHWHILE_SHARE: u64 = 20;
/// A swap is committed after this long, full or not, to end well within the grace.
const MAX_OPEN: Duration = Duration::from_secs(60);

impl Compactor {
    pub(crate) async fn clean(&self, zeal: PassMode, mut partitions: Vec<Dirty>) -> Result<(), CompactError> {
        if partitions.is_empty() {
            return Ok(());
        }
        let total_bytes = partitions.iter().map(|dirty| dirty.size_bytes).sum();
        self.tell(Progress::Began { job: "compacting", total_bytes: Some(total_bytes) });
        partitions.sort_by_key(|dirty| dirty.pool);
        for partitions in partitions.chunk_by(|a, b| a.pool == b.pool) {
            let mut cleaner = Cleaner::new(self, zeal, partitions[0].pool);
            let mut rest = partitions;
            while !rest.is_empty() {
                let (source, count) = Source::new(self, rest).await;
                for dirty in rest.split_off(..count).expect("there are that many") {
                    match cleaner.clean(&source, dirty).await {
                        Err(CompactError::Read(error)) => cleaner.give_up(dirty, error)?,
                        outcome => outcome?,
                    }
                }
            }
            cleaner.commit(None).await?;
        }
        Ok(())
    }
}

impl<'a> Cleaner<'a> {
    fn new(compactor: &'a Compactor, zeal: PassMode, pool: Pool) -> Self {
        let swap = Swap::new(compactor);
        let output = swap.output(pool, Purpose { merges: 0, is_final: zeal == PassMode::Thorough });
        Self { compactor, zeal, pool, swap, output, opened_at: Instant::now(), removed_records: BTreeMap::new() }
    }

    /// Fails if the partition `continuing`, which has more to come, is left out.
    async fn commit(&mut self, continuing: Option<Part>) -> Result<(), CompactError> {
        let next = Self::new(self.compactor, self.zeal, self.pool);
        let Self { mut swap, output, removed_records, .. } = std::mem::replace(self, next);
        swap.add_output(output).await?;
        let left_out = swap.commit().await?;
        let removed = removed_records.iter().filter(|(part, _)| !left_out.contains(part));
        self.compactor.summary.lock().compacted_records += removed.map(|(_, count)| count).sum::<u64>();
        if continuing.is_some_and(|part| left_out.contains(&part)) { Err(CompactError::Overtaken) } else { Ok(()) }
    }

    /// The open segment may hold half of one of its extents. That becomes dead bytes, and the other partitions go on.
    fn give_up(&mut self, dirty: &Dirty, error: ReadError) -> Result<(), CompactError> {
        if self.compactor.blame(error)? {
            self.compactor.notes.lock().resting.insert(dirty.part, (dirty.config.clone(), i64::MAX));
        }
        self.swap.abandon(dirty.part);
        self.removed_records.remove(&dirty.part);
        Ok(())
    }

    async fn clean(&mut self, source: &Source<'_>, dirty: &Dirty) -> Result<(), CompactError> {
        let mut from_offset = dirty.offsets.start;
        loop {
            let state = self.compactor.manifest.snapshot();
            let topic = state.any_topic(dirty.part.0).filter(|topic| topic.config == dirty.config);
            let Some(partition) = topic.and_then(|topic| topic.partition(dirty.part.1)) else { return Ok(()) };
            // Fresh blocks hold a little of every partition, so they are read only to be sealed.
            let first_fresh = partition.extents().find(|extent| extent.is_fresh());
            let until_offset = dirty.offsets.end.min(first_fresh.map_or(i64::MAX, |fresh| fresh.offsets.start));
            let reached =
                self.pass(source, dirty, partition, from_offset.max(partition.start_offset())..until_offset).await?;
            if reached >= until_offset {
                return Ok(());
            }
            self.commit(Some(dirty.part)).await?;
            from_offset = reached;
        }
    }

    /// Returns how far into `offsets` the memory reached.
    async fn pass(
        &mut self,
        source: &Source<'_>,
        dirty: &Dirty,
        partition: &Partition,
        offsets: Range<i64>,
    ) -> Result<i64, CompactError> {
        let (compactor, before, has_keys) = (self.compactor, partition.cleaning(), !offsets.is_empty());
        let (keys, reached) = self.map_keys(source, partition, offsets.clone()).await?;
        let judge = Arc::new(Judge {
            keys,
            start_offset: partition.start_offset(),
            until_offset: if has_keys { reached } else { before.until_offset },
            now: compactor.manifest.host().now(),
            delete_retention_ms: dirty.config.number("delete.retention.ms"),
        });
        let until_offset = judge.until_offset.max(before.until_offset);
        let mut removal = Removal {
            config: dirty.config.clone(),
            gaps_until: until_offset,
            compacted_ms: judge.keys.max_timestamp_ms,
            cleaning: None,
        };
        let (mut walk, mut adjoins, mut stale_bytes) = (compactor.reader.walk(partition, 0), false, 0);
        let mut trail = Trail::default();
        while let Some(extent) = walk.next() {
            let has_expired =
                judge.is_expired(extent.tombstones_since_ms) || judge.is_future(extent.tombstones_since_ms);
            let is_affected = has_expired || (has_keys && extent.offsets.start < reached);
            if is_affected && extent.is_page() {
                walk.enter(&extent).await?;
                continue;
            }
            trail.has_skipped |= !is_affected;
            if is_affected {
                trail.aborted = compactor.reader.aborted(partition, extent.offsets.clone()).await?;
            }
            let gain = match (is_affected, has_expired) {
                (false, _) => Gain::default(),
                (true, true) => Gain { size_bytes: 0, is_needed: true },
                (true, false) => self.weigh(source, &judge, &extent, &mut trail, dirty.is_exact).await?,
            };
            if self.opened_at.elapsed() >= MAX_OPEN || (gain.is_needed && !self.output.has_room_for(&extent)) {
                self.commit(Some(dirty.part)).await?;
            }
            if gain.is_needed {
                self.output.begin(dirty.part, &extent, adjoins).await?;
                self.swap.remove(dirty.part, removal.clone());
                *self.removed_records.entry(dirty.part).or_default() +=
                    self.thin(source, &judge, &extent, &mut trail).await?;
            } else {
                stale_bytes += gain.size_bytes;
                compactor.tell(Progress::Advanced { bytes: extent.totals.batch_bytes });
            }
            adjoins = gain.is_needed;
            if is_affected {
                compactor.seal_if_pressed(self.zeal).await?;
            }
        }
        if has_keys {
            let is_whole = offsets.start <= before.exact_until_offset.max(partition.start_offset());
            let exact_until_offset = if is_whole && stale_bytes == 0 { reached } else { 0 };
            let later_bytes = compactor.reader.batch_bytes_from(partition, until_offset).await?;
            let after = Cleaning {
                until_offset,
                produced_bytes: partition.produced_bytes().saturating_sub(later_bytes),
                exact_until_offset: exact_until_offset.max(before.exact_until_offset),
                stale_bytes: stale_bytes + if is_whole { 0 } else { before.stale_bytes },
            };
            removal.cleaning = Some([before, after]);
            self.swap.remove(dirty.part, removal);
        }
        Ok(reached)
    }

    /// Also returns the offset at which the map became full, or else the end of `offsets`.
    async fn map_keys(
        &self,
        source: &Source<'_>,
        partition: &Partition,
        offsets: Range<i64>,
    ) -> Result<(KeyMap, i64), CompactError> {
        let Compactor { manifest, options, reader, .. } = self.compactor;
        let records: u64 = partition.extents_in(offsets.clone()).map(|extent| extent.totals.records).sum();
        let max_keys = (records.min((offsets.end - offsets.start).max(0) as u64) as usize).min(options.shape.max_keys);
        let mut keys = KeyMap::new(manifest.host().random(), max_keys, options.memory_bytes / 2);
        let mut walk = reader.walk(partition, offsets.start);
        let is_wanted = |extent: &Extent| extent.offsets.start.max(offsets.start) < offsets.end;
        while let Some(extent) = walk.next_where(1, is_wanted).await? {
            let mut feed = source.feed(&extent, offsets.clone()).await?;
            while let Some((leaf, batches)) = feed.next().await? {
                let (wanted, aborted) = (offsets.clone(), reader.aborted(partition, leaf.offsets.clone()).await?);
                let full_at;
                (full_at, keys) = manifest.host().offload(move || (keys.fill(&batches, &aborted, wanted), keys)).await;
                if let Some(offset) = full_at.map_err(|error| ReadError::damaged(&leaf.block, error))? {
                    return Ok((keys, offset));
                }
                self.compactor.tell(Progress::Advanced { bytes: leaf.totals.batch_bytes });
            }
            self.compactor.seal_if_pressed(self.zeal).await?;
        }
        Ok((keys, offsets.end))
    }

    /// Reads only until it is clear that the extent is to be rewritten. If it is not, `trail` moves past it.
    async fn weigh(
        &self,
        source: &Source<'_>,
        judge: &Arc<Judge>,
        extent: &Extent,
        trail: &mut Trail,
        is_exact: bool,
    ) -> Result<Gain, ReadError> {
        let is_cheap = is_exact || extent.totals.stored_bytes < self.compactor.options.shape.crumb_bytes;
        let worthwhile_bytes = if is_cheap { 1 } else { extent.totals.batch_bytes.div_ceil(WORTHWHILE_SHARE) };
        let (mut feed, mut sum) = (source.feed(extent, judge.start_offset..judge.until_offset).await?, Gain::default());
        let mut ahead = trail.clone();
        while !sum.is_needed
            && let Some((leaf, batches)) = feed.next().await?
        {
            let judge = judge.clone();
            let gain;
            (gain, ahead) =
                self.compactor.manifest.host().offload(move || (judge.weigh(&batches, &mut ahead), ahead)).await;
            let gain = gain.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            sum.size_bytes += gain.size_bytes;
            sum.is_needed = gain.is_needed || sum.size_bytes >= worthwhile_bytes;
        }
        if !sum.is_needed {
            ahead.keep_from(extent.offsets.start);
            *trail = ahead;
        }
        Ok(sum)
    }

    /// Returns how many records it left out.
    async fn thin(
        &mut self,
        source: &Source<'_>,
        judge: &Arc<Judge>,
        extent: &Extent,
        trail: &mut Trail,
    ) -> Result<u64, CompactError> {
        let (mut feed, mut removed) = (source.feed(extent, judge.start_offset..i64::MAX).await?, 0);
        while let Some((leaf, batches)) = feed.next().await? {
            let (thinner, mut lent) = (judge.clone(), std::mem::take(trail));
            let kept;
            (kept, *trail) =
                self.compactor.manifest.host().offload(move || (thinner.thin(batches, &mut lent), lent)).await;
            let mut kept_records = 0;
            for placed in kept.map_err(|error| ReadError::damaged(&leaf.block, error))? {
                kept_records += placed.batch.record_count() as u64;
                self.output.push(&placed, &leaf, judge.start_offset).await?;
            }
            removed += leaf.share_from(judge.start_offset, leaf.totals.records).saturating_sub(kept_records);
            self.compactor.tell(Progress::Advanced { bytes: leaf.totals.batch_bytes });
        }
        Ok(removed)
    }
}

//! The compact job, which is Kafka's log cleaner: keeps the latest record of each key.
//!
//! `selection.rs` chooses the partitions. The cleaner maps as many of a partition's dirty keys to their latest offsets
//! as memory holds (`offset_map.rs`). It then scans the partition from its start, and leaves out what those records
//! supersede (`filter.rs`). If the map filled up, it repeats both steps for the remaining keys.
//!
//! A scan's swaps land in order of offset, and it stops at the first that does not. So a tombstone's retention never
//! begins while a record that it deletes is still there.

mod filter;
mod jobs;
mod offset_map;
mod selection;
mod source;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::{Cleaning, Extent, Offset, Partition, Removal, Slot};
use siltlog_reader::ReadError;
use tokio::time::Instant;

use self::filter::{CleanedTransactions, RecordFilter, Savings};
use self::offset_map::OffsetMap;
pub(crate) use self::selection::PartitionToClean;
use self::source::BatchSource;
use crate::claims::JobClaim;
use crate::segment_writer::{SegmentOptions, SegmentWriter};
use crate::sizing::SegmentAffinity;
use crate::swap::Swap;
use crate::{CompactError, Compactor, PartitionId, PassMode, Progress};

/// Cleans partitions of one affinity, which share its output segments and its commits.
struct Cleaner<'a> {
    compactor: &'a Compactor,
    mode: PassMode,
    affinity: SegmentAffinity,
    /// Whether some of the partitions' records are repacked, so that the output should be too.
    has_repacked: bool,
    /// Whether another scan of the same partition follows, which is likely to rewrite this one's output.
    is_interim: bool,
    swap: Swap<'a>,
    output: SegmentWriter<'a>,
    /// When the open swap was begun.
    opened_at: Instant,
    /// How many records the open swap removes from each partition.
    removed_records: BTreeMap<PartitionId, u64>,
    /// The claims of the jobs that the open swap finishes.
    claims: Vec<JobClaim<'a>>,
}

/// An extent is left alone if rewriting it would remove less than one part in this many.
const WORTHWHILE_DIVISOR: u64 = 20;
/// A swap is committed after this long, full or not, so that it ends well within the grace period.
const MAX_SWAP_AGE: Duration = Duration::from_secs(60);

impl Compactor {
    /// Cleans the partitions that no other compactor takes. One that cannot be read is skipped, and the others go on.
    /// `planned_at` is the next slot of the state in which they were dirty.
    pub(crate) async fn clean(
        &self,
        mode: PassMode,
        mut partitions: Vec<PartitionToClean>,
        planned_at: Slot,
    ) -> Result<(), CompactError> {
        if partitions.is_empty() {
            return Ok(());
        }
        let total_bytes = partitions.iter().map(|dirty| dirty.size_bytes).sum();
        self.report_progress(Progress::Began { job: "compacting", total_bytes: Some(total_bytes) });
        partitions.sort_by_key(|dirty| dirty.affinity);
        let mut queue = self.cleaning_jobs(&partitions, planned_at);
        loop {
            // One cleaner goes on from job to job, so that dividing the work does not make the segments smaller.
            let mut open = None::<Cleaner<'_>>;
            while let Some((job, claim)) = queue.next_free().await? {
                let affinity = job[0].affinity;
                if let Some(mut finished) = open.take_if(|cleaner| cleaner.affinity != affinity) {
                    finished.commit(None).await?;
                }
                self.wait_for_rewrites(job).await?;
                let has_repacked = || partitions.iter().any(|dirty| dirty.affinity == affinity && dirty.has_repacked);
                let cleaner = open.get_or_insert_with(|| Cleaner::new(self, mode, affinity, has_repacked(), false));
                cleaner.clean_partitions(job).await?;
                cleaner.claims.push(claim);
            }
            if let Some(mut finished) = open {
                finished.commit(None).await?;
            }
            if !queue.wait(mode).await? {
                return Ok(());
            }
        }
    }
}

impl<'a> Cleaner<'a> {
    fn new(
        compactor: &'a Compactor,
        mode: PassMode,
        affinity: SegmentAffinity,
        has_repacked: bool,
        is_interim: bool,
    ) -> Self {
        let swap = Swap::new(compactor);
        let options = SegmentOptions { merges: 0, is_final: mode == PassMode::Thorough && !is_interim };
        let mut output = swap.output(affinity, options, has_repacked && !is_interim);
        // Repacking takes longer than cleaning. What the last scan does not rewrite is left to the repack job.
        output.unpacks = is_interim && affinity.repacks;
        Self {
            compactor,
            mode,
            affinity,
            has_repacked,
            is_interim,
            swap,
            output,
            opened_at: Instant::now(),
            removed_records: BTreeMap::new(),
            claims: Vec::new(),
        }
    }

    async fn clean_partitions(&mut self, mut remaining: &[PartitionToClean]) -> Result<(), CompactError> {
        while !remaining.is_empty() {
            let (source, count) = BatchSource::new(self.compactor, remaining).await;
            for dirty in remaining.split_off(..count).expect("there are that many") {
                match self.clean_partition(&source, dirty).await {
                    Err(CompactError::Read(error)) => self.skip_partition(dirty, error)?,
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    /// Commits the open swap and begins another. `continuing` is the partition that has more to come, and this fails if
    /// the swap leaves that one out.
    async fn commit(&mut self, continuing: Option<PartitionId>) -> Result<(), CompactError> {
        let next = Self::new(self.compactor, self.mode, self.affinity, self.has_repacked, self.is_interim);
        let Self { mut swap, output, removed_records, claims, .. } = std::mem::replace(self, next);
        swap.add_output(output).await?;
        claims.iter().for_each(JobClaim::finish_with_next_swap);
        let left_out = swap.commit().await?;
        let removed = removed_records.iter().filter(|(partition_id, _)| !left_out.contains(partition_id));
        self.compactor.summary.lock().compacted_records += removed.map(|(_, count)| count).sum::<u64>();
        if continuing.is_some_and(|partition_id| left_out.contains(&partition_id)) {
            Err(CompactError::Conflict)
        } else {
            Ok(())
        }
    }

    /// Takes a partition that cannot be read out of the open swap. The open segment may hold half of one of its
    /// extents, which becomes dead bytes.
    fn skip_partition(&mut self, dirty: &PartitionToClean, error: ReadError) -> Result<(), CompactError> {
        if self.compactor.note_unreadable(error)? {
            self.compactor
                .hints
                .lock()
                .cleaning_paused_until
                .insert(dirty.partition_id, (dirty.config.clone(), i64::MAX));
        }
        self.swap.abandon(dirty.partition_id);
        self.removed_records.remove(&dirty.partition_id);
        Ok(())
    }

    /// Cleans one partition, in as many scans as its dirty keys need. It stops if the topic's settings have changed.
    async fn clean_partition(
        &mut self,
        source: &BatchSource<'_>,
        dirty: &PartitionToClean,
    ) -> Result<(), CompactError> {
        let mut from_offset = dirty.offsets.start;
        loop {
            let state = self.compactor.manifest.snapshot();
            let topic = state.any_topic(dirty.partition_id.0).filter(|topic| topic.config == dirty.config);
            let Some(partition) = topic.and_then(|topic| topic.partition(dirty.partition_id.1)) else { return Ok(()) };
            // Fresh blocks hold a little of every partition, so they are read only to be sealed.
            let first_fresh = partition.extents().find(|extent| extent.is_fresh());
            let until_offset = dirty.offsets.end.min(first_fresh.map_or(Offset::MAX, |fresh| fresh.offsets.start));
            let mapped_until =
                self.scan(source, dirty, partition, from_offset.max(partition.start_offset())..until_offset).await?;
            if mapped_until >= until_offset {
                return Ok(());
            }
            self.commit(Some(dirty.partition_id)).await?;
            from_offset = mapped_until;
        }
    }

    /// Maps as many keys of `offsets` as fit in memory, and rewrites the extents in which they supersede enough.
    /// Returns the offset up to which keys were mapped.
    async fn scan(
        &mut self,
        source: &BatchSource<'_>,
        dirty: &PartitionToClean,
        partition: &Partition,
        offsets: Range<Offset>,
    ) -> Result<Offset, CompactError> {
        let (compactor, before, has_keys) = (self.compactor, partition.cleaning(), !offsets.is_empty());
        let (offset_map, mapped_until) = self.build_offset_map(source, partition, offsets.clone()).await?;
        let is_interim = mapped_until < offsets.end;
        if std::mem::replace(&mut self.is_interim, is_interim) != is_interim {
            self.commit(None).await?;
        }
        let filter = Arc::new(RecordFilter {
            offset_map,
            start_offset: partition.start_offset(),
            until_offset: if has_keys { mapped_until } else { before.until_offset() },
            now: compactor.manifest.host().now(),
            delete_retention_ms: dirty.config.number("delete.retention.ms"),
        });
        let until_offset = filter.until_offset.max(before.until_offset());
        let mut removal = Removal::new(&dirty.config, until_offset, filter.offset_map.max_timestamp_ms, None);
        let (mut walk, mut adjoins, mut stale_bytes) = (compactor.reader.walk(partition, Offset::ZERO), false, 0);
        let mut transactions = CleanedTransactions::default();
        while let Some(extent) = walk.next() {
            let has_expired =
                filter.is_expired(extent.tombstones_since_ms) || filter.is_future(extent.tombstones_since_ms);
            let is_affected = has_expired || (has_keys && extent.offsets.start < mapped_until);
            if is_affected && extent.is_page() {
                walk.enter(&extent).await?;
                continue;
            }
            transactions.has_skipped |= !is_affected;
            if is_affected {
                transactions.aborted = compactor.reader.aborted(partition, extent.offsets.clone()).await?;
            }
            let savings = match (is_affected, has_expired) {
                (false, _) => Savings::default(),
                (true, true) => Savings { size_bytes: 0, needs_rewrite: true },
                (true, false) => {
                    self.estimate_savings(source, &filter, &extent, &mut transactions, dirty.is_exact).await?
                }
            };
            if self.opened_at.elapsed() >= MAX_SWAP_AGE || (savings.needs_rewrite && !self.output.has_room_for(&extent))
            {
                self.commit(Some(dirty.partition_id)).await?;
            }
            if savings.needs_rewrite {
                self.swap.will_copy(dirty.partition_id.0)?;
                self.output.begin(dirty.partition_id, &extent, adjoins).await?;
                self.swap.remove(dirty.partition_id, removal.clone());
                *self.removed_records.entry(dirty.partition_id).or_default() +=
                    self.clean_extent(source, &filter, &extent, &mut transactions).await?;
            } else {
                stale_bytes += savings.size_bytes;
                compactor.report_progress(Progress::Advanced { bytes: extent.totals.batch_bytes });
            }
            adjoins = savings.needs_rewrite;
            if is_affected {
                compactor.seal_if_urgent(self.mode).await?;
            }
        }
        // The last swap records how far the partition is clean, so that the next cleaning starts there.
        if has_keys {
            let covers_all_stale = offsets.start <= before.exact_until_offset().max(partition.start_offset());
            let exact_until_offset = if covers_all_stale && stale_bytes == 0 { mapped_until } else { Offset::ZERO };
            let later_bytes = compactor.reader.batch_bytes_from(partition, until_offset).await?;
            let after = Cleaning::new(
                until_offset,
                partition.produced_bytes().saturating_sub(later_bytes),
                exact_until_offset.max(before.exact_until_offset()),
                stale_bytes + if covers_all_stale { 0 } else { before.stale_bytes },
            );
            removal.cleaning = vec![before, after];
            self.swap.remove(dirty.partition_id, removal);
        }
        Ok(mapped_until)
    }

    /// Builds the offset map. Also returns the offset at which it became full, or else the end of `offsets`.
    async fn build_offset_map(
        &self,
        source: &BatchSource<'_>,
        partition: &Partition,
        offsets: Range<Offset>,
    ) -> Result<(OffsetMap, Offset), CompactError> {
        let Compactor { manifest, options, reader, .. } = self.compactor;
        let records: u64 = partition.extents_in(offsets.clone()).map(|extent| extent.totals.records).sum();
        let max_keys =
            (records.min((offsets.end - offsets.start).max(0) as u64) as usize).min(options.size_targets.max_keys);
        let mut offset_map = OffsetMap::new(manifest.host().random(), max_keys, options.memory_bytes / 2);
        let mut walk = reader.walk(partition, offsets.start);
        let is_wanted = |extent: &Extent| extent.offsets.start.max(offsets.start) < offsets.end;
        while let Some(extent) = walk.next_where(1, is_wanted).await? {
            let mut leaf_reader = source.read(&extent, offsets.clone()).await?;
            while let Some((leaf, batches)) = leaf_reader.next().await? {
                let (wanted, aborted) = (offsets.clone(), reader.aborted(partition, leaf.offsets.clone()).await?);
                let full_at;
                (full_at, offset_map) =
                    manifest.host().offload(move || (offset_map.fill(&batches, &aborted, wanted), offset_map)).await;
                if let Some(offset) = full_at.map_err(|error| ReadError::damaged(&leaf.block, error))? {
                    return Ok((offset_map, offset));
                }
                self.compactor.report_progress(Progress::Advanced { bytes: leaf.totals.batch_bytes });
            }
            self.compactor.seal_if_urgent(self.mode).await?;
        }
        Ok((offset_map, offsets.end))
    }

    /// Works out whether the extent is worth rewriting, and reads only until it is clear that it is. If it is not,
    /// `transactions` moves past it.
    async fn estimate_savings(
        &self,
        source: &BatchSource<'_>,
        filter: &Arc<RecordFilter>,
        extent: &Extent,
        transactions: &mut CleanedTransactions,
        is_exact: bool,
    ) -> Result<Savings, ReadError> {
        let is_cheap = is_exact || extent.totals.stored_bytes < self.compactor.options.size_targets.small_segment_bytes;
        let worthwhile_bytes = if is_cheap { 1 } else { extent.totals.batch_bytes.div_ceil(WORTHWHILE_DIVISOR) };
        let (mut leaf_reader, mut total) =
            (source.read(extent, filter.start_offset..filter.until_offset).await?, Savings::default());
        let mut lookahead = transactions.clone();
        while !total.needs_rewrite
            && let Some((leaf, batches)) = leaf_reader.next().await?
        {
            let filter = filter.clone();
            let host = self.compactor.manifest.host();
            let savings;
            (savings, lookahead) =
                host.offload(move || (filter.estimate_savings(&batches, &mut lookahead), lookahead)).await;
            let savings = savings.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            total.size_bytes += savings.size_bytes;
            total.needs_rewrite = savings.needs_rewrite || total.size_bytes >= worthwhile_bytes;
        }
        if !total.needs_rewrite {
            lookahead.keep_from(extent.offsets.start);
            *transactions = lookahead;
        }
        Ok(total)
    }

    /// Writes the extent's surviving records to the open segment. Returns how many records it left out.
    async fn clean_extent(
        &mut self,
        source: &BatchSource<'_>,
        filter: &Arc<RecordFilter>,
        extent: &Extent,
        transactions: &mut CleanedTransactions,
    ) -> Result<u64, CompactError> {
        let (mut leaf_reader, mut removed) = (source.read(extent, filter.start_offset..Offset::MAX).await?, 0);
        while let Some((leaf, batches)) = leaf_reader.next().await? {
            let (task_filter, mut task_transactions) = (filter.clone(), std::mem::take(transactions));
            let host = self.compactor.manifest.host();
            let kept;
            (kept, *transactions) =
                host.offload(move || (task_filter.filter(batches, &mut task_transactions), task_transactions)).await;
            let kept = kept.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            let kept_records: u64 = kept.iter().map(|placed| placed.batch.record_count() as u64).sum();
            self.output.push(kept, &leaf, filter.start_offset).await?;
            removed += leaf.share_from(filter.start_offset, leaf.totals.records).saturating_sub(kept_records);
            self.compactor.report_progress(Progress::Advanced { bytes: leaf.totals.batch_bytes });
        }
        Ok(removed)
    }
}

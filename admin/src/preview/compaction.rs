//! Counts what key compaction would remove from a partition, by reading it once and writing nothing.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hasher};

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::Offset;
use siltlog_reader::ReadError;
use siltlog_segment::{BatchError, PlacedBatch, RecordKey};
use siltlog_store::Host;
use tokio::time::Instant;

use super::report::{PartitionPreview, RemovedRecords};
use super::start::{PartitionView, Retention};

/// The limits on a count. Records that cannot be judged within them are reported as uncounted.
#[derive(Clone, Copy)]
pub(super) struct CountLimits {
    pub deadline: Instant,
    /// The most keys that are remembered for one partition.
    pub max_keys: usize,
}

/// Goes through a partition's committed records in order, and judges them by the compactor's rules.
struct CompactionCount {
    /// Retention removes the records before this offset, so they are counted elsewhere.
    start_offset: Offset,
    /// The records from this offset on are too young to be removed, or to supersede others.
    until_offset: Offset,
    now_ms: i64,
    delete_retention_ms: i64,
    /// Each key's latest record so far, by the key's hash.
    latest: HashMap<u64, RecordPosition>,
    max_keys: usize,
    removed: RemovedRecords,
    /// For each offset at which the unread records of some group or table begin, how many records are removed from
    /// there up to the next such offset.
    removed_from: BTreeMap<Offset, u64>,
}

/// Where a record lies, and its timestamp.
#[derive(Clone, Copy)]
struct RecordPosition {
    offset: Offset,
    batch_offset: Offset,
    timestamp_ms: i64,
}

/// The memory that one key takes at the worst moment: in a hash table that has just doubled, and in the old table
/// beside it.
pub(super) const KEY_BYTES: usize = 114;
const PARALLEL_BLOCKS: usize = 8;

impl PartitionView<'_> {
    /// Whether `preview` removes the young batch at which key compaction waits, so that compaction reaches the older
    /// batches behind it.
    pub async fn unblocks_compaction(
        self,
        preview: &PartitionPreview,
        retention: Retention<'_>,
    ) -> Result<bool, ReadError> {
        let (start_offset, new_start_offset) = (self.partition.start_offset(), preview.impact.new_start_offset);
        if !retention.config.compacts || new_start_offset == start_offset {
            return Ok(false);
        }
        Ok(self.compactable_until(start_offset, retention).await? < new_start_offset)
    }

    /// The offset at which key compaction stops: at an open transaction, or at the first batch that is younger than
    /// `min.compaction.lag.ms`.
    async fn compactable_until(self, start_offset: Offset, retention: Retention<'_>) -> Result<Offset, ReadError> {
        let Self { reader, partition, .. } = self;
        let young = match retention.config.number("min.compaction.lag.ms") {
            0 => None,
            lag_ms => {
                let from_offset = partition.cleaning().exact_until_offset().max(start_offset);
                reader.first_batch_since(partition, from_offset, retention.now_ms.saturating_sub(lag_ms) + 1).await?
            }
        };
        Ok(young.map_or(Offset::MAX, |young| young.offset).min(partition.stable_offset()))
    }

    /// Adds to `preview` what key compaction removes from the records that it leaves, and what retention removes after
    /// that.
    pub async fn add_compacted(
        self,
        preview: &mut PartitionPreview,
        retention: Retention<'_>,
        host: &Host,
        limits: CountLimits,
    ) -> Result<(), ReadError> {
        let (Self { reader, partition, .. }, start_offset) = (self, preview.impact.new_start_offset);
        let (Retention { config, now_ms, .. }, stable_offset) = (retention, partition.stable_offset());
        let unread = Vec::from_iter(self.state.unread(self.topic_partition(), stable_offset));
        let tables = self.tables(start_offset);
        let group_starts = unread.iter().map(|(_, offsets)| offsets.start);
        let unread_starts = group_starts.chain(tables.iter().map(|(_, unread_from)| *unread_from));
        let mut count = CompactionCount {
            start_offset,
            until_offset: self.compactable_until(start_offset, retention).await?,
            now_ms,
            delete_retention_ms: config.number("delete.retention.ms"),
            latest: HashMap::new(),
            max_keys: limits.max_keys,
            removed: RemovedRecords::default(),
            removed_from: unread_starts.map(|offset| (offset, 0)).collect(),
        };

        let until_offset = count.until_offset;
        let leaves = futures_util::stream::try_unfold(reader.walk(partition, start_offset), |mut walk| async move {
            let leaf = walk.next_where(0, |extent| extent.offsets.start < until_offset).await?;
            Ok::<_, ReadError>(leaf.map(|leaf| (leaf, walk)))
        });
        let blocks = leaves.map_ok(|leaf| async move { Ok((reader.committed_batches(partition, &leaf).await?, leaf)) });
        let (mut blocks, mut reached) = (blocks.try_buffered(PARALLEL_BLOCKS).boxed(), start_offset);
        while Instant::now() < limits.deadline {
            let Some((batches, leaf)) = blocks.try_next().await? else {
                reached = until_offset;
                break;
            };
            let outcome;
            (outcome, count) =
                host.offload(move || (batches.iter().try_for_each(|batch| count.add(batch)), count)).await;
            outcome.map_err(|error| ReadError::damaged(&leaf.block, error))?;
            reached = leaf.offsets.end;
        }
        if reached < until_offset {
            count.removed.uncounted_records += partition.records_in(reached..until_offset);
        }

        let unblocked =
            if count.removed.uncounted_records == 0 { self.unblocked(&count.latest, retention) } else { Vec::new() };
        for record in &unblocked {
            count.removed.add(record, |removed| &mut removed.unblocked_records);
            preview.impact.new_start_offset = record.offset + 1;
        }
        preview.impact.removed += count.removed;
        for (table, unread_from) in tables {
            let compacted: u64 = count.removed_from.range(unread_from..).map(|(_, records)| records).sum();
            let expired = unblocked.len() - unblocked.partition_point(|record| record.offset < unread_from);
            preview.table(table).held_records += compacted + expired as u64;
        }
        for (group, offsets) in unread {
            let removed = count.removed_from.range(offsets.start..).map(|(_, records)| records);
            let impact = preview.group(&group.name);
            impact.compacted_records = removed.sum();
            impact.lost_records +=
                (unblocked.len() - unblocked.partition_point(|record| record.offset < offsets.start)) as u64;
            if count.removed.uncounted_records > 0 {
                let unread_records = partition.records_in(start_offset.clamp(offsets.start, offsets.end)..offsets.end);
                let left_records = unread_records.saturating_sub(impact.compacted_records);
                impact.uncounted_records = left_records.min(count.removed.uncounted_records);
            }
        }
        Ok(())
    }

    /// Returns, in order, those records in `left` that retention removes once key compaction has run. A batch's age is
    /// that of the newest record left in it, so old batches may no longer have a young one to wait behind.
    fn unblocked(self, left: &HashMap<u64, RecordPosition>, retention: Retention<'_>) -> Vec<RecordPosition> {
        let Some(retention_ms) = retention.config.retention_ms else { return Vec::new() };
        let cutoff_ms = retention.now_ms.saturating_sub(retention_ms);
        let holds = Vec::from_iter(retention.holds.on(self.index));
        let mut left = Vec::from_iter(left.values().copied());
        left.sort_unstable_by_key(|record| record.offset);
        let is_expired = left.chunk_by(|a, b| a.batch_offset == b.batch_offset).flat_map(|batch| {
            let time_ms = batch.iter().fold(i64::MIN, |newest_ms, record| newest_ms.max(record.timestamp_ms));
            let holding = holds.iter().filter(|(_, hold_ms, _)| time_ms >= cutoff_ms.saturating_sub(*hold_ms));
            let held_from = holding.fold(Offset::MAX, |first, (_, _, unread_from)| first.min(*unread_from));
            batch.iter().map(move |record| (0..cutoff_ms).contains(&time_ms) && record.offset < held_from)
        });
        let expired_count = is_expired.take_while(|is_expired| *is_expired).count();
        left.truncate(expired_count);
        left
    }
}

impl CompactionCount {
    fn add(&mut self, placed: &PlacedBatch) -> Result<(), BatchError> {
        // A tombstone that no pass has reached yet starts its `delete.retention.ms` at the next pass, which is taken to
        // be now.
        let since_ms = placed.tombstones_since_ms().unwrap_or(self.now_ms);
        let tombstones_expire = since_ms.saturating_add(self.delete_retention_ms) <= self.now_ms;
        placed.for_each_key(|offset, record| {
            if (self.start_offset..self.until_offset).contains(&offset) {
                let position =
                    RecordPosition { offset, batch_offset: placed.base_offset, timestamp_ms: record.timestamp_ms };
                self.add_record(position, record, tombstones_expire);
            }
        })
    }

    /// Counts the record, or the earlier one with its key, if key compaction removes it.
    fn add_record(&mut self, position: RecordPosition, record: RecordKey<'_>, tombstones_expire: bool) {
        let Some(key) = record.key else { return self.remove(position, |removed| &mut removed.keyless_records) };
        let mut hasher = DefaultHasher::new();
        hasher.write(key);
        let hash = hasher.finish();
        let earlier = if record.is_tombstone && tombstones_expire {
            self.remove(position, |removed| &mut removed.expired_tombstones);
            self.latest.remove(&hash)
        } else if let Some(latest) = self.latest.get_mut(&hash) {
            Some(std::mem::replace(latest, position))
        } else if self.latest.len() < self.max_keys {
            self.latest.insert(hash, position)
        } else {
            self.removed.uncounted_records += 1;
            None
        };
        if let Some(earlier) = earlier {
            self.remove(earlier, |removed| &mut removed.superseded_records);
        }
    }

    fn remove(&mut self, record: RecordPosition, reason: fn(&mut RemovedRecords) -> &mut u64) {
        self.removed.add(&record, reason);
        if let Some((_, records)) = self.removed_from.range_mut(..=record.offset).next_back() {
            *records += 1;
        }
    }
}

impl RemovedRecords {
    fn add(&mut self, record: &RecordPosition, reason: fn(&mut Self) -> &mut u64) {
        *reason(self) += 1;
        self.records += 1;
        self.newest_timestamp = self.newest_timestamp.max(Some(record.timestamp_ms).filter(|ms| *ms >= 0));
    }
}

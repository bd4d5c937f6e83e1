//! When retention will take a record.

use siltlog_metadata::{Partition, TopicConfig};

use crate::measure::time_ms;
use crate::{ReadError, Reader};

/// The span over which a partition's present rate of growth is taken.
const LATELY_MS: i64 = 3_600_000;

impl Reader {
    /// When retention takes the record at `offset`, which may be in the past; `None` if it never will. Under a limit on
    /// size, that assumes that the partition goes on growing as it has.
    pub async fn doomsday_ms(
        &self,
        partition: &Partition,
        config: &TopicConfig,
        offset: i64,
        now_ms: i64,
    ) -> Result<Option<i64>, ReadError> {
        let by_age = match config.retention_ms {
            Some(retention_ms) => Some(self.newest_through(partition, offset).await?.saturating_add(retention_ms)),
            None => None,
        };
        let by_size = match config.retention_bytes {
            Some(limit_bytes) => self.outgrown_ms(partition, offset, limit_bytes, now_ms).await?,
            None => None,
        };
        Ok(by_age.into_iter().chain(by_size).min())
    }

    /// The latest time among the batches up to the one that holds `offset`. Retention goes in order, so waits for that.
    async fn newest_through(&self, partition: &Partition, offset: i64) -> Result<i64, ReadError> {
        let (start_offset, mut newest_ms) = (partition.start_offset(), i64::MIN);
        let mut walk = self.walk(partition, start_offset);
        while let Some(extent) = walk.next().filter(|extent| extent.offsets.start <= offset) {
            if start_offset <= extent.offsets.start && extent.offsets.end <= offset {
                newest_ms = newest_ms.max(extent.latest_ms());
            } else if extent.height > 0 {
                walk.enter(&extent).await?;
            } else {
                let batches = self.batches(&extent).await?;
                let before =
                    batches.iter().filter(|one| one.records_end_offset() > start_offset && one.base_offset <= offset);
                newest_ms = before.map(|placed| time_ms(placed, &extent)).fold(newest_ms, i64::max);
            }
        }
        Ok(newest_ms)
    }

    /// When the batches after the one that holds `offset` came, or will come, to `limit_bytes`.
    async fn outgrown_ms(
        &self,
        partition: &Partition,
        offset: i64,
        limit_bytes: u64,
        now_ms: i64,
    ) -> Result<Option<i64>, ReadError> {
        let Some(leaf) = self.walk(partition, offset).next_leaf().await? else { return Ok(None) };
        let ends = self.batches(&leaf).await?.into_iter().map(|placed| placed.records_end_offset());
        let after = ends.filter(|end| *end > offset).min().unwrap_or(leaf.offsets.end);
        let after_bytes = self.batch_bytes_from(partition, after).await?;
        if let Some(excess_bytes) = after_bytes.checked_sub(limit_bytes) {
            let last_straw = self.offset_of_last_bytes(partition, excess_bytes + 1).await?;
            return Ok(self.walk(partition, last_straw).next_leaf().await?.map(|leaf| leaf.written_ms));
        }
        let Some(first) = self.walk(partition, 0).next_leaf().await? else { return Ok(None) };
        // The faster of the two, so that a topic that is filled once a day does not look safe for ever.
        let overall = partition.totals().batch_bytes as f64 / (now_ms - first.written_ms).max(1000) as f64;
        let lately = self.bytes_written_after(partition, now_ms - LATELY_MS).await? as f64 / LATELY_MS as f64;
        Ok(Some(now_ms.saturating_add(((limit_bytes - after_bytes) as f64 / overall.max(lately)) as i64)))
    }

    /// Too many by up to a block, since the index has only the time of each block's last batch.
    pub(crate) async fn bytes_written_after(&self, partition: &Partition, time_ms: i64) -> Result<u64, ReadError> {
        let first = self.walk(partition, 0).next_where(0, |extent| extent.written_ms > time_ms).await?;
        match first {
            Some(first) => self.batch_bytes_from(partition, first.offsets.start).await,
            None => Ok(0),
        }
    }
}

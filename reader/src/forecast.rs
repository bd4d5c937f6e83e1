//! Forecasts when retention will remove a record.

use siltlog_metadata::{Offset, Partition, TopicConfig};

use crate::measure::time_ms;
use crate::{ReadError, Reader};

/// A partition's recent rate of growth is measured over this span.
const RECENT_SPAN_MS: i64 = 3_600_000;

impl Reader {
    /// When retention removes the record at `offset`, which may be in the past, or `None` if it never will. Under
    /// `retention.bytes`, this assumes that the partition goes on growing as it has.
    pub async fn expiry_time_ms(
        &self,
        partition: &Partition,
        config: &TopicConfig,
        offset: Offset,
        now_ms: i64,
    ) -> Result<Option<i64>, ReadError> {
        let by_age = match config.retention_ms {
            Some(retention_ms) => Some(self.newest_through(partition, offset).await?.saturating_add(retention_ms)),
            None => None,
        };
        let by_size = match config.retention_bytes {
            Some(limit_bytes) => self.size_limit_reached_ms(partition, offset, limit_bytes, now_ms).await?,
            None => None,
        };
        Ok(by_age.into_iter().chain(by_size).min())
    }

    /// The latest time among the batches up to the one that holds `offset`. Retention removes batches in order, so that
    /// batch stays until all of them have expired.
    async fn newest_through(&self, partition: &Partition, offset: Offset) -> Result<i64, ReadError> {
        let (start_offset, mut newest_ms) = (partition.start_offset(), i64::MIN);
        let mut walk = self.walk(partition, start_offset);
        while let Some(extent) = walk.next().filter(|extent| extent.offsets.start <= offset) {
            if start_offset <= extent.offsets.start && extent.offsets.end <= offset {
                newest_ms = newest_ms.max(extent.latest_ms());
            } else if extent.height > 0 {
                walk.enter(&extent).await?;
            } else {
                let batches = self.batches(&extent).await?;
                let before = batches
                    .iter()
                    .filter(|placed| placed.records_end_offset() > start_offset && placed.base_offset <= offset);
                newest_ms = before.map(|placed| time_ms(placed, &extent)).fold(newest_ms, i64::max);
            }
        }
        Ok(newest_ms)
    }

    /// When the batches after the one that holds `offset` reached, or will reach, `limit_bytes`.
    async fn size_limit_reached_ms(
        &self,
        partition: &Partition,
        offset: Offset,
        limit_bytes: u64,
        now_ms: i64,
    ) -> Result<Option<i64>, ReadError> {
        let Some(leaf) = self.walk(partition, offset).next_leaf().await? else { return Ok(None) };
        let ends = self.batches(&leaf).await?.into_iter().map(|placed| placed.records_end_offset());
        let after = ends.filter(|end| *end > offset).min().unwrap_or(leaf.offsets.end);
        let after_bytes = self.batch_bytes_from(partition, after).await?;
        if let Some(excess_bytes) = after_bytes.checked_sub(limit_bytes) {
            let offset_at_limit = self.offset_of_last_bytes(partition, excess_bytes + 1).await?;
            return Ok(self.walk(partition, offset_at_limit).next_leaf().await?.map(|leaf| leaf.written_ms));
        }
        let Some(first) = self.walk(partition, Offset::ZERO).next_leaf().await? else { return Ok(None) };
        // The faster of the overall and the recent rate is used, so that a topic that is filled once a day does not
        // look safe forever.
        let overall_rate = partition.totals().batch_bytes as f64 / (now_ms - first.written_ms).max(1000) as f64;
        let recent_rate =
            self.bytes_written_after(partition, now_ms - RECENT_SPAN_MS).await? as f64 / RECENT_SPAN_MS as f64;
        Ok(Some(now_ms.saturating_add(((limit_bytes - after_bytes) as f64 / overall_rate.max(recent_rate)) as i64)))
    }

    /// The size of the batches written after `time_ms`. It may be too high by up to a block, since the index has only
    /// the time of each block's last batch.
    pub(crate) async fn bytes_written_after(&self, partition: &Partition, time_ms: i64) -> Result<u64, ReadError> {
        let first = self.walk(partition, Offset::ZERO).next_where(0, |extent| extent.written_ms > time_ms).await?;
        match first {
            Some(first) => self.batch_bytes_from(partition, first.offsets.start).await,
            None => Ok(0),
        }
    }
}

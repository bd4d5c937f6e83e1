//! Works out what retention removes, and what consumer groups lose by it. The compactor acts on these answers, and
//! reports use them as forecasts.

use std::collections::BTreeSet;

use siltlog_metadata::groups::Holds;
use siltlog_metadata::{Cut, Offset, Overdue, Partition, RecordCount, State, TopicConfig, TopicIdPartition};

use crate::{ReadError, Reader};

impl Reader {
    /// The start offset that one pass of retention under `config` leaves, for a partition that starts at
    /// `start_offset`. Each record is kept `delay_ms` longer than `config` says.
    pub async fn retained_from(
        &self,
        partition: &Partition,
        mut start_offset: Offset,
        config: &TopicConfig,
        now_ms: i64,
        delay_ms: i64,
    ) -> Result<Offset, ReadError> {
        let then_ms = now_ms.saturating_sub(delay_ms);
        if let Some(retention_ms) = config.retention_ms {
            let kept = self.first_batch_since(partition, start_offset, then_ms.saturating_sub(retention_ms)).await?;
            start_offset = kept.map_or(partition.end_offset(), |kept| kept.offset);
        }
        if let Some(limit_bytes) = config.retention_bytes {
            let later_bytes = if delay_ms > 0 { self.bytes_written_after(partition, then_ms).await? } else { 0 };
            let offset = self.offset_of_last_bytes(partition, limit_bytes.saturating_add(later_bytes)).await?;
            start_offset = start_offset.max(offset);
        }
        Ok(start_offset.min(partition.stable_offset()))
    }

    /// Moves `cut`, which retention proposes, back to where `holds` allow it, in a partition that starts at
    /// `start_offset`.
    pub async fn apply_holds(
        &self,
        mut cut: Cut,
        holds: &Holds<'_>,
        partition: &Partition,
        start_offset: Offset,
        config: &TopicConfig,
        now_ms: i64,
    ) -> Result<Cut, ReadError> {
        let blocking = holds.on(cut.partition).filter(|(_, _, unread_from)| *unread_from < cut.before());
        for by_ms in BTreeSet::from_iter(blocking.map(|(_, hold_ms, _)| hold_ms)) {
            let before = self.retained_from(partition, start_offset, config, now_ms, by_ms).await?;
            cut.overdue.push(Overdue::new(by_ms, before));
        }
        Ok(Cut { before: holds.allow(&cut).max(start_offset).0, ..cut })
    }

    /// Adds to `cut` the exact numbers of records that groups lose by it, where the index cannot tell. If the records
    /// cannot be read, the index's estimate stands, because the cut may be the very way in which damage is removed.
    pub async fn count_losses(&self, mut cut: Cut, state: &State, id: TopicIdPartition, partition: &Partition) -> Cut {
        let losses = state.unread(id, cut.before()).map(|(_, offsets)| offsets.start);
        for from_offset in BTreeSet::from_iter(losses.filter(|from_offset| *from_offset < partition.plain_from())) {
            let records = self.count_records(partition, from_offset..cut.before()).await;
            cut.record_counts.extend(records.ok().map(|records| RecordCount::new(from_offset, records)));
        }
        cut
    }
}

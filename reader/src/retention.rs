//! What retention takes, and what that means for groups. The compactor acts on this, and reports foretell it.

use std::collections::BTreeSet;

use siltlog_metadata::groups::{Cut, Holds, Overdue, Tally, TopicIdPartition};
use siltlog_metadata::{Partition, State, TopicConfig};

use crate::{ReadError, Reader};

impl Reader {
    /// Where one pass under `config` moves a start that is at `start_offset`, if each record stays `delay_ms` longer
    /// than `config` says.
    pub async fn retained_from(
        &self,
        partition: &Partition,
        mut start_offset: i64,
        config: &TopicConfig,
        now_ms: i64,
        delay_ms: i64,
    ) -> Result<i64, ReadError> {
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

    /// Takes a cut that retention wants back to where `holds` allow it, in a partition whose start is at `start_offset`.
    pub async fn hold_back(
        &self,
        mut cut: Cut,
        holds: &Holds<'_>,
        partition: &Partition,
        start_offset: i64,
        config: &TopicConfig,
        now_ms: i64,
    ) -> Result<Cut, ReadError> {
        let in_the_way = holds.on(cut.partition).filter(|(_, _, unread_from)| *unread_from < cut.before);
        for by_ms in BTreeSet::from_iter(in_the_way.map(|(_, hold_ms, _)| hold_ms)) {
            let before = self.retained_from(partition, start_offset, config, now_ms, by_ms).await?;
            cut.overdue.push(Overdue { by_ms, before });
        }
        Ok(Cut { before: holds.allow(&cut).max(start_offset), ..cut })
    }

    /// Counts what groups lose by `cut`, where the index cannot tell. Damage leaves the index's estimate, since a cut may be
    /// how it is to go.
    pub async fn tally(&self, mut cut: Cut, state: &State, part: TopicIdPartition, partition: &Partition) -> Cut {
        let losses = state.unread(part, cut.before).map(|(_, offsets)| offsets.start);
        for from_offset in BTreeSet::from_iter(losses.filter(|from_offset| *from_offset < partition.plain_from())) {
            let records = self.count_records(partition, from_offset..cut.before).await;
            cut.tallies.extend(records.ok().map(|records| Tally { from_offset, records }));
        }
        cut
    }
}

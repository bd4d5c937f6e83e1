//! The retain job: moves each partition's start offset past the batches that `retention.ms` or `retention.bytes` no
//! longer covers, as far as holds and tables allow.

use futures_util::StreamExt;
use siltlog_metadata::groups::Holds;
use siltlog_metadata::{Cut, Expire, Expiry, Extent, Offset, Partition, Request, State, Topic};
use siltlog_reader::ReadError;

use crate::hints::Boundary;
use crate::{CompactError, Compactor, PartitionId, PassMode};

/// Finding the new start takes a read, so a background pass lets a partition exceed its limit by one part in this many.
const SLACK_DIVISOR: u64 = 100;
const PARALLEL_PARTITIONS: usize = 16;

impl Compactor {
    /// Applies retention to every topic whose cleanup policy deletes, in one commit.
    pub(crate) async fn retain(&self, mode: PassMode) -> Result<(), CompactError> {
        let state = self.manifest.snapshot();
        let limited = state.all_topics().filter(|topic| topic.config.deletes && !state.follows_source_start(topic));
        let limited: Vec<_> = limited.map(|topic| (topic, state.holds(topic.id))).collect();
        let partitions = limited
            .iter()
            .flat_map(|(topic, holds)| (0..topic.partition_count()).map(move |index| (*topic, holds, index)));
        let mut cuts = futures_util::stream::iter(partitions)
            .map(async |(topic, holds, index)| (topic, self.plan_cut(mode, &state, topic, holds, index).await))
            .buffered(PARALLEL_PARTITIONS);
        let mut expiries: Vec<Expiry> = Vec::new();
        while let Some((topic, cut)) = cuts.next().await {
            match cut {
                Ok(None) => {}
                Ok(Some(cut)) => match expiries.last_mut().filter(|last| last.topic == topic.id) {
                    Some(last) => last.cuts.push(cut),
                    None => expiries.push(Expiry {
                        topic: topic.id,
                        config: topic.config.overrides().clone(),
                        cuts: vec![cut],
                    }),
                },
                Err(error) => drop(self.note_unreadable(error)?),
            }
        }
        if expiries.is_empty() {
            return Ok(());
        }
        let partition_ids: Vec<PartitionId> =
            expiries.iter().flat_map(|expiry| expiry.cuts.iter().map(|cut| (expiry.topic, cut.partition))).collect();
        self.submit(Request::Expire(Expire { expiries })).await?;
        let after = self.manifest.snapshot();
        self.summary.lock().expired_records +=
            partition_ids.iter().filter_map(|partition_id| records_dropped(&state, &after, *partition_id)).sum::<u64>();
        Ok(())
    }

    /// Where to cut the partition once holds and tables are taken into account, with the records that each group loses
    /// by it. It is `None` if the start does not move.
    async fn plan_cut(
        &self,
        mode: PassMode,
        state: &State,
        topic: &Topic,
        holds: &Holds<'_>,
        index: u32,
    ) -> Result<Option<Cut>, ReadError> {
        let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
        let limit = state.retention_limit(topic.id, index);
        if limit <= partition.start_offset() {
            return Ok(None);
        }
        let Some(wanted) = self.retention_start_offset(mode, topic, index, partition).await? else { return Ok(None) };
        let (start_offset, now_ms) = (partition.start_offset(), self.removal_ms());
        let cut = self
            .reader
            .apply_holds((index, wanted.min(limit)).into(), holds, partition, start_offset, &topic.config, now_ms)
            .await?;
        if cut.before() <= start_offset {
            return Ok(None);
        }
        Ok(Some(
            self.reader
                .count_losses(
                    cut,
                    state,
                    siltlog_metadata::TopicIdPartition { topic: topic.id, partition: index },
                    partition,
                )
                .await,
        ))
    }

    /// The start offset that the topic's retention calls for, if that is past the current one. It never passes the last
    /// stable offset.
    async fn retention_start_offset(
        &self,
        mode: PassMode,
        topic: &Topic,
        index: u32,
        partition: &Partition,
    ) -> Result<Option<Offset>, ReadError> {
        let slack = |limit: u64| if matches!(mode, PassMode::Background { .. }) { limit / SLACK_DIVISOR } else { 0 };
        let mut start_offset = partition.start_offset();
        if let Some(retention_ms) = topic.config.retention_ms {
            let cutoff_ms = self.removal_ms().saturating_sub(retention_ms);
            let overdue_ms = cutoff_ms.saturating_sub_unsigned(slack(retention_ms as u64));
            if self.begins_before(overdue_ms, (topic.id, index), partition).await? {
                let kept = self.reader.first_batch_since(partition, start_offset, cutoff_ms).await?;
                start_offset = kept.map_or(partition.end_offset(), |kept| kept.offset);
            }
        }
        if let Some(limit_bytes) = topic.config.retention_bytes.filter(|limit| partition.totals().batch_bytes > *limit)
        {
            let (partition_id, produced_bytes) = ((topic.id, index), partition.produced_bytes());
            let last = self.hints.lock().size_retention_searches.get(&partition_id).copied();
            let is_last_search_current =
                last.is_some_and(|(last_limit_bytes, last_produced_bytes, last_start_offset)| {
                    last_limit_bytes == limit_bytes
                        && produced_bytes - last_produced_bytes <= slack(limit_bytes)
                        && last_start_offset <= partition.start_offset()
                });
            if !is_last_search_current {
                let offset = self.reader.offset_of_last_bytes(partition, limit_bytes).await?;
                self.hints.lock().size_retention_searches.insert(partition_id, (limit_bytes, produced_bytes, offset));
                start_offset = start_offset.max(offset);
            }
        }
        Ok(Some(start_offset.min(partition.stable_offset())).filter(|offset| *offset > partition.start_offset()))
    }

    /// Whether the partition's first batch is older than `time_ms`.
    async fn begins_before(
        &self,
        time_ms: i64,
        partition_id: PartitionId,
        partition: &Partition,
    ) -> Result<bool, ReadError> {
        let may_begin = |first: &Extent| first.min_timestamp_ms < time_ms || self.is_future(first.written_ms);
        let Some(first) = partition.extents().next().filter(may_begin) else { return Ok(false) };
        if first.latest_ms() < time_ms {
            return Ok(true);
        }
        let batch = self.first_batch((partition_id, Boundary::LogStart), partition, partition.start_offset()).await?;
        Ok(batch.is_some_and(|batch| batch.time_ms < time_ms))
    }
}

/// How many of a partition's records in `before` lie below its start offset in `after`.
fn records_dropped(before: &State, after: &State, (topic, index): PartitionId) -> Option<u64> {
    let [before, after] = [before, after].map(|state| state.any_partition(topic, index));
    let (before, start_offset) = (before?, after?.start_offset());
    Some(before.records_in(before.start_offset()..start_offset.clamp(before.start_offset(), before.end_offset())))
}

//! Finds where the last few matching records of each partition begin.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Offset, Topic};
use siltlog_reader::{Direction, OffsetSpec, ReadError, Reader, StepOutcome, StepRequest, TimeRange};

use super::hits::Hits;
use super::{KEY_ROUND_BYTES, MAX_HELD_HITS, PARALLEL_PARTITIONS};
use crate::RecordSelector;

/// For each of `partitions`, an offset from which it has `count` committed records before `until` that `selector`
/// selects, or all of them if it has fewer.
pub(crate) async fn offsets_of_last_matches(
    reader: &Reader,
    topic: &Topic,
    partitions: Range<u32>,
    selector: &RecordSelector,
    count: u64,
    (until, now_ms): (OffsetSpec, i64),
) -> Result<Vec<Offset>, ReadError> {
    let max_bytes = KEY_ROUND_BYTES / partitions.len().clamp(1, PARALLEL_PARTITIONS);
    let searches = partitions.map(|index| async move {
        let mut partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?.clone();
        let mut last_damage = None;
        let mut first_offset = reader.offset_until(&partition, until, now_ms).await.max(partition.start_offset());
        let (mut offsets, mut count_left) = (partition.start_offset()..first_offset, count);
        while count_left > 0 && !offsets.is_empty() {
            let (times, direction) = (TimeRange::between(OffsetSpec::Start, until, now_ms), Direction::Backward);
            let step = StepRequest {
                partition: index,
                offsets: offsets.clone(),
                times,
                direction,
                max_bytes,
                max_records: u64::MAX,
            };
            let limit = count_left.min((MAX_HELD_HITS / PARALLEL_PARTITIONS) as u64) as usize;
            let sink = Hits::new(selector.clone(), direction, limit);
            let StepOutcome { sink, unread, .. } =
                match reader.read_step(&partition, step, selector.key_lookup(), sink).await {
                    // The compactor may have replaced the object since the search began.
                    Err(damage @ ReadError::Damaged { .. }) if last_damage.as_ref() != Some(&damage) => {
                        (last_damage, partition) = (Some(damage), reader.latest_partition(topic.id, index).await?);
                        offsets.start = offsets.start.max(partition.start_offset());
                        continue;
                    }
                    outcome => outcome?,
                };
            let hits;
            (hits, offsets) = sink.finish(unread);
            first_offset = hits.back().map_or(first_offset, |hit| hit.offset);
            count_left -= hits.len() as u64;
        }
        Ok(first_offset)
    });
    futures_util::stream::iter(searches).buffered(PARALLEL_PARTITIONS).try_collect().await
}

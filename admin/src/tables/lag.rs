//! Counts the records that a table does not have yet.

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::tables::Table;
use siltlog_metadata::{Offset, Partition, State};
use siltlog_reader::{ReadError, Reader};

use super::TablePartitionReport;
use crate::lag::seconds;

const PARALLEL_PARTITIONS: usize = 16;

/// Reports on each partition of the table's topic, which may be deleted. A purged topic has no partitions.
pub(super) async fn of_partitions(
    reader: &Reader,
    state: &State,
    table: &Table,
    now_ms: i64,
) -> Result<Vec<TablePartitionReport>, ReadError> {
    let mut reports = Vec::new();
    for (index, partition) in state.any_topic(table.definition.topic).iter().flat_map(|topic| topic.partitions()) {
        reports.push(of_partition(reader, index, partition, table.next_offset(index), now_ms));
    }
    futures_util::stream::iter(reports).buffered(PARALLEL_PARTITIONS).try_collect().await
}

/// Only what will become a row counts. Markers, aborted records and offsets that are gone never will, so counting them
/// would leave a table that has caught up with a lag that no sync removes.
async fn of_partition(
    reader: &Reader,
    index: u32,
    partition: &Partition,
    next_offset: Offset,
    now_ms: i64,
) -> Result<TablePartitionReport, ReadError> {
    let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
    let unread = next_offset.max(start_offset)..partition.stable_offset();
    let oldest = if unread.is_empty() { None } else { reader.first_record_from(partition, unread.start).await? };
    let (lag, lag_seconds) = match oldest {
        // The count is an estimate where a long aborted transaction crosses an end of the range.
        Some(oldest) => {
            (reader.count_records(partition, unread).await?.max(1), seconds(now_ms.saturating_sub(oldest.timestamp_ms)))
        }
        None => (0, 0.0),
    };
    Ok(TablePartitionReport { partition: index, start_offset, next_offset, end_offset, lag, lag_seconds })
}

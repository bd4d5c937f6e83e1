//! Counts the records that a table does not have yet.

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::tables::Table;
use siltlog_metadata::{Partition, State};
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
        reports.push(of_partition(reader, index, partition, table, now_ms));
    }
    futures_util::stream::iter(reports).buffered(PARALLEL_PARTITIONS).try_collect().await
}

/// Only what will become a row counts. Markers, aborted records and offsets that are gone never will, so counting them
/// would leave a table that has caught up with a lag that no sync removes.
async fn of_partition(
    reader: &Reader,
    index: u32,
    partition: &Partition,
    table: &Table,
    now_ms: i64,
) -> Result<TablePartitionReport, ReadError> {
    let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
    let next_offset = table.next_offset(index);
    let unread = next_offset.max(start_offset)..partition.stable_offset();
    let oldest =
        if unread.is_empty() { None } else { reader.first_committed(partition, unread.start, i64::MIN).await? };
    let (lag, lag_seconds) = match oldest {
        Some((oldest, leaf)) => {
            // Timestamps may be those of old events, so the wait counts from the record's commit. A sealed extent knows
            // only its last commit, so there the record's timestamp and the table's last commit have to stand in.
            let earliest_ms = oldest.timestamp_ms.max(table.progress.committed_ms);
            let written_ms = if leaf.sealed().is_some() { leaf.written_ms.min(earliest_ms) } else { leaf.written_ms };
            // The count is an estimate where a long aborted transaction crosses an end of the range.
            (reader.count_records(partition, unread).await?.max(1), seconds(now_ms.saturating_sub(written_ms)))
        }
        None => (0, 0.0),
    };
    Ok(TablePartitionReport { partition: index, start_offset, next_offset, end_offset, lag, lag_seconds })
}

//! How a search and a tail say that the place which was asked for is no longer kept.

use serde::Serialize;
use siltlog_reader::TrimmedPartition;
use utoipa::ToSchema;

use crate::http::response::to_json;

/// A partition that now starts after the place that was asked for, because retention or a trim has removed its earlier
/// records.
#[derive(Serialize, ToSchema)]
#[schema(as = Removed)]
pub(super) struct RemovedPartition {
    partition: u32,
    start_offset: i64,
    /// The timestamp of the partition's first record. It is null unless the place was a time and the partition has a
    /// record.
    start_timestamp: Option<i64>,
}

/// Writes the partitions as a JSON array of [`RemovedPartition`].
pub(super) fn to_json_array(removed: impl IntoIterator<Item = TrimmedPartition>) -> Vec<u8> {
    let convert = |TrimmedPartition { partition, start_offset, start_ms }| RemovedPartition {
        partition,
        start_offset: start_offset.0,
        start_timestamp: start_ms,
    };
    to_json(&Vec::from_iter(removed.into_iter().map(convert)))
}

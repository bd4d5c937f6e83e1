//! Works out what a change to a table would remove, and how much of that the topic could not supply again.

use std::sync::Arc;

use serde::Serialize;
use siltlog_metadata::tables::{Table, TableProgress};
use siltlog_metadata::{Offset, State, Topic};
use siltlog_reader::{ReadError, Reader};
use utoipa::ToSchema;

use super::{TableAdminError, TableOperation};
use crate::{Admin, retry_if_collected};

/// What a change to a table puts at stake.
#[derive(Debug, Clone, Default, Serialize, ToSchema)]
pub struct TablePreview {
    /// Whether the change removes rows, or stops the topic from keeping records for the table.
    pub needs_confirmation: bool,
    /// The number of rows that the table has now.
    pub rows: u64,
    /// The size of the files that hold them.
    pub bytes: u64,
    /// The number of offsets that the table has read and that are no longer in the topic. Once their rows are removed,
    /// nothing brings them back.
    pub offsets_only_in_table: u64,
    /// Rows that are dated before this time, in milliseconds since 1970, will go. It is null unless the change shortens
    /// the table's retention.
    pub expires_before: Option<i64>,
    /// Why the table's own metadata could not be read. The figures are then the last that the log was told, and
    /// `offsets_only_in_table` may be too high.
    pub unreadable: Option<String>,
    /// Why the table cannot go on. A restored store gives out offsets twice, so a table with a problem may have rows
    /// that the topic lacks, even where the topic has their offsets.
    pub problem: Option<String>,
}

impl Admin {
    /// Previews `operation` against the head. It fails where performing the operation would.
    pub async fn preview_table(
        &self,
        reader: &Reader,
        operation: &TableOperation,
    ) -> Result<TablePreview, TableAdminError> {
        let head = self.manifest.sync().await?;
        let (table, _) = operation.plan(&head)?;
        let mut preview = TablePreview { problem: table.problem.clone(), ..TablePreview::default() };
        preview.needs_confirmation = match operation {
            TableOperation::Alter { change, .. } => {
                let before = &table.definition.settings;
                let is_shorter = |span_ms: &i64| before.retention_ms.is_none_or(|before_ms| *span_ms < before_ms);
                let shorter_ms = change.apply_to(before)?.retention_ms.filter(is_shorter);
                preview.expires_before = shorter_ms.map(|span_ms| self.manifest.host().now_ms() - span_ms);
                shorter_ms.is_some()
            }
            TableOperation::Rebuild { .. } | TableOperation::Delete { .. } => true,
        };
        let (progress, first_offsets) =
            match siltlog_tables::report(self.manifest.store(), table, self.instance_credentials).await {
                Ok(report) => (report.progress, report.first_offsets),
                // The operation may be the very way to get rid of a damaged table.
                Err(error) => {
                    preview.unreadable = Some(error.to_string());
                    (table.progress.clone(), Vec::new())
                }
            };
        (preview.rows, preview.bytes) = (progress.rows, progress.bytes);
        // The table may have read records that came after `head`, which must not be taken for records that are gone.
        self.manifest.sync().await?;
        let held = HeldOffsets { table, progress: &progress, first_offsets: &first_offsets };
        let count =
            |state: Arc<State>| async move { held.count_gone(reader, state.any_topic(table.definition.topic)).await };
        preview.offsets_only_in_table = retry_if_collected(&self.manifest, count).await?;
        Ok(preview)
    }
}

/// The offsets that a table has read.
#[derive(Clone, Copy)]
struct HeldOffsets<'a> {
    table: &'a Table,
    progress: &'a TableProgress,
    first_offsets: &'a [Offset],
}

impl HeldOffsets<'_> {
    /// Counts those that `topic` lacks. It is `None` if it has been purged.
    async fn count_gone(self, reader: &Reader, topic: Option<&Topic>) -> Result<u64, ReadError> {
        let (mut gone, mut shared_ranges) = (0, Vec::new());
        for (index, next) in (0..).zip(self.progress.offsets.iter().map(|next| Offset(*next))) {
            let first = self.first_offsets.get(index as usize).copied().unwrap_or(Offset::ZERO);
            gone += next.count_since(first);
            if let Some(partition) = topic.and_then(|topic| topic.partition(index)) {
                let shared = first.max(partition.start_offset())..next.min(partition.end_offset());
                gone -= shared.end.count_since(shared.start);
                shared_ranges.push((partition, shared));
            }
        }
        let gone = gone.saturating_sub(self.progress.missed_offsets);
        // Key compaction takes records from the middle of a partition. An upsert table has dropped those too.
        let has_gaps = shared_ranges.iter().any(|(partition, shared)| shared.start < partition.gaps_until());
        if self.table.definition.is_upsert || !has_gaps {
            return Ok(gone);
        }
        let mut shared_records = 0;
        for (partition, shared) in shared_ranges {
            shared_records += reader.count_records(partition, shared).await?;
        }
        Ok(gone.max(self.progress.rows.saturating_sub(shared_records)))
    }
}

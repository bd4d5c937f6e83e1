//! Checks that a table can go on from where it is, and chooses the records of its next commit.

use siltlog_export::ExportError;
use siltlog_export::coverage::{ALL_TIMES, Area};
use siltlog_export::history::LogHistory;
use siltlog_export::scan::{PartitionScope, ScanMode, TopicScanner};
use siltlog_export::table::{DeclaredTypes, RowDecoding};
use siltlog_metadata::{Offset, Topic};

use super::{Draft, Turn};
use crate::TableError;
use crate::contents::TableContents;

/// What one commit of new records does.
pub(super) struct IngestPlan {
    /// The offsets to read, by partition.
    pub areas: Vec<Area>,
    /// The rows replace all that the table has.
    pub is_rebuild: bool,
    /// Rows that stayed raw for want of a schema can now be decoded.
    pub has_new_schema: bool,
    /// Key compaction had acted on the topic when the plan was made.
    pub was_compacted: bool,
}

/// The most that a bitmap takes for each offset in it.
const BITMAP_BYTES_PER_OFFSET: usize = 2;

impl IngestPlan {
    pub fn scope(&self) -> Vec<PartitionScope> {
        let wanted = (0..).zip(&self.areas).filter(|(_, area)| !area.is_empty());
        wanted.map(|(partition, area)| PartitionScope::new(partition, [area.clone()])).collect()
    }
}

impl Turn<'_> {
    /// Checks that the table can go on from where it is, and finds what it lacks. A rebuild empties `draft`.
    pub(super) async fn plan(
        &mut self,
        scanner: &TopicScanner<'_>,
        topic: Option<&Topic>,
        decoding: &RowDecoding,
        draft: &mut Draft,
    ) -> Result<IngestPlan, TableError> {
        let mut is_rebuild = draft.identity.generation < self.table.generation;
        if is_rebuild && topic.is_none() {
            let why = "its topic was purged before it could be rebuilt, so it keeps the rows that it had";
            return Err(TableError::Refused(why.into()));
        }
        draft.identity.generation = self.table.generation;
        let mut has_new_schema = false;
        if !is_rebuild {
            self.verify_history(scanner, topic, &draft.contents).await?;
            has_new_schema = self.finds_missing_schema(decoding, &draft.contents.columns.declared).await?;
        }
        // What could not be decoded may have been a delete or another row's key, which no rewrite can make up for.
        if has_new_schema && self.table.definition.is_upsert {
            // Nothing holds the topic's records for such a rebuild, so it must not be cut into steps.
            is_rebuild = self.cache.max_step_offsets.is_none()
                && topic.is_some_and(|topic| has_whole_history(topic, &draft.contents));
            draft.contents.upsert.has_late_schema = true;
            self.cache.upsert.clear();
        }
        if is_rebuild {
            self.remove_all_files(draft);
            draft.contents = self.first_contents(std::mem::take(&mut draft.contents.columns))?;
        }
        let mut areas = Vec::new();
        for (index, partition) in topic.into_iter().flat_map(Topic::partitions) {
            let from_offset = draft.contents.next_offset(index).max(partition.start_offset());
            areas.push(Area { offsets: from_offset..partition.stable_offset().max(from_offset), times_ms: ALL_TIMES });
        }
        let was_compacted = scanner.is_compacted().unwrap_or(false);
        Ok(IngestPlan { areas, is_rebuild, has_new_schema: has_new_schema && !is_rebuild, was_compacted })
    }

    /// Fails if the log no longer has the records that the table was made from at their offsets.
    async fn verify_history(
        &mut self,
        scanner: &TopicScanner<'_>,
        topic: Option<&Topic>,
        contents: &TableContents,
    ) -> Result<(), TableError> {
        if let Some(topic) = topic.filter(|_| !self.cache.is_verified) {
            self.check_history(scanner, topic, contents).await?;
        }
        self.cache.is_verified = true;
        Ok(())
    }

    /// Makes that check, and returns the history as the log has it now.
    pub(super) async fn check_history(
        &self,
        scanner: &TopicScanner<'_>,
        topic: &Topic,
        contents: &TableContents,
    ) -> Result<LogHistory, ExportError> {
        for (index, offset) in (0..).zip(&contents.offsets) {
            let end_offset = topic.partition(index).map_or(Offset::ZERO, |partition| partition.stable_offset());
            if *offset > end_offset {
                return Err(ExportError::HistoryDiverged { partition: index, offset: end_offset });
            }
        }
        Ok(contents.history.verify(scanner, &contents.offsets).await?.0)
    }

    async fn finds_missing_schema(&self, decoding: &RowDecoding, declared: &DeclaredTypes) -> Result<bool, TableError> {
        let (decoding, mut declared) = (decoding.clone(), declared.clone());
        // Plain longs name schemas by chance, and each that was registered would have an upsert table rebuilt.
        for part in
            declared.parts().into_iter().filter(|part| self.table.definition.is_upsert && part.longs.are_plain())
        {
            part.missing.clear();
        }
        if declared.missing_schemas().next().is_none() {
            return Ok(false);
        }
        Ok(self.host().offload(move || decoding.finds_missing_schema(&declared)).await?)
    }

    /// Shortens the plan to what one commit takes, and returns whether that has left anything out. A rebuild is cut
    /// only if it has run out of memory, because queries then find a table that lacks rows.
    pub(super) async fn cut_to_step(
        &mut self,
        scanner: &mut TopicScanner<'_>,
        plan: &mut IngestPlan,
    ) -> Result<bool, TableError> {
        let scope = plan.scope();
        if scope.is_empty() {
            return Ok(false);
        }
        let size_bytes = scanner.measure(&scope, ScanMode::All).await?;
        self.lane.admit_batches(size_bytes)?;
        scanner.cache_if_small(size_bytes);
        let offset_count: u64 = plan.areas.iter().map(|area| area.offsets.end.count_since(area.offsets.start)).sum();
        let max_offsets = match self.cache.max_step_offsets {
            Some(max_offsets) => max_offsets,
            None if plan.is_rebuild || !self.table.definition.is_upsert => u64::MAX,
            None => (self.lane.limits.latest_offsets_bytes / BITMAP_BYTES_PER_OFFSET) as u64,
        };
        let max_bytes = if plan.is_rebuild { u64::MAX } else { self.syncer.options.sizes.step_bytes };
        self.step_offsets = offset_count.min(max_offsets);
        if size_bytes <= max_bytes && offset_count <= max_offsets {
            return Ok(false);
        }
        let mut is_cut = false;
        for (wanted, offset) in scope.iter().zip(scanner.prefix(&scope, max_bytes, max_offsets).await?) {
            let offsets = &mut plan.areas[wanted.partition as usize].offsets;
            is_cut |= offset < offsets.end;
            offsets.end = offset.clamp(offsets.start, offsets.end);
        }
        Ok(is_cut)
    }
}

/// Whether the topic still has every record that the table has read.
fn has_whole_history(topic: &Topic, contents: &TableContents) -> bool {
    topic.partitions().all(|(index, partition)| {
        let first_offset = contents.first_offsets.get(index as usize).copied().unwrap_or(Offset::ZERO);
        partition.start_offset().max(partition.gaps_until()) <= first_offset && partition.compacted_ms().is_none()
    })
}

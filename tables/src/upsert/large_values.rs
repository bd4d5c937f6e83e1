//! Finds the large values that Debezium has left out of updates because they had not changed. The event that had such a
//! value may have left the topic long ago, but the table's own row has it.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_export::ExportError;
use siltlog_export::coverage::{ALL_TIMES, Area};
use siltlog_export::latest::{KeyHash, KeyReading, LargeValues, LatestSearch, WantedValue, WantedValues};
use siltlog_export::scan::{PartitionScope, ScanMode};
use siltlog_export::spill::SpillWriter;
use siltlog_export::stored::{StoredFile, StoredRowGroup};
use siltlog_export::table::{Row, RowChange};
use siltlog_metadata::Offset;
use siltlog_records::decode::change;
use siltlog_records::json::Parser;

use super::index::KeyPlace;
use super::{DeletedRows, UpsertStep};
use crate::TableError;

/// The values that are being looked for in the table's rows.
struct RowSearch {
    wanted: WantedValues,
    found: LargeValues,
    spill: SpillWriter,
}

impl UpsertStep<'_, '_> {
    /// Finds the values for which the records of `rows` have a placeholder. `step` has all of the step's records.
    pub(super) async fn find_large_values(
        &self,
        search: &LatestSearch<'_>,
        rows: &[PartitionScope],
        step: &Arc<[PartitionScope]>,
        reading: &KeyReading,
    ) -> Result<LargeValues, TableError> {
        let (wanted, mut found) = (search.wanted_values(rows, reading).await?, LargeValues::default());
        // A row's old key may lie in another partition, in which this step ends before the key's last change.
        let unread = self.records_from(|area| area.offsets.start)?;
        let wanted = search.trace_values(wanted, reading, [step, &unread], &mut found).await?;
        let in_rows = RowSearch { wanted, found, spill: SpillWriter::new(search.temp_dir) };
        let RowSearch { mut wanted, mut found, .. } = self.search_rows(in_rows).await?;

        // A change of key deletes the old row first, and that may have been in an earlier step.
        wanted.values_mut().for_each(|values| values.retain(|value| value.is_of_old_key));
        wanted.retain(|_, values| !values.is_empty());
        if !wanted.is_empty() {
            let history = self.records_from(|_| Offset::ZERO)?;
            self.turn.lane.admit_batches(self.scanner.measure(&history, ScanMode::All).await?)?;
            search.trace_values(wanted, reading, [&history; 2], &mut found).await?;
        }
        Ok(found)
    }

    /// Each partition's committed records, from an offset that follows from the step's area there.
    fn records_from(&self, from_offset: impl Fn(&Area) -> Offset) -> Result<Arc<[PartitionScope]>, ExportError> {
        let partitions = self.scanner.topic_in(&self.turn.state)?.partitions().zip(self.areas);
        let scope = partitions.map(|((index, partition), area)| {
            PartitionScope::new(
                index,
                [Area { offsets: from_offset(area)..partition.stable_offset(), times_ms: ALL_TIMES }],
            )
        });
        Ok(scope.filter(|wanted| !wanted.areas.is_empty()).collect())
    }

    /// Takes values from the rows that their keys had before the step. A row that has been deleted is of no use, since
    /// it need not have been its key's last.
    async fn search_rows(&self, mut search: RowSearch) -> Result<RowSearch, TableError> {
        let (turn, mut by_file) = (&*self.turn, BTreeMap::<u32, BTreeMap<u32, KeyHash>>::new());
        for (record, place) in
            self.index().find(turn.host(), search.wanted.keys().copied().collect(), self.files, &[]).await?
        {
            if let KeyPlace::Row { file, position } = place {
                by_file.entry(file).or_default().insert(position, record.hash);
            }
        }
        let deleted = DeletedRows::new(turn.cache.upsert.deletes.clone(), turn.lane.limits);
        for (file, mut rows) in by_file {
            let file = self.files[file as usize];
            let gone = deleted.of(&turn.store, file).await?;
            rows.retain(|position, _| !gone.contains(*position));
            if rows.is_empty() {
                continue;
            }
            let stored = StoredFile::open_immutable(turn.store.store(), &file.key).await?;
            for index in 0..stored.metadata().num_row_groups() {
                let later = rows.split_off(&stored.positions(index).end);
                let of_group = std::mem::replace(&mut rows, later);
                if !of_group.is_empty() {
                    let group = stored.row_group(index).await?;
                    search = turn.host().offload(move || search.read(group, &of_group)).await?;
                }
            }
        }
        Ok(search)
    }
}

impl RowSearch {
    /// Reads the rows of a row group that have these keys, by their positions. This blocks.
    fn read(mut self, group: StoredRowGroup, keys: &BTreeMap<u32, KeyHash>) -> Result<Self, ExportError> {
        let (mut positions, mut parser) = (group.first_position().., Parser::default());
        group.for_each(|row| {
            let values = positions.next().and_then(|position| self.wanted.get_mut(keys.get(&position)?));
            let Some((values, place)) = values.and_then(|values| Some((values, RowChange::of(row)?.place))) else {
                return Ok(());
            };
            // Another row may have taken the old key since.
            let is_of_row = |value: &mut WantedValue| !value.is_of_old_key || !value.place.is_before(place);
            for value in values.extract_if(.., is_of_row) {
                if let Some(json) = column_of(row, &value.column, &mut parser) {
                    self.found.insert(&value, self.spill.put(json)?);
                }
            }
            Ok(())
        })?;
        Ok(self)
    }
}

/// A column of a stored row as JSON, or `None` if the row lacks it too. A placeholder never stands for a null, so a
/// null there means that the column has been renamed.
fn column_of<'a>(row: Row<'a>, name: &str, parser: &'a mut Parser) -> Option<&'a [u8]> {
    let mut members = parser.parse(row.record.value?)?.children();
    let json = members.find(|member| member.name().as_deref() == Some(name))?.text();
    (json != b"null" && !change::mentions_unavailable(json)).then_some(json)
}

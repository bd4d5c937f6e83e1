//! Applies to a table's earlier rows what Debezium's change events say or need: a TRUNCATE deletes them, a new column
//! gives them its default, and an update takes from them the large values that it lacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_export::latest::{AddedColumn, KeyReading, LargeValues, LatestSearch, Truncates, WantedValue};
use siltlog_export::scan::PartitionScope;
use siltlog_export::spill::SpillWriter;
use siltlog_export::stored::StoredFile;
use siltlog_export::table::{Row, RowChange};
use siltlog_export::write::RowEdit;
use siltlog_records::decode::change;
use siltlog_records::json::Parser;
use siltlog_segment::Record;

use super::resolve::{Candidate, CandidateSource, latest};
use super::{DeletedRows, UpsertStep};
use crate::TableError;

impl UpsertStep<'_, '_> {
    /// Deletes the rows whose events came before their source table's last TRUNCATE.
    pub(super) async fn apply_truncates(
        &self,
        truncates: &Truncates,
        deleted: &mut DeletedRows,
    ) -> Result<(), TableError> {
        self.turn.lane.admit_files(self.files.iter().map(|file| file.size_bytes).sum())?;
        for file in self.files {
            let stored = StoredFile::open_immutable(self.turn.store.store(), &file.key).await?;
            for index in 0..stored.metadata().num_row_groups() {
                let (group, truncates) = (stored.row_group(index).await?, truncates.clone());
                let find = move || {
                    let (mut positions, mut truncated) = (group.first_position().., Vec::new());
                    let visited = group.for_each(|row| {
                        let is_truncated =
                            RowChange::of(row).is_some_and(|found| truncates.deletes(&found.table, found.place));
                        truncated.extend(positions.next().filter(|_| is_truncated));
                        Ok(())
                    });
                    visited.map(|_| truncated)
                };
                self.turn.host().offload(find).await?.into_iter().for_each(|position| deleted.add(file, position));
            }
        }
        Ok(())
    }

    /// Finds the values for which the records of `rows` have a placeholder: among the step's own records, `all`, or else
    /// in the row that the key had before the step.
    pub(super) async fn find_large_values(
        &self,
        search: &LatestSearch<'_>,
        rows: &[PartitionScope],
        all: &Arc<[PartitionScope]>,
        reading: &KeyReading,
    ) -> Result<LargeValues, TableError> {
        let (mut values, mut wanted) = search.find_unavailable(rows, reading, all).await?;
        let host = self.turn.host();
        // A row that has been deleted counts too, since a change of its primary key deletes it before the insert comes.
        let found = self.index().find(host, wanted.keys().copied().collect(), self.files, &[]).await?;
        let mut candidates = Vec::from_iter(
            found.into_iter().map(|(record, place)| Candidate { record, source: CandidateSource::Stored(place) }),
        );
        candidates.sort_unstable();
        let mut by_file = BTreeMap::<u32, BTreeMap<u32, Vec<WantedValue>>>::new();
        for of_key in candidates.chunk_by(|a, b| a.record.hash == b.record.hash) {
            if let Some((file, position)) = latest(of_key, self.order).and_then(|found| found.row()) {
                by_file
                    .entry(file)
                    .or_default()
                    .extend(wanted.remove(&of_key[0].record.hash).map(|values| (position, values)));
            }
        }
        let mut spill = SpillWriter::new(search.temp_dir);
        for (file, mut rows) in by_file {
            let stored = StoredFile::open_immutable(self.turn.store.store(), &self.files[file as usize].key).await?;
            for index in 0..stored.metadata().num_row_groups() {
                let later = rows.split_off(&stored.positions(index).end);
                let mut of_group = std::mem::replace(&mut rows, later);
                if of_group.is_empty() {
                    continue;
                }
                let group = stored.row_group(index).await?;
                let read = move || {
                    let (mut positions, mut parser) = (group.first_position().., Parser::default());
                    let visited = group.for_each(|row| {
                        for value in
                            positions.next().and_then(|position| of_group.remove(&position)).unwrap_or_default()
                        {
                            if let Some(json) = column_of(row, &value.column, &mut parser) {
                                values.insert(&value, spill.put(json)?);
                            }
                        }
                        Ok(())
                    });
                    visited.map(|_| (values, spill))
                };
                (values, spill) = host.offload(read).await?;
            }
        }
        Ok(values)
    }
}

/// A column of a stored row as JSON, or `None` if the row does not have its value.
fn column_of<'a>(row: Row<'a>, name: &str, parser: &'a mut Parser) -> Option<&'a [u8]> {
    let mut members = parser.parse(row.record.value.filter(|_| row.stored.change.is_some())?)?.children();
    let json =
        members.find(|member| member.name().as_deref() == Some(name)).map_or(&b"null"[..], |member| member.text());
    (!change::mentions_unavailable(json)).then_some(json)
}

/// The edit that gives stored rows the defaults of the columns that their source tables have gained, if there are any.
pub(super) fn add_defaults(added: BTreeMap<String, Vec<AddedColumn>>) -> Option<Arc<RowEdit>> {
    if added.is_empty() {
        return None;
    }
    Some(Arc::new(move |row, keep| {
        let columns = RowChange::of(row).and_then(|found| added.get(&found.table));
        let (Some(columns), Some(members)) = (columns, row.record.value.and_then(|value| value.strip_suffix(b"}")))
        else {
            return keep(row);
        };
        let mut value = members.to_vec();
        for AddedColumn { name, default, .. } in columns {
            value.extend((value.len() > 1).then_some(b','));
            value.extend(format!("{}:{default}", serde_json::Value::from(&name[..])).bytes());
        }
        value.push(b'}');
        keep(Row { record: &Record { value: Some(&value), ..row.record.clone() }, ..row })
    }))
}

//! Applies to a table's earlier rows what Debezium's change events say about all of them: a TRUNCATE deletes them, and
//! a new column gives them its default.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_export::latest::{AddedColumn, Truncates};
use siltlog_export::stored::StoredFile;
use siltlog_export::table::{Row, RowChange};
use siltlog_export::write::RowEdit;
use siltlog_segment::Record;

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

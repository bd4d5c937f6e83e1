//! Applies the facts about tables.

use std::sync::Arc;

use super::{
    AssignTable, Table, TableAltered, TableDefinition, TablePartitioning, TableRebuilt, TableReported, Tables,
};
use crate::apply::{require, require_known};
use crate::{Contradiction, State, TableId, TopicRestored};

const UNKNOWN_TABLE: Contradiction = Contradiction("it names a table that does not exist");

pub(crate) fn apply_created(state: &mut State, definition: &TableDefinition) -> Result<(), Contradiction> {
    let topic = state.any_topic(definition.topic).ok_or(Contradiction("it names a topic that does not exist"))?;
    let topic_name = topic.name.to_string();
    state.tables.insert(Table { definition: definition.clone(), topic_name, ..Table::default() })
}

impl Tables {
    pub fn alter(&mut self, altered: &TableAltered) -> Result<(), Contradiction> {
        self.edit(altered.table, |table| {
            table.definition.settings = altered.settings.clone();
            Ok(())
        })
    }

    pub fn rebuild(&mut self, rebuilt: &TableRebuilt) -> Result<(), Contradiction> {
        self.edit(rebuilt.table, |table| {
            require(table.generation < rebuilt.generation, "it does not raise a table's generation")?;
            table.generation = rebuilt.generation;
            // The rest of the progress stays true, since the old rows are there until the rebuild commits.
            table.progress.offsets = Vec::new();
            table.problem = None;
            Ok(())
        })
    }

    pub fn record_report(&mut self, reported: &TableReported) -> Result<(), Contradiction> {
        self.edit(reported.table, |table| {
            if let Some(progress) = &reported.progress {
                table.progress = progress.clone();
            }
            table.problem = reported.problem.clone();
            require(table.generation == reported.generation, "it reports on another generation of a table")
        })
    }

    pub fn assign(&mut self, assigned: &AssignTable) -> Result<(), Contradiction> {
        self.edit(assigned.table, |table| {
            table.owner = Some(assigned.owner);
            Ok(())
        })
    }

    pub fn delete(&mut self, id: TableId) -> Result<(), Contradiction> {
        self.edit(id, |table| {
            // From now on, a problem says why the files cannot be removed.
            table.problem = None;
            require(!std::mem::replace(&mut table.is_deleted, true), "it deletes a deleted table")
        })
    }

    pub fn purge(&mut self, id: TableId) -> Result<(), Contradiction> {
        let table = self.by_id.remove(&id).ok_or(UNKNOWN_TABLE)?;
        self.by_name.remove(table.definition.name.to_ascii_lowercase().as_str());
        self.by_topic.remove(&(table.definition.topic, id));
        self.variable_bytes -= table.variable_bytes();
        require(table.is_deleted, "it purges a live table")
    }

    /// Follows a topic to the name under which it has been restored.
    pub fn rename_topic(&mut self, restored: &TopicRestored) {
        for id in Vec::from_iter(self.ids_of(restored.topic)) {
            Arc::make_mut(&mut self.by_id[&id]).topic_name = restored.name.clone();
        }
    }

    pub(super) fn insert(&mut self, table: Table) -> Result<(), Contradiction> {
        let TableDefinition { id, topic, partitioning, ref name, .. } = table.definition;
        require_known::<TablePartitioning>(partitioning)?;
        require(self.by_name.insert(name.to_ascii_lowercase().into(), id).is_none(), "it gives two tables one name")?;
        self.by_topic.insert((topic, id));
        self.variable_bytes += table.variable_bytes();
        require(self.by_id.insert(id, Arc::new(table)).is_none(), "it gives two tables one id")
    }

    fn edit(
        &mut self,
        id: TableId,
        edit: impl FnOnce(&mut Table) -> Result<(), Contradiction>,
    ) -> Result<(), Contradiction> {
        let table = self.by_id.get_mut(&id).map(Arc::make_mut).ok_or(UNKNOWN_TABLE)?;
        self.variable_bytes -= table.variable_bytes();
        edit(table)?;
        self.variable_bytes += table.variable_bytes();
        Ok(())
    }
}

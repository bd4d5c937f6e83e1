//! Iceberg tables: their definitions, and how far each has read its topic. A table's own metadata is the truth about
//! its rows. The progress here is reported after each of its commits, so retention and key compaction can wait for it.

mod apply;
mod decide;
mod definition;
mod hooks;

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use siltlog_guards::Guard;

pub(crate) use self::apply::apply_created;
pub(crate) use self::decide::{
    decide_alter, decide_assign, decide_create, decide_delete, decide_purge, decide_rebuild, decide_report,
};
pub use self::definition::{MAX_PINS_BYTES, MAX_URL_BYTES, MIN_EVERY_MS, TABLES_FOLDER};
pub(crate) use self::hooks::Hooks;
pub use crate::proto::tables::*;
use crate::{Offset, Partition, State, TableId, TopicId};

/// The limit on the number of tables, including those that are being deleted.
pub const MAX_TABLES: usize = 1_000;
/// No table is created, and none gets longer pins, if all tables would then take more memory than this.
pub const MAX_TABLES_BYTES: u64 = 32 << 20;
/// A longer problem is cut to this length.
pub const MAX_PROBLEM_BYTES: usize = 1_000;

/// The tables' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Tables {
    /// Deleted tables stay here until they are purged.
    by_id: OrdMap<TableId, Arc<Table>>,
    /// The same tables by their names in lower case, since some engines and file systems ignore case.
    by_name: OrdMap<Arc<str>, TableId>,
    by_topic: OrdSet<(TopicId, TableId)>,
    /// The sum of [`Table::variable_bytes`].
    variable_bytes: u64,
}

impl State {
    /// The live tables, sorted by name without regard to case.
    pub fn tables(&self) -> impl Iterator<Item = &Table> + Send {
        self.all_tables().filter(|table| !table.is_deleted)
    }

    /// The live tables and those whose files are still to be removed, in the same order.
    pub fn all_tables(&self) -> impl Iterator<Item = &Table> + Send {
        self.tables.by_name.values().map(|id| self.tables.by_id[id].as_ref())
    }

    /// The live table with exactly this name.
    pub fn table(&self, name: &str) -> Option<&Table> {
        self.table_named_like(name).filter(|table| !table.is_deleted && table.definition.name == name)
    }

    /// The table with this id, whether it is live or is being deleted.
    pub fn any_table(&self, id: TableId) -> Option<&Table> {
        self.tables.by_id.get(&id).map(Arc::as_ref)
    }

    /// The live tables of a topic, sorted by id.
    pub fn tables_of(&self, topic: TopicId) -> impl Iterator<Item = &Table> + Send {
        let tables = self.tables.ids_of(topic).map(|id| self.tables.by_id[&id].as_ref());
        tables.filter(|table| !table.is_deleted)
    }

    /// The table, live or being deleted, that keeps a new one from having this name.
    pub fn table_named_like(&self, name: &str) -> Option<&Table> {
        self.any_table(*self.tables.by_name.get(name.to_ascii_lowercase().as_str())?)
    }

    /// A table, live or being deleted, that lies at the location of `new`, inside it or around it.
    pub fn table_overlapping(&self, new: &TableDefinition) -> Option<&Table> {
        self.all_tables().find(|table| new.overlaps(&table.definition))
    }

    /// The offset of a partition that retention must not pass, because a table has yet to read the record there.
    pub fn retention_limit(&self, topic: TopicId, partition: u32) -> Offset {
        if Guard::RetentionWaitsForTables.is_on() { self.unread_by_tables(topic, partition) } else { Offset::MAX }
    }

    /// The offset of a partition before which key compaction may act, or `None` if it must leave the partition alone.
    ///
    /// Any scan removes the expired tombstones that earlier scans have marked. So a table that is new or is being
    /// rebuilt must first get past all that those scans have been through.
    pub fn compaction_limit(&self, topic: TopicId, partition: u32) -> Option<Offset> {
        let limit =
            if Guard::CompactionWaitsForTables.is_on() { self.unread_by_tables(topic, partition) } else { Offset::MAX };
        (limit >= self.any_partition(topic, partition)?.gaps_until()).then_some(limit)
    }

    /// The first retained offset of a partition that some live table has not read, or [`Offset::MAX`] if the topic has
    /// no table.
    fn unread_by_tables(&self, topic: TopicId, partition: u32) -> Offset {
        let start_offset = self.any_partition(topic, partition).map_or(Offset::ZERO, Partition::start_offset);
        self.tables_of(topic).map(|table| table.next_offset(partition)).fold(Offset::MAX, Offset::min).max(start_offset)
    }
}

impl Table {
    /// The first offset of a partition that the table has not read. It may be before the partition's start.
    pub fn next_offset(&self, partition: u32) -> Offset {
        self.progress.offsets.get(partition as usize).copied().map_or(Offset::ZERO, Offset)
    }

    /// The size of the parts that can make a table large.
    fn variable_bytes(&self) -> u64 {
        (self.definition.settings.pins.len() + size_of_val(&self.progress.offsets[..])) as u64
    }
}

impl Tables {
    fn ids_of(&self, topic: TopicId) -> impl Iterator<Item = TableId> + Send {
        self.by_topic.range((topic, TableId::from(0))..=(topic, TableId::from(u128::MAX))).map(|(_, id)| *id)
    }
}

/// About how much memory a table takes at most, once it has read every partition of its topic.
fn table_bytes(state: &State, definition: &TableDefinition) -> u64 {
    const FIXED_BYTES: usize = 1024 + MAX_PROBLEM_BYTES;
    let TableDefinition { location, store_url, registry, settings, .. } = definition;
    let texts = [store_url, &settings.pins].into_iter().chain(location).chain(registry);
    let partitions = state.any_topic(definition.topic).map_or(0, |topic| topic.partition_count() as usize);
    (FIXED_BYTES + texts.map(String::len).sum::<usize>() + partitions * size_of::<Offset>()) as u64
}

fn all_tables_bytes(state: &State) -> u64 {
    state.all_tables().map(|table| table_bytes(state, &table.definition)).sum()
}

//! Decides requests about tables.

use super::{
    AlterTable, AssignTable, CreateTable, DeleteTable, MAX_PROBLEM_BYTES, MAX_TABLES, MAX_TABLES_BYTES, PurgeTable,
    RebuildTable, ReportTable, Table, TableAltered, TableProgress, TableRebuilt, TableReported, all_tables_bytes,
    table_bytes,
};
use crate::{Fact, MAX_PARTITIONS_PER_TOPIC, Refusal, State, TableId};

pub(crate) fn decide_create(state: &State, CreateTable { definition }: &CreateTable) -> Result<Vec<Fact>, Refusal> {
    definition.check().map_err(|_| Refusal::Invalid)?;
    if state.any_table(definition.id).or(state.table_named_like(&definition.name)).is_some() {
        return Err(Refusal::TableExists);
    }
    state.topic(definition.topic).ok_or(Refusal::NoSuchTopic)?;
    if state.table_overlapping(definition).is_some() {
        return Err(Refusal::TableLocationTaken);
    }
    if state.tables.by_id.len() >= MAX_TABLES {
        return Err(Refusal::TablesFull);
    }
    check_room(state, table_bytes(state, definition))?;
    Ok(vec![Fact::TableCreated(definition.clone().into())])
}

pub(crate) fn decide_alter(state: &State, alter: &AlterTable) -> Result<Vec<Fact>, Refusal> {
    alter.settings.check().map_err(|_| Refusal::Invalid)?;
    let old = &live_table(state, alter.table)?.definition.settings;
    if *old == alter.settings {
        return Ok(Vec::new());
    }
    // A change of one setting would otherwise undo another's change of the retention.
    if *old != alter.based_on {
        return Err(Refusal::Changed);
    }
    if alter.settings.pins.len() > old.pins.len() {
        check_room(state, (alter.settings.pins.len() - old.pins.len()) as u64)?;
    }
    Ok(vec![Fact::TableAltered(TableAltered { table: alter.table, settings: alter.settings.clone() })])
}

pub(crate) fn decide_rebuild(state: &State, rebuild: &RebuildTable) -> Result<Vec<Fact>, Refusal> {
    let table = live_table(state, rebuild.table)?;
    // A deleted topic may be purged before it has been read, and the table would then lose every row.
    state.topic(table.definition.topic).ok_or(Refusal::NoSuchTopic)?;
    Ok(vec![Fact::TableRebuilt(TableRebuilt { table: rebuild.table, generation: table.generation + 1 })])
}

pub(crate) fn decide_delete(state: &State, delete: &DeleteTable) -> Result<Vec<Fact>, Refusal> {
    let table = state.any_table(delete.table).filter(|table| delete.keep_files || !table.is_deleted);
    let deleted = (!table.ok_or(Refusal::NoSuchTable)?.is_deleted).then_some(Fact::TableDeleted(delete.table));
    Ok(deleted.into_iter().chain(delete.keep_files.then_some(Fact::TablePurged(delete.table))).collect())
}

pub(crate) fn decide_purge(state: &State, purge: &PurgeTable) -> Result<Vec<Fact>, Refusal> {
    match state.any_table(purge.table) {
        Some(table) if table.is_deleted => Ok(vec![Fact::TablePurged(purge.table)]),
        Some(_) => Err(Refusal::Changed),
        None => Err(Refusal::NoSuchTable),
    }
}

pub(crate) fn decide_report(state: &State, report: &ReportTable) -> Result<Vec<Fact>, Refusal> {
    let is_malformed = |progress: &TableProgress| {
        progress.offsets.len() > MAX_PARTITIONS_PER_TOPIC as usize || progress.offsets.iter().any(|offset| *offset < 0)
    };
    if report.progress.as_ref().is_some_and(is_malformed) {
        return Err(Refusal::Invalid);
    }
    let table = state.any_table(report.table).ok_or(Refusal::NoSuchTable)?;
    // The offsets of an earlier generation would let retention remove records that the rebuild has yet to read.
    if report.generation != table.generation {
        return Ok(Vec::new());
    }
    let stored = &table.progress;
    let is_current =
        |progress: &&TableProgress| progress.version >= stored.version || report.based_on == stored.version;
    let progress = report.progress.as_ref().filter(is_current).filter(|progress| *progress != stored).cloned();
    let problem = report.problem.as_ref().map(|text| text[..text.floor_char_boundary(MAX_PROBLEM_BYTES)].to_owned());
    if progress.is_none() && problem == table.problem {
        return Ok(Vec::new());
    }
    let reported = TableReported { table: report.table, generation: table.generation, progress, problem };
    Ok(vec![Fact::TableReported(reported)])
}

pub(crate) fn decide_assign(state: &State, assign: &AssignTable) -> Vec<Fact> {
    let is_unchanged = state.any_table(assign.table).is_some_and(|table| table.owner == assign.previous_owner);
    Vec::from_iter(is_unchanged.then_some(Fact::TableAssigned(*assign)))
}

fn live_table(state: &State, id: TableId) -> Result<&Table, Refusal> {
    state.any_table(id).filter(|table| !table.is_deleted).ok_or(Refusal::NoSuchTable)
}

fn check_room(state: &State, added_bytes: u64) -> Result<(), Refusal> {
    if all_tables_bytes(state) + added_bytes > MAX_TABLES_BYTES { Err(Refusal::TablesFull) } else { Ok(()) }
}

//! How tables are checkpointed and salvaged. A table outlives its topic, so a purged topic changes nothing here.

use super::{TableAltered, TableDefinition, TablePartitioning, TableRebuilt, TableReported};
use crate::apply::{CommitInfo, require_known};
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Request, Salvage, State, topics};

const LOST_DEFINITION: &str = "a table's definition was in the lost commit, so retention no longer waits for that \
    table; its files are still there, and `siltlog table create` with the same name and options adopts them";

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.tables = state.all_tables().cloned().collect();
    }

    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        checkpoint.tables.drain(..).try_for_each(|table| state.tables.insert(table))
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.large_entries += state.tables.by_id.len() as u64;
        size.other_bytes += state.tables.variable_bytes;
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        match request {
            Request::CreateTable(_)
            | Request::AlterTable(_)
            | Request::RebuildTable(_)
            | Request::DeleteTable(_)
            | Request::PurgeTable(_)
            | Request::AssignTable(_)
            | Request::ReportTable(_) => FormatLevel::SECOND,
            _ => FormatLevel::FIRST,
        }
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        let Request::CreateTable(create) = request else { return Ok(()) };
        require_known::<TablePartitioning>(create.definition.partitioning)
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        match fact {
            Fact::TableCreated(definition) => {
                topics::ensure_partition(salvage, definition.topic, 0, commit);
                make_way(salvage, definition, commit);
            }
            Fact::TableAltered(TableAltered { table, .. })
            | Fact::TableRebuilt(TableRebuilt { table, .. })
            | Fact::TableReported(TableReported { table, .. })
                if salvage.state.any_table(*table).is_none() =>
            {
                let is_noted = salvage.notes.iter().any(|note| note == LOST_DEFINITION);
                salvage.notes.extend((!is_noted).then(|| LOST_DEFINITION.to_owned()));
            }
            &Fact::TableReported(TableReported { table, generation, .. }) => {
                salvage.assume(Fact::TableRebuilt(TableRebuilt { table, generation }), commit);
            }
            Fact::TablePurged(table) => salvage.assume(Fact::TableDeleted(*table), commit),
            _ => {}
        }
    }
}

/// Forgets the tables that have the name or the location of a new one, since a lost commit must have done that.
fn make_way(salvage: &mut Salvage, new: &TableDefinition, commit: CommitInfo) {
    while let Some(old) = salvage.state.table_named_like(&new.name).or(salvage.state.table_overlapping(new)) {
        let id = old.definition.id;
        salvage.assume(Fact::TableDeleted(id), commit);
        salvage.assume(Fact::TablePurged(id), commit);
    }
}

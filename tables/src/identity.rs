//! Says whose files a location holds. Tables come and go at one location, and copies of a store have the same tables.

use serde::{Deserialize, Serialize};
use siltlog_export::{LatestOrder, Partitioning};
use siltlog_metadata::TableId;
use siltlog_metadata::tables::{TableDefinition, TablePartitioning};
use siltlog_store::{Access, OpenOptions, Store};

use crate::{StoredMetadata, TableError, TableStore, store_url};

/// The table that a metadata version belongs to. It is stored in a property, so its serialized names must never change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableIdentity {
    pub table: u128,
    pub generation: u64,
    /// Iceberg's id of the table, which it keeps when another definition adopts it.
    pub uuid: u128,
    pub kind: TableKind,
    /// The table has been deleted, and this version has no rows.
    pub is_dropped: bool,
}

/// What decides a table's rows and files, and so cannot change.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableKind {
    pub topic: u128,
    /// The order of an upsert table, or `None` for one that has a row for each record.
    pub order: Option<LatestOrder>,
    pub partitioning: Partitioning,
}

/// What a location's newest version is to a definition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ownership {
    Own,
    /// It is of the table whose files the definition adopts.
    Predecessor,
    /// It is of a table that has been deleted.
    Dropped,
    Foreign,
}

pub(crate) const IDENTITY_PROPERTY: &str = "siltlog.table";

impl TableIdentity {
    pub fn new(definition: &TableDefinition, generation: u64) -> Self {
        let (table, kind) = (definition.id.into(), TableKind::of(definition));
        Self { table, generation, uuid: table, kind, is_dropped: false }
    }

    pub fn of(stored: &StoredMetadata) -> Result<Self, TableError> {
        parse_property(stored, IDENTITY_PROPERTY)
    }

    pub fn ownership(&self, definition: &TableDefinition) -> Ownership {
        match TableId::from(self.table) {
            _ if self.is_dropped => Ownership::Dropped,
            id if id == definition.id => Ownership::Own,
            id if Some(id) == definition.predecessor => Ownership::Predecessor,
            _ => Ownership::Foreign,
        }
    }
}

impl TableKind {
    pub fn of(definition: &TableDefinition) -> Self {
        let order = if definition.is_ordered_by_time { LatestOrder::Time } else { LatestOrder::Offset };
        let partitioning = match definition.partitioning() {
            TablePartitioning::Day => Partitioning::Day,
            TablePartitioning::Hour => Partitioning::Hour,
            TablePartitioning::Month => Partitioning::Month,
            TablePartitioning::None => Partitioning::None,
        };
        Self { topic: definition.topic.into(), order: definition.is_upsert.then_some(order), partitioning }
    }
}

pub(crate) fn parse_property<T: for<'a> Deserialize<'a>>(stored: &StoredMetadata, name: &str) -> Result<T, TableError> {
    serde_json::from_str(stored.property(name).unwrap_or_default()).map_err(|error| TableError::Damaged {
        key: stored.url.clone(),
        why: format!("in its property {name}, {error}"),
    })
}

/// Whether the table lies outside the store, and was created in another store of which this one is a copy.
pub(crate) fn is_kept_by_another_store(log: &Store, definition: &TableDefinition) -> bool {
    definition.location.is_some() && definition.store_url != store_url(log)
}

/// Opens the table's location. It refuses one that the original of this store may still be writing to.
pub(crate) async fn open_location(
    log: &Store,
    definition: &TableDefinition,
    access: Access,
    instance_credentials: bool,
) -> Result<TableStore, TableError> {
    let TableDefinition { name, location, store_url, .. } = definition;
    if let Some(location) = location.as_ref().filter(|_| is_kept_by_another_store(log, definition)) {
        return Err(TableError::Refused(format!(
            "the table at {location} belongs to the store at {store_url}, which this store is a copy of or was moved \
             from. To keep it from here, run `siltlog table delete {name} --keep-files` and create it again with the \
             same --to"
        )));
    }
    TableStore::open(log, name, location.as_deref(), OpenOptions { access, instance_credentials }).await
}

/// The error for a location that holds another table than the definition's.
pub(crate) fn foreign_table(store: &TableStore, definition: &TableDefinition) -> TableError {
    TableError::Refused(format!(
        "{} now holds another table. Run `siltlog table delete {}`, which leaves those files alone",
        store.url(),
        definition.name
    ))
}

/// The error for a location that lacks the versions which the log has been told of.
pub(crate) fn lost_files(store: &TableStore, definition: &TableDefinition) -> TableError {
    let (url, name) = (store.url(), &definition.name);
    TableError::Refused(format!("its files at {url} are gone. Put them back, or run `siltlog table rebuild {name}`"))
}

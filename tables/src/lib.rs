//! Keeps topics as Iceberg tables, whose files are those that `export/` writes.
//!
//! Invariant: every snapshot of a table has the rows of a prefix of each partition, because rows and offsets are
//! committed in one metadata file.
//!
//! Invariant: a file can be committed only in the version that it was written for. So any number of processes may sync
//! one table at once, and all but one of them only waste their work.
//!
//! A *turn* (`sync/`) finds the newest version, applies the topic's erasures, adds the records that the table lacks,
//! does some upkeep (`upkeep/`), and reports the table's progress to the log. `syncer.rs` takes turns until a table is
//! up to date, and `schedule.rs` takes them forever on a node, which `owner.rs` chooses. `columns/` chooses the
//! columns, and `upsert/` finds the rows that new records replace. `storage/` has the commit protocol, and `iceberg/`
//! the file formats.

mod columns;
mod contents;
mod error;
mod iceberg;
mod identity;
mod lanes;
mod options;
mod owner;
mod report;
mod schedule;
mod storage;
mod sync;
mod syncer;
#[cfg(test)]
mod tests;
mod upkeep;
mod upsert;

pub use error::TableError;
pub use options::{OpenRegistry, SyncOptions, TableSizes};
pub use report::{TableReport, check_location, published, report};
pub use storage::{StoredMetadata, TableStore, store_url};
pub use syncer::{SyncSummary, TableSyncer};

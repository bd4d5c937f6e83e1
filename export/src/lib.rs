//! Turns a range of a topic into Parquet files. It reads straight from the log's bucket, and never writes to it.
//!
//! One invocation is a *run*. It plans what is missing (`plan`), reads those records (`scan`), chooses the columns
//! (`analysis`, `evolve`), stages its files (`stage`, `write`), commits a ledger, and moves the files into place
//! (`publish`). A *pin* is a type that the user's `--schema` gives to a field, and a *period* is the span of time whose
//! rows share a folder.
//!
//! Before all that, a run removes the rows of records that have been erased since the last one (`erase`, `erasure`).
//!
//! The public modules are the way from records to files, which `tables/` takes too.
//!
//! Invariant: however runs on one destination are killed, repeated or overlapped, no record is in its files twice, and
//! a run that succeeds has either exported its whole range or reported what is missing.
//!
//! Invariant: unless it is told to rewrite nothing, a run that succeeds leaves all the files with the columns and the
//! rows that one fresh export of their records would have.

pub mod analysis;
pub mod coverage;
mod destination;
mod erase;
pub mod erasure;
mod error;
mod evolve;
pub mod history;
pub mod latest;
mod ledger;
pub mod limits;
mod plan;
mod publish;
mod run;
pub mod scan;
pub mod spill;
mod stage;
pub mod stored;
mod summary;
pub mod table;
#[cfg(test)]
mod tests;
pub mod write;

use std::path::PathBuf;

pub use destination::{Destination, LEDGER_FOLDER, LockedDirectory, STATE_FOLDER};
pub use error::{ExportError, Gap, GapList};
pub use evolve::DriftPolicy;
pub use latest::LatestOrder;
pub use limits::{MIN_MEMORY_BYTES, TIGHT_MEMORY_BYTES};
pub use run::ABANDONED_AFTER_MS;
use siltlog_manifest::Manifest;
use siltlog_metadata::TopicId;
use siltlog_reader::{OffsetSpec, Progress};
use siltlog_records::decode::SchemaCatalog;
pub use summary::{ExportSummary, RestField, RewriteCause, RewriteNotice};
pub use table::{
    ColumnPrefix, MAX_COLUMNS, MAX_SCHEMA_BYTES, Partitioning, Period, Pins, RowReader, SchemaError, ValueMode,
};

use crate::limits::ExportLimits;
use crate::run::ExportRun;

/// What a run exports, and how.
#[derive(Debug, Clone)]
pub struct ExportOptions {
    /// The only partition to export, or `None` for all of them.
    pub partition: Option<u32>,
    pub from: OffsetSpec,
    pub until: OffsetSpec,
    pub values: ValueMode,
    /// Where schemas come from, or `None` for the store's own registry.
    pub registry: Option<SchemaCatalog>,
    pub pins: Pins,
    pub drift: DriftPolicy,
    /// `None` keeps the destination's partitioning, or takes the default for a new destination.
    pub partitioning: Option<Partitioning>,
    /// `None` keeps the destination's prefix, or takes the default for a new destination.
    pub prefix: Option<ColumnPrefix>,
    /// The folders named like `region=eu` in the destination's path. Query engines make columns of them.
    pub outer_folders: Vec<String>,
    pub latest_per_key: bool,
    /// `None` keeps the order of the destination's last table, or takes the default for a new destination.
    pub order: Option<LatestOrder>,
    /// Only report what would be rewritten, and change nothing.
    pub dry_run: bool,
    /// Go on if retention has removed records that no run had read.
    pub allow_gaps: bool,
    pub memory_bytes: usize,
    pub cores: usize,
    /// Where rows and keys are spilled when they do not fit in memory.
    pub temp_dir: PathBuf,
}

impl ExportOptions {
    /// How many threads the export can keep busy within its memory.
    pub fn threads(&self) -> usize {
        ExportLimits::new(self.memory_bytes, self.cores, false).workers
    }

    fn catalog(&self, manifest: &Manifest) -> SchemaCatalog {
        let manifest = manifest.clone();
        self.registry.clone().unwrap_or_else(|| SchemaCatalog::of_state(move || manifest.snapshot()))
    }
}

/// Adds to `destination` what it lacks of the range, or replaces its table of latest values. `on_rewrite` is called
/// before any earlier files are rewritten.
pub async fn export(
    manifest: &Manifest,
    topic: TopicId,
    destination: Destination,
    options: &ExportOptions,
    on_progress: &dyn Fn(Progress),
    on_rewrite: &dyn Fn(&RewriteNotice),
) -> Result<ExportSummary, ExportError> {
    let limits = ExportLimits::new(options.memory_bytes, options.cores, manifest.store().is_directory());
    let catalog = options.catalog(manifest);
    ExportRun { manifest, topic, destination, options, limits, catalog, on_progress, on_rewrite }
        .run_with_retries()
        .await
}

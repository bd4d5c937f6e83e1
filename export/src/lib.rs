//! Turns a range of a topic into Parquet files, straight from the bucket, which it needs only to read.
//!
//! Invariant: however runs on one destination are killed, repeated or overlapped, no record is in its files twice, and
//! after a run that succeeds none of that run's range is missing without its saying so.
//!
//! Invariant: unless it is told to rewrite nothing, a run that succeeds leaves all the files with the columns and the rows
//! that one fresh export of their records would have.

mod census;
mod coverage;
mod destination;
mod error;
mod evolve;
mod history;
mod latest;
mod ledger;
mod plan;
mod publish;
mod run;
mod scan;
mod scratch;
mod shape;
mod stage;
mod summary;
mod table;
#[cfg(test)]
mod tests;
mod write;

use std::path::PathBuf;

pub use destination::{Destination, LEDGERS, LockedDirectory};
pub use error::{ExportError, Gap, Gaps};
pub use evolve::Drift;
pub use latest::Order;
pub use shape::{MIN_MEMORY_BYTES, TIGHT_MEMORY_BYTES};
use siltlog_manifest::Manifest;
use siltlog_metadata::TopicId;
use siltlog_reader::{Place, Progress};
pub use summary::{Cause, Leftover, Rewrite, Summary};
pub use table::{MAX_COLUMNS, MAX_SCHEMA_BYTES, Partitioning, Pins, Prefix, RowReader, SchemaError, Values};

use crate::run::Run;
use crate::shape::Shape;

#[derive(Debug, Clone)]
pub struct Options {
    /// All of them, if none.
    pub partition: Option<u32>,
    pub from: Place,
    pub until: Place,
    pub values: Values,
    pub pins: Pins,
    pub drift: Drift,
    /// For each of these two, `None` is the destination's own, or the default for a new one.
    pub partitioning: Option<Partitioning>,
    pub prefix: Option<Prefix>,
    /// The folders such as `region=eu` in the path of the destination, of which engines make columns.
    pub outer_folders: Vec<String>,
    pub latest_per_key: bool,
    /// `None` is that of the destination's last table, or the default for a new one.
    pub order: Option<Order>,
    /// Finds what would be rewritten, and changes nothing.
    pub dry_run: bool,
    /// Go on if retention has removed records that no run had read.
    pub allow_gaps: bool,
    pub memory_bytes: usize,
    pub cores: usize,
    /// For rows and keys that do not fit in memory.
    pub temp_dir: PathBuf,
}

impl Options {
    /// How many threads the export can keep busy within its memory.
    pub fn threads(&self) -> usize {
        Shape::new(self.memory_bytes, self.cores, false).workers
    }
}

const MAX_ATTEMPTS: u32 = 20;

/// Adds to `destination` what it lacks of the range, or replaces its table of latest values.
pub async fn export(
    manifest: &Manifest,
    topic: TopicId,
    destination: Destination,
    options: &Options,
    tell: &dyn Fn(Progress),
    announce: &dyn Fn(&Rewrite),
) -> Result<Summary, ExportError> {
    let shape = Shape::new(options.memory_bytes, options.cores, manifest.store().is_directory());
    Run { manifest, topic, destination, options, shape, tell, announce }.complete().await
}

impl Run<'_> {
    async fn complete(&self) -> Result<Summary, ExportError> {
        let mut summary = Summary::default();
        for _ in 1..MAX_ATTEMPTS {
            match self.attempt(&mut summary).await {
                Err(ExportError::Passed) => tracing::info!("key compaction has passed this point; starting again"),
                Err(ExportError::Outrun | ExportError::Replaced) => {
                    tracing::info!("the destination has moved on; starting again from there")
                }
                outcome => return outcome.map(|()| summary),
            }
        }
        self.attempt(&mut summary).await.map(|()| summary)
    }
}

//! Sorts rows by period and writes each period's files.
//!
//! A period is written from its first file to its last without a break, so only the last can be small. A few periods are
//! written while their rows are still coming; the others wait in memory, or on the disk if times are in no order.

mod file;
mod piles;
mod rewrite;
mod rows;
mod sorter;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use siltlog_store::Budget;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

use self::file::File;
use self::piles::Group;
use self::rows::Rows;
use self::sorter::Sorter;
use crate::ExportError;
use crate::destination::{Attempt, Destination};
use crate::ledger::Origin;
use crate::run::Run;
use crate::scan::{OnGap, Pass, Source, Wanted};
use crate::shape::Shape;
use crate::table::{Counts, Encoder, Field, Partitioning, Period, RowGroup};

/// Where a run's row groups go.
pub(crate) struct Outlet {
    destination: Destination,
    attempt: Attempt,
    encoder: Encoder,
    partitioning: Partitioning,
    shape: Shape,
    uploads: Budget,
    file_count: AtomicU32,
}

#[derive(Default)]
pub(crate) struct Written {
    pub files: Vec<String>,
    pub size_bytes: u64,
    pub spilled_bytes: u64,
    pub counts: Counts,
}

/// A row group on its way. It keeps its worker until it has left memory, which is what bounds the queues.
struct Encoding {
    group: AbortOnDropHandle<Result<Vec<RowGroup>, ExportError>>,
    is_last: bool,
    worker: OwnedSemaphorePermit,
}

impl Outlet {
    pub fn new(run: &Run<'_>, origin: &Origin, attempt: Attempt, fields: Vec<Field>) -> Result<Self, ExportError> {
        Ok(Self {
            destination: run.destination.clone(),
            attempt,
            encoder: Encoder::new(origin.values, fields, &origin.layout.prefix)?,
            partitioning: origin.layout.partitioning,
            shape: run.shape,
            uploads: Budget::new(run.shape.upload_bytes),
            file_count: 0.into(),
        })
    }

    /// Stages the files for `scope`. `counts` only saves memory and disk: if they are wrong, no row is lost.
    pub async fn write(
        self: &Arc<Self>,
        source: &Source<'_>,
        scope: &Arc<[Wanted]>,
        on_gap: OnGap<'_>,
        counts: BTreeMap<Period, u64>,
        folder: &Path,
    ) -> Result<Written, ExportError> {
        let mut sorter = Sorter::new(self.clone(), source.manifest.host().clone(), counts, folder);
        let (piece_bytes, partitioning) = (2 * self.shape.job_bytes, self.partitioning);
        let blank = move || Rows { partitioning, bytes: Vec::with_capacity(piece_bytes), runs: Vec::new() };
        let take = async |rows| sorter.add(rows).await;
        let mut outcome = source.scan(("exporting", Pass::Records), scope, on_gap, blank, take).await;
        if outcome.is_ok() {
            outcome = sorter.finish(source).await;
        }
        // Nothing may be staged after the caller has cleaned up.
        sorter.periods.shutdown().await;
        outcome.map(|()| sorter.written)
    }

    /// Stages a file with no rows: engines take a folder with no file for an error, not for an empty table.
    pub async fn write_empty(&self) -> Result<Written, ExportError> {
        let (key, size_bytes) = File::new(self, self.next_key(self.partitioning.period(0)))?.finish(()).await?;
        Ok(Written { files: vec![key], size_bytes, ..Written::default() })
    }

    fn next_key(&self, period: Period) -> String {
        self.attempt.file_key(self.partitioning, period, self.file_count.fetch_add(1, Ordering::Relaxed))
    }

    /// Blocks. Gives one row group, or several if the records are dense with values.
    fn encode(&self, group: Group) -> Result<Vec<RowGroup>, ExportError> {
        let (mut rows, mut groups) = (self.encoder.begin_rows(), Vec::new());
        for chunk in group.into_chunks() {
            if rows.value_count() >= self.shape.group_values {
                groups.push(std::mem::replace(&mut rows, self.encoder.begin_rows()).finish()?);
            }
            rows::for_each(&chunk?, |partition, offset, record| rows.push(partition, offset, record));
        }
        groups.push(rows.finish()?);
        Ok(groups)
    }

    async fn write_period(
        self: Arc<Self>,
        period: Period,
        total_rows: Option<u64>,
        mut groups: mpsc::UnboundedReceiver<Encoding>,
    ) -> Result<Written, ExportError> {
        let (mut written, mut open, mut file_rows) = (Written::default(), None, 0);
        let Shape { file_bytes, file_chunks, .. } = self.shape;
        loop {
            let next = groups.recv().await;
            let (mut ends, mut worker) = (true, None);
            if let Some(encoding) = next {
                let encoded = encoding.group.await.expect("encoding does not panic")?;
                let file = match &mut open {
                    Some(file) => file,
                    none => none.insert(File::new(&self, self.next_key(period))?),
                };
                for group in encoded {
                    file.add(group.columns).await?;
                    file_rows += group.counts.rows;
                    written.counts.merge(group.counts);
                }
                let rows_left = total_rows.map(|total| total.saturating_sub(written.counts.rows));
                let bytes_left =
                    rows_left.map_or(0.0, |rows| rows as f64 / file_rows as f64 * file.size_bytes() as f64);
                let limit_bytes = if bytes_left < file_bytes as f64 / 2.0 { file_bytes / 4 * 7 } else { file_bytes };
                ends = encoding.is_last || file.size_bytes() >= limit_bytes || file.chunk_count() >= file_chunks;
                worker = Some(encoding.worker);
            }
            let is_over = worker.is_none();
            if let Some(file) = open.take_if(|_| ends) {
                let (key, size_bytes) = file.finish(worker).await?;
                written.files.push(key);
                written.size_bytes += size_bytes;
                file_rows = 0;
            }
            if is_over {
                return Ok(written);
            }
        }
    }
}

impl Written {
    fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        self.size_bytes += other.size_bytes;
        self.counts.merge(other.counts);
    }
}

//! Groups rows by period, and writes each period's files.
//!
//! A period is written from its first file to its last without a break, so only its last file can be small. A few
//! periods are written while their rows are still arriving. The others wait in memory, or on disk if the times are in
//! no order.

mod buffers;
mod file;
mod rewrite;
mod router;
mod row_groups;
mod rows;
mod target;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use siltlog_store::Budget;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

use self::buffers::BufferedRows;
use self::file::StagedFile;
pub use self::rewrite::{RewriteInput, RewriteOptions, RowEdit};
use self::router::PeriodRouter;
use self::row_groups::RowGroups;
use self::rows::PackedRows;
pub use self::target::FileTarget;
use crate::ExportError;
use crate::limits::ExportLimits;
use crate::scan::{OnGap, PartitionScope, ScanMode, TopicScanner};
use crate::table::{EncodedRowGroup, Partitioning, Period, Row, RowCounts, RowDecoding, TableEncoder};

/// Encodes rows with one set of columns, and stages the files for one attempt.
pub struct TableWriter {
    target: Arc<dyn FileTarget>,
    encoder: TableEncoder,
    decoding: RowDecoding,
    partitioning: Partitioning,
    limits: ExportLimits,
    /// Limits the bytes of uploads in flight.
    uploads: Budget,
}

/// The files that have been staged, and what went into them.
#[derive(Default)]
pub struct WrittenFiles {
    pub files: Vec<String>,
    pub size_bytes: u64,
    pub spilled_bytes: u64,
    pub counts: RowCounts,
}

/// Rows that are being encoded. They keep their worker's permit until they have left memory, which bounds the queues.
struct PendingRowGroups {
    group: AbortOnDropHandle<Result<Vec<EncodedRowGroup>, ExportError>>,
    /// These are the period's last rows.
    is_last: bool,
    worker: OwnedSemaphorePermit,
}

impl TableWriter {
    pub fn new(
        target: Arc<dyn FileTarget>,
        encoder: TableEncoder,
        decoding: RowDecoding,
        partitioning: Partitioning,
        limits: ExportLimits,
    ) -> Arc<Self> {
        Arc::new(Self { target, encoder, decoding, partitioning, limits, uploads: Budget::new(limits.upload_bytes) })
    }

    pub fn partitioning(&self) -> Partitioning {
        self.partitioning
    }

    /// Stages the files for `scope`. The row `counts` only save memory and disk: if they are wrong, no row is lost.
    pub async fn write(
        self: &Arc<Self>,
        scanner: &TopicScanner<'_>,
        scope: &Arc<[PartitionScope]>,
        on_gap: OnGap<'_>,
        counts: BTreeMap<Period, u64>,
        temp_dir: &Path,
    ) -> Result<WrittenFiles, ExportError> {
        let mut router = PeriodRouter::new(self.clone(), scanner.manifest.host().clone(), counts, temp_dir);
        let (capacity_bytes, partitioning) = (2 * self.limits.job_bytes, self.partitioning);
        let new_rows =
            move || PackedRows { partitioning, bytes: Vec::with_capacity(capacity_bytes), slices: Vec::new() };
        let route = async |rows| router.add(rows).await;
        let mut outcome = scanner.scan(("exporting", ScanMode::All), scope, on_gap, new_rows, route).await;
        if outcome.is_ok() {
            outcome = router.finish(scanner).await;
        }
        // The tasks are stopped even after an error, since nothing may be staged after the caller has cleaned up.
        router.periods.shutdown().await;
        outcome.map(|()| router.written)
    }

    /// Stages a file with no rows, since engines treat a folder with no file as an error and not as an empty table.
    pub async fn write_empty(&self) -> Result<WrittenFiles, ExportError> {
        let (key, size_bytes) = StagedFile::new(self, self.partitioning.period(0))?.finish(()).await?;
        Ok(WrittenFiles { files: vec![key], size_bytes, ..WrittenFiles::default() })
    }

    /// Encodes rows as one row group, or as several if the records are dense with values. This blocks.
    fn encode(&self, group: BufferedRows) -> Result<Vec<EncodedRowGroup>, ExportError> {
        let mut groups = RowGroups::new(self, usize::MAX);
        for chunk in group.into_chunks() {
            rows::for_each(&chunk?, |partition, offset, record| groups.push(Row::of_log(partition, offset, record)))?;
        }
        groups.finish()
    }

    /// Writes a period's row groups into files, until `groups` is closed.
    async fn write_period(
        self: Arc<Self>,
        period: Period,
        total_rows: Option<u64>,
        mut groups: mpsc::UnboundedReceiver<PendingRowGroups>,
    ) -> Result<WrittenFiles, ExportError> {
        let (mut written, mut open, mut file_rows) = (WrittenFiles::default(), None, 0);
        let ExportLimits { file_bytes, file_column_chunks, .. } = self.limits;
        loop {
            let next = groups.recv().await;
            let (mut ends_file, mut worker) = (true, None);
            if let Some(encoding) = next {
                let encoded = encoding.group.await.expect("encoding does not panic")?;
                let file = match &mut open {
                    Some(file) => file,
                    none => none.insert(StagedFile::new(&self, period)?),
                };
                for group in encoded {
                    file.add(group.columns).await?;
                    file_rows += group.counts.rows;
                    written.counts.merge(group.counts);
                }
                let rows_left = total_rows.map(|total| total.saturating_sub(written.counts.rows));
                let bytes_left =
                    rows_left.map_or(0.0, |rows| rows as f64 / file_rows as f64 * file.size_bytes() as f64);
                // A file may grow larger when little of the period is left, so that no small file follows it.
                let limit_bytes = if bytes_left < file_bytes as f64 / 2.0 { file_bytes / 4 * 7 } else { file_bytes };
                ends_file =
                    encoding.is_last || file.size_bytes() >= limit_bytes || file.chunk_count() >= file_column_chunks;
                worker = Some(encoding.worker);
            }
            let is_period_done = worker.is_none();
            if let Some(file) = open.take_if(|_| ends_file) {
                let (key, size_bytes) = file.finish(worker).await?;
                written.files.push(key);
                written.size_bytes += size_bytes;
                file_rows = 0;
            }
            if is_period_done {
                return Ok(written);
            }
        }
    }
}

impl WrittenFiles {
    pub fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        self.size_bytes += other.size_bytes;
        self.counts.merge(other.counts);
    }
}

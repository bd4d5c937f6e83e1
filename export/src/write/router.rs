//! Routes rows to their periods' buffers, and has each period's row groups encoded and written.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use siltlog_reader::Progress;
use siltlog_store::Host;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::buffers::RowBuffers;
use super::rows::PackedRows;
use super::{PendingRowGroups, TableWriter, WrittenFiles};
use crate::ExportError;
use crate::scan::TopicScanner;
use crate::spill::SpillWriter;
use crate::table::Period;

/// Decides when a period's buffered rows become a row group, and runs one writing task for each open period.
pub(super) struct PeriodRouter {
    table: Arc<TableWriter>,
    host: Host,
    /// `None` only while a worker thread has the buffers, to spill them.
    buffers: Option<RowBuffers>,
    /// For each period, an upper bound on the rows that are still to come. It is empty if the rows were not counted.
    rows_left: BTreeMap<Period, u64>,
    total_rows: BTreeMap<Period, u64>,
    /// The queue to the task of each period that is being written.
    pub open: BTreeMap<Period, mpsc::UnboundedSender<PendingRowGroups>>,
    workers: Arc<Semaphore>,
    /// The tasks that write the periods' files.
    pub periods: JoinSet<Result<WrittenFiles, ExportError>>,
    pub written: WrittenFiles,
}

/// A row group that is split off only to use another core has at least this many bytes of records.
const MIN_SHARED_BYTES: usize = 8 << 20;

impl PeriodRouter {
    pub fn new(table: Arc<TableWriter>, host: Host, counts: BTreeMap<Period, u64>, temp_dir: &Path) -> Self {
        Self {
            workers: Arc::new(Semaphore::new(table.limits.workers)),
            table,
            host,
            buffers: Some(RowBuffers::new(SpillWriter::new(temp_dir))),
            rows_left: counts.clone(),
            total_rows: counts,
            open: BTreeMap::new(),
            periods: JoinSet::new(),
            written: WrittenFiles::default(),
        }
    }

    pub async fn add(&mut self, rows: PackedRows) -> Result<(), ExportError> {
        let (limits, mut periods) = (self.table.limits, BTreeSet::new());
        for slice in rows.slices {
            self.buffers().add(slice.period, &rows.bytes[slice.bytes]);
            self.rows_left.entry(slice.period).and_modify(|left| *left = left.saturating_sub(slice.count));
            periods.insert(slice.period);
        }
        drop(rows.bytes);
        for period in periods {
            if self.rows_left.get(&period) == Some(&0) {
                self.rows_left.remove(&period);
                self.close(period).await?;
            } else if self.open.contains_key(&period) || self.open.len() < limits.open_periods {
                while self.buffers().size_bytes(period) >= limits.row_group_bytes {
                    self.send(period, limits.row_group_bytes, false).await?;
                }
            }
        }
        if self.buffers().memory_bytes() > limits.row_buffer_bytes {
            let mut buffers = self.buffers.take().expect("they are put back");
            self.buffers =
                Some(self.host.offload(move || buffers.spill(limits.row_buffer_bytes / 2).map(|()| buffers)).await?);
        }
        Ok(())
    }

    /// Writes out every period that still has buffered rows, and waits until all the files are staged.
    pub async fn finish(&mut self, scanner: &TopicScanner<'_>) -> Result<(), ExportError> {
        let total_bytes = self.buffers().total_bytes();
        (scanner.on_progress)(Progress::Began { job: "writing the last files", total_bytes: Some(total_bytes) });
        while let Some(period) = self.buffers().first_period() {
            let bytes = self.buffers().size_bytes(period) as u64;
            self.close(period).await?;
            (scanner.on_progress)(Progress::Advanced { bytes });
        }
        self.open.clear();
        self.written.spilled_bytes = self.buffers().spilled_bytes();
        while let Some(written) = self.periods.join_next().await {
            self.written.merge(written.expect("writing does not panic")?);
        }
        self.written.files.sort_unstable();
        Ok(())
    }

    /// Sends all of a complete period's remaining rows to its task.
    async fn close(&mut self, period: Period) -> Result<(), ExportError> {
        // The row groups are made equal in size, so that the last is not tiny.
        let (total_bytes, limits) = (self.buffers().size_bytes(period), self.table.limits);
        let mut count = total_bytes.div_ceil(limits.row_group_bytes);
        // No other period is left to keep the workers busy, so they share this one.
        if self.rows_left.is_empty() && self.buffers().total_bytes() == total_bytes as u64 {
            count = count.max(limits.workers.min(total_bytes / MIN_SHARED_BYTES));
        }
        while let size_bytes @ 1.. = self.buffers().size_bytes(period) {
            self.send(period, size_bytes.div_ceil(count), true).await?;
            count = (count - 1).max(1);
        }
        self.open.remove(&period);
        Ok(())
    }

    /// Waits for a free worker, starts to encode the period's first `size_bytes` of rows, and queues them for its task.
    async fn send(&mut self, period: Period, size_bytes: usize, is_complete: bool) -> Result<(), ExportError> {
        let worker = self.workers.clone().acquire_owned().await.expect("the semaphore is never closed");
        while let Some(written) = self.periods.try_join_next() {
            self.written.merge(written.expect("writing does not panic")?);
        }
        let (group, table, host) = (self.buffers().take(period, size_bytes), self.table.clone(), self.host.clone());
        let is_last = is_complete && self.buffers().size_bytes(period) == 0;
        let group = tokio::spawn(async move { host.offload(move || table.encode(group)).await });
        let groups = self.open.entry(period).or_insert_with(|| {
            let (sender, groups) = mpsc::unbounded_channel();
            self.periods.spawn(self.table.clone().write_period(period, self.total_rows.remove(&period), groups));
            sender
        });
        // If the period's task has failed, its error is reported when the task is joined.
        let _ = groups.send(PendingRowGroups { group: AbortOnDropHandle::new(group), is_last, worker });
        Ok(())
    }

    fn buffers(&mut self) -> &mut RowBuffers {
        self.buffers.as_mut().expect("they are put back")
    }
}

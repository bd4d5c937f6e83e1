//! Gathers rows by period, and hands each period its row groups.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use siltlog_reader::Progress;
use siltlog_store::Host;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::piles::Piles;
use super::rows::Rows;
use super::{Encoding, Outlet, Written};
use crate::ExportError;
use crate::scan::Source;
use crate::scratch::Scratch;
use crate::table::Period;

pub(super) struct Sorter {
    outlet: Arc<Outlet>,
    host: Host,
    piles: Option<Piles>,
    /// For each period, at most how many rows are still to come. Empty if they were not counted.
    rows_left: BTreeMap<Period, u64>,
    total_rows: BTreeMap<Period, u64>,
    pub open: BTreeMap<Period, mpsc::UnboundedSender<Encoding>>,
    workers: Arc<Semaphore>,
    pub periods: JoinSet<Result<Written, ExportError>>,
    pub written: Written,
}

impl Sorter {
    pub fn new(outlet: Arc<Outlet>, host: Host, counts: BTreeMap<Period, u64>, folder: &Path) -> Self {
        Self {
            workers: Arc::new(Semaphore::new(outlet.shape.workers)),
            outlet,
            host,
            piles: Some(Piles::new(Scratch::new(folder))),
            rows_left: counts.clone(),
            total_rows: counts,
            open: BTreeMap::new(),
            periods: JoinSet::new(),
            written: Written::default(),
        }
    }

    pub async fn add(&mut self, rows: Rows) -> Result<(), ExportError> {
        let (shape, mut periods) = (self.outlet.shape, BTreeSet::new());
        for run in rows.runs {
            self.piles().add(run.period, &rows.bytes[run.bytes]);
            self.rows_left.entry(run.period).and_modify(|left| *left = left.saturating_sub(run.count));
            periods.insert(run.period);
        }
        drop(rows.bytes);
        for period in periods {
            if self.rows_left.get(&period) == Some(&0) {
                self.rows_left.remove(&period);
                self.close(period).await?;
            } else if self.open.contains_key(&period) || self.open.len() < shape.open_periods {
                while self.piles().size_bytes(period) >= shape.group_bytes {
                    self.send(period, shape.group_bytes, false).await?;
                }
            }
        }
        if self.piles().memory_bytes() > shape.piles_bytes {
            let mut piles = self.piles.take().expect("they are put back");
            self.piles = Some(self.host.offload(move || piles.spill(shape.piles_bytes / 2).map(|()| piles)).await?);
        }
        Ok(())
    }

    pub async fn finish(&mut self, source: &Source<'_>) -> Result<(), ExportError> {
        let total_bytes = self.piles().total_bytes();
        (source.tell)(Progress::Began { job: "writing the last files", total_bytes: Some(total_bytes) });
        while let Some(period) = self.piles().first_period() {
            let bytes = self.piles().size_bytes(period) as u64;
            self.close(period).await?;
            (source.tell)(Progress::Advanced { bytes });
        }
        self.open.clear();
        self.written.spilled_bytes = self.piles().spilled_bytes();
        while let Some(written) = self.periods.join_next().await {
            self.written.merge(written.expect("writing does not panic")?);
        }
        self.written.files.sort_unstable();
        Ok(())
    }

    async fn close(&mut self, period: Period) -> Result<(), ExportError> {
        // Groups of one size, so that the last is no crumb.
        let mut count = self.piles().size_bytes(period).div_ceil(self.outlet.shape.group_bytes);
        while let size_bytes @ 1.. = self.piles().size_bytes(period) {
            self.send(period, size_bytes.div_ceil(count), true).await?;
            count = (count - 1).max(1);
        }
        self.open.remove(&period);
        Ok(())
    }

    async fn send(&mut self, period: Period, size_bytes: usize, is_complete: bool) -> Result<(), ExportError> {
        let worker = self.workers.clone().acquire_owned().await.expect("the semaphore is never closed");
        while let Some(written) = self.periods.try_join_next() {
            self.written.merge(written.expect("writing does not panic")?);
        }
        let (group, outlet, host) = (self.piles().take(period, size_bytes), self.outlet.clone(), self.host.clone());
        let is_last = is_complete && self.piles().size_bytes(period) == 0;
        let group = tokio::spawn(async move { host.offload(move || outlet.encode(group)).await });
        let groups = self.open.entry(period).or_insert_with(|| {
            let (sender, groups) = mpsc::unbounded_channel();
            self.periods.spawn(self.outlet.clone().write_period(period, self.total_rows.remove(&period), groups));
            sender
        });
        // If the period has failed, its error is among `periods`.
        let _ = groups.send(Encoding { group: AbortOnDropHandle::new(group), is_last, worker });
        Ok(())
    }

    fn piles(&mut self) -> &mut Piles {
        self.piles.as_mut().expect("they are put back")
    }
}

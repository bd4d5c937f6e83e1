//! Shares a process's memory among the tables that it syncs at once.
//!
//! A turn runs in a lane. One large lane takes backfills and rewrites, and on a node a few small lanes keep the other
//! tables fresh meanwhile.

use siltlog_export::limits::ExportLimits;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{SyncOptions, TableError};

pub(crate) struct Lanes {
    small: Semaphore,
    large: Semaphore,
    small_limits: ExportLimits,
    large_limits: ExportLimits,
    /// The most that a job in a small lane may read.
    small_job_bytes: u64,
}

/// The right to use some memory, for as long as this is held.
pub(crate) struct Lane<'a> {
    pub limits: ExportLimits,
    max_job_bytes: u64,
    _permit: SemaphorePermit<'a>,
}

const SMALL_LANES: usize = 2;
/// Each small lane has one part in this many of the memory.
const SMALL_LANE_SHARE: usize = 8;
/// A job in a small lane reads at most one part in this many of a step.
const SMALL_JOB_SHARE: u64 = 16;

impl Lanes {
    pub fn new(options: &SyncOptions, is_local: bool) -> Self {
        let SyncOptions { memory_bytes, cores, sizes, .. } = *options;
        let small_bytes = memory_bytes / SMALL_LANE_SHARE;
        let large_limits = match options.is_node {
            true => ExportLimits::within(memory_bytes - SMALL_LANES * small_bytes, cores, is_local),
            false => ExportLimits::new(memory_bytes, cores, is_local),
        };
        // A file that has had many rows deleted is rewritten whole, so smaller files make for shorter turns.
        let file_bytes = 2 * sizes.finished_file_bytes as usize;
        let [small_limits, large_limits] = [ExportLimits::within(small_bytes, 1, is_local), large_limits]
            .map(|limits| sizes.limits.unwrap_or(ExportLimits { file_bytes, ..limits }));
        Self {
            small: Semaphore::new(SMALL_LANES),
            large: Semaphore::new(1),
            small_limits,
            large_limits,
            small_job_bytes: sizes.step_bytes / SMALL_JOB_SHARE,
        }
    }

    pub async fn small(&self) -> Lane<'_> {
        let _permit = self.small.acquire().await.expect("the semaphore is never closed");
        Lane { limits: self.small_limits, max_job_bytes: self.small_job_bytes, _permit }
    }

    pub async fn large(&self) -> Lane<'_> {
        let _permit = self.large.acquire().await.expect("the semaphore is never closed");
        Lane { limits: self.large_limits, max_job_bytes: u64::MAX, _permit }
    }

    /// The large lane, unless it is in use.
    pub fn try_large(&self) -> Option<Lane<'_>> {
        Some(Lane { limits: self.large_limits, max_job_bytes: u64::MAX, _permit: self.large.try_acquire().ok()? })
    }
}

/// About how much smaller records are in Parquet than in batches.
const USUAL_COMPRESSION_RATIO: u64 = 8;

impl Lane<'_> {
    /// Fails if reading this many bytes of batches is a job for the large lane.
    pub fn admit_batches(&self, size_bytes: u64) -> Result<(), TableError> {
        if size_bytes <= self.max_job_bytes { Ok(()) } else { Err(TableError::NeedsLargeLane) }
    }

    /// Fails if reading this many bytes of a table's files is a job for the large lane.
    pub fn admit_files(&self, size_bytes: u64) -> Result<(), TableError> {
        self.admit_batches(size_bytes.saturating_mul(USUAL_COMPRESSION_RATIO))
    }
}

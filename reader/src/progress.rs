//! The events by which a long read of the log drives a progress bar.

/// One report of progress.
#[derive(Debug, Clone, Copy)]
pub enum Progress {
    /// A job begins, which will go through this many bytes.
    Began { job: &'static str, total_bytes: Option<u64> },
    /// The current job has gone through this many more bytes.
    Advanced { bytes: u64 },
}

/// Receives the reports of progress.
pub type ProgressCallback = Box<dyn Fn(Progress) + Send + Sync>;

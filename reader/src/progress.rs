//! How a long read of the log tells a progress bar where it is.

#[derive(Debug, Clone, Copy)]
pub enum Progress {
    /// A job begins, which will go through this many bytes.
    Began {
        job: &'static str,
        total_bytes: Option<u64>,
    },
    Advanced {
        bytes: u64,
    },
}

pub type Watcher = Box<dyn Fn(Progress) + Send + Sync>;

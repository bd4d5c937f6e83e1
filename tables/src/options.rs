//! The memory, sizes and intervals with which a process syncs tables.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use siltlog_export::limits::ExportLimits;
use siltlog_reader::ProgressCallback;
use siltlog_records::decode::SchemaCatalog;

/// How a process syncs tables.
pub struct SyncOptions {
    pub memory_bytes: usize,
    pub cores: usize,
    /// Where rows and keys are spilled, and where an upsert table's index is kept.
    pub temp_dir: PathBuf,
    /// Whether a table outside the store may ask the instance metadata service for credentials.
    pub instance_credentials: bool,
    pub open_registry: Option<Arc<OpenRegistry>>,
    /// Is told of each pass's progress.
    pub watcher: Option<ProgressCallback>,
    pub sizes: TableSizes,
    /// `memory_bytes` is a node's share for tables, and not the whole of a command's process.
    pub(crate) is_node: bool,
}

/// Connects to the registry at a URL, or says why it cannot.
pub type OpenRegistry = dyn Fn(&str) -> Result<SchemaCatalog, String> + Send + Sync;

/// The sizes and intervals that tests make smaller.
#[derive(Debug, Clone, Copy)]
pub struct TableSizes {
    /// One commit adds about this many bytes of batches at most, so a long backfill keeps what it has done.
    pub step_bytes: u64,
    /// A file of this size is merged with no other.
    pub finished_file_bytes: u64,
    /// A file below this size is merged with any other, since rewriting it costs less than querying two.
    pub tiny_file_bytes: u64,
    /// How many metadata versions are retired together.
    pub volume_versions: u64,
    /// How long a node lets another's table be overdue before it takes the table over.
    pub takeover: Duration,
    /// The longest time between a node's turns on a table that has no new records.
    pub idle_interval: Duration,
    /// The least time between a node's sweeps of a table, each of which lists its files.
    pub sweep_interval: Duration,
    /// Limits to use in place of those that follow from the memory.
    pub limits: Option<ExportLimits>,
}

const MIB: u64 = 1 << 20;

impl SyncOptions {
    /// Options for a process that does nothing else, and may take `memory_bytes` in all.
    pub fn for_command(memory_bytes: usize) -> Self {
        Self {
            memory_bytes,
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            temp_dir: std::env::temp_dir(),
            instance_credentials: false,
            open_registry: None,
            watcher: None,
            sizes: TableSizes {
                step_bytes: 4096 * MIB,
                finished_file_bytes: 64 * MIB,
                tiny_file_bytes: MIB / 4,
                volume_versions: 100,
                takeover: Duration::from_secs(30),
                idle_interval: Duration::from_secs(600),
                sweep_interval: Duration::from_secs(3600),
                limits: None,
            },
            is_node: false,
        }
    }

    /// Options for a node, which leaves half of its cores to its clients, and takes short steps so that one table does
    /// not hold up the others.
    pub fn for_node(memory_bytes: usize) -> Self {
        let command = Self::for_command(memory_bytes);
        let sizes = TableSizes { step_bytes: 512 * MIB, ..command.sizes };
        Self { cores: (command.cores / 2).max(1), sizes, is_node: true, ..command }
    }

    /// How many threads a command can keep busy within its memory.
    pub fn threads(&self) -> usize {
        ExportLimits::within(self.memory_bytes, self.cores, false).workers
    }
}

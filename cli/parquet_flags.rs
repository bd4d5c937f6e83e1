//! The flags that `export` and `table` share, since both turn records into Parquet files.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use siltlog_export::{MAX_SCHEMA_BYTES, MIN_MEMORY_BYTES, Pins, TIGHT_MEMORY_BYTES};

use crate::terminal::{BadUsage, size};
use crate::values;

/// The memory and the disk that the conversion may use.
#[derive(clap::Args)]
pub struct ResourceArgs {
    /// Memory for the records, keys and files in flight
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, MIN_MEMORY_BYTES as u64))]
    pub memory: u64,
    /// A folder for what does not fit in memory, when times are in no order or keys are many [default: TMPDIR, or /tmp]
    #[arg(long, value_name = "DIR")]
    temp_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct SchemaArg {
    /// A JSON file that gives fields their types: {"total": "decimal(12,2)", "paid_at": "timestamp"}
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum PartitionByArg {
    Day,
    Hour,
    Month,
    None,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OrderByArg {
    /// The highest offset, as in key compaction
    Offset,
    /// The latest timestamp, which is right after a backfill
    Time,
}

impl ResourceArgs {
    /// Whether the allocator must be told to give freed memory back at once.
    pub fn is_memory_tight(&self) -> bool {
        self.memory < TIGHT_MEMORY_BYTES as u64
    }

    pub fn temp_dir(&self) -> Result<PathBuf> {
        if let Some(folder) = self.temp_dir.as_ref().filter(|folder| !folder.is_dir()) {
            bail!(BadUsage(format!("--temp-dir {} is not a folder", folder.display())));
        }
        Ok(self.temp_dir.clone().unwrap_or_else(std::env::temp_dir))
    }
}

impl SchemaArg {
    pub fn is_given(&self) -> bool {
        self.schema.is_some()
    }

    /// The file's pins, or `None` if the flag was not given.
    pub fn pins(&self) -> Result<Option<Pins>> {
        let Some(path) = &self.schema else { return Ok(None) };
        let unusable = |error| BadUsage(format!("cannot use --schema {}: {error}", path.display()));
        Ok(Some(read_pins(path).map_err(unusable)?))
    }
}

/// Reads a `--schema` file, which may begin with a byte order mark.
fn read_pins(path: &Path) -> Result<Pins> {
    let mut text = String::new();
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .strip_bom(true)
        .build(std::fs::File::open(path)?)
        .take(MAX_SCHEMA_BYTES + 1)
        .read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_SCHEMA_BYTES, "it is larger than {}", size(MAX_SCHEMA_BYTES));
    Ok(text.parse()?)
}

//! The flags of `siltlog produce`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use siltlog_admin::check_topic_name;
use siltlog_export::{MIN_MEMORY_BYTES, TIGHT_MEMORY_BYTES};
use siltlog_records::decode::Part;

use crate::terminal::BadUsage;
use crate::values::{key_value, size_of_at_least};

/// Store lines, JSON or Parquet as records, creating the topic and the store if need be
#[derive(clap::Args)]
#[command(
    after_help = "Files may be compressed with gzip or zstd. Keys go to the partition that the Java client would \
choose. A bad line stops the command; the lines before it are stored, and --resume stores the rest.

Examples:
  siltlog produce flights flights.jsonl.gz --key-field tailnum --timestamp-field time_hour
  siltlog produce orders s3://lake/2025.parquet s3://lake/2026.parquet --key-field id --resume
  siltlog produce payments payments.jsonl --subject payments-value
  echo 'c-7:paid' | siltlog produce orders -K : -H source=shell
  siltlog consume orders --format json | siltlog produce orders-copy --format json"
)]
pub struct Args {
    pub(super) topic: String,
    /// Files, objects or the folders of exports, read in order; none, or -, is stdin
    #[arg(value_name = "FILE|s3://…")]
    pub(super) files: Vec<PathBuf>,
    /// The input's format [default: detected from its first bytes and its name]
    #[arg(long, value_enum)]
    pub(super) format: Option<Format>,
    /// The key is what comes before the first SEP in each line; \t is a tab
    #[arg(short = 'K', long, value_name = "SEP", value_parser = separator, allow_hyphen_values = true, conflicts_with = "key_field")]
    pub(super) key_separator: Option<String>,
    /// Read each value as JSON and take the key from this field; dots lead into nested objects
    #[arg(long, value_name = "FIELD")]
    pub(super) key_field: Option<String>,
    /// Read each value as JSON and take the timestamp from this field: ISO 8601, or a count since 1970
    #[arg(long, value_name = "FIELD")]
    pub(super) timestamp_field: Option<String>,
    /// The unit of timestamps that are counts [default: detected from their size; ms with --format json]
    #[arg(long, value_enum, value_name = "UNIT")]
    pub(super) timestamp_unit: Option<Unit>,
    /// Read each value as JSON and encode it with this subject's schema in the registry
    #[arg(long)]
    pub(super) subject: Option<String>,
    /// The version of --subject [default: the latest]
    #[arg(long, value_name = "N", requires = "subject")]
    pub(super) subject_version: Option<i32>,
    /// The message of a Protobuf --subject [default: the first]
    #[arg(long, value_name = "NAME", requires = "subject")]
    pub(super) message: Option<String>,
    /// A header for every record; may be repeated
    #[arg(short = 'H', long, value_name = "KEY=VALUE", value_parser = key_value)]
    pub(super) header: Vec<(String, String)>,
    /// Put every record in this partition
    #[arg(short, long, value_name = "N")]
    pub(super) partition: Option<u32>,
    /// With --format json or an export: place records by key, whatever partition they name
    #[arg(long, conflicts_with = "partition")]
    pub(super) repartition: bool,
    /// Store only what the last run of this command did not
    #[arg(long)]
    pub(super) resume: bool,
    /// Do not ask before storing records that are already older than the topic's retention. With --resume, also skip
    /// stored records that cannot be compared
    #[arg(short, long)]
    pub(super) yes: bool,
    /// Memory for the input and for records in flight
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = |text: &str| size_of_at_least(text, MIN_MEMORY_BYTES as u64))]
    memory: u64,
}

/// The values of `--format`.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Each line is a value, whatever its bytes; nothing is decompressed
    Lines,
    /// Each element of a JSON array is a value, as is each of several JSON objects in a row
    Array,
    /// Each JSON object is a record, as `consume --format json` prints it
    Json,
}

/// The values of `--timestamp-unit`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Unit {
    S,
    Ms,
    Us,
    Ns,
}

impl Args {
    /// Whether the allocator must be told to give freed memory back at once.
    pub fn is_memory_tight(&self) -> bool {
        self.memory < TIGHT_MEMORY_BYTES as u64
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.memory as usize
    }

    /// Whether each entry is a whole record, with its own key, timestamp and headers, and not just a value.
    pub(super) fn has_whole_records(&self) -> bool {
        self.format == Some(Format::Json)
    }

    pub(super) fn wants_key(&self) -> bool {
        self.key_separator.is_some() || self.key_field.is_some()
    }

    /// Whether each value must be parsed as JSON, to take a key or a timestamp from it.
    pub(super) fn reads_fields(&self) -> bool {
        self.key_field.is_some() || self.timestamp_field.is_some()
    }

    /// Refuses flags that contradict each other, and an invalid topic name.
    pub(super) fn check(&self) -> Result<()> {
        let fault = if self.has_whole_records() && (self.wants_key() || self.reads_fields()) {
            "-K, --key-field and --timestamp-field are for --format lines; with --format json each record has its own"
        } else if self.format == Some(Format::Array) && self.key_separator.is_some() {
            "-K is for --format lines; take the key of a JSON value with --key-field"
        } else if !self.has_whole_records() && self.timestamp_unit.is_some() && self.timestamp_field.is_none() {
            "--timestamp-unit needs --timestamp-field"
        } else if self.subject.is_some()
            && self.header.iter().any(|(key, _)| key.as_bytes() == Part::Value.header_name())
        {
            "with --subject each value names its schema, and the header __value_schema_id would override that"
        } else {
            return Ok(check_topic_name(&self.topic)?);
        };
        bail!(BadUsage(fault.into()))
    }
}

fn separator(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Err("it must not be empty") } else { Ok(text.replace("\\t", "\t")) }
}

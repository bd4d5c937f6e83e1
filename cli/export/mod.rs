//! `siltlog export`: parses the flags, runs the export and prints its summary.

mod destination;
mod report;

use anyhow::{Result, bail, ensure};
use siltlog_export::{ColumnPrefix, DriftPolicy, ExportOptions, LatestOrder, Partitioning, RewriteNotice, ValueMode};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_reader::OffsetSpec;
use siltlog_store::{Access, Host, Location};

use crate::parquet_flags::{OrderByArg, PartitionByArg, ResourceArgs, SchemaArg};
use crate::schema_source::RegistryArg;
use crate::store::{StoreArgs, choose_partitions, find_topic};
use crate::terminal::{self, BadUsage, note};
use crate::values;

/// Write a range of a topic as Parquet files
#[derive(clap::Args)]
#[command(after_help = "Run again on the same destination, it adds what is new, exactly once, and rewrites the \
earlier files if the new records need other columns; it may be killed at any moment. A TIME is RFC 3339, a date (UTC), or a span back from now.

Examples:
  siltlog export orders --to orders --from -14d
  duckdb -c \"SELECT date, count(*) FROM 'orders/*/*.parquet' GROUP BY date\"
  siltlog export customers --to s3://lake/customers --latest-per-key")]
pub struct Args {
    topic: String,
    /// A directory, or s3://bucket/prefix: new, empty, or an earlier export of this topic
    #[arg(long, value_name = "DIR|s3://…")]
    to: Location,
    /// Only this partition
    #[arg(short, long, value_name = "N")]
    partition: Option<u32>,
    /// Where to begin, inclusive
    #[arg(long, value_name = "start|end|OFFSET|TIME", default_value = "start", allow_hyphen_values = true, value_parser = values::place)]
    from: OffsetSpec,
    /// Where to stop, exclusive
    #[arg(long, value_name = "end|OFFSET|TIME", default_value = "end", allow_hyphen_values = true, value_parser = values::place)]
    until: OffsetSpec,
    /// How the records' values are stored
    #[arg(long, value_enum, default_value_t = ValuesArg::Auto)]
    values: ValuesArg,
    #[command(flatten)]
    registry: RegistryArg,
    #[command(flatten)]
    schema: SchemaArg,
    /// Keep the destination's columns whatever fields come, and begin no rewrite. What does not fit goes to _rest
    #[arg(long, conflicts_with_all = ["latest_per_key", "add_columns"])]
    keep_columns: bool,
    /// Give new fields columns in new files only, and begin no rewrite. Readers must then merge the files' columns by
    /// name
    #[arg(long, conflicts_with = "latest_per_key")]
    add_columns: bool,
    /// Say which earlier files a run would rewrite, and why, and change nothing
    #[arg(long, conflicts_with = "latest_per_key")]
    dry_run: bool,
    /// Which rows share a folder, by their timestamps in UTC: date=2026-01-31/, date=2026-01-31/hour=8/ or
    /// month=2026-01/ [default: the destination's, or day]
    #[arg(long, value_enum, value_name = "PERIOD")]
    partition_by: Option<PartitionByArg>,
    /// The prefix of the columns for a record's partition, offset, timestamp, key and headers [default: the
    /// destination's, or _]
    #[arg(long, value_name = "TEXT")]
    prefix: Option<ColumnPrefix>,
    /// Write one row for each key that is not deleted, as of --until. A later run replaces the table
    #[arg(long)]
    latest_per_key: bool,
    /// What makes a record the latest of its key [default: as in the destination's last table, or offset]
    #[arg(long, value_enum, value_name = "ORDER", requires = "latest_per_key")]
    order_by: Option<OrderByArg>,
    /// Go on even if retention has removed records that no run had exported, or that a table of latest values has rows
    /// from
    #[arg(long)]
    allow_gaps: bool,
    #[command(flatten)]
    resources: ResourceArgs,
    /// Print the summary as JSON, on stdout
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ValuesArg {
    /// JSON objects, and values that have a schema, become typed columns; anything else is bytes in _value
    Auto,
    /// Every value is bytes in _value
    Raw,
    /// JSON objects become typed columns as they are written, other JSON is text in _rest, and nothing is decoded
    Json,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let options = args.options()?;
    let log = store.open_on(Host::system().with_threads(options.threads())?, Access::Read).await?;
    let manifest = Manifest::open(log, ManifestOptions::new(Access::Read)).await?;
    let (state, now_ms) = (manifest.snapshot(), manifest.host().now_ms());
    let topic = find_topic(&state, &args.topic)?;
    let chosen = choose_partitions(topic, args.partition)?;
    let is_backward = match (args.from, args.until) {
        (OffsetSpec::Offset(from), OffsetSpec::Offset(until)) => from > until,
        (OffsetSpec::End, OffsetSpec::Start) => true,
        (from, until) => from.time_ms(now_ms).zip(until.time_ms(now_ms)).is_some_and(|(from, until)| from > until),
    };
    ensure!(!is_backward, BadUsage("--from is after --until".into()));
    for (index, partition) in topic.partitions().filter(|(index, _)| chosen.contains(index)) {
        if matches!(args.from, OffsetSpec::Offset(from) if from < partition.start_offset()) {
            note(format_args!("warning: partition {index} now starts at offset {}", partition.start_offset()));
        }
    }
    let partitions = topic.partitions().filter(|(index, _)| chosen.contains(index));
    crate::transaction::warn_if_open(&state, partitions, Some(args.until));
    let destination = destination::open(store, &state, &args.to, &options).await?;
    let (progress, watcher) = terminal::progress_watcher();
    let on_rewrite =
        |rewrite: &RewriteNotice| progress.suspend(|| note(report::rewrite_notice(rewrite, &args.to, args.dry_run)));
    let outcome = tokio::select! {
        outcome = siltlog_export::export(&manifest, topic.id, destination, &options, &watcher, &on_rewrite) => outcome,
        error = manifest.failed() => Err(error.into()),
    };
    progress.finish_and_clear();
    tracing::info!("requests to the store: {}", manifest.store().meter());
    let summary = outcome?;
    report::warnings(&summary, &options).iter().for_each(|warning| note(format_args!("warning: {warning}")));
    if args.json {
        return terminal::print_json(&summary);
    }
    match args.dry_run {
        true if summary.rewritten_files + summary.erased_files == 0 => note("a run would rewrite no file"),
        true => {}
        false => report::outcome(&summary, &args.to).into_iter().for_each(note),
    }
    Ok(())
}

impl Args {
    /// Whether the allocator must be told to give freed memory back at once.
    pub fn is_memory_tight(&self) -> bool {
        self.resources.is_memory_tight()
    }

    fn options(&self) -> Result<ExportOptions> {
        let values = match self.values {
            ValuesArg::Auto => ValueMode::Auto,
            ValuesArg::Json => ValueMode::Json,
            ValuesArg::Raw if !self.schema.is_given() && !self.add_columns => ValueMode::Raw,
            ValuesArg::Raw => bail!(BadUsage("--values raw has no columns for --schema or --add-columns".into())),
        };
        let registry = self.registry.catalog()?;
        ensure!(
            !self.registry.is_flag() || values == ValueMode::Auto,
            BadUsage(format!("--values {values} decodes nothing, so --registry has no effect"))
        );
        Ok(ExportOptions {
            partition: self.partition,
            from: self.from,
            until: self.until,
            values,
            registry,
            pins: self.schema.pins()?.unwrap_or_default(),
            drift: match (self.keep_columns, self.add_columns) {
                (true, _) => DriftPolicy::KeepColumns,
                (_, true) => DriftPolicy::AddColumns,
                _ => DriftPolicy::Rewrite,
            },
            partitioning: self.partition_by.map(|period| match period {
                PartitionByArg::Day => Partitioning::Day,
                PartitionByArg::Hour => Partitioning::Hour,
                PartitionByArg::Month => Partitioning::Month,
                PartitionByArg::None => Partitioning::None,
            }),
            prefix: self.prefix.clone(),
            outer_folders: destination::outer_folders(&self.to),
            order: self.order_by.map(|by| if by == OrderByArg::Time { LatestOrder::Time } else { LatestOrder::Offset }),
            dry_run: self.dry_run,
            latest_per_key: self.latest_per_key,
            allow_gaps: self.allow_gaps,
            memory_bytes: self.resources.memory as usize,
            cores: std::thread::available_parallelism()?.get(),
            temp_dir: self.resources.temp_dir()?,
        })
    }
}

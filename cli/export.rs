use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use siltlog_export::{
    Gaps, LEDGERS, MAX_COLUMNS, MAX_SCHEMA_BYTES, MIN_MEMORY_BYTES, Options, Pins, Summary, TIGHT_MEMORY_BYTES, Values,
};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_reader::Place;
use siltlog_store::{Access, Host, Location};

use crate::store::{StoreArgs, choose_partitions, find_topic};
use crate::terminal::{self, BadUsage, count, note, size};
use crate::values;

/// Write a range of a topic as Parquet files, one folder for each date
#[derive(clap::Args)]
#[command(
    after_help = "Run again on the same destination, it adds what is new, exactly once; it may be killed at any \
moment. A TIME is RFC 3339, a date (UTC), or a span back from now.

Examples:
  siltlog export orders --to orders --from -14d
  duckdb -c \"SELECT date, count(*) FROM 'orders/*/*.parquet' GROUP BY date\"
  siltlog export customers --to s3://lake/customers --latest-per-key"
)]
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
    from: Place,
    /// Where to stop, exclusive
    #[arg(long, value_name = "end|OFFSET|TIME", default_value = "end", allow_hyphen_values = true, value_parser = values::place)]
    until: Place,
    /// What becomes of the records' values
    #[arg(long, value_enum, default_value_t = ValueForm::Auto)]
    values: ValueForm,
    /// A JSON file that gives fields their types: {"total": "decimal(12,2)", "paid_at": "timestamp"}
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// Give new fields columns even though the files at the destination lack them. Readers must then merge the files'
    /// columns by name
    #[arg(long, conflicts_with = "latest_per_key")]
    add_columns: bool,
    /// Write one row for each key that is not deleted, as of --until. A later run replaces the table
    #[arg(long)]
    latest_per_key: bool,
    /// Go on even if retention has removed records that no run had exported, or that a table of latest values has rows from
    #[arg(long)]
    allow_gaps: bool,
    /// Memory for records, keys and files on their way
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, MIN_MEMORY_BYTES as u64))]
    memory: u64,
    /// A folder for what does not fit in memory, when times are in no order or keys are many [default: TMPDIR, or /tmp]
    #[arg(long, value_name = "DIR")]
    temp_dir: Option<PathBuf>,
    /// Print the summary as JSON, on stdout
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ValueForm {
    /// JSON objects become typed columns; anything else is bytes in _value
    Auto,
    /// Every value is bytes in _value
    Raw,
    /// As auto, but JSON that is not an object is text in _rest, and what is not JSON draws a warning
    Json,
}

const SHOWN_FIELDS: usize = 10;

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let options = args.options()?;
    let log = store.open_on(Host::system().with_threads(options.threads())?, Access::Read).await?;
    let manifest = Manifest::open(log, ManifestOptions::new(Access::Read)).await?;
    let (state, now_ms) = (manifest.snapshot(), manifest.host().now_ms());
    let topic = find_topic(&state, &args.topic)?;
    let chosen = choose_partitions(topic, args.partition)?;
    let is_backward = match (args.from, args.until) {
        (Place::Offset(from), Place::Offset(until)) => from > until,
        (Place::End, Place::Start) => true,
        (from, until) => from.time_ms(now_ms).zip(until.time_ms(now_ms)).is_some_and(|(from, until)| from > until),
    };
    ensure!(!is_backward, BadUsage("--from is after --until".into()));
    for (index, partition) in topic.partitions().filter(|(index, _)| chosen.contains(index)) {
        if matches!(args.from, Place::Offset(from) if from < partition.start_offset()) {
            note(format_args!("warning: partition {index} now starts at offset {}", partition.start_offset()));
        }
    }
    let partitions = topic.partitions().filter(|(index, _)| chosen.contains(index));
    crate::transaction::warn_if_open(&state, partitions, Some(args.until));
    if let Some(outer) = export_around(&args.to) {
        bail!(
            "{} lies inside the export at {}, whose readers would mix the two; choose another --to",
            args.to,
            outer.display()
        );
    }
    let destination = store.open_at(&args.to, Host::system(), Access::Create).await.context("cannot use --to")?;
    let (progress, watcher) = terminal::watch();
    let outcome = tokio::select! {
        outcome = siltlog_export::export(&manifest, topic.id, destination, &options, &watcher) => outcome,
        error = manifest.failed() => Err(error.into()),
    };
    progress.finish_and_clear();
    tracing::info!("requests to the store: {}", manifest.store().meter());
    let summary = outcome?;
    warnings(&summary, &args).iter().for_each(|warning| note(format_args!("warning: {warning}")));
    if args.json {
        return terminal::print_json(&summary);
    }
    if summary.finished_files > 0 {
        note(format_args!("put {} of an interrupted run in place", count(summary.finished_files, "file")));
    }
    let (records, files) = (count(summary.records, "record"), count(summary.files, "file"));
    note(match (summary.files, summary.replaced) {
        (0, false) => format!("nothing new to export to {}", args.to),
        (_, false) => format!("exported {records} to {} in {files} ({})", args.to, size(summary.bytes)),
        (_, true) => format!("replaced the table at {} with {records} in {files} ({})", args.to, size(summary.bytes)),
    });
    Ok(())
}

impl Args {
    pub fn is_memory_tight(&self) -> bool {
        self.memory < TIGHT_MEMORY_BYTES as u64
    }

    fn options(&self) -> Result<Options> {
        let values = match self.values {
            ValueForm::Auto => Values::Auto,
            ValueForm::Json => Values::Json,
            ValueForm::Raw if self.schema.is_none() && !self.add_columns => Values::Raw,
            ValueForm::Raw => bail!(BadUsage("--values raw has no columns for --schema or --add-columns".into())),
        };
        let pins = self.schema.as_deref().map(|path| {
            read_pins(path).map_err(|error| BadUsage(format!("cannot use --schema {}: {error}", path.display())))
        });
        if let Some(folder) = self.temp_dir.as_ref().filter(|folder| !folder.is_dir()) {
            bail!(BadUsage(format!("--temp-dir {} is not a folder", folder.display())));
        }
        Ok(Options {
            partition: self.partition,
            from: self.from,
            until: self.until,
            values,
            pins: pins.transpose()?.unwrap_or_default(),
            add_columns: self.add_columns,
            latest_per_key: self.latest_per_key,
            allow_gaps: self.allow_gaps,
            memory_bytes: self.memory as usize,
            cores: std::thread::available_parallelism()?.get(),
            temp_dir: self.temp_dir.clone().unwrap_or_else(std::env::temp_dir),
        })
    }
}

/// On S3 the credentials may reach no higher than the destination, so only directories are looked at.
fn export_around(to: &Location) -> Option<PathBuf> {
    let Location::Directory(path) = to else { return None };
    let path = std::path::absolute(path).ok()?;
    let nearest = path.ancestors().find_map(|folder| folder.canonicalize().ok())?;
    let mut above = nearest.ancestors().skip(usize::from(path.exists()));
    above.find(|folder| folder.join(LEDGERS).is_dir()).map(Path::to_owned)
}

fn read_pins(path: &Path) -> Result<Pins> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(MAX_SCHEMA_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_SCHEMA_BYTES, "it is larger than {}", size(MAX_SCHEMA_BYTES));
    Ok(text.parse()?)
}

fn warnings(summary: &Summary, args: &Args) -> Vec<String> {
    let mut warnings = Vec::new();
    if !summary.gaps.is_empty() {
        warnings
            .push(format!("retention or a trim removed records that this export may lack: {}", Gaps(&summary.gaps)));
    }
    if !summary.rest.is_empty() {
        let shown = summary.rest.iter().take(SHOWN_FIELDS).map(|one| format!("{:?} ({})", one.field, one.values));
        let more = (summary.rest.len() > SHOWN_FIELDS).then(|| "and more".to_owned());
        let advice = if summary.columns >= MAX_COLUMNS as u64 {
            format!("; a table has at most {MAX_COLUMNS} columns")
        } else if !summary.kept_columns {
            String::new()
        } else {
            "; the first run chose the columns. --add-columns adds new fields; another type needs a new --to".into()
        };
        let fields = shown.chain(more).collect::<Vec<_>>().join(", ");
        warnings.push(format!("values that fit no column are in _rest: {fields}{advice}"));
    }
    if args.values == ValueForm::Json && summary.raw_records > 0 {
        warnings.push(format!("{} could not be taken apart as JSON; see _value", count(summary.raw_records, "value")));
    }
    if summary.keyless_records > 0 {
        warnings.push(format!("left out {} with no key", count(summary.keyless_records, "record")));
    }
    warnings
}

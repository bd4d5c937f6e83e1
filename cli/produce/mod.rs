//! `siltlog produce`. However it ends, it says exactly which lines were stored.

mod chunks;
mod lines;
mod parse;

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use siltlog_admin::check_topic_name;
use siltlog_store::Access;
use siltlog_writer::{AppendError, Receipt, Writer, WriterOptions};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::chunks::{Chunk, Packer, Position, Span};
use crate::store::{MEMORY_BYTES, PATIENCE, StoreArgs, admin, choose_partitions, find_topic};
use crate::terminal::{self, BadUsage, count};
use crate::values::key_value;

/// Store lines as records, creating the topic and the store if need be
#[derive(clap::Args)]
#[command(
    after_help = "Keys go to the partition that the Java client would choose. A bad line stops the command; the \
lines before it are stored.

Examples:
  siltlog produce flights flights.jsonl --key-field tailnum --timestamp-field time_hour
  echo 'c-7:paid' | siltlog produce orders -K : -H source=shell
  siltlog consume orders --format json | siltlog produce orders-copy --format json"
)]
pub struct Args {
    topic: String,
    /// Read in order; none, or -, is stdin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,
    /// The key is what comes before the first SEP in each line; \t is a tab
    #[arg(short = 'K', long, value_name = "SEP", value_parser = separator, allow_hyphen_values = true, conflicts_with = "key_field")]
    key_separator: Option<String>,
    /// Read each line as JSON and take the key from this field; dots lead into nested objects
    #[arg(long, value_name = "FIELD")]
    key_field: Option<String>,
    /// Read each line as JSON and take the timestamp from this field: ISO 8601, or a count since 1970
    #[arg(long, value_name = "FIELD")]
    timestamp_field: Option<String>,
    /// The unit of timestamps that are counts [default: told by their size; ms with --format json]
    #[arg(long, value_enum, value_name = "UNIT")]
    timestamp_unit: Option<Unit>,
    /// A header for every record; may be repeated
    #[arg(short = 'H', long, value_name = "KEY=VALUE", value_parser = key_value)]
    header: Vec<(String, String)>,
    /// Put every record in this partition
    #[arg(short, long, value_name = "N")]
    partition: Option<u32>,
    /// With --format json: place records by key, whatever partition they name
    #[arg(long, conflicts_with = "partition")]
    repartition: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// Each line is a value
    Lines,
    /// Each line is a record, as `consume --format json` prints it
    Json,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Unit {
    S,
    Ms,
    Us,
    Ns,
}

enum Input {
    Stdin,
    File(PathBuf),
}

/// What became of the input.
#[derive(Default)]
struct Ledger {
    /// Every line up to here is stored.
    stored: Option<Span>,
    /// Lines after those, up to here, may be stored. No later line is.
    doubtful: Option<Position>,
    failure: Option<AppendError>,
}

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    args.check()?;
    let mut inputs: Vec<Input> = args
        .files
        .iter()
        .map(|path| if path.as_os_str() == "-" { Input::Stdin } else { Input::File(path.clone()) })
        .collect();
    if inputs.is_empty() {
        inputs.push(Input::Stdin);
    }
    let sizes: Vec<Option<u64>> =
        inputs.iter().map(Input::check).collect::<Result<_>>().context("nothing was stored")?;
    let manifest = store.manifest(Access::Create).await?;
    let mut state = manifest.snapshot();
    if state.topic_named(&args.topic).is_none() {
        ensure!(
            args.partition.unwrap_or(0) == 0,
            "there is no topic {:?}; give it partitions with `siltlog topic create`",
            args.topic
        );
        state = admin(&manifest).ensure(&args.topic).await?;
        terminal::note(format_args!("created topic {}", args.topic));
    }
    let topic = find_topic(&state, &args.topic)?.clone();
    choose_partitions(&topic, args.partition)?;

    let progress = match sizes.into_iter().sum() {
        Some(total) => terminal::progress(Some(total), "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left"),
        None if std::io::stdin().is_terminal() => indicatif::ProgressBar::hidden(),
        None => terminal::progress(None, "{bytes}, {bytes_per_sec}"),
    };
    let name = topic.name.clone();
    let (out, chunks) = mpsc::channel(1);
    let packer = Packer { args, topic, host: manifest.host().clone(), progress: progress.clone(), out };
    let signalled = terminal::stop_signal()?;
    let packing = std::thread::spawn(|| packer.run(inputs));

    let flush_interval = Duration::from_millis(if manifest.store().is_directory() { 10 } else { 100 });
    let writer = Writer::start(manifest.clone(), WriterOptions::new(flush_interval, MEMORY_BYTES / 4));
    // The writer's budget bounds how many receipts are open.
    let (receipts, unsettled) = mpsc::unbounded_channel();
    let (failed, impatient) = (CancellationToken::new(), CancellationToken::new());
    let packed = async {
        send(&writer, chunks, receipts).await?;
        packing.join().map_err(|_| anyhow!("reading the input crashed"))
    };
    let interrupted = async {
        signalled.await;
        progress.suspend(|| terminal::note("waiting for the commits in flight; interrupt again to stop at once"));
        let (again, impatient) = (terminal::stop_signal()?, impatient.clone());
        tokio::spawn(async move {
            again.await;
            impatient.cancel();
        });
        Err(anyhow!("interrupted"))
    };
    let sending = async {
        tokio::select! {
            sent = packed => sent,
            () = failed.cancelled() => Ok(()),
            stopped = interrupted => stopped,
        }
    };
    let (sent, ledger) = tokio::join!(sending, settle(unsettled, &failed, &impatient));
    progress.finish_and_clear();
    manifest.close().await;
    if let Some(error) = ledger.failure.clone().map(anyhow::Error::from).or(sent.err()) {
        bail!("{}\n{ledger}", terminal::explain(&error));
    }
    terminal::note(format_args!(
        "stored {} in {name}",
        count(ledger.stored.map_or(0, |span| span.record_count), "record")
    ));
    Ok(())
}

async fn send(
    writer: &Writer,
    mut chunks: mpsc::Receiver<Result<Chunk>>,
    receipts: mpsc::UnboundedSender<(Span, Receipt)>,
) -> Result<()> {
    let mut stream = writer.stream();
    while let Some(Chunk { batches, span }) = chunks.recv().await.transpose()? {
        let memory = writer.budget().take(batches.iter().map(|one| one.batch.len() + 1024).sum()).await;
        let _ = receipts.send((span, stream.append(batches, memory).await));
    }
    Ok(())
}

async fn settle(
    mut receipts: mpsc::UnboundedReceiver<(Span, Receipt)>,
    failed: &CancellationToken,
    impatient: &CancellationToken,
) -> Ledger {
    let mut ledger = Ledger::default();
    let mut deadline = Instant::now();
    while let Some((span, receipt)) = receipts.recv().await {
        if ledger.failure.is_none() {
            deadline = Instant::now() + PATIENCE;
        }
        let outcomes = receipt.outcomes(tokio::time::timeout_at(deadline, impatient.cancelled())).await;
        ledger.failure = ledger.failure.or_else(|| outcomes.iter().find_map(|outcome| outcome.clone().err()));
        if ledger.failure.is_none() {
            let earlier = ledger.stored.map_or(0, |stored| stored.record_count);
            ledger.stored = Some(Span { record_count: earlier + span.record_count, ..span });
            continue;
        }
        failed.cancel();
        if outcomes.iter().any(|outcome| matches!(outcome, Ok(_) | Err(AppendError::OutcomeUnknown(_)))) {
            ledger.doubtful = Some(span.last);
        }
    }
    ledger
}

impl std::fmt::Display for Ledger {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.stored {
            Some(Span { record_count, last }) => write!(
                out,
                "stored: {}, which is everything up to and including {last}",
                count(record_count, "record")
            )?,
            None => write!(out, "stored: 0 records")?,
        }
        if let Some(last) = &self.doubtful {
            write!(out, "\nperhaps stored, in whole or in part: what follows, up to and including {last}")?;
        }
        let is_all = self.stored.is_none() && self.doubtful.is_none();
        write!(out, "\nnot stored: {}", if is_all { "all of the input" } else { "everything after that" })
    }
}

impl Args {
    fn check(&self) -> Result<()> {
        let is_json = self.format == Format::Json;
        let fault = if is_json
            && (self.key_separator.is_some() || self.key_field.is_some() || self.timestamp_field.is_some())
        {
            "-K, --key-field and --timestamp-field are for --format lines; with --format json each record has its own"
        } else if !is_json && self.repartition {
            "--repartition needs --format json"
        } else if !is_json && self.timestamp_unit.is_some() && self.timestamp_field.is_none() {
            "--timestamp-unit needs --timestamp-field"
        } else {
            return Ok(check_topic_name(&self.topic)?);
        };
        bail!(BadUsage(fault.into()))
    }
}

impl Input {
    fn name(&self) -> String {
        match self {
            Self::Stdin => "stdin".into(),
            Self::File(path) => path.display().to_string(),
        }
    }

    /// Finds a misspelt name before anything is stored. Returns the size, if it has one.
    fn check(&self) -> Result<Option<u64>> {
        let Self::File(path) = self else { return Ok(None) };
        let found = path.metadata().with_context(|| format!("cannot read {}", self.name()))?;
        ensure!(!found.is_dir(), "{} is a directory; name the files in it", self.name());
        // A pipe is not opened here, since closing it again would end its writer.
        found.is_file().then(|| self.open().map(|_| found.len())).transpose()
    }

    fn open(&self) -> Result<Box<dyn Read>> {
        Ok(match self {
            Self::Stdin => Box::new(std::io::stdin()),
            Self::File(path) => Box::new(File::open(path).with_context(|| format!("cannot read {}", self.name()))?),
        })
    }
}

fn separator(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Err("it must not be empty") } else { Ok(text.replace("\\t", "\t")) }
}

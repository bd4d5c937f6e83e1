//! `siltlog consume`: prints a range of a topic's records, and can follow it.

use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use siltlog_metadata::Offset;
use siltlog_reader::{Fetched, OffsetSpec, ReadAhead, ReadError, Reader, RecordSink, RoundOutcome, TrimmedPartition};
use siltlog_records::follow::{Selection, StartWarning, TopicFollower};
use siltlog_records::{parse, record};
use siltlog_segment::Record;
use siltlog_store::{Access, Backoff};
use tokio::time::Instant;

use crate::store::{COMMAND_TIMEOUT, MEMORY_BYTES, StoreArgs, choose_partitions, find_topic};
use crate::{terminal, transaction, values};

/// Print a topic's committed records, one to a line, each partition in order
#[derive(clap::Args)]
#[command(
    after_help = "A TIME is RFC 3339, a date (UTC), or a span back from now. A range of times selects exactly the \
records whose timestamps lie in it.

Examples:
  siltlog consume orders --from -2h --format json
  siltlog consume orders -p 3 --last 10 --follow"
)]
pub struct Args {
    topic: String,
    /// Only this partition
    #[arg(short, long, value_name = "N", value_parser = parse::whole_number::<u32>)]
    partition: Option<u32>,
    /// Where to begin, inclusive
    #[arg(long, value_name = "start|end|OFFSET|TIME", default_value = "start", allow_hyphen_values = true, value_parser = values::place)]
    from: OffsetSpec,
    /// Where to stop, exclusive
    #[arg(long, value_name = "OFFSET|TIME", allow_hyphen_values = true, value_parser = values::place)]
    until: Option<OffsetSpec>,
    /// Begin this many records before the end of each partition
    #[arg(long, value_name = "N", conflicts_with = "from", value_parser = parse::whole_number::<u64>)]
    last: Option<u64>,
    /// Stop after this many records in all
    #[arg(short = 'n', long, value_name = "N", value_parser = parse::whole_number::<u64>)]
    count: Option<u64>,
    /// At the end, wait for more
    #[arg(short, long)]
    follow: bool,
    #[arg(long, value_enum, default_value_t = Format::Value)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The value's bytes alone
    Value,
    /// The whole record
    Json,
}

/// Writes records to stdout.
struct Printer {
    out: BufWriter<Stdout>,
    topic: String,
    format: Format,
    records_left: u64,
    /// The error from the last write, which ends the command.
    failure: Option<io::Error>,
}

const FETCH_BYTES: usize = 16 << 20;
/// How long one fetch waits for records, and so how often `--follow` checks for new partitions and for the time in
/// `--until`.
const FOLLOW_WAIT: Duration = Duration::from_secs(1);

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let manifest = store.manifest(Access::Read).await?;
    let reader = Reader::new(manifest.clone(), MEMORY_BYTES, None);
    let (state, now_ms) = (manifest.snapshot(), manifest.host().now_ms());
    let topic = find_topic(&state, &args.topic)?;
    let chosen = choose_partitions(topic, args.partition)?;
    let Args { partition, from, until, last, follow, .. } = args;
    let selection = Selection { partition, from, last_records: last, until, follows: follow };
    let mut follower = TopicFollower::start(&reader, &state, topic, selection, now_ms, warn_of_start).await?;
    if !follower.is_following() {
        transaction::warn_if_open(&state, topic.partitions().filter(|(index, _)| chosen.contains(index)), until);
    }

    // Records that scroll past on a terminal already show progress, so they get no bar.
    let progress = if args.follow || args.count.is_some() || io::stdout().is_terminal() {
        ProgressBar::hidden()
    } else {
        terminal::progress(Some(follower.offsets_left()), "{wide_bar} {human_pos}/{human_len} offsets, {eta} left")
    };
    let mut printer = Printer {
        out: BufWriter::with_capacity(256 << 10, io::stdout()),
        topic: args.topic.clone(),
        format: args.format,
        records_left: args.count.unwrap_or(u64::MAX),
        failure: None,
    };
    let (mut read_ahead, mut outage) = (ReadAhead::default(), None::<(Instant, Backoff)>);
    loop {
        if follower.is_following() {
            let is_over = follower.has_reached_until(manifest.host().now_ms());
            let state = if is_over { manifest.sync().await? } else { manifest.snapshot() };
            let topic = state.topic(topic.id).with_context(|| format!("topic {} has been deleted", args.topic))?;
            if is_over {
                follower.stop_following(topic);
            }
        }
        // The fetch is sized by the records that are still wanted, so that asking for a few reads only one block.
        let fetch = follower.next_fetch(printer.records_left.saturating_mul(1 << 10).min(FETCH_BYTES as u64) as usize);
        if fetch.partitions.is_empty() || printer.is_full() {
            return Ok(());
        }
        let Fetched { partitions, memory: _blocks, .. } = tokio::select! {
            biased;
            error = manifest.failed() => return Err(error.into()),
            fetched = reader.fetch(&fetch, &mut read_ahead, tokio::time::sleep(FOLLOW_WAIT)) => fetched,
        };
        let RoundOutcome { sink, failure, .. } = follower.read(&fetch, partitions, printer).await;
        printer = sink;
        printer.failure.take().map_or_else(|| printer.out.flush(), Err)?;
        progress.set_position(progress.length().unwrap_or(0).saturating_sub(follower.offsets_left()));
        let Some((partition, error)) = failure.filter(|_| !printer.is_full()) else {
            outage = None;
            continue;
        };
        let (since, backoff) = outage.get_or_insert_with(|| (Instant::now(), Backoff::default()));
        if !matches!(error, ReadError::Unavailable(_)) || (!args.follow && since.elapsed() > COMMAND_TIMEOUT) {
            let offset = follower.next_offset(partition).expect("only the selected partitions are read");
            return Err(error)
                .with_context(|| format!("cannot read partition {partition} of {} at offset {offset}", args.topic));
        }
        backoff.pause(manifest.host()).await;
    }
}

fn warn_of_start(warning: StartWarning) {
    terminal::note(match warning {
        StartWarning::Removed(TrimmedPartition { partition, start_offset, .. }) => {
            format!("warning: partition {partition} now starts at offset {start_offset}")
        }
        StartWarning::PastEnd { partition, offset, end_offset } => {
            format!("warning: offset {offset} is past the end of partition {partition}, {end_offset}")
        }
    });
}

impl RecordSink for Printer {
    fn take(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let printed = match self.format {
            Format::Value => self.out.write_all(record.value.unwrap_or_default()),
            Format::Json => record::write(&mut self.out, &self.topic, partition, offset, record),
        };
        self.failure = printed.and_then(|()| self.out.write_all(b"\n")).err();
        self.records_left -= 1;
    }

    fn is_full(&self) -> bool {
        self.records_left == 0 || self.failure.is_some()
    }
}

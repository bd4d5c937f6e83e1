//! `siltlog consume`: prints a range of a topic's records, and can follow it.

use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use siltlog_metadata::Offset;
use siltlog_reader::{Fetched, OffsetSpec, ReadAhead, ReadError, Reader, RecordSink, RoundOutcome, TrimmedPartition};
use siltlog_records::decode::{DecodeError, Decoder, Part, ReadablePair, SchemaCatalog};
use siltlog_records::follow::{Selection, StartWarning, TopicFollower};
use siltlog_records::{Filter, RecordSelector, parse, record};
use siltlog_segment::Record;
use siltlog_store::{Access, Backoff};
use tokio::time::Instant;

use crate::schema_source::RegistryArg;
use crate::store::{COMMAND_TIMEOUT, MEMORY_BYTES, StoreArgs, choose_partitions, find_topic};
use crate::terminal::BadUsage;
use crate::{terminal, transaction, values};

/// Print a topic's committed records, one to a line, each partition in order
#[derive(clap::Args)]
#[command(
    after_help = "A TIME is RFC 3339, a date (UTC), or a span back from now. A range of times selects exactly the \
records whose timestamps lie in it.

Examples:
  siltlog consume orders --from -2h --format json
  siltlog consume orders -p 3 --last 10 --follow
  siltlog consume orders --key customer-42 --format json
  siltlog consume payments --decode"
)]
pub struct Args {
    topic: String,
    /// Only this partition
    #[arg(short, long, value_name = "N", value_parser = parse::whole_number::<u32>)]
    partition: Option<u32>,
    /// Only records with this key. A key that has a schema is also found by its JSON, such as '{"id":42}'
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    key: Option<String>,
    /// Let a --key such as 'ff 00 41' also match those bytes in a binary key
    #[arg(long, requires = "key")]
    hex: bool,
    /// Where to begin, inclusive
    #[arg(long, value_name = "start|end|OFFSET|TIME", default_value = "start", allow_hyphen_values = true, value_parser = values::place)]
    from: OffsetSpec,
    /// Where to stop, exclusive
    #[arg(long, value_name = "OFFSET|TIME", allow_hyphen_values = true, value_parser = values::place)]
    until: Option<OffsetSpec>,
    /// Begin this many records before the end of each partition. With --key, only records with that key count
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
    /// Print keys and values that have a schema as JSON: Avro, Protobuf, JSON Schema and Kafka Connect's JSON
    #[arg(long)]
    decode: bool,
    #[command(flatten)]
    registry: RegistryArg,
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
    /// Chooses the records that have the key of `--key`.
    selector: Option<RecordSelector>,
    records_left: u64,
    /// The error from the last write or from the registry, which ends the command.
    failure: Option<io::Error>,
    decoder: Option<Decoder>,
    /// How many values name a schema, and have been printed as they are stored.
    undecoded_count: u64,
}

const FETCH_BYTES: usize = 16 << 20;
/// How long one fetch waits for records, and so how often `--follow` checks for new partitions and for the time in
/// `--until`.
const FOLLOW_WAIT: Duration = Duration::from_secs(1);

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let other_registry = args.registry.catalog()?;
    ensure!(
        args.decode || args.key.is_some() || !args.registry.is_flag(),
        BadUsage("--registry has no effect without --decode or --key".into())
    );
    let manifest = store.manifest(Access::Read).await?;
    let reader = Reader::new(manifest.clone(), MEMORY_BYTES, None);
    let (state, now_ms) = (manifest.snapshot(), manifest.host().now_ms());
    let topic = find_topic(&state, &args.topic)?;
    let chosen = choose_partitions(topic, args.partition)?;
    let Args { partition, from, until, last, follow, .. } = args;
    let selection = Selection { partition, from, last_records: last, until, follows: follow };
    let catalog = other_registry.unwrap_or_else(|| {
        let manifest = manifest.clone();
        SchemaCatalog::of_state(move || manifest.snapshot())
    });
    let filter = args.key.map(|key| Filter::new(Some(key), None, args.hex));
    let selector = filter.map(|filter| RecordSelector::new(filter, catalog.clone(), false));
    let key = selector.as_ref().and_then(RecordSelector::key_lookup).cloned();
    let mut follower =
        TopicFollower::start(&reader, &state, topic, selection, selector.as_ref(), now_ms, warn_of_start).await?;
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
        decoder: args.decode.then(|| Decoder::new(catalog.clone())),
        selector,
        undecoded_count: 0,
    };
    let (mut read_ahead, mut outage) = (ReadAhead::default(), None::<(Instant, Backoff)>);
    loop {
        // Keys that could not be decoded have been passed over, so the output may lack records.
        if let Some(why) = catalog.failure() {
            bail!("cannot read schemas from the registry: {why}");
        }
        if follower.is_following() {
            let is_over = follower.has_reached_until(manifest.host().now_ms());
            let state = if is_over { manifest.sync().await? } else { manifest.snapshot() };
            let topic = state.topic(topic.id).with_context(|| format!("topic {} has been deleted", args.topic))?;
            if is_over {
                follower.stop_following(topic);
            }
        }
        // The fetch is sized by the records that are still wanted, so that asking for a few reads only one block.
        let wanted_bytes = if key.is_some() { u64::MAX } else { printer.records_left.saturating_mul(1 << 10) };
        let fetch = follower.next_fetch(wanted_bytes.min(FETCH_BYTES as u64) as usize);
        if fetch.partitions.is_empty() || printer.is_full() {
            if printer.undecoded_count > 1 {
                terminal::note(format_args!("warning: {} values could not be decoded", printer.undecoded_count));
            }
            return Ok(());
        }
        let RoundOutcome { sink, failure, .. } = match key.as_ref().filter(|_| follower.is_in_sealed_history()) {
            Some(key) => follower.read_by_key(key, printer).await,
            None => {
                let Fetched { partitions, memory: _blocks, .. } = tokio::select! {
                    biased;
                    error = manifest.failed() => return Err(error.into()),
                    fetched = reader.fetch(&fetch, &mut read_ahead, tokio::time::sleep(FOLLOW_WAIT)) => fetched,
                };
                follower.read(&fetch, partitions, printer).await
            }
        };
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

impl Printer {
    /// Decodes what will be printed. A value that cannot be decoded is printed as it is stored, and the first is named.
    fn decode(&mut self, partition: u32, offset: Offset, record: &Record<'_>) -> io::Result<ReadablePair> {
        let decoded = match (&mut self.decoder, self.format) {
            (None, _) => return Ok(ReadablePair::default()),
            (Some(decoder), Format::Value) => ReadablePair { key: None, value: decoder.readable(Part::Value, record) },
            (Some(decoder), Format::Json) => decoder.readable_pair(record),
        };
        match (&decoded.key, &decoded.value) {
            (Some(Err(DecodeError::Unavailable(why))), _) | (_, Some(Err(DecodeError::Unavailable(why)))) => {
                return Err(io::Error::other(format!("cannot read schemas from the registry: {why}")));
            }
            (_, Some(Err(error))) => {
                self.undecoded_count += 1;
                if self.undecoded_count == 1 {
                    let place = format!("offset {offset} of partition {partition}");
                    terminal::note(format_args!(
                        "warning: the value at {place} is printed as it is stored, since {error}"
                    ));
                }
            }
            _ => {}
        }
        Ok(decoded)
    }
}

impl RecordSink for Printer {
    fn take(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        if self.selector.as_mut().is_some_and(|selector| selector.select(record).is_none()) {
            return;
        }
        let printed = self.decode(partition, offset, record).and_then(|decoded| match (self.format, decoded.json()) {
            (Format::Value, [_, json]) => {
                self.out.write_all(json.map(str::as_bytes).or(record.value).unwrap_or_default())
            }
            (Format::Json, json) => record::write_decoded(&mut self.out, &self.topic, partition, offset, record, json),
        });
        self.failure = printed.and_then(|()| self.out.write_all(b"\n")).err();
        self.records_left -= 1;
    }

    fn is_full(&self) -> bool {
        self.records_left == 0 || self.failure.is_some()
    }
}

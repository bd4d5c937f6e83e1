use std::collections::VecDeque;
use std::io::{BufWriter, IsTerminal, Write};
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use siltlog_admin::record;
use siltlog_manifest::state::{Partition, TopicRef};
use siltlog_reader::{Fetch, Isolation, Part, Place, ReadAhead, ReadError, Reader, Want};
use siltlog_segment::Record;
use siltlog_store::{Access, Backoff};
use tokio::time::Instant;

use crate::store::{MEMORY_BYTES, PATIENCE, StoreArgs, choose_partitions, find_topic};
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
    #[arg(short, long, value_name = "N")]
    partition: Option<u32>,
    /// Where to begin, inclusive
    #[arg(long, value_name = "start|end|OFFSET|TIME", default_value = "start", allow_hyphen_values = true, value_parser = values::place)]
    from: Place,
    /// Where to stop, exclusive
    #[arg(long, value_name = "OFFSET|TIME", allow_hyphen_values = true, value_parser = values::place)]
    until: Option<Place>,
    /// Begin this many records before the end of each partition
    #[arg(long, value_name = "N", conflicts_with = "from")]
    last: Option<u64>,
    /// Stop after this many records in all
    #[arg(short = 'n', long, value_name = "N")]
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

struct Cursor {
    partition: u32,
    next_offset: i64,
    /// The offsets to print.
    offsets: Range<i64>,
}

struct Printer<'a, W> {
    out: W,
    args: &'a Args,
    times_ms: Range<i64>,
    records_left: u64,
    progress: ProgressBar,
}

const FETCH_BYTES: usize = 16 << 20;
/// How often a follower looks for new partitions, and at the clock.
const FOLLOW_WAIT: Duration = Duration::from_secs(1);

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let manifest = store.manifest(Access::Read).await?;
    let reader = Reader::new(manifest.clone(), MEMORY_BYTES, None);
    let (state, now_ms) = (manifest.snapshot(), manifest.host().now_ms());
    let topic = find_topic(&state, &args.topic)?;
    let until_ms = args.until.and_then(|until| until.time_ms(now_ms)).unwrap_or(i64::MAX);
    let is_following = || args.follow && manifest.host().now_ms() < until_ms;
    let chosen = choose_partitions(topic, args.partition)?;
    let mut cursors = VecDeque::new();
    for (index, partition) in topic.partitions().filter(|(index, _)| chosen.contains(index)) {
        let from = match args.last {
            Some(last) => reader.offset_of_last_records(partition, last).await?,
            None => reader.offset_of(&state, topic, index, args.from, now_ms).await?,
        };
        if from < partition.start_offset() {
            terminal::note(format_args!(
                "warning: partition {index} now starts at offset {}",
                partition.start_offset()
            ));
        }
        if from > partition.end_offset() {
            terminal::note(format_args!(
                "warning: offset {from} is past the end of partition {index}, {}",
                partition.end_offset()
            ));
        }
        let next_offset = from.clamp(partition.start_offset(), partition.end_offset());
        cursors.push_back(Cursor {
            partition: index,
            next_offset,
            offsets: from..stop_offset(&reader, partition, &args, until_ms, is_following()).await,
        });
    }

    if !is_following() {
        transaction::warn_if_open(&state, topic.partitions().filter(|(index, _)| chosen.contains(index)), args.until);
    }

    // Records on a terminal are their own progress.
    let progress = if args.follow || args.count.is_some() || std::io::stdout().is_terminal() {
        ProgressBar::hidden()
    } else {
        let total = cursors.iter().map(|cursor| (cursor.offsets.end - cursor.next_offset).max(0) as u64).sum();
        terminal::progress(Some(total), "{wide_bar} {human_pos}/{human_len} offsets, {eta} left")
    };
    let out = BufWriter::with_capacity(256 << 10, std::io::stdout().lock());
    let times_ms = args.from.time_ms(now_ms).unwrap_or(i64::MIN)..until_ms;
    let mut printer = Printer { out, args: &args, times_ms, records_left: args.count.unwrap_or(u64::MAX), progress };
    let (mut ahead, mut known_partitions, mut was_following) =
        (ReadAhead::default(), topic.partition_count(), is_following());
    let mut outage: Option<(Instant, Backoff)> = None;
    loop {
        if was_following {
            was_following = is_following();
            let state = if was_following { manifest.snapshot() } else { manifest.sync().await? };
            let topic = state.topic(topic.id).with_context(|| format!("topic {} has been deleted", args.topic))?;
            if args.partition.is_none() && args.until != Some(Place::End) {
                let offsets = if let Some(Place::Offset(until)) = args.until { 0..until } else { 0..i64::MAX };
                let added = known_partitions..topic.partition_count();
                cursors.extend(added.map(|partition| Cursor { partition, next_offset: 0, offsets: offsets.clone() }));
                known_partitions = topic.partition_count();
            }
            for cursor in cursors.iter_mut().filter(|_| !was_following) {
                cursor.offsets.end = topic.partition(cursor.partition).map_or(0, Partition::stable_offset);
            }
        }
        cursors.retain(|cursor| cursor.next_offset < cursor.offsets.end);
        if cursors.is_empty() || printer.records_left == 0 {
            return Ok(());
        }
        // Each partition gets its turn at the front, where an oversized batch is let through.
        cursors.rotate_left(1);
        // For a few records, one block is enough to read.
        let max_bytes = (printer.records_left.saturating_mul(1 << 10)).min(FETCH_BYTES as u64) as usize;
        let want = |cursor: &Cursor| Want {
            topic: TopicRef::Id(topic.id),
            partition: cursor.partition,
            offset: cursor.next_offset,
            max_bytes: (max_bytes / cursors.len()).max(1 << 20),
        };
        let fetch = Fetch {
            wants: cursors.iter().map(want).collect(),
            max_bytes,
            min_bytes: 1,
            isolation: Isolation::Committed,
        };
        let fetched = tokio::select! {
            biased;
            error = manifest.failed() => return Err(error.into()),
            fetched = reader.fetch(&fetch, &mut ahead, tokio::time::sleep(FOLLOW_WAIT)) => fetched,
        };
        let mut failure = None;
        for (cursor, part) in cursors.iter_mut().zip(fetched.parts) {
            match part {
                Ok(part) => printer.print(cursor, part)?,
                Err(error) => failure = Some((error, cursor.partition, cursor.next_offset)),
            }
        }
        printer.out.flush()?;
        let Some((error, partition, offset)) = failure.filter(|_| printer.records_left > 0) else {
            outage = None;
            continue;
        };
        let (since, backoff) = outage.get_or_insert_with(|| (Instant::now(), Backoff::default()));
        if !matches!(error, ReadError::Unavailable(_)) || (!args.follow && since.elapsed() > PATIENCE) {
            return Err(error)
                .with_context(|| format!("cannot read partition {partition} of {} at offset {offset}", args.topic));
        }
        backoff.pause(manifest.host()).await;
    }
}

async fn stop_offset(reader: &Reader, partition: &Partition, args: &Args, until_ms: i64, is_following: bool) -> i64 {
    let end_offset = if is_following { i64::MAX } else { partition.stable_offset() };
    match args.until {
        None => end_offset,
        Some(Place::Start) => partition.start_offset(),
        Some(Place::End) => partition.stable_offset(),
        Some(Place::Offset(offset)) => offset.min(end_offset),
        Some(Place::Time(_) | Place::Ago(_)) if is_following => end_offset,
        // Timestamps are in no order, so the last record before the time may lie after others that are not.
        Some(Place::Time(_) | Place::Ago(_)) => {
            let last = reader.walk_back(partition).next_where(0, |extent| extent.min_timestamp_ms < until_ms).await;
            // If the index cannot be read, the fetches will say so or find it replaced.
            last.map_or(end_offset, |last| last.map_or(0, |extent| extent.offsets.end.min(end_offset)))
        }
    }
}

impl<W: Write> Printer<'_, W> {
    fn print(&mut self, cursor: &mut Cursor, part: Part) -> Result<()> {
        let stopped = part.visit_committed(cursor.next_offset, |offset, record| {
            if self.records_left == 0 {
                return ControlFlow::Break(Ok(()));
            }
            let is_wanted = cursor.offsets.contains(&offset) && self.is_in_time(record);
            if is_wanted && let Err(error) = self.print_record(cursor.partition, offset, record) {
                return ControlFlow::Break(Err(error));
            }
            ControlFlow::Continue(())
        })?;
        if let Some(stopped) = stopped {
            return Ok(stopped?);
        }
        self.progress.inc((part.next_offset - cursor.next_offset) as u64);
        cursor.next_offset = part.next_offset;
        Ok(())
    }

    fn is_in_time(&self, record: &Record<'_>) -> bool {
        // With no --until, even the greatest timestamp there is must pass.
        self.times_ms.contains(&record.timestamp_ms.min(i64::MAX - 1))
    }

    fn print_record(&mut self, partition: u32, offset: i64, record: &Record<'_>) -> std::io::Result<()> {
        match self.args.format {
            Format::Value => self.out.write_all(record.value.unwrap_or_default())?,
            Format::Json => record::write(&mut self.out, &self.args.topic, partition, offset, record)?,
        }
        self.records_left -= 1;
        self.out.write_all(b"\n")
    }
}

//! Reads the input on a thread of its own, and packs its records into batches.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use siltlog_metadata::{Topic, TopicRef};
use siltlog_records::json::Parser;
use siltlog_segment::{HEADER_BYTES, Record};
use siltlog_store::Host;
use siltlog_writer::{Incoming, Packing, check_record};
use tokio::sync::mpsc;

use super::args::Args;
use super::input::{Entry, Input, Opened, Position, check_json};
use super::keys::MissingKey;
use super::parse::{Parsed, parse};
use super::placement::Placement;
use super::resume::{Fingerprint, History, Replay, RunId};
use super::survey::Survey;
use super::{MAX_RECORD_BYTES, max_entry_bytes, retention};
use crate::terminal::{self, BadUsage, count};

/// The records of a run of entries. They are committed together.
pub struct Chunk {
    pub batches: Vec<Incoming>,
    pub span: Span,
}

#[derive(Clone)]
pub struct Span {
    pub record_count: u64,
    pub last: Position,
}

pub struct Packer {
    pub args: Args,
    pub topic: Topic,
    pub host: Host,
    pub progress: ProgressBar,
    /// Chunks in order, then an error if an entry was bad.
    pub out: mpsc::Sender<Result<Chunk>>,
}

#[derive(Default)]
struct Open {
    packing: Packing,
    span: Option<Span>,
    size_bytes: usize,
    has_sent: bool,
    /// The first input's name, and the topic's history if a run is to be resumed. The first record takes them.
    origin: (Option<String>, Option<History>),
    run: Option<(RunId, Placement)>,
    /// How many records the run has in each partition, without those in `packing`.
    record_counts: BTreeMap<u32, u64>,
    /// While there is one, the input has yet to match what is stored, and nothing is sent.
    replay: Option<Replay>,
    /// While there is one, no record has had the key, and nothing is sent.
    missing_key: Option<MissingKey>,
    takes_expired: bool,
    /// The last offset that an export has given for each of its partitions.
    exported_offsets: BTreeMap<u32, i64>,
    warned: BTreeSet<Warning>,
}

/// Each is given once.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Warning {
    Json,
    Key,
    Partition,
    Order,
}

const MAX_CHUNK_BYTES: usize = 4 << 20;
const CANNOT_RESUME: &str = "cannot resume";

impl Packer {
    /// With a `history`, it passes over what an earlier run stored.
    pub fn run(self, survey: Survey, history: Option<History>) {
        let mut open = Open {
            origin: (survey.inputs.first().and_then(|(input, _)| input.lasting_name()), history),
            missing_key: (!survey.has_key).then(MissingKey::default),
            takes_expired: survey.takes_expired,
            ..Open::default()
        };
        let outcome = survey.inputs.into_iter().try_for_each(|(input, opened)| self.pack(input, opened, &mut open));
        let outcome = outcome.and_then(|()| match (&open.replay, &open.missing_key) {
            (Some(replay), _) => Err(replay.mismatch().context(CANNOT_RESUME)),
            (_, Some(missing)) if missing.record_count > 0 => {
                Err(anyhow!(missing.explain(&self.args, "no record has")))
            }
            _ => Ok(()),
        });
        // The entries before a bad one are stored, so that the user can carry on from it.
        if let Err(error) = self.send(&mut open).and(outcome) {
            let _ = self.out.blocking_send(Err(error));
        }
    }

    fn pack(&self, input: Input, opened: Option<Opened>, open: &mut Open) -> Result<()> {
        let opened = opened.map_or_else(|| input.open(&self.args, &self.progress), Ok)?;
        if let Some(warning) = &opened.warning {
            self.note(format_args!("warning: {} {warning}", input.name()));
        }
        let (chunk_bytes, mut parser) = (MAX_CHUNK_BYTES.min(self.args.memory_bytes() / 64), Parser::default());
        // With a format or a field, either any bytes are meant or a line that is not JSON is an error.
        let expects_json =
            opened.is_json_lines() && self.args.format.is_none() && !self.args.wants_key() && !self.args.reads_fields();
        let flow = opened.for_each(max_entry_bytes(self.topic.config.max_batch_bytes), |entry, position| {
            let is_waiting = matches!(entry, Entry::Waiting);
            if let Entry::Exported { partition, offset, .. } = entry {
                self.check_order(partition, offset, position, open);
            }
            if let (Entry::Text(line), true) = (&entry, expects_json)
                && let Err(error) = check_json(&mut parser, line)
                && open.warned.insert(Warning::Json)
            {
                self.note(format_args!("warning: {position}: {error}; it and any like it are stored as they are"));
            }
            if let Some(parsed) = parse(&self.args, &mut parser, entry)? {
                self.add(&parsed, position, open)?;
            }
            if is_waiting || open.size_bytes >= chunk_bytes {
                self.send(open)?;
            }
            Ok(ControlFlow::Continue(()))
        });
        flow.map(drop)
    }

    fn add(&self, parsed: &Parsed<'_>, position: &Position, open: &mut Open) -> Result<()> {
        let now_ms = self.host.now_ms();
        let record = parsed.record(&self.args.header, now_ms);
        self.check_key(parsed, position, open);
        let (_, placement) = match &mut open.run {
            Some(run) => run,
            None => {
                let run = self.begin(&record, open)?;
                let placement =
                    Placement::new(self.topic.partition_count(), self.args.partition, run.first_keyless_turn());
                open.run.insert((run, placement))
            }
        };
        let partition = placement.place(&record, parsed.partition);
        if self.is_stored(partition, &record, position, open).context(CANNOT_RESUME)? {
            return Ok(());
        }
        check_record(&self.topic.config, &record, now_ms)?;
        if parsed.timestamp_ms.is_some() && !open.takes_expired {
            self.check_age(record.timestamp_ms, now_ms, position, open)?;
        }
        let is_elsewhere = parsed.partition.is_some_and(|named| named != partition) && self.args.partition.is_none();
        if is_elsewhere && open.warned.insert(Warning::Partition) {
            self.note(format_args!(
                "warning: {position} names a partition that the topic lacks; it and any like it are placed by key"
            ));
        }
        let largest_bytes = (HEADER_BYTES + record.max_encoded_bytes()).min(self.topic.config.max_batch_bytes);
        ensure!(largest_bytes <= MAX_RECORD_BYTES, "a record has at most {MAX_RECORD_BYTES} bytes");
        open.packing.push(&self.topic.config, partition, &record)?;
        open.size_bytes += record.max_encoded_bytes();
        let record_count = open.span.as_ref().map_or(0, |span| span.record_count) + 1;
        open.span = Some(Span { record_count, last: position.clone() });
        match (&open.replay, &open.missing_key) {
            _ if open.size_bytes <= self.args.memory_bytes() / 4 => Ok(()),
            (Some(replay), _) => Err(replay.mismatch().context(CANNOT_RESUME)),
            (_, Some(missing)) => bail!(missing.explain(&self.args, "no record up to here has")),
            (None, None) => Ok(()),
        }
    }

    /// Takes up the earlier run of the input that begins with `first`, or starts a new one.
    fn begin(&self, first: &Record<'_>, open: &mut Open) -> Result<RunId> {
        let (name, history) = std::mem::take(&mut open.origin);
        let fingerprint = Fingerprint::new(name.as_deref(), first.value.unwrap_or_default());
        let replay = history.map(|history| Replay::begin(history, fingerprint)).transpose().context(CANNOT_RESUME)?;
        if matches!(replay, Some(None)) {
            self.note("no earlier run of this input has stored anything, so all of it will be stored");
        }
        open.replay = replay.flatten();
        let run = open.replay.as_ref().map_or_else(|| fingerprint.draw(&self.topic, &self.host), |replay| replay.run);
        open.replay.take_if(|replay| replay.is_complete());
        Ok(run)
    }

    fn is_stored(&self, partition: u32, record: &Record<'_>, position: &Position, open: &mut Open) -> Result<bool> {
        let Some(replay) = &mut open.replay else { return Ok(false) };
        let is_stored = replay.is_stored(partition, record)?;
        // The replay stays, so that nothing is sent.
        ensure!(
            !replay.is_complete() || replay.unverified_count < replay.skipped_count || self.args.yes,
            "a run that began with the same value stored {}, and the topic has none of them left to compare. If that \
             run read this very input, add --yes to pass over them; otherwise leave out --resume",
            count(replay.skipped_count, "record")
        );
        if let Some(replay) = open.replay.take_if(|replay| replay.is_complete()) {
            open.record_counts.extend(replay.record_counts());
            let skipped = count(replay.skipped_count, "record");
            self.note(format_args!("an earlier run stored {skipped}, the last of them from {position}"));
            if replay.unverified_count > 0 {
                self.note(format_args!(
                    "warning: the topic no longer has {} of those, so a change to them in the input would go unnoticed",
                    replay.unverified_count
                ));
            }
        }
        Ok(is_stored)
    }

    fn check_key(&self, parsed: &Parsed<'_>, position: &Position, open: &mut Open) {
        if !parsed.lacks_key {
            open.missing_key = None;
            return;
        }
        if let Some(missing) = &mut open.missing_key {
            missing.note(&self.args, parsed.value.as_deref().unwrap_or_default());
        }
        if open.warned.insert(Warning::Key) {
            self.note(match &open.missing_key {
                Some(missing) => format!(
                    "warning: {}\nnothing is stored until a record has it; those that lack it then get a null key",
                    missing.explain(&self.args, &format!("{position} lacks"))
                ),
                None => {
                    format!("warning: {position} has no key separator or key field; it and any like it get a null key")
                }
            });
        }
    }

    fn check_age(&self, timestamp_ms: i64, now_ms: i64, position: &Position, open: &mut Open) -> Result<()> {
        if !retention::is_expired(&self.topic, timestamp_ms, now_ms) {
            return Ok(());
        }
        self.note(retention::warning(&self.topic, position, timestamp_ms));
        let answer = self.progress.suspend(|| retention::confirm(self.args.yes));
        open.takes_expired = answer.is_ok();
        match answer {
            // The question's own error says that nothing was changed.
            Err(_) if open.has_sent => bail!(BadUsage("to store it and the rest, add --resume --yes".into())),
            // With nothing stored, the command can simply be repeated with --yes.
            Err(_) => open.span = None,
            Ok(()) => {}
        }
        answer
    }

    /// An export's files are by date, so records whose times were out of order come back in another order.
    fn check_order(&self, partition: u32, offset: i64, position: &Position, open: &mut Open) {
        let goes_back = open.exported_offsets.insert(partition, offset).is_some_and(|last| last >= offset);
        if goes_back && open.warned.insert(Warning::Order) {
            self.note(format_args!(
                "warning: {position} came before rows of an earlier file in its partition; records are stored in the \
                 order of the files, which may change a key's last value"
            ));
        }
    }

    fn send(&self, open: &mut Open) -> Result<()> {
        let is_held = open.replay.is_some() || open.missing_key.is_some();
        let (Some(span), Some((run, _))) = (open.span.take_if(|_| !is_held), &open.run) else { return Ok(()) };
        let batches = std::mem::take(&mut open.packing).finish_with(|partition, record_count| {
            let earlier = open.record_counts.entry(partition).or_default();
            Some(run.sequence(std::mem::replace(earlier, *earlier + record_count as u64)))
        });
        let topic = TopicRef::Id(self.topic.id);
        let batches = batches.map(|(partition, batch)| Incoming { topic: topic.clone(), partition, batch });
        let chunk = Chunk { batches: batches.collect(), span };
        (open.size_bytes, open.has_sent) = (0, true);
        self.out.blocking_send(Ok(chunk)).ok().context("the command has stopped")
    }

    fn note(&self, line: impl Display) {
        self.progress.suspend(|| terminal::note(line));
    }
}

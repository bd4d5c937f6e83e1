//! Reads the input on a thread of its own, and packs its records into batches.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::ControlFlow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::ProgressBar;
use siltlog_metadata::{Offset, Topic, TopicRef};
use siltlog_records::decode::Part;
use siltlog_records::json::Parser;
use siltlog_segment::{HEADER_BYTES, Record};
use siltlog_store::Host;
use siltlog_writer::{BatchPacker, IncomingBatch, check_record};
use tokio::sync::mpsc;

use super::args::Args;
use super::input::{Input, InputEntry, InputPosition, OpenedInput, check_json};
use super::keys::MissingKey;
use super::parse::{ParsedRecord, parse};
use super::placement::Placement;
use super::preflight::Preflight;
use super::resume::{Fingerprint, Replay, RunHistory, RunId};
use super::subject::{SchemaPrecheck, SubjectEncoder};
use super::{MAX_RECORD_BYTES, max_entry_bytes, retention};
use crate::terminal::{self, BadUsage, count};

/// The records of consecutive entries, which are committed together.
pub struct Chunk {
    pub batches: Vec<IncomingBatch>,
    pub span: InputSpan,
}

/// How many records some consecutive entries made, and where the last of those entries is.
#[derive(Clone)]
pub struct InputSpan {
    pub record_count: u64,
    pub last: InputPosition,
}

/// Turns the inputs into chunks for the writer.
pub struct Packer {
    pub args: Args,
    pub topic: Topic,
    /// It is set if the topic validates schemas.
    pub precheck: Option<SchemaPrecheck>,
    pub host: Host,
    pub progress: ProgressBar,
    /// Receives the chunks in order, followed by an error if an entry was bad.
    pub out: mpsc::Sender<Result<Chunk>>,
}

/// The chunk that is being filled, and everything else that changes as the packer goes through the input.
#[derive(Default)]
struct PackerState {
    packing: BatchPacker,
    span: Option<InputSpan>,
    size_bytes: usize,
    has_sent: bool,
    /// The first input's name, and the topic's history if a run is to be resumed. They are used up when the first
    /// record arrives, to choose the run's id.
    run_inputs: (Option<String>, Option<RunHistory>),
    run: Option<(RunId, Placement)>,
    /// How many records the run has in each partition, without those in `packing`.
    record_counts: BTreeMap<u32, u64>,
    /// Set while the input has yet to match all that the earlier run stored. Nothing is sent meanwhile.
    replay: Option<Replay>,
    /// Set while no record has had the key. Nothing is sent meanwhile.
    missing_key: Option<MissingKey>,
    accepts_expired: bool,
    /// The last offset that an export has given for each of its partitions.
    exported_offsets: BTreeMap<u32, Offset>,
    warned: BTreeSet<Warning>,
}

/// The kinds of warning, each of which is printed only once.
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
    /// Packs all the inputs, and blocks until it has. With a `history`, it skips what an earlier run stored.
    pub fn run(self, preflight: Preflight, history: Option<RunHistory>, mut encoder: Option<SubjectEncoder>) {
        let mut state = PackerState {
            run_inputs: (preflight.inputs.first().and_then(|(input, _)| input.canonical_name()), history),
            missing_key: (!preflight.has_key).then(MissingKey::default),
            accepts_expired: preflight.accepts_expired,
            ..PackerState::default()
        };
        let outcome = preflight
            .inputs
            .into_iter()
            .try_for_each(|(input, opened)| self.pack(input, opened, &mut encoder, &mut state));
        let outcome = outcome.and_then(|()| match (&state.replay, &state.missing_key) {
            (Some(replay), _) => Err(replay.mismatch().context(CANNOT_RESUME)),
            (_, Some(missing)) if missing.record_count > 0 => {
                Err(anyhow!(missing.explain(&self.args, "no record has")))
            }
            _ => Ok(()),
        });
        // The entries before a bad one are stored, so that the user can carry on from it.
        if let Err(error) = self.send(&mut state).and(outcome) {
            let _ = self.out.blocking_send(Err(error));
        }
    }

    fn pack(
        &self,
        input: Input,
        opened: Option<OpenedInput>,
        encoder: &mut Option<SubjectEncoder>,
        state: &mut PackerState,
    ) -> Result<()> {
        let opened = opened.map_or_else(|| input.open(&self.args, &self.progress), Ok)?;
        if let Some(warning) = &opened.warning {
            self.note(format_args!("warning: {} {warning}", input.name()));
        }
        let (chunk_bytes, mut parser) = (MAX_CHUNK_BYTES.min(self.args.memory_bytes() / 64), Parser::default());
        // No warning is needed if a flag says how to read the lines: then either any bytes are intended, or a line that
        // is not JSON is an error.
        let has_flags = self.args.format.is_some() || self.args.wants_key() || self.args.reads_fields();
        let expects_json = opened.is_json_lines() && !has_flags && encoder.is_none();
        let flow = opened.for_each(max_entry_bytes(self.topic.config.max_batch_bytes), |entry, position| {
            let is_waiting = matches!(entry, InputEntry::Waiting);
            if let InputEntry::Exported { partition, offset, .. } = entry {
                self.check_order(partition, offset, position, state);
            }
            if let (InputEntry::Text(line), true) = (&entry, expects_json)
                && let Err(error) = check_json(&mut parser, line)
                && state.warned.insert(Warning::Json)
            {
                self.note(format_args!("warning: {position}: {error}; it and any like it are stored as they are"));
            }
            if let Some(parsed) = parse(&self.args, &mut parser, entry)? {
                let now_ms = self.host.now_ms();
                let mut record = parsed.record(&self.args.header, now_ms);
                if let Some(encoder) = encoder {
                    record.value = encoder.encode(&parsed)?;
                    // This header named the schema of the value's earlier encoding, and would override the new one.
                    record.headers.retain(|header| header.key != Part::Value.header_name());
                }
                self.add(&parsed, record, now_ms, position, state)?;
            }
            if is_waiting || state.size_bytes >= chunk_bytes {
                self.send(state)?;
            }
            Ok(ControlFlow::Continue(()))
        });
        flow.map(drop)
    }

    /// Checks one record and adds it to the open chunk, unless an earlier run has stored it.
    fn add(
        &self,
        parsed: &ParsedRecord<'_>,
        record: Record<'_>,
        now_ms: i64,
        position: &InputPosition,
        state: &mut PackerState,
    ) -> Result<()> {
        self.check_key(parsed, position, state);
        let (_, placement) = match &mut state.run {
            Some(run) => run,
            None => {
                let run = self.begin(parsed, state)?;
                let placement =
                    Placement::new(self.topic.partition_count(), self.args.partition, run.first_keyless_partition());
                state.run.insert((run, placement))
            }
        };
        let partition = placement.place(&record, parsed.partition);
        if self.is_stored(partition, &record, position, state).context(CANNOT_RESUME)? {
            return Ok(());
        }
        check_record(&self.topic.config, &record, now_ms)?;
        self.precheck.as_ref().map_or(Ok(()), |precheck| precheck.check(&record))?;
        if parsed.timestamp_ms.is_some() && !state.accepts_expired {
            self.check_age(record.timestamp_ms, now_ms, position, state)?;
        }
        let is_elsewhere = parsed.partition.is_some_and(|named| named != partition) && self.args.partition.is_none();
        if is_elsewhere && state.warned.insert(Warning::Partition) {
            self.note(format_args!(
                "warning: {position} names a partition that the topic lacks; it and any like it are placed by key"
            ));
        }
        let largest_bytes = (HEADER_BYTES + record.max_encoded_bytes()).min(self.topic.config.max_batch_bytes);
        ensure!(largest_bytes <= MAX_RECORD_BYTES, "a record has at most {MAX_RECORD_BYTES} bytes");
        state.packing.push(&self.topic.config, partition, &record)?;
        state.size_bytes += record.max_encoded_bytes();
        let record_count = state.span.as_ref().map_or(0, |span| span.record_count) + 1;
        state.span = Some(InputSpan { record_count, last: position.clone() });
        // A chunk that is held back keeps growing, so the packer gives up when it takes a quarter of the memory.
        match (&state.replay, &state.missing_key) {
            _ if state.size_bytes <= self.args.memory_bytes() / 4 => Ok(()),
            (Some(replay), _) => Err(replay.mismatch().context(CANNOT_RESUME)),
            (_, Some(missing)) => bail!(missing.explain(&self.args, "no record up to here has")),
            (None, None) => Ok(()),
        }
    }

    /// Resumes the earlier run of the input that begins with `first`, or starts a new run. A run is known by the value
    /// before it is encoded, or a new version of the subject would make its input seem new and be stored twice.
    fn begin(&self, first: &ParsedRecord<'_>, state: &mut PackerState) -> Result<RunId> {
        let (name, history) = std::mem::take(&mut state.run_inputs);
        let fingerprint = Fingerprint::new(name.as_deref(), first.value.as_deref().unwrap_or_default());
        let replay = history.map(|history| Replay::begin(history, fingerprint)).transpose().context(CANNOT_RESUME)?;
        if matches!(replay, Some(None)) {
            self.note("no earlier run of this input has stored anything, so all of it will be stored");
        }
        state.replay = replay.flatten();
        let run =
            state.replay.as_ref().map_or_else(|| fingerprint.new_run_id(&self.topic, &self.host), |replay| replay.run);
        state.replay.take_if(|replay| replay.is_complete());
        Ok(run)
    }

    /// Whether the run that is being resumed has stored this record. It ends the replay once all such records have been
    /// seen.
    fn is_stored(
        &self,
        partition: u32,
        record: &Record<'_>,
        position: &InputPosition,
        state: &mut PackerState,
    ) -> Result<bool> {
        let Some(replay) = &mut state.replay else { return Ok(false) };
        let is_stored = replay.is_stored(partition, record).map_err(|error| match self.args.subject {
            Some(_) => anyhow!("{error}. If the subject has changed, give the earlier run's --subject-version"),
            None => error,
        })?;
        // This is checked before the replay is removed, so that nothing is sent if it fails.
        ensure!(
            !replay.is_complete() || replay.unverified_count < replay.skipped_count || self.args.yes,
            "a run that began with the same value stored {}, and the topic has none of them left to compare. If that \
             run read this very input, add --yes to pass over them; otherwise leave out --resume",
            count(replay.skipped_count, "record")
        );
        if let Some(replay) = state.replay.take_if(|replay| replay.is_complete()) {
            state.record_counts.extend(replay.record_counts());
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

    /// Stops holding chunks back once a record has the key, and warns of the first record that lacks it.
    fn check_key(&self, parsed: &ParsedRecord<'_>, position: &InputPosition, state: &mut PackerState) {
        if !parsed.lacks_key {
            state.missing_key = None;
            return;
        }
        if let Some(missing) = &mut state.missing_key {
            missing.observe(&self.args, parsed.value.as_deref().unwrap_or_default());
        }
        if state.warned.insert(Warning::Key) {
            self.note(match &state.missing_key {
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

    /// Asks the user before storing a record that is already older than the topic's retention.
    fn check_age(
        &self,
        timestamp_ms: i64,
        now_ms: i64,
        position: &InputPosition,
        state: &mut PackerState,
    ) -> Result<()> {
        if !retention::is_expired(&self.topic, timestamp_ms, now_ms) {
            return Ok(());
        }
        self.note(retention::warning(&self.topic, position, timestamp_ms));
        let answer = self.progress.suspend(|| retention::confirm(self.args.yes));
        state.accepts_expired = answer.is_ok();
        match answer {
            // The prompt's own error says that nothing was changed, which would be wrong here.
            Err(_) if state.has_sent => bail!(BadUsage("to store it and the rest, add --resume --yes".into())),
            // Nothing has been stored, so the open chunk is dropped too, and the command can simply be repeated with
            // --yes.
            Err(_) => state.span = None,
            Ok(()) => {}
        }
        answer
    }

    /// Warns if an export's rows go back in offset. Its files are by date, so records whose times were out of order
    /// come back in another order.
    fn check_order(&self, partition: u32, offset: Offset, position: &InputPosition, state: &mut PackerState) {
        let goes_back = state.exported_offsets.insert(partition, offset).is_some_and(|last| last >= offset);
        if goes_back && state.warned.insert(Warning::Order) {
            self.note(format_args!(
                "warning: {position} came before rows of an earlier file in its partition; records are stored in the \
                 order of the files, which may change a key's last value"
            ));
        }
    }

    /// Sends the open chunk to the writer, unless it is empty or is being held back.
    fn send(&self, state: &mut PackerState) -> Result<()> {
        let is_held = state.replay.is_some() || state.missing_key.is_some();
        let (Some(span), Some((run, _))) = (state.span.take_if(|_| !is_held), &state.run) else { return Ok(()) };
        let batches = std::mem::take(&mut state.packing).finish_with(|partition, record_count| {
            let earlier = state.record_counts.entry(partition).or_default();
            Some(run.sequence(std::mem::replace(earlier, *earlier + record_count as u64)))
        });
        let topic = TopicRef::Id(self.topic.id);
        let batches = batches.map(|(partition, batch)| IncomingBatch { topic: topic.clone(), partition, batch });
        let chunk = Chunk { batches: batches.collect(), span };
        (state.size_bytes, state.has_sent) = (0, true);
        self.out.blocking_send(Ok(chunk)).ok().context("the command has stopped")
    }

    fn note(&self, line: impl Display) {
        self.progress.suspend(|| terminal::note(line));
    }
}

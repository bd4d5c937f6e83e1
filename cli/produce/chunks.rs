//! Reads the input on a thread of its own, and packs its records into batches.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use siltlog_manifest::state::{Topic, TopicRef};
use siltlog_segment::{BLOCK_BYTES, HEADER_BYTES};
use siltlog_store::Host;
use siltlog_writer::{Incoming, Packing, check_record, partition_of};
use tokio::sync::mpsc;

use super::lines::{Lines, doubt};
use super::parse::parse;
use super::{Args, Input};
use crate::terminal;
use crate::values::show_time;

/// The records of a run of lines. They are committed together.
pub struct Chunk {
    pub batches: Vec<Incoming>,
    pub span: Span,
}

#[derive(Clone)]
pub struct Span {
    pub record_count: u64,
    pub last: Position,
}

#[derive(Clone)]
pub struct Position {
    input: Arc<str>,
    line: u64,
}

impl std::fmt::Display for Position {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "line {} of {}", self.line, self.input)
    }
}

pub struct Packer {
    pub args: Args,
    pub topic: Topic,
    pub host: Host,
    pub progress: ProgressBar,
    /// Chunks in order, then an error if a line was bad.
    pub out: mpsc::Sender<Result<Chunk>>,
}

#[derive(Default)]
struct Open {
    packing: Packing,
    span: Option<Span>,
    size_bytes: usize,
    /// Records with no key stay on one partition for a chunk, then move on.
    keyless_turn: u32,
    has_warned_of_key: bool,
    has_warned_of_partition: bool,
    has_warned_of_age: bool,
}

const CHUNK_BYTES: usize = 4 << 20;
/// JSON escapes can make a line six times as long as its record.
const LINE_TO_RECORD_RATIO: usize = 8;
const MAX_RECORD_BYTES: usize = 100 << 20;

impl Packer {
    pub fn run(self, inputs: Vec<Input>) {
        let mut open = Open { keyless_turn: self.host.random() as u32, ..Open::default() };
        let outcome = inputs.into_iter().try_for_each(|input| self.pack(input, &mut open));
        // The lines before a bad one are stored, so that the user can carry on from it.
        if let Err(error) = self.send(&mut open).and(outcome) {
            let _ = self.out.blocking_send(Err(error));
        }
    }

    fn pack(&self, input: Input, open: &mut Open) -> Result<()> {
        let name = input.name();
        let max_line_bytes = self.max_batch_bytes().max(BLOCK_BYTES) * LINE_TO_RECORD_RATIO;
        let bytes: Box<dyn Read> = input.open()?;
        let mut lines = Lines::new(self.progress.wrap_read(bytes), max_line_bytes).with_context(|| name.clone())?;
        let mut position = Position { input: name.into(), line: 0 };
        let mut line = Vec::new();
        loop {
            position.line += 1;
            if open.size_bytes >= CHUNK_BYTES || !lines.has_line_ready() {
                self.send(open)?;
            }
            if !lines.read(&mut line).with_context(|| position.to_string())? {
                return Ok(());
            }
            if position.line == 1
                && let Some(doubt) = doubt(&line)
            {
                self.warn(format_args!("{} {doubt}", position.input));
            }
            self.add(&line, &position, open).with_context(|| position.to_string())?;
        }
    }

    fn add(&self, line: &[u8], position: &Position, open: &mut Open) -> Result<()> {
        let Some(parsed) = parse(&self.args, line)? else { return Ok(()) };
        let now_ms = self.host.now_ms();
        let record = parsed.record(&self.args.header, now_ms);
        check_record(&self.topic.config, &record, now_ms)?;
        if let Some(retention_ms) = self.topic.config.retention_ms.filter(|_| !self.topic.config.log_append_time)
            && (0..now_ms.saturating_sub(retention_ms)).contains(&record.timestamp_ms)
            && !std::mem::replace(&mut open.has_warned_of_age, true)
        {
            self.warn(format_args!(
                "{position} is dated {}, which is already older than the topic's retention of {}; the compactor will \
                 remove it and any like it. To keep them: siltlog topic alter {} -c retention.ms=-1",
                show_time(record.timestamp_ms),
                humantime::format_duration(Duration::from_millis(retention_ms as u64)),
                self.topic.name
            ));
        }
        if parsed.lacks_key && !std::mem::replace(&mut open.has_warned_of_key, true) {
            self.warn(format_args!("{position} has no key separator or key field; it and any like it get a null key"));
        }
        let count = self.topic.partition_count();
        let own = parsed.partition.filter(|partition| *partition < count);
        if own != parsed.partition
            && self.args.partition.is_none()
            && !std::mem::replace(&mut open.has_warned_of_partition, true)
        {
            self.warn(format_args!(
                "{position} names a partition that the topic lacks; it and any like it are placed by key"
            ));
        }
        let partition = self.args.partition.or(own).unwrap_or_else(|| match record.key {
            Some(key) => partition_of(key, count),
            None => parsed.partition.unwrap_or(open.keyless_turn) % count,
        });
        let largest_bytes = (HEADER_BYTES + record.max_encoded_bytes()).min(self.topic.config.max_batch_bytes);
        ensure!(largest_bytes <= MAX_RECORD_BYTES, "a record has at most {MAX_RECORD_BYTES} bytes");
        open.packing.push(&self.topic.config, partition, &record)?;
        open.size_bytes += record.max_encoded_bytes();
        let record_count = open.span.as_ref().map_or(0, |span| span.record_count) + 1;
        open.span = Some(Span { record_count, last: position.clone() });
        Ok(())
    }

    fn send(&self, open: &mut Open) -> Result<()> {
        let Some(span) = open.span.take() else { return Ok(()) };
        let topic = TopicRef::Id(self.topic.id);
        let batches = std::mem::take(&mut open.packing).finish();
        let batches = batches.map(|(partition, batch)| Incoming { topic: topic.clone(), partition, batch });
        let chunk = Chunk { batches: batches.collect(), span };
        (open.size_bytes, open.keyless_turn) = (0, open.keyless_turn.wrapping_add(1));
        self.out.blocking_send(Ok(chunk)).ok().context("the command has stopped")
    }

    fn max_batch_bytes(&self) -> usize {
        self.topic.config.max_batch_bytes.min(MAX_RECORD_BYTES)
    }

    fn warn(&self, warning: std::fmt::Arguments<'_>) {
        self.progress.suspend(|| terminal::note(format_args!("warning: {warning}")));
    }
}

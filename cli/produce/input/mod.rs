//! Opens an input, whatever its format, and gives its entries one by one.

mod compression;
mod format;
mod lines;
mod object;
mod source;
mod values;

use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use siltlog_segment::Record;

use self::format::{Content, Head, Layout};
use self::lines::Lines;
pub use self::source::{Input, Seekable};
use self::values::Values;
pub use self::values::{check_json, compact};
use super::args::{Args, Format};
use super::parquet::ParquetFile;
use crate::terminal::BadUsage;

type Stream = Box<dyn Read + Send>;

/// An input whose format is known.
pub struct Opened {
    name: Arc<str>,
    body: Body,
    is_compressed: bool,
    is_pipe: bool,
    /// What its first bytes suggest is wrong, though it can be stored.
    pub warning: Option<String>,
}

enum Body {
    Text(BufReader<Stream>, Layout),
    Parquet(Box<ParquetFile>),
}

pub enum Entry<'a> {
    /// A line, a JSON value, or a row of Parquet as JSON.
    Text(&'a [u8]),
    /// A row of one of our exports.
    Exported { partition: u32, offset: i64, record: &'a Record<'a> },
    /// The next entry has not arrived, and on a pipe it might take for ever.
    Waiting,
}

/// Where an entry is. It is shown as "line 3 of b.jsonl".
#[derive(Clone)]
pub struct Position {
    input: Arc<str>,
    unit: &'static str,
    number: u64,
}

const BUFFER_BYTES: usize = 256 << 10;
/// A `.parquet.gz` has one layer of compression, and a `.gz` that was compressed again for transport has two.
const MAX_COMPRESSION_LAYERS: usize = 2;
/// No record comes of white space, so no other limit would stop an endless run of it.
const MAX_BLANK_BYTES: usize = 16 << 20;

impl Input {
    /// Refuses what cannot be read. On a pipe it waits for the first line.
    pub fn open(&self, args: &Args, progress: &ProgressBar) -> Result<Opened> {
        let opened = self.recognize(args, progress).with_context(|| format!("cannot read {}", self.name()))?;
        let is_parquet = matches!(opened.body, Body::Parquet(_));
        let fault = if opened.is_export() && (args.wants_key() || args.reads_fields()) {
            "is an export, whose records have their own keys and timestamps; leave out -K, --key-field and \
             --timestamp-field"
        } else if is_parquet && args.key_separator.is_some() {
            "is Parquet, and -K is for lines; take the key with --key-field"
        } else if args.repartition && !opened.is_export() && !args.has_whole_records() {
            "is not an export, so --repartition needs --format json"
        } else {
            return Ok(opened);
        };
        bail!(BadUsage(format!("{} {fault}", self.name())))
    }

    fn recognize(&self, args: &Args, progress: &ProgressBar) -> Result<Opened> {
        let name: Arc<str> = self.name().into();
        let mut head = Head::read(Box::new(progress.wrap_read(self.stream()?)))?;
        let (mut layers, mut warning) = (0, None);
        let body = loop {
            match head.content() {
                Content::Compressed(_) | Content::Parquet if args.format == Some(Format::Lines) => {
                    warning = Some("looks like gzip, zstd or Parquet, and --format lines takes it as it is".into());
                }
                Content::Compressed(codec) => {
                    ensure!(layers < MAX_COMPRESSION_LAYERS, "it has over {layers} layers of compression");
                    head = Head::read(compression::decompress(codec, head.into_stream(), args.memory_bytes())?)?;
                    layers += 1;
                    continue;
                }
                Content::Parquet => {
                    let (file, progress) = match self.seekable()?.filter(|_| layers == 0) {
                        Some(file) => (file, progress.clone()),
                        None => (Seekable::spool(head.into_stream())?, ProgressBar::hidden()),
                    };
                    let file = ParquetFile::open(file, args.memory_bytes(), progress)?;
                    let edited =
                        "was an export, but its columns have been changed, so each row is stored as a JSON object";
                    warning = file.is_edited_export.then(|| edited.into());
                    break Body::Parquet(Box::new(file));
                }
                Content::Unreadable(what) if args.format != Some(Format::Lines) => bail!(format::refusal(what)),
                Content::Unreadable(_) | Content::Other => {}
            }
            let mut head = head.decoded()?;
            let layout = head.layout(&name, layers > 0, args)?;
            warning = warning.or_else(|| head.doubt(layout, args).map(String::from));
            break Body::Text(BufReader::with_capacity(BUFFER_BYTES, head.into_stream()), layout);
        };
        Ok(Opened { name, body, is_compressed: layers > 0, is_pipe: self.is_pipe(), warning })
    }
}

impl Opened {
    pub fn is_export(&self) -> bool {
        matches!(&self.body, Body::Parquet(file) if file.is_export())
    }

    /// Whether it is read as lines though its name says that each is JSON.
    pub fn is_json_lines(&self) -> bool {
        matches!(self.body, Body::Text(_, Layout::Lines)) && format::is_json_lines(&self.name, self.is_compressed)
    }

    /// Reads a JSON document or a compressed file to its end. A document that is cut short is not JSON at all, and a
    /// checksum comes last, so damage before it decodes to wrong records.
    pub fn verify(self, max_entry_bytes: usize) -> Result<()> {
        if matches!(self.body, Body::Text(_, Layout::Values)) {
            return self.for_each(max_entry_bytes, |_, _| Ok(ControlFlow::Continue(()))).map(drop);
        }
        let (Body::Text(mut text, _), true) = (self.body, self.is_compressed) else { return Ok(()) };
        let context = || format!("cannot read {}", self.name);
        while let size_bytes @ 1.. = text.fill_buf().with_context(context)?.len() {
            text.consume(size_bytes);
        }
        Ok(())
    }

    /// Shows `visit` each entry until it breaks. An error, its own too, names the entry's position.
    pub fn for_each(
        self,
        max_entry_bytes: usize,
        mut visit: impl FnMut(Entry<'_>, &Position) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let mut position = Position { input: self.name, unit: "line", number: 0 };
        let mut show = |entry: Entry<'_>, position: &Position| match entry {
            // A file's next entry always comes, and cutting its chunks here would only make small batches.
            Entry::Waiting if !self.is_pipe => Ok(ControlFlow::Continue(())),
            entry => visit(entry, position),
        };
        let outcome = match self.body {
            Body::Text(text, Layout::Lines) => Lines::new(text, max_entry_bytes).for_each(&mut position, &mut show),
            Body::Text(text, Layout::Values) => Values::new(text, max_entry_bytes).for_each(&mut position, &mut show),
            Body::Parquet(mut file) => {
                (position.unit, position.number) = ("row", 1);
                file.for_each(|entry| {
                    let flow = show(entry, &position)?;
                    position.number += 1;
                    Ok(flow)
                })
            }
        };
        outcome.with_context(|| position.to_string())
    }
}

impl std::fmt::Display for Position {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {} of {}", self.unit, self.number, self.input)
    }
}

fn check_blank(blank_bytes: usize) -> Result<()> {
    ensure!(
        blank_bytes <= MAX_BLANK_BYTES,
        "over {} MiB of white space in a row is taken for a decompression bomb",
        MAX_BLANK_BYTES >> 20
    );
    Ok(())
}

fn check_length(size_bytes: usize, max_bytes: usize) -> Result<()> {
    ensure!(size_bytes <= max_bytes, "it is over {max_bytes} bytes long, far beyond the topic's max.message.bytes");
    Ok(())
}

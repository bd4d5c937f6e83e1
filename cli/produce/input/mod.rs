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
use siltlog_metadata::Offset;
use siltlog_segment::Record;

use self::format::{DetectedContent, PeekedInput, TextLayout};
use self::lines::Lines;
pub use self::source::{Input, Seekable};
use self::values::JsonValues;
pub use self::values::{check_json, compact};
use super::args::{Args, Format};
use super::parquet::ParquetFile;
use crate::terminal::BadUsage;

type Stream = Box<dyn Read + Send>;

/// An input whose format is known.
pub struct OpenedInput {
    name: Arc<str>,
    body: Body,
    is_compressed: bool,
    is_pipe: bool,
    /// A warning about something that looks wrong with the input, but does not keep it from being stored.
    pub warning: Option<String>,
}

/// An input's content once any compression has been removed.
enum Body {
    Text(BufReader<Stream>, TextLayout),
    Parquet(Box<ParquetFile>),
}

/// One item of an input, before it is parsed into a record.
pub enum InputEntry<'a> {
    /// A line, a JSON value, or a row of Parquet as JSON.
    Text(&'a [u8]),
    /// A row of one of our exports.
    Exported { partition: u32, offset: Offset, record: &'a Record<'a> },
    /// The next entry has not arrived yet, and on a pipe it might take forever. What has been read should be sent now.
    Waiting,
}

/// Where an entry is in its input. It is shown as "line 3 of b.jsonl".
#[derive(Clone)]
pub struct InputPosition {
    input: Arc<str>,
    unit: &'static str,
    number: u64,
}

const BUFFER_BYTES: usize = 256 << 10;
/// A `.parquet.gz` has one layer of compression, and a `.gz` that was compressed again for transport has two.
const MAX_COMPRESSION_LAYERS: usize = 2;
/// The most white space in a row. It makes no record, so no other limit would stop an endless stream of it.
const MAX_BLANK_BYTES: usize = 16 << 20;

impl Input {
    /// Opens the input and detects its format. It refuses one that cannot be read or does not suit the flags. On a pipe
    /// it waits for the first line.
    pub fn open(&self, args: &Args, progress: &ProgressBar) -> Result<OpenedInput> {
        let opened = self.detect_format(args, progress).with_context(|| format!("cannot read {}", self.name()))?;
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

    /// Removes any layers of compression, and detects the format of what is inside.
    fn detect_format(&self, args: &Args, progress: &ProgressBar) -> Result<OpenedInput> {
        let name: Arc<str> = self.name().into();
        let mut peeked = PeekedInput::read(Box::new(progress.wrap_read(self.stream()?)))?;
        let (mut layers, mut warning) = (0, None);
        let body = loop {
            match peeked.content() {
                DetectedContent::Compressed(_) | DetectedContent::Parquet if args.format == Some(Format::Lines) => {
                    warning = Some("looks like gzip, zstd or Parquet, and --format lines takes it as it is".into());
                }
                DetectedContent::Compressed(codec) => {
                    ensure!(layers < MAX_COMPRESSION_LAYERS, "it has over {layers} layers of compression");
                    peeked =
                        PeekedInput::read(compression::decompress(codec, peeked.into_stream(), args.memory_bytes())?)?;
                    layers += 1;
                    continue;
                }
                DetectedContent::Parquet => {
                    let (file, progress) = match self.seekable()?.filter(|_| layers == 0) {
                        Some(file) => (file, progress.clone()),
                        None => (Seekable::spool(peeked.into_stream())?, ProgressBar::hidden()),
                    };
                    let file = ParquetFile::open(file, args.memory_bytes(), progress)?;
                    let edited =
                        "was an export, but its columns have been changed, so each row is stored as a JSON object";
                    let decoded = "has values that were decoded with a schema, and they are read as JSON; only an export with \
                                   --values raw gives back their bytes";
                    warning = file
                        .is_edited_export
                        .then_some(edited)
                        .or(file.has_decoded_values().then_some(decoded))
                        .map(Into::into);
                    break Body::Parquet(Box::new(file));
                }
                DetectedContent::Unreadable(what) if args.format != Some(Format::Lines) => bail!(format::refusal(what)),
                DetectedContent::Unreadable(_) | DetectedContent::Other => {}
            }
            let mut peeked = peeked.decoded()?;
            let layout = peeked.layout(&name, layers > 0, args)?;
            warning = warning.or_else(|| peeked.layout_warning(layout, args).map(String::from));
            break Body::Text(BufReader::with_capacity(BUFFER_BYTES, peeked.into_stream()), layout);
        };
        Ok(OpenedInput { name, body, is_compressed: layers > 0, is_pipe: self.is_pipe(), warning })
    }
}

impl OpenedInput {
    pub fn is_export(&self) -> bool {
        matches!(&self.body, Body::Parquet(file) if file.is_export())
    }

    /// Whether it is read as lines though its name says that each is JSON.
    pub fn is_json_lines(&self) -> bool {
        matches!(self.body, Body::Text(_, TextLayout::Lines)) && format::is_json_lines(&self.name, self.is_compressed)
    }

    /// Reads a JSON document or a compressed file to its end, to find damage before anything is stored. A document that
    /// is cut short is not JSON at all, and a checksum comes last, so damage before it decodes to wrong records.
    pub fn verify(self, max_entry_bytes: usize) -> Result<()> {
        if matches!(self.body, Body::Text(_, TextLayout::Values)) {
            return self.for_each(max_entry_bytes, |_, _| Ok(ControlFlow::Continue(()))).map(drop);
        }
        let (Body::Text(mut text, _), true) = (self.body, self.is_compressed) else { return Ok(()) };
        let context = || format!("cannot read {}", self.name);
        while let size_bytes @ 1.. = text.fill_buf().with_context(context)?.len() {
            text.consume(size_bytes);
        }
        Ok(())
    }

    /// Gives `visit` each entry until it breaks. Any error, including one from `visit`, names the entry's position.
    pub fn for_each(
        self,
        max_entry_bytes: usize,
        mut visit: impl FnMut(InputEntry<'_>, &InputPosition) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let mut position = InputPosition { input: self.name, unit: "line", number: 0 };
        let mut forward = |entry: InputEntry<'_>, position: &InputPosition| match entry {
            // A file's next entry always comes, and cutting its chunks here would only make small batches.
            InputEntry::Waiting if !self.is_pipe => Ok(ControlFlow::Continue(())),
            entry => visit(entry, position),
        };
        let outcome = match self.body {
            Body::Text(text, TextLayout::Lines) => {
                Lines::new(text, max_entry_bytes).for_each(&mut position, &mut forward)
            }
            Body::Text(text, TextLayout::Values) => {
                JsonValues::new(text, max_entry_bytes).for_each(&mut position, &mut forward)
            }
            Body::Parquet(mut file) => {
                (position.unit, position.number) = ("row", 1);
                file.for_each(|entry| {
                    let flow = forward(entry, &position)?;
                    position.number += 1;
                    Ok(flow)
                })
            }
        };
        outcome.with_context(|| position.to_string())
    }
}

impl std::fmt::Display for InputPosition {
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

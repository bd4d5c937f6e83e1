//! Detects an input's format from its first bytes and its name.

use std::io::{self, Cursor, Read};

use anyhow::{Result, bail, ensure};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::compression::Codec;
use super::values::Nesting;
use super::{BUFFER_BYTES, Stream};
use crate::produce::args::{Args, Format};

/// An input whose first line has been read ahead.
pub struct PeekedInput {
    bytes: Vec<u8>,
    /// The rest of the input, or `None` once it has ended. A terminal would wait for more if it were read again.
    rest: Option<Stream>,
}

/// What an input's first bytes say that it is.
pub enum DetectedContent {
    Compressed(Codec),
    Parquet,
    /// A format that produce does not read, with its name for the error.
    Unreadable(&'static str),
    Other,
}

/// How text is split into entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TextLayout {
    Lines,
    /// The elements of JSON arrays, or JSON values one after another.
    Values,
}

/// The most that is read ahead. It is more than the longest line that a topic takes by default.
const MAX_PEEK_BYTES: usize = (1 << 20) + BUFFER_BYTES;

/// The formats that are refused: each one's name, and an offset with the bytes that it has there. None of these is
/// likely in a line of text.
const SIGNATURES: &[(&str, usize, &[u8])] = &[
    ("a zip archive or an Excel workbook", 0, b"PK\x03\x04"),
    ("a zip archive", 0, b"PK\x05\x06"),
    ("a tar archive", 257, b"ustar\0"),
    ("a tar archive", 257, b"ustar  \0"),
    ("a 7z archive", 0, b"7z\xbc\xaf\x27\x1c"),
    ("a RAR archive", 0, b"Rar!\x1a\x07"),
    ("compressed with bzip2", 4, b"1AY&SY"),
    ("compressed with xz", 0, b"\xfd7zXZ\0"),
    ("compressed with lz4", 0, b"\x04\x22\x4d\x18"),
    ("compressed with snappy", 0, b"\xff\x06\0\0sNaPpY"),
    ("compressed with compress", 0, b"\x1f\x9d"),
    ("Avro", 0, b"Obj\x01"),
    ("Arrow", 0, b"ARROW1\0\0"),
    ("encrypted Parquet", 0, b"PARE\x15"),
    ("an SQLite database", 0, b"SQLite format 3\0"),
    ("a DuckDB database", 8, b"DUCK\x40\0"),
    ("an Excel workbook", 0, b"\xd0\xcf\x11\xe0"),
    ("a PDF document", 0, b"%PDF-1."),
    ("a PNG image", 0, b"\x89PNG"),
    ("a JPEG image", 0, b"\xff\xd8\xff"),
    ("UTF-32", 0, b"\xff\xfe\0\0"),
    ("UTF-32", 0, b"\0\0\xfe\xff"),
];

/// The refused formats that only their file extensions reveal.
const EXTENSIONS: &[(&str, &str)] = &[
    ("br", "compressed with Brotli"),
    ("lzma", "compressed with lzma"),
    ("snappy", "compressed with snappy"),
    ("deflate", "compressed with zlib"),
    ("zz", "compressed with zlib"),
    ("orc", "ORC"),
    ("arrows", "Arrow"),
];
const COMPRESSED_EXTENSIONS: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
const FORMAT_LINES_HINT: &str = "to store its lines as they are, give --format lines";

pub fn refusal(what: &str) -> String {
    format!(
        "it is {what}, which produce does not read; unpack or convert it to UTF-8 lines, JSON or Parquet, which may be \
         piped in"
    )
}

impl PeekedInput {
    /// Reads ahead no further than the first line that is not blank, so a line on a pipe does not wait for the next.
    pub fn read(stream: Stream) -> io::Result<Self> {
        let mut peeked = Self { bytes: Vec::new(), rest: Some(stream) };
        peeked.read_until(|peeked| {
            peeked.text().contains(&b'\n') || matches!(peeked.content(), DetectedContent::Compressed(_))
        })?;
        Ok(peeked)
    }

    fn read_until(&mut self, is_enough: impl Fn(&Self) -> bool) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        while self.bytes.len() < MAX_PEEK_BYTES
            && !is_enough(self)
            && let Some(rest) = &mut self.rest
        {
            match rest.read(&mut buffer) {
                Ok(0) => self.rest = None,
                Ok(count) => self.bytes.extend(&buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn into_stream(self) -> Stream {
        Box::new(Cursor::new(self.bytes).chain(self.rest.unwrap_or_else(|| Box::new(io::empty()))))
    }

    pub fn content(&self) -> DetectedContent {
        match self.bytes[..] {
            [0x1f, 0x8b, ..] => DetectedContent::Compressed(Codec::Gzip),
            // The second pattern is a skippable frame, with which pzstd begins.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                DetectedContent::Compressed(Codec::Zstd)
            }
            // A line of text may begin with these letters too.
            [b'P', b'A', b'R', b'1', next, ..] if next.is_ascii_control() && !next.is_ascii_whitespace() => {
                DetectedContent::Parquet
            }
            _ => SIGNATURES
                .iter()
                .find(|(_, at, signature)| self.bytes.get(*at..).is_some_and(|rest| rest.starts_with(signature)))
                .map_or(DetectedContent::Other, |(what, ..)| DetectedContent::Unreadable(what)),
        }
    }

    /// Converts an input that has a byte order mark to UTF-8 without the mark. Any other input passes unchanged.
    pub fn decoded(self) -> io::Result<Self> {
        // The decoder waits for three bytes, which a short line on a pipe does not have.
        if Encoding::for_bom(&self.bytes).is_none() || !matches!(self.content(), DetectedContent::Other) {
            return Ok(self);
        }
        Self::read(Box::new(
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(self.into_stream()),
        ))
    }

    /// Decides how the text is split into entries, and refuses text that would be misread as lines.
    pub fn layout(&mut self, name: &str, was_compressed: bool, args: &Args) -> Result<TextLayout> {
        match args.format {
            Some(Format::Lines) => return Ok(TextLayout::Lines),
            Some(Format::Array) => return Ok(TextLayout::Values),
            Some(Format::Json) | None => {}
        }
        let extension = extension(name, was_compressed);
        self.check_is_text(name, &extension, args)?;
        if extension == "json" {
            // Whether a second line follows must not depend on where a read happened to end.
            self.read_until(|peeked| !peeked.first_line().1.trim_ascii().is_empty())?;
        }
        let (line, after) = self.first_line();
        let is_whole = Nesting::default().end_of_value(line).is_some();
        let is_values = match line {
            _ if args.key_separator.is_some() => false,
            b"[" | b"{" => true,
            // With these flags a line that is an array would be refused, so nothing is lost by splitting it.
            [b'[', ..] if args.reads_fields() || args.has_whole_records() => {
                holds_objects(line) || line == b"[]" || extension == "json"
            }
            // Arrays of numbers or strings, one to a line, are rows of a table.
            [b'[', ..] if extension == "json" => holds_objects(line) || !is_whole || after.trim_ascii().is_empty(),
            // Any other `.json` file is split as JSON. If it were read as lines, a comment before its document would
            // have each line of that document stored as a record.
            _ if extension == "json" => true,
            _ => holds_objects(line) && !is_whole,
        };
        Ok(if is_values { TextLayout::Values } else { TextLayout::Lines })
    }

    /// Returns a warning if input that is read as lines looks like a JSON document. A program may intend that, so it is
    /// not an error.
    pub fn layout_warning(&self, layout: TextLayout, args: &Args) -> Option<&'static str> {
        let (line, _) = self.first_line();
        if layout != TextLayout::Lines || args.format.is_some() || args.key_separator.is_some() {
            None
        } else if holds_objects(line) {
            Some(
                "begins with a JSON array on one line, which is stored as one record; for a record of each element, \
                 give --format array",
            )
        } else {
            (matches!(line, [b'{' | b'[', ..]) && Nesting::default().end_of_value(line).is_none()).then_some(
                "begins with JSON that its first line does not close, and each line is stored as a record; for a record \
                 of each JSON value, give --format array",
            )
        }
    }

    fn check_is_text(&self, name: &str, extension: &str, args: &Args) -> Result<()> {
        if let Some((_, what)) = EXTENSIONS.iter().find(|(known, _)| *known == extension) {
            bail!(refusal(what));
        }
        ensure!(
            !COMPRESSED_EXTENSIONS.contains(&extension) && extension != "parquet",
            "it does not begin as a .{extension} file does, so it is damaged or misnamed; {FORMAT_LINES_HINT}"
        );
        // With -K, the user has said how to read its lines.
        if ["csv", "tsv"].contains(&extension) && args.key_separator.is_none() {
            bail!("it is {}; {FORMAT_LINES_HINT}. {}", extension.to_uppercase(), csv_recipe(name, &args.topic));
        }
        let (line, _) = self.first_line();
        ensure!(
            !line.contains(&0),
            "it is binary, or UTF-16 with no byte order mark; convert it to UTF-8, or {FORMAT_LINES_HINT}"
        );
        ensure!(
            self.bytes.contains(&b'\n') || !line.contains(&b'\r'),
            "its lines end with CR alone; pipe it through tr '\\r' '\\n', or {FORMAT_LINES_HINT}"
        );
        Ok(())
    }

    fn text(&self) -> &[u8] {
        self.bytes.trim_ascii_start()
    }

    /// Returns the first line without the white space around it, and what has been read after that line.
    fn first_line(&self) -> (&[u8], &[u8]) {
        let text = self.text();
        let (line, after) = text.split_at(memchr::memchr(b'\n', text).unwrap_or(text.len()));
        (line.trim_ascii_end(), after)
    }
}

/// Whether the name promises a JSON value on each line.
pub fn is_json_lines(name: &str, was_compressed: bool) -> bool {
    ["jsonl", "ndjson"].contains(&&*extension(name, was_compressed))
}

/// Whether the line begins as a JSON array of objects, which a log's `[INFO]` does not.
fn holds_objects(line: &[u8]) -> bool {
    let inner = line.strip_prefix(b"[").and_then(|rest| rest.trim_ascii_start().strip_prefix(b"{"));
    inner.is_some_and(|inner| matches!(inner.trim_ascii_start(), [] | [b'"' | b'}', ..]))
}

/// Returns the name's extension in lower case. That of `a.json.gz` is `json`, once it has been decompressed.
fn extension(name: &str, was_compressed: bool) -> String {
    let file = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    let mut extensions = file.split_once('.').map_or("", |(_, extensions)| extensions).rsplit('.');
    let is_inner = |extension: &&str| !was_compressed || !COMPRESSED_EXTENSIONS.contains(extension);
    extensions.find(is_inner).unwrap_or_default().to_owned()
}

/// Returns advice with a command that converts this CSV file to JSON and produces it.
fn csv_recipe(name: &str, topic: &str) -> String {
    // The name lies in an SQL string, within a shell's double quotes.
    let name =
        ['\\', '"', '$', '`'].iter().fold(name.replace('\'', "''"), |name, c| name.replace(*c, &format!("\\{c}")));
    format!(
        "To store its rows as JSON:\n  duckdb -c \"COPY (FROM read_csv('{name}')) TO '/dev/stdout' (FORMAT json)\" \
         | siltlog produce {topic}"
    )
}

//! Splits a file into lines, however it was saved.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read};

use anyhow::{Context, Result, bail, ensure};

pub struct Lines<R> {
    input: BufReader<Chain<Cursor<Vec<u8>>, R>>,
    utf16: Option<ByteOrder>,
    max_bytes: usize,
}

/// How two bytes make a unit of UTF-16.
type ByteOrder = fn([u8; 2]) -> u16;

const BUFFER_BYTES: usize = 1 << 20;
pub const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

impl<R: Read> Lines<R> {
    pub fn new(mut input: R, max_bytes: usize) -> Result<Self> {
        const MARKS: [&[u8]; 4] = [UTF8_BOM, b"\xfe\xff", b"\xff\xfe\0\0", b"\0\0\xfe\xff"];
        // A byte at a time, so that a short first line on a pipe is not kept waiting for more.
        let mut start = Vec::new();
        while MARKS.iter().any(|mark| mark.len() > start.len() && mark.starts_with(&start)) {
            if input.by_ref().take(1).read_to_end(&mut start)? == 0 {
                break;
            }
        }
        let (mark_bytes, utf16): (usize, Option<ByteOrder>) = match start[..] {
            [0xff, 0xfe, 0, 0] | [0, 0, 0xfe, 0xff] => bail!("it is UTF-32; save it as UTF-8 or UTF-16"),
            [0xff, 0xfe, ..] => (2, Some(u16::from_le_bytes)),
            [0xfe, 0xff] => (2, Some(u16::from_be_bytes)),
            [0xef, 0xbb, 0xbf] => (3, None),
            _ => (0, None),
        };
        let input = Cursor::new(start.split_off(mark_bytes)).chain(input);
        Ok(Self { input: BufReader::with_capacity(BUFFER_BYTES, input), utf16, max_bytes })
    }

    /// Whether the next line can be had without reading, which on a pipe might take for ever.
    pub fn has_line_ready(&self) -> bool {
        self.input.buffer().contains(&b'\n')
    }

    /// Reads the next line into `line`, without its ending. Returns false at the end of the input.
    pub fn read(&mut self, line: &mut Vec<u8>) -> Result<bool> {
        line.clear();
        match self.utf16 {
            None => drop(self.input.by_ref().take(self.max_bytes as u64 + 1).read_until(b'\n', line)?),
            Some(unit) => self.read_utf16(unit, line)?,
        }
        ensure!(
            line.len() <= self.max_bytes,
            "it is over {} bytes long, far beyond the topic's max.message.bytes",
            self.max_bytes
        );
        let is_line = !line.is_empty();
        line.pop_if(|last| *last == b'\n');
        line.pop_if(|last| *last == b'\r');
        Ok(is_line)
    }

    fn read_utf16(&mut self, unit: ByteOrder, line: &mut Vec<u8>) -> Result<()> {
        let mut units = Vec::new();
        while units.last() != Some(&u16::from(b'\n'))
            && units.len() <= self.max_bytes
            && !self.input.fill_buf()?.is_empty()
        {
            let mut pair = [0; 2];
            match self.input.read_exact(&mut pair) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    bail!("it ends in half a UTF-16 character")
                }
                read => read?,
            }
            units.push(unit(pair));
        }
        line.extend(String::from_utf16(&units).ok().context("it is not valid UTF-16")?.bytes());
        Ok(())
    }
}

/// What a first line suggests is wrong with its file. A value may hold any bytes, so this is only ever a warning.
pub fn doubt(line: &[u8]) -> Option<&'static str> {
    let zeros = line.iter().filter(|byte| **byte == 0).count();
    if line.starts_with(b"\x1f\x8b\x08") {
        Some("looks like gzip, and is taken as it is; pipe it through zcat")
    } else if zeros > 0 && zeros.abs_diff(line.len() / 2) <= 1 {
        Some("looks like UTF-16 with no byte order mark, and is taken as it is; convert it with iconv")
    } else if line.contains(&b'\r') && str::from_utf8(line).is_ok() {
        Some("has a CR inside its first line; if CR alone ends its lines, pipe it through tr '\\r' '\\n'")
    } else {
        None
    }
}

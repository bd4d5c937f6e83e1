//! Splits JSON into values as a stream: the elements of arrays, or values one after another.
//!
//! serde_json's own stream gives an array only whole, and refuses the `NaN` that Python writes.

use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;

use anyhow::{Context, Result, bail};
use serde::de::IgnoredAny;
use siltlog_records::json::Parser;

use super::{InputEntry, InputPosition, Stream, check_blank, check_length};

/// Splits a stream of JSON into entries.
pub struct JsonValues {
    text: BufReader<Stream>,
    max_bytes: usize,
    /// The line that the next byte is on.
    line: u64,
}

/// Finds where a value ends, in text that comes in pieces.
#[derive(Default)]
pub struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

/// What may come next in the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Expected {
    /// An array to take apart, or any other value.
    Document,
    FirstElement,
    Element,
    CommaOrEnd,
}

/// Files that were joined with `cat` have a byte order mark at the start of each.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

impl JsonValues {
    pub fn new(text: BufReader<Stream>, max_bytes: usize) -> Self {
        Self { text, max_bytes, line: 1 }
    }

    /// Gives `visit` each value. One that is on a line of its own is passed as it was written, and any other without
    /// its white space.
    pub fn for_each(
        mut self,
        position: &mut InputPosition,
        visit: &mut impl FnMut(InputEntry<'_>, &InputPosition) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let (mut expected, mut value, mut parser) = (Expected::Document, Vec::new(), Parser::default());
        (position.unit, position.number) = ("value", 1);
        loop {
            let mut wait = || visit(InputEntry::Waiting, position).map(drop);
            let Some(next) = self.skip_space(&mut wait)? else {
                return match expected {
                    Expected::Document => Ok(ControlFlow::Continue(())),
                    _ => bail!("the input ends before its array is closed"),
                };
            };
            let after_punctuation = match (expected, next) {
                (Expected::Document, b'[') => Some(Expected::FirstElement),
                (Expected::FirstElement | Expected::CommaOrEnd, b']') => Some(Expected::Document),
                (Expected::CommaOrEnd, b',') => Some(Expected::Element),
                (Expected::CommaOrEnd, _) => bail!("on line {}, a comma or ] must come before it", self.line),
                (_, b',' | b']' | b'}') => bail!("on line {}, JSON has no {} there", self.line, char::from(next)),
                _ => None,
            };
            if let Some(after_punctuation) = after_punctuation {
                self.text.consume(1);
                expected = after_punctuation;
                continue;
            }
            let first_line = self.line;
            let read = self.read_value(&mut value, expected != Expected::Document, &mut wait);
            if read.is_ok() && value == BYTE_ORDER_MARK && expected == Expected::Document {
                continue;
            }
            read.and_then(|()| check_json(&mut parser, &value))
                .with_context(|| format!("it begins on line {first_line}"))?;
            if expected != Expected::Document || self.line > first_line {
                compact(&mut value);
            }
            if visit(InputEntry::Text(&value), position)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            position.number += 1;
            if expected != Expected::Document {
                expected = Expected::CommaOrEnd;
            }
        }
    }

    /// Skips white space, and returns the byte that follows it, if there is one.
    fn skip_space(&mut self, wait: &mut impl FnMut() -> Result<()>) -> Result<Option<u8>> {
        let mut blank_bytes = 0;
        loop {
            let buffer = self.fill(wait)?;
            let count = buffer.len() - buffer.trim_ascii_start().len();
            let next = buffer.get(count).copied();
            self.consume(count);
            blank_bytes += count;
            check_blank(blank_bytes)?;
            if next.is_some() || count == 0 {
                return Ok(next);
            }
        }
    }

    fn read_value(
        &mut self,
        value: &mut Vec<u8>,
        is_element: bool,
        wait: &mut impl FnMut() -> Result<()>,
    ) -> Result<()> {
        value.clear();
        let mut nesting = Nesting::default();
        let is_bare = !matches!(self.text.buffer(), [b'{' | b'[' | b'"', ..]);
        loop {
            let buffer = self.fill(wait)?;
            let end = match is_bare {
                true => buffer.iter().position(|byte| byte.is_ascii_whitespace() || b",[]{}".contains(byte)),
                false => nesting.end_of_value(buffer),
            };
            let count = end.unwrap_or(buffer.len());
            value.extend(&buffer[..count]);
            self.consume(count);
            check_length(value.len(), self.max_bytes)?;
            match (end, count) {
                (Some(_), _) => return Ok(()),
                (None, 0) if is_bare && !is_element => return Ok(()),
                // In an array, a number that ends with the input may have lost digits.
                (None, 0) => bail!("the input ends in the middle of it"),
                (None, _) => {}
            }
        }
    }

    /// Returns the buffered text. It calls `wait` before a read that may block.
    fn fill(&mut self, wait: &mut impl FnMut() -> Result<()>) -> Result<&[u8]> {
        if self.text.buffer().is_empty() {
            wait()?;
        }
        Ok(self.text.fill_buf()?)
    }

    fn consume(&mut self, count: usize) {
        self.line += memchr::memchr_iter(b'\n', &self.text.buffer()[..count]).count() as u64;
        self.text.consume(count);
    }
}

impl Nesting {
    /// Returns where the object, array or string ends, if that is within `piece`.
    pub fn end_of_value(&mut self, piece: &[u8]) -> Option<usize> {
        let is_last = |byte: &u8| {
            self.step(*byte);
            self.depth == 0 && !self.is_in_string
        };
        piece.iter().position(is_last).map(|at| at + 1)
    }

    #[inline]
    fn step(&mut self, byte: u8) {
        match (byte, self.is_in_string) {
            _ if self.is_escaped => self.is_escaped = false,
            (b'\\', true) => self.is_escaped = true,
            (b'"', _) => self.is_in_string = !self.is_in_string,
            (b'{' | b'[', false) => self.depth += 1,
            (b'}' | b']', false) => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

/// Removes the white space from valid JSON, and leaves its strings and numbers as they were written.
pub fn compact(json: &mut Vec<u8>) {
    let mut nesting = Nesting::default();
    json.retain(|byte| {
        nesting.step(*byte);
        nesting.is_in_string || !byte.is_ascii_whitespace()
    });
}

/// Fails unless `value` is JSON. What our parser refuses goes to serde_json, which accepts values that are too deep or
/// too large for ours, and words the error.
pub fn check_json(parser: &mut Parser, value: &[u8]) -> Result<()> {
    if parser.parse(value).is_none() {
        let text = str::from_utf8(value).ok().context("it is not UTF-8")?;
        if let Err(error) = serde_json::from_str::<IgnoredAny>(text) {
            bail!("it is not JSON: {}", error.to_string().replace(" at line ", " at its line "));
        }
    }
    Ok(())
}

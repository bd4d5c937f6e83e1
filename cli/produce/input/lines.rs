//! Splits text into lines.

use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;

use anyhow::Result;

use super::{InputEntry, InputPosition, Stream, check_blank, check_length};

pub struct Lines {
    text: BufReader<Stream>,
    max_bytes: usize,
}

impl Lines {
    pub fn new(text: BufReader<Stream>, max_bytes: usize) -> Self {
        Self { text, max_bytes }
    }

    /// Gives `visit` each line that is not empty, without its line ending.
    pub fn for_each(
        mut self,
        position: &mut InputPosition,
        visit: &mut impl FnMut(InputEntry<'_>, &InputPosition) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let (mut line, mut blank_bytes) = (Vec::new(), 0);
        loop {
            position.number += 1;
            if memchr::memchr(b'\n', self.text.buffer()).is_none() && visit(InputEntry::Waiting, position)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            line.clear();
            // A stream that is cut short fails here, so its last, partial line is never stored.
            if self.text.by_ref().take(self.max_bytes as u64 + 1).read_until(b'\n', &mut line)? == 0 {
                return Ok(ControlFlow::Continue(()));
            }
            check_length(line.len(), self.max_bytes)?;
            blank_bytes = if line.trim_ascii_start().is_empty() { blank_bytes + line.len() } else { 0 };
            check_blank(blank_bytes)?;
            line.pop_if(|last| *last == b'\n');
            line.pop_if(|last| *last == b'\r');
            if !line.is_empty() && visit(InputEntry::Text(&line), position)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
    }
}

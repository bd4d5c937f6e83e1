//! Rows by period, in the order in which they came, until there are enough for a row group or their period is complete.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::rows::RUN_BYTES;
use crate::ExportError;
use crate::scratch::{Scratch, Spilled};
use crate::table::Period;

pub(super) struct Piles {
    piles: BTreeMap<Period, Pile>,
    memory_bytes: usize,
    scratch: Scratch,
}

#[derive(Default)]
struct Pile {
    /// These came before those in memory.
    spilled: VecDeque<Spilled>,
    in_memory: VecDeque<Vec<u8>>,
    size_bytes: usize,
}

/// The rows of one row group.
#[derive(Default)]
pub(super) struct Group {
    spilled: Vec<Spilled>,
    in_memory: Vec<Vec<u8>>,
}

impl Piles {
    pub fn new(scratch: Scratch) -> Self {
        Self { piles: BTreeMap::new(), memory_bytes: 0, scratch }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn total_bytes(&self) -> u64 {
        self.piles.values().map(|pile| pile.size_bytes as u64).sum()
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.scratch.total_bytes()
    }

    pub fn first_period(&self) -> Option<Period> {
        self.piles.keys().next().copied()
    }

    pub fn size_bytes(&self, period: Period) -> usize {
        self.piles.get(&period).map_or(0, |pile| pile.size_bytes)
    }

    pub fn add(&mut self, period: Period, rows: &[u8]) {
        let pile = self.piles.entry(period).or_default();
        pile.size_bytes += rows.len();
        if let Some(last) = pile.in_memory.back_mut().filter(|last| last.capacity() - last.len() >= rows.len()) {
            return last.extend_from_slice(rows);
        }
        // With thousands of periods, most hold little.
        let room_bytes = pile.in_memory.back().map_or(0, |last| (2 * last.capacity()).min(RUN_BYTES)).max(rows.len());
        let chunk = pile.in_memory.push_back_mut(Vec::with_capacity(room_bytes));
        chunk.extend_from_slice(rows);
        self.memory_bytes += chunk.capacity();
    }

    /// The period's first rows, up to `size_bytes` or a little more.
    pub fn take(&mut self, period: Period, size_bytes: usize) -> Group {
        let (mut group, pile) = (Group::default(), self.piles.entry(period).or_default());
        let keep_bytes = pile.size_bytes.saturating_sub(size_bytes);
        while pile.size_bytes > keep_bytes {
            if let Some(spilled) = pile.spilled.pop_front() {
                pile.size_bytes -= group.spilled.push_mut(spilled).plain_bytes as usize;
            } else if let Some(chunk) = pile.in_memory.pop_front() {
                self.memory_bytes -= chunk.capacity();
                pile.size_bytes -= group.in_memory.push_mut(chunk).len();
            }
        }
        if pile.size_bytes == 0 {
            self.piles.remove(&period);
        }
        group
    }

    /// Moves the largest piles to the disk until `keep_bytes` are left in memory. Blocks.
    pub fn spill(&mut self, keep_bytes: usize) -> Result<(), ExportError> {
        let mut piles: Vec<_> = self.piles.values_mut().collect();
        piles.sort_by_cached_key(|pile| Reverse(pile.in_memory.iter().map(Vec::len).sum::<usize>()));
        let mut joined = Vec::new();
        for pile in piles {
            if self.memory_bytes <= keep_bytes {
                break;
            }
            let mut chunks = std::mem::take(&mut pile.in_memory);
            while let Some(chunk) = chunks.pop_front() {
                self.memory_bytes -= chunk.capacity();
                joined.extend_from_slice(&chunk);
                if joined.len() >= 4 * RUN_BYTES || chunks.is_empty() {
                    pile.spilled.push_back(self.scratch.put(&joined)?);
                    joined.clear();
                }
            }
        }
        Ok(())
    }
}

impl Group {
    /// Blocks. Each chunk's memory is free once the next is taken.
    pub fn into_chunks(self) -> impl Iterator<Item = Result<Vec<u8>, ExportError>> {
        self.spilled.into_iter().map(Spilled::read).chain(self.in_memory.into_iter().map(Ok))
    }
}

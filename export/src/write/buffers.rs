//! Buffers rows by period, in arrival order, until there are enough for a row group or their period is complete.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::rows::SLICE_BYTES;
use crate::ExportError;
use crate::spill::{SpillWriter, SpilledChunk};
use crate::table::Period;

/// The buffered rows of all periods, in memory and on disk.
pub(super) struct RowBuffers {
    buffers: BTreeMap<Period, PeriodBuffer>,
    memory_bytes: usize,
    spill: SpillWriter,
}

/// One period's buffered rows, as chunks of packed rows.
#[derive(Default)]
struct PeriodBuffer {
    /// The spilled chunks, whose rows come before those in memory.
    spilled: VecDeque<SpilledChunk>,
    in_memory: VecDeque<Vec<u8>>,
    size_bytes: usize,
}

/// The rows for one row group, taken out of their period's buffer.
#[derive(Default)]
pub(super) struct BufferedRows {
    spilled: Vec<SpilledChunk>,
    in_memory: Vec<Vec<u8>>,
}

impl RowBuffers {
    pub fn new(spill: SpillWriter) -> Self {
        Self { buffers: BTreeMap::new(), memory_bytes: 0, spill }
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn total_bytes(&self) -> u64 {
        self.buffers.values().map(|buffer| buffer.size_bytes as u64).sum()
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.spill.total_bytes()
    }

    pub fn first_period(&self) -> Option<Period> {
        self.buffers.keys().next().copied()
    }

    pub fn size_bytes(&self, period: Period) -> usize {
        self.buffers.get(&period).map_or(0, |buffer| buffer.size_bytes)
    }

    pub fn add(&mut self, period: Period, rows: &[u8]) {
        let buffer = self.buffers.entry(period).or_default();
        buffer.size_bytes += rows.len();
        if let Some(last) = buffer.in_memory.back_mut().filter(|last| last.capacity() - last.len() >= rows.len()) {
            return last.extend_from_slice(rows);
        }
        // Chunks start small and double in size, since with thousands of periods most hold little.
        let capacity_bytes =
            buffer.in_memory.back().map_or(0, |last| (2 * last.capacity()).min(SLICE_BYTES)).max(rows.len());
        let chunk = buffer.in_memory.push_back_mut(Vec::with_capacity(capacity_bytes));
        chunk.extend_from_slice(rows);
        self.memory_bytes += chunk.capacity();
    }

    /// Removes the period's first rows, up to `size_bytes` or a little more.
    pub fn take(&mut self, period: Period, size_bytes: usize) -> BufferedRows {
        let (mut group, buffer) = (BufferedRows::default(), self.buffers.entry(period).or_default());
        let keep_bytes = buffer.size_bytes.saturating_sub(size_bytes);
        while buffer.size_bytes > keep_bytes {
            if let Some(spilled) = buffer.spilled.pop_front() {
                buffer.size_bytes -= group.spilled.push_mut(spilled).plain_bytes as usize;
            } else if let Some(chunk) = buffer.in_memory.pop_front() {
                self.memory_bytes -= chunk.capacity();
                buffer.size_bytes -= group.in_memory.push_mut(chunk).len();
            }
        }
        if buffer.size_bytes == 0 {
            self.buffers.remove(&period);
        }
        group
    }

    /// Spills the largest buffers to disk until at most `keep_bytes` are left in memory. This blocks.
    pub fn spill(&mut self, keep_bytes: usize) -> Result<(), ExportError> {
        let mut buffers: Vec<_> = self.buffers.values_mut().collect();
        buffers.sort_by_cached_key(|buffer| Reverse(buffer.in_memory.iter().map(Vec::len).sum::<usize>()));
        let mut joined = Vec::new();
        for buffer in buffers {
            if self.memory_bytes <= keep_bytes {
                break;
            }
            let mut chunks = std::mem::take(&mut buffer.in_memory);
            while let Some(chunk) = chunks.pop_front() {
                self.memory_bytes -= chunk.capacity();
                joined.extend_from_slice(&chunk);
                if joined.len() >= 4 * SLICE_BYTES || chunks.is_empty() {
                    buffer.spilled.push_back(self.spill.put(&joined)?);
                    joined.clear();
                }
            }
        }
        Ok(())
    }
}

impl BufferedRows {
    /// Gives the chunks in order, and blocks to read those on disk. Each chunk's memory is free once the next is taken.
    pub fn into_chunks(self) -> impl Iterator<Item = Result<Vec<u8>, ExportError>> {
        self.spilled.into_iter().map(|chunk| chunk.read()).chain(self.in_memory.into_iter().map(Ok))
    }
}

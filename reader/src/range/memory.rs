//! The budget for decompressed records, and for what is made of them.

use std::sync::Arc;

use bytes::Bytes;
use siltlog_store::{Budget, Grant};
use tokio::sync::Semaphore;

#[derive(Clone)]
pub(crate) struct Decompression {
    budget: Budget,
    /// Lets in one scan at a time that needs more than the whole budget. It so holds up only others of its kind.
    oversized: Budget,
    /// Turns at the cores, so that scans do not take every thread from the store's files.
    pub(super) turns: Arc<Semaphore>,
}

/// A scan's grant. Hold it until the sink's output is counted in another budget.
#[derive(Debug)]
pub struct Memory {
    _grant: Grant,
    size_bytes: usize,
    is_oversized: bool,
}

/// Bytes that keep a grant until the last of them is dropped.
struct Attached {
    bytes: Bytes,
    _memory: Memory,
}

/// A scan ends once its sink holds this much.
pub(super) const OUTPUT_BYTES: usize = 4 << 20;
/// What a scan asks for at first. It covers the output, a usual decoder, and records of up to 256 KiB.
pub(super) const FIRST_GRANT_BYTES: usize = OUTPUT_BYTES + (4 << 20);
/// A record is held as it is, and in the output at up to one and a half times its size. A filter's copy is gone by then.
const COPIES_PER_RECORD: usize = 3;

/// What a scan needs to read a record with a decoder. It grows in few steps, since each may start a batch again.
pub(super) fn needed_bytes(decoder_bytes: usize, record_bytes: usize) -> usize {
    OUTPUT_BYTES + decoder_bytes.next_multiple_of(1 << 20) + COPIES_PER_RECORD * record_bytes.next_power_of_two()
}

impl Decompression {
    pub fn new(memory_bytes: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            budget: Budget::new(memory_bytes.max(2 * FIRST_GRANT_BYTES)),
            oversized: Budget::new(1),
            turns: Arc::new(Semaphore::new(cores)),
        }
    }

    /// The caller must hold no other [`Memory`], or two scans could wait for each other.
    pub(super) async fn take(&self, size_bytes: usize) -> Memory {
        let (budget, is_oversized) = self.budget_for(size_bytes);
        Memory { _grant: budget.take(size_bytes).await, size_bytes, is_oversized }
    }

    /// Makes `memory` cover `size_bytes` if that takes no wait, and returns whether it does.
    pub(super) fn try_grow(&self, memory: &mut Memory, size_bytes: usize) -> bool {
        if size_bytes <= memory.size_bytes || memory.is_oversized {
            return true;
        }
        let (budget, is_oversized) = self.budget_for(size_bytes);
        budget.try_take(size_bytes).map(|grant| *memory = Memory { _grant: grant, size_bytes, is_oversized }).is_some()
    }

    fn budget_for(&self, size_bytes: usize) -> (&Budget, bool) {
        if size_bytes <= self.budget.total_bytes() { (&self.budget, false) } else { (&self.oversized, true) }
    }
}

impl Memory {
    /// Gives the grant back, unless `output` has a record that is too large for any budget to count. Then the grant
    /// lasts as long as `output`, so that there is only one such record in memory at a time.
    pub fn release_with(self, output: Bytes) -> Bytes {
        if self.is_oversized && output.len() > 2 * OUTPUT_BYTES {
            return Bytes::from_owner(Attached { bytes: output, _memory: self });
        }
        output
    }
}

impl AsRef<[u8]> for Attached {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

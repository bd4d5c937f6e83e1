//! Divides `--memory` among the parts of a node.

/// The memory that each part of a node may use. What the shares leave over is for the manifest.
pub(super) struct MemoryShares {
    /// The memory for the compactor role. See [`Self::table_bytes`].
    pub compactor_bytes: usize,
    /// The memory for records on their way from a mirror's source to the store.
    pub mirror_bytes: usize,
    /// The memory for large requests that are still arriving.
    pub receive_bytes: usize,
    /// The memory for HTTP responses that their clients have not read yet.
    pub response_bytes: usize,
    /// The memory for records that have been received but not yet acknowledged.
    pub writer_bytes: usize,
    /// The memory for other writers' submissions, while this node is the sequencer.
    pub forwarded_bytes: usize,
    /// The memory for the block cache and for fetches.
    pub reader_bytes: usize,
    /// The memory for the SSD cache's buffers.
    pub disk_buffer_bytes: usize,
}

/// This much is kept back for the program, its connections and the allocator, as long as [`MIN_SHARED_BYTES`] are left
/// to share.
const RESERVE_BYTES: u64 = 48 << 20;
const MIN_SHARED_BYTES: u64 = 128 << 20;
/// The compactor's share on a node that has other roles too. A node that is only a compactor gives it everything.
const COMPACTOR_PERCENT: u64 = 25;

impl MemoryShares {
    pub fn of(memory_bytes: u64, serves_kafka: bool, has_compactor: bool) -> Self {
        let shared_bytes = memory_bytes - memory_bytes.saturating_sub(MIN_SHARED_BYTES).min(RESERVE_BYTES);
        let serving_bytes = shared_bytes * (100 - if has_compactor { COMPACTOR_PERCENT } else { 0 }) / 100;
        let percent = |percent: u64| (serving_bytes * percent / 100) as usize;
        Self {
            compactor_bytes: if serves_kafka { shared_bytes * COMPACTOR_PERCENT / 100 } else { memory_bytes } as usize,
            mirror_bytes: 0,
            receive_bytes: percent(10),
            response_bytes: percent(3),
            writer_bytes: percent(28),
            forwarded_bytes: percent(4),
            reader_bytes: percent(45),
            disk_buffer_bytes: percent(8).min(64 << 20),
        }
    }

    /// Gives a third of the compactor's share to a mirror.
    pub fn with_mirror(self) -> Self {
        let mirror_bytes = self.compactor_bytes / 3;
        Self { mirror_bytes, compactor_bytes: self.compactor_bytes - mirror_bytes, ..self }
    }

    /// The part of `compactor_bytes` that goes to tables, while the store has any.
    pub fn table_bytes(&self) -> usize {
        self.compactor_bytes / 2
    }
}

//! How `--memory` is divided.

/// In bytes. What they leave is for the manifest.
pub(super) struct Shares {
    pub compactor: usize,
    /// Requests on their way in.
    pub arriving: usize,
    /// HTTP answers on their way out.
    pub leaving: usize,
    pub writer: usize,
    /// Other writers' submissions, at the sequencer.
    pub forwarded: usize,
    pub reader: usize,
    /// The SSD cache's buffers.
    pub disk: usize,
}

/// Kept back for the program, its connections and the allocator, as far as that leaves [`LEAST_SHARED_BYTES`].
const RESERVE_BYTES: u64 = 48 << 20;
const LEAST_SHARED_BYTES: u64 = 128 << 20;
/// For a compactor beside other roles.
const COMPACTOR_PERCENT: u64 = 25;

impl Shares {
    pub fn of(memory_bytes: u64, serves_kafka: bool, has_compactor: bool) -> Self {
        let shared_bytes = memory_bytes - memory_bytes.saturating_sub(LEAST_SHARED_BYTES).min(RESERVE_BYTES);
        let serving_bytes = shared_bytes * (100 - if has_compactor { COMPACTOR_PERCENT } else { 0 }) / 100;
        let percent = |percent: u64| (serving_bytes * percent / 100) as usize;
        Self {
            compactor: if serves_kafka { shared_bytes * COMPACTOR_PERCENT / 100 } else { memory_bytes } as usize,
            arriving: percent(10),
            leaving: percent(3),
            writer: percent(28),
            forwarded: percent(4),
            reader: percent(45),
            disk: percent(8).min(64 << 20),
        }
    }
}

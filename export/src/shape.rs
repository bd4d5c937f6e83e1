//! How the memory is shared out, and how large things get.

pub const MIN_MEMORY_BYTES: usize = 64 * MIB;
/// With less than this there is no room for the allocator to keep what is freed, and it must be told not to.
pub const TIGHT_MEMORY_BYTES: usize = 256 * MIB;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    /// How many jobs read records at once, and how many encode row groups.
    pub workers: usize,
    /// Of the blocks that one job reads, and of the records in each piece of its output.
    pub job_bytes: usize,
    pub jobs_ahead: usize,
    /// For blocks that jobs share, and for the index.
    pub reader_bytes: usize,
    /// For rows that wait for the rest of their period. A range no larger than this is also read only once.
    pub piles_bytes: usize,
    /// Of the records in a row group.
    pub group_bytes: usize,
    /// A row group ends early at this many JSON values, since one of two bytes takes over twenty while it is encoded.
    pub group_values: usize,
    /// How many periods may be written while more of their rows are still to come.
    pub open_periods: usize,
    pub upload_bytes: usize,
    pub part_bytes: usize,
    /// A file ends here, unless less than half as much is left of its period.
    pub file_bytes: usize,
    /// A file's footer, which has an entry for each column of each row group, is in memory until it ends.
    pub file_chunks: usize,
    /// For sorting keys, before any rows are kept.
    pub keys_bytes: usize,
    pub survivors_bytes: usize,
}

const MIB: usize = 1 << 20;
/// What the process takes beside its work.
const PROGRAM_BYTES: usize = 24 * MIB;
/// For the S3 client and its connections' buffers.
const HTTP_BYTES: usize = 10 * MIB;
/// Both, with what the allocator keeps.
const ALLOCATOR_BYTES: usize = 64 * MIB;

impl Shape {
    pub fn new(total_bytes: usize, cores: usize, is_local: bool) -> Self {
        let program_bytes = PROGRAM_BYTES + if is_local { 0 } else { HTTP_BYTES };
        let memory_bytes = total_bytes - if total_bytes < TIGHT_MEMORY_BYTES { program_bytes } else { ALLOCATOR_BYTES };
        let workers = cores.min((total_bytes / (128 * MIB)).max(2)).max(1);
        // A directory has no latency to hide, and small jobs stay in the processor's caches.
        let job_bytes = (memory_bytes / 128).clamp(MIB / 2, if is_local { MIB } else { 4 * MIB });
        let group_bytes = (memory_bytes / 8 / workers).min(128 * MIB);
        Self {
            workers,
            job_bytes,
            jobs_ahead: (memory_bytes / 12 / job_bytes).clamp(2, if is_local { 2 * workers } else { 32 }),
            reader_bytes: memory_bytes / 8,
            piles_bytes: memory_bytes / 4,
            group_bytes,
            group_values: group_bytes / 16,
            open_periods: (total_bytes / (128 * MIB)).clamp(1, 8),
            upload_bytes: (memory_bytes / 12).min(256 * MIB),
            part_bytes: if memory_bytes < 256 * MIB { siltlog_store::MIN_PART_BYTES } else { 8 * MIB },
            file_bytes: 256 * MIB,
            file_chunks: memory_bytes / 16 / 1024,
            keys_bytes: memory_bytes / 4,
            survivors_bytes: total_bytes / 8,
        }
    }
}

//! Divides `--memory` among the parts of an export, and sets the sizes of jobs, row groups and files.

/// The least `--memory` that is accepted.
pub const MIN_MEMORY_BYTES: usize = 64 * MIB;
/// With less memory than this, there is no room for the allocator to keep freed memory, and it must be told not to.
pub const TIGHT_MEMORY_BYTES: usize = 256 * MIB;

/// The memory budgets and size limits of one run.
#[derive(Debug, Clone, Copy)]
pub struct ExportLimits {
    /// How many jobs read records at once, and how many encode row groups.
    pub workers: usize,
    /// The size of the blocks that one job reads. Each of its accumulators takes up to twice as much of records.
    pub job_bytes: usize,
    /// How many jobs' blocks are loaded ahead of the workers.
    pub jobs_ahead: usize,
    /// The reader's memory, for the index and for blocks that jobs share.
    pub reader_bytes: usize,
    /// The memory for rows that wait for the rest of their period. A range no larger than this is also cached, so that
    /// it is read from the store only once.
    pub row_buffer_bytes: usize,
    /// The size of the records in one row group.
    pub row_group_bytes: usize,
    /// A row group ends early at this many JSON values, since a value of two bytes takes over twenty while it is
    /// encoded.
    pub row_group_values: usize,
    /// How many periods may be written while more of their rows are still to come.
    pub open_periods: usize,
    /// The memory for uploads in flight.
    pub upload_bytes: usize,
    /// The size of one part of a multipart upload.
    pub part_bytes: usize,
    /// A file ends at this size, unless less than half as much is left of its period.
    pub file_bytes: usize,
    /// A file also ends at this many column chunks, since its footer has an entry for each and stays in memory until
    /// then.
    pub file_column_chunks: usize,
    /// The memory for sorting keys, which is done before any rows are buffered.
    pub key_sort_bytes: usize,
    /// The memory for the offsets of each key's latest record.
    pub latest_offsets_bytes: usize,
    /// The memory for finding the large values that latest change events lack, once the keys have been sorted.
    pub unavailable_values_bytes: usize,
}

const MIB: usize = 1 << 20;
/// The memory that the process takes before it does any work.
const PROGRAM_BYTES: usize = 28 * MIB;
/// The memory for the S3 client and its connections' buffers.
const HTTP_BYTES: usize = 10 * MIB;
/// The two above, together with the freed memory that the allocator keeps.
const ALLOCATOR_BYTES: usize = 64 * MIB;

impl ExportLimits {
    /// `is_local` says that the log is in a directory.
    pub fn new(total_bytes: usize, cores: usize, is_local: bool) -> Self {
        let program_bytes = PROGRAM_BYTES + if is_local { 0 } else { HTTP_BYTES };
        let memory_bytes = total_bytes - if total_bytes < TIGHT_MEMORY_BYTES { program_bytes } else { ALLOCATOR_BYTES };
        Self::divide(total_bytes, memory_bytes, cores, is_local)
    }

    /// The limits for work that has `memory_bytes` to itself, in a process that does other things too.
    pub fn within(memory_bytes: usize, cores: usize, is_local: bool) -> Self {
        Self::divide(memory_bytes, memory_bytes, cores, is_local)
    }

    fn divide(total_bytes: usize, memory_bytes: usize, cores: usize, is_local: bool) -> Self {
        let workers = cores.min((total_bytes / (128 * MIB)).max(2)).max(1);
        // A directory has no latency to hide, and small jobs stay in the processor's caches.
        let job_bytes = (memory_bytes / 128).clamp(MIB / 2, if is_local { MIB } else { 4 * MIB });
        let row_group_bytes = (memory_bytes / 8 / workers).min(128 * MIB);
        Self {
            workers,
            job_bytes,
            jobs_ahead: (memory_bytes / 12 / job_bytes).clamp(2, if is_local { 2 * workers } else { 32 }),
            reader_bytes: memory_bytes / 8,
            row_buffer_bytes: memory_bytes / 4,
            row_group_bytes,
            row_group_values: row_group_bytes / 16,
            open_periods: (total_bytes / (128 * MIB)).clamp(1, 8),
            upload_bytes: (memory_bytes / 12).min(256 * MIB),
            part_bytes: if memory_bytes < 256 * MIB { siltlog_store::MIN_PART_BYTES } else { 8 * MIB },
            file_bytes: 256 * MIB,
            file_column_chunks: memory_bytes / 16 / 1024,
            key_sort_bytes: memory_bytes / 4,
            latest_offsets_bytes: total_bytes / 8,
            unavailable_values_bytes: memory_bytes / 4,
        }
    }
}

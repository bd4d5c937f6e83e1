//! How the memory is shared out, and how large things get.

pub const MIN_MEMORY_BYTES: usize = 64 * MIB;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    /// How many jobs read records at once, and how many encode row groups.
    pub workers: usize,
    /// Of the blocks that one job reads, and of the records in each piece of its output.
    pub job_bytes: usize,
    pub jobs_ahead: usize,
    /// For blocks that jobs share, and for the index.
    pub reader_bytes: usize,
    /// For rows that wait for the rest of their date. A range no larger than this is also read only once.
    pub piles_bytes: usize,
    /// Of the records in a row group.
    pub group_bytes: usize,
    /// How many dates may be written while more of their rows are still to come.
    pub open_dates: usize,
    pub upload_bytes: usize,
    pub part_bytes: usize,
    /// A file ends here, unless less than half as much is left of its date.
    pub file_bytes: usize,
    /// A file's footer, which has an entry for each column of each row group, is in memory until it ends.
    pub file_chunks: usize,
    /// For sorting keys, before any rows are kept.
    pub keys_bytes: usize,
    pub survivors_bytes: usize,
}

const MIB: usize = 1 << 20;

impl Shape {
    pub fn new(memory_bytes: usize, cores: usize) -> Self {
        let workers = cores.min((memory_bytes / (128 * MIB)).max(2)).max(1);
        let job_bytes = (memory_bytes / 256).clamp(MIB / 2, 4 * MIB);
        let open_dates = (memory_bytes / (128 * MIB)).clamp(1, 8);
        Self {
            workers,
            job_bytes,
            jobs_ahead: (memory_bytes / 16 / job_bytes).clamp(2, 32),
            reader_bytes: memory_bytes / 8,
            piles_bytes: memory_bytes / 5,
            group_bytes: (memory_bytes / 10 / workers).min(128 * MIB),
            open_dates,
            upload_bytes: (memory_bytes / 16).min(256 * MIB),
            part_bytes: if memory_bytes < 256 * MIB { siltlog_store::MIN_PART_BYTES } else { 8 * MIB },
            file_bytes: 256 * MIB,
            file_chunks: memory_bytes / 16 / 1024,
            keys_bytes: memory_bytes / 4,
            survivors_bytes: memory_bytes / 8,
        }
    }
}

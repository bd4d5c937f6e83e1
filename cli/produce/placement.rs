//! Chooses each record's partition. The choice depends only on the input and the run's id, which `--resume` relies on.

use siltlog_segment::Record;
use siltlog_writer::partition_of;

pub struct Placement {
    partition_count: u32,
    /// From `--partition`.
    fixed: Option<u32>,
    first_keyless_turn: u64,
    keyless_bytes: u64,
}

/// Records with no key stay on one partition for this much, and then move on.
const KEYLESS_TURN_BYTES: u64 = 1 << 20;
/// It stands for a record's framing, whose true size depends on its timestamp.
const RECORD_OVERHEAD_BYTES: u64 = 16;

impl Placement {
    pub fn new(partition_count: u32, fixed: Option<u32>, first_keyless_turn: u64) -> Self {
        Self { partition_count, fixed, first_keyless_turn, keyless_bytes: 0 }
    }

    /// `named` is the partition that the record itself names.
    pub fn place(&mut self, record: &Record<'_>, named: Option<u32>) -> u32 {
        let count = self.partition_count;
        match (self.fixed.or(named.filter(|named| *named < count)), record.key, named) {
            (Some(partition), ..) => partition,
            (None, Some(key), _) => partition_of(key, count),
            (None, None, Some(named)) => named % count,
            (None, None, None) => {
                let turn = self.first_keyless_turn + self.keyless_bytes / KEYLESS_TURN_BYTES;
                self.keyless_bytes += RECORD_OVERHEAD_BYTES + record.value.map_or(0, <[u8]>::len) as u64;
                (turn % u64::from(count)) as u32
            }
        }
    }
}

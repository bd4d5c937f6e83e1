//! Chooses each record's partition. The choice depends only on the input and the run's id, which `--resume` relies on.

use siltlog_segment::Record;
use siltlog_writer::partition_of;

/// The partitioner for one run.
pub struct Placement {
    partition_count: u32,
    /// The partition that `--partition` gives to every record.
    fixed: Option<u32>,
    /// The partition on which records without keys begin, before it is reduced modulo the partition count.
    first_keyless_partition: u64,
    keyless_bytes: u64,
}

/// Records with no key stick to one partition for this many bytes, and then move to the next.
const STICKY_BYTES: u64 = 1 << 20;
/// A fixed size for a record's framing. The true size depends on the timestamp, which may differ when a run is resumed.
const RECORD_OVERHEAD_BYTES: u64 = 16;

impl Placement {
    pub fn new(partition_count: u32, fixed: Option<u32>, first_keyless_partition: u64) -> Self {
        Self { partition_count, fixed, first_keyless_partition, keyless_bytes: 0 }
    }

    /// Returns the record's partition. `named` is the partition that the record itself names, if any.
    pub fn place(&mut self, record: &Record<'_>, named: Option<u32>) -> u32 {
        let count = self.partition_count;
        match (self.fixed.or(named.filter(|named| *named < count)), record.key, named) {
            (Some(partition), ..) => partition,
            (None, Some(key), _) => partition_of(key, count),
            (None, None, Some(named)) => named % count,
            (None, None, None) => {
                let sticky = self.first_keyless_partition + self.keyless_bytes / STICKY_BYTES;
                self.keyless_bytes += RECORD_OVERHEAD_BYTES + record.value.map_or(0, <[u8]>::len) as u64;
                (sticky % u64::from(count)) as u32
            }
        }
    }
}

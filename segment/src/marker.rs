//! Transaction markers: the control batches that commit or abort a transaction in a partition.

use bytes::Bytes;
use siltlog_metadata::{Offset, ProducerEpoch};

use crate::batch::{at, field, flag, set};
use crate::{Batch, BatchBuilder, BatchSequence, Codec, PlacedBatch, Record};

impl Batch {
    /// Encodes a marker, which commits the producer's transaction if `commits` is true and otherwise aborts it.
    pub fn marker(producer_id: i64, producer_epoch: ProducerEpoch, commits: bool, timestamp_ms: i64) -> Bytes {
        // The key and the value each begin with a version of two bytes. The key then has the outcome, and the value has
        // the coordinator's epoch.
        let (key, value) = ([0, 0, 0, u8::from(commits)], [0; 6]);
        let mut builder = BatchBuilder::default();
        builder.push(&Record { timestamp_ms, key: Some(&key), value: Some(&value), ..Record::default() });
        let sequence = BatchSequence { producer_id, producer_epoch: producer_epoch.to_wire(), base_sequence: -1 };
        builder.finish_with_flags(Codec::None, Some(sequence), flag::TRANSACTIONAL | flag::CONTROL)
    }

    pub fn is_marker(&self) -> bool {
        self.attributes() & flag::CONTROL != 0
    }

    /// The id of the producer whose transaction this batch belongs to or ends. It is `None` outside a transaction.
    pub fn transactional_producer_id(&self) -> Option<i64> {
        self.sequence().filter(|_| self.is_transactional()).map(|sequence| sequence.producer_id)
    }
}

impl PlacedBatch {
    /// Like [`Self::seal_into`], for a marker that aborts the records from `first_offset` on. The distance back to that
    /// offset is stored in the leader epoch field, outside the CRC, so that the index can be rebuilt from the batches.
    pub fn seal_abort_into(&self, first_offset: Offset, block: &mut Vec<u8>) {
        let start = block.len();
        self.seal_into(block);
        let reach = u32::try_from(self.base_offset - first_offset).unwrap_or(u32::MAX);
        set(&mut block[start..], at::LEADER_EPOCH, &reach.to_be_bytes());
    }

    /// If this is a sealed marker that aborts records, returns how many offsets before the marker they begin. A
    /// distance too large to store is `u32::MAX`.
    pub fn abort_reach(&self) -> Option<u32> {
        let reach = u32::from_be_bytes(field(self.batch.bytes(), at::LEADER_EPOCH));
        (self.batch.is_marker() && reach > 0).then_some(reach)
    }
}

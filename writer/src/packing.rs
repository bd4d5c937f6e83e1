//! Makes batches of loose records, for the doors that do not receive them ready made.

use std::collections::BTreeMap;

use bytes::Bytes;
use siltlog_metadata::TopicConfig;
use siltlog_segment::{BLOCK_BYTES, BatchBuilder, Codec, Record, Sequence};

use crate::{AppendError, check_size};

#[derive(Default)]
pub struct Packing {
    open: BTreeMap<u32, BatchBuilder>,
    full: Vec<(u32, BatchBuilder)>,
}

/// The Java client's choice.
pub fn partition_of(key: &[u8], partition_count: u32) -> u32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) % partition_count
}

impl Packing {
    /// Refuses a record that is too large for the topic even in a batch of its own.
    pub fn push(&mut self, config: &TopicConfig, partition: u32, record: &Record<'_>) -> Result<(), AppendError> {
        let room_bytes = config.max_batch_bytes.min(BLOCK_BYTES);
        let has_room = |builder: &&mut BatchBuilder| builder.size_bytes() + record.max_encoded_bytes() <= room_bytes;
        if let Some(builder) = self.open.get_mut(&partition).filter(has_room) {
            builder.push(record);
            return Ok(());
        }
        let mut builder = BatchBuilder::default();
        builder.push(record);
        check_size(config, builder.size_bytes())?;
        self.full.extend(self.open.insert(partition, builder).map(|full| (partition, full)));
        Ok(())
    }

    /// Uncompressed batches with their partitions, each partition's in order.
    pub fn finish(self) -> impl Iterator<Item = (u32, Bytes)> {
        self.finish_with(|_, _| None)
    }

    /// As [`Self::finish`], with the sequence that `sequence_of` gives for each batch's partition and count of records.
    pub fn finish_with(
        self,
        mut sequence_of: impl FnMut(u32, i32) -> Option<Sequence>,
    ) -> impl Iterator<Item = (u32, Bytes)> {
        self.full.into_iter().chain(self.open).map(move |(partition, builder)| {
            let sequence = sequence_of(partition, builder.record_count());
            (partition, builder.finish(Codec::None, sequence))
        })
    }
}

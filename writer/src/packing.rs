//! Builds batches from single records, for the HTTP API and the command line, which do not receive ready-made batches.

use std::collections::BTreeMap;

use bytes::Bytes;
use siltlog_metadata::TopicConfig;
use siltlog_segment::{BLOCK_BYTES, BatchBuilder, BatchSequence, Codec, Record};

use crate::{AppendError, check_size};

/// Packs records into batches that fit their topic's size limit, with one open batch for each partition.
#[derive(Default)]
pub struct BatchPacker {
    open: BTreeMap<u32, BatchBuilder>,
    full: Vec<(u32, BatchBuilder)>,
}

/// The partition that the Java client's default partitioner chooses for `key`.
pub fn partition_of(key: &[u8], partition_count: u32) -> u32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) % partition_count
}

impl BatchPacker {
    /// Adds a record to its partition's open batch, or starts another. Fails if the record is too large for the topic
    /// even in a batch of its own.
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

    /// Returns the uncompressed batches with their partitions. Each partition's batches are in order.
    pub fn finish(self) -> impl Iterator<Item = (u32, Bytes)> {
        self.finish_with(|_, _| None)
    }

    /// As [`Self::finish`], with the sequence that `sequence_of` gives for each batch's partition and count of records.
    pub fn finish_with(
        self,
        mut sequence_of: impl FnMut(u32, i32) -> Option<BatchSequence>,
    ) -> impl Iterator<Item = (u32, Bytes)> {
        self.full.into_iter().chain(self.open).map(move |(partition, builder)| {
            let sequence = sequence_of(partition, builder.record_count());
            (partition, builder.finish(Codec::None, sequence))
        })
    }
}

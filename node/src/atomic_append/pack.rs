//! Checks a request's records, chooses their partitions and packs them into batches.

use siltlog_metadata::TopicConfig;
use siltlog_records::validate::TopicValidator;
use siltlog_writer::{AppendError, BatchPacker, check_record, partition_of};

use super::request::{AppendRequestError, RecordSource};

/// Chooses partitions as Kafka's Java producer does for records with a key. All records without one share a partition.
#[derive(Clone, Copy)]
pub(super) struct Partitioner {
    pub partition_count: u32,
    /// Chooses the partition of the records that have no key.
    pub keyless_hash: u32,
}

impl Partitioner {
    fn partition(self, chosen: Option<u32>, key: Option<&[u8]>) -> Result<u32, AppendRequestError> {
        let partition_count = self.partition_count;
        match (chosen, key) {
            (Some(partition), _) if partition >= partition_count => {
                Err(AppendRequestError::NoSuchPartition { partition, partition_count })
            }
            (Some(partition), _) => Ok(partition),
            (None, Some(key)) => Ok(partition_of(key, partition_count)),
            (None, None) => Ok(self.keyless_hash % partition_count),
        }
    }

    /// Returns the partition of each record.
    pub fn partitions<R: RecordSource>(self, records: &R) -> Result<Vec<u32>, R::Error> {
        let mut partitions = Vec::new();
        records.for_each(0, |chosen, record| self.partition(chosen, record.key).map(|found| partitions.push(found)))?;
        Ok(partitions)
    }

    /// Checks every record against the topic's settings and schemas. Returns the partition of each, and the batches.
    pub fn pack<R: RecordSource>(
        self,
        records: &R,
        config: &TopicConfig,
        mut schemas: Option<TopicValidator<'_>>,
        now_ms: i64,
    ) -> Result<(Vec<u32>, BatchPacker), R::Error> {
        let (mut partitions, mut packer) = (Vec::new(), BatchPacker::default());
        records.for_each(now_ms, |chosen, record| {
            check_record(config, record, now_ms)?;
            if let Some(Err(reason)) = schemas.as_mut().map(|schemas| schemas.check(record)) {
                return Err(AppendError::SchemaMismatch { records: vec![partitions.len() as i32], reason }.into());
            }
            let partition = self.partition(chosen, record.key)?;
            partitions.push(partition);
            Ok(packer.push(config, partition, record)?)
        })?;
        Ok((partitions, packer))
    }
}

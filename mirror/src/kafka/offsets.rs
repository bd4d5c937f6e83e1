//! Asks a leader where its partitions begin and end.

use std::collections::BTreeMap;

use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use siltlog_metadata::Offset;

use super::brokers::Brokers;
use super::codes;
use super::topology::{Routed, by_topic, label, topic_name};
use crate::SourceError;
use crate::source::{SourceOffsets, SourcePartition};

const EARLIEST: i64 = -2;
const LATEST: i64 = -1;
const READ_UNCOMMITTED: i8 = 0;
pub(super) const READ_COMMITTED: i8 = 1;
/// The replica id by which a client says that it is not a broker.
pub(super) const CONSUMER: i32 = -1;

pub(super) async fn list(
    brokers: &Brokers,
    address: String,
    partitions: Vec<Routed<'_, SourcePartition>>,
) -> Result<Vec<Result<SourceOffsets, SourceError>>, SourceError> {
    // Each offset only grows, so asking in this order keeps them in order too.
    let starts = list_one(brokers, &address, &partitions, EARLIEST, READ_UNCOMMITTED).await?;
    let stables = list_one(brokers, &address, &partitions, LATEST, READ_COMMITTED).await?;
    let ends = list_one(brokers, &address, &partitions, LATEST, READ_UNCOMMITTED).await?;
    let offsets = starts.into_iter().zip(stables).zip(ends).map(|((start, stable), end)| {
        Ok(SourceOffsets { start_offset: start?, stable_offset: stable?, end_offset: end? })
    });
    Ok(offsets.collect())
}

async fn list_one(
    brokers: &Brokers,
    address: &str,
    partitions: &[Routed<'_, SourcePartition>],
    timestamp: i64,
    isolation_level: i8,
) -> Result<Vec<Result<Offset, SourceError>>, SourceError> {
    let request = |_| {
        let topics = by_topic(partitions).map(|(first, run)| {
            let partitions = run.iter().map(|routed| {
                ListOffsetsPartition::default()
                    .with_partition_index(routed.partition.index as i32)
                    .with_current_leader_epoch(routed.leader_epoch)
                    .with_timestamp(timestamp)
            });
            ListOffsetsTopic::default().with_name(topic_name(&first.topic)).with_partitions(partitions.collect())
        });
        let request = ListOffsetsRequest::default().with_replica_id(CONSUMER.into());
        request.with_isolation_level(isolation_level).with_topics(topics.collect())
    };
    let response = brokers.send(address, 4..=7, request).await?;
    let answers = BTreeMap::from_iter(response.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|answer| ((topic.name.as_str(), answer.partition_index), answer))
    }));
    let offset_of = |partition: &SourcePartition| {
        let left_out = || codes::left_out(address, label(partition));
        let answer = answers.get(&(&*partition.topic, partition.index as i32)).ok_or_else(left_out)?;
        codes::check(answer.error_code, address, format_args!("list the offsets of {}", label(partition)))?;
        Offset(answer.offset).non_negative().ok_or_else(left_out)
    };
    Ok(partitions.iter().map(|routed| offset_of(routed.partition)).collect())
}

//! Fetches from one leader, and checks that its log still has what was copied before.

use std::collections::BTreeMap;

use bytes::Buf;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::{FetchRequest, OffsetForLeaderEpochRequest};
use siltlog_metadata::Offset;
use uuid::Uuid;

use super::brokers::Brokers;
use super::codes;
use super::connection::MAX_FETCH_BYTES;
use super::offsets::{CONSUMER, READ_COMMITTED};
use super::topology::{Routed, by_topic, label, topic_name};
use crate::SourceError;
use crate::source::{AbortedTransaction, Fetched, SourceFetch, SourceOffsets, SourcePartition, SourceRecords};

/// The first version that may return batches compressed with zstd.
const FIRST_VERSION: i16 = 10;
const LAST_VERSION_BY_NAME: i16 = 12;
const LAST_VERSION: i16 = 13;
/// A fetch that asks for no least number of bytes does not wait for records. But in Kafka 3.6 and 3.7 this is also the
/// time that a read from tiered storage may take, and without it such records would never come.
const MAX_WAIT_MS: i32 = 5000;

pub(super) async fn fetch(
    brokers: &Brokers,
    address: String,
    fetches: Vec<Routed<'_, SourceFetch>>,
    max_bytes: usize,
) -> Result<Vec<Result<Fetched, SourceError>>, SourceError> {
    let mut results = fetch_unchecked(brokers, &address, &fetches, max_bytes).await?;
    // A log is truncated only when its leader's epoch changes, and the broker has just confirmed the present one. The
    // check follows the fetch, so that no truncation can come between the two unseen.
    let (mut suspects, mut suspect_results) = (Vec::new(), Vec::new());
    for (fetch, result) in fetches.into_iter().zip(&mut results) {
        let is_other_epoch = fetch.item.last_epoch.is_some_and(|epoch| epoch >= 0 && epoch != fetch.leader_epoch);
        if is_other_epoch && matches!(result, Ok(Fetched::Records(_))) {
            suspects.push(fetch);
            suspect_results.push(result);
        }
    }
    if !suspects.is_empty() {
        for (result, divergence) in
            suspect_results.into_iter().zip(find_divergence(brokers, &address, &suspects).await?)
        {
            if let Some(replacement) = divergence.transpose() {
                *result = replacement;
            }
        }
    }
    Ok(results)
}

async fn fetch_unchecked(
    brokers: &Brokers,
    address: &str,
    fetches: &[Routed<'_, SourceFetch>],
    max_bytes: usize,
) -> Result<Vec<Result<Fetched, SourceError>>, SourceError> {
    let has_ids = fetches.iter().all(|fetch| fetch.partition.topic_id.is_some());
    let versions = FIRST_VERSION..=if has_ids { LAST_VERSION } else { LAST_VERSION_BY_NAME };
    let response = brokers.send(address, versions, |version| request(fetches, max_bytes, version)).await?;
    codes::check(response.error_code, address, "fetch")?;
    // A response has either a topic's name or its id, and the other is empty.
    let answers = BTreeMap::from_iter(response.responses.iter().flat_map(|topic| {
        let (name, id) = (topic.topic.as_str(), topic.topic_id.as_u128());
        topic.partitions.iter().map(move |answer| ((name, id, answer.partition_index), answer))
    }));
    Ok(Vec::from_iter(fetches.iter().map(|&Routed { partition, .. }| {
        let index = partition.index as i32;
        let by_id = partition.topic_id.and_then(|id| answers.get(&("", id, index)));
        let answer = by_id.or_else(|| answers.get(&(&*partition.topic, 0, index)));
        read_answer(address, partition, answer.ok_or_else(|| codes::left_out(address, label(partition)))?)
    })))
}

fn request(fetches: &[Routed<SourceFetch>], max_bytes: usize, version: i16) -> FetchRequest {
    let limit = |bytes: usize| bytes.clamp(1, MAX_FETCH_BYTES) as i32;
    let topics = by_topic(fetches).map(|(first, run)| {
        let partitions = run.iter().map(|fetch| {
            FetchPartition::default()
                .with_partition(fetch.partition.index as i32)
                .with_current_leader_epoch(fetch.leader_epoch)
                .with_fetch_offset(fetch.item.offset.0)
                .with_partition_max_bytes(limit(fetch.item.max_bytes))
        });
        let topic = FetchTopic::default().with_partitions(partitions.collect());
        match first.topic_id.filter(|_| version > LAST_VERSION_BY_NAME) {
            Some(id) => topic.with_topic_id(Uuid::from_u128(id)),
            None => topic.with_topic(topic_name(&first.topic)),
        }
    });
    // The defaults are those of a consumer that opens no session.
    FetchRequest::default()
        .with_max_wait_ms(MAX_WAIT_MS)
        .with_max_bytes(limit(max_bytes))
        .with_isolation_level(READ_COMMITTED)
        .with_topics(topics.collect())
}

fn read_answer(address: &str, partition: &SourcePartition, answer: &PartitionData) -> Result<Fetched, SourceError> {
    if answer.error_code == Code::OffsetOutOfRange.code() {
        return Ok(Fetched::OutOfRange);
    } else if answer.error_code != 0 {
        codes::check(answer.error_code, address, format_args!("fetch {}", label(partition)))?;
    }
    let end_offset = Offset(answer.high_watermark).non_negative();
    let end_offset =
        end_offset.ok_or_else(|| codes::left_out(address, format_args!("the end of {}", label(partition))))?;
    let aborted = answer.aborted_transactions.iter().flatten().map(|transaction| AbortedTransaction {
        producer_id: transaction.producer_id.0,
        first_offset: Offset(transaction.first_offset),
    });
    Ok(Fetched::Records(SourceRecords {
        batches: answer.records.clone().unwrap_or_default(),
        aborted: aborted.collect(),
        offsets: SourceOffsets {
            start_offset: Offset(answer.log_start_offset.max(0)),
            // A server that has no transactions may not know of a last stable offset.
            stable_offset: Offset(answer.last_stable_offset).non_negative().unwrap_or(end_offset),
            end_offset,
        },
    }))
}

/// Asks where the epoch of each fetch's last batch ends now. Fetch has a field for this too, but only since Kafka 2.7,
/// and a server that ignores it looks like one whose log is whole.
async fn find_divergence(
    brokers: &Brokers,
    address: &str,
    fetches: &[Routed<'_, SourceFetch>],
) -> Result<Vec<Result<Option<Fetched>, SourceError>>, SourceError> {
    let request = |_| {
        let topics = by_topic(fetches).map(|(first, run)| {
            let partitions = run.iter().map(|fetch| {
                OffsetForLeaderPartition::default()
                    .with_partition(fetch.partition.index as i32)
                    .with_current_leader_epoch(fetch.leader_epoch)
                    .with_leader_epoch(fetch.item.last_epoch.unwrap_or(-1))
            });
            OffsetForLeaderTopic::default().with_topic(topic_name(&first.topic)).with_partitions(partitions.collect())
        });
        OffsetForLeaderEpochRequest::default().with_replica_id(CONSUMER.into()).with_topics(topics.collect())
    };
    let response = brokers.send(address, 2..=4, request).await?;
    let answers =
        BTreeMap::from_iter(response.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|answer| ((topic.topic.as_str(), answer.partition), answer))
        }));
    let epoch_end = |partition: &SourcePartition| {
        let answer = answers.get(&(&*partition.topic, partition.index as i32));
        let answer = answer.ok_or_else(|| codes::left_out(address, label(partition)))?;
        codes::check(answer.error_code, address, format_args!("check the leader epoch of {}", label(partition)))?;
        Ok((answer.leader_epoch, Offset(answer.end_offset)))
    };
    let mut results = Vec::new();
    for fetch in fetches {
        results.push(match epoch_end(fetch.partition) {
            Err(error) => Err(error),
            Ok((_, end)) if end < fetch.item.offset => Ok(Some(Fetched::Diverged { end_offset: end.non_negative() })),
            Ok((epoch, _)) if Some(epoch) == fetch.item.last_epoch => Ok(None),
            Ok(_) => {
                let is_cleaned = is_epoch_cleaned(brokers, address, fetch).await;
                is_cleaned.map(|is_cleaned| (!is_cleaned).then_some(Fetched::Diverged { end_offset: None }))
            }
        });
    }
    Ok(results)
}

/// Tells why a leader does not know the epoch of the copy's last batch. A new replica learns epochs from the batches
/// that it copies, so it lacks one whose batches have all been compacted away. Its log then has nothing at the copy's
/// last offset, and goes on in a later epoch. A log that has diverged has a batch of another epoch there.
async fn is_epoch_cleaned(
    brokers: &Brokers,
    address: &str,
    fetch: &Routed<'_, SourceFetch>,
) -> Result<bool, SourceError> {
    let before = SourceFetch { offset: fetch.item.offset - 1, max_bytes: 1, ..fetch.item.clone() };
    let routed = Routed { item: &before, partition: fetch.partition, leader_epoch: fetch.leader_epoch };
    let Fetched::Records(records) = fetch_unchecked(brokers, address, &[routed], 1).await?.remove(0)? else {
        // The log now starts where the copy ends, so the two have no offset in common.
        return Ok(true);
    };
    let header = records.batches.first_chunk::<16>();
    let mut header =
        &header.ok_or_else(|| codes::left_out(address, format_args!("a batch of {}", label(fetch.partition))))?[..];
    let (base_offset, _size, epoch) = (Offset(header.get_i64()), header.get_i32(), header.get_i32());
    Ok(base_offset >= fetch.item.offset && Some(epoch) > fetch.item.last_epoch)
}

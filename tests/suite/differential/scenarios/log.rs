//! A scenario that produces, fetches, looks up and deletes records.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use siltlog_segment::BatchSequence;

use super::super::generator::Generator;
use super::super::harness::{Harness, ScenarioResult};
use super::batches::{self, BASE_TIME_MS};
use super::{TIMEOUT_MS, cluster};
use crate::wire::name;

/// Roughly where each partition ends, so that requests can use offsets in and near its range.
#[derive(Default)]
pub struct EndOffsets {
    /// The approximate end offsets, by topic name and partition index.
    ends: BTreeMap<(String, i32), i64>,
    /// The partitions from whose start records have been deleted.
    trimmed: BTreeSet<(String, i32)>,
}

/// An idempotent producer, which writes to one partition.
struct Producer {
    id: i64,
    epoch: i16,
    topic: String,
    /// The first sequence and the record count of each batch that was stored in this epoch.
    stored: Vec<(i32, i32)>,
}

/// The ListOffsets timestamp that asks for the record with the greatest timestamp.
const MAX_TIMESTAMP: i64 = -3;

pub fn run(harness: &mut Harness<'_>) -> ScenarioResult {
    let strict =
        [("cleanup.policy", "compact"), ("max.message.bytes", "300"), ("max.decompressed.message.bytes", "200")];
    let dated = [("cleanup.policy", "compact,delete"), ("message.timestamp.before.max.ms", "1000000000000")];
    let stamped = [("message.timestamp.type", "LogAppendTime")];
    harness.create_topics(&[
        ("plain", 2, &[]),
        ("strict", 1, &strict),
        ("dated", 1, &dated),
        ("stamped", 1, &stamped),
    ])?;
    let (mut ends, mut producers) = (EndOffsets::default(), Vec::new());
    for topic in ["plain", "stamped"] {
        let (_, granted) = harness.call(|g| {
            message!(
                g,
                InitProducerIdRequest { transactional_id: None, transaction_timeout_ms: g.pick(&[0, -1, 1000]) }
            )
        })?;
        producers.push(Producer {
            id: granted.producer_id.0,
            epoch: 0,
            topic: harness.namespace.name(topic),
            stored: Vec::new(),
        });
    }
    for _ in 0..160 {
        match harness.rng.in_range(0..40) {
            0..11 => ends.record_produce(harness.call(produce)?),
            11..19 => producers[harness.rng.pick(&[0, 0, 1])].step(harness, &mut ends)?,
            19 => produce_without_acks(harness)?,
            20..22 => ends.trim(harness)?,
            22..24 => drop(harness.call(offset_for_leader_epoch)?),
            24 => drop(harness.call(cluster::describe_log_dirs)?),
            25..32 => drop(harness.call(|g| list_offsets(g, &ends))?),
            _ => drop(harness.call(|g| fetch(g, &ends))?),
        }
    }
    Ok(())
}

impl EndOffsets {
    /// Updates the end offsets from a Produce request and its response.
    pub fn record_produce(&mut self, (request, response): (ProduceRequest, ProduceResponse)) {
        let stored = response
            .responses
            .iter()
            .flat_map(|topic| topic.partition_responses.iter().map(move |partition| (topic, partition)));
        for (topic, partition) in stored.filter(|(_, partition)| partition.error_code == 0) {
            let requested = request.topic_data.iter().find(|requested| {
                requested.topic_id == topic.topic_id || requested.name == topic.name && topic.topic_id.is_nil()
            });
            let end = self.ends.entry((requested.unwrap().name.to_string(), partition.index)).or_default();
            *end = (*end).max(partition.base_offset + 2);
        }
    }

    pub fn trim(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        for topic in harness.call(|g| delete_records(g, self))?.1.topics {
            let trimmed = topic.partitions.iter().filter(|partition| partition.low_watermark > 0);
            self.trimmed.extend(trimmed.map(|partition| (topic.name.to_string(), partition.partition_index)));
        }
        Ok(())
    }

    /// Returns an offset in the partition's range, or occasionally one outside it.
    fn offset_near(&self, g: &Generator<'_>, topic: &str, index: i32) -> i64 {
        let end = self.ends.get(&(topic.to_owned(), index)).copied().unwrap_or(0);
        g.usually(g.in_range(0..=end), &[-1, -2, end + 1, end + 99])
    }
}

impl Producer {
    /// Sends the next batch, a duplicate, or a batch with another epoch or a wrong sequence number.
    fn step(&mut self, harness: &mut Harness<'_>, ends: &mut EndOffsets) -> ScenarioResult {
        let (rng, next) = (harness.rng.fork(), self.stored.last().map_or(0, |(first, count)| first + count));
        let (epoch, (first, count)) = match rng.in_range(0..16) {
            // The sequence number stays at 0 until a batch is stored. After a refusal, Siltlog makes an unknown
            // producer start at 0, and Kafka does not.
            _ if self.stored.is_empty() => (self.epoch, (0, 2)),
            0 => (self.epoch + 1, (rng.pick(&[0, 0, next + 1]), 1)),
            1 => ((self.epoch - 1).max(0), (next, 1)),
            2 => (self.epoch, (rng.pick(&[next + 1, (next - 1).max(0)]), 4)),
            3..7 => (self.epoch, rng.pick(&self.stored)),
            _ => (self.epoch, (next, rng.in_range(1..4))),
        };
        let (request, response) = harness.call(|g| {
            let sequence =
                BatchSequence { producer_id: g.producer(self.id).0, producer_epoch: epoch, base_sequence: first };
            produce_to(g, &self.topic, 0, batches::valid(g, count, Some(sequence)))
        })?;
        if response.responses[0].partition_responses[0].error_code == 0 {
            self.stored.retain(|_| epoch == self.epoch);
            self.stored.extend((!self.stored.contains(&(first, count))).then_some((first, count)));
            self.epoch = epoch;
        }
        ends.record_produce((request, response));
        Ok(())
    }
}

fn topic_data(g: &Generator<'_>, name: TopicName, partitions: Vec<PartitionProduceData>) -> TopicProduceData {
    message!(g, TopicProduceData { topic_id: g.id_of(&name), name: name, partition_data: partitions })
}

pub fn produce_to(g: &Generator<'_>, topic: &str, index: i32, batch: Bytes) -> ProduceRequest {
    let topic =
        topic_data(g, name(topic), vec![message!(g, PartitionProduceData { index: index, records: Some(batch) })]);
    message!(g, ProduceRequest { acks: -1, timeout_ms: TIMEOUT_MS, topic_data: vec![topic] })
}

fn produce(g: &Generator<'_>) -> ProduceRequest {
    let data = |_: &str, index| {
        message!(g, PartitionProduceData { index: index, records: Some(batches::valid(g, g.in_range(1..4), None)) })
    };
    // The list is cut where its first partition repeats, because Kafka would store only one of that partition's two
    // batches.
    let topics = g.topics_with_partitions(data, |name, mut partitions| {
        let first = partitions[0].index;
        partitions.truncate(partitions.iter().skip(1).take_while(|partition| partition.index != first).count() + 1);
        topic_data(g, name, partitions)
    });
    message!(
        g,
        ProduceRequest { acks: g.usually(g.pick(&[-1, 1]), &[2, -2]), timeout_ms: TIMEOUT_MS, topic_data: topics }
    )
}

/// With acks=0 there is no response, so this compares only whether the broker keeps the connection open.
fn produce_without_acks(harness: &mut Harness<'_>) -> ScenarioResult {
    let generated = harness.generate(3.., |g| produce_to(g, &g.topic(), 0, batches::valid(g, 2, None)).with_acks(0));
    let responses = harness.send_on_new_connections(&generated).map(|mut connection| {
        connection.send(&ApiVersionsRequest::default(), 0, "client");
        connection.receive::<ApiVersionsResponse>(0).map(|_| true)
    });
    harness.compare(generated, responses).map(drop)
}

fn leader_epoch(g: &Generator<'_>) -> i32 {
    g.usually(g.pick(&[-1, 0]), &[1, -2])
}

pub fn fetch(g: &Generator<'_>, ends: &EndOffsets) -> FetchRequest {
    let partition = |topic: &str, index| {
        message!(g, FetchPartition {
            partition: index,
            current_leader_epoch[9..]: leader_epoch(g),
            fetch_offset: ends.offset_near(g, topic, index),
            partition_max_bytes: g.usually(g.pick(&[1 << 20, 1 << 20, 200]), &[1, 0]),
        })
    };
    let topic = |name: TopicName, partitions| {
        message!(g, FetchTopic { topic_id: g.id_of(&name), topic: name, partitions: partitions })
    };
    let (session_id, session_epoch) = g.usually((0, -1), &[(0, 0), (0, 0), (0, 1), (77, 1), (77, -1), (0, -2)]);
    message!(g, FetchRequest {
        max_wait_ms: g.pick(&[0, 0, 1, -1]),
        min_bytes: g.pick(&[0, 1, 1 << 20, -1]),
        max_bytes: g.usually(g.pick(&[i32::MAX, 1 << 20, 300]), &[1, 0]),
        isolation_level: g.in_range(0..2),
        session_id[7..]: session_id,
        session_epoch[7..]: session_epoch,
        topics: g.usually(g.topics_with_partitions(partition, topic), &[Vec::new()]),
    })
}

pub fn list_offsets(g: &Generator<'_>, ends: &EndOffsets) -> ListOffsetsRequest {
    let partition = |topic: &str, index| {
        let timestamp =
            if g.coin_flip() { g.pick(&[-1, -1, -2, -3, -3, -4, -5, -6, 0]) } else { BASE_TIME_MS + g.in_range(0..22) };
        // Two batches may share a millisecond by one broker's clock and not by the other's.
        let depends_on_clock = timestamp == MAX_TIMESTAMP && topic.ends_with("stamped");
        if timestamp == MAX_TIMESTAMP && ends.trimmed.contains(&(topic.to_owned(), index)) {
            g.tag("the latest record of a trimmed partition");
        }
        message!(g, ListOffsetsPartition {
            partition_index: index,
            current_leader_epoch[4..]: leader_epoch(g),
            timestamp: if depends_on_clock { -1 } else { timestamp },
        })
    };
    let topic = |name, partitions| message!(g, ListOffsetsTopic { name: name, partitions: partitions });
    message!(g, ListOffsetsRequest {
        replica_id: BrokerId(-1),
        isolation_level[2..]: g.in_range(0..2),
        topics: g.topics_with_partitions(partition, topic),
        timeout_ms[10..]: TIMEOUT_MS,
    })
}

fn offset_for_leader_epoch(g: &Generator<'_>) -> OffsetForLeaderEpochRequest {
    let partition = |_: &str, index| {
        let (current, requested) = (leader_epoch(g), g.pick(&[0, 0, 1, -1, -2]));
        message!(
            g,
            OffsetForLeaderPartition { partition: index, current_leader_epoch: current, leader_epoch: requested }
        )
    };
    let topics = g.topics_with_partitions(partition, |name, partitions| {
        message!(g, OffsetForLeaderTopic { topic: name, partitions: partitions })
    });
    message!(g, OffsetForLeaderEpochRequest { replica_id[3..]: BrokerId(-1), topics: topics })
}

fn delete_records(g: &Generator<'_>, ends: &EndOffsets) -> DeleteRecordsRequest {
    let partition = |topic: &str, index| {
        message!(g, DeleteRecordsPartition { partition_index: index, offset: ends.offset_near(g, topic, index) })
    };
    let topics = g.topics_with_partitions(partition, |name, partitions| {
        message!(g, DeleteRecordsTopic { name: name, partitions: partitions })
    });
    message!(g, DeleteRecordsRequest { topics: topics, timeout_ms: TIMEOUT_MS })
}

//! Records are produced, fetched, looked up and deleted.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use siltlog_segment::BatchSequence;

use super::super::draw::Draw;
use super::super::stage::{Played, Stage};
use super::batches::{self, DAWN_MS};
use super::{PATIENCE_MS, cluster};
use crate::wire::name;

/// About where each partition ends, by topic and index.
#[derive(Default)]
pub struct Ends {
    ends: BTreeMap<(String, i32), i64>,
    /// Those that have lost records from their start.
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

const MAX_TIMESTAMP: i64 = -3;

pub fn play(stage: &mut Stage<'_>) -> Played {
    let strict =
        [("cleanup.policy", "compact"), ("max.message.bytes", "300"), ("max.decompressed.message.bytes", "200")];
    let dated = [("cleanup.policy", "compact,delete"), ("message.timestamp.before.max.ms", "1000000000000")];
    let stamped = [("message.timestamp.type", "LogAppendTime")];
    stage.create(&[("plain", 2, &[]), ("strict", 1, &strict), ("dated", 1, &dated), ("stamped", 1, &stamped)])?;
    let (mut ends, mut producers) = (Ends::default(), Vec::new());
    for topic in ["plain", "stamped"] {
        let (_, granted) = stage.ask(|d| {
            new!(d, InitProducerIdRequest { transactional_id: None, transaction_timeout_ms: d.pick(&[0, -1, 1000]) })
        })?;
        producers.push(Producer {
            id: granted.producer_id.0,
            epoch: 0,
            topic: stage.world.name(topic),
            stored: Vec::new(),
        });
    }
    for _ in 0..160 {
        match stage.dice.within(0..40) {
            0..11 => ends.note(stage.ask(produce)?),
            11..19 => producers[stage.dice.pick(&[0, 0, 1])].step(stage, &mut ends)?,
            19 => produce_unanswered(stage)?,
            20..22 => ends.trim(stage)?,
            22..24 => drop(stage.ask(offset_for_leader_epoch)?),
            24 => drop(stage.ask(cluster::describe_log_dirs)?),
            25..32 => drop(stage.ask(|d| list_offsets(d, &ends))?),
            _ => drop(stage.ask(|d| fetch(d, &ends))?),
        }
    }
    Ok(())
}

impl Ends {
    pub fn note(&mut self, (request, answer): (ProduceRequest, ProduceResponse)) {
        let stored =
            answer.responses.iter().flat_map(|topic| topic.partition_responses.iter().map(move |one| (topic, one)));
        for (topic, one) in stored.filter(|(_, one)| one.error_code == 0) {
            let asked = request
                .topic_data
                .iter()
                .find(|asked| asked.topic_id == topic.topic_id || asked.name == topic.name && topic.topic_id.is_nil());
            let end = self.ends.entry((asked.unwrap().name.to_string(), one.index)).or_default();
            *end = (*end).max(one.base_offset + 2);
        }
    }

    pub fn trim(&mut self, stage: &mut Stage<'_>) -> Played {
        for topic in stage.ask(|d| delete_records(d, self))?.1.topics {
            let trimmed = topic.partitions.iter().filter(|one| one.low_watermark > 0);
            self.trimmed.extend(trimmed.map(|one| (topic.name.to_string(), one.partition_index)));
        }
        Ok(())
    }

    fn near(&self, d: &Draw<'_>, topic: &str, index: i32) -> i64 {
        let end = self.ends.get(&(topic.to_owned(), index)).copied().unwrap_or(0);
        d.mostly(d.within(0..=end), &[-1, -2, end + 1, end + 99])
    }
}

impl Producer {
    fn step(&mut self, stage: &mut Stage<'_>, ends: &mut Ends) -> Played {
        let (dice, next) = (stage.dice.fork(), self.stored.last().map_or(0, |(first, count)| first + count));
        let (epoch, (first, count)) = match dice.within(0..16) {
            // After a refusal, a producer that is not known here has to start at 0.
            _ if self.stored.is_empty() => (self.epoch, (0, 2)),
            0 => (self.epoch + 1, (dice.pick(&[0, 0, next + 1]), 1)),
            1 => ((self.epoch - 1).max(0), (next, 1)),
            2 => (self.epoch, (dice.pick(&[next + 1, (next - 1).max(0)]), 4)),
            3..7 => (self.epoch, dice.pick(&self.stored)),
            _ => (self.epoch, (next, dice.within(1..4))),
        };
        let (request, answer) = stage.ask(|d| {
            let sequence =
                BatchSequence { producer_id: d.producer(self.id).0, producer_epoch: epoch, base_sequence: first };
            produce_to(d, &self.topic, 0, batches::sound(d, count, Some(sequence)))
        })?;
        if answer.responses[0].partition_responses[0].error_code == 0 {
            self.stored.retain(|_| epoch == self.epoch);
            self.stored.extend((!self.stored.contains(&(first, count))).then_some((first, count)));
            self.epoch = epoch;
        }
        ends.note((request, answer));
        Ok(())
    }
}

fn topic_data(d: &Draw<'_>, name: TopicName, partitions: Vec<PartitionProduceData>) -> TopicProduceData {
    new!(d, TopicProduceData { topic_id: d.id_of(&name), name: name, partition_data: partitions })
}

pub fn produce_to(d: &Draw<'_>, topic: &str, index: i32, batch: Bytes) -> ProduceRequest {
    let topic = topic_data(d, name(topic), vec![new!(d, PartitionProduceData { index: index, records: Some(batch) })]);
    new!(d, ProduceRequest { acks: -1, timeout_ms: PATIENCE_MS, topic_data: vec![topic] })
}

fn produce(d: &Draw<'_>) -> ProduceRequest {
    let data = |_: &str, index| {
        new!(d, PartitionProduceData { index: index, records: Some(batches::sound(d, d.within(1..4), None)) })
    };
    // Kafka would store only one of a partition's two batches.
    let topics = d.spread(data, |name, mut partitions| {
        let first = partitions[0].index;
        partitions.truncate(partitions.iter().skip(1).take_while(|one| one.index != first).count() + 1);
        topic_data(d, name, partitions)
    });
    new!(d, ProduceRequest { acks: d.mostly(d.pick(&[-1, 1]), &[2, -2]), timeout_ms: PATIENCE_MS, topic_data: topics })
}

/// With acks=0 the only answer is whether the connection lasts.
fn produce_unanswered(stage: &mut Stage<'_>) -> Played {
    let drawn = stage.draw(3.., |d| produce_to(d, &d.topic(), 0, batches::sound(d, 2, None)).with_acks(0));
    let answers = stage.begin(&drawn).map(|mut line| {
        line.send(&ApiVersionsRequest::default(), 0, "client");
        line.receive::<ApiVersionsResponse>(0).map(|_| true)
    });
    stage.judge(drawn, answers).map(drop)
}

fn leader_epoch(d: &Draw<'_>) -> i32 {
    d.mostly(d.pick(&[-1, 0]), &[1, -2])
}

pub fn fetch(d: &Draw<'_>, ends: &Ends) -> FetchRequest {
    let partition = |topic: &str, index| {
        new!(d, FetchPartition {
            partition: index,
            current_leader_epoch[9..]: leader_epoch(d),
            fetch_offset: ends.near(d, topic, index),
                        partition_max_bytes: d.mostly(d.pick(&[1 << 20, 1 << 20, 200]), &[1, 0]),
        })
    };
    let topic = |name: TopicName, all| new!(d, FetchTopic { topic_id: d.id_of(&name), topic: name, partitions: all });
    let (session_id, session_epoch) = d.mostly((0, -1), &[(0, 0), (0, 0), (0, 1), (77, 1), (77, -1), (0, -2)]);
    new!(d, FetchRequest {
        max_wait_ms: d.pick(&[0, 0, 1, -1]),
        min_bytes: d.pick(&[0, 1, 1 << 20, -1]),
        max_bytes: d.mostly(d.pick(&[i32::MAX, 1 << 20, 300]), &[1, 0]),
        isolation_level: d.within(0..2),
        session_id[7..]: session_id,
        session_epoch[7..]: session_epoch,
        topics: d.mostly(d.spread(partition, topic), &[Vec::new()]),
    })
}

pub fn list_offsets(d: &Draw<'_>, ends: &Ends) -> ListOffsetsRequest {
    let partition = |topic: &str, index| {
        let timestamp = if d.flip() { d.pick(&[-1, -1, -2, -3, -3, -4, -5, -6, 0]) } else { DAWN_MS + d.within(0..22) };
        // Two batches may share a millisecond by one broker's clock and not by the other's.
        let is_by_chance = timestamp == MAX_TIMESTAMP && topic.ends_with("stamped");
        if timestamp == MAX_TIMESTAMP && ends.trimmed.contains(&(topic.to_owned(), index)) {
            d.note("the latest record of a trimmed partition");
        }
        new!(d, ListOffsetsPartition {
            partition_index: index,
            current_leader_epoch[4..]: leader_epoch(d),
            timestamp: if is_by_chance { -1 } else { timestamp },
        })
    };
    new!(d, ListOffsetsRequest {
        replica_id: BrokerId(-1),
        isolation_level[2..]: d.within(0..2),
        topics: d.spread(partition, |name, all| new!(d, ListOffsetsTopic { name: name, partitions: all })),
        timeout_ms[10..]: PATIENCE_MS,
    })
}

fn offset_for_leader_epoch(d: &Draw<'_>) -> OffsetForLeaderEpochRequest {
    let partition = |_: &str, index| {
        let (current, asked) = (leader_epoch(d), d.pick(&[0, 0, 1, -1, -2]));
        new!(d, OffsetForLeaderPartition { partition: index, current_leader_epoch: current, leader_epoch: asked })
    };
    let topics = d.spread(partition, |name, all| new!(d, OffsetForLeaderTopic { topic: name, partitions: all }));
    new!(d, OffsetForLeaderEpochRequest { replica_id[3..]: BrokerId(-1), topics: topics })
}

fn delete_records(d: &Draw<'_>, ends: &Ends) -> DeleteRecordsRequest {
    let partition = |topic: &str, index| {
        new!(d, DeleteRecordsPartition { partition_index: index, offset: ends.near(d, topic, index) })
    };
    let topics = d.spread(partition, |name, all| new!(d, DeleteRecordsTopic { name: name, partitions: all }));
    new!(d, DeleteRecordsRequest { topics: topics, timeout_ms: PATIENCE_MS })
}

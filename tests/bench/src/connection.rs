//! A minimal Kafka client. It sends Kafka and Siltlog exactly the same batches, and uses little CPU, which leaves the
//! cores to the server.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use siltlog_rig::wait_until;

pub const PRODUCE_VERSION: i16 = 9;
pub const FETCH_VERSION: i16 = 12;
pub const MAX_WAIT_MS: i32 = 500;
const TIMEOUT_MS: i32 = 120_000;
const TOPIC_RESOURCE: i8 = 2;

/// A blocking connection to one broker. Every method but [`Self::call`] panics if the response has an error code.
pub struct Connection {
    socket: TcpStream,
    /// How many Produce requests may be in flight.
    window: usize,
}

/// What a Produce request carries for one topic: batch `i` goes to partition `i`, unless it is empty.
pub struct TopicBatches<'a> {
    pub topic: &'a str,
    pub batches: Vec<Bytes>,
}

/// Counts of the complete batches that one or more fetches returned.
#[derive(Default)]
pub struct Fetched {
    pub records: u64,
    pub bytes: u64,
    pub next_offset: i64,
}

impl Connection {
    pub fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).expect("connect to the server");
        let timeout = Some(Duration::from_millis(2 * TIMEOUT_MS as u64));
        socket.set_nodelay(true).and_then(|()| socket.set_read_timeout(timeout)).expect("set up the socket");
        Self { socket, window: 32 }
    }

    pub fn with_window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    pub fn create_topics(&mut self, topics: &[&str], partitions: u32, config: &[(&str, &str)]) {
        let setting = |&(setting, value): &(&str, &str)| {
            CreatableTopicConfig::default().with_name(str_bytes(setting)).with_value(Some(str_bytes(value)))
        };
        let template = CreatableTopic::default()
            .with_num_partitions(partitions as i32)
            .with_replication_factor(1)
            .with_configs(config.iter().map(setting).collect());
        let creatable = topics.iter().map(|topic| template.clone().with_name(topic_name(topic))).collect();
        let request = CreateTopicsRequest::default().with_timeout_ms(TIMEOUT_MS).with_topics(creatable);
        for topic in self.call(&request, 5).topics {
            assert_eq!(topic.error_code, 0, "{topic:?}");
        }
        // Kafka responds before it leads the new partitions, and this client never retries, so it waits here.
        let last = partitions - 1;
        wait_until("the topic can be read", || {
            [0, last].iter().all(|partition| self.try_fetch(topics[0], *partition, 0).error_code == 0)
        });
    }

    pub fn set_config(&mut self, topic: &str, setting: &str, value: &str) {
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(str_bytes(topic))
            .with_configs(vec![
                AlterableConfig::default().with_name(str_bytes(setting)).with_value(Some(str_bytes(value))),
            ]);
        let response = self.call(&IncrementalAlterConfigsRequest::default().with_resources(vec![resource]), 1);
        assert_eq!(response.responses[0].error_code, 0, "{response:?}");
    }

    /// Asks for the topic's metadata, as every client does first.
    pub fn partition_count(&mut self, topic: &str) -> usize {
        let topics = vec![MetadataRequestTopic::default().with_name(Some(topic_name(topic)))];
        self.call(&MetadataRequest::default().with_topics(Some(topics)), 12).topics[0].partitions.len()
    }

    /// Sends a request for each item, and returns the bytes of the batches once all are acknowledged.
    pub fn produce<'a>(&mut self, requests: impl IntoIterator<Item = Vec<TopicBatches<'a>>>) -> u64 {
        let (mut in_flight, mut bytes) = (0, 0);
        for topics in requests {
            if in_flight == self.window {
                self.await_acknowledgement();
                in_flight -= 1;
            }
            bytes += topics.iter().flat_map(|load| &load.batches).map(|batch| batch.len() as u64).sum::<u64>();
            self.send(&produce_request(topics), PRODUCE_VERSION);
            in_flight += 1;
        }
        (0..in_flight).for_each(|_| self.await_acknowledgement());
        bytes
    }

    /// Like [`Self::produce`], with one request for each batch, all to partition 0.
    pub fn append(&mut self, topic: &str, batches: impl IntoIterator<Item = Bytes>) -> u64 {
        self.produce(batches.into_iter().map(|batch| vec![TopicBatches { topic, batches: vec![batch] }]))
    }

    /// Reads partition 0 from its start, one fetch at a time as consumers do. Batches from `end_offset` on are left
    /// out.
    pub fn read_until(&mut self, topic: &str, end_offset: i64) -> Fetched {
        let mut all = Fetched::default();
        while all.next_offset < end_offset {
            let Fetched { records, bytes, next_offset } = self.fetch(topic, 0, all.next_offset..end_offset);
            all = Fetched { records: all.records + records, bytes: all.bytes + bytes, next_offset };
        }
        all
    }

    /// Reads every partition of the topics to its end, as one consumer with default sizes would.
    pub fn replay(&mut self, topics: &[&str], partitions: u32) -> Fetched {
        let positions = topics.iter().flat_map(|topic| (0..partitions).map(|partition| (*topic, partition, 0)));
        let (mut unfinished, mut all) = (Vec::from_iter(positions), Fetched::default());
        while !unfinished.is_empty() {
            let response = self.call(&fetch_request(&unfinished, MAX_WAIT_MS), FETCH_VERSION);
            let (mut starved, mut served) = (Vec::new(), Vec::new());
            let partition_responses = response.responses.into_iter().flat_map(|topic| topic.partitions);
            for ((topic, partition, offset), data) in unfinished.into_iter().zip(partition_responses) {
                assert_eq!((data.partition_index as u32, data.error_code), (partition, 0), "a fetch of {topic}");
                let fetched = Fetched::count(&data.records.unwrap_or_default(), i64::MAX);
                (all.records, all.bytes) = (all.records + fetched.records, all.bytes + fetched.bytes);
                let next_offset = fetched.next_offset.max(offset);
                if next_offset < data.high_watermark {
                    (if fetched.bytes == 0 { &mut starved } else { &mut served }).push((topic, partition, next_offset));
                }
            }
            unfinished = [starved, served].concat();
        }
        all
    }

    /// Consumes partition 0 as records arrive, until `until`.
    pub fn follow(&mut self, topic: &str, until: Instant) {
        let mut offset = 0;
        while Instant::now() < until {
            self.send(&fetch_request(&[(topic, 0, offset)], MAX_WAIT_MS), FETCH_VERSION);
            offset = self.finish_fetch().next_offset.max(offset);
        }
    }

    /// Sends a fetch that waits at the server until there is something at `offset`.
    pub fn begin_fetch(&mut self, topic: &str, partition: u32, offset: i64) {
        self.send(&fetch_request(&[(topic, partition, offset)], TIMEOUT_MS), FETCH_VERSION);
    }

    /// Waits for the response to the fetch that [`Self::begin_fetch`] sent.
    pub fn finish_fetch(&mut self) -> Fetched {
        let data = self.receive::<FetchResponse>(FETCH_VERSION).responses.remove(0).partitions.remove(0);
        assert_eq!(data.error_code, 0, "a waiting fetch failed");
        Fetched::count(&data.records.unwrap_or_default(), i64::MAX)
    }

    /// Makes one fetch, which must find a batch that begins before the end of `offsets`.
    pub fn fetch(&mut self, topic: &str, partition: u32, offsets: std::ops::Range<i64>) -> Fetched {
        let response = self.try_fetch(topic, partition, offsets.start);
        assert_eq!(response.error_code, 0, "a fetch at offset {} failed", offsets.start);
        let fetched = Fetched::count(&response.records.unwrap_or_default(), offsets.end);
        assert!(fetched.next_offset > offsets.start, "a fetch at offset {} found nothing", offsets.start);
        fetched
    }

    fn try_fetch(&mut self, topic: &str, partition: u32, offset: i64) -> PartitionData {
        let request = fetch_request(&[(topic, partition, offset)], 0);
        self.call(&request, FETCH_VERSION).responses.remove(0).partitions.remove(0)
    }

    fn await_acknowledgement(&mut self) {
        let response: ProduceResponse = self.receive(PRODUCE_VERSION);
        for partition in response.responses.iter().flat_map(|topic| &topic.partition_responses) {
            assert_eq!(partition.error_code, 0, "{partition:?}");
        }
    }

    pub fn call<R: Request>(&mut self, request: &R, version: i16) -> R::Response {
        self.send(request, version);
        self.receive(version)
    }

    fn send<R: Request>(&mut self, request: &R, version: i16) {
        self.socket.write_all(&frame(request, version)).expect("send a request");
    }

    fn receive<R: Decodable + HeaderVersion>(&mut self, version: i16) -> R {
        let mut size = [0; 4];
        self.socket.read_exact(&mut size).expect("read a response's size");
        let size = u32::from_be_bytes(size);
        // Zeroing the buffer first would take as long as a quick server does to fill it.
        let mut frame = Vec::with_capacity(size as usize);
        (&self.socket).take(size.into()).read_to_end(&mut frame).expect("read a response");
        decode(frame.into(), version)
    }
}

pub fn produce_request(topics: Vec<TopicBatches<'_>>) -> ProduceRequest {
    let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(TIMEOUT_MS);
    request.with_topic_data(topics.into_iter().map(TopicBatches::into_data).collect())
}

/// Builds a fetch for each topic, partition and offset in `positions`, with the default sizes of Kafka's consumers.
pub fn fetch_request(positions: &[(&str, u32, i64)], max_wait_ms: i32) -> FetchRequest {
    let partition = |&(_, partition, offset): &(&str, u32, i64)| {
        let partition = FetchPartition::default().with_partition(partition as i32);
        partition.with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
    };
    let topics = positions.chunk_by(|left, right| left.0 == right.0).map(|same_topic| {
        FetchTopic::default()
            .with_topic(topic_name(same_topic[0].0))
            .with_partitions(same_topic.iter().map(partition).collect())
    });
    let request = FetchRequest::default().with_max_wait_ms(max_wait_ms).with_min_bytes(1).with_max_bytes(50 << 20);
    request.with_topics(topics.collect())
}

/// Encodes a request, with its size in front.
pub fn frame<R: Request>(request: &R, version: i16) -> Vec<u8> {
    let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    let mut frame = vec![0; 4];
    header.encode(&mut frame, R::header_version(version)).expect("encode a header");
    request.encode(&mut frame, version).expect("encode a request");
    let size = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&size.to_be_bytes());
    frame
}

/// Decodes a response from a frame whose size has been removed.
pub fn decode<R: Decodable + HeaderVersion>(mut frame: Bytes, version: i16) -> R {
    ResponseHeader::decode(&mut frame, R::header_version(version)).expect("decode a header");
    R::decode(&mut frame, version).expect("decode a response")
}

impl TopicBatches<'_> {
    fn into_data(self) -> TopicProduceData {
        let data = |(index, batch)| PartitionProduceData::default().with_index(index).with_records(Some(batch));
        let partitions = (0..).zip(self.batches).filter(|(_, batch)| !batch.is_empty()).map(data).collect();
        TopicProduceData::default().with_name(topic_name(self.topic)).with_partition_data(partitions)
    }
}

impl Fetched {
    fn count(mut records: &[u8], end_offset: i64) -> Self {
        // These are positions in a batch's header. The batch's length counts from its leader epoch.
        const LENGTH: usize = 8;
        const LEADER_EPOCH: usize = 12;
        const LAST_OFFSET_DELTA: usize = 23;
        const RECORD_COUNT: usize = 57;
        let number = |batch: &[u8], at: usize| batch.get(at..)?.try_get_u32().ok();

        let mut fetched = Self::default();
        // Kafka may end a response with a partial batch.
        while let Some(length) = number(records, LENGTH)
            && let Some(mut batch) = records.split_off(..LEADER_EPOCH + length as usize)
        {
            let [last_delta, count] = [LAST_OFFSET_DELTA, RECORD_COUNT].map(|at| number(batch, at).expect("a header"));
            let (bytes, base_offset) = (batch.len() as u64, batch.get_i64());
            if base_offset >= end_offset {
                break;
            }
            fetched.records += u64::from(count);
            fetched.bytes += bytes;
            fetched.next_offset = base_offset + i64::from(last_delta) + 1;
        }
        fetched
    }
}

pub fn str_bytes(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub fn topic_name(topic: &str) -> TopicName {
    str_bytes(topic).into()
}

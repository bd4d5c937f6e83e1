//! A raw Kafka connection, for requests that real clients will not send and responses that they do not show.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Record};

/// The version of Produce that tests use unless they need a particular one.
pub const PRODUCE: i16 = 9;
/// The version of Fetch that tests use unless they need a particular one.
pub const FETCH: i16 = 12;
/// The timestamp with which ListOffsets asks for the end of a partition.
pub const LATEST: i64 = -1;

/// A blocking connection to a node's Kafka listener. Requests can be pipelined with `send` and `receive`.
pub struct Wire {
    socket: TcpStream,
    last_request_id: i32,
    last_response_id: i32,
}

impl Wire {
    pub fn connect(address: &str) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn over(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        Self { socket, last_request_id: 0, last_response_id: 0 }
    }

    /// Ignores errors, because the node may close the connection at any point. The next read shows that it has.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.socket.write_all(bytes);
    }

    pub fn write_frame(&mut self, frame: &[u8]) {
        self.write(&[&(frame.len() as u32).to_be_bytes(), frame].concat());
    }

    pub fn stop_writing(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
    }

    /// Reads one response, or returns `None` once the node has closed the connection.
    pub fn read_frame(&mut self) -> Option<Bytes> {
        let mut size = [0; 4];
        if let Err(error) = self.socket.read_exact(&mut size) {
            assert_ne!(
                error.kind(),
                std::io::ErrorKind::WouldBlock,
                "the node neither responded nor closed the connection"
            );
            return None;
        }
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.socket.read_exact(&mut frame).unwrap();
        Some(frame.into())
    }

    pub fn send<R: Request>(&mut self, request: &R, version: i16) {
        self.last_request_id += 1;
        self.write_frame(&frame(request, version, self.last_request_id));
    }

    /// Decodes the next response, or returns `None` if the connection was closed. Asserts that responses come in order,
    /// and in the canonical encoding, which leaves out tagged fields that have their default value.
    pub fn try_receive<R: Decodable + Encodable + HeaderVersion>(&mut self, version: i16) -> Option<R> {
        let mut frame = self.read_frame()?;
        let id = ResponseHeader::decode(&mut frame, R::header_version(version)).unwrap().correlation_id;
        assert!(std::mem::replace(&mut self.last_response_id, id) < id, "responses are out of order");
        let response = R::decode(&mut frame.clone(), version).unwrap();
        let mut reencoded = Vec::new();
        response.encode(&mut reencoded, version).unwrap();
        assert!(reencoded == frame, "version {version} of {} is not encoded canonically", std::any::type_name::<R>());
        Some(response)
    }

    pub fn receive<R: Decodable + Encodable + HeaderVersion>(&mut self, version: i16) -> R {
        self.try_receive(version).expect("the connection was closed")
    }

    pub fn call<R: Request>(&mut self, request: &R, version: i16) -> R::Response {
        self.send(request, version);
        self.receive(version)
    }

    /// Receives a Produce response, and returns the result for its first partition.
    pub fn receive_produce(&mut self) -> PartitionProduceResponse {
        self.receive::<ProduceResponse>(PRODUCE).responses.remove(0).partition_responses.remove(0)
    }

    /// Produces to partition 0, which is also the partition that `fetch` and `list_offset` read.
    pub fn produce(&mut self, topic: &str, batch: Bytes) -> PartitionProduceResponse {
        self.send(&produce(topic, &[(0, batch)]), PRODUCE);
        self.receive_produce()
    }

    pub fn fetch(&mut self, topic: &str, offset: i64) -> PartitionData {
        self.call(&fetch(topic, &[(0, offset)]), FETCH).responses.remove(0).partitions.remove(0)
    }

    pub fn list_offset(&mut self, topic: &str, timestamp: i64) -> ListOffsetsPartitionResponse {
        self.call(&list_offsets(topic, timestamp), 9).topics.remove(0).partitions.remove(0)
    }
}

/// Encodes a request with its header, but without the length prefix.
pub fn frame<R: Request>(request: &R, version: i16, correlation_id: i32) -> Vec<u8> {
    let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
    let mut frame = Vec::new();
    header.with_correlation_id(correlation_id).encode(&mut frame, R::header_version(version)).unwrap();
    request.encode(&mut frame, version).unwrap();
    frame
}

/// Encodes a request header of version 1, which has no tagged fields, with a null client id.
pub fn header(key: i16, version: i16) -> Vec<u8> {
    let mut header = Vec::new();
    header.put_i16(key);
    header.put_i16(version);
    header.put_i32(1);
    header.put_i16(-1);
    header
}

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

pub fn name(topic: &str) -> TopicName {
    text(topic).into()
}

/// Builds a batch from timestamps and values. With a `sequence`, the batch is that of an idempotent producer.
pub fn batch_of(values: &[(i64, &[u8])], codec: Codec, sequence: Option<i32>) -> Bytes {
    let mut builder = BatchBuilder::default();
    values.iter().for_each(|&(timestamp_ms, value)| {
        builder.push(&Record { timestamp_ms, value: Some(value), ..Record::default() })
    });
    builder
        .finish(codec, sequence.map(|first| BatchSequence { producer_id: 7, producer_epoch: 0, base_sequence: first }))
}

pub fn batch(value: &str) -> Bytes {
    batch_of(&[(1000, value.as_bytes())], Codec::None, None)
}

pub fn produce(topic: &str, batches: &[(i32, Bytes)]) -> ProduceRequest {
    let data = batches
        .iter()
        .map(|(index, batch)| PartitionProduceData::default().with_index(*index).with_records(Some(batch.clone())));
    let topic = TopicProduceData::default().with_name(name(topic)).with_partition_data(data.collect());
    ProduceRequest::default().with_acks(-1).with_timeout_ms(100_000).with_topic_data(vec![topic])
}

pub fn fetch(topic: &str, offsets: &[(i32, i64)]) -> FetchRequest {
    let partition = |&(index, offset)| {
        FetchPartition::default().with_partition(index).with_fetch_offset(offset).with_partition_max_bytes(1 << 20)
    };
    let topic = FetchTopic::default().with_topic(name(topic)).with_partitions(offsets.iter().map(partition).collect());
    FetchRequest::default().with_min_bytes(1).with_topics(vec![topic])
}

pub fn list_offsets(topic: &str, timestamp: i64) -> ListOffsetsRequest {
    let partitions = vec![ListOffsetsPartition::default().with_timestamp(timestamp)];
    ListOffsetsRequest::default()
        .with_topics(vec![ListOffsetsTopic::default().with_name(name(topic)).with_partitions(partitions)])
}

pub fn api_versions() -> ApiVersionsRequest {
    ApiVersionsRequest::default().with_client_software_name(text("test")).with_client_software_version(text("1"))
}

pub fn metadata(topic: &str) -> MetadataRequest {
    MetadataRequest::default().with_topics(Some(vec![MetadataRequestTopic::default().with_name(Some(name(topic)))]))
}

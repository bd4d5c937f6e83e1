//! Connects to the two brokers, and waits for the work that Kafka does only after it has responded.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use siltlog_rig::wait_until;

use super::compare::IdMap;
use crate::groups::commit;
use crate::wire::{self, Wire, text};

pub const KAFKA_ID: i32 = 1;
/// The name of a topic, a group and a transactional id that only Kafka has. They are used to wait until it has caught
/// up.
const BARRIER: &str = "__fence";

/// The connections to Kafka and to Siltlog. Every array of two in this test has Kafka's entry first.
pub struct Brokers {
    addresses: [String; 2],
    /// The connections for the requests whose responses are compared.
    pub connections: [Connection; 2],
    /// The connections for requests whose responses are not compared.
    pub control: [Wire; 2],
    pub id_map: IdMap,
    /// The first and last version that Siltlog advertises, by API key.
    pub versions: BTreeMap<i16, [i16; 2]>,
    /// How many barrier values have been written. Each is new, so that it cannot be mistaken for an earlier one.
    barrier_count: u64,
}

/// A connection that reconnects after the broker has closed it. Unlike a [`Wire`], it sends a client id and accepts any
/// encoding.
pub struct Connection {
    name: &'static str,
    address: String,
    socket: Option<TcpStream>,
    last_request: String,
}

impl Brokers {
    /// Connects to both brokers, and waits until Kafka's coordinators are ready.
    pub fn new(kafka: &str, siltlog: &str, advertised: &[ApiVersion]) -> Self {
        let addresses = [kafka, siltlog].map(str::to_owned);
        let mut brokers = Self {
            connections: Connection::to_both(&addresses),
            control: addresses.each_ref().map(|address| Wire::connect(address)),
            addresses,
            id_map: IdMap::default(),
            versions: advertised.iter().map(|api| (api.api_key, [api.min_version, api.max_version])).collect(),
            barrier_count: 0,
        };
        let kafka = &mut brokers.control[0];
        wait_until("Kafka has a topic", || kafka.call(&wire::metadata(BARRIER), 12).topics[0].error_code == 0);
        for key_type in [0, 1] {
            let request = FindCoordinatorRequest::default().with_key(text(BARRIER)).with_key_type(key_type);
            wait_until("Kafka has a coordinator", || kafka.call(&request, 3).error_code == 0);
        }
        let start = InitProducerIdRequest::default().with_transactional_id(Some(text(BARRIER).into()));
        let start = start.with_transaction_timeout_ms(1000);
        wait_until("Kafka has producer ids", || kafka.call(&start, 4).error_code == 0);
        brokers.await_metadata();
        brokers
    }

    pub fn new_connections(&self) -> [Connection; 2] {
        Connection::to_both(&self.addresses)
    }

    /// Waits until Kafka's broker has applied every change that its controller has acknowledged.
    pub fn await_metadata(&mut self) {
        let kafka = &mut self.control[0];
        // The broker shows a change before it acts on it, and may apply several changes together. But it applies them
        // in order, so once it shows the second of these two, it has finished with everything before the first.
        for _ in 0..2 {
            self.barrier_count += 1;
            let (setting, value) = (text("flush.ms"), Some(text(&self.barrier_count.to_string())));
            let change = AlterableConfig::default().with_name(setting.clone()).with_value(value.clone());
            let topic = AlterConfigsResource::default().with_resource_type(2).with_resource_name(text(BARRIER));
            let topics = vec![topic.with_configs(vec![change])];
            kafka.call(&IncrementalAlterConfigsRequest::default().with_resources(topics), 1);
            let topic = DescribeConfigsResource::default().with_resource_type(2).with_resource_name(text(BARRIER));
            let topics = vec![topic.with_configuration_keys(Some(vec![setting]))];
            let request = DescribeConfigsRequest::default().with_resources(topics);
            // The first try is nearly always too early, and the third nearly always late enough.
            let mut shows_change = || kafka.call(&request, 4).results[0].configs[0].value == value;
            wait_until("Kafka shows a change", || (0..3).any(|_| shows_change()));
        }
        self.await_groups();
    }

    /// Waits until Kafka's group coordinator has processed everything in its queue.
    pub fn await_groups(&mut self) {
        let request = commit(BARRIER, None, BARRIER, 0);
        wait_until("Kafka commits", || self.control[0].call(&request, 8).topics[0].partitions[0].error_code == 0);
    }
}

impl Connection {
    fn to_both([kafka, siltlog]: &[String; 2]) -> [Self; 2] {
        [("Kafka", kafka), ("Siltlog", siltlog)].map(|(name, address)| Self {
            name,
            address: address.clone(),
            socket: None,
            last_request: String::new(),
        })
    }

    pub fn send<R: Request + Debug>(&mut self, request: &R, version: i16, client_id: &str) {
        self.last_request = format!("version {version} of {request:?}");
        let header = RequestHeader::default().with_request_api_key(R::KEY).with_request_api_version(version);
        let mut frame = Vec::new();
        header.with_client_id(Some(text(client_id))).encode(&mut frame, R::header_version(version)).unwrap();
        // Produce is advertised from 0, and has no encoding before 3.
        request.encode(&mut frame, version.max(R::VERSIONS.min)).unwrap();
        let socket = self.socket.get_or_insert_with(|| {
            let socket = TcpStream::connect(&self.address).unwrap();
            socket.set_nodelay(true).and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(120)))).unwrap();
            socket
        });
        // If the broker has closed the connection, the next read shows it.
        let _ = socket.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat());
    }

    /// Returns whether `receive` would find something to read, or a closed connection.
    pub fn has_response(&self) -> bool {
        let socket = self.socket.as_ref().expect("a request was sent");
        socket.set_nonblocking(true).unwrap();
        let peeked = socket.peek(&mut [0]);
        socket.set_nonblocking(false).unwrap();
        !peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Returns the response, or `None` if the broker closes the connection instead.
    pub fn receive<R: Decodable + HeaderVersion>(&mut self, version: i16) -> Option<R> {
        let (mut socket, mut size) = (self.socket.take().expect("a request was sent"), [0; 4]);
        if let Err(error) = socket.read_exact(&mut size) {
            assert_ne!(error.kind(), ErrorKind::WouldBlock, "{} does not answer {}", self.name, self.last_request);
            return None;
        }
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        socket.read_exact(&mut frame).unwrap();
        self.socket = Some(socket);
        let mut frame = Bytes::from(frame);
        ResponseHeader::decode(&mut frame, R::header_version(version)).unwrap();
        let response = R::decode(&mut frame, version).unwrap();
        assert_eq!(frame.len(), 0, "bytes follow the response of {}", self.name);
        Some(response)
    }
}

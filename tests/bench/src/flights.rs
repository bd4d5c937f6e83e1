//! The flights as a Kafka producer sends them: keyed by aircraft, in idempotent batches of a given size and codec.

use std::fmt::{self, Debug};

use bytes::Bytes;
use siltlog_rig::Store;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Record, checksum};

use crate::connection::{Connection, TopicBatches};
use crate::deployment::Deployment;
use crate::options::Options;

pub const PARTITIONS: u32 = 24;
const TOPIC: &str = "flights";

/// All the flights, in the order of their file.
pub struct Flights(Vec<siltlog_rig::Record>);

/// How a producer compresses and batches its records.
#[derive(Clone, Copy, PartialEq)]
pub struct Batching {
    pub codec: Codec,
    pub records: usize,
}

/// A producer's sequence numbers, which go on from one call to the next.
pub struct Producer {
    batching: Batching,
    next_sequences: [i32; PARTITIONS as usize],
}

/// Produce requests, each with a batch for each partition. A partition that has run out of records has an empty one.
pub struct Load(Vec<Vec<Bytes>>);

impl Flights {
    pub fn read() -> Self {
        Self(siltlog_rig::flights())
    }

    pub fn records(&self) -> &[siltlog_rig::Record] {
        &self.0
    }

    pub fn value_bytes(&self) -> u64 {
        self.0.iter().flat_map(|flight| &flight.value).map(|value| value.len() as u64).sum()
    }

    pub fn load(&self, batching: Batching) -> Load {
        Producer::new(batching).load(&self.0)
    }
}

impl Batching {
    /// Java's default batch of 16 KiB holds about this many flights before compression.
    pub const USUAL_RECORDS: usize = 50;

    pub const fn usual(codec: Codec) -> Self {
        Self { codec, records: Self::USUAL_RECORDS }
    }

    pub fn codec_name(self) -> String {
        format!("{:?}", self.codec).to_lowercase()
    }
}

impl Debug for Batching {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}, {} a batch", self.codec_name(), self.records)
    }
}

impl Producer {
    pub fn new(batching: Batching) -> Self {
        Self { batching, next_sequences: Default::default() }
    }

    /// Batches `flights` without their headers.
    pub fn load(&mut self, flights: &[siltlog_rig::Record]) -> Load {
        let mut partitions = vec![Vec::new(); PARTITIONS as usize];
        for (flight, number) in flights.iter().zip(0..) {
            let [key, value] = [&flight.key, &flight.value].map(|field| field.as_deref().map(str::as_bytes));
            let record = Record { timestamp_ms: flight.timestamp_ms, key, value, ..Record::default() };
            partitions[(key.map_or(number, checksum) % PARTITIONS) as usize].push(record);
        }
        let mut requests = Vec::new();
        for (partition, records) in partitions.iter().enumerate() {
            for (number, records) in records.chunks(self.batching.records).enumerate() {
                let mut builder = BatchBuilder::default();
                records.iter().for_each(|record| builder.push(record));
                let base_sequence = self.next_sequences[partition];
                self.next_sequences[partition] += builder.record_count();
                if number == requests.len() {
                    requests.push(vec![Bytes::new(); PARTITIONS as usize]);
                }
                let sequence = BatchSequence { producer_id: 1, producer_epoch: 0, base_sequence };
                requests[number][partition] = builder.finish(self.batching.codec, Some(sequence));
            }
        }
        Load(requests)
    }
}

impl Load {
    /// The size of the batches, after the producer's compression.
    pub fn size_bytes(&self) -> u64 {
        self.0.iter().flatten().map(|batch| batch.len() as u64).sum()
    }

    pub fn send(&self, connection: &mut Connection, topic: &str) {
        connection.produce(self.0.iter().map(|batches| vec![TopicBatches { topic, batches: batches.clone() }]));
    }

    /// Produces the load to a new store on a directory, and leaves it unsealed.
    pub fn store<'a>(&self, options: &'a Options, repacks: bool) -> Deployment<'a> {
        let deployment = Deployment::new(options, Store::directory());
        let node = deployment.serve();
        let mut connection = Connection::connect(node.address());
        connection.create_topics(&[TOPIC], PARTITIONS, &[("siltlog.repack", &repacks.to_string())]);
        self.send(&mut connection, TOPIC);
        deployment
    }

    /// The size of a whole store that holds the load, once it is sealed.
    pub fn bytes_at_rest(&self, options: &Options, repacks: bool) -> u64 {
        let deployment = self.store(options, repacks);
        deployment.compact_all();
        deployment.store.size_bytes("")
    }
}

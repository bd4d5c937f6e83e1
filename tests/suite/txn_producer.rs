//! A transactional producer that sends raw requests in either protocol, and a consumer that reads what it commits.

use std::collections::BTreeSet;

use bytes::Bytes;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;
use siltlog_metadata::Offset;
use siltlog_segment::{BatchBuilder, BatchSequence, Batches, Codec, PlacedBatch, Record};

use crate::wire::{self, FETCH, Wire, name, text};

/// Kafka's transaction protocols. Before KIP-890 a producer adds each partition and group to its transaction itself.
/// With KIP-890 they are added implicitly, and every EndTxn bumps the producer's epoch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Protocol {
    Old,
    Kip890,
}

pub const PROTOCOLS: [Protocol; 2] = [Protocol::Old, Protocol::Kip890];

/// A producer that writes to partition 0 of its topics. A clone keeps the epoch and sequence numbers that the producer
/// had at that moment, so a test can use it to send a late or repeated request.
#[derive(Debug, Clone)]
pub struct TxnProducer {
    pub id: String,
    pub protocol: Protocol,
    pub producer_id: i64,
    pub epoch: i16,
    /// The topic of each record that was acknowledged in this epoch. The next sequence numbers are counted from it.
    acknowledged_topics: Vec<String>,
}

pub fn init_producer_id_request(id: &str, timeout_ms: i32) -> InitProducerIdRequest {
    InitProducerIdRequest::default()
        .with_transactional_id(Some(text(id).into()))
        .with_transaction_timeout_ms(timeout_ms)
}

impl TxnProducer {
    pub fn start(wire: &mut Wire, id: &str, protocol: Protocol) -> Self {
        Self::start_with_timeout(wire, id, protocol, 600_000)
    }

    pub fn start_with_timeout(wire: &mut Wire, id: &str, protocol: Protocol, timeout_ms: i32) -> Self {
        let response = wire.call(&init_producer_id_request(id, timeout_ms), 5);
        assert_eq!(response.error_code, 0);
        Self {
            id: id.into(),
            protocol,
            producer_id: response.producer_id.0,
            epoch: response.producer_epoch,
            acknowledged_topics: Vec::new(),
        }
    }

    /// Bumps the epoch with InitProducerId, as a client does to recover from an abortable error. Returns the error
    /// code.
    pub fn restart(&mut self, wire: &mut Wire) -> i16 {
        let request = init_producer_id_request(&self.id, 600_000)
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch);
        let response = wire.call(&request, 5);
        if response.error_code == 0 {
            self.begin_epoch(response.producer_id.0, response.producer_epoch);
        }
        response.error_code
    }

    pub fn add_partition_request(&self, topic: &str) -> AddPartitionsToTxnRequest {
        AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.id).into())
            .with_v3_and_below_producer_id(self.producer_id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![
                AddPartitionsToTxnTopic::default().with_name(name(topic)).with_partitions(vec![0]),
            ])
    }

    pub fn add_offsets_request(&self, group: &str) -> AddOffsetsToTxnRequest {
        AddOffsetsToTxnRequest::default()
            .with_transactional_id(text(&self.id).into())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(text(group).into())
    }

    pub fn offset_commit_request(&self, group: &str, topic: &str, offset: i64) -> TxnOffsetCommitRequest {
        let partitions = vec![TxnOffsetCommitRequestPartition::default().with_committed_offset(offset)];
        TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&self.id).into())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(text(group).into())
            .with_topics(vec![
                TxnOffsetCommitRequestTopic::default().with_name(name(topic)).with_partitions(partitions),
            ])
    }

    pub fn end_txn_request(&self, commits: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(text(&self.id).into())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits)
    }

    /// The version of EndTxn and TxnOffsetCommit that belongs to the producer's protocol.
    pub fn version(&self) -> i16 {
        if self.protocol == Protocol::Old { 3 } else { 5 }
    }

    /// Builds the producer's next batch for `topic`. `record` is `key=value`, or the key alone for a tombstone.
    pub fn batch(&self, topic: &str, record: &str) -> Bytes {
        let (key, value) = record.split_once('=').map_or((record, None), |(key, value)| (key, Some(value.as_bytes())));
        let mut builder = BatchBuilder::default();
        builder.push(&Record { timestamp_ms: 1000, key: Some(key.as_bytes()), value, ..Record::default() });
        let base_sequence = self.acknowledged_topics.iter().filter(|earlier| *earlier == topic).count() as i32;
        builder.finish_transactional(
            Codec::None,
            BatchSequence { producer_id: self.producer_id, producer_epoch: self.epoch, base_sequence },
        )
    }

    pub fn produce_request(&self, topic: &str, record: &str) -> ProduceRequest {
        wire::produce(topic, &[(0, self.batch(topic, record))]).with_transactional_id(Some(text(&self.id).into()))
    }

    /// Produces a record without adding its partition to the transaction first. Returns the error code.
    pub fn produce(&mut self, wire: &mut Wire, topic: &str, record: &str) -> i16 {
        let request = self.produce_request(topic, record);
        let version = if self.protocol == Protocol::Old { 9 } else { 12 };
        let code = wire.call(&request, version).responses[0].partition_responses[0].error_code;
        self.acknowledged_topics.extend((code == 0).then(|| topic.to_owned()));
        code
    }

    /// Adds the partition to the transaction if the protocol requires it, and produces a record, which must be
    /// accepted.
    pub fn send(&mut self, wire: &mut Wire, topic: &str, record: &str) {
        if self.protocol == Protocol::Old {
            let added = wire.call(&self.add_partition_request(topic), 3).results_by_topic_v3_and_below;
            assert_eq!(added[0].results_by_partition[0].partition_error_code, 0);
        }
        assert_eq!(self.produce(wire, topic, record), 0);
    }

    /// Adds the group to the transaction if the protocol requires it, and commits an offset within the transaction.
    pub fn send_offset(&self, wire: &mut Wire, group: &str, topic: &str, offset: i64) {
        if self.protocol == Protocol::Old {
            assert_eq!(wire.call(&self.add_offsets_request(group), 3).error_code, 0);
        }
        assert_eq!(
            wire.call(&self.offset_commit_request(group, topic, offset), self.version()).topics[0].partitions[0]
                .error_code,
            0
        );
    }

    /// Commits or aborts the open transaction. Returns the error code.
    pub fn end(&mut self, wire: &mut Wire, commits: bool) -> i16 {
        let response = wire.call(&self.end_txn_request(commits), self.version());
        if response.error_code == 0 && self.protocol == Protocol::Kip890 {
            self.begin_epoch(response.producer_id.0, response.producer_epoch);
        }
        response.error_code
    }

    /// Runs a whole transaction: sends the records, and then commits or aborts.
    pub fn transact(&mut self, wire: &mut Wire, topic: &str, records: &[&str], commits: bool) {
        records.iter().for_each(|record| self.send(wire, topic, record));
        assert_eq!(self.end(wire, commits), 0);
    }

    fn begin_epoch(&mut self, producer_id: i64, epoch: i16) {
        (self.producer_id, self.epoch, self.acknowledged_topics) = (producer_id, epoch, Vec::new());
    }
}

impl Wire {
    pub fn fetch_committed(&mut self, topic: &str, offset: i64, max_bytes: i32) -> PartitionData {
        let request = wire::fetch(topic, &[(0, offset)]).with_isolation_level(1).with_max_bytes(max_bytes);
        self.call(&request, FETCH).responses.remove(0).partitions.remove(0)
    }

    /// Reads partition 0 as Kafka's consumer does under read_committed, in responses of about `max_bytes`.
    pub fn read_committed(&mut self, topic: &str, mut offset: i64, max_bytes: i32) -> Vec<String> {
        let mut records = Vec::new();
        loop {
            let partition = self.fetch_committed(topic, offset, max_bytes);
            assert_eq!(partition.error_code, 0);
            if offset >= partition.last_stable_offset {
                return records;
            }
            let (mut aborted, mut aborted_producers) =
                (partition.aborted_transactions.unwrap().into_iter().peekable(), BTreeSet::new());
            for batch in Batches(partition.records.unwrap()).map(Result::unwrap) {
                let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
                while let Some(abort) = aborted.next_if(|abort| abort.first_offset < placed.end_offset().0) {
                    aborted_producers.insert(abort.producer_id.0);
                }
                let producer_id = placed.batch.transactional_producer_id().unwrap_or(-1);
                let visit = |Offset(at), record: &Record<'_>| match placed.batch.is_marker() {
                    true if record.key == Some(&[0; 4]) => drop(aborted_producers.remove(&producer_id)),
                    false if at >= offset && !aborted_producers.contains(&producer_id) => {
                        let fields = [record.key, record.value].into_iter().flatten().map(String::from_utf8_lossy);
                        records.push(Vec::from_iter(fields).join("="));
                    }
                    _ => {}
                };
                placed.for_each(visit).unwrap();
                offset = placed.end_offset().0;
            }
        }
    }

    pub fn all_committed(&mut self, topic: &str) -> Vec<String> {
        self.read_committed(topic, 0, 1 << 20)
    }

    /// Fetches a group's offset with `require_stable`, as a consumer does. Returns the error code and the offset.
    pub fn stable_group_offset(&mut self, group: &str, topic: &str) -> (i16, i64) {
        let topic_request = OffsetFetchRequestTopic::default().with_name(name(topic)).with_partition_indexes(vec![0]);
        let request =
            OffsetFetchRequest::default().with_group_id(text(group).into()).with_topics(Some(vec![topic_request]));
        let found = self.call(&request.with_require_stable(true), 7).topics.remove(0).partitions.remove(0);
        (found.error_code, found.committed_offset)
    }

    /// Returns the state that DescribeTransactions reports for a transactional id, such as `Ongoing`.
    pub fn transaction_state(&mut self, id: &str) -> String {
        let request = DescribeTransactionsRequest::default().with_transactional_ids(vec![text(id).into()]);
        self.call(&request, 0).transaction_states[0].transaction_state.to_string()
    }
}

//! Checks the APIs for transactions. Each check has its own transactional id and group, named after its topic.

use kafka_protocol::messages::*;

use super::ApiSweep;
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::{name, text};

impl ApiSweep {
    pub(super) fn check_transaction(&mut self, key: ApiKey, topic: &str) {
        let (mut producer, version) = (TxnProducer::start(&mut self.wire, topic, Protocol::Old), self.version);
        if key == ApiKey::AddPartitionsToTxn {
            self.call(producer.add_partition_request(topic));
            return assert_eq!(producer.produce(&mut self.wire, topic, "k=v"), 0);
        }
        producer.send(&mut self.wire, topic, "k=v");
        match key {
            ApiKey::AddOffsetsToTxn => {
                assert_eq!(self.call(producer.add_offsets_request(topic)).error_code, 0);
                assert_eq!(
                    self.wire.call(&producer.offset_commit_request(topic, topic, 7), 3).topics[0].partitions[0]
                        .error_code,
                    0
                );
            }
            ApiKey::TxnOffsetCommit => {
                self.wire.call(&producer.add_offsets_request(topic), 3);
                self.call(producer.offset_commit_request(topic, topic, 7));
                producer.end(&mut self.wire, true);
                assert_eq!(self.wire.stable_group_offset(topic, topic), (0, 7));
            }
            ApiKey::EndTxn => {
                assert_eq!(self.call(producer.end_txn_request(true)).producer_epoch, if version < 5 { -1 } else { 1 });
                assert_eq!(self.wire.all_committed(topic), ["zero", "k=v"]);
            }
            ApiKey::WriteTxnMarkers => {
                let marked = write_txn_markers_request::WritableTxnMarkerTopic::default().with_name(name(topic));
                let marker = write_txn_markers_request::WritableTxnMarker::default()
                    .with_producer_id(producer.producer_id.into())
                    .with_topics(vec![marked.with_partition_indexes(vec![0])]);
                self.call(WriteTxnMarkersRequest::default().with_markers(vec![marker]));
                assert_eq!(self.wire.transaction_state(topic), "CompleteAbort");
            }
            ApiKey::DescribeProducers => {
                let requested = describe_producers_request::TopicRequest::default().with_name(name(topic));
                let found = self.call(
                    DescribeProducersRequest::default().with_topics(vec![requested.with_partition_indexes(vec![0])]),
                );
                let found = &found.topics[0].partitions[0].active_producers[0];
                assert_eq!((found.producer_id.0, found.current_txn_start_offset), (producer.producer_id, 1));
            }
            ApiKey::DescribeTransactions => {
                let found =
                    self.call(DescribeTransactionsRequest::default().with_transactional_ids(vec![text(topic).into()]));
                let found = &found.transaction_states[0];
                assert_eq!((&*found.transaction_state, &found.topics[0].topic), ("Ongoing", &name(topic)));
            }
            _ => {
                let request = ListTransactionsRequest::default()
                    .with_state_filters(vec![text("Ongoing"), text("Lost")])
                    .with_producer_id_filters(vec![producer.producer_id.into()])
                    .with_transactional_id_pattern((version >= 2).then(|| text("List.*")));
                let listed = self.call(request);
                assert_eq!((listed.transaction_states.len(), listed.unknown_state_filters), (1, vec![text("Lost")]));
            }
        }
    }
}

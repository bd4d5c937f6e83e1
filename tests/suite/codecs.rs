//! Clients choose features, such as compression, by what a broker advertises, and silently do without the rest. These
//! tests check what they chose.

use std::collections::BTreeSet;

use siltlog_rig::{Client, Record, Siltlog, Store, Tool, heavy_test_lock, skipped_without};
use siltlog_segment::checksum;

use crate::BINARY;

/// The codecs, in the order of their numbers in a batch's attributes.
const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

#[test]
fn every_codec_of_the_java_client_is_stored_as_sent_and_read_by_all() {
    every_codec_is_stored_as_sent_and_read_by_all(Client::Java);
}

#[test]
fn every_codec_of_confluent_kafka_is_stored_as_sent_and_read_by_all() {
    every_codec_is_stored_as_sent_and_read_by_all(Client::Confluent);
}

#[test]
fn every_codec_of_kafka_python_is_stored_as_sent_and_read_by_all() {
    every_codec_is_stored_as_sent_and_read_by_all(Client::KafkaPython);
}

#[test]
fn every_codec_of_kcat_is_stored_as_sent_and_read_by_all() {
    every_codec_is_stored_as_sent_and_read_by_all(Client::Kcat);
}

fn every_codec_is_stored_as_sent_and_read_by_all(producer: Client) {
    if skipped_without(&[producer.tool()]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("mixed", 1);
    let node = siltlog.serve(&[]);

    let mut sent = Vec::new();
    for codec in CODECS {
        let records = Record::series(codec, 1000);
        let before = store.list("");
        producer.produce(node.address(), "mixed", &[&format!("compression.type={codec}"), "linger.ms=100"], &records);

        let new_objects = store.list("").into_iter().filter(|key| !before.contains(key));
        let batches: Vec<_> = new_objects.flat_map(|key| find_batches(&store.read(&key))).collect();
        assert_eq!(batches.iter().map(|batch| batch.records).sum::<u32>(), 1000, "records stored with {codec}");
        // Clients leave a batch uncompressed when it is too small to shrink.
        let used: BTreeSet<_> = batches.iter().filter(|batch| batch.records >= 10).map(|batch| batch.codec).collect();
        assert_eq!(used, BTreeSet::from([codec]));
        sent.extend(records);
    }

    for consumer in Client::ALL {
        if skipped_without(&[consumer.tool()]) {
            continue;
        }
        let read = consumer.consume(node.address(), "mixed");
        assert_eq!(read.len(), sent.len(), "records read by {consumer:?}");
        for ((offset, sent), (position, read)) in (0..).zip(&sent).zip(&read) {
            assert_eq!((position.offset, &read.key, &read.value), (offset, &sent.key, &sent.value), "{consumer:?}");
            if producer != Client::Kcat {
                assert_eq!(read, sent, "{consumer:?}");
            }
        }
    }
}

struct StoredBatch {
    codec: &'static str,
    records: u32,
}

/// Finds Kafka record batches by their magic byte and checksum, knowing nothing of the format of the object around
/// them.
fn find_batches(object: &[u8]) -> Vec<StoredBatch> {
    let batch_at = |start: usize| {
        let header = object.get(start..start + 61).filter(|header| header[16] == 2)?;
        let number = |at: usize| u32::from_be_bytes(header[at..at + 4].try_into().unwrap());
        let checked = object.get(start + 21..start + 12 + number(8) as usize).filter(|bytes| bytes.len() >= 40)?;
        (checksum(checked) == number(17))
            .then(|| StoredBatch { codec: CODECS[usize::from(header[22] & 7)], records: number(57) })
    };
    (0..object.len()).filter_map(batch_at).collect()
}

#[test]
fn a_recent_librdkafka_sees_eight_lanes_at_one_address() {
    if !skipped_without(&[Tool::Python]) {
        assert_sees_brokers(Client::Confluent, 8);
    }
}

#[test]
fn the_java_client_sees_one_broker() {
    if !skipped_without(&[Tool::Java]) {
        assert_sees_brokers(Client::Java, 1);
    }
}

#[test]
fn kcat_sees_one_broker_unless_its_librdkafka_can_share_an_address() {
    if !skipped_without(&[Tool::Kcat]) {
        assert_sees_brokers(Client::Kcat, if Client::kcat_librdkafka_version() < (2, 10) { 1 } else { 8 });
    }
}

fn assert_sees_brokers(client: Client, count: usize) {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("orders", 24);
    let node = siltlog.serve(&[]);

    let brokers = client.brokers(node.address(), "orders");

    assert_eq!(brokers.iter().map(|broker| broker.id).collect::<BTreeSet<_>>().len(), count, "{brokers:?}");
    assert!(brokers.iter().all(|broker| broker.address == node.address()), "{brokers:?}");
}

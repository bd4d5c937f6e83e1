//! A fetch of repacked history rebuilds its batches. Every tested client must get from them the records that were
//! produced, in a codec that the producer used.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use siltlog_rig::{Client, ClientLibrary, Node, Position, Record, Siltlog, Store, heavy_test_lock, skipped_without};
use siltlog_segment::{BatchBuilder, BatchSequence, Batches, Codec, Header};

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::{self, Wire, text};

/// The version of Produce that adds its partition to the transaction.
const PRODUCE_IN_TRANSACTION: i16 = 12;
const FLAGS: [&str; 4] = ["--roles", "writer,reader", "--group-initial-delay", "0s"];
const SMALL_BATCH: usize = 3;
const LARGE_BATCH: usize = 600;

/// A topic with one partition, and what was produced to it.
#[derive(Default)]
struct History {
    topic: &'static str,
    codecs: &'static [Codec],
    /// The records that the topic still has, by offset, each with the codec of its batch.
    records: BTreeMap<i64, (Record, Codec)>,
    aborted: BTreeSet<i64>,
    markers: BTreeSet<i64>,
    /// The offsets at which the produced batches began.
    batch_starts: BTreeSet<i64>,
}

/// Makes a record that is mostly JSON, and now and then other text. Its key and value are null only if `has_nulls`.
fn record(number: usize, has_nulls: bool) -> Record {
    let order = json!({"id": number, "city": (["Oslo", "Lima", "Köln"][number % 3]), "lines": [{"count": number % 9}]});
    let value = if number % 41 == 5 { format!("order {number} is no JSON") } else { order.to_string() };
    // Every fifth record has one of a few keys, so that key compaction thins the batches.
    let key = if number % 5 == 2 { format!("frequent-{}", number % 4) } else { format!("customer-{number}") };
    Record {
        // The timestamps do not grow with the offsets.
        timestamp_ms: 1_767_225_600_000 + (number * 7919 % 1000 + number * 10) as i64,
        key: Some(key).filter(|_| !has_nulls || number % 7 != 3),
        headers: ["".into(), format!("trace={number}"), "tag=a,tag=b,none=NULL".into()][number % 3].clone(),
        value: Some(value).filter(|_| !has_nulls || number % 11 != 4),
    }
}

fn batch_of(records: &[Record]) -> BatchBuilder {
    let mut builder = BatchBuilder::default();
    for Record { timestamp_ms, key, headers, value } in records {
        let pairs = headers.split(',').filter_map(|header| header.split_once('='));
        let headers = pairs
            .map(|(key, value)| Header { key: key.as_bytes(), value: (value != "NULL").then_some(value.as_bytes()) });
        let [key, value] = [key, value].map(|field| field.as_deref().map(str::as_bytes));
        builder.push(&siltlog_segment::Record { timestamp_ms: *timestamp_ms, key, value, headers: headers.collect() });
    }
    builder
}

impl History {
    /// Produces and repacks a history whose first part has been thinned by key compaction, and whose second part has
    /// nulls and transactions. Each part has small and large batches in each codec.
    fn build(siltlog: &Siltlog, wire: &mut Wire, topic: &'static str, codecs: &'static [Codec]) -> Self {
        let mut history = Self { topic, codecs, ..Self::default() };
        for codec in codecs {
            history.produce_plain(wire, *codec, false);
        }
        siltlog.run(&["topic", "alter", topic, "-c", "cleanup.policy=compact", "--yes"]).success();
        siltlog.run(COMPACT_WITHOUT_GRACE).success();
        let latest =
            BTreeMap::from_iter(history.records.iter().map(|(offset, (record, _))| (record.key.clone(), *offset)));
        history.records.retain(|offset, (record, _)| latest[&record.key] == *offset);

        // A compacted topic refuses null keys.
        siltlog.run(&["topic", "alter", topic, "-c", "cleanup.policy=delete", "--yes"]).success();
        let mut producer = TxnProducer::start(wire, topic, Protocol::Kip890);
        for codec in codecs {
            for commits in [true, false, true] {
                history.transact(wire, &mut producer, *codec, commits);
            }
            history.produce_plain(wire, *codec, true);
        }
        siltlog.run(COMPACT_WITHOUT_GRACE).success();
        history
    }

    fn produce_plain(&mut self, wire: &mut Wire, codec: Codec, has_nulls: bool) {
        for count in [SMALL_BATCH; 12].into_iter().chain([LARGE_BATCH, 1]) {
            let records = self.next_records(count, has_nulls);
            let stored = wire.produce(self.topic, batch_of(&records).finish(codec, None));
            assert_eq!(stored.error_code, 0);
            self.remember(stored.base_offset, records, codec);
        }
    }

    fn transact(&mut self, wire: &mut Wire, producer: &mut TxnProducer, codec: Codec, commits: bool) {
        for base_sequence in [0, SMALL_BATCH as i32, 2 * SMALL_BATCH as i32] {
            let records = self.next_records(SMALL_BATCH, true);
            let sequence =
                BatchSequence { producer_id: producer.producer_id, producer_epoch: producer.epoch, base_sequence };
            let request = wire::produce(self.topic, &[(0, batch_of(&records).finish_transactional(codec, sequence))]);
            let request = request.with_transactional_id(Some(text(&producer.id).into()));
            let stored = wire.call(&request, PRODUCE_IN_TRANSACTION).responses.remove(0).partition_responses.remove(0);
            assert_eq!(stored.error_code, 0);
            self.aborted.extend((stored.base_offset..).take(if commits { 0 } else { SMALL_BATCH }));
            self.remember(stored.base_offset, records, codec);
        }
        assert_eq!(producer.end(wire, commits), 0);
        self.markers.insert(self.last_offset() + 1);
    }

    /// Produces more of one key in a row than several fetches hold.
    fn produce_run(&mut self, wire: &mut Wire) {
        for _ in 0..8 {
            let (key, value) = (Some("frequent-0".into()), Some("x".repeat(500_000)));
            let records = vec![Record { key, value, ..self.next_records(1, false).remove(0) }];
            let stored = wire.produce(self.topic, batch_of(&records).finish(Codec::None, None));
            self.remember(stored.base_offset, records, Codec::None);
        }
    }

    /// Erases the frequent keys, and all those of the first batches and of the first two transactions.
    fn erase(&mut self, siltlog: &Siltlog) {
        let second_marker = *self.markers.iter().nth(1).unwrap();
        let whole = self.records.range(..9).chain(self.records.range(second_marker - 19..second_marker));
        let mut keys = BTreeSet::from_iter(whole.filter_map(|(_, (record, _))| record.key.clone()));
        keys.extend((0..4).map(|number| format!("frequent-{number}")));
        // A client is told to stop at the last record, which therefore has to stay.
        keys.retain(|key| key == "frequent-0" || Some(key) != self.records[&self.last_offset()].0.key.as_ref());
        let lines = String::from_iter(keys.iter().map(|key| format!("{key}\n")));
        siltlog.run_with_input(&["topic", "erase", self.topic, "--key-file", "-", "--yes"], lines).success();
        self.records.retain(|_, (record, _)| record.key.as_ref().is_none_or(|key| !keys.contains(key)));
    }

    fn next_records(&self, count: usize, has_nulls: bool) -> Vec<Record> {
        let first = self.records.last_key_value().map_or(0, |(offset, _)| *offset as usize + 1);
        (first..first + count).map(|number| record(number, has_nulls)).collect()
    }

    fn remember(&mut self, base_offset: i64, records: Vec<Record>, codec: Codec) {
        self.batch_starts.insert(base_offset);
        self.records.extend((base_offset..).zip(records.into_iter().map(|record| (record, codec))));
    }

    fn last_offset(&self) -> i64 {
        *self.records.last_key_value().unwrap().0
    }

    /// An offset that key compaction has removed from the inside of the second codec's large batch.
    fn middle_offset(&self) -> i64 {
        let inside = (12 * SMALL_BATCH + LARGE_BATCH + 1 + LARGE_BATCH / 2) as i64;
        (inside..).find(|offset| !self.records.contains_key(offset)).unwrap()
    }

    /// Asserts that each record comes in its producer's codec, and that small batches of each compressing codec have
    /// been joined, so that the clients meet joined batches.
    fn assert_codecs_on_the_wire(&self, wire: &mut Wire) {
        let (mut offset, mut joined_codecs) = (0, Vec::new());
        while offset <= self.last_offset() {
            for batch in Batches(wire.fetch(self.topic, offset).records.unwrap()).map(Result::unwrap) {
                let (offsets, codec) =
                    (batch.base_offset().0..batch.base_offset().0 + batch.offset_count(), batch.codec());
                assert!(batch.passes_crc());
                for (at, (_, produced_codec)) in self.records.range(offsets.clone()) {
                    assert_eq!(codec.as_ref().unwrap(), produced_codec, "the codec at offset {at}");
                }
                if self.batch_starts.range(offsets.clone()).count() > 1 {
                    joined_codecs.push(codec.unwrap());
                }
                offset = offsets.end;
            }
        }
        assert!(
            self.codecs.iter().all(|codec| *codec == Codec::None || joined_codecs.contains(codec)),
            "only {joined_codecs:?} were joined"
        );
    }

    fn assert_read(&self, client: &str, first: i64, sees_aborted: bool, read: &[(Position, Record)]) {
        let expected = self.records.range(first..).filter(|(offset, _)| sees_aborted || !self.aborted.contains(offset));
        let read = read.iter().map(|(position, record)| (position.offset, record));
        let mut read = read.filter(|(offset, _)| !(sees_aborted && self.markers.contains(offset)));
        for (offset, (record, _)) in expected {
            assert_eq!(read.next(), Some((*offset, record)), "{client}, from offset {first}");
        }
        assert_eq!(read.next(), None, "{client}, from offset {first}");
    }
}

/// A repacked segment may keep a block as it was produced, so its blocks are checked as well.
fn assert_every_block_is_repacked(siltlog: &Siltlog, store: &Store) {
    let json = |args: &[&str]| siltlog.run(args).success().parse::<Value>().unwrap();
    for topic in json(&["cost", "--json"])["topics"].as_array().unwrap() {
        assert_eq!(topic["repacked_bytes"], topic["retained_bytes"]);
    }
    let segments = store.list("segments");
    assert!(!segments.is_empty());
    for segment in segments {
        let contents = json(&["inspect", &segment])["contents"].take();
        for extent in contents["extents"].as_array().unwrap() {
            let block = &contents["catalog"]["blocks"][extent["block"].as_u64().unwrap() as usize];
            assert_eq!(block["is_repacked"], true, "{contents}");
        }
    }
}

/// Builds one history in all the codecs, and one in those that every client has.
fn build_histories(siltlog: &Siltlog) -> [History; 2] {
    let topics: [(_, &[Codec]); 2] = [("all", &Codec::ALL), ("gzip", &[Codec::None, Codec::Gzip])];
    topics.iter().for_each(|(topic, _)| siltlog.create_topic(topic, 1));
    topics.map(|(topic, codecs)| {
        let writer = siltlog.serve(&FLAGS);
        History::build(siltlog, &mut Wire::connect(writer.address()), topic, codecs)
    })
}

fn assert_every_library_reads(node: &Node, all: &History, gzip: &History) {
    use ClientLibrary::*;
    for library in [Java, Confluent, KafkaPython, Aiokafka, Kafkajs, FranzGo, Sarama, KafkaGo] {
        if skipped_without(&[library.tool()]) {
            continue;
        }
        let history = if library == Kafkajs { gzip } else { all };
        for first in [0, history.middle_offset()] {
            let read = library.read_committed(node.address(), history.topic, first..=history.last_offset());
            // kafka-go does not support transactions, so it returns aborted records and markers like any others.
            history.assert_read(&format!("{library:?}"), first, library == KafkaGo, &read);
        }
    }
}

fn assert_kcat_reads(node: &Node, history: &History) {
    if !skipped_without(&[Client::Kcat.tool()]) {
        for first in [0, history.middle_offset()] {
            history.assert_read("kcat", first, false, &Client::Kcat.consume_from(node.address(), history.topic, first));
        }
    }
}

#[test]
fn every_client_reads_repacked_history_in_every_codec_that_it_has() {
    let (_heavy_guard, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let [all, gzip] = build_histories(&siltlog);
    assert_every_block_is_repacked(&siltlog, &store);
    // A new node has none of the produced batches in its cache.
    let node = siltlog.serve(&FLAGS);
    for history in [&all, &gzip] {
        history.assert_codecs_on_the_wire(&mut Wire::connect(node.address()));
    }

    assert_every_library_reads(&node, &all, &gzip);
    assert_kcat_reads(&node, &all);
}

#[test]
#[ignore = "starts every client"]
fn every_client_reads_past_erased_records_before_they_are_rewritten() {
    let (_heavy_guard, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let mut histories = build_histories(&siltlog);
    let writer = siltlog.serve(&FLAGS);
    let wire = &mut Wire::connect(writer.address());
    for history in &mut histories {
        history.produce_run(wire);
        history.codecs.iter().for_each(|codec| history.produce_plain(wire, *codec, true));
        history.erase(&siltlog);
    }
    let ([mut all, gzip], node) = (histories, siltlog.serve(&FLAGS));

    assert_every_library_reads(&node, &all, &gzip);
    // Now the partition ends in erased records.
    all.produce_run(wire);
    all.erase(&siltlog);
    assert_kcat_reads(&siltlog.serve(&FLAGS), &all);
}

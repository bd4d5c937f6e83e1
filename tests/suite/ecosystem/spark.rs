//! Tests Spark's Kafka source.

use siltlog_rig::{Client, Siltlog, Store, Tool, flights, heavy_test_lock, skipped_without, spark_replay};

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;

/// November 2013, in UTC.
const NOVEMBER_MS: std::ops::Range<i64> = 1_383_264_000_000..1_385_856_000_000;

#[test]
#[ignore = "slow: tests/run --full"]
fn spark_replays_a_range_of_times_from_a_reader_alone() {
    if skipped_without(&[Tool::Spark, Tool::Flights, Tool::Java, Tool::Minio]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::minio());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("flights", 6);
    // Spark turns times into offsets, which selects exactly the records between them only if they are in order.
    let mut flights = flights();
    flights.sort_by_key(|flight| flight.timestamp_ms);
    let mut writer = siltlog.serve(&["--roles", "writer"]);
    let mut producer = Client::Java.producer(writer.address(), "flights", &["compression.type=lz4"]);
    producer.send(&flights);
    let mut source = producer.finish();
    source.sort_by_key(|(position, _)| *position);
    assert!(writer.terminate().success());
    siltlog.run(COMPACT_WITHOUT_GRACE).success();

    let reader = siltlog.serve(&["--roles", "reader"]);
    let [mut batch, mut stream] = spark_replay(reader.address(), "flights", NOVEMBER_MS);

    source.retain(|(_, flight)| flight.timestamp_ms >= NOVEMBER_MS.start);
    stream.sort_by_key(|(position, _)| *position);
    assert!(stream == source, "the stream has {} records, and the source {}", stream.len(), source.len());
    source.retain(|(_, flight)| flight.timestamp_ms < NOVEMBER_MS.end);
    batch.sort_by_key(|(position, _)| *position);
    assert!(batch == source, "the batch has {} records, and the source {}", batch.len(), source.len());
    assert!((25_000..stream.len()).contains(&batch.len()));
}

//! Tests Kafka Connect in distributed mode.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;

use serde_json::json;
use siltlog_rig::{ConnectWorker, Siltlog, Store, Tool, flights_json, heavy_test_lock, skipped_without};

use super::committed_records;
use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;

const SETTINGS: &str = "
    group.id=connect
    config.storage.topic=connect-configs
    offset.storage.topic=connect-offsets
    status.storage.topic=connect-status
    key.converter=org.apache.kafka.connect.storage.StringConverter
    value.converter=org.apache.kafka.connect.storage.StringConverter
    exactly.once.source.support=enabled
    consumer.isolation.level=read_committed
    # These only shorten the test.
    offset.flush.interval.ms=1000
    scheduled.rebalance.max.delay.ms=0
    consumer.session.timeout.ms=10000
";

#[test]
#[ignore = "slow: tests/run --full"]
fn connect_sources_a_file_exactly_once_and_sinks_it_across_a_kill_and_a_restart() {
    if skipped_without(&[Tool::Connect, Tool::Flights]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let node = siltlog.serve(&["--roles", "writer,reader", "--group-initial-delay", "0s"]);
    let flights = fs::read_to_string(flights_json()).unwrap();
    let lines = Vec::from_iter(flights.lines().take(90_000));
    let [source, sink] = ["source", "sink"].map(|name| store.scratch_file(name, ""));
    let append = |lines: &[&str]| {
        File::options().append(true).open(&source).unwrap().write_all((lines.join("\n") + "\n").as_bytes()).unwrap();
    };
    let wait_for_sink = |worker: &mut ConnectWorker, line: &str| {
        let mut seen_bytes = 0;
        worker.wait_for("the sink has the line", || {
            let size_bytes = fs::metadata(&sink).unwrap().len();
            let has_grown = std::mem::replace(&mut seen_bytes, size_bytes) < size_bytes;
            (has_grown && fs::read_to_string(&sink).unwrap().contains(line)).then_some(())
        });
    };

    let mut worker = ConnectWorker::connect(&format!("bootstrap.servers={}{SETTINGS}", node.address()));
    let config = json!({
        "connector.class": "FileStreamSource", "file": source, "topic": "lines", "exactly.once.support": "required",
        "batch.size": "100", "topic.creation.default.partitions": "1", "topic.creation.default.replication.factor": "3",
    });
    worker.create_connector("in", &config);
    worker.create_connector("out", &json!({"connector.class": "FileStreamSink", "file": sink, "topics": "lines"}));
    append(&lines[..60_000]);
    wait_for_sink(&mut worker, lines[10_000]);
    worker.kill();

    // The next worker finds its connectors and their offsets in compacted topics.
    let commits = committed_records(&siltlog, "connect-offsets").len();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert!(committed_records(&siltlog, "connect-offsets").len() < commits);
    worker.restart();
    append(&lines[60_000..80_000]);
    wait_for_sink(&mut worker, lines[79_999]);
    worker.terminate();

    let sink_size_bytes = fs::metadata(&sink).unwrap().len() as usize;
    append(&lines[80_000..]);
    worker.restart();
    wait_for_sink(&mut worker, lines[89_999]);
    let position = &worker.get("/connectors/in/offsets")["offsets"][0]["offset"]["position"];
    assert_eq!(position, fs::metadata(&source).unwrap().len());
    for connector in ["in", "out"] {
        assert_eq!(worker.get(&format!("/connectors/{connector}/status"))["tasks"][0]["state"], "RUNNING");
    }
    worker.terminate();

    assert!(siltlog.run(&["consume", "lines"]).success().lines().eq(lines.iter().copied()), "the topic differs");
    // A sink repeats what it had not committed when it was killed, but nothing after a clean stop.
    let (sink_text, mut seen) = (fs::read_to_string(&sink).unwrap(), HashSet::new());
    assert!(sink_text.lines().filter(|line| seen.insert(*line)).eq(lines.iter().copied()), "the sink's file differs");
    assert!(
        sink_text[sink_size_bytes..].lines().eq(lines[80_000..].iter().copied()),
        "the sink did not resume where it stopped"
    );
    siltlog.run(&["verify", "--deep"]).success();
}

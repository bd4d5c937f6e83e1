//! Tests of what key compaction and retention leave behind, both as real clients read it and as bytes in the bucket.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use siltlog_rig::{
    Client, Position, Record, RequestKind, Siltlog, Store, Tool, flights, flights_json, heavy_test_lock, last_flights,
    skipped_without,
};

use crate::BINARY;

/// The command that runs the compactor once with no grace period, so that dead objects are deleted at once.
pub const COMPACT_WITHOUT_GRACE: &[&str] = &["compact", "--gc-grace", "0s"];

/// Returns the records that key compaction should keep, ordered by position.
pub fn latest_of_each_key(acknowledged: &[(Position, Record)]) -> Vec<(Position, Record)> {
    let latest: BTreeMap<_, _> = acknowledged.iter().map(|stored| (&stored.1.key, stored)).collect();
    sorted(latest.into_values().cloned().collect())
}

fn sorted(mut records: Vec<(Position, Record)>) -> Vec<(Position, Record)> {
    records.sort_by_key(|(position, _)| *position);
    records
}

fn assert_all_clients_read(address: &str, topic: &str, from: Option<i64>, expected: &[(Position, Record)]) {
    let expected: Vec<_> =
        expected.iter().filter(|(position, _)| position.offset >= from.unwrap_or(0)).cloned().collect();
    for client in Client::ALL.into_iter().filter(|client| !skipped_without(&[client.tool()])) {
        let read =
            from.map_or_else(|| client.consume(address, topic), |from| client.consume_from(address, topic, from));
        assert!(sorted(read) == expected, "{client:?} read something else from {from:?}");
    }
}

#[test]
fn flights_compact_to_the_last_of_each_aircraft_and_every_client_reads_from_inside_gaps() {
    if skipped_without(&[Tool::Flights, Tool::Java, Tool::Python, Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "flights", "-p", "3", "-c", "cleanup.policy=compact"]).success();
    let node = siltlog.serve(&["--roles", "writer,reader"]);
    let mut producer = Client::Java.producer(node.address(), "flights", &["compression.type=lz4"]);
    producer.send(&Vec::from_iter(flights().into_iter().filter(|flight| flight.key.is_some())));
    let expected = latest_of_each_key(&producer.finish());

    siltlog.run(COMPACT_WITHOUT_GRACE).success();

    let (mut stored, mut computed) = (siltlog.run(&["consume", "flights"]).success(), last_flights());
    let mut lines: Vec<&str> = stored.lines().collect();
    lines.sort_unstable();
    computed.sort_unstable();
    assert!(lines.len() == 4043 && lines == computed, "the compacted topic differs from DuckDB's answer");
    let gaps = [30_001, 90_007];
    assert!(expected.iter().all(|(position, _)| !gaps.contains(&position.offset)));
    for from in [None].into_iter().chain(gaps.map(Some)) {
        assert_all_clients_read(node.address(), "flights", from, &expected);
    }
    stored = siltlog.run(&["consume", "flights", "--last", "500"]).success();
    assert_eq!(stored.lines().count(), 3 * 500);
    assert!(siltlog.run(&["verify", "--deep"]).success().contains("4043 records"));
}

#[test]
fn sealed_flights_take_under_a_fifth_of_their_original_size() {
    if skipped_without(&[Tool::Flights]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::directory();
    let (siltlog, source) = (Siltlog::new(BINARY, &store), std::fs::read_to_string(flights_json()).unwrap());
    siltlog.run_with_input(&["produce", "flights"], source.as_str()).success();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert!(store.size_bytes("") * 5 < source.len() as u64);
    assert!(siltlog.run(&["consume", "flights"]).success() == source);
}

#[test]
fn every_client_reads_compacted_batches_of_every_codec_and_passes_a_trailing_gap() {
    if skipped_without(&[Tool::Java, Tool::Python]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run(&["topic", "create", "t", "-c", "cleanup.policy=compact"]).success();
    let node = siltlog.serve(&["--roles", "writer,reader"]);
    let tombstone = |record: &Record| Record { value: None, ..record.clone() };
    let mut acknowledged = Vec::new();
    for (codec, client) in
        ["none", "gzip", "snappy", "lz4", "zstd"].into_iter().zip([Client::Confluent, Client::Java].repeat(3))
    {
        let mut records = Record::series(codec, 100);
        records.insert(90, tombstone(&records[89]));
        records.extend([tombstone(&records[0]), tombstone(&records[1])]);
        let mut producer =
            client.producer(node.address(), "t", &[&format!("compression.type={codec}"), "linger.ms=200"]);
        producer.send(&records);
        acknowledged.extend(producer.finish());
    }
    let mut expected = latest_of_each_key(&acknowledged);

    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert_all_clients_read(node.address(), "t", None, &expected);

    siltlog.run(&["topic", "alter", "t", "-c", "delete.retention.ms=0", "--yes"]).success();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    expected.retain(|(_, record)| record.value.is_some());
    // The first offset is in the removed tail of a batch, and the second is past the last remaining record.
    for from in [102, acknowledged.len() as i64 - 1] {
        assert_all_clients_read(node.address(), "t", Some(from), &expected);
    }
}

/// Whether `needle` is in the bytes, or in any zstd frame among them.
fn contains_text(bytes: &[u8], needle: &str) -> bool {
    let find = |bytes: &[u8]| bytes.windows(needle.len()).any(|window| window == needle.as_bytes());
    let mut frames = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(&[0x28, 0xb5, 0x2f, 0xfd]));
    find(bytes)
        || frames.any(|at| {
            let mut plain = Vec::new();
            let _ = zstd::stream::read::Decoder::new(&bytes[at..]).unwrap().single_frame().read_to_end(&mut plain);
            find(&plain)
        })
}

fn files_under(folder: &Path) -> Vec<Vec<u8>> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![std::fs::read(path).unwrap()] }).collect()
}

fn bucket_contains(store: &Store, needle: &str) -> bool {
    let objects = match store.s3_address() {
        Some(_) => store.list("").iter().map(|key| store.read(key)).collect(),
        None => files_under(Path::new(store.url())),
    };
    objects.iter().any(|bytes| contains_text(bytes, needle))
}

/// Stores dead records of every kind, each beside live ones in one batch, one commit or one sealed segment. Then it
/// compacts, and asserts that only the live ones are left in the bucket.
fn assert_compaction_leaves_no_dead_byte(store: &Store) -> Siltlog {
    let siltlog = Siltlog::new(BINARY, store);
    let produce = |topic, lines: &str| siltlog.run_with_input(&["produce", topic, "--format", "json"], lines).success();
    for round in ["sealed", "fresh"] {
        produce("aged", &format!(r#"{{"value":"DEAD-expired-{round}","timestamp":"2020-01-01"}}"#));
        let keyed = |key, value| format!("{{\"key\":\"{key}\",\"value\":{value}}}\n");
        let lines = [
            ("a", "\"DEAD-superseded\""),
            ("DEAD-key", "\"DEAD-deleted\""),
            ("a", "\"LIVE-latest\""),
            ("DEAD-key", "null"),
        ];
        produce(
            "keyed",
            &lines.map(|(key, value)| keyed(key, value)).concat().replacen(
                "LIVE",
                if round == "sealed" { "DEAD" } else { "LIVE" },
                1,
            ),
        );
        produce("purged", r#"{"value":"DEAD-purged"}"#);
        produce("deleted", r#"{"value":"LIVE-restorable"}"#);
        produce(
            "trimmed",
            &if round == "sealed" {
                keyed("t", "\"DEAD-trimmed\"") + &keyed("t", "\"LIVE-kept\"")
            } else {
                keyed("t", "1")
            },
        );
        if round == "sealed" {
            siltlog.run(&["compact"]).success();
        }
    }
    produce("aged", r#"{"value":"LIVE-young"}"#);
    siltlog.run(&["topic", "alter", "aged", "-c", "retention.ms=86400000", "--yes"]).success();
    siltlog
        .run(&["topic", "alter", "keyed", "-c", "cleanup.policy=compact", "-c", "delete.retention.ms=0", "--yes"])
        .success();
    siltlog.run(&["topic", "delete", "purged", "--purge", "--yes"]).success();
    siltlog.run(&["topic", "delete", "deleted", "--yes"]).success();
    siltlog.run(&["topic", "trim", "trimmed", "--before", "1", "--yes"]).success();
    store.write(&format!("segments/0000000001-{:032x}", 7), "DEAD-orphan");
    if store.s3_address().is_none() {
        let commit = store.list("manifest/commits").pop().unwrap();
        for staged in [format!("{commit}#1"), format!("segments/0000000001-{:032x}#2", 8)] {
            std::fs::write(Path::new(store.url()).join(staged), "DEAD-staged").unwrap();
        }
    }
    assert!(["DEAD-expired-sealed", "DEAD-trimmed", "DEAD-orphan"].iter().all(|dead| bucket_contains(store, dead)));

    siltlog.run(COMPACT_WITHOUT_GRACE).success();

    assert!(!bucket_contains(store, "DEAD"));
    assert!(
        ["LIVE-young", "LIVE-latest", "LIVE-restorable", "LIVE-kept"].iter().all(|live| bucket_contains(store, live))
    );
    siltlog.run(&["topic", "restore", "deleted"]).success();
    let read = ["aged", "keyed", "deleted", "trimmed"].map(|topic| siltlog.run(&["consume", topic]).success());
    assert_eq!(read.concat().replace('\n', " "), "LIVE-young LIVE-latest LIVE-restorable LIVE-restorable LIVE-kept 1 ");
    siltlog
}

#[test]
fn with_no_grace_no_dead_byte_is_left_in_a_directory() {
    let store = Store::directory();
    let siltlog = assert_compaction_leaves_no_dead_byte(&store);
    let before = store.sizes("");
    assert!(siltlog.run(COMPACT_WITHOUT_GRACE).stderr.contains("nothing was due"));
    assert_eq!(store.sizes(""), before);
}

#[test]
fn with_no_grace_no_dead_byte_is_left_in_minio_and_one_more_pass_writes_nothing() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = assert_compaction_leaves_no_dead_byte(&store);
    store.proxy().clear();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    assert_eq!([RequestKind::Put, RequestKind::Delete].map(|kind| store.proxy().totals(kind).requests), [0, 0]);
}

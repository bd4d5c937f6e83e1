//! Damaged objects give an error that names them. They are never skipped, and never served.

use siltlog_rig::{Client, Record, Siltlog, Store, Tool, skipped_without, wait_until};

use crate::BINARY;
use crate::wire::{self, Wire};

/// A position that lies within the facts of any commit.
const IN_THE_FACTS: usize = 30;
/// A record of this size gets a segment object, however the writer groups it.
const TOO_LARGE_TO_INLINE: usize = 2_200_000;

#[test]
fn consume_names_a_corrupt_segment() {
    consume_names_corrupt_records(TOO_LARGE_TO_INLINE, "segments");
}

#[test]
fn consume_names_a_commit_whose_records_are_corrupt() {
    consume_names_corrupt_records(10_000, "manifest/commits");
}

fn consume_names_corrupt_records(record_bytes: usize, folder: &str) {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let lines = produce(&siltlog, &store, record_bytes);
    let key = damage_largest(&store, folder);

    let outcome = siltlog.run(&["consume", "history"]);

    outcome.assert_fails(1, &key);
    assert!(lines.starts_with(&outcome.stdout), "what was printed is not an intact start of the topic");
}

#[test]
fn a_group_is_reset_by_time_past_a_corrupt_segment() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    produce(&siltlog, &store, TOO_LARGE_TO_INLINE);
    siltlog.run_script("siltlog topic trim history --before 1 --yes").success();
    for key in store.list("segments") {
        let size = store.read(&key).len();
        (1..8).for_each(|eighth| store.flip_byte(&key, size * eighth / 8));
    }
    siltlog.run(&["consume", "history", "-n", "1"]).assert_fails(1, "is damaged");

    siltlog.run(&["group", "reset", "g", "--topic", "history", "--to", "2100-01-01", "--yes"]).success();

    assert_eq!(siltlog.run_script("siltlog group describe g --json | jq .partitions[0].committed").success(), "3\n");
}

#[test]
fn a_fetch_from_a_corrupt_segment_fails_until_it_is_repaired() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let lines = produce(&siltlog, &store, TOO_LARGE_TO_INLINE);
    let key = damage_largest(&store, "segments");
    let node = siltlog.serve(&[]);

    // This is the client's message for CORRUPT_MESSAGE from the broker. It reports its own checksum failures
    // differently.
    Client::Java.try_consume(node.address(), "history").assert_fails(1, "Encountered corrupt message when fetching");
    wait_until("the node logs the segment's key", || node.log().contains(&key));

    store.flip_byte(&key, store.read(&key).len() / 2);
    let read = Client::Java.consume(node.address(), "history");
    assert!(read.iter().map(|(_, record)| record.value.as_deref()).eq(lines.lines().map(Some)));
}

#[test]
fn any_corrupt_commit_is_named_and_stops_a_node_from_starting() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    for line in ["one\n", "two\n"] {
        siltlog.run_with_input(&["produce", "history"], line).success();
    }

    for key in store.list("manifest/commits") {
        store.flip_byte(&key, IN_THE_FACTS);
        siltlog.run(&["consume", "history"]).assert_fails(1, &key);
        siltlog.serve_until_refused(&[]).assert_fails(1, &key);
        store.flip_byte(&key, IN_THE_FACTS);
    }

    assert_eq!(siltlog.run(&["consume", "history"]).success(), "one\ntwo\n");
}

#[test]
fn a_corrupt_checkpoint_is_named_and_skipped() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let mut node = siltlog.serve(&["--volume-commits", "4"]);
    let mut producer = Client::Confluent.producer(node.address(), "history", &[]);
    for record in Record::series("commit", 10) {
        producer.send(&[record]);
        producer.flush();
    }
    wait_until("a checkpoint is written", || !store.list("manifest/checkpoints").is_empty());
    assert!(node.terminate().success());
    assert_eq!(siltlog.run(&["consume", "history"]).success().lines().count(), 10);

    let key = store.list("manifest/checkpoints").pop().unwrap();
    store.flip_byte(&key, store.read(&key).len() / 2);

    let read = siltlog.run(&["consume", "history"]);
    assert!(read.stderr.contains(&key), "{}", read.stderr);
    assert_eq!(read.success().lines().count(), 10);
    siltlog.run(&["verify"]).assert_fails(1, "--repair");
    siltlog.run_script("siltlog verify --repair; siltlog verify").success();

    // Once its commits are collected, a damaged checkpoint's state can come only from its spare copy.
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    let key = store.list("manifest/checkpoints").pop().unwrap();
    store.flip_byte(&key, store.read(&key).len() / 2);
    let node = siltlog.serve(&[]);
    assert_eq!(Client::Confluent.consume(node.address(), "history").len(), 10);
}

/// Fills two topics, and returns the key of the commit that holds the second of the three records in `history`.
fn three_commits(siltlog: &Siltlog, store: &Store) -> String {
    siltlog.run_script("echo other | siltlog produce other; echo one | siltlog produce history").success();
    siltlog.run_with_input(&["produce", "history"], "two").success();
    let key = store.list("manifest/commits").pop().unwrap();
    siltlog.run_with_input(&["produce", "history"], "three").success();
    key
}

#[test]
fn one_flipped_bit_in_a_commit_is_repaired_with_nothing_lost() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let key = three_commits(&siltlog, &store);
    let intact = store.read(&key);
    let mut damaged = intact.clone();
    damaged[IN_THE_FACTS] ^= 4;
    store.write(&key, damaged);

    siltlog.run(&["consume", "other"]).assert_fails(1, "verify --repair");
    siltlog.run(&["verify"]).assert_fails(1, "with nothing lost");
    siltlog.run(&["verify", "--repair"]).success();

    assert_eq!(store.read(&key), intact);
    assert_eq!(siltlog.run(&["consume", "history"]).success(), "one\ntwo\nthree\n");
}

#[test]
fn a_commit_that_is_destroyed_or_missing_costs_only_its_own_records() {
    for is_missing in [false, true] {
        let store = Store::directory();
        let siltlog = Siltlog::new(BINARY, &store);
        let key = three_commits(&siltlog, &store);
        if is_missing {
            store.delete(&key)
        } else {
            store.write(&key, vec![0; 300])
        }

        let report = siltlog.run(&["verify", "--repair", "--json"]);
        report.assert_fails(1, "--drop-damaged");
        let lost = &serde_json::from_str::<serde_json::Value>(&report.stdout).unwrap()["damage"][0]["lost"];
        assert_eq!(
            format!("{} {} {}", lost[0]["topic"], lost[0]["start_offset"], lost[0]["end_offset"]),
            r#""history" 1 2"#
        );
        assert!(!siltlog.run(&["verify", "--drop-damaged"]).status.success(), "verify did not ask for confirmation");
        siltlog.run(&["verify", "--drop-damaged", "--yes"]).success();

        siltlog
            .run_script("echo four | siltlog produce history; siltlog compact --gc-grace 0s; siltlog verify --deep")
            .success();
        assert_eq!(siltlog.run(&["consume", "history"]).success(), "one\nthree\nfour\n");
        assert_eq!(siltlog.run(&["consume", "history", "--from", "2", "-n", "1"]).success(), "three\n");
        assert_eq!(siltlog.run(&["consume", "other"]).success(), "other\n");
    }
}

#[test]
fn a_destroyed_commit_loses_nothing_if_a_running_node_has_already_read_it() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let key = three_commits(&siltlog, &store);
    let _node = siltlog.serve(&[]);
    (IN_THE_FACTS..IN_THE_FACTS + 4).for_each(|position| store.flip_byte(&key, position));

    siltlog.run(&["verify", "--repair"]).success();

    assert_eq!(siltlog.run(&["consume", "history"]).success(), "one\ntwo\nthree\n");
}

/// Stores three records of about `record_bytes`, and returns them as lines.
fn produce(siltlog: &Siltlog, store: &Store, record_bytes: usize) -> String {
    let lines: String = (0..3).map(|index| format!("{index} {}\n", "silt ".repeat(record_bytes / 5))).collect();
    siltlog.run(&["topic", "create", "history", "-c", "max.message.bytes=3000000"]).success();
    siltlog.run(&["produce", "history", &store.scratch_file("input", &lines)]).success();
    lines
}

/// Flips the middle byte of the largest object in `folder`, and returns its key.
fn damage_largest(store: &Store, folder: &str) -> String {
    let sized = store.list(folder).into_iter().map(|key| (store.read(&key).len(), key));
    let (size, key) = sized.max().expect("an object to damage");
    store.flip_byte(&key, size / 2);
    key
}

#[test]
fn a_directory_that_is_moved_away_takes_no_writes_until_it_is_back() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let node = siltlog.serve(&[]);
    let (mut wire, elsewhere) = (Wire::connect(node.address()), format!("{}-moved", store.url()));
    std::fs::rename(store.url(), &elsewhere).unwrap();

    wire.send(&wire::produce("t", &[(0, wire::batch("held"))]).with_timeout_ms(1), wire::PRODUCE);
    assert!(wire.receive_produce().error_message.unwrap().contains("no longer the directory"));

    std::fs::rename(&elsewhere, store.url()).unwrap();
    assert_eq!(wire.produce("t", wire::batch("next")).base_offset, 1);
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "held\nnext\n");
}

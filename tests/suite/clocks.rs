//! A wrong clock removes nothing early, dates nothing in the future, and is named in the log.

use serde_json::Value;
use siltlog_rig::{Siltlog, Store, Tool, skipped_without, wait_until};

use crate::BINARY;

const DAY_MS: i64 = 86_400_000;

/// Returns a `Siltlog` whose processes have a clock that is off by `skew`, such as `+365d`, and the path of the file
/// through which `set_skew` changes it.
fn with_wrong_clock(siltlog: &Siltlog, store: &Store, skew: &str) -> (Siltlog, String) {
    let file = store.scratch_file("clock", skew);
    let library = Tool::Faketime.home().join("libfaketime.so").display().to_string();
    let settings = [
        ("LD_PRELOAD", &*library),
        ("FAKETIME_TIMESTAMP_FILE", &file),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ("NO_FAKE_STAT", "1"),
    ];
    (settings.into_iter().fold(siltlog.clone(), |siltlog, (name, value)| siltlog.with_env(name, value)), file)
}

/// Creates recent records that retention keeps, others that a hold keeps, and a topic that has just been deleted.
fn fill_store(siltlog: &Siltlog) {
    let script = "
        siltlog topic create kept -c retention.ms=2592000000
        siltlog topic create held -c retention.ms=1
        siltlog group reset billing --topic held --to start --yes
        siltlog group hold billing --max 30d
        for topic in kept held deleted; do seq 1000 | siltlog produce $topic; done
        siltlog topic delete deleted --yes";
    siltlog.run_script(script).success();
}

fn assert_nothing_removed(siltlog: &Siltlog) {
    siltlog.run(&["topic", "restore", "deleted"]).success();
    for topic in ["kept", "held", "deleted"] {
        assert_eq!(siltlog.run(&["consume", topic, "-n", "1000"]).success().lines().count(), 1000, "{topic}");
    }
}

fn timestamp_ms(siltlog: &Siltlog, topic: &str, offset: i64) -> i64 {
    let record =
        siltlog.run(&["consume", topic, "--format", "json", "--from", &offset.to_string(), "-n", "1"]).success();
    serde_json::from_str::<Value>(&record).unwrap()["timestamp"].as_i64().unwrap()
}

#[test]
fn commands_whose_clock_is_a_year_ahead_remove_nothing_and_give_records_correct_timestamps() {
    if skipped_without(&[Tool::Faketime]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    fill_store(&siltlog);
    let (ahead, _) = with_wrong_clock(&siltlog, &store, "+365d");

    let compacted = ahead.run(&["compact", "--gc-grace", "0s"]);
    ahead.run_with_input(&["produce", "kept"], "late").success();

    assert_nothing_removed(&siltlog);
    assert!(compacted.stderr.contains("ahead of the store's"), "{}", compacted.stderr);
    compacted.success();
    assert!(timestamp_ms(&siltlog, "kept", 1000) - timestamp_ms(&siltlog, "kept", 0) < DAY_MS);
}

#[test]
fn a_node_whose_clock_jumps_a_year_removes_nothing_and_says_when_it_is_right_again() {
    if skipped_without(&[Tool::Faketime]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    fill_store(&siltlog);
    let (drifting, clock) = with_wrong_clock(&siltlog, &store, "+0d");
    let node = drifting.serve(&["--compact-interval", "200ms", "--log", "debug"]);
    let passes = || node.log().matches("the compactor made a pass").count();

    set_skew(&clock, "+365d");
    node.http().post("/v1/topics/kept/records", r#"{"value": "posted"}"#).ok();
    let before = passes();
    wait_until("the compactor makes two passes", || passes() > before + 1);

    assert_nothing_removed(&siltlog);
    assert!(timestamp_ms(&siltlog, "kept", 1000) - timestamp_ms(&siltlog, "kept", 0) < DAY_MS);
    assert!(node.log().contains("ahead of the store's"));
    set_skew(&clock, "+0d");
    wait_until("the node notices", || node.log().contains("the clocks agree again"));
}

/// Replaces the file atomically, since the process reads it whenever it asks for the time.
fn set_skew(clock: &str, skew: &str) {
    let staged = format!("{clock}.new");
    std::fs::write(&staged, skew).and_then(|()| std::fs::rename(staged, clock)).unwrap();
}

/// S3 accepts requests from a clock that is up to 15 minutes off.
#[test]
fn on_a_bucket_a_clock_that_is_minutes_ahead_removes_nothing_early() {
    if skipped_without(&[Tool::Faketime, Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run_script("siltlog topic create brief -c retention.ms=600000; seq 10 | siltlog produce brief").success();

    with_wrong_clock(&siltlog, &store, "+13m").0.run(&["compact"]).success();

    assert_eq!(siltlog.run(&["consume", "brief"]).success().lines().count(), 10);
}

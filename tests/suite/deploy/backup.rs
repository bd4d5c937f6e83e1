//! Tests the manual's backup procedure while a writer is running, and `verify --copy-of`.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use siltlog_rig::{Siltlog, Store, Tool, skipped_without, wait_until};

use super::{parse, with_mc};
use crate::BINARY;
use crate::wire::{Wire, batch};

#[test]
fn a_backup_taken_during_writes_is_complete_and_can_be_updated_after_garbage_collection() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let store = Store::minio();
    let siltlog = with_mc(&store);
    siltlog.create_topic("t", 1);
    let node = siltlog.serve(&["--roles", "writer", "--volume-commits", "5", "--flush-interval", "20ms"]);
    let section = include_str!("../../../docs/operations.md").split("\n## Back up").nth(1).unwrap();
    let steps = section
        .split("```")
        .nth(1)
        .unwrap()
        .strip_prefix("sh")
        .unwrap()
        .replace("my-bucket/events", "bucket/logs/main");
    let acknowledged = AtomicI64::new(0);

    let rounds = || {
        for _ in 0..3 {
            let wanted = acknowledged.load(SeqCst) + 12;
            wait_until("more has been stored", || acknowledged.load(SeqCst) >= wanted);
            siltlog.run_script(&steps).success();
            let saved = siltlog.run(&["consume", "t", "--store", "backup"]).success();
            assert!(saved.lines().count() as i64 >= wanted);
            assert!(saved.lines().zip(0..).all(|(line, number)| line == number.to_string()));
            siltlog.run(&["compact", "--gc-grace", "0s"]).success();
        }
    };
    std::thread::scope(|scope| {
        let backups = scope.spawn(rounds);
        let mut wire = Wire::connect(node.address());
        while !backups.is_finished() {
            assert_eq!(wire.produce("t", batch(&acknowledged.load(SeqCst).to_string())).error_code, 0);
            acknowledged.fetch_add(1, SeqCst);
        }
    });
}

#[test]
fn verify_tells_a_copy_that_has_diverged_from_one_that_is_only_behind() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = r#"echo a | siltlog produce t; cp -R "$SILTLOG_STORE" behind; cp -R behind parted
        echo b | siltlog produce t --store parted; siltlog init --store other"#;
    siltlog.run_script(script).success();
    let verify = |copy| siltlog.run(&["verify", "--store", copy, "--copy-of", store.url()]);
    verify("other").assert_fails(1, "another log");
    verify(store.url()).assert_fails(2, "the store itself");
    let is_up_to_date = || {
        let report = siltlog.run(&["verify", "--json", "--store", "behind", "--copy-of", store.url()]).success();
        parse(report)["copy"]["is_up_to_date"].take()
    };
    assert_eq!(is_up_to_date(), true);
    // The first round is decided from the recent commit ids in the state. After 300 more commits, `verify` must read
    // the bucket.
    let node = siltlog.serve(&["--roles", "writer"]);
    let mut wire = Wire::connect(node.address());
    for commits in [0, 300] {
        (0..commits).for_each(|_| assert_eq!(wire.produce("t", batch("c")).error_code, 0));
        assert_eq!(is_up_to_date(), false);
        verify("parted").assert_fails(1, "commits of its own");
    }
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    verify("behind").assert_fails(1, "have been collected");
}

#[test]
fn verify_advises_copying_again_when_a_copy_is_damaged() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script =
        r#"echo a | siltlog produce t; siltlog compact --gc-grace 0s; cp -R "$SILTLOG_STORE" copy; rm copy/segments/*"#;
    siltlog.run_script(script).success();
    siltlog.run(&["verify", "--store", "copy", "--copy-of", store.url()]).assert_fails(1, "copy again");
}

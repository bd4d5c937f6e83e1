//! Tests that Siltlog refuses a store that would lose or hide acknowledged records.

use siltlog_rig::{Faults, RequestKind, Siltlog, Store, Tool, skipped_without};

use super::CustomMinio;
use crate::BINARY;

#[test]
fn no_log_is_created_on_minio_with_several_drives_unless_init_allows_it() {
    if skipped_without(&[Tool::Minio, Tool::Curl, Tool::Mc]) {
        return;
    }
    let minio = CustomMinio::start("drive{1...4}", &[], "true");
    let siltlog = &minio.siltlog;

    let refused = siltlog.run(&["init", "--create-bucket"]);

    refused.assert_fails(1, "1 danger");
    assert!(refused.stdout.contains("MinIO on several drives (its write quorum is 3)"), "{refused:?}");
    siltlog.run(&["topic", "create", "t"]).assert_fails(1, "--allow-multi-drive-minio");
    assert_eq!(siltlog.run_script("mc ls --recursive minio/bucket").success(), "");

    siltlog.run(&["init", "--allow-multi-drive-minio"]).success();
    assert!(!siltlog.run(&["topic", "create", "t"]).stderr.contains("drives"));

    // A log that has no record of that permission, such as one from an earlier release, still opens.
    siltlog.run_script("mc rm --recursive --force minio/bucket/logs/main/probe").success();
    let opened = siltlog.run(&["topic", "create", "u"]);
    assert!(opened.status.success() && opened.stderr.contains("several drives"), "{opened:?}");
    let mut node = super::spawn_node(siltlog, &[]);
    node.wait_for("a node warns too", |node| node.stderr().contains("several drives").then_some(()));
}

#[test]
fn a_store_that_remembers_that_a_key_was_absent_is_refused() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    store.proxy().inject(Faults { cache_absence: true, ..Faults::default() });

    let report = Siltlog::new(BINARY, &store).run(&["init", "--dry-run"]);

    assert!(!report.status.success() && report.stdout.contains("reads are stale"), "{report:?}");
}

#[test]
fn a_copy_gets_the_thorough_probe_once_in_its_new_place() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let (original, copy) = (Store::minio(), Store::proxied());
    Siltlog::new(BINARY, &original).create_topic("t", 1);
    original.list("").iter().for_each(|key| copy.write(key, original.read(key)));
    let siltlog = Siltlog::new(BINARY, &copy);
    copy.proxy().inject(Faults { ignore_if_none_match_in_races: true, ..Faults::default() });

    siltlog.run(&["topic", "create", "u"]).assert_fails(1, "does not enforce put-if-absent");

    copy.proxy().clear_faults();
    siltlog.create_topic("u", 1);
    copy.proxy().clear();
    siltlog.create_topic("v", 1);
    assert_eq!(copy.proxy().totals(RequestKind::Put).requests, 3, "two writes of the brief probe, and the commit");
}

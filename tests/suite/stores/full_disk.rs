//! Tests that a directory store on a full disk frees space by itself, or lets its operator free it.

use std::fs;

use base64::prelude::*;
use rand::prelude::*;
use siltlog_rig::{HttpResponse, Node, Process, Siltlog, Store, skipped_without_disks, wait_until};
use siltlog_segment::Codec;

use crate::BINARY;
use crate::wire::{self, Wire, batch_of};

const FAST_COMPACTION: [&str; 4] = ["--compact-interval", "200ms", "--gc-grace", "1s"];

/// A store on a 24 MiB disk that outlives the processes which use it. It has one record, in the topic `kept`.
struct SmallDisk {
    siltlog: Siltlog,
    /// The path by which the test's own process reaches the disk, from outside its mount namespace.
    outside_path: String,
    _mount: Process,
    _store: Store,
}

impl SmallDisk {
    fn new() -> Self {
        let store = Store::directory();
        let shell = Siltlog::new(BINARY, &store);
        let hold = r#"mount -t tmpfs -o size=24m disk "$SILTLOG_STORE" && echo $$ && exec cat"#;
        let mut mount =
            Process::spawn(&mut shell.program("unshare", &["--map-root-user", "--mount", "sh", "-c", hold]));
        let id = mount.wait_for_line(0);
        let enter =
            format!("#!/bin/sh\nexec nsenter -t {id} --user --mount --preserve-credentials '{BINARY}' \"$@\"\n");
        shell.run_script(&format!("install {} on-disk", store.scratch_file("enter", enter))).success();
        let siltlog = Siltlog::new(store.scratch().join("on-disk"), &store);
        siltlog.run_with_input(&["produce", "kept"], "precious\n").success();
        Self { siltlog, outside_path: format!("/proc/{id}/root{}", store.url()), _mount: mount, _store: store }
    }

    /// Produces to `bulk` until the node refuses, and then fills the remaining space as another program might.
    fn fill(&self, node: &Node) {
        let refusal = (0..200).map(|_| produce(node)).find(|response| response.status != 200).expect("the disk fills");
        refusal.assert_problem(503, "free some space");
        assert!(refusal.body.contains("nothing was stored"), "{}", refusal.body);
        let failure = fs::write(format!("{}/ballast", self.outside_path), vec![1; 32 << 20]).unwrap_err();
        assert_eq!(failure.kind(), std::io::ErrorKind::StorageFull);
    }

    fn expire_bulk(&self) {
        self.siltlog.run(&["topic", "alter", "bulk", "-c", "retention.ms=1", "--yes"]).success();
    }

    fn assert_recovers(&self, node: &Node) {
        // The producer keeps trying meanwhile, and must not take the space that the compactor needs.
        for _ in 0..5 {
            wait_until("records are accepted again", || produce(node).status == 200);
        }
        assert_eq!(self.siltlog.run(&["consume", "kept"]).success(), "precious\n");
        self.siltlog.run(&["verify", "--deep"]).success();
    }
}

/// Returns a value that does not compress, and is small enough to be inlined in its commit.
fn random_value() -> Vec<u8> {
    let mut value = vec![0; 400_000];
    StdRng::from_os_rng().fill_bytes(&mut value);
    value
}

fn produce(node: &Node) -> HttpResponse {
    node.http()
        .post("/v1/topics/bulk/records", format!(r#"{{"value_base64": "{}"}}"#, BASE64_STANDARD.encode(random_value())))
}

#[test]
fn a_running_node_frees_a_full_store_by_retention() {
    if skipped_without_disks() {
        return;
    }
    let disk = SmallDisk::new();
    let node = disk.siltlog.serve(&FAST_COMPACTION);
    disk.fill(&node);

    disk.expire_bulk();

    disk.assert_recovers(&node);
}

#[test]
fn a_node_restarts_on_a_full_store_and_frees_it_by_retention() {
    if skipped_without_disks() {
        return;
    }
    let disk = SmallDisk::new();
    let mut writer = disk.siltlog.serve(&["--roles", "writer"]);
    disk.fill(&writer);
    writer.kill();

    let node = disk.siltlog.serve(&FAST_COMPACTION);
    disk.expire_bulk();

    disk.assert_recovers(&node);
}

#[test]
fn a_purge_and_a_compaction_free_a_full_store_each_time_that_it_fills() {
    if skipped_without_disks() {
        return;
    }
    let disk = SmallDisk::new();
    let mut node = disk.siltlog.serve(&["--roles", "writer"]);
    for is_restarted in [false, true] {
        disk.fill(&node);
        if is_restarted {
            node.kill();
            node.restart();
        }

        disk.siltlog.run(&["topic", "delete", "bulk", "--purge", "--yes"]).success();
        disk.siltlog.run(&["compact", "--gc-grace", "0s"]).success();

        disk.assert_recovers(&node);
    }
}

#[test]
fn a_full_store_is_freed_even_if_every_object_also_holds_live_records() {
    if skipped_without_disks() {
        return;
    }
    let disk = SmallDisk::new();
    disk.siltlog.create_topic("bulk", 1);
    disk.siltlog.create_topic("mixed", 1);
    let node = disk.siltlog.serve(&["--roles", "writer"]);
    let mut request = wire::produce("bulk", &[(0, batch_of(&[(1000, &random_value())], Codec::None, None))]);
    // Together the live records are far more than the reserve.
    let live = batch_of(&[(1000, &random_value()[..300_000])], Codec::None, None);
    request.topic_data.extend(wire::produce("mixed", &[(0, live)]).topic_data);
    let mut wire = Wire::connect(node.address());
    let mut is_stored = || {
        let topics = wire.call(&request, wire::PRODUCE).responses;
        topics.iter().any(|topic| &**topic.name == "mixed" && topic.partition_responses[0].error_code == 0)
    };
    let stored = (0..200).take_while(|_| is_stored()).count();
    disk.fill(&node);

    disk.siltlog.run(&["topic", "delete", "bulk", "--purge", "--yes"]).success();
    disk.siltlog.run(&["compact", "--gc-grace", "0s"]).success();

    disk.assert_recovers(&node);
    assert_eq!(disk.siltlog.run(&["consume", "mixed", "--format", "json"]).success().lines().count(), stored);
}

#[test]
fn a_node_on_a_store_that_is_full_of_live_records_is_not_ready_and_stops_writing() {
    if skipped_without_disks() {
        return;
    }
    let disk = SmallDisk::new();
    disk.fill(&disk.siltlog.serve(&["--roles", "writer"]));
    let node = disk.siltlog.serve(&[&FAST_COMPACTION[..], &["--log", "debug"]].concat());
    let passes =
        || ["made a pass", "will try again"].map(|words| node.log().matches(words).count()).iter().sum::<usize>();
    let head = || {
        serde_json::from_str::<serde_json::Value>(&disk.siltlog.run(&["inspect"]).success()).unwrap()["head"].clone()
    };

    wait_until("ten passes in a row write nothing", || {
        let (before, count) = (head(), passes());
        wait_until("the compactor makes ten passes", || passes() >= count + 10);
        head() == before
    });
    assert_eq!(node.http().get("/readyz").status, 503);
}

#[test]
fn a_seal_that_does_not_fit_keeps_neither_a_node_nor_a_command_from_freeing_a_full_store() {
    if skipped_without_disks() {
        return;
    }
    let disk = SmallDisk::new();
    let writer = disk.siltlog.serve(&["--roles", "writer"]);
    // These records need more than half of the reserve, which is all that a seal may use.
    let mut wire = Wire::connect(writer.address());
    let mut add_live_records = |topic: &str| {
        disk.siltlog.create_topic(topic, 1);
        for _ in 0..10 {
            assert_eq!(wire.produce(topic, batch_of(&[(1000, &random_value())], Codec::None, None)).error_code, 0);
        }
    };
    add_live_records("first");
    disk.fill(&writer);

    disk.siltlog.run(&["topic", "delete", "bulk", "--purge", "--yes"]).success();
    disk.siltlog.run(&["compact", "--gc-grace", "0s"]).success();

    disk.assert_recovers(&writer);
    add_live_records("second");
    disk.fill(&writer);
    disk.expire_bulk();

    disk.assert_recovers(&disk.siltlog.serve(&FAST_COMPACTION));
}

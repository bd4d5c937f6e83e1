//! Tests that a node names the cause when its store or disk fails, and acknowledges nothing falsely meanwhile.

use std::path::{Path, PathBuf};

use kafka_protocol::messages::ProduceResponse;
use rand::prelude::*;
use siltlog_metadata::Offset;
use siltlog_rig::{Faults, Node, Siltlog, Store, Tool, skipped_without, skipped_without_disks, wait_until};
use siltlog_segment::{Batches, Codec};

use crate::BINARY;
use crate::wire::{self, Wire, batch, batch_of};

/// Returns three batches that together are too large to be inlined in a commit, and that do not compress.
fn large_batches(seed: u8) -> Vec<(i32, bytes::Bytes)> {
    let mut value = vec![seed; 900_000];
    StdRng::seed_from_u64(seed.into()).fill(&mut value[1..]);
    vec![(0, batch_of(&[(1000, &value)], Codec::None, None)); 3]
}

/// Sends a small write and a large one, and asserts that each is refused with `cause`.
fn assert_writes_fail(node: &Node, cause: &str) {
    let wires = [vec![(0, batch("small"))], large_batches(1)].map(|batches| {
        let mut wire = Wire::connect(node.address());
        wire.send(&wire::produce("t", &batches).with_timeout_ms(1), wire::PRODUCE);
        wire
    });
    for mut wire in wires {
        for response in wire.receive::<ProduceResponse>(wire::PRODUCE).responses.remove(0).partition_responses {
            assert!(response.error_code != 0 && response.base_offset == -1, "{response:?}");
            assert!(response.error_message.as_ref().unwrap().contains(cause), "{response:?}");
        }
    }
    wait_until("the log names the cause", || node.log().contains(cause));
    wait_until("the node is not ready, and says why", || node.http().get("/readyz").body.contains(cause));
}

fn assert_recovers(node: &Node) {
    let mut wire = Wire::connect(node.address());
    let offset = siltlog_rig::wait_for("a write is accepted", || {
        Some(Wire::connect(node.address()).produce("t", batch("after")).base_offset).filter(|offset| *offset > 0)
    });
    for (offset, value) in [(0, "before"), (offset, "after")] {
        let first = Batches(wire.fetch("t", offset).records.unwrap()).next().unwrap().unwrap();
        assert!(first.base_offset() == Offset(offset) && first.bytes().ends_with(&[value.as_bytes(), &[0]].concat()));
    }
}

/// Starts a node, and stores the record `before` at offset 0.
fn serve(siltlog: &Siltlog, flags: &[&str]) -> Node {
    let node = siltlog.serve(&[&["--roles", "writer,reader"], flags].concat());
    node.http().post("/v1/topics/t/records", r#"{"value": "before"}"#).ok();
    node
}

fn assert_store_fault_is_named(faults: Faults, cause: &str) {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    let node = serve(&siltlog, &[]);
    store.proxy().inject(faults);
    assert_writes_fail(&node, cause);
    siltlog.run_with_input(&["produce", "t"], "line").assert_fails(1, cause);
    store.proxy().clear_faults();
    assert_recovers(&node);
}

#[test]
fn a_denied_request_is_named() {
    assert_store_fault_is_named(Faults { deny: true, ..Faults::default() }, "check the credentials");
}

#[test]
fn expired_credentials_are_named() {
    assert_store_fault_is_named(Faults { expired: true, ..Faults::default() }, "the credentials have expired");
}

#[test]
fn a_deleted_bucket_is_named() {
    if skipped_without(&[Tool::Minio, Tool::Curl]) {
        return;
    }
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    let node = serve(&siltlog, &[]);
    store.delete_bucket();
    assert_writes_fail(&node, "NoSuchBucket");
    siltlog.run_with_input(&["produce", "t"], "line").assert_fails(1, "create the bucket");
}

/// Fills the node's small disk with a file, and returns the file's path.
fn fill(node: &Node, disk: &Path) -> PathBuf {
    let ballast = node.path_in_namespace(disk).join("ballast");
    let failure = std::fs::write(&ballast, vec![1; 64 << 20]).unwrap_err();
    assert_eq!(failure.kind(), std::io::ErrorKind::StorageFull);
    ballast
}

#[test]
fn a_full_store_directory_is_named() {
    if skipped_without_disks() {
        return;
    }
    let store = Store::directory();
    let node = serve(&Siltlog::new(BINARY, &store).with_disk(Path::new(store.url()), 32 << 20), &[]);
    let ballast = fill(&node, Path::new(store.url()));
    assert_writes_fail(&node, "free some space");
    std::fs::remove_file(ballast).unwrap();
    assert_recovers(&node);
}

#[test]
fn a_full_cache_disk_is_named_and_costs_only_reading_again() {
    if skipped_without_disks() {
        return;
    }
    let store = Store::directory();
    let cache = store.scratch().join("cache");
    let flags = ["--cache-dir", cache.to_str().unwrap(), "--cache-size", "64MiB", "--memory", "32MiB"];
    let node = serve(&Siltlog::new(BINARY, &store).with_disk(&cache, 8 << 20), &flags);
    fill(&node, &cache);
    let mut wire = Wire::connect(node.address());
    for seed in 0..10 {
        let responses =
            wire.call(&wire::produce("t", &large_batches(seed)), wire::PRODUCE).responses.remove(0).partition_responses;
        assert!(responses.iter().all(|response| response.error_code == 0));
    }
    for offset in (1..31).chain(1..31) {
        let first = Batches(wire.fetch("t", offset).records.unwrap()).next().unwrap().unwrap();
        assert!(first.bytes()[16..] == large_batches((offset as u8 - 1) / 3)[0].1[16..], "offset {offset}");
    }
    wait_until("the log names the cause", || node.log().contains("the cache's disk is full"));
    assert!(node.log().lines().count() < 20, "{}", node.log());
}

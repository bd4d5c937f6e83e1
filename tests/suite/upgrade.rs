//! Tests of an upgrade from the last release to this version, and of raising the format level with `siltlog upgrade`.

use std::path::Path;

use serde_json::Value;
use siltlog_rig::{Client, Record, Siltlog, Store, Tool, heavy_test_lock, repository, skipped_without, wait_until};

use crate::BINARY;

fn format_level(siltlog: &Siltlog) -> Value {
    serde_json::from_str::<Value>(&siltlog.run(&["inspect"]).success()).unwrap()["format_level"].clone()
}

#[test]
fn a_released_store_keeps_its_level_until_it_is_raised() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let fixture = repository("tests/fixtures/format-1/collected");
    siltlog.run_script(&format!("cp -R '{fixture}'/. \"$SILTLOG_STORE\"")).success();
    let records = siltlog.run(&["consume", "accounts", "--format", "json"]).success();

    // The released writer that made this fixture was killed, and is still listed.
    siltlog.run(&["upgrade", "--dry-run"]).assert_fails(1, "do not read format level 2");
    siltlog.run(&["upgrade"]).assert_fails(1, "do not read format level 2");
    let node = siltlog.serve(&["--volume-commits", "2"]);
    wait_until("the old writer is dropped from the list", || siltlog.run(&["upgrade", "--dry-run"]).status.success());
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    let manifest_keys = [store.list("manifest/commits"), store.list("manifest/checkpoints")].concat();
    assert!(manifest_keys.iter().all(|key| store.read(key)[4..8] == [0, 0, 0, 1]));
    assert_eq!(format_level(&siltlog), 1);

    for from_level in [1, 2] {
        let output: Value = serde_json::from_str(&siltlog.run(&["upgrade", "--json"]).success()).unwrap();
        assert_eq!(output, serde_json::json!({"from_level": from_level, "to_level": 2}));
    }
    node.http().post("/v1/topics/orders/records", "{}").ok();
    siltlog.run_script("siltlog compact --gc-grace 0s; siltlog verify --deep").success();
    assert_eq!(format_level(&siltlog), 2);
    assert_eq!(siltlog.run(&["consume", "accounts", "--format", "json"]).success(), records);
}

#[test]
#[ignore = "builds the released commit"]
fn a_live_cluster_is_upgraded_node_by_node() {
    if skipped_without(&[Tool::Released, Tool::Minio, Tool::Java, Tool::Python]) {
        return;
    }
    let (_heavy_guard, store, released) = (heavy_test_lock(), Store::minio(), Tool::Released.home().join("siltlog"));
    let (old, new) = (Siltlog::new(&released, &store), Siltlog::new(BINARY, &store));
    old.create_topic("orders", 6);
    // Each node starts whatever its link points at. Both versions write checkpoints, and collect each other's objects.
    let link = |index: usize| store.scratch().join(format!("siltlog-{index}"));
    let install = |index, binary: &Path| {
        let _ = std::fs::remove_file(link(index));
        std::os::unix::fs::symlink(binary, link(index)).unwrap();
    };
    let roles = ["writer,compactor", "writer,reader", "reader", "writer,compactor", "reader"];
    let mut nodes = Vec::from_iter(roles.into_iter().enumerate().map(|(index, roles)| {
        install(index, &released);
        let compactor_flags = ["--volume-commits", "10", "--compact-interval", "1s", "--gc-grace", "3s"];
        Siltlog::new(link(index), &store).serve(&[&["--roles", roles][..], &compactor_flags].concat())
    }));
    let writers = [0, 1, 3].map(|index| nodes[index].address()).join(",");
    let readers = [2, 4].map(|index| nodes[index].address()).join(",");
    let mut producers = [Client::Java, Client::Confluent]
        .map(|client| client.producer(&writers, "orders", &["enable.idempotence=true"]));
    let consumer = Client::Confluent.tail(&readers, "orders", &[]);
    let mut round = 0;
    let mut under_load = |step: &mut dyn FnMut()| {
        for is_before in [true, false] {
            for (index, producer) in producers.iter_mut().enumerate() {
                producer.send(&Record::series(&format!("{index}-{round}-{is_before}"), 500));
            }
            if is_before {
                step();
            }
        }
        producers.iter_mut().for_each(|producer| producer.flush());
        round += 1;
    };

    under_load(&mut || {});
    // The last reader is left on the old version, as if the operator had forgotten it.
    for index in [2, 1, 0, 3] {
        new.run(&["upgrade"]).assert_fails(1, nodes[3].address());
        under_load(&mut || {
            assert!(nodes[index].terminate().success());
            install(index, Path::new(BINARY));
            nodes[index].restart();
        });
        for siltlog in [&old, &new] {
            siltlog.run_script("siltlog compact; siltlog verify --deep").success();
        }
        assert!(nodes.iter_mut().all(|node| node.is_running()), "a node stopped before the upgrade");
        assert_eq!(format_level(&new), 1);
    }
    under_load(&mut || wait_until("the format level is raised", || new.run(&["upgrade"]).status.success()));
    under_load(&mut || {});

    wait_until("the old reader stops", || !nodes[4].is_running());
    assert!(nodes[4].log().contains("upgrade this one"), "{}", nodes[4].log());
    assert!(nodes[..4].iter_mut().all(|node| node.is_running()));
    old.run(&["consume", "orders"]).assert_fails(1, "upgrade this one");
    new.run_script("siltlog compact --gc-grace 0s; siltlog verify --deep").success();
    old.serve_until_refused(&[]).assert_fails(1, "upgrade this one");
    let mut acknowledged = Vec::from_iter(producers.into_iter().flat_map(|producer| producer.finish()));
    let mut read = [consumer.finish(acknowledged.len()), Client::Java.consume(nodes[1].address(), "orders")];
    acknowledged.sort_by_key(|(position, _)| *position);
    read.iter_mut().for_each(|read| read.sort_by_key(|(position, _)| *position));
    assert_eq!(acknowledged.len(), round * 2000);
    assert!(read.iter().all(|read| *read == acknowledged));
}

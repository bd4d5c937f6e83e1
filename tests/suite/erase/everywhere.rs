//! After an erasure, no file of the store, a cache, a table, an export or a backup has a byte of its records, and all
//! else is as it was.

use std::path::{Path, PathBuf};

use serde_json::json;
use siltlog_rig::{Node, Store, wait_until};
use siltlog_segment::{BatchBuilder, Codec, Header, Record};

use super::byte_search::files_with;
use super::{Log, NO_COMPACTOR};
use crate::compaction::COMPACT_WITHOUT_GRACE;
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::Wire;

/// They sort before and after all that is kept, so they are also the bounds in Parquet's and Iceberg's statistics.
const KEYS: [&str; 2] = ["aaa-secret-key", "zzz-secret-key"];
/// Every key, value and header that is to be erased has this in it.
const SECRET: &str = "secret";

/// Produces one batch in each codec. Each has records of both [`KEYS`] among others, whose values name `stage` and the
/// codec. Returns those values.
fn produce(wire: &mut Wire, topic: &str, stage: &str) -> Vec<String> {
    let mut secrets = Vec::new();
    for codec in Codec::ALL {
        let (mut builder, secret) = (BatchBuilder::default(), format!("a {SECRET} {stage} {codec:?}"));
        for number in 0..60 {
            let is_secret = topic == "t" && number % 20 == 1;
            let key = if is_secret { KEYS[number / 20 % 2].into() } else { format!("customer-{number}") };
            let note = if is_secret { secret.clone() } else { format!("kept {stage} {codec:?} {number}") };
            let value = json!({"number": number, "note": note}).to_string();
            builder.push(&Record {
                timestamp_ms: 1_767_225_600_000 + number as i64,
                key: Some(key.as_bytes()),
                value: Some(value.as_bytes()),
                headers: vec![Header { key: b"note", value: Some(note.as_bytes()) }],
            });
        }
        assert_eq!(wire.produce(topic, builder.finish(codec, None)).error_code, 0);
        secrets.push(secret);
    }
    secrets
}

/// Reads the whole topic through the node, which then has it in its cache.
fn read_through(node: &Node) -> usize {
    let page = node.http().get("/v1/topics/t/partitions/0/records?from=start&limit=1000").ok();
    page["records"].as_array().unwrap().len()
}

#[track_caller]
fn assert_has_all(directory: &Path, needles: &[String]) {
    for needle in needles {
        assert!(!files_with(directory, needle).is_empty(), "{needle:?} is not found in {}", directory.display());
    }
}

#[test]
fn an_erasure_leaves_no_byte_of_its_records_anywhere_and_changes_nothing_else() {
    let log = Log::on(Store::directory(), 1);
    log.siltlog.create_topic("neighbour", 1);
    let store = PathBuf::from(log.store.url().trim_start_matches("file://"));
    let (tables, [export, backup]) =
        (store.join("tables"), ["export", "backup"].map(|it| log.store.scratch().join(it)));
    let update_copies = || {
        log.run(&format!("export t --to {}", export.display()));
        log.run(&format!("backup --to {}", backup.display()));
    };
    let caches = ["running", "stopped"].map(|name| log.store.scratch().join(name));
    let [running, mut stopped] = caches.each_ref().map(|cache| {
        log.siltlog
            .serve(&[&NO_COMPACTOR[..], &["--cache-size", "32MiB", "--cache-dir", cache.to_str().unwrap()]].concat())
    });
    let mut wire = Wire::connect(running.address());
    log.run("table create t");
    log.run("table create t --name latest --upsert");

    let mut secrets = produce(&mut wire, "t", "repacked");
    produce(&mut wire, "neighbour", "repacked");
    log.siltlog.run(COMPACT_WITHOUT_GRACE).success();
    secrets.extend(produce(&mut wire, "t", "fresh"));
    produce(&mut wire, "neighbour", "fresh");
    let mut producer = TxnProducer::start(&mut wire, "p", Protocol::Old);
    let aborted = format!("a {SECRET} aborted");
    producer.transact(&mut wire, "t", &[&format!("{}={aborted}", KEYS[0]), "customer-0=aborted"], false);
    log.run("table sync");
    update_copies();
    for (node, cache) in [&running, &stopped].into_iter().zip(&caches) {
        assert_eq!(read_through(node), 600);
        wait_until("the records are cached", || secrets.iter().all(|it| !files_with(cache, it).is_empty()));
    }
    assert!(stopped.terminate().success());
    // The first codec's records become dead bytes in the log, and stay in the copies.
    log.run("topic trim t --before 60 --yes");
    assert_has_all(&store.join("segments"), &secrets[..Codec::ALL.len()]);
    assert_has_all(&store.join("manifest"), &[&secrets[Codec::ALL.len()..], &[aborted]].concat());
    [&tables, &export, &backup].into_iter().for_each(|copy| assert_has_all(copy, &secrets));
    let is_manifest = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "avro");
    assert!(files_with(&tables, "data/").iter().any(is_manifest), "manifests are not searched");
    let (mut expected, neighbour) = (log.records(), log.run("consume neighbour --format json"));
    expected.retain(|record| !KEYS.iter().any(|key| record["key"] == *key));

    let erased = log.try_run(&format!("topic erase t --yes --json --key {} {} never-{SECRET}", KEYS[0], KEYS[1]));
    assert!(erased.stderr.contains("\n28 records will go"), "{erased:?}");
    assert!(!erased.stderr.contains(SECRET) && !erased.success().contains(SECRET));
    assert_eq!(log.records(), expected);
    assert_eq!(
        log.places()[..5],
        ["segments", "replaced_objects", "caches", "table", "table"].map(|it| format!("{it}=remain"))
    );
    log.siltlog.run(COMPACT_WITHOUT_GRACE).success();
    update_copies();
    stopped.restart();

    let done = [
        "segments=gone",
        "replaced_objects=gone",
        "caches=unknown",
        "table=gone",
        "table=gone",
        "backup=gone",
        "exports=unknown",
    ];
    assert_eq!(log.places(), done);
    for directory in [&store, &export, &backup] {
        assert_eq!(files_with(directory, SECRET), [] as [PathBuf; 0]);
    }
    for (node, cache) in [&running, &stopped].into_iter().zip(&caches) {
        assert_eq!(read_through(node), expected.len());
        wait_until("the records have left the cache", || files_with(cache, SECRET).is_empty());
        assert!(!node.log().contains(SECRET));
    }
    assert_eq!((log.records(), log.run("consume neighbour --format json")), (expected, neighbour));
    log.run("verify --deep");
    let rows = ["t", "latest"].map(|table| log.json(&format!("table describe {table}"))["rows"].take());
    assert_eq!(rows, [570, 57]);
    let kept = ["repacked", "fresh"].map(|stage| Codec::ALL.map(|codec| format!("kept {stage} {codec:?} 59"))).concat();
    [&tables, &export, &backup].into_iter().for_each(|copy| assert_has_all(copy, &kept));
}

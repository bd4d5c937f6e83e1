//! Tests how a table follows its topic: under a node, through crashes, and when the topic itself changes.

use std::time::{Duration, Instant};

use rand::prelude::*;
use serde_json::json;
use siltlog_rig::{Process, unused_address, wait_until};

use super::shop::{ORDERS, Shop, assert_includes, assert_says};
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::{Wire, batch};

#[test]
fn a_node_keeps_a_table_fresh_and_writes_nothing_to_an_idle_one() {
    let Some(shop) = Shop::with_orders(0..2) else { return };
    shop.produce("busy", 0..1);
    let node = shop.siltlog.serve(&[]);
    let wait_for_rows = |name: &str, rows: i64| {
        let is_done = |table: serde_json::Value| table["rows"] == rows && table["lag"] == 0;
        wait_until("the table has caught up", || is_done(shop.json(&format!("table describe {name}"))));
    };
    shop.told("table create orders --every 1s --no-sync");
    shop.told("table create busy --every 1s --no-sync");
    wait_for_rows("orders", 2);
    let mut wire = Wire::connect(node.address());
    assert_eq!(wire.produce("orders", batch(r#"{"n": 2}"#)).error_code, 0);
    wait_for_rows("orders", 3);

    // The other table's commits show that the compactor has come round several times.
    let mut come_round = |rows| {
        assert_eq!(wire.produce("busy", batch("{}")).error_code, 0);
        wait_for_rows("busy", rows);
    };
    come_round(2);
    let files = shop.files_at(ORDERS);
    (3..5).for_each(come_round);
    assert_eq!(shop.files_at(ORDERS), files);
    shop.assert_has(ORDERS, 0..3);
}

#[test]
fn syncs_that_are_killed_at_any_moment_lose_and_repeat_no_record() {
    const ROUND: i64 = 500;
    const ROUNDS: i64 = 12;
    let Some(shop) = Shop::with_orders(0..0) else { return };
    shop.told("table create orders --no-sync --keep-snapshots 0s");
    shop.told("table create orders --no-sync --keep-snapshots 0s --name latest --upsert");
    let (mut rng, mut full_duration) = (StdRng::seed_from_u64(1), Duration::ZERO);
    for round in 0..ROUNDS {
        let lines =
            (round * ROUND..(round + 1) * ROUND).map(|number| format!("{}:{{\"n\": {number}}}\n", number % 700));
        shop.siltlog.run_with_input(&["produce", "orders", "-K", ":"], String::from_iter(lines)).success();
        let (mut sync, began) = (Process::spawn(&mut shop.siltlog.command(&["table", "sync"])), Instant::now());
        // Every sync has new records, so the time that one takes says when the others are at work.
        if round % 6 == 0 {
            sync.finish().success();
            full_duration = began.elapsed();
        } else {
            let end = full_duration.mul_f64(rng.random_range(0.2..1.2));
            wait_until("its time is up", || began.elapsed() >= end);
            sync.kill();
        }
    }
    shop.told("table sync");
    shop.assert_has(ORDERS, 0..ROUNDS * ROUND);
    shop.assert_has("store/tables/latest", ROUNDS * ROUND - 700..ROUNDS * ROUND);
}

#[test]
fn a_table_has_only_committed_records_and_markers_are_no_lag() {
    let Some(shop) = Shop::with_orders(0..1) else { return };
    let node = shop.siltlog.serve(&["--roles", "writer"]);
    let wire = &mut Wire::connect(node.address());
    let mut producer = TxnProducer::start(wire, "till", Protocol::Kip890);
    let figures = || ["rows", "lag"].map(|name| shop.json("table describe orders")[name].as_u64().unwrap());
    producer.transact(wire, "orders", &[r#"k={"n": 1}"#, r#"k={"n": 2}"#], true);
    producer.transact(wire, "orders", &[r#"k={"n": -1}"#], false);
    producer.send(wire, "orders", r#"k={"n": 3}"#);
    shop.told("table create orders --no-sync");
    assert_eq!(figures(), [0, 3]);
    shop.told("table sync");
    assert_eq!(figures(), [3, 0]);

    assert_eq!(producer.end(wire, true), 0);
    assert_eq!(figures(), [3, 1]);
    shop.told("table sync");
    producer.transact(wire, "orders", &[r#"k={"n": -2}"#], false);
    assert_includes(&shop.json("table describe orders"), json!({"rows": 4, "lag": 0, "lag_seconds": 0.0}));
    shop.told("table sync");
    shop.assert_has(ORDERS, 0..4);
}

#[test]
fn retention_waits_for_a_table_and_says_so() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.script("siltlog table create orders --to lake/orders --no-sync; rm -rf lake; echo 'not a folder' >lake");
    assert_says(&shop.told("topic alter orders -c retention.ms=1 --yes"), "table orders");
    shop.run("compact --gc-grace 0s").assert_fails(1, "table orders");
    assert_eq!(shop.run("consume orders").success().lines().count(), 3);

    // One run is enough, because it syncs the table before it applies retention.
    shop.script("rm lake");
    assert_eq!(shop.json("compact --gc-grace 0s")["expired_records"], 3);
    shop.assert_has("lake/orders", 0..3);
    assert_includes(&shop.json("table describe orders"), json!({"problem": null, "missed_offsets": 0}));
}

#[test]
fn a_trim_leaves_the_rows_and_the_table_counts_what_it_missed() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.told("table create orders");
    shop.produce("orders", 3..8);
    assert_says(&shop.told("topic trim orders --before 5 --yes"), "table orders");
    assert_eq!(shop.json("table describe orders")["lag"], 3);
    shop.told("table sync");
    shop.assert_has(ORDERS, [0, 1, 2, 5, 6, 7]);
    assert_includes(&shop.json("table describe orders"), json!({"missed_offsets": 2, "lag": 0, "problem": null}));
    shop.run("table rebuild orders").assert_fails(2, "no longer has 3 offsets");
}

#[test]
fn a_table_follows_added_partitions() {
    let Some(shop) = Shop::with_orders(0..2) else { return };
    shop.script("siltlog table create orders; siltlog topic alter orders -p 3");
    shop.produce("orders -p 2", 2..5);
    assert_includes(&shop.json("table describe orders")["partitions"][2], json!({"next_offset": 0, "lag": 3}));
    shop.told("table sync");
    shop.assert_has(ORDERS, 0..5);
}

#[test]
fn a_table_outlives_its_topic_and_follows_it_back_but_never_follows_a_namesake() {
    let Some(shop) = Shop::with_orders(0..2) else { return };
    shop.told("table create orders");
    shop.produce("orders", 2..4);
    shop.script("siltlog topic delete orders --yes; siltlog table sync");
    assert_includes(&shop.json("table describe orders"), json!({"topic_deleted": true, "rows": 4, "problem": null}));
    shop.run("table rebuild orders --yes").assert_fails(1, "its topic was deleted");

    shop.produce("orders", 100..110);
    shop.run("table sync").assert_fails(1, "table orders");
    let table = shop.json("table describe orders");
    assert!(table["problem"].is_string() && table["rows"] == 4 && table["lag"] == 0, "{table}");
    shop.run("table create orders --if-not-exists").assert_fails(1, "follows another topic");

    shop.told("topic restore orders --as old-orders");
    shop.produce("old-orders", 4..5);
    shop.told("table sync");
    assert_includes(
        &shop.json("table list")[0],
        json!({"topic": "old-orders", "topic_deleted": false, "problem": null}),
    );

    shop.script("siltlog topic delete old-orders --purge --yes; siltlog compact --gc-grace 0s");
    shop.assert_has(ORDERS, 0..5);
    shop.run("table delete orders").assert_fails(2, "no longer has 5 offsets");
}

#[test]
fn an_unreachable_registry_is_a_problem_until_it_answers_and_its_login_is_not_stored() {
    let Some(shop) = Shop::with_orders(0..0) else { return };
    // The other registry is a node on a store of its own, which asks for a login.
    shop.script(
        r#"echo '{"type": "record", "name": "R", "fields": [{"name": "n", "type": "long"}]}' >order.avsc
        siltlog schema add orders-value order.avsc --store other
        echo open-sesame | siltlog user add ann --admin --store other
        printf '\0\0\0\0\1\2\n\0\0\0\0\1\4\n' | siltlog produce orders --format lines"#,
    );
    let address = unused_address();
    let with_login = format!("http://ann:open-sesame@{address}/registry");
    let created = shop.run(&format!("table create orders --registry {with_login}"));
    created.assert_fails(1, "exists, but could not be filled");
    assert!(created.stderr.contains("SILTLOG_REGISTRY") && !created.stderr.contains("sesame"), "{created:?}");
    let table = shop.json("table describe orders");
    assert_includes(&table, json!({"registry": format!("http://{address}/registry"), "rows": 0, "lag": 2}));
    assert_says(table["problem"].as_str().unwrap(), &address);

    let serve = ["serve", "--store", "other", "--auth", "--kafka-listen", "127.0.0.1:0", "--http-listen", &address];
    let mut registry = Process::spawn(&mut shop.siltlog.command(&serve));
    registry.wait_for("it listens", |node| node.stdout().contains("http listening").then_some(()));
    let sync_with = |url: &str| shop.siltlog.clone().with_env("SILTLOG_REGISTRY", url).run(&["table", "sync"]);
    // A login that was given for another URL is not sent to this one.
    sync_with(&format!("{with_login}/elsewhere")).assert_fails(1, "401");
    sync_with(&with_login).success();
    assert_includes(&shop.json("table describe orders"), json!({"problem": null, "raw_records": 0}));
    shop.assert_has(ORDERS, 1..3);
    shop.script("if grep -r sesame store; then false; fi");
}

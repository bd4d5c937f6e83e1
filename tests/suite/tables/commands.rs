//! Tests `siltlog table`: what each subcommand does and prints, and the mistakes that it refuses.

use serde_json::json;
use siltlog_rig::{Siltlog, Store, repository};

use super::shop::{ORDERS, Shop, assert_includes, assert_says};
use crate::BINARY;

#[test]
fn one_command_makes_a_table_that_can_be_queried_and_sync_keeps_it_up_to_date() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    let told = shop.told("table create orders");
    ["table orders has 3 rows", "In DuckDB", "In Spark", "In Polars", "In pyiceberg"]
        .into_iter()
        .for_each(|words| assert_says(&told, words));

    shop.produce("orders", 3..5);
    let table = shop.json("table describe orders");
    assert_includes(&table, json!({"name": "orders", "topic": "orders", "rows": 3, "lag": 2, "raw_records": 0}));
    assert_includes(&table, json!({"data_files": 1, "delete_files": 0, "problem": null, "every_ms": 60_000}));
    assert!(table["lag_seconds"].as_f64() > Some(0.0) && table["bytes"].as_u64() > Some(0), "{table}");
    assert!(table["location"].as_str().unwrap().ends_with(ORDERS), "{table}");
    assert!(table["metadata_location"].as_str().unwrap().ends_with(".metadata.json"), "{table}");
    assert!(table["columns"].as_array().unwrap().contains(&json!({"name": "n", "type": "long"})), "{table}");

    assert_includes(&shop.json("table sync")[0], json!({"name": "orders", "records": 2, "problem": null}));
    shop.assert_has(ORDERS, 0..5);
    assert_includes(&shop.json("table list")[0], json!({"rows": 5, "lag": 0, "lag_seconds": 0.0}));
    assert_says(&shop.run("table list").success(), "orders  orders  append  5");
    let described = shop.run("table describe orders --catalog http://node:8080/iceberg").success();
    assert_says(&described, "uri=\"http://node:8080/iceberg\"");
    assert_eq!(shop.json("topic describe orders")["tables"], json!(["orders"]));
    assert_eq!(shop.json("inspect")["tables"], json!({"orders": "orders"}));

    let objects = shop.store.sizes("");
    assert_says(&shop.told("table sync orders"), "is up to date");
    assert_says(&shop.told("table create orders --if-not-exists"), "already exists");
    assert_eq!(shop.store.sizes(""), objects);
}

#[test]
fn mistakes_are_refused_and_leave_nothing_behind() {
    let Some(shop) = Shop::with_orders(0..1) else { return };
    shop.script(
        "siltlog table create orders --name taken --to lake/taken; siltlog export orders --to exported
        mkdir full; echo x >full/notes.txt; echo '{\"n\": \"float\"}' >bad.json; ln -s store link",
    );
    let commits = shop.store.list("manifest/commits");
    for (line, code, words) in [
        ("create absent", 1, "siltlog topic list"),
        ("create orders --name taken", 1, "--name"),
        ("create orders --name TAKEN", 1, "could not tell"),
        ("create orders --name ../up", 2, "cannot be a table's name"),
        ("create orders --name ..", 2, "cannot be a table's name"),
        ("create orders --order-by time", 2, "--upsert"),
        ("create orders --every 10ms", 2, "at least 1s"),
        ("create orders --retention 0s", 2, "more than 0"),
        ("create orders --keep-snapshots 5000y", 2, "1,000 years"),
        ("create orders --schema bad.json", 2, "cannot use --schema"),
        ("create orders --registry localhost:8081", 2, "--registry"),
        ("create orders --temp-dir absent", 2, "not a folder"),
        ("create orders --memory 1MiB", 2, "at least"),
        ("create orders --to store/mine", 1, "inside the store"),
        ("create orders --to lake/../link/mine", 1, "inside the store"),
        ("create orders --to .", 1, "the store lies inside"),
        ("create orders --to exported/more", 1, "inside the export"),
        ("create orders --to lake/taken/more", 1, "inside the table"),
        ("create orders --to lake/taken", 1, "overlap the table \"taken\""),
        ("create orders --to lake", 1, "overlap the table \"taken\""),
        ("create orders --to full", 1, "full"),
        ("create orders --to exported", 1, "exported"),
        ("describe absent", 1, "siltlog table list"),
        ("sync absent", 1, "siltlog table list"),
        ("rebuild absent --yes", 1, "siltlog table list"),
        ("delete absent --yes", 1, "siltlog table list"),
        ("alter taken", 2, "--every"),
        ("alter taken --every 0s", 2, "at least 1s"),
        ("alter taken --retention 1d", 2, "--yes"),
        ("rebuild taken", 2, "--yes"),
        ("delete taken", 2, "--yes"),
    ] {
        shop.run(&format!("table {line}")).assert_fails(code, words);
    }
    shop.run("export orders --to lake/taken/data/more").assert_fails(1, "table \"taken\"");
    assert_eq!(shop.store.list("manifest/commits"), commits);
    assert_eq!(shop.store.list("tables"), [""; 0]);
}

#[test]
fn a_store_of_the_released_format_asks_for_an_upgrade() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let fixture = repository("tests/fixtures/format-1/collected");
    siltlog.run_script(&format!("cp -R '{fixture}'/. \"$SILTLOG_STORE\"")).success();
    siltlog.run(&["table", "create", "accounts"]).assert_fails(1, "run `siltlog upgrade`");
    assert_eq!(siltlog.run(&["table", "list", "--json"]).success(), "[]\n");
}

#[test]
fn a_table_that_fails_holds_up_neither_the_others_nor_the_compactor() {
    let Some(shop) = Shop::with_orders(0..2) else { return };
    shop.script(
        "siltlog table create orders --name broken --to lake/broken --no-sync; siltlog table create orders --no-sync
        rm -rf lake; echo 'not a folder' >lake",
    );
    let synced = shop.run("table sync --json");
    synced.assert_fails(1, "table broken: ");
    let outcomes: serde_json::Value = serde_json::from_str(&synced.stdout).unwrap();
    assert!(outcomes[0]["problem"].is_string() && outcomes[1]["records"] == 2, "{outcomes}");
    assert_says(&shop.run("table list").success(), "problem");
    shop.produce("orders", 2..3);
    let compacted = shop.run("compact --gc-grace 0s");
    ["table broken: ", "table orders: read 1 record", "sealed"]
        .into_iter()
        .for_each(|words| compacted.assert_fails(1, words));

    shop.run("table delete broken --yes").assert_fails(1, "--keep-files");
    assert_says(&shop.told("table list"), "deleted table broken");
    shop.run("table create orders --name broken").assert_fails(1, "still to be removed");
    shop.told("table delete broken --keep-files");
    assert_eq!(shop.json("table sync").as_array().unwrap().len(), 1);
}

#[test]
fn alter_changes_types_and_retention_and_asks_only_before_rows_go() {
    let Some(shop) = Shop::with_orders(5..7) else { return };
    shop.script(
        r#"echo '{"n": 1, "at": "2001-01-01T00:00:00Z"}' | siltlog produce orders --timestamp-field at
        siltlog table create orders; echo '{"n": "int32"}' >types.json"#,
    );
    shop.told("table alter orders --every 5s --keep-snapshots 1h --schema types.json");
    assert_says(&shop.told("table alter orders --retention 30d --yes"), "rows dated before");
    shop.told("table alter orders --retention 60d");
    shop.told("table sync");
    shop.assert_has(ORDERS, 5..7);
    shop.told("table alter orders --retention forever");
    let table = shop.json("table describe orders");
    assert_includes(&table, json!({"every_ms": 5000, "keep_snapshots_ms": 3_600_000, "retention_ms": null, "rows": 2}));
    assert_eq!(table["schema"], json!({"n": "int32"}));
    assert!(table["columns"].as_array().unwrap().contains(&json!({"name": "n", "type": "int"})), "{table}");
}

#[test]
fn rebuild_says_what_the_topic_cannot_supply_and_then_leaves_only_what_it_has() {
    let Some(shop) = Shop::with_orders(0..10) else { return };
    // The first two offsets were gone before the table began, so a rebuild does not lose them.
    shop.script("siltlog topic trim orders --before 2 --yes; siltlog table create orders");
    shop.run("table rebuild orders").assert_fails(2, "still has every offset");
    shop.told("topic trim orders --before 6 --yes");
    for line in ["rebuild orders", "delete orders", "alter orders --retention 1y"] {
        shop.run(&format!("table {line}")).assert_fails(2, "no longer has 4 offsets");
    }
    shop.told("table rebuild orders --yes --no-sync");
    assert_includes(&shop.json("table describe orders"), json!({"rows": 8, "lag": 4}));
    assert_says(&shop.told("table rebuild orders --yes"), "which has 4 rows");
    shop.assert_has(ORDERS, 6..10);
    shop.run("table rebuild orders").assert_fails(2, "still has every offset");
}

#[test]
fn a_preview_counts_the_records_that_key_compaction_has_removed() {
    let Some(shop) = Shop::with_orders(0..0) else { return };
    shop.script(
        r#"siltlog topic create states -c cleanup.policy=compact
        printf 'a:{"n":1}\nb:{"n":2}\nb:{"n":3}\nb:{"n":4}\n' | siltlog produce states -K :
        siltlog table create states --name history --no-sync; siltlog table create states --upsert --no-sync
        siltlog compact --gc-grace 0s"#,
    );
    assert_eq!(shop.run("consume states").success().lines().count(), 2);
    shop.assert_has("store/tables/history", 1..5);
    shop.assert_has("store/tables/states", [1, 4]);
    shop.run("table rebuild history").assert_fails(2, "no longer has 2 offsets");
    shop.run("table rebuild states").assert_fails(2, "still has every offset");
}

#[test]
fn delete_removes_the_rows_at_once_and_a_new_table_can_take_the_place() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.told("table create orders");
    assert_says(&shop.told("table delete orders --yes"), "deleted table orders and");
    let left = shop.store.list("tables");
    assert!(left.iter().all(|key| !key.ends_with(".parquet")), "{left:?}");
    assert_eq!(shop.json("table list"), json!([]));
    assert_eq!(shop.run("consume orders").success().lines().count(), 3);

    shop.produce("other", 7..9);
    shop.told("table create other --name orders --partition-by none");
    shop.assert_has(ORDERS, 7..9);
}

#[test]
fn kept_files_stay_readable_and_are_adopted_only_by_the_same_definition() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.told("table create orders");
    let files = shop.files_at(ORDERS);
    shop.script("siltlog table delete orders --keep-files --yes; siltlog topic trim orders --before end --yes");
    shop.produce("orders", 3..5);
    shop.produce("other", 0..1);
    shop.told("compact --gc-grace 0s");
    for flags in ["orders --upsert", "orders --partition-by hour", "other --name orders"] {
        shop.run(&format!("table create {flags}")).assert_fails(1, "tables/orders");
    }
    shop.run("table create orders --retention 1s").assert_fails(1, "table alter orders --retention");
    assert_eq!(shop.files_at(ORDERS), files);

    assert_says(&shop.told("table create orders"), "from the files that were kept");
    shop.assert_has(ORDERS, 0..5);
}

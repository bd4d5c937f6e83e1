//! Tests what becomes of tables when their store is moved, copied, or restored from a backup.

use serde_json::json;

use super::shop::{ORDERS, Shop, assert_includes, assert_says};

#[test]
fn a_table_moves_with_its_store() {
    let Some(shop) = Shop::with_orders(0..0) else { return };
    // The second sync replaces a row, so that a delete file names a data file by its old path.
    shop.script(
        r#"for n in {1..50}; do echo "$n:{\"n\": $n}"; done | siltlog produce orders -K :
        siltlog table create orders --upsert
        echo '1:{"n": 51}' | siltlog produce orders -K :; siltlog table sync
        mv store moved; siltlog table sync --store moved"#,
    );
    shop.assert_has("moved/tables/orders", 2..52);
    let table = shop.json("table describe orders --store moved");
    assert_includes(&table, json!({"problem": null, "delete_files": 1, "snapshots": 1}));
    assert_says(table["metadata_location"].as_str().unwrap(), "/moved/tables/orders/");
}

#[test]
fn a_copy_of_the_store_keeps_its_own_tables_and_never_touches_the_originals() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.script(
        "siltlog table create orders --keep-snapshots 0s; siltlog table create orders --name outside --to lake
        cp -R store copy",
    );
    let originals = || [ORDERS, "lake"].map(|path| shop.files_at(path));
    let files = originals();
    shop.produce("orders --store copy", 10..12);
    shop.run("compact --gc-grace 0s --store copy").assert_fails(1, "table outside");
    shop.assert_has("copy/tables/orders", [0, 1, 2, 10, 11]);
    assert!(shop.json("table describe outside --store copy")["problem"].is_string());
    shop.run("table rebuild outside --yes --store copy").assert_fails(1, "failed");
    shop.script("for name in orders outside; do siltlog table delete $name --yes --store copy; done");
    assert_eq!(shop.json("table list --store copy"), json!([]));
    assert_eq!(originals(), files);

    shop.produce("orders", 3..4);
    shop.told("table sync");
    shop.assert_has(ORDERS, 0..4);
    shop.assert_has("lake", 0..4);
}

#[test]
fn a_moved_store_takes_over_a_table_outside_it_only_when_told_to() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.script("siltlog table create orders --to lake; siltlog topic trim orders --before end --yes; mv store moved");
    shop.produce("orders --store moved", 3..5);
    shop.run("table sync --store moved").assert_fails(1, "table orders");
    shop.told("table delete orders --keep-files --yes --store moved");
    shop.told("table create orders --to lake --store moved");
    shop.assert_has("lake", 0..5);
}

#[test]
fn a_restored_store_builds_its_own_tables_and_writes_to_one_outside_it_only_once_it_has_adopted_that() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.script("siltlog table create orders; siltlog table create orders --name outside --to lake");
    shop.produce("orders", 3..4);
    // The new store has the old one's path, as it may on another host.
    shop.script("siltlog backup --to backup; mv store old; siltlog restore --from backup");
    let files = shop.files_at("lake");
    shop.run("table sync").assert_fails(1, "table outside");
    shop.assert_has(ORDERS, 0..4);
    assert_eq!(shop.files_at("lake"), files);
    shop.told("table delete outside --keep-files --yes");
    shop.told("table create orders --name outside --to lake");
    shop.assert_has("lake", 0..4);
}

#[test]
fn a_table_that_is_ahead_of_a_restored_log_stops_until_it_is_rebuilt() {
    let Some(shop) = Shop::with_orders(0..3) else { return };
    shop.script(
        "siltlog table create orders; siltlog table create orders --name outside --to lake; cp -R store backup",
    );
    shop.produce("orders", 3..6);
    shop.script("siltlog table sync; rm -r store; cp -R backup store");
    // The restored log gives the lost offsets to other records, and even goes past the table's end.
    shop.produce("orders", 10..15);
    let files = shop.files_at("lake");
    shop.run("table sync").assert_fails(1, "table outside");
    assert_says(shop.json("table describe outside")["problem"].as_str().unwrap(), "rebuild");
    assert_eq!(shop.files_at("lake"), files);
    // The table inside the store was restored with it, and simply goes on.
    shop.assert_has(ORDERS, (0..3).chain(10..15));

    shop.run("table rebuild outside").assert_fails(2, "may have rows that the topic lacks");
    shop.told("table rebuild outside --yes");
    shop.assert_has("lake", (0..3).chain(10..15));
    assert_includes(&shop.json("table describe outside"), json!({"problem": null, "lag": 0}));
}

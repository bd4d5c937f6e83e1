//! Tests that this version can continue the export destinations that the released version wrote.
//!
//! In the fixture, `store` has been exported twice to each destination, and `backup` is the store between the two runs.

use std::fs;

use siltlog_rig::{Siltlog, Store, Tool, repository, skipped_without};

use super::{assert_export_matches_topic, query};
use crate::BINARY;

/// Copies the fixture into a new scratch folder, and returns the store in it.
fn fixture() -> (Store, Siltlog) {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run_script(&format!("cp -R '{}'/. .", repository("tests/fixtures/export-format-1"))).success();
    assert_eq!(store.url(), store.scratch().join("store").to_str().unwrap());
    (store, siltlog)
}

#[test]
fn the_first_run_fills_in_the_values_that_were_left_out_and_keeps_the_pinned_types() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let (store, siltlog) = fixture();
    let totals = |name| {
        query(&siltlog, &format!("SELECT sum(amount)::DOUBLE::DECIMAL(9,2), count(id) FROM '{name}/*/*.parquet'"))
    };
    assert_eq!(totals("drifted"), "35.00,3\n");
    // This leaves the destination as if the second run had been killed before it moved its file into place.
    let unpublish = r#"
        file=$(echo added/date=2026-01-06/*); mkdir added/_siltlog/staged; mv $file added/_siltlog/staged/$(basename $file .parquet)
        sed -i 's/"is_published":true/"is_published":false/' added/_siltlog/runs/0000000002.json
    "#;
    siltlog.run_script(unpublish).success();
    let checksums = || siltlog.run_script("find drifted added -type f | sort | xargs cksum").success();
    let before = checksums();
    let dry = siltlog.run(&["export", "orders", "--to", "drifted", "--dry-run"]);
    dry.assert_fails(
        0,
        r#"a run would rewrite 2 earlier files (6.0 KiB to read, and about as much to write): "amount" goes"#,
    );
    siltlog.run(&["export", "orders", "--to", "added", "--dry-run"]).success();
    assert_eq!(checksums(), before);
    for name in ["drifted", "pinned", "added"] {
        siltlog.run(&["export", "orders", "--to", name]).assert_fails(0, "rewrote 2 earlier files");
        assert_eq!(totals(name), "55.99,4\n", "{name}");
    }
    siltlog.run(&["export", "orders", "--to", "latest", "--latest-per-key"]).success();
    assert_eq!(totals("latest"), "45.99,3\n");
    let types = "SELECT DISTINCT typeof(amount), typeof(\"at\"), typeof(ref), typeof(note) FROM read_parquet('pinned')";
    assert_eq!(query(&siltlog, types), "\"DECIMAL(12,2)\",TIMESTAMP WITH TIME ZONE,VARCHAR,VARCHAR\n");

    siltlog.run_with_input(&["produce", "orders"], r#"{"amount":0.01,"id":6}"#).success();
    for (name, values) in [("drifted", "auto"), ("pinned", "auto"), ("added", "auto"), ("raw", "raw")] {
        assert!(!siltlog.run(&["export", "orders", "--to", name, "--values", values]).stderr.contains("rewr"));
        assert_eq!(assert_export_matches_topic(&store, "orders", store.scratch().join(name), &[])[0], 6);
    }
}

#[test]
fn earlier_files_are_not_rewritten_if_their_columns_fit_or_a_flag_forbids_it() {
    let (store, siltlog) = fixture();
    let pins = store.scratch_file("pins.json", r#"{"amount":"decimal(12,2)","at":"timestamp_ns"}"#);
    let checksums = || siltlog.run_script("cksum */date=2026-01-0[56]/*").success();
    let before = checksums();
    siltlog.run_with_input(&["produce", "orders"], r#"{"at":"2026-01-07T00:00:00.000000001Z","more":1}"#).success();
    siltlog.run(&["export", "steady", "--to", "steady"]).assert_fails(0, "nothing new");
    siltlog
        .run(&["export", "orders", "--to", "pinned", "--keep-columns", "--schema", &pins])
        .assert_fails(0, "\"more\" (1)");
    siltlog.run(&["export", "orders", "--to", "added", "--add-columns"]).assert_fails(0, "exported 1 record");
    assert_eq!(checksums(), before);
    let ledgers = fs::read_dir(store.scratch().join("steady/_siltlog/runs")).unwrap();
    assert_eq!(Vec::from_iter(ledgers.map(|ledger| ledger.unwrap().metadata().unwrap().len())), [0; 3]);
}

#[test]
fn a_restored_store_is_noticed_from_the_files_alone() {
    let (_store, siltlog) = fixture();
    siltlog.run_script("for p in 0 1; do seq 4 | siltlog produce orders -p $p --store backup; done").success();
    siltlog
        .run(&["export", "orders", "--to", "drifted", "--store", "backup"])
        .assert_fails(1, "has been written again");
}

#[test]
fn an_erasure_reaches_files_of_format_1_and_leaves_their_other_rows_and_their_columns() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let (_store, siltlog) = fixture();
    siltlog.run_script("siltlog upgrade; siltlog topic erase orders --key a --yes").success();
    for (name, flags) in
        [("pinned", &["--keep-columns"][..]), ("added", &["--add-columns"]), ("raw", &["--values", "raw"])]
    {
        let rows = |filter| {
            let files = format!("read_parquet('{name}/*/*.parquet', union_by_name = true)");
            query(&siltlog, &format!("FROM {files} WHERE {filter} ORDER BY _key; DESCRIBE FROM {files}"))
        };
        let expected = rows("_key != 'a'");
        let run = siltlog.run(&[&["export", "orders", "--to", name], flags].concat());
        run.assert_fails(0, "removed 2 rows of erased records from 2 earlier files");
        assert_eq!(rows("true"), expected, "{name}");
    }
    for (name, flags) in [("drifted", &[][..]), ("latest", &["--latest-per-key"])] {
        siltlog.run(&[&["export", "orders", "--to", name], flags].concat()).assert_fails(0, "of erased records");
        let keys = format!("SELECT decode(_key) FROM '{name}/*/*.parquet' ORDER BY _key");
        assert_eq!(query(&siltlog, &keys), "d\ne\nf\n", "{name}");
    }
}

#[test]
fn an_existing_destination_in_a_forbidden_location_continues_with_a_warning() {
    let (_store, siltlog) = fixture();
    siltlog.run_script("mkdir id=7; mv drifted id=7; mv steady store").success();
    siltlog.run(&["export", "orders", "--to", "id=7/drifted"]).assert_fails(0, "warning: the destination lies under");
    siltlog.run(&["export", "steady", "--to", "store/steady"]).assert_fails(0, "lies inside the store");
}

#[test]
#[ignore = "builds the released commit"]
fn records_with_schemas_in_a_released_export_are_decoded_from_its_files_unless_it_keeps_its_columns() {
    if skipped_without(&[Tool::Python, Tool::Released]) {
        return;
    }
    let store = Store::directory();
    let (old, new) = (Siltlog::new(Tool::Released.home().join("siltlog"), &store), Siltlog::new(BINARY, &store));
    let total =
        r#"{"field":"total","type":"bytes","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"}}"#;
    let connect =
        format!(r#"{{"value":{{"schema":{{"type":"struct","fields":[{total}]}},"payload":{{"total":"BOI="}}}}}}"#);
    old.run_with_input(&["produce", "t", "--format", "json"], format!("{connect}\n{{\"value_base64\":\"AAAAAAEO\"}}"))
        .success();
    for name in ["kept", "rewritten"] {
        old.run(&["export", "t", "--to", name]).success();
    }
    new.run(&["upgrade"]).success();
    let schema = store.scratch_file("r.avsc", r#"{"type":"record","name":"R","fields":[{"name":"n","type":"int"}]}"#);
    new.run(&["schema", "add", "t-value", &schema]).success();
    new.run_with_input(&["produce", "t", "--format", "json"], connect).success();
    new.run(&["export", "t", "--to", "kept", "--keep-columns"]).success();
    assert_eq!(query(&new, "SELECT count(payload.total), count(_value) FROM read_parquet('kept')"), "2,1\n");

    new.run(&["export", "t", "--to", "fresh"]).success();
    let table = |name: &str| query(&new, &format!("FROM read_parquet('{name}') ORDER BY _offset"));
    assert_eq!(query(&new, "SELECT sum(total), sum(n), count(_value) FROM read_parquet('fresh')"), "25.00,7,0\n");
    new.run(&["topic", "trim", "t", "--before", "2", "--yes"]).success();
    for name in ["kept", "rewritten"] {
        new.run(&["export", "t", "--to", name]).assert_fails(0, "rewrote");
        assert_eq!(table(name), table("fresh"), "{name}");
    }
}

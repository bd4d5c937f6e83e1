//! Tests that a query on an export gives the same result as on the source records, however their fields have changed.

use std::fs;

use rand::prelude::*;
use serde_json::{Value, json};
use siltlog_rig::{Process, Siltlog, Store, Tool, heavy_test_lock, python, skipped_without, spark, wait_until};

use super::{assert_export_matches_topic, download, query};
use crate::BINARY;

const MARCH_MS: i64 = 1_772_323_200_000;
const HOUR_MS: i64 = 3_600_000;
const HOURS: i64 = 30 * 24;

/// Returns an order whose schema drifts over a month. Amounts gain cents and then become strings, ids become strings on
/// the last day, and fields are added at two levels.
fn order(rng: &mut StdRng, hour: i64, number: i64) -> String {
    let (day, cents) = (hour / 24, rng.random_range(100..10_000));
    let mut order = json!({"id": number, "at": MARCH_MS + hour * HOUR_MS, "ship": {"city": "Leeds"}});
    order["nanos"] = ((MARCH_MS + hour * HOUR_MS) * 1_000_000 + number).into();
    order["amount"] = match day {
        _ if number == 500 => "n/a".into(),
        ..3 => (cents / 100).into(),
        3..25 => (f64::from(cents) / 100.0).into(),
        _ => format!("{:.2}", f64::from(cents) / 100.0).into(),
    };
    if day == 29 {
        order["id"] = format!("o-{number}").into();
    }
    if day >= 8 && rng.random_bool(0.3) {
        order["coupon"] = "SPRING".into();
    }
    if day >= 12 {
        order["ship"]["fee"] = if day < 16 { 3.into() } else { 3.5.into() };
        order["account"] = ((1i64 << 60) + 2 * number + 1).into();
    }
    let text = order.to_string();
    if day >= 20 && rng.random_bool(0.1) { text.replacen('{', r#"{"score":NaN,"#, 1) } else { text }
}

fn a_month_gives_the_sources_totals(hours_between_runs: usize, with_spark: bool) {
    let (_turn, store, mut rng) = (heavy_test_lock(), Store::directory(), StdRng::seed_from_u64(1));
    let (siltlog, mut source) = (Siltlog::new(BINARY, &store), String::new());
    let pins = store.scratch_file("pins.json", r#"{"nanos":"epoch_ns"}"#);
    siltlog.create_topic("orders", 3);
    let mut rewrites = 0;
    for hours in Vec::from_iter(0..HOURS).chunks(hours_between_runs) {
        let numbers = hours.iter().flat_map(|hour| (0..4).map(move |at| (*hour, hour * 4 + at)));
        let lines = String::from_iter(numbers.map(|(hour, number)| order(&mut rng, hour, number) + "\n"));
        let record = |(line, at): (&str, i64)| json!({"value": line, "key": at, "timestamp": MARCH_MS + (hours[0] + at / 4) * HOUR_MS});
        let records = String::from_iter(lines.lines().zip(0..).map(|line| format!("{}\n", record(line))));
        siltlog.run_with_input(&["produce", "orders", "--format", "json"], records).success();
        let outcome = siltlog.run(&["export", "orders", "--to", "orders", "--schema", &pins]);
        rewrites += usize::from(outcome.stderr.contains("rewriting"));
        outcome.success();
        source += &lines;
    }
    assert!((6..=8).contains(&rewrites), "{rewrites} runs rewrote the earlier files");

    let (source, folder) = (store.scratch_file("orders.jsonl", source), store.scratch().join("orders"));
    let expected = Process::run(python("totals.py").args(["source", &source]), []).success();
    assert!(expected.starts_with("2880 2880 2880 "), "{expected}");
    for engine in ["duckdb", "polars", "pandas"] {
        assert_eq!(Process::run(python("totals.py").arg(engine).arg(&folder), []).success(), expected, "{engine}");
    }
    if with_spark {
        assert_eq!(Process::run(spark("totals.py", store.scratch()).arg("spark").arg(&folder), []).success(), expected);
    }
    assert_eq!(assert_export_matches_topic(&store, "orders", folder, &[])[0], 2880);
}

#[test]
fn a_month_of_daily_exports_gives_the_sources_totals_in_duckdb_polars_and_pandas() {
    if !skipped_without(&[Tool::Python]) {
        a_month_gives_the_sources_totals(24, false);
    }
}

#[test]
#[ignore = "slow: tests/run --full"]
fn a_month_of_hourly_exports_gives_the_sources_totals_in_spark_too() {
    if !skipped_without(&[Tool::Python, Tool::Spark]) {
        a_month_gives_the_sources_totals(1, true);
    }
}

#[test]
fn killed_rewrites_in_a_directory_lose_nothing_and_the_next_run_finishes_them() {
    if !skipped_without(&[Tool::Python]) {
        killed_rewrites_are_finished(&Store::directory());
    }
}

#[test]
fn killed_rewrites_on_minio_lose_nothing_and_the_next_run_finishes_them() {
    if !skipped_without(&[Tool::Python, Tool::Minio]) {
        killed_rewrites_are_finished(&Store::minio());
    }
}

fn killed_rewrites_are_finished(store: &Store) {
    let (_turn, siltlog, lake) = (heavy_test_lock(), Siltlog::new(BINARY, store), store.sibling("lake"));
    let produce = |lines: String| siltlog.run_with_input(&["produce", "t", "--timestamp-field", "at"], lines).success();
    let export = ["export", "t", "--to", lake.url()];
    produce(String::from_iter(
        (0..40).map(|day| format!("{{\"at\":{},\"amount\":10}}\n", MARCH_MS + day * 24 * HOUR_MS)),
    ));
    siltlog.run(&export).success();
    let names = lake.list("date=2026-03-09");
    for (fields, reason) in
        [(r#""amount":19.99"#, r#""amount" goes from int64 to double"#), (r#""new":1"#, r#""new" is new"#)]
    {
        produce(format!("{{\"at\":{MARCH_MS},{fields}}}"));
        let size = lake.size_bytes("date=2026-03-02");
        let mut exporter = Process::spawn(&mut siltlog.command(&export));
        wait_until("a file has been rewritten", || lake.size_bytes("date=2026-03-02") != size);
        exporter.kill();
        assert!(
            exporter.stderr().contains("rewriting 4") && exporter.stderr().contains(reason),
            "{}",
            exporter.stderr()
        );
    }
    siltlog.run(&export).success();
    assert_eq!(
        (assert_export_matches_topic(store, "t", download(&lake), &[]), lake.list("date=2026-03-09")),
        ([42; 2], names)
    );
    assert!(lake.sizes("").iter().all(|(key, size)| key.ends_with(".parquet") || *size == 0));
}

#[test]
fn a_run_says_which_records_have_no_columns_and_which_fields_have_other_names() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let export_after = |lines: &str| {
        siltlog.run_with_input(&["produce", "t"], lines).success();
        siltlog.run(&["export", "t", "--to", "out"])
    };
    assert!(!export_after("plain\ntext\n").stderr.contains("warning"));
    let mixed = export_after("{\"date\":1}\n[1]\n");
    mixed.assert_fails(0, "3 values could not be taken apart as JSON objects");
    mixed.assert_fails(0, r#"the field "date" is in the column "date_""#);
    assert!(!export_after("{\"date\":2}\n").stderr.contains("warning"));
}

#[test]
fn a_store_that_was_restored_and_then_written_to_is_refused() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = r#"
        seq 5 | siltlog produce t; cp -R "$SILTLOG_STORE" restored
        seq 3 | siltlog produce t; siltlog export t --to out
        seq 4 | siltlog produce t --store restored
    "#;
    siltlog.run_script(script).success();
    siltlog.run(&["export", "t", "--to", "out", "--store", "restored"]).assert_fails(1, "offset 5 of partition 0");
}

#[test]
fn every_layout_reads_as_one_table_and_a_destination_keeps_its_layout() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let layouts = [("hour", "date=2026-03-01/hour=9", 3), ("month", "month=2026-03", 2), ("none", "", 1)];
    let produce = |lines| siltlog.run_with_input(&["produce", "t", "--timestamp-field", "at"], lines).success();
    produce(String::from_iter(
        ["03-01T09", "03-01T10", "04-01T09"].map(|hour| format!("{{\"at\":\"2026-{hour}:30Z\",\"n\":1}}\n")),
    ));
    for (period, folder, files) in layouts {
        let summary =
            siltlog.run(&["export", "t", "--to", period, "--partition-by", period, "--prefix", "_kafka_", "--json"]);
        assert_eq!(serde_json::from_str::<Value>(&summary.success()).unwrap()["files"], files);
        assert!(store.scratch().join(period).join(folder).is_dir());
    }
    produce(r#"{"at":"2026-04-02","n":0.5,"_offset":7}"#.into());
    for (period, ..) in layouts {
        siltlog
            .run(&["export", "t", "--to", period, "--partition-by", "day"])
            .assert_fails(1, "made with --partition-by");
        siltlog
            .run(&["export", "t", "--to", period, "--prefix", "_"])
            .assert_fails(1, "made with --prefix \"_kafka_\"");
        siltlog.run(&["export", "t", "--to", period]).success();
        let sql =
            format!("SELECT sum(n), max(_kafka_offset), max(_offset), count(_rest) FROM read_parquet('{period}')");
        assert_eq!(query(&siltlog, &sql), "3.5,3,7,0\n");
    }
    let script =
        "python -c 'import polars; print(*(polars.read_parquet(by).shape for by in (\"hour\", \"month\", \"none\")))'";
    assert_eq!(siltlog.run_script(script).success(), "(4, 14) (4, 13) (4, 12)\n");
    siltlog.run(&["export", "t", "--to", "out", "--prefix", "_far_"]).assert_fails(2, "_far_timestamp");
    siltlog.run(&["export", "t", "--to", "out", "--order-by", "time"]).assert_fails(2, "--latest-per-key");
}

#[test]
fn a_table_of_latest_values_in_a_directory_is_one_table_wherever_its_replacement_is_killed() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let (siltlog, state) = (Siltlog::new(BINARY, &store), store.scratch().join("state"));
    let export = ["export", "t", "--to", "state", "--latest-per-key"];
    let produce = |round: i64| {
        let line =
            |key| format!("{{\"k\":{key},\"round\":{round},\"at\":{}}}\n", MARCH_MS + (key + round) * 24 * HOUR_MS);
        let lines = String::from_iter((0..60).map(line));
        siltlog.run_with_input(&["produce", "t", "--key-field", "k", "--timestamp-field", "at"], lines).success()
    };
    produce(0);
    siltlog.run(&export).success();
    fs::write(state.join("README"), "kept").unwrap();
    let copy = store.scratch().join(".state.siltlog-swap");
    // The export is killed at three moments in turn: while the copy is being made, once the copy has the destination's
    // name, and once a new file is visible.
    for round in 1..=6 {
        produce(round);
        let inode = || std::os::unix::fs::MetadataExt::ino(&state.metadata().unwrap());
        let (first_inode, newest) = (inode(), state.join(format!("date=2026-04-{:02}", 29 + round.min(1))));
        let names =
            || fs::read_dir(&newest).map(|files| Vec::from_iter(files.map(|file| file.unwrap().file_name()))).ok();
        let (first_names, mut exporter) = (names(), Process::spawn(&mut siltlog.command(&export)));
        // These moments are too short for a poll that sleeps.
        while exporter.is_running()
            && ![copy.exists(), inode() != first_inode, names() != first_names][round as usize % 3]
        {}
        exporter.kill();
        assert_eq!(query(&siltlog, "SELECT count(*), count(DISTINCT round) FROM 'state/*/*.parquet'"), "60,1\n");
        siltlog.run(&export).success();
        assert_eq!(query(&siltlog, "SELECT count(*), min(round) FROM read_parquet('state')"), format!("60,{round}\n"));
        assert!(!copy.exists() && state.join("README").exists());
    }

    produce(7);
    let in_place = "cd state; siltlog export t --to . --latest-per-key & siltlog export t --to . --latest-per-key; wait $!; cat README";
    assert_eq!(siltlog.run_script(in_place).success(), "kept");
    produce(-1);
    siltlog.run(&export).assert_fails(0, "for 60 keys, offsets and timestamps disagree");
    siltlog.run(&[&export[..], &["--order-by", "time"]].concat()).success();
    assert_eq!(query(&siltlog, "SELECT count(*), min(round) FROM read_parquet('state')"), "60,7\n");
}

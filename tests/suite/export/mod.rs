//! Tests exports as analysts use them: they are read by DuckDB and pyarrow, run again, and killed.

mod query_results;
mod released;

use std::fs;
use std::path::PathBuf;

use base64::prelude::*;
use rand::prelude::*;
use serde_json::Value;
use siltlog_rig::{
    Client, Faults, MultipartStep, Process, Record, Siltlog, Store, Tool, flights_json, heavy_test_lock, python,
    skipped_without, wait_until,
};

use crate::BINARY;
use crate::compaction::COMPACT_WITHOUT_GRACE;

/// Copies every object of `lake` to a new local folder, and returns the folder.
fn download(lake: &Store) -> PathBuf {
    let folder = tempfile::tempdir_in(lake.scratch()).unwrap().keep();
    for key in lake.list("") {
        let path = folder.join(&key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, lake.read(&key)).unwrap();
    }
    folder
}

/// Runs a query in DuckDB, and returns the result as CSV.
fn query(siltlog: &Siltlog, sql: &str) -> String {
    Process::run(&mut siltlog.program("duckdb", &["-csv", "-noheader", "-c", sql]), []).success()
}

/// Asserts that pyarrow can rebuild from the export each record that `consume` prints. Returns the number of records,
/// and the number whose fields are all in typed columns.
pub fn assert_export_matches_topic(
    store: &Store,
    topic: &str,
    export: impl Into<PathBuf>,
    flags: &[&str],
) -> [usize; 2] {
    let records = Siltlog::new(BINARY, store).run(&["consume", topic, "--format", "json"]).success();
    let records = store.scratch_file("records.jsonl", records);
    let counts = Process::run(python("rebuild.py").arg(export.into()).arg(records).args(flags), []).success();
    Vec::from_iter(counts.split_whitespace().map(|count| count.parse().unwrap())).try_into().unwrap()
}

#[test]
fn flights_exported_to_a_directory_give_the_sources_query_results() {
    if !skipped_without(&[Tool::Flights, Tool::Python]) {
        let _turn = heavy_test_lock();
        exported_flights_give_the_sources_query_results(&Store::directory(), &["--memory", "64MiB"]);
    }
}

#[test]
fn flights_exported_to_minio_give_the_sources_query_results() {
    if !skipped_without(&[Tool::Flights, Tool::Python, Tool::Minio]) {
        let _turn = heavy_test_lock();
        exported_flights_give_the_sources_query_results(&Store::minio(), &[]);
    }
}

fn exported_flights_give_the_sources_query_results(store: &Store, flags: &[&str]) {
    let (siltlog, source) = (Siltlog::new(BINARY, store), flights_json().display().to_string());
    siltlog.create_topic("flights", 6);
    siltlog.run(&["produce", "flights", &source, "--key-field", "tailnum", "--timestamp-field", "time_hour"]).success();
    let results = |args: &[&str]| Process::run(python("flight_answers.py").args(args), []).success();
    let export = |name: &str, range: &[&str]| {
        let lake = store.sibling(name);
        let summary =
            siltlog.run(&[&["export", "flights", "--json", "--to", lake.url()], range, flags].concat()).success();
        let folder = download(&lake).display().to_string();
        let [duckdb, pyarrow] = ["duckdb", "pyarrow"].map(|engine| results(&[engine, &folder]));
        assert!(duckdb == pyarrow, "the engines differ on {name}");
        (serde_json::from_str::<Value>(&summary).unwrap(), duckdb)
    };

    let (summary, year) = export("year", &[]);
    assert!(year.starts_with("count 336776\ndelay 9E 16.725769407\n") && year == results(&["source", &source]));
    assert_eq!([&summary["records"], &summary["files"], &summary["columns"]], [336_776, 366, 19]);

    // In the file, and so in each partition, February comes after December.
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    let (summary, month) = export("february", &["--from", "2013-02-01", "--until", "2013-03-01"]);
    assert!(summary["files"] == 28 && month == results(&["source", &source, "2013-02-01", "2013-03-01"]));

    let (summary, latest) = export("latest", &["--latest-per-key"]);
    assert_eq!([&summary["records"], &summary["keyless_records"]], [4043, 2512]);
    let aircraft = |results: &str| results.split_once("latest ").unwrap().1.to_owned();
    assert!(aircraft(&latest) == aircraft(&year));
}

#[test]
fn killed_and_concurrent_exports_to_a_directory_end_with_each_record_once() {
    if !skipped_without(&[Tool::Java, Tool::Python]) {
        let _turn = heavy_test_lock();
        killed_exports_end_with_each_record_once(&Store::directory());
    }
}

#[test]
fn killed_and_concurrent_exports_to_minio_end_with_each_record_once() {
    if !skipped_without(&[Tool::Java, Tool::Python, Tool::Minio]) {
        let _turn = heavy_test_lock();
        killed_exports_end_with_each_record_once(&Store::minio());
    }
}

fn killed_exports_end_with_each_record_once(store: &Store) {
    let (siltlog, lake) = (Siltlog::new(BINARY, store), store.sibling("lake"));
    siltlog.create_topic("events", 4);
    let node = siltlog.serve(&["--compact-interval", "200ms", "--gc-grace", "0s", "--flush-interval", "20ms"]);
    let settings = &["enable.idempotence=true"];
    let mut producers =
        [Client::Java, Client::Confluent].map(|client| client.producer(node.address(), "events", settings));
    let (mut rng, export) = (StdRng::seed_from_u64(1), ["export", "events", "--to", lake.url()]);
    let mut produce = || {
        for producer in &mut producers {
            let mut records = Record::series("event", 50);
            for record in &mut records {
                record.timestamp_ms -= rng.random_range(0..6) * 86_400_000;
                record.value = Some(format!(r#"{{"id":{}}}"#, rng.random::<u32>()));
            }
            producer.send(&records);
        }
        producers.iter_mut().for_each(|producer| producer.flush());
    };
    produce();
    std::thread::scope(|scope| {
        let killers = [1, 2].map(|seed| {
            let (siltlog, export) = (&siltlog, &export);
            scope.spawn(move || siltlog.kill_at_random(export, 24, seed))
        });
        while !killers.iter().all(|killer| killer.is_finished()) {
            produce();
        }
    });
    let count: usize = producers.map(|producer| producer.finish().len()).iter().sum();
    siltlog.run(&export).success();
    assert_eq!(assert_export_matches_topic(store, "events", download(&lake), &[]), [count; 2]);
    let mut others = lake.list("");
    others.retain(|key| !key.ends_with(".parquet") && !key.starts_with("_siltlog/runs/"));
    assert_eq!(others, [""; 0]);
    if store.s3_address().is_none() {
        assert_eq!(fs::read_dir(format!("{}/_siltlog/staged", lake.url())).unwrap().count(), 0);
    }
}

#[test]
fn a_multipart_upload_survives_faults_and_a_killed_runs_upload_is_aborted() {
    if skipped_without(&[Tool::Minio, Tool::Python]) {
        return;
    }
    let _turn = heavy_test_lock();
    let store = Store::proxied();
    let (siltlog, proxy, lake) = (Siltlog::new(BINARY, &store), store.proxy(), store.sibling("lake"));
    let mut bytes = vec![0; 24 << 20];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    let line = |chunk| format!("{{\"timestamp\":0,\"value_base64\":\"{}\"}}\n", BASE64_STANDARD.encode(chunk));
    siltlog
        .run_with_input(&["produce", "bulk", "--format", "json"], String::from_iter(bytes.chunks(3000).map(line)))
        .success();
    let export = ["export", "bulk", "--to", lake.url(), "--memory", "64MiB"];
    proxy.model_s3(1);
    let mut exporter = Process::spawn(&mut siltlog.command(&export));
    wait_until("a part is stored", || {
        proxy.requests().iter().any(|request| request.multipart == Some(MultipartStep::Part))
    });
    exporter.kill();
    assert_eq!(store.unfinished_uploads(), 1);

    proxy.inject(Faults { refuse_puts: 0.3, conflict_puts: 0.3, ..Faults::default() });
    siltlog.run(&export).success();
    assert_eq!((store.unfinished_uploads(), lake.list("").len()), (0, 3));
    assert_eq!(assert_export_matches_topic(&store, "bulk", download(&lake), &[])[0], 8389);
}

#[test]
fn an_export_in_a_bucket_loses_erased_rows_and_goes_on_from_a_store_that_has_been_moved() {
    if skipped_without(&[Tool::Python, Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let [lake, backup, moved] = ["lake", "backup", "moved"].map(|name| store.sibling(name));
    let (siltlog, export) = (Siltlog::new(BINARY, &store), ["export", "t", "--to", lake.url()]);
    let produce = |lines: &str| siltlog.run_with_input(&["produce", "t", "-K", ":", "-p", "0"], lines).success();
    produce("a:{\"n\":1}\nb:{\"n\":2}\n");
    siltlog.run(&export).success();
    produce("c:{\"n\":3}\n");
    siltlog.run(&["topic", "erase", "t", "--key", "a", "--yes"]).success();
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    siltlog.run(&["backup", "--to", backup.url()]).success();
    siltlog.run(&["restore", "--from", backup.url(), "--store", moved.url()]).success();
    let from_moved = [&export[..], &["--store", moved.url()]].concat();
    siltlog.run(&from_moved).assert_fails(0, "removed 1 row of erased records from 1 earlier file\nexported 1 record");
    assert_eq!(assert_export_matches_topic(&store, "t", download(&lake), &[])[0], 2);

    // From here on the two stores give one offset to different records.
    produce("d:{\"n\":4}\n");
    siltlog.run(&export).assert_fails(0, "exported 1 record");
    siltlog.run_with_input(&["produce", "t", "-p", "0", "--store", moved.url()], "{\"n\":5}\n").success();
    siltlog.run(&from_moved).assert_fails(1, "has been written again");
}

#[test]
fn a_destination_that_holds_anything_else_is_refused_and_left_as_it_is() {
    let (store, other) = (Store::directory(), Store::directory());
    let (siltlog, lake, to) = (Siltlog::new(BINARY, &store), store.sibling("lake"), "lake/t");
    for (siltlog, topic) in [(&siltlog, "t"), (&siltlog, "u"), (&Siltlog::new(BINARY, &other), "t")] {
        siltlog.run_with_input(&["produce", topic, "-K", ":"], "k:{\"a\":1}\n").success();
    }
    lake.write("t/.DS_Store", "");
    lake.write("spark/date=2026-01-01/part-00000-1.parquet", "theirs");
    siltlog.run(&["export", "t", "--to", to]).success();
    let assert_refused = |args: &[&str], cause: &str| {
        let before = [store.sizes(""), lake.sizes("")];
        siltlog.run(&[&["export"], args].concat()).assert_fails(1, cause);
        assert_eq!([store.sizes(""), lake.sizes("")], before);
    };
    assert_refused(&["u", "--to", to], "holds an export of topic \"t\"");
    assert_refused(&["t", "--to", to, "--store", other.url()], "in another store");
    assert_refused(&["t", "--to", to, "--latest-per-key"], "made without --latest-per-key");
    assert_refused(&["t", "--to", to, "--values", "raw"], "made with --values auto");
    assert_refused(&["t", "--to", "lake/spark"], "no Siltlog export, such as \"date=2026-01-01/part-00000-1.parquet\"");
    assert_refused(&["u", "--to", "lake/t/date=2026-01-01/u"], "inside the export at");
    std::os::unix::fs::symlink(store.url(), store.scratch().join("link")).unwrap();
    for inside in [store.url(), "store/segments/t", "lake/none/../../store/t", "link/t"] {
        assert_refused(&["t", "--to", inside], "lies inside the store");
    }
    for shadowed in ["lake/A=eu/t", "lake/date=2026-01-01"] {
        assert_refused(&["t", "--to", shadowed], "DuckDB shows in place of the column");
    }
    assert_refused(&["t", "--to", ".", "--latest-per-key"], "the store lies inside");
    siltlog.run(&["export", "t", "--to", "lake/env=prod/t"]).success();
    siltlog.run(&["topic", "delete", "t", "--yes"]).success();
    assert_refused(&["t", "--to", to], "topic restore");
    siltlog.create_topic("t", 1);
    assert_refused(&["t", "--to", to], "an earlier topic that was also named");
    for (ledger, cause) in [("{\"format\":3}", "upgrade"), ("{", "is damaged"), ("", "is empty")] {
        lake.write("t/_siltlog/runs/0000000002.json", ledger);
        assert_refused(&["t", "--to", to], cause);
    }
}

#[test]
fn bad_usage_is_explained_before_anything_is_created() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let export = |args: &[&str]| siltlog.run(&[&["export", "t", "--to", "out"], args].concat());
    export(&[]).assert_fails(1, "there is no Siltlog store");
    siltlog.create_topic("t", 1);
    let schema = store.scratch_file("schema.json", r#"{"a":"bigint"}"#);
    export(&["--schema", &schema]).assert_fails(2, "\"a\": there is no type \"bigint\"");
    export(&["--schema", "none.json"]).assert_fails(2, "none.json");
    export(&["--schema", &schema, "--values", "raw"]).assert_fails(2, "--values raw has no columns");
    export(&["--from", "-1h", "--until", "-2h"]).assert_fails(2, "--from is after --until");
    export(&["--from", "end", "--until", "start"]).assert_fails(2, "--from is after --until");
    export(&["--memory", "1MiB"]).assert_fails(2, "at least 64");
    export(&["--temp-dir", "none"]).assert_fails(2, "is not a folder");
    export(&["-p", "1"]).assert_fails(1, "has no partition 1");
    assert!(!store.scratch().join("out").exists());
}

#[test]
fn records_that_retention_removed_between_runs_fail_the_run_unless_gaps_are_allowed() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let produce = |time: &str| {
        siltlog
            .run_with_input(&["produce", "t", "--timestamp-field", "at", "--yes"], format!("{{\"at\":\"{time}\"}}\n"))
            .success()
    };
    siltlog.run(&["topic", "create", "t", "-c", "retention.ms=86400000"]).success();
    produce("2020-01-01");
    siltlog.run(&["export", "t", "--to", "out"]).success();
    produce("2020-01-02");
    produce("2020-01-03");
    siltlog.run(COMPACT_WITHOUT_GRACE).success();
    siltlog.run_with_input(&["produce", "t"], "{\"new\":1}\n").success();
    siltlog.run(&["export", "t", "--to", "out"]).assert_fails(1, "partition 0 offsets 1 to 2");
    let allowed = siltlog.run(&["export", "t", "--to", "out", "--allow-gaps", "--keep-columns"]);
    for text in ["offsets 1 to 2", "exported 1 record", "in _rest: \"new\" (1)", "without --keep-columns"] {
        allowed.assert_fails(0, text);
    }
    siltlog.run(&["export", "t", "--to", "out"]).assert_fails(0, "nothing new");
}

#[test]
fn duckdb_reads_a_table_whose_keys_are_all_deleted_and_one_whose_structs_have_grown() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let script = r#"
        printf 'k:{"s":{"a":1}}\nk:{}\nk:{"n":1}\n' | siltlog produce t -K :
        siltlog export t --to state --latest-per-key
        siltlog export t --to all
        echo '{"key":"k","value":null}' | siltlog produce t --format json
        echo '{"s":{"b":{"c":1},"d":2}}' | siltlog produce t
        siltlog export t --to state --latest-per-key
        siltlog export t --to all --add-columns
        duckdb -csv -noheader -c "SELECT count(n) FROM 'state/*/*.parquet'"
        duckdb -list -noheader -c "SELECT s, _rest FROM read_parquet('all/*/*.parquet', union_by_name = true) WHERE s.d = 2"
    "#;
    let printed = Siltlog::new(BINARY, &store).run_script(script).success();
    assert_eq!(printed, "0\n{'a': NULL, 'd': 2}|{\"s\":{\"b\":{\"c\":1}}}\n");
}

/// Runs the shell blocks of the guide's first section, each of which must print the text block after it.
#[test]
fn the_guide_prints_what_it_says() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let guide = include_str!("../../../docs/export.md").split("\n## ").nth(1).unwrap();
    let blocks: Vec<_> = guide.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap()).collect();
    let store = Store::directory();
    assert!(blocks.len() >= 4);
    for pair in blocks.chunks(2) {
        let [("sh", script), ("text", printed)] = pair else { panic!("expected a script and its output: {pair:?}") };
        assert_eq!(Siltlog::new(BINARY, &store).run_script(script).success(), *printed);
    }
}

//! Tests that Parquet rows become JSON objects with nothing lost, and that producing an export restores its records.

use serde_json::json;
use siltlog_rig::{Siltlog, Store, Tool, skipped_without};

use super::{column, consume_json, write_inputs};
use crate::BINARY;

#[test]
fn every_type_keeps_all_of_its_value() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    write_inputs(&store, &["types"]);

    siltlog.run(&["produce", "t", "types.parquet", "int96.parquet", "duckdb.parquet"]).success();

    let expected = [
        concat!(
            r#"{"big":18446744073709551615,"least":-9223372036854775808,"price":12345678901234567890123456789012345.678,"#,
            r#""wide":111111111111111111111111111111111111111111111111111111111111,"ratio":"NaN","single":0.1,"#,
            r#""at":"2026-01-01T00:00:00.123456789Z","local":"2026-01-01T00:00:00","day":"2026-01-31","#,
            r#""time":"08:05:00.000250","bytes":"/wA=","text":"é\"\n","nested":{"list":[[1,null],[]],"flag":true},"#,
            r#""map":{"1":"a","2":null},"none":null}"#,
        ),
        concat!(
            r#"{"big":null,"least":0,"price":-0.050,"wide":null,"ratio":"-Infinity","single":3.0,"#,
            r#""at":"1969-12-31T23:59:59.999999999Z","local":null,"day":"0001-01-01","time":null,"bytes":"","text":"","#,
            r#""nested":null,"map":{},"none":null}"#,
        ),
        r#"{"near":"2026-01-01T00:00:00.123456789","far":["9999-12-31T23:59:59.999999"]}"#,
        concat!(
            r#"{"id":"0e3f1c52-7f0b-4a52-9c3e-5d1b2a7c9e10","doc":{"a":[1,2]},"kind":"b","never":"infinity","#,
            r#""always":"-infinity","small":1.50,"tags":{"k":null}}"#,
        ),
    ];
    assert_eq!(Vec::from_iter(siltlog.run(&["consume", "t"]).success().lines()), expected);
    siltlog.run(&["produce", "keyed", "types.parquet", "--key-field", "big"]).success();
    assert_eq!(column(&consume_json(&siltlog, &["keyed"]), "key"), json!(["18446744073709551615", null]));
    siltlog.run(&["produce", "t", "interval.parquet"]).assert_fails(1, "its column \"span\" has the type Interval");
    for (file, what) in [("duration", "durations"), ("period", "periods"), ("int128", "integers of 128 bits")] {
        siltlog.run(&["produce", "t", &format!("{file}.parquet")]).assert_fails(1, &format!("\"a\" has {what}"));
    }
    siltlog.run(&["produce", "t", "edited.parquet"]).assert_fails(0, "was an export");
    siltlog.run(&["produce", "t", "types.parquet", "-K", ":"]).assert_fails(2, "--key-field");
}

#[test]
fn a_parquet_bomb_is_refused() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    write_inputs(&store, &["bombs"]);
    for bomb in ["rows.parquet", "mixed.parquet", "name.parquet"] {
        siltlog.run(&["produce", "t", bomb]).assert_fails(1, "decompression bomb");
    }
    siltlog.run(&["produce", "t", "page.parquet", "--memory", "64MiB"]).assert_fails(1, "a quarter of --memory");
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "");
}

#[test]
fn an_export_gives_back_its_records_in_their_partitions() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    let day_ms = 86_400_000;
    let originals = [
        json!({"partition":2,"timestamp":day_ms,"key":"a","value":"{\"n\":1,\"s\":\"x\"}","headers":[{"key":"h","value":null}]}),
        json!({"partition":2,"timestamp":2 * day_ms,"key":"a","value":null}),
        json!({"partition":0,"timestamp":3 * day_ms + 5,"key":null,"value_base64":"/wA="}),
    ];
    let stored = |topic: &str| {
        let printed =
            ["0", "1", "2"].map(|index| siltlog.run(&["consume", topic, "-p", index, "--format", "json"]).success());
        printed.concat().replace(&format!("\"topic\":\"{topic}\""), "")
    };
    siltlog.create_topic("source", 3);
    siltlog.run_with_input(&["produce", "source", "--format", "json"], json!(originals).to_string()).success();
    let in_bucket = store.url().rsplit_once('/').unwrap().0.to_owned() + "/läke #1";
    for (topic, location) in [("folder", "lake"), ("prefix", &in_bucket)] {
        siltlog.run(&["export", "source", "--to", location]).success();
        siltlog.create_topic(topic, 3);
        siltlog.run(&["produce", topic, location]).success();
        assert_eq!(stored(topic), stored("source"));
    }
    siltlog.run_script("siltlog topic create files -p 3; siltlog produce files lake/*/*.parquet").success();
    assert_eq!(stored("files"), stored("source"));

    siltlog.run_script("siltlog produce t lake/*/*").assert_fails(1, "an export's own bookkeeping");
    siltlog.run(&["produce", "t", "lake", "--key-field", "n"]).assert_fails(2, "is an export");
    let reversed = siltlog.run_script("siltlog produce t $(ls -r lake/*/*.parquet) --repartition");
    assert!(reversed.stderr.contains("may change a key's last value"), "{reversed:?}");
}

#[test]
fn an_export_by_hour_gives_back_its_records_in_order() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let lines = ["02", "10"].map(|hour| format!("{{\"at\":\"2026-01-01T{hour}:00:00Z\"}}\n")).concat();
    siltlog.run_with_input(&["produce", "t", "--timestamp-field", "at"], &*lines).success();
    let script = "siltlog export t --to lake --partition-by hour; siltlog produce copy lake; siltlog consume copy";
    assert_eq!(siltlog.run_script(script).success(), lines);
}

//! Tests that `siltlog produce` accepts files as people save them, and reports exactly what it stored.

mod formats;
mod mistakes;
mod parquet;
mod resume;

use std::io::Write;

use serde_json::{Value, json};
use siltlog_rig::{Client, Faults, Process, Record, Siltlog, Store, Tool, python, skipped_without, wait_until};

use crate::BINARY;

/// Runs `siltlog consume` with these arguments, and returns the records as JSON.
pub fn consume_json(siltlog: &Siltlog, args: &[&str]) -> Vec<Value> {
    let printed = siltlog.run(&[&["consume", "--format", "json"], args].concat()).success();
    printed.lines().map(|line| line.parse().unwrap()).collect()
}

/// Returns one field of each record, as a JSON array.
pub fn column(records: &[Value], field: &str) -> Value {
    records.iter().map(|record| record[field].clone()).collect()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

/// Has pyarrow and DuckDB write input files into the folder where the commands run.
fn write_inputs(store: &Store, args: &[&str]) {
    Process::run(python("inputs.py").args(args).current_dir(store.scratch()), []).success();
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let plain = "{\"k\":\"Ċ😀\"}\n{\"k\":7}\n";
    let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect::<Vec<_>>();
    let forms = [
        plain.into(),
        plain.trim_end().into(),
        windows.clone().into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for (index, form) in forms.iter().enumerate() {
        let topic = format!("t{index}");
        siltlog.run(&["produce", &topic, &store.scratch_file("saved file", form), "--key-field", "k"]).success();
        assert_eq!(siltlog.run(&["consume", &topic]).success(), plain);
        assert_eq!(column(&consume_json(&siltlog, &[&topic]), "key"), json!(["Ċ😀", "7"]));
    }
}

#[test]
fn timestamps_are_iso_or_numbers_in_any_unit_and_ambiguous_ones_are_refused() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let produce = |times: &[&str], flags: &[&str]| {
        let lines: String = times.iter().map(|time| format!("{{\"at\":{{\"time\":{time}}}}}\n")).collect();
        siltlog.run_with_input(&[&["produce", "t", "--timestamp-field", "at.time"], flags].concat(), lines)
    };
    let same = [
        "\"2013-01-01T05:00:00.123-05:00\"",
        "1357034400.123",
        "1357034400123",
        "\"1357034400123456\"",
        "1357034400123456789",
    ];
    produce(&same, &[]).success();
    produce(&["20130101"], &["--timestamp-unit", "ms"]).success();
    let stored = column(&consume_json(&siltlog, &["t"]), "timestamp");
    assert_eq!(stored, json!([[1_357_034_400_123i64; 5].as_slice(), &[20_130_101]].concat()));
    for (time, cause) in [
        ("20130101", "--timestamp-unit"),
        ("201301011200", "--timestamp-unit"),
        ("\"01/02/2013\"", "neither"),
        ("null", "neither"),
        ("\"1960-01-01\"", "before 1970"),
        ("\"2999-01-01\"", "after.max.ms"),
    ] {
        produce(&[time], &[]).assert_fails(1, cause);
    }
}

#[test]
fn a_bad_line_is_named_and_exactly_the_lines_before_it_are_stored() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let good: String = (0..50_000).map(|n| format!("{{\"id\":{n},\"padding\":\"{:100}\"}}\n", "")).collect();
    let files =
        [store.scratch_file("first", &good), store.scratch_file("second", "{\"id\":1}\n\n{\"id\":\n{\"id\":2}\n")];
    siltlog.run(&["produce", "t", &files[0], "misspelt"]).assert_fails(1, "nothing was stored: cannot read misspelt");

    let outcome = siltlog.run(&["produce", "t", &files[0], &files[1], "--key-field", "id"]);

    outcome.assert_fails(1, &format!("line 3 of {}: it is not a JSON object", files[1]));
    outcome.assert_fails(
        1,
        &format!("stored: 50001 records, which is everything up to and including line 1 of {}\nnot stored", files[1]),
    );
    assert!(siltlog.run(&["consume", "t"]).success() == good + "{\"id\":1}\n");
    siltlog.run_with_input(&["produce", "t"], "x".repeat(2 << 20)).assert_fails(1, "line 1 of stdin: 2097");
    siltlog
        .run_with_input(&["produce", "t", "--format", "json"], "{\"id\":1}")
        .assert_fails(1, "leave out --format json");
}

#[test]
fn a_piped_line_is_stored_without_waiting_for_the_next_and_sigterm_reports_what_was_stored() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let mut follower = Process::spawn(&mut siltlog.command(&["consume", "t", "--follow"]));
    let mut producer = Process::spawn(&mut siltlog.command(&["produce", "t"]));
    for (index, line) in ["a", "b"].into_iter().enumerate() {
        producer.write_stdin(format!("{line}\n"));
        assert_eq!(follower.wait_for_line(index), line);
    }
    assert_eq!(producer.terminate().code(), Some(1));
    assert!(producer.stderr().contains("stored: 2 records"), "{}", producer.stderr());
}

#[test]
fn produce_survives_an_outage_of_the_store() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    let mut producer = Process::spawn(&mut siltlog.command(&["produce", "t"]));
    producer.write_stdin("first\n");
    producer.wait_for("the topic is created", |producer| producer.stderr().contains("created").then_some(()));
    store.proxy().inject(Faults { outage: true, ..Faults::default() });
    producer.write_stdin("kept\n");
    wait_until("it warns", || producer.stderr().contains("failed"));
    store.proxy().clear_faults();
    producer.finish().success();
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "first\nkept\n");
}

#[test]
fn json_out_and_json_in_copy_a_topic_exactly() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    ["a", "b"].into_iter().for_each(|topic| siltlog.create_topic(topic, 3));
    let edge_cases = [
        json!({"topic":"a","partition":0,"offset":0,"timestamp":5,"key":null,"value":"","headers":[]}),
        json!({"topic":"a","partition":1,"offset":0,"timestamp":-1,"key":"","value":null,"headers":[{"key":"h","value":null},{"key":"h","value_base64":"/w=="}]}),
        json!({"topic":"a","partition":2,"offset":0,"timestamp":0,"key_base64":"/wA=","value":"line\n\"two\"\u{0}","headers":[]}),
    ];
    siltlog
        .run_with_input(
            &["produce", "a", "--format", "json"],
            edge_cases.iter().map(|record| format!("{record}\n")).collect::<String>(),
        )
        .success();
    let printed = siltlog.run(&["consume", "a", "--format", "json"]).success();
    siltlog.run_with_input(&["produce", "b", "--format", "json"], printed).success();
    for (partition, mut record) in edge_cases.into_iter().enumerate() {
        record["topic"] = "b".into();
        assert_eq!(consume_json(&siltlog, &["b", "-p", &partition.to_string()]), [record]);
    }

    siltlog.run_with_input(&["produce", "raw", "-K", "\\t", "-H", "a=b=c"], &b"k\t\xff\tv\n  \n"[..]).success();
    let raw = consume_json(&siltlog, &["raw"]);
    assert_eq!((column(&raw, "key"), column(&raw, "value_base64")), (json!(["k", null]), json!(["/wl2", null])));
    assert_eq!(raw[1]["headers"], json!([{"key":"a","value":"b=c"}]));
}

#[test]
fn keys_go_where_the_java_client_puts_them() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    ["java", "shell"].into_iter().for_each(|topic| siltlog.create_topic(topic, 7));
    let node = siltlog.serve(&[]);
    let keyed = Record::series("k", 60)
        .into_iter()
        .zip(0..)
        .map(|(record, n)| Record { key: Some(format!("é{}", "key".repeat(n % 5) + &n.to_string())), ..record });
    Client::Java.produce(node.address(), "java", &[], &keyed.collect::<Vec<_>>());
    let printed = siltlog.run(&["consume", "java", "--format", "json"]).success();
    siltlog.run_with_input(&["produce", "shell", "--format", "json", "--repartition"], printed).success();
    let [java, shell] = ["java", "shell"].map(|topic| consume_json(&siltlog, &[topic]));
    assert_eq!(
        (column(&shell, "key"), column(&shell, "partition")),
        (column(&java, "key"), column(&java, "partition"))
    );
}

//! Tests that `siltlog produce` reads compressed files and JSON documents, and names any format that it cannot read.

use std::fs;

use serde_json::{Value, json};
use siltlog_rig::{Process, Siltlog, Store, Tool, flights_json, heavy_test_lock, skipped_without, wait_until};

use super::{column, consume_json, gzip, write_inputs, zstd};
use crate::BINARY;

const FIELDS: [&str; 4] = ["--key-field", "tailnum", "--timestamp-field", "time_hour"];

#[test]
fn some_flights_give_the_same_records_from_every_format_and_place() {
    flights_give_the_same_records(3000);
}

#[test]
#[ignore = "slow: tests/run --full"]
fn all_flights_give_the_same_records_from_every_format_and_place() {
    let _turn = heavy_test_lock();
    flights_give_the_same_records(336_776);
}

fn flights_give_the_same_records(count: usize) {
    if skipped_without(&[Tool::Flights, Tool::Python, Tool::Minio]) {
        return;
    }
    let (store, bucket) = (Store::directory(), Store::minio());
    let siltlog =
        bucket.env().iter().fold(Siltlog::new(BINARY, &store), |siltlog, (name, value)| siltlog.with_env(name, value));
    let lines = String::from_iter(fs::read_to_string(flights_json()).unwrap().split_inclusive('\n').take(count));
    let read = |name: &str| fs::read(store.scratch().join(name)).unwrap();
    write_inputs(&store, &["flights", &store.scratch_file("plain.jsonl", &lines)]);
    let (first, second) = lines.as_bytes().split_at(lines.len() / 2);
    store.scratch_file("members.jsonl.gz", [gzip(first), gzip(second)].concat());
    store.scratch_file("frames.jsonl.zst", [zstd(first), zstd(second)].concat());
    store.scratch_file("array.json.gz", gzip(read("array.json")));
    store.scratch_file("packed.parquet.gz", gzip(read("lz4.parquet")));
    let stored = |input: &str, piped: Vec<u8>| {
        siltlog.run_with_input(&[&["produce", "t", input, "--memory", "64MiB"], &FIELDS[..]].concat(), piped).success();
        let printed = siltlog.run(&["consume", "t", "--format", "json"]).success();
        siltlog.run(&["topic", "delete", "t", "--purge", "--yes"]).success();
        printed
    };

    let expected = stored("plain.jsonl", Vec::new());

    assert_eq!(expected.lines().count(), count);
    let everywhere = ["members.jsonl.gz", "frames.jsonl.zst", "array.json", "pretty.json", "snappy.parquet"];
    let others =
        ["objects.json", "array.json.gz", "gzip.parquet", "zstd.parquet", "duckdb.parquet", "packed.parquet.gz"];
    for name in everywhere.into_iter().chain(others) {
        assert!(stored(name, Vec::new()) == expected, "{name}");
    }
    for name in everywhere {
        assert!(stored("-", read(name)) == expected, "{name} on stdin");
        bucket.write(&format!("in/{name}"), read(name));
        assert!(stored(&format!("{}/in/{name}", bucket.url()), Vec::new()) == expected, "{name} in S3");
    }
    siltlog.run(&["produce", "t", &format!("{}/in/none", bucket.url())]).assert_fails(1, "no such object");
    siltlog.run(&["produce", "t", "brotli.parquet"]).assert_fails(1, "Brotli");
}

#[test]
fn json_documents_are_split_into_records_and_lines_that_only_look_like_them_are_not() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let cases: [(&str, &[&str], &str, &str); 13] = [
        ("a.json", &[], r#"[{"a": "] ,\""}, 1.50, "s", [NaN]]"#, "{\"a\":\"] ,\\\"\"}\n1.50\n\"s\"\n[NaN]\n"),
        ("a.json", &[], "[]", ""),
        ("a.JSON", &[], "[{\"a\":1}]\n\u{feff}[{\"a\":2}]\n", "{\"a\":1}\n{\"a\":2}\n"),
        ("a.json", &[], "{\"a\": 1}\r\n{\r\n \"a\": 2\r\n}{}", "{\"a\": 1}\n{\"a\":2}\n{}\n"),
        ("a.json", &[], "[1, 2]\n[3, 4]\n", "[1, 2]\n[3, 4]\n"),
        ("a.jsonl", &[], "[{\"a\":1}]\n", "[{\"a\":1}]\n"),
        ("-", &[], "[INFO] up\n{\n", "[INFO] up\n{\n"),
        ("-", &[], "PAR1 is a line\n", "PAR1 is a line\n"),
        ("-", &[], "\n{\n  \"a\": 1\n}\n", "{\"a\":1}\n"),
        ("-", &[], "[{\"a\":1},\n {\"a\":2}]\n", "{\"a\":1}\n{\"a\":2}\n"),
        ("-", &["--format", "array"], "[{\"a\":1},2]", "{\"a\":1}\n2\n"),
        ("-", &["--format", "json"], r#"[{"value":"a"},{"value":"b"}]"#, "a\nb\n"),
        ("a.json", &["--format", "lines"], "[\n1\n]\n", "[\n1\n]\n"),
    ];
    for (index, (name, flags, text, values)) in cases.into_iter().enumerate() {
        let topic = format!("t{index}");
        store.scratch_file(name, text);
        siltlog.run_with_input(&[&["produce", &topic, name], flags].concat(), text).success();
        assert_eq!(siltlog.run(&["consume", &topic]).success(), values, "{text}");
    }
    assert!(siltlog.run_with_input(&["produce", "t"], "[{\"a\":1}]\n").stderr.contains("give --format array"));
    store.scratch_file("a.jsonl", "{}\n// a comment\n");
    assert!(siltlog.run(&["produce", "t", "a.jsonl"]).stderr.contains("warning: line 2 of a.jsonl: it is not JSON"));
    for (text, cause) in [
        ("// a comment\n[\n{}\n]", "value 1 of a.json: it begins on line 1: it is not JSON"),
        ("[{},\n{\"a\":1", "value 2 of a.json: it begins on line 2: the input ends in the middle of it"),
        ("[{},12", "the input ends in the middle of it"),
        ("[{},{}", "the input ends before its array is closed"),
        ("[{} {}]", "a comma or ] must come before it"),
        ("[{},]", "JSON has no ] there"),
        ("[{},{\"a\":1 2}]", "it is not JSON"),
    ] {
        store.scratch_file("a.json", text);
        siltlog.run(&["produce", "cut", "a.json"]).assert_fails(1, cause);
    }
    siltlog.run(&["consume", "cut"]).assert_fails(1, "there is no topic");
    siltlog.run_with_input(&["produce", "t"], "{ \"a\": 1,\n \"b\": 2 }\n").assert_fails(0, "does not close");
    store.scratch_file("a.json.gz", [gzip("[1,2]\n"), gzip("[3,4]\n")].concat());
    assert_eq!(siltlog.run_script("siltlog produce rows a.json.gz; siltlog consume rows").success(), "[1,2]\n[3,4]\n");
}

#[test]
fn an_object_that_is_replaced_between_two_reads_is_refused() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let (siltlog, lake) = (Siltlog::new(BINARY, &store), store.sibling("lake"));
    siltlog.create_topic("t", 1);
    lake.write("events.txt", "old\n".repeat(100_000));
    // The command reads the object's first bytes before it stores the line from the pipe. It reads the rest only after
    // the pipe has closed.
    let producer = Process::spawn(&mut siltlog.command(&["produce", "t", "-", &format!("{}/events.txt", lake.url())]));
    producer.write_stdin("first\n");
    wait_until("the line is stored", || siltlog.run(&["consume", "t"]).success() == "first\n");
    lake.write("events.txt", "new\n".repeat(100_000));
    producer.finish().assert_fails(1, "it was replaced or deleted while it was being read");
    assert!(!siltlog.run(&["consume", "t"]).success().contains("new"));
}

#[test]
fn a_pretty_object_on_a_pipe_is_stored_without_waiting_for_the_next() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let mut follower = Process::spawn(&mut siltlog.command(&["consume", "t", "--follow"]));
    let producer = Process::spawn(&mut siltlog.command(&["produce", "t"]));
    for index in 0..2 {
        producer.write_stdin(format!("{{\n  \"n\": {index}\n}}"));
        assert_eq!(follower.wait_for_line(index), format!("{{\"n\":{index}}}"));
    }
    producer.finish().success();
}

#[test]
fn an_unreadable_format_is_named_and_refused_before_anything_is_stored() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("other", 1);
    store.scratch_file("good", "a\n");
    siltlog.run_script("tar -cf archive good").success();
    let tar = fs::read(store.scratch().join("archive")).unwrap();
    let numbers = String::from_iter((0..200_000).map(|n| format!("{n}\n")));
    let (zipped, mut flipped) = (gzip(&numbers), gzip(&numbers));
    flipped[zipped.len() - 6] ^= 1;
    let cases: [(&str, &[u8], &str); 16] = [
        ("a", b"PK\x03\x04\x14\0", "a zip archive"),
        ("a", b"BZh91AY&SY\x9d", "bzip2"),
        ("a", b"\xfd7zXZ\0\0\x04", "xz"),
        ("a", b"Obj\x01\x04\x14avro", "Avro"),
        ("a", &tar, "a tar archive"),
        ("a.tgz", &gzip(&tar), "a tar archive"),
        ("a", b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
        ("a", b"a\0\n\0", "UTF-16 with no byte order mark"),
        ("a", b"a\rb\r", "CR alone"),
        ("a.CSV", b"id,total\n1,2\n", "it is CSV"),
        ("a.tsv.gz", &gzip("id\ttotal\n"), "it is TSV"),
        ("a.gz", b"", "damaged or misnamed"),
        ("a.gz", &zipped[..zipped.len() - 1], "gzip stream is cut short"),
        ("a.gz", &flipped, "gzip stream cannot be read"),
        ("a.zst", &zstd(&numbers)[..50_000], "zstd stream is cut short"),
        ("a.parquet", b"PAR1\x15\x04\x15 and no more", "its footer cannot be read"),
    ];
    for (name, bytes, cause) in cases {
        store.scratch_file(name, bytes);
        let outcome = siltlog.run(&["produce", "t", "good", name]);
        outcome.assert_fails(1, &format!("nothing was stored: cannot read {name}: "));
        outcome.assert_fails(1, cause);
    }
    siltlog.run_with_input(&["produce", "t"], tar).assert_fails(1, "a tar archive");
    let topics: Vec<Value> = serde_json::from_str(&siltlog.run(&["topic", "list", "--json"]).success()).unwrap();
    assert_eq!(column(&topics, "name"), json!(["other"]));

    for bytes in [&b"\x1f\x8b\x08\0"[..], b"PK\x03\x04", b"a\0\r\0"] {
        siltlog.run(&["produce", "t", "--format", "lines", &store.scratch_file("a.csv", bytes)]).success();
    }
    let stored = consume_json(&siltlog, &["t"]);
    assert_eq!(column(&stored, "value"), json!([null, "PK\u{3}\u{4}", "a\0\r\0"]));
    assert_eq!(stored[0]["value_base64"], "H4sIAA==");
}

#[test]
fn a_pipe_that_is_cut_short_stores_only_whole_lines() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let lines = String::from_iter((0..100_000).map(|n| format!("{n} and its end\n")));
    for (topic, bytes) in [("gzip", gzip(&lines)), ("zstd", zstd(&lines))] {
        siltlog.run_with_input(&["produce", topic], &bytes[..bytes.len() / 2]).assert_fails(1, topic);
        let stored = siltlog.run(&["consume", topic]).success();
        assert!(!stored.is_empty() && lines.starts_with(&stored), "{topic}");
    }
}

#[test]
fn the_command_that_the_csv_error_suggests_works() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    store.scratch_file("it's $1.csv", "id;note\r\n7;\"a;\nb\"\r\n8;\r\n");
    let refusal = siltlog.run(&["produce", "t", "it's $1.csv"]).stderr;
    let suggestion = &refusal[refusal.find("duckdb -c").unwrap()..];

    siltlog.run_script(&format!("{} --key-field id", suggestion.trim_end())).success();

    let stored = consume_json(&siltlog, &["t"]);
    assert_eq!(column(&stored, "key"), json!(["7", "8"]));
    assert_eq!(column(&stored, "value"), json!([r#"{"id":7,"note":"a;\nb"}"#, r#"{"id":8,"note":null}"#]));
}

#[test]
fn a_decompression_bomb_is_refused() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    // Each bomb is 10 GiB once it is decompressed.
    let bomb = |compress: fn(Vec<u8>) -> Vec<u8>, start: &str, fill: &str| {
        [compress(start.into()), compress(fill.repeat((4 << 20) / fill.len()).into()).repeat(2560)].concat()
    };
    for (name, bytes, cause) in [
        ("zeros.gz", bomb(gzip, "", "\0"), "binary"),
        ("lines.gz", bomb(gzip, "", "a\n"), "decompression bomb"),
        ("newlines.zst", bomb(zstd, "", "\n"), "decompression bomb"),
        ("window.zst", b"\x28\xb5\x2f\xfd\x00\xa8\x11\0\0a\n".into(), "a quarter of --memory"),
    ] {
        store.scratch_file(name, bytes);
        let outcome = siltlog.run(&["produce", "t", name]);
        outcome.assert_fails(1, "nothing was stored");
        outcome.assert_fails(1, cause);
    }
    let blank_line = format!("{:1023}\n", "");
    siltlog.run_with_input(&["produce", "t"], bomb(zstd, "", "a")).assert_fails(1, "bytes long");
    siltlog.run_with_input(&["produce", "t"], bomb(zstd, "[\n", " ")).assert_fails(1, "16 MiB of white space");
    let keyed = ["produce", "t", "--key-field", "k"];
    siltlog.run_with_input(&keyed, blank_line.repeat(17 << 10)).assert_fails(1, "16 MiB of white space");
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "");
}

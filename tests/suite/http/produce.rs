//! Tests which bodies the produce route accepts, and that a request is stored completely or not at all.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use siltlog_rig::{Store, wait_until};

use super::{RECORDS, TestEnv, column, numbered};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn json_is_accepted_however_it_was_saved() {
    let env = TestEnv::new(1);
    let lines = "{\"value\":\"é\"}\n{\"value\":\"2\",\"partition\":0.0}\n";
    let pretty = "[\r\n  {\r\n    \"value\": \"é\"\r\n  },\r\n\r\n  {\r\n\t\"value\": \"2\"\r\n  }\r\n]\r\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| Vec::from_iter(format!("\u{feff}{pretty}").encode_utf16().flat_map(unit));
    let bodies: [Vec<u8>; 10] = [
        lines.trim_end().into(),
        format!("\u{feff}{lines}").into(),
        format!("\n \n{}", lines.replace('\n', "\r\n\r\n")).into(),
        pretty.into(),
        format!("\u{feff}{pretty}").into(),
        "{\n  \"value\": \"é\"\n}\n{\n  \"value\": \"2\"\n}".into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        gzip(lines.as_bytes()),
        [gzip(&lines.as_bytes()[..9]), gzip(&lines.as_bytes()[9..])].concat(),
    ];
    for (index, body) in bodies.iter().enumerate() {
        // This is the content type that curl sends by default.
        let http = env.http.with_header("content-type", "application/x-www-form-urlencoded");
        assert_eq!(column(&http.post(RECORDS, body).ok()["offsets"], "offset"), [2 * index, 2 * index + 1]);
    }
    env.http.with_header("content-encoding", "gzip").post(RECORDS, gzip(pretty.as_bytes())).ok();
    assert_eq!(env.http.post(RECORDS, "[]").ok(), json!({"offsets": []}));
    assert_eq!(env.run("consume t"), "é\n2\n".repeat(11));
}

#[test]
fn one_bad_record_is_named_and_nothing_of_its_request_is_stored() {
    let env = TestEnv::new(3);
    env.run("topic alter t -c max.message.bytes=2000 -c message.timestamp.after.max.ms=3600000");
    let big = json!({"value": "x".repeat(3000)}).to_string();
    for (last, status, cause) in [
        (r#"{"value": "cut"#, 400, "EOF"),
        (r#"{"value": "a",}"#, 400, "trailing comma"),
        (r#"{"valeu": "a"}"#, 400, "valeu"),
        ("17", 400, "object"),
        (r#"{"value": "a", "partition": 0.5}"#, 400, "whole number"),
        (r#"{"value_base64": "!"}"#, 422, "base64"),
        (r#"{"value": "a", "value_base64": "YQ=="}"#, 422, "value_base64"),
        (r#"{"value": "a", "partition": 3}"#, 422, "partition 3"),
        (r#"{"value": "a", "timestamp": "9000-01-01"}"#, 422, "message.timestamp.after.max.ms"),
        (&big, 413, "max.message.bytes"),
    ] {
        let response = env.http.post(RECORDS, numbered(0..6, 3) + "\n" + last);
        response.assert_problem(status, cause);
        response.assert_problem(status, "index 6, which begins on line 8");
    }
    env.http.post(RECORDS, "").assert_problem(400, "empty");
    env.http.post(RECORDS, b"{\"value\":\"a\"}\n{\"value\":\"\xe9\"}").assert_problem(400, "not UTF-8, on line 2");
    let zipped = gzip(numbered(0..6, 3).as_bytes());
    env.http.post(RECORDS, &zipped[..zipped.len() - 5]).assert_problem(400, "gzip");
    env.http.with_header("content-encoding", "br").post(RECORDS, "[]").assert_problem(415, "gzip");
    assert_eq!(env.end_offsets(), [0, 0, 0]);

    env.http.post("/v1/topics/new/records", r#"{"value": "a", "partition": 1}"#).assert_problem(422, "partition 1");
    assert_eq!(column(&env.json("topic list"), "name"), ["t"]);
}

#[test]
fn a_request_over_a_size_limit_is_refused_with_that_limit() {
    let env = TestEnv::new(1);
    let announced = env.http.with_header("content-length", &((64 << 20) + 1).to_string());
    announced.post(RECORDS, "").assert_problem(413, "64 MiB");
    env.http.post(RECORDS, gzip(&vec![b' '; 1 << 20]).repeat(65)).assert_problem(413, "64 MiB");
    env.http.post(RECORDS, r#"{"value":""}"#.repeat(500_001)).assert_problem(413, "500");
    let headers = vec![json!({"key": ""}); 100_001];
    env.http.post(RECORDS, json!({"headers": headers}).to_string()).assert_problem(400, "100000 headers");
    assert_eq!(env.end_offsets(), [0]);
    let deep = format!("{}{}", "[".repeat(1000), "]".repeat(1000));
    env.http.post(RECORDS, format!(r#"{{"value": {deep}}}"#)).ok();
    assert!(env.run("consume t") == deep + "\n", "a value at the limit of nesting is kept as it was written");
}

#[test]
fn chunked_bodies_take_little_memory_until_they_are_large() {
    let env = TestEnv::on(Store::directory(), 1, &["--memory", "128MiB"]);
    let line = format!("{}\n", json!({"value": "x".repeat(100_000)}));
    let chunk = format!("{:x}\r\n{line}\r\n", line.len());
    let begin = |_| {
        let mut socket = TcpStream::connect(env.node.http_address()).unwrap();
        let head = "HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ntransfer-encoding: chunked";
        write!(socket, "POST {RECORDS} {head}\r\n\r\n{chunk}").unwrap();
        socket
    };
    let uploads = Vec::from_iter((0..8).map(begin));
    // If there were no memory left for this request, the node would free some by disconnecting the paused uploads.
    env.http.post(RECORDS, line.repeat(20)).ok();
    for mut socket in uploads {
        write!(socket, "{}0\r\n\r\n", chunk.repeat(39)).unwrap();
        let response = std::io::read_to_string(socket).unwrap();
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    }
    assert_eq!(env.end_offsets(), [20 + 8 * 40]);
}

#[test]
fn a_missing_topic_is_created_unless_the_node_is_told_not_to_and_a_reader_names_the_writers() {
    let env = TestEnv::on(Store::directory(), 1, &["--default-partitions", "4"]);
    env.http.post("/v1/topics/new/records", numbered(0..4, 4)).ok();
    assert_eq!(column(&env.json("topic describe new")["partitions"], "end_offset"), [1, 1, 1, 1]);
    env.http.post("/v1/topics/a%2Fb/records", "[]").assert_problem(422, "a/b");

    let reader = env.siltlog.serve(&["--roles", "reader"]);
    reader.http().post(RECORDS, numbered(0..1, 1)).assert_problem(403, env.node.http_address());
    let strict = env.siltlog.serve(&["--no-auto-create"]);
    strict.http().post("/v1/topics/other/records", numbered(0..1, 1)).assert_problem(404, "other");
    env.run("topic alter t -p 2");
    strict.http().post(RECORDS, numbered(0..2, 2)).ok();
}

#[test]
fn a_request_is_never_split_across_commits_or_by_a_kill() {
    let mut env = TestEnv::new(3);
    // The concurrent requests together are more than one segment holds.
    let record = |partition| format!("{}\n", json!({"partition": partition, "value": "x".repeat(100_000)}));
    let body = String::from_iter((0..3).map(record)).repeat(12);
    let ends = |env: &TestEnv| column(&env.http.get("/v1/topics/t").ok()["partitions"], "end_offset");
    let is_whole =
        |ends: &[serde_json::Value]| ends.iter().all(|end| *end == ends[0] && end.as_u64().unwrap() % 12 == 0);
    let (http, is_over) = (env.http.clone(), AtomicBool::new(false));
    let acknowledged: usize = thread::scope(|scope| {
        let post = || {
            let responses = std::iter::repeat_with(|| http.try_send("POST", RECORDS, &body)).take(40);
            responses
                .map_while(Result::ok)
                .take_while(|_| !is_over.load(Ordering::SeqCst))
                .filter(|response| response.status == 200)
                .count()
        };
        let posters = [(); 4].map(|()| scope.spawn(post));
        wait_until("ten requests are stored", || {
            let ends = ends(&env);
            assert!(is_whole(&ends), "{ends:?}");
            ends[0].as_u64().unwrap() >= 120
        });
        env.node.kill();
        is_over.store(true, Ordering::SeqCst);
        posters.map(|poster| poster.join().unwrap()).iter().sum()
    });
    let ends = env.end_offsets();
    assert!(is_whole(&ends) && ends[0].as_u64().unwrap() >= 12 * acknowledged as u64, "{ends:?} after {acknowledged}");
}

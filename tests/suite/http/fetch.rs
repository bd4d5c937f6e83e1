//! Tests the routes that read a partition and search a topic.

use serde_json::{Value, json};

use super::{RECORDS, TestEnv, numbered, numbers_in};

const FETCH: &str = "/v1/topics/t/partitions/0/records";

#[test]
fn a_fetch_starts_at_any_offset_or_time_and_an_out_of_range_error_gives_the_range() {
    let env = TestEnv::new(1);
    for first in [0, 10, 20] {
        env.http.post(RECORDS, numbered(first..first + 10, 1)).ok();
    }
    env.run("topic trim t --before 3 --yes");
    let fetch = |query: &str| env.http.get(&format!("{FETCH}?{query}"));
    for (query, numbers) in [
        ("", 3..30),
        ("from=8&limit=5", 8..13),
        ("from=2026-01-01T00:00:25Z", 25..30),
        ("from=end", 30..30),
        ("from=30&wait=1ms", 30..30),
    ] {
        let page = fetch(query).ok();
        assert_eq!(
            (&page["next_offset"], numbers_in(&page)),
            (&json!(numbers.end), Vec::from_iter(numbers)),
            "{query}"
        );
    }
    for from in [2, 31] {
        let problem = fetch(&format!("from={from}")).assert_problem(416, "");
        assert_eq!((&problem["start_offset"], &problem["end_offset"]), (&json!(3), &json!(30)));
    }
    fetch("from=tuesday").assert_problem(422, "from");
    fetch("wait=2m").assert_problem(422, "wait");
    fetch("limit=0").assert_problem(422, "limit");
    fetch("form=3").assert_problem(400, "form");
    env.http.get("/v1/topics/t/partitions/1/records").assert_problem(404, "partition 1");
    env.http.get("/v1/topics/u/partitions/0/records").assert_problem(404, "u");
}

#[test]
fn a_reader_has_a_record_as_soon_as_it_is_acknowledged_and_a_long_poll_gets_the_next() {
    let env = TestEnv::new(1);
    let mut reader = env.siltlog.serve(&["--roles", "reader"]);
    let http = reader.http();
    for n in 0..10 {
        env.siltlog.run_with_input(&["produce", "t"], n.to_string()).success();
        assert_eq!(numbers_in(&http.get(&format!("{FETCH}?from={n}&wait={}ms", n % 2)).ok()), [n]);
    }
    let poll = |from: u64| http.begin("GET", &format!("{FETCH}?from={from}&wait=1m"), "").unwrap();
    let (at_reader, at_writer) = (poll(10), env.http.begin("GET", &format!("{FETCH}?from=10&wait=1m"), "").unwrap());
    env.http.post(RECORDS, numbered(10..11, 1)).ok();
    for pending in [at_reader, at_writer] {
        assert_eq!(numbers_in(&pending.response().unwrap().ok()), [10]);
    }
    let mut events = http.events("/v1/topics/t/tail");
    assert!(reader.terminate().success(), "a tail does not hold up a node that is stopping");
    assert!(events.all(|event| event.data.is_none()));
}

#[test]
fn a_large_partition_comes_in_pages_of_bounded_size_with_nothing_missed() {
    let env = TestEnv::new(1);
    let record = |n: u64| format!("{}\n", json!({"key": "x".repeat(300_000), "value": n.to_string()}));
    env.http.post(RECORDS, String::from_iter((0..70).map(record))).ok();
    let mut read = Vec::new();
    while read.len() < 70 {
        let response = env.http.get(&format!("{FETCH}?from={}", read.len()));
        read.extend(numbers_in(&response.ok()));
        assert!(response.body.len() < 9 << 20 && response.ok()["next_offset"] == read.len());
    }
    assert_eq!(read, Vec::from_iter(0..70));
}

#[test]
fn a_search_pages_through_all_partitions_by_time_in_either_order() {
    let env = TestEnv::new(3);
    for first in (0..200).step_by(40) {
        env.http.post(RECORDS, numbered(first..first + 40, 3)).ok();
    }
    let search = |mut body: Value| {
        let mut found = Vec::new();
        loop {
            let page = env.http.post("/v1/topics/t/search", body.to_string()).ok();
            found.extend(numbers_in(&page));
            body["cursor"] = page["cursor"].clone();
            if page["cursor"].is_null() {
                return found;
            }
        }
    };
    for _ in ["fresh", "sealed"] {
        assert_eq!(search(json!({"limit": 7})), Vec::from_iter((0..200).rev()));
        assert_eq!(search(json!({"order": "oldest", "limit": 7})), Vec::from_iter(0..200));
        assert_eq!(search(json!({"order": "oldest", "from": "2026-01-01T00:03:17Z"})), [197, 198, 199]);
        assert_eq!(search(json!({"partition": 1, "from": 2})), [7, 4, 1]);
        assert_eq!(search(json!({"text": "77", "limit": 1})), [177, 77]);
        assert_eq!(search(json!({"key": "77"})), [0; 0]);
        env.run("compact --gc-grace 0s");
    }
    env.http.post("/v1/topics/t/search", r#"{"cursor": "x"}"#).assert_problem(422, "cursor");
}

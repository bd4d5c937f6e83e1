//! Compares search and tail with `consume`, and all three with what was written, for timestamps in any order.

use std::collections::{BTreeMap, BTreeSet};

use rand::prelude::*;
use serde_json::{Value, json};
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Record};

use super::{RECORDS, TestEnv, column, number_in, numbered, numbers_in};
use crate::txn_producer::{Protocol, TxnProducer};
use crate::wire::{self, Wire, text};

const SEARCH: &str = "/v1/topics/t/search";
const TAIL: &str = "/v1/topics/t/tail";
/// The start of 2026-01-01, which is also where the timestamps of [`numbered`] start.
const MIDNIGHT_MS: i64 = 1_767_225_600_000;
const NOON_MS: i64 = MIDNIGHT_MS + 12 * 3_600_000;

/// A partition and an offset.
type Position = (u64, u64);

/// A topic with a random history, and the records that a reader must find in it.
struct History {
    env: TestEnv,
    rng: StdRng,
    partitions: u64,
    /// The committed records that have not been removed, as `consume` prints them.
    records: BTreeMap<Position, Value>,
    /// The last stable offset of partition 0, or `u64::MAX` if no transaction is open.
    stable_offset: u64,
}

/// A random time bound and filters, which can be given to `consume`, a search or a tail.
#[derive(Debug)]
struct Query {
    time_ms: Option<i64>,
    partition: Option<u64>,
    key: Option<String>,
    text: Option<String>,
}

/// Formats a time on the day of [`MIDNIGHT_MS`].
fn iso(time_ms: i64) -> String {
    let ms = time_ms - MIDNIGHT_MS;
    format!("2026-01-01T{:02}:{:02}:{:02}.{:03}Z", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
}

fn position(record: &Value) -> Position {
    (record["partition"].as_u64().unwrap(), record["offset"].as_u64().unwrap())
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

/// Sorts by partition only. The sort is stable, so a comparison still checks the order within each partition.
fn by_partition(mut records: Vec<Value>) -> Vec<Value> {
    records.sort_by_key(|record| position(record).0);
    records
}

#[track_caller]
fn assert_same(found: &[Value], expected: &[Value], what: &str) {
    let positions = |records: &[Value]| Vec::from_iter(records.iter().map(position));
    assert_eq!(positions(found), positions(expected), "{what}");
    assert!(found == expected, "{what}: the positions agree, and the contents do not");
}

impl TestEnv {
    /// Starts a node with no compactor, so that only the test removes records.
    fn without_compactor(partitions: u32) -> Self {
        Self::on(siltlog_rig::Store::directory(), partitions, &["--roles", "writer,reader", "--flush-interval", "1ms"])
    }

    fn consume_with(&self, flags: &str) -> Vec<Value> {
        by_partition(self.run(format!("consume t --format json {flags}").trim_end()).lines().map(parse).collect())
    }

    /// Returns the records of all the pages of a search. It starts from the cursor in `body`, if there is one.
    fn search_all(&self, mut body: Value) -> Vec<Value> {
        let mut found = Vec::new();
        loop {
            let mut page = self.http.post(SEARCH, body.to_string()).ok();
            found.append(page["records"].as_array_mut().unwrap());
            body["cursor"] = page["cursor"].take();
            if body["cursor"].is_null() {
                return found;
            }
        }
    }

    /// Tails the topic to its end. It takes `limit` records from each connection, and resumes from the last event id.
    fn tail_all(&self, query: &str, limit: usize) -> Vec<Value> {
        let (mut found, mut last_id) = (Vec::new(), String::new());
        loop {
            let (http, before) = (self.http.with_header("last-event-id", &last_id), found.len());
            for event in http.events(&format!("{TAIL}?wait=0s&limit={limit}{query}")) {
                assert_ne!(event.name.as_deref(), Some("problem"), "{event:?}");
                last_id = event.id.unwrap_or(last_id);
                found.extend(event.data.filter(|_| event.name.is_none()).as_deref().map(parse));
            }
            if found.len() - before < limit {
                return by_partition(found);
            }
        }
    }

    /// Asserts that `consume`, a search in each order and a tail all divide the topic in the same way at `time_ms`.
    /// Returns the number of records before that time, and the number at or after it.
    fn count_around(&self, time_ms: i64) -> (usize, usize) {
        let time = iso(time_ms);
        let (before, after) =
            (self.consume_with(&format!("--until {time}")), self.consume_with(&format!("--from {time}")));
        let search = |order: &str| self.search_all(json!({"order": order, "from": time, "limit": 1000}));
        assert_same(&by_partition(search("newest").into_iter().rev().collect()), &before, "newest first");
        assert_same(&by_partition(search("oldest")), &after, "oldest first");
        assert_same(&self.tail_all(&format!("&from={time}"), 700), &after, "a tail");
        (before.len(), after.len())
    }
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let partitions = rng.random_range(1..5);
        let env = TestEnv::without_compactor(partitions as u32);
        Self { env, rng, partitions, records: BTreeMap::new(), stable_offset: u64::MAX }
    }

    /// Returns the timestamps for one batch. They imitate clocks that are seconds apart, backfills, repeats of one
    /// instant, and records with no timestamp.
    fn batch_times(&mut self, now_ms: i64) -> Vec<i64> {
        let (rng, kind) = (&mut self.rng, self.records.len() % 7);
        let base_ms = now_ms + [0, 0, 5000, -5000, -3_600_000].choose(rng).unwrap();
        let count = *[1, 2, 7, 30].choose(rng).unwrap();
        let time_ms = |index: i64| match kind {
            0 => base_ms,
            1 => base_ms + rng.random_range(-20_000..20_000),
            2 if rng.random_bool(0.3) => -1,
            _ => base_ms + 10 * index,
        };
        (0..count).map(time_ms).collect()
    }

    /// Writes a random batch, and returns its records as a reader will see them if they are committed. `transaction`
    /// gives the producer and the base sequence of a transactional batch.
    fn write_batch(&mut self, wire: &mut Wire, now_ms: i64, transaction: Option<(&TxnProducer, i32)>) -> Vec<Value> {
        let (mut builder, mut records) = (BatchBuilder::default(), Vec::new());
        for timestamp_ms in self.batch_times(now_ms) {
            let key = format!("k{}", self.rng.random_range(0..60));
            let value = self.rng.random_range(0..1000).to_string() + &"-".repeat(self.rng.random_range(0..300));
            let fields = (Some(key.as_bytes()), Some(value.as_bytes()));
            builder.push(&Record { timestamp_ms, key: fields.0, value: fields.1, headers: Vec::new() });
            records.push(json!({"topic": "t", "timestamp": timestamp_ms, "key": key, "value": value, "headers": []}));
        }
        let (codec, partition) =
            (*Codec::ALL.choose(&mut self.rng).unwrap(), self.rng.random_range(0..self.partitions));
        let (partition, batch) = match transaction {
            None => (partition, builder.finish(codec, None)),
            Some((&TxnProducer { producer_id, epoch, .. }, first)) => (
                0,
                builder.finish_transactional(
                    codec,
                    BatchSequence { producer_id, producer_epoch: epoch, base_sequence: first },
                ),
            ),
        };
        let id = transaction.map(|(producer, _)| text(&producer.id).into());
        let request = wire::produce("t", &[(partition as i32, batch)]).with_transactional_id(id);
        let stored = wire.call(&request, 12).responses.remove(0).partition_responses.remove(0);
        assert_eq!(stored.error_code, 0, "{stored:?}");
        for (offset, record) in (stored.base_offset..).zip(&mut records) {
            (record["partition"], record["offset"]) = (partition.into(), offset.into());
        }
        records
    }

    /// Writes a mix of plain and transactional batches. If `may_stay_open`, the last transaction may be left open.
    fn write(&mut self, from_ms: i64, may_stay_open: bool) {
        let mut wire = Wire::connect(self.env.node.address());
        let (mut producer, mut open) = (TxnProducer::start(&mut wire, "x", Protocol::Kip890), Vec::new());
        for step in 0..30 {
            let now_ms = from_ms + 500 * step;
            let mut committed = Vec::new();
            match self.rng.random_range(0..8) {
                0 | 1 => open.extend(self.write_batch(&mut wire, now_ms, Some((&producer, open.len() as i32)))),
                _ => committed = self.write_batch(&mut wire, now_ms, None),
            }
            if !open.is_empty() && (self.rng.random_bool(0.3) || (step == 29 && !may_stay_open)) {
                let commits = self.rng.random();
                assert_eq!(producer.end(&mut wire, commits), 0);
                committed.extend(open.drain(..).filter(|_| commits));
            }
            self.records.extend(committed.into_iter().map(|record| (position(&record), record)));
        }
        self.stable_offset = open.first().map_or(u64::MAX, |first| position(first).1);
    }

    /// Runs key compaction, and keeps only the latest record of each key in the model.
    fn compact(&mut self) {
        self.env.http.send("PATCH", "/v1/topics/t", r#"{"config": {"cleanup.policy": "compact,delete"}}"#).ok();
        self.env.run("compact --gc-grace 0s");
        let latest = self.records.iter().map(|(position, record)| ((position.0, record["key"].to_string()), *position));
        let kept = BTreeSet::from_iter(BTreeMap::from_iter(latest).into_values());
        self.records.retain(|position, _| kept.contains(position));
    }

    /// Removes the records before a randomly chosen one in its partition, and returns that record's position.
    fn trim(&mut self) -> Position {
        let (partition, offset) = self.visible().map(position).choose(&mut self.rng.clone()).unwrap();
        self.env.run(&format!("topic trim t --partition {partition} --before {offset} --yes"));
        self.records.retain(|position, _| !((partition, 0)..(partition, offset)).contains(position));
        (partition, offset)
    }

    fn visible(&self) -> impl Iterator<Item = &Value> {
        self.records.values().filter(|record| !matches!(position(record), (0, offset) if offset >= self.stable_offset))
    }

    /// Returns a random query. Its time is within a millisecond of a record's, where an off-by-one error would show.
    fn query(&mut self) -> Query {
        let times = self.records.values().map(|record| record["timestamp"].as_i64().unwrap()).filter(|time| *time > 0);
        let rng = &mut self.rng;
        Query {
            time_ms: times
                .choose(rng)
                .map(|time_ms| time_ms + rng.random_range(-1..=1))
                .filter(|_| rng.random_bool(0.9)),
            partition: rng.random_bool(0.2).then(|| rng.random_range(0..self.partitions)),
            key: rng.random_bool(0.15).then(|| format!("k{}", rng.random_range(0..60))),
            text: rng.random_bool(0.3).then(|| rng.random_range(0..10).to_string()),
        }
    }

    fn expected(&self, query: &Query, is_newest: bool) -> Vec<Value> {
        let is_wanted = |record: &&Value| {
            query.time_ms.is_none_or(|time_ms| (record["timestamp"].as_i64().unwrap() < time_ms) == is_newest)
                && query.partition.is_none_or(|partition| record["partition"] == partition)
        };
        self.visible().filter(is_wanted).cloned().collect()
    }

    fn check_queries(&mut self) {
        for _ in 0..3 {
            let query = self.query();
            for is_newest in [false, true] {
                let mut consumed = self.env.consume_with(&query.flags(is_newest));
                assert_same(&consumed, &self.expected(&query, is_newest), &format!("consume, {query:?}"));
                consumed.retain(|record| query.matches(record));
                let limit = *[3, 17, 1000].choose(&mut self.rng).unwrap();
                let mut found = self.env.search_all(query.body(is_newest, limit));
                if is_newest {
                    found.reverse();
                } else {
                    assert_same(&self.env.tail_all(&query.parameters(), limit), &consumed, &format!("tail, {query:?}"));
                }
                assert_same(&by_partition(found), &consumed, &format!("search, newest {is_newest}, {query:?}"));
            }
        }
    }

    /// Trims the topic between two pages of a search. The search must continue with exactly the records that are left.
    /// If it goes from oldest to newest, it must also name the partition in which it lost records.
    fn check_trim_between_pages(&mut self) {
        let (query, is_newest) = (self.query(), self.rng.random());
        let matching = |history: &Self| {
            let mut records = history.expected(&query, is_newest);
            records.retain(|record| query.matches(record));
            records
        };
        let (before, mut body) = (matching(self), query.body(is_newest, 5));
        let first = self.env.http.post(SEARCH, body.to_string()).ok();
        let (partition, offset) = self.trim();
        if first["cursor"].is_null() {
            return;
        }
        body["cursor"] = first["cursor"].clone();
        let is_new = |record: &Value| !first["records"].as_array().unwrap().contains(record);
        let (mut found, left) =
            (self.env.search_all(body.clone()), Vec::from_iter(matching(self).into_iter().filter(is_new)));
        if is_newest {
            found.reverse();
        } else if before.into_iter().filter(is_new).count() > left.len() {
            let removed = self.env.http.post(SEARCH, body.to_string()).ok()["removed"].take();
            assert_eq!(removed, json!([{"partition": partition, "start_offset": offset, "start_timestamp": null}]));
        }
        assert_same(&by_partition(found), &left, &format!("after a trim, newest {is_newest}, {query:?}"));
    }
}

impl Query {
    fn matches(&self, record: &Value) -> bool {
        let has = |text: &str| ["key", "value"].iter().any(|field| record[field].as_str().unwrap().contains(text));
        self.key.as_deref().is_none_or(|key| record["key"] == key) && self.text.as_deref().is_none_or(has)
    }

    fn flags(&self, is_newest: bool) -> String {
        let time =
            self.time_ms.map(|time_ms| format!("--{}={} ", if is_newest { "until" } else { "from" }, iso(time_ms)));
        time.into_iter().chain(self.partition.map(|partition| format!("-p {partition}"))).collect()
    }

    fn body(&self, is_newest: bool, limit: usize) -> Value {
        let (Self { partition, key, text, .. }, order) = (self, if is_newest { "newest" } else { "oldest" });
        let from = self.time_ms.map(iso);
        json!({"order": order, "from": from, "partition": partition, "key": key, "text": text, "limit": limit})
    }

    fn parameters(&self) -> String {
        let parameters = [
            ("from", Some(self.time_ms.map_or("start".into(), iso))),
            ("partition", self.partition.map(|partition| partition.to_string())),
            ("key", self.key.clone()),
            ("text", self.text.clone()),
        ];
        parameters.into_iter().filter_map(|(name, value)| Some(format!("&{name}={}", value?))).collect()
    }
}

#[test]
fn search_and_tail_find_what_consume_finds_for_any_timestamps() {
    let seeds = std::env::var("SILTLOG_SEEDS").unwrap_or("0..6".into());
    let (first, end) = seeds.split_once("..").expect("SILTLOG_SEEDS reads like 100..900");
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        println!("SILTLOG_SEEDS={seed}..{} replays what follows", seed + 1);
        let mut history = History::new(seed);
        history.write(NOON_MS, false);
        history.check_queries();
        if seed % 2 == 0 {
            history.compact();
        } else {
            history.env.run("compact --gc-grace 0s");
        }
        history.write(NOON_MS + 10_000, true);
        history.check_trim_between_pages();
        history.check_queries();
    }
}

#[test]
fn a_time_misses_no_record_when_two_clocks_are_five_seconds_apart() {
    let env = TestEnv::without_compactor(3);
    let record = |n: i64| json!({"partition": n % 3, "timestamp": NOON_MS + n * 100 - n % 2 * 5000}).to_string();
    for first in (0..1485).step_by(99) {
        env.http.post(RECORDS, String::from_iter((first..first + 99).map(record))).ok();
    }
    assert_eq!(env.count_around(NOON_MS + 70_000), (725, 760));
}

#[test]
fn a_time_misses_no_record_of_a_backfill_that_came_after_newer_ones() {
    let env = TestEnv::without_compactor(2);
    for numbers in [2000..3000, 0..2000, 3000..3100] {
        env.http.post(RECORDS, numbered(numbers, 2)).ok();
    }
    for _ in ["fresh", "sealed"] {
        assert_eq!(env.count_around(MIDNIGHT_MS + 2_500_000), (2500, 600));
        env.run("compact --gc-grace 0s");
    }
}

#[test]
fn a_search_that_starts_inside_an_open_transaction_returns_nothing_earlier_after_the_commit() {
    let env = TestEnv::without_compactor(2);
    let mut wire = Wire::connect(env.node.address());
    let mut producer = TxnProducer::start(&mut wire, "x", Protocol::Kip890);
    ["k=0", "k=1", "k=2"].into_iter().for_each(|record| producer.send(&mut wire, "t", record));
    env.http.post(RECORDS, r#"{"partition": 1}"#.repeat(4)).ok();
    let first = env.http.post(SEARCH, r#"{"order": "oldest", "from": 2, "limit": 1}"#).ok();
    assert_eq!(producer.end(&mut wire, true), 0);
    let rest = env.search_all(json!({"order": "oldest", "cursor": first["cursor"]}));
    assert_eq!(Vec::from_iter(rest.iter().map(position)), [(0, 2), (1, 3)]);
}

#[test]
fn a_starting_position_that_has_been_removed_is_reported() {
    let env = TestEnv::without_compactor(2);
    env.http.post(RECORDS, numbered(0..20, 2)).ok();
    let search = |body: Value| env.http.post(SEARCH, body.to_string()).ok();
    let oldest = search(json!({"order": "oldest", "limit": 2}))["cursor"].take();
    let newest = search(json!({"limit": 14}))["cursor"].take();
    env.run("topic trim t --partition 1 --before 4 --yes");

    let removed = |time: Value| json!([{"partition": 1, "start_offset": 4, "start_timestamp": time}]);
    let (early, late) = (iso(MIDNIGHT_MS + 3000), iso(MIDNIGHT_MS + 9000));
    for (from, expected) in [
        (json!(3), removed(Value::Null)),
        (json!(early), removed(json!(MIDNIGHT_MS + 9000))),
        (json!(4), json!([])),
        (json!(late), json!([])),
        (json!("start"), json!([])),
    ] {
        for order in ["oldest", "newest"] {
            assert_eq!(search(json!({"order": order, "from": from}))["removed"], expected, "{order} from {from}");
        }
        let from = from.to_string().replace('"', "");
        let event = env.http.events(&format!("{TAIL}?from={from}&wait=0s")).find(|event| event.name.is_some());
        let reported = event.filter(|event| event.name.as_deref() == Some("removed")).and_then(|event| event.data);
        assert_eq!(reported.as_deref().map_or(json!([]), parse), expected, "a tail from {from}");
        let warned = env.siltlog.run(&["consume", "t", "--from", &from]).stderr;
        assert_eq!(warned.contains("partition 1 now starts at offset 4"), expected != json!([]), "{from}: {warned}");
    }
    let page = search(json!({"order": "oldest", "cursor": oldest, "limit": 5}));
    assert_eq!((numbers_in(&page), &page["removed"]), (vec![2, 4, 6, 8, 9], &removed(Value::Null)));
    let page = search(json!({"cursor": newest}));
    assert_eq!((numbers_in(&page), &page["removed"]), (vec![4, 2, 0], &removed(Value::Null)));
}

#[test]
fn a_value_copied_from_the_console_finds_its_record() {
    let env = TestEnv::without_compactor(1);
    env.http.post(RECORDS, numbered(0..1490, 1)).ok();
    env.http.post(RECORDS, r#"[{"value": {"name": "M\u00fcller"}}, {"key_base64": "/wBB"}, {"key": "A"}]"#).ok();
    let offsets = |mut body: Value| {
        (body["order"], body["limit"]) = ("oldest".into(), 2.into());
        column(&env.http.post(SEARCH, body.to_string()).ok()["records"], "offset")
    };
    let tailed = |query: &str| column(&env.tail_all(&format!("&{query}"), 100).into(), "offset");
    assert!(env.run("consume t --from 1,490 -n 1").contains(r"M\u00fcller"));
    assert_eq!(offsets(json!({"text": "Müller"})), [1490]);
    assert_eq!(tailed("from=start&text=M%C3%BCller"), [1490]);
    assert_eq!(offsets(json!({"key": "ff 00 41", "hex": true})), [1491]);
    assert_eq!(offsets(json!({"text": "00 41", "hex": true})), [1491]);
    assert_eq!(tailed("from=start&key=ff+00+41&hex=true"), [1491]);
    assert_eq!(offsets(json!({"key": "41", "hex": true})), [0; 0]);
    for from in ["1,485", "2026-01-01 00:24:45.000", "2026-01-01 00:24:45 UTC"] {
        assert_eq!(offsets(json!({"from": from})), [1485, 1486], "{from}");
        assert_eq!(tailed(&format!("from={}", from.replace(' ', "+")))[0], 1485, "{from}");
    }
    assert_eq!(env.run("consume t --last 1,485 -n 1,000").lines().last(), Some("1007"));
}

#[test]
fn batches_that_decompress_to_more_than_the_memory_are_read_whole_by_many_at_once() {
    let env = TestEnv::on(siltlog_rig::Store::directory(), 2, &["--roles", "writer,reader", "--memory", "16MiB"]);
    let mut wire = Wire::connect(env.node.address());
    // The large record is more than the reader's whole budget can cover, and the zeros grow sixfold as JSON.
    let (large, zeros, small) = (vec![b'x'; 9 << 20], vec![0; 300_000], vec![b'y'; 200_000]);
    let values = [&small, &zeros, &large, &zeros].into_iter().chain([&small; 22]).map(|value| &value[..]);
    let batch = wire::batch_of(&Vec::from_iter((NOON_MS..).zip(values)), Codec::Zstd, None);
    let stored = wire.call(&wire::produce("t", &[(0, batch), (1, wire::batch("1"))]), wire::PRODUCE);
    assert!(stored.responses[0].partition_responses.iter().all(|partition| partition.error_code == 0));
    let all = env.consume("t");
    assert_eq!((all.len(), number_in(&all[26])), (27, 1));
    let fetch_all = || {
        let mut found = Vec::new();
        while found.len() < 26 {
            let page = env.http.get(&format!("/v1/topics/t/partitions/0/records?from={}", found.len())).ok();
            found.extend(page["records"].as_array().unwrap().clone());
        }
        found
    };
    let search = |order: &str| env.search_all(json!({"order": order}));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_same(&by_partition(search("oldest")), &all, "oldest first"));
        scope.spawn(|| assert_same(&by_partition(search("newest").into_iter().rev().collect()), &all, "newest first"));
        scope.spawn(|| assert_same(&env.tail_all("&from=start", 100), &all, "a tail"));
        assert_same(&fetch_all(), &all[..26], "a fetch");
    });
}

#[test]
fn a_request_that_names_a_deleted_topics_id_does_not_create_a_new_topic() {
    let env = TestEnv::without_compactor(1);
    let id = env.http.get("/v1/topics/t").ok()["id"].take();
    let path = format!("{RECORDS}?topic_id={}", id.as_str().unwrap());
    env.http.post(&path, "{}").ok();
    env.run("topic delete t --yes");
    env.http.post(&path, "{}").assert_problem(404, "t");
    env.siltlog.create_topic("t", 1);
    env.http.post(&path, "{}").assert_problem(404, "does not have the id");
    assert_eq!(env.end_offsets(), [0]);
}

//! Records as the client programs read and print them (see `tests/clients/README.md`), and assertions about a log of
//! them.

use std::collections::HashMap;
use std::fs;

use crate::Process;
use crate::tools::{flights_json, installed, python};

const NULL: &str = "NULL";

/// A record made of text with no tab or line break.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub timestamp_ms: i64,
    pub key: Option<String>,
    /// The headers in order, written as `a=1,a=2,b=NULL`.
    pub headers: String,
    pub value: Option<String>,
}

/// Where a record is stored in its topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub partition: i32,
    pub offset: i64,
}

impl Record {
    /// Returns `count` compressible records over 16 keys, whose values begin `LABEL-0`, `LABEL-1` and so on.
    pub fn series(label: &str, count: usize) -> Vec<Self> {
        let record = |index: usize| Self {
            timestamp_ms: 1_767_225_600_000 + index as i64,
            key: Some(format!("{label}-key-{}", index % 16)),
            headers: format!("series={label}"),
            value: Some(format!("{label}-{index} {}", "silt ".repeat(20))),
        };
        (0..count).map(record).collect()
    }

    pub(crate) fn parse(line: &str) -> Self {
        let [timestamp, key, headers, value] = fields(line);
        let nullable = |field: &str| (field != NULL).then(|| field.to_owned());
        let timestamp_ms = timestamp.parse().expect("a timestamp");
        Self { timestamp_ms, key: nullable(key), headers: headers.to_owned(), value: nullable(value) }
    }

    pub(crate) fn line(&self) -> String {
        let (key, value) = (self.key.as_deref().unwrap_or(NULL), self.value.as_deref().unwrap_or(NULL));
        format!("{}\t{key}\t{}\t{value}\n", self.timestamp_ms, self.headers)
    }
}

impl Position {
    pub(crate) fn parse(partition: &str, offset: &str) -> Self {
        Self { partition: partition.parse().expect("a partition"), offset: offset.parse().expect("an offset") }
    }
}

/// Splits at the first `N - 1` tabs.
pub(crate) fn fields<const N: usize>(line: &str) -> [&str; N] {
    let mut fields = line.splitn(N, '\t');
    std::array::from_fn(|_| fields.next().unwrap_or_else(|| panic!("expected {N} fields in {line:?}")))
}

/// The flights, keyed by aircraft and timed by departure, with repeated, null and empty headers.
pub fn flights() -> Vec<Record> {
    fs::read_to_string(installed("flights.records")).expect("read the flights").lines().map(Record::parse).collect()
}

/// The last line of each `tailnum` in [`flights_json`], verbatim and in file order, as DuckDB finds them. Needs
/// [`Tool::Python`](crate::Tool::Python) too.
pub fn last_flights() -> Vec<String> {
    Process::run(python("last_flights.py").arg(flights_json()), []).success().lines().map(str::to_owned).collect()
}

/// Asserts that a consumer `read` exactly the `acknowledged` records, each at its position, in order and without gaps.
#[track_caller]
pub fn assert_each_stored_once(acknowledged: &[(Position, Record)], read: &[(Position, Record)]) {
    let mut expected: Vec<_> = acknowledged.iter().collect();
    expected.sort_by_key(|(position, _)| *position);
    // The sort is stable, so each partition keeps the order in which it was read.
    let mut found: Vec<_> = read.iter().collect();
    found.sort_by_key(|(position, _)| position.partition);

    let counts = format!("{} records were read (left) and {} acknowledged (right)", found.len(), expected.len());
    for index in 0..found.len().max(expected.len()) {
        assert_eq!(found.get(index), expected.get(index), "{counts}");
    }
    for partition in found.chunk_by(|a, b| a.0.partition == b.0.partition) {
        for (offset, (position, _)) in (0..).zip(partition) {
            assert_eq!(position.offset, offset, "a gap in partition {}", position.partition);
        }
    }
}

/// Asserts that each key's records, given in the order they were sent, lie in that order in one partition.
#[track_caller]
pub fn assert_keys_kept_order(acknowledged: &[(Position, Record)]) {
    let mut latest = HashMap::new();
    for (position, record) in acknowledged {
        if let Some(key) = &record.key
            && let Some(before) = latest.insert(key, position)
        {
            let in_order = before.partition == position.partition && before.offset < position.offset;
            assert!(in_order, "key {key} was stored at {before:?}, and then at {position:?}");
        }
    }
}

//! Any record can be rebuilt from its exported Parquet row, by a program that knows only the rules in the manual.

use base64::prelude::*;
use rand::prelude::*;
use serde_json::{Value, json};
use siltlog_rig::{Siltlog, Store, Tool, heavy_test_lock, skipped_without};

use crate::BINARY;
use crate::export::assert_export_matches_topic;

/// Field names, with their JSON escapes.
const NAMES: &[&str] = &[
    "a",
    "b",
    "id",
    "ID",
    "price",
    "at",
    "day",
    "tags",
    "items",
    "blob",
    "date",
    "date_",
    "_offset",
    "_rest",
    "",
    "a.b",
    "two words",
    "é",
    r"\u00e9",
    r#"\"q\""#,
    r"back\\slash",
    r"\n",
    "__filename",
    "element",
    "list",
];
const NUMBERS: &[&str] = &[
    "0",
    "-0",
    "-0.0",
    "1.0",
    "1e2",
    "1.10",
    "0.1",
    "0.10000000000000001",
    "0.30000000000000004",
    "2147483648",
    "9007199254740993",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "1e308",
    "1e309",
    "5e-324",
    "1e-400",
    "1E+99999",
    "0.123456789012345678901",
    "99999999999999999999999999999999999999",
    "100000000000000000000000",
    "123456789012345678901234567890123456789012",
    "1767225600000",
];
const STRINGS: &[&str] = &[
    "",
    "plain",
    "12.50",
    "null",
    r"tab\there",
    r"\u0000",
    r"\ud83d\ude00",
    "日本",
    r"\/",
    "2026-02-28",
    "2026-02-30",
    "2026-01-01T00:00:00Z",
    "2026-01-01T00:00:00.000Z",
    "2026-01-01T01:00:00.123456+01:00",
    "0000-01-01T00:00:00Z",
];
const NOT_OBJECTS: &[&[u8]] = &[
    b"",
    b" ",
    b"text",
    b"\xff\x00",
    b"{\"a\":\"\xff\"}",
    b"{\"a\":1",
    b"{\"a\":1} {}",
    b"{\"a\":NaN}",
    b"{'a':1}",
    br#"{"a":"\ud800"}"#,
    b"\xef\xbb\xbf{}",
    b"null",
    b" [1, {\"a\":2}] ",
    b"12",
    b"\"s\"",
];
const TIMESTAMPS_MS: &[i64] = &[-1, 0, 86_399_999, 253_402_300_800_000, i64::MAX];
const PINS: &str = r#"{"price":"decimal(12,2)","at":"timestamp","day":"date","blob":"json","b":"double",
    "items":[{"id":"int32","at":"epoch_ms"}],"ID":"epoch_ns","tags":["timestamp_ns"]}"#;

/// The type that a field's generated values usually have.
enum UsualType {
    Boolean,
    Integer,
    Fraction,
    OddNumber,
    Text,
    List(Box<UsualType>),
    Object(Vec<(&'static str, UsualType)>),
}

impl UsualType {
    fn new(rng: &mut StdRng, depth: u32) -> Self {
        match rng.random_range(0..if depth < 4 { 8 } else { 5 }) {
            0 => Self::Boolean,
            1 => Self::Integer,
            2 => Self::Fraction,
            3 => Self::OddNumber,
            4 => Self::Text,
            5 | 6 => Self::List(Self::new(rng, depth + 1).into()),
            _ => Self::object(rng, 5, depth + 1),
        }
    }

    fn object(rng: &mut StdRng, max_fields: usize, depth: u32) -> Self {
        let count = rng.random_range(max_fields / 2..=max_fields);
        let names: Vec<_> = NAMES.choose_multiple(rng, count).collect();
        Self::Object(names.into_iter().map(|name| (*name, Self::new(rng, depth))).collect())
    }

    /// Generates a JSON value. `drift` is the chance that any part of it departs from its usual type.
    fn generate(&self, rng: &mut StdRng, drift: f64) -> String {
        if rng.random_bool(drift) {
            let levels = *[3, 15, 16, 17, 40, 140].choose(rng).unwrap();
            return match rng.random_range(0..8) {
                0..3 => "null".into(),
                3 => format!("{}1{}", "[".repeat(levels), "]".repeat(levels)),
                _ => Self::new(rng, 2).generate(rng, drift),
            };
        }
        match self {
            Self::Boolean => rng.random::<bool>().to_string(),
            Self::Integer => (rng.random::<i64>() >> rng.random_range(0..64)).to_string(),
            Self::Fraction if rng.random() => format!("{:.2}", rng.random_range(-100.0..100.0)),
            Self::Fraction => format!("{:e}", rng.random::<f64>() * 10f64.powi(rng.random_range(-30..30))),
            Self::OddNumber => NUMBERS.choose(rng).unwrap().to_string(),
            Self::Text => format!("\"{}\"", STRINGS.choose(rng).unwrap()),
            Self::List(usual_type) => {
                format!(
                    "[{}]",
                    Vec::from_iter((0..rng.random_range(0..4)).map(|_| usual_type.generate(rng, drift))).join(", ")
                )
            }
            Self::Object(fields) => {
                let mut fields = Vec::from_iter(fields.iter().filter(|_| rng.random_bool(0.8)));
                if rng.random_bool(drift) {
                    fields.extend(fields.first().copied().filter(|_| rng.random()));
                    fields.shuffle(rng);
                }
                let members =
                    fields.iter().map(|(name, usual_type)| format!("\"{name}\" :{}", usual_type.generate(rng, drift)));
                format!("{{\n{}}}", Vec::from_iter(members).join(","))
            }
        }
    }
}

fn record(rng: &mut StdRng, usual_type: &UsualType) -> String {
    let drift = *[0.0, 0.02, 0.3].choose(rng).unwrap();
    let value = match rng.random_range(0..20) {
        0 => None,
        1 | 2 => Some(NOT_OBJECTS.choose(rng).unwrap().to_vec()),
        _ => Some(usual_type.generate(rng, drift).into_bytes()),
    };
    let bytes = |rng: &mut StdRng| BASE64_STANDARD.encode(NOT_OBJECTS[..4].choose(rng).unwrap());
    let nullable = |rng: &mut StdRng| rng.random_bool(0.7).then(|| bytes(rng));
    let header = |_| json!({"key_base64": bytes(rng), "value_base64": nullable(rng)});
    let mut headers: Vec<Value> = (0..4).map(header).collect();
    headers.truncate(rng.random_range(0..5));
    let usual_ms = 1_767_225_600_000 + rng.random_range(-100_000_000..100_000_000);
    let record = json!({
        "timestamp": if rng.random_bool(0.03) { *TIMESTAMPS_MS.choose(rng).unwrap() } else { usual_ms },
        "key_base64": nullable(rng),
        "value_base64": value.map(|value| BASE64_STANDARD.encode(value)),
        "headers": headers,
    });
    format!("{record}\n")
}

#[test]
fn any_record_is_rebuilt_from_its_row_however_the_values_drift_between_runs() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let seeds = std::env::var("SILTLOG_SEEDS").unwrap_or("0..12".into());
    let (first, end) = seeds.split_once("..").expect("SILTLOG_SEEDS reads like 100..900");
    let mut typed_count = 0;
    for seed in first.parse::<u64>().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        let (store, mut rng) = (Store::directory(), StdRng::seed_from_u64(seed));
        let (siltlog, pins) = (Siltlog::new(BINARY, &store), store.scratch_file("pins.json", PINS));
        let any_time = format!("message.timestamp.after.max.ms={}", i64::MAX);
        siltlog.run(&["topic", "create", "t", "-p", "2", "-c", &any_time]).success();
        let flag_sets: [&[&str]; 5] =
            [&[], &["--values", "json"], &["--add-columns"], &["--keep-columns"], &["--values", "raw"]];
        let flags = flag_sets[seed as usize % flag_sets.len()];
        // Few of the random records will fit the pinned types, so only this first export is given `--schema`. The
        // destination remembers the types.
        let has_pins = seed % 2 == 0 && !flags.contains(&"raw");
        if has_pins {
            siltlog.run_with_input(&["produce", "t"], "{}").success();
            siltlog.run(&[&["export", "t", "--to", "out", "--schema", &pins], flags].concat()).success();
        }
        for _ in 0..3 {
            let max_fields = rng.random_range(2..=NAMES.len());
            let usual_types = [(); 2].map(|()| UsualType::object(&mut rng, max_fields, 0));
            let records =
                String::from_iter((0..400).map(|at| record(&mut rng, &usual_types[usize::from(at % 4 == 0)])));
            siltlog.run_with_input(&["produce", "t", "--format", "json"], records).success();
            siltlog.run(&[&["export", "t", "--to", "out"], flags].concat()).success();
        }
        let by_name: &[&str] = if flags.contains(&"--add-columns") { &["by-name"] } else { &[] };
        let [count, typed] = assert_export_matches_topic(&store, "t", store.scratch().join("out"), by_name);
        assert_eq!(count, 1200 + usize::from(has_pins));
        typed_count += typed;
    }
    assert!(typed_count > 100, "only {typed_count} rows were wholly in typed columns");
}

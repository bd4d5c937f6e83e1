//! Every store under `tests/fixtures/format-*/` was written by some version of Siltlog. This version must read all of
//! it, and be able to go on writing to it.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use siltlog_rig::{Siltlog, Store, repository, wait_until};

use crate::BINARY;

/// The commands whose output is recorded for a new fixture.
const COMMANDS: [&str; 16] = [
    "topic list --json",
    "topic list --deleted --json",
    "consume orders --format json -p 0",
    "consume orders --format json -p 1",
    "consume orders --format json -p 0 --from 2026-01-01T00:00:00.020Z -n 1",
    "consume orders --format json -p 0 --key k",
    "consume accounts --format json",
    "group describe billing --json",
    "group describe audit --json",
    "transaction list --json",
    "user list --json",
    "acl list --json",
    "schema list --deleted --json",
    "schema list accounts-value --deleted --json",
    "schema get orders-value --json",
    "schema get imported --json",
];
/// These fields are not compared. Most depend on the current time, and `places` has advice that may be reworded.
const UNSTABLE_FIELDS: [&str; 5] = ["lag_seconds", "margin_seconds", "commit_rate", "open_seconds", "places"];

fn stores() -> Vec<PathBuf> {
    let folders =
        |path: PathBuf| path.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let has_stores = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().starts_with("format-");
    Vec::from_iter(folders(repository("tests/fixtures").into()).filter(has_stores).flat_map(folders))
}

fn copy(from: &Path) -> (Store, Siltlog) {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.run_script(&format!("cp -R '{}'/. \"$SILTLOG_STORE\"", from.display())).success();
    (store, siltlog)
}

fn run_json(siltlog: &Siltlog, command: &str) -> Value {
    let printed = siltlog.run(&Vec::from_iter(command.split(' '))).success();
    serde_json::Deserializer::from_str(&printed).into_iter::<Value>().map(Result::unwrap).collect()
}

/// Takes the partitions with no committed offset out of `lag`. The fixtures' outputs were recorded before `lag` counted
/// those, a change that the changelog announces.
fn without_uncommitted_lag(mut output: Value) -> Value {
    for group in output.as_array_mut().unwrap().iter_mut().filter(|group| group["lag"].is_u64()) {
        let partitions = group["partitions"].as_array_mut().unwrap().iter_mut();
        let lags = partitions
            .filter(|partition| partition["committed"].is_null())
            .filter_map(|partition| partition["lag"].take().as_u64());
        let uncommitted: u64 = lags.sum();
        group["lag"] = (group["lag"].as_u64().unwrap() - uncommitted).into();
    }
    output
}

/// Whether `output` has everything that `recorded` has. A later version may add fields, but may not drop or change any.
fn includes(output: &Value, recorded: &Value) -> bool {
    match (output, recorded) {
        (Value::Object(output), Value::Object(recorded)) => recorded.iter().all(|(name, value)| {
            UNSTABLE_FIELDS.contains(&&**name) || output.get(name).is_some_and(|output| includes(output, value))
        }),
        (Value::Array(output), Value::Array(recorded)) => {
            output.len() == recorded.len() && output.iter().zip(recorded).all(|(item, other)| includes(item, other))
        }
        _ => output == recorded,
    }
}

/// Reads a fixture's recorded outputs. With `SILTLOG_NEW_FIXTURE` set, it first records them if there are none.
fn recorded_outputs(fixture: &Path, siltlog: &Siltlog) -> Map<String, Value> {
    static RECORDING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (path, _alone) = (fixture.with_extension("json"), RECORDING.lock());
    if !path.exists() && std::env::var_os("SILTLOG_NEW_FIXTURE").is_some() {
        let entries = COMMANDS.map(|command| {
            let output = without_uncommitted_lag(run_json(siltlog, command));
            let lines = Vec::from_iter(output.as_array().unwrap().iter().map(Value::to_string));
            format!("\"{command}\": [\n  {}\n]", lines.join(",\n  "))
        });
        std::fs::write(&path, format!("{{\n{}\n}}\n", entries.join(",\n"))).unwrap();
    }
    serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap()
}

#[test]
fn every_fixture_verifies_and_gives_its_recorded_outputs() {
    assert!(stores().len() >= 2);
    for fixture in stores() {
        let (store, siltlog) = copy(&fixture);
        siltlog.run(&["verify", "--deep"]).success();
        let outputs = recorded_outputs(&fixture, &siltlog);
        for (command, recorded) in &outputs {
            let output = without_uncommitted_lag(run_json(&siltlog, command));
            assert!(includes(&output, recorded), "{fixture:?}: {command}\n{output}\nwas\n{recorded}");
        }
        for key in store.list("manifest").iter().filter(|key| !key.starts_with("manifest/inbox/")) {
            siltlog.run(&["inspect", key]).success();
        }

        // The transaction that was left open has timed out, and the first compactor aborts it.
        siltlog.run_with_input(&["produce", "orders", "-p", "2"], "new").success();
        siltlog.run_script("siltlog compact --gc-grace 0s; siltlog verify --deep").success();
        for (command, recorded) in outputs.iter().filter(|(command, _)| command.starts_with("consume ")) {
            assert!(includes(&run_json(&siltlog, command), recorded), "{fixture:?}, compacted: {command}");
        }
        assert_eq!(siltlog.run(&["consume", "orders", "-p", "2"]).success(), "new\n");
        assert_eq!([store.list("uploads"), store.list("manifest/inbox")].concat(), [""; 0]);
    }
}

#[test]
fn every_fixture_is_restored_from_its_backup_at_its_own_format_level() {
    for fixture in stores() {
        let (store, original) = copy(&fixture);
        // They are read first, because a backup is listed in the store, and would be recorded with them.
        let outputs = recorded_outputs(&fixture, &original);
        original.run_script("siltlog backup --to backup; siltlog restore --from backup --store restored").success();
        let restored = original.clone().with_env("SILTLOG_STORE", store.sibling("restored").url());
        let level = |siltlog| run_json(siltlog, "inspect")[0]["format_level"].as_u64().unwrap();
        assert_eq!(level(&restored), level(&original));
        for (command, mut recorded) in outputs {
            let mut output = without_uncommitted_lag(run_json(&restored, &command));
            // A restored group has no members, and so only its offsets are compared.
            for group in [&mut output, &mut recorded].into_iter().filter(|_| command.starts_with("group ")) {
                let offsets = group[0]["partitions"].as_array().unwrap().iter().map(|entry| entry["committed"].clone());
                *group = offsets.filter(|offset| !offset.is_null()).collect();
            }
            // The backup has finished the pending erasures, which changes their topics' sizes and counts.
            let topics = recorded[0].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut);
            for topic in topics.filter(|topic| topic.contains_key("erasures")) {
                topic.retain(|name, _| !["stored_bytes", "partitions"].contains(&name.as_str()));
            }
            assert!(includes(&output, &recorded), "{fixture:?}: {command}\n{output}\nwas\n{recorded}");
        }
        restored.run_script("siltlog verify --deep; siltlog compact --gc-grace 0s; siltlog verify --deep").success();
        assert_eq!(run_json(&restored, "transaction list --json")[0].to_string().matches("Ongoing").count(), 0);
        assert_eq!(level(&restored), level(&original));
    }
}

/// The copy lies elsewhere than the store that the tables were written in, so their next sync also relocates them.
#[test]
fn the_tables_of_a_fixture_keep_their_rows_and_go_on() {
    let (_store, siltlog) = copy(Path::new(&repository("tests/fixtures/format-2/collected")));
    let count = |topic: &str| run_json(&siltlog, &format!("consume {topic} --format json")).as_array().unwrap().len();
    siltlog.run_script("printf 'a:new\\nc:new\\n' | siltlog produce accounts -K : && siltlog table sync").success();
    for (name, rows) in [("orders", count("orders")), ("accounts", 3)] {
        let table = &run_json(&siltlog, &format!("table describe {name} --json"))[0];
        assert!(table["rows"] == rows && table["lag"] == 0 && table["problem"].is_null(), "{table}");
    }
}

/// A schema is recognised by a hash of its canonical text, so a change to that text would give it a second id.
#[test]
fn the_schemas_of_a_fixture_are_recognised_when_they_are_registered_again() {
    let (_store, siltlog) = copy(Path::new(&repository("tests/fixtures/format-2/collected")));
    for subject in ["accounts-value", "imported", "money", "orders-key", "orders-value"] {
        let flags = if subject == "orders-value" { "--reference money.proto=money:1" } else { "" };
        let script = format!("siltlog schema get {subject} | siltlog schema add {subject} - --json {flags}");
        let registration: Value = serde_json::from_str(&siltlog.run_script(&script).success()).unwrap();
        assert_eq!(registration["created"], false, "{subject}");
    }
}

#[test]
fn a_node_accepts_each_fixtures_passwords_and_commits_what_waits_in_its_inbox() {
    for fixture in stores() {
        let (store, siltlog) = copy(&fixture);
        let has_inbox_object = !store.list("manifest/inbox").is_empty();
        let node = siltlog.serve(&["--roles", "writer", "--auth"]);
        // root:password
        let http = node.http().with_header("authorization", "Basic cm9vdDpwYXNzd29yZA==");
        wait_until("the inbox object has been committed", || {
            http.post("/v1/topics/orders/records", "{}").ok();
            !has_inbox_object || http.get("/v1/topics/posted").status == 200
        });
    }
}

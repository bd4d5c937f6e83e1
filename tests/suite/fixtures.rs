//! Every store under `tests/fixtures/format-*/` was written by some version, and this one must open it whole and go on with it.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use siltlog_rig::{Siltlog, Store, repository, wait_until};

use crate::BINARY;

/// Asked of a new fixture, which has no answers yet.
const QUESTIONS: [&str; 11] = [
    "topic list --json",
    "topic list --deleted --json",
    "consume orders --format json -p 0",
    "consume orders --format json -p 1",
    "consume orders --format json -p 0 --from 2026-01-01T00:00:00.020Z -n 1",
    "consume accounts --format json",
    "group describe billing --json",
    "group describe audit --json",
    "transaction list --json",
    "user list --json",
    "acl list --json",
];
/// These follow the clock.
const PASSING: [&str; 4] = ["lag_seconds", "margin_seconds", "commit_rate", "open_seconds"];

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

fn ask(siltlog: &Siltlog, question: &str) -> Value {
    let printed = siltlog.run(&Vec::from_iter(question.split(' '))).success();
    serde_json::Deserializer::from_str(&printed).into_iter::<Value>().map(Result::unwrap).collect()
}

/// The fixtures' answers are from before `lag` counted partitions with no commit, which the changelog announces.
fn without_uncommitted_lag(mut answer: Value) -> Value {
    for group in answer.as_array_mut().unwrap().iter_mut().filter(|one| one["lag"].is_u64()) {
        let partitions = group["partitions"].as_array_mut().unwrap().iter_mut();
        let lags = partitions.filter(|one| one["committed"].is_null()).filter_map(|one| one["lag"].take().as_u64());
        let uncommitted: u64 = lags.sum();
        group["lag"] = (group["lag"].as_u64().unwrap() - uncommitted).into();
    }
    answer
}

/// A later version may say more, and must say all that was said.
fn includes(answer: &Value, recorded: &Value) -> bool {
    match (answer, recorded) {
        (Value::Object(answer), Value::Object(recorded)) => recorded.iter().all(|(name, value)| {
            PASSING.contains(&&**name) || answer.get(name).is_some_and(|answer| includes(answer, value))
        }),
        (Value::Array(answer), Value::Array(recorded)) => {
            answer.len() == recorded.len() && answer.iter().zip(recorded).all(|(one, other)| includes(one, other))
        }
        _ => answer == recorded,
    }
}

fn answers(fixture: &Path, siltlog: &Siltlog) -> Map<String, Value> {
    let path = fixture.with_extension("json");
    if !path.exists() && std::env::var_os("SILTLOG_NEW_FIXTURE").is_some() {
        let entries = QUESTIONS.map(|question| {
            let answer = without_uncommitted_lag(ask(siltlog, question));
            let lines = Vec::from_iter(answer.as_array().unwrap().iter().map(Value::to_string));
            format!("\"{question}\": [\n  {}\n]", lines.join(",\n  "))
        });
        std::fs::write(&path, format!("{{\n{}\n}}\n", entries.join(",\n"))).unwrap();
    }
    serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap()
}

#[test]
fn each_opens_whole_and_gives_the_answers_that_it_gave() {
    assert!(stores().len() >= 2);
    for fixture in stores() {
        let (store, siltlog) = copy(&fixture);
        siltlog.run(&["verify", "--deep"]).success();
        let answers = answers(&fixture, &siltlog);
        for (question, recorded) in &answers {
            let answer = without_uncommitted_lag(ask(&siltlog, question));
            assert!(includes(&answer, recorded), "{fixture:?}: {question}\n{answer}\nwas\n{recorded}");
        }
        for key in store.list("manifest").iter().filter(|key| !key.starts_with("manifest/inbox/")) {
            siltlog.run(&["inspect", key]).success();
        }

        // The transaction that was left open is overdue, and the first compactor aborts it.
        siltlog.run_with_input(&["produce", "orders", "-p", "2"], "new").success();
        siltlog.run_script("siltlog compact --gc-grace 0s; siltlog verify --deep").success();
        for (question, recorded) in answers.iter().filter(|(question, _)| question.starts_with("consume ")) {
            assert!(includes(&ask(&siltlog, question), recorded), "{fixture:?}, compacted: {question}");
        }
        assert_eq!(siltlog.run(&["consume", "orders", "-p", "2"]).success(), "new\n");
        assert_eq!([store.list("uploads"), store.list("manifest/inbox")].concat(), [""; 0]);
    }
}

#[test]
fn a_server_knows_their_passwords_and_takes_what_waits_in_their_inboxes() {
    for fixture in stores() {
        let (store, siltlog) = copy(&fixture);
        let has_letter = !store.list("manifest/inbox").is_empty();
        let node = siltlog.serve(&["--roles", "writer", "--auth"]);
        // root:password
        let http = node.http().with("authorization", "Basic cm9vdDpwYXNzd29yZA==");
        wait_until("the letter has landed", || {
            http.post("/v1/topics/orders/records", "{}").ok();
            !has_letter || http.get("/v1/topics/posted").status == 200
        });
    }
}

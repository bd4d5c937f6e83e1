//! Tests that query engines find every row but the erased ones in a table and in an export.

use serde_json::json;
use siltlog_rig::{Process, Store, Tool, engines, skipped_without};

use super::engines::{LIGHT_ENGINES, Lake};

#[test]
fn engines_read_a_table_and_an_export_from_which_a_key_has_been_erased() {
    if skipped_without(&[Tool::Engines]) {
        return;
    }
    let lake = Lake::new(Store::directory(), "people");
    let person = |number: usize| {
        let id = if number % 50 == 7 { "alice".into() } else { format!("p{}", number % 100) };
        let at = format!("2026-01-0{}T00:00:00Z", 1 + number / 100);
        format!("{}\n", json!({"id": id, "at": at, "n": number, "homes": [{"of": id, "rooms": number % 5}]}))
    };
    let lines = Vec::from_iter((0..210).map(person));
    lake.run(&["table", "create", "people"]);
    lake.run(&["table", "create", "people", "--name", "latest", "--upsert", "--to", "latest"]);
    for part in [&lines[..200], &lines[200..]] {
        let file = lake.store.scratch_file("input.jsonl", part.concat());
        lake.run(&["produce", "people", &file, "--key-field", "id", "--timestamp-field", "at"]);
        lake.run(&["table", "sync"]);
    }
    lake.run(&["export", "people", "--to", "export"]);
    let search = || {
        let folders = ["export", "latest", "store/tables"].map(|folder| lake.store.scratch().join(folder));
        Process::run(engines("erased_rows.py").arg("alice").args(folders), []).success()
    };
    assert!(search().starts_with("210 5 "));

    lake.run(&["topic", "erase", "people", "--key", "alice", "--yes"]);
    lake.siltlog.run(&["table", "sync"]).assert_fails(0, "table people: erased 5 rows");
    let export = lake.siltlog.run(&["export", "people", "--to", "export"]);
    export.assert_fails(0, "removed 5 rows of erased records from 3 earlier files");
    assert_eq!(search(), "205 0 0\n");
    let kept = String::from_iter(lines.into_iter().filter(|line| !line.contains("alice")));
    let check = json!({"source": lake.store.scratch_file("kept.jsonl", kept), "records": 205, "filters": ["id", "n"]});
    let by_key = super::engines::with(&check, &json!({"key": "id"}));
    lake.assert_agree(LIGHT_ENGINES, &[lake.by_catalog("people", &check), lake.by_path("latest", &by_key)]);
}

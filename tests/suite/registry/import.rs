//! Tests `siltlog schema import`, from another Siltlog and from a mock of a foreign registry.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use siltlog_rig::{Process, ProcessOutput, Siltlog, Store};

use super::{TestEnv, commit_count, record, record_schema, referring_to, referring_twice, run_json, with};
use crate::BINARY;

/// A registry that gives fixed answers, only to the login `ann:s3cr@t`. It is busy the first time that it is asked.
struct MockRegistry {
    url: String,
    /// The bodies, by path and query.
    answers: Arc<Mutex<BTreeMap<String, Value>>>,
}

impl MockRegistry {
    fn start() -> Self {
        let (listener, answers) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<BTreeMap<_, _>>>::default());
        let (url, shared) = (format!("http://ann:s3cr%40t@{}/sr/", listener.local_addr().unwrap()), answers.clone());
        std::thread::spawn(move || {
            for (index, socket) in listener.incoming().flatten().enumerate() {
                let answers = shared.clone();
                std::thread::spawn(move || serve(&socket, &answers, index == 0));
            }
        });
        Self { url, answers }
    }

    fn set(&self, path: &str, body: Value) {
        self.answers.lock().unwrap().insert(format!("/sr{path}"), body);
    }

    fn add(&self, subject: &str, version: i32, is_deleted: bool, body: Value) {
        let path = format!("/subjects/{}/versions", subject.replace('/', "%2F"));
        self.set(
            &format!("{path}/{version}?deleted=true"),
            with(body, json!({"subject": subject, "version": version})),
        );
        let lists =
            [("/subjects?deleted=true".to_owned(), json!(subject)), (format!("{path}?deleted=true"), json!(version))];
        for (path, item) in lists.into_iter().chain((!is_deleted).then(|| (path, json!(version)))) {
            let mut answers = self.answers.lock().unwrap();
            answers.entry(format!("/sr{path}")).or_insert(json!([])).as_array_mut().unwrap().push(item);
        }
    }
}

fn serve(mut socket: &TcpStream, answers: &Mutex<BTreeMap<String, Value>>, mut is_busy: bool) -> Option<()> {
    let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
    loop {
        let head = Vec::from_iter(lines.by_ref().take_while(|line| !line.is_empty()));
        let (status, body) = match answers.lock().unwrap().get(head.first()?.split(' ').nth(1)?) {
            _ if std::mem::take(&mut is_busy) => (503, json!({})),
            _ if !head.iter().any(|line| line.ends_with("Basic YW5uOnMzY3JAdA==")) => (401, json!({"message": "who?"})),
            Some(body) => (200, body.clone()),
            None => (404, json!({"error_code": 40401})),
        };
        let body = body.to_string();
        socket
            .write_all(format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .ok()?;
    }
}

fn import(siltlog: &Siltlog, url: &str, flags: &[&str]) -> ProcessOutput {
    siltlog.run(&[&["schema", "import", "--from", url], flags].concat())
}

fn id(id: i32) -> Value {
    json!({"id": id})
}

#[test]
fn another_siltlog_is_copied_exactly_and_can_be_caught_up_with() {
    let (source, target) = (TestEnv::new(), TestEnv::new());
    for (subject, field) in [("gone", "g?"), ("z%2Finner", "x?"), ("z%2Finner", "y?"), ("z%2Finner", "z?")] {
        source.registry.register(subject, record(&[field]));
    }
    source.registry.register("a", referring_to("z/inner", 2));
    source.registry.register("p", json!({"schemaType": "PROTOBUF", "schema": "syntax = \"proto3\"; message M {}"}));
    for path in ["/subjects/gone", "/subjects/gone?permanent=true", "/subjects/z%2Finner/versions/1", "/subjects/p"] {
        source.registry.delete(path);
    }
    for (path, level) in [("", "FULL"), ("/a", "NONE")] {
        source.registry.call(&format!("PUT /config{path}"), json!({"compatibility": level})).ok();
    }
    let everything =
        |env: &TestEnv| ["/schemas?deleted=true", "/config", "/config/a"].map(|path| env.registry.get(path));
    let command = format!("schema import --from {}", source.url());

    let report = json!({"subjects": 3, "versions": 5, "changed_versions": 5, "changed_levels": 2});
    assert_eq!(run_json(&target.siltlog, &format!("{command} --dry-run")), report);
    assert_eq!(target.registry.get("/subjects?deleted=true"), json!([]));
    assert_eq!(run_json(&target.siltlog, &command), report);
    assert_eq!(everything(&target), everything(&source));
    let commits = commit_count(&target.store);
    assert_eq!(run_json(&target.siltlog, &command)["changed_versions"], 0);
    assert_eq!(commit_count(&target.store), commits);

    target.registry.call("PUT /mode", json!({"mode": "READONLY"})).ok();
    source.registry.register("new", record(&["n"]));
    source.registry.delete("/subjects/z%2Finner/versions/3");
    assert_eq!(run_json(&target.siltlog, &command)["changed_versions"], 2);
    assert_eq!(everything(&target), everything(&source));
    source.registry.delete("/config/a");
    assert_eq!([0; 2].map(|_| run_json(&target.siltlog, &command)["changed_levels"].take()), [1, 0]);
    target.registry.refuses("GET /config/a", Value::Null, 40408, "");
    import(&target.siltlog, source.url().trim_end_matches("/registry"), &[]).assert_fails(1, "ends in /registry");
}

#[test]
fn a_foreign_registry_keeps_its_ids_guids_and_text_and_its_clients_find_their_schemas() {
    let (mock, env) = (MockRegistry::start(), TestEnv::new());
    let (spaced, guid) =
        (serde_json::to_string_pretty(&record_schema(&["x"])).unwrap(), "7c9e6679-7425-40de-944b-e07fc1f90ae7");
    mock.add("a-outer", 4, false, with(referring_to("b/inner", 2), id(100_002)));
    mock.add("b/inner", 2, false, json!({"id": 100_007, "guid": guid, "schema": spaced, "metadata": null}));
    mock.add("c", 1, true, json!({"id": 100_007, "guid": guid, "schema": spaced}));
    mock.add("odd", 1, false, json!({"id": 3, "schemaType": "PROTOBUF", "schema": "not a language that we know"}));
    mock.set("/config/c", json!({"compatibilityLevel": "FORWARD", "normalize": false}));

    let refused = import(&env.siltlog, &mock.url.replace("s3cr", "wrong"), &[]);
    refused.assert_fails(1, "401");
    let imported = import(&env.siltlog, &mock.url, &[]);
    imported.assert_fails(0, r#"version 1 of "odd" is kept as it is"#);
    assert!(!refused.stderr.contains("wrong") && !imported.stderr.contains("s3cr"), "{refused:?} {imported:?}");

    let registry = &env.registry;
    assert_eq!(registry.get(&format!("/schemas/guids/{guid}")), json!({"id": 100_007, "guid": guid, "schema": spaced}));
    assert_eq!(registry.get("/subjects"), json!(["a-outer", "b/inner", "odd"]));
    assert_eq!(registry.get("/config/c")["compatibilityLevel"], "FORWARD");
    assert_eq!(registry.get("/schemas/ids/3")["schema"], "not a language that we know");
    assert_eq!(registry.call("POST /subjects/a-outer", referring_to("b/inner", 2)).ok()["version"], 4);
    assert_eq!(
        registry.call("POST /subjects/d/versions", record(&["x"])).ok(),
        json!({"id": 100_007, "version": 1, "guid": guid})
    );
    assert_eq!(registry.register("e", record(&["y"])), 101_008);
}

#[test]
fn a_schema_in_which_one_name_leads_to_two_schemas_is_kept_but_never_used() {
    let (mock, env) = (MockRegistry::start(), TestEnv::new());
    for (subject, version, body, number) in [
        ("inner", 1, record(&["cents", "tax"]), 1),
        ("inner", 2, record(&["tax", "cents"]), 2),
        ("same", 1, record(&["cents", "tax"]), 1),
        ("outer", 1, referring_to("inner", 1), 3),
        ("ambiguous", 1, referring_twice("inner", 2), 4),
        ("plain", 1, referring_twice("same", 1), 5),
    ] {
        mock.set(&format!("/schemas/ids/{number}"), body.clone());
        mock.add(subject, version, false, with(body, id(number)));
    }
    import(&env.siltlog, &mock.url, &[]).assert_fails(0, r#""ambiguous" is kept as it is, but the reference "R""#);

    env.siltlog.create_topic("t", 1);
    env.siltlog
        .run_with_input(
            &["produce", "t", "--format", "lines"],
            b"\0\0\0\0\x04\x02\x04\x06\x08\n\0\0\0\0\x05\x02\x04\x06\x08\n",
        )
        .success();
    for flags in [&[][..], &["--registry", &mock.url]] {
        let printed = env.siltlog.run(&[&["consume", "t", "--decode"], flags].concat()).success();
        assert_eq!(Vec::from_iter(printed.lines().map(|line| line.contains("cents"))), [false, true], "{printed}");
    }
    let value = r#"{"outer": {"inner": {"cents": 1, "tax": 2}}, "inner": {"cents": 3, "tax": 4}}"#;
    let produced = env.siltlog.run_with_input(&["produce", "t", "--subject", "ambiguous"], value);
    produced.assert_fails(1, "two different schemas");
}

#[test]
fn a_conflict_or_what_is_not_supported_stops_an_import_before_it_changes_anything() {
    let (mock, env) = (MockRegistry::start(), TestEnv::new());
    env.registry.register("local", record(&["mine"]));
    let commits = commit_count(&env.store);
    mock.add("a", 1, false, with(record(&["x"]), json!({"id": 8, "ruleSet": {"domainRules": [{"name": "r"}]}})));
    mock.add(":.other:a", 1, false, with(record(&["y"]), id(8)));
    mock.set("/config/a", json!({"alias": "b"}));
    let refused = import(&env.siltlog, &mock.url, &[]);
    for text in ["the rules of version 1", "in a context", "\"alias\"", "--skip-unsupported"] {
        refused.assert_fails(1, text);
    }

    let try_with = |body: Value| {
        mock.set("/subjects/z/versions/1?deleted=true", body);
        import(&env.siltlog, &mock.url, &["--skip-unsupported"])
    };
    mock.add("z", 1, false, json!({}));
    try_with(with(record(&["theirs"]), id(1))).assert_fails(1, "id 1 belongs to another schema");
    try_with(with(referring_to("z", 1), id(9))).assert_fails(1, "refers to version 1 of \"z\"");
    try_with(with(record(&["theirs"]), id(-4))).assert_fails(1, "negative");
    try_with(with(record(&["theirs"]), id(i32::MAX))).assert_fails(1, "the limit is 2000000000");
    try_with(json!("<html>")).assert_fails(1, "does not answer as a schema registry does");
    assert_eq!(commit_count(&env.store), commits);
    try_with(with(record(&["mine"]), id(1))).assert_fails(0, "is left out");
    assert_eq!(env.registry.get("/subjects"), json!(["a", "local", "z"]));

    for url in ["localhost:8081", "ftp://localhost", "http://ann:12/s3cr@localhost"] {
        let refused = import(&env.siltlog, url, &[]);
        refused.assert_fails(2, "a registry's URL looks like");
        assert!(!refused.stderr.contains("s3cr"));
    }
}

#[test]
fn thousands_of_schemas_take_a_few_commits_and_a_killed_import_can_be_run_again() {
    const SCHEMAS: i32 = 2000;
    let (mock, store) = (MockRegistry::start(), Store::directory());
    for number in 0..SCHEMAS {
        let schema = with(record_schema(&[&format!("f{number}")]), json!({"doc": "x".repeat(4000)}));
        mock.add(
            &format!("s{}", number / 20),
            number % 20 + 1,
            false,
            json!({"id": number + 1, "schema": schema.to_string()}),
        );
    }
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let commits = commit_count(&store);
    let mut killed = Process::spawn(&mut siltlog.command(&["schema", "import", "--from", &mock.url]));
    killed.wait_for("the first batch lands", |_| (commit_count(&store) > commits).then_some(()));
    killed.kill();

    let added = siltlog.run_with_input(&["schema", "add", "meanwhile", "-"], "\"int\"");
    added.assert_fails(0, &format!("with the id {}", SCHEMAS + 1001));
    assert_eq!(run_json(&siltlog, &format!("schema import --from {}", mock.url))["versions"], SCHEMAS);
    let subjects = run_json(&siltlog, "schema list");
    let versions = subjects.as_array().unwrap().iter().map(|subject| subject["versions"].as_i64().unwrap());
    assert_eq!(versions.sum::<i64>(), i64::from(SCHEMAS) + 1);
    assert!(commit_count(&store) - commits < 10);
}

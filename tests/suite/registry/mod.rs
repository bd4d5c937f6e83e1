//! Tests the schema registry: its REST API, real clients, `siltlog schema`, and imports. Its ACLs are tested in
//! `security/subjects.rs`.

mod api;
mod clients;
mod commands;
mod encoding;
mod import;
mod nodes;
mod references;
mod validation;

use serde_json::{Value, json};
use siltlog_rig::{Http, HttpResponse, Node, Siltlog, Store};

use crate::BINARY;

/// A client of one node's registry.
#[derive(Clone)]
pub struct Registry(pub Http);

/// A store with a running node.
struct TestEnv {
    registry: Registry,
    node: Node,
    siltlog: Siltlog,
    store: Store,
}

impl TestEnv {
    fn new() -> Self {
        let store = Store::directory();
        let siltlog = Siltlog::new(BINARY, &store);
        let node = siltlog.serve(&["--roles", "writer,reader"]);
        Self { registry: Registry(node.http()), node, siltlog, store }
    }

    fn url(&self) -> String {
        format!("http://{}/registry", self.node.http_address())
    }
}

impl Registry {
    /// Sends `request`, which is a method and a path. A `body` of null stands for none.
    pub fn call(&self, request: &str, body: Value) -> HttpResponse {
        let (method, path) = request.split_once(' ').unwrap();
        self.0.send(method, &format!("/registry{path}"), if body.is_null() { String::new() } else { body.to_string() })
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), Value::Null).ok()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Value {
        self.call(&format!("DELETE {path}"), Value::Null).ok()
    }

    /// Registers a schema, and returns its id.
    #[track_caller]
    pub fn register(&self, subject: &str, body: Value) -> i64 {
        self.call(&format!("POST /subjects/{subject}/versions"), body).ok()["id"].as_i64().unwrap()
    }

    /// Asserts that the request fails with this error code, and with `text` in its message.
    #[track_caller]
    pub fn refuses(&self, request: &str, body: Value, code: u16, text: &str) {
        let error = self.call(request, body).expect(if code < 1000 { code } else { code / 100 });
        assert!(error["error_code"] == code && error["message"].as_str().unwrap().contains(text), "{request}: {error}");
    }
}

/// An Avro record of numbers. A field whose name ends in `?` has a default.
fn record_schema(fields: &[&str]) -> Value {
    let field = |name: &&str| match name.strip_suffix('?') {
        Some(name) => json!({"name": name, "type": "int", "default": 0}),
        None => json!({"name": name, "type": "int"}),
    };
    json!({"type": "record", "name": "R", "fields": Vec::from_iter(fields.iter().map(field))})
}

/// The body of a request that holds a [`record_schema`].
pub fn record(fields: &[&str]) -> Value {
    json!({"schema": record_schema(fields).to_string()})
}

/// The body of a request that holds a schema which refers to a version with a [`record`].
pub fn referring_to(subject: &str, version: i32) -> Value {
    let schema = json!({"type": "record", "name": "Outer", "fields": [{"name": "inner", "type": "R"}]});
    json!({"schema": schema.to_string(), "references": [{"name": "R", "subject": subject, "version": version}]})
}

/// The body of a request that holds a schema which refers to version 1 of `outer`, made by [`referring_to`], and also
/// directly to a version with a [`record`].
fn referring_twice(subject: &str, version: i32) -> Value {
    let fields = json!([{"name": "outer", "type": "Outer"}, {"name": "inner", "type": "R"}]);
    let references = json!([
        {"name": "Outer", "subject": "outer", "version": 1},
        {"name": "R", "subject": subject, "version": version},
    ]);
    json!({"schema": json!({"type": "record", "name": "Top", "fields": fields}).to_string(), "references": references})
}

/// `body` with more members.
pub fn with(mut body: Value, members: Value) -> Value {
    body.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    body
}

fn commit_count(store: &Store) -> usize {
    store.list("manifest/commits").len()
}

#[track_caller]
fn run_json(siltlog: &Siltlog, line: &str) -> Value {
    serde_json::from_str(&siltlog.run(&Vec::from_iter(line.split(' ').chain(["--json"]))).success()).unwrap()
}

//! Tests the console's Schemas pages in a real browser. The scenarios are in `tests/clients/python/console_schemas.py`.

use std::env;

use serde_json::{Value, json};
use siltlog_rig::{Http, Node, Process, Siltlog, Store, Tool, chromium, heavy_test_lock, python, skipped_without};

use crate::BINARY;

const MARKUP: &str = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;/?#%";

/// Runs the named browser scenario against the node that `prepare` starts.
fn run_scenario(name: &str, prepare: impl FnOnce(&Siltlog) -> Node) {
    if skipped_without(&[Tool::Python, Tool::Chromium]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("orders", 1);
    let node = prepare(&siltlog);
    let mut command = python("console_schemas.py");
    command.arg(chromium()).args([node.http_address(), name]).args(env::var_os("SILTLOG_SCREENSHOTS"));
    Process::run(&mut command, []).success();
}

fn register(http: &Http, subject: &str, request: &Value) {
    let escaped = String::from_iter(subject.bytes().map(|byte| format!("%{byte:02X}")));
    http.post(&format!("/registry/subjects/{escaped}/versions"), request.to_string()).ok();
}

fn record(name: &str, fields: &[&Value]) -> String {
    json!({"type": "record", "name": name, "fields": fields}).to_string()
}

#[test]
fn subjects_versions_and_differences_are_shown_and_their_markup_stays_text() {
    run_scenario("browse", |siltlog| {
        let node = siltlog.serve(&["--roles", "writer,reader"]);
        let http = node.http();
        let id = json!({"name": "id", "type": "long"});
        let state = json!({"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["PLACED", "PAID"]}});
        let coupon = json!({"name": "coupon", "type": "string", "default": ""});
        let ship = json!({"name": "ship", "type": ["null", "Address"], "default": null});
        let total = json!({"name": "total", "type": "long", "default": 9_007_199_254_740_993_i64});
        register(&http, "Address", &json!({"schema": record("Address", &[&id])}));
        http.send("PUT", "/registry/config/orders-value", r#"{"compatibility": "FULL_TRANSITIVE"}"#).ok();
        register(&http, "orders-value", &json!({"schema": record("Order", &[&id, &state, &coupon])}));
        for fields in [&[&id, &state, &ship][..], &[&id, &state, &ship, &total]] {
            let references = [json!({"name": "Address", "subject": "Address", "version": 1})];
            register(&http, "orders-value", &json!({"schema": record("Order", fields), "references": references}));
        }
        for fields in ["int64 id = 1;", "int64 id = 1; string note = 2;"] {
            let schema = format!("syntax = \"proto3\"; message Order {{ {fields} }}");
            register(&http, "orders-eu-value", &json!({"schemaType": "PROTOBUF", "schema": schema}));
        }
        for number in [1, 2] {
            let schema = json!({"title": format!("{MARKUP} {number}"), "description": "long".repeat(200)});
            register(&http, MARKUP, &json!({"schemaType": "JSON", "schema": schema.to_string()}));
        }
        for subject in ["orders-key", "gone"] {
            register(&http, subject, &json!({"schema": r#""string""#}));
        }
        for path in ["/registry/subjects/gone", "/registry/subjects/orders-value/versions/1"] {
            http.send("DELETE", path, "").ok();
        }
        node
    });
}

#[test]
fn a_user_sees_only_the_subjects_that_their_acls_cover() {
    run_scenario("limited", |siltlog| {
        let mut open = siltlog.serve(&["--roles", "writer,reader"]);
        for subject in ["orders-key", "orders-value", "secret-value"] {
            register(&open.http(), subject, &json!({"schema": r#""string""#}));
        }
        open.terminate();
        for user in ["ann", "bob"] {
            siltlog.run_with_input(&["user", "add", user], user).success();
        }
        for (subject, operation) in [("orders-value", "read"), ("orders-key", "describe")] {
            siltlog.run(&["acl", "add", "ann", "--subject", subject, "--allow", operation]).success();
        }
        siltlog.serve(&["--roles", "writer,reader", "--auth"])
    });
}

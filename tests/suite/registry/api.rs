//! Calls the routes of the REST API at one node.

use serde_json::Value::Null;
use serde_json::{Value, json};

use super::{Registry, TestEnv, commit_count, record, record_schema, referring_to, with};

#[test]
fn a_schema_is_found_by_its_id_its_guid_its_version_and_its_text() {
    let TestEnv { registry, store, node: _node, .. } = TestEnv::new();
    let first = registry.call("POST /subjects/a/versions?normalize=False", record(&["x"])).ok();
    assert_eq!((&first["id"], &first["version"]), (&json!(1), &json!(1)));
    assert_eq!([registry.register("a", record(&["x", "y?"])), registry.register("b", record(&["x"]))], [2, 1]);

    let commits = commit_count(&store);
    let respelled = json!({"schema": serde_json::to_string_pretty(&record_schema(&["x"])).unwrap()});
    assert_eq!(registry.call("POST /subjects/a/versions", respelled.clone()).ok(), first);
    assert_eq!(commit_count(&store), commits, "registering what exists writes nothing");

    let schema = registry.get("/schemas/ids/1?subject=other&fetchMaxId=false");
    assert_eq!(serde_json::from_str::<Value>(schema["schema"].as_str().unwrap()).unwrap(), record_schema(&["x"]));
    assert_eq!(schema, json!({"id": 1, "guid": first["guid"], "schema": schema["schema"]}), "Avro has no schemaType");
    assert_eq!(registry.get(&format!("/schemas/guids/{}", first["guid"].as_str().unwrap())), schema);
    let version = with(schema, json!({"subject": "a", "version": 1}));
    assert_eq!(registry.get("/subjects/a/versions/1"), version);
    assert_eq!(registry.call("POST /subjects/a", respelled).ok(), version);
    assert_eq!(registry.call("POST /subjects/a", version.clone()).ok(), version);
    for path in ["/schemas/ids/1/schema", "/subjects/a/versions/1/schema"] {
        assert_eq!(registry.get(path), record_schema(&["x"]));
    }
    assert_eq!(["latest", "-1"].map(|name| registry.get(&format!("/subjects/a/versions/{name}"))["id"].take()), [2, 2]);

    registry.refuses("GET /subjects/c/versions", Null, 40401, "no subject");
    registry.refuses("POST /subjects/c", record(&["x"]), 40401, "no subject");
    registry.refuses("GET /subjects/a/versions/3", Null, 40402, "no version 3");
    registry.refuses("POST /compatibility/subjects/c/versions/1", record(&["x"]), 40402, "no version 1");
    registry.refuses("POST /subjects/b", record(&["z"]), 40403, "does not have");
    for path in ["ids/3", "ids/one", "ids/3/versions", "guids/00000000-0000-0000-0000-000000000000", "guids/x"] {
        registry.refuses(&format!("GET /schemas/{path}"), Null, 40403, "no schema");
    }
    for version in ["0", "-2", "first", "2147483648"] {
        registry.refuses(&format!("GET /subjects/a/versions/{version}"), Null, 42202, "latest");
    }
}

#[test]
fn lists_are_filtered_and_paged() {
    let TestEnv { registry, node: _node, store: _store, .. } = TestEnv::new();
    for (subject, field) in [("ab", "x?"), ("ab", "y?"), ("ab", "z?"), ("ac", "x?"), ("b", "x?")] {
        registry.register(subject, record(&[field]));
    }
    registry.delete("/subjects/ac");
    registry.delete("/subjects/ab/versions/3");
    for (path, expected) in [
        ("/subjects/", json!(["ab", "b"])),
        ("/subjects?deleted=true&subjectPrefix=a", json!(["ab", "ac"])),
        ("/subjects?deletedOnly=true&subjectPrefix=:*:", json!(["ac"])),
        ("/subjects?deleted=True&offset=1&limit=1", json!(["ac"])),
        ("/subjects/ab/versions?offset=0&limit=-1&deleted_only=False", json!([1, 2])),
        ("/subjects/ab/versions?deleted=true&offset=1", json!([2, 3])),
        ("/schemas/ids/1/subjects", json!(["ab", "b"])),
        ("/schemas/ids/1/versions?deleted=true&offset=1&limit=1", json!([{"subject": "ac", "version": 1}])),
        ("/schemas/types", json!(["AVRO", "JSON", "PROTOBUF"])),
        ("/contexts", json!(["."])),
        ("", json!({})),
        ("/", json!({})),
    ] {
        assert_eq!(registry.get(path), expected, "{path}");
    }
    for (query, ids) in
        [("", &[1, 2, 1][..]), ("latestOnly=true", &[2, 1]), ("deleted=true&subjectPrefix=a&offset=2", &[3, 1])]
    {
        let listed = registry.get(&format!("/schemas?{query}"));
        assert_eq!(
            Vec::from_iter(listed.as_array().unwrap().iter().map(|version| &version["id"])),
            Vec::from_iter(ids),
            "{query}"
        );
    }
}

#[test]
fn each_level_compares_the_versions_and_the_directions_that_it_names() {
    let TestEnv { registry, node: _node, store: _store, .. } = TestEnv::new();
    registry.call("PUT /config/", json!({"compatibility": "NONE"})).ok();
    registry.register("s", record(&["old", "kept"]));
    registry.register("s", record(&["kept", "new"]));
    // The first cannot read either version, and the second cannot read the older one. Neither version can read the
    // third, and the older one cannot read the fourth.
    let candidates = [&["old", "kept", "new", "more"][..], &["old?", "kept", "new"], &[], &["kept", "new?"]];
    for (level, verdicts) in [
        ("NONE", [true, true, true, true]),
        ("BACKWARD", [false, true, true, true]),
        ("BACKWARD_TRANSITIVE", [false, false, true, true]),
        ("FORWARD", [true, true, false, true]),
        ("FORWARD_TRANSITIVE", [true, true, false, false]),
        ("FULL", [false, true, false, true]),
        ("FULL_TRANSITIVE", [false, false, false, false]),
    ] {
        assert_eq!(
            registry.call("PUT /config/s", json!({"compatibility": level})).ok(),
            json!({"compatibility": level})
        );
        assert_eq!(registry.get("/config/s"), json!({"compatibilityLevel": level}));
        let check = |fields| registry.call("POST /compatibility/subjects/s/versions", record(fields)).ok();
        assert_eq!(candidates.map(check), verdicts.map(|verdict| json!({"is_compatible": verdict})), "{level}");
    }
    registry.refuses("POST /subjects/s/versions", record(candidates[0]), 40901, "more");
    let against = |version| {
        registry
            .call(&format!("POST /compatibility/subjects/s/versions/{version}?verbose=true"), record(candidates[3]))
            .ok()
    };
    assert_eq!(against("latest"), json!({"is_compatible": true, "messages": []}));
    assert!(
        against("1")["messages"][0].as_str().is_some_and(|text| text.contains("version 1") && text.contains("old"))
    );
    registry.delete("/subjects/s/versions/1");
    assert_eq!(registry.register("s", record(candidates[3])), 3, "a deleted version is not compared");

    assert_eq!(registry.delete("/config/s"), json!({"compatibilityLevel": "FULL_TRANSITIVE"}));
    registry.refuses("GET /config/s", Null, 40408, "of its own");
    assert_eq!(registry.get("/config/s?defaultToGlobal=true"), json!({"compatibilityLevel": "NONE"}));
    registry.delete("/config");
    assert_eq!(registry.get("/config/"), json!({"compatibilityLevel": "BACKWARD"}));
    registry.refuses("PUT /config", json!({"compatibility": "SIDEWAYS"}), 42203, "FULL_TRANSITIVE");
}

#[test]
fn a_soft_delete_keeps_the_id_and_a_permanent_one_retires_it() {
    let TestEnv { registry, node: _node, store: _store, .. } = TestEnv::new();
    for field in ["x?", "y?", "z?"] {
        registry.register("s", record(&[field]));
    }
    registry.refuses("DELETE /subjects/s/versions/3?permanent=true", Null, 40407, "soft-deleted");
    assert_eq!(registry.delete("/subjects/s/versions/latest"), 3);
    registry.refuses("DELETE /subjects/s/versions/3", Null, 40406, "already");
    registry.refuses("GET /subjects/s/versions/3", Null, 40402, "");
    registry.refuses("POST /subjects/s", record(&["z?"]), 40403, "");
    assert_eq!(registry.call("POST /subjects/s?deleted=true", record(&["z?"])).ok()["deleted"], true);
    assert_eq!(registry.get("/subjects/s/versions/3?deleted=true")["schema"], registry.get("/schemas/ids/3")["schema"]);
    assert_eq!(registry.delete("/subjects/s/versions/3?permanent=true"), 3);
    registry.refuses("GET /schemas/ids/3", Null, 40403, "");

    registry.refuses("DELETE /subjects/s?permanent=true", Null, 40405, "soft-deleted");
    registry.refuses("DELETE /subjects/s", json!({"permanent": true}), 400, "no body");
    assert_eq!(registry.delete("/subjects/s"), json!([1, 2]));
    registry.refuses("DELETE /subjects/s", Null, 40404, "already");
    registry.refuses("GET /subjects/s/versions/latest", Null, 40401, "");
    assert_eq!(registry.delete("/subjects/s?permanent=true"), json!([1, 2]));
    registry.refuses("DELETE /subjects/s?permanent=true", Null, 40401, "");
    assert_eq!(registry.register("s", record(&["x?"])), 4);
}

#[test]
fn a_referenced_version_cannot_be_deleted() {
    let TestEnv { registry, node: _node, store: _store, .. } = TestEnv::new();
    registry.refuses("POST /subjects/outer/versions", referring_to("inner", 1), 42201, "leads nowhere");
    registry.register("inner", record(&["x"]));
    assert_eq!([-1, 1].map(|version| registry.register("outer", referring_to("inner", version))), [2, 2]);
    assert_eq!(registry.get("/schemas/ids/2")["references"], referring_to("inner", 1)["references"]);
    assert_eq!(registry.get("/subjects/inner/versions/1/referencedby"), json!([2]));

    registry.call("PUT /config/inner", json!({"compatibility": "NONE"})).ok();
    registry.register("inner", record(&["x", "needed"]));
    registry.refuses("POST /subjects/outer/versions", referring_to("inner", 2), 40901, "needed");

    for path in ["/subjects/inner", "/subjects/inner/versions/1"] {
        registry.refuses(&format!("DELETE {path}"), Null, 42206, r#"version 1 of "outer""#);
    }
    registry.delete("/subjects/outer");
    registry.delete("/subjects/inner");
    registry.refuses("DELETE /subjects/inner?permanent=true", Null, 42206, "outer");
    registry.refuses("POST /subjects/other/versions", referring_to("inner", 1), 42201, "deleted");
}

#[test]
fn modes_forbid_changes_or_let_a_client_choose_ids() {
    let TestEnv { registry, node: _node, store: _store, .. } = TestEnv::new();
    let set_mode =
        |path: &str, mode| assert_eq!(registry.call(&format!("PUT {path}"), json!({"mode": mode})).ok()["mode"], mode);
    registry.register("s", record(&["x"]));
    registry.refuses("POST /subjects/s/versions", with(record(&["x"]), json!({"id": 5})), 42207, "id 1");
    registry.refuses("POST /subjects/t/versions", with(record(&["y"]), json!({"id": 5})), 42205, "READWRITE");
    registry.refuses("GET /mode/s", Null, 40409, "of its own");
    registry.refuses("PUT /mode", json!({"mode": "READONLY_OVERRIDE"}), 42204, "READONLY");

    set_mode("/mode/", "READONLY");
    assert_eq!(registry.get("/mode/s?defaultToGlobal=true"), json!({"mode": "READONLY"}));
    assert_eq!(registry.register("s", record(&["x"])), 1);
    registry.refuses("POST /subjects/s/versions", record(&["x", "y?"]), 42205, "the registry is in mode READONLY");
    registry.refuses("DELETE /subjects/s", Null, 42205, "READONLY");
    registry.refuses("PUT /config/s", json!({"compatibility": "NONE"}), 42205, "READONLY");

    registry.refuses("PUT /mode/s", json!({"mode": "IMPORT"}), 42205, "forced");
    set_mode("/mode/s?force=true", "IMPORT");
    registry.refuses("POST /subjects/s/versions", record(&["y"]), 42205, "must come with its id");
    registry.refuses("POST /subjects/s/versions", with(record(&["y"]), json!({"id": 1})), 42205, "id 1 belongs");
    let too_great = with(record(&["y"]), json!({"id": i32::MAX}));
    registry.refuses("POST /subjects/s/versions", too_great, 42205, "the limit is 2000000000");
    let ids = json!({"id": 90, "version": 9, "guid": "0b0e7a52-71b5-4c7e-9b5a-3f1d2c4e5a6b"});
    let imported = with(json!({"schema": "{ \"type\" : \"string\" }"}), ids.clone());
    for _ in 0..2 {
        assert_eq!(registry.call("POST /subjects/s/versions", imported.clone()).ok(), ids);
    }
    assert_eq!(registry.get("/subjects/s/versions/latest"), with(imported, json!({"subject": "s"})));

    assert_eq!(registry.delete("/mode/s"), json!({"mode": "IMPORT"}));
    set_mode("/mode/t", "READWRITE");
    assert_eq!(
        [json!({"schema": "{\"type\":\"string\"}"}), record(&["z"])].map(|body| {
            registry.call("PUT /config/t", json!({"compatibility": "NONE"})).ok();
            registry.register("t", body)
        }),
        [90, 91]
    );
}

#[test]
fn protobuf_has_one_id_as_text_and_as_a_descriptor_and_normalize_overlooks_order() {
    let TestEnv { registry, node: _node, store: _store, .. } = TestEnv::new();
    let protobuf = |text: &str| json!({"schemaType": "PROTOBUF", "schema": text});
    let id = registry.register("p", protobuf("syntax = \"proto3\";\npackage a;\nmessage M { string s = 1; }"));
    let descriptor = registry.get("/schemas/ids/1?format=serialized")["schema"].take();
    assert!(!descriptor.as_str().unwrap().contains(' '), "{descriptor}");
    assert_eq!(registry.get("/subjects/p/versions/1?format=serialized")["schema"], descriptor);
    assert_eq!(registry.register("p", protobuf(descriptor.as_str().unwrap())), id);
    registry.refuses("POST /subjects/p/versions", record(&["x"]), 40901, "");

    let json_schema = |text: &str| json!({"schemaType": "JSON", "schema": text});
    let id = registry.register("j", json_schema(r#"{"type": "string", "maxLength": 9}"#));
    let reordered = json_schema(r#"{"maxLength": 9, "type": "string"}"#);
    for path in ["/subjects/j", "/subjects/j?normalize=true", "/subjects/j/versions?normalize=true"] {
        assert_eq!(registry.call(&format!("POST {path}"), reordered.clone()).ok()["id"], id, "{path}");
    }
    assert_ne!(registry.register("j", reordered), id);
    let messages = |names: [&str; 2]| protobuf(&names.map(|name| format!("message {name} {{}}")).concat());
    registry.register("two", messages(["B", "A"]));
    // Records name their message by its position, so this order does have a meaning.
    registry.refuses("POST /subjects/two?normalize=true", messages(["A", "B"]), 40403, "");
    let ids = ["AVRO", "JSON"]
        .map(|kind| registry.register(kind, json!({"schemaType": kind, "schema": r#"{"type":"null"}"#})));
    assert_ne!(ids[0], ids[1], "one text is two schemas in two languages");
}

#[test]
fn a_subject_may_have_any_printable_name() {
    let TestEnv { registry, node: _node, store: _store, .. } = TestEnv::new();
    let names = ["%2F", "../x", "<b>&\"'", "a b+c", "a/b", "café ☕", "q?x=1#y", "versions", &"x".repeat(1024)];
    for name in names {
        let encoded = String::from_iter(name.bytes().map(|byte| format!("%{byte:02X}")));
        registry.register(&encoded, record(&["x"]));
        assert_eq!(registry.get(&format!("/subjects/{encoded}/versions/1/"))["subject"], name);
    }
    assert_eq!(registry.get("/subjects"), json!(names));
    for (name, why) in
        [("a%0Ab", "control"), ("%2E%2E", "URL"), ("*", "every"), (":.ctx:a", "context"), (&"x".repeat(1025), "1,024")]
    {
        registry.refuses(&format!("POST /subjects/{name}/versions"), record(&["x"]), 42208, why);
    }
    registry.refuses("GET /subjects/%FF/versions", Null, 400, "UTF-8");
}

#[test]
fn bad_requests_and_what_is_not_supported_are_refused_and_change_nothing() {
    let TestEnv { registry, store, node: _node, .. } = TestEnv::new();
    let (register, commits) = ("POST /subjects/s/versions", commit_count(&store));
    for (request, body, code, text) in [
        (register, json!({}), 42201, "needs the member schema"),
        (register, json!({"schema": "{"}), 42201, "not valid"),
        (register, json!({"schema": {"type": "string"}}), 422, "expected a string"),
        (register, json!([1]), 400, "JSON object"),
        (register, json!({"schema": "\"int\"", "schemaType": "XML"}), 42201, "schemaType"),
        (register, json!({"schema": format!("\"int\"{}", " ".repeat(1 << 20))}), 42209, "1 MiB"),
        (register, json!({"schema": " ".repeat(5 << 20)}), 42209, "4 MiB"),
        (register, with(record(&[]), json!({"metadata": {"properties": {"owner": "me"}}})), 422, "metadata"),
        (register, with(record(&[]), json!({"ruleSet": {"domainRules": [{"name": "r"}]}})), 422, "ruleSet"),
        (register, with(record(&[]), json!({"subject": "other"})), 42208, "another subject"),
        ("POST /subjects/s/versions?normalize=maybe", record(&[]), 400, "true or false"),
        ("POST /subjects/s/versions?dry_run=true", record(&[]), 422, "dry_run"),
        ("PUT /config", json!({"compatibility": "NONE", "normalize": true}), 422, "normalize"),
        ("PUT /config/s", json!({"alias": "t"}), 422, "alias"),
        ("PUT /config/s", json!({"compatibility": "NONE", "compatibilityGroup": "g"}), 422, "compatibilityGroup"),
        ("GET /schemas/ids/1?format=resolved", Null, 422, "format"),
        ("GET /subjects?limit=many", Null, 400, "limit"),
        ("GET /associations/resources/-/orders?resourceType=topic", Null, 404, "no such route"),
        ("GET /subjects/a/b/versions", Null, 404, "%2F"),
        ("PUT /subjects", Null, 405, "Allow"),
    ] {
        registry.refuses(request, body, code, text);
    }
    assert_eq!(registry.0.post("/registry/subjects/s/versions", "{\"schema\"").expect(400)["error_code"], 400);
    for (name, value) in
        [("origin", "https://pages.example"), ("sec-fetch-site", "cross-site"), ("host", "pages.example")]
    {
        Registry(registry.0.with_header(name, value)).refuses(register, record(&[]), 40301, "this node");
    }
    assert_eq!(commit_count(&store), commits);

    let unused = json!({"id": -1, "version": 0, "references": null, "metadata": {"tags": {}}, "ruleSet": null});
    assert_eq!(registry.register("s", with(record(&[]), unused)), 1);
}

#[test]
fn the_media_type_is_confluents_unless_the_client_accepts_only_json() {
    let env = TestEnv::new();
    const CONFLUENT: &str = "application/vnd.schemaregistry.v1+json";
    for (accepted, expected) in [("*/*", CONFLUENT), (CONFLUENT, CONFLUENT), ("application/json", "application/json")] {
        let registry = Registry(env.registry.0.with_header("accept", accepted).with_header("content-type", expected));
        let responses = [registry.call("POST /subjects/s/versions", record(&[])), registry.call("GET /nothing", Null)];
        assert_eq!(
            responses.map(|response| (response.status, response.headers["content-type"].clone())),
            [200, 404].map(|status| (status, expected.to_owned()))
        );
    }
    env.registry.0.get("/registries").assert_problem(404, "no such route");
}

#[test]
fn what_a_look_up_remembers_of_a_version_does_not_outlive_it() {
    let env = TestEnv::new();
    let body = |text: String| json!({"schemaType": "JSON", "schema": text});
    let reordered = |length: i32| body(format!(r#"{{"maxLength": {length}, "type": "string"}}"#));
    for (length, other) in [(1, 2), (2, 1)] {
        let id = env.registry.register("j", body(format!(r#"{{"type": "string", "maxLength": {length}}}"#)));
        env.registry.refuses("POST /subjects/j", reordered(other), 40403, "");
        assert_eq!(env.registry.call("POST /subjects/j", reordered(length)).ok()["id"], id);
        env.registry.delete("/subjects/j");
        env.registry.delete("/subjects/j?permanent=true");
    }
}

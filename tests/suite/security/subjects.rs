//! Tests that logins and ACLs cover the schema registry.

use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use serde_json::Value::Null;
use serde_json::json;
use siltlog_metadata::access::{AclOperation, ResourceType};
use siltlog_rig::{Http, Process, Siltlog, Store, Tool, python, skipped_without, unused_address};

use super::{SecuredStore, http_as, wire_as};
use crate::BINARY;
use crate::registry::{Registry, record, referring_to, with};
use crate::requests::acl;

#[test]
fn each_route_of_a_subject_needs_a_login_and_its_permission() {
    let (secured, address) = (SecuredStore::new(), unused_address());
    let node = secured.serve(&["--registry-listen", &address]);
    assert!(Http::new(&address).get("/subjects").headers["www-authenticate"].starts_with("Basic "));
    let (anonymous, root) = (Registry(node.http()), Registry(http_as("root", &node)));
    root.register("s", record(&["x?"]));
    let operations = ["describe", "read", "write", "alter-configs", "delete"];
    for operation in operations {
        secured.run(&format!("user add {operation}"));
        secured.run(&format!("acl add {operation} --subject s --allow {operation}"));
    }
    secured.run("acl add ann --topic * --subject other --allow all");
    let (seeing, reading) = (&operations[..], &["read", "write"][..]);
    for (request, body, allowed) in [
        ("GET /subjects/s/versions", Null, seeing),
        ("GET /config/s?defaultToGlobal=true", Null, seeing),
        ("GET /mode/s?defaultToGlobal=true", Null, seeing),
        ("GET /subjects/s/versions/1", Null, reading),
        ("GET /subjects/s/versions/1/schema", Null, reading),
        ("GET /subjects/s/versions/1/referencedby", Null, reading),
        ("POST /subjects/s", record(&["x?"]), reading),
        ("POST /compatibility/subjects/s/versions", record(&["y?"]), reading),
        ("POST /compatibility/subjects/s/versions/1", record(&["y?"]), reading),
        ("POST /subjects/s/versions", record(&["y?"]), &["write"]),
        ("PUT /config/s", json!({"compatibility": "FULL"}), &["alter-configs"]),
        ("DELETE /config/s", Null, &["alter-configs"]),
        ("PUT /mode/s", json!({"mode": "READWRITE"}), &["alter-configs"]),
        ("DELETE /mode/s", Null, &["alter-configs"]),
        ("DELETE /subjects/s/versions/1", Null, &["delete"]),
        ("DELETE /subjects/s", Null, &["delete"]),
        ("PUT /config", json!({"compatibility": "NONE"}), &[]),
        ("DELETE /config", Null, &[]),
        ("PUT /mode", json!({"mode": "READONLY"}), &[]),
        ("DELETE /mode", Null, &[]),
    ] {
        anonymous.refuses(request, body.clone(), 401, "log in");
        for user in operations.into_iter().chain(["ann"]) {
            let registry = Registry(http_as(user, &node));
            match allowed.contains(&user) {
                true => drop(registry.call(request, body.clone()).ok()),
                false => registry.refuses(request, body.clone(), 40301, "lacks the right"),
            }
        }
    }

    let ann = Registry(http_as("ann", &node));
    ann.refuses("GET /associations/resources/-/t", Null, 404, "");
    ann.call("PUT /mode/other", json!({"mode": "IMPORT"})).ok();
    let import = with(record(&["z"]), json!({"id": 70}));
    ann.refuses("POST /subjects/other/versions", import.clone(), 40301, "alter-configs on the cluster");
    secured.run("acl add ann --cluster --allow alter-configs");
    assert_eq!(ann.register("other", import), 70);
    ann.call("PUT /config", json!({"compatibility": "NONE"})).ok();
}

#[test]
fn lists_ids_and_errors_reveal_nothing_of_subjects_that_a_user_may_not_see() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    let (root, ann) = (Registry(http_as("root", &node)), Registry(http_as("ann", &node)));
    secured.run("acl add ann --subject mine* --allow write,delete");
    ann.register("mine", record(&["x"]));
    root.register("secret", record(&["x"]));
    let hidden = root.call("POST /subjects/secret-outer/versions", referring_to("mine", 1)).ok();

    assert_eq!(
        [ann.get("/subjects?deleted=true"), ann.get("/schemas/ids/1/subjects")],
        [json!(["mine"]), json!(["mine"])]
    );
    assert_eq!(ann.get("/schemas"), json!([root.get("/subjects/mine/versions/1")]));
    assert_eq!(ann.get("/schemas/ids/1/versions"), json!([{"subject": "mine", "version": 1}]));
    assert_eq!(ann.get("/subjects/mine/versions/1/referencedby"), json!([]));
    for suffix in ["", "?subject=mine", "/schema", "/subjects", "/versions"] {
        let [hidden, missing] = [2, 3].map(|id| ann.call(&format!("GET /schemas/ids/{id}{suffix}"), Null));
        assert_eq!((hidden.status, hidden.body.replace('2', "3")), (404, missing.body));
    }
    ann.refuses(&format!("GET /schemas/guids/{}", hidden["guid"].as_str().unwrap()), Null, 40403, "");
    ann.refuses("DELETE /subjects/mine", Null, 42206, "another schema refers");
    for subject in ["secret", "missing"] {
        ann.refuses(&format!("GET /subjects/{subject}/versions"), Null, 40301, "lacks");
        ann.refuses("POST /subjects/mine-outer/versions", referring_to(subject, 1), 40301, "lacks the right read");
    }
    secured.run("acl add ann --subject secret* --allow read");
    assert_eq!(ann.get("/schemas/ids/2")["guid"], hidden["guid"]);
    ann.register("mine-outer", referring_to("secret", 1));
}

#[test]
fn an_incompatibility_quotes_nothing_of_a_referenced_subject_that_the_user_may_not_read() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    let (root, ann) = (Registry(http_as("root", &node)), Registry(http_as("ann", &node)));
    root.register("secret", record(&["salary"]));
    root.register("mine", referring_to("secret", 1));
    root.call("PUT /config/mine", json!({"compatibility": "FULL"})).ok();
    secured.run("acl add ann --subject mine --allow write");
    let inner = json!({"type": "record", "name": "R", "fields": []});
    let outer = json!({"type": "record", "name": "Outer", "fields": [{"name": "inner", "type": inner}]});
    let answers = || {
        let body = json!({"schema": outer.to_string()});
        let checked = ann.call("POST /compatibility/subjects/mine/versions/1?verbose=true", body.clone()).ok();
        assert_eq!(checked["is_compatible"], false);
        [checked, ann.call("POST /subjects/mine/versions", body).expect(409)].map(|answer| answer.to_string())
    };
    for answer in answers() {
        assert!(
            answer.contains("may not read") && !answer.contains("salary") && !answer.contains("secret"),
            "{answer}"
        );
    }
    secured.run("acl add ann --subject secret --allow read");
    assert!(answers().iter().all(|answer| answer.contains("salary")));
}

#[test]
fn kafkas_apis_neither_show_nor_change_the_acls_of_subjects() {
    let secured = SecuredStore::new();
    secured.run("acl add ann --topic t --subject t-* --allow write");
    let node = secured.serve(&[]);
    let mut root = wire_as("root", &node);
    let all = DescribeAclsRequest::default().with_resource_type_filter(1).with_pattern_type_filter(1);
    let all = all.with_operation(1).with_permission_type(1).with_resource_name_filter(None);
    let described = root.call(&all.with_principal_filter(None).with_host_filter(None), 3);
    assert_eq!(Vec::from_iter(described.resources.iter().map(|resource| resource.resource_type)), [2]);

    let creations = vec![acl("ann", ResourceType::Subject, "x", AclOperation::Read)];
    assert_ne!(root.call(&CreateAclsRequest::default().with_creations(creations), 3).results[0].error_code, 0);
    let all = DeleteAclsFilter::default().with_resource_type_filter(1).with_pattern_type_filter(1);
    let all = all.with_operation(1).with_permission_type(1).with_resource_name_filter(None);
    root.call(
        &DeleteAclsRequest::default().with_filters(vec![all.with_principal_filter(None).with_host_filter(None)]),
        3,
    );
    let left: serde_json::Value = serde_json::from_str(&secured.run("acl list --json")).unwrap();
    assert_eq!((left.as_array().unwrap().len(), &left[0]["resource"]), (1, &json!("subject")));
}

#[test]
fn a_serializer_needs_only_write_on_its_subjects_and_a_deserializer_only_read() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let secured = SecuredStore::new();
    for (user, operation) in [("shop", "write"), ("billing", "read")] {
        secured.siltlog.run_with_input(&["user", "add", user], "password").success();
        secured.run(&format!(
            "acl add {user} --subject avro-* --subject json-* --subject protobuf-* --subject shop/* --allow {operation}"
        ));
    }
    // Only the registry is under test, so the records go to another store, whose node needs no login.
    let other_store = Store::directory();
    let (node, open_node) = (secured.serve(&[]), Siltlog::new(BINARY, &other_store).serve(&[]));
    let run = |user: &str, command: &str, args: &[&str]| {
        let url = format!("http://{user}:password@{}/registry", node.http_address());
        Process::run(python("serializers.py").args([command, open_node.address(), &url]).args(args), [])
    };
    run("shop", "produce", &["prefix", "register"]).success();
    assert_eq!(run("billing", "consume", &["1"]).success().lines().count(), 3);
    run("billing", "produce", &["prefix", "register"]).assert_fails(1, "lacks the right write");
}

#[test]
fn a_search_decodes_only_with_schemas_that_the_user_may_read() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    Registry(http_as("root", &node)).register("private", record(&["salary"]));
    secured.run("acl add ann --topic * --allow all");
    let ann = http_as("ann", &node);
    ann.post("/v1/topics/notes/records", r#"{"value_base64": "AAAAAAEO"}"#).ok();
    let search = |form: &str| ann.post("/v1/topics/notes/search", form).ok()["records"].to_string();
    assert!(!search(r#"{"decode": true}"#).contains("salary"));
    assert_eq!(search(r#"{"text": "salary"}"#), "[]");
    secured.run("acl add ann --subject private --allow read");
    assert!(search(r#"{"decode": true}"#).contains("salary"));
}

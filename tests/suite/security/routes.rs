//! Calls every route of the OpenAPI document without a login, and as users who lack permissions.

use serde_json::Value;

use super::{SecuredStore, http_as, with_login};

/// Returns a request body for the route, and the permissions that it needs, as flags of `siltlog acl add`. A listing
/// needs no permission, and is empty for a user who has none.
fn needs(route: &str) -> (&'static str, &'static [&'static str]) {
    const READ: &[&str] = &["--topic t --allow read"];
    const ALTER: &[&str] = &["--topic t --allow alter", "--topic t --allow alter-configs"];
    const HOLD: &[&str] = &["--group g --allow alter-configs"];
    match route {
        "get /v1/topics" | "get /v1/usage" | "get /v1/groups" | "get /v1/settings" | "get /v1/user" => ("", &[]),
        "get /v1/overview" | "get /metrics" => ("", &["--cluster --allow describe"]),
        "post /v1/topics" => (r#"{"name": "new"}"#, &["--topic new --allow create"]),
        "get /v1/topics/{topic}" => ("", &["--topic t --allow describe"]),
        "patch /v1/topics/{topic}" | "post /v1/topics/{topic}/preview" => (r#"{"partitions": 2, "config": {}}"#, ALTER),
        "delete /v1/topics/{topic}" => ("", &["--topic t --allow delete"]),
        "post /v1/topics/{topic}/restore" => (
            r#"{"as": "mine"}"#,
            &["--topic t --allow delete", "--topic t --allow read", "--topic mine --allow create"],
        ),
        "post /v1/topics/{topic}/erase" => {
            (r#"{"keys": ["k"]}"#, &["--topic t --allow delete", "--topic t --allow read"])
        }
        "post /v1/topics/{topic}/records" => ("{}", &["--topic t --allow write"]),
        "get /v1/topics/{topic}/partitions/{partition}/records" | "get /v1/topics/{topic}/tail" => ("", READ),
        "post /v1/topics/{topic}/search" => ("{}", READ),
        "get /v1/groups/{group}" => ("", &["--group g --allow describe"]),
        "delete /v1/groups/{group}" => ("", &["--group g --allow delete"]),
        "post /v1/groups/{group}/offsets" => {
            (r#"{"topic": "t", "to": 0}"#, &["--group g --allow read", "--topic t --allow read"])
        }
        "put /v1/groups/{group}/hold" => (r#"{"max": "1d"}"#, HOLD),
        "delete /v1/groups/{group}/hold" => ("", HOLD),
        "get /v1/tables" => ("", &[]),
        "post /v1/tables" => (
            r#"{"topic": "t", "name": "copy"}"#,
            &["--topic t --allow read", "--topic t --allow alter-configs", "--topic copy --allow create"],
        ),
        "get /v1/tables/{table}" => ("", READ),
        "delete /v1/tables/{table}" => ("", &["--topic t --allow delete"]),
        _ => panic!("{route} is in the document, so its permissions must be listed here"),
    }
}

#[test]
fn every_route_requires_a_login_and_needs_each_of_its_permissions_and_no_other() {
    let secured = SecuredStore::new();
    secured.run("group reset g --topic t --to start --yes");
    secured.run("table create t");
    let node = secured.serve(&["--roles", "writer,reader"]);
    let (anonymous, ann) = (node.http(), http_as("ann", &node));
    for path in ["/", "/console/main.js", "/openapi.json", "/no/such/route"] {
        let refusal = anonymous.get(path);
        assert_eq!(refusal.assert_problem(401, "log in")["code"], "login_needed");
        assert!(refusal.headers["www-authenticate"].starts_with("Basic "));
    }
    with_login(&anonymous, "ann", "guess").get("/v1/topics").assert_problem(401, "wrong");
    anonymous.with_header("authorization", "Bearer ann").get("/v1/topics").assert_problem(401, "Basic");

    let document = ann.get("/openapi.json").ok();
    let head = || serde_json::from_str::<Value>(&secured.run("inspect")).unwrap()["head"].clone();
    let mut open = Vec::new();
    for (pattern, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let path = pattern
                .replace("{topic}", "t")
                .replace("{table}", "t")
                .replace("{group}", "g")
                .replace("{partition}", "0")
                .replace("/tail", "/tail?wait=0s");
            if operation["security"].is_null() {
                open.push((pattern.as_str(), anonymous.get(&path).status));
                continue;
            }
            let (route, verb) = (format!("{method} {pattern}"), method.to_uppercase());
            let ((body, needs), before) = (needs(&route), head());
            anonymous.send(&verb, &path, body).assert_problem(401, "");
            // Each attempt has a new user, because a grant applies at once but a revocation may take a moment.
            let attempt = |lacking: Option<usize>| {
                let user = format!("{method}{pattern}{lacking:?}");
                secured.run(&format!("user add {user}"));
                let granted = needs.iter().enumerate().filter(|(index, _)| Some(*index) != lacking);
                granted.for_each(|(_, flags)| drop(secured.run(&format!("acl add {user} {flags}"))));
                http_as(&user, &node).send(&verb, &path, body)
            };
            let unprivileged = ann.send(&verb, &path, body);
            match route.as_str() {
                "get /v1/settings" => assert_eq!(unprivileged.status, 200),
                "get /v1/user" => assert!(unprivileged.body.starts_with(r#"{"name":"ann","limited":true,"#)),
                _ if needs.is_empty() => assert_eq!(unprivileged.body, "[]", "{route}"),
                _ if route.contains("{table}") => drop(unprivileged.assert_problem(404, "that you may see")),
                _ => assert_eq!(unprivileged.assert_problem(403, "\"ann\" lacks the right")["code"], "denied"),
            }
            assert_eq!(head(), before, "{route} has committed something");
            (0..needs.len())
                .filter(|_| needs.len() > 1)
                .for_each(|index| drop(attempt(Some(index)).assert_problem(403, "lacks")));
            let allowed = attempt(None);
            assert!(allowed.status < 300, "{route}: {allowed:?}");
            if route == "delete /v1/topics/{topic}" {
                secured.siltlog.create_topic("t", 1);
            } else if route == "delete /v1/tables/{table}" {
                secured.run("table sync");
                secured.run("table create t");
            }
            secured.run("group reset g --topic t --to start --yes");
        }
    }
    open.sort();
    assert_eq!(open, [("/healthz", 200), ("/readyz", 200)]);
    secured.run("acl add ann --topic fresh --allow write");
    ann.post("/v1/topics/fresh/records", "{}").assert_problem(403, "create");
}

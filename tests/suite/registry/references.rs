//! Tests that a schema's references always mean the schemas that it was registered with.

use serde_json::json;

use super::{TestEnv, record, referring_to, referring_twice, run_json, with};

#[test]
fn a_schema_is_another_one_if_its_reference_has_come_to_mean_another() {
    let (env, copy) = (TestEnv::new(), TestEnv::new());
    let (registry, outer) = (&env.registry, referring_to("inner", 1));
    let register = |fields| {
        registry.register("inner", record(fields));
        registry.call("POST /subjects/outer/versions", outer.clone()).ok()
    };
    let purge = |env: &TestEnv| {
        for subject in ["outer", "inner"] {
            env.siltlog.run(&["schema", "delete", subject, "--permanent", "--yes"]).success();
        }
    };
    let first = register(&["cents", "tax"]);
    run_json(&copy.siltlog, &format!("schema import --from {}", env.url()));
    assert_eq!(copy.registry.call("POST /subjects/again/versions", outer.clone()).ok(), first);
    purge(&env);
    assert_ne!(register(&["tax", "cents"])["guid"], first["guid"]);

    let under_old_id = with(outer.clone(), json!({"id": first["id"]}));
    registry.call("PUT /mode/restored", json!({"mode": "IMPORT"})).ok();
    registry.refuses("POST /subjects/restored/versions", under_old_id.clone(), 42205, "belonged to another schema");
    purge(&env);
    registry.register("inner", record(&["cents", "tax"]));
    assert_eq!(registry.call("POST /subjects/restored/versions", under_old_id).ok(), first);
}

#[test]
fn one_name_cannot_lead_to_two_schemas() {
    let env = TestEnv::new();
    for (subject, field) in [("inner", "x?"), ("inner", "y?"), ("same", "x?")] {
        env.registry.register(subject, record(&[field]));
    }
    env.registry.register("outer", referring_to("inner", 1));
    let both = r#""R" leads to two different schemas, version 1 of "inner" and version 2 of "inner""#;
    for request in ["POST /subjects/top/versions", "POST /compatibility/subjects/top/versions"] {
        env.registry.refuses(request, referring_twice("inner", 2), 42201, both);
    }
    env.registry.register("top", referring_twice("inner", 1));
    env.registry.register("top", referring_twice("same", 1));
}

//! Tests the routes for topics and groups, whose responses must match what the commands show.

use serde_json::json;

use super::{RECORDS, TestEnv, column, numbered};

#[test]
fn a_topic_is_created_altered_deleted_and_restored() {
    let env = TestEnv::new(1);
    let (http, new) = (&env.http, json!({"name": "u", "partitions": 2, "config": {"retention.ms": 3_600_000}}));
    let created = http.post("/v1/topics", new.to_string());
    assert_eq!((created.expect(201), &*created.headers["location"]), (env.json("topic describe u"), "/v1/topics/u"));
    http.post("/v1/topics", new.to_string()).assert_problem(409, "u");
    http.post("/v1/topics", r#"{"name": "v", "config": {"retention.mss": 1}}"#).assert_problem(422, "retention.mss");
    http.post("/v1/topics", r#"{"name": "v", "partition": 1}"#).assert_problem(400, "partition");
    assert_eq!(http.get("/v1/topics").ok(), env.json("topic list"));

    let patch = |body: &str| http.send("PATCH", "/v1/topics/u", body);
    patch(r#"{"partitions": 1, "config": {"retention.ms": 5}}"#).assert_problem(422, "partitions");
    assert_eq!(env.json("topic describe u")["config"]["retention.ms"], "3600000");
    let altered = patch(r#"{"partitions": 3, "config": {"retention.ms": null, "cleanup.policy": "compact"}}"#).ok();
    assert_eq!((&altered, column(&altered["partitions"], "partition").len()), (&env.json("topic describe u"), 3));
    assert!(altered["config"]["cleanup.policy"] == "compact" && altered["config"]["retention.ms"] != "3600000");
    http.post("/v1/topics/u/records", r#"{"value": "a"}"#).assert_problem(422, "key");

    http.post(RECORDS, numbered(0..5, 1)).ok();
    assert_eq!(http.post("/v1/topics/t/preview", r#"{"config": {"retention.ms": 1}}"#).ok()["offsets"], 5);
    http.send("DELETE", "/v1/topics/t", "").expect(204);
    http.get("/v1/topics/t").assert_problem(404, "t");
    http.post("/v1/topics/t/restore", r#"{"as": "back"}"#).expect(204);
    http.post("/v1/topics/back/restore", "{}").assert_problem(409, "not been deleted");
    assert_eq!(env.consume("back").len(), 5);
    http.send("DELETE", "/v1/topics/back?purge=true", "").expect(204);
    http.post("/v1/topics/back/restore", "{}").assert_problem(404, "back");

    http.get("/v1/topic").assert_problem(404, "");
    let wrong = http.send("PUT", "/v1/topics", "");
    assert!(wrong.assert_problem(405, "").is_object() && wrong.headers["allow"].contains("POST"));
}

#[test]
fn a_group_of_any_name_is_reset_held_and_deleted() {
    let env = TestEnv::new(2);
    let (http, group) = (&env.http, "/v1/groups/a%2Fb%3F%25");
    http.post(RECORDS, numbered(0..20, 2)).ok();
    let reset = |body: serde_json::Value| http.post(&format!("{group}/offsets"), body.to_string());
    reset(json!({"topic": "t", "to": 4, "dry_run": true})).ok();
    http.get(group).assert_problem(404, "a/b?%");
    reset(json!({"topic": "t", "to": 4.0})).ok();
    reset(json!({"topic": "t", "to": "2026-01-01T00:00:15Z", "partition": 1})).ok();
    reset(json!({"topic": "t", "to": 11})).assert_problem(422, "past the end");
    http.send("PUT", &format!("{group}/hold"), r#"{"max": "2d"}"#).expect(204);

    let (by_http, by_command) = (http.get(group).ok(), env.json("group describe a/b?%"));
    assert_eq!(
        (column(&by_http["partitions"], "lag").iter().filter_map(|lag| lag.as_u64()).sum(), &by_http["hold_seconds"]),
        (9_u64, &by_command["hold_seconds"])
    );
    assert_eq!(column(&by_http["partitions"], "committed"), column(&by_command["partitions"], "committed"));
    assert!(by_http.as_object().unwrap().keys().eq(by_command.as_object().unwrap().keys()));
    assert_eq!(column(&http.get("/v1/groups").ok(), "group"), ["a/b?%"]);
    assert_eq!(http.get("/v1/groups?topic=other").ok(), json!([]));

    http.send("DELETE", &format!("{group}/hold"), "").expect(204);
    assert!(by_http["hold_seconds"].is_number() && http.get(group).ok()["hold_seconds"].is_null());
    http.send("DELETE", group, "").expect(204);
    assert_eq!(env.json("group list"), json!([]));
}

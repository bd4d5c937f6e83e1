//! Tests the routes under `/v1/tables`, and the tables' metrics.

use std::collections::BTreeMap;

use serde_json::json;
use siltlog_rig::{Http, Store, wait_for};

use super::{RECORDS, TestEnv, column};

fn without_compactor() -> TestEnv {
    TestEnv::on(Store::directory(), 2, &["--roles", "writer,reader"])
}

#[test]
fn a_table_is_created_described_previewed_and_deleted_as_the_commands_do_it() {
    let env = without_compactor();
    let http = &env.http;
    http.post(RECORDS, r#"[{"key": "a", "value": {"n": 1}}, {"key": "a", "value": {"n": 2}}]"#).ok();
    let form = json!({"topic": "t", "name": "latest", "upsert": true, "order_by": "time", "partition_by": "month",
        "schema": {"n": "double"}, "every": "10s", "retention": "90d", "keep_snapshots": "1h"});
    let response = http.post("/v1/tables", form.to_string());
    let created = response.expect(201);
    assert_eq!(response.headers["location"], "/v1/tables/latest");
    let expected = json!({"upsert": true, "order_by": "time", "partition_by": "month", "every_ms": 10_000, "lag": 2,
        "retention_ms": 7_776_000_000_i64, "keep_snapshots_ms": 3_600_000, "rows": 0});
    expected.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&created[name], value, "{name}"));

    env.run("table sync");
    let described = http.get("/v1/tables/latest").ok();
    assert_eq!((&described, &described["rows"]), (&env.json("table describe latest"), &json!(1)));
    assert!(described["columns"].as_array().unwrap().contains(&json!({"name": "n", "type": "double"})));
    assert_eq!(http.get("/v1/tables").ok(), env.json("table list"));
    assert_eq!(column(&http.get("/v1/tables?topic=t").ok(), "name"), ["latest"]);
    assert_eq!(http.get("/v1/tables?topic=latest").ok(), json!([]));

    env.run("topic trim t --before end --yes");
    let preview = http.send("DELETE", "/v1/tables/latest?dry_run=true", "").ok();
    assert_eq!((&preview["needs_confirmation"], &preview["offsets_only_in_table"]), (&json!(true), &json!(2)));
    http.send("DELETE", "/v1/tables/latest", r#"{"dry_run": true}"#).assert_problem(400, "query");
    assert_eq!(
        http.send("DELETE", "/v1/tables/latest?id=other", "").assert_problem(409, "no longer")["code"],
        "changed"
    );
    assert_eq!(http.get("/v1/tables/latest").ok()["rows"], 1);
    http.send("DELETE", &format!("/v1/tables/latest?id={}", created["id"].as_str().unwrap()), "").expect(204);
    assert_eq!(http.get("/v1/tables/latest").assert_problem(404, "latest")["code"], "no_such_table");
    env.run("table sync");
    assert!(env.store.list("tables").iter().all(|key| !key.ends_with(".parquet")));
}

#[test]
fn a_bad_request_creates_no_table_and_kept_files_are_adopted() {
    let env = without_compactor();
    let (http, elsewhere) = (&env.http, env.store.scratch().join("elsewhere"));
    for (form, status, text) in [
        (json!({"topic": "t", "to": elsewhere}), 422, "only to `siltlog table create`"),
        (json!({"topic": "t", "registry": format!("http://{}", env.node.http_address())}), 422, "only to"),
        (json!({"topic": "t", "name": "../manifest"}), 422, "name"),
        (json!({"topic": "t", "every": "soon"}), 422, "every"),
        (json!({"topic": "t", "order_by": "time"}), 422, "upsert"),
        (json!({"topic": "t", "schema": {"n": "no such type"}}), 422, "schema"),
        (json!({"topic": "t", "upsrt": true}), 400, "upsrt"),
        (json!({"topic": "nope"}), 404, "nope"),
    ] {
        http.post("/v1/tables", form.to_string()).assert_problem(status, text);
    }
    let reader = env.siltlog.serve(&["--roles", "reader"]);
    reader.http().post("/v1/tables", r#"{"topic": "t"}"#).assert_problem(403, "not a writer");
    assert_eq!((http.get("/v1/tables").ok(), elsewhere.exists()), (json!([]), false));

    http.post(RECORDS, "{}").ok();
    http.post("/v1/tables", r#"{"topic": "t"}"#).expect(201);
    assert_eq!(http.post("/v1/tables", r#"{"topic": "t"}"#).assert_problem(409, "exists")["code"], "table_exists");
    env.run("table sync");
    reader.http().send("DELETE", "/v1/tables/t", "").assert_problem(403, "not a writer");
    http.send("DELETE", "/v1/tables/t?keep_files=true", "").expect(204);
    assert_eq!(http.post("/v1/tables", r#"{"topic": "t", "upsert": true}"#).expect(409)["code"], "conflict");
    env.run("topic trim t --before end --yes");
    http.post("/v1/tables", r#"{"topic": "t"}"#).expect(201);
    env.run("table sync");
    assert_eq!(http.get("/v1/tables/t").ok()["rows"], 1);
}

/// Waits until the table `t` has this value for a metric, and returns all of its metrics by their short names.
fn metrics_once(http: &Http, name: &str, value: f64) -> BTreeMap<String, f64> {
    wait_for(&format!("{name} is {value}"), || {
        let page = http.get("/metrics").body;
        let series = page.lines().filter_map(|line| line.strip_prefix("siltlog_table_")?.split_once(r#"{table="t"} "#));
        let metrics = BTreeMap::from_iter(series.map(|(name, value)| (name.to_owned(), value.parse().unwrap())));
        Some(metrics).filter(|metrics| metrics.get(name) == Some(&value))
    })
}

#[test]
fn metrics_show_a_tables_lag_size_losses_and_problem() {
    let env = without_compactor();
    let record = |value: &str| format!(r#"{{"partition": 0, "timestamp": 1000, "value": {value}}}"#);
    env.http.post(RECORDS, record("{}")).ok();
    env.run("table create t --every 5m");
    env.http.post(RECORDS, ["{}", r#"{"n": 1}"#, r#"{"n": 2}"#, r#""not JSON""#].map(record).concat()).ok();
    env.run("topic trim t --partition 0 --before 2 --yes");
    let behind = metrics_once(&env.http, "lag_records", 3.0);
    assert!((0.001..1e6).contains(&behind["lag_seconds"]) && behind["interval_seconds"] == 300.0, "{behind:?}");

    env.run("table sync");
    let (synced, described) = (metrics_once(&env.http, "lag_records", 0.0), env.json("table describe t"));
    for (name, value) in [("rows", 4.0), ("raw_records", 1.0), ("missed_offsets", 1.0), ("lag_seconds", 0.0)] {
        assert_eq!(synced[name], value, "{name}");
    }
    for name in ["bytes", "data_files", "delete_files"] {
        assert_eq!(Some(synced[name]), described[name].as_f64(), "{name}");
    }
    assert_eq!(synced["problem"], 0.0);

    env.run("topic delete t --yes");
    env.siltlog.create_topic("t", 1);
    drop(env.siltlog.run(&["table", "sync"]));
    metrics_once(&env.http, "problem", 1.0);
}

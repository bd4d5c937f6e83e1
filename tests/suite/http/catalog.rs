//! Tests the Iceberg REST catalog with plain requests. `security/catalog.rs` covers its logins.

use serde_json::{Value, json};
use siltlog_rig::{Faults, HttpResponse, Store, Tool, skipped_without};

use super::{RECORDS, TestEnv};

const TABLES: &str = "/iceberg/v1/namespaces/siltlog/tables";
const TABLE: &str = "/iceberg/v1/namespaces/siltlog/tables/t";
const NO_COMPACTOR: [&str; 2] = ["--roles", "writer,reader"];

#[track_caller]
fn assert_error(response: &HttpResponse, status: u16, kind: &str, text: &str) {
    let error = &response.expect(status)["error"];
    assert_eq!((&error["type"], &error["code"]), (&kind.into(), &status.into()), "{error}");
    assert!(error["message"].as_str().unwrap().contains(text), "no {text:?} in {error}");
    assert_eq!(response.headers["content-type"], "application/json");
}

fn total_records(loaded: &Value) -> &str {
    let metadata = &loaded["metadata"];
    let mut snapshots = metadata["snapshots"].as_array().unwrap().iter();
    let current = snapshots.find(|snapshot| snapshot["snapshot-id"] == metadata["current-snapshot-id"]).unwrap();
    current["summary"]["total-records"].as_str().unwrap()
}

#[test]
fn every_role_serves_the_newest_version_at_once_whatever_the_hint_says() {
    let env = TestEnv::on(Store::directory(), 1, &NO_COMPACTOR);
    let reader = env.siltlog.serve(&["--roles", "reader"]);
    let catalogs = [env.http.clone(), reader.http()];
    env.run("table create t --no-sync");
    for http in &catalogs {
        assert_eq!(http.get(TABLES).ok(), json!({"identifiers": [{"namespace": ["siltlog"], "name": "t"}]}));
        assert_error(&http.get(TABLE), 404, "NoSuchTableException", "first sync");
    }
    for rows in 1..=3 {
        env.http.post(RECORDS, r#"{"value": {"n": 1}}"#).ok();
        env.run("table sync");
        env.store.write("tables/t/metadata/version-hint.text", "1");
        for http in &catalogs {
            let loaded = http.get(&format!("{TABLE}?snapshots=all")).ok();
            assert_eq!(total_records(&loaded), rows.to_string());
            let key = loaded["metadata-location"].as_str().unwrap().split_once("/store/").unwrap().1;
            assert_eq!(loaded["metadata"], serde_json::from_slice::<Value>(&env.store.read(key)).unwrap());
            assert_eq!(http.send("HEAD", TABLE, "").status, 204);
        }
    }
    // The files are still there, so only the state says that the table is gone.
    env.run("table delete t --keep-files --yes");
    for http in &catalogs {
        assert_error(&http.get(TABLE), 404, "NoSuchTableException", "no table \"t\"");
        assert_eq!(http.send("HEAD", TABLE, "").status, 404);
        assert_eq!(http.get(TABLES).ok(), json!({"identifiers": []}));
    }
}

#[test]
fn there_is_one_namespace_and_every_write_is_refused() {
    let env = TestEnv::on(Store::directory(), 1, &NO_COMPACTOR);
    let http = &env.http;
    env.run("table create t");
    let config = http.get("/iceberg/v1/config?warehouse=any").ok();
    assert_eq!((&config["defaults"], &config["overrides"]), (&json!({}), &json!({})));
    for endpoint in config["endpoints"].as_array().unwrap() {
        let (method, path) = endpoint.as_str().unwrap().split_once(' ').unwrap();
        let path = path.replace("/{prefix}", "").replace("{namespace}", "siltlog").replace("{table}", "t");
        assert_eq!(http.send(method, &format!("/iceberg{path}"), "").status, if method == "HEAD" { 204 } else { 200 });
    }
    assert_eq!(http.get("/iceberg/v1/namespaces?pageToken=").ok(), json!({"namespaces": [["siltlog"]]}));
    assert_eq!(http.get("/iceberg/v1/namespaces?parent=siltlog").ok(), json!({"namespaces": []}));
    for path in ["?parent=other", "/other", "/other/tables"] {
        assert_error(&http.get(&format!("/iceberg/v1/namespaces{path}")), 404, "NoSuchNamespaceException", "other");
    }
    assert_error(&http.get("/iceberg/v1/namespaces/siltlog%1Ft/tables/snapshots"), 404, "NoSuchTableException", "");
    assert_error(&http.get("/iceberg/v1/namespaces/siltlog/views"), 404, "NotFoundException", "no such route");
    assert_error(&http.get(&format!("{TABLES}/%ff")), 400, "BadRequestException", "path");
    assert_error(&http.with_header("origin", "http://elsewhere").get(TABLE), 403, "ForbiddenException", "own pages");

    let before = env.store.sizes("");
    for (method, path) in [
        ("POST", TABLES),
        ("POST", TABLE),
        ("DELETE", TABLE),
        ("POST", "/iceberg/v1/namespaces"),
        ("DELETE", "/iceberg/v1/namespaces/siltlog"),
        ("POST", "/iceberg/v1/tables/rename"),
        ("POST", "/iceberg/v1/transactions/commit"),
    ] {
        assert_error(&http.send(method, path, ""), 403, "ForbiddenException", "read-only");
    }
    assert_eq!(http.post(&format!("{TABLE}/metrics"), "").status, 204);
    assert_eq!(env.store.sizes(""), before);
    let issued = http.post("/iceberg/v1/oauth/tokens", "grant_type=client_credentials&client_secret=unneeded").ok();
    http.with_header("authorization", &format!("Bearer {}", issued["access_token"].as_str().unwrap())).get(TABLE).ok();
}

#[test]
fn damaged_metadata_is_an_error_and_not_the_version_before_it() {
    let env = TestEnv::on(Store::directory(), 1, &NO_COMPACTOR);
    env.run("table create t");
    for _ in 0..2 {
        env.http.post(RECORDS, "{}").ok();
        env.run("table sync");
    }
    let loaded = env.http.get(TABLE).ok();
    let key = loaded["metadata-location"].as_str().unwrap().split_once("/store/").unwrap().1;
    env.store.write(key, &env.store.read(key)[..100]);
    assert_error(&env.http.get(TABLE), 500, "ServiceFailureException", key.rsplit('/').next().unwrap());
}

#[test]
fn clients_learn_the_endpoint_but_no_key_and_get_no_table_in_an_outage() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let env = TestEnv::on(Store::proxied(), 1, &NO_COMPACTOR);
    env.run("table create t");
    let endpoint = format!("http://{}", env.store.s3_address().unwrap());
    let defaults = json!({"s3.endpoint": endpoint, "s3.path-style-access": "true", 
        "s3.region": "us-east-1", "client.region": "us-east-1"});
    assert_eq!(env.http.get("/iceberg/v1/config").ok()["defaults"], defaults);
    assert_eq!(env.http.get(TABLE).ok()["config"], json!({}));

    env.store.proxy().inject(Faults { outage: true, ..Faults::default() });
    let refusal = env.http.get(TABLE);
    assert_error(&refusal, 503, "ServiceUnavailableException", "");
    assert_eq!(refusal.headers["retry-after"], "1");
}

//! Tests the logins of the Iceberg catalog, and who may see and read a table.

use serde_json::{Value, json};
use siltlog_rig::{
    Http, Node, Process, Store, Tool, engines, heavy_test_lock, iceberg_spark, skipped_without, wait_until,
};

use super::{PASSWORD, SecuredStore, http_as, with_login};

const TOKENS: &str = "/iceberg/v1/oauth/tokens";
const TABLES: &str = "/iceberg/v1/namespaces/siltlog/tables";
const TABLE: &str = "/iceberg/v1/namespaces/siltlog/tables/t";
const NO_COMPACTOR: [&str; 2] = ["--roles", "writer,reader"];

/// A store with a table `t` of one row, whose topic `ann` may read.
fn with_table(store: Store) -> SecuredStore {
    let secured = SecuredStore::on(store);
    secured.siltlog.run_with_input(&["produce", "t"], r#"{"city": "Tromsø"}"#).success();
    for line in ["table create t", "acl add ann --topic t --allow read"] {
        secured.run(line);
    }
    secured
}

fn credentials_form(user: &str, password: &str) -> String {
    let escaped = String::from_iter(password.bytes().map(|byte| format!("%{byte:02X}")));
    format!("grant_type=client_credentials&client_id={user}&client_secret={escaped}&scope=catalog")
}

fn exchange_form(token: &str) -> String {
    format!("grant_type=urn:ietf:params:oauth:grant-type:token-exchange&subject_token={token}")
}

fn token_from(http: &Http, form: &str) -> String {
    http.post(TOKENS, form).ok()["access_token"].as_str().unwrap().to_owned()
}

fn with_token(node: &Node, token: &str) -> Http {
    node.http().with_header("authorization", &format!("Bearer {token}"))
}

#[test]
fn a_token_opens_only_the_catalog_at_any_node_until_its_password_or_its_user_goes() {
    let secured = with_table(Store::directory());
    let (issuer, other) = (secured.serve(&NO_COMPACTOR), secured.serve(&["--roles", "reader"]));
    let anonymous = issuer.http();
    for path in ["/iceberg/v1/config", TABLES, TABLE, "/iceberg/v1/no/such/route"] {
        for http in [&anonymous, &with_token(&issuer, "ann")] {
            assert_eq!(http.get(path).expect(401)["error"]["type"], "NotAuthorizedException");
        }
    }
    let wrong = anonymous.post(TOKENS, credentials_form("ann", "guess")).expect(401);
    assert_eq!(wrong["error"], "invalid_client");
    assert_eq!(anonymous.post(TOKENS, credentials_form("nobody", "guess")).expect(401), wrong);
    assert_eq!(anonymous.post(TOKENS, "grant_type=client_credentials").expect(401)["error"], "invalid_client");
    assert_eq!(anonymous.post(TOKENS, "grant_type=password").expect(400)["error"], "unsupported_grant_type");
    assert_eq!(anonymous.post(TOKENS, "{}").expect(400)["error"], "invalid_request");

    let first = token_from(&anonymous, &credentials_form("ann", PASSWORD));
    let by_basic = token_from(&http_as("ann", &issuer), "grant_type=client_credentials");
    let renewed = token_from(&other.http(), &exchange_form(&first));
    for token in [&first, &by_basic, &renewed] {
        with_token(&other, token).get(TABLE).ok();
        with_token(&other, token).get("/v1/topics").assert_problem(401, "Basic");
        assert_eq!(with_token(&other, token).get("/registry/subjects").status, 401);
    }
    http_as("ann", &other).get(TABLE).ok();

    secured.siltlog.run_with_input(&["user", "alter", "ann", "--password"], "another password").success();
    let second = token_from(&with_login(&anonymous, "ann", "another password"), &exchange_form(&first));
    with_token(&other, &second).get(TABLE).ok();
    with_token(&other, &renewed).get(TABLE).expect(401);
    other.http().post(TOKENS, exchange_form(&first)).expect(401);

    secured.run("user delete ann");
    secured.siltlog.run_with_input(&["user", "add", "ann", "--admin"], "another password").success();
    wait_until("the token has ended", || {
        let status = with_token(&other, &second).get(TABLE).status;
        assert_ne!(status, 200);
        status == 401
    });
    assert!([&first, &second].iter().all(|token| !(issuer.log() + &other.log()).contains(*token)));
}

#[test]
fn a_table_has_the_acls_of_its_topics_name_unless_another_topic_has_taken_that() {
    let secured = with_table(Store::directory());
    for (user, acl) in [("viewer", "t --allow describe"), ("auditor", "* --allow read"), ("bob", "moved --allow read")]
    {
        secured.run(&format!("user add {user}"));
        secured.run(&format!("acl add {user} --topic {acl}"));
        secured.run(&format!("acl add {user} --cluster --allow describe"));
    }
    let node = secured.serve(&NO_COMPACTOR);
    let assert_statuses = |expected: [u16; 4]| {
        for (user, status) in ["ann", "viewer", "auditor", "bob"].into_iter().zip(expected) {
            let (http, is_visible) = (http_as(user, &node), status != 404);
            assert_eq!([TABLE, "/v1/tables/t"].map(|path| http.get(path).status), [status; 2], "{user}");
            assert_eq!(http.get(TABLES).ok() != json!({"identifiers": []}), is_visible, "{user}");
            assert_eq!(http.get("/v1/tables").ok() != json!([]), is_visible, "{user}");
            assert!(user == "ann" || http.get("/metrics").body.contains(r#"{table="t"}"#) == is_visible, "{user}");
        }
    };
    assert_statuses([200, 403, 200, 404]);
    secured.run("topic delete t --yes");
    assert_statuses([200, 403, 200, 404]);
    secured.siltlog.create_topic("t", 1);
    assert_statuses([404, 404, 200, 404]);
    secured.run("topic restore t --as moved");
    assert_statuses([404, 404, 200, 200]);
    secured.run("topic delete moved --purge --yes");
    secured.run("compact --gc-grace 0s");
    assert_statuses([404, 404, 200, 200]);
}

/// The lines that the console would show `ann` for reading the table through the catalog, with her login filled in.
fn queries_of(node: &Node) -> Vec<Value> {
    let path = format!("/v1/tables/t?catalog_url=http://{}/iceberg", node.http_address());
    let queries = http_as("ann", node).get(&path).ok()["queries"]["catalog"].to_string();
    serde_json::from_str(&queries.replace("USER", "ann").replace("PASSWORD", PASSWORD)).unwrap()
}

#[test]
fn duckdb_polars_and_pyiceberg_log_in_with_the_lines_that_the_console_shows() {
    if skipped_without(&[Tool::Engines, Tool::Minio]) {
        return;
    }
    let (_turn, secured) = (heavy_test_lock(), with_table(Store::minio()));
    let node = secured.serve(&NO_COMPACTOR);
    let queries = Vec::from_iter(queries_of(&node).into_iter().filter(|query| query["engine"] != "Spark"));
    let mut script = engines("pasted_queries.py");
    script.envs(secured.store.env()).env("HOME", secured.store.scratch()).arg("Tromsø");
    assert_eq!(Process::run(&mut script, json!(queries).to_string()).success(), "DuckDB\nPolars\npyiceberg\n");
}

#[test]
#[ignore = "needs Spark"]
fn spark_logs_in_with_the_lines_that_the_console_shows() {
    if skipped_without(&[Tool::Iceberg, Tool::Minio]) {
        return;
    }
    let (_turn, secured) = (heavy_test_lock(), with_table(Store::minio()));
    let node = secured.serve(&NO_COMPACTOR);
    let queries = Vec::from_iter(queries_of(&node).into_iter().filter(|query| query["engine"] == "Spark"));
    let mut script = iceberg_spark("pasted_queries.py", secured.store.scratch());
    script.envs(secured.store.env()).arg("Tromsø");
    assert_eq!(Process::run(&mut script, json!(queries).to_string()).success(), "Spark\n");
}

//! Tests the registry on several nodes, on its own port, and on a store that has not been upgraded.

use serde_json::Value::Null;
use serde_json::json;
use siltlog_rig::{Http, Siltlog, Store, repository, unused_address};

use super::{Registry, TestEnv, record};
use crate::BINARY;

#[test]
fn a_reader_knows_at_once_what_a_writer_has_acknowledged_and_sends_changes_there() {
    let env = TestEnv::new();
    let reader_node = env.siltlog.serve(&["--roles", "reader"]);
    let (writer, reader) = (&env.registry, Registry(reader_node.http()));
    for round in 1..=10 {
        let body = record(&[&format!("f{round}?")]);
        assert_eq!(writer.register("s", body.clone()), round);
        match round % 3 {
            0 => assert_eq!(reader.get(&format!("/schemas/ids/{round}"))["id"], round),
            1 => assert_eq!(reader.get("/subjects/s/versions/latest")["id"], round),
            _ => assert_eq!(reader.register("s", body), round),
        }
    }
    let writer_address = env.node.http_address();
    reader.refuses("POST /subjects/s/versions", record(&["new?"]), 40301, writer_address);
    reader.refuses("DELETE /subjects/s", Null, 40301, writer_address);
    reader.refuses("PUT /config", json!({"compatibility": "NONE"}), 40301, writer_address);
}

#[test]
fn of_two_racing_schemas_that_contradict_each_other_only_one_is_accepted() {
    let env = TestEnv::new();
    let second = env.siltlog.serve(&["--roles", "writer"]);
    for round in 0..10 {
        let path = format!("/registry/subjects/s{round}/versions");
        let pending = [(&env.node, "x"), (&second, "y")]
            .map(|(node, field)| node.http().begin("POST", &path, record(&[field]).to_string()).unwrap());
        let mut statuses = pending.map(|pending| pending.response().unwrap().status);
        statuses.sort();
        assert_eq!(statuses, [200, 409]);
    }
}

#[test]
fn the_registrys_own_port_serves_it_at_the_root_and_serves_nothing_else() {
    let (store, address) = (Store::directory(), unused_address());
    let node = Siltlog::new(BINARY, &store).serve(&["--registry-listen", &address]);
    let http = Http::new(&address);
    assert_eq!(http.post("/subjects/s/versions", record(&["x"]).to_string()).ok()["id"], 1);
    assert_eq!([http.get("/subjects").ok(), Registry(node.http()).get("/subjects")], [json!(["s"]), json!(["s"])]);
    assert_eq!(http.get("/").ok(), json!({}));
    assert_eq!(http.get("/v1/topics").expect(404)["error_code"], 404);
    assert_eq!(http.with_header("origin", "https://pages.example").get("/subjects").expect(403)["error_code"], 40301);
}

#[test]
fn a_store_of_the_first_level_asks_for_an_upgrade() {
    let store = Store::directory();
    let (siltlog, fixture) = (Siltlog::new(BINARY, &store), repository("tests/fixtures/format-1/young"));
    siltlog.run_script(&format!("cp -R '{fixture}'/. \"$SILTLOG_STORE\"")).success();
    let node = siltlog.serve(&["--roles", "writer"]);
    let registry = Registry(node.http());
    assert_eq!(registry.get("/subjects"), json!([]));
    registry.refuses("POST /subjects/s/versions", record(&["x"]), 42205, "siltlog upgrade");
    registry.refuses("PUT /config", json!({"compatibility": "NONE"}), 42205, "siltlog upgrade");
    siltlog.run_with_input(&["schema", "add", "s", "-"], "\"int\"").assert_fails(1, "siltlog upgrade");
    siltlog.run(&["acl", "add", "ann", "--subject", "s", "--allow", "read"]).assert_fails(1, "siltlog upgrade");
    siltlog.run(&["upgrade"]).success();
    assert_eq!(registry.register("s", record(&["x"])), 1);
}

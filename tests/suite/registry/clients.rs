//! Runs confluent-kafka's serializers and franz-go's `sr` client, unchanged, against the registry.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use siltlog_rig::{Node, Process, Siltlog, Store, Tool, franz_registry, python, skipped_without, unused_address};

use super::{Registry, TestEnv};
use crate::BINARY;

/// A writer, and the URL of a registry port that it keeps across restarts.
fn start_writer(store: &Store) -> (Node, String) {
    let address = unused_address();
    let node = Siltlog::new(BINARY, store).serve(&["--roles", "writer,reader", "--registry-listen", &address]);
    (node, format!("http://{address}"))
}

fn serializers(command: &str, node: &Node, url: &str, args: &[&str]) -> Process {
    Process::spawn(python("serializers.py").args([command, node.address(), url]).args(args))
}

#[test]
fn confluent_kafkas_serializers_race_on_two_writers_and_outlive_a_kill() {
    if skipped_without(&[Tool::Python]) {
        return;
    }
    let store = Store::directory();
    let [(mut first, first_url), (second, _)] = [(); 2].map(|()| start_writer(&store));
    let second_url = format!("http://{}/registry/", second.http_address());
    let racers = [(&first, &first_url), (&second, &second_url)]
        .map(|(node, url)| serializers("produce", node, url, &["prefix", "register"]));
    let [ids, rival_ids] = racers.map(|racer| racer.finish().success());
    assert_eq!(ids, rival_ids);
    let listed = Registry(second.http()).get("/schemas");
    let subjects =
        Vec::from_iter(listed.as_array().unwrap().iter().map(|version| version["subject"].as_str().unwrap()));
    assert_eq!(
        subjects,
        ["avro-money", "avro-value", "json-money", "json-value", "protobuf-value", "shop/money.proto"]
    );

    first.kill();
    first.restart();
    let forms = [["prefix", "look-up"], ["prefix", "latest"], ["header", "register"], ["header", "look-up"]];
    let outputs = forms.map(|form| serializers("produce", &first, &first_url, &form)).map(|run| run.finish().success());
    assert_eq!([&outputs[0], &outputs[1], &outputs[2]], [&ids, &ids, &outputs[3]]);
    let guid = Registry(first.http()).get("/subjects/avro-value/versions/1")["guid"].take();
    assert!(outputs[2].contains(&format!("avro 01{}", guid.as_str().unwrap().replace('-', ""))), "{}", outputs[2]);

    let orders = serializers("consume", &first, &first_url, &["6"]).finish().success();
    let orders = Vec::from_iter(orders.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(orders, vec![json!({"id": "o-1", "total": {"cents": 250}}); 18]);
}

#[test]
fn franz_gos_client_gets_the_answers_that_it_expects() {
    if skipped_without(&[Tool::Go]) {
        return;
    }
    let env = TestEnv::new();
    Process::run(franz_registry().args([&env.url(), "tour"]), []).success();
}

#[test]
fn franz_go_clients_at_two_writers_agree_on_every_id_across_a_kill() {
    if skipped_without(&[Tool::Go]) {
        return;
    }
    const ROUNDS: usize = 20;
    let store = Store::directory();
    let [(mut first, first_url), (second, second_url)] = [(); 2].map(|()| start_writer(&store));
    let mut clients = [(first_url, "left"), (second_url, "right")].map(|(url, name)| {
        let client = Process::spawn(franz_registry().args([&url, "register", "a", "b"]));
        client.write_stdin(String::from_iter((0..ROUNDS).map(|round| format!("shared{round}\n{name}{round}\n"))));
        client
    });
    clients[0].wait_for_line(ROUNDS);
    first.kill();
    first.restart();

    let (registry, mut ids, mut versions) = (Registry(second.http()), BTreeMap::new(), BTreeSet::new());
    for line in clients.map(|client| client.finish().success()).concat().lines() {
        let [field, subject, id, version] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        assert_eq!(*ids.entry(field.to_owned()).or_insert(id.to_owned()), id, "{field} has two ids");
        let stored = registry.get(&format!("/subjects/{subject}/versions/{version}"));
        assert!(
            stored["id"] == id.parse::<i32>().unwrap()
                && stored["schema"].as_str().unwrap().contains(&format!("\"{field}\""))
        );
        versions.insert((subject.to_owned(), version.to_owned()));
    }
    assert_eq!((ids.len(), versions.len()), (3 * ROUNDS, 6 * ROUNDS));
    assert_eq!(registry.get("/subjects/a/versions"), json!(Vec::from_iter(1..=3 * ROUNDS)));
}

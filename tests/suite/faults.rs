//! Real producers lose and duplicate nothing when the store refuses requests, loses responses or goes away. This file
//! also tests a store that ignores put-if-absent, and credentials from AWS profiles.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;
use siltlog_rig::{
    ACCESS_KEY, Client, Fault, Faults, Producer, Record, RequestKind, SECRET_KEY, Siltlog, Store, Tool,
    assert_each_stored_once, assert_keys_kept_order, heavy_test_lock, skipped_without, wait_until,
};

use crate::BINARY;

const IDEMPOTENT: &[&str] = &["enable.idempotence=true"];
/// With no retries, any error that reaches the client fails the test, and any duplicate is the node's doing.
const PLAIN: &[&str] = &["enable.idempotence=false", "retries=0"];

#[test]
fn two_nodes_lose_and_duplicate_nothing_of_idempotent_producers_when_puts_fail() {
    two_nodes_share_a_topic_while_puts_fail(IDEMPOTENT);
}

#[test]
fn two_nodes_lose_and_duplicate_nothing_of_plain_producers_when_puts_fail() {
    two_nodes_share_a_topic_while_puts_fail(PLAIN);
}

fn two_nodes_share_a_topic_while_puts_fail(settings: &[&str]) {
    if skipped_without(&[Tool::Minio, Tool::Java, Tool::Python]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    let store = Store::proxied();
    let (siltlog, proxy) = (Siltlog::new(BINARY, &store), store.proxy());
    siltlog.create_topic("shared", 2);
    let nodes = [(); 2].map(|()| siltlog.serve(&["--flush-interval", "5ms"]));
    let mut java = Client::Java.producer(nodes[0].address(), "shared", settings);
    let mut confluent = Client::Confluent.producer(nodes[1].address(), "shared", settings);

    proxy.inject(Faults { refuse_puts: 0.05, lose_put_replies: 0.05, conflict_puts: 0.02, ..Faults::default() });
    let met_every_fault =
        || [Fault::Refused, Fault::ReplyLost, Fault::Conflict].iter().all(|f| proxy.fault_count(*f) >= 5);
    let mut round = 0;
    while round < 50 || !met_every_fault() {
        // An occasional burst makes faults also hit pipelined requests and flushes of several megabytes.
        let count = if round % 25 == 10 { 20_000 } else { 20 };
        java.send(&Record::series(&format!("java{round}"), count));
        confluent.send(&Record::series(&format!("confluent{round}"), count));
        java.flush();
        confluent.flush();
        round += 1;
    }
    let acknowledged = [java, confluent].map(Producer::finish).concat();
    proxy.clear_faults();

    assert_keys_kept_order(&acknowledged);
    let newcomer = siltlog.serve(&[]);
    for node in nodes.iter().chain([&newcomer]) {
        assert_each_stored_once(&acknowledged, &Client::Confluent.consume(node.address(), "shared"));
    }
}

#[test]
fn a_node_survives_a_store_outage() {
    let cut_off = |store: &mut Store| store.proxy().inject(Faults { outage: true, ..Faults::default() });
    assert_node_survives(cut_off, |store| store.proxy().clear_faults());
}

#[test]
fn a_node_survives_a_restart_of_minio() {
    assert_node_survives(Store::kill_minio, Store::restart_minio);
}

#[test]
fn a_node_survives_a_period_of_denied_access() {
    let deny = |store: &mut Store| store.proxy().inject(Faults { deny: true, ..Faults::default() });
    assert_node_survives(deny, |store| store.proxy().clear_faults());
}

fn assert_node_survives(break_store: impl Fn(&mut Store), restore_store: impl Fn(&mut Store)) {
    if skipped_without(&[Tool::Minio, Tool::Python]) {
        return;
    }
    let mut store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("orders", 3);
    let node = siltlog.serve(&[]);
    let mut producer = Client::Confluent.producer(node.address(), "orders", IDEMPOTENT);
    producer.send(&Record::series("before", 100));
    producer.flush();

    break_store(&mut store);
    store.proxy().clear();
    producer.send(&Record::series("during", 100));
    wait_until("the node has retried many times", || {
        RequestKind::ALL.iter().map(|kind| store.proxy().totals(*kind).requests).sum::<u64>() >= 15
            && store.proxy().totals(RequestKind::Put).requests >= 1
    });
    assert_eq!(producer.acknowledged(), 100, "records were acknowledged that cannot be in the store");
    restore_store(&mut store);
    producer.send(&Record::series("after", 100));

    let acknowledged = producer.finish();
    assert_keys_kept_order(&acknowledged);
    assert_each_stored_once(&acknowledged, &Client::Confluent.consume(node.address(), "orders"));
}

#[test]
fn a_store_that_ignores_put_if_absent_is_refused() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    store.proxy().inject(Faults { ignore_if_none_match: true, ..Faults::default() });

    Siltlog::new(BINARY, &store).serve_until_refused(&[]).assert_fails(1, "put-if-absent");

    assert_eq!(store.list("manifest"), [""; 0]);
}

#[test]
fn an_idle_node_makes_no_put() {
    if skipped_without(&[Tool::Minio, Tool::Python]) {
        return;
    }
    let store = Store::proxied();
    let node = Siltlog::new(BINARY, &store).serve(&[]);
    Client::Confluent.produce(node.address(), "orders", IDEMPOTENT, &Record::series("order", 100));

    store.proxy().clear();
    wait_until("the node has polled ten times", || store.proxy().totals(RequestKind::Get).requests >= 10);

    let writes: Vec<_> =
        store.proxy().requests().into_iter().filter(|request| request.kind == RequestKind::Put).collect();
    assert!(writes.is_empty(), "{writes:?}");
}

#[test]
fn credentials_come_from_an_aws_profile() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let profiles = format!(
        "[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = not-the-secret\n\
         [logs]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    );
    let by_default = Siltlog::new(BINARY, &store)
        .without_env("AWS_ACCESS_KEY_ID")
        .without_env("AWS_SECRET_ACCESS_KEY")
        .with_env("AWS_SHARED_CREDENTIALS_FILE", &store.scratch_file("credentials", profiles));
    let by_name = by_default.clone().with_env("AWS_PROFILE", "logs");

    by_name.run_with_input(&["produce", "orders"], "one\ntwo\n").success();

    assert_eq!(by_name.run(&["consume", "orders"]).success(), "one\ntwo\n");
    by_default.run(&["consume", "orders"]).assert_fails(1, store.url());
}

#[test]
fn credentials_come_from_a_single_sign_on_profile() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let portal = TcpListener::bind("127.0.0.1:0").unwrap();
    let profile =
        "[default]\nsso_start_url = start\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = logs\n";
    // `aws sso login` leaves this file, which is named by the SHA-1 of the start URL.
    let logins = store.scratch().join(".aws/sso/cache");
    std::fs::create_dir_all(&logins).unwrap();
    let login = r#"{"accessToken":"signed-in","expiresAt":"2999-01-01T00:00:00Z"}"#;
    std::fs::write(logins.join("2b020927d3c6eb407223a1baa3d6ce3597a3f88d.json"), login).unwrap();
    let siltlog = Siltlog::new(BINARY, &store)
        .without_env("AWS_ACCESS_KEY_ID")
        .without_env("AWS_SECRET_ACCESS_KEY")
        .with_env("AWS_CONFIG_FILE", &store.scratch_file("config", profile))
        .with_env("AWS_ENDPOINT_URL_SSO", &format!("http://{}", portal.local_addr().unwrap()));
    let portal_request = std::thread::spawn(move || {
        let (mut socket, _) = portal.accept().unwrap();
        let request: Vec<_> =
            BufReader::new(&socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let keys =
            json!({"accessKeyId": ACCESS_KEY, "secretAccessKey": SECRET_KEY, "expiration": 32_000_000_000_000u64});
        let body = json!({"roleCredentials": keys}).to_string();
        write!(socket, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
        request.join("\n")
    });

    siltlog.create_topic("orders", 1);

    assert!(portal_request.join().unwrap().contains("signed-in"));
}

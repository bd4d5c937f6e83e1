//! Tests TLS certificates, and authentication on the peer channel.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;
use siltlog_rig::{Certificates, Node, Process, Siltlog, Store, Tool, skipped_without, wait_until};

use super::{SecuredStore, http_as, wire_as};
use crate::BINARY;
use crate::wire::{self, Wire, batch};

fn is_trusted(tls: &Certificates, node: &Node) -> bool {
    Process::run(tls.curl().arg(format!("https://{}/healthz", node.http_address())), []).status.success()
}

#[test]
fn a_new_certificate_is_served_without_a_restart_and_a_broken_one_is_not() {
    if skipped_without(&[Tool::Curl]) {
        return;
    }
    let (store, old, new) = (Store::directory(), Certificates::issue(), Certificates::issue());
    let node = Siltlog::new(BINARY, &store).serve(&old.flags().each_ref().map(String::as_str));
    let url = format!("https://{}/v1/topics/t", node.http_address());
    let post =
        |tls: &Certificates| Process::run(tls.curl().args([&format!("{url}/records"), "-d", "{}"]), []).success();
    post(&old);
    let mut tail = Process::spawn(old.curl().args(["--no-buffer", &format!("{url}/tail?from=start&limit=2")]));
    tail.wait_for("it has a record", |tail| tail.stdout().contains("data:").then_some(()));
    assert!(!is_trusted(&new, &node));

    old.replace("node.pem", &new);
    wait_until("the node complains", || node.log().contains("is not the key of the first certificate"));
    assert!(is_trusted(&old, &node));
    old.replace("node.key", &new);
    wait_until("the new one is served", || is_trusted(&new, &node));
    assert!(!is_trusted(&old, &node));
    post(&new);
    let metrics = Process::run(new.curl().arg(format!("https://{}/metrics", node.http_address())), []).success();
    let expiry = metrics.lines().find_map(|line| line.strip_prefix("siltlog_certificate_expiry_timestamp_seconds "));
    assert!(expiry.unwrap().parse::<u64>().unwrap() > std::time::UNIX_EPOCH.elapsed().unwrap().as_secs());

    new.expire();
    old.replace("node.pem", &new);
    wait_until("the node complains", || node.log().contains("node.pem has expired"));
    assert!(is_trusted(&new, &node));
    assert_eq!(tail.finish().success().matches("data:").count(), 2, "an open connection keeps working");
}

#[test]
fn files_that_cannot_be_used_and_clients_that_speak_plain_text_are_told_so() {
    if skipped_without(&[Tool::Curl]) {
        return;
    }
    let (store, tls) = (Store::directory(), Certificates::issue());
    let (siltlog, [certificate, key]) =
        (Siltlog::new(BINARY, &store), ["node.pem", "node.key"].map(|name| tls.path(name)));
    let cut = store.scratch_file("cut", std::fs::read_to_string(&key).unwrap().replacen("-----\n", "", 1));
    let secret = std::fs::read_to_string(&key).unwrap().lines().nth(1).unwrap().to_owned();
    for (certificate, key, cause) in [
        (&*key, &*key, "does not hold certificates in PEM, but a key"),
        (&certificate, &cut, "does not hold a private key"),
        (&certificate, &tls.path("authority.key"), "is not the key of"),
        (&certificate, &secret, "cannot read the --tls-key, which must be a file's path"),
    ] {
        let refusal = siltlog.serve_until_refused(&["--tls-cert", certificate, "--tls-key", key]);
        refusal.assert_fails(1, cause);
        assert!(!refusal.stderr.contains(&secret));
    }
    siltlog.serve_until_refused(&["--tls-cert", &certificate]).assert_fails(2, "--tls-key");

    let node = siltlog.serve(&["--tls-cert", &certificate, "--tls-key", &key]);
    node.http().get("/").assert_problem(400, "use https://");
    let mut wire = Wire::connect(node.address());
    wire.send(&wire::api_versions(), 3);
    assert_eq!(wire.read_frame(), None);
    wait_until("the log says why", || node.log().contains("it spoke plain text, and this port speaks TLS"));
}

fn peer_address(secured: &SecuredStore) -> String {
    let report: Value = serde_json::from_str(&secured.run("inspect")).unwrap();
    report["writers"][0]["peer_address"].as_str().unwrap().to_owned()
}

#[test]
fn the_peer_channel_refuses_a_client_without_the_secret_with_or_without_tls() {
    if skipped_without(&[Tool::Curl]) {
        return;
    }
    let (secured, tls) = (SecuredStore::new(), Certificates::issue());
    let mut plain = secured.serve(&[]);
    let report: Value = serde_json::from_str(&secured.run("inspect")).unwrap();
    let id = u128::from_str_radix(report["writers"][0]["id"].as_str().unwrap(), 16).unwrap();
    // This is a handshake with a wrong proof, followed at once by a request.
    let call = [&b"SLPEER01"[..], &id.to_be_bytes(), &[7; 16 + 32], &[1, 0, 0, 0, 0]].concat();
    let response_from = |address: String| {
        let (mut socket, mut response) = (TcpStream::connect(address).unwrap(), Vec::new());
        let _ = socket.write_all(&call).and_then(|()| socket.read_to_end(&mut response));
        response
    };
    assert!(response_from(peer_address(&secured)).get(24..).is_none_or(|status| [&[3][..], &[]].contains(&status)));
    plain.terminate();

    let [certificate, key] = tls.flags();
    let _secure = secured.serve(&[&certificate, &key]);
    assert_eq!(response_from(peer_address(&secured)), [0; 0]);
    let other = secured.store.scratch_file("other", "another secret altogether");
    let outsider = secured.siltlog.serve(&["--roles", "reader", "--peer-secret-file", &other]);
    wait_until("it is refused", || outsider.log().contains("--peer-secret-file differs"));
    // A node without TLS can still reach one that has it, so TLS can be turned on one node at a time.
    let peer = secured.serve(&["--roles", "reader"]);
    wait_until("the nodes reach each other", || {
        http_as("root", &peer).get("/v1/overview").ok()["nodes"][1]["is_reachable"] == true
    });
}

#[test]
fn with_logins_and_no_secret_there_is_no_peer_channel_and_a_restart_needs_none() {
    let secured = SecuredStore::new();
    let mut node = secured.siltlog.serve(&["--auth"]);
    assert_eq!(peer_address(&secured), "");
    node.kill();
    node.restart();
    let mut root = wire_as("root", &node);
    assert_eq!(root.produce("t", batch("v")).error_code, 0);
    wait_until("it coordinates every group", || (0..10).all(|n| root.commit(&n.to_string(), None, "t", 1) == 0));
}

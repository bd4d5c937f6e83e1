//! Tests that a revoked permission or a deleted user takes effect at every node, on open connections too.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchResponse;
use siltlog_rig::wait_until;

use super::{PASSWORD, SecuredStore, basic, http_as, wire_as};
use crate::wire::{self, batch};

#[test]
fn a_grant_applies_at_once_and_a_revocation_applies_to_fetches_that_are_waiting() {
    let secured = SecuredStore::new();
    let nodes = [secured.serve(&["--roles", "writer"]), secured.serve(&["--roles", "reader"])];
    let [mut producer, mut consumer] = nodes.each_ref().map(|node| wire_as("ann", node));
    let (denied, http) = (Code::TopicAuthorizationFailed.code(), http_as("ann", &nodes[1]));
    assert_eq!(producer.produce("t", batch("v")).error_code, denied);
    assert_eq!(producer.produce("t", batch("v")).error_code, denied);
    let line = "denied a request from 127.0.0.1: user \"ann\" lacks the right write on topic \"t\"";
    assert_eq!(nodes[0].log().matches(line).count(), 1);
    secured.run("acl add ann --topic t --group g --allow read,write");
    assert_eq!([producer.produce("t", batch("v")).error_code, consumer.fetch("t", 0).error_code], [0, 0]);
    assert_eq!(consumer.commit("g", None, "t", 1), 0);

    consumer.send(&wire::fetch("t", &[(0, 1)]).with_max_wait_ms(200_000), wire::FETCH);
    let poll = http.begin("GET", "/v1/topics/t/partitions/0/records?from=1&wait=1m", "").unwrap();
    let mut tail = http.events("/v1/topics/t/tail");
    secured.run("acl add * --topic t --group g --deny all");
    wait_until("the writer has noticed", || producer.produce("t", bytes::Bytes::new()).error_code == denied);
    assert_eq!(wire_as("root", &nodes[0]).produce("t", batch("secret")).base_offset, 1);

    let fetched = consumer.receive::<FetchResponse>(wire::FETCH).responses.remove(0).partitions.remove(0);
    assert_eq!((fetched.error_code, fetched.records.unwrap().len()), (denied, 0));
    poll.response().unwrap().assert_problem(403, "read");
    let last = tail.find(|event| event.data.is_some()).unwrap();
    assert_eq!((last.name.as_deref(), tail.next()), (Some("problem"), None));
    assert_eq!(consumer.commit("g", None, "t", 2), Code::GroupAuthorizationFailed.code());
}

#[test]
fn a_deleted_users_connections_close_even_if_the_name_is_taken_again() {
    let secured = SecuredStore::new();
    secured.run("acl add * --topic t --allow read");
    let mut nodes = [secured.serve(&[]), secured.serve(&["--roles", "reader"])];
    let wires = nodes.each_ref().map(|node| wire_as("ann", node));
    let (mut root, mut tail) = (wire_as("root", &nodes[0]), http_as("ann", &nodes[1]).events("/v1/topics/t/tail"));
    secured.run("user alter root --password");
    nodes[1].pause_during(|| {
        secured.run("user delete ann");
        secured.run("user add ann");
    });
    assert!(wires.into_iter().all(|mut wire| wire.read_frame().is_none()));
    assert_eq!(tail.find_map(|event| event.name).as_deref(), Some("problem"));
    assert_eq!(root.produce("t", batch("a new password closes nothing")).error_code, 0);

    assert_eq!(http_as("ann", &nodes[1]).get("/v1/topics/t").status, 200);
    secured.run("user delete ann");
    wait_until("a password that was good is refused", || http_as("ann", &nodes[1]).get("/v1/topics/t").status == 401);
}

#[test]
fn a_body_that_arrives_after_its_permission_was_revoked_is_not_stored() {
    let secured = SecuredStore::new();
    secured.run("acl add ann --topic t --allow write");
    let node = secured.serve(&[]);
    let mut socket = TcpStream::connect(node.http_address()).unwrap();
    let (login, rest) = (basic("ann", PASSWORD), "Expect: 100-continue\r\nContent-Length: 2\r\nHost: localhost");
    write!(socket, "POST /v1/topics/t/records HTTP/1.1\r\nAuthorization: {login}\r\n{rest}\r\n\r\n").unwrap();
    let mut lines = BufReader::new(&socket).lines().map(Result::unwrap).filter(|line| line.starts_with("HTTP"));
    assert_eq!(lines.next().unwrap(), "HTTP/1.1 100 Continue");
    secured.run("acl delete ann");
    wait_until("the node has noticed", || http_as("ann", &node).get("/v1/topics/t").status == 403);
    (&socket).write_all(b"{}").unwrap();
    assert_eq!(lines.next().unwrap(), "HTTP/1.1 403 Forbidden");
    assert_eq!(secured.run("consume t"), "");
}

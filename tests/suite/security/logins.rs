//! Tests what a client without a valid login can learn, and how fast it can guess passwords.

use std::thread;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::SaslHandshakeRequest;
use siltlog_rig::{Faults, Node, Store, Tool, skipped_without, wait_until};

use super::{PASSWORD, SecuredStore, http_as, wire_as, with_login};
use crate::wire::{self, Wire, batch, text};

/// Tries a SCRAM login with a wrong proof. Returns the salt and iteration count that the node sent, and its final
/// response.
fn guess_by_scram(node: &Node, user: &str) -> (String, String) {
    let mut wire = Wire::connect(node.address());
    let challenge = wire.begin_login("SCRAM-SHA-512", &format!("n,,n={user},r=mine")).unwrap().auth_bytes;
    let (nonce, salt) = str::from_utf8(&challenge).unwrap().split_once(',').unwrap();
    let refusal = wire.continue_login(&format!("c=biws,{nonce},p={}==", "A".repeat(86))).unwrap();
    assert_eq!((refusal.error_code, wire.read_frame()), (Code::SaslAuthenticationFailed.code(), None));
    (salt.to_owned(), format!("{refusal:?}"))
}

#[test]
fn a_failed_login_is_logged_and_does_not_tell_whether_the_user_exists() {
    let secured = SecuredStore::new();
    let nodes = [secured.serve(&[]), secured.serve(&[])];
    let [ann, nobody, another] = ["ann", "nobody", "another"].map(|user| guess_by_scram(&nodes[0], user));
    assert_eq!(guess_by_scram(&nodes[1], "nobody"), nobody, "a real user's salt is the same at every node");
    assert!(
        ann.1 == nobody.1
            && ann.0.len() == nobody.0.len()
            && ann.0.ends_with(",i=4096")
            && nobody.0.ends_with(",i=4096")
    );
    assert_ne!(nobody.0, another.0);

    let by_password = |user| {
        let plain = Wire::connect(nodes[0].address()).log_in(user, "guess");
        format!("{plain:?} {}", with_login(&nodes[0].http(), user, "guess").get("/").body)
    };
    assert_eq!(by_password("ann"), by_password("nobody"));
    let log = nodes[0].log();
    assert_eq!(log.matches("a login from 127.0.0.1 failed: the password of \"ann\" was wrong").count(), 3, "{log}");
    assert!(log.matches("it named no user that exists").count() == 4 && !log.contains("nobody"), "{log}");
    assert!(http_as("root", &nodes[0]).get("/metrics").body.contains("siltlog_logins_failed_total 7\n"));
}

#[test]
fn a_flood_of_guesses_is_throttled_and_other_users_can_still_log_in() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    let mut root = wire_as("root", &node);
    let guesses =
        Vec::from_iter((0..60).map(|n| with_login(&node.http(), "ann", &n.to_string()).begin("GET", "/", "").unwrap()));
    assert_eq!(root.produce("t", batch("v")).error_code, 0);
    wire_as("root", &node);
    let statuses = thread::scope(|scope| {
        let responses =
            Vec::from_iter(guesses.into_iter().map(|guess| scope.spawn(|| guess.response().unwrap().status)));
        Vec::from_iter(responses.into_iter().map(|response| response.join().unwrap()))
    });
    assert!(statuses.contains(&429) && statuses.iter().all(|status| [401, 429].contains(status)), "{statuses:?}");
    wait_until("the user gets in again", || http_as("ann", &node).get("/").status == 200);
}

#[test]
fn a_node_that_cannot_read_the_store_admits_known_users_and_gives_only_retriable_errors() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let secured = SecuredStore::on(Store::proxied());
    let node = secured.serve(&[]);
    let [mut producer, mut consumer, mut client] = [(); 3].map(|()| wire_as("ann", &node));
    secured.store.proxy().inject(Faults { deny: true, ..Faults::default() });
    assert_eq!(http_as("root", &node).get("/v1/settings").status, 200);
    http_as("new", &node).get("/").assert_problem(503, "cannot be checked");
    assert_eq!(Wire::connect(node.address()).log_in("new", PASSWORD), None);

    assert_eq!(http_as("ann", &node).post("/v1/topics/t/records", "{}").status, 503);
    producer.send(&wire::produce("t", &[(0, batch("v"))]), wire::PRODUCE);
    consumer.send(&wire::fetch("t", &[(0, 0)]), wire::FETCH);
    assert_eq!([producer.read_frame(), consumer.read_frame()], [None, None]);
    assert_eq!(client.call(&wire::metadata("t"), 12).topics[0].error_code, Code::LeaderNotAvailable.code());
    assert_eq!(client.commit("g", None, "t", 0), Code::CoordinatorNotAvailable.code());
    wait_until("the log says why", || node.log().contains("its rights cannot be confirmed"));
}

#[test]
fn a_login_that_breaks_the_protocol_is_told_why() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    let connect = || Wire::connect(node.address());
    let unknown = connect().call(&SaslHandshakeRequest::default().with_mechanism(text("GSSAPI")), 1);
    assert_eq!((unknown.error_code, unknown.mechanisms.len()), (Code::UnsupportedSaslMechanism.code(), 3));
    for (mechanism, message, cause) in [
        ("PLAIN", format!("root\0ann\0{PASSWORD}"), "as another"),
        ("PLAIN", "ann".into(), "three parts"),
        ("SCRAM-SHA-256", "n,a=root,n=ann,r=x".into(), "as another"),
        ("SCRAM-SHA-256", "p=tls-unique,,n=ann,r=x".into(), "channel binding"),
        ("SCRAM-SHA-256", "n,,n=ann,r=x,tokenauth=true".into(), "delegation tokens"),
    ] {
        let mut wire = connect();
        assert!(wire.begin_login(mechanism, &message).unwrap().error_message.unwrap().contains(cause), "{cause}");
        assert_eq!(wire.read_frame(), None);
    }

    let mut old = connect();
    old.call(&SaslHandshakeRequest::default().with_mechanism(text("PLAIN")), 0);
    old.write_frame(format!("\0root\0{PASSWORD}").as_bytes());
    assert_eq!(old.read_frame().unwrap(), "");
    assert_eq!(old.produce("t", batch("after a bare login")).error_code, 0);

    let without_auth = secured.siltlog.serve(&[]);
    assert!(without_auth.log().contains("the store has users"));
    Wire::connect(without_auth.http_address()).send(&wire::api_versions(), 3);
    wait_until("the log says why", || without_auth.log().contains("Kafka clients use --kafka-listen"));
    let mut wire = Wire::connect(without_auth.address());
    wire.send(&SaslHandshakeRequest::default(), 1);
    assert_eq!(wire.read_frame(), None);
    wait_until("the log says why", || without_auth.log().contains("not supported without --auth"));
}

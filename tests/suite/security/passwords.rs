//! Tests that an old password stops working, and that clients which keep trying it lock nobody out.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use base64::prelude::*;
use kafka_protocol::messages::AlterUserScramCredentialsRequest;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use siltlog_admin::scram;
use siltlog_metadata::access::Mechanism::{self, Sha256, Sha512};
use siltlog_rig::{Node, wait_until};

use super::{PASSWORD, SecuredStore, http_as, wire_as, with_login};
use crate::wire::{Wire, text};

/// Returns whether `ann` can log in, or `None` if the node closes the connection without deciding.
fn log_in_by_scram(node: &Node, mechanism: Mechanism, password: &str) -> Option<bool> {
    let (mut wire, first) = (Wire::connect(node.address()), "n=ann,r=mine");
    let challenge = wire.begin_login(mechanism.name(), &format!("n,,{first}"))?.auth_bytes;
    let challenge = str::from_utf8(&challenge).unwrap();
    let [nonce, salt, iterations] = Vec::from_iter(challenge.split(','))[..] else { panic!("{challenge}") };
    let (salt, iterations) = (BASE64_STANDARD.decode(&salt[2..]).unwrap(), iterations[2..].parse().unwrap());
    let salted = scram::salted_password(mechanism, iterations, &salt, password.as_bytes());
    let stored_key = scram::verifier_from_salted(mechanism, iterations, &salt, &salted).stored_key;
    let signature = scram::sign(mechanism, &stored_key, format!("{first},{challenge},c=biws,{nonce}").as_bytes());
    let proof =
        Vec::from_iter(scram::sign(mechanism, &salted, b"Client Key").iter().zip(signature).map(|(a, b)| a ^ b));
    wire.continue_login(&format!("c=biws,{nonce},p={}", BASE64_STANDARD.encode(proof)))
        .map(|response| response.error_code == 0)
}

/// Sets the password of `ann` with the request that one run of `kafka-configs.sh` sends.
fn set_password(node: &Node, mechanisms: &[Mechanism], password: &str) {
    let upsertions = mechanisms.iter().map(|&mechanism| {
        let salt = format!("salt of {password}");
        let salted = scram::salted_password(mechanism, 4096, salt.as_bytes(), password.as_bytes());
        let upsertion = ScramCredentialUpsertion::default().with_name(text("ann")).with_mechanism(mechanism as i8);
        upsertion.with_iterations(4096).with_salt(salt.into()).with_salted_password(salted.into())
    });
    let request = AlterUserScramCredentialsRequest::default().with_upsertions(upsertions.collect());
    assert_eq!(wire_as("root", node).call(&request, 0).results[0].error_code, 0);
}

/// Returns whether `ann` can log in with `password` by SCRAM-SHA-256, SCRAM-SHA-512, PLAIN and HTTP.
fn logins_that_work(node: &Node, password: &str) -> [bool; 4] {
    let [sha256, sha512] = Mechanism::ALL.map(|mechanism| log_in_by_scram(node, mechanism, password).unwrap());
    let plain = Wire::connect(node.address()).log_in("ann", password).unwrap().error_code == 0;
    [sha256, sha512, plain, with_login(&node.http(), "ann", password).get("/").status == 200]
}

#[test]
fn changing_a_password_for_one_mechanism_revokes_the_old_one_for_all() {
    for (first, second) in [(Sha512, Sha256), (Sha256, Sha512)] {
        let secured = SecuredStore::new();
        let node = secured.serve(&[]);
        assert_eq!(logins_that_work(&node, PASSWORD), [true; 4]);

        set_password(&node, &[first], "new");
        assert_eq!(logins_that_work(&node, PASSWORD), [false; 4]);
        assert_eq!(log_in_by_scram(&node, first, "new"), Some(true));
        assert_eq!(with_login(&node.http(), "ann", "new").get("/").status, 200);
        set_password(&node, &[second], "new");
        assert_eq!(logins_that_work(&node, "new"), [true; 4]);

        [second, first].into_iter().for_each(|mechanism| set_password(&node, &[mechanism], "newer"));
        assert_eq!(logins_that_work(&node, "newer"), [true; 4]);
        set_password(&node, &[first, second], "newest");
        assert_eq!(logins_that_work(&node, "newest"), [true; 4]);
    }
}

/// Starts `count` threads that each repeat `attempt`, and runs `meanwhile` once they have made `attempts` attempts in
/// total.
fn with_stale_clients<T>(count: usize, attempts: usize, attempt: impl Fn() + Sync, meanwhile: impl FnOnce() -> T) -> T {
    let (made, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    attempt();
                    made.fetch_add(1, SeqCst);
                }
            });
        }
        wait_until("the old password has been tried often", || made.load(SeqCst) >= attempts);
        let outcome = meanwhile();
        is_over.store(true, SeqCst);
        outcome
    })
}

#[test]
fn http_clients_that_keep_sending_an_old_password_lock_nobody_out() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    let (stale, valid) = (with_login(&node.http(), "ann", "old"), http_as("ann", &node));
    let (statuses, by_scram) = with_stale_clients(
        16,
        64,
        || drop(stale.get("/")),
        || ([(); 3].map(|()| valid.get("/").status), log_in_by_scram(&node, Sha512, PASSWORD)),
    );
    assert_eq!((statuses, by_scram), ([200; 3], Some(true)));
    assert!(http_as("root", &node).get("/metrics").body.contains("siltlog_logins_throttled_total 0\n"));
}

#[test]
fn scram_clients_that_keep_trying_an_old_password_lock_nobody_out() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    let valid = http_as("ann", &node);
    let attempt = || assert_ne!(log_in_by_scram(&node, Sha256, "old"), Some(true));
    let statuses = with_stale_clients(24, 48, attempt, || [(); 3].map(|()| valid.get("/").status));
    assert_eq!(statuses, [200; 3]);
}

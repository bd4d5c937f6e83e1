//! TLS, logins, rights and limits, and what a failing store or disk is told by.

mod clients;
mod commands;
mod kafka_rights;
mod limits;
mod logins;
mod passwords;
mod revocation;
mod routes;
mod tls;
mod troubles;

use base64::prelude::*;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest};
use siltlog_rig::{Http, Node, Siltlog, Store};

use crate::BINARY;
use crate::wire::{Wire, text};

/// Everyone's.
const PASSWORD: &str = "c0rrect=hörse,battery";

/// A store with the topic `t`, the admin `root`, and `ann`, who has no rights.
struct Realm {
    siltlog: Siltlog,
    store: Store,
    secret_flag: String,
}

impl Realm {
    fn new() -> Self {
        Self::on(Store::directory())
    }

    fn on(store: Store) -> Self {
        let secret_flag = format!("--peer-secret-file={}", store.scratch_file("secret", "a secret of some length"));
        let realm = Self { siltlog: Siltlog::new(BINARY, &store), store, secret_flag };
        realm.siltlog.create_topic("t", 1);
        realm.run("user add root --admin");
        realm.run("user add ann");
        realm
    }

    /// With the password on stdin.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.siltlog.run_with_input(&Vec::from_iter(line.split(' ')), format!("{PASSWORD}\n")).success()
    }

    fn serve(&self, flags: &[&str]) -> Node {
        self.siltlog.serve(&[&["--auth", &self.secret_flag], flags].concat())
    }
}

fn wire_as(user: &str, node: &Node) -> Wire {
    let mut wire = Wire::connect(node.address());
    assert_eq!(wire.log_in(user, PASSWORD).expect("an answer").error_code, 0);
    wire
}

fn http_as(user: &str, node: &Node) -> Http {
    with_login(&node.http(), user, PASSWORD)
}

fn with_login(http: &Http, user: &str, password: &str) -> Http {
    http.with("authorization", &basic(user, password))
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

impl Wire {
    fn log_in(&mut self, user: &str, password: &str) -> Option<SaslAuthenticateResponse> {
        self.begin_login("PLAIN", &format!("\0{user}\0{password}"))
    }

    /// Gives the answer to SASL's first message.
    fn begin_login(&mut self, mechanism: &str, message: &str) -> Option<SaslAuthenticateResponse> {
        assert_eq!(self.call(&SaslHandshakeRequest::default().with_mechanism(text(mechanism)), 1).error_code, 0);
        self.go_on(message)
    }

    fn go_on(&mut self, message: &str) -> Option<SaslAuthenticateResponse> {
        self.send(&SaslAuthenticateRequest::default().with_auth_bytes(message.to_owned().into()), 2);
        self.try_receive(2)
    }
}

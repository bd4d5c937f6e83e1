//! Tests TLS, logins, permissions and limits, and how a failing store or disk is reported.

mod catalog;
mod clients;
mod commands;
mod kafka_permissions;
mod limits;
mod logins;
mod passwords;
mod revocation;
mod routes;
mod store_failures;
mod subjects;
mod tls;

use base64::prelude::*;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest};
use siltlog_rig::{Http, Node, Siltlog, Store};

use crate::BINARY;
use crate::wire::{Wire, text};

/// The password of every user.
const PASSWORD: &str = "c0rrect=hörse,battery";

/// A store with the topic `t`, the admin `root`, and the user `ann`, who has no permissions.
struct SecuredStore {
    siltlog: Siltlog,
    store: Store,
    secret_flag: String,
}

impl SecuredStore {
    fn new() -> Self {
        Self::on(Store::directory())
    }

    fn on(store: Store) -> Self {
        let secret_flag = format!("--peer-secret-file={}", store.scratch_file("secret", "a secret of some length"));
        let secured = Self { siltlog: Siltlog::new(BINARY, &store), store, secret_flag };
        secured.siltlog.create_topic("t", 1);
        secured.run("user add root --admin");
        secured.run("user add ann");
        secured
    }

    /// Runs a `siltlog` command line with [`PASSWORD`] on stdin, and returns its output.
    #[track_caller]
    fn run(&self, line: &str) -> String {
        self.siltlog.run_with_input(&Vec::from_iter(line.split(' ')), format!("{PASSWORD}\n")).success()
    }

    /// Starts a node that requires logins.
    fn serve(&self, flags: &[&str]) -> Node {
        self.siltlog.serve(&[&["--auth", &self.secret_flag], flags].concat())
    }
}

/// Opens a Kafka connection that is logged in as `user`.
fn wire_as(user: &str, node: &Node) -> Wire {
    let mut wire = Wire::connect(node.address());
    assert_eq!(wire.log_in(user, PASSWORD).expect("an answer").error_code, 0);
    wire
}

fn http_as(user: &str, node: &Node) -> Http {
    with_login(&node.http(), user, PASSWORD)
}

fn with_login(http: &Http, user: &str, password: &str) -> Http {
    http.with_header("authorization", &basic(user, password))
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

impl Wire {
    /// Logs in with SASL PLAIN. Returns `None` if the node closes the connection instead of responding.
    fn log_in(&mut self, user: &str, password: &str) -> Option<SaslAuthenticateResponse> {
        self.begin_login("PLAIN", &format!("\0{user}\0{password}"))
    }

    /// Sends the SASL handshake and the mechanism's first message, and returns the response to that message.
    fn begin_login(&mut self, mechanism: &str, message: &str) -> Option<SaslAuthenticateResponse> {
        assert_eq!(self.call(&SaslHandshakeRequest::default().with_mechanism(text(mechanism)), 1).error_code, 0);
        self.continue_login(message)
    }

    fn continue_login(&mut self, message: &str) -> Option<SaslAuthenticateResponse> {
        self.send(&SaslAuthenticateRequest::default().with_auth_bytes(message.to_owned().into()), 2);
        self.try_receive(2)
    }
}

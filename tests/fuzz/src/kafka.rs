//! Fuzzes all that a client sends on one Kafka connection, through the real handlers. The first byte says how the
//! client has logged in.

use siltlog_metadata::{Checkpoint, State};
use siltlog_segment::Codec;
use siltlog_server::Frontend;
use siltlog_server::kafka::fuzz::{sample_requests, serve_connection};
use tokio::io::AsyncWriteExt;

use crate::batch;
use crate::node::{self, LIMITED, NAME};

/// The node requires no login.
const NO_AUTH: u8 = 0;
const ADMIN: u8 = 1;
const LIMITED_USER: u8 = 2;
/// The node requires a login, and the client has not made one.
const NOT_LOGGED_IN: u8 = 3;

pub fn run(input: &[u8]) -> bool {
    let Some((client_kind, input)) = input.split_first() else { return false };
    let login = match client_kind % 4 {
        ADMIN => plain_login(NAME),
        LIMITED_USER => plain_login(LIMITED),
        _ => Vec::new(),
    };
    node::block_on(async {
        let frontend = node::start(node::bucket(), client_kind % 4 != NO_AUTH).await;
        let response_count = send(&frontend, &[&login, input].concat()).await;
        let state = frontend.node.manifest.snapshot();
        // Whatever the input has committed, a node must be able to start from a checkpoint of it.
        if state.topics().all(|topic| topic.partition_count() < 100) {
            assert_eq!(State::try_from(Checkpoint::from(&*state)).as_ref(), Ok(&*state));
        }
        // A login accounts for two responses.
        response_count > if login.is_empty() { 0 } else { 2 }
    })
}

/// Sends `bytes` on a new connection, and returns the number of responses. The connection stays open until the node
/// closes it as idle.
pub async fn send(frontend: &Frontend, bytes: &[u8]) -> usize {
    let (mut client, server) = tokio::io::duplex(bytes.len() + 1);
    client.write_all(bytes).await.expect("it has room");
    let output = serve_connection(frontend.clone(), server).await;
    let (mut rest, mut count) = (&output[..], 0);
    while let Some((size, after)) = rest.split_first_chunk() {
        (rest, count) = (&after[u32::from_be_bytes(*size) as usize..], count + 1);
    }
    count
}

fn framed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Returns a SaslHandshake of version 0, after which the SASL messages are sent without Kafka's request header.
fn handshake(mechanism: &str) -> Vec<u8> {
    framed(&[b"\0\x11\0\0\0\0\0\0\xff\xff\0", &[mechanism.len() as u8][..], mechanism.as_bytes()].concat())
}

fn plain_login(user: &str) -> Vec<u8> {
    [handshake("PLAIN"), framed(format!("\0{user}\0{NAME}").as_bytes())].concat()
}

pub fn requests(number: u8) -> Vec<Vec<u8>> {
    sample_requests(NAME, number, &batch::sample(Codec::None))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (zeros, ones) = (requests(0), requests(1));
    // These are the API keys of SASL, ACLs, client quotas and SCRAM credentials.
    let is_security_api = |frame: &[u8]| [17, 29, 30, 31, 36, 48, 50, 51].contains(&frame[5]);
    let mut seeds = Vec::new();
    for (index, frame) in zeros.iter().chain(&ones).enumerate() {
        let client_kind = if is_security_api(frame) {
            ADMIN
        } else if index % 8 == 0 {
            LIMITED_USER
        } else {
            NO_AUTH
        };
        // Each request follows a Produce, so that there is something to read.
        seeds.push([&[client_kind], &ones[0][..], frame].concat());
    }
    let scram = [framed(b"n,,n=t,r=x"), framed(b"c=biws,r=x,p=AAAA")].concat();
    seeds.push([&[NOT_LOGGED_IN], &handshake("SCRAM-SHA-256")[..], &scram].concat());
    seeds.push([&[NOT_LOGGED_IN], &plain_login(NAME)[..]].concat());
    seeds
}

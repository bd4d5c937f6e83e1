//! All that a client sends on one connection, through the real handlers. The first byte says who the client is.

use siltlog_metadata::{Checkpoint, State};
use siltlog_segment::Codec;
use siltlog_server::Frontend;
use siltlog_server::kafka::fuzz::{converse, frames};
use tokio::io::AsyncWriteExt;

use crate::batch;
use crate::node::{self, LIMITED, NAME};

const ANYONE: u8 = 0;
const ADMIN: u8 = 1;
const LIMITED_USER: u8 = 2;
const STRANGER: u8 = 3;

pub fn run(input: &[u8]) -> bool {
    let Some((who, input)) = input.split_first() else { return false };
    let login = match who % 4 {
        ADMIN => plain_login(NAME),
        LIMITED_USER => plain_login(LIMITED),
        _ => Vec::new(),
    };
    node::block_on(async {
        let frontend = node::start(node::bucket(), who % 4 != ANYONE).await;
        let answered = send(&frontend, &[&login, input].concat()).await;
        let state = frontend.node.manifest.snapshot();
        // Whatever it has committed, a node must be able to start from it.
        if state.topics().all(|topic| topic.partition_count() < 100) {
            assert_eq!(State::try_from(Checkpoint::from(&*state)).as_ref(), Ok(&*state));
        }
        answered > if login.is_empty() { 0 } else { 2 }
    })
}

/// Returns the number of answers. The connection stays open until it has been idle.
pub async fn send(frontend: &Frontend, bytes: &[u8]) -> usize {
    let (mut client, server) = tokio::io::duplex(bytes.len() + 1);
    client.write_all(bytes).await.expect("it has room");
    let output = converse(frontend.clone(), server).await;
    let (mut rest, mut count) = (&output[..], 0);
    while let Some((size, after)) = rest.split_first_chunk() {
        (rest, count) = (&after[u32::from_be_bytes(*size) as usize..], count + 1);
    }
    count
}

fn framed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// Version 0, after which SASL's messages come bare.
fn handshake(mechanism: &str) -> Vec<u8> {
    framed(&[b"\0\x11\0\0\0\0\0\0\xff\xff\0", &[mechanism.len() as u8][..], mechanism.as_bytes()].concat())
}

fn plain_login(user: &str) -> Vec<u8> {
    [handshake("PLAIN"), framed(format!("\0{user}\0{NAME}").as_bytes())].concat()
}

pub fn requests(number: u8) -> Vec<Vec<u8>> {
    frames(NAME, number, &batch::small(Codec::None))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (zeros, ones) = (requests(0), requests(1));
    let is_about_logins = |frame: &[u8]| [17, 29, 30, 31, 36, 48, 50, 51].contains(&frame[5]);
    let mut seeds = Vec::new();
    for (place, frame) in zeros.iter().chain(&ones).enumerate() {
        let who = if is_about_logins(frame) {
            ADMIN
        } else if place % 8 == 0 {
            LIMITED_USER
        } else {
            ANYONE
        };
        // Behind a Produce, so that there is something to read.
        seeds.push([&[who], &ones[0][..], frame].concat());
    }
    let scram = [framed(b"n,,n=t,r=x"), framed(b"c=biws,r=x,p=AAAA")].concat();
    seeds.push([&[STRANGER], &handshake("SCRAM-SHA-256")[..], &scram].concat());
    seeds.push([&[STRANGER], &plain_login(NAME)[..]].concat());
    seeds
}

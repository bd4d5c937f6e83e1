//! Each end proves that it has the secret, without sending it. The caller goes first, so a stranger learns nothing.
//!
//! Under TLS the proofs cover the session, so nobody between the two can pass them on, whatever certificate they hold.

use anyhow::{Result, ensure};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use siltlog_manifest::PeerError;
use siltlog_metadata::NodeId;
use siltlog_store::Host;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::tls::binding;
use crate::auth::Socket;

pub const MIN_SECRET_BYTES: usize = 16;

/// By default there is none, which is for loopback only.
#[derive(Default, Clone)]
pub struct Secret(Vec<u8>);

/// With the version of the channel.
const MAGIC: [u8; 8] = *b"SLPEER01";
const WELCOME: u8 = 1;
const WRONG_NODE: u8 = 2;
const WRONG_SECRET: u8 = 3;

impl Secret {
    /// White space at either end is no part of it. `None` if it is too short.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        Some(Self(bytes.trim_ascii().to_vec())).filter(|secret| secret.0.len() >= MIN_SECRET_BYTES)
    }

    pub fn is_none(&self) -> bool {
        self.0.is_empty()
    }

    /// `nonces` are the caller's and then the callee's.
    fn proof(&self, prover: &[u8; 6], callee: NodeId, nonces: [u128; 2], session: &[u8]) -> Hmac<Sha256> {
        let mut proof = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any size");
        proof.update(prover);
        [callee.into(), nonces[0], nonces[1]].iter().for_each(|bits: &u128| proof.update(&bits.to_be_bytes()));
        proof.update(session);
        proof
    }
}

pub(super) async fn accept(socket: &mut Socket, me: NodeId, secret: &Secret, host: &Host) -> Result<()> {
    let (mut magic, session) = ([0; 8], binding(socket)?);
    socket.read_exact(&mut magic).await?;
    ensure!(magic == MAGIC, "it does not speak this version of the peer channel");
    let (callee, nonces) = (NodeId::from(socket.read_u128().await?), [socket.read_u128().await?, host.random()]);
    send(socket, &[&MAGIC[..], &nonces[1].to_be_bytes()].concat()).await?;
    let mut theirs = [0; 32];
    socket.read_exact(&mut theirs).await?;
    let verdict = match secret.proof(b"caller", callee, nonces, &session).verify_slice(&theirs) {
        _ if callee != me => WRONG_NODE,
        Ok(()) => WELCOME,
        Err(_) => WRONG_SECRET,
    };
    send(socket, &[verdict]).await?;
    ensure!(verdict == WELCOME, "it has another secret, or was looking for another node");
    Ok(send(socket, &secret.proof(b"callee", me, nonces, &session).finalize().into_bytes()).await?)
}

pub(super) async fn open(socket: &mut Socket, callee: NodeId, secret: &Secret, host: &Host) -> Result<(), PeerError> {
    let another = || Err(PeerError::Gone("something else listens there now".into()));
    let mismatch = || Err(PeerError::Refused("its --peer-secret-file differs from ours".into()));
    let exchange = async {
        let (nonce, session) = (host.random(), binding(socket)?);
        send(socket, &[&MAGIC[..], &u128::from(callee).to_be_bytes(), &nonce.to_be_bytes()].concat()).await?;
        let mut magic = [0; 8];
        socket.read_exact(&mut magic).await?;
        if magic != MAGIC {
            return Ok(another());
        }
        let nonces = [nonce, socket.read_u128().await?];
        send(socket, &secret.proof(b"caller", callee, nonces, &session).finalize().into_bytes()).await?;
        match socket.read_u8().await? {
            WELCOME => {}
            WRONG_SECRET => return Ok(mismatch()),
            _ => return Ok(another()),
        }
        let mut theirs = [0; 32];
        socket.read_exact(&mut theirs).await?;
        Ok(secret.proof(b"callee", callee, nonces, &session).verify_slice(&theirs).or_else(|_| mismatch()))
    };
    exchange.await.unwrap_or_else(|error: std::io::Error| Err(PeerError::Lost(error.to_string())))
}

async fn send(socket: &mut Socket, bytes: &[u8]) -> std::io::Result<()> {
    socket.write_all(bytes).await?;
    socket.flush().await
}

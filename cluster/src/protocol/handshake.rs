//! Opens a connection between two nodes. Each end proves that it has the shared secret, without sending it. The caller
//! proves it first, so a stranger who connects learns nothing.
//!
//! `tls_binding` is what only the two ends of one TLS session know, and is empty without TLS. The proofs cover it, so
//! nobody between the two nodes can pass them on, whatever certificate they hold.

use std::io::Error;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use siltlog_metadata::NodeId;
use siltlog_store::Host;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::network::PeerError;

pub const MIN_SECRET_BYTES: usize = 16;

/// The secret that a cluster's nodes share. The default is no secret, which is allowed only on loopback.
#[derive(Default, Clone)]
pub struct Secret(Vec<u8>);

/// Each end sends this first. It includes the version of the peer protocol.
const MAGIC: [u8; 8] = *b"SLPEER01";
const ACCEPTED: u8 = 1;
const WRONG_NODE: u8 = 2;
const WRONG_SECRET: u8 = 3;

impl Secret {
    /// White space at either end is not part of the secret. Returns `None` if the rest is too short.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        Some(Self(bytes.trim_ascii().to_vec())).filter(|secret| secret.0.len() >= MIN_SECRET_BYTES)
    }

    pub fn is_none(&self) -> bool {
        self.0.is_empty()
    }

    /// `nonces` are the caller's and then the callee's.
    fn proof(&self, prover: &[u8; 6], callee: NodeId, nonces: [u128; 2], tls_binding: &[u8]) -> Hmac<Sha256> {
        let mut proof = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any size");
        proof.update(prover);
        [callee.into(), nonces[0], nonces[1]].iter().for_each(|bits: &u128| proof.update(&bits.to_be_bytes()));
        proof.update(tls_binding);
        proof
    }
}

/// The callee's side of the handshake.
pub async fn accept(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    tls_binding: &[u8],
    me: NodeId,
    secret: &Secret,
    host: &Host,
) -> std::io::Result<()> {
    let mut magic = [0; 8];
    socket.read_exact(&mut magic).await?;
    if magic != MAGIC {
        return Err(Error::other("it does not speak this version of the peer channel"));
    }
    let (callee, nonces) = (NodeId::from(socket.read_u128().await?), [socket.read_u128().await?, host.random()]);
    send(socket, &[&MAGIC[..], &nonces[1].to_be_bytes()].concat()).await?;
    let mut their_proof = [0; 32];
    socket.read_exact(&mut their_proof).await?;
    let status = match secret.proof(b"caller", callee, nonces, tls_binding).verify_slice(&their_proof) {
        _ if callee != me => WRONG_NODE,
        Ok(()) => ACCEPTED,
        Err(_) => WRONG_SECRET,
    };
    send(socket, &[status]).await?;
    if status != ACCEPTED {
        return Err(Error::other("it has another secret, or was looking for another node"));
    }
    send(socket, &secret.proof(b"callee", me, nonces, tls_binding).finalize().into_bytes()).await
}

/// The caller's side of the handshake. It fails unless the other end is the very node `callee`.
pub async fn open(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    tls_binding: &[u8],
    callee: NodeId,
    secret: &Secret,
    host: &Host,
) -> Result<(), PeerError> {
    let wrong_node = || Err(PeerError::Gone("something else listens there now".into()));
    let wrong_secret = || Err(PeerError::Refused("its --peer-secret-file differs from ours".into()));
    let exchange = async {
        let nonce = host.random();
        send(socket, &[&MAGIC[..], &u128::from(callee).to_be_bytes(), &nonce.to_be_bytes()].concat()).await?;
        let mut magic = [0; 8];
        socket.read_exact(&mut magic).await?;
        if magic != MAGIC {
            return Ok(wrong_node());
        }
        let nonces = [nonce, socket.read_u128().await?];
        send(socket, &secret.proof(b"caller", callee, nonces, tls_binding).finalize().into_bytes()).await?;
        match socket.read_u8().await? {
            ACCEPTED => {}
            WRONG_SECRET => return Ok(wrong_secret()),
            _ => return Ok(wrong_node()),
        }
        let mut their_proof = [0; 32];
        socket.read_exact(&mut their_proof).await?;
        Ok(secret.proof(b"callee", callee, nonces, tls_binding).verify_slice(&their_proof).or_else(|_| wrong_secret()))
    };
    exchange.await.unwrap_or_else(|error: Error| Err(PeerError::Lost(error.to_string())))
}

async fn send(socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> std::io::Result<()> {
    socket.write_all(bytes).await?;
    socket.flush().await
}

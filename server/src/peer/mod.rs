//! The peer channel, between nodes: calls and answers over TCP, one at a time on each connection.
//!
//! Whoever gets through the handshake has full authority over the log.

mod channel;
mod handshake;
mod relay;
mod status;
mod tls;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::{BufMut, Bytes};
use siltlog_manifest::PeerError;
use siltlog_metadata::NodeInfo;
use siltlog_reader::ReadAhead;
use siltlog_segment::Rope;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

pub use self::channel::Channel;
pub use self::handshake::{MIN_SECRET_BYTES, Secret};
pub(crate) use self::relay::Relay;
pub(crate) use self::status::{NodeStatus, Storage};
pub use self::status::{Statuses, report_for_ever, report_stopped};
use crate::auth::Socket;
use crate::kafka::{answer_handover, answer_relayed, submit_relayed};
use crate::porter::Acceptor;
use crate::{Node, stall};

/// Whom a call is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PeerApi {
    Manifest = 1,
    Reader = 2,
    Groups = 3,
    Transactions = 4,
    Handover = 5,
    Status = 6,
}

/// Above the largest answer to a fetch.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE: Duration = Duration::from_secs(120);

/// Serves until it is dropped.
pub async fn serve(listener: TcpListener, node: Node) {
    let mut porter = Acceptor::new(listener, "peer", &node);
    loop {
        let (socket, address, Ok(seat)) = porter.next().await else { continue };
        let node = node.clone();
        tokio::spawn(async move {
            if let Err(error) = converse(socket, &node).await {
                tracing::debug!("closed the peer connection from {address}: {error:#}");
            }
            drop(seat);
        });
    }
}

/// Brings a request about a group or a transaction to a writer, unless that is listed only because this store is a copy.
pub(crate) async fn forward(node: &Node, to: &NodeInfo, desk: PeerApi, message: Bytes) -> Result<Bytes, PeerError> {
    node.manifest.confirm_same_store(to).await?;
    node.channel.errand(to, desk, message).await
}

async fn greet(socket: TcpStream, node: &Node) -> Result<Socket> {
    let secret = node.channel.secret().context("this node has no peer channel")?;
    let mut socket = match &node.tls {
        Some(tls) => Socket::Right(tls.accept(socket).await?),
        None => Socket::Left(socket),
    };
    handshake::accept(&mut socket, node.me.id, secret, node.manifest.host()).await.map(|()| socket)
}

async fn converse(socket: TcpStream, node: &Node) -> Result<()> {
    let mut socket = timeout(HANDSHAKE_TIMEOUT, greet(socket, node)).await??;
    let mut ahead = ReadAhead::default();
    loop {
        match timeout(IDLE, read(&mut socket)).await?? {
            (
                desk @ (PeerApi::Manifest
                | PeerApi::Groups
                | PeerApi::Transactions
                | PeerApi::Handover
                | PeerApi::Status),
                message,
            ) => {
                let mut answer = Rope::default();
                answer.push(match desk {
                    PeerApi::Groups => answer_relayed(node, message).await?,
                    PeerApi::Transactions => submit_relayed(node, message).await?,
                    PeerApi::Handover => answer_handover(node, message).await?,
                    PeerApi::Status => status::answer(node, message)?,
                    _ => node.manifest.answer(message).await,
                });
                stall::write(&mut socket, framed(desk, answer), None).await?;
            }
            (desk @ PeerApi::Reader, message) => {
                let (answer, memory) = relay::answer(node, message, &mut ahead).await?;
                stall::write(&mut socket, framed(desk, answer), Some(&memory)).await?;
            }
        }
    }
}

fn framed(desk: PeerApi, message: Rope) -> Rope {
    let mut frame = Rope::default();
    frame.push_slice(&[desk as u8]);
    frame.push_slice(&(message.len() as u32).to_be_bytes());
    frame.append(message);
    frame
}

async fn read(socket: &mut Socket) -> Result<(PeerApi, Bytes)> {
    let mut header = [0; 5];
    socket.read_exact(&mut header).await?;
    let [desk, size @ ..] = header;
    let Some(desk) = [
        PeerApi::Manifest,
        PeerApi::Reader,
        PeerApi::Groups,
        PeerApi::Transactions,
        PeerApi::Handover,
        PeerApi::Status,
    ]
    .into_iter()
    .find(|known| *known as u8 == desk) else {
        bail!("it sent an unknown kind of message");
    };
    let size_bytes = u32::from_be_bytes(size) as usize;
    ensure!(size_bytes <= MAX_MESSAGE_BYTES, "it announced a message of {size_bytes} bytes");
    let mut message = Vec::with_capacity(size_bytes);
    while message.len() < size_bytes {
        let left = size_bytes - message.len();
        ensure!(socket.read_buf(&mut (&mut message).limit(left)).await? > 0, "it left in the middle of a message");
    }
    Ok((desk, message.into()))
}

//! The answering end of the connections between nodes.

use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use siltlog_cluster::protocol::{PeerApi, handshake, read_frame};
use siltlog_node::Node;
use siltlog_reader::ReadAhead;
use siltlog_segment::Rope;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::channel::{IDLE_TIMEOUT, framed};
use super::{fetch_relay, tls};
use crate::acceptor::Acceptor;
use crate::auth::Socket;
use crate::frontend::Frontend;
use crate::stall;

/// Answers the group requests that another node has forwarded. They are in Kafka's protocol, which this module does not
/// know.
pub type GroupsHandler = for<'a> fn(&'a Node, Bytes) -> BoxFuture<'a, Result<Bytes>>;

/// How long a new connection may take to get through TLS and the peer handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Answers other nodes' calls until the returned future is dropped.
pub async fn serve(listener: TcpListener, frontend: Frontend, answer_groups: GroupsHandler) {
    let mut acceptor = Acceptor::new(listener, "peer", &frontend);
    loop {
        let (socket, address, Ok(permit)) = acceptor.next().await else { continue };
        let frontend = frontend.clone();
        tokio::spawn(async move {
            if let Err(error) = serve_connection(socket, &frontend, answer_groups).await {
                tracing::debug!("closed the peer connection from {address}: {error:#}");
            }
            drop(permit);
        });
    }
}

async fn authenticate(socket: TcpStream, frontend: &Frontend) -> Result<Socket> {
    let secret = frontend.channel.secret().context("this node has no peer channel")?;
    let mut socket = match &frontend.tls {
        Some(tls) => Socket::Right(tls.accept(socket).await?),
        None => Socket::Left(socket),
    };
    let (binding, node) = (tls::channel_binding(&socket)?, &frontend.node);
    handshake::accept(&mut socket, &binding, node.me.id, secret, node.manifest.host()).await?;
    Ok(socket)
}

async fn serve_connection(socket: TcpStream, frontend: &Frontend, answer_groups: GroupsHandler) -> Result<()> {
    let mut socket = timeout(HANDSHAKE_TIMEOUT, authenticate(socket, frontend)).await??;
    let (node, mut read_ahead) = (&frontend.node, ReadAhead::default());
    loop {
        let (api, message) = timeout(IDLE_TIMEOUT, read_frame(&mut socket)).await??;
        let (mut answer, mut memory) = (Rope::default(), None);
        match api {
            PeerApi::Fetch => {
                let (records, grant) = fetch_relay::answer(node, message, &mut read_ahead).await?;
                (answer, memory) = (records, Some(grant));
            }
            PeerApi::Groups => answer.push(answer_groups(node, message).await?),
            _ => answer.push(node.answer_peer(api, message).await?),
        }
        stall::write(&mut socket, framed(api, answer), memory.as_ref()).await?;
    }
}

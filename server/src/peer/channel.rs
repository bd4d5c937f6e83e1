//! The calling end of the connections between nodes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siltlog_cluster::protocol::handshake::{self, Secret};
use siltlog_cluster::protocol::{PeerApi, read_frame};
use siltlog_cluster::{Network, PeerError};
use siltlog_metadata::{NodeId, NodeInfo};
use siltlog_segment::Rope;
use siltlog_store::Host;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::tls;
use crate::auth::Socket;
use crate::stall;

/// Makes calls to other nodes, and keeps a pool of idle connections to them. Clones share the pool.
#[derive(Clone)]
pub struct PeerChannel(Arc<Shared>);

struct Shared {
    /// This is `None` if the node has no peer channel, and then every call fails.
    secret: Option<Secret>,
    host: Host,
    /// The idle connections, each with the node that it leads to and the time of its last call.
    idle: Mutex<Vec<(NodeId, Socket, Instant)>>,
}

/// The answering end closes a connection that has carried no call for this long.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

impl PeerChannel {
    pub fn new(secret: Option<Secret>, host: Host) -> Self {
        Self(Arc::new(Shared { secret, host, idle: Mutex::default() }))
    }

    pub(super) fn secret(&self) -> Option<&Secret> {
        self.0.secret.as_ref()
    }

    /// Calls over `connection`, and over a new connection if that is missing or fails. So the call may arrive twice.
    /// Returns the connection that was used, with the answer.
    pub(super) async fn call_with_retry(
        &self,
        connection: Option<Socket>,
        to: &NodeInfo,
        api: PeerApi,
        message: Bytes,
    ) -> Result<(Socket, Bytes), PeerError> {
        if let Some(socket) = connection
            && let Ok(answered) = call_over(socket, api, message.clone()).await
        {
            return Ok(answered);
        }
        call_over(self.connect(to).await?, api, message).await
    }

    /// Calls over an idle connection if there is one, and keeps the connection for the next call. A failed call is sent
    /// again only if its API is idempotent.
    async fn call_pooled(&self, to: &NodeInfo, api: PeerApi, message: Bytes) -> Result<Bytes, PeerError> {
        let answered = match self.take_idle(to.id) {
            Some(socket) if !api.is_idempotent() => call_over(socket, api, message).await,
            idle => self.call_with_retry(idle, to, api, message).await,
        };
        answered.map(|answered| self.keep_idle(to.id, answered))
    }

    /// Takes the most recently used connection to a node. Old ones are dropped well before their other end would close
    /// them.
    fn take_idle(&self, to: NodeId) -> Option<Socket> {
        let mut idle = self.0.idle.lock();
        idle.retain(|(_, _, since)| since.elapsed() < IDLE_TIMEOUT / 2);
        idle.iter().rposition(|(id, _, _)| *id == to).map(|index| idle.remove(index).1)
    }

    fn keep_idle(&self, to: NodeId, (socket, answer): (Socket, Bytes)) -> Bytes {
        self.0.idle.lock().push((to, socket, Instant::now()));
        answer
    }

    /// Opens a connection and runs the handshake, which proves that both ends have the secret.
    async fn connect(&self, to: &NodeInfo) -> Result<Socket, PeerError> {
        let is_loopback = to.peer_address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback());
        let Some(secret) = self.secret().filter(|_| !to.peer_address.is_empty()) else {
            return Err(PeerError::Foreign("nodes with --auth talk to each other only with --peer-secret-file".into()));
        };
        if secret.is_none() && !is_loopback {
            return Err(PeerError::Foreign("it is not on loopback, and this node has no --peer-secret-file".into()));
        }
        let socket = TcpStream::connect(&to.peer_address).await.map_err(|error| match error.kind() {
            std::io::ErrorKind::ConnectionRefused => PeerError::Gone(error.to_string()),
            _ => PeerError::Lost(error.to_string()),
        })?;
        let lost = |error: std::io::Error| PeerError::Lost(error.to_string());
        socket.set_nodelay(true).map_err(lost)?;
        let mut socket = if to.has_tls { tls::connect(socket).await.map_err(lost)? } else { Socket::Left(socket) };
        let binding = tls::channel_binding(&socket).map_err(lost)?;
        handshake::open(&mut socket, &binding, to.id, secret, &self.0.host).await.map(|()| socket)
    }
}

impl Network for PeerChannel {
    fn call(&self, to: &NodeInfo, api: PeerApi, message: Bytes) -> BoxFuture<'static, Result<Bytes, PeerError>> {
        let (channel, to) = (self.clone(), to.clone());
        async move { channel.call_pooled(&to, api, message).await }.boxed()
    }
}

/// Sends one call and waits for its answer. After an error the connection is dropped.
async fn call_over(mut socket: Socket, api: PeerApi, message: Bytes) -> Result<(Socket, Bytes), PeerError> {
    let mut call = Rope::default();
    call.push(message);
    let lost = |error: anyhow::Error| PeerError::Lost(error.to_string());
    stall::write(&mut socket, framed(api, call), None).await.map_err(lost)?;
    read_frame(&mut socket).await.map(|(_, answer)| (socket, answer)).map_err(|error| lost(error.into()))
}

/// Puts the peer protocol's frame header before `message`.
pub(super) fn framed(api: PeerApi, message: Rope) -> Rope {
    let mut frame = Rope::default();
    frame.push_slice(&api.frame_header(message.len()));
    frame.append(message);
    frame
}

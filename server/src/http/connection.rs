//! One client's connection.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::source::Source;

/// What a connection's requests share.
pub(super) struct Connection {
    /// Whether it came to a loopback address.
    pub is_local: bool,
    /// So a client that pages through a partition is read ahead for.
    pub source: Mutex<Source>,
}

/// Until the next request's headers are all there. Longer than load balancers keep an idle connection.
const IDLE: Duration = Duration::from_secs(120);
const LINGER: Duration = Duration::from_secs(2);
/// Once the node is stopping, for a client to take the end of its answer.
const LAST_CALL: Duration = Duration::from_secs(10);

pub(super) async fn serve(mut socket: TcpStream, router: Router, stop: CancellationToken) {
    let Ok(local) = socket.set_nodelay(true).and_then(|()| socket.local_addr()) else { return };
    // An answer that nobody reads would hold its memory for ever.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(crate::stall::WRITE_STALL));
    let shared = Arc::new(Connection { is_local: local.ip().to_canonical().is_loopback(), source: Mutex::default() });
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(shared.clone());
        router.call(request)
    });
    {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE);
        let mut serving = std::pin::pin!(builder.serve_connection(TokioIo::new(&mut socket), service));
        if stop.run_until_cancelled(serving.as_mut()).await.is_none() {
            serving.as_mut().graceful_shutdown();
            let _ = tokio::time::timeout(LAST_CALL, serving).await;
        }
    }
    // Closing over an unread body would reset the connection, and could take the refusal with it.
    let patience = if stop.is_cancelled() { LINGER / 20 } else { LINGER };
    let _ = tokio::time::timeout(patience, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await;
}

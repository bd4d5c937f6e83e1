//! Serves one client's HTTP connection: TLS, timeouts, the limits on clients that have not logged in, and a clean
//! close.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tokio_util::io::InspectReader;

use super::HttpServer;
use super::problem::{Code, Problem};
use crate::auth::{LOGIN_TIMEOUT, Socket, Tls, audit};
use crate::source::FetchSource;

/// What a connection's requests share.
pub(super) struct Connection {
    /// Whether the client connected to a loopback address.
    pub is_local: bool,
    /// The client's address.
    pub address: IpAddr,
    /// Whether any of the connection's requests has passed the login.
    pub has_logged_in: AtomicBool,
    /// Where the connection's fetches read from. It outlives each request, so that a client that pages through a
    /// partition gets read-ahead.
    pub source: Mutex<FetchSource>,
}

/// How long a connection may take to send all of its next request's headers. It is longer than load balancers keep an
/// idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a closing connection is drained, or a refusal waits to be read.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a client gets to take the end of its response before the connection is closed from this side.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How many connections at once may send more than [`MAX_BYTES_BEFORE_LOGIN`] without having logged in. Hyper holds up
/// to 408 KiB of headers for each, so with no limit anyone could exhaust the memory.
pub(super) const MAX_LARGE_UNAUTHENTICATED: usize = 256;
const MAX_BYTES_BEFORE_LOGIN: usize = 32 << 10;

/// Serves the connection's requests until it closes, times out or the node stops.
pub(super) async fn serve(server: Arc<HttpServer>, socket: TcpStream, from: SocketAddr, router: Router) {
    let Ok(local) = socket.local_addr() else { return };
    // Without this timeout, a response that nobody reads would hold its memory forever.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(crate::stall::WRITE_TIMEOUT));
    let (stop, deadline) = (&server.stop, Instant::now() + LOGIN_TIMEOUT);
    let Some(Ok(Some(mut socket))) = stop.run_until_cancelled(timeout_at(deadline, open(&server, socket))).await else {
        return;
    };
    let shared = Connection::new(local.ip(), from.ip());
    let (router, connection) = (TowerToHyperService::new(router), shared.clone());
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    let is_unauthenticated = || server.frontend.authenticator.needs_login() && !shared.has_logged_in.load(Relaxed);
    let (sent_too_much, mut received_bytes) = (Notify::new(), 0);
    let count_received = |bytes: &[u8]| {
        received_bytes += bytes.len();
        if received_bytes > MAX_BYTES_BEFORE_LOGIN && is_unauthenticated() {
            sent_too_much.notify_one();
        }
    };
    let exceeds_login_limit = async {
        sent_too_much.notified().await;
        if let Ok(permit) = server.large_unauthenticated_permits.try_acquire() {
            sleep(LOGIN_TIMEOUT + CLOSE_TIMEOUT).await;
            drop(permit);
            std::future::pending().await
        }
    };
    let login_times_out = async {
        sleep_until(deadline).await;
        if !is_unauthenticated() {
            std::future::pending().await
        }
    };
    let serve_requests = async {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT.min(server.frontend.limits.idle_timeout));
        let io = TokioIo::new(InspectReader::new(&mut socket, count_received));
        let mut serving = std::pin::pin!(builder.serve_connection(io, service));
        let is_over = tokio::select! {
            outcome = serving.as_mut() => {
                if outcome.is_err_and(|error| error.is_parse() && !error.is_parse_too_large()) {
                    audit::warn(format!("{} sent the HTTP port something else; Kafka clients use --kafka-listen", from.ip()));
                }
                true
            }
            () = stop.cancelled() => false,
            () = login_times_out => false,
        };
        if !is_over {
            serving.as_mut().graceful_shutdown();
            let _ = timeout(CLOSE_TIMEOUT, serving).await;
        }
    };
    tokio::select! {
        biased;
        () = serve_requests => {}
        () = exceeds_login_limit => {
            let why = format!("{MAX_LARGE_UNAUTHENTICATED} others too have sent over {MAX_BYTES_BEFORE_LOGIN} bytes before a login");
            return tracing::warn!("closed the HTTP connection from {from}: {why}");
        }
    }
    let _ = timeout(if stop.is_cancelled() { LINGER_TIMEOUT / 20 } else { LINGER_TIMEOUT }, drain(&mut socket)).await;
}

/// Tells a connection that is past a limit why it is refused, and closes it.
pub(super) async fn refuse(server: Arc<HttpServer>, socket: TcpStream, why: String) {
    let refusing = async { answer_and_close(open(&server, socket).await?, Code::Overloaded.because(why)).await };
    let _ = timeout(LINGER_TIMEOUT, refusing).await;
}

/// Does the TLS handshake if the node has TLS. Returns `None` if the connection cannot be used.
async fn open(server: &HttpServer, socket: TcpStream) -> Option<Socket> {
    let Some(tls) = &server.frontend.tls else { return Some(Socket::Left(socket)) };
    if !Tls::begins_handshake(&socket).await.ok()? {
        let problem = Code::Malformed.because("this port speaks TLS; use https://");
        return timeout(LINGER_TIMEOUT, answer_and_close(Socket::Left(socket), problem)).await.ok()?;
    }
    let accepted = tls.accept(socket).await;
    accepted.inspect_err(|error| tracing::debug!("closed an HTTP connection: {error}")).ok().map(Socket::Right)
}

/// Answers the first request with `problem`, whatever it asks. It always returns `None`, since no socket is left to go
/// on with.
async fn answer_and_close(mut socket: Socket, problem: Problem) -> Option<Socket> {
    let service = service_fn(|_| std::future::ready(Ok::<_, Infallible>(problem.clone().into_response())));
    http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(&mut socket), service).await.ok()?;
    drain(&mut socket).await;
    None
}

/// Reads and discards what the client still sends. Closing with an unread body would reset the connection, and the
/// client could lose the refusal.
async fn drain(socket: &mut Socket) {
    let _ = tokio::io::copy(socket, &mut tokio::io::sink()).await;
}

impl Connection {
    pub fn new(local: IpAddr, from: IpAddr) -> Arc<Self> {
        let (is_local, address) = (local.to_canonical().is_loopback(), from.to_canonical());
        Arc::new(Self { is_local, address, has_logged_in: false.into(), source: Mutex::default() })
    }
}

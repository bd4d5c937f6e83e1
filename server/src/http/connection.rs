//! One client's connection.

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

use super::Door;
use super::problem::{Code, Problem};
use crate::auth::{LOGIN_TIMEOUT, Socket, Tls, audit};
use crate::source::Source;

/// What a connection's requests share.
pub(super) struct Connection {
    /// Whether it came to a loopback address.
    pub is_local: bool,
    /// Where it comes from.
    pub address: IpAddr,
    /// Whether any of its requests has got past the login.
    pub is_known: AtomicBool,
    /// So a client that pages through a partition is read ahead for.
    pub source: Mutex<Source>,
}

/// Until the next request's headers are all there. Longer than load balancers keep an idle connection.
const IDLE: Duration = Duration::from_secs(120);
const LINGER: Duration = Duration::from_secs(2);
/// Before a connection is closed from this side, for a client to take the end of its answer.
const LAST_CALL: Duration = Duration::from_secs(10);
/// Hyper holds up to 408 KiB of headers. Only so many strangers at once may send more than a little.
pub(super) const WORDY_STRANGERS: usize = 256;
const STRANGER_BYTES: usize = 32 << 10;

pub(super) async fn serve(door: Arc<Door>, socket: TcpStream, from: SocketAddr, router: Router) {
    let Ok(local) = socket.local_addr() else { return };
    // An answer that nobody reads would hold its memory for ever.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(crate::stall::WRITE_STALL));
    let (stop, deadline) = (&door.stop, Instant::now() + LOGIN_TIMEOUT);
    let Some(Ok(Some(mut socket))) = stop.run_until_cancelled(timeout_at(deadline, open(&door, socket))).await else {
        return;
    };
    let shared = Connection::new(local.ip(), from.ip());
    let (router, passed) = (TowerToHyperService::new(router), shared.clone());
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(passed.clone());
        router.call(request)
    });
    let is_stranger = || door.node.authenticator.needs_login() && !shared.is_known.load(Relaxed);
    let (wordy, mut heard_bytes) = (Notify::new(), 0);
    let hear = |bytes: &[u8]| {
        heard_bytes += bytes.len();
        if heard_bytes > STRANGER_BYTES && is_stranger() {
            wordy.notify_one();
        }
    };
    let finds_no_room = async {
        wordy.notified().await;
        if let Ok(turn) = door.wordy_strangers.try_acquire() {
            sleep(LOGIN_TIMEOUT + LAST_CALL).await;
            drop(turn);
            std::future::pending().await
        }
    };
    let stays_a_stranger = async {
        sleep_until(deadline).await;
        if !is_stranger() {
            std::future::pending().await
        }
    };
    let conversation = async {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE.min(door.node.limits.idle));
        let heard = TokioIo::new(InspectReader::new(&mut socket, hear));
        let mut serving = std::pin::pin!(builder.serve_connection(heard, service));
        let is_over = tokio::select! {
            outcome = serving.as_mut() => {
                if outcome.is_err_and(|error| error.is_parse() && !error.is_parse_too_large()) {
                    audit::warn(format!("{} sent the HTTP port something else; Kafka clients use --kafka-listen", from.ip()));
                }
                true
            }
            () = stop.cancelled() => false,
            () = stays_a_stranger => false,
        };
        if !is_over {
            serving.as_mut().graceful_shutdown();
            let _ = timeout(LAST_CALL, serving).await;
        }
    };
    tokio::select! {
        biased;
        () = conversation => {}
        () = finds_no_room => {
            let why = format!("{WORDY_STRANGERS} others too have sent over {STRANGER_BYTES} bytes before a login");
            return tracing::warn!("closed the HTTP connection from {from}: {why}");
        }
    }
    let _ = timeout(if stop.is_cancelled() { LINGER / 20 } else { LINGER }, drain(&mut socket)).await;
}

/// For a connection that is past a limit.
pub(super) async fn refuse(door: Arc<Door>, socket: TcpStream, why: String) {
    let refusing = async { turn_away(open(&door, socket).await?, Code::Overloaded.because(why)).await };
    let _ = timeout(LINGER, refusing).await;
}

async fn open(door: &Door, socket: TcpStream) -> Option<Socket> {
    let Some(tls) = &door.node.tls else { return Some(Socket::Left(socket)) };
    if !Tls::is_spoken(&socket).await.ok()? {
        let problem = Code::Malformed.because("this port speaks TLS; use https://");
        return timeout(LINGER, turn_away(Socket::Left(socket), problem)).await.ok()?;
    }
    let accepted = tls.accept(socket).await;
    accepted.inspect_err(|error| tracing::debug!("closed an HTTP connection: {error}")).ok().map(Socket::Right)
}

/// Answers the first request, whatever it is. It leaves no socket to go on with.
async fn turn_away(mut socket: Socket, problem: Problem) -> Option<Socket> {
    let service = service_fn(|_| std::future::ready(Ok::<_, Infallible>(problem.clone().into_response())));
    http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(&mut socket), service).await.ok()?;
    drain(&mut socket).await;
    None
}

/// Closing over an unread body would reset the connection, and could take the refusal with it.
async fn drain(socket: &mut Socket) {
    let _ = tokio::io::copy(socket, &mut tokio::io::sink()).await;
}

impl Connection {
    pub fn new(local: IpAddr, from: IpAddr) -> Arc<Self> {
        let (is_local, address) = (local.to_canonical().is_loopback(), from.to_canonical());
        Arc::new(Self { is_local, address, is_known: false.into(), source: Mutex::default() })
    }
}

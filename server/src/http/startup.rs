//! Answers health checks while a reader waits for its store to exist, and so has no node to answer from.

use std::convert::Infallible;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::auth::Tls;

const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// Answers `/healthz` with 200 and everything else with 503, until the future is dropped.
pub async fn answer_while_waiting(listener: &TcpListener, tls: Option<Tls>) {
    let connections = futures_util::stream::repeat(()).then(|()| listener.accept());
    let serve = async |accepted: std::io::Result<(_, _)>| match (accepted, &tls) {
        (Ok((socket, _)), None) => answer(socket).await,
        (Ok((socket, _)), Some(tls)) => {
            if let Ok(socket) = tls.accept(socket).await {
                answer(socket).await;
            }
        }
        // The process is out of file descriptors, and accepting again at once would spin.
        (Err(_), _) => std::future::pending().await,
    };
    connections
        .for_each_concurrent(MAX_CONNECTIONS, |accepted| async {
            _ = timeout(CONNECTION_TIMEOUT, serve(accepted)).await
        })
        .await
}

async fn answer(socket: impl AsyncRead + AsyncWrite + Unpin) {
    let service = service_fn(|request: hyper::Request<hyper::body::Incoming>| {
        let answer = match request.uri().path() {
            "/healthz" => (StatusCode::OK, "ok\n"),
            _ => (StatusCode::SERVICE_UNAVAILABLE, "this reader is waiting until its store exists\n"),
        };
        std::future::ready(Ok::<_, Infallible>(answer.into_response()))
    });
    let _ = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service).await;
}

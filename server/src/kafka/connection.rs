//! One client's connection, from its login to its close. Answers go out in the order of the requests.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use futures_util::future::FusedFuture;
use siltlog_segment::Rope;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::client::Client;
use super::context::Reply;
use super::login;
use super::pipeline::{self, PendingReply, UnstartedRequests};
use super::server::KafkaServer;
use crate::auth::LOGIN_TIMEOUT;
use crate::stall;

/// Answers that are ready together go out together, up to about this size.
const COALESCE_BYTES: usize = 64 << 10;
/// kafka-python discards an answer that it reads together with the close, and sends the records again. So a producer gets
/// this long to read its last answer.
const READ_GRACE: Duration = Duration::from_millis(500);
const LINGER: Duration = Duration::from_millis(500);

pub(super) async fn serve(server: Arc<KafkaServer>, mut socket: TcpStream, peer: SocketAddr) {
    let Ok(local) = socket.local_addr() else { return };
    let client = Arc::new(Client::new(server.clone(), local, peer));
    let deadline = Instant::now() + LOGIN_TIMEOUT;
    let Some(tls) = &server.frontend.tls else {
        let (input, output) = socket.split();
        return serve_stream(&client, input, output, deadline).await;
    };
    match before_login(&client, deadline, tls.accept(socket)).await {
        Ok(Some(stream)) => {
            let (input, output) = tokio::io::split(stream);
            Box::pin(serve_stream(&client, input, output, deadline)).await;
        }
        Ok(None) => {}
        Err(error) => report(peer, &error),
    }
}

/// `None` if the node is stopping.
async fn before_login<T>(
    client: &Client,
    deadline: Instant,
    step: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<Option<T>> {
    let late = |_| anyhow!("it did not get through TLS and its login in {} s", LOGIN_TIMEOUT.as_secs());
    timeout_at(deadline, client.closing.run_until_cancelled(step)).await.map_err(late)?.transpose()
}

pub(super) async fn serve_stream(
    client: &Arc<Client>,
    input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    login_deadline: Instant,
) {
    let mut input = BufReader::with_capacity(16 << 10, input);
    let (answering, open) = client.node().shutdown.register_connection();
    let producer = client.node().track_producer_connection();
    let is_admitted = !client.server.frontend.authenticator.needs_login() || {
        let login = Box::pin(login::log_in(client, &mut input, &mut output));
        before_login(client, login_deadline, login).await.inspect_err(|error| report(client.peer, error)).ok()
            == Some(Some(true))
    };
    {
        let (sender, requests) = mpsc::unbounded_channel();
        let reading = async {
            if is_admitted {
                pipeline::read(client, &mut input, sender, &producer).await;
            }
            // Closing over unread bytes would reset the connection, and could take the last answers with it.
            let _ = tokio::io::copy(&mut input, &mut tokio::io::sink()).await;
        };
        let serving = async {
            if is_admitted {
                serve_requests(client, requests, &mut output).await;
            }
            drop(answering);
            // Batches without acks are never sent again, so all would be lost that came while the connection stayed open.
            if !client.produces_without_acks.load(Relaxed) {
                client.node().shutdown.may_close_connection().await;
            }
        };
        let mut reading = std::pin::pin!(reading.fuse());
        tokio::select! {
            biased;
            () = (&mut reading).then(|()| std::future::pending()) => {}
            () = serving => {}
        }
        let _open = producer.has_unanswered().then_some(open);
        let lingering = async {
            if output.shutdown().await.is_ok() && !reading.is_terminated() {
                reading.await;
            }
        };
        let _ = tokio::time::timeout(LINGER, lingering).await;
    }
    producer.close();
}

/// Ends when every request that was started has its answer, and the client has had time to read that.
async fn serve_requests(client: &Arc<Client>, requests: UnstartedRequests, output: &mut (impl AsyncWrite + Unpin)) {
    let ((replies, queue), closing, mut is_interrupted) = (mpsc::unbounded_channel(), &client.closing, false);
    let starting = async {
        let outcome = tokio::select! {
            biased;
            () = closing.cancelled() => {
                is_interrupted = true;
                Ok(())
            }
            () = client.server.frontend.authenticator.revoked(client.principal()) => Err(anyhow!("its user has been deleted")),
            outcome = pipeline::start(client, requests, replies) => outcome,
        };
        closing.cancel();
        outcome
    };
    let answering = answer(output, queue).inspect(|_| closing.cancel());
    let (started, answered) = tokio::join!(biased; starting, answering);
    match started.and(answered) {
        Ok(()) if is_interrupted && client.produces_with_acks.load(Relaxed) => tokio::time::sleep(READ_GRACE).await,
        Ok(()) => {}
        Err(error) => report(client.peer, &error),
    }
}

fn report(peer: SocketAddr, error: &anyhow::Error) {
    match error.downcast_ref::<std::io::Error>() {
        Some(error) => tracing::debug!("lost the Kafka connection from {peer}: {error}"),
        None => tracing::warn!("closed the Kafka connection from {peer}: {error:#}"),
    }
}

async fn answer(
    output: &mut (impl AsyncWrite + Unpin),
    mut queue: mpsc::UnboundedReceiver<PendingReply>,
) -> anyhow::Result<()> {
    let mut unsent = Rope::default();
    loop {
        let mut next = std::pin::pin!(async { Some(queue.recv().await?.await) });
        let next = match futures_util::poll!(&mut next) {
            std::task::Poll::Ready(next) => next,
            std::task::Poll::Pending => {
                // The next answer keeps moving meanwhile: it may hold a place in a queue that other connections share.
                tokio::try_join!(biased; stall::write(output, std::mem::take(&mut unsent), None), next.map(Ok))?.1
            }
        };
        match next {
            Some(Ok(None)) => {}
            Some(Ok(Some(Reply { frame, memory }))) => {
                unsent.append(frame);
                if memory.is_some() || unsent.len() >= COALESCE_BYTES {
                    stall::write(output, std::mem::take(&mut unsent), memory.as_ref()).await?;
                }
            }
            last => {
                stall::write(output, unsent, None).await?;
                return last.transpose().map(drop);
            }
        }
    }
}

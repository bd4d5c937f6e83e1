//! One client's connection.
//!
//! Produce requests are read ahead and queued with the writer at once, so that they share a commit. Every other request
//! runs when its turn to be answered comes, so it sees the effects of those before it. Answers go out in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siltlog_segment::Rope;
use siltlog_store::{Budget, Grant};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Door;
use super::api::{self, Call, Client, Reply, Turn};
use super::frame::{self, Frame};
use super::handover::{Reading, Tracker};
use super::pulse::Horizon;
use crate::auth::LOGIN_PATIENCE;
use crate::stall;

/// An answer in the making; `None` if the request gets none.
type Job = BoxFuture<'static, anyhow::Result<Option<Reply>>>;

/// Requests that will be answered together. It is empty once their turn has come.
type Party = Arc<Mutex<Vec<(Call, Grant)>>>;

/// For one connection's unanswered requests, but for their records. A client that does not read is made to wait.
const OWED_BYTES: usize = 16 << 20;
/// What a request that waits its turn takes in memory, beside its frame.
const WAITING_BYTES: usize = 4 << 10;
/// Answers that are ready together go out together, up to about this size.
const COALESCE_BYTES: usize = 64 << 10;
/// kafka-python discards an answer that it reads together with the close, and sends the records again. So a producer gets
/// this long to read its last answer.
const READ_GRACE: Duration = Duration::from_millis(500);
const LINGER: Duration = Duration::from_millis(500);

pub(super) async fn serve(door: Arc<Door>, mut socket: TcpStream, peer: SocketAddr, closing: CancellationToken) {
    let Ok(local) = socket.local_addr() else { return };
    let client = Arc::new(Client::new(door.clone(), local, peer, closing.clone()));
    let deadline = Instant::now() + LOGIN_PATIENCE;
    let Some(tls) = &door.node.tls else {
        let (input, output) = socket.split();
        return converse(&client, input, output, deadline).await;
    };
    match before_login(&client, deadline, tls.accept(socket)).await {
        Ok(Some(stream)) => {
            let (input, output) = tokio::io::split(stream);
            Box::pin(converse(&client, input, output, deadline)).await;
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
    let late = |_| anyhow!("it did not get through TLS and its login in {} s", LOGIN_PATIENCE.as_secs());
    timeout_at(deadline, client.closing.run_until_cancelled(step)).await.map_err(late)?.transpose()
}

pub(super) async fn converse(
    client: &Arc<Client>,
    input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
    login_deadline: Instant,
) {
    let mut input = BufReader::with_capacity(16 << 10, input);
    let (answering, open) = client.door.shutdown.register();
    let (tracker, mut is_interrupted) = (client.node().producers.track(client.closing.clone()), false);
    let conversation = async {
        if client.node().gate.needs_login() {
            let login = Box::pin(api::log_in(client, &mut input, &mut output));
            if before_login(client, login_deadline, login).await? != Some(true) {
                return Ok(());
            }
        }
        let ((jobs, queue), closing) = (mpsc::unbounded_channel(), &client.closing);
        let reading = async {
            let outcome = tokio::select! {
                biased;
                () = closing.cancelled() => {
                    is_interrupted = true;
                    Ok(())
                }
                () = client.node().gate.revoked(client.caller()) => Err(anyhow!("its user has been deleted")),
                outcome = read_requests(client, &mut input, jobs, &tracker) => {
                    outcome.inspect(|()| tracker.set_reading(Reading::Finished))
                }
            };
            closing.cancel();
            outcome
        };
        let answering = answer(&mut output, queue).inspect(|_| closing.cancel());
        let (read, answered) = tokio::join!(biased; reading, answering);
        read.and(answered)
    };
    match conversation.await {
        Ok(()) if is_interrupted && tracker.has_produced() => tokio::time::sleep(READ_GRACE).await,
        Ok(()) => {}
        Err(error) => report(client.peer, &error),
    }
    drop(answering);
    client.door.shutdown.may_close().await;
    // Closing over unread requests would reset the connection, and could take the last answers with it.
    let lingering = async {
        output.shutdown().await?;
        let has_unread = input.fill_buf().now_or_never().is_some();
        let _open = has_unread.then_some(open);
        if !input.fill_buf().await?.is_empty() {
            tracker.set_reading(Reading::Busy);
        }
        tokio::io::copy(&mut input, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(LINGER, lingering).await;
}

fn report(peer: SocketAddr, error: &anyhow::Error) {
    match error.downcast_ref::<std::io::Error>() {
        Some(error) => tracing::debug!("lost the Kafka connection from {peer}: {error}"),
        None => tracing::warn!("closed the Kafka connection from {peer}: {error:#}"),
    }
}

async fn read_requests(
    client: &Arc<Client>,
    input: &mut BufReader<impl AsyncRead + Unpin>,
    jobs: mpsc::UnboundedSender<Job>,
    tracker: &Tracker,
) -> anyhow::Result<()> {
    let (door, mut stream) = (&*client.door, client.node().writer.stream());
    // This bounds the queue of jobs.
    let owed = Budget::new(OWED_BYTES);
    let (mut party, manifest) = (Party::default(), &client.node().manifest);
    // Not taken as each request is read, since that may have lain in the socket all through a pause of this process.
    let mut seen = manifest.snapshot().next_slot();
    let mut horizon = door.pulse.horizon();
    while let Some(frame) = next_frame(door, input, &mut horizon, tracker).await? {
        let size_bytes = frame.bytes.len();
        tracker.read(size_bytes);
        let call = Call::parse(client.clone(), frame.bytes, seen)?;
        if input.buffer().is_empty() {
            seen = manifest.snapshot().next_slot();
        }
        let turn = call.turn();
        if turn != Turn::Together && Arc::strong_count(&party) > 1 {
            party = Party::default();
        }
        // A job that cannot be queued is for a connection that is closing anyway.
        if turn == Turn::AtOnce {
            let _ = jobs.send(api::produce(call, horizon, &mut stream, &owed, tracker).await?.boxed());
            continue;
        }
        drop(frame.memory);
        let place = owed.take(size_bytes + WAITING_BYTES).await;
        if turn == Turn::Together {
            let mut waiting = party.lock();
            waiting.push((call, place));
            if waiting.len() == 1 {
                let _ = jobs.send(answer_together(client.clone(), party.clone()).boxed());
            }
            continue;
        }
        let _ = jobs.send(call.answer().map(|reply| reply.map(Some)).inspect(|_| drop(place)).boxed());
        if turn == Turn::Alone {
            drop(owed.take(OWED_BYTES).await);
        }
    }
    Ok(())
}

/// Moves `horizon` on only if nothing was waiting in the socket.
async fn next_frame(
    door: &Door,
    input: &mut BufReader<impl AsyncRead + Unpin>,
    horizon: &mut Horizon,
    tracker: &Tracker,
) -> anyhow::Result<Option<Frame>> {
    // Unconstrained, or a task that has only used up its turn would seem to have found nothing.
    if tokio::task::coop::unconstrained(input.fill_buf()).now_or_never().is_none() {
        let arrival = async {
            loop {
                tracker.set_reading(Reading::Idle);
                tokio::select! {
                    biased;
                    filled = input.fill_buf() => return filled.map(drop),
                    () = tracker.recheck() => {}
                }
            }
        };
        let Ok(Ok(())) = tokio::time::timeout(door.node.limits.idle, arrival).await else { return Ok(None) };
        tracker.set_reading(Reading::Busy);
        *horizon = door.pulse.horizon();
    }
    frame::read(input, &door.node).await
}

async fn answer_together(client: Arc<Client>, party: Party) -> anyhow::Result<Option<Reply>> {
    let (calls, _places): (_, Vec<_>) = std::mem::take(&mut *party.lock()).into_iter().unzip();
    client.answer_together(calls).await.map(Some)
}

async fn answer(output: &mut (impl AsyncWrite + Unpin), mut queue: mpsc::UnboundedReceiver<Job>) -> anyhow::Result<()> {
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

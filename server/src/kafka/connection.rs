//! One client's connection.
//!
//! Produce requests are read ahead and queued with the writer at once, so that they share a commit. Every other request
//! runs when its turn to be answered comes, so it sees the effects of those before it. Answers go out in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siltlog_segment::Rope;
use siltlog_store::{Budget, Grant};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Door;
use super::api::{self, Call, Client, Reply, Turn};
use super::frame::{self, Frame, IDLE};
use super::pulse::Horizon;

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
const LINGER: Duration = Duration::from_millis(500);

pub(super) async fn serve(door: Arc<Door>, mut socket: TcpStream, peer: SocketAddr, closing: CancellationToken) {
    let Ok(local) = socket.set_nodelay(true).and_then(|()| socket.local_addr()) else { return };
    let client = Arc::new(Client::new(door.clone(), local, peer, closing.clone()));
    let (input, mut output) = socket.split();
    let mut input = BufReader::with_capacity(16 << 10, input);
    let (jobs, queue) = mpsc::unbounded_channel();
    let reading = async {
        let outcome = closing.run_until_cancelled(read_requests(&client, &door, &mut input, jobs)).await;
        closing.cancel();
        outcome.unwrap_or(Ok(()))
    };
    let answering = answer(&mut output, queue).inspect(|_| closing.cancel());
    let (read, answered) = tokio::join!(biased; reading, answering);
    if let Err(error) = read.and(answered) {
        match error.downcast_ref::<std::io::Error>() {
            Some(error) => tracing::debug!("lost the Kafka connection from {peer}: {error}"),
            None => tracing::warn!("closed the Kafka connection from {peer}: {error:#}"),
        }
    }
    // Closing over unread requests would reset the connection, and could take the last answers with it.
    if output.shutdown().await.is_ok() {
        let _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut input, &mut tokio::io::sink())).await;
    }
}

async fn read_requests(
    client: &Arc<Client>,
    door: &Door,
    input: &mut BufReader<ReadHalf<'_>>,
    jobs: mpsc::UnboundedSender<Job>,
) -> anyhow::Result<()> {
    let mut stream = client.node().writer.stream();
    // This bounds the queue of jobs.
    let owed = Budget::new(OWED_BYTES);
    let (mut party, manifest) = (Party::default(), &client.node().manifest);
    // Not taken as each request is read, since that may have lain in the socket all through a pause of this process.
    let mut seen = manifest.snapshot().next_slot();
    let mut horizon = door.pulse.horizon();
    while let Some(frame) = next_frame(door, input, &mut horizon).await? {
        let size_bytes = frame.bytes.len();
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
            let _ = jobs.send(api::produce(call, horizon, &mut stream, &owed).await?.boxed());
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
    input: &mut BufReader<ReadHalf<'_>>,
    horizon: &mut Horizon,
) -> anyhow::Result<Option<Frame>> {
    // Unconstrained, or a task that has only used up its turn would seem to have found nothing.
    if tokio::task::coop::unconstrained(input.fill_buf()).now_or_never().is_none() {
        let Ok(Ok(_)) = tokio::time::timeout(IDLE, input.fill_buf()).await else { return Ok(None) };
        *horizon = door.pulse.horizon();
    }
    frame::read(input, &door.node.arriving).await
}

async fn answer_together(client: Arc<Client>, party: Party) -> anyhow::Result<Option<Reply>> {
    let (calls, _places): (_, Vec<_>) = std::mem::take(&mut *party.lock()).into_iter().unzip();
    client.answer_together(calls).await.map(Some)
}

async fn answer(output: &mut WriteHalf<'_>, mut queue: mpsc::UnboundedReceiver<Job>) -> anyhow::Result<()> {
    let mut unsent = Rope::default();
    loop {
        let mut next = std::pin::pin!(async { Some(queue.recv().await?.await) });
        let next = match futures_util::poll!(&mut next) {
            std::task::Poll::Ready(next) => next,
            std::task::Poll::Pending => {
                // The next answer keeps moving meanwhile: it may hold a place in a queue that other connections share.
                tokio::try_join!(biased; frame::write(output, std::mem::take(&mut unsent), None), next.map(Ok))?.1
            }
        };
        match next {
            Some(Ok(None)) => {}
            Some(Ok(Some(Reply { frame, memory }))) => {
                unsent.append(frame);
                if memory.is_some() || unsent.len() >= COALESCE_BYTES {
                    frame::write(output, std::mem::take(&mut unsent), memory.as_ref()).await?;
                }
            }
            last => {
                frame::write(output, unsent, None).await?;
                return last.transpose().map(drop);
            }
        }
    }
}

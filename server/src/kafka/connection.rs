//! One client's connection.
//!
//! Produce requests are read ahead and queued with the writer at once, so that they share a commit. Every other request
//! runs when its turn to be answered comes, so it sees the effects of those before it. Answers go out in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use siltlog_segment::Rope;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::api::{self, Call, Client, Reply, Turn};
use super::{Door, frame};

/// An answer in the making; `None` if the request gets none.
type Job = BoxFuture<'static, anyhow::Result<Option<Reply>>>;

const MAX_UNANSWERED: usize = 16_384;
/// Of requests other than Produce, which the writer's budget does not count.
const MAX_WAITING: u32 = 4;
/// Answers that are ready together go out together, up to about this size.
const COALESCE_BYTES: usize = 64 << 10;
const LINGER: Duration = Duration::from_millis(500);

pub(super) async fn serve(door: Arc<Door>, mut socket: TcpStream, peer: SocketAddr, closing: CancellationToken) {
    let Ok(local) = socket.set_nodelay(true).and_then(|()| socket.local_addr()) else { return };
    let client = Arc::new(Client::new(door, local, closing.clone()));
    let (input, mut output) = socket.split();
    let mut input = BufReader::with_capacity(16 << 10, input);
    let (jobs, queue) = mpsc::channel(MAX_UNANSWERED);
    let reading = async {
        let outcome = closing.run_until_cancelled(read_requests(&client, &mut input, jobs)).await;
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
    input: &mut BufReader<ReadHalf<'_>>,
    jobs: mpsc::Sender<Job>,
) -> anyhow::Result<()> {
    let writer = &client.node().writer;
    let mut stream = writer.stream();
    let waiting = Arc::new(Semaphore::new(MAX_WAITING as usize));
    // The place in the queue is taken first, so that no request is acted on and then left without an answer.
    while let Ok(place) = jobs.reserve().await
        && let Some(frame) = frame::read(input, writer.budget()).await?
    {
        let size_bytes = frame.bytes.len();
        let call = Call::parse(client.clone(), frame.bytes)?;
        let turn = call.turn();
        if turn == Turn::AtOnce {
            let memory = match frame.memory {
                Some(memory) => memory,
                None => writer.budget().take(frame::cost(size_bytes)).await,
            };
            place.send(api::produce(call, &mut stream, memory).await?.boxed());
            continue;
        }
        let held = (waiting.clone().acquire_owned().await?, frame.memory);
        place.send(call.answer().map(|reply| reply.map(Some)).inspect(|_| drop(held)).boxed());
        if turn == Turn::Alone {
            drop(waiting.acquire_many(MAX_WAITING).await?);
        }
    }
    Ok(())
}

async fn answer(output: &mut WriteHalf<'_>, mut queue: mpsc::Receiver<Job>) -> anyhow::Result<()> {
    let mut unsent = Rope::default();
    loop {
        let mut next = std::pin::pin!(async { Some(queue.recv().await?.await) });
        let next = match futures_util::poll!(&mut next) {
            std::task::Poll::Ready(next) => next,
            std::task::Poll::Pending => {
                // The next answer keeps moving meanwhile: it may hold a place in a queue that other connections share.
                tokio::try_join!(biased; frame::write(output, std::mem::take(&mut unsent)), next.map(Ok))?.1
            }
        };
        match next {
            Some(Ok(None)) => {}
            Some(Ok(Some(Reply { frame, memory }))) => {
                unsent.append(frame);
                if memory.is_some() || unsent.len() >= COALESCE_BYTES {
                    frame::write(output, std::mem::take(&mut unsent)).await?;
                }
            }
            last => {
                frame::write(output, unsent).await?;
                return last.transpose().map(drop);
            }
        }
    }
}

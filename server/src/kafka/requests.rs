//! Reads a connection's requests, and starts each in its turn.
//!
//! Produce requests are queued with the writer at once, so that they share a commit. Every other request runs when its
//! turn to be answered comes, so it sees the effects of those before it.
//!
//! Requests are usually started before more is read from the socket. But reading goes on while one waits for a handover,
//! and while the connection is closing, because other writers must know which partitions the later requests carry. One
//! more handover then covers all those that have been read meanwhile.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siltlog_store::{Budget, Grant};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::sync::mpsc;

use super::Door;
use super::api::{Call, Client, Produce, Reply, Turn};
use super::frame::{self, Frame};
use super::handover::Tracker;
use super::pulse::ArrivalBound;
use crate::stall::STALL_WHEN_WANTED;

/// An answer in the making; `None` if the request gets none.
pub(super) type Job = BoxFuture<'static, Result<Option<Reply>>>;

/// Requests that will be answered together. It is empty once their turn has come.
type Party = Arc<Mutex<Vec<(Call, Grant)>>>;

/// The requests that have been read, in order. Once this is dropped, the rest are read and discarded.
pub(super) type Requests = mpsc::UnboundedReceiver<Result<Unstarted>>;

/// A request that has been read and not yet started.
pub(super) struct Unstarted {
    request: Request,
    size_bytes: usize,
    frame_memory: Option<Arc<Grant>>,
    _read_ahead: Grant,
}

enum Request {
    Produce(Produce),
    Other(Call),
}

/// For one connection's unanswered requests, but for their records. A client that does not read is made to wait.
const OWED_BYTES: usize = 16 << 20;
/// What a request that waits its turn takes in memory, beside its frame.
const WAITING_BYTES: usize = 4 << 10;
/// For one connection's requests behind one that waits for a handover.
const READ_AHEAD_BYTES: usize = 4 << 20;

/// Ends when the client has sent its last request, or one that is malformed.
pub(super) async fn read(
    client: &Arc<Client>,
    input: &mut BufReader<impl AsyncRead + Unpin>,
    unstarted: mpsc::UnboundedSender<Result<Unstarted>>,
    tracker: &Tracker,
) {
    if let Err(error) = try_read(client, input, &unstarted, tracker).await {
        let _ = unstarted.send(Err(error));
    }
    tracker.set_finished();
}

async fn try_read(
    client: &Arc<Client>,
    input: &mut BufReader<impl AsyncRead + Unpin>,
    unstarted: &mpsc::UnboundedSender<Result<Unstarted>>,
    tracker: &Tracker,
) -> Result<()> {
    let (door, manifest, read_ahead) = (&*client.door, &client.node().manifest, Budget::new(READ_AHEAD_BYTES));
    // Not taken as each request is read, since that may have lain in the socket all through a pause of this process.
    let mut seen = manifest.snapshot().next_slot();
    let mut horizon = door.pulse.horizon();
    while let Some(frame) = next_frame(door, input, &mut horizon, tracker).await? {
        let size_bytes = frame.bytes.len();
        tracker.read(size_bytes);
        let frame_memory =
            frame.memory.map(Arc::new).inspect(|memory| *client.unstarted_frame.lock() = Arc::downgrade(memory));
        let call = Call::parse(client.clone(), frame.bytes, seen)?;
        if input.buffer().is_empty() {
            seen = manifest.snapshot().next_slot();
        }
        let (request, held_bytes) = if call.turn() == Turn::AtOnce {
            let produce = Produce::read(call, horizon, tracker)?;
            let held_bytes = produce.memory_bytes();
            (Request::Produce(produce), held_bytes)
        } else {
            (Request::Other(call), size_bytes + WAITING_BYTES)
        };
        let _read_ahead = read_ahead.take(held_bytes).await;
        let _ = unstarted.send(Ok(Unstarted { request, size_bytes, frame_memory, _read_ahead }));
        // Waiting for it to start lets the writer's budget set the client's pace.
        if !frame::is_whole(input.buffer()) && !tracker.is_waiting() {
            drop(read_ahead.take(READ_AHEAD_BYTES).await);
        }
    }
    Ok(())
}

/// Ends when the client's last request has been started.
pub(super) async fn start(client: &Arc<Client>, requests: Requests, jobs: mpsc::UnboundedSender<Job>) -> Result<()> {
    // This bounds the queue of jobs.
    let owed = Budget::new(OWED_BYTES);
    tokio::select! {
        biased;
        outcome = start_each(client, requests, jobs, &owed) => outcome,
        () = holds_up_others(client, &owed) => bail!("its large request waits for its own earlier ones, with memory that others need"),
    }
}

/// Resolves when a large request has stalled behind the client's unanswered ones, which a long poll can keep for minutes,
/// while other clients wait for its memory.
async fn holds_up_others(client: &Client, owed: &Budget) {
    loop {
        owed.wanted().await;
        tokio::time::sleep(STALL_WHEN_WANTED).await;
        let memory = client.unstarted_frame.lock().upgrade();
        if owed.wanted().now_or_never().is_some()
            && memory.is_some_and(|memory| memory.wanted().now_or_never().is_some())
        {
            return;
        }
    }
}

async fn start_each(
    client: &Arc<Client>,
    mut requests: Requests,
    jobs: mpsc::UnboundedSender<Job>,
    owed: &Budget,
) -> Result<()> {
    let (mut stream, mut party) = (client.node().writer.stream(), Party::default());
    while let Some(Unstarted { request, size_bytes, frame_memory, _read_ahead }) = requests.recv().await.transpose()? {
        let is_together = matches!(&request, Request::Other(call) if call.turn() == Turn::Together);
        if !is_together && Arc::strong_count(&party) > 1 {
            party = Party::default();
        }
        // A job that cannot be queued is for a connection that is closing anyway.
        let call = match request {
            Request::Produce(produce) => {
                let _ = jobs.send(produce.queue(&mut stream, owed).await?.boxed());
                continue;
            }
            Request::Other(call) => call,
        };
        drop(frame_memory);
        let (turn, place) = (call.turn(), owed.take(size_bytes + WAITING_BYTES).await);
        if is_together {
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
    horizon: &mut ArrivalBound,
    tracker: &Tracker,
) -> Result<Option<Frame>> {
    // Unconstrained, or a task that has only used up its turn would seem to have found nothing.
    if tokio::task::coop::unconstrained(input.fill_buf()).now_or_never().is_none() {
        let arrival = async {
            loop {
                tracker.set_idle();
                tokio::select! {
                    biased;
                    filled = input.fill_buf() => return filled.map(drop),
                    () = tracker.recheck() => {}
                }
            }
        };
        let Ok(Ok(())) = tokio::time::timeout(door.node.limits.idle, arrival).await else { return Ok(None) };
        *horizon = door.pulse.horizon();
    }
    frame::read(input, &door.node).await
}

async fn answer_together(client: Arc<Client>, party: Party) -> Result<Option<Reply>> {
    let (calls, _places): (_, Vec<_>) = std::mem::take(&mut *party.lock()).into_iter().unzip();
    client.answer_together(calls).await.map(Some)
}

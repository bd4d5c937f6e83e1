//! Reads a connection's requests, and starts each in its turn.
//!
//! Produce requests are queued with the writer at once, so that they share a commit. Every other request runs when its
//! turn to be answered comes, so it sees the effects of those before it.
//!
//! Requests are usually started before more is read from the socket. But reading goes on while one waits for a
//! handover, and while the connection is closing, because other writers must know which partitions the later requests
//! carry. One more handover then covers all those that have been read meanwhile.

use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siltlog_node::{ArrivalBound, GroupRequestKind, ProducerConnection};
use siltlog_store::{Budget, Grant};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::sync::mpsc;

use super::api::produce::Produce;
use super::client::Client;
use super::context::{Reply, RequestContext};
use super::dispatch::Request;
use super::forward::{self, CoordinatorHandler};
use super::frame::{self, Frame};
use super::route::{ApiRoute, Order};
use crate::frontend::Frontend;
use crate::stall::CONTENDED_TIMEOUT;

/// The reply to a request that has been started. It is `None` if the request gets none.
pub(super) type PendingReply = BoxFuture<'static, Result<Option<Reply>>>;

/// The requests that have been read, in order. Once this is dropped, the rest are read and discarded.
pub(super) type UnstartedRequests = mpsc::UnboundedReceiver<Result<Unstarted>>;

/// OffsetCommit requests that have queued up one behind another, and will be answered together. Otherwise a consumer
/// that does not wait for its offset commits could make only one for each commit of the chain. The list is emptied when
/// their turn comes.
type QueuedOffsetCommits = Arc<Mutex<Vec<(RequestContext, Grant)>>>;

/// A request that has been read and not yet started.
pub(super) struct Unstarted {
    request: ReadRequest,
    size_bytes: usize,
    frame_memory: Option<Arc<Grant>>,
    _read_ahead: Grant,
}

enum ReadRequest {
    Produce(Produce),
    Other(Request),
}

/// The memory for one connection's unanswered requests, apart from their records. When it is used up, a client that
/// does not read its responses is made to wait.
const UNANSWERED_BYTES: usize = 16 << 20;
/// What a request that waits for its turn takes in memory, beside its frame.
const WAITING_BYTES: usize = 4 << 10;
/// The memory for one connection's requests behind one that waits for a handover.
const READ_AHEAD_BYTES: usize = 4 << 20;

/// Reads requests and sends them to `unstarted`. Ends when the client has sent its last request, or one that is
/// malformed.
pub(super) async fn read(
    client: &Arc<Client>,
    input: &mut BufReader<impl AsyncRead + Unpin>,
    unstarted: mpsc::UnboundedSender<Result<Unstarted>>,
    connection: &ProducerConnection,
) {
    if let Err(error) = try_read(client, input, &unstarted, connection).await {
        let _ = unstarted.send(Err(error));
    }
    connection.set_finished();
}

async fn try_read(
    client: &Arc<Client>,
    input: &mut BufReader<impl AsyncRead + Unpin>,
    unstarted: &mpsc::UnboundedSender<Result<Unstarted>>,
    connection: &ProducerConnection,
) -> Result<()> {
    let (manifest, read_ahead) = (&client.node().manifest, Budget::new(READ_AHEAD_BYTES));
    // Both of these say how far the chain had come before the next request arrived. Neither is sampled when the request
    // is read, since it may have lain in the socket all through a pause of this process. Offset commits use the first,
    // which is sampled whenever the read buffer is empty. Produce requests use the second, which also has a time, and
    // moves on only when the socket itself was empty.
    let mut next_slot_before_arrival = manifest.snapshot().next_slot();
    let mut arrival = client.node().arrival_bound();
    while let Some(frame) = next_frame(&client.server.frontend, input, &mut arrival, connection).await? {
        let size_bytes = frame.bytes.len();
        connection.add_read_bytes(size_bytes);
        let frame_memory =
            frame.memory.map(Arc::new).inspect(|memory| *client.unstarted_frame.lock() = Arc::downgrade(memory));
        let request = Request::parse(client.clone(), frame.bytes, next_slot_before_arrival)?;
        if input.buffer().is_empty() {
            next_slot_before_arrival = manifest.snapshot().next_slot();
        }
        let (request, held_bytes) = if let ApiRoute::Writer = request.route {
            let produce = Produce::read(request.context, arrival, connection)?;
            let held_bytes = produce.memory_bytes();
            (ReadRequest::Produce(produce), held_bytes)
        } else {
            (ReadRequest::Other(request), size_bytes + WAITING_BYTES)
        };
        let _read_ahead = read_ahead.take(held_bytes).await;
        let _ = unstarted.send(Ok(Unstarted { request, size_bytes, frame_memory, _read_ahead }));
        // Waiting for the request to start lets the writer's budget set the client's pace.
        if !frame::has_whole_frame(input.buffer()) && !connection.is_waiting() {
            drop(read_ahead.take(READ_AHEAD_BYTES).await);
        }
    }
    Ok(())
}

/// Reads the next frame. It moves `arrival` on only if nothing was waiting in the socket, since a frame that was
/// waiting may be older.
async fn next_frame(
    frontend: &Frontend,
    input: &mut BufReader<impl AsyncRead + Unpin>,
    arrival: &mut ArrivalBound,
    connection: &ProducerConnection,
) -> Result<Option<Frame>> {
    // The read is unconstrained, or a task that has only used up its time slice would seem to have found nothing.
    if tokio::task::coop::unconstrained(input.fill_buf()).now_or_never().is_none() {
        let first_bytes = async {
            loop {
                connection.set_idle();
                tokio::select! {
                    biased;
                    filled = input.fill_buf() => return filled.map(drop),
                    () = connection.recheck() => {}
                }
            }
        };
        let Ok(Ok(())) = tokio::time::timeout(frontend.limits.idle_timeout, first_bytes).await else { return Ok(None) };
        *arrival = frontend.node.arrival_bound();
    }
    frame::read(input, frontend).await
}

/// Starts the requests in order, and sends their pending replies to `replies`. Ends when the client's last request has
/// been started.
pub(super) async fn start(
    client: &Arc<Client>,
    requests: UnstartedRequests,
    replies: mpsc::UnboundedSender<PendingReply>,
) -> Result<()> {
    // This budget is what bounds the queue of replies.
    let unanswered = Budget::new(UNANSWERED_BYTES);
    tokio::select! {
        biased;
        outcome = start_each(client, requests, replies, &unanswered) => outcome,
        () = holds_up_others(client, &unanswered) => {
            bail!("its large request waits for its own earlier ones, with memory that others need")
        }
    }
}

/// Resolves when a large request has stalled behind the client's unanswered ones, which a long poll can keep for
/// minutes, while other clients wait for its memory.
async fn holds_up_others(client: &Client, unanswered: &Budget) {
    loop {
        unanswered.contended().await;
        tokio::time::sleep(CONTENDED_TIMEOUT).await;
        let memory = client.unstarted_frame.lock().upgrade();
        if unanswered.contended().now_or_never().is_some()
            && memory.is_some_and(|memory| memory.contended().now_or_never().is_some())
        {
            return;
        }
    }
}

/// A reply that cannot be queued is dropped, since its connection is closing anyway.
async fn start_each(
    client: &Arc<Client>,
    mut requests: UnstartedRequests,
    replies: mpsc::UnboundedSender<PendingReply>,
    unanswered: &Budget,
) -> Result<()> {
    let (mut stream, mut offset_commits) = (client.node().writer.stream(), QueuedOffsetCommits::default());
    while let Some(Unstarted { request, size_bytes, frame_memory, _read_ahead }) = requests.recv().await.transpose()? {
        let offset_commit = offset_commit_handler(&request);
        // A later OffsetCommit must not join those that are queued ahead of this request.
        if offset_commit.is_none() && Arc::strong_count(&offset_commits) > 1 {
            offset_commits = QueuedOffsetCommits::default();
        }
        let request = match request {
            ReadRequest::Produce(produce) => {
                let Some(queued) = produce.queue(&mut stream, unanswered).await? else {
                    // The connection notices this and drops the present future, so nothing behind the request starts.
                    client.closing.cancel();
                    return std::future::pending().await;
                };
                let _ = replies.send(queued.respond().boxed());
                continue;
            }
            ReadRequest::Other(request) => request,
        };
        drop(frame_memory);
        let memory = unanswered.take(size_bytes + WAITING_BYTES).await;
        if let Some(handler) = offset_commit {
            let mut queued = offset_commits.lock();
            queued.push((request.context, memory));
            if queued.len() == 1 {
                let _ = replies.send(answer_offset_commits(handler, offset_commits.clone()).boxed());
            }
            continue;
        }
        let is_exclusive = matches!(request.route, ApiRoute::Local(Order::Exclusive, _));
        let _ = replies.send(request.answer().map(|reply| reply.map(Some)).inspect(|_| drop(memory)).boxed());
        if is_exclusive {
            // The whole budget is free only when every request has been answered.
            drop(unanswered.take(UNANSWERED_BYTES).await);
        }
    }
    Ok(())
}

fn offset_commit_handler(request: &ReadRequest) -> Option<&'static CoordinatorHandler> {
    match request {
        ReadRequest::Other(Request { route: ApiRoute::Coordinator(handler), .. }) => {
            Some(handler).filter(|handler| handler.kind == GroupRequestKind::OffsetCommit)
        }
        _ => None,
    }
}

async fn answer_offset_commits(handler: &CoordinatorHandler, queued: QueuedOffsetCommits) -> Result<Option<Reply>> {
    let (contexts, _memory): (_, Vec<_>) = std::mem::take(&mut *queued.lock()).into_iter().unzip();
    forward::answer(handler, contexts).await.map(Some)
}

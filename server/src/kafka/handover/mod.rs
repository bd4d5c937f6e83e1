//! Keeps a producer's records in order when a partition moves from one live writer to another.
//!
//! Most clients send to a partition's new node at once, while earlier batches are still at the old one. Any node takes
//! any partition, so the later batches could land first. Therefore, before a connection's first batch for a partition
//! is queued, the other writers are asked to finish what they have received for it from the same producer.
//!
//! Having the old node refuse, as Kafka does, would not be enough: its refusals would wait behind answers that each take
//! a commit, and the client would go on at the new node meanwhile.

mod connections;

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use siltlog_manifest::state::{Member, TopicRef};
use siltlog_segment::{Batch, checksum};
use siltlog_writer::Incoming;
use tokio::time::{sleep, timeout};

pub use self::connections::ProducerConnections;
pub(super) use self::connections::{Reading, Tracker, Unanswered};
use crate::Node;
use crate::peer::{self, Desk};

/// Asks a writer to answer once it has finished the batches that it has received under these keys.
#[derive(Clone, PartialEq, Message)]
struct HandoverRequest {
    #[prost(fixed64, repeated, tag = "1")]
    keys: Vec<u64>,
    #[prost(int64, tag = "2")]
    time_ms: i64,
    #[prost(int32, tag = "3")]
    broker_id: i32,
}

#[derive(Clone, PartialEq, Message)]
struct HandoverResponse {
    /// The writer has closed a connection on which such batches may have been unread or refused.
    #[prost(bool, tag = "1")]
    must_resend: bool,
}

/// When a connection began to wait for a handover, and its node's broker id. A connection waits only for those that began
/// earlier, so two can never wait for each other, whatever the clocks say.
type Rank = (i64, i32);

/// The longest that a peer's call is kept waiting. Its caller gives up no later.
const MAX_WAIT: Duration = Duration::from_secs(30);
const REACHABILITY_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until `batches` cannot overtake their producer's earlier ones at another writer. `None` means that they must be
/// refused, so that the client sends them again behind those. That is never asked of a client that `resends` nothing,
/// for which a refusal would be a loss.
pub(super) async fn wait(
    node: &Node,
    tracker: &Tracker,
    client_id: &str,
    batches: &[Incoming],
    patience: Duration,
    resends: bool,
) -> Option<Unanswered> {
    let keys = Vec::from_iter(batches.iter().map(|one| key(client_id, one)));
    let writer_set = || node.manifest.snapshot().writers().fold(0, |set, writer| set ^ u128::from(writer.id));
    let arrived = tracker.arrived(&keys, writer_set);
    if !arrived.is_empty() {
        // Not only those in our Metadata: the client may not yet have noticed that a stopping writer has closed its
        // connection, or may have heard of a new writer from another node.
        let writers = node.manifest.answering_writers();
        let (time_ms, broker_id) = (node.manifest.host().now_ms(), node.me.broker_id);
        let request = Bytes::from(HandoverRequest { keys: arrived, time_ms, broker_id }.encode_to_vec());
        tracker.set_reading(Reading::Waiting((time_ms, broker_id)));
        let asking = async {
            let _permit = node.producers.calls.acquire().await;
            join_all(writers.iter().map(|writer| must_resend(node, writer, request.clone()))).await
        };
        let answers = timeout(patience.min(MAX_WAIT), asking).await;
        tracker.set_reading(Reading::Busy);
        if resends && !answers.is_ok_and(|answers| !answers.contains(&true)) {
            return None;
        }
    }
    Some(tracker.queue(&keys))
}

/// A writer that cannot be asked is taken for dead, or it would stop every new producer.
async fn must_resend(node: &Node, writer: &Member, request: Bytes) -> bool {
    let unreachable = async {
        while node.manifest.answering_writers().iter().any(|other| other.id == writer.id) {
            sleep(REACHABILITY_INTERVAL).await;
        }
    };
    tokio::select! {
        answer = peer::forward(node, writer, Desk::Handover, request) => {
            answer.ok().and_then(|answer| HandoverResponse::decode(answer).ok()).is_some_and(|one| one.must_resend)
        }
        () = unreachable => false,
    }
}

/// The old writer's side.
pub(crate) async fn answer_handover(node: &Node, message: Bytes) -> anyhow::Result<Bytes> {
    let HandoverRequest { keys, time_ms, broker_id } = HandoverRequest::decode(message)?;
    let must_resend = timeout(MAX_WAIT, node.producers.hand_over(&keys, (time_ms, broker_id))).await.unwrap_or(true);
    Ok(HandoverResponse { must_resend }.encode_to_vec().into())
}

/// Names a producer's partition in the same way on every node and in every version. A producer without idempotence is known
/// only by its client id. Producers that share a key wait for each other, which costs only time.
fn key(client_id: &str, one: &Incoming) -> u64 {
    let producer = match Batch::split_from(&mut one.batch.clone()).ok().and_then(|batch| batch.sequence()) {
        Some(sequence) => checksum(&sequence.producer_id.to_be_bytes()),
        None => checksum(client_id.as_bytes()),
    };
    let topic = match &one.topic {
        TopicRef::Name(name) => checksum(name.as_bytes()),
        TopicRef::Id(id) => checksum(&u128::from(*id).to_be_bytes()),
    };
    (u64::from(producer) << 32) | u64::from(topic.wrapping_add(one.partition))
}

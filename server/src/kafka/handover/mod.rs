//! Keeps a producer's records in order when a partition moves from one live writer to another.
//!
//! Most clients send to a partition's new node at once, while earlier batches are still at the old one. Any node takes
//! any partition, so the later batches could land first. Therefore, before a connection's first batch for a partition
//! is queued, the writers that it may have come from are asked to finish what they have received for it from the same
//! producer.
//!
//! Having the old node refuse, as Kafka does, would not be enough: its refusals would wait behind answers that each take
//! a commit, and the client would go on at the new node meanwhile.

mod connections;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use siltlog_metadata::access::Principal;
use siltlog_metadata::{NodeInfo, TopicRef};
use siltlog_segment::{Batch, checksum};
use tokio::time::{Instant, sleep, timeout};

pub use self::connections::ProducerConnections;
use self::connections::{FirstBatch, Pending};
pub(super) use self::connections::{Tracker, Unanswered};
use super::brokers::shown_servers;
use crate::peer::{self, PeerApi};
use crate::{Node, placement};

/// Names a producer's partition in the same way on every node.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
struct Key {
    /// A hash of the producer and the topic.
    #[prost(fixed64, tag = "1")]
    producer_topic: u64,
    #[prost(uint32, tag = "2")]
    partition: u32,
}

/// Asks a writer to answer once it has finished the batches that it has received under these keys.
#[derive(Clone, PartialEq, Message)]
struct HandoverRequest {
    #[prost(message, repeated, tag = "1")]
    keys: Vec<Key>,
    /// A connection that closed longer ago than this did so before the waiting batches arrived.
    #[prost(uint32, tag = "2")]
    age_ms: u32,
}

#[derive(Clone, PartialEq, Message)]
struct HandoverResponse {
    /// The writer has closed a connection without storing such batches, so their client will send them again.
    #[prost(bool, tag = "1")]
    must_resend: bool,
}

/// The longest that a peer's call is kept waiting. Its caller gives up no later.
const MAX_WAIT: Duration = Duration::from_secs(30);
const REACHABILITY_INTERVAL: Duration = Duration::from_millis(50);

/// Notes a Produce request's batches, each with its topic and partition, as soon as it has been read.
pub(super) fn note<'a>(
    node: &Node,
    tracker: &Tracker,
    caller: &Principal,
    client_id: &str,
    batches: impl Iterator<Item = (&'a TopicRef, u32, &'a Bytes)>,
    arrived_after: Instant,
) -> Unanswered {
    let user = caller.login.as_ref().map_or("", |login| &login.user);
    let keyed = |(topic, partition, batch)| (key(user, client_id, topic, partition, batch), topic);
    tracker.note(batches.map(keyed), arrived_after, || shown_servers(&node.manifest))
}

/// Waits until the request's batches cannot overtake their producer's earlier ones at another writer. Returns false if they
/// still could, and so must be refused.
pub(super) async fn wait(node: &Node, request: &Unanswered, patience: Duration) -> bool {
    let Some(pending) = request.pending_handover() else { return true };
    let questions = questions(node, &pending);
    if questions.is_empty() {
        request.end_handover(pending.last_request);
        return true;
    }
    let asking = async {
        let _permit = node.producers.calls.acquire().await;
        join_all(questions.into_iter().map(|(writer, keys)| must_resend(node, writer, keys, &pending))).await
    };
    let answers = timeout(patience.min(MAX_WAIT), asking).await;
    request.end_handover(pending.last_request);
    answers.is_ok_and(|answers| !answers.contains(&true))
}

/// The writers to ask, each with the keys of the partitions that may have come here from it. A partition leaves a writer
/// that is in Metadata only for one with a higher score. It goes anywhere from one that has closed, and its client may not
/// yet have noticed the close.
fn questions(node: &Node, pending: &Pending) -> Vec<(Arc<NodeInfo>, Vec<Key>)> {
    let (state, shown, mut writers) =
        (node.manifest.snapshot(), shown_servers(&node.manifest), node.manifest.answering_writers());
    let has_left = |one: &&Arc<NodeInfo>| {
        one.is_writer && one.id != node.me.id && !is_among(one, &shown) && !is_among(one, &writers)
    };
    writers.extend(Vec::from_iter(pending.servers.iter().filter(has_left).cloned()));
    let question = |writer: Arc<NodeInfo>| {
        let has_lower_score = |one: &FirstBatch| {
            state.find(&one.topic).is_some_and(|topic| {
                let score = |broker_id| placement::score(topic.id, one.key.partition, broker_id);
                score(writer.broker_id) < score(node.me.broker_id)
            })
        };
        let was_shown = is_among(&writer, &pending.servers);
        let keys =
            Vec::from_iter(pending.batches.iter().filter(|one| !was_shown || has_lower_score(one)).map(|one| one.key));
        (!keys.is_empty()).then_some((writer, keys))
    };
    writers.into_iter().filter_map(question).collect()
}

/// A writer that cannot be asked is taken for dead, or it would stop every new producer. But if it was in Metadata when the
/// batches were read and has left since, it may have dropped earlier ones as it closed.
async fn must_resend(node: &Node, writer: Arc<NodeInfo>, keys: Vec<Key>, pending: &Pending) -> bool {
    // What a closed writer dropped has been sent again by now, unless its client still holds the connection.
    let was_shown = is_among(&writer, &pending.servers);
    let age = if was_shown { pending.arrived_after.elapsed().min(MAX_WAIT) } else { Duration::ZERO };
    let request = HandoverRequest { keys, age_ms: age.as_millis() as u32 };
    let unreachable = async {
        while node.manifest.answering_writers().iter().any(|other| other.id == writer.id) {
            sleep(REACHABILITY_INTERVAL).await;
        }
    };
    let answer = tokio::select! {
        answer = peer::forward(node, &writer, PeerApi::Handover, request.encode_to_vec().into()) => answer.ok(),
        () = unreachable => None,
    };
    match answer.and_then(|answer| HandoverResponse::decode(answer).ok()) {
        Some(answer) => answer.must_resend,
        None => was_shown && !is_among(&writer, &shown_servers(&node.manifest)),
    }
}

fn is_among(writer: &NodeInfo, servers: &[Arc<NodeInfo>]) -> bool {
    servers.iter().any(|server| server.id == writer.id)
}

/// The old writer's side.
pub(crate) async fn answer_handover(node: &Node, message: Bytes) -> anyhow::Result<Bytes> {
    let HandoverRequest { keys, age_ms } = HandoverRequest::decode(message)?;
    let arrived_after = Instant::now() - Duration::from_millis(age_ms.into());
    let must_resend = timeout(MAX_WAIT, node.producers.hand_over(&keys, arrived_after)).await.unwrap_or(true);
    Ok(HandoverResponse { must_resend }.encode_to_vec().into())
}

/// A producer without idempotence is known only by its user and its client id. All of a program's instances usually share
/// those, and then a new writer waits for the other instances' batches too.
fn key(user: &str, client_id: &str, topic: &TopicRef, partition: u32, batch: &Bytes) -> Key {
    let producer = match Batch::split_from(&mut batch.clone()).ok().and_then(|batch| batch.sequence()) {
        Some(sequence) => checksum(&sequence.producer_id.to_be_bytes()),
        None => checksum(client_id.as_bytes()),
    };
    let topic = match topic {
        TopicRef::Name(name) => checksum(name.as_bytes()),
        TopicRef::Id(id) => checksum(&u128::from(*id).to_be_bytes()),
    };
    let producer = producer.wrapping_add(checksum(user.as_bytes()));
    Key { producer_topic: (u64::from(producer) << 32) | u64::from(topic), partition }
}

//! Both sides of a handover: the new writer asks, and the old writer answers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use prost::{DecodeError, Message};
use siltlog_cluster::placement;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::protocol::handover::{HandoverRequest, HandoverResponse, ProducerPartition};
use siltlog_metadata::access::Principal;
use siltlog_metadata::{NodeInfo, TopicRef};
use siltlog_segment::{Batch, checksum};
use tokio::time::{Instant, sleep, timeout};

use super::connections::{FirstBatch, PendingHandover, ProducerConnection, UnansweredRequest};
use crate::node::Node;
use crate::pause::ArrivalBound;

/// The longest that the old writer keeps a call waiting. The new writer gives up no later.
const MAX_WAIT: Duration = Duration::from_secs(30);
const REACHABILITY_INTERVAL: Duration = Duration::from_millis(50);

impl Node {
    /// Begins to record which partitions a new client connection carries, so that other writers can ask about them.
    pub fn track_producer_connection(&self) -> ProducerConnection {
        self.producers.track()
    }

    /// Records a Produce request as soon as it has been read. Each of its `batches` comes with its topic and partition.
    pub fn record_produce<'a>(
        &self,
        connection: &ProducerConnection,
        principal: &Principal,
        client_id: &str,
        batches: impl Iterator<Item = (&'a TopicRef, u32, &'a Bytes)>,
        arrival: ArrivalBound,
    ) -> UnansweredRequest {
        let user = principal.login.as_ref().map_or("", |login| &login.user);
        let keyed = |(topic, partition, batch)| (handover_key(user, client_id, topic, partition, batch), topic);
        connection.record_request(batches.map(keyed), arrival.at, || self.advertised_nodes())
    }

    /// Waits until the request's batches cannot overtake their producer's earlier batches at another writer. Returns
    /// false if they still could, and so must not be stored.
    pub async fn wait_for_handover(&self, request: &UnansweredRequest, max_wait: Duration) -> bool {
        let Some(handover) = request.pending_handover() else { return true };
        let old_writers = self.old_writers(&handover);
        if old_writers.is_empty() {
            request.end_handover(handover.covers_until);
            return true;
        }
        let asking = async {
            let _permit = self.producers.call_permits.acquire().await;
            join_all(old_writers.into_iter().map(|(writer, keys)| self.must_resend(writer, keys, &handover))).await
        };
        let answers = timeout(max_wait.min(MAX_WAIT), asking).await;
        request.end_handover(handover.covers_until);
        answers.is_ok_and(|answers| !answers.contains(&true))
    }

    /// The writers to ask, each with the partitions that may have come here from it. A partition leaves a writer that
    /// is in Metadata only for one with a higher score. It goes anywhere from a writer that has closed, and its client
    /// may not have noticed the close yet.
    fn old_writers(&self, handover: &PendingHandover) -> Vec<(Arc<NodeInfo>, Vec<ProducerPartition>)> {
        let (state, advertised) = (self.manifest.snapshot(), self.advertised_nodes());
        let mut writers = self.cluster.answering_writers();
        let has_left = |node: &&Arc<NodeInfo>| {
            node.is_writer && node.id != self.me.id && !is_among(node, &advertised) && !is_among(node, &writers)
        };
        writers.extend(Vec::from_iter(handover.advertised.iter().filter(has_left).cloned()));
        let with_keys = |writer: Arc<NodeInfo>| {
            let has_lower_score = |batch: &FirstBatch| {
                state.find(&batch.topic).is_some_and(|topic| {
                    let score = |broker_id| placement::score(topic.id, batch.key.partition, broker_id);
                    score(writer.broker_id) < score(self.me.broker_id)
                })
            };
            let was_advertised = is_among(&writer, &handover.advertised);
            let batches = handover.batches.iter().filter(|batch| !was_advertised || has_lower_score(batch));
            let keys = Vec::from_iter(batches.map(|batch| batch.key));
            (!keys.is_empty()).then_some((writer, keys))
        };
        writers.into_iter().filter_map(with_keys).collect()
    }

    /// Asks one old writer, and returns whether the client has earlier batches that it must send again.
    ///
    /// A writer that cannot be asked is taken for dead, or it would stop every new producer. But if it was in Metadata
    /// when the batches were read and has left since, it may have dropped earlier batches as it closed.
    async fn must_resend(
        &self,
        writer: Arc<NodeInfo>,
        keys: Vec<ProducerPartition>,
        handover: &PendingHandover,
    ) -> bool {
        // What a writer dropped before it left Metadata has been sent again by now, unless its client still holds the
        // connection.
        let was_advertised = is_among(&writer, &handover.advertised);
        let age = if was_advertised { handover.arrived_after.elapsed().min(MAX_WAIT) } else { Duration::ZERO };
        let request = HandoverRequest { keys, age_ms: age.as_millis() as u32 };
        let unreachable = async {
            while is_among(&writer, &self.cluster.answering_writers()) {
                sleep(REACHABILITY_INTERVAL).await;
            }
        };
        let answer = tokio::select! {
            answer = self.forward(&writer, PeerApi::Handover, request.encode_to_vec().into()) => answer.ok(),
            () = unreachable => None,
        };
        match answer.and_then(|answer| HandoverResponse::decode(answer).ok()) {
            Some(answer) => answer.must_resend,
            None => was_advertised && !is_among(&writer, &self.advertised_nodes()),
        }
    }

    /// Answers a new writer's call, once the batches that it asks about have been answered here or their connections
    /// have closed.
    pub(crate) async fn answer_handover(&self, message: Bytes) -> Result<Bytes, DecodeError> {
        let HandoverRequest { keys, age_ms } = HandoverRequest::decode(message)?;
        let arrived_after = Instant::now() - Duration::from_millis(age_ms.into());
        let must_resend = timeout(MAX_WAIT, self.producers.hand_over(&keys, arrived_after)).await.unwrap_or(true);
        Ok(HandoverResponse { must_resend }.encode_to_vec().into())
    }
}

fn is_among(writer: &NodeInfo, nodes: &[Arc<NodeInfo>]) -> bool {
    nodes.iter().any(|node| node.id == writer.id)
}

/// Names a producer's partition in the same way on every node.
///
/// A producer without idempotence is known only by its user and its client id. All instances of a program usually share
/// those, and then a new writer waits for the other instances' batches too.
fn handover_key(user: &str, client_id: &str, topic: &TopicRef, partition: u32, batch: &Bytes) -> ProducerPartition {
    let producer = match Batch::split_from(&mut batch.clone()).ok().and_then(|batch| batch.sequence()) {
        Some(sequence) => checksum(&sequence.producer_id.to_be_bytes()),
        None => checksum(client_id.as_bytes()),
    };
    let topic = match topic {
        TopicRef::Name(name) => checksum(name.as_bytes()),
        TopicRef::Id(id) => checksum(&u128::from(*id).to_be_bytes()),
    };
    let producer = producer.wrapping_add(checksum(user.as_bytes()));
    ProducerPartition { producer_topic: (u64::from(producer) << 32) | u64::from(topic), partition }
}

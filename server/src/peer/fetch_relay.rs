//! A writer's fetches, served by the readers. The writer waits for records itself, since it knows where the partitions
//! end, and then asks each partition's own reader for the bytes. If any fails it, it reads the bucket itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use siltlog_cluster::placement;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::protocol::fetch::{FetchRequest, PartitionHeader, PartitionRequest};
use siltlog_metadata::{NodeId, NodeInfo, Offset, Slot, State, TopicId, TopicRef};
use siltlog_node::Node;
use siltlog_reader::{
    AbortedTransactions, Fetch, FetchPartition, FetchShares, Fetched, FetchedPartition, Isolation, PartitionShare,
    ReadAhead,
};
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::time::{Instant, timeout};

use super::channel::Channel;
use crate::auth::Socket;
use crate::frontend::Frontend;

/// For one consumer. It has its own connection to each reader, which reads ahead for that connection.
#[derive(Default)]
pub(crate) struct FetchRelay {
    readers: Vec<Arc<NodeInfo>>,
    connections: BTreeMap<NodeId, Socket>,
    places: BTreeMap<TopicId, Vec<usize>>,
}

const READER_TIMEOUT: Duration = Duration::from_secs(5);
/// For the commit that the writer has seen to reach the reader by itself.
const FEED_TIMEOUT: Duration = Duration::from_millis(100);

impl FetchRelay {
    /// As [`siltlog_reader::Reader::fetch`].
    pub async fn fetch(
        &mut self,
        frontend: &Frontend,
        fetch: &Fetch,
        ahead: &mut ReadAhead,
        give_up: impl Future<Output = ()>,
    ) -> Fetched {
        let node = &frontend.node;
        if placement::readers(&node.cluster.nodes()).is_empty() {
            return node.reader.fetch(fetch, ahead, give_up).await;
        }
        match self.relay(frontend, fetch, give_up).await {
            Some(fetched) => fetched,
            None => node.reader.fetch(fetch, ahead, async {}).await,
        }
    }

    async fn relay(
        &mut self,
        frontend: &Frontend,
        fetch: &Fetch,
        give_up: impl Future<Output = ()>,
    ) -> Option<Fetched> {
        let Frontend { node, channel, .. } = frontend;
        let FetchShares { state, shares, memory } = node.reader.plan_shares(fetch, give_up).await?;
        let began_at = Instant::now();
        self.meet(Some(placement::readers(&node.cluster.nodes())).filter(|readers| !readers.is_empty())?);
        let mut orders = vec![Vec::new(); self.readers.len()];
        let mut parts = Vec::with_capacity(shares.len());
        for (at, (want, share)) in fetch.partitions.iter().zip(shares).enumerate() {
            parts.push(match share {
                PartitionShare::Nothing(part) => Some(part),
                PartitionShare::Bytes { topic, size_bytes } => {
                    let FetchPartition { partition, offset, max_bytes, .. } = *want;
                    let line = PartitionRequest { topic, partition, offset: offset.0, max_bytes: max_bytes as u64 };
                    orders[self.place(&state, topic, partition)].push((at, line, size_bytes));
                    None
                }
            });
        }
        let calls = self.readers.iter().zip(orders).filter(|(_, order)| !order.is_empty()).map(|(reader, order)| {
            let (used, next_slot) = (self.connections.remove(&reader.id), state.next_slot());
            async move { (reader.id, ask(channel, used, reader, next_slot, fetch.isolation, &order).await, order) }
        });
        for (reader, delivery, order) in join_all(calls.collect::<Vec<_>>()).await {
            let Some((connection, delivered)) = delivery else { continue };
            self.connections.insert(reader, connection);
            order.iter().zip(delivered).for_each(|((at, _, _), part)| parts[*at] = part);
        }
        Some(Fetched::merge(fetch, parts.into_iter().collect::<Option<_>>()?, memory, began_at))
    }

    fn meet(&mut self, readers: Vec<Arc<NodeInfo>>) {
        if readers != self.readers {
            self.connections.retain(|id, _| readers.iter().any(|reader| reader.id == *id));
            (self.readers, self.places) = (readers, BTreeMap::new());
        }
    }

    fn place(&mut self, state: &State, topic: TopicId, partition: u32) -> usize {
        let count = state.topic(topic).map_or(0, |topic| topic.partition_count());
        let places = self.places.entry(topic).or_default();
        if places.len() != count as usize {
            let brokers: Vec<i32> = self.readers.iter().map(|reader| reader.broker_id).collect();
            *places = placement::among_readers(topic, count, &brokers);
        }
        places[partition as usize]
    }
}

async fn ask(
    channel: &Channel,
    used: Option<Socket>,
    reader: &NodeInfo,
    next_slot: Slot,
    isolation: Isolation,
    order: &[(usize, PartitionRequest, usize)],
) -> Option<(Socket, Vec<Option<FetchedPartition>>)> {
    let max_bytes = order.iter().map(|(_, _, size_bytes)| *size_bytes as u64).sum();
    let lines = order.iter().map(|(_, line, _)| *line).collect();
    let message =
        FetchRequest { next_slot, max_bytes, partitions: lines, is_committed: isolation == Isolation::Committed };
    let exchange = channel.exchange(used, reader, PeerApi::Fetch, message.encode_to_vec().into());
    let (connection, mut answer) = timeout(READER_TIMEOUT, exchange).await.ok()?.ok()?;
    let mut parts = Vec::with_capacity(order.len());
    for _ in order {
        let PartitionHeader {
            start_offset,
            end_offset,
            next_offset,
            size_bytes,
            stable_offset,
            aborts,
            ends_in_gap: ends_vacant,
        } = PartitionHeader::decode_length_delimited(&mut answer)
            .ok()
            .filter(|label| label.size_bytes <= answer.len() as u64)?;
        let mut batches = Rope::default();
        batches.push(answer.split_to(size_bytes as usize));
        let part = FetchedPartition {
            start_offset: Offset(start_offset),
            stable_offset: Offset(stable_offset),
            end_offset: Offset(end_offset),
            aborted: AbortedTransactions::new(aborts),
            batches,
            next_offset: Offset(next_offset),
            ends_in_gap: ends_vacant,
        };
        parts.push((end_offset > 0).then_some(part));
    }
    Some((connection, parts))
}

/// The reader's side. It never relays in turn.
pub(super) async fn answer(node: &Node, message: Bytes, ahead: &mut ReadAhead) -> Result<(Rope, Grant)> {
    let order = FetchRequest::decode(message)?;
    let mut states = node.manifest.subscribe();
    if timeout(FEED_TIMEOUT, states.wait_for(|state| state.next_slot() >= order.next_slot)).await.is_err() {
        anyhow::ensure!(node.manifest.sync().await?.next_slot() >= order.next_slot, "it has another store");
    }
    let want = |&PartitionRequest { topic, partition, offset, max_bytes }: &PartitionRequest| FetchPartition {
        topic: TopicRef::Id(topic),
        partition,
        offset: Offset(offset),
        max_bytes: max_bytes as usize,
    };
    let isolation = if order.is_committed { Isolation::Committed } else { Isolation::Uncommitted };
    let fetch = Fetch {
        partitions: order.partitions.iter().map(want).collect(),
        max_bytes: order.max_bytes as usize,
        min_bytes: 0,
        isolation,
    };
    let Fetched { partitions: parts, memory, .. } = node.reader.fetch(&fetch, ahead, async {}).await;
    let mut answer = Rope::default();
    for part in parts {
        let (label, batches) = part.map_or_else(
            |_| Default::default(),
            |FetchedPartition {
                 start_offset,
                 stable_offset,
                 end_offset,
                 aborted,
                 batches,
                 next_offset,
                 ends_in_gap: ends_vacant,
             }| {
                let (size_bytes, aborts) = (batches.len() as u64, aborted.all().to_vec());
                (
                    PartitionHeader {
                        start_offset: start_offset.0,
                        end_offset: end_offset.0,
                        next_offset: next_offset.0,
                        size_bytes,
                        stable_offset: stable_offset.0,
                        aborts,
                        ends_in_gap: ends_vacant,
                    },
                    batches,
                )
            },
        );
        answer.push_slice(&label.encode_length_delimited_to_vec());
        answer.append(batches);
    }
    Ok((answer, memory))
}

//! Has the readers serve the fetches that reach a node without the reader role.
//!
//! That node is a writer. It waits for records itself, since it knows where the partitions end, and then asks each
//! partition's reader for the bytes. If any reader fails to deliver, the writer reads the whole fetch from the bucket.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use siltlog_cluster::placement;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::protocol::fetch::{FetchRequest, PartitionHeader, PartitionRequest};
use siltlog_metadata::{NodeId, NodeInfo, Offset, State, TopicId, TopicRef};
use siltlog_node::Node;
use siltlog_reader::{
    AbortedTransactions, Fetch, FetchPartition, FetchShares, Fetched, FetchedPartition, Isolation, PartitionShare,
    ReadAhead,
};
use siltlog_segment::Rope;
use siltlog_store::Grant;
use tokio::time::{Instant, timeout};

use super::channel::PeerChannel;
use crate::auth::Socket;
use crate::frontend::Frontend;

/// Relays the fetches of one consumer. It has a connection of its own to each reader, because a reader reads ahead for
/// each connection.
#[derive(Default)]
pub(crate) struct FetchRelay {
    readers: Vec<Arc<NodeInfo>>,
    connections: BTreeMap<NodeId, Socket>,
    /// For each partition of a topic, the index in `readers` of the node that serves it.
    placements: BTreeMap<TopicId, Vec<usize>>,
}

/// What one reader is asked for in one fetch.
#[derive(Clone)]
struct ReaderCall {
    request: FetchRequest,
    /// Where each of the request's partitions stands in the consumer's fetch.
    positions: Vec<usize>,
}

/// How long a writer waits for a reader's answer before it reads the bucket itself.
const READER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a reader waits to be sent the commit that the writer has seen, before it reads the head from the bucket.
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(100);

impl FetchRelay {
    /// Has the same contract as [`siltlog_reader::Reader::fetch`].
    pub async fn fetch(
        &mut self,
        frontend: &Frontend,
        fetch: &Fetch,
        read_ahead: &mut ReadAhead,
        give_up: impl Future<Output = ()>,
    ) -> Fetched {
        let node = &frontend.node;
        if placement::readers(&node.cluster.nodes()).is_empty() {
            return node.reader.fetch(fetch, read_ahead, give_up).await;
        }
        match self.relay(frontend, fetch, give_up).await {
            Some(fetched) => fetched,
            None => node.reader.fetch(fetch, read_ahead, async {}).await,
        }
    }

    /// Waits for records, and asks the readers for them. Returns `None` unless every partition has been answered
    /// without an error.
    async fn relay(
        &mut self,
        frontend: &Frontend,
        fetch: &Fetch,
        give_up: impl Future<Output = ()>,
    ) -> Option<Fetched> {
        let Frontend { node, channel, .. } = frontend;
        let FetchShares { state, shares, memory } = node.reader.plan_shares(fetch, give_up).await?;
        let began_at = Instant::now();
        self.set_readers(Some(placement::readers(&node.cluster.nodes())).filter(|readers| !readers.is_empty())?);
        let is_committed = fetch.isolation == Isolation::Committed;
        let request = FetchRequest { next_slot: state.next_slot(), max_bytes: 0, partitions: Vec::new(), is_committed };
        let mut calls = vec![ReaderCall { request, positions: Vec::new() }; self.readers.len()];
        let mut results = Vec::with_capacity(shares.len());
        for (position, (requested, share)) in fetch.partitions.iter().zip(shares).enumerate() {
            results.push(match share {
                PartitionShare::Nothing(empty) => Some(empty),
                PartitionShare::Bytes { topic, size_bytes } => {
                    let (partition, offset, max_bytes) =
                        (requested.partition, requested.offset.0, requested.max_bytes as u64);
                    let call = &mut calls[self.reader_index(&state, topic, partition)];
                    call.request.partitions.push(PartitionRequest { topic, partition, offset, max_bytes });
                    call.request.max_bytes += size_bytes as u64;
                    call.positions.push(position);
                    None
                }
            });
        }
        let calls = self.readers.iter().zip(calls).filter(|(_, call)| !call.positions.is_empty());
        let answers = calls.map(|(reader, call)| {
            let connection = self.connections.remove(&reader.id);
            async move { (reader.id, call_reader(channel, connection, reader, &call.request).await, call.positions) }
        });
        for (reader, answer, positions) in join_all(answers.collect::<Vec<_>>()).await {
            let Some((connection, delivered)) = answer else { continue };
            self.connections.insert(reader, connection);
            positions.into_iter().zip(delivered).for_each(|(position, fetched)| results[position] = fetched);
        }
        Some(Fetched::merge(fetch, results.into_iter().collect::<Option<_>>()?, memory, began_at))
    }

    /// If the readers have changed, drops the connections to those that have gone and forgets the placements.
    fn set_readers(&mut self, readers: Vec<Arc<NodeInfo>>) {
        if readers != self.readers {
            self.connections.retain(|id, _| readers.iter().any(|reader| reader.id == *id));
            (self.readers, self.placements) = (readers, BTreeMap::new());
        }
    }

    fn reader_index(&mut self, state: &State, topic: TopicId, partition: u32) -> usize {
        let partition_count = state.topic(topic).map_or(0, |topic| topic.partition_count());
        let indexes = self.placements.entry(topic).or_default();
        if indexes.len() != partition_count as usize {
            let brokers: Vec<i32> = self.readers.iter().map(|reader| reader.broker_id).collect();
            *indexes = placement::among_readers(topic, partition_count, &brokers);
        }
        indexes[partition as usize]
    }
}

/// Returns the connection for the next call, and a result for each partition. A result is `None` if the reader met an
/// error in that partition.
async fn call_reader(
    channel: &PeerChannel,
    connection: Option<Socket>,
    reader: &NodeInfo,
    request: &FetchRequest,
) -> Option<(Socket, Vec<Option<FetchedPartition>>)> {
    let call = channel.call_with_retry(connection, reader, PeerApi::Fetch, request.encode_to_vec().into());
    let (connection, mut answer) = timeout(READER_TIMEOUT, call).await.ok()?.ok()?;
    let mut results = Vec::with_capacity(request.partitions.len());
    for _ in &request.partitions {
        let fetched = decode_partition(&mut answer)?;
        // After an error the header is all zeros. A partition that was asked for has records, so it cannot end at 0.
        results.push((fetched.end_offset.0 > 0).then_some(fetched));
    }
    Some((connection, results))
}

/// Answers a relayed fetch at the reader, which never relays it further. Also returns the memory that the answer holds.
pub(super) async fn answer(node: &Node, message: Bytes, read_ahead: &mut ReadAhead) -> Result<(Rope, Grant)> {
    let request = FetchRequest::decode(message)?;
    let mut states = node.manifest.subscribe();
    if timeout(CATCH_UP_TIMEOUT, states.wait_for(|state| state.next_slot() >= request.next_slot)).await.is_err() {
        ensure!(node.manifest.sync().await?.next_slot() >= request.next_slot, "it has another store");
    }
    let to_fetch = |&PartitionRequest { topic, partition, offset, max_bytes }: &PartitionRequest| FetchPartition {
        topic: TopicRef::Id(topic),
        partition,
        offset: Offset(offset),
        max_bytes: max_bytes as usize,
    };
    let fetch = Fetch {
        partitions: request.partitions.iter().map(to_fetch).collect(),
        max_bytes: request.max_bytes as usize,
        min_bytes: 0,
        isolation: if request.is_committed { Isolation::Committed } else { Isolation::Uncommitted },
        compresses: true,
    };
    let Fetched { partitions, memory, .. } = node.reader.fetch(&fetch, read_ahead, async {}).await;
    let mut answer = Rope::default();
    for result in partitions {
        match result {
            Ok(fetched) => encode_partition(fetched, &mut answer),
            Err(_) => answer.push_slice(&PartitionHeader::default().encode_length_delimited_to_vec()),
        }
    }
    Ok((answer, memory))
}

/// Appends one partition's header and batches to `answer`.
fn encode_partition(fetched: FetchedPartition, answer: &mut Rope) {
    let header = PartitionHeader {
        start_offset: fetched.start_offset.0,
        end_offset: fetched.end_offset.0,
        next_offset: fetched.next_offset.0,
        size_bytes: fetched.batches.len() as u64,
        stable_offset: fetched.stable_offset.0,
        aborts: fetched.aborted.all().to_vec(),
        ends_in_gap: fetched.ends_in_gap,
    };
    answer.push_slice(&header.encode_length_delimited_to_vec());
    answer.append(fetched.batches);
}

/// Takes one partition's header and batches off the front of `answer`. Returns `None` if they are malformed.
fn decode_partition(answer: &mut Bytes) -> Option<FetchedPartition> {
    let header = PartitionHeader::decode_length_delimited(&mut *answer).ok();
    let header = header.filter(|header| header.size_bytes <= answer.len() as u64)?;
    let mut batches = Rope::default();
    batches.push(answer.split_to(header.size_bytes as usize));
    Some(FetchedPartition {
        start_offset: Offset(header.start_offset),
        stable_offset: Offset(header.stable_offset),
        end_offset: Offset(header.end_offset),
        aborted: AbortedTransactions::new(header.aborts),
        batches,
        next_offset: Offset(header.next_offset),
        ends_in_gap: header.ends_in_gap,
    })
}

//! Which brokers a cluster has, and which of them leads each partition.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::messages::{MetadataResponse, TopicName};
use kafka_protocol::protocol::StrBytes;

use crate::SourceError;
use crate::source::{SourceCluster, SourcePartition, SourceTopic};

/// What one Metadata response said.
pub(super) struct Topology {
    pub cluster_id: String,
    /// The address of the broker that answered.
    pub answered_by: String,
    /// Each broker's address, by its id.
    pub brokers: BTreeMap<i32, String>,
    topics: BTreeMap<Arc<str>, (SourceTopic, BTreeMap<i32, Leader>)>,
}

#[derive(Clone, Copy)]
struct Leader {
    broker_id: i32,
    epoch: i32,
}

/// One item of a request, on its way to its partition's leader.
pub(super) struct Routed<'a, T> {
    pub item: &'a T,
    pub partition: &'a SourcePartition,
    /// The leader's epoch, or -1 if the cluster does not say. With it, a broker that no longer leads refuses to answer.
    pub leader_epoch: i32,
}

impl Topology {
    pub fn new(response: MetadataResponse, answered_by: &str) -> Self {
        let brokers = response.brokers.iter().map(|broker| {
            let (host, port) = (broker.host.as_str(), broker.port);
            let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
            (broker.node_id.0, if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
        });
        let topics = response.topics.iter().filter_map(|topic| {
            let name = Arc::<str>::from(topic.name.as_ref()?.as_str());
            let leaders = BTreeMap::from_iter(topic.partitions.iter().map(|partition| {
                (partition.partition_index, Leader { broker_id: partition.leader_id.0, epoch: partition.leader_epoch })
            }));
            let id = Some(topic.topic_id.as_u128()).filter(|id| *id != 0);
            let partitions = if topic.error_code == 0 { leaders.len() as u32 } else { 0 };
            Some((name.clone(), (SourceTopic { name, id, partitions, is_internal: topic.is_internal }, leaders)))
        });
        Self {
            cluster_id: response.cluster_id.as_deref().unwrap_or_default().into(),
            answered_by: answered_by.into(),
            brokers: brokers.collect(),
            topics: topics.collect(),
        }
    }

    pub fn cluster(&self) -> SourceCluster {
        SourceCluster {
            id: self.cluster_id.clone(),
            topics: self.topics.values().map(|(topic, _)| topic.clone()).collect(),
        }
    }

    /// Returns the address of the partition's leader, and its epoch.
    pub fn leader(&self, partition: &SourcePartition) -> Result<(&str, i32), SourceError> {
        let is_same = |topic: &SourceTopic| topic.id.zip(partition.topic_id).is_none_or(|(now, asked)| now == asked);
        let topic = self.topics.get(&partition.topic).filter(|(topic, _)| is_same(topic));
        let leader = topic.and_then(|(_, leaders)| leaders.get(&(partition.index as i32)));
        let found = leader.and_then(|leader| Some((self.brokers.get(&leader.broker_id)?.as_str(), leader.epoch)));
        found.ok_or_else(|| SourceError::Unavailable(format!("{} has no leader at the source", label(partition))))
    }

    /// Whether the topic is listed, and has a partition that no live broker leads.
    pub fn has_offline_partition(&self, name: &str) -> bool {
        let mut leaders = self.topics.get(name).into_iter().flat_map(|(_, leaders)| leaders.values());
        leaders.any(|leader| !self.brokers.contains_key(&leader.broker_id))
    }
}

/// Splits items into runs of one topic. A request may name a topic twice, and this keeps the items' order, in which a
/// broker spends a fetch's budget.
pub(super) fn by_topic<'a, 'b, T>(
    items: &'a [Routed<'b, T>],
) -> impl Iterator<Item = (&'b SourcePartition, &'a [Routed<'b, T>])> {
    items.chunk_by(|a, b| a.partition.topic == b.partition.topic).map(|run| (run[0].partition, run))
}

pub(super) fn topic_name(name: &str) -> TopicName {
    TopicName(StrBytes::from_string(name.into()))
}

/// Names a partition as Kafka's own messages do.
pub(super) fn label(partition: &SourcePartition) -> String {
    format!("{}-{}", partition.topic, partition.index)
}

//! How a node shows itself and its peers to a client, as brokers.
//!
//! Idempotent librdkafka sends one partition in each request, and has at most five requests in flight to a broker. With
//! commits that take 100 ms, that would throttle it. So it is shown each node as several brokers at one address, which
//! are called lanes. Versions before 2.10 stall if brokers share an address, so they get no lanes.

use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use siltlog_cluster::placement;
use siltlog_metadata::groups::affinity;
use siltlog_metadata::{NodeInfo, State, Topic};
use tokio::time::{Instant, sleep};

use super::server::KafkaServer;

/// The most lanes that a node can have. [`broker_id`] leaves room for this many ids after each node's first.
pub const MAX_LANES: u8 = 64;
/// A writer takes longer than this to join or leave only if the store is slow, or a node hangs.
const STABLE_TIMEOUT: Duration = Duration::from_secs(2);
const STABLE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The nodes as one client sees them. Any of their broker ids takes requests for any partition.
pub(super) struct Brokers {
    /// The nodes that Metadata lists. There is always at least one.
    nodes: Vec<Broker>,
    /// The index of this node in `nodes`, or 0 if it is not listed because it has closed.
    local_index: usize,
    /// If this node is a writer, the other writers in the chain that `nodes` lacks. This node cannot reach them, but
    /// the client may, so they can still be named as coordinators.
    unlisted_writers: Vec<Broker>,
    /// Whether `nodes` are writers or readers. Partitions are placed differently among each.
    are_writers: bool,
}

/// One node's address, and its broker ids, of which it has one for each lane.
pub(super) struct Broker {
    pub host: StrBytes,
    pub port: i32,
    pub ids: Range<i32>,
}

impl Brokers {
    /// Waits while another writer is joining or leaving, so that every writer knows of a partition's move before any
    /// client does. Otherwise a client that asked twice could be sent there and back, or away from a stopping writer
    /// that has yet to close a connection with unanswered requests. A node that is itself stopping does not wait for
    /// the others.
    pub async fn wait_until_stable(server: &KafkaServer, asked_at: Instant) {
        let deadline = asked_at + STABLE_TIMEOUT;
        let may_wait =
            || server.node().me.is_writer && !server.node().shutdown.has_begun() && Instant::now() < deadline;
        while may_wait() && server.node().cluster.are_writers_changing() {
            sleep(STABLE_POLL_INTERVAL).await;
        }
    }

    /// The brokers for a client that reached this node at `local_ip`. A client that did not come over loopback is shown
    /// no other node that is on loopback, since it could not connect there.
    pub fn new(server: &KafkaServer, local_ip: IpAddr, has_lanes: bool) -> Self {
        let me = &server.node().me;
        let (mut nodes, state) = (server.node().advertised_nodes(), server.node().manifest.snapshot());
        let is_on_loopback = |node: &NodeInfo| node.kafka_host.parse().is_ok_and(|host: IpAddr| host.is_loopback());
        let is_visible = |node: &NodeInfo| node.id == me.id || local_ip.is_loopback() || !is_on_loopback(node);
        nodes.retain(|node| is_visible(node));
        let mut listed = placement::brokers(&nodes, me.is_writer);
        if listed.is_empty() {
            listed.push(me.clone());
        }
        let broker = |node: &NodeInfo| {
            let host = match node.id == me.id {
                true => server.options.advertised_host.clone(),
                false => Some(node.kafka_host.clone()).filter(|host| !host.is_empty()),
            };
            let lanes = if has_lanes { node.lanes.clamp(1, MAX_LANES.into()) as i32 } else { 1 };
            Broker {
                host: StrBytes::from_string(host.unwrap_or_else(|| local_ip.to_string())),
                port: node.kafka_port as i32,
                ids: node.broker_id..node.broker_id + lanes,
            }
        };
        let local_index = listed.iter().position(|node| node.id == me.id).unwrap_or(0);
        let is_listed = |writer: &NodeInfo| listed.iter().any(|node| node.broker_id == writer.broker_id);
        let unlisted_writers =
            state.writers().filter(|writer| me.is_writer && is_visible(writer) && !is_listed(writer));
        let unlisted_writers = unlisted_writers.filter(|writer| server.node().cluster.shares_store_with(writer));
        let unlisted_writers = unlisted_writers.map(|writer| broker(writer)).collect();
        Self {
            nodes: listed.iter().map(|node| broker(node)).collect(),
            local_index,
            unlisted_writers,
            are_writers: me.is_writer,
        }
    }

    /// Every broker id, with the node that it leads to.
    pub fn all(&self) -> impl Iterator<Item = (BrokerId, &Broker)> {
        self.nodes.iter().flat_map(|node| node.ids.clone().map(move |id| (BrokerId(id), node)))
    }

    /// This node's first broker, or another node's if this one is not listed. It serves requests that are about no
    /// partition.
    pub fn nearest(&self) -> (BrokerId, &Broker) {
        let node = &self.nodes[self.local_index];
        (BrokerId(node.ids.start), node)
    }

    /// The group's coordinator if the client can be sent there, and otherwise a node that relays to it.
    pub fn coordinator(&self, state: &State, group: &str) -> (BrokerId, &Broker) {
        let id = state.coordinator(group).map(|coordinator| coordinator.broker_id);
        let node = self.unlisted_writers.iter().find(|node| Some(node.ids.start) == id);
        let node = node.unwrap_or_else(|| &self.nodes[self.index_for_group(state, group)]);
        (BrokerId(node.ids.start), node)
    }

    /// Whether this node lists the group or transactional id. Clients ask every broker and join the lists, so this is
    /// true at only one of the nodes that a client is shown.
    pub fn is_listed_here(&self, state: &State, group: &str) -> bool {
        self.index_for_group(state, group) == self.local_index
    }

    /// The index of the group's coordinator in `nodes`. If that is not listed, a node is chosen by hashing the group's
    /// name.
    fn index_for_group(&self, state: &State, group: &str) -> usize {
        let id = state.coordinator(group).map(|coordinator| coordinator.broker_id);
        let rank = |node: &Broker| (Some(node.ids.start) == id, affinity(group, node.ids.start as u128));
        (0..self.nodes.len()).max_by_key(|index| rank(&self.nodes[*index])).expect("there is a node")
    }

    /// The leader of each of the topic's partitions. A node's partitions are spread over its lanes.
    pub fn leaders(&self, topic: &Topic) -> Vec<BrokerId> {
        let first_ids: Vec<i32> = self.nodes.iter().map(|node| node.ids.start).collect();
        let leader = |(index, partition): (usize, u64)| {
            let (ids, rotation) = (&self.nodes[index].ids, u64::from(u128::from(topic.id) as u32) + partition);
            BrokerId(ids.start + (rotation % ids.len() as u64) as i32)
        };
        let place = if self.are_writers { placement::among_writers } else { placement::among_readers };
        place(topic.id, topic.partition_count(), &first_ids).into_iter().zip(0..).map(leader).collect()
    }
}

/// A node's first broker id. It is a hash of the address, so it outlasts a restart and differs between nodes, with
/// nothing stored.
pub fn broker_id(host: &str, port: u16) -> i32 {
    let hash = siltlog_segment::checksum(format!("{host}:{port}").as_bytes());
    (hash % 10_000_000) as i32 * 100
}

/// Whether the software that ApiVersions names is built on librdkafka 2.10 or later. Those versions can use lanes, and
/// drop a broker that has left Metadata.
pub(super) fn is_recent_librdkafka(name: &str, version: &str) -> bool {
    // A binding gives its own name, and either quotes librdkafka's version in its own or has the same version.
    let version = match version.rsplit_once("rdkafka-") {
        Some((_, quoted)) => quoted,
        None if name == "librdkafka" || name.starts_with("confluent-kafka-") => version,
        None => return false,
    };
    let mut numbers = version.trim_start_matches('v').split(['.', '-']).map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) >= (2, 10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn librdkafka_is_recent_from_2_10_under_any_binding() {
        assert!(is_recent_librdkafka("librdkafka", "2.10.0"));
        assert!(is_recent_librdkafka("librdkafka", "v3.0.1-RC1"));
        assert!(is_recent_librdkafka("confluent-kafka-python", "2.16.2-rdkafka-2.16.2"));
        assert!(is_recent_librdkafka("confluent-kafka-javascript", "1.4.0-librdkafka-2.11.0"));
        assert!(!is_recent_librdkafka("librdkafka", "2.9.9"));
        assert!(!is_recent_librdkafka("confluent-kafka-python", "2.12.0-rdkafka-2.3.0"));
        assert!(!is_recent_librdkafka("apache-kafka-java", "4.4.0"));
        assert!(!is_recent_librdkafka("librdkafka", ""));
    }
}

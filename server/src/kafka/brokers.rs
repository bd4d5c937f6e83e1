//! How a node shows itself and its peers to a client, as brokers.
//!
//! Idempotent librdkafka sends one partition per request and five requests per broker, which a commit of 100 ms would
//! throttle. So it is shown several brokers at one address: lanes. Versions before 2.10 stall on a shared address.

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

pub const MAX_LANES: u8 = 64;
/// A writer takes longer than this to join or leave only if the store is slow, or a node hangs.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
const SETTLE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The nodes as one client sees them. Any of their ids answers for any partition.
pub(super) struct Brokers {
    /// Never empty.
    nodes: Vec<Broker>,
    /// This one, unless it is closed.
    nearest: usize,
    /// At a writer's door, the other writers in the chain. This node cannot reach them, and the client may.
    beyond: Vec<Broker>,
    are_writers: bool,
}

pub(super) struct Broker {
    pub host: StrBytes,
    pub port: i32,
    pub ids: Range<i32>,
}

impl Brokers {
    /// Waits while another writer is joining or leaving, so that every writer knows of a partition's move before any
    /// client does. Otherwise a client that asked twice could be sent there and back, or away from a stopping writer that
    /// has yet to close a connection with unanswered requests. A node that is itself stopping does not wait for the others.
    pub async fn settle(server: &KafkaServer, asked_at: Instant) {
        let deadline = asked_at + SETTLE_TIMEOUT;
        let may_wait =
            || server.node().me.is_writer && !server.node().shutdown.has_begun() && Instant::now() < deadline;
        while may_wait() && server.node().cluster.are_writers_changing() {
            sleep(SETTLE_POLL_INTERVAL).await;
        }
    }

    /// For a client that reached this node at `local`.
    pub fn new(server: &KafkaServer, local: IpAddr, has_lanes: bool) -> Self {
        let me = &server.node().me;
        let (mut nodes, state) = (server.node().advertised_nodes(), server.node().manifest.snapshot());
        let is_inside = |node: &NodeInfo| node.kafka_host.parse().is_ok_and(|host: IpAddr| host.is_loopback());
        let is_visible = |node: &NodeInfo| node.id == me.id || local.is_loopback() || !is_inside(node);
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
                host: StrBytes::from_string(host.unwrap_or_else(|| local.to_string())),
                port: node.kafka_port as i32,
                ids: node.broker_id..node.broker_id + lanes,
            }
        };
        let nearest = listed.iter().position(|node| node.id == me.id).unwrap_or(0);
        let is_listed = |writer: &NodeInfo| listed.iter().any(|node| node.broker_id == writer.broker_id);
        let beyond = state.writers().filter(|writer| me.is_writer && is_visible(writer) && !is_listed(writer));
        let beyond = beyond.filter(|writer| server.node().cluster.shares_store_with(writer));
        let beyond = beyond.map(|writer| broker(writer)).collect();
        Self { nodes: listed.iter().map(|node| broker(node)).collect(), nearest, beyond, are_writers: me.is_writer }
    }

    pub fn all(&self) -> impl Iterator<Item = (BrokerId, &Broker)> {
        self.nodes.iter().flat_map(|node| node.ids.clone().map(move |id| (BrokerId(id), node)))
    }

    /// For requests that are about no partition.
    pub fn nearest(&self) -> (BrokerId, &Broker) {
        let node = &self.nodes[self.nearest];
        (BrokerId(node.ids.start), node)
    }

    /// The group's coordinator if the client can be sent there, and otherwise a node that relays to it.
    pub fn coordinator(&self, state: &State, group: &str) -> (BrokerId, &Broker) {
        let id = state.coordinator(group).map(|coordinator| coordinator.broker_id);
        let node = self.beyond.iter().find(|node| Some(node.ids.start) == id);
        let node = node.unwrap_or_else(|| &self.nodes[self.place_of_group(state, group)]);
        (BrokerId(node.ids.start), node)
    }

    /// Holds at one of the nodes that a client is shown.
    pub fn lists_group(&self, state: &State, group: &str) -> bool {
        self.place_of_group(state, group) == self.nearest
    }

    fn place_of_group(&self, state: &State, group: &str) -> usize {
        let id = state.coordinator(group).map(|coordinator| coordinator.broker_id);
        let rank = |node: &Broker| (Some(node.ids.start) == id, affinity(group, node.ids.start as u128));
        (0..self.nodes.len()).max_by_key(|place| rank(&self.nodes[*place])).expect("there is a node")
    }

    /// For each partition.
    pub fn leaders(&self, topic: &Topic) -> Vec<BrokerId> {
        let firsts: Vec<i32> = self.nodes.iter().map(|node| node.ids.start).collect();
        let leader = |(place, partition): (usize, u64)| {
            let (ids, turn) = (&self.nodes[place].ids, u64::from(u128::from(topic.id) as u32) + partition);
            BrokerId(ids.start + (turn % ids.len() as u64) as i32)
        };
        let place = if self.are_writers { placement::among_writers } else { placement::among_readers };
        place(topic.id, topic.partition_count(), &firsts).into_iter().zip(0..).map(leader).collect()
    }
}

/// Drawn from the address, so that it outlasts a restart and differs between nodes, with nothing stored.
pub fn broker_id(host: &str, port: u16) -> i32 {
    let hash = siltlog_segment::checksum(format!("{host}:{port}").as_bytes());
    (hash % 10_000_000) as i32 * 100
}

/// Whether the software that ApiVersions names is built on librdkafka 2.10 or later. Those versions can use lanes, and drop a
/// broker that has left Metadata.
pub(super) fn is_recent_librdkafka(name: &str, version: &str) -> bool {
    // Bindings name themselves, and either quote librdkafka's version or share it.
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

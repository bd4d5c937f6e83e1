//! How a node shows itself.
//!
//! Idempotent librdkafka sends one partition per request and five requests per broker, which a commit of 100 ms would
//! throttle. So it is shown several brokers at one address: lanes. Versions before 2.10 stall on a shared address.

use std::ops::Range;

use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use siltlog_manifest::TopicId;

pub const MAX_LANES: u8 = 64;

/// The node as one client sees it. Any of its ids answers for any partition.
#[derive(Debug, Clone)]
pub(super) struct Brokers {
    pub host: StrBytes,
    pub port: i32,
    pub ids: Range<i32>,
}

impl Brokers {
    pub fn all(&self) -> impl Iterator<Item = BrokerId> {
        self.ids.clone().map(BrokerId)
    }

    pub fn controller(&self) -> BrokerId {
        BrokerId(self.ids.start)
    }

    pub fn leader(&self, topic: TopicId, partition: u32) -> BrokerId {
        let turn = u64::from(u128::from(topic) as u32) + u64::from(partition);
        BrokerId(self.ids.start + (turn % self.ids.len() as u64) as i32)
    }
}

/// Drawn from the address, so that it outlasts a restart and differs between nodes, with nothing stored.
pub(super) fn first_id(host: &str, port: u16) -> i32 {
    let hash = siltlog_segment::checksum(format!("{host}:{port}").as_bytes());
    (hash % 10_000_000) as i32 * 100
}

/// Whether the software that ApiVersions names is built on librdkafka 2.10 or later.
pub(super) fn wants_lanes(name: &str, version: &str) -> bool {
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
    fn only_recent_librdkafka_gets_lanes() {
        assert!(wants_lanes("librdkafka", "2.10.0"));
        assert!(wants_lanes("librdkafka", "v3.0.1-RC1"));
        assert!(wants_lanes("confluent-kafka-python", "2.16.2-rdkafka-2.16.2"));
        assert!(wants_lanes("confluent-kafka-javascript", "1.4.0-librdkafka-2.11.0"));
        assert!(!wants_lanes("librdkafka", "2.9.9"));
        assert!(!wants_lanes("confluent-kafka-python", "2.12.0-rdkafka-2.3.0"));
        assert!(!wants_lanes("apache-kafka-java", "4.4.0"));
        assert!(!wants_lanes("librdkafka", ""));
    }
}

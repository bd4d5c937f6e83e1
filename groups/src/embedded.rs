//! Kafka's embedded consumer protocol: the subscriptions and assignments that classic consumers pass through their
//! coordinator as opaque bytes. Later versions of either only add fields at the end.

use bytes::{Buf, BufMut};
use siltlog_metadata::{State, TopicIdPartition};

const NEWEST_VERSION: i16 = 3;

/// Kafka's `ConsumerProtocolSubscription`, which a member sends in JoinGroup.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Subscription {
    pub version: i16,
    /// The subscribed topics, sorted.
    pub topics: Vec<String>,
    pub owned: Vec<TopicIdPartition>,
    pub rack_id: Option<String>,
}

/// Kafka's `ConsumerProtocolAssignment`, which the leader sends in SyncGroup.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Assignment {
    /// The assigned partitions that exist, sorted.
    pub partitions: Vec<TopicIdPartition>,
    pub has_user_data: bool,
}

impl Subscription {
    pub fn decode(mut bytes: &[u8], state: &State) -> Option<Self> {
        let bytes = &mut bytes;
        let version = bytes.try_get_i16().ok().filter(|version| *version >= 0)?;
        let topics = (0..bytes.try_get_i32().ok()?).map(|_| read_string(bytes)?.map(str::to_owned));
        let mut topics: Vec<String> = topics.collect::<Option<_>>()?;
        topics.sort();
        topics.dedup();
        read_bytes(bytes)?;
        let owned = if version >= 1 { read_partitions(bytes, state)? } else { Vec::new() };
        let rack_id = if version >= 3 { bytes.try_get_i32().ok().and_then(|_| read_string(bytes))? } else { None };
        let rack_id = rack_id.filter(|rack_id| !rack_id.is_empty()).map(str::to_owned);
        Some(Self { version: version.min(NEWEST_VERSION), topics, owned, rack_id })
    }
}

impl Assignment {
    /// Empty bytes decode as an assignment of no partitions.
    pub fn decode(mut bytes: &[u8], state: &State) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::default());
        }
        bytes.try_get_i16().ok()?;
        let partitions = read_partitions(&mut bytes, state)?;
        Some(Self { partitions, has_user_data: read_bytes(&mut bytes).is_some_and(|data| !data.is_empty()) })
    }
}

/// Encodes an assignment with no user data. `partitions` must be sorted, and those of deleted topics are left out.
pub(crate) fn encode_assignment(version: i16, partitions: &[TopicIdPartition], state: &State) -> Vec<u8> {
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic);
    let topics: Vec<_> =
        topics.filter_map(|partitions| Some((&state.topic(partitions[0].topic)?.name, partitions))).collect();
    let mut bytes = Vec::new();
    bytes.put_i16(version);
    bytes.put_i32(topics.len() as i32);
    for (name, partitions) in topics {
        bytes.put_i16(name.len() as i16);
        bytes.put_slice(name.as_bytes());
        bytes.put_i32(partitions.len() as i32);
        partitions.iter().for_each(|partition| bytes.put_u32(partition.partition));
    }
    bytes.put_i32(-1);
    bytes
}

/// Reads a list of topics with their partitions, and keeps the partitions that exist, sorted.
fn read_partitions(bytes: &mut &[u8], state: &State) -> Option<Vec<TopicIdPartition>> {
    let mut partitions = Vec::new();
    for _ in 0..bytes.try_get_i32().ok()? {
        let topic = state.topic_named(read_string(bytes)??);
        for _ in 0..bytes.try_get_i32().ok()? {
            let partition = bytes.try_get_u32().ok()?;
            let topic = topic.filter(|topic| partition < topic.partition_count());
            partitions.extend(topic.map(|topic| TopicIdPartition { topic: topic.id, partition }));
        }
    }
    partitions.sort();
    partitions.dedup();
    Some(partitions)
}

/// Reads a nullable string. The outer `None` means malformed, and the inner one means null.
fn read_string<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a str>> {
    match usize::try_from(bytes.try_get_i16().ok()?) {
        Ok(len) => str::from_utf8(bytes.split_off(..len)?).ok().map(Some),
        Err(_) => Some(None),
    }
}

/// Reads nullable bytes, and returns null as empty.
fn read_bytes<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bytes.try_get_i32().ok()?.max(0);
    bytes.split_off(..len as usize)
}

//! The subscriptions and assignments that classic consumers pass through their coordinator as plain bytes. Later versions
//! of either only add fields at the end.

use bytes::{Buf, BufMut};
use siltlog_metadata::State;
use siltlog_metadata::groups::TopicIdPartition;

const NEWEST_VERSION: i16 = 3;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Subscription {
    pub version: i16,
    /// Sorted.
    pub topics: Vec<String>,
    pub owned: Vec<TopicIdPartition>,
    pub rack_id: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Assignment {
    /// Sorted, and only those that exist.
    pub parts: Vec<TopicIdPartition>,
    pub has_user_data: bool,
}

impl Subscription {
    pub fn decode(mut bytes: &[u8], state: &State) -> Option<Self> {
        let bytes = &mut bytes;
        let version = bytes.try_get_i16().ok().filter(|version| *version >= 0)?;
        let topics = (0..bytes.try_get_i32().ok()?).map(|_| text(bytes)?.map(str::to_owned));
        let mut topics: Vec<String> = topics.collect::<Option<_>>()?;
        topics.sort();
        topics.dedup();
        blob(bytes)?;
        let owned = if version >= 1 { parts(bytes, state)? } else { Vec::new() };
        let rack_id = if version >= 3 { bytes.try_get_i32().ok().and_then(|_| text(bytes))? } else { None };
        let rack_id = rack_id.filter(|rack_id| !rack_id.is_empty()).map(str::to_owned);
        Some(Self { version: version.min(NEWEST_VERSION), topics, owned, rack_id })
    }
}

impl Assignment {
    /// No bytes at all are no partitions.
    pub fn decode(mut bytes: &[u8], state: &State) -> Option<Self> {
        if bytes.is_empty() {
            return Some(Self::default());
        }
        bytes.try_get_i16().ok()?;
        let parts = parts(&mut bytes, state)?;
        Some(Self { parts, has_user_data: blob(&mut bytes).is_some_and(|data| !data.is_empty()) })
    }
}

/// `parts` are sorted. Those of deleted topics are left out.
pub(crate) fn encode_assignment(version: i16, parts: &[TopicIdPartition], state: &State) -> Vec<u8> {
    let topics = parts.chunk_by(|a, b| a.topic == b.topic);
    let topics: Vec<_> = topics.filter_map(|parts| Some((&state.topic(parts[0].topic)?.name, parts))).collect();
    let mut bytes = Vec::new();
    bytes.put_i16(version);
    bytes.put_i32(topics.len() as i32);
    for (name, parts) in topics {
        bytes.put_i16(name.len() as i16);
        bytes.put_slice(name.as_bytes());
        bytes.put_i32(parts.len() as i32);
        parts.iter().for_each(|part| bytes.put_u32(part.partition));
    }
    bytes.put_i32(-1);
    bytes
}

fn parts(bytes: &mut &[u8], state: &State) -> Option<Vec<TopicIdPartition>> {
    let mut parts = Vec::new();
    for _ in 0..bytes.try_get_i32().ok()? {
        let topic = state.topic_named(text(bytes)??);
        for _ in 0..bytes.try_get_i32().ok()? {
            let partition = bytes.try_get_u32().ok()?;
            let topic = topic.filter(|topic| partition < topic.partition_count());
            parts.extend(topic.map(|topic| TopicIdPartition { topic: topic.id, partition }));
        }
    }
    parts.sort();
    parts.dedup();
    Some(parts)
}

/// The inner `None` is null.
fn text<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a str>> {
    match usize::try_from(bytes.try_get_i16().ok()?) {
        Ok(len) => str::from_utf8(bytes.split_off(..len)?).ok().map(Some),
        Err(_) => Some(None),
    }
}

/// Null is empty.
fn blob<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = bytes.try_get_i32().ok()?.max(0);
    bytes.split_off(..len as usize)
}

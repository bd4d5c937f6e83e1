use std::fmt;
use std::ops::Range;

use siltlog_manifest::state::Topic;

/// Where a reading of neighbouring partitions stands, as text that a client hands back: `TOPIC_ID:FIRST:OFFSET,…`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bookmark {
    topic_id: String,
    first_partition: u32,
    pub offsets: Vec<i64>,
}

impl Bookmark {
    pub fn new(topic: &Topic, first_partition: u32, offsets: Vec<i64>) -> Self {
        Self { topic_id: topic.id.to_string(), first_partition, offsets }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (topic_id, rest) = text.split_once(':')?;
        let (first_partition, offsets) = rest.split_once(':')?;
        let offsets = offsets.split(',').map(|offset| offset.parse().ok().filter(|offset| *offset >= 0));
        let offsets: Vec<i64> = offsets.collect::<Option<_>>()?;
        let first_partition: u32 = first_partition.parse().ok()?;
        first_partition.checked_add(offsets.len().try_into().ok()?)?;
        Some(Self { topic_id: topic_id.to_owned(), first_partition, offsets })
    }

    pub fn partitions(&self) -> Range<u32> {
        self.first_partition..self.first_partition + self.offsets.len() as u32
    }

    /// Whether it was made for these partitions of this very topic, or for as many of them as there were.
    pub fn fits(&self, topic: &Topic, partitions: &Range<u32>) -> bool {
        self.topic_id == topic.id.to_string()
            && self.first_partition == partitions.start
            && self.partitions().end <= partitions.end
    }
}

impl fmt::Display for Bookmark {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.topic_id, self.first_partition)?;
        for (index, offset) in self.offsets.iter().enumerate() {
            write!(out, "{}{offset}", if index == 0 { ':' } else { ',' })?;
        }
        Ok(())
    }
}

//! How far a mirror has come. The field names are part of the product's interface.

use std::collections::BTreeMap;

use serde::Serialize;
use siltlog_metadata::Offset;

/// How far a mirror has come. The counts are of what this process has committed.
#[derive(Debug, Default, Clone, Serialize)]
pub struct MirrorReport {
    /// The chosen topics, by name.
    pub topics: BTreeMap<String, TopicProgress>,
    /// The number of records, including transactions' markers and aborted records.
    pub copied_records: u64,
    /// The size of the batches, as they were produced.
    pub copied_bytes: u64,
    /// How many of the source's groups have offsets in the mirrored topics.
    pub groups: u64,
    /// Why the groups' offsets could not be copied at the last attempt.
    pub groups_problem: Option<String>,
    /// The failure of the source or the store that the mirror is retrying, if there is one.
    pub retrying: Option<String>,
    /// When the source last listed its topics, in milliseconds since 1970. Lag is no fresher than the source's answers.
    pub refreshed_at: Option<i64>,
}

/// How far one topic has come.
#[derive(Debug, Default, Clone, Serialize)]
pub struct TopicProgress {
    #[serde(flatten)]
    pub status: TopicStatus,
    pub partitions: Vec<PartitionProgress>,
    /// Whole sentences on what the copy lacks, such as settings that could not be kept. Each is also logged once.
    pub warnings: Vec<String>,
}

/// Whether a topic is being copied.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum TopicStatus {
    #[default]
    Mirroring,
    /// The topic takes producers here, and is no longer copied.
    Promoted,
    /// `reason` gives the cause, and then how to go on.
    Stopped { reason: String },
}

/// One partition's end here and at the source.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct PartitionProgress {
    /// The next offset to copy.
    pub end_offset: Offset,
    /// The source's last stable offset, when it last said.
    pub source_offset: Offset,
}

impl MirrorReport {
    /// How many offsets are still to copy.
    pub fn lag(&self) -> u64 {
        self.topics.values().map(TopicProgress::lag).sum()
    }

    /// The name of each topic that has stopped, with the reason.
    pub fn stopped(&self) -> impl Iterator<Item = (&str, &str)> {
        self.topics.iter().filter_map(|(name, topic)| match &topic.status {
            TopicStatus::Stopped { reason } => Some((name.as_str(), reason.as_str())),
            _ => None,
        })
    }

    /// Whether something that was asked for is not being copied, so that a command must fail.
    pub fn has_problem(&self) -> bool {
        self.stopped().next().is_some() || self.groups_problem.is_some()
    }
}

impl TopicProgress {
    /// How many offsets are still to copy.
    pub fn lag(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.source_offset.count_since(partition.end_offset)).sum()
    }
}

//! A group's place in one partition. These are stored, so their tags are part of the format.

use prost::Message;
use serde::Serialize;

use crate::TopicId;

/// A partition.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Message)]
pub struct TopicIdPartition {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
}

/// What a consumer commits.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct OffsetAndMetadata {
    #[prost(message, required, tag = "1")]
    #[serde(flatten)]
    pub part: TopicIdPartition,
    /// Of the next record to read.
    #[prost(int64, tag = "2")]
    pub offset: i64,
    #[prost(sint32, tag = "3")]
    pub leader_epoch: i32,
    #[prost(string, tag = "4")]
    pub metadata: String,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Position {
    #[prost(message, required, tag = "1")]
    #[serde(flatten)]
    pub committed: OffsetAndMetadata,
    #[prost(int64, tag = "2")]
    pub committed_ms: i64,
    /// How long it outlasts its last commit and the group's last member; absent for ever.
    #[prost(int64, optional, tag = "3")]
    pub keep_ms: Option<i64>,
    /// One or two earlier commits, oldest first, from which the rate is worked out.
    #[prost(message, repeated, tag = "4")]
    marks: Vec<Mark>,
    /// The latest of them, oldest first.
    #[prost(message, repeated, tag = "5")]
    pub losses: Vec<LostOffsets>,
    /// In all of them.
    #[prost(uint64, tag = "6")]
    pub lost_records: u64,
    /// While nothing is committed: the partition's end when the group began the topic. A consumer may have chosen to skip
    /// what came before, but none after.
    #[prost(int64, tag = "7")]
    pub awaited_from: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct Mark {
    #[prost(int64, tag = "1")]
    offset: i64,
    #[prost(int64, tag = "2")]
    time_ms: i64,
}

/// Offsets that were removed before the group had committed past them.
#[derive(Clone, Copy, PartialEq, Serialize, Message)]
pub struct LostOffsets {
    #[prost(int64, tag = "1")]
    pub from_offset: i64,
    #[prost(int64, tag = "2")]
    pub until_offset: i64,
    /// Fewer than its offsets where there are gaps, markers or aborted records.
    #[prost(uint64, tag = "3")]
    pub records: u64,
    /// When the last of them went.
    #[prost(int64, tag = "4")]
    pub time_ms: i64,
}

pub(super) const POSITION_BYTES: u64 = 256;
const MARK_SPACING_MS: i64 = 60_000;
/// A group that has not moved for this long has no rate.
const STANDSTILL_MS: i64 = 5 * MARK_SPACING_MS;
const MAX_LOSSES: usize = 100;

impl OffsetAndMetadata {
    /// As an operator sets it.
    pub fn bare(part: TopicIdPartition, offset: i64) -> Self {
        Self { part, offset, leader_epoch: -1, metadata: String::new() }
    }

    /// About what its position takes in memory.
    pub fn size_bytes(&self) -> u64 {
        POSITION_BYTES + self.metadata.len() as u64
    }
}

impl Position {
    /// For a partition in which the group has committed nothing.
    pub(super) fn blank(part: TopicIdPartition, awaited_from: i64) -> Self {
        Self { committed: OffsetAndMetadata::bare(part, -1), awaited_from, ..Self::default() }
    }

    /// As in Kafka, a negative one is none.
    pub fn offset(&self) -> Option<i64> {
        Some(self.committed.offset).filter(|offset| *offset >= 0)
    }

    /// Offsets a second, over the last minute or two.
    pub fn rate(&self, now_ms: i64) -> f64 {
        let Some(mark) = self.marks.first().filter(|_| now_ms - self.committed_ms < STANDSTILL_MS) else { return 0.0 };
        self.committed.offset.saturating_sub(mark.offset) as f64 * 1000.0 / (now_ms - mark.time_ms).max(1000) as f64
    }

    pub(super) fn advance(&mut self, committed: OffsetAndMetadata, keep_ms: Option<i64>, time_ms: i64) {
        if committed.offset < self.committed.offset || time_ms - self.committed_ms >= STANDSTILL_MS {
            self.marks.clear();
        }
        if self.marks.last().is_none_or(|mark| time_ms - mark.time_ms >= MARK_SPACING_MS) {
            self.marks.drain(..self.marks.len().saturating_sub(1));
            self.marks.push(Mark { offset: committed.offset, time_ms });
        }
        (self.committed, self.keep_ms, self.committed_ms) = (committed, keep_ms, time_ms);
    }

    /// As if it had been committed at `time_ms`. Its rate was measured by the wrong clock, and is forgotten.
    pub(super) fn redated(&self, time_ms: i64) -> Self {
        Self { committed_ms: time_ms, marks: Vec::new(), ..self.clone() }
    }

    /// Forgets its rate and its losses.
    pub(super) fn start_afresh(&mut self) {
        (self.marks, self.losses, self.lost_records) = (Vec::new(), Vec::new(), 0);
    }

    pub(super) fn lose(&mut self, loss: LostOffsets) {
        self.lost_records += loss.records;
        match self.losses.last_mut().filter(|last| last.until_offset == loss.from_offset) {
            Some(last) => {
                *last = LostOffsets { from_offset: last.from_offset, records: last.records + loss.records, ..loss }
            }
            None => self.losses.push(loss),
        }
        self.losses.drain(..self.losses.len().saturating_sub(MAX_LOSSES));
    }
}

//! A group's position in one partition: its committed offset, its rate and its losses.

use super::{LostOffsets, OffsetAndMetadata, Position, RateSample};
use crate::{Offset, TopicIdPartition};

/// About how much memory a position takes, without its metadata.
pub(super) const POSITION_BYTES: u64 = 256;
const SAMPLE_SPACING_MS: i64 = 60_000;
/// A group that has not committed for this long has no rate.
const IDLE_MS: i64 = 5 * SAMPLE_SPACING_MS;
/// A position lists only this many of its latest losses.
const MAX_LOSSES: usize = 100;

impl OffsetAndMetadata {
    /// An offset with no leader epoch and no metadata, as an operator sets it.
    pub fn new(topic_partition: TopicIdPartition, offset: Offset) -> Self {
        Self { topic_partition, offset: offset.0, leader_epoch: -1, metadata: String::new() }
    }

    /// About how much memory a position with this offset takes.
    pub fn size_bytes(&self) -> u64 {
        POSITION_BYTES + self.metadata.len() as u64
    }
}

impl Position {
    /// A position in a partition for which the group has committed nothing.
    pub(super) fn uncommitted(topic_partition: TopicIdPartition, awaited_from: Offset) -> Self {
        Self {
            committed: OffsetAndMetadata::new(topic_partition, Offset::NONE),
            awaited_from: awaited_from.0,
            ..Self::default()
        }
    }

    /// The committed offset. As in Kafka, a negative offset means that there is none.
    pub fn offset(&self) -> Option<Offset> {
        self.committed.offset().non_negative()
    }

    /// How many offsets a second the group has advanced over the last minute or two.
    pub fn rate(&self, now_ms: i64) -> f64 {
        let Some(sample) = self.rate_samples.first().filter(|_| now_ms - self.committed_ms < IDLE_MS) else {
            return 0.0;
        };
        self.committed.offset.saturating_sub(sample.offset) as f64 * 1000.0 / (now_ms - sample.time_ms).max(1000) as f64
    }

    /// Records a commit, and samples it for the rate if the last sample is old enough.
    pub(super) fn advance(&mut self, committed: OffsetAndMetadata, retention_ms: Option<i64>, time_ms: i64) {
        if committed.offset < self.committed.offset || time_ms - self.committed_ms >= IDLE_MS {
            self.rate_samples.clear();
        }
        if self.rate_samples.last().is_none_or(|sample| time_ms - sample.time_ms >= SAMPLE_SPACING_MS) {
            self.rate_samples.drain(..self.rate_samples.len().saturating_sub(1));
            self.rate_samples.push(RateSample { offset: committed.offset, time_ms });
        }
        (self.committed, self.retention_ms, self.committed_ms) = (committed, retention_ms, time_ms);
    }

    /// A copy that was committed at `time_ms`. Its rate is dropped, because a wrong clock measured it.
    pub(super) fn redated(&self, time_ms: i64) -> Self {
        Self { committed_ms: time_ms, rate_samples: Vec::new(), ..self.clone() }
    }

    /// Forgets the rate and the losses.
    pub(super) fn clear_history(&mut self) {
        (self.rate_samples, self.losses, self.lost_records) = (Vec::new(), Vec::new(), 0);
    }

    /// Adds a loss, merging it with the last one if they adjoin.
    pub(super) fn record_loss(&mut self, loss: LostOffsets) {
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

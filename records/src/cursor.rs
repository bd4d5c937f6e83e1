//! A position in several partitions that a client can keep, to resume a search or a tail at any node.

use std::fmt;
use std::ops::Range;

use siltlog_metadata::{Offset, State, Topic};
use siltlog_reader::{OffsetSpec, ReadError, Reader, TimeRange, TrimmedPartition};

/// Where a read of neighbouring partitions stands. A client gets it as the text `TOPIC_ID:FIRST:OFFSET,…` and hands it
/// back. If the read selects by time, `:FROM..UNTIL` follows, in which a missing bound is empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cursor {
    topic_id: String,
    first_partition: u32,
    /// One offset for each partition, in order from `first_partition`.
    pub offsets: Vec<Offset>,
    /// The times that the read selects. Records outside them can lie at any offset, so the offsets alone do not say
    /// what is left to read.
    pub times: TimeRange,
}

impl Cursor {
    pub fn new(topic: &Topic, first_partition: u32, offsets: Vec<Offset>, times: TimeRange) -> Self {
        Self { topic_id: topic.id.to_string(), first_partition, offsets, times }
    }

    /// The cursor for reading forward from `from`, where an offset outside a partition stands for its nearer end. Also
    /// returns the partitions from which that place has been removed.
    pub async fn at(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        from: OffsetSpec,
        now_ms: i64,
    ) -> Result<(Self, Vec<TrimmedPartition>), ReadError> {
        let offsets = reader.offsets_of(state, topic, partitions.clone(), from, now_ms).await?;
        let cursor = Self::new(topic, partitions.start, offsets, TimeRange::between(from, OffsetSpec::End, now_ms));
        Ok((cursor, reader.trimmed_partitions(state, topic, partitions, from, now_ms).await?))
    }

    /// Reads the text that [`fmt::Display`] writes, or returns `None` if `text` is not a cursor.
    pub fn parse(text: &str) -> Option<Self> {
        let (topic_id, rest) = text.split_once(':')?;
        let (first_partition, rest) = rest.split_once(':')?;
        let (offsets, times) = rest.split_once(':').unwrap_or((rest, ".."));
        let offsets = offsets.split(',').map(|offset| offset.parse().ok().and_then(Offset::non_negative));
        let offsets: Vec<Offset> = offsets.collect::<Option<_>>()?;
        let first_partition: u32 = first_partition.parse().ok()?;
        first_partition.checked_add(offsets.len().try_into().ok()?)?;
        let bound = |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
        let (from, until) = times.split_once("..")?;
        let times = TimeRange { from_ms: bound(from)?, until_ms: bound(until)? };
        Some(Self { topic_id: topic_id.to_owned(), first_partition, offsets, times })
    }

    pub fn partitions(&self) -> Range<u32> {
        self.first_partition..self.first_partition + self.offsets.len() as u32
    }

    /// Moves the cursor past the record at `offset` of one of its partitions.
    pub fn advance_past(&mut self, partition: u32, offset: Offset) {
        self.offsets[(partition - self.first_partition) as usize] = offset + 1;
    }

    /// Whether the cursor was made for these partitions of this topic, and not of an earlier topic with its name. It
    /// may cover fewer partitions, since the topic may have gained some.
    pub fn is_for(&self, topic: &Topic, partitions: &Range<u32>) -> bool {
        self.topic_id == topic.id.to_string()
            && self.first_partition == partitions.start
            && self.partitions().end <= partitions.end
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.topic_id, self.first_partition)?;
        for (index, offset) in self.offsets.iter().enumerate() {
            write!(out, "{}{offset}", if index == 0 { ':' } else { ',' })?;
        }
        if self.times != TimeRange::default() {
            let bound = |time_ms: Option<i64>| time_ms.map_or(String::new(), |time_ms| time_ms.to_string());
            write!(out, ":{}..{}", bound(self.times.from_ms), bound(self.times.until_ms))?;
        }
        Ok(())
    }
}

use std::fmt;
use std::ops::Range;

use siltlog_metadata::{State, Topic};
use siltlog_reader::{Place, ReadError, Reader, Removed, Times};

/// Where a reading of neighbouring partitions stands, as text that a client hands back: `TOPIC_ID:FIRST:OFFSET,…`. If the
/// reading selects by time, `:FROM..UNTIL` follows, where a bound that it lacks is empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cursor {
    topic_id: String,
    first_partition: u32,
    pub offsets: Vec<i64>,
    /// Records outside these times can lie at any offset, so the offsets alone do not say what is left to read.
    pub times: Times,
}

impl Cursor {
    pub fn new(topic: &Topic, first_partition: u32, offsets: Vec<i64>, times: Times) -> Self {
        Self { topic_id: topic.id.to_string(), first_partition, offsets, times }
    }

    /// For reading forward from `from`, where an offset that a partition lacks stands for its nearer end. Also returns the
    /// partitions from which that place has been removed.
    pub async fn at(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        from: Place,
        now_ms: i64,
    ) -> Result<(Self, Vec<Removed>), ReadError> {
        let offsets = reader.offsets_of(state, topic, partitions.clone(), from, now_ms).await?;
        let bookmark = Self::new(topic, partitions.start, offsets, Times::between(from, Place::End, now_ms));
        Ok((bookmark, reader.removed(state, topic, partitions, from, now_ms).await?))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (topic_id, rest) = text.split_once(':')?;
        let (first_partition, rest) = rest.split_once(':')?;
        let (offsets, times) = rest.split_once(':').unwrap_or((rest, ".."));
        let offsets = offsets.split(',').map(|offset| offset.parse().ok().filter(|offset| *offset >= 0));
        let offsets: Vec<i64> = offsets.collect::<Option<_>>()?;
        let first_partition: u32 = first_partition.parse().ok()?;
        first_partition.checked_add(offsets.len().try_into().ok()?)?;
        let bound = |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
        let (from, until) = times.split_once("..")?;
        let times = Times { from_ms: bound(from)?, until_ms: bound(until)? };
        Some(Self { topic_id: topic_id.to_owned(), first_partition, offsets, times })
    }

    pub fn partitions(&self) -> Range<u32> {
        self.first_partition..self.first_partition + self.offsets.len() as u32
    }

    /// Moves the cursor past the record at `offset` of one of its partitions.
    pub fn advance_past(&mut self, partition: u32, offset: i64) {
        self.offsets[(partition - self.first_partition) as usize] = offset + 1;
    }

    /// Whether it was made for these partitions of this very topic, or for as many of them as there were.
    pub fn fits(&self, topic: &Topic, partitions: &Range<u32>) -> bool {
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
        if self.times != Times::default() {
            let bound = |time_ms: Option<i64>| time_ms.map_or(String::new(), |time_ms| time_ms.to_string());
            write!(out, ":{}..{}", bound(self.times.from_ms), bound(self.times.until_ms))?;
        }
        Ok(())
    }
}

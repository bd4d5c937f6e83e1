//! Resolves a position that a user names, such as the start or a time, to an offset.

use std::ops::Range;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Offset, State, Topic, TopicRef};

use crate::load::PARALLEL_READS;
use crate::{ReadError, Reader, TimeQuery};

/// A position in a partition, as a user names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OffsetSpec {
    Start,
    /// The last stable offset.
    End,
    Offset(Offset),
    /// A time, in milliseconds since 1970.
    Time(i64),
    /// A time that lies this long before now.
    Ago(Duration),
}

impl OffsetSpec {
    /// The time that this names, or `None` if it does not name a time.
    pub fn time_ms(self, now_ms: i64) -> Option<i64> {
        match self {
            Self::Time(time_ms) => Some(time_ms),
            Self::Ago(span) => Some(now_ms.saturating_sub(i64::try_from(span.as_millis()).unwrap_or(i64::MAX))),
            Self::Start | Self::End | Self::Offset(_) => None,
        }
    }
}

impl Reader {
    /// Like [`Self::offset_of`] for each of `partitions`, but each offset is clamped to its partition's start and end.
    pub async fn offsets_of(
        &self,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        spec: OffsetSpec,
        now_ms: i64,
    ) -> Result<Vec<Offset>, ReadError> {
        let offsets = partitions.map(|index| async move {
            let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
            let offset = self.offset_of(state, topic, index, spec, now_ms).await?;
            Ok(offset.clamp(partition.start_offset(), partition.end_offset()))
        });
        futures_util::stream::iter(offsets).buffered(PARALLEL_READS).try_collect().await
    }

    /// The offset that `spec` stands for in a partition. A time stands for the first committed record at or after it,
    /// or for the last stable offset if there is none.
    pub async fn offset_of(
        &self,
        state: &State,
        topic: &Topic,
        index: u32,
        spec: OffsetSpec,
        now_ms: i64,
    ) -> Result<Offset, ReadError> {
        let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
        Ok(match (spec, spec.time_ms(now_ms)) {
            (_, Some(time_ms)) => {
                let found =
                    self.find_by_time(state, &TopicRef::Id(topic.id), index, TimeQuery::Committed(time_ms)).await?;
                found.map_or(partition.stable_offset(), |found| found.offset)
            }
            (OffsetSpec::Offset(offset), _) => offset,
            (OffsetSpec::Start, _) => partition.start_offset(),
            _ => partition.stable_offset(),
        })
    }
}

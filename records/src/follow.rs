//! Reads a topic's committed records forward, and follows it as it gains records and partitions.
//!
//! This decides where each partition's read starts and stops, for `siltlog consume` and for the HTTP API. The caller
//! makes each fetch, because it knows which node reads the bytes and how long it can wait.

use std::ops::Range;

use siltlog_metadata::{Offset, Partition, State, Topic};
use siltlog_reader::{
    Fetch, FetchedPartition, KeyLookup, OffsetSpec, PartitionCursor, RangeReader, ReadError, Reader, RecordSink,
    RoundOutcome, TimeRange, TrimmedPartition,
};

use crate::search::offsets_of_last_matches;
use crate::{Cursor, RecordSelector};

/// A read of neighbouring partitions in progress. The caller alternates [`Self::next_fetch`] and [`Self::read`].
/// If it wants only one key, it calls [`Self::read_by_key`] instead for as long as [`Self::is_in_sealed_history`].
pub struct TopicFollower {
    range: RangeReader,
    /// The read waits for new records at the ends of the partitions, and does not stop there.
    is_following: bool,
    /// The time before which the selected records lie, if the read was given one.
    until_ms: Option<i64>,
}

/// Which records of a topic to read.
#[derive(Debug, Clone, Copy)]
pub struct Selection {
    /// The only partition to read. `None` selects all of them.
    pub partition: Option<u32>,
    /// Where to begin, inclusive.
    pub from: OffsetSpec,
    /// Begin this many records before the end of each partition, instead of at `from`.
    pub last_records: Option<u64>,
    /// Where to stop, exclusive.
    pub until: Option<OffsetSpec>,
    /// Whether to wait for new records at the ends of the partitions.
    pub follows: bool,
}

/// A way in which a read does not begin where its [`Selection`] asks.
pub enum StartWarning {
    /// The place has been removed, so the read begins at the partition's start.
    Removed(TrimmedPartition),
    /// The partition has not reached the offset yet.
    PastEnd { partition: u32, offset: Offset, end_offset: Offset },
}

/// A partition in which an open transaction stops a read of committed records early.
pub struct BlockedPartition {
    pub partition: u32,
    /// The offset at which the read stops.
    pub stable_offset: Offset,
    /// The producer of the partition's oldest open transaction.
    pub producer_id: i64,
}

impl TopicFollower {
    /// Starts a read of `selection`, and calls `warn` for each partition that cannot begin where it asks. With
    /// `selector`, only the records that it selects count towards [`Selection::last_records`].
    pub async fn start(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        selection: Selection,
        selector: Option<&RecordSelector>,
        now_ms: i64,
        mut warn: impl FnMut(StartWarning),
    ) -> Result<Self, ReadError> {
        let Selection { from, until, .. } = selection;
        let chosen = topic.partition_range(selection.partition).ok_or(ReadError::NoSuchPartition)?;
        let times = TimeRange::between(from, until.unwrap_or(OffsetSpec::End), now_ms);
        let is_following = selection.follows && times.until_ms.is_none_or(|until_ms| now_ms < until_ms);
        for removed in reader.trimmed_partitions(state, topic, chosen.clone(), from, now_ms).await? {
            warn(StartWarning::Removed(removed));
        }

        let last_matches = match selector.zip(selection.last_records) {
            Some((selector, count)) => {
                offsets_of_last_matches(
                    reader,
                    topic,
                    chosen.clone(),
                    selector,
                    count,
                    (until.unwrap_or(OffsetSpec::End), now_ms),
                )
                .await?
            }
            None => Vec::new(),
        };
        let mut cursors = Vec::new();
        for (index, partition) in topic.partitions().filter(|(index, _)| chosen.contains(index)) {
            let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
            let from_offset = match selection.last_records {
                Some(_) if selector.is_some() => last_matches[cursors.len()],
                Some(count) => reader.offset_of_last_records(partition, count).await?,
                None => reader.offset_of(state, topic, index, from, now_ms).await?,
            };
            if from_offset > end_offset {
                warn(StartWarning::PastEnd { partition: index, offset: from_offset, end_offset });
            }
            let until_offset = match until {
                None | Some(OffsetSpec::Time(_) | OffsetSpec::Ago(_)) if is_following => Offset::MAX,
                Some(OffsetSpec::Offset(offset)) if is_following => offset,
                until => reader.offset_until(partition, until.unwrap_or(OffsetSpec::End), now_ms).await,
            };
            let next_offset = from_offset.clamp(start_offset, end_offset);
            cursors.push(PartitionCursor { partition: index, next_offset, offsets: from_offset..until_offset });
        }

        let mut range = RangeReader::new(reader, topic.id, times, cursors);
        if is_following && selection.partition.is_none() {
            match until {
                // "The end" is the end at this moment, when a partition that is added later has no records.
                Some(OffsetSpec::End) => {}
                Some(OffsetSpec::Offset(until_offset)) => range.include_new_partitions(Offset::ZERO..until_offset),
                _ => range.include_new_partitions(Offset::ZERO..Offset::MAX),
            }
        }
        Ok(Self { range, is_following, until_ms: times.until_ms })
    }

    /// The cursor from which [`Self::resume`] follows `partitions` from `from`, and the partitions from which that
    /// place has been removed. An offset in a single partition is taken exactly, so that `resume` refuses it if it is
    /// out of range.
    pub async fn first_cursor(
        reader: &Reader,
        state: &State,
        topic: &Topic,
        partitions: Range<u32>,
        from: OffsetSpec,
        now_ms: i64,
    ) -> Result<(Cursor, Vec<TrimmedPartition>), ReadError> {
        match from {
            OffsetSpec::Offset(offset) if partitions.len() == 1 => {
                Ok((Cursor::new(topic, partitions.start, vec![offset], TimeRange::default()), Vec::new()))
            }
            from => Cursor::at(reader, state, topic, partitions, from, now_ms).await,
        }
    }

    /// Follows the partitions of `cursor` forever, and with `includes_new_partitions` also those that the topic gains.
    /// It fails, naming the partition, if one of the cursor's offsets lies outside its partition.
    pub fn resume(
        reader: &Reader,
        topic: &Topic,
        cursor: &Cursor,
        includes_new_partitions: bool,
    ) -> Result<Self, (u32, ReadError)> {
        let mut cursors = Vec::with_capacity(cursor.offsets.len());
        for (index, &offset) in cursor.partitions().zip(&cursor.offsets) {
            let partition = topic.partition(index).ok_or((index, ReadError::NoSuchPartition))?;
            let (start_offset, end_offset) = (partition.start_offset(), partition.end_offset());
            if !(start_offset..=end_offset).contains(&offset) {
                return Err((index, ReadError::OutOfRange { start_offset, end_offset }));
            }
            cursors.push(PartitionCursor::unbounded(index, offset));
        }
        let mut range = RangeReader::new(reader, topic.id, cursor.times, cursors);
        if includes_new_partitions {
            range.include_new_partitions(Offset::ZERO..Offset::MAX);
        }
        Ok(Self { range, is_following: true, until_ms: None })
    }

    pub fn is_following(&self) -> bool {
        self.is_following
    }

    /// Whether the selection's `until` is a time that has come. The caller then calls [`Self::stop_following`].
    pub fn has_reached_until(&self, now_ms: i64) -> bool {
        self.until_ms.is_some_and(|until_ms| now_ms >= until_ms)
    }

    /// Makes the read end where the partitions of `topic` end now. `topic` must come from a state that is confirmed to
    /// be the head, or the read could miss records that were written in time.
    pub fn stop_following(&mut self, topic: &Topic) {
        self.is_following = false;
        self.range.stop_at_current_end(topic);
    }

    /// The next fetch to make, of about `max_bytes`. It names no partition once the read has ended.
    pub fn next_fetch(&mut self, max_bytes: usize) -> Fetch {
        self.range.next_fetch(max_bytes)
    }

    /// Gives `sink` the selected records among `fetched`, which answers `fetch`, and moves past them.
    pub async fn read<S: RecordSink>(
        &mut self,
        fetch: &Fetch,
        fetched: Vec<Result<FetchedPartition, ReadError>>,
        sink: S,
    ) -> RoundOutcome<S> {
        self.range.read(fetch, fetched, sink).await
    }

    /// Whether some partition's next records are sealed, and so may be skipped by [`Self::read_by_key`].
    pub fn is_in_sealed_history(&self) -> bool {
        self.range.is_in_sealed_history()
    }

    /// Gives `sink` the selected records in some of the blocks that can hold `key`, and moves past them.
    pub async fn read_by_key<S: RecordSink>(&mut self, key: &KeyLookup, sink: S) -> RoundOutcome<S> {
        self.range.read_by_key(key, sink).await
    }

    /// Moves `cursor`, from which the read was resumed, to where the read stands. It gains any new partitions.
    pub fn update_cursor(&self, cursor: &mut Cursor) {
        cursor.offsets = self.range.cursors().iter().map(|partition| partition.next_offset).collect();
    }

    /// The offset at which the next fetch of `partition` begins, or `None` if that partition is not being read.
    pub fn next_offset(&self, partition: u32) -> Option<Offset> {
        self.range.cursors().iter().find(|cursor| cursor.partition == partition).map(|cursor| cursor.next_offset)
    }

    /// How many offsets are still to be read in all partitions together.
    pub fn offsets_left(&self) -> u64 {
        let left = |cursor: &PartitionCursor| cursor.offsets.end.count_since(cursor.next_offset);
        self.range.cursors().iter().map(left).fold(0, u64::saturating_add)
    }
}

/// Whether a state that may be stale is enough to read `offsets` offsets of its `partition` from `from`. It is not if
/// the read could reach the partition's end, because the answer would then say that there are no more records, which
/// only the head can confirm.
pub fn can_read_from_snapshot(partition: &Partition, from: OffsetSpec, offsets: i64) -> bool {
    matches!(from, OffsetSpec::Offset(offset) if offset.saturating_add(offsets) <= partition.stable_offset())
}

/// Those of `partitions` in which a read of committed records stops at an open transaction before it reaches `until`.
pub fn blocked_partitions<'a>(
    partitions: impl Iterator<Item = (u32, &'a Partition)>,
    until: Option<OffsetSpec>,
) -> Vec<BlockedPartition> {
    let blocked = partitions.filter_map(|(index, partition)| {
        let (stable_offset, oldest) = (partition.stable_offset(), partition.open_transactions().first()?);
        let passes_stable_offset = match until {
            Some(OffsetSpec::Start) => false,
            Some(OffsetSpec::Offset(until)) => until > stable_offset,
            _ => true,
        };
        passes_stable_offset.then_some(BlockedPartition {
            partition: index,
            stable_offset,
            producer_id: oldest.producer_id,
        })
    });
    blocked.collect()
}

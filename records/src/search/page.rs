//! Writes out the records that a search has chosen for a page.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_metadata::{Offset, Topic};
use siltlog_reader::{Direction, ReadError, Reader, RecordSink, ScanGrant, StepOutcome, StepRequest, TimeRange};
use siltlog_segment::Record;

use super::{PARALLEL_PARTITIONS, ROUND_BYTES};
use crate::RecordSelector;
use crate::record::JsonBuffer;

/// A sink for one partition's records on a page. Their total size was bounded when they were chosen.
struct PageRecords {
    topic: Arc<str>,
    selector: RecordSelector,
    unwritten: BTreeSet<Offset>,
    written: Vec<((u32, Offset), JsonBuffer)>,
}

/// Writes the record at each partition and offset, with commas between them. A record that is alone on its page may be
/// of any size, so it comes with its memory grant.
pub(super) async fn write(
    reader: &Reader,
    topic: &Topic,
    positions: &[(u32, Offset)],
    selector: &RecordSelector,
) -> Result<(JsonBuffer, Option<ScanGrant>), ReadError> {
    let mut by_partition = BTreeMap::<u32, BTreeSet<Offset>>::new();
    for (partition, offset) in positions {
        by_partition.entry(*partition).or_default().insert(*offset);
    }
    let (max_bytes, is_alone) = (ROUND_BYTES / by_partition.len().clamp(1, PARALLEL_PARTITIONS), positions.len() == 1);
    let reads = by_partition.into_iter().map(|(index, unwritten)| async move {
        let partition = topic.partition(index).ok_or(ReadError::NoSuchPartition)?;
        let mut offsets = unwritten
            .first()
            .zip(unwritten.last())
            .map_or(Offset::ZERO..Offset::ZERO, |(first, last)| *first..*last + 1);
        let (mut chosen, mut grant) = (
            PageRecords { topic: topic.name.clone(), selector: selector.clone(), unwritten, written: Vec::new() },
            None,
        );
        while !offsets.is_empty() && !chosen.is_full() {
            let (times, direction) = (TimeRange::default(), Direction::Forward);
            let step = StepRequest { partition: index, offsets, times, direction, max_bytes, max_records: u64::MAX };
            let StepOutcome { sink, memory, unread, .. } = reader.read_step(partition, step, None, chosen).await?;
            grant = memory.filter(|_| is_alone && sink.is_full());
            (chosen, offsets) = (sink, unread);
        }
        Ok::<_, ReadError>((chosen.written, grant))
    });
    let reads = futures_util::stream::iter(Vec::from_iter(reads)).buffer_unordered(PARALLEL_PARTITIONS);
    let (written, memory): (Vec<_>, Vec<_>) = reads.try_collect().await?;
    let mut written = BTreeMap::from_iter(written.into_iter().flatten());
    let mut records = JsonBuffer::default();
    for place in positions {
        if !records.is_empty() {
            records.push(b",");
        }
        records.append(written.remove(place).expect("it was found in this same state"));
    }
    Ok((records, memory.into_iter().flatten().next()))
}

impl RecordSink for PageRecords {
    fn take(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let mut json = JsonBuffer::default();
        json.push_record(&self.topic, partition, offset, record);
        json.add_decoded(&self.selector.shown(record));
        self.written.push(((partition, offset), json));
        self.unwritten.remove(&offset);
    }

    fn is_full(&self) -> bool {
        self.unwritten.is_empty()
    }

    fn wants(&self, offsets: Range<Offset>) -> bool {
        self.unwritten.range(offsets).next().is_some()
    }
}

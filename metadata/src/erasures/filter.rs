//! Tells a reader which records of a partition are erased, for as long as the log may still have them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::TopicErasures;
use crate::{Contradiction, Offset, State, TopicId};

/// The erasures of one partition that have not been collected.
#[derive(Debug, Clone, PartialEq)]
pub struct ErasureFilter {
    partition: u32,
    /// They are sorted, and no two touch. There is at least one.
    ranges: Vec<Range<Offset>>,
    erasures: TopicErasures,
}

impl ErasureFilter {
    /// The offsets outside which the partition has no erased record, in order.
    pub fn ranges(&self) -> &[Range<Offset>] {
        &self.ranges
    }

    /// Whether `offsets` may hold an erased record.
    pub fn overlaps(&self, offsets: Range<Offset>) -> bool {
        let first = self.ranges.partition_point(|range| range.end <= offsets.start);
        self.ranges.get(first).is_some_and(|range| range.start < offsets.end)
    }

    /// Whether a record of the partition is erased. Transaction markers have keys too, and must not be passed here.
    pub fn is_erased(&self, offset: Offset, key: &[u8]) -> bool {
        self.overlaps(offset..offset + 1) && self.erasures.covers(self.partition, offset, key)
    }
}

/// Gives each of the topic's partitions the filter that follows from the topic's erasures.
pub(super) fn install(state: &mut State, topic: TopicId) -> Result<(), Contradiction> {
    let Some((found, erasures)) = state.any_topic(topic).zip(state.erasures(topic)) else { return Ok(()) };
    let filtered = found.partitions().filter(|(_, partition)| partition.erasure_filter().is_some());
    let mut by_partition = BTreeMap::from_iter(filtered.map(|(index, _)| (index, Vec::new())));
    for range in erasures.uncollected().flat_map(|erasure| &erasure.ranges) {
        by_partition.entry(range.partition).or_default().push(range.from_offset()..range.until_offset());
    }
    let erasures = erasures.clone();
    for (index, ranges) in by_partition {
        let ranges = join(ranges);
        let filter =
            (!ranges.is_empty()).then(|| ErasureFilter { partition: index, ranges, erasures: erasures.clone() });
        state.topics.edit_partition(topic, index, |partition| {
            partition.set_erasure_filter(filter.map(Arc::new));
            Ok(())
        })?;
    }
    Ok(())
}

/// Sorts the ranges, and joins those that touch.
fn join(mut ranges: Vec<Range<Offset>>) -> Vec<Range<Offset>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, joined| {
        let touches = next.start <= joined.end;
        if touches {
            joined.end = joined.end.max(next.end);
        }
        touches
    });
    ranges
}

//! Compares the indexes of two states. It opens only the pages in which they differ, so its cost follows the changes
//! and not the history.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use siltlog_metadata::{Extent, Offset, Partition, State, Topic};
use siltlog_reader::{ExtentWalker, PartitionExtent, ReadError, Reader};

use crate::PartitionId;

/// Which of two states has an extent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Old,
    New,
    /// If the extent is a page, both states also have everything below it, and that is not visited.
    Both,
}

/// A position in one state's index of a partition.
struct Cursor<'a> {
    topic: &'a Topic,
    partition_index: u32,
    partition: &'a Partition,
    walk: ExtentWalker<'a>,
    next: Option<Extent>,
    /// How many extents have been passed. A page that was not opened counts as one.
    ordinal: u64,
}

pub(crate) const PARALLEL_PARTITIONS: usize = 32;

/// Visits every extent of the two states, except those below a page that both have. For [`Side::Both`] it gives the
/// extent's place in `new`. An extent that both have may also be visited once for each side.
pub(crate) async fn diff_indexes<'a>(
    reader: &'a Reader,
    [old, new]: [&'a State; 2],
    visit: impl FnMut(Side, &PartitionExtent<'a>),
) -> Result<(), ReadError> {
    let (partition_ids, visit) =
        (BTreeSet::from_iter([old, new].into_iter().flat_map(partition_ids)), Mutex::new(visit));
    let diff = |id| diff_partition([old, new].map(|state| Cursor::new(reader, state, id)), &visit);
    futures_util::stream::iter(partition_ids).map(diff).buffer_unordered(PARALLEL_PARTITIONS).try_collect().await
}

/// Every partition, including those of deleted topics.
pub(crate) fn partition_ids(state: &State) -> Vec<PartitionId> {
    state.all_topics().flat_map(|topic| (0..topic.partition_count()).map(|index| (topic.id, index))).collect()
}

async fn diff_partition<'a>(
    cursors: [Option<Cursor<'a>>; 2],
    visit: &Mutex<impl FnMut(Side, &PartitionExtent<'a>)>,
) -> Result<(), ReadError> {
    let [mut old, mut new] = cursors;
    loop {
        let [next_old, next_new] = [&mut old, &mut new].map(|cursor| cursor.as_mut().filter(|at| at.next.is_some()));
        let (side, cursor) = match (next_old, next_new) {
            (None, None) => return Ok(()),
            (Some(old), None) => (Side::Old, old),
            (None, Some(new)) => (Side::New, new),
            (Some(old), Some(new)) if old.agrees_with(new) => {
                visit.lock()(Side::Both, &new.located());
                old.pass();
                new.pass();
                continue;
            }
            (Some(old), Some(new)) if old.goes_before(new) => (Side::Old, old),
            (Some(_), Some(new)) => (Side::New, new),
        };
        let located = cursor.located();
        visit.lock()(side, &located);
        if located.extent.is_page() {
            cursor.walk.enter(&located.extent).await?;
            cursor.next = cursor.walk.next();
        } else {
            cursor.pass();
        }
    }
}

impl<'a> Cursor<'a> {
    fn new(reader: &'a Reader, state: &'a State, (topic, partition_index): PartitionId) -> Option<Self> {
        let topic = state.any_topic(topic)?;
        let partition = topic.partition(partition_index)?;
        let mut walk = reader.walk(partition, Offset::ZERO);
        Some(Self { topic, partition_index, partition, next: walk.next(), walk, ordinal: 0 })
    }

    fn extent(&self) -> &Extent {
        self.next.as_ref().expect("the cursor is not at the end")
    }

    fn located(&self) -> PartitionExtent<'a> {
        let Self { topic, partition_index, partition, ordinal, .. } = *self;
        PartitionExtent { topic, partition_index, partition, ordinal, extent: self.extent().clone() }
    }

    fn pass(&mut self) {
        self.next = self.walk.next();
        self.ordinal += 1;
    }

    /// Whether both cursors are at the same extent, with nothing below it that needs a look.
    fn agrees_with(&self, other: &Self) -> bool {
        let (extent, starts) = (self.extent(), [self, other].map(|cursor| cursor.partition.start_offset()));
        // A trim drops extents from a page without changing the page.
        let has_same_start = starts[0] == starts[1] || extent.offsets.start >= starts[0].max(starts[1]);
        // A new storage class concerns every segment of the topic.
        let has_same_class = self.topic.config.storage_class == other.topic.config.storage_class;
        extent == other.extent() && (!extent.is_page() || (has_same_start && has_same_class))
    }

    /// Whether this cursor should move first. Any order visits the right extents, and this one brings the cursors to
    /// the pages that they share at the same time.
    fn goes_before(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.extent(), other.extent());
        let overlap = ours.offsets.start < theirs.offsets.end && theirs.offsets.start < ours.offsets.end;
        if overlap && (ours.is_page() || theirs.is_page()) {
            ours.height >= theirs.height
        } else {
            ours.offsets.end <= theirs.offsets.end
        }
    }
}

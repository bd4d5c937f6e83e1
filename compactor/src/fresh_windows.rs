//! Divides the fresh extents into windows, each of which is sealed in one job.
//!
//! A window is a range of commit times. So it keeps its meaning while records arrive and other windows are sealed, and
//! compactors with different amounts of memory can tell whether their windows overlap.

use std::collections::BTreeMap;
use std::ops::Range;

use siltlog_metadata::{Extent, Offset, Partition, State};
use siltlog_reader::{BlockKey, PartitionExtent};

use crate::prefetch::EXTENT_OVERHEAD_BYTES;
use crate::{Compactor, PartitionId};

/// The records that were fresh when sealing began. Sealing leaves later ones alone, or it might never end.
pub(crate) struct Backlog {
    end_offsets: Vec<(PartitionId, Offset)>,
    /// Whether commit times rise with the offsets in every partition. They do unless a clock has gone back.
    is_in_order: bool,
}

/// The windows that are left of a backlog, oldest first.
#[derive(Default)]
pub(crate) struct WindowPlan {
    pub windows: Vec<Range<i64>>,
    /// The size of the batches that no other compactor is sealing.
    pub total_bytes: u64,
    /// The ranges of commit times in which other compactors are sealing a part of the backlog.
    pub taken: Vec<Range<i64>>,
}

/// A fresh extent and its place in the state.
pub(crate) struct FreshExtent {
    partition_id: PartitionId,
    ordinal: u64,
    extent: Extent,
}

/// A plan covers only this many of the oldest commits, so that its memory does not grow with the backlog.
const MAX_PLANNED_COMMITS: usize = 1 << 16;

impl Backlog {
    pub fn new(state: &State) -> Self {
        let end_offsets = state.all_topics().flat_map(|topic| {
            let fresh = topic.partitions().filter(|(_, partition)| partition.has_fresh());
            fresh.map(|(index, partition)| ((topic.id, index), partition.end_offset()))
        });
        Self { end_offsets: end_offsets.collect(), is_in_order: false }
    }

    /// Whether `state` has none of the backlog in a fresh segment any more.
    pub fn is_sealed(&self, state: &State) -> bool {
        self.end_offsets.iter().all(|&((topic, index), end_offset)| {
            let mut extents = state.any_partition(topic, index).into_iter().flat_map(Partition::extents);
            !extents.any(|extent| extent.is_fresh() && extent.offsets.start < end_offset)
        })
    }

    /// Cuts what no other compactor is sealing into windows. One commit is never cut, however large it is.
    pub fn plan(&mut self, compactor: &Compactor, state: &State, window_bytes: usize) -> WindowPlan {
        let rivals = Vec::from_iter(compactor.rival_claims(state).iter().map(|claim| claim.job.fresh_ms()));
        let (mut plan, mut commit_bytes, mut is_in_order) = (WindowPlan::default(), BTreeMap::new(), true);
        for extents in self.partitions(compactor, state) {
            let mut latest_ms = i64::MIN;
            for FreshExtent { extent, .. } in extents {
                is_in_order &= std::mem::replace(&mut latest_ms, extent.written_ms) <= extent.written_ms;
                if let Some(taken) = rivals.iter().find(|taken| taken.contains(&extent.written_ms)) {
                    plan.taken.extend((!plan.taken.contains(taken)).then(|| taken.clone()));
                    continue;
                }
                plan.total_bytes += extent.totals.batch_bytes;
                *commit_bytes.entry(extent.written_ms).or_insert(0) += memory_bytes(&extent);
                if commit_bytes.len() > MAX_PLANNED_COMMITS {
                    commit_bytes.pop_last();
                }
            }
        }
        self.is_in_order = is_in_order;
        let mut size_bytes = 0;
        for (written_ms, bytes) in commit_bytes {
            size_bytes += bytes;
            let can_grow = |window: &&mut Range<i64>| {
                size_bytes <= window_bytes
                    && !rivals.iter().any(|taken| (window.end..written_ms).contains(&taken.start))
            };
            match plan.windows.last_mut().filter(can_grow) {
                Some(window) => window.end = written_ms + 1,
                None => {
                    plan.windows.push(written_ms..written_ms + 1);
                    size_bytes = bytes;
                }
            }
        }
        plan
    }

    /// The extents that `state` has in a window, sorted by commit and block.
    pub fn extents_in(&self, compactor: &Compactor, state: &State, window: &Range<i64>) -> Vec<FreshExtent> {
        let may_reach = |fresh: &FreshExtent| !self.is_in_order || fresh.extent.written_ms < window.end;
        let candidates = self.partitions(compactor, state).flat_map(|extents| extents.take_while(may_reach));
        let mut extents = Vec::from_iter(candidates.filter(|fresh| window.contains(&fresh.extent.written_ms)));
        extents.sort_unstable_by_key(|fresh| (fresh.extent.written_ms, BlockKey::from(&*fresh.extent.block)));
        extents
    }

    /// For each partition, the backlog's extents that are still fresh in `state`, apart from damaged ones.
    fn partitions(
        &self,
        compactor: &Compactor,
        state: &State,
    ) -> impl Iterator<Item = impl Iterator<Item = FreshExtent>> {
        self.end_offsets.iter().filter_map(move |&(partition_id, end_offset)| {
            let partition = state.any_partition(partition_id.0, partition_id.1)?;
            let extents = partition.extents_in(Offset::ZERO..end_offset).zip(0..);
            let fresh = extents.filter(move |(extent, _)| extent.is_fresh() && !compactor.is_damaged(extent));
            Some(fresh.map(move |(extent, ordinal)| FreshExtent { partition_id, ordinal, extent }))
        })
    }
}

/// Takes the first extents that fit in `window_bytes`, and at least one block's. `state` is the one that they are from.
pub(crate) fn take_blocks<'a>(
    extents: &mut Vec<FreshExtent>,
    state: &'a State,
    window_bytes: usize,
) -> Vec<PartitionExtent<'a>> {
    let (mut count, mut size_bytes) = (0, 0);
    for block in extents.chunk_by(|a, b| a.extent.block == b.extent.block) {
        size_bytes += block.iter().map(|fresh| memory_bytes(&fresh.extent)).sum::<usize>();
        if count > 0 && size_bytes > window_bytes {
            break;
        }
        count += block.len();
    }
    let locate = |FreshExtent { partition_id: (topic, partition_index), ordinal, extent }| {
        let topic = state.any_topic(topic).expect("it was found in this state");
        let partition = topic.partition(partition_index).expect("it was found in this state");
        PartitionExtent { topic, partition_index, partition, ordinal, extent }
    };
    extents.drain(..count).map(locate).collect()
}

/// The memory that an extent takes in a job.
fn memory_bytes(extent: &Extent) -> usize {
    EXTENT_OVERHEAD_BYTES + extent.bytes.len()
}

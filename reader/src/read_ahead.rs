//! Read-ahead: loads the blocks in front of a consumer that is reading a partition sequentially.

use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::{Extent, Offset, Partition, TopicId};

use crate::Reader;
use crate::block_form::BlockForm;
use crate::cache::{BlockGroup, CachePriority};
use crate::erased::ErasedRuns;
use crate::plan::{MIN_BLOCK_COST, cost};

/// The read-ahead state of one consumer. While each fetch continues where the last one stopped, the blocks ahead of it
/// are loaded in a window that grows until it hides the store's latency.
#[derive(Default)]
pub struct ReadAhead {
    windows: BTreeMap<(TopicId, u32), PartitionWindow>,
    /// A clone of [`ReadAheadLimit::consumers`], held while this consumer is behind in some partition.
    share: Option<Arc<()>>,
    pub(crate) erased_runs: ErasedRuns,
}

/// How much read-ahead may lie in the cache for all consumers together. They share it equally.
pub(crate) struct ReadAheadLimit {
    pub size_bytes: usize,
    /// Each consumer that is reading ahead holds a clone, so the reference count gives their number.
    pub consumers: Arc<()>,
}

/// One consumer's read-ahead in one partition.
struct PartitionWindow {
    /// The offset at which a sequential fetch would begin.
    next_offset: Offset,
    window_bytes: usize,
    /// Blocks up to this offset have been requested. They are not requested again, even if they have been evicted.
    requested_until: Offset,
}

/// The offsets that one fetch has served from one partition.
pub(crate) struct ServedRange<'a> {
    pub topic: TopicId,
    pub index: u32,
    pub partition: &'a Partition,
    pub offsets: std::ops::Range<Offset>,
    pub suits_recompressed: bool,
}

/// Blocks that are to be requested together, and the memory that they will take in their form.
#[derive(Default)]
struct PendingGroup {
    blocks: BlockGroup,
    form: BlockForm,
    size_bytes: usize,
}

const FIRST_WINDOW_BYTES: usize = 4 << 20;
const MAX_WINDOW_BYTES: usize = 128 << 20;

impl ReadAhead {
    /// Records what a fetch has served, and starts read-ahead in each partition where it continued the previous fetch.
    pub(crate) fn advance(&mut self, reader: &Reader, served: &[ServedRange<'_>]) {
        let behind = || served.iter().filter(|served| served.offsets.end < served.partition.end_offset());
        let mut earlier = std::mem::take(&mut self.windows);
        let Some(partitions) = std::num::NonZero::new(behind().count()) else {
            self.share = None;
            return;
        };
        let share = self.share.get_or_insert_with(|| reader.read_ahead_limit.consumers.clone());
        // One of the references belongs to the limit itself.
        let consumers = (Arc::strong_count(share) - 1).max(1);
        let max_window_bytes = (reader.read_ahead_limit.size_bytes / consumers).min(MAX_WINDOW_BYTES) / partitions;
        for served in behind() {
            let key = (served.topic, served.index);
            let next_offset = served.offsets.end;
            let mut window = PartitionWindow { next_offset, window_bytes: 0, requested_until: next_offset };
            if let Some(last) = earlier.remove(&key).filter(|last| last.next_offset == served.offsets.start) {
                window.window_bytes = (last.window_bytes * 2).max(FIRST_WINDOW_BYTES).min(max_window_bytes);
                window.requested_until = last.requested_until.max(next_offset);
                window.fill(reader, served.partition, served.suits_recompressed);
            }
            self.windows.insert(key, window);
        }
        // Clients leave a partition out of a fetch while they work through its last answer, so its state is kept,
        // within a bound.
        if earlier.len() <= 1024 {
            self.windows.append(&mut earlier);
        }
    }
}

impl PartitionWindow {
    /// Requests the blocks within the window that have not been requested yet.
    fn fill(&mut self, reader: &Reader, partition: &Partition, suits_recompressed: bool) {
        let mut walk = reader.walk(partition, self.next_offset);
        let (mut spent, mut group, mut group_until) = (0, PendingGroup::default(), self.requested_until);
        // After an extent list that has not been loaded yet, only other lists are requested, and no blocks of records.
        let mut has_skipped = false;
        while let Some(extent) = walk.next() {
            if spent >= self.window_bytes {
                // A small group waits until the window has moved on, so that several blocks share one request.
                if group.size_bytes < self.window_bytes / 2 {
                    return;
                }
                break;
            }
            if extent.height > 0 {
                match reader.lists.get(&extent) {
                    Some(list) => walk.enter_list(list),
                    None => {
                        spent += (extent.totals.batch_bytes as usize).max(MIN_BLOCK_COST);
                        has_skipped = true;
                        request_list(reader, extent);
                    }
                }
                continue;
            }
            let form = BlockForm::for_fetch(&extent, partition, suits_recompressed);
            spent += cost(&extent, form);
            if has_skipped || extent.offsets.end <= self.requested_until {
                continue;
            }
            let is_cached = reader.cache.is_in_memory(&extent.block, form);
            if !is_cached && group.blocks.blocks.last() != Some(&extent.block) {
                let starts_group = group.form != form || !group.blocks.can_add(&extent.block);
                if starts_group && !self.request_blocks(reader, std::mem::take(&mut group), group_until) {
                    return;
                }
                group.blocks.push(&extent.block);
                (group.form, group.size_bytes) = (form, group.size_bytes + form.size_bytes(&extent));
            }
            group_until = extent.offsets.end;
        }
        self.request_blocks(reader, group, group_until);
    }

    /// Starts loading `group` in the background. Returns false if the read-ahead budget has no room for it.
    fn request_blocks(&mut self, reader: &Reader, group: PendingGroup, until_offset: Offset) -> bool {
        let PendingGroup { blocks: BlockGroup { blocks, .. }, form, size_bytes } = group;
        if !blocks.is_empty() {
            let Some(grant) = reader.read_ahead_budget.try_take(size_bytes.max(MIN_BLOCK_COST)) else {
                return false;
            };
            let read = reader.cache.get_group(&blocks, form, CachePriority::History);
            // If this fails, the fetch that needs the block tries again and reports it.
            tokio::spawn(async move { drop((read.await, grant)) });
        }
        self.requested_until = until_offset;
        true
    }
}

/// Starts loading the children of `parent` in the background, if the read-ahead budget has room.
fn request_list(reader: &Reader, parent: Extent) {
    let Some(grant) = reader.read_ahead_budget.try_take(MIN_BLOCK_COST) else { return };
    let reader = reader.clone();
    tokio::spawn(async move { drop((reader.children(&parent).await, grant)) });
}

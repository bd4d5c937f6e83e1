use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_metadata::{Extent, Partition, TopicId};

use crate::Reader;
use crate::cache::{Heat, Stretch};
use crate::plan::{MIN_BLOCK_COST, cost};

/// What one consumer has been reading. While it reads on from where it stopped, the blocks ahead of it are fetched in
/// a window that grows until it hides the store's latency.
#[derive(Default)]
pub struct ReadAhead {
    runs: BTreeMap<(TopicId, u32), Run>,
    share: Option<Arc<()>>,
}

/// How much may lie in the cache ahead of all consumers together.
pub(crate) struct Window {
    pub size_bytes: usize,
    /// Each consumer that is reading ahead holds a clone.
    pub consumers: Arc<()>,
}

struct Run {
    next_offset: i64,
    window_bytes: usize,
    /// Blocks up to here have been asked for. They are not asked for again, even if they have been evicted.
    asked_until: i64,
}

/// One partition of one answer.
pub(crate) struct Served<'a> {
    pub topic: TopicId,
    pub index: u32,
    pub partition: &'a Partition,
    pub offsets: std::ops::Range<i64>,
}

const FIRST_WINDOW_BYTES: usize = 4 << 20;
const MAX_WINDOW_BYTES: usize = 128 << 20;

impl ReadAhead {
    pub(crate) fn advance(&mut self, reader: &Reader, served: &[Served<'_>]) {
        let behind = || served.iter().filter(|served| served.offsets.end < served.partition.end_offset());
        let mut earlier = std::mem::take(&mut self.runs);
        let Some(partitions) = std::num::NonZero::new(behind().count()) else {
            self.share = None;
            return;
        };
        let share = self.share.get_or_insert_with(|| reader.window.consumers.clone());
        // One of the clones is the window's own.
        let consumers = (Arc::strong_count(share) - 1).max(1);
        let max_window_bytes = (reader.window.size_bytes / consumers).min(MAX_WINDOW_BYTES) / partitions;
        for served in behind() {
            let key = (served.topic, served.index);
            let next_offset = served.offsets.end;
            let mut run = Run { next_offset, window_bytes: 0, asked_until: next_offset };
            if let Some(last) = earlier.remove(&key).filter(|last| last.next_offset == served.offsets.start) {
                run.window_bytes = (last.window_bytes * 2).max(FIRST_WINDOW_BYTES).min(max_window_bytes);
                run.asked_until = last.asked_until.max(next_offset);
                run.fill(reader, served.partition);
            }
            self.runs.insert(key, run);
        }
        // Clients leave a partition out of a fetch while they work through its last answer.
        if earlier.len() <= 1024 {
            self.runs.append(&mut earlier);
        }
    }
}

impl Run {
    fn fill(&mut self, reader: &Reader, partition: &Partition) {
        let mut walk = reader.walk(partition, self.next_offset);
        let (mut spent, mut stretch, mut stretch_until) = (0, Stretch::default(), self.asked_until);
        // Past a list that has not arrived, only other lists are asked for.
        let mut has_skipped = false;
        while let Some(extent) = walk.next() {
            if spent >= self.window_bytes {
                // A short stretch waits until the window has moved on, to make one request of several.
                if stretch.plain_bytes < self.window_bytes / 2 {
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
                        ask_for_list(reader, extent);
                    }
                }
                continue;
            }
            spent += cost(&extent.block);
            if has_skipped || extent.offsets.end <= self.asked_until {
                continue;
            }
            let is_cached = reader.cache.is_in_memory(&extent.block);
            if !is_cached && stretch.blocks.last() != Some(&extent.block) {
                if !stretch.takes(&extent.block) && !self.ask(reader, std::mem::take(&mut stretch), stretch_until) {
                    return;
                }
                stretch.push(&extent.block);
            }
            stretch_until = extent.offsets.end;
        }
        self.ask(reader, stretch, stretch_until);
    }

    /// Returns whether there was room.
    fn ask(&mut self, reader: &Reader, stretch: Stretch, until_offset: i64) -> bool {
        if !stretch.blocks.is_empty() {
            let Some(room) = reader.ahead.try_take(stretch.plain_bytes.max(MIN_BLOCK_COST)) else { return false };
            let read = reader.cache.get_stretch(&stretch.blocks, Heat::History);
            // If this fails, the fetch that needs the block tries again and reports it.
            tokio::spawn(async move { drop((read.await, room)) });
        }
        self.asked_until = until_offset;
        true
    }
}

fn ask_for_list(reader: &Reader, parent: Extent) {
    let Some(room) = reader.ahead.try_take(MIN_BLOCK_COST) else { return };
    let reader = reader.clone();
    tokio::spawn(async move { drop((reader.children(&parent).await, room)) });
}

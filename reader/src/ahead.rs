use std::collections::BTreeMap;
use std::sync::Arc;

use siltlog_manifest::TopicId;
use siltlog_manifest::state::Partition;

use crate::Reader;
use crate::cache::Heat;
use crate::plan::cost;

/// What one consumer has been reading. While it reads on from where it stopped, the blocks ahead of it are fetched in
/// a window that grows until it hides the store's latency.
#[derive(Default)]
pub struct ReadAhead {
    runs: BTreeMap<(TopicId, u32), Run>,
    share: Option<Arc<usize>>,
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
const MAX_WINDOW_BYTES: usize = 64 << 20;

impl ReadAhead {
    pub(crate) fn advance(&mut self, reader: &Reader, served: &[Served<'_>]) {
        let behind = || served.iter().filter(|served| served.offsets.end < served.partition.end_offset());
        let mut earlier = std::mem::take(&mut self.runs);
        let Some(partitions) = std::num::NonZero::new(behind().count()) else {
            self.share = None;
            return;
        };
        let share = self.share.get_or_insert_with(|| reader.ahead_window_bytes.clone());
        // One of the clones is the reader's own.
        let consumers = (Arc::strong_count(share) - 1).max(1);
        let max_window_bytes = (**share / consumers).min(MAX_WINDOW_BYTES * partitions.get().min(2)) / partitions;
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
        let mut spent = 0;
        for extent in partition.extents_from(self.next_offset) {
            if spent >= self.window_bytes {
                return;
            }
            spent += cost(&extent.block);
            if extent.offsets.end <= self.asked_until {
                continue;
            }
            if !reader.cache.is_in_memory(&extent.block) {
                let Some(room) = reader.ahead.try_take(cost(&extent.block)) else { return };
                let (cache, block) = (reader.cache.clone(), extent.block.clone());
                tokio::spawn(async move {
                    // If this fails, the fetch that needs the block tries again and reports it.
                    let _ = cache.get(&block, Heat::History).await;
                    drop(room);
                });
            }
            self.asked_until = extent.offsets.end;
        }
    }
}

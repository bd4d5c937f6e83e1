//! The in-memory index of the disk cache, which evicts the least recently used blocks. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::block_key::BlockKey;

/// The blocks in the disk cache, in the order of their last use.
pub(super) struct DiskIndex {
    capacity_bytes: u64,
    /// A smaller block counts as this size, which bounds the number of files and the memory of this index.
    min_entry_bytes: u64,
    used_bytes: u64,
    entries: BTreeMap<BlockKey, DiskEntry>,
    by_use: BTreeMap<u64, BlockKey>,
    /// A logical clock, which advances with each insertion and look-up.
    clock: u64,
    /// Blocks that hold removed records beside live ones. They are read from the bucket and never kept on disk.
    pub excluded: BTreeSet<BlockKey>,
}

/// One block in the disk cache.
#[derive(Clone)]
pub(super) struct DiskEntry {
    pub size_bytes: u64,
    /// The block's bytes, which are held here until its file has been written.
    pub unwritten: Option<Bytes>,
    used_at: u64,
}

/// File systems give a file whole pages.
const PAGE_BYTES: u64 = 4 << 10;
/// The cache holds about this many files at most, unless that would make a block count as more than
/// [`MAX_MIN_ENTRY_BYTES`].
const TARGET_MAX_FILES: u64 = 100_000;
const MAX_MIN_ENTRY_BYTES: u64 = 128 << 10;

impl DiskIndex {
    pub fn new(capacity_bytes: u64) -> Self {
        Self {
            capacity_bytes,
            min_entry_bytes: (capacity_bytes / TARGET_MAX_FILES).clamp(PAGE_BYTES, MAX_MIN_ENTRY_BYTES),
            used_bytes: 0,
            entries: BTreeMap::new(),
            by_use: BTreeMap::new(),
            clock: 0,
            excluded: BTreeSet::new(),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = BlockKey> {
        self.entries.keys().copied()
    }

    /// Whether the block should be inserted: it is not cached yet, is not excluded, and fits.
    pub fn admits(&self, key: BlockKey, size_bytes: u64) -> bool {
        !self.entries.contains_key(&key)
            && !self.excluded.contains(&key)
            && self.cost(size_bytes) <= self.capacity_bytes
    }

    /// Adds a block, and returns the blocks that were evicted to make room for it.
    pub fn insert(&mut self, key: BlockKey, size_bytes: u64, unwritten: Option<Bytes>) -> Vec<BlockKey> {
        self.remove(key);
        self.clock += 1;
        self.entries.insert(key, DiskEntry { size_bytes, unwritten, used_at: self.clock });
        self.by_use.insert(self.clock, key);
        self.used_bytes += self.cost(size_bytes);
        let mut evicted = Vec::new();
        while self.used_bytes > self.capacity_bytes
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.remove(oldest);
            evicted.push(oldest);
        }
        evicted
    }

    /// Looks a block up, which counts as a use.
    pub fn get(&mut self, key: BlockKey) -> Option<DiskEntry> {
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        self.by_use.remove(&std::mem::replace(&mut entry.used_at, self.clock));
        self.by_use.insert(self.clock, key);
        Some(entry.clone())
    }

    /// Drops the block's bytes from memory now that its file exists. Returns false if the block has been removed
    /// meanwhile.
    pub fn mark_written(&mut self, key: BlockKey) -> bool {
        self.entries.get_mut(&key).map(|entry| entry.unwritten = None).is_some()
    }

    /// Returns whether the block was in the index.
    pub fn remove(&mut self, key: BlockKey) -> bool {
        let Some(entry) = self.entries.remove(&key) else { return false };
        self.by_use.remove(&entry.used_at);
        self.used_bytes -= self.cost(entry.size_bytes);
        true
    }

    fn cost(&self, size_bytes: u64) -> u64 {
        size_bytes.max(self.min_entry_bytes).next_multiple_of(PAGE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_blocks_that_were_used_longest_ago_make_room() {
        let key = |position| BlockKey { segment: 1.into(), position, crc32c: 0 };
        let mut index = DiskIndex::new(3 * PAGE_BYTES);
        (0..3).for_each(|position| assert_eq!(index.insert(key(position), 1, None), []));
        assert!(index.get(key(0)).is_some());
        assert_eq!(index.insert(key(3), PAGE_BYTES + 1, None), [key(1), key(2)]);
        assert!(index.remove(key(3)) && index.insert(key(4), 2 * PAGE_BYTES, None).is_empty());
        assert!(!index.admits(key(0), 1) && !index.admits(key(5), 3 * PAGE_BYTES + 1) && index.admits(key(5), 1));
    }
}

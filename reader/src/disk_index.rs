//! Which blocks the disk cache has, and which of them was used longest ago. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::cache::BlockKey;

pub(crate) struct Index {
    capacity_bytes: u64,
    /// What a small block counts as, which bounds the number of files and the memory that they take here.
    least_bytes: u64,
    used_bytes: u64,
    entries: BTreeMap<BlockKey, Entry>,
    by_use: BTreeMap<u64, BlockKey>,
    /// Counts insertions and look-ups.
    clock: u64,
    /// Blocks that hold removed records beside live ones. They are read from the bucket, and not kept.
    pub barred: BTreeSet<BlockKey>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub size_bytes: u64,
    /// Its bytes, until its file has been written.
    pub unwritten: Option<Bytes>,
    used_at: u64,
}

/// File systems give a file whole pages.
const PAGE_BYTES: u64 = 4 << 10;
const SMALL_FILES: u64 = 100_000;
const MAX_LEAST_BYTES: u64 = 128 << 10;

impl Index {
    pub fn new(capacity_bytes: u64) -> Self {
        Self {
            capacity_bytes,
            least_bytes: (capacity_bytes / SMALL_FILES).clamp(PAGE_BYTES, MAX_LEAST_BYTES),
            used_bytes: 0,
            entries: BTreeMap::new(),
            by_use: BTreeMap::new(),
            clock: 0,
            barred: BTreeSet::new(),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = BlockKey> {
        self.entries.keys().copied()
    }

    pub fn wants(&self, key: BlockKey, size_bytes: u64) -> bool {
        !self.entries.contains_key(&key) && !self.barred.contains(&key) && self.cost(size_bytes) <= self.capacity_bytes
    }

    /// Returns the blocks that have to go to make room for it.
    pub fn insert(&mut self, key: BlockKey, size_bytes: u64, unwritten: Option<Bytes>) -> Vec<BlockKey> {
        self.remove(key);
        self.clock += 1;
        self.entries.insert(key, Entry { size_bytes, unwritten, used_at: self.clock });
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
    pub fn get(&mut self, key: BlockKey) -> Option<Entry> {
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        self.by_use.remove(&std::mem::replace(&mut entry.used_at, self.clock));
        self.by_use.insert(self.clock, key);
        Some(entry.clone())
    }

    /// Returns whether the block is still wanted.
    pub fn mark_written(&mut self, key: BlockKey) -> bool {
        self.entries.get_mut(&key).map(|entry| entry.unwritten = None).is_some()
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, key: BlockKey) -> bool {
        let Some(entry) = self.entries.remove(&key) else { return false };
        self.by_use.remove(&entry.used_at);
        self.used_bytes -= self.cost(entry.size_bytes);
        true
    }

    fn cost(&self, size_bytes: u64) -> u64 {
        size_bytes.max(self.least_bytes).next_multiple_of(PAGE_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_blocks_that_were_used_longest_ago_make_room() {
        let key = |position| BlockKey { segment: 1.into(), position, crc32c: 0 };
        let mut index = Index::new(3 * PAGE_BYTES);
        (0..3).for_each(|position| assert_eq!(index.insert(key(position), 1, None), []));
        assert!(index.get(key(0)).is_some());
        assert_eq!(index.insert(key(3), PAGE_BYTES + 1, None), [key(1), key(2)]);
        assert!(index.remove(key(3)) && index.insert(key(4), 2 * PAGE_BYTES, None).is_empty());
        assert!(!index.wants(key(0), 1) && !index.wants(key(5), 3 * PAGE_BYTES + 1) && index.wants(key(5), 1));
    }
}

//! Sorts hashes of keys to find the latest record of each: in memory while they fit, and otherwise with an external
//! merge sort.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::path::Path;

use bytes::{Buf, BufMut};
use roaring::RoaringTreemap;
use siltlog_metadata::Offset;

use super::LatestOrder;
use super::key_hash::{ErasureHashes, KeyHash};
use crate::ExportError;
use crate::spill::{SpillWriter, SpilledChunk};

/// One record of a key. The fields are in sort order, which puts a key's latest record in each partition before its
/// other records in that partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyEntry {
    pub hash: KeyHash,
    pub partition: u32,
    /// The record's offset and timestamp, arranged by [`LatestOrder::arrange`].
    pub rank: Reverse<[i64; 2]>,
    /// The greatest `rank[1]` of this record and those that it supersedes. If it exceeds this record's own, the two
    /// orders disagree about the key.
    pub max_secondary: i64,
    /// The greatest position in a database's log among the change events of those records. Between partitions, it
    /// decides what equal timestamps cannot.
    pub max_log_position: i64,
    /// The record is in the requested range and does not delete its key, so it gets a row if it is its key's latest.
    pub makes_row: bool,
    /// It is set only if the record deletes its key.
    pub erasure_hashes: ErasureHashes,
}

/// Sorts entries within a memory limit. What does not fit is spilled to disk in sorted runs, which are merged at the
/// end.
pub struct KeySorter {
    entries: Vec<KeyEntry>,
    capacity: usize,
    spill: SpillWriter,
    sorted_runs: Vec<SortedRun>,
}

/// The sorted entries, which are taken one key at a time in the order of the hashes.
pub struct MergedKeys {
    sorted_runs: Vec<SortedRun>,
    /// The next entry of each sorted run, with the index of that run.
    heap: BinaryHeap<Reverse<(KeyEntry, usize)>>,
}

/// One input of the merge: sorted entries, of which `ready` come first and `spilled` follow.
struct SortedRun {
    spilled: VecDeque<SpilledChunk>,
    ready: std::vec::IntoIter<KeyEntry>,
}

/// Entries are spilled in chunks of this many, and the merge holds one chunk of each sorted run in memory.
const CHUNK_ENTRIES: usize = 1024;
/// The size of the latest offsets is checked against its limit each time this many more have been found.
const SIZE_CHECK_INTERVAL: u64 = 1 << 16;

/// Sorts `entries`, and keeps only the latest for each key and partition.
pub(super) fn keep_latest(entries: &mut Vec<KeyEntry>) {
    entries.sort_unstable();
    entries.dedup_by(|earlier, latest| latest.supersede(earlier));
}

impl KeyEntry {
    pub fn offset(&self, order: LatestOrder) -> Offset {
        Offset(order.arrange(self.rank.0)[0])
    }

    pub fn timestamp_ms(&self, order: LatestOrder) -> i64 {
        order.arrange(self.rank.0)[1]
    }

    /// Merges in a superseded entry, which sorts after this one. Returns false if it is of another key or partition.
    fn supersede(&mut self, earlier: &Self) -> bool {
        let is_same = (self.hash, self.partition) == (earlier.hash, earlier.partition);
        if is_same {
            self.max_secondary = self.max_secondary.max(earlier.max_secondary);
            self.max_log_position = self.max_log_position.max(earlier.max_log_position);
        }
        is_same
    }
}

impl KeySorter {
    pub fn new(memory_bytes: usize, temp_dir: &Path) -> Self {
        let capacity = memory_bytes / size_of::<KeyEntry>();
        Self { entries: Vec::new(), capacity, spill: SpillWriter::new(temp_dir), sorted_runs: Vec::new() }
    }

    pub fn add(&mut self, entries: &[KeyEntry]) -> Result<(), ExportError> {
        if self.entries.len() + entries.len() > self.capacity {
            keep_latest(&mut self.entries);
            if self.entries.len() + entries.len() > self.capacity / 2 {
                let spilled = self.entries.chunks(CHUNK_ENTRIES).map(|chunk| self.spill.put(&encode(chunk)));
                self.sorted_runs
                    .push(SortedRun { spilled: spilled.collect::<Result<_, _>>()?, ready: Vec::new().into_iter() });
                self.entries.clear();
            }
        }
        // The full capacity is reserved at once, since growing the vector would hold two copies. Pages that are never
        // written take no memory.
        if self.entries.len() + entries.len() > CHUNK_ENTRIES * CHUNK_ENTRIES / 16 {
            let _ = self.entries.try_reserve_exact(self.capacity.saturating_sub(self.entries.len()));
        }
        self.entries.extend_from_slice(entries);
        Ok(())
    }

    /// Begins to merge the sorted runs. This blocks.
    pub fn merge(mut self) -> Result<MergedKeys, ExportError> {
        keep_latest(&mut self.entries);
        self.sorted_runs.push(SortedRun { spilled: VecDeque::new(), ready: self.entries.into_iter() });
        let mut heap = BinaryHeap::new();
        for (at, sorted_run) in self.sorted_runs.iter_mut().enumerate() {
            heap.extend(sorted_run.next()?.map(|entry| Reverse((entry, at))));
        }
        Ok(MergedKeys { sorted_runs: self.sorted_runs, heap })
    }

    /// Returns the offsets that make rows, by partition, and for how many keys the two orders disagree.
    pub(super) fn latest_offsets(
        self,
        order: LatestOrder,
        limit_bytes: usize,
    ) -> Result<(BTreeMap<u32, RoaringTreemap>, u64), ExportError> {
        let (mut latest_offsets, mut count, mut out_of_order) = (BTreeMap::<u32, RoaringTreemap>::new(), 0, 0);
        let (mut keys, mut by_partition) = (self.merge()?, Vec::new());
        while keys.next_key(&mut by_partition)? {
            let best = by_partition.iter().max_by_key(|entry| (entry.timestamp_ms(order), entry.max_log_position));
            let best = best.expect("a key has an entry");
            // Offsets can be compared only within a partition.
            let mut comparable =
                by_partition.iter().filter(|entry| order == LatestOrder::Offset || entry.partition == best.partition);
            out_of_order += u64::from(comparable.any(|entry| entry.max_secondary > best.rank.0[1]));
            if best.makes_row {
                latest_offsets.entry(best.partition).or_default().insert(best.offset(order).0 as u64);
                count += 1;
                if count % SIZE_CHECK_INTERVAL == 0
                    && latest_offsets.values().map(RoaringTreemap::serialized_size).sum::<usize>() > limit_bytes
                {
                    return Err(ExportError::TooManyKeys);
                }
            }
            by_partition.clear();
        }
        Ok((latest_offsets, out_of_order))
    }
}

impl MergedKeys {
    /// Appends the next key's latest entry in each partition to `entries`. Returns false if no key is left. This
    /// blocks.
    pub fn next_key(&mut self, entries: &mut Vec<KeyEntry>) -> Result<bool, ExportError> {
        let Some(&Reverse((first, _))) = self.heap.peek() else { return Ok(false) };
        while let Some(&Reverse((entry, at))) = self.heap.peek().filter(|Reverse((next, _))| next.hash == first.hash) {
            self.heap.pop();
            self.heap.extend(self.sorted_runs[at].next()?.map(|entry| Reverse((entry, at))));
            if !entries.last_mut().is_some_and(|latest| latest.supersede(&entry)) {
                entries.push(entry);
            }
        }
        Ok(true)
    }
}

impl SortedRun {
    fn next(&mut self) -> Result<Option<KeyEntry>, ExportError> {
        if self.ready.len() == 0
            && let Some(spilled) = self.spilled.pop_front()
        {
            self.ready = decode(&spilled.read()?).into_iter();
        }
        Ok(self.ready.next())
    }
}

fn encode(entries: &[KeyEntry]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(entries));
    for entry in entries {
        entry.hash.iter().for_each(|half| bytes.put_u64_le(*half));
        bytes.put_u32_le(entry.partition);
        entry.rank.0.iter().for_each(|half| bytes.put_i64_le(*half));
        bytes.put_i64_le(entry.max_secondary);
        bytes.put_i64_le(entry.max_log_position);
        bytes.put_u8(entry.makes_row.into());
        entry.erasure_hashes.iter().for_each(|hash| bytes.put_u64_le(*hash));
    }
    bytes
}

fn decode(mut bytes: &[u8]) -> Vec<KeyEntry> {
    let entry = || {
        bytes.has_remaining().then(|| KeyEntry {
            hash: [bytes.get_u64_le(), bytes.get_u64_le()],
            partition: bytes.get_u32_le(),
            rank: Reverse([bytes.get_i64_le(), bytes.get_i64_le()]),
            max_secondary: bytes.get_i64_le(),
            max_log_position: bytes.get_i64_le(),
            makes_row: bytes.get_u8() != 0,
            erasure_hashes: [bytes.get_u64_le(), bytes.get_u64_le()],
        })
    };
    std::iter::from_fn(entry).collect()
}

//! The cleaner's map from each key to the offset of its latest record, like Kafka's `SkimpyOffsetMap`.

use std::ops::{ControlFlow, Range};

use siltlog_metadata::Offset;
use siltlog_reader::AbortedTransactions;
use siltlog_segment::{BatchError, PlacedBatch};
use siphasher::sip128::SipHasher13;

/// The latest record of each key in a range of offsets, at 16 bytes a key however long it is.
///
/// Keys are told apart by a 128-bit hash: 96 bits are kept and the rest choose the slot. The hash is keyed at random,
/// so nobody can make two keys collide. It is not a standard hash map, because its size must follow the memory and not
/// a power of two.
pub(super) struct OffsetMap {
    hasher: SipHasher13,
    /// Each slot has the hash, and then the record's packed offset. A slot of zeros is empty.
    chunks: Vec<Box<[[u64; 2]]>>,
    slot_count: usize,
    /// How many more keys the map can take.
    free_keys: usize,
    /// The offsets that a slot can express, counted from the first that was inserted.
    offsets: Option<Range<Offset>>,
    /// The greatest timestamp of the records that have been inserted.
    pub max_timestamp_ms: Option<i64>,
}

/// The latest record that has a given key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct LatestRecord {
    pub offset: Offset,
    pub is_tombstone: bool,
}

/// The bits of a slot's second word that hold the packed offset: its distance from the first offset, the tombstone bit,
/// and a bit that is always set.
const PACKED_OFFSET_MASK: u64 = u32::MAX as u64;
const MAX_DISTANCE: i64 = 1 << 30;
const LOAD_FACTOR_PERCENT: usize = 85;
/// The table is allocated in chunks of this many slots. The allocator keeps a freed table for a while, and one in small
/// pieces can reuse that memory instead of adding to it.
const CHUNK_SLOTS: usize = 1 << 16;
/// A compressed batch can have millions of records, so their hashes go into the map this many at a time.
const MAX_HASHED_KEYS: usize = 4096;

impl OffsetMap {
    /// Makes a map with room for `keys` keys, or for as many as fit in `memory_bytes`.
    pub fn new(seed: u128, keys: usize, memory_bytes: usize) -> Self {
        let free_keys = keys.min(memory_bytes / size_of::<[u64; 2]>() / 100 * LOAD_FACTOR_PERCENT).max(1);
        let slot_count = free_keys * 100 / LOAD_FACTOR_PERCENT + 1;
        let chunk = |first: usize| vec![[0; 2]; CHUNK_SLOTS.min(slot_count - first)].into();
        Self {
            hasher: SipHasher13::new_with_key(&seed.to_le_bytes()),
            chunks: (0..slot_count).step_by(CHUNK_SLOTS).map(chunk).collect(),
            slot_count,
            free_keys,
            offsets: None,
            max_timestamp_ms: None,
        }
    }

    /// Inserts the committed records within `offsets`. Returns the offset of the first that there was no room for.
    pub fn fill(
        &mut self,
        batches: &[PlacedBatch],
        aborted: &AbortedTransactions,
        offsets: Range<Offset>,
    ) -> Result<Option<Offset>, BatchError> {
        // Hashing first and then touching the table lets the processor wait for many cache misses at once.
        let mut hashed = Vec::new();
        let within =
            batches.iter().filter(|placed| placed.base_offset < offsets.end && placed.end_offset() > offsets.start);
        for placed in within.filter(|placed| !aborted.hides(placed)) {
            let full_at = placed.batch.visit_keys(|delta, record| {
                let offset = placed.base_offset + i64::from(delta);
                if let Some(key) = record.key.filter(|_| offsets.contains(&offset)) {
                    let latest = LatestRecord { offset, is_tombstone: record.is_tombstone };
                    hashed.push((self.hash(key), latest, record.timestamp_ms));
                }
                let full_at = if hashed.len() < MAX_HASHED_KEYS { None } else { self.insert_all(&mut hashed) };
                full_at.map_or(ControlFlow::Continue(()), ControlFlow::Break)
            })?;
            if let Some(offset) = full_at.or_else(|| self.insert_all(&mut hashed)) {
                return Ok(Some(offset));
            }
        }
        Ok(None)
    }

    /// Empties `hashed` into the map. Returns the offset of the first key that there was no room for.
    fn insert_all(&mut self, hashed: &mut Vec<(u128, LatestRecord, i64)>) -> Option<Offset> {
        for (hash, latest, timestamp_ms) in hashed.drain(..) {
            if !self.insert(hash, latest) {
                return Some(latest.offset);
            }
            self.max_timestamp_ms = self.max_timestamp_ms.max(Some(timestamp_ms));
        }
        None
    }

    pub fn hash(&self, key: &[u8]) -> u128 {
        self.hasher.hash(key).as_u128()
    }

    /// Records a key's latest record. Offsets must rise from call to call. Returns false, and changes nothing, if there
    /// is no room.
    pub fn insert(&mut self, hash: u128, latest: LatestRecord) -> bool {
        let offsets = self.offsets.get_or_insert(latest.offset..latest.offset + MAX_DISTANCE).clone();
        let (index, [high, low]) = self.find(hash);
        let is_new = self.slot(index)[1] == 0;
        if !offsets.contains(&latest.offset) || (is_new && self.free_keys == 0) {
            return false;
        }
        self.free_keys -= usize::from(is_new);
        self.chunks[index / CHUNK_SLOTS][index % CHUNK_SLOTS] =
            [high, low | ((latest.offset - offsets.start) as u64) << 2 | u64::from(latest.is_tombstone) << 1 | 1];
        true
    }

    pub fn get(&self, hash: u128) -> Option<LatestRecord> {
        let packed_offset = self.slot(self.find(hash).0)[1] & PACKED_OFFSET_MASK;
        let first_offset = self.offsets.as_ref().filter(|_| packed_offset != 0)?.start;
        Some(LatestRecord { offset: first_offset + (packed_offset >> 2) as i64, is_tombstone: packed_offset & 2 != 0 })
    }

    fn slot(&self, index: usize) -> [u64; 2] {
        self.chunks[index / CHUNK_SLOTS][index % CHUNK_SLOTS]
    }

    /// Returns the slot that has the hash, or the empty one where it would go, and the bits of the hash that a slot
    /// keeps.
    fn find(&self, hash: u128) -> (usize, [u64; 2]) {
        let kept = [(hash >> 64) as u64, hash as u64 & !PACKED_OFFSET_MASK];
        let mut index = ((u128::from((hash as u64).rotate_left(32)) * self.slot_count as u128) >> 64) as usize;
        while let [high, low] = self.slot(index)
            && low != 0
            && [high, low & !PACKED_OFFSET_MASK] != kept
        {
            index = if index + 1 == self.slot_count { 0 } else { index + 1 };
        }
        (index, kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_of_several_chunks_holds_as_many_keys_as_it_has_room_for() {
        let mut map = OffsetMap::new(7, 2 * CHUNK_SLOTS, usize::MAX);
        let latest = |n: usize| LatestRecord { offset: Offset(n as i64), is_tombstone: n.is_multiple_of(3) };
        let hashes = Vec::from_iter((0..=2 * CHUNK_SLOTS).map(|n| map.hash(&n.to_le_bytes())));
        for (n, hash) in hashes.iter().enumerate() {
            assert_eq!(map.insert(*hash, latest(n)), n < 2 * CHUNK_SLOTS);
        }
        for (n, hash) in hashes.iter().enumerate() {
            assert_eq!(map.get(*hash), (n < 2 * CHUNK_SLOTS).then(|| latest(n)));
        }
    }
}

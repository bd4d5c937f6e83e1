use std::ops::Range;

use siphasher::sip128::SipHasher13;

/// The latest record of each key in a range of offsets, at 16 bytes a key however long it is.
///
/// Keys are told apart by a 128-bit hash: 96 bits are kept and the rest choose the slot. The hash is keyed at random, so
/// nobody can make two keys collide. The table is written out because its size must follow the memory, not a power of two.
pub(super) struct KeyMap {
    hasher: SipHasher13,
    /// Each slot has the hash, then the record's place. Zero is empty.
    chunks: Vec<Box<[[u64; 2]]>>,
    slot_count: usize,
    room: usize,
    offsets: Option<Range<i64>>,
    /// Of the records that it has taken.
    pub max_timestamp_ms: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Latest {
    pub offset: i64,
    pub is_tombstone: bool,
}

/// Of the second word: the offset's distance from the first, the tombstone bit, and a bit that is always set.
const PLACE_MASK: u64 = u32::MAX as u64;
const MAX_DISTANCE: i64 = 1 << 30;
const FULL_PERCENT: usize = 85;
/// The allocator keeps a freed table for a while. One in small pieces can take the last one's place, and not lie beside it.
const CHUNK_SLOTS: usize = 1 << 16;

impl KeyMap {
    /// With room for `keys`, or as many as fit in `memory_bytes`.
    pub fn new(seed: u128, keys: usize, memory_bytes: usize) -> Self {
        let room = keys.min(memory_bytes / size_of::<[u64; 2]>() / 100 * FULL_PERCENT).max(1);
        let slot_count = room * 100 / FULL_PERCENT + 1;
        let chunk = |first: usize| vec![[0; 2]; CHUNK_SLOTS.min(slot_count - first)].into();
        Self {
            hasher: SipHasher13::new_with_key(&seed.to_le_bytes()),
            chunks: (0..slot_count).step_by(CHUNK_SLOTS).map(chunk).collect(),
            slot_count,
            room,
            offsets: None,
            max_timestamp_ms: None,
        }
    }

    pub fn hash(&self, key: &[u8]) -> u128 {
        self.hasher.hash(key).as_u128()
    }

    /// Offsets must rise. Returns false, and changes nothing, if there is no room.
    pub fn insert(&mut self, hash: u128, latest: Latest) -> bool {
        let offsets = self.offsets.get_or_insert(latest.offset..latest.offset + MAX_DISTANCE).clone();
        let (at, [high, low]) = self.find(hash);
        let is_new = self.slot(at)[1] == 0;
        if !offsets.contains(&latest.offset) || (is_new && self.room == 0) {
            return false;
        }
        self.room -= usize::from(is_new);
        self.chunks[at / CHUNK_SLOTS][at % CHUNK_SLOTS] =
            [high, low | ((latest.offset - offsets.start) as u64) << 2 | u64::from(latest.is_tombstone) << 1 | 1];
        true
    }

    pub fn get(&self, hash: u128) -> Option<Latest> {
        let place = self.slot(self.find(hash).0)[1] & PLACE_MASK;
        let first_offset = self.offsets.as_ref().filter(|_| place != 0)?.start;
        Some(Latest { offset: first_offset + (place >> 2) as i64, is_tombstone: place & 2 != 0 })
    }

    fn slot(&self, at: usize) -> [u64; 2] {
        self.chunks[at / CHUNK_SLOTS][at % CHUNK_SLOTS]
    }

    /// The slot that has the hash, or the empty one where it would go; and the bits of it that are kept.
    fn find(&self, hash: u128) -> (usize, [u64; 2]) {
        let kept = [(hash >> 64) as u64, hash as u64 & !PLACE_MASK];
        let mut at = ((u128::from((hash as u64).rotate_left(32)) * self.slot_count as u128) >> 64) as usize;
        while let [high, low] = self.slot(at)
            && low != 0
            && [high, low & !PLACE_MASK] != kept
        {
            at = if at + 1 == self.slot_count { 0 } else { at + 1 };
        }
        (at, kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_of_several_chunks_holds_as_many_keys_as_it_has_room_for() {
        let mut map = KeyMap::new(7, 2 * CHUNK_SLOTS, usize::MAX);
        let latest = |n: usize| Latest { offset: n as i64, is_tombstone: n.is_multiple_of(3) };
        let hashes = Vec::from_iter((0..=2 * CHUNK_SLOTS).map(|n| map.hash(&n.to_le_bytes())));
        for (n, hash) in hashes.iter().enumerate() {
            assert_eq!(map.insert(*hash, latest(n)), n < 2 * CHUNK_SLOTS);
        }
        for (n, hash) in hashes.iter().enumerate() {
            assert_eq!(map.get(*hash), (n < 2 * CHUNK_SLOTS).then(|| latest(n)));
        }
    }
}

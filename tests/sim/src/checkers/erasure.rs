//! Checks erasures: their records are not read, every other record stays, and each stage is true of the bucket.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::{Buf, Bytes};
use prost::Message;
use siltlog_manifest::chain::keys::{self, Object};
use siltlog_metadata::erasures::{ErasedKeyHash, ErasureStage};
use siltlog_metadata::{Contents, Fact, State, StoredBlock};
use siltlog_segment::decompress_block;

use crate::topics::ERASABLE;

/// How many different keys the records of `ERASABLE` have.
pub const KEYS: u8 = 12;
/// A record's value is this, and then its id. Its batch is not compressed, so the value shows in any plain block.
const VALUE_PREFIX: &[u8] = b"erasable:";

/// A model of the partition `ERASABLE`, and of which objects have its records.
#[derive(Default)]
pub struct ErasureChecker {
    /// The key of every record that has been sent. A record's id is its index here.
    keys: Vec<u8>,
    /// The id of the record at each offset, as far as acknowledgements and reads have shown it.
    ids: BTreeMap<i64, usize>,
    /// The keys and the end offset of each erasure in the chain.
    erasures: Vec<(BTreeSet<u8>, i64)>,
    /// The offsets that a consumer has passed without getting a record, each with the number of erasures by then.
    skipped: BTreeMap<i64, usize>,
    /// The objects in the bucket that have any of the records.
    holders: BTreeMap<String, Holder>,
}

struct Holder {
    ids: BTreeSet<usize>,
    /// Whether it arrived when the collector had already given up its epoch or volume. Only a later sweep finds it.
    is_late: bool,
}

impl ErasureChecker {
    /// Registers a record, and returns its id and its value.
    pub fn on_send(&mut self, key: u8) -> (usize, Vec<u8>) {
        self.keys.push(key);
        let id = self.keys.len() - 1;
        (id, [VALUE_PREFIX, format!("{id};").as_bytes()].concat())
    }

    pub fn on_stored(&mut self, offset: i64, id: usize) {
        assert_eq!(*self.ids.entry(offset).or_insert(id), id, "two records have one offset: {offset} of {ERASABLE:?}");
        self.check_skip(offset);
    }

    /// Checks a record that a node has served, which knew of `known` erasures when it began to read.
    pub fn on_read(&mut self, offset: i64, value: &[u8], known: u64) {
        let id = ids_in(value).next().expect("a record that nobody sent");
        self.on_stored(offset, id);
        assert!(!self.is_erased(offset, known as usize), "an erased record was read: {offset}");
    }

    /// Checks that a consumer may pass these offsets.
    pub fn on_skip(&mut self, offsets: Range<i64>) {
        for offset in offsets {
            self.skipped.entry(offset).or_insert(self.erasures.len());
            self.check_skip(offset);
        }
    }

    fn check_skip(&self, offset: i64) {
        let count = self.skipped.get(&offset).filter(|_| self.ids.contains_key(&offset));
        assert!(count.is_none_or(|count| self.is_erased(offset, *count)), "a record was erased unasked: {offset}");
    }

    /// Whether one of the first `count` erasures covers the record that is known to be at `offset`.
    fn is_erased(&self, offset: i64, count: usize) -> bool {
        let key = self.keys[self.ids[&offset]];
        self.erasures[..count].iter().any(|(keys, end_offset)| keys.contains(&key) && offset < *end_offset)
    }

    /// The offset after the last record that is known to be stored.
    pub fn known_end(&self) -> i64 {
        self.ids.last_key_value().map_or(0, |(offset, _)| offset + 1)
    }

    /// Asserts that an erasure after the first `earlier` covers these keys up to `end_offset`.
    pub fn assert_erased(&self, keys: &BTreeSet<u8>, end_offset: i64, earlier: usize) {
        let covers = |(erased, end): &(BTreeSet<u8>, i64)| erased == keys && *end >= end_offset;
        assert!(self.erasures[earlier..].iter().any(covers), "an acknowledged erasure is not in the chain");
    }

    pub fn erasure_count(&self) -> usize {
        self.erasures.len()
    }

    /// `head` is the state before the PUT.
    pub fn on_put(&mut self, key: &str, bytes: &Bytes, head: &State) {
        let ids = BTreeSet::from_iter(plain_blocks(key, bytes).iter().flat_map(|block| ids_in(block)));
        let epoch = Object::parse(key).and_then(Object::epoch).or(keys::parse_inbox_object(key));
        let is_late = epoch.is_some_and(|epoch| epoch < head.floor())
            || keys::parse_commit(key).is_some_and(|slot| slot != head.next_slot());
        self.holders.extend((!ids.is_empty()).then(|| (key.to_owned(), Holder { ids, is_late })));
    }

    pub fn on_delete(&mut self, key: &str) {
        self.holders.remove(key);
    }

    pub fn on_fact(&mut self, fact: &Fact) {
        match fact {
            Fact::ErasureBegun(erasure) if erasure.topic == ERASABLE.topic() => {
                let hash = |key: u8| ErasedKeyHash::pack([ErasedKeyHash::of(erasure.topic, &[key])]);
                let is_named = |key: &u8| erasure.key_hashes.chunks(16).any(|named| named == hash(*key));
                self.erasures.push(((0..KEYS).filter(is_named).collect(), erasure.end_offset(ERASABLE.index).0));
            }
            Fact::ErasuresAdvanced(advanced)
                if advanced.topic == ERASABLE.topic() && advanced.stage() == ErasureStage::Collected =>
            {
                let left = self.holder_of_erased(advanced.through, |_, holder| !holder.is_late);
                assert_eq!(left, None, "an erasure is collected while an object has its records");
            }
            _ => {}
        }
    }

    /// Asserts that none of the objects that `head` refers to has a record of an erasure which is rewritten.
    pub fn assert_rewritten(&self, head: &State, referenced: impl FnOnce() -> BTreeSet<Object>) {
        let Some(erasures) = head.erasures(ERASABLE.topic()) else { return };
        let (count, referenced) = (erasures.reached(ErasureStage::Rewritten), referenced());
        let is_referenced =
            |key: &str, _: &Holder| Object::parse(key).is_some_and(|object| referenced.contains(&object));
        if let Some(key) = self.holder_of_erased(count, is_referenced) {
            let is_fresh = !head.all_topics().flat_map(|topic| topic.partitions()).all(|(_, partition)| {
                !partition.extents().any(|extent| extent.is_fresh() && Object::of(&extent.block).key() == key)
            });
            panic!("a {} still has erased records: {key}", if is_fresh { "fresh segment" } else { "live segment" });
        }
    }

    /// An object that `matters`, and that has a record which one of the first `count` erasures covers.
    fn holder_of_erased(&self, count: u64, matters: impl Fn(&str, &Holder) -> bool) -> Option<&str> {
        let erased = self.ids.iter().filter(|(offset, _)| self.is_erased(**offset, count as usize));
        let erased = BTreeSet::from_iter(erased.map(|(_, id)| *id));
        let mut holders = self.holders.iter().filter(|(key, holder)| matters(key, holder));
        holders.find(|(_, holder)| !holder.ids.is_disjoint(&erased)).map(|(key, _)| key.as_str())
    }

    /// Asserts that no object at all has an erased record, however late it came.
    pub fn assert_all_gone(&self) {
        let left = self.holder_of_erased(self.erasures.len() as u64, |_, _| true);
        assert_eq!(left, None, "a full scan has left erased records in the bucket");
    }
}

/// The ids of the records whose values are in `bytes`.
fn ids_in(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let starts = bytes.windows(VALUE_PREFIX.len()).enumerate().filter(|(_, window)| *window == VALUE_PREFIX);
    starts.filter_map(|(at, _)| {
        let digits = bytes[at + VALUE_PREFIX.len()..].split(|byte| *byte == b';').next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    })
}

/// The blocks of a sealed segment after decompression, or else the whole object.
fn plain_blocks(key: &str, bytes: &Bytes) -> Vec<Vec<u8>> {
    let (body, mut trailer) = bytes.split_at(bytes.len().saturating_sub(20));
    if !key.starts_with(keys::SEGMENTS) || trailer.get(12..16) != Some(b"SLTC") {
        return vec![bytes.to_vec()];
    }
    let (size_bytes, plain_bytes) = (trailer.get_u32() as usize, trailer.get_u32() as usize);
    let stored = &body[body.len() - size_bytes..];
    let plain = (plain_bytes != size_bytes).then(|| decompress_block(stored, plain_bytes).unwrap());
    let decode = |block: &StoredBlock| {
        let stored = &bytes[block.position as usize..][..block.size_bytes as usize];
        match block.plain_bytes {
            None => stored.to_vec(),
            Some(size_bytes) if block.is_repacked => siltlog_repack::unpack(stored, size_bytes as usize).unwrap(),
            Some(size_bytes) => decompress_block(stored, size_bytes as usize).unwrap(),
        }
    };
    Contents::decode(plain.as_deref().unwrap_or(stored)).unwrap().block_table.blocks.iter().map(decode).collect()
}

//! Erasures, which remove all the records that some keys have in a topic.
//!
//! The state never has a key, only its salted hash. It keeps the hashes for good, even once the topic is purged,
//! because a table, an export or a backup may have records that the log itself dropped long ago.

mod decide;
mod filter;
mod frozen;
mod salvage;
mod stages;

use std::hash::Hasher;
use std::sync::Arc;

use imbl::{OrdMap, Vector};
use siphasher::sip128::{Hasher128, SipHasher13};

pub(crate) use self::decide::decide_erase;
pub use self::filter::ErasureFilter;
pub(crate) use self::frozen::end_at_partition_ends;
pub(crate) use self::salvage::restart_after_loss;
pub(crate) use self::stages::{apply_advanced, apply_fenced, decide_advance, decide_fence, restart_all};
use crate::apply::{CommitInfo, require, require_known};
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
pub use crate::proto::erasures::*;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Offset, Request, Salvage, State, TopicId};

/// The most hashes in one erasure. A key that has a schema can take several.
pub const MAX_HASHES_PER_ERASURE: usize = 250_000;
/// The most ranges of offsets in one request. A search that finds more must join some.
pub const MAX_RANGES_PER_ERASURE: usize = 20_000;
/// The most bytes that all erasures take in a checkpoint.
pub const MAX_ERASURES_BYTES: u64 = 64 << 20;

const HASH_BYTES: usize = size_of::<u128>();

/// What the state keeps in place of an erased key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ErasedKeyHash(u128);

/// The erasures of one topic. A clone is cheap.
#[derive(Debug, Clone, PartialEq)]
pub struct TopicErasures {
    topic: TopicId,
    /// They are in order of number, and their `key_hashes` have been moved to `last_numbers`.
    list: Vector<Arc<Erasure>>,
    /// The last erasure of each key. It covers all that the key's earlier ones do, since partitions only grow.
    last_numbers: OrdMap<ErasedKeyHash, u64>,
}

/// The erasures' part of the state.
#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Erasures {
    by_topic: OrdMap<TopicId, TopicErasures>,
}

impl ErasedKeyHash {
    /// The topic's random id is the salt, so a reader hashes a key once however many erasures there are.
    pub fn of(topic: TopicId, key: &[u8]) -> Self {
        let mut hasher = SipHasher13::new_with_keys(topic.high, topic.low);
        hasher.write(key);
        Self(hasher.finish128().as_u128())
    }

    /// The first half of the hash, which is what an upsert table keeps for a key that has been deleted.
    pub fn prefix(self) -> u64 {
        (self.0 >> 64) as u64
    }

    /// The stored form of some hashes.
    pub fn pack(hashes: impl IntoIterator<Item = Self>) -> Vec<u8> {
        hashes.into_iter().flat_map(|hash| hash.0.to_be_bytes()).collect()
    }

    fn unpack(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks::<HASH_BYTES>().0.iter().map(|hash| Self(u128::from_be_bytes(*hash)))
    }
}

impl Erasure {
    /// The offset before which it erases its keys' records.
    pub fn end_offset(&self, partition: u32) -> Offset {
        Offset(self.end_offsets.get(partition as usize).copied().unwrap_or(0))
    }
}

impl TopicErasures {
    pub fn topic(&self) -> TopicId {
        self.topic
    }

    /// The erasures, oldest first. None is at a later stage than one before it.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Erasure> {
        self.list.iter().map(Arc::as_ref)
    }

    pub fn last(&self) -> &Erasure {
        self.list.back().expect("a topic is listed with its first erasure")
    }

    pub fn get(&self, number: u64) -> Option<&Erasure> {
        self.list.get(number.checked_sub(1)? as usize).map(Arc::as_ref)
    }

    /// The number of the last erasure that has reached `stage`, or 0.
    pub fn reached(&self, stage: ErasureStage) -> u64 {
        self.iter().rev().find(|erasure| erasure.stage() >= stage).map_or(0, |erasure| erasure.number)
    }

    /// The last erasure that names `key`.
    pub fn last_of_key(&self, key: &[u8]) -> Option<&Erasure> {
        self.get(*self.last_numbers.get(&ErasedKeyHash::of(self.topic, key))?)
    }

    /// The last erasure that names a key whose hash has this [prefix](ErasedKeyHash::prefix).
    pub fn last_of_prefix(&self, prefix: u64) -> Option<&Erasure> {
        let [first, last] = [0, u64::MAX].map(|rest| ErasedKeyHash(u128::from(prefix) << 64 | u128::from(rest)));
        self.get(self.last_numbers.range(first..=last).map(|(_, number)| *number).max()?)
    }

    /// Whether a record with this key and position is erased, whether or not the log still has it.
    pub fn covers(&self, partition: u32, offset: Offset, key: &[u8]) -> bool {
        self.last_of_key(key).is_some_and(|erasure| offset < erasure.end_offset(partition))
    }

    /// The erasures whose records the log may still have, newest first.
    pub fn uncollected(&self) -> impl Iterator<Item = &Erasure> {
        self.iter().rev().take_while(|erasure| erasure.stage() < ErasureStage::Collected)
    }

    /// The erasures with their hashes, as a checkpoint has them.
    fn store(&self) -> Vec<Erasure> {
        let mut stored = Vec::from_iter(self.iter().cloned());
        for (hash, number) in &self.last_numbers {
            stored[*number as usize - 1].key_hashes.extend(hash.0.to_be_bytes());
        }
        stored
    }

    /// About how many bytes a checkpoint spends on them.
    fn size_bytes(&self) -> u64 {
        let ranges: usize = self.uncollected().map(|erasure| erasure.ranges.len()).sum();
        let erasure_bytes = 64 + 4 * self.last().end_offsets.len();
        ((self.last_numbers.len() + ranges) * HASH_BYTES + self.list.len() * erasure_bytes) as u64
    }
}

impl Erasures {
    fn insert(&mut self, mut erasure: Erasure) -> Result<(), Contradiction> {
        require_known::<ErasureStage>(erasure.stage)?;
        let (topic, key_hashes) = (erasure.topic, std::mem::take(&mut erasure.key_hashes));
        let count = self.by_topic.get(&topic).map_or(0, |erasures| erasures.last().number);
        require(erasure.number == count + 1, "an erasure does not follow the one before it")?;
        let empty = || TopicErasures { topic, list: Vector::new(), last_numbers: OrdMap::new() };
        let erasures = self.by_topic.entry(topic).or_insert_with(empty);
        erasures.last_numbers.extend(ErasedKeyHash::unpack(&key_hashes).map(|hash| (hash, erasure.number)));
        erasures.list.push_back(Arc::new(erasure));
        Ok(())
    }

    fn size_bytes(&self) -> u64 {
        self.by_topic.values().map(TopicErasures::size_bytes).sum()
    }
}

impl State {
    /// The topic's erasures, if it has had any. They outlive the topic.
    pub fn erasures(&self, topic: TopicId) -> Option<&TopicErasures> {
        self.erasures.by_topic.get(&topic)
    }

    pub fn all_erasures(&self) -> impl Iterator<Item = &TopicErasures> {
        self.erasures.by_topic.values()
    }
}

pub(crate) fn apply_begun(state: &mut State, erasure: &Erasure) -> Result<(), Contradiction> {
    state.erasures.insert(erasure.clone())?;
    filter::install(state, erasure.topic)
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    fn store(&self, state: &State, checkpoint: &mut Checkpoint) {
        checkpoint.erasures = state.all_erasures().flat_map(TopicErasures::store).collect();
    }

    /// The topics must have been restored already, because their partitions get their filters here.
    fn restore(&self, state: &mut State, checkpoint: &mut Checkpoint) -> Result<(), Contradiction> {
        checkpoint.erasures.drain(..).try_for_each(|erasure| state.erasures.insert(erasure))?;
        state.erasures.by_topic.clone().keys().try_for_each(|topic| filter::install(state, *topic))
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.other_bytes += state.erasures.size_bytes();
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        match request {
            Request::EraseKeys(_) | Request::AdvanceErasures(_) | Request::FenceErasures(_) => FormatLevel::SECOND,
            _ => FormatLevel::FIRST,
        }
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        let Request::AdvanceErasures(advance) = request else { return Ok(()) };
        require_known::<ErasureStage>(advance.stage)
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        salvage::prepare(salvage, fact, commit);
    }
}

//! The directory of a key index, which describes each block's filter and says where the shards are.

use bytes::Bytes;
use prost::Message;

use super::gaps::GapReader;

/// The first thing that a look-up reads of a segment.
#[derive(Clone, PartialEq, Message)]
pub struct KeyDirectory {
    #[prost(message, repeated, tag = "1")]
    pub(super) groups: Vec<Group>,
    /// The version of the decoders that gave keys their JSON forms.
    #[prost(uint32, tag = "2")]
    pub(super) decoder_version: u32,
    /// The registry's schemas that keys were decoded with.
    #[prost(message, repeated, tag = "3")]
    pub(super) schemas: Vec<IndexedSchema>,
}

/// A registry's schema, as it was when the index was written.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct IndexedSchema {
    /// The magic byte, and the id or GUID, by which records name the schema.
    #[prost(bytes = "vec", tag = "1")]
    pub name: Vec<u8>,
    #[prost(fixed64, tag = "2")]
    pub fingerprint: u64,
}

/// Consecutive blocks of batches, whose filters are stored together.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Group {
    #[prost(message, repeated, tag = "1")]
    pub blocks: Vec<IndexedBlock>,
    /// The shards in the order of their buckets. There are none if `inline_shard` has all the buckets.
    #[prost(message, repeated, tag = "2")]
    pub shards: Vec<Shard>,
    #[prost(bytes = "bytes", tag = "3")]
    pub inline_shard: Bytes,
}

/// What the index knows of one block of batches.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct IndexedBlock {
    #[prost(uint64, tag = "1")]
    pub position: u64,
    /// How many numbers the block has in each bucket. They follow those of the group's earlier blocks.
    #[prost(uint32, tag = "2")]
    pub width: u32,
    /// The block has keys that are not in its filter, so every look-up reads it.
    #[prost(bool, tag = "3")]
    pub is_incomplete: bool,
    #[prost(bool, tag = "4")]
    pub has_decoded_keys: bool,
    /// See [`super::BlockKeys::least_unknown_schema`].
    #[prost(uint32, optional, tag = "5")]
    pub least_unknown_schema: Option<u32>,
}

/// A block of the segment that holds some of a group's buckets.
#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct Shard {
    /// The shard has the buckets after those of the one before, up to and including this one.
    #[prost(uint32, tag = "1")]
    pub last_bucket: u32,
    #[prost(uint64, tag = "2")]
    pub position: u64,
    #[prost(uint32, tag = "3")]
    pub size_bytes: u32,
    #[prost(fixed32, tag = "4")]
    pub crc32c: u32,
}

pub(super) const BUCKETS: usize = 256;
pub(super) const MALFORMED: &str = "its key index is malformed";

/// The bucket that holds a hash, which is the hash's top byte.
pub(super) fn bucket_of(hash: u64) -> u8 {
    (hash >> 56) as u8
}

impl KeyDirectory {
    /// Returns `None` unless `bytes` are a directory whose shards cover every bucket and lie within the segment.
    pub fn parse(bytes: Bytes, segment_bytes: u64) -> Option<Self> {
        let directory = Self::decode(bytes).ok()?;
        let is_inside = |shard: &Shard| {
            shard.size_bytes > 0 && shard.position.saturating_add(shard.size_bytes.into()) <= segment_bytes
        };
        let has_every_bucket = |group: &Group| {
            group.shards.is_sorted_by(|a, b| a.last_bucket < b.last_bucket)
                && group.shards.last().is_none_or(|last| last.last_bucket as usize == BUCKETS - 1)
                && group.shards.iter().all(is_inside)
        };
        let is_sound = !directory.groups.is_empty()
            && directory.groups.iter().all(has_every_bucket)
            && directory.blocks().is_sorted_by(|a, b| a.position < b.position);
        is_sound.then_some(directory)
    }

    /// The positions of the blocks whose filters have `hash`. `read_shard` is given the position and the size of each
    /// shard that is needed. Returns `None` if one cannot be read or is malformed.
    pub fn blocks_with(&self, hash: u64, read_shard: impl Fn(u64, u32) -> Option<Bytes>) -> Option<Vec<u64>> {
        let mut positions = Vec::new();
        for group in &self.groups {
            let shard = match group.shard_of(hash) {
                Some(shard) => read_shard(shard.position, shard.size_bytes)?,
                None => group.inline_shard.clone(),
            };
            let bucket = GapReader::split_shard(shard)?.into_iter().find(|(bucket, _)| *bucket == bucket_of(hash));
            let (mut numbers, mut base) = (bucket.unwrap_or_default().1.peekable(), 0);
            for block in group.blocks.iter().filter(|block| block.width > 0) {
                let wanted = base + block.number_of(hash);
                while numbers.next_if(|number| *number < wanted).is_some() {}
                positions.extend((numbers.peek() == Some(&wanted)).then_some(block.position));
                base += u64::from(block.width);
            }
        }
        Some(positions)
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &IndexedBlock> {
        self.groups.iter().flat_map(|group| &group.blocks)
    }
}

impl Group {
    /// The shard that has the bucket of `hash`, or `None` if that is the inline one.
    pub fn shard_of(&self, hash: u64) -> Option<&Shard> {
        self.shards.iter().find(|shard| shard.last_bucket >= bucket_of(hash).into())
    }
}

impl IndexedBlock {
    /// Scales the 32 bits of `hash` that follow its bucket to a number below the block's width.
    pub fn number_of(&self, hash: u64) -> u64 {
        (u64::from((hash >> 24) as u32) * u64::from(self.width)) >> 32
    }
}

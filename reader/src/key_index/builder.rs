//! Builds a segment's key index as its blocks are written, in a few megabytes however many keys they have.

use std::collections::BTreeSet;

use bytes::Bytes;
use prost::Message;
use siltlog_segment::checksum;

use super::directory::{BUCKETS, Group, IndexedBlock, IndexedSchema, KeyDirectory, Shard, bucket_of};
use super::gaps::GapWriter;

/// The keys of one block of batches.
#[derive(Debug, Default, Clone)]
pub struct BlockKeys {
    /// The hashes, sorted and without repeats.
    pub hashes: Vec<u64>,
    /// The block has keys that are not among the hashes.
    pub is_incomplete: bool,
    /// Some keys have a schema, so the hashes include those of their JSON forms.
    pub has_decoded_keys: bool,
    /// The registry's schemas that keys were decoded with.
    pub schemas: Vec<IndexedSchema>,
    /// The least id of a schema that a key names and that the registry did not have. A registry that has an id as
    /// great as this may give such a key a JSON form that is not among the hashes.
    pub least_unknown_schema: Option<u32>,
}

/// Takes the keys of a segment's blocks in order, and gives the blocks of its key index.
pub struct KeyIndexBuilder {
    directory: KeyDirectory,
    schemas: BTreeSet<IndexedSchema>,
    /// The blocks of the open group, and the sum of their widths.
    blocks: Vec<IndexedBlock>,
    width: u64,
    buckets: Vec<GapWriter>,
}

/// A filter has this many numbers for each key, so one block in this many is read in vain. It costs 10 bits a key.
const NUMBERS_PER_KEY: usize = 360;
/// A shard takes no more buckets once it has this much.
const SHARD_BYTES: usize = 4 << 10;
/// The last group is stored within the directory if it is no larger than this, which saves a look-up its second read.
const MAX_INLINE_BYTES: usize = 8 << 10;

impl KeyIndexBuilder {
    pub fn new(decoder_version: u32) -> Self {
        Self {
            directory: KeyDirectory { decoder_version, ..KeyDirectory::default() },
            schemas: BTreeSet::new(),
            blocks: Vec::new(),
            width: 0,
            buckets: vec![GapWriter::default(); BUCKETS],
        }
    }

    /// Adds the block at `position`. Every block of batches must be added, even if it has no key.
    pub fn add(&mut self, position: u64, keys: BlockKeys) {
        let BlockKeys { hashes, is_incomplete, has_decoded_keys, schemas, least_unknown_schema } = keys;
        let width = (hashes.len() * NUMBERS_PER_KEY).div_ceil(BUCKETS) as u32;
        let block = IndexedBlock { position, width, is_incomplete, has_decoded_keys, least_unknown_schema };
        for hash in hashes {
            self.buckets[usize::from(bucket_of(hash))].push(self.width + block.number_of(hash));
        }
        self.width += u64::from(width);
        self.blocks.push(block);
        self.schemas.extend(schemas);
    }

    /// Ends the open group if it has `group_bytes`. Returns its shards, which must be stored one after another from
    /// `position`.
    pub fn take_full_group(&mut self, group_bytes: usize, position: u64) -> Vec<Bytes> {
        if self.group_bytes() < group_bytes.max(1) { Vec::new() } else { self.end_group(position) }
    }

    /// Returns the last shards, which must be stored one after another from `position`, and the directory.
    pub fn finish(mut self, position: u64) -> (Vec<Bytes>, Bytes) {
        let shards = if self.group_bytes() > MAX_INLINE_BYTES {
            self.end_group(position)
        } else {
            let mut shard = Vec::new();
            (0..=u8::MAX).zip(&self.buckets).for_each(|(bucket, gaps)| gaps.write_into(bucket, &mut shard));
            self.directory.groups.push(Group { blocks: self.blocks, shards: Vec::new(), inline_shard: shard.into() });
            Vec::new()
        };
        self.directory.schemas = Vec::from_iter(self.schemas);
        (shards, self.directory.encode_to_vec().into())
    }

    fn group_bytes(&self) -> usize {
        self.buckets.iter().map(GapWriter::size_bytes).sum()
    }

    fn end_group(&mut self, mut position: u64) -> Vec<Bytes> {
        let mut group = Group { blocks: std::mem::take(&mut self.blocks), ..Group::default() };
        let (mut stored, mut shard) = (Vec::new(), Vec::new());
        for (bucket, gaps) in (0..=u8::MAX).zip(&mut self.buckets) {
            std::mem::take(gaps).write_into(bucket, &mut shard);
            if shard.len() >= SHARD_BYTES || (bucket == u8::MAX && !shard.is_empty()) {
                let size_bytes = shard.len() as u32;
                group.shards.push(Shard { last_bucket: bucket.into(), position, size_bytes, crc32c: checksum(&shard) });
                position += u64::from(size_bytes);
                stored.push(std::mem::take(&mut shard).into());
            }
        }
        // The last buckets may be empty, and every bucket must have a shard.
        group.shards.last_mut().expect("the group has keys").last_bucket = u8::MAX.into();
        self.directory.groups.push(group);
        self.width = 0;
        stored
    }
}

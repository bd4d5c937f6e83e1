//! Fuzzes a segment's key index. An input is the size of its shards in two bytes, the shards, and the directory.

use bytes::{Buf, Bytes};
use siltlog_reader::{BlockKeys, KeyDirectory, KeyIndexBuilder};
use siltlog_records::key_index::key_hash;

pub fn run(input: &[u8]) -> bool {
    let mut input = Bytes::copy_from_slice(input);
    let Some(size_bytes) = input.try_get_u16().ok().map(usize::from).filter(|size_bytes| *size_bytes <= input.len())
    else {
        return false;
    };
    let shards = input.split_to(size_bytes);
    let Some(directory) = KeyDirectory::parse(input, size_bytes as u64) else { return false };
    let read_shard = |position, size_bytes| Some(shards.slice(position as usize..).slice(..size_bytes as usize));
    [0, key_hash(&[0; 4]), u64::MAX].into_iter().all(|hash| directory.blocks_with(hash, read_shard).is_some())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let index = |keys_per_block: u32| {
        let mut builder = KeyIndexBuilder::new(1);
        for block in 0..3 {
            let mut hashes = Vec::from_iter((0..keys_per_block).map(|key| key_hash(&(key << block).to_be_bytes())));
            hashes.sort_unstable();
            builder.add(block, BlockKeys { hashes, has_decoded_keys: block == 1, ..BlockKeys::default() });
        }
        let (shards, directory) = builder.finish(0);
        let shards = shards.concat();
        [&(shards.len() as u16).to_be_bytes()[..], &shards, &directory].concat()
    };
    [0, 1, 40, 2300].map(index).into()
}

//! The index finds every block that has a hash, and few others, in about ten bits a key.

use bytes::Bytes;
use rand::prelude::*;

use super::*;

/// Indexes blocks of one byte each. Returns the object, its directory and the blocks' positions.
fn build(blocks: &[Vec<u64>]) -> (Bytes, KeyDirectory, Vec<u64>) {
    let (mut builder, mut object, mut positions) = (KeyIndexBuilder::new(1), Vec::new(), Vec::new());
    for hashes in blocks {
        let mut hashes = hashes.clone();
        hashes.sort_unstable();
        builder.add(*positions.push_mut(object.len() as u64), BlockKeys { hashes, ..BlockKeys::default() });
        object.push(0);
        object.extend(builder.take_full_group(4 << 20, object.len() as u64).concat());
    }
    let (shards, directory) = builder.finish(object.len() as u64);
    object.extend(shards.concat());
    object.extend(&directory);
    let directory = KeyDirectory::parse(directory, object.len() as u64).unwrap();
    (object.into(), directory, positions)
}

fn look_up(object: &Bytes, directory: &KeyDirectory, hash: u64) -> Vec<u64> {
    let read = |position, size_bytes| Some(object.slice(position as usize..).slice(..size_bytes as usize));
    directory.blocks_with(hash, read).unwrap()
}

#[test]
fn every_hash_is_found_in_its_block_however_the_hashes_are_spread() {
    for seed in 0..40 {
        let mut rng = StdRng::seed_from_u64(seed);
        // The masks crowd the hashes into the first bucket, into one number of each bucket, or into a few values.
        let mask = [u64::MAX, u64::MAX >> 8, 0xff << 56, 0x8100_0001_0000_0000][seed as usize % 4];
        let block = |rng: &mut StdRng| {
            let count = *[0, 1, 2, 30, 3000].choose(rng).unwrap();
            let mut hashes = Vec::from_iter((0..count).map(|_| rng.random::<u64>() & mask));
            hashes.extend(rng.random_bool(0.1).then_some(u64::MAX));
            hashes
        };
        let blocks = Vec::from_iter((0..=seed).map(|_| block(&mut rng)));
        let (object, directory, positions) = build(&blocks);
        for (hashes, position) in blocks.iter().zip(positions) {
            for hash in hashes.iter().rev().take(10) {
                assert!(look_up(&object, &directory, *hash).contains(&position), "seed {seed}");
            }
        }
    }
}

#[test]
fn a_large_index_has_several_groups_ten_bits_a_key_and_few_false_positives() {
    let mut rng = StdRng::seed_from_u64(1);
    let blocks = Vec::from_iter((0..1000).map(|_| Vec::from_iter((0..3500).map(|_| rng.random::<u64>()))));
    let (object, directory, positions) = build(&blocks);
    assert_eq!(directory.groups.len(), 2);
    assert!(object.len() * 8 < 3_500_000 * 101 / 10, "{} bytes", object.len());
    let mut false_count = 0;
    for (hashes, position) in blocks.iter().zip(positions).step_by(5) {
        let found = look_up(&object, &directory, hashes[0]);
        assert!(found.contains(&position));
        false_count += found.len() - 1;
    }
    assert!(false_count < 200 * 1000 / 300, "{false_count} blocks were read in vain");
}

#[test]
fn the_stored_form_does_not_change() {
    let (object, ..) = build(&[vec![0x0180 << 48, 0xffc0 << 48], vec![], vec![0x01ff << 48]]);
    let blocks = [0x0a, 2, 0x10, 3, 0x0a, 2, 0x08, 1, 0x0a, 4, 0x08, 2, 0x10, 2];
    // Bucket 1 has the numbers 1 and 4, and bucket 255 has the number 2.
    let shard = [0x1a, 9, 1, 3, 0b11, 0b1010, 0, 255, 2, 0b101, 0];
    assert_eq!(object[3..], [&[0x0a, 25][..], &blocks, &shard, &[0x10, 1]].concat());
}

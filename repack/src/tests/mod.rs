//! The tests build their blocks with `blocks`, which shares no code with the crate, and fill them from `samples`.

mod blocks;
mod damage;
mod fixture;
mod round_trip;
mod samples;
mod size;

use crate::{pack, unpack};

/// Packs a block, checks that it unpacks to the same bytes, and returns the packed form.
fn round_trip(plain: &[u8]) -> Vec<u8> {
    let packed = pack(plain, &samples::avro_layout).expect("the block is in the plain form");
    assert!(unpack(&packed, plain.len()).unwrap() == plain, "the block unpacks to other bytes");
    assert!(packed.len() <= 6 + zstd::bulk::compress(plain, 3).unwrap().len());
    packed
}

fn pack_without_layouts(plain: &[u8]) -> Option<Vec<u8>> {
    pack(plain, &|_| None)
}

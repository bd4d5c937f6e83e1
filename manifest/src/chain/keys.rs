//! The names of objects. Numbers are padded so that keys sort as the numbers do.

use std::ops::Range;

use crate::state::{Block, Home};
use crate::{SegmentId, Slot};

pub const COMMITS: &str = "manifest/commits";
pub const CHECKPOINTS: &str = "manifest/checkpoints";
pub const RETIRED: &str = "manifest/retired";
pub const SEGMENTS: &str = "segments";

pub fn volume(volume: u64) -> String {
    format!("{COMMITS}/{volume:010}")
}

pub fn commit(slot: Slot) -> String {
    format!("{}/{:010}", volume(slot.volume), slot.index)
}

pub fn checkpoint(volume: u64) -> String {
    format!("{CHECKPOINTS}/{volume:010}")
}

pub fn retired(volume: u64) -> String {
    format!("{RETIRED}/{volume:010}")
}

/// The epoch comes first, so that a listing finds the objects below the floor without reading any.
pub fn segment(epoch: u64, id: SegmentId) -> String {
    format!("{SEGMENTS}/{epoch:010}-{id}")
}

/// The object that holds a block, and the block's place in it.
pub fn block(block: &Block) -> (String, Range<u64>) {
    let (key, start) = match block.home {
        Home::Object { epoch } => (segment(epoch, block.segment), block.position),
        Home::Commit { slot, position } => (commit(slot), position + block.position),
    };
    (key, start..start + u64::from(block.size_bytes))
}

/// `None` for a stray object, such as a backup copy that an operator left beside the real one.
pub fn parse_commit(key: &str) -> Option<Slot> {
    let (volume, index) = key.strip_prefix(COMMITS)?.strip_prefix('/')?.split_once('/')?;
    Some(Slot { volume: volume.parse().ok()?, index: index.parse().ok()? }).filter(|slot| commit(*slot) == key)
}

pub fn parse_checkpoint(key: &str) -> Option<u64> {
    parse_volume(key, checkpoint)
}

pub fn parse_retired(key: &str) -> Option<u64> {
    parse_volume(key, retired)
}

fn parse_volume(key: &str, name: fn(u64) -> String) -> Option<u64> {
    key.rsplit_once('/')?.1.parse().ok().filter(|volume| name(*volume) == key)
}

//! The names of objects. Numbers are padded so that keys sort as the numbers do.

use std::ops::Range;

use siltlog_metadata::{Block, BlockLocation, Epoch, SegmentId, Slot};

pub const MANIFEST: &str = "manifest";
pub const COMMITS: &str = "manifest/commits";
pub const CHECKPOINTS: &str = "manifest/checkpoints";
pub const RETIRED: &str = "manifest/retired";
pub const SPARES: &str = "manifest/spares";
pub const PAGES: &str = "manifest/pages";
pub const INBOX: &str = "manifest/inbox";
pub const SEGMENTS: &str = "segments";
/// This object says that its location holds a backup, and so is no store.
pub const BACKUP_MARKER: &str = "siltlog-backup";
/// This object says that a restore to its location has begun.
pub const RESTORE_MARKER: &str = "siltlog-restore";

/// The folder that holds a volume's commits.
pub fn volume(volume: u64) -> String {
    format!("{COMMITS}/{volume:010}")
}

pub fn commit(slot: Slot) -> String {
    format!("{}/{:010}", volume(slot.volume), slot.index)
}

pub fn checkpoint(volume: u64) -> String {
    format!("{CHECKPOINTS}/{volume:010}")
}

/// A second copy of a checkpoint that can no longer be rebuilt from commits.
pub fn spare(volume: u64) -> String {
    format!("{SPARES}/{volume:010}")
}

/// The marker that says that a volume's commits may have been deleted.
pub fn retired(volume: u64) -> String {
    format!("{RETIRED}/{volume:010}")
}

/// The epoch comes first, so that a listing finds the objects below the floor without reading any.
pub fn segment(epoch: Epoch, id: SegmentId) -> String {
    format!("{SEGMENTS}/{epoch:010}-{id}")
}

pub fn page(epoch: Epoch, id: SegmentId) -> String {
    format!("{PAGES}/{epoch:010}-{id}")
}

/// A key that sorts just before the segments or pages of `epoch`. `folder` says which.
pub fn epoch_start(folder: &str, epoch: Epoch) -> String {
    format!("{folder}/{epoch:010}")
}

/// An object in the inbox. The epoch is that of its submissions, which cannot land once the floor has passed it.
pub fn inbox_object(epoch: Epoch, id: u128) -> String {
    format!("{INBOX}/{epoch:010}-{id:032x}")
}

/// The epoch of an object in the inbox.
pub fn parse_inbox_object(key: &str) -> Option<Epoch> {
    let (epoch, id) = key.rsplit_once('/')?.1.split_once('-')?;
    let id = u128::from_str_radix(id, 16).ok()?;
    epoch.parse().ok().map(Epoch).filter(|epoch| inbox_object(*epoch, id) == key)
}

/// An object that extents can point into.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Commit(Slot),
    Segment {
        epoch: Epoch,
        id: SegmentId,
    },
    Page {
        epoch: Epoch,
        id: SegmentId,
    },
    /// A transaction's marker is in no object until it is sealed. No key parses as this.
    TransactionMarker,
}

impl Object {
    /// The object that holds `block`.
    pub fn of(block: &Block) -> Self {
        match block.location {
            BlockLocation::Object { epoch } => Self::Segment { epoch, id: block.segment },
            BlockLocation::Sealed(ref sealed) => Self::Segment { epoch: sealed.epoch, id: block.segment },
            BlockLocation::Commit { slot, .. } => Self::Commit(slot),
            BlockLocation::Page { epoch } => Self::Page { epoch, id: block.segment },
            BlockLocation::Marker(_) => Self::TransactionMarker,
        }
    }

    /// Returns `None` for any key that is not exactly that of a commit, a segment or a page.
    pub fn parse(key: &str) -> Option<Self> {
        let uploaded = || {
            let (epoch, id) = key.rsplit_once('/')?.1.split_once('-')?;
            let (epoch, id) = (Epoch(epoch.parse().ok()?), u128::from_str_radix(id, 16).ok()?.into());
            [Self::Segment { epoch, id }, Self::Page { epoch, id }].into_iter().find(|object| object.key() == key)
        };
        parse_commit(key).map(Self::Commit).or_else(uploaded)
    }

    /// The epoch in which a segment or a page was uploaded.
    pub fn epoch(self) -> Option<Epoch> {
        if let Self::Segment { epoch, .. } | Self::Page { epoch, .. } = self { Some(epoch) } else { None }
    }

    pub fn key(self) -> String {
        match self {
            Self::Commit(slot) => commit(slot),
            Self::Segment { epoch, id } => segment(epoch, id),
            Self::Page { epoch, id } => page(epoch, id),
            Self::TransactionMarker => "a transaction's marker".into(),
        }
    }
}

/// The key of the object that holds a block, and the block's range of bytes in it.
pub fn block(block: &Block) -> (String, Range<u64>) {
    (Object::of(block).key(), block_range(block))
}

/// A block's range of bytes in the object that holds it.
pub fn block_range(block: &Block) -> Range<u64> {
    let start = block.position + if let BlockLocation::Commit { position, .. } = block.location { position } else { 0 };
    start..start + u64::from(block.size_bytes)
}

/// Returns `None` for a stray object, such as a backup copy that an operator left beside the real one.
pub fn parse_commit(key: &str) -> Option<Slot> {
    let (volume, index) = key.strip_prefix(COMMITS)?.strip_prefix('/')?.split_once('/')?;
    Some(Slot { volume: volume.parse().ok()?, index: index.parse().ok()? }).filter(|slot| commit(*slot) == key)
}

pub fn parse_checkpoint(key: &str) -> Option<u64> {
    parse_volume(key, checkpoint)
}

pub fn parse_spare(key: &str) -> Option<u64> {
    parse_volume(key, spare)
}

/// The volume whose commits are in the folder at `key`.
pub fn parse_volume_folder(key: &str) -> Option<u64> {
    parse_volume(key, volume)
}

pub fn parse_retired(key: &str) -> Option<u64> {
    parse_volume(key, retired)
}

/// The volume for which `name` gives exactly `key`.
fn parse_volume(key: &str, name: fn(u64) -> String) -> Option<u64> {
    key.rsplit_once('/')?.1.parse().ok().filter(|volume| name(*volume) == key)
}

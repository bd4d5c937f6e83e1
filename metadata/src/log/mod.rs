//! The records of each partition, as an index of extents, and the three things that change them: appends, trims and the
//! compactor's swaps.

mod append;
mod block_table;
mod extent;
mod extent_map;
mod marker;
mod mirrored;
mod packed_extents;
mod partition;
mod salvage;
mod storage_class;
mod swap;
mod trim;

pub(crate) use self::append::{PartitionDrafts, apply_appended, decide_append};
pub use self::block_table::{BlockTableBuilder, DecodedBlocks};
pub use self::extent::{Block, BlockLocation, Extent, Sealed, Totals};
pub use self::marker::MARKER_BYTES;
pub use self::partition::Partition;
pub(crate) use self::partition::PartitionCounts;
pub(crate) use self::salvage::{close_gaps, extend_partition, retained_gaps};
pub use self::swap::Replacement;
pub(crate) use self::swap::{apply_swapped, decide_swap};
pub(crate) use self::trim::{AcceptedCut, apply_trimmed, decide_expire, decide_trim};
use crate::apply::CommitInfo;
use crate::checkpoint::CheckpointSize;
use crate::feature::Feature;
pub use crate::proto::extents::*;
pub use crate::proto::log::*;
use crate::{Checkpoint, Contradiction, Fact, FormatLevel, Request, Salvage, State, Topic};

impl State {
    /// The number of extents that the state itself holds. Those in footers and pages do not count.
    pub fn extent_count(&self) -> u64 {
        self.topics.counts.extents
    }

    /// The number of extents that have not been sealed.
    pub fn fresh_count(&self) -> u64 {
        self.topics.counts.fresh_extents
    }

    /// Whether the topic's history is repacked, which takes both its setting and a store of format level 2.
    pub fn repacks(&self, topic: &Topic) -> bool {
        topic.config.repacks && self.format_level() >= FormatLevel::SECOND
    }
}

pub(crate) struct Hooks;

impl Feature for Hooks {
    // Partitions are checkpointed inside their topics, through `Partition::store` and `Partition::restore`.
    fn store(&self, _: &State, _: &mut Checkpoint) {}

    fn restore(&self, _: &mut State, _: &mut Checkpoint) -> Result<(), Contradiction> {
        Ok(())
    }

    fn measure(&self, state: &State, size: &mut CheckpointSize) {
        size.small_entries += state.extent_count();
    }

    fn check_forwarded(&self, request: &Request) -> Result<(), Contradiction> {
        match request {
            Request::AppendSegment(segment) => segment.blocks.iter().try_for_each(BlockInfo::check),
            Request::Swap(swap) => swap.open().map(drop),
            _ => Ok(()),
        }
    }

    fn required_level(&self, request: &Request) -> FormatLevel {
        match request {
            Request::Swap(swap) if swap.block_table.has_repacked() => FormatLevel::SECOND,
            _ => FormatLevel::FIRST,
        }
    }

    fn prepare_salvage(&self, salvage: &mut Salvage, fact: &Fact, commit: CommitInfo) {
        salvage::prepare(salvage, fact, commit);
    }

    fn split_for_salvage(&self, fact: &Fact) -> Option<Vec<Fact>> {
        let Fact::Swapped(Swapped { block_table, replaced }) = fact else { return None };
        let alone =
            |replaced: &Replaced| Swapped { block_table: block_table.clone(), replaced: vec![replaced.clone()] };
        Some(replaced.iter().map(alone).map(Fact::Swapped).collect())
    }
}

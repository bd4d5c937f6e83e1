//! Turns the state into a checkpoint and back, and says how often one is worth writing.

use crate::feature::FEATURES;
pub use crate::proto::checkpoint::Checkpoint;
use crate::proto::checkpoint::RecentCommit;
use crate::{Contradiction, State};

/// A volume has at least one commit for this many small entries. Otherwise the bytes written as checkpoints would grow
/// with the square of the log's length.
const SMALL_ENTRIES_PER_COMMIT: u64 = 200;
/// A volume also has at least one commit for this many large entries.
const LARGE_ENTRIES_PER_COMMIT: u64 = 25;
/// About how much memory a large entry takes.
const LARGE_ENTRY_BYTES: u64 = 256;

/// An estimate of a checkpoint's size, to which each feature adds its share.
#[derive(Default)]
pub(crate) struct CheckpointSize {
    /// Counts extents, partitions and other entries of about their size.
    pub small_entries: u64,
    /// Counts entries such as producers and ACLs. Each takes several times the bytes of an extent, and sealing and
    /// paging never take them out of the state.
    pub large_entries: u64,
    /// The memory taken by features that count their bytes instead of their entries.
    pub other_bytes: u64,
}

impl State {
    /// How many commits a volume must have to be worth a checkpoint of this state.
    pub(crate) fn commits_per_checkpoint(&self) -> u64 {
        let mut size = CheckpointSize::default();
        FEATURES.iter().for_each(|feature| feature.measure(self, &mut size));
        let large_entries = size.large_entries + size.other_bytes / LARGE_ENTRY_BYTES;
        size.small_entries / SMALL_ENTRIES_PER_COMMIT + large_entries / LARGE_ENTRIES_PER_COMMIT
    }

    /// The checkpoint of this state, less its extents and their block table.
    pub(crate) fn store_without_extents(&self) -> Checkpoint {
        let mut checkpoint = Checkpoint {
            next_slot: self.next_slot,
            last_commit: self.last_commit,
            last_commit_ms: self.last_commit_ms,
            recent_commits: self.recent_commits.iter().map(|&(slot, id)| RecentCommit { slot, id }).collect(),
            ..Checkpoint::default()
        };
        FEATURES.iter().for_each(|feature| feature.store(self, &mut checkpoint));
        checkpoint
    }

    pub(crate) fn restore_without_extents(mut checkpoint: Checkpoint) -> Result<Self, Contradiction> {
        let mut state = Self {
            next_slot: checkpoint.next_slot,
            last_commit: checkpoint.last_commit,
            last_commit_ms: checkpoint.last_commit_ms,
            recent_commits: checkpoint.recent_commits.iter().map(|commit| (commit.slot, commit.id)).collect(),
            ..Self::default()
        };
        FEATURES.iter().try_for_each(|feature| feature.restore(&mut state, &mut checkpoint))?;
        Ok(state)
    }
}

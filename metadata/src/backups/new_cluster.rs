//! Turns a state from a backup into the first checkpoint of a new store.
//!
//! The new store's chain starts again, so that it needs one `retired` marker and not one for each volume of the old
//! store. Every slot that the state remembers must therefore be moved to before the new store's first commit.

use crate::checkpoint::Checkpoint;
use crate::groups::{GroupState, StoredGroup};
use crate::proto::checkpoint::RecentCommit;
use crate::proto::extents::stored_object::Location;
use crate::tables::Table;
use crate::{ClusterId, Epoch, Slot, State};

impl State {
    /// The epoch of the fresh segments that take the place of inline ones in a new cluster.
    pub const EPOCH_OF_INLINE_SEGMENTS: Epoch = Epoch::ZERO;

    /// This state as the end of volume 0 of the new cluster `id`, whose epoch is later than `latest_epoch`.
    ///
    /// It refers to no commit. Each inline segment must be stored as a fresh segment with the same id, in
    /// [`Self::EPOCH_OF_INLINE_SEGMENTS`].
    pub fn as_new_cluster(&self, id: ClusterId, latest_epoch: Epoch, now_ms: i64) -> Self {
        let first = Slot::default();
        let mut checkpoint = Checkpoint {
            cluster: Some(id),
            next_slot: first.next(true),
            recent_commits: vec![RecentCommit { slot: first, id: self.last_commit }],
            writers: Vec::new(),
            sequencer: None,
            claims: Vec::new(),
            collection: None,
            backups: Vec::new(),
            ..Checkpoint::from(self)
        };
        checkpoint.epoch.number = self.epoch().max(latest_epoch).0;
        for object in &mut checkpoint.block_table.objects {
            if let Some(location @ Location::Inline(_)) = &mut object.location {
                *location = Location::FreshInEpoch(Self::EPOCH_OF_INLINE_SEGMENTS.0);
            }
        }
        let partitions = checkpoint.topics.iter_mut().flat_map(|topic| &mut topic.partitions);
        partitions.flat_map(|partition| &mut partition.producers).for_each(|producer| producer.last_write_volume = 0);
        for transaction in &mut checkpoint.transactions.transactions {
            (transaction.began_in, transaction.last_request_in) = (transaction.began_in.and(Some(first)), first);
        }
        for erasure in &mut checkpoint.erasures {
            (erasure.slot, erasure.fence) = (first, erasure.fence.and(Some(first)));
        }
        checkpoint.groups.iter_mut().for_each(|group| remove_members(group, now_ms));
        checkpoint.tables = self.tables().map(without_files).collect();
        let mut state = Self::try_from(checkpoint).expect("none of these changes can make a state contradict itself");
        state.sessions.end_all(0, now_ms);
        state
    }
}

fn remove_members(group: &mut StoredGroup, now_ms: i64) {
    (group.last_committer, group.last_committed_in, group.other_committed_in) = (None, None, None);
    if !std::mem::take(&mut group.members).is_empty() {
        // Offsets expire from the time at which the last member left, which must not be long ago already.
        group.changed_ms = now_ms;
        group.metadata.set_state(GroupState::Empty);
        group.metadata.leader.clear();
    }
}

/// A table that has read nothing, so that it is built again and retention waits for that.
fn without_files(table: &Table) -> Table {
    const SUFFIX: &str = " (before the restore)";
    let Table { mut definition, generation, topic_name, .. } = table.clone();
    // A copy on another host may have the original's very path, and would then write to the original's table.
    if definition.location.is_some() && !definition.store_url.ends_with(SUFFIX) {
        definition.store_url.push_str(SUFFIX);
    }
    Table { definition, generation, topic_name, ..Table::default() }
}

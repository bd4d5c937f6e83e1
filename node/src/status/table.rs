//! The latest status of each node, whether it is running or not. Nothing here does I/O.
//!
//! Only a node itself changes its status, and it numbers each change, so tables can be merged in any order.

use std::collections::BTreeMap;

use siltlog_admin::{Bill, month_of};
use siltlog_cluster::protocol::status::{NodeStatus, StorageCost};
use siltlog_metadata::NodeId;
use tokio::time::Instant;

/// One node's copy of all the statuses.
#[derive(Default)]
pub(super) struct StatusTable {
    entries: BTreeMap<NodeId, Entry>,
    /// Counts the changes to this copy.
    version: u64,
}

struct Entry {
    status: NodeStatus,
    received_at: Instant,
    /// The table's version when the status came.
    version: u64,
}

/// Every restart adds an entry. Beyond this many, the entries of the stopped nodes with the fewest requests are
/// dropped.
const MAX_ENTRIES: usize = 10_000;

impl StatusTable {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn get(&self, id: NodeId) -> Option<NodeStatus> {
        self.entries.get(&id).map(Entry::aged)
    }

    /// The statuses that have come since the table had `version`. Version 0 gives them all.
    pub fn changed_since(&self, version: u64) -> Vec<NodeStatus> {
        self.entries.values().filter(|entry| entry.version > version).map(Entry::aged).collect()
    }

    /// The result of the most recent listing of the bucket.
    pub fn storage(&self) -> Option<StorageCost> {
        self.entries.values().filter_map(Entry::aged_storage).min_by_key(|storage| storage.age_ms)
    }

    /// Keeps `status` if it is newer than the one that the table has for its node.
    pub fn merge(&mut self, status: NodeStatus) {
        if self.entries.get(&status.node.id).is_none_or(|known| known.status.sequence < status.sequence) {
            self.version += 1;
            self.entries.insert(status.node.id, Entry { status, received_at: Instant::now(), version: self.version });
        }
    }

    /// Forgets the nodes that no longer count towards the month's requests or their pace.
    pub fn expire(&mut self, now_ms: i64) {
        let (month, window_ms) = (month_of(now_ms), Bill::PACE_WINDOW.as_millis() as u64);
        self.entries.retain(|_, entry| entry.status.since_ms >= month.start || entry.age_ms() < window_ms);
        if let Some(excess) = self.entries.len().checked_sub(MAX_ENTRIES) {
            let mut unlisted = self.changed_since(0);
            unlisted.retain(|status| !status.is_listed());
            unlisted.sort_by_key(|status| (status.writes, status.reads));
            unlisted.iter().take(excess).for_each(|status| _ = self.entries.remove(&status.node.id));
        }
    }
}

impl Entry {
    /// The status, with the time that it has spent in this table added to its ages.
    fn aged(&self) -> NodeStatus {
        NodeStatus { age_ms: self.age_ms(), storage: self.aged_storage(), ..self.status.clone() }
    }

    fn aged_storage(&self) -> Option<StorageCost> {
        self.status
            .storage
            .map(|storage| StorageCost { age_ms: storage.age_ms.saturating_add(self.elapsed_ms()), ..storage })
    }

    fn age_ms(&self) -> u64 {
        self.status.age_ms.saturating_add(self.elapsed_ms())
    }

    fn elapsed_ms(&self) -> u64 {
        self.received_at.elapsed().as_millis() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use siltlog_metadata::NodeInfo;

    use super::*;

    const NEW_YEAR_MS: i64 = 1_798_761_600_000;

    fn status(id: u128, sequence: u64) -> NodeStatus {
        let node = NodeInfo { id: id.into(), ..NodeInfo::default() };
        NodeStatus { node, sequence, since_ms: NEW_YEAR_MS - 1, writes: id as u64, ..NodeStatus::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_node_ages_wherever_its_status_goes_and_stays_in_the_bill_to_the_end_of_the_month() {
        let (mut first, mut second) = (StatusTable::default(), StatusTable::default());
        [status(1, 2), status(1, 1)].into_iter().for_each(|status| first.merge(status));
        tokio::time::advance(Duration::from_secs(20)).await;
        first.changed_since(0).into_iter().for_each(|status| second.merge(status));
        assert_eq!(first.changed_since(first.version()), []);
        let seen = second.get(1.into()).unwrap();
        assert_eq!((seen.sequence, seen.is_reporting(), seen.is_listed()), (2, false, true));

        tokio::time::advance(Bill::PACE_WINDOW).await;
        second.expire(NEW_YEAR_MS - 1);
        assert!(!second.get(1.into()).unwrap().is_listed());
        second.expire(NEW_YEAR_MS);
        assert_eq!(second.get(1.into()), None);
    }

    #[tokio::test]
    async fn endless_restarts_push_out_the_stopped_nodes_with_the_fewest_requests() {
        let mut table = StatusTable::default();
        (0..MAX_ENTRIES as u128 + 2).for_each(|id| table.merge(NodeStatus { has_stopped: id > 0, ..status(id, 1) }));
        table.expire(NEW_YEAR_MS - 1);
        assert_eq!([0, 1, 2, 3].map(|id: u128| table.get(id.into()).is_some()), [true, false, false, true]);
    }
}

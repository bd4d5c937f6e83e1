//! The latest status of each node, running or not. No I/O.
//!
//! Only a node itself changes its status, and numbers each change, so tables can be merged in any order. A status carries
//! its age instead of a time, so that a wrong clock does not make a node look dead or alive.

use std::collections::BTreeMap;
use std::time::Duration;

use prost::Message;
use siltlog_admin::{Bill, NodeRequests, RequestCounts, month_of};
use siltlog_metadata::{NodeId, NodeInfo};
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Table {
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

#[derive(Clone, PartialEq, Message)]
pub(crate) struct NodeStatus {
    #[prost(message, required, tag = "1")]
    pub member: NodeInfo,
    /// A status with a greater one is newer.
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    /// How long ago the node made this status.
    #[prost(uint64, tag = "3")]
    pub age_ms: u64,
    #[prost(bool, tag = "4")]
    pub is_compactor: bool,
    /// It has stopped in good order, so its counts are final.
    #[prost(bool, tag = "5")]
    pub has_stopped: bool,
    /// The last listing that it made.
    #[prost(message, optional, tag = "6")]
    pub storage: Option<Storage>,
    // The rest are the fields of `NodeRequests`.
    #[prost(int64, tag = "7")]
    pub since_ms: i64,
    #[prost(uint64, tag = "8")]
    pub writes: u64,
    #[prost(uint64, tag = "9")]
    pub reads: u64,
    #[prost(uint64, tag = "10")]
    pub recent_writes: u64,
    #[prost(uint64, tag = "11")]
    pub recent_reads: u64,
    #[prost(uint64, tag = "12")]
    pub recent_span_ms: u64,
}

/// What a listing of the bucket has found.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Storage {
    #[prost(double, tag = "1")]
    pub dollars_per_month: f64,
    /// By the clock of the node that made it.
    #[prost(int64, tag = "2")]
    pub listed_ms: i64,
    #[prost(uint64, tag = "3")]
    age_ms: u64,
    /// The age at which another is due.
    #[prost(uint64, tag = "4")]
    life_ms: u64,
}

/// A status takes up to two intervals to reach every node, and a call that times out adds a third.
const REPORTING_MS: u64 = 15_000;
/// A node that falls silent without saying that it stops is listed for this long.
const LISTED_MS: u64 = 60_000;
/// Every restart adds an entry. Past this many, those of stopped nodes with the fewest requests go.
const MAX_ENTRIES: usize = 10_000;

impl Table {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn get(&self, id: NodeId) -> Option<NodeStatus> {
        self.entries.get(&id).map(Entry::aged)
    }

    pub fn changed_since(&self, version: u64) -> Vec<NodeStatus> {
        self.entries.values().filter(|entry| entry.version > version).map(Entry::aged).collect()
    }

    pub fn storage(&self) -> Option<Storage> {
        self.entries.values().filter_map(Entry::aged_storage).min_by_key(|storage| storage.age_ms)
    }

    pub fn merge(&mut self, status: NodeStatus) {
        if self.entries.get(&status.member.id).is_none_or(|known| known.status.sequence < status.sequence) {
            self.version += 1;
            self.entries.insert(status.member.id, Entry { status, received_at: Instant::now(), version: self.version });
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
            unlisted.iter().take(excess).for_each(|status| _ = self.entries.remove(&status.member.id));
        }
    }
}

impl Entry {
    fn aged(&self) -> NodeStatus {
        NodeStatus { age_ms: self.age_ms(), storage: self.aged_storage(), ..self.status.clone() }
    }

    fn aged_storage(&self) -> Option<Storage> {
        self.status.storage.map(|storage| Storage { age_ms: storage.age_ms.saturating_add(self.held_ms()), ..storage })
    }

    fn age_ms(&self) -> u64 {
        self.status.age_ms.saturating_add(self.held_ms())
    }

    fn held_ms(&self) -> u64 {
        self.received_at.elapsed().as_millis() as u64
    }
}

impl NodeStatus {
    /// A status with nothing but these counts.
    pub(super) fn counting(requests: NodeRequests) -> Self {
        Self {
            since_ms: requests.since_ms,
            writes: requests.this_month.writes,
            reads: requests.this_month.reads,
            recent_writes: requests.recent.writes,
            recent_reads: requests.recent.reads,
            recent_span_ms: requests.recent_span.as_millis() as u64,
            ..Self::default()
        }
    }

    pub fn requests(&self) -> NodeRequests {
        NodeRequests {
            since_ms: self.since_ms,
            this_month: RequestCounts { writes: self.writes, reads: self.reads },
            recent: RequestCounts { writes: self.recent_writes, reads: self.recent_reads },
            recent_span: Duration::from_millis(self.recent_span_ms),
            stopped_for: Duration::from_millis(if self.is_reporting() { 0 } else { self.age_ms }),
        }
    }

    pub fn is_reporting(&self) -> bool {
        !self.has_stopped && self.age_ms < REPORTING_MS
    }

    /// Whether it belongs in a list of the cluster's nodes.
    pub fn is_listed(&self) -> bool {
        !self.has_stopped && self.age_ms < LISTED_MS
    }
}

impl Storage {
    pub fn new(dollars_per_month: f64, listed_ms: i64, life: Duration) -> Self {
        Self { dollars_per_month, listed_ms, age_ms: 0, life_ms: life.as_millis() as u64 }
    }

    pub fn is_current(&self) -> bool {
        self.age_ms < self.life_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEW_YEAR_MS: i64 = 1_798_761_600_000;

    fn status(id: u128, sequence: u64) -> NodeStatus {
        let member = NodeInfo { id: id.into(), ..NodeInfo::default() };
        NodeStatus { member, sequence, since_ms: NEW_YEAR_MS - 1, writes: id as u64, ..NodeStatus::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_node_ages_wherever_its_status_goes_and_stays_in_the_bill_to_the_end_of_the_month() {
        let (mut first, mut second) = (Table::default(), Table::default());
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
        let mut table = Table::default();
        (0..MAX_ENTRIES as u128 + 2).for_each(|id| table.merge(NodeStatus { has_stopped: id > 0, ..status(id, 1) }));
        table.expire(NEW_YEAR_MS - 1);
        assert_eq!([0, 1, 2, 3].map(|id: u128| table.get(id.into()).is_some()), [true, false, false, true]);
    }
}

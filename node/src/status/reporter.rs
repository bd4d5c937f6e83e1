//! Keeps this node's own status up to date, and exchanges statuses with another node.

use std::time::Duration;

use prost::Message;
use siltlog_admin::RequestCounts;
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::protocol::status::{NodeStatus, StatusExchange, StorageCost};
use siltlog_metadata::{FormatLevel, NodeInfo};
use tokio::time::{sleep, timeout};

use super::own_counts::OwnCounts;
use crate::node::Node;

const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

impl Node {
    /// The latest status of every node that is known here, in order of id.
    pub fn statuses(&self) -> Vec<NodeStatus> {
        self.statuses.0.lock().replica.table.changed_since(0)
    }

    /// What the latest listing of the bucket has found, whichever node made it.
    pub fn storage_cost(&self) -> Option<StorageCost> {
        self.statuses.0.lock().replica.table.storage()
    }

    /// Shares what this node's listing of the bucket has found, so that the others need not list it too.
    pub fn set_storage_cost(&self, cost: StorageCost) {
        self.update_own_status(Some(cost));
    }

    pub(crate) async fn report_status_forever(self) {
        loop {
            self.report_status().await;
            sleep(REPORT_INTERVAL).await;
        }
    }

    /// Leaves this node's final counts with another node, so that they stay in the bill.
    pub(crate) async fn report_stopped(&self) {
        self.statuses.0.lock().has_stopped = true;
        self.report_status().await;
    }

    /// The status keeps this node's last listing, unless `storage` is a new one.
    fn update_own_status(&self, storage: Option<StorageCost>) {
        let known = &mut *self.statuses.0.lock();
        let (now_ms, counts) = (self.manifest.host().now_ms(), RequestCounts::of(self.manifest.store().meter()));
        let requests = known.own.get_or_insert_with(|| OwnCounts::new(now_ms)).advance(counts, now_ms);
        let last = known.replica.table.get(self.me.id).unwrap_or_default();
        known.replica.table.merge(NodeStatus {
            node: NodeInfo::clone(&self.me),
            sequence: last.sequence + 1,
            age_ms: 0,
            is_compactor: self.is_compactor,
            has_stopped: known.has_stopped,
            storage: storage.or(last.storage),
            since_ms: requests.since_ms,
            writes: requests.this_month.writes,
            reads: requests.this_month.reads,
            recent_writes: requests.recent.writes,
            recent_reads: requests.recent.reads,
            recent_span_ms: requests.recent_span.as_millis() as u64,
        });
        known.replica.table.expire(now_ms);
    }

    async fn report_status(&self) {
        self.update_own_status(None);
        // These nodes are known to have this node's store. Those of the first release would not understand the call.
        let mut peers = self.cluster.nodes();
        peers.retain(|peer| peer.id.format_level() > FormatLevel::FIRST);
        peers.sort_by_key(|peer| peer.id);
        for peer in peers.iter().take_while(|peer| peer.id != self.me.id) {
            if self.exchange_statuses(peer).await.is_some() {
                return;
            }
        }
    }

    async fn exchange_statuses(&self, peer: &NodeInfo) -> Option<()> {
        let (call, partner) = self.statuses.0.lock().replica.call(peer.id);
        let answer = timeout(CALL_TIMEOUT, self.network.call(peer, PeerApi::Status, call.encode_to_vec().into())).await;
        let answer = StatusExchange::decode(answer.ok()?.ok()?).ok()?;
        self.statuses.0.lock().replica.finish(partner, answer);
        Some(())
    }
}

//! Nodes tell each other their roles and what they have asked of the store, so that each can list them all and show the
//! same bill. Nothing of this is stored, and nothing but reports depends on it.
//!
//! Every two seconds a node exchanges news with the server that has the lowest id among those that answer it. That server
//! so hears from everyone, and everyone keeps a whole copy, so any server can take its place.

mod exchange;
mod own;
mod table;

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use siltlog_admin::RequestCounts;
use siltlog_metadata::{FormatLevel, NodeInfo};
use tokio::time::{sleep, timeout};

use self::exchange::{Exchange, Replica};
use self::own::OwnCounts;
pub(crate) use self::table::{NodeStatus, Storage};
use super::PeerApi;
use crate::Node;

/// What this node knows of every node, itself included.
#[derive(Default)]
pub struct Statuses(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    replica: Replica,
    own: Option<OwnCounts>,
    has_stopped: bool,
}

const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

impl Statuses {
    /// By id.
    pub(crate) fn all(&self) -> Vec<NodeStatus> {
        self.0.lock().replica.table.changed_since(0)
    }

    /// The latest listing of the bucket that any node has made.
    pub(crate) fn storage(&self) -> Option<Storage> {
        self.0.lock().replica.table.storage()
    }

    pub(crate) fn note_storage(&self, node: &Node, storage: Storage) {
        self.0.lock().update_own(node, Some(storage));
    }
}

impl Inner {
    /// Keeps this node's last listing, unless `storage` is a new one.
    fn update_own(&mut self, node: &Node, storage: Option<Storage>) {
        let (now_ms, counts) = (node.manifest.host().now_ms(), RequestCounts::of(node.manifest.store().meter()));
        let requests = self.own.get_or_insert_with(|| OwnCounts::new(now_ms)).advance(counts, now_ms);
        let last = self.replica.table.get(node.me.id).unwrap_or_default();
        self.replica.table.merge(NodeStatus {
            member: NodeInfo::clone(&node.me),
            sequence: last.sequence + 1,
            is_compactor: node.meters.has_compactor,
            has_stopped: self.has_stopped,
            storage: storage.or(last.storage),
            ..NodeStatus::counting(requests)
        });
        self.replica.table.expire(now_ms);
    }
}

pub async fn report_for_ever(node: Node) {
    loop {
        report(&node).await;
        sleep(REPORT_INTERVAL).await;
    }
}

/// Leaves this node's final counts with another, so that they stay in the bill. Call it once the node has closed.
pub async fn report_stopped(node: &Node) {
    node.statuses.0.lock().has_stopped = true;
    report(node).await;
}

async fn report(node: &Node) {
    node.statuses.0.lock().update_own(node, None);
    // These are known to have this node's store. Those of the first release would not understand the call.
    let mut servers = node.manifest.servers();
    servers.retain(|server| server.id.format_level() > FormatLevel::FIRST);
    servers.sort_by_key(|server| server.id);
    for server in servers.iter().take_while(|server| server.id != node.me.id) {
        if exchange(node, server).await.is_some() {
            return;
        }
    }
}

async fn exchange(node: &Node, server: &NodeInfo) -> Option<()> {
    let (call, called) = node.statuses.0.lock().replica.call(server.id);
    let answer = timeout(CALL_TIMEOUT, node.channel.ask(server, PeerApi::Status, call.encode_to_vec().into())).await;
    let answer = Exchange::decode(answer.ok()?.ok()?).ok()?;
    node.statuses.0.lock().replica.finish(called, answer);
    Some(())
}

pub(super) fn answer(node: &Node, message: Bytes) -> Result<Bytes, prost::DecodeError> {
    let call = Exchange::decode(message)?;
    Ok(node.statuses.0.lock().replica.answer(call).encode_to_vec().into())
}

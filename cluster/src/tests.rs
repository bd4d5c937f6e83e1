//! Nodes that call each other in memory, in virtual time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::{FormatLevel, NodeId, NodeInfo, Request};
use siltlog_store::Access;
use siltlog_store::RequestKind::{Get, Put};
use siltlog_store::faulty::Bucket;
use tokio::time::{sleep, timeout};

use crate::protocol::PeerApi;
use crate::{Cluster, ClusterOptions, Network, PeerError};

/// The nodes that can be called.
#[derive(Clone, Default)]
struct TestNetwork(Arc<Mutex<BTreeMap<NodeId, Cluster>>>);

impl Network for TestNetwork {
    fn call(&self, to: &NodeInfo, _: PeerApi, message: Bytes) -> BoxFuture<'static, Result<Bytes, PeerError>> {
        let node = self.0.lock().get(&to.id).cloned();
        Box::pin(async move { Ok(node.ok_or(PeerError::Gone("nothing listens".into()))?.answer(message).await) })
    }
}

impl TestNetwork {
    async fn start_writer(&self, bucket: &Bucket, seed: u64) -> Cluster {
        let manifest = Manifest::open(bucket.client(seed).store, ManifestOptions::new(Access::Create)).await.unwrap();
        let id = NodeId::announcing(FormatLevel::NEWEST, manifest.host().random());
        let options = ClusterOptions {
            me: NodeInfo { id, is_writer: true, ..NodeInfo::default() },
            network: Arc::new(self.clone()),
            flush_interval: Duration::from_millis(100),
            forwarded_bytes: 1 << 20,
        };
        let (cluster, joined) = Cluster::join(manifest, options);
        self.0.lock().insert(id, cluster.clone());
        timeout(Duration::from_secs(30), joined).await.expect("it joins");
        cluster
    }
}

/// The first of the two is the sequencer.
async fn two_writers() -> (TestNetwork, Cluster, Cluster) {
    let (bucket, network) = (Bucket::default(), TestNetwork::default());
    let (first, second) = (network.start_writer(&bucket, 1).await, network.start_writer(&bucket, 2).await);
    sleep(Duration::from_secs(3)).await;
    (network, first, second)
}

fn ids(nodes: Vec<Arc<NodeInfo>>) -> Vec<NodeId> {
    nodes.iter().map(|node| node.id).collect()
}

fn sequencer(cluster: &Cluster) -> Option<NodeId> {
    cluster.manifest().snapshot().sequencer().map(|sequencer| sequencer.id)
}

#[tokio::test(start_paused = true)]
async fn writers_on_one_store_list_each_other() {
    let (_network, a, b) = two_writers().await;
    for (node, peer) in [(&a, &b), (&b, &a)] {
        assert_eq!(ids(node.nodes()), [node.me().id, peer.me().id]);
        assert!(node.shares_store_with(peer.me()) && !node.are_writers_changing());
        node.confirm_same_store(peer.me()).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_forwards_to_the_sequencer_and_learns_the_outcome_from_the_feed() {
    let (_network, a, b) = two_writers().await;
    assert_eq!(sequencer(&b), Some(a.me().id));
    // The first commit from a feed is also looked for in the bucket.
    b.manifest().submit(Request::RaiseFloor(0)).await.unwrap();
    let requests = || [Put, Get].map(|kind| b.manifest().store().meter().usage(kind).requests);
    let before = requests();
    b.manifest().submit(Request::RaiseFloor(0)).await.unwrap();
    assert_eq!(requests(), before);
}

#[tokio::test(start_paused = true)]
async fn a_sequencer_that_leaves_passes_the_role_on() {
    let (_network, a, b) = two_writers().await;
    a.announce_closed().await;
    assert_eq!(ids(b.nodes()), [b.me().id]);
    a.leave().await.unwrap();
    assert_eq!(sequencer(&a), Some(b.me().id));
    assert_eq!(ids(a.writers()), [b.me().id]);
}

#[tokio::test(start_paused = true)]
async fn a_node_on_a_copy_of_the_store_is_listed_to_no_client() {
    let (network, original) = (TestNetwork::default(), Bucket::default());
    let a = network.start_writer(&original, 1).await;
    let (copy, from) = (Bucket::default(), a.manifest().store());
    for key in from.list("", "").await.unwrap() {
        copy.client(9).store.upload(&key, &[from.get(&key).await.unwrap().unwrap()]).await.unwrap();
    }
    let b = network.start_writer(&copy, 2).await;
    assert!(b.confirm_same_store(a.me()).await.is_err());
    assert!(!b.manifest().snapshot().is_listed(a.me().id), "the copy still lists the original's writer");
    assert_eq!((ids(a.nodes()), ids(b.nodes())), (vec![a.me().id], vec![b.me().id]));
}

#[tokio::test(start_paused = true)]
async fn the_tasks_run_until_the_last_handle_is_dropped_and_then_free_the_node() {
    let (network, a, b) = two_writers().await;
    let (manifest, me) = (b.manifest().clone(), Arc::downgrade(b.me()));
    network.0.lock().remove(&b.me().id);
    drop(b);
    sleep(Duration::from_secs(30)).await;
    manifest.submit(Request::RaiseFloor(0)).await.unwrap();
    assert_eq!(a.writers().len(), 2, "the heartbeats stopped while a handle was left");

    drop(manifest);
    sleep(Duration::from_secs(30)).await;
    assert_eq!(ids(a.writers()), [a.me().id]);
    assert!(me.upgrade().is_none());
}

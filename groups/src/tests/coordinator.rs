//! A real coordinator on a slow bucket, in virtual time.

use futures_util::future::{BoxFuture, join_all};
use siltlog_cluster::protocol::PeerApi;
use siltlog_cluster::{Cluster, ClusterOptions, Network, PeerError};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_store::faulty::{Bucket, Client, Fault};
use siltlog_store::{Access, RequestKind};
use tokio::time::sleep;

use siltlog_metadata::CreateTopic;

use super::*;
use crate::GroupCoordinator;

const PUT_TIME: Duration = Duration::from_millis(110);

/// The network of a cluster that has only one node.
struct NoPeers;

impl Network for NoPeers {
    fn call(&self, _: &NodeInfo, _: PeerApi, _: bytes::Bytes) -> BoxFuture<'static, Result<bytes::Bytes, PeerError>> {
        unreachable!("it has no peers")
    }
}

/// The only writer of a store that has the topic `t`, and so the coordinator of every group.
struct Node {
    client: Client,
    manifest: Manifest,
    groups: GroupCoordinator,
}

impl Node {
    async fn start() -> Self {
        let (client, flush_interval) = (Bucket::default().client(1), Duration::from_millis(100));
        let manifest = Manifest::open(client.store.clone(), ManifestOptions::new(Access::Create)).await.unwrap();
        let me = NodeInfo { id: 1.into(), is_writer: true, ..NodeInfo::default() };
        Cluster::join(
            manifest.clone(),
            ClusterOptions { me, network: Arc::new(NoPeers), flush_interval, forwarded_bytes: 1 << 20 },
        )
        .1
        .await;
        let config = BTreeMap::new();
        manifest
            .submit(Request::CreateTopic(CreateTopic { topic: 1.into(), name: "t".into(), partitions: 100, config }))
            .await
            .unwrap();
        let groups = GroupCoordinator::start(manifest.clone(), 1.into(), GroupOptions::new(flush_interval));
        let node = Self { client, manifest, groups };
        node.slow_puts(PUT_TIME);
        node
    }

    fn slow_puts(&self, delay: Duration) {
        self.client.inject(move |kind, _| (kind == RequestKind::Put).then_some(Fault::Delay(delay)));
    }

    async fn commit(&self, offsets: Vec<OffsetAndMetadata>) -> Result<(), GroupError> {
        let commit = crate::CommitOffsets { identity: identity("", -1), offsets, retention: None };
        self.groups.commit_offsets(GROUP, &[commit], self.manifest.snapshot().next_slot()).await.remove(0)
    }

    async fn move_to(&self, partition: u32, offset: i64) -> Result<(), GroupError> {
        self.commit(vec![OffsetAndMetadata::new(topic_partition(partition), Offset(offset))]).await
    }

    fn committed(&self) -> i64 {
        self.manifest.snapshot().group(GROUP).unwrap().position(topic_partition(0)).unwrap().committed.offset
    }

    fn puts(&self) -> u64 {
        self.client.store.meter().usage(RequestKind::Put).requests
    }
}

#[tokio::test(start_paused = true)]
async fn one_changed_offset_among_many_unchanged_ones_costs_one_put() {
    let node = &Node::start().await;
    node.commit((0..100).map(|partition| OffsetAndMetadata::new(topic_partition(partition), Offset(5))).collect())
        .await
        .unwrap();
    let before = node.puts();
    let commits = (0..1000).map(|round| async move {
        sleep(Duration::from_millis(50) * round).await;
        node.move_to(round % 100, if round % 100 == 0 { 6 } else { 5 }).await.unwrap();
    });
    join_all(commits).await;
    assert_eq!(node.puts() - before, 1);
}

#[tokio::test(start_paused = true)]
async fn a_commit_that_looks_unchanged_neither_overtakes_a_later_one_nor_ignores_an_earlier_one() {
    let node = Node::start().await;
    for _ in 0..2 {
        node.move_to(0, 10).await.unwrap();
    }
    let outcomes = tokio::join!(biased; node.move_to(0, 10), node.move_to(0, 20));
    assert_eq!((outcomes, node.committed()), ((Err(GroupError::Superseded), Ok(())), 20));
    let outcomes = tokio::join!(biased; node.move_to(0, 30), node.move_to(0, 20));
    assert_eq!((outcomes, node.committed()), ((Ok(()), Ok(())), 20));
}

#[tokio::test(start_paused = true)]
async fn offsets_that_wait_for_the_store_have_a_budget() {
    let node = Node::start().await;
    let large = |offset| {
        let with_metadata = |partition| OffsetAndMetadata {
            metadata: "m".repeat(4096),
            ..OffsetAndMetadata::new(topic_partition(partition), offset)
        };
        node.commit((0..100).map(with_metadata).collect())
    };
    let outcomes = join_all((0..200).map(Offset).map(large)).await;
    assert_eq!((&outcomes[150], &outcomes[160]), (&Ok(()), &Err(GroupError::Busy)));
    assert_eq!(large(Offset(200)).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn pending_members_have_a_budget() {
    let node = Node::start().await;
    let join_without_id = async |number: u32| {
        let join = MembershipRequest::Join(JoinGroup { requires_known_member_id: true, ..join("") });
        node.groups.handle(&format!("{number:030000}"), join).await.unwrap_err()
    };
    let errors = join_all((0..2000).map(join_without_id)).await;
    assert!(matches!((&errors[1900], &errors[1999]), (GroupError::MemberIdRequired(_), GroupError::Busy)));
    sleep(seconds(11)).await;
    assert!(matches!(join_without_id(0).await, GroupError::MemberIdRequired(_)));
}

#[tokio::test(start_paused = true)]
async fn a_member_does_not_time_out_while_its_answer_waits_for_the_store() {
    let node = Node::start().await;
    let stall = async {
        sleep(seconds(2)).await;
        node.slow_puts(seconds(8));
        sleep(seconds(2)).await;
        node.slow_puts(PUT_TIME);
    };
    let joining =
        node.groups.handle(GROUP, MembershipRequest::Join(JoinGroup { session_timeout_ms: 6000, ..join("") }));
    let (Ok(MembershipResponse::Joined(joined)), ()) = tokio::join!(joining, stall) else { panic!("not joined") };
    let heartbeat = MembershipRequest::Heartbeat(identity(&joined.member_id, joined.generation));
    assert_eq!(node.groups.handle(GROUP, heartbeat).await, Ok(MembershipResponse::Heartbeat));
    sleep(seconds(8)).await;
    assert!(node.manifest.snapshot().group(GROUP).unwrap().membership.is_empty());
}

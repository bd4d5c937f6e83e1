//! A node on an in-memory bucket, in virtual time, so that an input always has the same effect.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use object_store::memory::InMemory;
use siltlog_admin::{Admin, TopicDefaults, UserEdit, scram};
use siltlog_groups::GroupOptions;
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::access::{ANY, Acl, AclOperation, ResourceType};
use siltlog_metadata::{CreateTopic, NodeId, NodeInfo, Request};
use siltlog_node::{Node, NodeOptions};
use siltlog_server::auth::Authenticator;
use siltlog_server::metrics::Metrics;
use siltlog_server::peer::PeerChannel;
use siltlog_server::{Frontend, Limits};
use siltlog_store::{Access, Budget, Host, Store};

/// The name of the topic and of the admin user, and also that user's password.
pub const NAME: &str = "t";
/// A user with the same password, who may read and write topics and do nothing else.
pub const LIMITED: &str = "u";

const MEMORY_BYTES: usize = 16 << 20;
const NOW_MS: i64 = 1_800_000_000_000;
const NODE_ID: u128 = 7;

/// A bucket with a topic, a writer, two users and their ACLs.
static TEMPLATE_BUCKET: LazyLock<InMemory> = LazyLock::new(|| {
    let bucket = Arc::new(InMemory::new());
    // This runs on a thread of its own, because the first caller may already be inside a runtime.
    std::thread::scope(|scope| _ = scope.spawn(|| block_on(populate(bucket.clone()))));
    bucket.fork()
});

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("start a runtime").block_on(work)
}

pub fn store(bucket: Arc<InMemory>, seed: u64) -> Store {
    Store::from_object_store(bucket, Host::simulated(seed, || NOW_MS))
}

fn me() -> NodeInfo {
    NodeInfo { id: NodeId::from(NODE_ID), lanes: 2, is_writer: true, is_reader: true, ..NodeInfo::default() }
}

async fn populate(bucket: Arc<InMemory>) {
    let manifest = Manifest::open(store(bucket, 1), ManifestOptions::new(Access::Create)).await.expect("make a store");
    let topic = Request::CreateTopic(CreateTopic {
        topic: 1.into(),
        name: NAME.into(),
        partitions: 2,
        config: BTreeMap::new(),
    });
    for request in [topic, Request::Join(me())] {
        manifest.submit(request).await.expect("commit");
    }
    let admin = Admin::new(manifest.clone(), TopicDefaults::default(), Duration::from_secs(1));
    for (name, is_admin) in [(NAME, true), (LIMITED, false)] {
        let verifiers = scram::verifiers(NAME.as_bytes(), manifest.host());
        let edit = UserEdit { is_admin: Some(is_admin), verifiers, ..UserEdit::default() };
        admin.edit_user(name, edit).await.expect("add a user");
    }
    let acl = |operation: AclOperation| Acl {
        user: LIMITED.into(),
        kind: ResourceType::Topic.into(),
        name: ANY.into(),
        operation: operation.into(),
        host: ANY.into(),
        ..Acl::default()
    };
    admin.add_acls([AclOperation::Read, AclOperation::Write].map(acl).into()).await.expect("add ACLs");
    manifest.finish_background_writes().await;
}

/// Returns a new copy of the same populated bucket each time.
pub fn bucket() -> Arc<InMemory> {
    Arc::new(TEMPLATE_BUCKET.fork())
}

pub async fn start(bucket: Arc<InMemory>, needs_login: bool) -> Frontend {
    let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Write) };
    let manifest = Manifest::open(store(bucket, 2), options).await.expect("open the store");
    let channel = PeerChannel::new(None, manifest.host().clone());
    let options = NodeOptions {
        me: me(),
        is_compactor: false,
        network: Arc::new(channel.clone()),
        flush_interval: Duration::ZERO,
        writer_bytes: MEMORY_BYTES,
        reader_bytes: MEMORY_BYTES,
        forwarded_bytes: MEMORY_BYTES,
        disk_cache: None,
        topic_defaults: TopicDefaults::default(),
        groups: GroupOptions { initial_rebalance_delay: Duration::ZERO, ..GroupOptions::new(Duration::ZERO) },
    };
    Frontend {
        authenticator: Arc::new(Authenticator::start(manifest.clone(), needs_login)),
        node: Node::start(manifest, options).0,
        channel,
        receive_budget: Budget::new(MEMORY_BYTES),
        metrics: Arc::new(Metrics::new(false)),
        tls: None,
        limits: Limits {
            connections: 1,
            connections_per_host: 1,
            sockets: 1,
            request_bytes: 1 << 20,
            idle_timeout: Duration::from_secs(1),
        },
    }
}

//! Opens the store, and starts a node on it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use siltlog_admin::TopicDefaults;
use siltlog_cluster::protocol::handshake::Secret;
use siltlog_groups::GroupOptions;
use siltlog_manifest::{Manifest, ManifestError, ManifestOptions};
use siltlog_metadata::{FormatLevel, NodeId, NodeInfo};
use siltlog_node::{Node, NodeOptions};
use siltlog_reader::DiskCache;
use siltlog_server::auth::Authenticator;
use siltlog_server::metrics::Metrics;
use siltlog_server::peer::PeerChannel;
use siltlog_server::{Frontend, kafka, peer};
use siltlog_store::{Access, Budget, Location, OpenError, Store};
use tokio_util::sync::CancellationToken;

use super::flags::{Args, Role};
use crate::peers::PeerListener;
use crate::safety::Safety;
use crate::store::StoreArgs;
use crate::{permissions, terminal};

const DEFAULT_CACHE_BYTES: u64 = 10 << 30;
/// How long a reader waits before it looks again for a store that does not exist yet. The delay grows, because S3 bills
/// each attempt.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

/// Returns once the node has joined its cluster and may take clients. `awaits_store` is cancelled as a signal if the
/// node has to wait for its store to be created.
pub(super) async fn start(
    store: &StoreArgs,
    args: &Args,
    Safety { tls, limits }: Safety,
    me: NodeInfo,
    secret: Option<Secret>,
    peer: Option<PeerListener>,
    awaits_store: &CancellationToken,
) -> Result<Frontend> {
    let access = if args.has(Role::Writer) || args.has(Role::Compactor) { Access::Create } else { Access::Read };
    let manifest = open_log(store, args, access, awaits_store).await?;
    let (instance_credentials, store) = (store.instance_credentials, manifest.store());
    store.begin_serving();
    if access != Access::Read {
        store.warn_of_multi_drive_minio().await;
    }
    let shares = args.memory_shares();
    let disk_cache = if args.serves_kafka() { open_cache(store, args, shares.disk_buffer_bytes).await? } else { None };
    let flush_interval = args.flush_interval(store);
    let topics = terminal::count(manifest.snapshot().topics().count(), "topic");
    tracing::info!("opened {}: cluster {}, {topics}", manifest.store().url(), manifest.cluster_id());
    match (args.safety.auth, manifest.snapshot().access().users().next().is_some()) {
        (true, false) => {
            tracing::warn!("there are no users, so nobody can log in; add one with `siltlog user add NAME --admin`")
        }
        (false, true) => {
            tracing::warn!("the store has users, but without --auth this node lets its clients do anything")
        }
        _ => {}
    }

    let (host, is_compactor) = (manifest.host().clone(), args.has(Role::Compactor));
    let channel = PeerChannel::new(secret, host.clone());
    let options = NodeOptions {
        me: NodeInfo { id: NodeId::announcing(FormatLevel::NEWEST, host.random()), ..me },
        is_compactor,
        network: Arc::new(channel.clone()),
        flush_interval,
        writer_bytes: shares.writer_bytes,
        reader_bytes: shares.reader_bytes,
        forwarded_bytes: shares.forwarded_bytes,
        disk_cache,
        topic_defaults: TopicDefaults { partitions: args.default_partitions, retention: args.default_retention.0 },
        groups: GroupOptions {
            initial_rebalance_delay: args.group_initial_delay,
            session_timeout: args.group_session_timeout,
            offsets_retention: args.offsets_retention.0,
            max_members: args.safety.max_group_members as usize,
            ..GroupOptions::new(flush_interval)
        },
    };
    let authenticator = Arc::new(Authenticator::start(manifest.clone(), args.safety.auth));
    let (mut node, joined) = Node::start(manifest, options);
    node.admin = node.admin.with_instance_credentials(instance_credentials);
    let (receive_budget, metrics) = (Budget::new(shares.receive_bytes), Arc::new(Metrics::new(is_compactor)));
    let frontend = Frontend { node, channel, receive_budget, metrics, authenticator, tls, limits };
    if let Some(tls) = &frontend.tls {
        tokio::spawn(tls.clone().follow_files(host));
    }
    if let Some(peer) = peer {
        tracing::info!("other nodes reach this one at {}", peer.address);
        tokio::spawn(peer::serve(peer.listener, frontend.clone(), kafka::answer_forwarded));
    } else if args.serves_kafka() {
        tracing::info!("there is no peer channel; to run several nodes with --auth, give each --peer-secret-file");
    }
    joined.await;
    Ok(frontend)
}

/// A reader cannot create the log, so it waits until a writer or `init` has.
async fn open_log(
    store: &StoreArgs,
    args: &Args,
    access: Access,
    awaits_store: &CancellationToken,
) -> Result<Manifest> {
    let (volume_commits, max_producers) = (args.volume_commits, args.safety.max_producers);
    let options = ManifestOptions { volume_commits, max_producers, ..ManifestOptions::new(access) };
    let open = async || -> Result<Manifest> { Ok(Manifest::open(store.open(access).await?, options).await?) };
    let mut delay = FIRST_RETRY_DELAY;
    let manifest = loop {
        match open().await {
            Err(error) if access == Access::Read && is_missing_store(&error) => {
                if delay == FIRST_RETRY_DELAY {
                    tracing::warn!("waiting until the store exists: {error}");
                    awaits_store.cancel();
                }
                tokio::time::sleep(delay).await;
                delay = (delay * 5 / 4).min(MAX_RETRY_DELAY);
            }
            opened => break opened?,
        }
    };
    if let Location::Directory(root) = &store.store
        && permissions::is_open_to_all(root)
    {
        tracing::warn!(
            "every user of this machine can read the store; to stop that, run `chmod 700 {}`",
            root.display()
        );
    }
    Ok(manifest)
}

fn is_missing_store(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(ManifestError::NoStore { .. }) => true,
        Some(ManifestError::Unusable(cause)) => cause.contains("NoSuchBucket"),
        _ => matches!(error.downcast_ref(), Some(OpenError::NoStore(_))),
    }
}

/// Opens the SSD cache, if the node is to have one. Only a directory that the user has named must work; if the default
/// one does not, the node caches in memory alone.
async fn open_cache(store: &Store, args: &Args, memory_bytes: usize) -> Result<Option<DiskCache>> {
    let open = async |directory: &PathBuf| -> Result<DiskCache> {
        let size_bytes = args.cache_size.unwrap_or(DEFAULT_CACHE_BYTES);
        let cache = DiskCache::open(directory, size_bytes, memory_bytes).await?;
        tracing::info!("caching up to {} in {}", terminal::size(size_bytes), directory.display());
        Ok(cache)
    };
    if let Some(directory) = &args.cache_dir {
        return open(directory).await.map(Some);
    }
    // A store in a directory is already on a local disk, so it gets a cache only on request.
    if store.is_directory() && args.cache_size.is_none() {
        return Ok(None);
    }
    let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let opened = match caches.or_else(|| Some(std::env::home_dir()?.join(".cache"))) {
        Some(caches) => open(&caches.join("siltlog")).await,
        None => Err(anyhow::anyhow!("there is no home directory; pass --cache-dir")),
    };
    Ok(opened.inspect_err(|error| tracing::warn!("caching in memory only: {error}")).ok())
}

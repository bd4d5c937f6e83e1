//! Opens the store, and wires a node together.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use siltlog_admin::{Admin, TopicDefaults};
use siltlog_groups::{Coordinator, GroupOptions};
use siltlog_manifest::{Manifest, ManifestError, ManifestOptions, Membership};
use siltlog_metadata::{FormatLevel, NodeId, NodeInfo};
use siltlog_reader::{DiskCache, Reader};
use siltlog_server::auth::Authenticator;
use siltlog_server::kafka::broker_id;
use siltlog_server::metrics::Meters;
use siltlog_server::peer::{Channel, Secret};
use siltlog_server::{Node, peer};
use siltlog_store::{Access, Budget, Location, OpenError, Store};
use siltlog_writer::{FreshBlock, Writer, WriterOptions, abort_overdue_for_ever};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::COURTESY_TIMEOUT;
use super::flags::{Args, Role};
use crate::peers::PeerDoor;
use crate::safety::Safety;
use crate::store::StoreArgs;
use crate::{permissions, terminal};

/// A compactor alone has only the HTTP one.
pub(super) struct Doors {
    pub kafka: Option<SocketAddr>,
    pub http: SocketAddr,
    pub peer: Option<PeerDoor>,
    pub secret: Option<Secret>,
}

const DEFAULT_CACHE_BYTES: u64 = 10 << 30;
/// Shorter than the 30 s after which Kafka's admin clients give up.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(25);
/// Between a reader's looks for a store that does not exist yet. They grow, since S3 bills each look.
const FIRST_LOOK_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_LOOK_PAUSE: Duration = Duration::from_secs(10);

/// `waiting` is cancelled if the node has to wait for its store.
pub(super) async fn start(
    store: &StoreArgs,
    args: &Args,
    Safety { tls, limits }: Safety,
    doors: Doors,
    waiting: &CancellationToken,
) -> Result<Node> {
    let access = if args.has(Role::Writer) || args.has(Role::Compactor) { Access::Create } else { Access::Read };
    let manifest = open_log(store, args, access, waiting).await?;
    let store = manifest.store();
    store.begin_serving();
    if access != Access::Read {
        store.warn_of_multi_drive_minio().await;
    }
    let shares = args.shares();
    let disk = if doors.kafka.is_some() { open_cache(store, args, shares.disk).await? } else { None };
    let flush_interval = args.flush_interval(store);
    let topics = terminal::count(manifest.snapshot().topics().count(), "topic");
    tracing::info!("opened {}: cluster {}, {topics}", manifest.store().url(), manifest.cluster());
    match (args.safety.auth, manifest.snapshot().access().users().next().is_some()) {
        (true, false) => {
            tracing::warn!("there are no users, so nobody can log in; add one with `siltlog user add NAME --admin`")
        }
        (false, true) => {
            tracing::warn!("the store has users, but without --auth this node lets its clients do anything")
        }
        _ => {}
    }

    let reader = Reader::new(manifest.clone(), shares.reader, disk);
    let witness = {
        let reader = reader.clone();
        move |block: FreshBlock<'_>| reader.offer(block.segment, block.position, block.info, block.bytes)
    };
    let options =
        WriterOptions { block_observer: Some(Box::new(witness)), ..WriterOptions::new(flush_interval, shares.writer) };
    let defaults = TopicDefaults { partitions: args.default_partitions, retention: args.default_retention.0 };
    let admin = Admin::new(manifest.clone(), defaults, ADMIN_TIMEOUT);
    let me = args.member(NodeId::announcing(FormatLevel::NEWEST, manifest.host().random()), &doors, tls.is_some());
    let channel = Channel::new(doors.secret, manifest.host().clone());
    let (network, guest_bytes) = (Arc::new(channel.clone()), shares.guests);
    let joined = manifest.join(Membership { me: me.clone(), network, flush_interval, forwarded_bytes: guest_bytes });
    let group_options = GroupOptions {
        initial_delay: args.group_initial_delay,
        session_timeout: args.group_session_timeout,
        offsets_retention: args.offsets_retention.0,
        max_members: args.safety.max_group_members as usize,
        ..GroupOptions::new(flush_interval)
    };
    let (writer, groups) =
        (Writer::start(manifest.clone(), options), Coordinator::start(manifest.clone(), me.id, group_options));
    let (arriving, meters) = (Budget::new(shares.arriving), Meters::new(args.has(Role::Compactor)));
    let (me, meters, gate) =
        (Arc::new(me), Arc::new(meters), Arc::new(Authenticator::start(manifest.clone(), args.safety.auth)));
    let (producers, statuses) = (Arc::default(), Arc::default());
    let node = Node {
        writer,
        groups,
        admin,
        reader,
        manifest,
        me,
        channel,
        statuses,
        producers,
        arriving,
        meters,
        authenticator: gate,
        tls,
        limits,
    };
    if let Some(tls) = &node.tls {
        tokio::spawn(tls.clone().follow_files(node.manifest.host().clone()));
    }
    if let Some(door) = doors.peer {
        tracing::info!("other nodes reach this one at {}", door.address);
        tokio::spawn(peer::serve(door.listener, node.clone()));
    } else if doors.kafka.is_some() {
        tracing::info!("there is no peer channel; to run several nodes with --auth, give each --peer-secret-file");
    }
    if access != Access::Read {
        tokio::spawn(abort_overdue_for_ever(node.manifest.clone(), node.me.id));
    }
    let _ = timeout(COURTESY_TIMEOUT, joined).await;
    tokio::spawn(peer::report_for_ever(node.clone()));
    Ok(node)
}

/// A reader cannot create the log, so it waits until a writer or `init` has.
async fn open_log(store: &StoreArgs, args: &Args, access: Access, waiting: &CancellationToken) -> Result<Manifest> {
    let (volume_commits, max_producers) = (args.volume_commits, args.safety.max_producers);
    let options = ManifestOptions { volume_commits, max_producers, ..ManifestOptions::new(access) };
    let open = async || -> Result<Manifest> { Ok(Manifest::open(store.open(access).await?, options).await?) };
    let mut pause = FIRST_LOOK_PAUSE;
    let manifest = loop {
        match open().await {
            Err(error) if access == Access::Read && is_absent(&error) => {
                if pause == FIRST_LOOK_PAUSE {
                    tracing::warn!("waiting until the store exists: {error}");
                    waiting.cancel();
                }
                tokio::time::sleep(pause).await;
                pause = (pause * 5 / 4).min(LONGEST_LOOK_PAUSE);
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

fn is_absent(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(ManifestError::NoStore { .. }) => true,
        Some(ManifestError::Unusable(cause)) => cause.contains("NoSuchBucket"),
        _ => matches!(error.downcast_ref(), Some(OpenError::NoStore(_))),
    }
}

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
    // A directory is already on a local disk.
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

impl Args {
    /// How the other nodes, and through them clients, will know this one.
    fn member(&self, id: NodeId, doors: &Doors, has_tls: bool) -> NodeInfo {
        let (http_port, peer) = (doors.http.port().into(), doors.peer.as_ref());
        let Some(kafka) = doors.kafka else {
            let bound_host = Some(doors.http.ip().to_string()).filter(|_| !doors.http.ip().is_unspecified());
            let host = self.advertised_host().map(str::to_owned).or(bound_host);
            return NodeInfo { id, kafka_host: host.unwrap_or_default(), http_port, ..NodeInfo::default() };
        };
        let bound_host = Some(kafka.ip().to_string()).filter(|_| !kafka.ip().is_unspecified());
        let host = self
            .advertised_host()
            .map(str::to_owned)
            .or(bound_host)
            .or(peer.and_then(|peer| peer.outside_host.clone()));
        let port = self.advertise.as_ref().and_then(|(_, port)| *port).unwrap_or(kafka.port());
        NodeInfo {
            id,
            peer_address: peer.map(|peer| peer.address.clone()).unwrap_or_default(),
            has_tls,
            broker_id: broker_id(&host.clone().unwrap_or(kafka.ip().to_string()), port),
            kafka_host: host.unwrap_or_default(),
            kafka_port: port.into(),
            http_port,
            lanes: self.lanes.into(),
            is_writer: self.has(Role::Writer),
            is_reader: self.has(Role::Reader),
        }
    }
}

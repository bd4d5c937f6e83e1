use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use siltlog_admin::{Admin, TopicDefaults};
use siltlog_compactor::{Compactor, Options};
use siltlog_groups::{Coordinator, GroupOptions, SESSION_TIMEOUTS};
use siltlog_manifest::state::{MAX_PARTITIONS_PER_TOPIC, Member};
use siltlog_manifest::{Manifest, ManifestOptions, Membership, NodeId};
use siltlog_reader::{DiskCache, MIN_DISK_BYTES, Reader};
use siltlog_server::auth::Gate;
use siltlog_server::http::HttpOptions;
use siltlog_server::kafka::{KafkaOptions, MAX_LANES, broker_id};
use siltlog_server::metrics::Meters;
use siltlog_server::peer::{Channel, Secret};
use siltlog_server::{Node, http, kafka, peer};
use siltlog_store::{Access, Budget, Store};
use siltlog_writer::{FreshBlock, Writer, WriterOptions, abort_overdue_for_ever};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::peers::{PeerArgs, PeerDoor};
use crate::safety::{Safety, SafetyArgs};
use crate::store::StoreArgs;
use crate::{terminal, values};

/// Serve Kafka clients from the store
#[derive(clap::Args)]
#[command(after_help = "Examples:
  siltlog serve
  siltlog serve --store s3://my-bucket/events --cache-dir /var/cache/siltlog
  siltlog serve --roles reader --kafka-listen 127.0.0.1:9093 --http-listen 127.0.0.1:8081")]
pub struct Args {
    /// What this node does. A compactor alone opens no Kafka port
    #[arg(
        long,
        env = "SILTLOG_ROLES",
        value_enum,
        value_delimiter = ',',
        default_value = "writer,reader,compactor",
        value_name = "ROLE,…"
    )]
    roles: Vec<Role>,
    /// Where Kafka clients connect; port 0 picks a free one
    #[arg(long, env = "SILTLOG_KAFKA_LISTEN", default_value = "127.0.0.1:9092", value_name = "ADDRESS", value_parser = values::address)]
    kafka_listen: String,
    /// Where the HTTP API, the console, /metrics and the health checks are served
    #[arg(long, env = "SILTLOG_HTTP_LISTEN", default_value = "127.0.0.1:8080", value_name = "ADDRESS", value_parser = values::address)]
    http_listen: String,
    /// Host names by which HTTP clients may reach this node, beside addresses, localhost and --advertise; * is any
    #[arg(long, env = "SILTLOG_HTTP_HOSTS", value_delimiter = ',', value_name = "HOST,…", value_parser = http_host)]
    http_hosts: Vec<String>,
    /// The most partitions that get series of their own in /metrics, and the most that do for groups
    #[arg(long, env = "SILTLOG_METRICS_PARTITIONS", default_value_t = 1000, value_name = "N")]
    metrics_partitions: usize,
    /// The address that clients are told to use [default: the one that each client reached]
    #[arg(long, env = "SILTLOG_ADVERTISE", value_name = "HOST[:KAFKA_PORT]", value_parser = values::host_and_port)]
    advertise: Option<(String, Option<u16>)>,
    #[command(flatten)]
    peers: PeerArgs,
    /// The least time between flushes under load. Longer costs fewer requests [default: 100ms on S3, 2ms on a directory]
    #[arg(long, env = "SILTLOG_FLUSH_INTERVAL", value_name = "DURATION", value_parser = values::flush_interval)]
    flush_interval: Option<Duration>,
    /// How many brokers this node appears to be to librdkafka 2.10 and later, which sends five requests to each
    #[arg(long, env = "SILTLOG_LANES", default_value_t = 8, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_LANES)))]
    lanes: u8,
    /// Memory for records on their way in and out, the cache and the compactor
    #[arg(long, env = "SILTLOG_MEMORY", default_value = "1GiB", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, 16 << 20))]
    memory: u64,
    /// The SSD cache, kept across restarts [default: ~/.cache/siltlog on S3 or with --cache-size, otherwise none]
    #[arg(long, env = "SILTLOG_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the SSD cache holds [default: 10GiB]
    #[arg(long, env = "SILTLOG_CACHE_SIZE", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, MIN_DISK_BYTES))]
    cache_size: Option<u64>,
    /// The time between the compactor's passes
    #[arg(long, env = "SILTLOG_COMPACT_INTERVAL", default_value = "1m", value_name = "DURATION", value_parser = compact_interval)]
    compact_interval: Duration,
    /// How long dead objects stay before they are deleted
    #[arg(long, env = "SILTLOG_GC_GRACE", default_value = "10m", value_name = "DURATION", value_parser = values::grace)]
    gc_grace: Duration,
    /// For topics that are created through this node without a partition count
    #[arg(long, env = "SILTLOG_DEFAULT_PARTITIONS", default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_PARTITIONS_PER_TOPIC)))]
    default_partitions: u32,
    /// Becomes retention.ms of topics that are created through this node without one
    #[arg(long, env = "SILTLOG_DEFAULT_RETENTION", default_value = "forever", value_name = "DURATION", value_parser = retention)]
    default_retention: Retention,
    /// Do not create a missing topic when a client asks for it
    #[arg(long, env = "SILTLOG_NO_AUTO_CREATE", value_parser = BoolishValueParser::new())]
    no_auto_create: bool,
    /// How long a new classic group waits for more members before it assigns; Kafka's group.initial.rebalance.delay.ms
    #[arg(long, env = "SILTLOG_GROUP_INITIAL_DELAY", default_value = "3s", value_name = "DURATION", value_parser = initial_delay)]
    group_initial_delay: Duration,
    /// How long a member with group.protocol=consumer may be silent; Kafka's group.consumer.session.timeout.ms
    #[arg(long, env = "SILTLOG_GROUP_SESSION_TIMEOUT", default_value = "45s", value_name = "DURATION", value_parser = session_timeout)]
    group_session_timeout: Duration,
    /// How long offsets that are committed through this node outlast their last commit and their group's last member
    #[arg(long, env = "SILTLOG_OFFSETS_RETENTION", default_value = "forever", value_name = "DURATION", value_parser = offsets_retention)]
    offsets_retention: Retention,
    /// The least number of commits between checkpoints
    #[arg(long, env = "SILTLOG_VOLUME_COMMITS", default_value_t = ManifestOptions::VOLUME_COMMITS, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    volume_commits: u64,
    #[command(flatten)]
    safety: SafetyArgs,
}

/// A compactor alone has only the HTTP one.
struct Doors {
    kafka: Option<SocketAddr>,
    http_port: u16,
    peer: Option<PeerDoor>,
    secret: Option<Secret>,
}

#[derive(Clone, Copy)]
struct Retention(Option<Duration>);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Role {
    /// Takes records from producers
    Writer,
    /// Serves consumers. Alone, it needs only read access to the store
    Reader,
    /// Seals, applies retention and key compaction, and deletes what is dead
    Compactor,
}

/// Kept back from --memory for the program, its connections and the allocator, as far as that leaves [`LEAST_SHARED_BYTES`].
const RESERVE_BYTES: u64 = 48 << 20;
const LEAST_SHARED_BYTES: u64 = 128 << 20;
/// Of the rest, for a compactor beside other roles.
const COMPACTOR_PERCENT: u64 = 25;
// Shares of what the compactor leaves. The rest is for the manifest.
const ARRIVING_PERCENT: u64 = 10;
const LEAVING_PERCENT: u64 = 3;
const WRITER_PERCENT: u64 = 28;
const GUEST_PERCENT: u64 = 4;
const READER_PERCENT: u64 = 45;
const DISK_PERCENT: u64 = 8;

const DEFAULT_CACHE_BYTES: u64 = 10 << 30;
/// Shorter than the 30 s after which Kafka's admin clients give up.
const ADMIN_PATIENCE: Duration = Duration::from_secs(25);
/// Shorter than the 30 s after which supervisors usually kill.
const DRAIN_PATIENCE: Duration = Duration::from_secs(20);
/// For joining the cluster and for leaving it. A node works without either, and the others find out for themselves.
const COURTESY_PATIENCE: Duration = Duration::from_secs(5);

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let mut signalled = std::pin::pin!(terminal::stop_signal()?);
    let (safety, secret) = (args.safety.prepare()?, args.peers.secret(args.safety.auth)?);
    let has_door = args.has(Role::Writer) || args.has(Role::Reader);
    let kafka_listener =
        if has_door { Some(args.safety.listen(&args.kafka_listen, "--kafka-listen").await?) } else { None };
    let http_listener = args.safety.listen(&args.http_listen, "--http-listen").await?;
    let peer_door = match secret.as_ref().filter(|_| has_door) {
        Some(secret) => Some(args.peers.listen(secret, args.advertised_host()).await?),
        None => None,
    };
    let http_address = http_listener.local_addr()?;
    let kafka_address = kafka_listener.as_ref().map(TcpListener::local_addr).transpose()?;
    let doors = Doors { kafka: kafka_address, http_port: http_address.port(), peer: peer_door, secret };
    let node = tokio::select! {
        node = start(store, &args, safety, doors) => node?,
        () = &mut signalled => return Ok(()),
    };
    let stop = CancellationToken::new();
    let mut kafka = match kafka_listener.zip(kafka_address) {
        Some((listener, address)) => {
            let serving = tokio::spawn(kafka::serve(listener, node.clone(), kafka_options(&args), stop.clone()));
            // Nobody may be reading these lines, and that is no reason to stop.
            let _ = writeln!(std::io::stdout(), "kafka listening on {address}");
            serving
        }
        None => tokio::spawn(stop.clone().cancelled_owned()),
    };
    let options = http_options(&args, node.manifest.store());
    let mut http = tokio::spawn(http::serve(http_listener, node.clone(), options, stop.clone()));
    let _ = writeln!(std::io::stdout(), "http listening on {http_address}");

    let compactor_bytes = if has_door { share(args.shared_bytes(), COMPACTOR_PERCENT) } else { args.memory as usize };
    let (meters, host) = (node.meters.clone(), node.manifest.host().clone());
    let on_pass = move |is_success: bool| meters.compacted(is_success, host.now_ms());
    let options = Options { on_pass: Some(Box::new(on_pass)), ..Options::new(compactor_bytes, args.gc_grace) };
    let compactor = Compactor::new(node.manifest.clone(), options);
    let outcome = tokio::select! {
        () = signalled => Ok(()),
        error = node.manifest.failed() => Err(error.into()),
        ended = &mut kafka => return ended.context("the Kafka listener failed"),
        ended = &mut http => return ended.context("the HTTP listener failed"),
        // On this thread, where its planning holds up no client.
        () = compactor.run_for_ever(args.compact_interval), if args.has(Role::Compactor) => Ok(()),
    };

    tracing::info!("stopping once the requests in flight are answered");
    let drained = async {
        // First, so that the clients which lose their connections are sent elsewhere.
        let _ = timeout(COURTESY_PATIENCE / 10, node.manifest.announce_leaving()).await;
        stop.cancel();
        let _ = tokio::join!(kafka, http);
        node.writer.drain().await;
        if !matches!(timeout(COURTESY_PATIENCE, node.manifest.leave()).await, Ok(Ok(()))) && outcome.is_ok() {
            tracing::warn!("this writer stays listed until another finds that it has gone");
        }
        node.manifest.close().await;
    };
    tokio::select! {
        () = drained => {}
        () = terminal::stop_signal()? => tracing::warn!("stopping at once; unanswered writes may or may not be stored"),
        () = tokio::time::sleep(DRAIN_PATIENCE) => tracing::warn!("gave up waiting; unanswered writes may or may not be stored"),
    }
    node.reader.close().await;
    tracing::info!("requests to the store: {}", node.manifest.store().meter());
    outcome
}

impl Args {
    fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    fn flush_interval(&self, store: &Store) -> Duration {
        self.flush_interval.unwrap_or(Duration::from_millis(if store.is_directory() { 2 } else { 100 }))
    }

    fn advertised_host(&self) -> Option<&str> {
        self.advertise.as_ref().map(|(host, _)| host.as_str())
    }

    /// How the other nodes, and through them clients, will know this one.
    fn member(&self, id: NodeId, doors: &Doors, has_tls: bool) -> Member {
        let (http_port, peer) = (doors.http_port.into(), doors.peer.as_ref());
        let Some(kafka) = doors.kafka else { return Member { id, http_port, ..Member::default() } };
        let bound_host = Some(kafka.ip().to_string()).filter(|_| !kafka.ip().is_unspecified());
        let host = self
            .advertised_host()
            .map(str::to_owned)
            .or(bound_host)
            .or(peer.and_then(|peer| peer.outside_host.clone()));
        let port = self.advertise.as_ref().and_then(|(_, port)| *port).unwrap_or(kafka.port());
        Member {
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

    fn shared_bytes(&self) -> u64 {
        self.memory - self.memory.saturating_sub(LEAST_SHARED_BYTES).min(RESERVE_BYTES)
    }

    fn door_share(&self, percent: u64) -> usize {
        let compactor_percent = if self.has(Role::Compactor) { COMPACTOR_PERCENT } else { 0 };
        share(share(self.shared_bytes(), 100 - compactor_percent) as u64, percent)
    }
}

fn kafka_options(args: &Args) -> KafkaOptions {
    KafkaOptions {
        advertised_host: args.advertised_host().map(str::to_owned),
        auto_create: !args.no_auto_create && args.has(Role::Writer),
    }
}

fn http_options(args: &Args, store: &Store) -> HttpOptions {
    HttpOptions {
        hosts: args.http_hosts.clone(),
        advertised_host: args.advertised_host().map(str::to_owned),
        auto_create: !args.no_auto_create,
        leaving_bytes: args.door_share(LEAVING_PERCENT),
        metrics_partitions: args.metrics_partitions,
        flush_interval: args.flush_interval(store),
    }
}

fn share(memory_bytes: u64, percent: u64) -> usize {
    (memory_bytes * percent / 100) as usize
}

async fn start(store: &StoreArgs, args: &Args, Safety { tls, limits }: Safety, doors: Doors) -> Result<Node> {
    let access = if args.has(Role::Writer) || args.has(Role::Compactor) { Access::Create } else { Access::Read };
    let store = store.open(access).await?;
    let [writer_bytes, reader_bytes, disk_bytes] =
        [WRITER_PERCENT, READER_PERCENT, DISK_PERCENT].map(|percent| args.door_share(percent));
    let disk = if doors.kafka.is_some() { open_cache(&store, args, disk_bytes.min(64 << 20)).await? } else { None };
    let flush_interval = args.flush_interval(&store);
    let (volume_commits, max_producers) = (args.volume_commits, args.safety.max_producers);
    let manifest =
        Manifest::open(store, ManifestOptions { volume_commits, max_producers, ..ManifestOptions::new(access) })
            .await?;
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

    let reader = Reader::new(manifest.clone(), reader_bytes, disk);
    let witness = {
        let reader = reader.clone();
        move |block: FreshBlock<'_>| reader.offer(block.segment, block.position, block.info, block.bytes)
    };
    let options =
        WriterOptions { witness: Some(Box::new(witness)), ..WriterOptions::new(flush_interval, writer_bytes) };
    let defaults = TopicDefaults { partitions: args.default_partitions, retention: args.default_retention.0 };
    let admin = Admin::new(manifest.clone(), defaults, ADMIN_PATIENCE);
    let me = args.member(NodeId::random(manifest.host()), &doors, tls.is_some());
    let channel = Channel::new(doors.secret, manifest.host().clone());
    let (network, guest_bytes) = (Arc::new(channel.clone()), args.door_share(GUEST_PERCENT));
    let joined = manifest.join(Membership { me: me.clone(), network, flush_interval, guest_bytes });
    let group_options = GroupOptions {
        initial_delay: args.group_initial_delay,
        session_timeout: args.group_session_timeout,
        offsets_retention: args.offsets_retention.0,
        max_members: args.safety.max_group_members as usize,
        ..GroupOptions::new(flush_interval)
    };
    let (writer, groups) =
        (Writer::start(manifest.clone(), options), Coordinator::start(manifest.clone(), me.id, group_options));
    let (arriving, meters) = (Budget::new(args.door_share(ARRIVING_PERCENT)), Meters::new(args.has(Role::Compactor)));
    let (me, meters, gate) =
        (Arc::new(me), Arc::new(meters), Arc::new(Gate::start(manifest.clone(), args.safety.auth)));
    let node = Node { writer, groups, admin, reader, manifest, me, channel, arriving, meters, gate, tls, limits };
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
    let _ = timeout(COURTESY_PATIENCE, joined).await;
    Ok(node)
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

fn http_host(text: &str) -> Result<String, &'static str> {
    match values::host_and_port(text) {
        _ if text == "*" => Ok(text.to_owned()),
        Ok((host, None)) => Ok(host),
        _ => Err("give a host's name with no scheme or port, such as logs.example.com, or *"),
    }
}

fn compact_interval(text: &str) -> Result<Duration, String> {
    let interval = values::duration(text)?;
    let allowed = Duration::from_millis(1)..=Duration::from_secs(366 * 24 * 60 * 60);
    if allowed.contains(&interval) {
        Ok(interval)
    } else {
        Err("it must be from 1ms to a year; to run no compactor, use --roles".into())
    }
}

fn initial_delay(text: &str) -> Result<Duration, String> {
    Some(values::duration(text)?).filter(|delay| delay.as_secs() <= 300).ok_or("it must be at most 5m".into())
}

fn session_timeout(text: &str) -> Result<Duration, String> {
    Some(values::duration(text)?)
        .filter(|timeout| SESSION_TIMEOUTS.contains(timeout))
        .ok_or("it must be from 6s to 30m".into())
}

fn offsets_retention(text: &str) -> Result<Retention, String> {
    let is_enough = |retention: &Retention| retention.0.is_none_or(|keep| keep.as_secs() >= 60);
    Some(retention(text)?).filter(is_enough).ok_or("it must be at least 1m, or forever".into())
}

fn retention(text: &str) -> Result<Retention, String> {
    Ok(Retention(if text == "forever" { None } else { Some(values::duration(text)?) }))
}

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use futures_util::FutureExt;
use siltlog_admin::{Admin, TopicDefaults};
use siltlog_compactor::{Compactor, Options};
use siltlog_manifest::state::MAX_PARTITIONS_PER_TOPIC;
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_reader::{DiskCache, MIN_DISK_BYTES, Reader};
use siltlog_server::kafka::{KafkaOptions, MAX_LANES};
use siltlog_server::{Node, http, kafka};
use siltlog_store::{Access, Store};
use siltlog_writer::{FreshBlock, Writer, WriterOptions};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::store::StoreArgs;
use crate::{terminal, values};

/// Serve Kafka clients from the store
#[derive(clap::Args)]
#[command(after_help = "Examples:
  siltlog serve
  siltlog serve --store s3://my-bucket/events --cache-dir /var/cache/siltlog")]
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
    #[arg(long, env = "SILTLOG_KAFKA_LISTEN", default_value = "127.0.0.1:9092", value_name = "ADDRESS", value_parser = address)]
    kafka_listen: String,
    /// Where /healthz is served
    #[arg(long, env = "SILTLOG_HTTP_LISTEN", default_value = "127.0.0.1:8080", value_name = "ADDRESS", value_parser = address)]
    http_listen: String,
    /// The address that clients are told to use [default: the one that each client reached]
    #[arg(long, env = "SILTLOG_ADVERTISE", value_name = "HOST[:KAFKA_PORT]", value_parser = host_and_port)]
    advertise: Option<(String, Option<u16>)>,
    /// The least time between flushes under load. Longer costs fewer requests [default: 100ms on S3, 2ms on a directory]
    #[arg(long, env = "SILTLOG_FLUSH_INTERVAL", value_name = "DURATION", value_parser = flush_interval)]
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
    /// The least number of commits between checkpoints
    #[arg(long, env = "SILTLOG_VOLUME_COMMITS", default_value_t = ManifestOptions::VOLUME_COMMITS, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    volume_commits: u64,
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

/// Of --memory, for a compactor beside other roles.
const COMPACTOR_PERCENT: u64 = 25;
// Shares of what the compactor leaves. The rest is for the manifest, connections and the allocator.
const ARRIVING_PERCENT: u64 = 10;
const WRITER_PERCENT: u64 = 30;
const READER_PERCENT: u64 = 45;
const DISK_PERCENT: u64 = 8;

const DEFAULT_CACHE_BYTES: u64 = 10 << 30;
/// Shorter than the 30 s after which Kafka's admin clients give up.
const ADMIN_PATIENCE: Duration = Duration::from_secs(25);
/// Shorter than the 30 s after which supervisors usually kill.
const DRAIN_PATIENCE: Duration = Duration::from_secs(20);

pub async fn run(store: &StoreArgs, args: Args) -> Result<()> {
    let mut signalled = std::pin::pin!(terminal::stop_signal()?);
    // The cache keeps hundreds of files open, beside the clients' sockets.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let has_door = args.has(Role::Writer) || args.has(Role::Reader);
    let kafka_listener = if has_door { Some(listen(&args.kafka_listen, "--kafka-listen").await?) } else { None };
    let http_listener = listen(&args.http_listen, "--http-listen").await?;
    let node = tokio::select! {
        node = start(store, &args, has_door) => node?,
        () = &mut signalled => return Ok(()),
    };
    let stop = CancellationToken::new();
    let mut kafka = match kafka_listener {
        Some(listener) => {
            let options = kafka_options(&args, listener.local_addr()?);
            // Nobody may be reading these lines, and that is no reason to stop.
            let _ = writeln!(std::io::stdout(), "kafka listening on {}", listener.local_addr()?);
            tokio::spawn(kafka::serve(listener, node.clone(), options, stop.clone()))
        }
        None => tokio::spawn(stop.clone().cancelled_owned().map(Ok)),
    };
    let _ = writeln!(std::io::stdout(), "http listening on {}", http_listener.local_addr()?);

    let compactor_bytes = share(args.memory, if has_door { COMPACTOR_PERCENT } else { 100 });
    let compactor = Compactor::new(node.manifest.clone(), Options::new(compactor_bytes, args.gc_grace));
    let outcome = tokio::select! {
        () = signalled => Ok(()),
        error = node.manifest.failed() => Err(error.into()),
        ended = &mut kafka => return ended?.context("the Kafka listener failed"),
        ended = tokio::spawn(http::serve(http_listener)) => ended?.context("the HTTP listener failed"),
        // On this thread, where its planning holds up no client.
        () = compactor.run_for_ever(args.compact_interval), if args.has(Role::Compactor) => Ok(()),
    };

    tracing::info!("stopping once the requests in flight are answered");
    stop.cancel();
    let drained = async {
        let _ = kafka.await;
        node.writer.drain().await;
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

    fn door_share(&self, percent: u64) -> usize {
        let compactor_percent = if self.has(Role::Compactor) { COMPACTOR_PERCENT } else { 0 };
        share(share(self.memory, 100 - compactor_percent) as u64, percent)
    }
}

fn kafka_options(args: &Args, address: SocketAddr) -> KafkaOptions {
    if !address.ip().is_loopback() {
        tracing::warn!("there are no logins: anyone who can reach {address} can read, write and delete topics");
    }
    let (advertised_host, port) = args.advertise.clone().map_or((None, None), |(host, port)| (Some(host), port));
    KafkaOptions {
        advertised_host,
        advertised_port: port.unwrap_or(address.port()),
        lanes: args.lanes,
        auto_create: !args.no_auto_create && args.has(Role::Writer),
        memory_bytes: args.door_share(ARRIVING_PERCENT),
    }
}

fn share(memory_bytes: u64, percent: u64) -> usize {
    (memory_bytes * percent / 100) as usize
}

async fn listen(address: &str, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (choose another with {flag})"))
}

async fn start(store: &StoreArgs, args: &Args, has_door: bool) -> Result<Node> {
    let access = if args.has(Role::Writer) || args.has(Role::Compactor) { Access::Create } else { Access::Read };
    let store = store.open(access).await?;
    let [writer_bytes, reader_bytes, disk_bytes] =
        [WRITER_PERCENT, READER_PERCENT, DISK_PERCENT].map(|percent| args.door_share(percent));
    let disk = if has_door { open_cache(&store, args, disk_bytes.min(64 << 20)).await? } else { None };
    let flush_interval =
        args.flush_interval.unwrap_or(Duration::from_millis(if store.is_directory() { 2 } else { 100 }));
    let manifest =
        Manifest::open(store, ManifestOptions { volume_commits: args.volume_commits, ..ManifestOptions::new(access) })
            .await?;
    let topics = terminal::count(manifest.snapshot().topics().count(), "topic");
    tracing::info!("opened {}: cluster {}, {topics}", manifest.store().url(), manifest.cluster());

    let reader = Reader::new(manifest.clone(), reader_bytes, disk);
    let witness = {
        let reader = reader.clone();
        move |block: FreshBlock<'_>| reader.offer(block.segment, block.position, block.info, block.bytes)
    };
    let options =
        WriterOptions { witness: Some(Box::new(witness)), ..WriterOptions::new(flush_interval, writer_bytes) };
    let defaults = TopicDefaults { partitions: args.default_partitions, retention: args.default_retention.0 };
    let admin = Admin::new(manifest.clone(), defaults, ADMIN_PATIENCE);
    Ok(Node {
        writer: Writer::start(manifest.clone(), options),
        admin,
        reader,
        manifest,
        is_writer: args.has(Role::Writer),
    })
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

fn host_and_port(text: &str) -> Result<(String, Option<u16>), &'static str> {
    const FORM: &str = "write it as HOST or HOST:PORT, with an IPv6 address in brackets";
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, Some(port.parse().map_err(|_| FORM)?)),
        None => (text, None),
    };
    let is_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(v6) if v6.parse::<std::net::Ipv6Addr>().is_ok() => Ok((v6.to_owned(), port)),
        None if (1..=253).contains(&host.len()) && host.chars().all(is_name) => Ok((host.to_owned(), port)),
        _ => Err(FORM),
    }
}

fn address(text: &str) -> Result<String, &'static str> {
    match host_and_port(text) {
        Ok((_, Some(_))) => Ok(text.to_owned()),
        _ => Err("write it as HOST:PORT, such as 127.0.0.1:9092"),
    }
}

fn flush_interval(text: &str) -> Result<Duration, String> {
    let interval = values::duration(text)?;
    if interval > Duration::from_secs(20) {
        Err("it must be at most 20s, or producers would time out".into())
    } else {
        Ok(interval)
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

fn retention(text: &str) -> Result<Retention, String> {
    Ok(Retention(if text == "forever" { None } else { Some(values::duration(text)?) }))
}

//! The flags of `siltlog serve`, and the parsers of their values.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use siltlog_groups::SESSION_TIMEOUTS;
use siltlog_manifest::ManifestOptions;
use siltlog_metadata::MAX_PARTITIONS_PER_TOPIC;
use siltlog_reader::MIN_DISK_BYTES;
use siltlog_server::kafka::MAX_LANES;
use siltlog_store::Store;

use super::memory::MemoryShares;
use super::mirror::MirrorArgs;
use crate::peers::PeerArgs;
use crate::safety::SafetyArgs;
use crate::values;

/// Serve Kafka clients from the store
#[derive(clap::Args)]
#[command(after_help = "Examples:
  siltlog serve
  siltlog serve --store s3://my-bucket/events --cache-dir /var/cache/siltlog
  siltlog serve --roles reader --kafka-listen 127.0.0.1:9093 --http-listen 127.0.0.1:8081")]
pub struct Args {
    /// The roles of this node. A node that is only a compactor opens no Kafka port
    #[arg(
        long,
        env = "SILTLOG_ROLES",
        value_enum,
        value_delimiter = ',',
        default_value = "writer,reader,compactor",
        value_name = "ROLE,…"
    )]
    pub(super) roles: Vec<Role>,
    /// Where Kafka clients connect; port 0 picks a free one
    #[arg(long, env = "SILTLOG_KAFKA_LISTEN", default_value = "127.0.0.1:9092", value_name = "ADDRESS", value_parser = values::address)]
    pub(super) kafka_listen: String,
    /// Where the HTTP API, the schema registry, the console, /metrics and the health checks are served
    #[arg(long, env = "SILTLOG_HTTP_LISTEN", default_value = "127.0.0.1:8080", value_name = "ADDRESS", value_parser = values::address)]
    pub(super) http_listen: String,
    /// Also serve the schema registry at the root of this address, for clients that cannot add /registry to a URL
    #[arg(long, env = "SILTLOG_REGISTRY_LISTEN", value_name = "ADDRESS", value_parser = values::address)]
    pub(super) registry_listen: Option<String>,
    /// Host names by which HTTP clients may reach this node, besides IP addresses, localhost and --advertise; * allows
    /// any
    #[arg(long, env = "SILTLOG_HTTP_HOSTS", value_delimiter = ',', value_name = "HOST,…", value_parser = http_host)]
    pub(super) http_hosts: Vec<String>,
    /// The most partitions that get series of their own in /metrics. The limit applies once to topics and once to
    /// groups
    #[arg(long, env = "SILTLOG_METRICS_PARTITIONS", default_value_t = 1000, value_name = "N")]
    pub(super) metrics_partitions: usize,
    /// The address that clients are told to use [default: the one that each client reached]
    #[arg(long, env = "SILTLOG_ADVERTISE", value_name = "HOST[:KAFKA_PORT]", value_parser = values::host_and_port)]
    pub(super) advertise: Option<(String, Option<u16>)>,
    #[command(flatten)]
    pub(super) peers: PeerArgs,
    /// The least time between flushes under load. A longer one costs fewer requests [default: 100ms on S3, 2ms on a
    /// directory]
    #[arg(long, env = "SILTLOG_FLUSH_INTERVAL", value_name = "DURATION", value_parser = values::flush_interval)]
    pub(super) flush_interval: Option<Duration>,
    /// How many brokers this node appears as to librdkafka 2.10 and later, which allows five requests in flight to each
    #[arg(long, env = "SILTLOG_LANES", default_value_t = 8, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_LANES)))]
    pub(super) lanes: u8,
    /// The memory for records on their way in and out, for the cache and for the compactor
    #[arg(long, env = "SILTLOG_MEMORY", default_value = "1GiB", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, 16 << 20))]
    pub(super) memory: u64,
    /// The directory of the SSD cache, which is kept across restarts [default: ~/.cache/siltlog on S3 or with
    /// --cache-size, otherwise none]
    #[arg(long, env = "SILTLOG_CACHE_DIR", value_name = "DIR")]
    pub(super) cache_dir: Option<PathBuf>,
    /// The most that the SSD cache holds [default: 10GiB]
    #[arg(long, env = "SILTLOG_CACHE_SIZE", value_name = "SIZE", value_parser = |text: &str| values::size_of_at_least(text, MIN_DISK_BYTES))]
    pub(super) cache_size: Option<u64>,
    /// The time between the compactor's passes
    #[arg(long, env = "SILTLOG_COMPACT_INTERVAL", default_value = "1m", value_name = "DURATION", value_parser = compact_interval)]
    pub(super) compact_interval: Duration,
    /// How long objects that are no longer needed stay in the store before they are deleted
    #[arg(long, env = "SILTLOG_GC_GRACE", default_value = "10m", value_name = "DURATION", value_parser = values::grace)]
    pub(super) gc_grace: Duration,
    /// The number of partitions of a topic that is created through this node without a partition count
    #[arg(long, env = "SILTLOG_DEFAULT_PARTITIONS", default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_PARTITIONS_PER_TOPIC)))]
    pub(super) default_partitions: u32,
    /// The retention.ms of a topic that is created through this node without that setting
    #[arg(long, env = "SILTLOG_DEFAULT_RETENTION", default_value = "forever", value_name = "DURATION", value_parser = retention)]
    pub(super) default_retention: Retention,
    /// Do not create a missing topic when a client asks for it
    #[arg(long, env = "SILTLOG_NO_AUTO_CREATE", value_parser = BoolishValueParser::new())]
    pub(super) no_auto_create: bool,
    /// How long a new classic group waits for more members before its first assignment; Kafka's
    /// group.initial.rebalance.delay.ms
    #[arg(long, env = "SILTLOG_GROUP_INITIAL_DELAY", default_value = "3s", value_name = "DURATION", value_parser = initial_delay)]
    pub(super) group_initial_delay: Duration,
    /// How long a member with group.protocol=consumer may go without a heartbeat; Kafka's
    /// group.consumer.session.timeout.ms
    #[arg(long, env = "SILTLOG_GROUP_SESSION_TIMEOUT", default_value = "45s", value_name = "DURATION", value_parser = session_timeout)]
    pub(super) group_session_timeout: Duration,
    /// How long offsets that are committed through this node are kept after their last commit and after their group's
    /// last member has left
    #[arg(long, env = "SILTLOG_OFFSETS_RETENTION", default_value = "forever", value_name = "DURATION", value_parser = offsets_retention)]
    pub(super) offsets_retention: Retention,
    /// The least number of commits between checkpoints
    #[arg(long, env = "SILTLOG_VOLUME_COMMITS", default_value_t = ManifestOptions::VOLUME_COMMITS, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000))]
    pub(super) volume_commits: u64,
    #[command(flatten)]
    pub(super) safety: SafetyArgs,
    #[command(flatten)]
    pub(super) mirror: MirrorArgs,
}

/// How long something is kept. `None` means forever.
#[derive(Clone, Copy)]
pub(super) struct Retention(pub Option<Duration>);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Role {
    /// Takes records from producers
    Writer,
    /// Serves consumers. A node with only this role needs only read access to the store
    Reader,
    /// Seals segments, applies retention and key compaction, and deletes objects that are no longer needed
    Compactor,
}

impl Args {
    pub(super) fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    /// The value of `--flush-interval`, or else the default for this kind of store.
    pub(super) fn flush_interval(&self, store: &Store) -> Duration {
        self.flush_interval.unwrap_or(Duration::from_millis(if store.is_directory() { 2 } else { 100 }))
    }

    pub(super) fn advertised_host(&self) -> Option<&str> {
        self.advertise.as_ref().map(|(host, _)| host.as_str())
    }

    pub(super) fn memory_shares(&self) -> MemoryShares {
        let shares = MemoryShares::of(self.memory, self.serves_kafka(), self.has(Role::Compactor));
        if self.mirror.mirror_from.is_some() { shares.with_mirror() } else { shares }
    }

    pub(super) fn serves_kafka(&self) -> bool {
        self.has(Role::Writer) || self.has(Role::Reader)
    }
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
    let is_enough = |retention: &Retention| retention.0.is_none_or(|duration| duration.as_secs() >= 60);
    Some(retention(text)?).filter(is_enough).ok_or("it must be at least 1m, or forever".into())
}

fn retention(text: &str) -> Result<Retention, String> {
    Ok(Retention(if text == "forever" { None } else { Some(values::duration(text)?) }))
}

//! The command line.

use std::path::PathBuf;

use clap::{ArgGroup, Parser, ValueEnum, value_parser};

/// Benchmarks Siltlog beside Kafka, and through a model of S3's delays.
#[derive(Parser)]
#[command(
    bin_name = "tests/benchmark",
    args_override_self = true,
    group = ArgGroup::new("unusual").multiple(true).conflicts_with("write").args([
        "rigs", "clients", "rounds", "seconds", "gib", "producers", "life_cycles", "keys", "replay_mib", "raw_gets",
        "startup_partitions", "startup_extents", "trickle_topics", "soak_minutes", "flights", "hours",
        "replay_copies", "client_settings", "serve_flags",
    ]),
    after_help = "Examples:\n  tests/benchmark --write\n  tests/benchmark --workload orders --rig s3-model --rounds 1 -- --flush-interval 50ms"
)]
pub struct Options {
    /// The siltlog binary to measure
    #[arg(long)]
    pub binary: PathBuf,

    /// What to run [default: all]
    #[arg(long = "workload", value_name = "NAME", value_delimiter = ',')]
    workloads: Vec<Workload>,

    /// Rewrite these workloads' tables and charts in the manual. Takes no flag but --workload
    #[arg(long, value_name = "PAGE", num_args = 0..=1, default_missing_value = "docs/performance.md")]
    pub write: Option<PathBuf>,

    /// Where to run the workloads that compare rigs: bulk, orders, rebalance, warm and keys
    #[arg(long = "rig", value_name = "NAME", value_delimiter = ',', default_value = "kafka,directory,minio,s3-model")]
    pub rigs: Vec<Rig>,

    /// The clients that produce in the orders workload
    #[arg(long = "client", value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "librdkafka,librdkafka-idempotent,java")]
    pub clients: Vec<OrdersClient>,

    /// How many rounds each median is taken over
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,

    /// The length of a round, in the workloads that run for a time [default: each has its own]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub seconds: Option<u32>,

    /// The size of a round of bulk or http
    #[arg(long, default_value_t = 4.0)]
    pub gib: f64,

    /// How many producers share a round of bulk or http
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    pub producers: u32,

    /// How many times the life workload produces and then compacts
    #[arg(long, default_value_t = 165, value_parser = value_parser!(u32).range(1..))]
    pub life_cycles: u32,

    /// How many distinct keys are compacted, or are in the upsert table
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u32).range(10..))]
    pub keys: u32,

    /// How many flights go into the tables of table-backfill and table-hourly
    #[arg(long, default_value_t = 3_367_760, value_parser = value_parser!(u32).range(1..))]
    pub flights: u32,

    /// How many hourly syncs table-hourly makes
    #[arg(long, default_value_t = 720, value_parser = value_parser!(u32).range(1..))]
    pub hours: u32,

    /// The size of the topic that is replayed
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    pub replay_mib: u32,

    /// How many copies of the flights repack-replay reads
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pub replay_copies: u32,

    /// How many GETs are in flight for the raw rate that replay is compared with
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    pub raw_gets: u32,

    /// How many partitions the startup workload's topic has
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    pub startup_partitions: u32,

    /// How many sealed extents each of those partitions has
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(10..))]
    pub startup_extents: u32,

    /// How many topics the trickle workload writes to
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(1..))]
    pub trickle_topics: u32,

    /// The length of the soak workload
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(4..))]
    pub soak_minutes: u32,

    /// A producer setting for bulk and orders, on every rig alike
    #[arg(short = 'X', value_name = "NAME=VALUE")]
    pub client_settings: Vec<String>,

    /// More flags for `siltlog serve`
    #[arg(last = true)]
    pub serve_flags: Vec<String>,
}

impl Options {
    pub fn workloads(&self) -> Vec<Workload> {
        if self.workloads.is_empty() {
            return Workload::value_variants().iter().copied().filter(|each| *each != Workload::Tables).collect();
        }
        let parts = |workload: &Workload| match workload {
            Workload::Tables => Workload::TABLES.to_vec(),
            other => vec![*other],
        };
        self.workloads.iter().flat_map(parts).collect()
    }

    /// Returns those of the `supported` rigs that `--rig` has selected.
    pub fn rigs_among(&self, supported: &[Rig]) -> Vec<Rig> {
        supported.iter().copied().filter(|rig| self.rigs.contains(rig)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Workload {
    /// 3,000 keyed records a second, of 1.5 KB
    Orders,
    /// Orders over 2,400 partitions, over 8 writers, and through separate readers
    Cluster,
    /// A live consumer of orders, beside a replay and beside the compactor
    Tail,
    /// How long writes wait when the sequencer goes away
    Failover,
    /// 1 KiB incompressible records, as fast as they go
    Bulk,
    /// The same over HTTP, beside the Kafka API
    Http,
    /// The rates of three clients at their default settings, and tuned
    Defaults,
    /// A replay of what was read before, beside Kafka
    Warm,
    /// Sealed records read from a cold node, beside plain GETs
    Replay,
    /// One key's history among a million keys
    Find,
    /// Ten times the flights in from each format, and the memory that takes
    Backfill,
    /// A topic from Kafka into a directory, beside MirrorMaker 2
    Mirror,
    /// The flights to typed Parquet beside DuckDB, and the memory that ten times as many take
    Export,
    /// The flights to typed Parquet from Avro and from Protobuf, beside JSON
    Decode,
    /// The next four workloads
    Tables,
    /// Ten times the flights into an Iceberg table, beside an export and beside Spark
    TableBackfill,
    /// How soon orders can be queried in a table, and what it writes when idle
    TableOrders,
    /// The bytes and the memory of a sync after 1% of an upsert table's keys have changed
    TableUpsert,
    /// A table's files and a query's time after a month of hourly syncs
    TableHourly,
    /// Key compaction, beside Kafka's log cleaner
    Keys,
    /// Sealing, repacking and key compaction by four compactors, beside one
    Compactors,
    /// How long a group of 100 takes to share out its partitions
    Rebalance,
    /// The requests of 1,000 groups, idle and committing
    Groups,
    /// The requests of a cluster that nobody uses
    Idle,
    /// The bytes that the flights in each codec, and nested JSON, take up at rest
    Rest,
    /// The CPU time that repacking the flights takes
    Repack,
    /// Java's consumer on repacked flights, beside flights that are only sealed
    RepackReplay,
    /// The bytes written to the bucket for each byte produced, merges included
    Life,
    /// The PUTs that sealing thousands of slow topics takes
    Trickle,
    /// `siltlog cost --estimate` beside counted requests
    Estimate,
    /// The batches a second that one thread can decide, encode and apply
    Sequencer,
    /// The time and memory to a first fetch, with a long history
    Startup,
    /// The cost of a cycle of garbage collection, with a long history and with a tenth of it
    Collection,
    /// What a first and a second backup copy, and the time that they and a restore take
    Backup,
    /// The memory in which the compactor seals 2 million extents
    Backlog,
    /// The time that the console's pages take, with 10,000 partitions
    Console,
    /// Time and memory at ten times the records, partitions, topics, groups and connections
    Scale,
    /// Memory with a slow store and 1,000 connections
    Overload,
    /// Memory for searches, tails and the compactor, with batches that decompress to 200 MiB
    Compressible,
    /// Orders for 20 minutes with short retention, and the monthly bill
    Soak,
}

impl Workload {
    const TABLES: [Self; 4] = [Self::TableBackfill, Self::TableOrders, Self::TableUpsert, Self::TableHourly];

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn description(self) -> String {
        self.to_possible_value().and_then(|value| Some(value.get_help()?.to_string())).unwrap_or_default()
    }
}

/// A server that a workload can run against.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Rig {
    /// One Kafka broker
    Kafka,
    /// Siltlog on a directory
    Directory,
    /// Siltlog on MinIO
    Minio,
    /// Siltlog on MinIO, behind the proxy that delays and counts
    S3Model,
}

impl Rig {
    /// The rigs on which latency is measured. MinIO without the modelled delays says little about it.
    pub const FOR_LATENCY: [Self; 3] = [Self::Kafka, Self::Directory, Self::S3Model];

    pub fn label(self) -> &'static str {
        match self {
            Self::Kafka => "Kafka 4.4",
            Self::Directory => "Siltlog, directory",
            Self::Minio => "Siltlog, MinIO",
            Self::S3Model => "Siltlog, S3 model",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum OrdersClient {
    Librdkafka,
    LibrdkafkaIdempotent,
    /// Idempotent, as it is by default
    Java,
}

impl OrdersClient {
    pub fn label(self) -> &'static str {
        match self {
            Self::Librdkafka => "librdkafka",
            Self::LibrdkafkaIdempotent => "librdkafka, idempotent",
            Self::Java => "Java, idempotent",
        }
    }
}

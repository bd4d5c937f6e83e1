//! The command line.

use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};

/// Benchmarks Siltlog beside Kafka, and through a model of S3's delays.
#[derive(Parser)]
#[command(
    bin_name = "tests/benchmark",
    args_override_self = true,
    after_help = "Example:\n  tests/benchmark --workload orders --rig s3-model --rounds 1 -- --flush-interval 50ms"
)]
pub struct Options {
    /// The siltlog binary to measure
    #[arg(long)]
    pub binary: PathBuf,

    /// What to run
    #[arg(long = "workload", value_name = "NAME", value_delimiter = ',')]
    #[arg(
        default_value = "bulk,orders,cluster,failover,idle,rebalance,groups,sequencer,rest,life,keys,replay,startup,trickle,export"
    )]
    pub workloads: Vec<Workload>,

    /// Where to run bulk, orders and rebalance. Keys runs on the first two; the other workloads have one rig each
    #[arg(long = "rig", value_name = "NAME", value_delimiter = ',', default_value = "kafka,directory,s3-model")]
    pub rigs: Vec<Rig>,

    /// The producers of orders
    #[arg(long = "client", value_name = "NAME", value_delimiter = ',')]
    #[arg(default_value = "librdkafka,librdkafka-idempotent,java")]
    pub clients: Vec<OrdersClient>,

    /// The producer of bulk
    #[arg(long, value_name = "NAME", default_value = "prebuilt")]
    pub bulk_client: BulkClient,

    /// How many rounds each median is taken over
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,

    /// The length of a round of orders [default: 15 through the S3 model, where commits are few, otherwise 5]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub seconds: Option<u32>,

    /// The size of a round of bulk
    #[arg(long, default_value_t = 4.0)]
    pub gib: f64,

    /// How many producers share a round of bulk
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
    pub producers: u32,

    /// How many times life produces and then compacts
    #[arg(long, default_value_t = 165, value_parser = value_parser!(u32).range(1..))]
    pub life_cycles: u32,

    /// How many distinct keys are compacted
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u32).range(10..))]
    pub keys: u32,

    /// The size of the partition that is replayed
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    pub replay_mib: u32,

    /// How many GETs are in flight for the raw rate that replay is compared with
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..))]
    pub raw_gets: u32,

    /// How many partitions startup's history has
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    pub startup_partitions: u32,

    /// How many sealed extents each of them has
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(10..))]
    pub startup_extents: u32,

    /// How many topics share the trickle
    #[arg(long, default_value_t = 5000, value_parser = value_parser!(u32).range(1..))]
    pub trickle_topics: u32,

    /// A producer setting for bulk and orders, on every rig alike
    #[arg(short = 'X', value_name = "NAME=VALUE")]
    pub client_settings: Vec<String>,

    /// More flags for `siltlog serve`
    #[arg(last = true)]
    pub serve_flags: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Workload {
    /// 1 KiB incompressible records, as fast as they go
    Bulk,
    /// 3,000 keyed records a second, of 1.5 KB
    Orders,
    /// Orders over 2,400 partitions, over 8 writers, and through separate readers
    Cluster,
    /// How long writes wait when the sequencer goes away
    Failover,
    /// The requests of a cluster that nobody uses
    Idle,
    /// How long a group of 100 takes to share out its partitions
    Rebalance,
    /// The requests of 1,000 groups, idle and committing
    Groups,
    /// The batches a second that one thread can decide, encode and apply
    Sequencer,
    /// The bytes that the flights take up once they are sealed
    Rest,
    /// The bytes written to the bucket for each byte produced, merges included
    Life,
    /// Key compaction, beside Kafka's log cleaner
    Keys,
    /// One sealed partition read from a cold node, beside plain GETs
    Replay,
    /// The time and memory to a first fetch, with a long history
    Startup,
    /// The PUTs that sealing thousands of slow topics takes
    Trickle,
    /// The flights to typed Parquet beside DuckDB, and the memory that ten times as many take
    Export,
}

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
    pub fn label(self) -> &'static str {
        match self {
            Self::Kafka => "Kafka 4.4",
            Self::Directory => "Siltlog, directory",
            Self::Minio => "Siltlog, MinIO",
            Self::S3Model => "Siltlog, S3 model",
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum BulkClient {
    /// Requests that Kafka's Java classes encoded beforehand, so that the server sets the rate
    Prebuilt,
    /// The Java producer, which needs about two cores to itself to outrun a server
    Java,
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

//! Starts real processes for tests and benchmarks: Siltlog, MinIO, Kafka and their clients, and a proxy in front of
//! MinIO.
//!
//! Everything listens on loopback, blocks until it is ready, and is killed when it is dropped. Any failure panics, and
//! a process that is dropped during a panic prints the end of its log. The rig knows Siltlog only as a binary.

mod balancer;
mod client;
mod ecosystem;
mod http;
mod kafka;
mod members;
mod minio;
mod node;
mod peer_link;
mod port;
mod postgres;
mod process;
mod proxy;
mod record;
mod siltlog;
mod store;
mod switch;
mod tls;
mod tools;
mod wait;

use std::sync::LazyLock;

pub use balancer::LoadBalancer;
pub use client::{Broker, Client, Consumer, Producer, kcat};
pub use ecosystem::{ConnectWorker, iceberg_spark, spark, spark_replay, streams_counts};
pub use http::{Event, Events, Http, HttpResponse, PendingResponse};
pub use kafka::{Kafka, KafkaListener, kafka_tool};
pub use members::{ClientLibrary, GroupMembers, Transcript};
pub use minio::{ACCESS_KEY, SECRET_KEY};
pub use node::Node;
pub use peer_link::PeerLink;
pub use port::{unused_address, unused_host};
pub use postgres::Postgres;
pub use process::{Process, ProcessOutput, TerminateOnDrop, Usage};
pub use proxy::{Fault, Faults, MultipartStep, Proxy, Request, RequestKind, RequestTotals};
pub use record::{Position, Record, assert_each_stored_once, assert_keys_kept_order, flights, last_flights};
pub use siltlog::{Siltlog, skipped_without_disks};
pub use store::Store;
pub use switch::Switch;
pub use tls::Certificates;
pub use tools::{
    Tool, chromium, engines, flights_json, franz_flood, franz_registry, java, mdn_json, python, repository,
    skipped_without,
};
pub use wait::{heavy_test_lock, wait_for, wait_until};

/// Runs the proxies and the S3 clients behind the blocking API.
static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().expect("start the rig's runtime"));

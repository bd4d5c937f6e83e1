//! The real writer, compactor and export on faulty buckets, in virtual time and under a clock that the test moves.

mod columns;
mod drift;
mod files;
mod history;
mod latest;
mod model;
mod runs;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::{Int32Type, Int64Type, TimestampMillisecondType};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use siltlog_compactor::Compactor;
use siltlog_manifest::ManifestOptions;
use siltlog_metadata::{Request, TopicRef};
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::faulty::{Bucket, Client, Fault, START_MS};
use siltlog_store::{Access, Host, RequestKind};
use siltlog_writer::{Incoming, Writer, WriterOptions};
use tokio::time::sleep;

use crate::*;

const DAY_MS: i64 = 86_400_000;
/// A midnight, some years before the clock starts.
const PAST_MS: i64 = 19_000 * DAY_MS;
const COMPACT: (&str, &str) = ("cleanup.policy", "compact");

/// A few dozen records fill piles, row groups, parts and runs of keys.
const TINY: Shape = Shape {
    workers: 2,
    job_bytes: 400,
    jobs_ahead: 2,
    reader_bytes: 4000,
    piles_bytes: 1500,
    group_bytes: 600,
    group_values: 40,
    open_periods: 1,
    upload_bytes: 8000,
    part_bytes: 2000,
    file_bytes: 1 << 20,
    file_chunks: 1 << 20,
    keys_bytes: 400,
    survivors_bytes: 1 << 20,
};

const TINY_SEGMENTS: siltlog_compactor::SizeTargets = siltlog_compactor::SizeTargets {
    segment_bytes: 6000,
    closed_bytes: 700,
    exclusive_bytes: 1500,
    crumb_bytes: 400,
    block_bytes: 300,
    merge_count: 3,
    loose_extents: 2,
    list_extents: 4,
    max_keys: 50,
};

/// A log with one topic, and a bucket to export it to.
struct World {
    log: Bucket,
    lake: Bucket,
    clock_ms: Arc<AtomicI64>,
    seeds: AtomicU64,
    manifest: Manifest,
    writer: Writer,
    topic: TopicId,
}

/// One `siltlog export`.
struct Exporter {
    log: Client,
    lake: Client,
    topic: TopicId,
    shape: Shape,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    partition: u32,
    offset: i64,
    timestamp_ms: i64,
    key: Option<String>,
    value: Option<String>,
}

fn options() -> Options {
    Options {
        partition: None,
        from: Place::Start,
        until: Place::End,
        values: Values::Raw,
        pins: Pins::default(),
        drift: Drift::Rewrite,
        partitioning: None,
        prefix: None,
        outer_folders: Vec::new(),
        order: None,
        dry_run: false,
        latest_per_key: false,
        allow_gaps: false,
        memory_bytes: 0,
        cores: 0,
        temp_dir: std::env::temp_dir(),
    }
}

fn typed(pins: &str) -> Options {
    Options { values: Values::Auto, pins: pins.parse().unwrap(), ..options() }
}

fn row(timestamp_ms: i64, key: &str, value: Option<&str>) -> Row {
    Row { partition: 0, offset: -1, timestamp_ms, key: Some(key.into()), value: value.map(Into::into) }
}

/// One a day, each with a key of its own.
fn daily(days: std::ops::Range<i64>) -> Vec<Row> {
    days.map(|day| row(PAST_MS + day * DAY_MS, &format!("k{day}"), Some(&format!("v{day}")))).collect()
}

impl World {
    async fn new(partitions: u32, config: &[(&str, &str)]) -> Self {
        let (log, clock_ms) = (Bucket::default(), Arc::new(AtomicI64::new(START_MS)));
        let options = ManifestOptions { probes_late: true, ..ManifestOptions::new(Access::Create) };
        let manifest = Manifest::open(client(&log, &clock_ms, 0).store, options).await.unwrap();
        let writer = Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, 64 << 20));
        let world = Self { log, lake: Bucket::default(), clock_ms, seeds: 1.into(), manifest, writer, topic: 1.into() };
        let config = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        world.submit(Request::CreateTopic { topic: world.topic, name: "t".into(), partitions, config }).await;
        world
    }

    fn client(&self, bucket: &Bucket) -> Client {
        client(bucket, &self.clock_ms, self.seeds.fetch_add(1, SeqCst))
    }

    fn step(&self, by_ms: i64) {
        self.clock_ms.fetch_add(by_ms, SeqCst);
    }

    async fn submit(&self, request: Request) {
        assert_eq!(self.manifest.submit(request).await.unwrap().refusal(), None);
    }

    async fn trim(&self, partition: u32, offset: i64) {
        self.submit(Request::Trim { topic: self.topic, before: vec![(partition, offset).into()] }).await;
    }

    /// One batch. Returns the rows with their places.
    async fn write(&self, partition: u32, rows: &[Row]) -> Vec<Row> {
        let mut builder = BatchBuilder::default();
        for row in rows {
            let [key, value] = [&row.key, &row.value].map(|text| text.as_deref().map(str::as_bytes));
            builder.push(&Record { timestamp_ms: row.timestamp_ms, key, value, headers: Vec::new() });
        }
        let codec = if rows.len().is_multiple_of(2) { Codec::None } else { Codec::Lz4 };
        let incoming = Incoming { topic: TopicRef::Id(self.topic), partition, batch: builder.finish(codec, None) };
        let receipt = self.writer.stream().append(vec![incoming], self.writer.budget().take(0).await).await;
        let base_offset = receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap().base_offset;
        (base_offset..).zip(rows).map(|(offset, row)| Row { partition, offset, ..row.clone() }).collect()
    }

    /// Each row in a batch and an object of its own.
    async fn write_each(&self, partition: u32, rows: &[Row]) -> Vec<Row> {
        let mut written = Vec::new();
        for row in rows.chunks(1) {
            written.extend(self.write(partition, row).await);
        }
        written
    }

    async fn write_json(&self, values: &[&str]) {
        self.write(0, &Vec::from_iter(values.iter().map(|value| row(PAST_MS, "k", Some(value))))).await;
    }

    /// Rewrites what it can, and deletes every object that is dead then.
    async fn scour(&self) {
        let options = siltlog_compactor::Options::new(64 << 20, Duration::ZERO);
        let options = siltlog_compactor::Options { shape: TINY_SEGMENTS, ..options };
        Compactor::new(self.manifest.clone(), options).run_once().await.unwrap();
    }

    fn exporter(&self) -> Exporter {
        Exporter { log: self.client(&self.log), lake: self.client(&self.lake), topic: self.topic, shape: TINY }
    }

    async fn export(&self, options: &Options) -> Result<Summary, ExportError> {
        self.exporter().run(options).await
    }

    async fn keys(&self, prefix: &str) -> Vec<String> {
        self.client(&self.lake).store.list(prefix, "").await.unwrap()
    }

    /// What a query engine would find. A file that goes while it is being read is left out.
    async fn files(&self) -> BTreeMap<String, Vec<RecordBatch>> {
        let (store, mut files) = (self.client(&self.lake).store, BTreeMap::new());
        let mut keys = self.keys("").await;
        keys.retain(|key| !key.starts_with('_'));
        let reads = keys.iter().map(|key| store.get(key));
        for (key, bytes) in keys.iter().zip(futures_util::future::try_join_all(reads).await.unwrap()) {
            let reader = bytes.map(|bytes| ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap());
            files.extend(reader.map(|reader| (key.clone(), reader.map(Result::unwrap).collect())));
        }
        files
    }

    /// Sorted. The values are those in `_value`.
    async fn rows(&self) -> Vec<Row> {
        let mut all = Vec::new();
        for (key, batches) in self.files().await {
            let rows: Vec<Row> = batches.iter().flat_map(rows).collect();
            let folder = |row: &Row| Partitioning::Day.folder(Partitioning::Day.period(row.timestamp_ms));
            assert!(rows.iter().all(|row| key.starts_with(&folder(row))), "{key}");
            let mut last_offsets = BTreeMap::new();
            assert!(rows.iter().all(|row| last_offsets.insert(row.partition, row.offset) < Some(row.offset)), "{key}");
            all.extend(rows);
        }
        all.sort();
        all
    }

    /// As `key=value`, sorted.
    async fn brief(&self) -> String {
        let brief = |row: &Row| row.key.iter().chain(&row.value).cloned().collect::<Vec<_>>().join("=");
        let mut rows: Vec<_> = self.rows().await.iter().map(brief).collect();
        rows.sort();
        rows.join(" ")
    }
}

fn client(bucket: &Bucket, clock_ms: &Arc<AtomicI64>, seed: u64) -> Client {
    let clock_ms = clock_ms.clone();
    bucket.client_on(Host::simulated(seed, move || clock_ms.load(SeqCst)))
}

fn rows(batch: &RecordBatch) -> Vec<Row> {
    let text = |name: &str| {
        let texts = batch[name].as_binary::<i32>().iter();
        texts.map(|bytes| bytes.map(|bytes| String::from_utf8(bytes.into()).unwrap())).collect::<Vec<_>>()
    };
    let row = |(at, (key, value))| Row {
        partition: batch["_partition"].as_primitive::<Int32Type>().value(at) as u32,
        offset: batch["_offset"].as_primitive::<Int64Type>().value(at),
        timestamp_ms: batch["_timestamp"].as_primitive::<TimestampMillisecondType>().value(at),
        key,
        value,
    };
    text("_key").into_iter().zip(text("_value")).enumerate().map(row).collect()
}

impl Exporter {
    fn destination(&self) -> Destination {
        Destination::new(self.lake.store.clone(), None)
    }

    async fn run(&self, options: &Options) -> Result<Summary, ExportError> {
        let manifest = Manifest::open(self.log.store.clone(), ManifestOptions::new(Access::Read)).await?;
        let (destination, topic, shape) = (self.destination(), self.topic, self.shape);
        let run = Run { manifest: &manifest, topic, destination, options, shape, tell: &|_| {}, announce: &|_| {} };
        let outcome = run.complete().await;
        assert_eq!(self.log.store.meter().usage(RequestKind::Put).requests, 0);
        outcome
    }

    /// Runs `meanwhile` while the export is held up at the first request that `client` makes of this kind for a key
    /// with this prefix.
    async fn run_held(
        &self,
        options: &Options,
        (client, kind, prefix): (&Client, RequestKind, &'static str),
        meanwhile: impl Future,
    ) -> Result<Summary, ExportError> {
        let (reached, is_reached) = tokio::sync::oneshot::channel();
        let (mut reached, mut until) = (Some(reached), None);
        client.inject(move |seen, key| {
            let now = tokio::time::Instant::now();
            if let Some(reached) = reached.take_if(|_| seen == kind && key.starts_with(prefix)) {
                // Shorter than a request's deadline.
                until = reached.send(()).ok().map(|()| now + Duration::from_secs(9));
            }
            until.filter(|until| *until > now).map(|until| Fault::Delay(until - now))
        });
        let meanwhile = async {
            is_reached.await.unwrap();
            meanwhile.await;
        };
        tokio::join!(self.run(options), meanwhile).0
    }
}

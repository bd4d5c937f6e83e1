//! The harness for the export's tests. It runs the real writer, compactor and export on faulty buckets, in virtual time
//! and under a clock that the test moves.

mod columns;
mod debezium;
mod drift;
mod erasure;
mod files;
mod history;
mod latest;
mod model;
mod runs;
mod schemas;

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
use siltlog_metadata::{CreateTopic, Offset, Request, TopicRef, Trim};
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::faulty::{Bucket, Client, Fault, START_MS};
use siltlog_store::{Access, Host, RequestKind};
use siltlog_writer::{IncomingBatch, Writer, WriterOptions};
use tokio::time::sleep;

use crate::*;

const DAY_MS: i64 = 86_400_000;
/// A midnight, some years before the clock starts.
const PAST_MS: i64 = 19_000 * DAY_MS;
const COMPACT: (&str, &str) = ("cleanup.policy", "compact");

/// Limits so small that a few dozen records fill the row buffers, row groups, upload parts and sorted runs of keys.
const TINY_LIMITS: ExportLimits = ExportLimits {
    workers: 2,
    job_bytes: 400,
    jobs_ahead: 2,
    reader_bytes: 4000,
    row_buffer_bytes: 1500,
    row_group_bytes: 600,
    row_group_values: 40,
    open_periods: 1,
    upload_bytes: 8000,
    part_bytes: 2000,
    file_bytes: 1 << 20,
    file_column_chunks: 1 << 20,
    key_sort_bytes: 400,
    latest_offsets_bytes: 1 << 20,
    unavailable_values_bytes: 1 << 20,
};

const TINY_SEGMENTS: siltlog_compactor::SizeTargets = siltlog_compactor::SizeTargets {
    segment_bytes: 6000,
    finished_segment_bytes: 700,
    exclusive_bytes: 1500,
    small_segment_bytes: 400,
    block_bytes: 300,
    merge_count: 3,
    min_extents_to_page: 2,
    list_extents: 4,
    max_keys: 50,
};

/// A log with one topic, and a bucket to export it to.
struct World {
    log: Bucket,
    target: Bucket,
    clock_ms: Arc<AtomicI64>,
    seeds: AtomicU64,
    manifest: Manifest,
    writer: Writer,
    topic: TopicId,
}

/// One process that runs `siltlog export`, with its own clients of the two buckets.
struct Exporter {
    log: Client,
    target: Client,
    topic: TopicId,
    limits: ExportLimits,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    partition: u32,
    offset: i64,
    timestamp_ms: i64,
    key: Option<String>,
    value: Option<String>,
}

/// Options that export the whole topic with raw values.
fn options() -> ExportOptions {
    ExportOptions {
        partition: None,
        from: OffsetSpec::Start,
        until: OffsetSpec::End,
        values: ValueMode::Raw,
        registry: None,
        pins: Pins::default(),
        drift: DriftPolicy::Rewrite,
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

/// Options that give JSON fields columns, with these pins.
fn typed(pins: &str) -> ExportOptions {
    ExportOptions { values: ValueMode::Auto, pins: pins.parse().unwrap(), ..options() }
}

fn row(timestamp_ms: i64, key: &str, value: Option<&str>) -> Row {
    Row { partition: 0, offset: -1, timestamp_ms, key: Some(key.into()), value: value.map(Into::into) }
}

/// Makes one row for each day, each with a key of its own.
fn daily(days: std::ops::Range<i64>) -> Vec<Row> {
    days.map(|day| row(PAST_MS + day * DAY_MS, &format!("k{day}"), Some(&format!("v{day}")))).collect()
}

impl World {
    async fn new(partitions: u32, config: &[(&str, &str)]) -> Self {
        Self::with_seed(0, partitions, config).await
    }

    /// Stores of one seed have the same id, as copies of one store do.
    async fn with_seed(seed: u64, partitions: u32, config: &[(&str, &str)]) -> Self {
        let (log, clock_ms) = (Bucket::default(), Arc::new(AtomicI64::new(START_MS)));
        let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Create) };
        let manifest = Manifest::open(client(&log, &clock_ms, seed).store, options).await.unwrap();
        let writer = Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, 64 << 20));
        let world =
            Self { log, target: Bucket::default(), clock_ms, seeds: 1.into(), manifest, writer, topic: 1.into() };
        let config = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        world
            .submit(Request::CreateTopic(CreateTopic { topic: world.topic, name: "t".into(), partitions, config }))
            .await;
        world
    }

    fn client(&self, bucket: &Bucket) -> Client {
        client(bucket, &self.clock_ms, self.seeds.fetch_add(1, SeqCst))
    }

    fn advance_clock(&self, by_ms: i64) {
        self.clock_ms.fetch_add(by_ms, SeqCst);
    }

    async fn submit(&self, request: Request) {
        assert_eq!(self.manifest.submit(request).await.unwrap().refusal(), None);
    }

    async fn trim(&self, partition: u32, offset: i64) {
        self.submit(Request::Trim(Trim { topic: self.topic, cuts: vec![(partition, Offset(offset)).into()] })).await;
    }

    /// Writes the rows as one batch, and returns them with their partitions and offsets.
    async fn write(&self, partition: u32, rows: &[Row]) -> Vec<Row> {
        let records = rows.iter().map(|row| {
            let [key, value] = [&row.key, &row.value].map(|text| text.as_deref().map(str::as_bytes));
            Record { timestamp_ms: row.timestamp_ms, key, value, headers: Vec::new() }
        });
        let base_offset = self.write_records(partition, &Vec::from_iter(records)).await;
        (base_offset.0..).zip(rows).map(|(offset, row)| Row { partition, offset, ..row.clone() }).collect()
    }

    /// Writes the records as one batch, and returns the offset of the first.
    async fn write_records(&self, partition: u32, records: &[Record<'_>]) -> Offset {
        let mut builder = BatchBuilder::default();
        for record in records {
            builder.push(record);
        }
        let codec = if records.len().is_multiple_of(2) { Codec::None } else { Codec::Lz4 };
        let incoming = IncomingBatch { topic: TopicRef::Id(self.topic), partition, batch: builder.finish(codec, None) };
        let receipt = self.writer.stream().append(vec![incoming], self.writer.budget().take(0).await).await;
        receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap().base_offset
    }

    /// Writes each row in a batch and an object of its own.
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

    /// Runs the compactor, which rewrites what it can and then deletes every dead object.
    async fn compact(&self) {
        let options = siltlog_compactor::CompactorOptions::new(64 << 20, Duration::ZERO);
        let options = siltlog_compactor::CompactorOptions { size_targets: TINY_SEGMENTS, ..options };
        Compactor::new(self.manifest.clone(), options).run_once().await.unwrap();
    }

    fn exporter(&self) -> Exporter {
        Exporter {
            log: self.client(&self.log),
            target: self.client(&self.target),
            topic: self.topic,
            limits: TINY_LIMITS,
        }
    }

    async fn export(&self, options: &ExportOptions) -> Result<ExportSummary, ExportError> {
        self.exporter().run(options).await
    }

    async fn keys(&self, prefix: &str) -> Vec<String> {
        self.client(&self.target).store.list(prefix, "").await.unwrap()
    }

    /// Returns the data files as a query engine would find them. A file that is deleted while it is being read is left
    /// out.
    async fn files(&self) -> BTreeMap<String, Vec<RecordBatch>> {
        let (store, mut files) = (self.client(&self.target).store, BTreeMap::new());
        let mut keys = self.keys("").await;
        keys.retain(|key| !key.starts_with('_'));
        let reads = keys.iter().map(|key| store.get(key));
        for (key, bytes) in keys.iter().zip(futures_util::future::try_join_all(reads).await.unwrap()) {
            let reader = bytes.map(|bytes| ParquetRecordBatchReaderBuilder::try_new(bytes).unwrap().build().unwrap());
            files.extend(reader.map(|reader| (key.clone(), reader.map(Result::unwrap).collect())));
        }
        files
    }

    /// Returns all exported rows, sorted, with the values from `_value`. It checks each row's folder and order on the
    /// way.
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

    /// Returns the exported rows as sorted `key=value` pairs.
    async fn key_values(&self) -> String {
        let key_values = |row: &Row| row.key.iter().chain(&row.value).cloned().collect::<Vec<_>>().join("=");
        let mut rows: Vec<_> = self.rows().await.iter().map(key_values).collect();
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
        Destination::new(self.target.store.clone(), None)
    }

    async fn run(&self, options: &ExportOptions) -> Result<ExportSummary, ExportError> {
        let manifest = Manifest::open(self.log.store.clone(), ManifestOptions::new(Access::Read)).await?;
        let (destination, topic, limits) = (self.destination(), self.topic, self.limits);
        let run = ExportRun {
            manifest: &manifest,
            topic,
            destination,
            options,
            limits,
            catalog: options.catalog(&manifest),
            on_progress: &|_| {},
            on_rewrite: &|_| {},
        };
        let outcome = run.run_with_retries().await;
        assert_eq!(self.log.store.meter().usage(RequestKind::Put).requests, 0);
        outcome
    }

    /// Runs `meanwhile` while the export is held up at the first request that `client` makes of this kind for a key
    /// with this prefix.
    async fn run_paused(
        &self,
        options: &ExportOptions,
        (client, kind, prefix): (&Client, RequestKind, &'static str),
        meanwhile: impl Future,
    ) -> Result<ExportSummary, ExportError> {
        let (reached, is_reached) = tokio::sync::oneshot::channel();
        let (mut reached, mut until) = (Some(reached), None);
        client.inject(move |seen, key| {
            let now = tokio::time::Instant::now();
            if let Some(reached) = reached.take_if(|_| seen == kind && key.starts_with(prefix)) {
                // The delay is shorter than a request's deadline, so the request does not time out.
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

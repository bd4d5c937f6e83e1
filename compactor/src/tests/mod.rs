//! The real writer, reader and compactor on a faulty bucket, in virtual time and under a clock that the test moves.

mod avro;
mod clocks;
mod collection;
mod commits;
mod erasure;
mod erasure_faults;
mod guards;
mod jobs;
mod lookups;
mod model;
mod repack;
mod repack_round_trip;
mod sharing;
mod tables;
mod transactions;
mod verify;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, keys};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::Epoch;
use siltlog_metadata::{
    AlterTopic, BlockLocation, CreateTopic, Offset, Partition, Request, Sealed, TopicId, TopicRef, Trim,
};
use siltlog_reader::{
    Fetch, FetchPartition, FetchedPartition as Fetched, Isolation, ReadAhead, ReadError, Reader, read_contents,
};
use siltlog_segment::{BatchBuilder, Batches, Codec, Header, PlacedBatch, Record};
use siltlog_store::faulty::{Bucket, Client, Fault, START_MS};
use siltlog_store::{Access, Host, RequestKind};
use siltlog_writer::{AppendError, IncomingBatch, Writer, WriterOptions};
use tokio::time::sleep;

use crate::*;

const MEMORY_BYTES: usize = 64 << 20;
const GRACE: Duration = Duration::from_secs(600);
const GRACE_MS: i64 = 600_000;
/// Shorter than a request's deadline.
const PAUSE: Duration = Duration::from_secs(8);
const BACKGROUND: PassMode = PassMode::Background { interval: Duration::from_secs(60) };
const COMPACT: (&str, &str) = ("cleanup.policy", "compact");

/// A few dozen records fill segments, tiers and three levels of pages.
const TINY: SizeTargets = SizeTargets {
    segment_bytes: 6000,
    finished_segment_bytes: 700,
    exclusive_bytes: 1500,
    small_segment_bytes: 400,
    block_bytes: 300,
    merge_count: 3,
    min_extents_to_page: 2,
    list_extents: 4,
    max_keys: 5,
};

/// One bucket and one clock, shared by the processes of a test.
struct Cluster {
    bucket: Bucket,
    clock_ms: Arc<AtomicI64>,
    seeds: AtomicU64,
    size_targets: SizeTargets,
}

/// A process with a writer and a reader, whose requests can be given faults.
struct Process {
    client: Client,
    manifest: Manifest,
    writer: Writer,
    reader: Reader,
    size_targets: SizeTargets,
}

/// A record, as text.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    offset: i64,
    timestamp_ms: i64,
    key: Option<String>,
    value: Option<String>,
}

fn topic(number: u128) -> TopicId {
    number.into()
}

fn row(key: &str, value: Option<&str>) -> Row {
    Row { offset: -1, timestamp_ms: START_MS, key: Some(key.into()), value: value.map(Into::into) }
}

fn set(key: &str, value: &str) -> Row {
    row(key, Some(value))
}

fn tombstone(key: &str) -> Row {
    row(key, None)
}

/// Text that zstd can do little with.
fn incompressible(seed: u64, size_bytes: usize) -> String {
    use rand::prelude::*;
    let mut rng = StdRng::seed_from_u64(seed);
    (0..size_bytes).map(|_| char::from(rng.random_range(0..128u8))).collect()
}

fn rows(placed: &PlacedBatch) -> Vec<Row> {
    assert!(placed.batch.passes_crc());
    let (mut rows, text) = (Vec::new(), |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap());
    let note = |Offset(offset), record: &Record<'_>| {
        assert_eq!(record.headers, [Header { key: b"h", value: record.key }]);
        let Record { timestamp_ms, key, value, .. } = *record;
        rows.push(Row { offset, timestamp_ms, key: key.map(text), value: value.map(text) });
    };
    if !placed.batch.is_marker() {
        placed.for_each(note).unwrap();
    }
    rows
}

fn build(rows: &[Row]) -> BatchBuilder {
    let mut builder = BatchBuilder::default();
    for row in rows {
        let [key, value] = [&row.key, &row.value].map(|text| text.as_deref().map(str::as_bytes));
        builder.push(&Record {
            timestamp_ms: row.timestamp_ms,
            key,
            value,
            headers: vec![Header { key: b"h", value: key }],
        });
    }
    builder
}

/// The batches in a fetch's response.
fn fetched_batches(fetched: &Fetched) -> Vec<PlacedBatch> {
    let place = |batch: siltlog_segment::Batch| PlacedBatch { base_offset: batch.base_offset(), batch };
    Batches(fetched.batches.to_bytes()).map(Result::unwrap).map(place).collect()
}

/// Writes each row as `key=value`, or a tombstone as its key alone.
fn as_text(rows: &[Row]) -> String {
    let as_text = |row: &Row| row.key.iter().chain(&row.value).cloned().collect::<Vec<_>>().join("=");
    rows.iter().map(as_text).collect::<Vec<_>>().join(" ")
}

impl Cluster {
    fn new(size_targets: SizeTargets) -> Self {
        Self { bucket: Bucket::default(), clock_ms: Arc::new(START_MS.into()), seeds: 0.into(), size_targets }
    }

    /// Starts a cluster and a process, and creates topic 1 with one partition.
    async fn with_topic(size_targets: SizeTargets, config: &[(&str, &str)]) -> (Self, Process) {
        let cluster = Self::new(size_targets);
        let process = cluster.start().await;
        process.create(1, 1, config).await;
        (cluster, process)
    }

    fn now_ms(&self) -> i64 {
        self.clock_ms.load(SeqCst)
    }

    fn advance_clock(&self, by_ms: i64) {
        self.clock_ms.fetch_add(by_ms, SeqCst);
    }

    fn client(&self) -> Client {
        let clock_ms = self.clock_ms.clone();
        self.bucket.client_on(Host::simulated(self.seeds.fetch_add(1, SeqCst), move || clock_ms.load(SeqCst)))
    }

    async fn start(&self) -> Process {
        let client = self.client();
        let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Create) };
        let manifest = Manifest::open(client.store.clone(), options).await.unwrap();
        let writer = Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, MEMORY_BYTES));
        Process {
            reader: Reader::new(manifest.clone(), MEMORY_BYTES, None),
            client,
            manifest,
            writer,
            size_targets: self.size_targets,
        }
    }

    /// Reads topic 1 through a new process, which has nothing but the bucket.
    async fn replay(&self) -> String {
        as_text(&self.start().await.read(1, 0).await)
    }

    /// Every value that is in the bucket, live or dead. There must be no fresh segment.
    async fn stored_values(&self) -> BTreeSet<String> {
        let Process { client, reader, .. } = self.start().await;
        let mut values = BTreeSet::new();
        for listed in client.store.list_objects("").await.unwrap() {
            match Object::parse(&listed.key) {
                Some(Object::Commit(slot)) => {
                    let link = Chain::new(client.store.clone()).read_commit(slot).await.unwrap().unwrap();
                    assert_eq!(link.records_position(), listed.size_bytes, "records are inlined in {}", listed.key);
                }
                Some(Object::Segment { epoch, id }) => {
                    let contents = read_contents(&client.store, &listed.key, listed.size_bytes).await.unwrap();
                    let home = BlockLocation::Sealed(Arc::new(Sealed { epoch, ..Sealed::default() }));
                    let blocks = contents.block_table.open(Some((id, &home))).unwrap();
                    for extent in contents.extents.iter().map(|owned| blocks.extent(&owned.extent).unwrap()) {
                        let mut walk = reader.walk_within(&extent, Offset::ZERO);
                        while let Some(leaf) = walk.next_leaf().await.unwrap() {
                            let batches = reader.batches(&leaf).await.unwrap();
                            values.extend(batches.iter().flat_map(rows).filter_map(|row| row.value));
                        }
                    }
                }
                _ => {}
            }
        }
        values
    }

    async fn assert_undamaged(&self) {
        let process = self.start().await;
        assert!(verify_chain(&process.client.store).await.unwrap().0.is_empty());
        let report = process.compactor(GRACE).verify(VerifyDepth::Deep).await.unwrap();
        assert!(report.damage.is_empty(), "{:?}", report.damage);
    }
}

impl Process {
    fn compactor(&self, gc_grace: Duration) -> Compactor {
        Compactor::new(
            self.manifest.clone(),
            CompactorOptions { size_targets: self.size_targets, ..CompactorOptions::new(MEMORY_BYTES, gc_grace) },
        )
    }

    /// Makes a pass that does everything that is due.
    async fn compact(&self) -> PassSummary {
        self.compactor(GRACE).run_once().await.unwrap()
    }

    /// Makes a pass with no grace period, which leaves no dead record.
    async fn compact_thoroughly(&self) -> PassSummary {
        self.compactor(Duration::ZERO).run_once().await.unwrap()
    }

    async fn run(&self, request: Request) {
        assert_eq!(self.manifest.submit(request).await.unwrap().refusal(), None);
    }

    async fn create(&self, number: u128, partitions: u32, config: &[(&str, &str)]) {
        let config = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        self.run(Request::CreateTopic(CreateTopic {
            topic: topic(number),
            name: format!("t{number}"),
            partitions,
            config,
        }))
        .await;
    }

    async fn configure(&self, number: u128, name: &str, value: &str) {
        let old = self.manifest.sync().await.unwrap().topic(topic(number)).unwrap().config.overrides().clone();
        let mut new = old.clone();
        new.insert(name.into(), value.into());
        self.run(Request::AlterTopic(AlterTopic::new(topic(number), None, Some([old, new])))).await;
    }

    async fn trim(&self, number: u128, partition: u32, offset: i64) {
        self.run(Request::Trim(Trim { topic: topic(number), cuts: vec![(partition, Offset(offset)).into()] })).await;
    }

    /// Appends a batch for each entry, in one commit. Returns their base offsets.
    async fn send(&self, batches: &[(u128, u32, &[Row])], codec: Codec) -> Result<Vec<i64>, AppendError> {
        let incoming = batches.iter().map(|(number, partition, rows)| IncomingBatch {
            topic: TopicRef::Id(topic(*number)),
            partition: *partition,
            batch: build(rows).finish(codec, None),
        });
        let receipt = self.writer.stream().append(incoming.collect(), self.writer.budget().take(0).await).await;
        let outcomes = receipt.outcomes(std::future::pending::<()>()).await;
        outcomes.into_iter().map(|outcome| Ok(outcome?.base_offset.0)).collect()
    }

    /// Appends a batch that is already encoded to the first partition of a topic.
    async fn send_batch(&self, number: u128, batch: bytes::Bytes) {
        let incoming = vec![IncomingBatch { topic: TopicRef::Id(topic(number)), partition: 0, batch }];
        let receipt = self.writer.stream().append(incoming, self.writer.budget().take(0).await).await;
        receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap();
    }

    /// Appends one batch to topic 1.
    async fn write(&self, rows: &[Row]) -> i64 {
        self.send(&[(1, 0, rows)], Codec::None).await.unwrap()[0]
    }

    async fn fetch(&self, number: u128, partition: u32, offset: i64, max_bytes: usize) -> Result<Fetched, ReadError> {
        let wanted =
            vec![FetchPartition { topic: TopicRef::Id(topic(number)), partition, offset: Offset(offset), max_bytes }];
        let fetch =
            Fetch { partitions: wanted, max_bytes, min_bytes: 1, isolation: Isolation::Committed, compresses: true };
        self.reader.fetch(&fetch, &mut ReadAhead::default(), sleep(PAUSE)).await.partitions.remove(0)
    }

    async fn partition(&self, number: u128, index: u32) -> Partition {
        self.manifest.sync().await.unwrap().any_topic(topic(number)).unwrap().partition(index).unwrap().clone()
    }

    async fn batches(&self, number: u128, index: u32) -> Vec<PlacedBatch> {
        let (partition, mut batches) = (self.partition(number, index).await, Vec::new());
        let mut offset = partition.start_offset();
        while offset < partition.end_offset() {
            let fetched = self.fetch(number, index, offset.0, 1 << 20).await.unwrap();
            assert!(fetched.next_offset > offset, "a consumer is stuck at {offset}");
            offset = fetched.next_offset;
            batches.extend(fetched_batches(&fetched));
        }
        batches
    }

    async fn read(&self, number: u128, index: u32) -> Vec<Row> {
        let start_offset = self.partition(number, index).await.start_offset();
        self.batches(number, index).await.iter().flat_map(rows).filter(|row| row.offset >= start_offset.0).collect()
    }

    async fn list(&self, prefix: &str) -> Vec<String> {
        self.client.store.list(prefix, "").await.unwrap()
    }

    async fn flip_byte(&self, key: &str, at: usize) {
        let mut bytes = self.client.store.get(key).await.unwrap().unwrap().to_vec();
        bytes[at] ^= 1;
        self.client.store.upload(key, &[bytes.into()]).await.unwrap();
    }

    fn requests(&self, kind: RequestKind) -> u64 {
        self.client.store.meter().usage(kind).requests
    }

    /// Holds up the next PUT under `prefix`, and keeps the process from hearing of anything that happens meanwhile.
    fn freeze_at(&self, prefix: &'static str) {
        let mut until = None;
        self.client.inject(move |kind, key| {
            let now = tokio::time::Instant::now();
            until = until.or((kind == RequestKind::Put && key.starts_with(prefix)).then_some(now + PAUSE));
            until.filter(|until| *until > now).map(|until| Fault::Delay(until - now))
        });
    }
}

/// Runs `meanwhile` during the pause that `paused` meets.
async fn during<T>(paused: impl Future<Output = T>, meanwhile: impl Future) -> T {
    tokio::join!(paused, async {
        sleep(Duration::from_secs(1)).await;
        meanwhile.await
    })
    .0
}

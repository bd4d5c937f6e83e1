//! The engine against the model source, with the real writer, reader and compactor on a faulty bucket, in virtual time.

mod copying;
mod promotion;
mod random;
mod stopping;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use siltlog_compactor::{Compactor, CompactorOptions, PassSummary, SizeTargets, VerifyDepth};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::{AlterTopic, Offset, Partition, Refusal, Request, State, TopicId, TopicRef};
use siltlog_reader::Reader;
use siltlog_store::faulty::{Bucket, Client, START_MS};
use siltlog_store::{Access, Host};
use siltlog_writer::{AppendError, IncomingBatch, Writer, WriterOptions};
use tokio::time::{Instant, sleep, timeout};

use crate::model::{ModelRecord, ModelSource, Producer, read_committed};
use crate::*;

const MEMORY_BYTES: usize = 64 << 20;
const COMPACT: (&str, &str) = ("cleanup.policy", "compact");
const GRACE: Duration = Duration::from_secs(600);

/// A few dozen records fill segments, tiers and pages.
const TINY: SizeTargets = SizeTargets {
    segment_bytes: 6000,
    finished_segment_bytes: 1500,
    exclusive_bytes: 1500,
    small_segment_bytes: 400,
    block_bytes: 500,
    merge_count: 3,
    min_extents_to_page: 2,
    list_extents: 4,
    max_keys: 100,
};

/// A source, a bucket, and a process that stays up to look at the bucket.
struct World {
    source: Arc<ModelSource>,
    bucket: Bucket,
    began_at: Instant,
    seeds: AtomicU64,
    manifest: Manifest,
}

fn record(text: &str) -> ModelRecord {
    let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value.to_owned())));
    ModelRecord { key: key.into(), value, timestamp_ms: START_MS }
}

fn following() -> MirrorOptions {
    MirrorOptions { follows: true, ..MirrorOptions::default() }
}

fn with_config(name: &str, value: &str) -> MirrorOptions {
    MirrorOptions { config: BTreeMap::from([(name.into(), value.into())]), ..MirrorOptions::default() }
}

fn client(bucket: &Bucket, seed: u64, began_at: Instant) -> Client {
    bucket.client_on(Host::simulated(seed, move || START_MS + began_at.elapsed().as_millis() as i64))
}

async fn open(client: &Client) -> Manifest {
    let options = ManifestOptions { defers_probe: true, ..ManifestOptions::new(Access::Create) };
    Manifest::open(client.store.clone(), options).await.unwrap()
}

impl World {
    async fn new(seed: u64) -> Self {
        let (bucket, began_at) = (Bucket::default(), Instant::now());
        let manifest = open(&client(&bucket, seed << 32, began_at)).await;
        Self { source: ModelSource::new(seed), bucket, began_at, seeds: ((seed << 32) + 1).into(), manifest }
    }

    /// A world whose source has the topic `t`, with one partition.
    async fn with_topic(settings: &[(&str, &str)]) -> Self {
        let world = Self::new(0).await;
        world.source.lock().create("t", 1, settings);
        world
    }

    fn client(&self) -> Client {
        client(&self.bucket, self.seeds.fetch_add(1, SeqCst), self.began_at)
    }

    /// Appends a batch to `t` at the source. Each word of `text` is `key=value`, or a key alone for a tombstone.
    fn write(&self, producer: Producer, text: &str) -> Bytes {
        self.source.log("t", 0).append(producer, text.split(' ').map(record).collect())
    }

    fn end(&self, producer_id: i64, commits: bool) {
        self.source.log("t", 0).end_transaction(producer_id, commits, START_MS);
    }

    /// Makes a mirror in a new process.
    async fn mirror(&self, options: MirrorOptions) -> Mirror {
        Mirror::new(open(&self.client()).await, self.source.clone(), options).unwrap()
    }

    async fn run(&self, options: MirrorOptions) -> MirrorReport {
        self.mirror(options).await.run().await.unwrap()
    }

    /// Copies all that the source has, and asserts that nothing stops.
    async fn copy(&self) -> MirrorReport {
        let report = self.run(MirrorOptions::default()).await;
        assert!(!report.has_problem(), "{report:?}");
        report
    }

    /// Runs a mirror, and returns why it stopped `t`.
    async fn stop_reason(&self) -> String {
        let report = self.run(MirrorOptions::default()).await;
        report.stopped().find(|(name, _)| *name == "t").unwrap_or_else(|| panic!("{report:?}")).1.to_owned()
    }

    async fn state(&self) -> Arc<State> {
        self.manifest.sync().await.unwrap()
    }

    async fn id(&self) -> TopicId {
        self.state().await.topic_named("t").unwrap().id
    }

    async fn partition(&self) -> Partition {
        self.state().await.topic_named("t").unwrap().partition(0).unwrap().clone()
    }

    async fn stored_problem(&self) -> Option<String> {
        Some(self.state().await.mirror(self.id().await)?.problem.clone()?.reason)
    }

    fn reader(&self) -> Reader {
        Reader::new(self.manifest.clone(), MEMORY_BYTES, None)
    }

    /// The committed records of the copy of `t`, each as `offset:key=value`.
    async fn read(&self) -> String {
        let start_offset = self.partition().await.start_offset();
        let records = read_committed(&self.reader(), self.id().await, 0, start_offset).await.unwrap();
        let show = |(offset, ModelRecord { key, value, .. })| match value {
            Some(value) => format!("{offset}:{key}={value}"),
            None => format!("{offset}:{key}"),
        };
        Vec::from_iter(records.into_iter().map(show)).join(" ")
    }

    async fn submit(&self, request: Request) -> Option<Refusal> {
        self.manifest.submit(request).await.unwrap().refusal()
    }

    async fn alter(&self, name: &str, value: &str) {
        let old = self.state().await.topic_named("t").unwrap().config.overrides().clone();
        let new = old.clone().into_iter().chain([(name.into(), value.into())]).collect();
        assert_eq!(
            self.submit(Request::AlterTopic(AlterTopic::new(self.id().await, None, Some([old, new])))).await,
            None
        );
    }

    /// Sends a batch to the copy of `t`, as a Kafka producer does.
    async fn produce(&self, batch: Bytes) -> Result<Offset, AppendError> {
        let writer = Writer::start(self.manifest.clone(), WriterOptions::new(Duration::ZERO, MEMORY_BYTES));
        let incoming = vec![IncomingBatch { topic: TopicRef::Name("t".into()), partition: 0, batch }];
        let pending = writer.stream().append(incoming, writer.budget().take(0).await).await;
        Ok(pending.outcomes(std::future::pending::<()>()).await.remove(0)?.base_offset)
    }

    fn compactor(&self, gc_grace: Duration) -> Compactor {
        let options = CompactorOptions { size_targets: TINY, ..CompactorOptions::new(MEMORY_BYTES, gc_grace) };
        Compactor::new(self.manifest.clone(), options)
    }

    async fn compact(&self, gc_grace: Duration) -> PassSummary {
        let summary = self.compactor(gc_grace).run_once().await.unwrap();
        assert!(summary.problems.is_empty(), "{:?}", summary.problems);
        summary
    }

    /// Asserts that each topic has what its source has, and that the store is undamaged.
    async fn assert_copied(&self) {
        let names = Vec::from_iter(self.source.lock().topics.keys().cloned());
        for name in names {
            self.source.assert_copied(&self.reader(), &*self.state().await, &name).await;
        }
        let damage = self.compactor(GRACE).verify(VerifyDepth::Deep).await.unwrap().damage;
        assert!(damage.is_empty(), "{damage:?}");
    }
}

/// Runs `meanwhile` beside a mirror that follows.
async fn beside<T>(mirror: &Mirror, meanwhile: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        ended = mirror.run() => panic!("a mirror that follows has ended: {ended:?}"),
        result = meanwhile => result,
    }
}

/// Lets enough virtual time pass for a mirror that follows to notice anything.
async fn settle() {
    sleep(3 * MirrorOptions::default().refresh_interval).await;
}

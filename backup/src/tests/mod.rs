//! The real writer, compactor and backup on faulty buckets, in virtual time.

mod erasures;
mod pins;
mod points;
mod random_faults;
mod restores;

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use siltlog_compactor::{Compactor, CompactorOptions, PassSummary, SizeTargets, VerifyDepth, verify_chain};
use siltlog_manifest::chain::keys::{self as store_keys, SEGMENTS};
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::{CreateTopic, Offset, Request, TopicId, TopicRef, Trim};
use siltlog_reader::Reader;
use siltlog_segment::{BatchBuilder, Codec, Record};
use siltlog_store::faulty::{Bucket, Client, Fault, START_MS};
use siltlog_store::{Access, Host, RequestKind, Store};
use siltlog_writer::{IncomingBatch, Writer, WriterOptions};
use tokio::time::{Instant, sleep, timeout};

use crate::*;

const MEMORY_BYTES: usize = 32 << 20;
const URL: &str = "s3://backups/log";
const KEEP_ONE: KeepPolicy = KeepPolicy { last: 1, daily: 0, weekly: 0 };
/// A few dozen records fill segments and pages.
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

/// A store with one topic of one partition, a bucket for its backup, and a clock.
struct World {
    log: Bucket,
    backup: Bucket,
    began_at: Instant,
    seeds: AtomicU64,
}

/// A process on a store.
struct Process {
    manifest: Manifest,
    writer: Writer,
}

fn topic() -> TopicId {
    1.into()
}

/// The value of the record at `offset`. It does not compress, and every third is too large to be inlined.
fn value(offset: i64) -> Vec<u8> {
    use rand::prelude::*;
    let mut rng = StdRng::seed_from_u64(offset as u64);
    (0..if offset % 3 == 0 { 600 } else { 100 }).map(|_| rng.random()).collect()
}

/// With these options most sealed segments are copied in several pieces, and the pieces wait for memory.
fn copy_options() -> CopyOptions {
    CopyOptions { piece_bytes: 500, ..CopyOptions::new(8000) }
}

async fn flip_byte(store: &Store, key: &str, from_end: usize) {
    let mut bytes = store.get(key).await.unwrap().unwrap().to_vec();
    let at = bytes.len() - from_end;
    bytes[at] ^= 1;
    store.upload(key, &[bytes.into()]).await.unwrap();
}

impl World {
    async fn start(seed: u64) -> (Self, Process) {
        let (log, backup) = Default::default();
        let world = Self { log, backup, began_at: Instant::now(), seeds: (seed << 32).into() };
        let process = world.open(&world.log).await;
        let create = CreateTopic { topic: topic(), name: "t".into(), partitions: 1, config: Default::default() };
        process.submit(Request::CreateTopic(create)).await;
        (world, process)
    }

    fn client(&self, bucket: &Bucket) -> Client {
        let began_at = self.began_at;
        let clock = move || START_MS + began_at.elapsed().as_millis() as i64;
        bucket.client_on(Host::simulated(self.seeds.fetch_add(1, SeqCst), clock))
    }

    async fn open(&self, bucket: &Bucket) -> Process {
        let options = ManifestOptions::new(Access::Create);
        let options = ManifestOptions { defers_probe: true, volume_commits: 5, inline_bytes: 400, ..options };
        let manifest = Manifest::open(self.client(bucket).store, options).await.unwrap();
        Process { writer: Writer::start(manifest.clone(), WriterOptions::new(Duration::ZERO, MEMORY_BYTES)), manifest }
    }

    fn backup(&self) -> Backup {
        Backup::new(self.client(&self.backup).store)
    }

    /// A run in a process of its own, and its client of the backup's bucket.
    async fn new_run(&self, keep: KeepPolicy, pins: bool) -> (BackupRun, Client) {
        let (source, client) = (self.open(&self.log).await.manifest, self.client(&self.backup));
        let options = BackupOptions { listed_as: pins.then(|| URL.into()), keep, copy: copy_options() };
        (BackupRun::new(source, Backup::new(client.store.clone()), options), client)
    }

    async fn back_up(&self, keep: KeepPolicy) -> Result<BackupReport, BackupError> {
        self.new_run(keep, true).await.0.run().await
    }

    async fn points(&self) -> Vec<Point> {
        self.backup().catalog().await.unwrap().points
    }

    /// Restores a point to a new bucket, and returns a process on that.
    async fn restore(&self, point: &Point) -> Process {
        let bucket = Bucket::default();
        let to = self.client(&bucket).store;
        self.backup().restore(point, (&to, RestoreMode::Finish), &copy_options()).await.unwrap();
        self.open(&bucket).await
    }
}

impl Process {
    fn store(&self) -> &Store {
        self.manifest.store()
    }

    async fn submit(&self, request: Request) {
        assert_eq!(self.manifest.submit(request).await.unwrap().refusal(), None);
    }

    async fn end_offset(&self) -> i64 {
        self.manifest.sync().await.unwrap().any_partition(topic(), 0).unwrap().end_offset().0
    }

    /// Appends this many records, each in a commit of its own. No other process may be writing.
    async fn write(&self, count: usize) {
        for _ in 0..count {
            let (mut builder, value) = (BatchBuilder::default(), value(self.end_offset().await));
            builder.push(&Record { timestamp_ms: START_MS, value: Some(&value), ..Record::default() });
            let batch = builder.finish(Codec::None, None);
            let incoming = vec![IncomingBatch { topic: TopicRef::Id(topic()), partition: 0, batch }];
            let receipt = self.writer.stream().append(incoming, self.writer.budget().take(0).await).await;
            receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap();
        }
    }

    /// Leaves pages, sealed segments, fresh segments and inline segments.
    async fn write_history(&self) {
        for _ in 0..6 {
            self.write(5).await;
            self.compact().await;
        }
        self.write(4).await;
        assert!(!self.store().list(store_keys::PAGES, "").await.unwrap().is_empty());
    }

    async fn trim(&self, offset: i64) {
        self.submit(Request::Trim(Trim { topic: topic(), cuts: vec![(0, Offset(offset)).into()] })).await;
    }

    fn compactor(&self, grace: Duration) -> Compactor {
        let options = CompactorOptions { size_targets: TINY, ..CompactorOptions::new(MEMORY_BYTES, grace) };
        Compactor::new(self.manifest.clone(), options)
    }

    async fn compact(&self) -> PassSummary {
        self.compactor(Duration::ZERO).run_once().await.unwrap()
    }

    /// Verifies the store and compares every record with what was written. Returns the partition's offsets.
    async fn assert_whole(&self) -> std::ops::Range<i64> {
        let damage = self.compactor(Duration::ZERO).verify(VerifyDepth::Deep).await.unwrap().damage;
        let damage = [damage, verify_chain(self.store()).await.unwrap().0].concat();
        assert!(damage.is_empty(), "{damage:?}");
        assert_records(&self.manifest).await
    }
}

async fn assert_records(manifest: &Manifest) -> std::ops::Range<i64> {
    let (state, reader) = (manifest.sync().await.unwrap(), Reader::new(manifest.clone(), MEMORY_BYTES, None));
    let partition = state.any_partition(topic(), 0).unwrap();
    let (mut walk, mut read) = (reader.walk(partition, Offset::ZERO), Vec::new());
    while let Some(leaf) = walk.next_leaf().await.unwrap() {
        for placed in reader.batches(&leaf).await.unwrap() {
            let check = |Offset(offset), record: &Record<'_>| {
                assert_eq!(record.value, Some(&value(offset)[..]));
                read.extend((offset >= partition.start_offset().0).then_some(offset));
            };
            placed.for_each(check).unwrap();
        }
    }
    let offsets = partition.start_offset().0..partition.end_offset().0;
    assert_eq!(read, Vec::from_iter(offsets.clone()));
    offsets
}

/// Holds up the next PUT under `prefix` for less than a request's deadline, while `meanwhile` runs.
async fn paused_at<T>(
    client: &Client,
    prefix: &'static str,
    paused: impl Future<Output = T>,
    meanwhile: impl Future,
) -> T {
    let (sender, reached) = tokio::sync::oneshot::channel();
    let mut sender = Some(sender);
    client.inject(move |kind, key| {
        let sender = sender.take_if(|_| kind == RequestKind::Put && key.starts_with(prefix))?;
        sender.send(()).ok().map(|()| Fault::Delay(Duration::from_secs(9)))
    });
    let meanwhile = async {
        reached.await.unwrap();
        timeout(Duration::from_secs(9), meanwhile).await.expect("the pause is long enough")
    };
    tokio::join!(paused, meanwhile).0
}

//! Tests of fetches, look-ups by time and the caches, against a real writer and an in-memory bucket.

mod erased;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use rand::prelude::*;
use siltlog_manifest::ManifestOptions;
use siltlog_manifest::chain::keys;
use siltlog_metadata::{CreateTopic, DeleteTopic, Offset, Request, Trim};
use siltlog_segment::{BatchBuilder, Batches, Codec, Record};
use siltlog_store::faulty::{Bucket, Client, Fault};
use siltlog_store::{Access, RequestKind};
use siltlog_writer::{BlockObserver, FreshBlock, IncomingBatch, Writer, WriterOptions};
use tokio::time::{Instant, sleep};

use super::*;

const MEMORY_BYTES: usize = 64 << 20;
/// A value of this size gives its batch a block of its own.
const LARGE_BYTES: usize = 600_000;

/// One process, with a writer and a reader, on a topic of three partitions.
struct Node {
    client: Client,
    manifest: Manifest,
    writer: Writer,
    reader: Reader,
}

fn topic() -> TopicRef {
    TopicRef::Id(1.into())
}

fn request(partition: u32, offset: i64, max_bytes: usize) -> FetchPartition {
    FetchPartition { topic: topic(), partition, offset: Offset(offset), max_bytes }
}

/// The offset and timestamp of each record.
fn records(fetched: &FetchedPartition) -> Vec<(i64, i64)> {
    let mut records = Vec::new();
    for batch in Batches(fetched.batches.to_bytes()).map(Result::unwrap) {
        let collect = |delta, record: &Record<'_>| {
            records.push((batch.base_offset().0 + i64::from(delta), record.timestamp_ms));
            ControlFlow::<()>::Continue(())
        };
        batch.visit(collect).unwrap();
    }
    records
}

impl Node {
    async fn start_with(bucket: &Bucket, seed: u64, disk: Option<DiskCache>) -> Self {
        let client = bucket.client(seed);
        let manifest = Manifest::open(client.store.clone(), ManifestOptions::new(Access::Create)).await.unwrap();
        manifest
            .submit(Request::CreateTopic(CreateTopic {
                topic: 1.into(),
                name: "t".into(),
                partitions: 3,
                config: BTreeMap::new(),
            }))
            .await
            .unwrap();
        let reader = Reader::new(manifest.clone(), MEMORY_BYTES, disk);
        let observed_reader = reader.clone();
        let observer: BlockObserver = Box::new(move |block: FreshBlock<'_>| {
            observed_reader.cache_written_block(block.segment, block.position, block.info, block.bytes)
        });
        let options =
            WriterOptions { block_observer: Some(observer), ..WriterOptions::new(Duration::ZERO, MEMORY_BYTES) };
        Self { writer: Writer::start(manifest.clone(), options), client, manifest, reader }
    }

    async fn start(bucket: &Bucket, seed: u64) -> Self {
        Self::start_with(bucket, seed, None).await
    }

    /// Writes one segment, with one batch for each pair of a partition and a list of timestamps.
    async fn write(&self, batches: &[(u32, Vec<i64>)], value_bytes: usize, codec: Codec) {
        let value = vec![7; value_bytes];
        let incoming = batches.iter().map(|(partition, times)| {
            let mut builder = BatchBuilder::default();
            times.iter().for_each(|&timestamp_ms| {
                builder.push(&Record { timestamp_ms, value: Some(&value), ..Record::default() })
            });
            IncomingBatch { topic: topic(), partition: *partition, batch: builder.finish(codec, None) }
        });
        let receipt = self.writer.stream().append(incoming.collect(), self.writer.budget().take(0).await).await;
        assert!(receipt.outcomes(std::future::pending::<()>()).await.iter().all(Result::is_ok));
    }

    /// Writes `count` records, each in a block of its own.
    async fn write_large(&self, partition: u32, count: usize) {
        self.write(&vec![(partition, vec![0]); count], LARGE_BYTES, Codec::None).await;
    }

    /// Writes random batches, and returns each partition's timestamps in the order of their offsets.
    async fn write_randomly(&self, rng: &mut StdRng) -> [Vec<i64>; 3] {
        let mut times = [const { Vec::new() }; 3];
        for _ in 0..12 {
            let batch =
                |_| (rng.random_range(0..3), (0..rng.random_range(1..6)).map(|_| rng.random_range(0..200)).collect());
            let batches: Vec<(u32, Vec<i64>)> = (0..5).map(batch).collect();
            batches.iter().for_each(|(partition, batch)| times[*partition as usize].extend(batch));
            self.write(&batches, *[0, 100, 3000].choose(rng).unwrap(), *Codec::ALL.choose(rng).unwrap()).await;
        }
        times
    }

    async fn fetch_on(
        &self,
        ahead: &mut ReadAhead,
        request: FetchPartition,
        wait: Duration,
    ) -> Result<FetchedPartition, ReadError> {
        let fetch = Fetch {
            max_bytes: request.max_bytes,
            partitions: vec![request],
            min_bytes: 1,
            isolation: Isolation::Committed,
            compresses: true,
        };
        self.reader.fetch(&fetch, ahead, sleep(wait)).await.partitions.remove(0)
    }

    async fn fetch(&self, request: FetchPartition) -> Result<FetchedPartition, ReadError> {
        self.fetch_on(&mut ReadAhead::default(), request, Duration::ZERO).await
    }

    /// Reads a whole partition one batch at a time, and returns its end offset.
    async fn replay(&self, partition: u32) -> i64 {
        let (mut ahead, mut offset) = (ReadAhead::default(), 0);
        loop {
            let fetched = self.fetch_on(&mut ahead, request(partition, offset, 1), Duration::ZERO).await.unwrap();
            offset = fetched.next_offset.0;
            if offset == fetched.end_offset.0 {
                return offset;
            }
        }
    }

    /// How many large blocks have been read from the bucket.
    fn blocks_read(&self) -> u64 {
        self.client.store.meter().usage(RequestKind::Get).bytes / LARGE_BYTES as u64
    }

    fn block_of(&self, offset: i64) -> (String, std::ops::Range<u64>) {
        keys::block(
            &locate(&self.manifest.snapshot(), &topic(), 0)
                .unwrap()
                .1
                .extents_from(Offset(offset))
                .next()
                .unwrap()
                .block,
        )
    }
}

#[tokio::test(start_paused = true)]
async fn whatever_the_limits_each_answer_is_an_unbroken_run_and_the_first_batch_is_whole() {
    for seed in 0..20 {
        let mut rng = StdRng::seed_from_u64(seed);
        let node = Node::start(&Bucket::default(), seed).await;
        let times = node.write_randomly(&mut rng).await;
        let mut ahead = ReadAhead::default();
        for _ in 0..100 {
            let limit = |rng: &mut StdRng| *[0, 1, 300, 5000, 40_000, usize::MAX].choose(rng).unwrap();
            let requests = (0..3)
                .map(|index| request(index, rng.random_range(0..times[index as usize].len() as i64), limit(&mut rng)))
                .collect();
            let fetch = Fetch {
                partitions: requests,
                max_bytes: limit(&mut rng),
                min_bytes: 1,
                isolation: Isolation::Committed,
                compresses: true,
            };
            let results: Vec<_> = node
                .reader
                .fetch(&fetch, &mut ahead, async {})
                .await
                .partitions
                .into_iter()
                .map(Result::unwrap)
                .collect();
            let first_bytes = Batches(results[0].batches.to_bytes()).next().expect("progress").unwrap().bytes().len();
            assert!(
                results.iter().map(|fetched| fetched.batches.len()).sum::<usize>() <= fetch.max_bytes.max(first_bytes),
                "seed {seed}"
            );
            for (request, fetched) in fetch.partitions.iter().zip(&results) {
                let all = (0..).zip(times[request.partition as usize].iter().copied());
                let expected: Vec<_> = all
                    .filter(|(offset, _)| (request.offset..fetched.next_offset).contains(&Offset(*offset)))
                    .collect();
                let got: Vec<_> =
                    records(fetched).into_iter().skip_while(|(offset, _)| *offset < request.offset.0).collect();
                assert_eq!(got, expected, "seed {seed}");
                assert!(fetched.batches.len() <= request.max_bytes.max(first_bytes), "seed {seed}");
                assert!(
                    request.max_bytes.min(fetch.max_bytes) < usize::MAX || fetched.next_offset == fetched.end_offset,
                    "seed {seed}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_look_up_by_time_agrees_with_a_linear_scan_of_the_visible_records() {
    for seed in 0..20 {
        let mut rng = StdRng::seed_from_u64(seed);
        let node = Node::start(&Bucket::default(), seed).await;
        let [times, ..] = node.write_randomly(&mut rng).await;
        let mut starts =
            [0, rng.random_range(0..times.len()), rng.random_range(0..times.len()), times.len() - 1, times.len()];
        starts.sort_unstable();
        for start in starts {
            node.manifest
                .submit(Request::Trim(Trim { topic: 1.into(), cuts: vec![(0, Offset(start as i64)).into()] }))
                .await
                .unwrap();
            let state = node.manifest.snapshot();
            let visible = || {
                (0..)
                    .zip(&times)
                    .skip(start)
                    .map(|(offset, &timestamp_ms)| TimestampAndOffset { offset: Offset(offset), timestamp_ms })
            };
            let find = async |query| node.reader.find_by_time(&state, &topic(), 0, query).await.unwrap();
            for time_ms in (0..210).step_by(3) {
                assert_eq!(
                    find(TimeQuery::AtOrAfter(time_ms)).await,
                    visible().find(|found| found.timestamp_ms >= time_ms),
                    "seed {seed}"
                );
            }
            assert_eq!(
                find(TimeQuery::Greatest).await,
                visible().min_by_key(|found| -found.timestamp_ms),
                "seed {seed}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_fetch_at_the_end_waits_is_woken_by_the_commit_and_reads_nothing_back() {
    let node = Node::start(&Bucket::default(), 1).await;
    let (mut ahead, began) = (ReadAhead::default(), Instant::now());
    let writing = async {
        sleep(Duration::from_secs(1)).await;
        node.write_large(0, 1).await;
        began.elapsed()
    };
    let (fetched, acknowledged_after) =
        tokio::join!(node.fetch_on(&mut ahead, request(0, 0, 1), Duration::from_secs(30)), writing);
    assert_eq!((fetched.unwrap().next_offset, began.elapsed(), node.blocks_read()), (Offset(1), acknowledged_after, 0));
}

#[tokio::test(start_paused = true)]
async fn a_waiting_fetch_sleeps_through_other_partitions_commits_but_not_its_topics_deletion() {
    let node = Node::start(&Bucket::default(), 1).await;
    let (waiting, began) = (node.reader.clone(), Instant::now());
    let polls = Arc::new(AtomicU32::new(0));
    let counted = polls.clone();
    let fetching = tokio::spawn(async move {
        let requests = vec![request(0, 0, 1)];
        let fetch = Fetch {
            max_bytes: 1,
            partitions: requests,
            min_bytes: 1,
            isolation: Isolation::Committed,
            compresses: true,
        };
        let never = std::future::poll_fn(|_| (counted.fetch_add(1, SeqCst), Poll::Pending).1);
        waiting.fetch(&fetch, &mut ReadAhead::default(), never).await.partitions.remove(0)
    });
    for _ in 0..20 {
        node.write(&[(1, vec![0])], 1, Codec::None).await;
    }
    assert_eq!(polls.load(SeqCst), 1);

    node.manifest.submit(Request::DeleteTopic(DeleteTopic { topic: 1.into(), purge: false })).await.unwrap();
    assert_eq!(fetching.await.unwrap().unwrap_err(), ReadError::NoSuchTopic(topic()));
    assert!(began.elapsed() < Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_behind_catches_up_before_it_says_out_of_range() {
    let bucket = Bucket::default();
    let (behind, ahead) = (Node::start(&bucket, 1).await, Node::start(&bucket, 2).await);
    ahead.write(&[(0, vec![1, 2])], 1, Codec::None).await;
    assert_eq!(behind.fetch(request(0, 1, 1)).await.unwrap().next_offset, Offset(2));
    assert_eq!(
        behind.fetch(request(0, 3, 1)).await.unwrap_err(),
        ReadError::OutOfRange { start_offset: Offset::ZERO, end_offset: Offset(2) }
    );
    behind.client.inject(|_, _| Some(Fault::Refuse));
    assert!(matches!(behind.fetch(request(0, 3, 1)).await, Err(ReadError::Unavailable(_))));
}

#[tokio::test(start_paused = true)]
async fn damage_is_named_and_neither_skipped_served_nor_cached() {
    for damage in ["flipped", "cut", "missing"] {
        let node = Node::start(&Bucket::default(), 1).await;
        for _ in 0..3 {
            node.write_large(0, 1).await;
        }
        let ((key, range), store) = (node.block_of(1), &node.client.store);
        let whole = store.get(&key).await.unwrap().unwrap();
        let mut flipped = whole.to_vec();
        // This flips a bit of the base offset, which the batch's own CRC does not cover.
        flipped[range.start as usize] ^= 1;
        match damage {
            "flipped" => store.upload(&key, &[flipped.into()]).await.unwrap(),
            "cut" => store.upload(&key, &[whole.slice(..1000)]).await.unwrap(),
            _ => store.delete(std::slice::from_ref(&key)).await.unwrap(),
        }
        assert_eq!(node.fetch(request(0, 0, usize::MAX)).await.unwrap().next_offset, Offset(1));
        assert!(
            matches!(node.fetch(request(0, 1, usize::MAX)).await, Err(ReadError::Damaged { key: named, .. }) if named == key)
        );
        store.upload(&key, &[whole]).await.unwrap();
        assert_eq!(node.fetch(request(0, 1, usize::MAX)).await.unwrap().next_offset, Offset(3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_object_that_is_no_longer_referred_to_is_not_damage() {
    let bucket = Bucket::default();
    let other = Node::start(&bucket, 2).await;
    other.write_large(0, 4).await;
    let node = Node::start(&bucket, 1).await;
    let stale = node.manifest.snapshot();
    other.manifest.submit(Request::Trim(Trim { topic: 1.into(), cuts: vec![(0, Offset(4)).into()] })).await.unwrap();
    other.client.store.delete(&[node.block_of(0).0]).await.unwrap();
    assert_eq!(
        node.fetch(request(0, 0, 1)).await.unwrap_err(),
        ReadError::OutOfRange { start_offset: Offset(4), end_offset: Offset(4) }
    );
    assert_eq!(node.reader.find_by_time(&stale, &topic(), 0, TimeQuery::Greatest).await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn consumers_that_replay_together_share_each_read() {
    let node = Node::start(&Bucket::default(), 1).await;
    node.write_large(0, 20).await;
    assert_eq!(futures_util::future::join_all((0..10).map(|_| node.replay(0))).await, [20; 10]);
    assert_eq!(node.blocks_read(), 20);
}

#[tokio::test(start_paused = true)]
async fn read_ahead_hides_the_stores_latency_and_a_single_fetch_starts_none() {
    const LATENCY: Duration = Duration::from_secs(1);
    let node = Node::start(&Bucket::default(), 1).await;
    node.write_large(0, 100).await;
    node.client.inject(|_, key| key.starts_with(keys::SEGMENTS).then_some(Fault::Delay(LATENCY)));
    node.fetch(request(0, 0, 1)).await.unwrap();
    sleep(LATENCY * 2).await;
    assert_eq!(node.blocks_read(), 1);
    // Clones of the reader are not consumers, so they must take no share of the read-ahead limit.
    let _handles = vec![node.reader.clone(); 10];
    let began = Instant::now();
    assert_eq!(node.replay(0).await, 100);
    assert!(began.elapsed() < LATENCY * 12, "{:?} of virtual time", began.elapsed());
    assert_eq!(node.blocks_read(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_replay_larger_than_memory_does_not_evict_the_tail() {
    let node = Node::start(&Bucket::default(), 1).await;
    node.write_large(0, 100).await;
    node.write_large(1, 1).await;
    node.replay(1).await;
    node.replay(0).await;
    let before = node.blocks_read();
    node.replay(1).await;
    assert_eq!(node.blocks_read(), before);
}

#[tokio::test]
async fn the_disk_cache_keeps_a_burst_across_a_restart_and_is_locked_meanwhile() {
    let (bucket, directory) = (Bucket::default(), tempfile::tempdir().unwrap());
    let open = || DiskCache::open(directory.path(), 256 << 20, 1 << 20);
    let first = Node::start_with(&bucket, 1, Some(open().await.unwrap())).await;
    assert!(matches!(open().await, Err(DiskError::InUse(_))));
    first.write_large(0, 100).await;
    first.replay(0).await;
    first.reader.close().await;
    drop(first);
    let disk = loop {
        // The lock is released when the last of the first node's tasks ends.
        match open().await {
            Err(DiskError::InUse(_)) => tokio::task::yield_now().await,
            opened => break opened.unwrap(),
        }
    };
    let second = Node::start_with(&bucket, 2, Some(disk)).await;
    assert_eq!((second.replay(0).await, second.blocks_read()), (100, 0));
}

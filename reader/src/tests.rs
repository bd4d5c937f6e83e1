use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use rand::prelude::*;
use siltlog_manifest::ManifestOptions;
use siltlog_manifest::chain::keys;
use siltlog_metadata::Request;
use siltlog_segment::{BatchBuilder, Batches, Codec, Record};
use siltlog_store::faulty::{Bucket, Client, Fault};
use siltlog_store::{Access, RequestKind};
use siltlog_writer::{BlockObserver, FreshBlock, Incoming, Writer, WriterOptions};
use tokio::time::{Instant, sleep};

use super::*;

const MEMORY_BYTES: usize = 64 << 20;
const LARGE: usize = 600_000;

struct Node {
    client: Client,
    manifest: Manifest,
    writer: Writer,
    reader: Reader,
}

fn topic() -> TopicRef {
    TopicRef::Id(1.into())
}

fn want(partition: u32, offset: i64, max_bytes: usize) -> FetchPartition {
    FetchPartition { topic: topic(), partition, offset, max_bytes }
}

/// The offset and timestamp of each record.
fn records(part: &FetchedPartition) -> Vec<(i64, i64)> {
    let mut records = Vec::new();
    for batch in Batches(part.batches.to_bytes()).map(Result::unwrap) {
        let note = |delta, record: &Record<'_>| {
            records.push((batch.base_offset() + i64::from(delta), record.timestamp_ms));
            ControlFlow::<()>::Continue(())
        };
        batch.visit(note).unwrap();
    }
    records
}

impl Node {
    async fn start_with(bucket: &Bucket, seed: u64, disk: Option<DiskCache>) -> Self {
        let client = bucket.client(seed);
        let manifest = Manifest::open(client.store.clone(), ManifestOptions::new(Access::Create)).await.unwrap();
        manifest
            .submit(Request::CreateTopic { topic: 1.into(), name: "t".into(), partitions: 3, config: BTreeMap::new() })
            .await
            .unwrap();
        let reader = Reader::new(manifest.clone(), MEMORY_BYTES, disk);
        let told = reader.clone();
        let witness: BlockObserver =
            Box::new(move |block: FreshBlock<'_>| told.offer(block.segment, block.position, block.info, block.bytes));
        let options =
            WriterOptions { block_observer: Some(witness), ..WriterOptions::new(Duration::ZERO, MEMORY_BYTES) };
        Self { writer: Writer::start(manifest.clone(), options), client, manifest, reader }
    }

    async fn start(bucket: &Bucket, seed: u64) -> Self {
        Self::start_with(bucket, seed, None).await
    }

    /// One segment, with a batch for each partition and list of timestamps.
    async fn write(&self, batches: &[(u32, Vec<i64>)], value_bytes: usize, codec: Codec) {
        let value = vec![7; value_bytes];
        let incoming = batches.iter().map(|(partition, times)| {
            let mut builder = BatchBuilder::default();
            times.iter().for_each(|&timestamp_ms| {
                builder.push(&Record { timestamp_ms, value: Some(&value), ..Record::default() })
            });
            Incoming { topic: topic(), partition: *partition, batch: builder.finish(codec, None) }
        });
        let receipt = self.writer.stream().append(incoming.collect(), self.writer.budget().take(0).await).await;
        assert!(receipt.outcomes(std::future::pending::<()>()).await.iter().all(Result::is_ok));
    }

    /// Records in blocks of their own.
    async fn write_large(&self, partition: u32, count: usize) {
        self.write(&vec![(partition, vec![0]); count], LARGE, Codec::None).await;
    }

    /// Returns each partition's timestamps, by offset.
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
        want: FetchPartition,
        wait: Duration,
    ) -> Result<FetchedPartition, ReadError> {
        let fetch =
            Fetch { max_bytes: want.max_bytes, partitions: vec![want], min_bytes: 1, isolation: Isolation::Committed };
        self.reader.fetch(&fetch, ahead, sleep(wait)).await.partitions.remove(0)
    }

    async fn fetch(&self, want: FetchPartition) -> Result<FetchedPartition, ReadError> {
        self.fetch_on(&mut ReadAhead::default(), want, Duration::ZERO).await
    }

    /// Reads a partition a batch at a time.
    async fn replay(&self, partition: u32) -> i64 {
        let (mut ahead, mut offset) = (ReadAhead::default(), 0);
        loop {
            let part = self.fetch_on(&mut ahead, want(partition, offset, 1), Duration::ZERO).await.unwrap();
            offset = part.next_offset;
            if offset == part.end_offset {
                return offset;
            }
        }
    }

    /// How many large blocks have been read from the bucket.
    fn blocks_read(&self) -> u64 {
        self.client.store.meter().usage(RequestKind::Get).bytes / LARGE as u64
    }

    fn block_of(&self, offset: i64) -> (String, std::ops::Range<u64>) {
        keys::block(
            &locate(&self.manifest.snapshot(), &topic(), 0).unwrap().1.extents_from(offset).next().unwrap().block,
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
            let wants = (0..3)
                .map(|index| want(index, rng.random_range(0..times[index as usize].len() as i64), limit(&mut rng)))
                .collect();
            let fetch =
                Fetch { partitions: wants, max_bytes: limit(&mut rng), min_bytes: 1, isolation: Isolation::Committed };
            let parts: Vec<_> = node
                .reader
                .fetch(&fetch, &mut ahead, async {})
                .await
                .partitions
                .into_iter()
                .map(Result::unwrap)
                .collect();
            let first_bytes = Batches(parts[0].batches.to_bytes()).next().expect("progress").unwrap().bytes().len();
            assert!(
                parts.iter().map(|part| part.batches.len()).sum::<usize>() <= fetch.max_bytes.max(first_bytes),
                "seed {seed}"
            );
            for (want, part) in fetch.partitions.iter().zip(&parts) {
                let all = (0..).zip(times[want.partition as usize].iter().copied());
                let expected: Vec<_> =
                    all.filter(|(offset, _)| (want.offset..part.next_offset).contains(offset)).collect();
                let got: Vec<_> = records(part).into_iter().skip_while(|(offset, _)| *offset < want.offset).collect();
                assert_eq!(got, expected, "seed {seed}");
                assert!(part.batches.len() <= want.max_bytes.max(first_bytes), "seed {seed}");
                assert!(
                    want.max_bytes.min(fetch.max_bytes) < usize::MAX || part.next_offset == part.end_offset,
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
                .submit(Request::Trim { topic: 1.into(), before: vec![(0, start as i64).into()] })
                .await
                .unwrap();
            let state = node.manifest.snapshot();
            let visible =
                || (0..).zip(&times).skip(start).map(|(offset, &timestamp_ms)| Found { offset, timestamp_ms });
            let find = async |query| node.reader.find(&state, &topic(), 0, query).await.unwrap();
            for time_ms in (0..210).step_by(3) {
                assert_eq!(
                    find(TimeQuery::AtOrAfter(time_ms)).await,
                    visible().find(|one| one.timestamp_ms >= time_ms),
                    "seed {seed}"
                );
            }
            assert_eq!(find(TimeQuery::Greatest).await, visible().min_by_key(|one| -one.timestamp_ms), "seed {seed}");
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
    let (part, acknowledged_after) =
        tokio::join!(node.fetch_on(&mut ahead, want(0, 0, 1), Duration::from_secs(30)), writing);
    assert_eq!((part.unwrap().next_offset, began.elapsed(), node.blocks_read()), (1, acknowledged_after, 0));
}

#[tokio::test(start_paused = true)]
async fn a_parked_fetch_sleeps_through_other_partitions_commits_but_not_its_topics_deletion() {
    let node = Node::start(&Bucket::default(), 1).await;
    let (waiting, began) = (node.reader.clone(), Instant::now());
    let polls = Arc::new(AtomicU32::new(0));
    let counted = polls.clone();
    let parked = tokio::spawn(async move {
        let wants = vec![want(0, 0, 1)];
        let fetch = Fetch { max_bytes: 1, partitions: wants, min_bytes: 1, isolation: Isolation::Committed };
        let never = std::future::poll_fn(|_| (counted.fetch_add(1, SeqCst), Poll::Pending).1);
        waiting.fetch(&fetch, &mut ReadAhead::default(), never).await.partitions.remove(0)
    });
    for _ in 0..20 {
        node.write(&[(1, vec![0])], 1, Codec::None).await;
    }
    assert_eq!(polls.load(SeqCst), 1);

    node.manifest.submit(Request::DeleteTopic { topic: 1.into(), purge: false }).await.unwrap();
    assert_eq!(parked.await.unwrap().unwrap_err(), ReadError::NoSuchTopic(topic()));
    assert!(began.elapsed() < Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_behind_looks_before_it_says_out_of_range() {
    let bucket = Bucket::default();
    let (behind, ahead) = (Node::start(&bucket, 1).await, Node::start(&bucket, 2).await);
    ahead.write(&[(0, vec![1, 2])], 1, Codec::None).await;
    assert_eq!(behind.fetch(want(0, 1, 1)).await.unwrap().next_offset, 2);
    assert_eq!(
        behind.fetch(want(0, 3, 1)).await.unwrap_err(),
        ReadError::OutOfRange { start_offset: 0, end_offset: 2 }
    );
    behind.client.inject(|_, _| Some(Fault::Refuse));
    assert!(matches!(behind.fetch(want(0, 3, 1)).await, Err(ReadError::Unavailable(_))));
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
        // The base offset, which the batch's own CRC leaves out.
        flipped[range.start as usize] ^= 1;
        match damage {
            "flipped" => store.upload(&key, &[flipped.into()]).await.unwrap(),
            "cut" => store.upload(&key, &[whole.slice(..1000)]).await.unwrap(),
            _ => store.delete(std::slice::from_ref(&key)).await.unwrap(),
        }
        assert_eq!(node.fetch(want(0, 0, usize::MAX)).await.unwrap().next_offset, 1);
        assert!(
            matches!(node.fetch(want(0, 1, usize::MAX)).await, Err(ReadError::Damaged { key: named, .. }) if named == key)
        );
        store.upload(&key, &[whole]).await.unwrap();
        assert_eq!(node.fetch(want(0, 1, usize::MAX)).await.unwrap().next_offset, 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_object_that_is_no_longer_referred_to_is_not_damage() {
    let bucket = Bucket::default();
    let other = Node::start(&bucket, 2).await;
    other.write_large(0, 4).await;
    let node = Node::start(&bucket, 1).await;
    let stale = node.manifest.snapshot();
    other.manifest.submit(Request::Trim { topic: 1.into(), before: vec![(0, 4).into()] }).await.unwrap();
    other.client.store.delete(&[node.block_of(0).0]).await.unwrap();
    assert_eq!(node.fetch(want(0, 0, 1)).await.unwrap_err(), ReadError::OutOfRange { start_offset: 4, end_offset: 4 });
    assert_eq!(node.reader.find(&stale, &topic(), 0, TimeQuery::Greatest).await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn consumers_that_replay_together_share_each_read() {
    let node = Node::start(&Bucket::default(), 1).await;
    node.write_large(0, 20).await;
    assert_eq!(futures_util::future::join_all((0..10).map(|_| node.replay(0))).await, [20; 10]);
    assert_eq!(node.blocks_read(), 20);
}

#[tokio::test(start_paused = true)]
async fn read_ahead_hides_the_stores_latency_and_a_single_look_starts_none() {
    const LATENCY: Duration = Duration::from_secs(1);
    let node = Node::start(&Bucket::default(), 1).await;
    node.write_large(0, 100).await;
    node.client.inject(|_, key| key.starts_with(keys::SEGMENTS).then_some(Fault::Delay(LATENCY)));
    node.fetch(want(0, 0, 1)).await.unwrap();
    sleep(LATENCY * 2).await;
    assert_eq!(node.blocks_read(), 1);
    // These are no consumers, and take no share of the window.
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
        // The lock goes with the last of the first node's tasks.
        match open().await {
            Err(DiskError::InUse(_)) => tokio::task::yield_now().await,
            opened => break opened.unwrap(),
        }
    };
    let second = Node::start_with(&bucket, 2, Some(disk)).await;
    assert_eq!((second.replay(0).await, second.blocks_read()), (100, 0));
}

//! The real writer and manifest on a faulty bucket, in virtual time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use siltlog_manifest::{Manifest, ManifestOptions};
use siltlog_metadata::transactions::{TransactionRequest, TxnAction};
use siltlog_metadata::{
    CreateTopic, DeleteTopic, Offset, Request, TopicId, TopicIdPartition, TopicRef, TxnVerification,
};
use siltlog_segment::{BatchBuilder, BatchError, BatchSequence, Codec, Record};
use siltlog_store::faulty::{Bucket, Client, Fault, START_MS};
use siltlog_store::{Access, RequestKind};
use tokio::time::{Instant, sleep};

use crate::*;

const INTERVAL: Duration = Duration::from_millis(100);
const MEMORY_BYTES: usize = 32 << 20;
const MAX_UNSEALED: u64 = 20_000;

/// A writer, with a client of the bucket that can be given faults.
struct Node {
    client: Client,
    manifest: Manifest,
    writer: Writer,
}

impl Node {
    async fn start(bucket: &Bucket, seed: u64) -> Self {
        let client = bucket.client(seed);
        let manifest = Manifest::open(client.store.clone(), ManifestOptions::new(Access::Create)).await.unwrap();
        let options =
            WriterOptions { max_unsealed_extents: MAX_UNSEALED, ..WriterOptions::new(INTERVAL, MEMORY_BYTES) };
        Self { writer: Writer::start(manifest.clone(), options), client, manifest }
    }

    async fn with_topic(config: &[(&str, &str)]) -> Self {
        let node = Self::start(&Bucket::default(), 1).await;
        node.create(config).await;
        node
    }

    async fn create(&self, config: &[(&str, &str)]) {
        let config: BTreeMap<_, _> = config.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let topic = TopicId::from_random(self.manifest.host().random());
        self.manifest
            .submit(Request::CreateTopic(CreateTopic { topic, name: "t".into(), partitions: 1000, config }))
            .await
            .unwrap();
    }

    async fn send(&self, stream: &mut AppendStream, partition: u32, batch: Bytes) -> PendingAppend {
        let memory = self.writer.budget().take(batch.len()).await;
        stream.append(vec![IncomingBatch { topic: TopicRef::Name("t".into()), partition, batch }], memory).await
    }

    async fn store(&self, batch: Bytes) -> Result<BatchAck, AppendError> {
        outcome(self.send(&mut self.writer.stream(), 0, batch).await).await
    }

    fn puts(&self) -> u64 {
        self.client.store.meter().usage(RequestKind::Put).requests
    }
}

async fn outcome(pending: PendingAppend) -> Result<BatchAck, AppendError> {
    pending.outcomes(sleep(Duration::from_secs(300))).await.remove(0)
}

async fn offset(pending: PendingAppend) -> Result<i64, AppendError> {
    outcome(pending).await.map(|appended| appended.base_offset.0)
}

fn encode(record: Record<'_>, codec: Codec, sequence: Option<i32>) -> Bytes {
    let mut builder = BatchBuilder::default();
    builder.push(&record);
    builder
        .finish(codec, sequence.map(|first| BatchSequence { producer_id: 7, producer_epoch: 0, base_sequence: first }))
}

fn batch(size_bytes: usize, sequence: Option<i32>) -> Bytes {
    encode(
        Record { timestamp_ms: START_MS, value: Some(&vec![1; size_bytes]), ..Record::default() },
        Codec::None,
        sequence,
    )
}

#[tokio::test(start_paused = true)]
async fn pipelined_batches_for_a_thousand_partitions_share_one_put() {
    let node = Node::with_topic(&[]).await;
    let (mut stream, mut pending_appends, before) = (node.writer.stream(), Vec::new(), node.puts());
    node.store(batch(1, None)).await.unwrap();
    for partition in (1..1000).rev().chain(1..1000) {
        pending_appends.push(node.send(&mut stream, partition, batch(100, None)).await);
    }
    for (index, pending) in pending_appends.into_iter().enumerate() {
        assert_eq!(offset(pending).await, Ok(index as i64 / 999));
    }
    assert_eq!(node.puts() - before, 2);
}

#[tokio::test(start_paused = true)]
async fn a_quiet_writer_flushes_at_once_and_a_busy_one_once_an_interval() {
    let node = Node::with_topic(&[]).await;
    let began = Instant::now();
    node.store(batch(1, None)).await.unwrap();
    assert!(began.elapsed() < INTERVAL / 2);

    let (mut stream, before) = (node.writer.stream(), node.puts());
    for _ in 0..1000 {
        node.send(&mut stream, 0, batch(1, None)).await;
        sleep(INTERVAL / 100).await;
    }
    assert_eq!(node.puts() - before, 10);
}

/// Counts the PUTs in ten flush intervals, for a producer that sends a batch `pause` after the last whenever its window
/// has room.
async fn puts_of_producer(window: usize, batch_bytes: usize, pause: Duration, beside_another: bool) -> u64 {
    let node = Node::with_topic(&[]).await;
    let (mut stream, mut other, mut pending_appends) = (node.writer.stream(), node.writer.stream(), VecDeque::new());
    let before = node.puts();
    let producing = async {
        loop {
            if pending_appends.len() == window {
                offset(pending_appends.pop_front().unwrap()).await.unwrap();
            }
            if beside_another {
                node.send(&mut other, 1, batch(1, None)).await;
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
            pending_appends.push_back(node.send(&mut stream, 0, batch(batch_bytes, None)).await);
        }
    };
    let _ = tokio::time::timeout(INTERVAL * 10 - Duration::from_millis(1), producing).await;
    node.puts() - before
}

#[tokio::test(start_paused = true)]
async fn only_producers_that_all_have_a_backlog_and_a_full_window_get_flushes_twice_as_often() {
    assert_eq!(puts_of_producer(5, 16_000, Duration::ZERO, false).await, 20);
    assert_eq!(puts_of_producer(5, 16_000, Duration::ZERO, true).await, 10, "another producer could have sent more");
    assert_eq!(puts_of_producer(5, 1000, Duration::ZERO, false).await, 10, "its batches are not full");
    assert_eq!(puts_of_producer(5, 16_000, INTERVAL / 20, false).await, 10, "it keeps up");
    assert_eq!(puts_of_producer(50, 16_000, Duration::ZERO, false).await, 10, "its limit cannot be told");
}

#[tokio::test(start_paused = true)]
async fn a_resend_through_another_writer_gets_the_first_offset_and_time() {
    let bucket = Bucket::default();
    let (a, b) = (Node::start(&bucket, 1).await, Node::start(&bucket, 2).await);
    a.create(&[("message.timestamp.type", "LogAppendTime")]).await;
    let first = a.store(batch(1, Some(0))).await.unwrap();
    assert!(first.log_append_time_ms.unwrap() > START_MS);
    assert_eq!(b.store(batch(1, Some(0))).await, Ok(first), "b must also look before it denies that the topic exists");
    assert_eq!(b.store(batch(1, Some(1))).await.unwrap().base_offset, Offset(1));
}

#[tokio::test(start_paused = true)]
async fn a_new_producers_second_batch_does_not_overtake_a_first_that_was_rejected() {
    for first in [0, 40] {
        let node = Node::with_topic(&[]).await;
        let mut stream = node.writer.stream();
        let mut garbled = batch(1, Some(first)).to_vec();
        *garbled.last_mut().unwrap() ^= 1;
        let garbled = node.send(&mut stream, 0, garbled.into()).await;
        let second = node.send(&mut stream, 0, batch(1, Some(first + 1))).await;
        assert_eq!(offset(garbled).await, Err(BatchError::BadCrc.into()));
        assert_eq!(offset(second).await, Err(AppendError::OutOfOrderSequence));
        for n in 0..2 {
            assert_eq!(offset(node.send(&mut stream, 0, batch(1, Some(first + n))).await).await, Ok(n.into()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_does_not_overtake_one_that_was_refused_because_the_topic_was_created_again() {
    let node = Node::with_topic(&[]).await;
    let mut stream = node.writer.stream();
    offset(node.send(&mut stream, 0, batch(1, Some(0))).await).await.unwrap();
    let first = node.send(&mut stream, 0, batch(1, Some(1))).await;
    let topic = node.manifest.snapshot().topic_named("t").unwrap().id;
    drop(node.manifest.submit(Request::DeleteTopic(DeleteTopic { topic, purge: false })));
    node.create(&[]).await;
    let second = node.send(&mut stream, 0, batch(1, Some(2))).await;
    assert!(matches!(
        (offset(first).await, offset(second).await),
        (Err(AppendError::NoSuchTopic(_)), Err(AppendError::NotStored(_)))
    ));
    for sequence in [1, 2] {
        assert_eq!(node.store(batch(1, Some(sequence))).await.unwrap().base_offset, Offset(i64::from(sequence) - 1));
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_failed_upload_nothing_on_that_stream_lands_and_a_new_one_works() {
    let node = Node::with_topic(&[("max.message.bytes", "9000000")]).await;
    node.client.inject(|_, key| key.starts_with("segments").then_some(Fault::Refuse));
    let mut stream = node.writer.stream();
    let failed = node.send(&mut stream, 0, batch(3 << 20, Some(0))).await;
    assert!(matches!(offset(failed).await, Err(AppendError::NotStored(_))));
    node.client.heal();
    assert!(matches!(offset(node.send(&mut stream, 0, batch(1, Some(1))).await).await, Err(AppendError::NotStored(_))));
    assert_eq!(node.store(batch(3 << 20, Some(0))).await.unwrap().base_offset, Offset::ZERO);
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_memory_fills_the_outcome_is_unknown_and_afterwards_it_lands() {
    let node = Node::with_topic(&[]).await;
    node.client.inject(|_, _| Some(Fault::Refuse));
    let mut stream = node.writer.stream();
    let pending = node.send(&mut stream, 0, batch(1000, Some(0))).await;
    assert!(
        matches!(offset(pending).await, Err(AppendError::OutcomeUnknown(cause)) if cause.contains("injected fault"))
    );
    assert!(node.writer.budget().try_take(MEMORY_BYTES).is_none(), "a client that gave up has freed nothing");
    node.client.heal();
    node.writer.drain().await;
    assert_eq!(offset(node.send(&mut stream, 0, batch(1000, Some(0))).await).await, Ok(0));
    assert_eq!(offset(node.send(&mut stream, 0, batch(1000, Some(1))).await).await, Ok(1));
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_what_is_behind_the_commit_is_withdrawn_when_its_client_times_out_or_hangs_up() {
    // A small batch waits in the open segment, and a large one in the queue behind its upload.
    for (size_bytes, hangs_up) in [(1, false), (1, true), (3 << 20, false), (3 << 20, true)] {
        let node = Node::with_topic(&[("max.message.bytes", "9000000")]).await;
        node.client.inject(|_, _| Some(Fault::Refuse));
        let in_flight = node.send(&mut node.writer.stream(), 0, batch(1, None)).await;
        sleep(2 * INTERVAL).await;
        let (mut stream, timeout, began) = (node.writer.stream(), Duration::from_secs(9), Instant::now());
        stream.set_timeout(Some(timeout));
        let first = node.send(&mut stream, 0, batch(size_bytes, None)).await;
        sleep(2 * INTERVAL).await;
        let second = node.send(&mut stream, 0, batch(1, None)).await;
        let stream = Some(stream).filter(|_| !hangs_up);
        assert!(matches!(offset(first).await, Err(AppendError::NotStored(_))));
        assert!(began.elapsed() < timeout && (began.elapsed() < timeout / 2) == hangs_up);
        assert!(stream.is_none_or(|stream| stream.is_broken()));
        node.client.heal();
        assert!(matches!(offset(second).await, Err(AppendError::NotStored(_))));
        assert_eq!(offset(in_flight).await, Ok(0));
        assert_eq!(node.store(batch(1, None)).await.unwrap().base_offset, Offset(1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_topics_settings_are_enforced() {
    let limits = [
        ("cleanup.policy", "compact"),
        ("max.message.bytes", "1000"),
        ("max.decompressed.message.bytes", "9000000"),
        ("message.timestamp.before.max.ms", "60000"),
    ];
    let node = Node::with_topic(&limits).await;
    let keyed = |timestamp_ms, value: &[u8], codec| {
        encode(Record { timestamp_ms, key: Some(b"k"), value: Some(value), headers: vec![] }, codec, None)
    };
    assert_eq!(node.store(batch(1, None)).await, Err(AppendError::KeyRequired { records: vec![0] }));
    assert!(matches!(node.store(keyed(START_MS, &[0; 1000], Codec::None)).await, Err(AppendError::TooLarge { .. })));
    for timestamp_ms in [0, START_MS + 7_200_000] {
        assert!(matches!(
            node.store(keyed(timestamp_ms, b"", Codec::None)).await,
            Err(AppendError::InvalidTimestamp { .. })
        ));
    }
    assert!(matches!(
        node.store(keyed(-1, &vec![0; 9_000_000], Codec::Zstd)).await,
        Err(AppendError::RecordTooLarge { .. })
    ));
    assert_eq!(node.store(keyed(-1, &vec![0; 8 << 20], Codec::Zstd)).await.unwrap().base_offset, Offset::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_batch_refused_as_late_fails_its_streams_later_batches_and_no_others() {
    let node = Node::with_topic(&[]).await;
    let submit_action = async |producer, spare_producer_id, action| {
        let (seen, action) = (node.manifest.snapshot().next_slot(), Some(action));
        let request = TransactionRequest { id: "p".into(), producer, seen, spare_producer_id, action };
        node.manifest.submit(request.into()).await.unwrap().producer.unwrap()
    };
    let producer = submit_action(None, 7, TxnAction::Init(900_000)).await;
    let state = node.manifest.snapshot();
    let partition = TopicIdPartition { topic: state.find(&TopicRef::Name("t".into())).unwrap().id, partition: 0 };
    submit_action(Some(producer), 8, TxnAction::add_partitions([partition])).await;

    let mut stream = node.writer.stream();
    let mut send = async |first, fresh_until| {
        let mut builder = BatchBuilder::default();
        builder.push(&Record { timestamp_ms: START_MS, ..Record::default() });
        let batch = builder.finish_transactional(
            Codec::None,
            BatchSequence { producer_id: 7, producer_epoch: 0, base_sequence: first },
        );
        let memory = node.writer.budget().take(batch.len()).await;
        let txn = TxnContext {
            id: "p",
            verification: TxnVerification::Added { seen: state.next_slot() },
            assume_current_until: fresh_until,
        };
        let incoming = vec![IncomingBatch { topic: TopicRef::Name("t".into()), partition: 0, batch }];
        stream.append_with_txn(Some(txn), incoming, memory).await
    };
    let (now, much_later) = (Instant::now(), Instant::now() + 1000 * INTERVAL);
    let late = send(0, now).await;
    sleep(INTERVAL / 2).await;
    let (next, plain) = (send(1, much_later).await, node.send(&mut node.writer.stream(), 0, batch(1, None)).await);
    assert!(matches!(offset(late).await, Err(AppendError::NotStored(_))));
    assert_eq!(offset(plain).await, Ok(0));
    assert!(matches!(offset(next).await, Err(AppendError::NotStored(_))));
    assert!(matches!(offset(send(2, much_later).await).await, Err(AppendError::NotStored(_))));
}

#[tokio::test(start_paused = true)]
async fn an_append_that_arrives_just_before_a_long_stall_ends_does_not_wait_for_it() {
    let node = Node::with_topic(&[]).await;
    let end = Instant::now() + Duration::from_secs(25);
    node.client.inject(move |kind, _| {
        (kind == RequestKind::Put && Instant::now() < end).then(|| Fault::Delay(end - Instant::now()))
    });
    let stuck = node.send(&mut node.writer.stream(), 0, batch(1, None)).await;
    tokio::time::sleep_until(end - Duration::from_millis(5)).await;
    let mut stream = node.writer.stream();
    stream.set_timeout(Some(Duration::from_secs(6)));
    let late = offset(node.send(&mut stream, 0, batch(1, None)).await).await;
    assert!(matches!(late, Err(AppendError::NotStored(_))), "{late:?}");
    assert_eq!((offset(stuck).await, node.store(batch(1, None)).await.unwrap().base_offset), (Ok(0), Offset(1)));
}

//! Transactions in fresh, sealed, paged, trimmed, compacted and damaged data, checked against a model that keeps every
//! offset.

use rand::prelude::*;
use siltlog_metadata::transactions::{EndTxn, ProducerIdAndEpoch, TxnAction};
use siltlog_metadata::{Abort, MARKER_BYTES, ProducerEpoch, TxnVerification};
use siltlog_reader::TimeQuery;
use siltlog_segment::{Batch, BatchSequence};
use siltlog_store::faulty::seeds;
use siltlog_writer::{TxnContext, TxnOperation};

use super::*;

const PLAIN: u128 = 1;
const KEYED: u128 = 2;

/// A transactional producer of KIP-890's protocol.
pub(super) struct Producer {
    id: &'static str,
    identity: ProducerIdAndEpoch,
    /// The offsets of its open transaction, by topic.
    open: BTreeMap<u128, Vec<i64>>,
}

/// The model of one partition.
#[derive(Default)]
struct PartitionModel {
    end_offset: i64,
    /// The records that have not been aborted, including those of open transactions.
    rows: BTreeMap<i64, Row>,
    aborts: Vec<Abort>,
}

async fn run_operation(
    process: &Process,
    id: &str,
    producer: Option<ProducerIdAndEpoch>,
    action: TxnAction,
) -> ProducerIdAndEpoch {
    let submit = |request| process.manifest.submit(Request::Transaction(request));
    TxnOperation { id, producer, action }.run(&process.manifest, PAUSE, |_| true, submit).await.unwrap()
}

impl Producer {
    pub async fn start(process: &Process, id: &'static str) -> Self {
        Self { id, identity: run_operation(process, id, None, TxnAction::Init(900_000)).await, open: BTreeMap::new() }
    }

    pub async fn send(&mut self, process: &Process, number: u128, rows: &[Row]) -> i64 {
        self.send_batch(process, number, build(rows), Codec::Lz4).await
    }

    pub fn has_sent(&self) -> bool {
        !self.open.is_empty()
    }

    pub async fn send_batch(&mut self, process: &Process, number: u128, builder: BatchBuilder, codec: Codec) -> i64 {
        let count = builder.record_count() as usize;
        let sent = self.open.entry(number).or_default();
        let sequence = BatchSequence {
            producer_id: self.identity.producer_id,
            producer_epoch: self.identity.epoch().to_wire(),
            base_sequence: sent.len() as i32,
        };
        let batch = builder.finish_transactional(codec, sequence);
        let incoming = vec![IncomingBatch { topic: TopicRef::Id(topic(number)), partition: 0, batch }];
        let txn = TxnContext {
            id: self.id,
            verification: TxnVerification::Joins,
            assume_current_until: tokio::time::Instant::now(),
        };
        let memory = process.writer.budget().take(0).await;
        let receipt = process.writer.stream().append_with_txn(Some(txn), incoming, memory).await;
        let base_offset = receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap().base_offset;
        sent.extend((base_offset.0..).take(count));
        base_offset.0
    }

    pub async fn end(&mut self, process: &Process, commits: bool) -> BTreeMap<u128, Vec<i64>> {
        self.identity =
            run_operation(process, self.id, Some(self.identity), TxnAction::End(EndTxn { commits, bumps_epoch: true }))
                .await;
        std::mem::take(&mut self.open)
    }
}

/// What a consumer of committed records gets from `offset` on.
pub(super) async fn committed(process: &Process, number: u128, mut offset: i64, max_bytes: usize) -> Vec<Row> {
    let (stable_offset, mut found) = (process.partition(number, 0).await.stable_offset(), Vec::new());
    while offset < stable_offset.0 {
        let fetched = process.fetch(number, 0, offset, max_bytes).await.unwrap();
        let shown = fetched_batches(&fetched).into_iter().filter(|placed| !fetched.aborted.hides(placed));
        found.extend(shown.flat_map(|placed| rows(&placed)).filter(|row| row.offset >= offset));
        assert!((offset + 1..=stable_offset.0).contains(&fetched.next_offset.0));
        offset = fetched.next_offset.0;
    }
    found
}

impl PartitionModel {
    async fn check_plain(&self, process: &Process, rng: &mut StdRng) {
        let (partition, state) = (process.partition(PLAIN, 0).await, process.manifest.snapshot());
        let (start, stable) = (partition.start_offset(), partition.stable_offset());
        let mut ends = [(); 2].map(|()| Offset(rng.random_range(start.0..=stable.0)));
        ends.sort_unstable();
        let ([from, until], expected) =
            (ends, |Offset(from), Offset(until)| self.rows.range(from..until).map(|(_, row)| row));
        assert!(committed(process, PLAIN, from.0, rng.random_range(1..2000)).await.iter().eq(expected(from, stable)));

        let mut listed = process.reader.aborted(&partition, from..until).await.unwrap().all().to_vec();
        listed.sort_by_key(|abort| abort.marker_offset);
        let overlapping = self.aborts.iter().filter(|abort| from < until && abort.overlaps(&(from..until)));
        assert!(listed.iter().eq(overlapping));
        if listed.iter().all(|abort| abort.marker_offset - abort.first_offset <= 16) {
            assert_eq!(
                process.reader.count_records(&partition, from..until).await.unwrap(),
                expected(from, until).count() as u64
            );
        }

        let count = rng.random_range(0..20);
        let last = process.reader.offset_of_last_records(&partition, count as u64).await.unwrap();
        assert_eq!(expected(last, stable).count(), expected(start, stable).count().min(count));
        let first = process.reader.first_record_from(&partition, from).await.unwrap();
        assert_eq!(first.map(|found| found.offset.0), expected(from, stable).next().map(|row| row.offset));
        let time_ms = START_MS - rng.random_range(0..100);
        let found =
            process.reader.find_by_time(&state, &TopicRef::Id(topic(PLAIN)), 0, TimeQuery::Committed(time_ms)).await;
        let scanned = expected(start, stable).find(|row| row.timestamp_ms >= time_ms);
        assert_eq!(found.unwrap().map(|found| found.offset.0), scanned.map(|row| row.offset));
    }

    async fn check_keyed(&self, process: &Process, rng: &mut StdRng) {
        let stable = process.partition(KEYED, 0).await.stable_offset();
        let found = committed(process, KEYED, 0, rng.random_range(1..2000)).await;
        assert!(found.iter().all(|row| self.rows.get(&row.offset) == Some(row)), "an aborted record is committed");
        let table = |rows: Vec<&Row>| {
            let latest = BTreeMap::from_iter(rows.into_iter().map(|row| (row.key.clone(), row.value.clone())));
            Vec::from_iter(latest.into_iter().filter(|(_, value)| value.is_some()))
        };
        assert_eq!(table(found.iter().collect()), table(self.rows.range(..stable.0).map(|(_, row)| row).collect()));
    }
}

/// Returns whether a page came to hold an abort.
async fn random_history(seed: u64) -> bool {
    let mut rng = StdRng::seed_from_u64(seed);
    let (max_keys, segment_bytes) = (*[3, 1000].choose(&mut rng).unwrap(), *[900, 6000].choose(&mut rng).unwrap());
    let cluster = Cluster::new(SizeTargets { max_keys, segment_bytes, finished_segment_bytes: 0, ..TINY });
    let (user, node) = (cluster.start().await, cluster.start().await);
    user.create(PLAIN, 1, &[]).await;
    let keep_ms = *["0", "3000"].choose(&mut rng).unwrap();
    user.create(KEYED, 1, &[COMPACT, ("delete.retention.ms", keep_ms), ("min.cleanable.dirty.ratio", "0.2")]).await;
    let mut producers =
        [Producer::start(&user, "a").await, Producer::start(&user, "b").await, Producer::start(&user, "c").await];
    let (mut logs, mut has_paged) =
        (BTreeMap::from([PLAIN, KEYED].map(|number| (number, PartitionModel::default()))), false);
    for step in 0..203 {
        cluster.advance_clock(rng.random_range(0..400));
        // The last steps end every transaction.
        let (chosen, choice) =
            if step < 200 { (rng.random_range(0..3), rng.random_range(0..100)) } else { (step - 200, 60) };
        let (producer, number) = (&mut producers[chosen], *[PLAIN, KEYED].choose(&mut rng).unwrap());
        match choice {
            0..50 => {
                let rows = Vec::from_iter((0..rng.random_range(1..4)).map(|_| Row {
                    timestamp_ms: START_MS - rng.random_range(0..1000),
                    ..row(
                        &rng.random_range(0..15).to_string(),
                        rng.random_bool(0.85).then_some(&format!("{:x}", rng.random::<u64>())),
                    )
                }));
                let base_offset = match choice {
                    0..5 => user.send(&[(number, 0, &rows)], Codec::None).await.unwrap()[0],
                    _ => producer.send(&user, number, &rows).await,
                };
                let log = logs.get_mut(&number).unwrap();
                assert_eq!(base_offset, log.end_offset);
                log.end_offset += rows.len() as i64;
                log.rows
                    .extend(rows.into_iter().zip(base_offset..).map(|(row, offset)| (offset, Row { offset, ..row })));
            }
            50..82 => {
                let (commits, producer_id) =
                    (rng.random_bool(0.6) && !producer.open.is_empty(), producer.identity.producer_id);
                for (number, offsets) in
                    producer.end(&user, commits).await.into_iter().filter(|(_, own)| !own.is_empty())
                {
                    let log = logs.get_mut(&number).unwrap();
                    if !commits {
                        log.rows.retain(|offset, _| !offsets.contains(offset));
                        let (first_offset, marker_offset, records) = (offsets[0], log.end_offset, offsets.len() as u64);
                        log.aborts.push(Abort { producer_id, first_offset, marker_offset, records });
                    }
                    log.end_offset += 1;
                }
            }
            82..84 => user.trim(PLAIN, 0, rng.random_range(0..=logs[&PLAIN].end_offset / 2)).await,
            84..91 => assert_eq!(node.compact().await.problems, [""; 0]),
            91..95 => {
                let (killed, lifetime) = (cluster.start().await, Duration::from_millis(rng.random_range(0..400)));
                let _ = tokio::time::timeout(lifetime, killed.compact_thoroughly()).await;
                drop(killed);
                sleep(PAUSE).await;
            }
            _ => assert_eq!(node.compact_thoroughly().await.problems, [""; 0]),
        }
        if choice >= 75 {
            let new_process = cluster.start().await;
            logs[&PLAIN].check_plain(&new_process, &mut rng).await;
            logs[&KEYED].check_keyed(&new_process, &mut rng).await;
            has_paged |= new_process
                .partition(PLAIN, 0)
                .await
                .extents()
                .any(|extent| extent.is_page() && extent.aborts.is_some());
        }
    }
    node.compact_thoroughly().await;
    logs[&KEYED].check_keyed(&node, &mut rng).await;
    let (partition, mut unmarked) = (node.partition(KEYED, 0).await, BTreeSet::new());
    for placed in node.batches(KEYED, 0).await {
        assert!(
            rows(&placed).iter().all(|row| logs[&KEYED].rows.contains_key(&row.offset)),
            "an aborted record is left"
        );
        // A marker's epoch is one greater than that of its records.
        match placed.batch.sequence() {
            Some(sequence) if placed.batch.is_marker() => {
                assert!(
                    unmarked.remove(&(sequence.producer_id, sequence.producer_epoch - 1)),
                    "a marker has outlived its records"
                );
            }
            sequence => unmarked.extend(sequence.map(|sequence| (sequence.producer_id, sequence.producer_epoch))),
        }
    }
    assert!(unmarked.is_empty(), "a marker has gone before its records");
    assert_eq!(partition.record_count(), committed(&node, KEYED, 0, 1 << 20).await.len() as u64);
    cluster.assert_undamaged().await;
    has_paged
}

#[tokio::test(start_paused = true)]
async fn consumers_and_counts_see_exactly_what_was_committed_as_the_model_says() {
    let mut has_paged = false;
    for seed in seeds(0..20) {
        println!("seed {seed}");
        has_paged |= random_history(seed).await;
    }
    assert!(has_paged);
}

#[tokio::test(start_paused = true)]
async fn markers_do_not_pile_up_in_a_compacted_partition() {
    assert_eq!(Batch::marker(1, ProducerEpoch::ZERO, true, START_MS).len(), MARKER_BYTES as usize);
    let (_cluster, a) = Cluster::with_topic(TINY, &[COMPACT]).await;
    let mut producer = Producer::start(&a, "p").await;
    for round in 0..30 {
        producer.send(&a, 1, &[set("k", &round.to_string())]).await;
        producer.end(&a, round % 3 != 2).await;
        if round % 10 == 9 {
            a.compact().await;
        }
    }
    assert_eq!((as_text(&committed(&a, 1, 0, 1).await), a.partition(1, 0).await.totals().records), ("k=28".into(), 2));
}

#[tokio::test(start_paused = true)]
async fn aborted_records_stay_hidden_when_their_index_is_rebuilt_or_their_marker_is_lost() {
    for is_footer in [true, false] {
        let (cluster, a) =
            Cluster::with_topic(SizeTargets { finished_segment_bytes: 0, min_extents_to_page: 9, ..TINY }, &[]).await;
        let mut producer = Producer::start(&a, "p").await;
        producer.send(&a, 1, &[set("aborted", "0")]).await;
        a.compact_thoroughly().await;
        a.write(&[set("before", &incompressible(1, 250))]).await;
        producer.end(&a, false).await;
        producer.send(&a, 1, &[set("after", &incompressible(2, 250))]).await;
        producer.end(&a, true).await;
        a.compact_thoroughly().await;
        let partition = a.partition(1, 0).await;
        let list = partition.extents().last().unwrap();
        let hit =
            if is_footer { list } else { a.reader.walk(&partition, Offset(2)).next_leaf().await.unwrap().unwrap() };
        assert_eq!((hit.height, hit.offsets.contains(&Offset(2))), (u8::from(is_footer), true));
        let (key, range) = keys::block(&hit.block);
        a.flip_byte(&key, range.start as usize + 3).await;

        let b = cluster.start().await;
        assert_eq!(b.fetch(1, 0, 0, 1).await.is_err(), is_footer, "without the list of aborts nothing is served");
        let compactor = b.compactor(GRACE);
        let report = compactor.repair(compactor.verify(VerifyDepth::Deep).await.unwrap()).await.unwrap();
        assert_eq!(report.damage.is_empty(), is_footer);
        compactor.drop_lost(&report).await.unwrap();
        let keys = Vec::from_iter(committed(&b, 1, 0, 1 << 20).await.into_iter().filter_map(|row| row.key));
        assert_eq!(keys, ["before", "after"]);
    }
}

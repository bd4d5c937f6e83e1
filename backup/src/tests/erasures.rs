//! A run takes erased records out of every point, and the points keep all else.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rand::prelude::*;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::erasures::{EraseKeys, ErasedKeyHash};
use siltlog_metadata::transactions::{EndTxn, ProducerIdAndEpoch, TxnAction};
use siltlog_metadata::{BlockLocation, Sealed, State, TxnVerification};
use siltlog_reader::read_contents;
use siltlog_segment::BatchSequence;
use siltlog_store::faulty::seeds;
use siltlog_writer::{TxnContext, TxnOperation};

use super::*;

const KEEP_ALL: KeepPolicy = KeepPolicy { last: 100, ..KEEP_ONE };

/// Each committed record's key, by offset.
type Keys = BTreeMap<i64, String>;

/// A transactional producer's identity, and how many records its open transaction has.
type Transaction = (ProducerIdAndEpoch, i32);

impl Process {
    /// Appends one batch with a record for each key, and returns their offsets.
    async fn write_keys(&self, keys: &[String], transaction: Option<&mut Transaction>) -> Keys {
        let (mut builder, written) =
            (BatchBuilder::default(), Keys::from_iter((self.end_offset().await..).zip(keys.to_vec())));
        for (offset, key) in &written {
            let (key, value) = (Some(key.as_bytes()), value(*offset));
            builder.push(&Record { timestamp_ms: START_MS, key, value: Some(&value), ..Record::default() });
        }
        let context =
            TxnContext { id: "t", verification: TxnVerification::Joins, assume_current_until: Instant::now() };
        let (context, batch) = match transaction {
            None => (None, builder.finish(Codec::None, None)),
            Some((identity, sent)) => {
                let (producer_id, producer_epoch) = (identity.producer_id, identity.epoch().to_wire());
                let base_sequence = std::mem::replace(sent, *sent + keys.len() as i32);
                let sequence = BatchSequence { producer_id, producer_epoch, base_sequence };
                (Some(context), builder.finish_transactional(Codec::None, sequence))
            }
        };
        let incoming = vec![IncomingBatch { topic: TopicRef::Id(topic()), partition: 0, batch }];
        let receipt = self.writer.stream().append_with_txn(context, incoming, self.writer.budget().take(0).await).await;
        receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap();
        written
    }

    async fn transact(&self, producer: Option<ProducerIdAndEpoch>, action: TxnAction) -> Transaction {
        let submit = |request| self.manifest.submit(Request::Transaction(request));
        let operation = TxnOperation { id: "t", producer, action };
        (operation.run(&self.manifest, Duration::from_secs(60), |_| true, submit).await.unwrap(), 0)
    }

    async fn erase(&self, key: &str) {
        let key_hashes = ErasedKeyHash::pack([ErasedKeyHash::of(topic(), key.as_bytes())]);
        self.submit(Request::EraseKeys(EraseKeys { topic: topic(), key_hashes, ..EraseKeys::default() })).await;
    }

    /// Verifies the store, and returns the records that are stored and are neither aborted nor trimmed.
    async fn stored_keys(&self) -> Keys {
        let damage = self.compactor(Duration::ZERO).verify(VerifyDepth::Deep).await.unwrap().damage;
        assert!(damage.is_empty(), "{damage:?}");
        let (state, reader) =
            (self.manifest.sync().await.unwrap(), Reader::new(self.manifest.clone(), MEMORY_BYTES, None));
        let (partition, mut keys) = (state.any_partition(topic(), 0).unwrap(), Keys::new());
        let mut walk = reader.walk(partition, Offset::ZERO);
        while let Some(leaf) = walk.next_leaf().await.unwrap() {
            let aborted = reader.aborted(partition, leaf.offsets.clone()).await.unwrap();
            for placed in reader.batches(&leaf).await.unwrap().iter().filter(|placed| !aborted.hides(placed)) {
                let add = |Offset(offset), record: &Record<'_>| {
                    assert_eq!(record.value, Some(&value(offset)[..]));
                    keys.insert(offset, String::from_utf8(record.key.unwrap().to_vec()).unwrap());
                };
                placed.for_each(add).unwrap();
            }
        }
        if partition.start_offset() == Offset::ZERO {
            let open: u64 = partition.open_transactions().iter().map(|open| open.records).sum();
            assert_eq!(partition.record_count() + open, keys.len() as u64, "the counts of hidden records are wrong");
        }
        keys.split_off(&partition.start_offset().0)
    }
}

/// Those of `offsets` whose values are anywhere in the backup, live or dead.
async fn found_in_backup(world: &World, offsets: &BTreeSet<i64>) -> BTreeSet<i64> {
    let (store, mut contents) = (world.backup().store, Vec::new());
    for listed in store.list_objects("").await.unwrap() {
        contents.push(store.get(&listed.key).await.unwrap().unwrap_or_default().to_vec());
        if let Some((_, CopyKey { object: Object::Segment { id, .. }, .. })) = CopyKey::parse(&listed.key)
            && let Ok(table) = read_contents(&store, &listed.key, listed.size_bytes).await
        {
            let view = store.reading_from(move |_| listed.key.clone());
            let reader = Reader::new(Manifest::frozen(view, State::default()), MEMORY_BYTES, None);
            let home = BlockLocation::Sealed(Arc::new(Sealed::default()));
            let blocks = reader.load_blocks(table.block_table.open(Some((id, &home))).unwrap().0).await;
            contents.extend(blocks.into_values().map(|block| block.unwrap().to_vec()));
        }
    }
    let is_found = |offset: &&i64| {
        let start = &value(**offset)[..16];
        contents.iter().any(|bytes| bytes.windows(start.len()).any(|window| window == start))
    };
    offsets.iter().filter(is_found).copied().collect()
}

#[tokio::test(start_paused = true)]
async fn points_share_what_an_erasure_has_rewritten_and_the_next_run_rewrites_nothing() {
    let (world, process) = World::start(0).await;
    for _ in 0..8 {
        process.write_keys(&["ada".into(), "bob".into(), "eve".into()], None).await;
        process.compact().await;
    }
    for _ in 0..5 {
        world.back_up(KEEP_ALL).await.unwrap();
    }
    let erased = BTreeSet::from_iter((0..24).step_by(3));
    assert_eq!(found_in_backup(&world, &erased).await, erased);
    process.erase("ada").await;
    process.compact().await;

    let report = world.back_up(KEEP_ALL).await.unwrap();
    assert_eq!((report.rewritten_points, report.kept_points), (5, 6));
    assert_eq!(found_in_backup(&world, &erased).await, BTreeSet::new());
    let mut segments = BTreeSet::new();
    for point in &world.points().await[..5] {
        let copies = world.backup().read_copies(point).await.unwrap().into_keys();
        segments.insert(Vec::from_iter(copies.filter(|object| matches!(object, Object::Segment { .. }))));
    }
    assert_eq!(segments.len(), 1);
    let report = world.back_up(KEEP_ALL).await.unwrap();
    assert_eq!((report.rewritten_points, report.copied_objects), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_point_that_may_have_erased_records_is_kept_and_named_and_the_run_is_not_recorded() {
    let (world, process) = World::start(0).await;
    process.write_keys(&["ada".into(), "bob".into()], None).await;
    let old = world.back_up(KEEP_ALL).await.unwrap().point;
    let copy = world.backup().read_copies(&old).await.unwrap().into_values().next().unwrap();
    flip_byte(&world.backup().store, &copy.key, 1).await;
    process.erase("ada").await;
    process.compact().await;

    let report = world.back_up(KEEP_ALL).await.unwrap();
    assert!(report.unerased_points[0].starts_with("point 1 may still have"), "{:?}", report.unerased_points);
    let state = process.manifest.sync().await.unwrap();
    let last = state.backup_destination(URL).unwrap().last.unwrap();
    assert_eq!((report.kept_points, last.time_ms), (2, old.time_ms));
    assert!(last.next_slot <= state.erasures(topic()).unwrap().last().slot);

    assert_eq!(world.back_up(KEEP_ONE).await.unwrap().unerased_points, [""; 0]);
    assert_eq!(found_in_backup(&world, &[0, 1].into()).await, [1].into());
}

#[tokio::test(start_paused = true)]
async fn a_copy_stays_while_the_store_needs_it_to_repair_a_segment_with_erased_records() {
    let (world, process) = World::start(0).await;
    process.write_keys(&["ada".into(), "bob".into()], None).await;
    process.compact().await;
    let old = world.back_up(KEEP_ALL).await.unwrap().point;
    let segment = process.store().list(SEGMENTS, "").await.unwrap().remove(0);
    flip_byte(process.store(), &segment, 1).await;
    process.erase("ada").await;

    let error = world.back_up(KEEP_ALL).await.unwrap_err();
    assert!(matches!(&error, BackupError::Damaged { key, .. } if *key == segment), "{error}");
    assert_eq!(world.points().await, [old]);
}

#[tokio::test(start_paused = true)]
async fn an_aborted_record_whose_marker_has_been_trimmed_is_erased() {
    let (world, process) = World::start(0).await;
    process.write_keys(&["bob".into()], None).await;
    let mut transaction = process.transact(None, TxnAction::Init(900_000)).await;
    process.write_keys(&["ada".into()], Some(&mut transaction)).await;
    process.transact(Some(transaction.0), TxnAction::End(EndTxn { commits: false, bumps_epoch: true })).await;
    process.write_keys(&["ada".into()], None).await;
    let in_one_block = CompactorOptions::new(MEMORY_BYTES, Duration::ZERO);
    Compactor::new(process.manifest.clone(), in_one_block).run_once().await.unwrap();
    process.trim(3).await;
    process.erase("ada").await;

    let point = world.back_up(KEEP_ALL).await.unwrap().point;
    assert_eq!(found_in_backup(&world, &[1, 3].into()).await, BTreeSet::new());
    assert_eq!(world.restore(&point).await.stored_keys().await, Keys::new());
}

#[tokio::test(start_paused = true)]
async fn a_key_with_a_schema_is_erased_by_its_text_although_the_log_has_dropped_its_records() {
    let (world, process) = World::start(0).await;
    let with_schema = |name| format!(r#"{{"schema":{{"type":"string","optional":false}},"payload":"{name}"}}"#);
    process.write_keys(&[with_schema("ada"), with_schema("bob")], None).await;
    process.compact().await;
    world.back_up(KEEP_ALL).await.unwrap();
    process.trim(2).await;
    process.erase("ada").await;
    process.compact().await;

    world.back_up(KEEP_ALL).await.unwrap();
    assert_eq!(found_in_backup(&world, &[0, 1].into()).await, [1].into());
}

#[test]
fn each_point_has_its_records_less_the_erased_ones_whatever_the_log_has_done_since() {
    for seed in seeds(0..12) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(Box::pin(run_seed(seed)));
    }
}

async fn run_seed(seed: u64) {
    let ((world, process), mut rng) = (World::start(seed).await, StdRng::seed_from_u64(seed));
    let mut transaction = process.transact(None, TxnAction::Init(900_000)).await;
    let (mut written, mut erased, mut points) = (Keys::new(), BTreeSet::new(), BTreeMap::<u64, Keys>::new());
    let random_key = |rng: &mut StdRng| format!("key-{}", rng.random_range(0..5));
    for _ in 0..60 {
        let keys = Vec::from_iter((0..rng.random_range(1..4)).map(|_| random_key(&mut rng)));
        match rng.random_range(0..20) {
            0..=5 => written.extend(process.write_keys(&keys, None).await),
            6..=9 => written.extend(process.write_keys(&keys, Some(&mut transaction)).await),
            10 | 11 if transaction.1 > 0 => {
                let end = EndTxn { commits: rng.random(), bumps_epoch: true };
                transaction = process.transact(Some(transaction.0), TxnAction::End(end)).await;
            }
            12 if seed % 2 == 1 => process.trim(rng.random_range(0..=process.end_offset().await)).await,
            13 | 14 => drop(process.compact().await),
            15 => {
                process.erase(&keys[0]).await;
                erased.extend(written.iter().filter(|(_, key)| **key == keys[0]).map(|(offset, _)| *offset));
            }
            // A run that is killed must leave the points as they were, or else finished.
            16 => {
                let (run, client) = world.new_run(KEEP_ALL, false).await;
                client.inject(|_, _| Some(Fault::Delay(Duration::from_millis(10))));
                let keys = process.stored_keys().await;
                drop(timeout(Duration::from_millis(rng.random_range(0..1000)), run.run()).await);
                sleep(Duration::from_secs(1)).await;
                world.points().await.last().map(|point| points.entry(point.number).or_insert(keys));
            }
            17 | 18 => {
                let keys = process.stored_keys().await;
                points.insert(world.back_up(KEEP_ALL).await.unwrap().point.number, keys);
                assert_eq!(found_in_backup(&world, &erased).await, BTreeSet::new(), "seed {seed}");
            }
            _ => {}
        }
    }
    let keys = process.stored_keys().await;
    points.insert(world.back_up(KEEP_ALL).await.unwrap().point.number, keys);
    assert_eq!(found_in_backup(&world, &erased).await, BTreeSet::new(), "seed {seed}");
    assert_eq!(world.points().await.len(), points.len(), "seed {seed}");
    for point in world.points().await {
        let (restored, mut expected) = (world.restore(&point).await, points[&point.number].clone());
        expected.retain(|offset, _| !erased.contains(offset));
        assert_eq!(restored.stored_keys().await, expected, "seed {seed}, point {}", point.number);
        // The restored store gives the later offsets again, and no erasure of the old store covers those.
        expected.extend(restored.write_keys(&[random_key(&mut rng)], None).await);
        restored.compact().await;
        assert_eq!(restored.stored_keys().await, expected, "seed {seed}, point {}", point.number);
    }
}

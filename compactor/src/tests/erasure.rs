//! An erasure's records leave the bucket, nothing else changes, and each stage is true when it is claimed.

use rand::prelude::*;
use siltlog_metadata::DeleteTopic;
use siltlog_metadata::erasures::ErasureStage::{self, Collected, Hidden, Rewritten};
use siltlog_metadata::erasures::{EraseKeys, ErasedKeyHash, PartitionRange};
use siltlog_segment::BatchSequence;
use siltlog_store::faulty::seeds;

use super::transactions::{Producer, committed};
use super::*;

/// The value of every record that is to be erased begins with this.
pub(super) const SECRET: &str = "secret";
/// Every sealed segment is finished, and topics share them.
pub(super) const SHARED: SizeTargets = SizeTargets { finished_segment_bytes: 0, exclusive_bytes: 1 << 20, ..TINY };

impl Process {
    /// Erases a key from topic 1, whose first partition has it at `offsets`.
    pub(super) async fn erase_at(&self, key: &str, offsets: impl IntoIterator<Item = i64>) {
        let range = |offset| PartitionRange { partition: 0, from_offset: offset, until_offset: offset + 1 };
        self.run(Request::EraseKeys(EraseKeys {
            topic: topic(1),
            key_hashes: ErasedKeyHash::pack([ErasedKeyHash::of(topic(1), key.as_bytes())]),
            searched_offsets: vec![self.partition(1, 0).await.end_offset().0],
            ranges: offsets.into_iter().map(range).collect(),
            ..EraseKeys::default()
        }))
        .await;
    }

    /// The objects that have a secret, live or dead. Fresh batches must not be compressed.
    pub(super) async fn secret_holders(&self) -> BTreeSet<String> {
        let (store, mut holders) = (&self.client.store, BTreeSet::new());
        for listed in store.list_objects("").await.unwrap() {
            let bytes = store.get(&listed.key).await.unwrap().unwrap_or_default();
            let mut has_secret = bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes());
            if let Some(Object::Segment { epoch, id }) = Object::parse(&listed.key)
                && let Ok(contents) = read_contents(store, &listed.key, listed.size_bytes).await
            {
                let home = BlockLocation::Sealed(Arc::new(Sealed { epoch, ..Sealed::default() }));
                let (blocks, reader) = (contents.block_table.open(Some((id, &home))).unwrap(), self.new_reader());
                for extent in contents.extents.iter().map(|owned| blocks.extent(&owned.extent).unwrap()) {
                    let mut walk = reader.walk_within(&extent, Offset::ZERO);
                    while let Ok(Some(leaf)) = walk.next_leaf().await {
                        let found = reader.batches(&leaf).await.unwrap_or_default();
                        let mut values = found.iter().flat_map(rows).filter_map(|row| row.value);
                        has_secret |= values.any(|value| value.starts_with(SECRET));
                    }
                }
            }
            holders.extend(has_secret.then_some(listed.key));
        }
        holders
    }

    fn new_reader(&self) -> Reader {
        Reader::new(self.manifest.clone(), MEMORY_BYTES, None)
    }

    /// Returns the stage of topic 1's last erasure, having asserted that the bucket bears it out.
    pub(super) async fn checked_stage(&self) -> ErasureStage {
        let state = self.manifest.sync().await.unwrap();
        let (stage, mut holders) = (state.erasures(topic(1)).unwrap().last().stage(), self.secret_holders().await);
        if stage == Rewritten {
            let referenced = self.compactor(GRACE).referenced_objects(&state).await.objects;
            holders.retain(|key| Object::parse(key).is_some_and(|object| referenced.contains(&object)));
        }
        assert!(stage == Hidden || holders.is_empty(), "the erasure is {stage:?}, but {holders:?} have its records");
        stage
    }

    /// Runs only the erase job, which must get to the end.
    pub(super) async fn rewrite_erased(&self) {
        self.manifest.sync().await.unwrap();
        self.compactor(GRACE).erase(PassMode::Due).await.unwrap();
        assert_eq!(self.checked_stage().await, Rewritten);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_finishes_an_erasure_unasked_and_then_goes_quiet() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.create(2, 1, &[]).await;
    let shared: [(u128, u32, &[Row]); 2] = [(1, 0, &[set("ada", SECRET), set("bob", "1")]), (2, 0, &[set("ada", "2")])];
    a.send(&shared, Codec::None).await.unwrap();
    a.erase_at("ada", [0]).await;
    a.write(&[set("ada", "later")]).await;

    let node = a.compactor(GRACE);
    let first = node.pass(BACKGROUND).await.unwrap();
    assert_eq!((first.erased_records, first.unfinished_erasures, a.checked_stage().await), (1, 1, Rewritten));
    cluster.advance_clock(GRACE_MS);
    let second = node.pass(BACKGROUND).await.unwrap();
    assert_eq!((second.finished_erasures, second.unfinished_erasures, a.checked_stage().await), (1, 0, Collected));
    assert_eq!(Vec::from_iter(a.read(1, 0).await.iter().map(|row| row.offset)), [1, 2]);
    assert_eq!((cluster.replay().await, as_text(&a.read(2, 0).await)), ("bob=1 ada=later".into(), "ada=2".into()));

    let puts = a.requests(RequestKind::Put);
    for _ in 0..3 {
        cluster.advance_clock(GRACE_MS);
        node.pass(BACKGROUND).await.unwrap();
    }
    assert_eq!(a.requests(RequestKind::Put), puts);
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn erasures_share_one_rewrite_of_only_the_segments_that_have_their_records() {
    let (cluster, a) = Cluster::with_topic(SizeTargets { min_extents_to_page: 99, ..SHARED }, &[]).await;
    for segment in 0..6 {
        let value = if segment == 2 { SECRET } else { "1" };
        let keys = if segment == 2 { ["ada", "bob"] } else { ["eve", "tom"] };
        a.send(&[(1, 0, &[set(keys[0], value), set("k", "2"), set(keys[1], value)])], Codec::ALL[segment % 5])
            .await
            .unwrap();
        a.compact_thoroughly().await;
    }
    let segments = Vec::from_iter(a.partition(1, 0).await.extents().map(|extent| Object::of(&extent.block).key()));
    a.erase_at("ada", [6, 9]).await;
    a.erase_at("bob", [8]).await;
    let (b, spared) = (cluster.start().await, [0, 1, 4, 5].map(|index| segments[index].clone()));
    b.client.inject(move |kind, key| {
        assert!(kind != RequestKind::Get || !spared.iter().any(|spared| spared == key), "{key} is outside the ranges");
        None
    });
    let summary = b.compact_thoroughly().await;
    assert_eq!((summary.erased_records, summary.rewritten_segments, summary.finished_erasures), (2, 1, 2));
    assert_eq!(a.checked_stage().await, Collected);
    assert!(a.read(1, 0).await.iter().map(|row| row.offset).eq((0..18).filter(|offset| ![6, 8].contains(offset))));
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn dead_bytes_go_too_though_no_search_found_them() {
    for case in ["trimmed batch", "trimmed record", "compacted", "purged", "fresh"] {
        let (_cluster, a) = Cluster::with_topic(SHARED, &[]).await;
        a.create(2, 1, &[]).await;
        let (ours, theirs) = ([set("ada", SECRET), set("bob", "1")], [set("k", &incompressible(1, 900))]);
        a.send(&[(1, 0, &ours), (2, 0, &theirs)], Codec::None).await.unwrap();
        if case != "fresh" {
            a.compact().await;
        }
        match case {
            "trimmed record" => a.trim(1, 0, 1).await,
            "compacted" => {
                a.write(&[set("ada", "newer")]).await;
                a.configure(1, "cleanup.policy", "compact").await;
                assert_eq!(a.compact().await.compacted_records, 1);
            }
            "purged" => {}
            _ => a.trim(1, 0, 2).await,
        }
        a.erase_at("ada", (case == "compacted").then_some(2)).await;
        if case == "purged" {
            a.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: true })).await;
        }
        a.rewrite_erased().await;
        assert_eq!(a.read(2, 0).await.len(), 1, "{case}");
        a.compact_thoroughly().await;
        assert_eq!(a.checked_stage().await, Collected, "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn dead_bytes_of_other_keys_cause_no_rewrite() {
    let (_cluster, a) = Cluster::with_topic(SHARED, &[]).await;
    a.write(&[set("bob", "1"), set("eve", "2")]).await;
    a.compact().await;
    a.trim(1, 0, 1).await;
    a.erase_at("ada", []).await;
    let segments = a.list(keys::SEGMENTS).await;
    a.rewrite_erased().await;
    assert_eq!(a.list(keys::SEGMENTS).await, segments);
}

#[tokio::test(start_paused = true)]
async fn a_repeated_batch_goes_from_the_commit_that_it_shares_and_is_still_known_as_a_repeat() {
    let (cluster, a) = Cluster::with_topic(SHARED, &[]).await;
    a.create(2, 1, &[]).await;
    let send = async |value| {
        let sequence = BatchSequence { producer_id: 7, producer_epoch: 0, base_sequence: 0 };
        let batches = [(1, build(&[set("ada", value)]), Some(sequence)), (2, build(&[set("k", "1")]), None)];
        let incoming = batches.map(|(number, builder, sequence)| IncomingBatch {
            topic: TopicRef::Id(topic(number)),
            partition: 0,
            batch: builder.finish(Codec::None, sequence),
        });
        let receipt = a.writer.stream().append(incoming.into(), a.writer.budget().take(0).await).await;
        receipt.outcomes(std::future::pending::<()>()).await.remove(0).unwrap().base_offset
    };
    send(SECRET).await;
    a.compact().await;
    assert_eq!(send(SECRET).await, Offset(0));
    a.erase_at("ada", [0]).await;
    a.rewrite_erased().await;
    assert_eq!(send("again").await, Offset(0));
    assert_eq!(cluster.replay().await, "");
}

#[tokio::test(start_paused = true)]
async fn an_erasure_waits_for_no_table_and_no_setting_and_reaches_a_deleted_topic() {
    let (cluster, a) = Cluster::with_topic(SHARED, &[COMPACT, ("min.compaction.lag.ms", "999999999")]).await;
    a.create_table(1).await;
    a.write(&[set("bob", "1"), set("ada", SECRET), tombstone("ada")]).await;
    a.erase_at("ada", [1, 2]).await;
    a.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false })).await;
    assert_eq!(a.compact_thoroughly().await.erased_records, 2);
    assert_eq!((a.checked_stage().await, a.partition(1, 0).await.record_count()), (Collected, 1));
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn records_of_an_open_transaction_go_once_it_has_ended_and_its_abort_counts_the_rest() {
    for commits in [true, false] {
        let (cluster, a) = Cluster::with_topic(SHARED, &[]).await;
        let mut producer = Producer::start(&a, "p").await;
        a.write(&[set("ada", SECRET), set("eve", "0")]).await;
        producer.send(&a, 1, &[set("ada", SECRET), set("bob", "1")]).await;
        a.erase_at("ada", [0, 2]).await;
        let waiting = a.compact_thoroughly().await;
        assert_eq!((waiting.erased_records, a.checked_stage().await), (1, Hidden));
        assert!(matches!(&waiting.problems[..], [problem] if problem.contains("open transaction")), "{waiting:?}");
        let puts = a.requests(RequestKind::Put);
        assert_eq!(a.compactor(GRACE).pass(BACKGROUND).await.unwrap().problems, [""; 0]);
        assert_eq!(a.requests(RequestKind::Put), puts, "a waiting compactor writes");

        producer.end(&a, commits).await;
        assert_eq!((a.compact_thoroughly().await.problems, a.checked_stage().await), (vec![], Collected));
        let (found, partition) = (committed(&a, 1, 0, 1).await, a.partition(1, 0).await);
        assert_eq!(as_text(&found), if commits { "eve=0 bob=1" } else { "eve=0" });
        assert_eq!(partition.record_count(), found.len() as u64);
        cluster.assert_undamaged().await;
    }
}

/// Writes transactions and plain batches, and erases keys among compactors of every kind, some of which are killed.
async fn random_history(seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let finished_segment_bytes = *[0, 700].choose(&mut rng).unwrap();
    let (cluster, a) = Cluster::with_topic(SizeTargets { finished_segment_bytes, ..TINY }, &[]).await;
    let mut producers = [Producer::start(&a, "a").await, Producer::start(&a, "b").await];
    // These are all the records that have not been erased, each with whether it was aborted.
    let mut model = BTreeMap::<i64, (Row, bool)>::new();
    for step in 0..122 {
        let (chosen, choice) =
            if step < 120 { (rng.random_range(0..2), rng.random_range(0..100)) } else { (step - 120, 60) };
        let key = |rng: &mut StdRng| rng.random_range(0..12).to_string();
        match choice {
            0..60 => {
                let rows =
                    Vec::from_iter((0..rng.random_range(1..4)).map(|at| set(&key(&mut rng), &format!("{step}.{at}"))));
                let base = if choice < 15 { a.write(&rows).await } else { producers[chosen].send(&a, 1, &rows).await };
                model
                    .extend(rows.into_iter().zip(base..).map(|(row, offset)| (offset, (Row { offset, ..row }, false))));
            }
            60..75 if producers[chosen].has_sent() => {
                let commits = rng.random_bool(0.4);
                for offset in producers[chosen].end(&a, commits).await.into_values().flatten() {
                    model.entry(offset).and_modify(|(_, is_aborted)| *is_aborted = !commits);
                }
            }
            75..82 => {
                let key = key(&mut rng);
                let erased = model.extract_if(.., |_, (row, _)| row.key.as_ref() == Some(&key));
                a.erase_at(&key, Vec::from_iter(erased.map(|(offset, _)| offset))).await;
            }
            82..94 => _ = a.compact().await,
            94..97 => {
                let (killed, lifetime) = (cluster.start().await, Duration::from_millis(rng.random_range(0..400)));
                let _ = tokio::time::timeout(lifetime, killed.compact_thoroughly()).await;
                drop(killed);
                sleep(PAUSE).await;
            }
            97.. => _ = a.compact_thoroughly().await,
            _ => {}
        }
    }
    let summary = a.compact_thoroughly().await;
    assert_eq!((summary.problems, summary.unfinished_erasures), (vec![], 0));
    let expected = Vec::from_iter(model.values().filter(|(_, is_aborted)| !is_aborted).map(|(row, _)| row.clone()));
    let (b, partition) = (cluster.start().await, a.partition(1, 0).await);
    assert_eq!(committed(&b, 1, 0, rng.random_range(1..2000)).await, expected);
    assert_eq!(partition.record_count(), expected.len() as u64);
    let aborted = b.reader.aborted(&partition, Offset::ZERO..partition.end_offset()).await.unwrap();
    assert_eq!(aborted.all().iter().map(|abort| abort.records as usize).sum::<usize>(), model.len() - expected.len());
    assert_eq!(cluster.stored_values().await, model.into_values().filter_map(|(row, _)| row.value).collect());
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn after_random_erasures_the_bucket_has_exactly_the_other_records_and_counts_them_right() {
    for seed in seeds(0..6) {
        println!("seed {seed}");
        random_history(seed).await;
    }
}

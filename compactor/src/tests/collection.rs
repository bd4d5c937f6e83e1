//! Collection from a baseline: what it costs, and that it deletes exactly what a full scan would.

use rand::prelude::*;
use siltlog_metadata::{DeleteTopic, State};
use siltlog_store::RequestKind::{Delete, Get, Head, List, Put};
use siltlog_store::faulty::seeds;

use super::*;

/// Every segment is finished at once, and so goes into a page.
const PAGED: SizeTargets = SizeTargets { finished_segment_bytes: 0, ..TINY };
/// Repacking would rewrite each of these tests' segments once more.
const PLAIN: (&str, &str) = ("siltlog.repack", "false");

impl Cluster {
    /// Runs a compactor in a new process after each grace period, as cron would, until no cycle is under way.
    async fn finish_cycles(&self) {
        while self.start().await.compact().await.collect_at.is_some() {
            self.advance_clock(GRACE_MS);
        }
    }
}

impl Process {
    /// Gives partition 0 of each topic a record, and seals and pages them together.
    async fn add_segment(&self, topics: &[u128], value: &str) {
        let rows = [set("k", value)];
        self.send(&Vec::from_iter(topics.iter().map(|number| (*number, 0, &rows[..]))), Codec::None).await.unwrap();
        let compactor = self.compactor(GRACE);
        compactor.seal(PassMode::Due, MEMORY_BYTES).await.unwrap();
        compactor.page().await.unwrap();
    }

    async fn stored_objects(&self) -> BTreeSet<Object> {
        let listed = [self.list(keys::SEGMENTS).await, self.list(keys::PAGES).await].concat();
        listed.iter().filter_map(|key| Object::parse(key)).collect()
    }

    /// The segments and pages that a walk through the whole index finds.
    async fn referenced_objects(&self, state: &State) -> BTreeSet<Object> {
        let referenced = self.compactor(GRACE).referenced_objects(state).await;
        assert_eq!(referenced.errors, []);
        referenced.objects.into_iter().filter(|object| object.epoch().is_some()).collect()
    }

    async fn assert_holds_only_live_objects(&self) {
        assert_eq!(self.stored_objects().await, self.referenced_objects(&self.manifest.sync().await.unwrap()).await);
    }
}

/// The GETs, HEADs and LISTs with which two runs from cron collect the same garbage, after `segments` of history.
async fn cost_of_a_cycle(segments: usize) -> [u64; 3] {
    let size_targets = SizeTargets { finished_segment_bytes: 0, list_extents: 32, ..SizeTargets::default() };
    let (cluster, a) = Cluster::with_topic(size_targets, &[PLAIN]).await;
    for _ in 0..segments {
        a.add_segment(&[1], "old").await;
    }
    // After these cycles the history lies below the baseline's floor.
    for _ in 0..2 {
        a.add_segment(&[1], "old").await;
        cluster.finish_cycles().await;
    }
    for _ in 0..16 {
        a.add_segment(&[1], "new").await;
    }
    a.trim(1, 0, 40).await;
    let mut cost = [0; 3];
    for _ in 0..2 {
        let cron = cluster.start().await;
        let counts = || [Get, Head, List].map(|kind| cron.requests(kind));
        let before = counts();
        cron.compact().await;
        cost = std::array::from_fn(|kind| cost[kind] + counts()[kind] - before[kind]);
        cluster.advance_clock(GRACE_MS);
    }
    assert_eq!(a.list(keys::SEGMENTS).await.len(), segments + 2 + 16 - 40);
    cost
}

#[tokio::test(start_paused = true)]
async fn a_cycle_takes_as_many_requests_after_a_long_history_as_after_a_short_one() {
    let ([gets, heads, lists], long) = (cost_of_a_cycle(300).await, cost_of_a_cycle(2400).await);
    // A full scan of the longer history would read 65 more lists, and take two more requests for each listing.
    assert!(
        long[0] <= gets + 12 && long[1] <= heads + 8 && long[2] == lists,
        "{long:?} after {gets}, {heads}, {lists}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_segment_and_a_page_stay_while_a_partition_that_has_not_changed_refers_to_them() {
    let (cluster, a) = Cluster::with_topic(PAGED, &[PLAIN]).await;
    a.create(2, 1, &[PLAIN]).await;
    for round in 0..24 {
        // The first topic has so little of each segment that losing it is no reason for a rewrite.
        a.send(&[(2, 0, &[set("k", &incompressible(round, 300))])], Codec::None).await.unwrap();
        a.add_segment(&[1], "small").await;
    }
    cluster.finish_cycles().await;
    let segments = a.list(keys::SEGMENTS).await;
    a.trim(1, 0, 24).await;
    cluster.finish_cycles().await;
    assert_eq!((a.list(keys::SEGMENTS).await, cluster.start().await.read(2, 0).await.len()), (segments, 24));
    a.assert_holds_only_live_objects().await;

    a.trim(2, 0, 24).await;
    cluster.finish_cycles().await;
    assert_eq!(a.stored_objects().await, [].into());
}

#[tokio::test(start_paused = true)]
async fn a_segment_below_a_page_is_rewritten_once_it_is_half_dead() {
    let (cluster, a) = Cluster::with_topic(PAGED, &[PLAIN]).await;
    a.create(2, 1, &[PLAIN]).await;
    for round in 0..12 {
        a.send(&[(2, 0, &[set("k", &incompressible(round, 300))])], Codec::None).await.unwrap();
        a.add_segment(&[1], "kept").await;
    }
    cluster.finish_cycles().await;
    a.run(Request::DeleteTopic(DeleteTopic { topic: topic(2), purge: true })).await;
    cluster.finish_cycles().await;
    assert_eq!(cluster.stored_values().await, ["kept".to_owned()].into());
    assert_eq!(cluster.start().await.read(1, 0).await.len(), 12);
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_was_committed_after_its_epoch_had_ended_is_deleted_when_it_dies() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[PLAIN]).await;
    a.write(&[set("k", "late")]).await;
    let slow = cluster.start().await;
    slow.client.inject_once(Put, keys::SEGMENTS, Fault::Delay(PAUSE));
    during(slow.compactor(GRACE).seal(PassMode::Due, MEMORY_BYTES), a.run(Request::AdvanceEpoch(()))).await.unwrap();
    cluster.advance_clock(GRACE_MS);
    a.compact().await;
    assert_eq!(a.manifest.snapshot().baseline().unwrap().late_keys, a.list(keys::SEGMENTS).await);
    a.trim(1, 0, 1).await;
    cluster.finish_cycles().await;
    assert_eq!(a.stored_objects().await, [].into());
}

#[tokio::test(start_paused = true)]
async fn the_daily_full_scan_finds_what_was_uploaded_after_its_sweep_and_an_idle_store_needs_only_one() {
    let (cluster, a) = Cluster::with_topic(PAGED, &[PLAIN]).await;
    for _ in 0..3 {
        a.add_segment(&[1], "v").await;
        cluster.finish_cycles().await;
    }
    let [late, recent] = [Epoch::ZERO, a.manifest.sync().await.unwrap().epoch()].map(|at| keys::segment(at, 1.into()));
    for key in [&late, &recent] {
        a.client.store.upload(key, &["bytes".into()]).await.unwrap();
    }
    cluster.finish_cycles().await;
    let segments = a.list(keys::SEGMENTS).await;
    assert!(segments.contains(&late) && !segments.contains(&recent));

    cluster.advance_clock(DAY_MS);
    cluster.finish_cycles().await;
    a.assert_holds_only_live_objects().await;
    cluster.advance_clock(10 * DAY_MS);
    let cron = cluster.start().await;
    cron.client.inject(|_, key| key.starts_with(&format!("{}/", keys::PAGES)).then_some(Fault::Refuse));
    assert_eq!((cron.compact().await, cron.requests(Put)), (PassSummary::default(), 0));
}

#[tokio::test(start_paused = true)]
async fn a_segment_whose_table_of_contents_is_damaged_is_not_taken_for_dead() {
    let (cluster, a) = Cluster::with_topic(PAGED, &[PLAIN]).await;
    a.create(2, 1, &[PLAIN]).await;
    for round in 0..8 {
        a.send(&[(2, 0, &[set("k", &incompressible(round, 300))])], Codec::None).await.unwrap();
        a.add_segment(&[1], "small").await;
    }
    cluster.finish_cycles().await;
    for segment in a.client.store.list_objects(keys::SEGMENTS).await.unwrap() {
        a.flip_byte(&segment.key, segment.size_bytes as usize - 1).await;
    }
    a.trim(1, 0, 8).await;
    cluster.finish_cycles().await;
    assert_eq!(cluster.start().await.read(2, 0).await.len(), 8);
    a.assert_holds_only_live_objects().await;
}

/// Runs a compactor whose requests to change the bucket fail once it has made `changes` of them.
async fn compact_until_killed(cluster: &Cluster, mut changes: i32) {
    let killed = cluster.start().await;
    killed.client.inject(move |kind, _| {
        changes -= i32::from(kind == Put || kind == Delete);
        (changes < 0).then_some(Fault::Refuse)
    });
    drop(killed.compactor(GRACE).run_once().await);
}

#[tokio::test(start_paused = true)]
async fn collectors_that_race_and_crash_delete_all_that_is_dead_and_nothing_else() {
    for seed in seeds(0..12) {
        println!("seed {seed}");
        let (cluster, a) = Cluster::with_topic(PAGED, &[]).await;
        a.create(2, 1, &[PLAIN]).await;
        a.create(3, 1, &[COMPACT]).await;
        let mut rng = StdRng::seed_from_u64(seed);
        // The run lasts less than a day, so no scheduled full scan makes up for what a cycle has missed.
        for step in 0..60 {
            let number = rng.random_range(1..=3);
            match rng.random_range(0..10) {
                0..3 => {
                    for _ in 0..rng.random_range(1..6) {
                        let topics = Vec::from_iter((1..=3).filter(|other| *other == number || rng.random()));
                        a.add_segment(&topics, &incompressible(step, rng.random_range(1..200))).await;
                    }
                }
                3 | 4 => {
                    let partition = a.partition(number.min(2), 0).await;
                    let offset = partition.start_offset().0 + rng.random_range(0..8);
                    a.trim(number.min(2), 0, offset.min(partition.end_offset().0)).await;
                }
                5 => compact_until_killed(&cluster, rng.random_range(0..16)).await,
                6 => {
                    let (first, second) = (cluster.start().await, cluster.start().await);
                    let lag = Duration::from_millis(rng.random_range(0..300));
                    tokio::join!(first.compact(), async { (sleep(lag).await, second.compact().await) });
                }
                _ => assert_eq!(cluster.start().await.compact().await.problems, [""; 0]),
            }
            cluster.advance_clock(rng.random_range(0..GRACE_MS));
            let referenced = a.referenced_objects(&a.manifest.sync().await.unwrap()).await;
            assert!(referenced.is_subset(&a.stored_objects().await), "a live object is gone after step {step}");
        }
        cluster.finish_cycles().await;
        a.assert_holds_only_live_objects().await;
        cluster.assert_undamaged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_of_the_baseline_is_not_rebuilt_from_an_orphan_that_a_cycle_could_delete() {
    let (cluster, a) = Cluster::with_topic(PAGED, &[PLAIN]).await;
    for value in ["first", "second"] {
        a.add_segment(&[1], value).await;
    }
    cluster.finish_cycles().await;
    let (store, state) = (&a.client.store, a.manifest.sync().await.unwrap());
    let copy = store.get(&a.list(keys::SEGMENTS).await[0]).await.unwrap().unwrap();
    let orphan = Object::Segment { epoch: state.epoch(), id: 7.into() };
    store.upload(&orphan.key(), &[copy]).await.unwrap();
    store.delete(&a.list(keys::PAGES).await).await.unwrap();

    let compactor = cluster.start().await.compactor(GRACE);
    let report = compactor.verify(VerifyDepth::Deep).await.unwrap();
    assert!(report.damage.len() == 1 && compactor.repair(report).await.unwrap().damage.is_empty());
    assert!(!a.referenced_objects(&a.manifest.sync().await.unwrap()).await.contains(&orphan));
    assert_eq!(cluster.replay().await, "k=first k=second");
}

#[tokio::test(start_paused = true)]
async fn two_compactors_that_page_the_same_extents_leave_lists_that_can_be_read() {
    let (cluster, a) = Cluster::with_topic(PAGED, &[PLAIN]).await;
    let slow = a.compactor(GRACE);
    for value in ["1", "2"] {
        a.write(&[set("k", value)]).await;
        slow.seal(PassMode::Due, MEMORY_BYTES).await.unwrap();
    }
    let (old, mut swap) = (Vec::from_iter(a.partition(1, 0).await.extents()), crate::swap::Swap::new(&slow));
    let new = vec![swap.pages.list(&mut old.clone(), 2).await.unwrap()];
    swap.add(crate::segment_writer::ExtentEdit { partition_id: (topic(1), 0), old, new });
    a.add_segment(&[1], "3").await;
    swap.commit().await.unwrap();
    assert_eq!(cluster.replay().await, "k=1 k=2 k=3");
}

#[tokio::test(start_paused = true)]
async fn a_backup_holds_collection_back_unless_the_store_is_full() {
    let (_cluster, process) = Cluster::with_topic(TINY, &[]).await;
    process.write(&[set("a", "1")]).await;
    process.compact_thoroughly().await;
    let pin = siltlog_metadata::backups::PinBackup { url: "/backup".into(), run: 1, lifetime_ms: 300_000 };
    process.run(Request::PinBackup(pin)).await;
    process.trim(1, 0, 1).await;
    assert!(process.compact_thoroughly().await.waits_for_backup);
    assert_eq!(process.list(keys::SEGMENTS).await.len(), 1);

    let compactor = process.compactor(GRACE);
    compactor.hints.lock().is_full = true;
    compactor.collect(true).await.unwrap();
    assert_eq!(process.list(keys::SEGMENTS).await, [""; 0]);
}

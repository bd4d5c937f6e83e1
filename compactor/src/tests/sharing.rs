//! Several compactors on one store: their shares, what happens when one dies, and what they cost when there is little
//! to do.

use std::pin::Pin;

use futures_util::future::join_all;
use siltlog_manifest::chain::StoredCommit;
use siltlog_metadata::{Commit, Fact, FormatLevel, Slot, StoredFact};
use tokio::time::Instant;

use super::*;
use crate::claims::CLAIM_TIMEOUT;

const PARTITIONS: u32 = 24;
const INTERVAL: Duration = Duration::from_secs(60);
/// A window takes two of [`Cluster::fill`]'s commits, and its segment is finished at once.
const SMALL: SizeTargets = SizeTargets {
    segment_bytes: 100_000,
    finished_segment_bytes: 0,
    exclusive_bytes: 10_000,
    small_segment_bytes: 1000,
    block_bytes: 8000,
    merge_count: 8,
    min_extents_to_page: 8,
    list_extents: 128,
    max_keys: usize::MAX,
};

impl Cluster {
    /// Creates topic 1, and makes `commits` commits with a batch for each partition. Every key is written twice.
    async fn fill(&self, config: &[(&str, &str)], commits: usize) -> Process {
        let process = self.start().await;
        process.create(1, PARTITIONS, config).await;
        for commit in 0..commits {
            let key = |index| format!("{}-{index}", commit % commits.div_ceil(2));
            let value = format!(r#"{{"commit":{commit},"text":"{}"}}"#, "a flight ".repeat(8));
            let rows = Vec::from_iter((0..10).map(|index| set(&key(index), &value)));
            let batches = Vec::from_iter((0..PARTITIONS).map(|partition| (1, partition, &rows[..])));
            process.send(&batches, Codec::None).await.unwrap();
            self.advance_clock(10);
        }
        process
    }

    /// Starts a process whose uploads of segments take `upload`. Its reads of segments and its commits take time too.
    async fn start_slow(&self, upload: Duration) -> Process {
        let process = self.start().await;
        process.client.inject(move |kind, key| match (kind, key.starts_with("segments/")) {
            (RequestKind::Put, true) => Some(Fault::Delay(upload)),
            (RequestKind::Get, true) => Some(Fault::Delay(Duration::from_millis(500))),
            (RequestKind::Put, false) => Some(Fault::Delay(Duration::from_millis(50))),
            _ => None,
        });
        process
    }

    /// Moves the clock along with virtual time, for this long.
    async fn pass_time(&self, duration: Duration) {
        for _ in 0..duration.as_secs() {
            sleep(Duration::from_secs(1)).await;
            self.advance_clock(1000);
        }
    }

    /// Runs `count` commands at once, and returns their summaries and all their PUTs.
    async fn run_commands(&self, count: usize, gc_grace: Duration) -> (Vec<PassSummary>, u64) {
        let processes = join_all((0..count).map(|_| self.start_slow(Duration::from_secs(5)))).await;
        let commands = processes.iter().map(async |process| {
            let summary = process.compactor(gc_grace).run_once().await.unwrap();
            assert_eq!(process.manifest.snapshot().fresh_count(), 0, "a command has ended before the work was done");
            summary
        });
        (join_all(commands).await, processes.iter().map(|process| process.requests(RequestKind::Put)).sum())
    }
}

impl Process {
    async fn claim_count(&self) -> usize {
        let state = self.manifest.sync().await.unwrap();
        state.open_claims().chain(state.finished_claims()).count()
    }

    async fn all_rows(&self) -> Vec<Vec<Row>> {
        join_all((0..PARTITIONS).map(|partition| self.read(1, partition))).await
    }
}

/// Runs `pass` until it has claimed a job, and leaves it there.
async fn run_until_claimed(pass: Pin<&mut impl Future>, process: &Process) {
    let mut states = process.manifest.subscribe();
    tokio::select! {
        _ = pass => panic!("the pass has claimed nothing"),
        _ = states.wait_for(|state| state.open_claims().next().is_some()) => {}
    }
}

#[tokio::test(start_paused = true)]
async fn four_commands_share_sealing_repacking_and_key_compaction_and_repeat_nothing() {
    type Figure = fn(&PassSummary) -> u64;
    let cases: [(&[_], [Figure; 2]); 2] = [
        (&[], [|summary| summary.sealed_bytes, |summary| summary.repacked_bytes]),
        (&[COMPACT], [|summary| summary.sealed_bytes, |summary| summary.compacted_records]),
    ];
    for (config, figures) in cases {
        let (alone, shared) = (Cluster::new(SMALL), Cluster::new(SMALL));
        let (expected, actual) = (alone.fill(config, 64).await, shared.fill(config, 64).await);

        let (one, one_puts) = alone.run_commands(1, GRACE).await;
        let (four, four_puts) = shared.run_commands(4, GRACE).await;

        for figure in figures {
            let shares = Vec::from_iter(four.iter().map(figure));
            assert_eq!(shares.iter().sum::<u64>(), figure(&one[0]));
            assert!(shares.iter().all(|share| share * 100 <= figure(&one[0]) * 35 && *share > 0), "{shares:?}");
        }
        assert!(four_puts * 2 < one_puts * 3, "four made {four_puts} PUTs, and one {one_puts}");
        assert_eq!(actual.all_rows().await, expected.all_rows().await);
        shared.assert_undamaged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn swaps_of_segments_under_one_page_do_not_waste_each_others_output() {
    let cluster = Cluster::new(SMALL);
    let writer = cluster.fill(&[("siltlog.repack", "false")], 24).await;
    let (segment_count, before) = (12, writer.all_rows().await);
    assert_eq!(writer.compact().await.paged_extents, segment_count * u64::from(PARTITIONS));
    writer.configure(1, "siltlog.repack", "true").await;

    let (summaries, _) = cluster.run_commands(4, GRACE).await;

    assert_eq!(summaries.iter().map(|summary| summary.repacked_segments).sum::<u64>(), segment_count);
    assert!(summaries.iter().all(|summary| summary.repacked_segments > 0));
    assert_eq!(writer.all_rows().await, before);
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn a_collector_with_no_grace_period_does_not_undo_anothers_upload() {
    let cluster = Cluster::new(SMALL);
    let (writer, slow) = (cluster.fill(&[], 2).await, cluster.start_slow(Duration::from_secs(8)).await);
    let sealer = slow.compactor(GRACE);
    let mut sealing = std::pin::pin!(sealer.run_once());
    run_until_claimed(sealing.as_mut(), &slow).await;
    writer.trim(1, 0, 1).await;

    let collector = writer.compactor(Duration::ZERO);
    let (sealed, collected) = tokio::join!(sealing, collector.collect(true));

    collected.unwrap();
    assert!(writer.manifest.snapshot().floor() > Epoch::ZERO);
    let sealed = sealed.unwrap();
    assert_eq!((sealed.written_objects, sealed.repacked_segments), (2, 1), "an upload had to be repeated");
}

#[tokio::test(start_paused = true)]
async fn compactors_with_different_windows_seal_each_record_once() {
    let cluster = Cluster::new(SMALL);
    let writer = cluster.fill(&[("siltlog.repack", "false")], 64).await;
    let produced_bytes = writer.manifest.snapshot().topic(topic(1)).unwrap().produced_bytes();
    let mut processes = join_all([2, 3, 5].map(|seconds| cluster.start_slow(Duration::from_secs(seconds)))).await;
    for (process, segment_bytes) in processes.iter_mut().zip([30_000, 150_000, 350_000]) {
        process.size_targets.segment_bytes = segment_bytes;
    }
    let summaries = join_all(processes.iter().map(Process::compact)).await;
    assert!(summaries.iter().all(|summary| summary.sealed_bytes > 0));
    assert_eq!(summaries.iter().map(|summary| summary.sealed_bytes).sum::<u64>(), produced_bytes);
    assert!(summaries.iter().map(|summary| summary.written_objects).sum::<u64>() <= 2 * 64 + 3);
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn a_killed_compactors_job_is_taken_over_after_the_timeout_and_a_stopped_ones_at_once() {
    for is_killed in [true, false] {
        let cluster = Cluster::new(SMALL);
        let (survivor, victim) = (cluster.fill(&[], 2).await, cluster.start_slow(PAUSE).await);
        let compactor = victim.compactor(GRACE);
        let mut pass = Box::pin(compactor.run_once());
        run_until_claimed(pass.as_mut(), &victim).await;
        // A pass that is kept but never polled again says nothing, like a process that has been killed.
        let _silent = is_killed.then_some(pass);

        let started = Instant::now();
        assert!(survivor.compact().await.sealed_bytes > 0);

        let expected = if is_killed { CLAIM_TIMEOUT } else { Duration::ZERO };
        assert!((expected..expected + Duration::from_secs(3)).contains(&started.elapsed()), "{:?}", started.elapsed());
        assert_eq!(survivor.manifest.snapshot().open_claims().count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_job_is_not_taken_for_death() {
    let cluster = Cluster::new(SMALL);
    let (other, slow) = (cluster.fill(&[], 2).await, cluster.start().await);
    let compactor = slow.compactor(GRACE);
    let long_job = compactor.with_claims(async {
        let job = siltlog_metadata::claims::Job::sealing(0..i64::MAX);
        let _claim = compactor.claim_first(vec![job], Slot::default(), true).await?;
        cluster.pass_time(10 * CLAIM_TIMEOUT).await;
        assert!(slow.manifest.sync().await?.fresh_count() > 0, "the job has been taken over");
        Ok(())
    });
    during(long_job, async { assert!(other.compact().await.sealed_bytes > 0) }).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn four_nodes_seal_a_steady_stream_about_as_often_as_one_and_then_write_nothing() {
    let mut segment_counts = Vec::new();
    for count in [1, 4] {
        let cluster =
            Cluster::new(SizeTargets { finished_segment_bytes: 0, min_extents_to_page: 100, ..SizeTargets::default() });
        let writer = cluster.start().await;
        writer.create(1, 1, &[("siltlog.repack", "false")]).await;
        let nodes = join_all((0..count).map(|_| cluster.start())).await;
        let compactors = Vec::from_iter(nodes.iter().map(|node| node.compactor(GRACE)));
        let puts = || nodes.iter().map(|node| node.requests(RequestKind::Put)).sum::<u64>();
        let story = async {
            let rows = [set("k", &"v".repeat(400_000))];
            for _ in 0..72 {
                writer.write(&rows).await;
                cluster.pass_time(INTERVAL / 12).await;
            }
            segment_counts.push(writer.partition(1, 0).await.extents().filter(|extent| !extent.is_fresh()).count());
            assert_eq!(writer.claim_count().await, 0, "small jobs have cost commits of their own");
            cluster.pass_time(4 * GRACE).await;
            let before = puts();
            cluster.pass_time(7 * GRACE).await;
            assert_eq!((puts(), writer.manifest.snapshot().fresh_count()), (before, 0));
        };
        tokio::select! {
            _ = join_all(compactors.iter().map(|compactor| compactor.run_forever(INTERVAL))) => unreachable!(),
            () = story => {}
        }
    }
    assert!(segment_counts[1] <= segment_counts[0] + 1, "{segment_counts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_store_at_the_first_level_is_compacted_without_claims() {
    let cluster = Cluster::new(SMALL);
    let facts = vec![StoredFact { fact: Some(Fact::ClusterCreated(1.into())) }];
    let first = StoredCommit::encode(Commit { id: 1.into(), facts, ..Commit::default() }, FormatLevel::FIRST);
    cluster.client().store.upload(&keys::commit(Slot::default()), &[first.envelope]).await.unwrap();
    let writer = cluster.fill(&[], 8).await;
    let before = writer.all_rows().await;

    cluster.run_commands(2, GRACE).await;

    assert_eq!((writer.claim_count().await, writer.all_rows().await), (0, before));
}

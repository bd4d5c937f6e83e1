//! An erasure beside slow and dead processes, damage and repairs. It may take longer, but claims nothing untrue.

use siltlog_metadata::erasures::ErasureStage::{Collected, Hidden, Rewritten};

use super::erasure::{SECRET, SHARED};
use super::*;

/// Topics 1 and 2 share a fresh commit, in which the record at offset 0 of topic 1 is to be erased.
async fn shared_commit(size_targets: SizeTargets) -> (Cluster, Process) {
    let (cluster, a) = Cluster::with_topic(size_targets, &[]).await;
    a.create(2, 1, &[]).await;
    a.send(&[(1, 0, &[set("ada", SECRET), set("bob", "1")]), (2, 0, &[set("k", "2")])], Codec::None).await.unwrap();
    (cluster, a)
}

#[tokio::test(start_paused = true)]
async fn a_slow_copy_does_not_land_with_the_erased_records_as_dead_bytes() {
    let (cluster, a) = Cluster::with_topic(SHARED, &[]).await;
    a.create(2, 1, &[]).await;
    for (number, rows) in [(1, [set("ada", SECRET)]), (2, [set("k", "2")])] {
        a.send(&[(number, 0, &rows)], Codec::None).await.unwrap();
        a.compact().await;
    }
    let slow = cluster.start().await;
    let (compactor, state) = (slow.compactor(GRACE), slow.manifest.snapshot());
    let (inputs, _) = compactor.extents_in(&state, |_| true).await;
    slow.freeze_at(keys::SEGMENTS);
    let merging = compactor.rewrite(inputs, crate::segment_writer::SegmentOptions { merges: 1, is_final: false });
    let outcome = during(merging, async {
        a.erase_at("ada", [0]).await;
        a.rewrite_erased().await;
    })
    .await;
    assert_eq!(a.checked_stage().await, Rewritten);
    assert!(matches!(outcome, Err(CompactError::Conflict)));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_has_read_erased_records_uploads_nothing_once_the_erasure_is_collected() {
    let (cluster, a) = shared_commit(SHARED).await;
    let slow = cluster.start().await;
    let (compactor, state) = (slow.compactor(GRACE), slow.manifest.snapshot());
    let begun = compactor.begin_rewrite(compactor.extents_in(&state, |_| true).await.0, 1 << 20).await;
    a.erase_at("ada", [0]).await;
    a.compact_thoroughly().await;
    slow.manifest.sync().await.unwrap();
    let (puts, options) =
        (slow.requests(RequestKind::Put), crate::segment_writer::SegmentOptions { merges: 0, is_final: false });
    assert!(matches!(compactor.finish_rewrite(begun, options).await, Err(CompactError::Conflict)));
    assert_eq!((slow.requests(RequestKind::Put), a.checked_stage().await), (puts, Collected));
}

#[tokio::test(start_paused = true)]
async fn several_compactors_and_key_compaction_finish_one_erasure() {
    let (cluster, a) = Cluster::with_topic(TINY, &[]).await;
    for round in 0..30 {
        a.write(&[set("ada", SECRET), set(&format!("k{}", round % 9), &incompressible(round, 150))]).await;
        if round % 6 == 5 {
            a.compact().await;
        }
    }
    let expected = Vec::from_iter(a.read(1, 0).await.into_iter().skip(42).filter(|row| row.offset % 2 == 1));
    a.configure(1, "cleanup.policy", "compact").await;
    let early = cluster.start().await;
    early.freeze_at(keys::SEGMENTS);
    during(Box::pin(early.compact()), async {
        a.erase_at("ada", (0..60).step_by(2)).await;
        let (b, c) = (cluster.start().await, cluster.start().await);
        tokio::join!(Box::pin(b.compact_thoroughly()), Box::pin(c.compact_thoroughly()));
    })
    .await;
    assert_eq!((a.checked_stage().await, a.read(1, 0).await), (Collected, expected));
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn orphans_go_too_and_a_running_node_makes_up_for_a_collector_that_died() {
    let (cluster, a) = shared_commit(SHARED).await;
    let node = a.compactor(GRACE);
    for _ in 0..2 {
        a.compact_thoroughly().await;
        a.write(&[set("eve", "3")]).await;
    }
    // This upload arrives long after its epoch was swept, so only a full listing has it.
    let orphan = Object::Segment { epoch: Epoch::ZERO, id: 1.into() }.key();
    a.erase_at("ada", [0]).await;
    node.pass(BACKGROUND).await.unwrap();
    a.client.store.upload(&orphan, &[SECRET.into()]).await.unwrap();
    cluster.advance_clock(GRACE_MS);
    let dying = cluster.start().await;
    dying.client.inject(|kind, _| (kind == RequestKind::Delete).then_some(Fault::Refuse));
    assert!(dying.compactor(GRACE).run_once().await.is_err());
    assert_eq!(a.checked_stage().await, Rewritten);
    node.pass(BACKGROUND).await.unwrap();
    assert_eq!(a.checked_stage().await, Collected);
}

#[tokio::test(start_paused = true)]
async fn damage_is_reported_and_the_erasure_waits_for_its_repair() {
    for case in ["fresh", "block beside it"] {
        let (cluster, a) = Cluster::with_topic(SHARED, &[]).await;
        a.create(2, 1, &[]).await;
        let (ours, theirs) =
            ([set("ada", SECRET), set("bob", &incompressible(2, 300))], [set("k", &incompressible(1, 300))]);
        a.send(&[(1, 0, &ours), (2, 0, &theirs)], Codec::None).await.unwrap();
        if case != "fresh" {
            a.compact().await;
        }
        let (key, range) = keys::block(&a.partition(2, 0).await.extents().next().unwrap().block);
        a.flip_byte(&key, range.end as usize - 1).await;
        a.erase_at("ada", [0]).await;
        let summary = a.compact_thoroughly().await;
        assert!(summary.problems.iter().any(|problem| problem.contains("erasure")), "{case}: {summary:?}");
        assert_eq!(a.checked_stage().await, Hidden);
        let puts = a.requests(RequestKind::Put);
        a.compact().await;
        assert_eq!(a.requests(RequestKind::Put), puts, "{case}: a waiting compactor writes");

        let compactor = a.compactor(GRACE);
        compactor.drop_lost(&compactor.verify(VerifyDepth::Deep).await.unwrap()).await.unwrap();
        assert_eq!((a.compact_thoroughly().await.problems, a.checked_stage().await), (vec![], Collected));
        cluster.assert_undamaged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_page_holds_up_collection_and_its_salvage_brings_nothing_back_for_good() {
    let (cluster, a) = Cluster::with_topic(SHARED, &[]).await;
    for rows in [[set("bob", "1")], [set("ada", SECRET)], [set("eve", "3")]] {
        a.write(&rows).await;
        a.compact_thoroughly().await;
    }
    a.erase_at("ada", [1]).await;
    a.rewrite_erased().await;
    a.compactor(GRACE).page().await.unwrap();
    let page = a.partition(1, 0).await.extents().find(|extent| extent.is_page()).unwrap();
    let (key, range) = keys::block(&page.block);
    a.flip_byte(&key, range.start as usize).await;
    let b = cluster.start().await;
    assert!(b.compact_thoroughly().await.problems.iter().any(|problem| problem.contains("erasure")));
    assert_eq!(b.checked_stage().await, Rewritten);

    let compactor = b.compactor(GRACE);
    let report = compactor.repair(compactor.verify(VerifyDepth::Deep).await.unwrap()).await.unwrap();
    compactor.drop_lost(&report).await.unwrap();
    assert_eq!((b.checked_stage().await, b.partition(1, 0).await.totals().records), (Hidden, 3));
    b.compact_thoroughly().await;
    assert_eq!((b.checked_stage().await, cluster.replay().await), (Collected, "bob=1 eve=3".into()));
}

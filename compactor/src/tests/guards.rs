//! Each way in which a compactor could lose or bring back a record, and the guard against it.

use siltlog_store::RequestKind::{Delete, Get, Put};

use siltlog_metadata::{DeleteTopic, RestoreTopic};

use super::*;

const LARGE: usize = 900_000;

async fn raise_floor(process: &Process) {
    process.run(Request::AdvanceEpoch(())).await;
    process.run(Request::RaiseFloor(process.manifest.snapshot().epoch().0)).await;
}

#[tokio::test(start_paused = true)]
async fn a_swap_whose_inputs_were_compacted_meanwhile_brings_nothing_back() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.write(&[set("k", "secret"), set("other", "1")]).await;
    let (slow, b) = (cluster.start().await, cluster.start().await);
    slow.freeze_at(keys::COMMITS);
    during(slow.compact(), async {
        a.write(&[tombstone("k")]).await;
        a.configure(1, "delete.retention.ms", "0").await;
        a.configure(1, "cleanup.policy", "compact").await;
        b.compact().await;
        assert_eq!(cluster.replay().await, "other=1");
    })
    .await;
    assert_eq!(cluster.replay().await, "other=1");
}

#[tokio::test(start_paused = true)]
async fn output_that_was_swept_as_an_orphan_is_never_committed() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.write(&[set("k", "1")]).await;
    let slow = cluster.start().await;
    // The segment is uploaded, and the process stops before its commit has been made.
    slow.freeze_at("probe");
    during(slow.compact(), async {
        assert_eq!(a.list(keys::SEGMENTS).await.len(), 1);
        raise_floor(&a).await;
        a.compactor(GRACE).collect(true).await.unwrap();
        assert_eq!(a.list(keys::SEGMENTS).await, [""; 0]);
    })
    .await;
    assert_eq!(cluster.replay().await, "k=1");
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn an_upload_above_the_floor_is_no_orphan_however_long_it_waits() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    let (b, rows) = (cluster.start().await, [set("k", &incompressible(1, LARGE))]);
    a.freeze_at(keys::COMMITS);
    let sent = during(a.send(&[(1, 0, &rows[..]); 3], Codec::None), async {
        assert_eq!(b.list(keys::SEGMENTS).await.len(), 1);
        b.compact().await;
    })
    .await;
    assert_eq!(sent.unwrap(), [0, 1, 2]);
    assert_eq!(cluster.start().await.read(1, 0).await.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_lands_just_before_the_floor_rises_is_kept() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    let (b, rows) = (cluster.start().await, [set("k", &incompressible(1, LARGE))]);
    a.client.inject_once(Put, keys::SEGMENTS, Fault::Delay(PAUSE / 4));
    let sent = during(a.send(&[(1, 0, &rows[..]); 3], Codec::None), async {
        b.run(Request::AdvanceEpoch(())).await;
        b.manifest.finish_background_writes().await;
        cluster.advance_clock(GRACE_MS);
        b.freeze_at(keys::COMMITS);
        b.compactor(GRACE).collect(true).await.unwrap();
    })
    .await;
    assert_eq!(sent.unwrap(), [0, 1, 2]);
    assert_eq!(b.manifest.snapshot().floor(), Epoch(1));
    assert_eq!(cluster.start().await.read(1, 0).await.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_writer_paused_while_its_next_slot_is_used_and_collected_acknowledges_nothing_that_is_lost() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.write(&[set("first", "1")]).await;
    let (b, slot) = (cluster.start().await, keys::commit(a.manifest.snapshot().next_slot()));
    a.freeze_at(keys::COMMITS);
    let offset = during(a.write(&[set("paused", "3")]), async {
        b.write(&[set("second", "2")]).await;
        assert!(b.client.store.exists(&slot).await.unwrap());
        b.compact_thoroughly().await;
        assert!(!b.client.store.exists(&slot).await.unwrap());
    })
    .await;
    assert_eq!(offset, 2);
    assert!(b.client.store.exists(&slot).await.unwrap(), "the paused writer never won the freed slot");
    assert_eq!(cluster.replay().await, "first=1 second=2 paused=3");
    b.compact_thoroughly().await;
    assert!(!b.client.store.exists(&slot).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn markers_are_written_in_order_and_before_any_commit_is_deleted() {
    for failing in 0..4 {
        let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
        for _ in 0..3 {
            a.write(&[set("k", "1")]).await;
            a.run(Request::AdvanceEpoch(())).await;
        }
        a.run(Request::RaiseFloor(3)).await;
        let commits = a.list(keys::COMMITS).await;
        a.client.inject(move |kind, key| (kind == Put && key == keys::retired(failing)).then_some(Fault::Refuse));
        assert!(a.compactor(Duration::ZERO).run_once().await.is_err());
        assert_eq!(a.list(keys::RETIRED).await, Vec::from_iter((0..failing).map(keys::retired)));
        let left = a.list(keys::COMMITS).await;
        assert!(commits.iter().all(|key| left.contains(key)));
        a.client.heal();
        a.compact_thoroughly().await;
        // One commit has raised the floor, and one has recorded the sweep.
        assert_eq!(a.list(keys::COMMITS).await.len(), 2);
        assert_eq!(cluster.replay().await, "k=1 k=1 k=1");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_retired_behind_a_checkpoint_that_is_missing_or_does_not_read_back() {
    for is_missing in [false, true] {
        let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
        a.write(&[set("k", "1")]).await;
        a.compact().await;
        a.manifest.finish_background_writes().await;
        match is_missing {
            true => a.client.store.delete(&[keys::checkpoint(0)]).await.unwrap(),
            false => a.flip_byte(&keys::checkpoint(0), 40).await,
        }
        cluster.advance_clock(GRACE_MS);
        assert_eq!(a.compact().await.deleted_objects, 0);
        assert_eq!(a.list(keys::RETIRED).await, [""; 0]);

        // The next cycle has a checkpoint of its own.
        cluster.advance_clock(GRACE_MS);
        a.compact().await;
        assert_eq!(a.list(keys::CHECKPOINTS).await, [keys::checkpoint(1)]);
        assert_eq!(cluster.replay().await, "k=1");
    }
}

#[tokio::test(start_paused = true)]
async fn a_retired_commit_stays_while_an_extent_points_into_it() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.write(&[set("k", "1")]).await;
    raise_floor(&a).await;
    a.compactor(Duration::ZERO).collect(true).await.unwrap();
    assert_eq!((a.list(keys::RETIRED).await.len(), a.list(&keys::volume(0)).await.len()), (1, 1));
    assert_eq!(cluster.replay().await, "k=1");
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_can_be_restored_for_a_day_and_then_its_bytes_go() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.write(&[set("k", "1")]).await;
    a.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false })).await;
    cluster.advance_clock(DAY_MS - 1);
    a.compact_thoroughly().await;
    a.run(Request::RestoreTopic(RestoreTopic { topic: topic(1), name: "back".into() })).await;
    assert_eq!(cluster.replay().await, "k=1");

    a.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false })).await;
    cluster.advance_clock(DAY_MS);
    assert_eq!(a.compact_thoroughly().await.purged_topics, 1);
    assert_eq!(cluster.stored_values().await, [].into());
}

#[tokio::test(start_paused = true)]
async fn a_purge_spares_a_topic_that_was_restored_meanwhile() {
    for is_deleted_again in [false, true] {
        let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
        a.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false })).await;
        cluster.advance_clock(DAY_MS);
        let slow = cluster.start().await;
        slow.freeze_at(keys::COMMITS);
        during(slow.compact(), async {
            a.run(Request::RestoreTopic(RestoreTopic { topic: topic(1), name: "back".into() })).await;
            if is_deleted_again {
                a.run(Request::DeleteTopic(DeleteTopic { topic: topic(1), purge: false })).await;
            }
        })
        .await;
        assert!(a.manifest.sync().await.unwrap().any_topic(topic(1)).is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_setting_that_is_changed_in_time_saves_the_records() {
    for (name, removing, saving) in [("retention.ms", "1", "-1"), ("cleanup.policy", "compact", "delete")] {
        let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
        a.write(&[set("k", "1"), set("k", "2")]).await;
        a.compact_thoroughly().await;
        a.configure(1, name, removing).await;
        cluster.advance_clock(1000);
        let slow = cluster.start().await;
        slow.freeze_at(keys::COMMITS);
        during(slow.compact(), a.configure(1, name, saving)).await;
        assert_eq!(cluster.replay().await, "k=1 k=2", "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_whose_objects_are_replaced_and_deleted_under_it_finds_the_new_ones() {
    let (cluster, a) = Cluster::with_topic(SizeTargets { finished_segment_bytes: 0, ..TINY }, &[]).await;
    for round in 0..6 {
        a.write(&[set("same", &incompressible(round, 200)), set(&format!("k{round}"), "v")]).await;
        a.compact_thoroughly().await;
    }
    assert!(a.partition(1, 0).await.extents().next().unwrap().is_page());
    let stale = cluster.start().await;
    stale.client.inject(|_, key| key.starts_with(keys::COMMITS).then_some(Fault::Delay(PAUSE)));
    a.configure(1, "cleanup.policy", "compact").await;
    a.compact_thoroughly().await;
    assert_ne!(stale.manifest.snapshot(), a.manifest.snapshot());
    stale.client.heal();
    assert_eq!(as_text(&rows(&fetched_batches(&stale.fetch(1, 0, 0, 1).await.unwrap())[0])), "k0=v");
}

#[tokio::test(start_paused = true)]
async fn a_failed_read_ends_the_job_and_is_never_taken_for_an_empty_object() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    for value in ["1", "2", "3"] {
        a.write(&[set("k", value)]).await;
    }
    let second = keys::block(&a.partition(1, 0).await.extents().nth(1).unwrap().block).0;
    let failing = second.clone();
    a.client.inject(move |kind, key| (kind == Get && key == failing).then_some(Fault::Refuse));
    assert!(a.compactor(Duration::ZERO).run_once().await.unwrap_err().to_string().contains(&second));
    assert_eq!((a.manifest.snapshot().fresh_count(), a.list(keys::SEGMENTS).await.len()), (3, 0));
    assert_eq!(cluster.replay().await, "k=1 k=2 k=3");
}

#[tokio::test(start_paused = true)]
async fn no_segment_is_deleted_while_a_page_cannot_be_read() {
    let (cluster, a) = Cluster::with_topic(SizeTargets { finished_segment_bytes: 0, ..TINY }, &[]).await;
    for _ in 0..2 {
        a.write(&[set("k", "1")]).await;
        a.compact_thoroughly().await;
    }
    let page = a.list(keys::PAGES).await.pop().unwrap();
    a.flip_byte(&page, 10).await;
    a.write(&[set("k", "2")]).await;
    assert!(a.compact_thoroughly().await.problems[0].starts_with(&page));
    a.flip_byte(&page, 10).await;
    assert_eq!(cluster.replay().await, "k=1 k=1 k=2");
}

#[tokio::test(start_paused = true)]
async fn a_job_whose_inputs_are_trimmed_or_purged_under_it_still_lands_for_the_others() {
    for prefix in [keys::SEGMENTS, keys::COMMITS] {
        let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
        a.create(2, 1, &[]).await;
        for value in ["1", "2", "3"] {
            a.send(&[(1, 0, &[set("k", value), set("l", value)]), (2, 0, &[set("gone", "x")])], Codec::None)
                .await
                .unwrap();
        }
        let slow = cluster.start().await;
        // With a delayed segment, the compactor hears of the changes before it makes its swap. With a delayed commit,
        // only `decide` sees them.
        match prefix {
            keys::SEGMENTS => slow.client.inject_once(Put, prefix, Fault::Delay(PAUSE)),
            _ => slow.freeze_at(prefix),
        }
        let summary = during(slow.compact(), async {
            a.trim(1, 0, 3).await;
            a.run(Request::DeleteTopic(DeleteTopic { topic: topic(2), purge: true })).await;
        });
        let summary = summary.await;
        assert_eq!(
            (slow.manifest.snapshot().fresh_count(), summary.written_objects - summary.rewritten_segments),
            (0, 1)
        );
        assert_eq!(cluster.replay().await, "l=2 k=3 l=3");
    }
}

#[tokio::test(start_paused = true)]
async fn a_compactor_that_loses_to_another_drops_its_output() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.write(&[set("k", "1")]).await;
    let slow = cluster.start().await;
    slow.freeze_at(keys::COMMITS);
    during(slow.compact(), a.compact()).await;
    assert_eq!(a.list(keys::SEGMENTS).await.len(), 1);
    assert_eq!(cluster.replay().await, "k=1");
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_outlives_every_record_that_it_deletes_wherever_the_pass_stops() {
    let size_targets = SizeTargets { finished_segment_bytes: 0, segment_bytes: 1, max_keys: 1000, ..TINY };
    let first =
        Vec::from_iter((0..50).map(|key| set(&key.to_string(), &incompressible(key, 50))).chain([set("k", "1")]));
    for puts in 0.. {
        let (cluster, a) = Cluster::with_topic(size_targets, &[("delete.retention.ms", "0")]).await;
        // The first segment would barely change, which is no reason to leave it alone.
        for rows in [first.clone(), vec![set("k", "2")], vec![tombstone("k")]] {
            a.write(&rows).await;
            a.compact().await;
        }
        a.configure(1, "cleanup.policy", "compact").await;
        let (killed, mut left) = (cluster.start().await, puts);
        killed.client.inject(move |kind, _| {
            left -= i32::from(kind == Put);
            (left < 0).then_some(Fault::Refuse)
        });
        let is_done = killed.compactor(GRACE).run_once().await.is_ok();
        let rows: Vec<Row> = a.read(1, 0).await.into_iter().filter(|row| row.key.as_deref() == Some("k")).collect();
        assert!(rows.last().is_none_or(|last| last.value.is_none()), "after {puts} PUTs: {rows:?}");
        if is_done {
            assert!(rows.is_empty() && puts > 5);
            break;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_pass_stops_when_one_of_its_swaps_is_left_out() {
    let cluster =
        Cluster::new(SizeTargets { finished_segment_bytes: 0, segment_bytes: 1, min_extents_to_page: 100, ..TINY });
    let a = cluster.start().await;
    a.create(1, 2, &[("delete.retention.ms", "0")]).await;
    a.send(&[(1, 0, &[tombstone("x")])], Codec::None).await.unwrap();
    for rows in [[set("pad", "0"), set("k", "1"), set("l", "1")].as_slice(), &[tombstone("k")]] {
        a.send(&[(1, 1, rows)], Codec::None).await.unwrap();
        a.compact().await;
    }
    a.configure(1, "cleanup.policy", "compact,delete").await;
    // The first swap has the first partition's work too, so it lands even though the second partition is left out.
    let slow = cluster.start().await;
    slow.freeze_at(keys::COMMITS);
    during(slow.compact(), async {
        a.trim(1, 1, 1).await;
        a.compactor(GRACE).reclaim(PassMode::Thorough).await.unwrap();
    })
    .await;
    assert_eq!(as_text(&a.read(1, 1).await), "l=1");
}

#[tokio::test(start_paused = true)]
async fn a_collector_that_dies_before_its_deletes_is_finished_by_the_next() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[("retention.ms", "1")]).await;
    a.write(&[set("k", "1")]).await;
    cluster.advance_clock(2);
    a.client.inject(|kind, key| (kind == Delete && key.starts_with(keys::COMMITS)).then_some(Fault::Refuse));
    assert!(a.compactor(Duration::ZERO).run_once().await.is_err());
    assert!(cluster.start().await.compact().await.deleted_objects > 0);
    assert_eq!(cluster.stored_values().await, [].into());
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_is_not_timed_by_a_pass_that_stops_short_of_it_in_its_batch() {
    let (cluster, a) = Cluster::with_topic(SizeTargets { max_keys: 2, ..SizeTargets::default() }, &[COMPACT]).await;
    a.configure(1, "delete.retention.ms", "0").await;
    a.write(&[set("k", "1")]).await;
    a.compact().await;
    a.write(&[set("a", "1"), set("a", "2"), set("b", "1"), set("c", "1"), tombstone("k")]).await;
    a.compact().await;
    assert_eq!(cluster.replay().await, "a=2 b=1 c=1");
}

#[tokio::test(start_paused = true)]
async fn segments_are_not_taken_for_orphans_when_their_manifest_is_missing_or_from_an_old_backup() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    let (store, mut backup) = (cluster.client().store, Vec::new());
    for key in a.list("manifest").await {
        backup.push((store.get(&key).await.unwrap().unwrap(), key));
    }
    for value in ["1", "2"] {
        a.write(&[set("k", value)]).await;
        a.compact_thoroughly().await;
    }
    let segments = a.list(keys::SEGMENTS).await;
    store.delete(&a.list("manifest").await).await.unwrap();
    drop(a);
    let refusal = Manifest::open(store.clone(), ManifestOptions::new(Access::Create)).await.err().unwrap();
    assert!(refusal.to_string().starts_with("manifest/ is missing"));

    for (bytes, key) in backup {
        store.upload(&key, &[bytes]).await.unwrap();
    }
    let restored = cluster.start().await;
    assert!(restored.compact_thoroughly().await.problems[0].contains("newer than the manifest"));
    assert_eq!(restored.list(keys::SEGMENTS).await, segments);
}

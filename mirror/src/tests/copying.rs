//! What a copy has, and how it meets the compactor.

use siltlog_metadata::groups::{GroupOperation, OffsetAndMetadata, OffsetReset};
use siltlog_metadata::{DeleteTopic, RestoreTopic, Salvage, TopicIdPartition};
use siltlog_store::RequestKind;
use siltlog_store::faulty::Fault;

use super::*;
use Producer::{Plain, Transactional};

#[tokio::test(start_paused = true)]
async fn a_copy_has_the_sources_start_even_inside_a_batch() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0 b=1 c=2");
    world.write(Plain, "d=3");
    world.source.log("t", 0).trim(Offset(2));
    let report = world.copy().await;
    assert_eq!((world.read().await.as_str(), report.copied_records, report.lag()), ("2:c=2 3:d=3", 2, 0));
    assert_eq!(world.partition().await.gaps_until(), Offset::ZERO);
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn an_empty_partition_gets_the_sources_offsets() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0 b=1");
    world.source.log("t", 0).trim(Offset(2));
    world.copy().await;
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn an_abort_whose_marker_is_past_the_stable_offset_stays_hidden() {
    let world = World::with_topic(&[]).await;
    world.write(Transactional(1), "a=committed");
    world.write(Transactional(2), "b=aborted");
    world.write(Transactional(3), "c=open");
    world.end(1, true);
    world.end(2, false);
    world.copy().await;
    assert_eq!((world.read().await.as_str(), world.partition().await.stable_offset()), ("0:a=committed", Offset(1)));
    world.end(3, true);
    world.copy().await;
    assert_eq!((world.read().await.as_str(), world.partition().await.record_count()), ("0:a=committed 2:c=open", 2));
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn an_abort_whose_marker_the_source_has_cleaned_takes_no_later_transaction_with_it() {
    let world = World::with_topic(&[COMPACT]).await;
    world.write(Transactional(1), "a=aborted");
    world.write(Transactional(2), "b=1");
    world.end(1, false);
    world.copy().await;
    world.end(2, true);
    world.write(Transactional(1), "c=2");
    world.end(1, true);
    (0..3).for_each(|_| world.source.log("t", 0).clean(false));
    world.copy().await;
    assert_eq!(world.read().await, "1:b=1 4:c=2");
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_with_the_sources_retention_keeps_what_the_source_has_not_compacted() {
    let world = World::with_topic(&[COMPACT, ("delete.retention.ms", "0")]).await;
    world.write(Plain, "a=0 a=1 a");
    world.copy().await;
    world.compact(Duration::ZERO).await;
    assert_eq!(world.read().await, "0:a=0 1:a=1 2:a");
}

#[tokio::test(start_paused = true)]
async fn the_sources_delete_horizon_brings_no_key_back() {
    let world = World::with_topic(&[COMPACT, ("min.cleanable.dirty.ratio", "1")]).await;
    world.write(Plain, "a=0 b=1");
    world.run(with_config("retention.ms", "-1")).await;
    world.write(Plain, "a");
    world.source.log("t", 0).clean(false);
    world.copy().await;
    world.compact(GRACE).await;
    assert_eq!(world.read().await, "0:a=0 1:b=1 2:a");
    world.compact(Duration::ZERO).await;
    assert_eq!(world.read().await, "1:b=1 2:a");
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_may_have_missed_a_tombstone_says_so_for_good() {
    let world = World::with_topic(&[COMPACT, ("delete.retention.ms", "60000")]).await;
    world.write(Plain, "a=0 b=1 b=2");
    world.source.log("t", 0).clean(false);
    assert_eq!(world.copy().await.topics["t"].warnings, [""; 0]);
    world.write(Plain, "a");
    world.source.log("t", 0).clean(true);
    sleep(Duration::from_secs(61)).await;
    for _ in 0..2 {
        assert!(world.copy().await.topics["t"].warnings[0].contains("keys that the source has deleted"));
    }
    assert_eq!(world.partition().await.end_offset(), Offset(4));
}

#[tokio::test(start_paused = true)]
async fn the_index_has_each_records_time_and_a_large_run_spans_blocks() {
    let world = World::with_topic(&[]).await;
    let large = |timestamp_ms| ModelRecord { value: Some("v".repeat(400_000)), timestamp_ms, ..record("k") };
    for _ in 0..6 {
        world.source.log("t", 0).append(Plain, vec![large(START_MS), large(5)]);
    }
    world.copy().await;
    let extents = Vec::from_iter(world.partition().await.extents());
    assert!(
        matches!(&extents[..], [one] if (one.height, one.min_timestamp_ms, one.max_timestamp_ms) == (1, 5, START_MS))
    );
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn a_follower_finds_topics_and_partitions_and_then_writes_nothing() {
    let world = World::with_topic(&[]).await;
    let (client, topics) = (world.client(), TopicPatterns::new(&[], &["no.*".into()]).unwrap());
    let mirror =
        Mirror::new(open(&client).await, world.source.clone(), MirrorOptions { topics, ..following() }).unwrap();
    beside(&mirror, async {
        settle().await;
        ["new", "not", "__consumer_offsets"].into_iter().for_each(|name| world.source.lock().create(name, 2, &[]));
        world.source.lock().topic("t").partitions.push(Default::default());
        for name in ["new", "t"].repeat(20) {
            world.source.lock().step(name, START_MS);
        }
        world.source.lock().end_transactions(START_MS);
        settle().await;
        let puts = client.store.meter().usage(RequestKind::Put).requests;
        settle().await;
        assert_eq!(client.store.meter().usage(RequestKind::Put).requests, puts);
    })
    .await;
    assert_eq!(
        Vec::from_iter(world.state().await.topics().map(|it| (&*it.name, it.partition_count()))),
        [("new", 2), ("t", 2)]
    );
    world.source.lock().topics.retain(|name, _| ["new", "t"].contains(&&**name));
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn the_compactor_merges_and_pages_a_followers_small_segments() {
    let world = World::with_topic(&[]).await;
    beside(&world.mirror(following()).await, async {
        for round in 0..120 {
            (0..3).for_each(|_| _ = world.write(Plain, &format!("k={:x}", world.manifest.host().random())));
            sleep(Duration::from_secs(1)).await;
            if round % 30 == 29 {
                world.compact(GRACE).await;
            }
        }
        settle().await;
    })
    .await;
    let partition = world.partition().await;
    assert!(partition.extents().count() < 20 && partition.extents().any(|extent| extent.is_page()), "{partition:?}");
    world.assert_copied().await;
}

#[tokio::test(start_paused = true)]
async fn settings_follow_the_source_until_they_are_changed_here() {
    let settings = [("retention.ms", "1000000"), ("max.message.bytes", "5000"), ("vendor.tiering", "on")];
    let world = World::with_topic(&settings).await;
    let value = async |name| world.state().await.topic_named("t").unwrap().config.value(name).to_owned();
    let set = |name: &str, value: &str| _ = world.source.lock().topic("t").settings.insert(name.into(), value.into());
    assert!(world.copy().await.topics["t"].warnings[0].ends_with("not kept: vendor.tiering=on"));
    world.alter("retention.ms", "-1").await;
    set("max.message.bytes", "6000");
    // The setting stays this store's own even after the source has had the same value for a while.
    for retention_ms in ["2000000", "-1", "3000000"] {
        set("retention.ms", retention_ms);
        world.copy().await;
        assert_eq!([value("retention.ms").await, value("max.message.bytes").await], ["-1", "6000"]);
    }
    world.run(with_config("max.message.bytes", "7000")).await;
    assert_eq!(value("max.message.bytes").await, "7000");
    world.alter("max.message.bytes", "8000").await;
    world.run(with_config("max.message.bytes", "7000")).await;
    assert_eq!(value("max.message.bytes").await, "8000");
    let invalid = Mirror::new(world.manifest.clone(), world.source.clone(), with_config("retention.ms", "long"));
    assert!(matches!(invalid, Err(MirrorError::InvalidConfig(_))));
}

#[tokio::test(start_paused = true)]
async fn the_start_follows_the_source_but_for_a_hold_or_an_archive() {
    let world = World::with_topic(&[("retention.ms", "1000000")]).await;
    world.write(Plain, "a=0 b=1 c=2 d=3");
    world.source.lock().commit("slow", "t", 0, Offset(1));
    world.copy().await;
    assert_eq!(world.submit(GroupOperation::Hold(i64::MAX).of("slow")).await, None);
    world.source.log("t", 0).trim(Offset(2));
    world.copy().await;
    assert_eq!(world.partition().await.start_offset(), Offset(1));
    assert_eq!(world.submit(GroupOperation::Release(()).of("slow")).await, None);
    world.copy().await;
    assert_eq!(world.partition().await.start_offset(), Offset(2));
    world.source.log("t", 0).trim(Offset(4));
    world.run(with_config("retention.ms", "-1")).await;
    world.copy().await;
    assert_eq!(world.read().await, "2:c=2 3:d=3");
}

#[tokio::test(start_paused = true)]
async fn an_archive_is_told_of_the_sources_size_limit_and_is_not_compacted_when_the_source_is() {
    let world = World::with_topic(&[("retention.ms", "1000000"), ("retention.bytes", "5000")]).await;
    world.write(Plain, "a=0 a=1");
    let report = world.run(with_config("retention.ms", "-1")).await;
    assert!(report.topics["t"].warnings[0].contains("retention.bytes of 5000"), "{report:?}");
    world.source.lock().topic("t").settings.insert(COMPACT.0.into(), COMPACT.1.into());
    world.copy().await;
    world.compact(Duration::ZERO).await;
    assert_eq!(world.read().await, "0:a=0 1:a=1");
}

#[tokio::test(start_paused = true)]
async fn keeping_records_for_good_here_lasts_though_the_source_did_so_too_at_the_time() {
    let world = World::with_topic(&[("retention.ms", "-1")]).await;
    world.write(Plain, "a=0");
    world.copy().await;
    world.alter("retention.ms", "-1").await;
    world.source.lock().topic("t").settings.insert("retention.ms".into(), "1".into());
    world.source.log("t", 0).trim(Offset(1));
    world.copy().await;
    world.compact(GRACE).await;
    assert_eq!(world.read().await, "0:a=0");
}

#[tokio::test(start_paused = true)]
async fn a_groups_offset_stops_at_the_copys_end_and_yields_to_one_from_here() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0 b=1");
    world.write(Transactional(1), "c=2");
    ["ahead", "moved"].into_iter().for_each(|group| world.source.lock().commit(group, "t", 0, Offset(3)));
    assert_eq!(world.copy().await.groups, 2);
    let topic_partition = TopicIdPartition { topic: world.id().await, partition: 0 };
    let committed =
        async |group| world.state().await.group(group).unwrap().position(topic_partition).unwrap().committed.clone();
    let expected =
        OffsetAndMetadata { metadata: "of ahead".into(), ..OffsetAndMetadata::new(topic_partition, Offset(2)) };
    assert_eq!(committed("ahead").await, expected);
    let reset = OffsetReset { offsets: vec![OffsetAndMetadata::new(topic_partition, Offset(1))], evicts: false };
    assert_eq!(world.submit(GroupOperation::Reset(reset).of("moved")).await, None);
    world.end(1, true);
    world.copy().await;
    assert_eq!([committed("ahead").await.offset, committed("moved").await.offset], [3, 1]);
    let promotion = Promotion::check(&world.manifest, "t", &*world.source, true).await.unwrap();
    assert_eq!([promotion.groups, promotion.kept_groups], [["ahead"], ["moved"]]);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_copy_is_made_afresh_and_the_old_one_can_be_kept() {
    let world = World::with_topic(&[]).await;
    world.write(Plain, "a=0");
    beside(&world.mirror(following()).await, async {
        settle().await;
        let old = world.id().await;
        assert_eq!(world.submit(Request::DeleteTopic(DeleteTopic { topic: old, purge: false })).await, None);
        assert_eq!(world.submit(Request::RestoreTopic(RestoreTopic { topic: old, name: "old".into() })).await, None);
        settle().await;
        world.write(Plain, "b=1");
        settle().await;
        assert_eq!(world.read().await, "0:a=0 1:b=1");
        let state = world.state().await;
        assert!(state.is_mirrored(old) && state.any_partition(old, 0).unwrap().end_offset() == Offset(1));
        assert_eq!(world.submit(Request::DeleteTopic(DeleteTopic { topic: old, purge: true })).await, None);
        assert_eq!(world.state().await.mirror(old), None);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_was_collected_during_its_commit_is_written_again() {
    let world = World::with_topic(&[]).await;
    world.copy().await;
    world.write(Plain, "a=0");
    let client = world.client();
    let mirror = Mirror::new(open(&client).await, world.source.clone(), MirrorOptions::default()).unwrap();
    client.inject_once(RequestKind::Put, "segments", Fault::Delay(Duration::from_secs(8)));
    let (report, ()) = tokio::join!(mirror.run(), async {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(world.submit(Request::AdvanceEpoch(())).await, None);
        assert_eq!(world.submit(Request::raise_floor(world.state().await.epoch())).await, None);
    });
    assert_eq!(report.unwrap().copied_records, 1);
    let (state, extent) = (world.state().await, world.partition().await.extents().next().unwrap());
    assert!(extent.sealed().unwrap().epoch >= state.floor() && state.floor().0 > 0);
    assert_eq!(client.store.list("segments", "").await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_salvage_past_the_commit_with_an_aborts_marker_keeps_its_records_hidden() {
    let world = World::with_topic(&[]).await;
    world.write(Transactional(1), "a=aborted");
    world.write(Transactional(2), "b=lost");
    world.end(1, false);
    world.copy().await;
    let before = world.state().await;
    world.end(2, true);
    world.copy().await;
    let later_slot = world.state().await.next_slot();
    world.write(Plain, "c=later");
    world.copy().await;
    let chain = siltlog_manifest::chain::Chain::new(world.manifest.store().clone());
    let later = chain.read_commit(later_slot).await.unwrap().unwrap();
    let mut salvage = Salvage::new(State::clone(&before));
    salvage.skip([&later.commit].into_iter());
    salvage.apply(&later.commit, 0, later.format_level());
    let salvaged = salvage.finish(0, 1.into());
    let partition = salvaged.state.any_partition(world.id().await, 0).unwrap();
    let aborted = world.reader().aborted(partition, Offset(0)..Offset(5)).await.unwrap();
    assert_eq!((aborted.all().len(), partition.stable_offset(), partition.record_count()), (1, Offset(5), 1));
    assert_eq!((salvaged.gaps[0].1.clone(), salvaged.notes.len()), (Offset(2)..Offset(4), 0));
}

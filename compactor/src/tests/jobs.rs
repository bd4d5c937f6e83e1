//! What each job does, and what it leaves alone.

use siltlog_metadata::{DeleteTopic, StorageClass};
use siltlog_store::RequestKind::{Get, Head, List, Put};

use super::*;

const HOUR_MS: i64 = 3_600_000;

fn dated(timestamp_ms: i64, value: &str) -> Row {
    Row { timestamp_ms, ..set("k", value) }
}

#[tokio::test(start_paused = true)]
async fn sealing_keeps_every_byte_that_consumers_get_and_stores_far_fewer() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[("siltlog.repack", "false")]).await;
    let rows: Vec<Row> =
        (0..4000).map(|number| set(&format!("k{number}"), r#"{"carrier":"UA","origin":"EWR"}"#)).collect();
    for codec in [Codec::None; 20].into_iter().chain(Codec::ALL) {
        a.send(&[(1, 0, &rows)], codec).await.unwrap();
    }
    let bytes = |batches: Vec<PlacedBatch>| Vec::from_iter(batches.iter().map(|placed| placed.batch.bytes().clone()));
    let before = bytes(a.batches(1, 0).await);
    a.compact_thoroughly().await;
    let new_process = cluster.start().await;
    assert_eq!(bytes(new_process.batches(1, 0).await), before);
    let totals = a.partition(1, 0).await.totals();
    assert!(totals.stored_bytes * 4 < totals.batch_bytes, "{totals:?}");
}

#[tokio::test(start_paused = true)]
async fn sealed_history_is_written_in_parts_and_replayed_in_a_few_large_reads() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    let rows = [set("k", &incompressible(1, 900_000))];
    for _ in 0..40 {
        a.write(&rows).await;
    }
    Compactor::new(a.manifest.clone(), CompactorOptions::new(256 << 20, Duration::ZERO)).run_once().await.unwrap();
    assert_eq!(a.list(keys::SEGMENTS).await.len(), 1);

    let (b, gets) = (cluster.start().await, Arc::new(AtomicU64::new(0)));
    let counter = gets.clone();
    b.client.inject(move |kind, key| {
        counter.fetch_add(u64::from(kind == Get && key.starts_with(keys::SEGMENTS)), SeqCst);
        None
    });
    let (reader, mut ahead) = (Reader::new(b.manifest.clone(), 512 << 20, None), ReadAhead::default());
    for offset in 0..40 {
        let wanted =
            vec![FetchPartition { topic: TopicRef::Id(topic(1)), partition: 0, offset: Offset(offset), max_bytes: 1 }];
        let fetched = reader
            .fetch(
                &Fetch {
                    partitions: wanted,
                    max_bytes: 1,
                    min_bytes: 1,
                    isolation: Isolation::Committed,
                    compresses: true,
                },
                &mut ahead,
                sleep(PAUSE),
            )
            .await;
        assert_eq!(fetched.partitions[0].as_ref().unwrap().next_offset, Offset(offset + 1));
    }
    assert!(gets.load(SeqCst) <= 13, "{gets:?}");
}

#[tokio::test(start_paused = true)]
async fn thousands_of_trickling_topics_cost_the_puts_of_one() {
    let mut puts = Vec::new();
    for count in [1, 5000] {
        let cluster =
            Cluster::new(SizeTargets { finished_segment_bytes: 0, min_extents_to_page: 2, ..SizeTargets::default() });
        let a = cluster.start().await;
        futures_util::future::join_all((0..count).map(|number| a.create(number, 1, &[COMPACT][..number as usize % 2])))
            .await;
        let (b, rows) = (cluster.start().await, [set("k", "v")]);
        for _ in 0..2 {
            a.send(&Vec::from_iter((0..count).map(|number| (number, 0, &rows[..]))), Codec::None).await.unwrap();
            assert_eq!(b.compact_thoroughly().await.sealed_bytes > 0, b.manifest.snapshot().fresh_count() == 0);
        }
        assert_eq!(as_text(&a.read(count - 1, 0).await), if count == 1 { "k=v k=v" } else { "k=v" });
        puts.push(b.requests(Put));
    }
    // Compacted topics have a segment of their own, and their compaction takes a commit.
    assert!(puts[1] <= puts[0] + 8, "{puts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_outgrows_the_shared_segment_gets_its_own() {
    let (_, a) = Cluster::with_topic(TINY, &[]).await;
    for number in [2, 3] {
        a.create(number, 1, &[]).await;
    }
    let (large, small) = ([set("k", &incompressible(1, 2000))], [set("k", "v")]);
    a.send(&[(1, 0, &small), (2, 0, &large), (3, 0, &small)], Codec::None).await.unwrap();
    a.compact().await;
    let mut segments = Vec::new();
    for number in 1..=3 {
        segments.push(a.partition(number, 0).await.extents().next().unwrap().block.segment);
    }
    assert!(segments[0] == segments[2] && segments[0] != segments[1]);
}

#[tokio::test(start_paused = true)]
async fn segments_merge_in_tiers_and_no_record_is_written_more_than_four_times_its_size() {
    let size_targets = SizeTargets {
        segment_bytes: 4 << 20,
        finished_segment_bytes: 1 << 20,
        small_segment_bytes: 4 << 10,
        ..SizeTargets::default()
    };
    for is_compressible in [false, true] {
        let (cluster, a) = Cluster::with_topic(size_targets, &[]).await;
        for round in 0..300 {
            let value =
                if is_compressible { incompressible(round, 5000).repeat(8) } else { incompressible(round, 40_000) };
            a.send(&[(1, 0, &[set("k", &value)])], if is_compressible { Codec::None } else { Codec::Zstd })
                .await
                .unwrap();
            a.compact().await;
            cluster.advance_clock(1000);
        }
        let (written_bytes, partition) = (a.client.store.meter().usage(Put).bytes, a.partition(1, 0).await);
        assert!(written_bytes <= 4 * partition.produced_bytes(), "{written_bytes} for {}", partition.produced_bytes());
        a.compact_thoroughly().await;
        let count = a.list(keys::SEGMENTS).await.len();
        assert!(count <= if is_compressible { 16 } else { 40 }, "{count}");
        assert_eq!(a.read(1, 0).await.len(), 300);
    }
}

#[tokio::test(start_paused = true)]
async fn no_merge_spans_so_much_time_that_expired_bytes_would_linger() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[("retention.ms", "86400000")]).await;
    let compactor = a.compactor(GRACE);
    for step in 0..3 * 144 {
        a.write(&[dated(cluster.now_ms(), &step.to_string())]).await;
        cluster.advance_clock(GRACE_MS);
        compactor.pass(BACKGROUND).await.unwrap();
    }
    for _ in 0..2 {
        cluster.advance_clock(GRACE_MS);
        compactor.pass(BACKGROUND).await.unwrap();
    }
    // Expired bytes may stay for the retention, plus an eighth of it, plus the grace period.
    let oldest = cluster.stored_values().await.iter().map(|value| value.parse::<i64>().unwrap()).min().unwrap();
    assert!(3 * 144 - oldest <= 144 + 18 + 2, "{oldest}");
    assert!(a.list(keys::SEGMENTS).await.len() < 50);
}

#[tokio::test(start_paused = true)]
async fn a_storage_class_is_for_segments_that_will_not_be_merged_again() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[("siltlog.storage.class", "GLACIER_IR")]).await;
    let classes = async || {
        let partition = a.partition(1, 0).await;
        let mut classes = Vec::new();
        for extent in partition.extents() {
            let class = cluster.bucket.class_of(&keys::block(&extent.block).0).await.unwrap_or("STANDARD".into());
            assert_eq!(StorageClass::named(&class), Some(extent.sealed().unwrap().class));
            classes.push(class);
        }
        classes
    };
    for count in [12, 1, 1] {
        for seed in 0..count {
            a.write(&[set("k", &incompressible(seed, 900_000))]).await;
        }
        a.compact().await;
    }
    assert_eq!(classes().await, ["GLACIER_IR", "STANDARD", "STANDARD"]);
    cluster.advance_clock(DAY_MS);
    a.compact().await;
    assert_eq!(classes().await, ["GLACIER_IR"; 2]);
    a.configure(1, "siltlog.storage.class", "STANDARD_IA").await;
    a.compact().await;
    assert_eq!(classes().await, ["STANDARD_IA"]);
    assert_eq!(a.read(1, 0).await.len(), 14);
}

#[tokio::test(start_paused = true)]
async fn retention_goes_batch_by_batch_and_stops_at_the_first_that_is_young() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    for batch in [&[(-9, "a")][..], &[(-8, "b"), (-5, "c")], &[(-3, "d")], &[(-9, "e")], &[(-1, "f")]] {
        a.write(&Vec::from_iter(batch.iter().map(|(hours, value)| dated(START_MS + hours * HOUR_MS, value)))).await;
    }
    a.compact().await;
    for (hours, left) in [(9, "k=a k=b k=c k=d k=e k=f"), (6, "k=b k=c k=d k=e k=f"), (2, "k=f"), (0, "")] {
        a.configure(1, "retention.ms", &(hours * HOUR_MS).to_string()).await;
        a.compact().await;
        assert_eq!(cluster.replay().await, left);
    }
    assert_eq!(a.write(&[set("k", "next")]).await, 6);
}

#[tokio::test(start_paused = true)]
async fn a_record_with_no_timestamp_ages_from_when_it_was_written() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[("retention.ms", "3600000")]).await;
    a.write(&[dated(-1, "undated")]).await;
    for (step_ms, left) in [(HOUR_MS, "k=undated"), (1, "")] {
        cluster.advance_clock(step_ms);
        a.compact_thoroughly().await;
        assert_eq!(cluster.replay().await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn retention_by_size_keeps_at_least_that_much_as_kafka_does() {
    let (_, a) = Cluster::with_topic(TINY, &[]).await;
    for _ in 0..30 {
        a.write(&[set("k", &"x".repeat(100))]).await;
        a.compact().await;
    }
    let batch_bytes = a.partition(1, 0).await.produced_bytes() / 30;
    for (limit_bytes, count) in [(batch_bytes * 20 + 1, 21), (batch_bytes * 20, 20), (1, 1), (0, 0)] {
        a.configure(1, "retention.bytes", &limit_bytes.to_string()).await;
        a.compact().await;
        assert_eq!(a.read(1, 0).await.len(), count);
    }
}

#[tokio::test(start_paused = true)]
async fn compaction_waits_for_the_dirty_ratio_or_the_max_lag() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[COMPACT]).await;
    let pad = incompressible(1, 1000);
    a.write(&[set("k", "1"), set("pad", &pad)]).await;
    a.compact().await;
    a.write(&[set("k", "2")]).await;
    assert_eq!(a.compact().await.compacted_records, 0);
    a.write(&[set("pad", &pad), set("more", &pad)]).await;
    assert_eq!(a.compact().await.compacted_records, 2);

    a.configure(1, "max.compaction.lag.ms", "5000").await;
    a.write(&[set("k", "3")]).await;
    for (step_ms, removed) in [(5000, 0), (1, 1)] {
        cluster.advance_clock(step_ms);
        assert_eq!(a.compact().await.compacted_records, removed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_min_lag_gives_full_recent_history_over_a_compacted_past() {
    let (cluster, a) =
        Cluster::with_topic(SizeTargets::default(), &[COMPACT, ("min.compaction.lag.ms", "7200000")]).await;
    for hours in [-5, -4, -3, -1, 0] {
        a.write(&[dated(START_MS + hours * HOUR_MS, &hours.to_string())]).await;
    }
    for (step_ms, left) in [(0, "k=-3 k=-1 k=0"), (HOUR_MS, "k=-1 k=0"), (HOUR_MS, "k=0")] {
        cluster.advance_clock(step_ms);
        a.compact_thoroughly().await;
        assert_eq!(cluster.replay().await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_stays_for_its_time_from_the_pass_and_not_from_its_timestamp() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[COMPACT]).await;
    a.write(&[set("k", "1"), tombstone("k")]).await;
    for (step_ms, left) in [(10 * DAY_MS, "k"), (DAY_MS - 1, "k"), (1, "")] {
        cluster.advance_clock(step_ms);
        a.compact().await;
        assert_eq!(cluster.replay().await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_consumer_inside_a_gap_gets_the_next_record_or_reaches_the_end() {
    for codec in Codec::ALL {
        let (_, a) = Cluster::with_topic(TINY, &[COMPACT, ("delete.retention.ms", "0")]).await;
        for rows in [[set("a", "1"), set("b", "1"), set("c", "1")], [set("b", "2"), set("d", "2"), tombstone("c")]] {
            a.send(&[(1, 0, &rows)], codec).await.unwrap();
        }
        a.write(&[tombstone("b"), tombstone("e")]).await;
        a.compact_thoroughly().await;
        for offset in 0..5 {
            let batches = fetched_batches(&a.fetch(1, 0, offset, 1).await.unwrap());
            let found = (as_text(&rows(&batches[0])), batches[0].base_offset.0, batches[0].end_offset().0);
            let expected = if offset == 0 { ("a=1".into(), 0, 3) } else { ("d=2".into(), 3, 6) };
            assert_eq!((found, batches.len(), batches[0].batch.codec()), (expected, 1, Ok(codec)));
        }
        for offset in 5..8 {
            let fetched = a.fetch(1, 0, offset, 1).await.unwrap();
            assert_eq!((fetched.batches.len(), fetched.next_offset, fetched.ends_in_gap), (0, Offset(8), true));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_would_barely_change_is_left_alone_until_that_adds_up() {
    let size_targets = SizeTargets { finished_segment_bytes: 0, small_segment_bytes: 0, ..SizeTargets::default() };
    let (_, a) = Cluster::with_topic(size_targets, &[COMPACT, ("min.cleanable.dirty.ratio", "0")]).await;
    let update = |key: u64| set(&key.to_string(), &incompressible(key, 500));
    a.write(&Vec::from_iter((0..100).map(update))).await;
    a.compact().await;
    let mut removed = Vec::new();
    for round in 0..5 {
        a.write(&Vec::from_iter((round * 4..round * 4 + 4).map(update))).await;
        removed.push(a.compact().await.compacted_records);
    }
    assert_eq!(removed, [0, 0, 0, 16, 0]);
    assert_eq!(a.compact_thoroughly().await.compacted_records, 4);
}

#[tokio::test(start_paused = true)]
async fn keys_that_outgrow_the_memory_take_several_passes_to_the_same_result() {
    let (_, a) = Cluster::with_topic(SizeTargets { max_keys: 7, ..SizeTargets::default() }, &[COMPACT]).await;
    for round in ["1", "2", "3"] {
        a.write(&Vec::from_iter((0..50).map(|key| set(&key.to_string(), round)))).await;
    }
    assert!(a.compact().await.written_objects > 10);
    assert!(a.read(1, 0).await.iter().map(|row| row.offset).eq(100..150));
}

#[tokio::test(start_paused = true)]
async fn the_state_and_its_checkpoint_do_not_grow_with_history() {
    let (cluster, a) =
        Cluster::with_topic(SizeTargets { finished_segment_bytes: 0, list_extents: 16, ..SizeTargets::default() }, &[])
            .await;
    let compactor = a.compactor(GRACE);
    for round in 0..1000 {
        a.write(&[dated(START_MS + round, &round.to_string())]).await;
        compactor.seal(BACKGROUND, MEMORY_BYTES).await.unwrap();
        compactor.page().await.unwrap();
        assert!(a.manifest.snapshot().extent_count() <= 24);
    }
    assert_eq!(a.partition(1, 0).await.extents().next().unwrap().height, 3);
    let new_process = cluster.start().await;
    let before = new_process.requests(Get);
    assert_eq!(as_text(&rows(&fetched_batches(&new_process.fetch(1, 0, 123, 1).await.unwrap())[0])), "k=123");
    assert!(new_process.requests(Get) - before <= 3);

    a.trim(1, 0, 500).await;
    a.compact_thoroughly().await;
    assert_eq!((a.list(keys::SEGMENTS).await.len(), a.partition(1, 0).await.totals().records), (500, 500));
    assert!(new_process.read(1, 0).await.iter().map(|row| row.offset).eq(500..1000));
}

#[tokio::test(start_paused = true)]
async fn a_dead_object_stays_for_the_grace_however_old_it_is() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.write(&[set("k", "old")]).await;
    a.compact_thoroughly().await;
    let old = a.list(keys::SEGMENTS).await.pop().unwrap();
    a.write(&[set("k", "new")]).await;
    assert_eq!(a.compact().await.collect_at, Some(START_MS + GRACE_MS));
    cluster.advance_clock(GRACE_MS - 1);
    a.trim(1, 0, 1).await;
    for (step_ms, is_there) in [(0, true), (1, true), (GRACE_MS - 1, true), (1, false)] {
        cluster.advance_clock(step_ms);
        a.compact().await;
        assert_eq!(a.client.store.exists(&old).await.unwrap(), is_there);
    }
}

#[tokio::test(start_paused = true)]
async fn a_purged_topics_bytes_leave_a_shared_segment_within_a_day() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    a.create(2, 1, &[]).await;
    let kept = incompressible(1, 1000);
    a.send(&[(1, 0, &[set("k", &kept)]), (2, 0, &[set("k", "secret")])], Codec::None).await.unwrap();
    a.compact_thoroughly().await;
    a.run(Request::DeleteTopic(DeleteTopic { topic: topic(2), purge: true })).await;
    for (step_ms, count) in [(0, 2), (GRACE_MS, 2), (DAY_MS, 2), (GRACE_MS, 1)] {
        cluster.advance_clock(step_ms);
        a.compact().await;
        assert_eq!(cluster.stored_values().await.len(), count);
    }
    assert_eq!(cluster.stored_values().await, [kept].into());
}

#[tokio::test(start_paused = true)]
async fn an_orphan_is_collected_and_an_object_that_is_not_ours_is_left() {
    let (_, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    let foreign = [format!("{}/notes.txt", keys::SEGMENTS), "probe/notes.txt".into()];
    for key in foreign.iter().chain([&keys::segment(Epoch::ZERO, 1.into()), &keys::page(Epoch::ZERO, 1.into())]) {
        a.client.store.upload(key, &["bytes".into()]).await.unwrap();
    }
    a.compact_thoroughly().await;
    assert_eq!([a.list(keys::SEGMENTS).await, a.list("probe").await].concat(), foreign);
    assert_eq!((a.list(keys::PAGES).await.len(), a.compact_thoroughly().await), (0, PassSummary::default()));
}

#[tokio::test(start_paused = true)]
async fn an_idle_node_finishes_its_work_and_then_writes_nothing_and_reads_little() {
    let cluster = Cluster::new(SizeTargets::default());
    let a = cluster.start().await;
    let limits = [("retention.ms", "864000000"), ("retention.bytes", "150"), ("min.compaction.lag.ms", "86400000")];
    a.create(1, 100, &[&limits[..], &[("cleanup.policy", "compact,delete")]].concat()).await;
    for timestamp_ms in [START_MS - 2 * DAY_MS, START_MS - 2 * DAY_MS, START_MS] {
        let rows = [dated(0, "ancient"), dated(timestamp_ms, "v")];
        a.send(&Vec::from_iter((0..100).map(|index| (1, index, &rows[..]))), Codec::None).await.unwrap();
    }
    let compactor = a.compactor(GRACE);
    let minutes = async |count| {
        for _ in 0..count {
            sleep(Duration::from_secs(60)).await;
            cluster.advance_clock(60_000);
        }
        [a.requests(Put), a.requests(Get) + a.requests(Head), a.requests(List)]
    };
    let (before, after) = tokio::select! {
        () = compactor.run_forever(Duration::from_secs(60)) => unreachable!(),
        counts = async { (minutes(60).await, minutes(180).await) } => counts,
    };
    assert_eq!((a.manifest.snapshot().fresh_count(), a.list(keys::COMMITS).await.len()), (0, 2));
    assert_eq!(after[0], before[0]);
    assert!(after[1] - before[1] <= 2 * 180 * 60 + 100 && after[2] - before[2] <= 30, "{before:?} {after:?}");
}

#[tokio::test(start_paused = true)]
async fn past_the_budget_of_unsealed_extents_producers_wait_for_the_compactor() {
    let (cluster, mut a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    let options = WriterOptions { max_unsealed_extents: 2, ..WriterOptions::new(Duration::ZERO, MEMORY_BYTES) };
    a.writer = Writer::start(a.manifest.clone(), options);
    for _ in 0..2 {
        a.write(&[set("k", "1")]).await;
    }
    let refusal = a.send(&[(1, 0, &[set("k", "2")])], Codec::None).await.unwrap_err();
    assert!(matches!(&refusal, AppendError::NotStored(cause) if cause.contains("siltlog compact")));
    assert_eq!(during(a.write(&[set("k", "3")]), cluster.start().await.compact()).await, 2);
}

#[tokio::test(start_paused = true)]
async fn small_partitions_that_share_many_segments_are_merged_and_compacted_with_few_reads() {
    let cluster = Cluster::new(SizeTargets::default());
    let a = cluster.start().await;
    a.create(1, 200, &[]).await;
    let gets = async |process: &Process| {
        let before = process.requests(Get);
        let options =
            CompactorOptions { size_targets: cluster.size_targets, ..CompactorOptions::new(MIN_MEMORY_BYTES, GRACE) };
        (Compactor::new(process.manifest.clone(), options).run_once().await.unwrap(), process.requests(Get) - before)
    };
    // Each segment is one block, with a little of every partition.
    for round in 0..12 {
        let rows = [set("k", &incompressible(round, 4000))];
        a.send(&Vec::from_iter((0..200).map(|index| (1, index, &rows[..]))), Codec::None).await.unwrap();
        a.compactor(GRACE).seal(BACKGROUND, MEMORY_BYTES).await.unwrap();
    }
    a.configure(1, "cleanup.policy", "compact").await;
    let (summary, count) = gets(&a).await;
    assert!(summary.compacted_records == 11 * 200 && count < 60, "{count} GETs for {summary:?}");
}

//! Repacking makes history smaller and changes no record. It is done only where it is allowed and pays.

use siltlog_manifest::chain::StoredCommit;
use siltlog_metadata::{Commit, Extent, Fact, FormatLevel, Slot, StoredFact};

use super::*;

const OFF: (&str, &str) = ("siltlog.repack", "false");
/// Every sealed segment is finished.
const FINISHED: SizeTargets =
    SizeTargets { finished_segment_bytes: 0, block_bytes: 20_000, segment_bytes: 1 << 20, ..TINY };

/// Three JSON records, which gain much from repacking.
fn orders(first: usize) -> Vec<Row> {
    let order = |id: usize| format!(r#"{{"id":{id},"status":"shipped","country":"NL","cents":{}}}"#, id * 7919 % 997);
    Vec::from_iter((first..first + 3).map(|id| set(&format!("customer-{}", id % 11), &order(id))))
}

async fn send_orders(process: &Process, number: u128, batches: usize, codec: Codec) {
    for batch in 0..batches {
        process.send(&[(number, 0, &orders(3 * batch))], codec).await.unwrap();
    }
}

pub(super) async fn leaves(process: &Process, number: u128, index: u32) -> Vec<Extent> {
    let (partition, mut leaves) = (process.partition(number, index).await, Vec::new());
    let mut walk = process.reader.walk(&partition, Offset::ZERO);
    while let Some(leaf) = walk.next_leaf().await.unwrap() {
        leaves.push(leaf);
    }
    leaves
}

async fn is_repacked(process: &Process, number: u128) -> bool {
    leaves(process, number, 0).await.iter().all(|leaf| leaf.block.is_repacked)
}

async fn fetched_bytes(process: &Process) -> Vec<bytes::Bytes> {
    process.batches(1, 0).await.iter().map(|placed| placed.batch.bytes().clone()).collect()
}

#[tokio::test(start_paused = true)]
async fn whatever_the_codec_history_takes_about_the_same_room_and_comes_back_in_that_codec() {
    let mut sizes = Vec::new();
    for codec in Codec::ALL {
        let (_cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
        send_orders(&a, 1, 200, codec).await;
        let (rows, sent, before) = (a.read(1, 0).await, fetched_bytes(&a).await, a.partition(1, 0).await.totals());
        assert_eq!(a.compact_thoroughly().await.repacked_bytes, before.batch_bytes);
        let (batches, after) = (a.batches(1, 0).await, a.partition(1, 0).await.totals());
        assert_eq!(a.read(1, 0).await, rows);
        assert_eq!((after.batch_bytes, after.repacked_bytes), (before.batch_bytes, before.batch_bytes));
        assert!(batches.iter().all(|placed| placed.batch.codec() == Ok(codec)));
        match codec {
            Codec::None => assert_eq!(fetched_bytes(&a).await, sent),
            _ => assert!(batches.len() <= 3, "small batches are joined"),
        }
        sizes.push(after.stored_bytes);
    }
    assert!(sizes.iter().all(|size_bytes| *size_bytes < sizes[0] * 3 / 2), "{sizes:?}");
}

#[tokio::test(start_paused = true)]
async fn retention_cuts_repacked_history_where_it_cuts_the_batches_as_produced() {
    let cluster = Cluster::new(FINISHED);
    let a = cluster.start().await;
    for (number, config) in [(1, &[][..]), (2, &[OFF])] {
        a.create(number, 1, config).await;
        send_orders(&a, number, 200, Codec::Zstd).await;
    }
    a.compact_thoroughly().await;
    assert_eq!([is_repacked(&a, 1).await, is_repacked(&a, 2).await], [true, false]);
    let mut last_start_offset = Offset::ZERO;
    for limit_bytes in ["30000", "12345", "1"] {
        for number in [1, 2] {
            a.configure(number, "retention.bytes", limit_bytes).await;
        }
        a.compact_thoroughly().await;
        let [repacked, as_produced] = [a.partition(1, 0).await, a.partition(2, 0).await];
        assert_eq!(repacked.start_offset(), as_produced.start_offset());
        assert_eq!(repacked.totals().batch_bytes, as_produced.totals().batch_bytes);
        assert!(std::mem::replace(&mut last_start_offset, repacked.start_offset()) < repacked.start_offset());
    }
}

#[tokio::test(start_paused = true)]
async fn only_finished_segments_are_repacked_and_only_once() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[("retention.ms", "8640000000")]).await;
    send_orders(&a, 1, 50, Codec::Lz4).await;
    assert_eq!(a.compact().await.repacked_segments, 0);
    cluster.advance_clock(13 * DAY_MS);
    assert_eq!(a.compact().await.repacked_segments, 1);
    assert!(is_repacked(&a, 1).await);
    assert_eq!(a.compact_thoroughly().await.written_objects, 0);
}

#[tokio::test(start_paused = true)]
async fn the_merge_that_finishes_a_segment_repacks_it_without_another_copy() {
    let size_targets = SizeTargets { finished_segment_bytes: 14_000, merge_count: 3, ..SizeTargets::default() };
    let (_cluster, a) = Cluster::with_topic(size_targets, &[]).await;
    loop {
        for seed in 0..20 {
            let rows = [set("k", &format!("{}{}", incompressible(seed, 300), "-".repeat(300)))];
            a.send(&[(1, 0, &rows)], Codec::Snappy).await.unwrap();
        }
        let summary = a.compact().await;
        if summary.merged_segments > 0 {
            assert_eq!((summary.repacked_segments, summary.written_objects), (1, 2));
            break;
        }
        assert_eq!(summary.repacked_segments, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn history_in_pages_is_repacked_once_the_setting_allows_and_stays_so_when_it_is_turned_off() {
    let (cluster, a) = Cluster::with_topic(FINISHED, &[OFF]).await;
    for _ in 0..9 {
        send_orders(&a, 1, 20, Codec::Gzip).await;
        a.compact_thoroughly().await;
    }
    let (rows, partition) = (a.read(1, 0).await, a.partition(1, 0).await);
    assert!(partition.extents().any(|extent| extent.is_page()) && partition.totals().repacked_bytes == 0);
    a.configure(1, OFF.0, "true").await;
    assert_eq!(a.compact().await.repacked_segments, 9);
    let totals = cluster.start().await.partition(1, 0).await.totals();
    assert_eq!(totals.repacked_bytes, totals.batch_bytes);
    assert!(totals.stored_bytes < partition.totals().stored_bytes);

    a.configure(1, OFF.0, OFF.1).await;
    a.trim(1, 0, 4).await;
    a.compact_thoroughly().await;
    assert!(is_repacked(&a, 1).await);
    assert_eq!(a.read(1, 0).await, rows[4..]);
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn a_store_of_level_1_is_repacked_only_after_its_upgrade() {
    let cluster = Cluster::new(FINISHED);
    let facts = vec![StoredFact { fact: Some(Fact::ClusterCreated(1.into())) }];
    let commit = Commit { id: 1.into(), time_ms: START_MS, facts, ..Commit::default() };
    let envelope = StoredCommit::encode(commit, FormatLevel::FIRST).envelope;
    cluster.client().store.upload(&keys::commit(Slot::default()), &[envelope]).await.unwrap();
    let a = cluster.start().await;
    a.create(1, 1, &[]).await;
    send_orders(&a, 1, 20, Codec::Zstd).await;
    assert_eq!(a.compact_thoroughly().await.repacked_segments, 0);
    a.run(Request::RaiseFormatLevel(FormatLevel::SECOND.0)).await;
    assert_eq!(a.compact().await.repacked_segments, 1);
}

#[tokio::test(start_paused = true)]
async fn records_that_gain_nothing_stay_as_they_are_and_are_not_copied() {
    use rand::prelude::*;
    let (_cluster, a) = Cluster::with_topic(FINISHED, &[OFF]).await;
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..10 {
        let (mut builder, value) = (BatchBuilder::default(), rng.random::<[u8; 9000]>());
        builder.push(&Record { timestamp_ms: START_MS, value: Some(&value), ..Record::default() });
        a.send_batch(1, builder.finish(Codec::Lz4, None)).await;
    }
    a.compact_thoroughly().await;
    let (sent, segments) = (fetched_bytes(&a).await, a.list(keys::SEGMENTS).await);
    a.configure(1, OFF.0, "true").await;
    assert_eq!(a.compact_thoroughly().await.written_objects, 0);
    let totals = a.partition(1, 0).await.totals();
    assert_eq!(totals.repacked_bytes, totals.batch_bytes);
    assert_eq!((fetched_bytes(&a).await, a.list(keys::SEGMENTS).await), (sent, segments));
}

#[tokio::test(start_paused = true)]
async fn a_batch_beyond_the_limits_stays_as_it_is_among_repacked_ones() {
    let (cluster, a) = Cluster::with_topic(SizeTargets { block_bytes: 64_000, ..SizeTargets::default() }, &[]).await;
    let too_large = Vec::from_iter((0..90).map(|seed| set("k", &incompressible(seed, 2000).repeat(50))));
    for rows in [&too_large[..], &[set("k", &"-".repeat(9 << 20))]] {
        send_orders(&a, 1, 20, Codec::Zstd).await;
        a.send(&[(1, 0, rows)], Codec::Zstd).await.unwrap();
    }
    let rows = a.read(1, 0).await;
    a.compact_thoroughly().await;
    assert!(leaves(&a, 1, 0).await.iter().map(|leaf| leaf.block.is_repacked).eq([true, false, true, false]));
    assert_eq!(cluster.start().await.read(1, 0).await, rows);
}

#[tokio::test(start_paused = true)]
async fn batches_that_can_and_cannot_be_repacked_share_blocks_when_they_alternate() {
    let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    for _ in 0..300 {
        send_orders(&a, 1, 1, Codec::Zstd).await;
        a.send(&[(1, 0, &[set("k", &"-".repeat(200_000))])], Codec::Zstd).await.unwrap();
    }
    let rows = a.read(1, 0).await;
    a.compact_thoroughly().await;
    assert!(leaves(&a, 1, 0).await.len() < 20);
    assert!(cluster.start().await.read(1, 0).await == rows);
}

#[tokio::test(start_paused = true)]
async fn a_few_very_compressible_batches_do_not_keep_their_neighbours_from_being_repacked() {
    let (_cluster, a) = Cluster::with_topic(SizeTargets::default(), &[]).await;
    for _ in 0..3 {
        a.send(&[(1, 0, &[set("k", &"-".repeat(100_000))])], Codec::Zstd).await.unwrap();
        send_orders(&a, 1, 30, Codec::Zstd).await;
    }
    a.compact_thoroughly().await;
    assert!(is_repacked(&a, 1).await);
}

#[tokio::test(start_paused = true)]
async fn a_rebuilt_page_still_knows_its_segments_key_indexes() {
    let (cluster, a) = Cluster::with_topic(FINISHED, &[]).await;
    for _ in 0..2 {
        send_orders(&a, 1, 20, Codec::Lz4).await;
        a.compact_thoroughly().await;
    }
    let key_indexes =
        async || Vec::from_iter(leaves(&a, 1, 0).await.iter().map(|leaf| leaf.sealed().unwrap().key_index));
    let before = key_indexes().await;
    a.client.store.delete(&a.list(keys::PAGES).await).await.unwrap();
    let compactor = cluster.start().await.compactor(GRACE);
    let report = compactor.verify(VerifyDepth::Deep).await.unwrap();
    assert!(report.damage.len() == 1 && compactor.repair(report).await.unwrap().damage.is_empty());
    assert!(before.iter().all(Option::is_some) && key_indexes().await == before);
    assert_eq!(cluster.start().await.compact().await.repacked_segments, 0);
}

#[tokio::test(start_paused = true)]
async fn history_in_a_storage_class_is_repacked_only_where_that_saves_money() {
    for (class, retention_days, days_waited, is_expected) in [
        ("STANDARD", Some(3), 1, true),
        ("STANDARD", Some(2), 2, false),
        ("STANDARD_IA", None, 29, false),
        ("STANDARD_IA", None, 30, true),
        ("STANDARD_IA", Some(80), 30, false),
        ("INTELLIGENT_TIERING", None, 0, true),
        ("GLACIER_IR", None, 1000, false),
    ] {
        let retention_ms = retention_days.map_or(-1, |days| days * DAY_MS).to_string();
        let config = [OFF, ("siltlog.storage.class", class), ("retention.ms", &retention_ms)];
        let (cluster, a) = Cluster::with_topic(SizeTargets::default(), &config).await;
        a.write(&[set("k", &incompressible(1, 200_000))]).await;
        a.send(&[(1, 0, &Vec::from_iter((0..9000).step_by(3).flat_map(orders)))], Codec::Snappy).await.unwrap();
        a.compact_thoroughly().await;
        cluster.advance_clock(days_waited * DAY_MS);
        a.configure(1, OFF.0, "true").await;
        let summary = a.compact().await;
        assert_eq!(summary.repacked_segments, u64::from(is_expected), "{class} after {days_waited} days");
        assert_eq!(leaves(&a, 1, 0).await[0].sealed().unwrap().class.name(), class);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_repacks_old_history_no_faster_than_its_rate() {
    let (_cluster, a) = Cluster::with_topic(SizeTargets { block_bytes: 1 << 20, ..FINISHED }, &[OFF]).await;
    for seed in 0..3 {
        a.write(&[set("k", &incompressible(seed, 1_000_000))]).await;
        a.compact_thoroughly().await;
    }
    a.configure(1, OFF.0, "true").await;
    let (compactor, eager) = (a.compactor(GRACE), PassMode::Background { interval: Duration::from_millis(1) });
    for _ in 0..3 {
        assert_eq!(compactor.pass(eager).await.unwrap().repacked_segments, 1);
        let until = compactor.hints.lock().repack_paused_until.replace(tokio::time::Instant::now() + PAUSE);
        assert!(until.is_some());
        assert_eq!(compactor.pass(eager).await.unwrap().repacked_segments, 0);
        sleep(PAUSE).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_repacked_segment_is_checked_to_the_byte_and_its_footer_is_rebuilt() {
    let cluster = Cluster::new(SizeTargets { block_bytes: 5000, ..SizeTargets::default() });
    let a = cluster.start().await;
    for (number, codec) in [(1, Codec::Gzip), (2, Codec::Zstd)] {
        a.create(number, 1, &[]).await;
        send_orders(&a, number, 35, codec).await;
    }
    a.compact_thoroughly().await;
    assert!(is_repacked(&a, 1).await && is_repacked(&a, 2).await);
    let (expected, list) = (a.read(2, 0).await, a.partition(2, 0).await.extents().next().unwrap().block.clone());
    let (key, range) = keys::block(&leaves(&a, 2, 0).await[1].block);
    for at in range {
        a.flip_byte(&key, at as usize).await;
        let report = a.compactor(GRACE).verify(VerifyDepth::Deep).await.unwrap();
        assert!(report.damage.len() == 1 && report.damage[0].key == key && !report.damage[0].is_repairable);
        a.flip_byte(&key, at as usize).await;
    }

    a.flip_byte(&key, list.position as usize).await;
    let compactor = cluster.start().await.compactor(GRACE);
    let report = compactor.verify(VerifyDepth::Deep).await.unwrap();
    assert!(report.damage[0].is_repairable);
    assert!(compactor.repair(report).await.unwrap().damage.is_empty());
    let b = cluster.start().await;
    assert_eq!([b.read(1, 0).await, b.read(2, 0).await], [expected.clone(), expected]);
    assert!(is_repacked(&b, 2).await);
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn key_compaction_repacks_only_in_its_last_scan() {
    let (_cluster, a) = Cluster::with_topic(SizeTargets { max_keys: 40, ..FINISHED }, &[]).await;
    for first in (0..120).step_by(3).chain((0..120).step_by(3)) {
        let rows = orders(first).into_iter().zip(first..).map(|(row, id)| Row { key: Some(id.to_string()), ..row });
        a.write(&Vec::from_iter(rows)).await;
    }
    a.compact_thoroughly().await;
    a.configure(1, "cleanup.policy", "compact").await;
    let compactor = a.compactor(Duration::ZERO);
    let (planned_at, dirty) = (a.manifest.snapshot().next_slot(), compactor.dirty_partitions(PassMode::Thorough).await);
    let before = a.list(keys::SEGMENTS).await;
    compactor.clean(PassMode::Thorough, dirty.unwrap(), planned_at).await.unwrap();
    let mut repacked = Vec::new();
    for listed in a.client.store.list_objects(keys::SEGMENTS).await.unwrap() {
        let contents = read_contents(&a.client.store, &listed.key, listed.size_bytes).await.unwrap();
        let has_repacked = contents.block_table.blocks.iter().any(|block| block.is_repacked);
        repacked.extend((!before.contains(&listed.key)).then_some(has_repacked));
    }
    assert!(repacked.len() > 2 && repacked.iter().filter(|has_repacked| **has_repacked).count() == 1, "{repacked:?}");
    assert!(is_repacked(&a, 1).await);
    assert!(a.read(1, 0).await.iter().map(|row| row.offset).eq(120..240));
}

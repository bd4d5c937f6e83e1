//! Damage is found and named, stops nothing else, and can be given up.

use super::*;

/// Writes twelve records of a block each, in three segments that a page lists, and then one fresh record.
async fn history() -> (Cluster, Process) {
    let (cluster, a) =
        Cluster::with_topic(SizeTargets { finished_segment_bytes: 0, min_extents_to_page: 3, ..TINY }, &[]).await;
    for offset in 0..13 {
        a.write(&[set(&offset.to_string(), &incompressible(offset, 200))]).await;
        if offset % 4 == 3 {
            a.compact_thoroughly().await;
        }
    }
    (cluster, a)
}

/// The object that holds `offset`, and where its block begins.
async fn key_of(process: &Process, offset: i64) -> (String, usize) {
    let partition = process.partition(1, 0).await;
    let (key, range) =
        keys::block(&process.reader.walk(&partition, Offset(offset)).next_leaf().await.unwrap().unwrap().block);
    (key, range.start as usize)
}

async fn damage(cluster: &Cluster, depth: VerifyDepth) -> Vec<(String, Vec<[i64; 2]>)> {
    let process = cluster.start().await;
    let mut damage = verify_chain(&process.client.store).await.unwrap().0;
    damage.extend(process.compactor(GRACE).verify(depth).await.unwrap().damage);
    let offsets = |damage: &Damage| damage.lost.iter().map(|lost| [lost.start_offset.0, lost.end_offset.0]).collect();
    damage.iter().map(|damage| (damage.key.clone(), offsets(damage))).collect()
}

#[tokio::test(start_paused = true)]
async fn a_deep_check_notices_any_byte_of_a_segment_or_a_page() {
    let (cluster, a) = history().await;
    for key in [key_of(&a, 5).await.0, a.list(keys::PAGES).await.pop().unwrap()] {
        for at in 0..a.client.store.size(&key).await.unwrap().unwrap() as usize {
            a.flip_byte(&key, at).await;
            let report = a.compactor(GRACE).verify(VerifyDepth::Deep).await.unwrap();
            assert_eq!(Vec::from_iter(report.damage.iter().map(|damage| &damage.key)), [&key], "byte {at}");
            a.flip_byte(&key, at).await;
        }
    }
    cluster.assert_undamaged().await;
}

#[tokio::test(start_paused = true)]
async fn damage_is_named_with_its_offsets_and_giving_those_up_makes_the_rest_readable() {
    for (case, lost) in [("block", 5..6), ("segment", 4..8), ("short", 4..8), ("fresh", 12..13)] {
        let (cluster, a) = history().await;
        let (key, at) = key_of(&a, if case == "fresh" { 12 } else { 5 }).await;
        match case {
            "block" | "fresh" => a.flip_byte(&key, at + 3).await,
            "short" => a.client.store.upload(&key, &["short".into()]).await.unwrap(),
            _ => a.client.store.delete(std::slice::from_ref(&key)).await.unwrap(),
        }
        let expected = vec![(key.clone(), vec![[lost.start, lost.end]])];
        assert_eq!(damage(&cluster, VerifyDepth::Deep).await, expected, "{case}");
        let needs_reading = ["block", "fresh"].contains(&case);
        assert_eq!(
            damage(&cluster, VerifyDepth::Shallow).await,
            if needs_reading { Vec::new() } else { expected },
            "{case}"
        );
        let b = cluster.start().await;
        assert!(
            matches!(b.fetch(1, 0, lost.start, 1).await, Err(ReadError::Damaged { key: named, .. }) if named == key)
        );

        let compactor = b.compactor(GRACE);
        let report = compactor.repair(compactor.verify(VerifyDepth::Deep).await.unwrap()).await.unwrap();
        assert!(!report.damage[0].is_repairable);
        assert_eq!(compactor.drop_lost(&report).await.unwrap() as i64, lost.end - lost.start);
        assert!(b.read(1, 0).await.iter().map(|row| row.offset).eq((0..13).filter(|offset| !lost.contains(offset))));
        assert_eq!(b.compact_thoroughly().await.problems, [""; 0]);
        cluster.assert_undamaged().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_object_is_reported_and_kept_while_everything_else_is_done() {
    let (cluster, a) = history().await;
    a.create(2, 1, &[COMPACT]).await;
    a.send(&[(2, 0, &[set("k", "1"), set("k", "2")])], Codec::None).await.unwrap();
    a.write(&[set("after", "1")]).await;
    a.configure(1, "cleanup.policy", "compact").await;
    let damaged = [key_of(&a, 5).await, key_of(&a, 12).await];
    for (key, at) in &damaged {
        a.flip_byte(key, *at).await;
    }
    let problems = cluster.start().await.compact_thoroughly().await.problems;
    assert!(damaged.iter().all(|(key, _)| problems.iter().any(|problem| problem.starts_with(key))), "{problems:?}");
    assert_eq!((as_text(&a.read(2, 0).await), a.manifest.snapshot().fresh_count()), ("k=2".into(), 1));
    for (key, at) in &damaged {
        a.flip_byte(key, *at).await;
    }
    assert_eq!(cluster.start().await.read(1, 0).await.len(), 14);
}

#[tokio::test(start_paused = true)]
async fn objects_that_a_compactor_replaces_during_a_check_are_not_damage() {
    let (cluster, a) = history().await;
    let checker = cluster.start().await;
    checker.client.inject_once(RequestKind::List, keys::SEGMENTS, Fault::Delay(PAUSE));
    a.write(&Vec::from_iter((0..12).map(|key| set(&key.to_string(), "new")))).await;
    a.configure(1, "cleanup.policy", "compact").await;
    let report = during(checker.compactor(GRACE).verify(VerifyDepth::Deep), a.compact_thoroughly()).await.unwrap();
    assert!(report.damage.is_empty(), "{:?}", report.damage);
}

#[tokio::test(start_paused = true)]
async fn damage_behind_the_newest_checkpoint_is_found_and_a_spare_repairs_the_only_one() {
    let (cluster, a) = history().await;
    let (store, hole) = (&a.client.store, a.list(keys::COMMITS).await.remove(0));
    let commit = store.get(&hole).await.unwrap().unwrap();
    a.run(Request::AdvanceEpoch(())).await;
    a.manifest.finish_background_writes().await;
    store.delete(std::slice::from_ref(&hole)).await.unwrap();
    assert_eq!(damage(&cluster, VerifyDepth::Shallow).await, [(hole.clone(), Vec::new())]);
    store.upload(&hole, &[commit]).await.unwrap();

    a.compact_thoroughly().await;
    let [checkpoint, spare] = [a.list(keys::CHECKPOINTS).await.remove(0), a.list(keys::SPARES).await.remove(0)];
    store.delete(std::slice::from_ref(&checkpoint)).await.unwrap();
    assert_eq!(cluster.start().await.manifest.snapshot(), a.manifest.snapshot());
    assert_eq!(verify_chain(store).await.unwrap().0[0].key, checkpoint);
    assert_eq!(repair_chain(store).await.unwrap()[0].key, checkpoint);
    assert_eq!(store.get(&checkpoint).await.unwrap(), store.get(&spare).await.unwrap());
    cluster.assert_undamaged().await;
}

/// The segment that holds `offset`, and where its footer's lists begin.
async fn footer_of(process: &Process, offset: i64) -> (String, usize) {
    let partition = process.partition(1, 0).await;
    let extent = process.reader.walk(&partition, Offset(offset)).next_where(1, |_| true).await.unwrap().unwrap();
    (keys::block(&extent.block).0, extent.block.position as usize)
}

#[tokio::test(start_paused = true)]
async fn a_damaged_footer_page_or_table_of_contents_is_repaired_with_nothing_lost() {
    for start_offset in [0, 5] {
        for case in ["footer", "page", "page and footer", "segment's contents", "page's contents"] {
            let (cluster, a) = history().await;
            a.trim(1, 0, start_offset).await;
            let (expected, page, (segment, footer)) =
                (a.read(1, 0).await, a.list(keys::PAGES).await.pop().unwrap(), footer_of(&a, 5).await);
            if case.ends_with("footer") {
                a.flip_byte(&segment, footer).await;
            }
            if case.ends_with("contents") {
                let key = if case.starts_with("page") { &page } else { &segment };
                a.flip_byte(key, a.client.store.size(key).await.unwrap().unwrap() as usize - 1).await;
            } else if case.starts_with("page") {
                a.client.store.delete(&[page]).await.unwrap();
            }
            let compactor = cluster.start().await.compactor(GRACE);
            let report = compactor.verify(VerifyDepth::Deep).await.unwrap();
            assert!(report.damage.len() == 1 && report.damage[0].is_repairable, "{case}");
            assert!(compactor.repair(report).await.unwrap().damage.is_empty(), "{case}");
            assert_eq!(cluster.start().await.compact_thoroughly().await.problems, [""; 0]);
            assert_eq!(cluster.start().await.read(1, 0).await, expected, "{case}");
            cluster.assert_undamaged().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn where_a_list_and_some_of_its_records_are_damaged_only_those_records_are_given_up() {
    let (cluster, a) = history().await;
    for (key, at) in [key_of(&a, 5).await, footer_of(&a, 5).await] {
        a.flip_byte(&key, at).await;
    }
    let compactor = cluster.start().await.compactor(GRACE);
    let report = compactor.repair(compactor.verify(VerifyDepth::Deep).await.unwrap()).await.unwrap();
    assert_eq!(compactor.drop_lost(&report).await.unwrap(), 1);
    assert!(cluster.start().await.read(1, 0).await.iter().map(|row| row.offset).eq((0..5).chain(6..13)));
}

#[tokio::test(start_paused = true)]
async fn a_page_is_never_rebuilt_from_segments_that_compaction_has_replaced() {
    let (cluster, a) = history().await;
    a.write(&Vec::from_iter((4..8).map(|key| set(&key.to_string(), "new")))).await;
    a.configure(1, "cleanup.policy", "compact").await;
    a.compact().await;
    a.client.store.delete(&a.list(keys::PAGES).await).await.unwrap();
    let (compactor, records) = (cluster.start().await.compactor(GRACE), a.partition(1, 0).await.record_count());
    let report = compactor.repair(compactor.verify(VerifyDepth::Deep).await.unwrap()).await.unwrap();
    assert_eq!((report.damage.len(), report.records), (1, records));
}

#[tokio::test(start_paused = true)]
async fn a_missing_marker_is_named_and_its_collected_commits_are_not() {
    for missing in [&[0][..], &[2], &[0, 1, 2]] {
        let (_, a) = history().await;
        let missing: Vec<String> = missing.iter().map(|volume| keys::retired(*volume)).collect();
        a.client.store.delete(&missing).await.unwrap();
        let damage = verify_chain(&a.client.store).await.unwrap().0;
        assert_eq!(Vec::from_iter(damage.into_iter().map(|damage| damage.key)), missing);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_segment_that_many_compacted_partitions_share_holds_up_nothing_else() {
    let cluster = Cluster::new(SizeTargets::default());
    let (a, rows) = (cluster.start().await, [set("k", "v")]);
    a.create(1, 100, &[COMPACT]).await;
    a.create(2, 1, &[COMPACT]).await;
    let everywhere = Vec::from_iter((0..100).map(|index| (1, index, &rows[..])));
    a.send(&everywhere, Codec::None).await.unwrap();
    a.compact_thoroughly().await;
    let lost = a.list(keys::SEGMENTS).await;
    a.client.store.delete(&lost).await.unwrap();
    a.send(&everywhere, Codec::None).await.unwrap();
    a.send(&[(2, 0, &[set("k", "secret"), set("k", "new")])], Codec::None).await.unwrap();

    assert!(cluster.start().await.compact_thoroughly().await.problems[0].starts_with(&lost[0]));
    assert_eq!(cluster.stored_values().await, ["new".into(), "v".into()].into());
}

//! Tests that an upsert table has each key's latest record, however the records fall into syncs.

use std::collections::BTreeMap;

use rand::prelude::*;
use siltlog_store::faulty::seeds;

use super::*;
use crate::sync::{TableCache, TurnPlan};

/// The rows that `records` leave, where each key lies in one partition or has times that never decrease.
fn latest(records: &[Row], is_by_time: bool) -> Vec<Row> {
    let (mut rows, mut by_key) = (Vec::new(), BTreeMap::new());
    for record in records {
        match &record.key {
            None => rows.push(record.clone()),
            Some(key)
                if by_key.get(key).is_some_and(|old: &&Row| is_by_time && old.timestamp_ms > record.timestamp_ms) => {}
            Some(key) => drop(by_key.insert(key, record)),
        }
    }
    rows.extend(by_key.into_values().cloned());
    rows.retain(|row| row.value.is_some());
    rows.sort();
    rows
}

#[tokio::test(start_paused = true)]
async fn random_records_leave_the_latest_of_each_key() {
    for seed in seeds(0..12) {
        let (mut rng, is_by_time, moves_keys) = (StdRng::seed_from_u64(seed), seed % 2 == 1, seed % 4 >= 2);
        let mut world = World::new(3, |definition| {
            (definition.is_upsert, definition.is_ordered_by_time) = (true, is_by_time);
            definition.partitioning = [TablePartitioning::Day, TablePartitioning::None][seed as usize / 4 % 2].into();
        })
        .await;
        (world.sizes.step_bytes, world.sizes.tiny_file_bytes) = (*[500, 1 << 20].choose(&mut rng).unwrap(), 0);
        let ((node, _), mut cache) = (world.syncer(SyncOptions::for_node(64 << 20)).await, TableCache::default());
        let (mut records, mut clock_ms) = (Vec::new(), PAST_MS);
        for _ in 0..10 {
            for _ in 0..rng.random_range(1..5) {
                let partition = rng.random_range(0..3);
                let batch = Vec::from_iter((0..rng.random_range(1..12)).map(|_| {
                    clock_ms += DAY_MS / 100;
                    let key = 3 * rng.random_range(0..12) + if moves_keys { 0 } else { partition };
                    let early_ms = if moves_keys && !is_by_time { 0 } else { rng.random_range(0..DAY_MS) };
                    let value = match rng.random_range(0..10) {
                        0 | 1 => None,
                        2 => Some("not JSON".to_owned()),
                        _ => Some(format!(r#"{{"n":{}}}"#, rng.random_range(0..1000))),
                    };
                    let key = (!rng.random_ratio(1, 30)).then(|| key.to_string());
                    Row { key, value, ..row(clock_ms - early_ms, "", None) }
                }));
                records.extend(world.write(partition, &batch).await);
            }
            // A node keeps its index from turn to turn, and a command makes it afresh.
            if rng.random_ratio(1, 3) {
                world.sync().await;
            }
            let plan = TurnPlan { reads_records: true };
            while node.take_turn(world.table, &mut cache, plan).await.unwrap().has_backlog {}
            let expected = latest(&records, is_by_time);
            assert_eq!(world.rows().await, expected, "seed {seed}");
            let raw_count = expected.iter().filter(|row| row.value.as_deref() == Some("not JSON")).count();
            assert_eq!(world.state().await.progress.raw_records, raw_count as u64, "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn in_the_order_of_time_a_late_record_never_brings_back_a_deleted_key() {
    let world = World::new(1, |definition| (definition.is_upsert, definition.is_ordered_by_time) = (true, true)).await;
    for (time_ms, key, value) in [(10, "a", None), (10, "b", None), (5, "a", Some("old")), (11, "b", Some("new"))] {
        world.write(0, &[row(PAST_MS + time_ms, key, value)]).await;
        world.sync().await;
        world.advance_clock(30 * DAY_MS);
    }
    assert_eq!(Vec::from_iter(world.rows().await.into_iter().filter_map(|row| row.value)), ["new"]);
    assert_eq!(world.manifest.store().list("tables/t/keys", "").await.unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_few_changes_write_a_delete_file_and_many_have_the_file_rewritten() {
    let mut world = World::new(1, upsert).await;
    (world.sizes.limits, world.sizes.finished_file_bytes) = (None, 5000);
    let change = async |keys: std::ops::Range<i64>| {
        let rows = keys.map(|key| row(PAST_MS, &key.to_string(), Some(&format!(r#"{{"n":{}}}"#, key * key))));
        world.write(0, &Vec::from_iter(rows)).await;
        world.sync().await;
        let files = world.files().await;
        let largest = files.iter().max_by_key(|file| file.rows).unwrap();
        (largest.rows, largest.deletes.as_ref().map(|deletes| deletes.rows))
    };
    assert_eq!(change(0..1000).await, (1000, None));
    assert_eq!(change(0..10).await, (1000, Some(10)));
    assert_eq!(change(5..20).await, (1000, Some(20)));
    assert_eq!(change(0..300).await.1, None);
    assert_eq!(world.rows().await.len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_schema_has_been_deleted_stops_the_table_rather_than_being_there_twice() {
    let world = World::new(1, upsert).await;
    *world.schemas.lock() = vec![r#""int""#, r#""long""#];
    world.write(0, &[row(PAST_MS, "\0\0\0\0\x01\x02", Some("1"))]).await;
    world.sync().await;
    world.write(0, &[row(PAST_MS, "\0\0\0\0\x02\x02", Some("2"))]).await;
    world.schemas.lock()[0] = "";
    assert!(world.try_sync().await.unwrap_err().to_string().contains("the schema 1, which has been deleted"));
    world.schemas.lock()[0] = r#""int""#;
    world.sync().await;
    assert_eq!(world.values().await, json!([2]));
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_whose_schema_comes_late_deletes_its_row_then() {
    let world = World::new(1, upsert).await;
    world.schemas.lock().push(r#""int""#);
    world.write(0, &[row(PAST_MS, "\0\0\0\0\x01\x02", Some("1")), row(PAST_MS, "\0\0\0\0\x02\x02", None)]).await;
    world.sync().await;
    assert_eq!(world.rows().await.len(), 1);
    world.schemas.lock().push(r#""long""#);
    assert_eq!((world.sync().await.warnings, world.rows().await), (Vec::new(), Vec::new()));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_has_already_expired_replaces_its_keys_row_but_never_makes_one() {
    let world = World::new(1, |definition| {
        (definition.is_upsert, definition.settings.retention_ms) = (true, Some(DAY_MS));
    })
    .await;
    for (timestamp_ms, row_count) in [(START_MS, 1), (PAST_MS, 0)] {
        world.write(0, &[row(timestamp_ms, "k", Some("{}"))]).await;
        assert_eq!((world.sync().await.records, world.rows().await.len() as u64), (row_count, row_count));
    }
}

//! Tests merges, retention and the expiry of snapshots.

use siltlog_metadata::Refusal;
use siltlog_metadata::tables::RebuildTable;

use super::*;

const HOUR_MS: i64 = DAY_MS / 24;

#[tokio::test(start_paused = true)]
async fn hourly_syncs_leave_one_file_for_each_past_day_and_all_the_rows() {
    let (mut world, mut written) = (World::new(1, |_| {}).await, Vec::new());
    world.sizes.limits = None;
    for hour in 0..60 {
        written
            .extend(world.write(0, &[row(PAST_MS + hour * HOUR_MS, "k", Some(&format!(r#"{{"n":{hour}}}"#)))]).await);
        world.sync().await;
    }
    let mut files = world.files().await;
    files.sort_by_key(|file| file.period);
    assert!(files.len() <= 5 && files[0].rows == 24 && files[1].rows == 24, "{files:?}");
    assert_eq!(world.rows().await, written);
}

#[tokio::test(start_paused = true)]
async fn a_merge_copies_large_row_groups_without_decoding_them() {
    let (mut world, mut written) = (World::new(1, |_| {}).await, Vec::new());
    for _ in 0..4 {
        world.sizes.limits = None;
        let rows =
            Vec::from_iter((0..50).map(|n| row(PAST_MS, "k", Some(&format!(r#"{{"l":[{n}],"s":{{"n":{n}}}}}"#)))));
        written.extend(world.write(0, &rows).await);
        if written.len() == 200 {
            // Under these limits, a row group that was encoded again would become several.
            world.sizes.limits = Some(TINY_LIMITS);
        }
        world.sync().await;
    }
    let [file] = &world.files().await[..] else { panic!("the files were not merged") };
    let stored = StoredFile::open_immutable(world.manifest.store(), &file.key).await.unwrap();
    assert_eq!(stored.metadata().row_groups().iter().filter(|group| group.num_rows() == 50).count(), 4);
    assert_eq!(world.rows().await, written);
}

#[tokio::test(start_paused = true)]
async fn rows_past_the_retention_go_and_rows_without_a_timestamp_stay() {
    for (partitioning, is_upsert) in
        [(TablePartitioning::Day, false), (TablePartitioning::None, false), (TablePartitioning::None, true)]
    {
        let world = World::new(1, |definition| {
            (definition.partitioning, definition.is_upsert) = (partitioning.into(), is_upsert);
            definition.settings.retention_ms = Some(10 * DAY_MS);
        })
        .await;
        let times_ms = [-1, START_MS - 20 * DAY_MS, START_MS - 8 * DAY_MS, START_MS];
        world.write(0, &times_ms.map(|ms| row(ms, &ms.to_string(), Some("{}")))).await;
        for kept in [&[0, 2, 3][..], &[0, 3], &[0, 3], &[0]] {
            world.sync().await;
            assert_eq!(Vec::from_iter(world.rows().await.iter().map(|row| row.offset)), kept, "{partitioning:?}");
            world.advance_clock(4 * DAY_MS);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn replaced_files_stay_for_running_queries_and_then_go() {
    let world = World::new(1, |_| {}).await;
    world.add(&[r#"{"n":1}"#]).await;
    let (old, store) = (world.files().await.remove(0).key, world.manifest.store());
    world.advance_clock(10 * DAY_MS);
    world.add(&[r#"{"n":1.5}"#]).await;
    world.advance_clock(DAY_MS - 1000);
    world.sync().await;
    assert!(store.exists(&old).await.unwrap());
    world.advance_clock(2000);
    world.sync().await;
    assert_eq!(store.list("tables/t/data", "").await.unwrap().len(), world.files().await.len());
    assert_eq!((world.report().await.snapshots, world.sync().await.commits, world.rows().await.len()), (1, 0, 2));
}

#[tokio::test(start_paused = true)]
async fn a_rebuild_is_one_snapshot_and_mends_a_table_that_has_lost_its_manifests() {
    let (mut world, mut written) = (World::new(1, upsert).await, Vec::new());
    world.sizes.step_bytes = 100;
    for day in 0..5 {
        written.extend(world.write(0, &[row(PAST_MS + day * DAY_MS, &day.to_string(), Some("{}"))]).await);
    }
    assert!(world.sync().await.commits > 2);
    let store = world.manifest.store();
    store.delete(&store.list("tables/t/manifests", "").await.unwrap()).await.unwrap();
    assert!(world.try_sync().await.unwrap_err().to_string().contains("manifests/"));
    world.submit(Request::RebuildTable(RebuildTable { table: world.table })).await;
    assert_eq!((world.sync().await.commits, world.rows().await, world.state().await.problem), (1, written, None));
}

#[tokio::test(start_paused = true)]
async fn a_data_file_that_has_gone_is_the_tables_problem() {
    let world = World::new(1, |_| {}).await;
    world.add(&["{}"]).await;
    let key = world.files().await.remove(0).key;
    world.manifest.store().delete(std::slice::from_ref(&key)).await.unwrap();
    world.try_sync().await.unwrap_err();
    assert!(world.state().await.problem.is_some_and(|problem| problem.contains(&key) && problem.contains("rebuild t")));
}

#[tokio::test(start_paused = true)]
async fn a_table_whose_files_are_all_gone_is_neither_shown_as_new_nor_begun_again() {
    let world = World::new(1, |_| {}).await;
    world.add(&["{}"]).await;
    let store = world.manifest.store();
    store.delete(&store.list("tables", "").await.unwrap()).await.unwrap();
    let error = report(store, &world.state().await, false).await.unwrap_err().to_string();
    assert!(error.contains("are gone") && world.try_sync().await.unwrap_err().to_string() == error);
    world.submit(Request::RebuildTable(RebuildTable { table: world.table })).await;
    world.sync().await;
    assert_eq!((world.rows().await.len(), world.state().await.progress.offsets), (1, vec![1]));
}

#[tokio::test(start_paused = true)]
async fn a_late_change_of_another_setting_does_not_bring_a_retention_back() {
    let world = World::new(1, |definition| definition.settings.retention_ms = Some(DAY_MS)).await;
    let based_on = world.state().await.definition.settings;
    world.alter(|settings| settings.retention_ms = None).await;
    let late =
        AlterTable { table: world.table, settings: TableSettings { every_ms: 5000, ..based_on.clone() }, based_on };
    let outcome = world.manifest.submit(Request::AlterTable(late)).await.unwrap();
    assert_eq!(
        (outcome.refusal(), world.state().await.definition.settings.retention_ms),
        (Some(Refusal::Changed), None)
    );
}

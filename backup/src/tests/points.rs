//! Which points a backup keeps, what a run copies and deletes, and what it does about damage.

use siltlog_store::Now;

use super::*;
use crate::catalog::KEPT_CATALOGS;

const HOUR_MS: i64 = 3_600_000;
/// Monday, 5 January 2026.
const MONDAY_MS: i64 = 1_767_571_200_000;

/// Makes a backup at each of these hours after [`MONDAY_MS`], and returns the hours of the points that are left. The
/// earliest clock shows no later hour than `true_hour`.
fn kept_hours(hours: impl IntoIterator<Item = i64>, true_hour: i64) -> Vec<i64> {
    let mut points = Vec::new();
    for hour in hours {
        let [stamp_ms, removal_ms] = [hour, hour.min(true_hour)].map(|hour| MONDAY_MS + hour * HOUR_MS);
        points.push(Point { time_ms: stamp_ms, ..Point::default() });
        points = KeepPolicy::DEFAULT.choose(&points, Now { stamp_ms, removal_ms });
    }
    points.iter().map(|point| (point.time_ms - MONDAY_MS) / HOUR_MS).collect()
}

#[test]
fn hourly_backups_leave_the_latest_points_and_the_last_of_recent_days_and_weeks() {
    let ends_of_days = [20, 27, 32, 33, 34, 35, 36, 37].map(|day| day * 24 + 23);
    let now = 38 * 24 + 10;
    assert_eq!(kept_hours(0..=now, i64::MAX), [&ends_of_days[..], &[now - 2, now - 1, now]].concat());
}

#[test]
fn neither_a_wrong_clock_nor_a_long_pause_drops_the_history() {
    let (week, year) = (Vec::from_iter((0..7).map(|day| day * 24)), 365 * 24);
    let after = |later: &[i64], true_hour| kept_hours([&week[..], later].concat(), true_hour);
    assert!(after(&Vec::from_iter((1..=20).map(|years| years * year)), 6 * 24).starts_with(&week));
    assert!(after(&[-year], i64::MAX).starts_with(&week));
    // A pause, or a jump that no other clock contradicts, costs only what one more day would.
    assert!(after(&[year], i64::MAX).starts_with(&week[1..]));
}

#[tokio::test(start_paused = true)]
async fn a_run_copies_only_what_is_new_and_deletes_only_what_no_point_needs() {
    let (world, process) = World::start(1).await;
    let (keep, store) = (KeepPolicy { last: 2, ..KEEP_ONE }, world.backup().store);
    process.write_history().await;
    let first = world.back_up(keep).await.unwrap();
    assert_eq!(first.copied_bytes, first.point.size_bytes);
    let foreign = ["notes.txt", "objects/0000000001/segments/notes.txt", "points/0000000001/notes.txt"];
    for key in foreign {
        store.upload(key, &["mine".into()]).await.unwrap();
    }
    process.write(2).await;
    assert_eq!(world.back_up(keep).await.unwrap().copied_objects, 2);
    process.trim(36).await;
    process.compact().await;
    assert_eq!(world.back_up(keep).await.unwrap().dropped_points, 1);
    let contents = world.backup().read_point(&world.points().await[0]).await.unwrap();
    assert_eq!(assert_records(&world.backup().manifest(&contents)).await, 0..36);

    assert!(world.back_up(keep).await.unwrap().deleted_bytes > first.point.size_bytes);
    assert_eq!(store.list("objects", "").await.unwrap(), [foreign[1]]);
    assert!(store.exists(foreign[0]).await.unwrap() && store.exists(foreign[2]).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn the_next_run_uses_the_copies_of_one_that_failed() {
    let (world, process) = World::start(1).await;
    process.write_history().await;
    let (run, client) = world.new_run(KEEP_ONE, true).await;
    client.inject(|kind, key| (kind == RequestKind::Put && key.starts_with("points")).then_some(Fault::Refuse));
    assert!(run.run().await.is_err() && world.points().await.is_empty());
    let report = world.back_up(KEEP_ONE).await.unwrap();
    assert_eq!((report.copied_objects, world.restore(&report.point).await.assert_whole().await), (0, 0..34));
}

#[tokio::test(start_paused = true)]
async fn damage_in_any_object_of_the_store_fails_the_run_and_leaves_no_bad_copy() {
    let (world, process) = World::start(1).await;
    process.write_history().await;
    let state = process.manifest.snapshot();
    for referenced in references::referenced_objects(&process.manifest, &state, &copy_options()).await.unwrap() {
        let key = referenced.object.key();
        let size_bytes = process.store().size(&key).await.unwrap().unwrap() as usize;
        // The first byte of a commit belongs to its facts, which a backup does not need.
        for from_end in [1, 30, if key.starts_with(store_keys::COMMITS) { 2 } else { size_bytes }] {
            let world = World { backup: Bucket::default(), log: world.log.clone(), seeds: 7.into(), ..world };
            flip_byte(process.store(), &key, from_end).await;
            let outcome = world.new_run(KEEP_ONE, false).await.0.run().await;
            assert!(matches!(&outcome, Err(BackupError::Damaged { key: named, .. }) if *named == key), "{outcome:?}");
            let copies = world.backup().store.list("objects", "").await.unwrap();
            assert!(world.points().await.is_empty() && !copies.iter().any(|copy| copy.contains(&key)));
            flip_byte(process.store(), &key, from_end).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_check_names_a_damaged_copy_and_the_next_run_replaces_it_once_it_is_deleted() {
    let (world, process) = World::start(1).await;
    let backup = world.backup();
    process.write_history().await;
    for _ in 0..2 {
        world.back_up(KeepPolicy::DEFAULT).await.unwrap();
    }
    let check = async || backup.check(&world.points().await, &copy_options()).await.unwrap();
    assert_eq!(check().await.checked_bytes, world.points().await[0].size_bytes);
    let copies = backup.store.list("objects", "").await.unwrap();
    for key in [&copies[0], &copies[copies.len() - 1]] {
        flip_byte(&backup.store, key, 1).await;
        let damage = check().await.damage;
        assert_eq!((damage.len(), &damage[0].key, damage[0].points.len()), (1, key, world.points().await.len()));
        backup.store.delete(std::slice::from_ref(key)).await.unwrap();
        assert_eq!(world.back_up(KeepPolicy::DEFAULT).await.unwrap().copied_objects, 1);
        assert!(check().await.damage.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_backup_goes_on_after_its_newest_catalog_or_a_list_of_copies_is_lost() {
    let (world, process) = World::start(1).await;
    let (store, keep) = (world.backup().store, KeepPolicy { last: 2, ..KEEP_ONE });
    for _ in 0..3 {
        process.write(3).await;
        world.back_up(keep).await.unwrap();
    }
    flip_byte(&store, &keys::catalog(3), 1).await;
    assert!(world.back_up(keep).await.unwrap_err().to_string().contains("delete it to go back"));
    store.delete(&[keys::catalog(3)]).await.unwrap();
    let third = world.back_up(keep).await.unwrap().point;

    // The copies that only the damaged list names must outlast the run, in case that list can be put right.
    flip_byte(&store, &third.keys()[1], 1).await;
    process.compact().await;
    world.back_up(keep).await.unwrap();
    flip_byte(&store, &third.keys()[1], 1).await;
    for point in world.points().await {
        assert_eq!(world.restore(&point).await.assert_whole().await, 0..9);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_loses_the_race_for_a_catalog_begins_again() {
    let (world, process) = World::start(1).await;
    process.write_history().await;
    let (slow, client) = world.new_run(KeepPolicy::DEFAULT, false).await;
    let rival = async {
        process.write(1).await;
        process.compact().await;
        world.back_up(KEEP_ONE).await.unwrap()
    };
    assert_eq!(paused_at(&client, "catalogs", slow.run(), rival).await.unwrap().point.number, 2);
    for point in world.points().await {
        assert_eq!(world.restore(&point).await.assert_whole().await, 0..35);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_fills_the_name_of_a_deleted_catalog_has_not_committed() {
    let (world, _process) = World::start(1).await;
    let (backup, (run, _)) = (world.backup(), world.new_run(KEEP_ONE, false).await);
    for _ in 0..=KEPT_CATALOGS {
        run.run().await.unwrap();
    }
    assert!(!backup.store.exists(&keys::catalog(1)).await.unwrap());
    assert!(backup.commit(&Catalog::default(), Vec::new()).await.unwrap().is_none());
}

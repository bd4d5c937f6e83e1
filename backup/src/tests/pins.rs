//! What a pin does to the collector, and what a run does without one.

use siltlog_metadata::backups::{MAX_BACKUP_DESTINATIONS, PinBackup};

use super::*;

fn pin(url: &str, run: u64) -> Request {
    Request::PinBackup(PinBackup { url: url.into(), run, lifetime_ms: 300_000 })
}

async fn segments(process: &Process) -> Vec<String> {
    process.store().list(SEGMENTS, "").await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_run_keeps_its_state_from_the_collector_and_without_a_pin_goes_on_from_a_newer_one() {
    for pins in [true, false] {
        let (world, process) = World::start(1).await;
        process.write(150).await;
        let (run, client) = world.new_run(KEEP_ONE, pins).await;
        // Every copy is slow, so the compactor replaces most of the objects before they have been read.
        client.inject(|kind, key| {
            (kind == RequestKind::Put && key.starts_with("objects")).then_some(Fault::Delay(Duration::from_secs(9)))
        });
        let meanwhile = async {
            sleep(Duration::from_secs(2)).await;
            process.trim(100).await;
            assert_eq!(process.compact().await.waits_for_backup, pins);
        };
        let point = tokio::join!(run.run(), meanwhile).0.unwrap().point;
        assert_eq!(world.restore(&point).await.assert_whole().await, if pins { 0..150 } else { 100..150 });

        let state = process.manifest.sync().await.unwrap();
        let listed = state.backup_destination(URL).map(|backup| (backup.pin, backup.last.unwrap().time_ms));
        assert_eq!(listed, pins.then_some((None, point.time_ms)));
        assert_eq!(process.compact().await.deleted_objects > 100, pins);
    }
}

#[tokio::test(start_paused = true)]
async fn the_pin_of_a_dead_run_causes_no_write_and_expires() {
    let (_world, process) = World::start(1).await;
    process.write_history().await;
    process.submit(pin(URL, 1)).await;
    let pinned = segments(&process).await;
    process.trim(34).await;
    process.compact().await;
    let puts = process.store().meter().usage(RequestKind::Put).requests;
    let compactor = process.compactor(Duration::ZERO);
    let _ = timeout(Duration::from_secs(280), compactor.run_forever(Duration::from_secs(10))).await;
    assert_eq!(process.store().meter().usage(RequestKind::Put).requests, puts);
    assert_eq!(segments(&process).await, pinned);
    let _ = timeout(Duration::from_secs(60), compactor.run_forever(Duration::from_secs(10))).await;
    assert_eq!(segments(&process).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_long_run_renews_its_pin() {
    let (world, process) = World::start(1).await;
    process.write(3).await;
    let (run, client) = world.new_run(KEEP_ONE, true).await;
    // Each attempt times out and is made again, so the run stays alive without getting anywhere.
    client.inject(|kind, key| {
        (kind == RequestKind::Put && key.starts_with("catalogs")).then_some(Fault::Delay(Duration::from_secs(3600)))
    });
    assert!(timeout(Duration::from_secs(900), run.run()).await.is_err());
    let live_pins = async || process.manifest.sync().await.unwrap().live_pins(process.manifest.host().now_ms()).count();
    assert_eq!(live_pins().await, 1);
    run.release_pin().await;
    assert_eq!(live_pins().await, 0);
}

#[tokio::test(start_paused = true)]
async fn collection_goes_on_while_backups_follow_each_other_without_a_pause() {
    for grace in [Duration::ZERO, Duration::from_secs(5)] {
        let (_world, process) = World::start(1).await;
        process.write_history().await;
        let first = segments(&process).await;
        for run in 0..6 {
            process.submit(pin(URL, run)).await;
            let pinned = Manifest::frozen(process.store().clone(), (*process.manifest.snapshot()).clone());
            process.trim(process.end_offset().await).await;
            process.write(3).await;
            sleep(grace).await;
            process.compactor(grace).run_once().await.unwrap();
            assert_records(&pinned).await;
        }
        assert!(!segments(&process).await.iter().any(|key| first.contains(key)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_lists_too_many_backups_is_backed_up_with_a_warning_until_one_is_forgotten() {
    let (world, process) = World::start(1).await;
    for number in 0..MAX_BACKUP_DESTINATIONS {
        process.submit(pin(&format!("/backups/{number}"), 1)).await;
    }
    assert!(world.back_up(KEEP_ONE).await.unwrap().warnings[0].contains("--forget"));
    process.submit(Request::ForgetBackup("/backups/0".into())).await;
    assert_eq!(world.back_up(KEEP_ONE).await.unwrap().warnings, [""; 0]);
    assert_eq!(world.open(&world.log).await.manifest.snapshot().backup_destinations().count(), MAX_BACKUP_DESTINATIONS);
}

//! Runs that overlap, meet faults and are killed, beside a writer and a compactor that has no grace period.

use std::cell::Cell;

use rand::prelude::*;
use siltlog_store::faulty::seeds;

use super::*;

const RUNS: usize = 6;

/// Makes runs one after another, and asserts that each finished one has what was acknowledged before it began.
async fn back_up_repeatedly(world: &World, seed: u64, acknowledged: &Cell<i64>) {
    let mut rng = StdRng::seed_from_u64(seed);
    for _ in 0..RUNS {
        let keep = KeepPolicy { last: rng.random_range(1..3), ..KEEP_ONE };
        let (run, client) = world.new_run(keep, rng.random()).await;
        let mut faults = StdRng::from_rng(&mut rng);
        client.inject(move |kind, key| {
            let delay = Duration::from_millis(faults.random_range(0..3000));
            let mut choices = vec![Fault::Refuse, Fault::LoseReply, Fault::Delay(delay)];
            choices.extend((kind == RequestKind::Put).then_some(Fault::LandLate(delay)));
            choices.extend((kind == RequestKind::Put && key.starts_with("catalogs")).then_some(Fault::Conflict));
            let rate = if key.starts_with("catalogs") { 0.3 } else { 0.05 };
            faults.random_bool(rate).then(|| *choices.choose(&mut faults).unwrap())
        });
        let (before, lifetime_ms) =
            (acknowledged.get(), if rng.random() { rng.random_range(0..3000) } else { 600_000 });
        if let Ok(outcome) = timeout(Duration::from_millis(lifetime_ms), run.run()).await {
            let point = outcome.unwrap().point;
            // The other process may have dropped the point already.
            if let Ok(contents) = world.backup().read_point(&point).await {
                assert!(contents.state.any_partition(topic(), 0).unwrap().end_offset().0 >= before, "seed {seed}");
            }
        }
    }
}

/// The offset to which the partition is trimmed once it has this many records.
fn trimmed(end_offset: i64) -> i64 {
    (end_offset - 20).max(0)
}

#[test]
fn every_point_is_whole_at_every_moment() {
    for seed in seeds(0..8) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(run_seed(seed));
    }
}

async fn run_seed(seed: u64) {
    let ((world, process), acknowledged) = (World::start(seed).await, Cell::new(0));
    let load = async {
        loop {
            process.write(4).await;
            acknowledged.set(process.end_offset().await);
            process.trim(trimmed(acknowledged.get())).await;
            process.compact().await;
            sleep(Duration::from_secs(1)).await;
        }
    };
    let checks = async {
        loop {
            sleep(Duration::from_millis(700)).await;
            match world.backup().check(&world.points().await, &copy_options()).await {
                Ok(report) => assert!(report.damage.is_empty(), "seed {seed}: {:?}", report.damage),
                Err(error) => assert!(matches!(error, BackupError::Conflict), "seed {seed}: {error}"),
            }
        }
    };
    let runs = [0, 1].map(|number| back_up_repeatedly(&world, seed * 2 + number, &acknowledged));
    tokio::select! {
        biased;
        _ = futures_util::future::join_all(runs) => {}
        _ = load => {}
        _ = checks => {}
    }
    for point in world.points().await {
        world.restore(&point).await.assert_whole().await;
    }
    // Once the late writes have landed, one run leaves nothing of the earlier ones.
    sleep(Duration::from_secs(5)).await;
    let point = world.back_up(KEEP_ONE).await.unwrap().point;
    assert!(world.restore(&point).await.assert_whole().await.end >= acknowledged.get());
    let count = async |folder| world.backup().store.list(folder, "").await.unwrap().len() as u64;
    assert_eq!((count(keys::OBJECTS).await, count(keys::POINTS).await), (point.objects, 2), "seed {seed}");
}

//! Seeded runs in which two mirrors are killed at random, beside a compactor, while the source keeps changing.

use rand::prelude::*;
use siltlog_store::faulty::{Fault, seeds};

use super::*;

const BUSY_TIME: Duration = Duration::from_secs(25);

#[tokio::test(start_paused = true)]
async fn with_every_seed_a_copy_ends_up_with_what_its_source_has() {
    for seed in seeds(0..20) {
        println!("seed {seed}");
        run(seed).await;
    }
}

async fn run(seed: u64) {
    let world = World::new(seed).await;
    let tombstones = ("delete.retention.ms", ["0", "86400000"][seed as usize / 2 % 2]);
    world.source.lock().create("plain", 2, &[]);
    world.source.lock().create("trimmed", 1, &[]);
    world.source.lock().create("compacted", 2, &[COMPACT, tombstones, ("min.cleanable.dirty.ratio", "0.1")]);
    world.source.lock().fault_rate = 0.1;
    // Without key compaction here, an aborted record that has lost its marker at the source stays to be seen.
    let base = match seed % 3 {
        0 => MirrorOptions::default(),
        1 => with_config("cleanup.policy", "delete"),
        _ => with_config("retention.bytes", "-1"),
    };
    let options = MirrorOptions { accepts_loss: true, refresh_interval: Duration::from_secs(2), ..base };
    let busy = async {
        let mirrors = [1, 2].map(|number| kill_mirrors(&world, seed * 3 + number, &options));
        tokio::join!(biased; change_source(&world, seed), futures_util::future::join_all(mirrors), compact(&world));
    };
    timeout(BUSY_TIME, busy).await.unwrap_err();
    world.source.lock().end_transactions(START_MS);
    let report = world.run(options).await;
    assert!(!report.has_problem() && report.lag() == 0, "{report:?}");
    world.assert_copied().await;
    world.compact(Duration::ZERO).await;
    world.assert_copied().await;
}

async fn change_source(world: &World, seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    loop {
        sleep(Duration::from_millis(rng.random_range(0..100))).await;
        let mut source = world.source.lock();
        match rng.random_range(0..100) {
            0..8 => source.topic("compacted").partitions.iter_mut().for_each(|log| log.clean(false)),
            8..10 => {
                let log = &mut source.topic("trimmed").partitions[0];
                log.trim(Offset(rng.random_range(0..=log.offsets().stable_offset.0)));
            }
            10 => source.topic("plain").partitions.push(Default::default()),
            11 => source.topic("plain").partitions[0].change_leader(),
            _ => source.step(["plain", "trimmed", "compacted", "compacted"].choose(&mut rng).unwrap(), START_MS),
        }
    }
}

async fn kill_mirrors(world: &World, seed: u64, options: &MirrorOptions) {
    let mut rng = StdRng::seed_from_u64(seed);
    loop {
        let (client, mut fault_rng) = (world.client(), StdRng::seed_from_u64(rng.random()));
        let memory_bytes = *[2000, 20_000, MEMORY_BYTES].choose(&mut rng).unwrap();
        let options = MirrorOptions { follows: rng.random(), memory_bytes, ..options.clone() };
        let mirror = Mirror::new(open(&client).await, world.source.clone(), options).unwrap();
        let (late, delay) = (Fault::LandLate(Duration::from_secs(1)), Fault::Delay(Duration::from_millis(200)));
        let faults = [Fault::Refuse, Fault::LoseReply, late, delay, delay];
        client.inject(move |_, _| fault_rng.random_bool(0.1).then(|| *faults.choose(&mut fault_rng).unwrap()));
        if let Ok(ended) = timeout(Duration::from_millis(rng.random_range(0..4000)), mirror.run()).await {
            assert!(ended.as_ref().is_ok_and(|report| !report.has_problem()), "{ended:?}");
        }
        assert_eq!(mirror.report().stopped().next(), None);
        drop(mirror);
        sleep(Duration::from_millis(rng.random_range(0..6000))).await;
    }
}

async fn compact(world: &World) {
    for gc_grace in [GRACE, GRACE, Duration::ZERO].into_iter().cycle() {
        sleep(Duration::from_secs(4)).await;
        if let Ok(summary) = world.compactor(gc_grace).run_once().await {
            assert!(summary.problems.is_empty(), "{:?}", summary.problems);
        }
    }
}

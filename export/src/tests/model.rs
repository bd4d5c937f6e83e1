//! Checks the export against a model. Runs take random ranges, and are killed, overlapped and given store faults, while
//! a producer and a compactor are at work.

use std::cell::RefCell;
use std::collections::BTreeSet;

use rand::prelude::*;
use siltlog_store::faulty::seeds;

use super::*;

fn place(rng: &mut StdRng, open: OffsetSpec) -> OffsetSpec {
    match rng.random_range(0..4) {
        0 => OffsetSpec::Offset(Offset(rng.random_range(0..60))),
        1 => OffsetSpec::Time(PAST_MS + rng.random_range(0..9) * DAY_MS / 2),
        _ => open,
    }
}

fn is_in(row: &Row, options: &ExportOptions) -> bool {
    let is_before = |place| match place {
        OffsetSpec::Offset(offset) => row.offset < offset.0,
        OffsetSpec::Time(time_ms) => row.timestamp_ms < time_ms,
        place => place == OffsetSpec::End,
    };
    !is_before(options.from)
        && is_before(options.until)
        && options.partition.is_none_or(|chosen| chosen == row.partition)
}

async fn produce(world: &World, rng: &mut StdRng, log: &RefCell<Vec<Row>>) {
    for _ in 0..rng.random_range(0..6) {
        let centre = rng.random_range(0..8);
        let mut row = |_| {
            let timestamp_ms = PAST_MS + (centre + rng.random_range(-1..=1)) * DAY_MS / 2 + rng.random_range(-1..=1);
            row(timestamp_ms, &format!("k{}", rng.random_range(0..12)), Some(&format!("v{}", rng.random::<u64>())))
        };
        let mut rows: Vec<_> = (0..6).map(&mut row).collect();
        rows.truncate(rng.random_range(1..=6));
        rows[0].value.take_if(|_| rng.random_bool(0.3));
        let written = world.write(rng.random_range(0..3), &rows).await;
        log.borrow_mut().extend(written);
    }
}

/// Makes an exporter whose requests to the destination sometimes fail, stall or land late.
fn flaky(world: &World, seed: u64) -> Exporter {
    let (exporter, mut rng) = (world.exporter(), StdRng::seed_from_u64(seed));
    exporter.target.inject(move |kind, _| match rng.random_range(0..60) {
        0 => Some(Fault::Refuse),
        1 => Some(Fault::LoseReply),
        2 | 3 => Some(Fault::Delay(Duration::from_millis(rng.random_range(0..400)))),
        4 if kind == RequestKind::Put => Some(Fault::LandLate(Duration::from_millis(rng.random_range(0..400)))),
        _ => None,
    });
    exporter
}

/// Runs a flaky export and kills it after a random time. Returns whether it finished first.
pub async fn run_or_die(world: &World, options: &ExportOptions, seed: u64, longest_life_ms: u64) -> bool {
    let life = Duration::from_millis(StdRng::seed_from_u64(seed).random_range(0..longest_life_ms));
    tokio::time::timeout(life, flaky(world, seed).run(options)).await.map(Result::unwrap).is_ok()
}

#[tokio::test(start_paused = true)]
async fn no_record_is_ever_there_twice_and_a_run_that_ends_leaves_none_of_its_range_out() {
    let (mut killed, mut ended) = (0, 0);
    for seed in seeds(0..30) {
        println!("seed {seed}");
        let (world, log, mut rng) = (World::new(3, &[]).await, RefCell::new(Vec::new()), StdRng::seed_from_u64(seed));
        let (mut due, mut requested) = (BTreeSet::new(), Vec::new());
        for _ in 0..8 {
            produce(&world, &mut rng, &log).await;
            let before = log.borrow().clone();
            let pair = [(); 2].map(|()| {
                let (from, until) = (place(&mut rng, OffsetSpec::Start), place(&mut rng, OffsetSpec::End));
                ExportOptions { from, until, partition: rng.random_bool(0.1).then_some(1), ..options() }
            });
            let (seeds, compacts): ([u64; 2], bool) = rng.random();
            let (first, second, (), ()) = tokio::join!(
                run_or_die(&world, &pair[0], seeds[0], 1200),
                run_or_die(&world, &pair[1], seeds[1], 1200),
                produce(&world, &mut rng, &log),
                async {
                    if compacts {
                        world.compact().await
                    }
                },
            );
            for (options, has_ended) in pair.into_iter().zip([first, second]) {
                due.extend(before.iter().filter(|row| has_ended && is_in(row, &options)).cloned());
                *if has_ended { &mut ended } else { &mut killed } += 1;
                requested.push(options);
            }
            let rows = world.rows().await;
            assert!(rows.is_sorted_by(|a, b| a < b), "a record is there twice");
            assert!(due.iter().all(|row| rows.contains(row)), "a record is missing");
            assert!(rows.iter().all(|row| requested.iter().any(|options| is_in(row, options))), "nobody asked for it");
        }
        sleep(Duration::from_secs(1)).await;
        world.export(&options()).await.unwrap();
        log.borrow_mut().sort();
        assert_eq!(world.rows().await, log.take());
        assert_eq!(world.keys("_siltlog/staged").await, [""; 0]);
    }
    assert!(killed > ended / 5 && ended > killed / 5, "{killed} were killed and {ended} ended");
}

#[tokio::test(start_paused = true)]
async fn a_table_of_latest_values_is_the_state_at_one_point_or_is_refused() {
    let (mut refused, mut made) = (0, 0);
    for seed in seeds(0..30) {
        println!("seed {seed}");
        let config = [COMPACT, ("delete.retention.ms", "0")];
        let (world, mut rng) = (World::new(1, &config[..seed as usize % 3]).await, StdRng::seed_from_u64(seed));
        let log = RefCell::new(Vec::<Row>::new());
        let produce = async |rng: &mut StdRng| {
            for _ in 0..rng.random_range(1..12) {
                let timestamp_ms = PAST_MS + (log.borrow().len() as i64 + rng.random_range(-3..3)) * DAY_MS / 20;
                let value = rng.random_bool(0.7).then(|| format!("v{}", rng.random::<u32>()));
                let written = world
                    .write(0, &[row(timestamp_ms, &format!("k{}", rng.random_range(0..25)), value.as_deref())])
                    .await;
                log.borrow_mut().extend(written);
            }
        };
        for _ in 0..8 {
            produce(&mut rng).await;
            let options = ExportOptions { until: place(&mut rng, OffsetSpec::End), latest_per_key: true, ..options() };
            let (least_count, (seed, compacts)) = (log.borrow().len(), rng.random());
            let killed = ExportOptions { until: OffsetSpec::End, ..options.clone() };
            run_or_die(&world, &killed, seed, 1200).await;
            let (outcome, ()) = tokio::join!(world.export(&options), async {
                produce(&mut rng).await;
                if compacts {
                    world.compact().await;
                }
            });
            if matches!(outcome, Err(ExportError::CompactedPastUntil { .. })) && options.until != OffsetSpec::End {
                refused += 1;
                continue;
            }
            outcome.unwrap();
            made += 1;
            let (rows, log) = (world.rows().await, log.borrow());
            let state_at = |count: usize| {
                let seen = log[..count].iter().filter(|row| is_in(row, &options));
                let latest: BTreeMap<_, _> = seen.map(|row| (&row.key, row)).collect();
                Vec::from_iter(latest.into_values().filter(|row| row.value.is_some()).cloned().collect::<BTreeSet<_>>())
            };
            assert!((least_count..=log.len()).any(|count| state_at(count) == rows), "{rows:?} was never the state");
        }
    }
    assert!(refused > 0 && made > refused, "{refused} were refused and {made} made");
}

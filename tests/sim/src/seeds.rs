//! The tests that run the simulation: every seed must pass, and without any one guard some seed must fail.

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_guards::Guard;
use siltlog_store::faulty::seeds;

use crate::mirror::with_mirror;
use crate::process::Roles;
use crate::run::run;
use crate::tables::with_tables;
use crate::world::RunConfig;

/// Changes the configuration that a seed has drawn, to make one kind of failure more likely.
type Bias = fn(&mut RunConfig);

/// Each row has a guard, the bias under which a run is likely to need it, and a part of the message with which a run
/// fails without it. `docs/testing.md` has the same table.
const GUARDS: [(Guard, Bias, &str); 36] = [
    (Guard::ReadsSlot, unbiased, "a commit that is not in the chain"),
    (Guard::WinnerChecksRetired, eager_retirement, "two records have one offset"),
    (Guard::FollowerChecksRetired, eager_retirement, "a commit that is not in the chain"),
    (Guard::ChecksParent, corrupt_reads, "a commit that is not in the chain"),
    (Guard::DecidesInOrder, unbiased, "a batch is at two offsets"),
    (Guard::RefusalIsFact, racing_writers, "a batch was refused and yet stored"),
    (Guard::RefusesBelowFloor, unbiased, "a consumer cannot read"),
    (Guard::NewSessionWaits, eager_retirement, "a batch has overtaken another"),
    (Guard::ResendsOnlyIdempotent, eager_retirement, "a batch is at two offsets"),
    (Guard::ChecksBlocks, corrupt_reads, "damaged records were served"),
    (Guard::ChecksSwapInputs, unbiased, "it replaces offsets that are not whole extents"),
    (Guard::KeepsDeletedTopics, unbiased, "was deleted while it held records"),
    (Guard::CollectsBelowFloor, unbiased, "was deleted while it held records"),
    (Guard::CheckpointsBeforeRetiring, no_checkpoints, "is missing, though manifest/retired"),
    (Guard::RetiresInOrder, eager_retirement, "a commit that is not in the chain"),
    (Guard::RetiresBeforeDeleting, eager_retirement, "an acknowledged record is past a node's latest offset"),
    (Guard::HonoursPins, backups, "was deleted while a backup had pinned it"),
    (Guard::ChecksCopies, backups_with_corrupt_reads, "a point is damaged"),
    (Guard::FencesMembers, unbiased, "a member committed after its partition was another's"),
    (Guard::FencesCoordinators, unbiased, "an offset has gone back"),
    (Guard::HonoursHolds, unbiased, "retention has passed a hold"),
    (Guard::FencesProducers, unbiased, "a transaction has committed another's records"),
    (Guard::RefusesLateRequests, unbiased, "a transaction was committed unasked"),
    (Guard::CompactsOnlyStable, unbiased, "a consumer skipped a committed record"),
    (Guard::ChecksClock, unbiased, "records were removed before their time"),
    (Guard::WaitsForWriters, first_format_level, "the level was raised over a writer"),
    (Guard::RechecksSchemas, unbiased, "a version is incompatible with the one before it"),
    (Guard::MirrorsAboveFloor, slow_mirrors, "a mirror has committed a segment that may be collected"),
    (Guard::MirrorChecksEpoch, with_mirror, "a copy has a record that its source does not"),
    (Guard::ErasesDeadBytes, with_erasures, "a live segment still has erased records"),
    (Guard::RetentionWaitsForTables, with_tables, "a table lacks a record of a limited topic"),
    (Guard::CompactionWaitsForTables, with_tables, "a table lacks a record of a compacted topic"),
    (Guard::TableReadsVersion, with_tables, "a table reports a version that was never committed"),
    (Guard::TableChecksRetired, paused_table_owners, "the hint names a version that was never committed"),
    (Guard::TableSweepsBelowFloor, with_tables, "was deleted while a table needed it"),
    (Guard::TableErasesSnapshots, with_tables, "a table reports an erasure whose files remain"),
];
/// How many seeds are tried in the search for one that needs a guard.
const SEARCHED_SEEDS: u64 = 1000;
const MAX_FAILURES: usize = 5;

fn unbiased(_: &mut RunConfig) {}

/// Volumes are retired as early as possible, while processes are often paused just before a write.
fn eager_retirement(config: &mut RunConfig) {
    (config.gc_grace, config.volume_commits, config.pause_at_write_rate) = (Duration::ZERO, 3, 0.04);
    config.node_roles.push(Roles { writes: false, reads: false, compacts: true });
}

/// Three more compactors compete for the same jobs.
fn many_compactors(config: &mut RunConfig) {
    config.node_roles.extend([Roles { writes: false, reads: false, compacts: true }; 3]);
}

/// No checkpoint can be written while the faults last, and the compactor has no grace period.
fn no_checkpoints(config: &mut RunConfig) {
    (config.gc_grace, config.refuses_checkpoints) = (Duration::ZERO, true);
}

/// Most calls between peers fail, so writers cannot rely on the sequencer and race each other for slots.
fn racing_writers(config: &mut RunConfig) {
    (config.peer_fault_rate, config.latency_ms) = (0.8, 30);
}

fn corrupt_reads(config: &mut RunConfig) {
    config.corrupt_read_rate = 0.05;
}

/// The store is backed up, and the clocks can be relied on to tell whether a pin has expired.
fn backups(config: &mut RunConfig) {
    (config.has_backups, config.has_store_clock, config.all_clocks_jump) = (true, true, false);
    config.starts_at_first_level = false;
}

fn backups_with_corrupt_reads(config: &mut RunConfig) {
    (config.has_backups, config.corrupt_read_rate, config.inline_bytes) = (true, 0.1, 0);
}

fn first_format_level(config: &mut RunConfig) {
    config.starts_at_first_level = true;
}

/// An operator erases keys, on a store that allows it from the start. There are no backups, since a killed one's
/// pin could outlast the run, and keep an erasure from being collected.
fn with_erasures(config: &mut RunConfig) {
    (config.has_erasures, config.starts_at_first_level, config.has_backups) = (true, false, false);
}

/// Several compactors are often paused just before a write, and their uploads outlast the pause.
fn erasures_beside_slow_compactors(config: &mut RunConfig) {
    with_erasures(config);
    many_compactors(config);
    (config.gc_grace, config.pause_at_write_rate) = (Duration::from_secs(4), 0.03);
}

/// Processes that keep tables are often paused just as they commit, and little else goes wrong.
fn paused_table_owners(config: &mut RunConfig) {
    with_tables(config);
    (config.pause_at_version_rate, config.pause_at_write_rate, config.latency_ms) = (0.08, 0.0, 3);
    (config.error_rate, config.stall_rate, config.kill_at_write_rate) = (0.0, 0.0, 0.0);
}

/// Mirrors are often paused between an upload and its commit, while the floor is raised as early as possible.
fn slow_mirrors(config: &mut RunConfig) {
    with_mirror(config);
    eager_retirement(config);
}

/// Runs one seed, and returns its panic message if it fails.
fn failure_message(seed: u64, bias: fn(&mut RunConfig), disabled_guard: Option<Guard>) -> Option<String> {
    let panic = catch_unwind(|| run(seed, bias, disabled_guard)).err()?;
    let text = panic.downcast_ref::<String>().cloned().or_else(|| Some(panic.downcast_ref::<&str>()?.to_string()));
    Some(text.unwrap_or_default())
}

/// Runs `check` for each number, on every core, and fails with the first few messages that it returns.
fn in_parallel(numbers: Range<u64>, check: impl Fn(u64) -> Option<String> + Sync) {
    let (next, failures) = (AtomicU64::new(numbers.start), Mutex::new(Vec::new()));
    let work = || {
        while let Some(number) = Some(next.fetch_add(1, SeqCst)).filter(|number| numbers.contains(number))
            && failures.lock().len() < MAX_FAILURES
        {
            let found = check(number);
            failures.lock().extend(found);
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    assert!(failures.lock().is_empty(), "\n{}", failures.into_inner().join("\n"));
}

/// `SILTLOG_GUARD_OFF` names a guard to switch off, which shows the seeds that fail without it.
#[test]
fn every_seed_keeps_the_invariants_and_makes_progress() {
    let find_guard = |name: String| GUARDS.into_iter().find(|row| format!("{:?}", row.0) == name).expect("a guard");
    let (seeds, row) = (seeds(0..30), std::env::var("SILTLOG_GUARD_OFF").ok().map(find_guard));
    // Four seeds in ten run as drawn, and the others under one of the biases.
    let biases: [Bias; 10] = [
        unbiased,
        unbiased,
        unbiased,
        unbiased,
        many_compactors,
        eager_retirement,
        no_checkpoints,
        racing_writers,
        corrupt_reads,
        first_format_level,
    ];
    let (disabled_guard, bias) =
        (row.map(|row| row.0), |seed: u64| row.map_or(biases[seed as usize % biases.len()], |row| row.1));
    in_parallel(seeds.clone(), |seed| {
        failure_message(seed, bias(seed), disabled_guard).map(|text| format!("`tests/simulate {seed}` fails: {text}"))
    });
    println!("{} seeds passed", seeds.end - seeds.start);
}

#[test]
fn with_every_seed_each_version_of_a_table_is_a_prefix_of_its_topic() {
    // These runs take longer than the others, so only a fifth of the seeds have one.
    let seeds = Vec::from_iter(seeds(0..30).filter(|seed| seed % 5 == 0));
    in_parallel(0..seeds.len() as u64, |index| {
        let seed = seeds[index as usize];
        let bias = if seed % 3 == 0 { paused_table_owners } else { with_tables };
        failure_message(seed, bias, None).map(|text| format!("`tests/simulate {seed}` fails with tables: {text}"))
    });
}

#[test]
fn with_every_seed_a_mirror_copies_exactly_what_its_source_has() {
    let seeds = Vec::from_iter(seeds(0..30).filter(|seed| seed % 5 == 1));
    in_parallel(0..seeds.len() as u64, |index| {
        let seed = seeds[index as usize];
        let bias = if seed % 3 == 0 { slow_mirrors } else { with_mirror };
        failure_message(seed, bias, None).map(|text| format!("`tests/simulate {seed}` fails with a mirror: {text}"))
    });
}

#[test]
fn with_every_seed_an_erasure_removes_its_records_and_no_others() {
    // Only a fifth of the seeds have such a run.
    let seeds = Vec::from_iter(seeds(0..30).filter(|seed| seed % 5 == 1));
    in_parallel(0..seeds.len() as u64, |index| {
        let seed = seeds[index as usize];
        let bias = if seed % 3 == 0 { erasures_beside_slow_compactors } else { with_erasures };
        failure_message(seed, bias, None).map(|text| format!("`tests/simulate {seed}` fails with erasures: {text}"))
    });
}

#[test]
fn a_seed_replays_exactly() {
    let runs: [(u64, Bias); 5] = [(5, with_mirror), (1, unbiased), (2, unbiased), (3, unbiased), (4, with_tables)];
    let fingerprints = move || runs.map(|(seed, bias)| run(seed, bias, None));
    let first = fingerprints();
    assert_eq!(first, std::thread::spawn(fingerprints).join().unwrap());
    assert_ne!(first[0], first[1]);
}

/// The test searches for a failing seed and does not name one, because any change to the code changes what each seed
/// does.
#[test]
#[ignore = "slow: tests/run --full"]
fn without_any_one_guard_a_seed_fails() {
    let manual = include_str!("../../../docs/testing.md");
    in_parallel(0..GUARDS.len() as u64, |row| {
        let (guard, bias, message) = GUARDS[row as usize];
        assert!(manual.contains(&format!("| `{guard:?}` | {message} |")), "docs/testing.md lacks {guard:?}");
        let fails_as_expected =
            |seed: &u64| failure_message(*seed, bias, Some(guard)).is_some_and(|text| text.contains(message));
        let Some(seed) = seeds(0..SEARCHED_SEEDS).find(fails_as_expected) else {
            return Some(format!("without {guard:?}, no seed reports that {message}"));
        };
        println!("without {guard:?}, seed {seed} fails");
        failure_message(seed, bias, None).map(|text| format!("seed {seed} fails with {guard:?} too: {text}"))
    });
}

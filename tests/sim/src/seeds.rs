//! The tests: which seeds must pass, and which must fail.

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use siltlog_guards::Guard;
use siltlog_store::faulty::seeds;

use crate::process::Roles;
use crate::run::run;
use crate::world::Plan;

type Adjust = fn(&mut Plan);

/// Each guard, what makes a run likely to need it, and how a run fails without it. `docs/testing.md` has the same table.
const GUARDS: [(Guard, Adjust, &str); 24] = [
    (Guard::ReadsSlot, usual, "a commit that is not in the chain"),
    (Guard::WinnerChecksRetired, retiring, "two records have one offset"),
    (Guard::FollowerChecksRetired, retiring, "a commit that is not in the chain"),
    (Guard::ChecksParent, lying, "a commit that is not in the chain"),
    (Guard::DecidesInOrder, usual, "a batch is at two offsets"),
    (Guard::RefusalIsFact, racing, "a batch was refused and yet stored"),
    (Guard::RefusesBelowFloor, usual, "a consumer cannot read"),
    (Guard::NewSessionWaits, retiring, "a batch has overtaken another"),
    (Guard::ResendsOnlyIdempotent, retiring, "a batch is at two offsets"),
    (Guard::ChecksBlocks, lying, "damaged records were served"),
    (Guard::ChecksSwapInputs, usual, "it replaces offsets that are not whole extents"),
    (Guard::KeepsDeletedTopics, usual, "was deleted while it held records"),
    (Guard::CollectsBelowFloor, usual, "was deleted while it held records"),
    (Guard::CheckpointsBeforeRetiring, unsaved, "is missing, though manifest/retired"),
    (Guard::RetiresInOrder, retiring, "a commit that is not in the chain"),
    (Guard::RetiresBeforeDeleting, retiring, "an acknowledged record is past a node's latest offset"),
    (Guard::FencesMembers, usual, "a member committed after its partition was another's"),
    (Guard::FencesCoordinators, usual, "an offset has gone back"),
    (Guard::HonoursHolds, usual, "retention has passed a hold"),
    (Guard::FencesProducers, usual, "a transaction has committed another's records"),
    (Guard::RefusesLateRequests, usual, "a transaction was committed unasked"),
    (Guard::CompactsOnlyStable, usual, "a consumer skipped a committed record"),
    (Guard::ChecksClock, usual, "records were removed before their time"),
    (Guard::WaitsForWriters, upgrading, "the level was raised over a writer"),
];
const SEARCHED_SEEDS: u64 = 1000;
const MAX_FAILURES: usize = 5;

fn usual(_: &mut Plan) {}

/// Processes are paused on the brink of their writes, while their volumes are retired.
fn retiring(plan: &mut Plan) {
    (plan.gc_grace, plan.volume_commits, plan.untimely_pauses) = (Duration::ZERO, 3, 0.04);
    plan.servers.push(Roles { writes: false, reads: false, compacts: true });
}

fn unsaved(plan: &mut Plan) {
    (plan.gc_grace, plan.refuses_checkpoints) = (Duration::ZERO, true);
}

/// Writers cannot rely on the sequencer, and so commit against each other.
fn racing(plan: &mut Plan) {
    (plan.bad_calls, plan.latency_ms) = (0.8, 30);
}

fn lying(plan: &mut Plan) {
    plan.lies = 0.05;
}

fn upgrading(plan: &mut Plan) {
    plan.starts_at_first_level = true;
}

fn failure(seed: u64, adjust: fn(&mut Plan), off: Option<Guard>) -> Option<String> {
    let panic = catch_unwind(|| run(seed, adjust, off)).err()?;
    let text = panic.downcast_ref::<String>().cloned().or_else(|| Some(panic.downcast_ref::<&str>()?.to_string()));
    Some(text.unwrap_or_default())
}

/// Runs `check` for each number on every core, and fails with the first few complaints that it returns.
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

/// `SILTLOG_GUARD_OFF` names a guard to go without, to see the seeds that notice.
#[test]
fn every_seed_keeps_the_invariants_and_makes_progress() {
    let named = |name: String| GUARDS.into_iter().find(|row| format!("{:?}", row.0) == name).expect("a guard");
    let (seeds, row) = (seeds(0..30), std::env::var("SILTLOG_GUARD_OFF").ok().map(named));
    let adjusts: [Adjust; 10] = [usual, usual, usual, usual, usual, retiring, unsaved, racing, lying, upgrading];
    let (off, adjust) =
        (row.map(|row| row.0), |seed: u64| row.map_or(adjusts[seed as usize % adjusts.len()], |row| row.1));
    in_parallel(seeds.clone(), |seed| {
        failure(seed, adjust(seed), off).map(|text| format!("`tests/simulate {seed}` fails: {text}"))
    });
    println!("{} seeds passed", seeds.end - seeds.start);
}

#[test]
fn a_seed_replays_exactly() {
    let fingerprints = |seeds: [u64; 3]| seeds.map(|seed| run(seed, usual, None));
    let first = fingerprints([1, 2, 3]);
    assert_eq!(first, std::thread::spawn(move || fingerprints([1, 2, 3])).join().unwrap());
    assert_ne!(first[0], first[1]);
}

/// It searches, since any change of the code changes what each seed does.
#[test]
fn without_any_one_guard_a_seed_fails() {
    let manual = include_str!("../../../docs/testing.md");
    in_parallel(0..GUARDS.len() as u64, |row| {
        let (guard, adjust, how) = GUARDS[row as usize];
        assert!(manual.contains(&format!("| `{guard:?}` | {how} |")), "docs/testing.md lacks {guard:?}");
        let notices = |seed: &u64| failure(*seed, adjust, Some(guard)).is_some_and(|text| text.contains(how));
        let Some(seed) = seeds(0..SEARCHED_SEEDS).find(notices) else {
            return Some(format!("without {guard:?}, no seed reports that {how}"));
        };
        println!("without {guard:?}, seed {seed} fails");
        failure(seed, adjust, None).map(|text| format!("seed {seed} fails with {guard:?} too: {text}"))
    });
}

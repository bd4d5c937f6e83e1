//! The tests: which seeds must pass, and which must fail.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;
use siltlog_store::Guard;
use siltlog_store::faulty::seeds;

use crate::run::run;

/// Each guard, a seed that fails without it, and how. `docs/testing.md` has the same table.
const GUARDS: [(Guard, u64, &str); 22] = [
    (Guard::ReadsSlot, 3, "a commit that is not in the chain"),
    (Guard::WinnerChecksMarker, 153, "two records have one offset"),
    (Guard::FollowerChecksMarker, 1, "two records have one offset"),
    (Guard::ChecksParent, 28, "a commit that is not in the chain"),
    (Guard::TakesInTurn, 12, "a batch is at two offsets"),
    (Guard::RefusalIsFact, 9, "a batch was refused and yet stored"),
    (Guard::RefusesBelowFloor, 26, "a consumer cannot read"),
    (Guard::NewSessionWaits, 16, "a batch has overtaken another"),
    (Guard::DoubtsMissedCommits, 14, "a batch is at two offsets"),
    (Guard::ChecksBlocks, 1, "damaged records were served"),
    (Guard::ChecksSwapInputs, 3, "it replaces offsets that are not whole extents"),
    (Guard::KeepsDeletedTopics, 5, "was deleted while it held records"),
    (Guard::CollectsBelowFloor, 10, "was deleted while it held records"),
    (Guard::CheckpointBeforeMarker, 21, "a process cannot open the store"),
    (Guard::MarkersInOrder, 244, "two records have one offset"),
    (Guard::MarkerBeforeDelete, 22, "an acknowledged record is past a node's latest offset"),
    (Guard::FencesMembers, 7, "a member committed after its partition was another's"),
    (Guard::FencesCoordinators, 7, "an offset has gone back"),
    (Guard::HonoursHolds, 1, "retention has passed a hold"),
    (Guard::FencesProducers, 10, "a transaction has committed another's records"),
    (Guard::RefusesLateRequests, 25, "a transaction was committed unasked"),
    (Guard::CompactsOnlyStable, 0, "a consumer skipped a committed record"),
];
const MAX_FAILURES: usize = 5;

fn failure(seed: u64, off: Option<Guard>) -> Option<String> {
    let panic = catch_unwind(|| run(seed, off)).err()?;
    let text = panic.downcast_ref::<String>().cloned().or_else(|| Some(panic.downcast_ref::<&str>()?.to_string()));
    Some(text.unwrap_or_default())
}

/// `SILTLOG_GUARD_OFF` names a guard to go without, to find the seeds that notice.
#[test]
fn every_seed_keeps_the_invariants_and_makes_progress() {
    let named =
        |name: String| GUARDS.iter().map(|row| row.0).find(|guard| format!("{guard:?}") == name).expect("a guard");
    let (seeds, off) = (seeds(0..30), std::env::var("SILTLOG_GUARD_OFF").ok().map(named));
    let (next, failures) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, SeqCst)).filter(|seed| seeds.contains(seed))
            && failures.lock().len() < MAX_FAILURES
        {
            let found = failure(seed, off).map(|text| format!("`tests/simulate {seed}` fails: {text}"));
            failures.lock().extend(found);
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    assert!(failures.lock().is_empty(), "\n{}", failures.into_inner().join("\n"));
    println!("{} seeds passed", seeds.end - seeds.start);
}

#[test]
fn a_seed_replays_exactly() {
    let fingerprints = |seeds: [u64; 3]| seeds.map(|seed| run(seed, None));
    let first = fingerprints([1, 2, 3]);
    assert_eq!(first, std::thread::spawn(move || fingerprints([1, 2, 3])).join().unwrap());
    assert_ne!(first[0], first[1]);
}

#[test]
fn without_any_one_guard_a_seed_fails() {
    let manual = include_str!("../../../docs/testing.md");
    for (guard, seed, how) in GUARDS {
        let advice = format!("`SILTLOG_GUARD_OFF={guard:?} tests/simulate` finds seeds that fail");
        let found = failure(seed, Some(guard));
        assert!(found.as_ref().is_some_and(|text| text.contains(how)), "seed {seed} gives {found:?}; {advice}");
        assert_eq!(failure(seed, None), None, "seed {seed} fails with {guard:?} too");
        assert!(manual.contains(&format!("| `{guard:?}` | {seed} | {how} |")), "docs/testing.md lacks {guard:?}");
    }
}

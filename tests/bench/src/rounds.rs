//! Runs cases in rounds, so that neither their order nor what one of them leaves behind favours any case.

use std::fmt::Debug;
use std::process::Command;

use siltlog_rig::Process;

/// Runs every case once in each round, and returns each case's samples. Odd rounds run the cases in reverse.
pub fn alternate<Case: Copy + Debug, T>(
    rounds: u32,
    cases: &[Case],
    run: impl Fn(Case, u32) -> T,
) -> Vec<(Case, Vec<T>)> {
    let mut results: Vec<_> = cases.iter().map(|case| (*case, Vec::new())).collect();
    for round in 0..rounds {
        let mut order: Vec<_> = results.iter_mut().collect();
        if round % 2 == 1 {
            order.reverse();
        }
        for (case, samples) in order {
            eprint!("round {} of {rounds}: {case:?} ", round + 1);
            samples.push(run(*case, round));
        }
    }
    results
}

/// Returns one case's samples from the results of [`alternate`]. A case that was not run has none.
pub fn samples_of<Case: PartialEq, T>(results: &[(Case, Vec<T>)], case: Case) -> &[T] {
    results.iter().find(|result| result.0 == case).map_or(&[], |result| &result.1)
}

/// Flushes the disk, so that a measurement's fsyncs do not pay for what was written or deleted before it.
pub fn sync_disk() {
    Process::run(&mut Command::new("sync"), []).success();
}

/// Runs `work` for all the items at once, each on a thread of its own.
pub fn in_threads<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|thread| thread.join().expect("a client's thread")).collect()
    })
}

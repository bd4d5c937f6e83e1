//! Which job a compactor is given.

use super::*;
use crate::claims::{ClaimId, Job, UpdateClaims};

fn id(compactor: u64) -> ClaimId {
    ClaimId { compactor, number: 0 }
}

impl Log {
    /// Asks for one of `candidates`, and returns the job that `compactor` is given.
    fn claim(&mut self, compactor: u64, update: UpdateClaims, candidates: &[Job]) -> Option<Job> {
        self.run(Request::UpdateClaims(UpdateClaims { id: id(compactor), candidates: candidates.to_vec(), ..update }));
        self.state.open_claims().find(|claim| claim.id == id(compactor)).map(|claim| claim.job.clone())
    }
}

#[test]
fn each_compactor_gets_the_first_job_that_is_neither_taken_nor_done_since_it_planned() {
    let mut log = Log::with_topic();
    let jobs = [Job::sealing(0..10), Job::sealing(9..20), Job::sealing(10..20), Job::rewriting([2.into(), 1.into()])];
    assert_eq!(log.claim(1, UpdateClaims::default(), &jobs), None, "a store at the first level took a claim");
    log.run(Request::RaiseFormatLevel(2));
    let plan = UpdateClaims { planned_at: log.state.next_slot(), ..UpdateClaims::default() };

    for (compactor, given) in [(1, 0), (2, 2), (3, 3)] {
        assert_eq!(log.claim(compactor, plan.clone(), &jobs).as_ref(), Some(&jobs[given]));
    }
    assert_eq!(log.claim(4, plan.clone(), &[Job::rewriting([1.into()])]), None);

    log.run(Request::UpdateClaims(UpdateClaims { finished: vec![id(1)], ..UpdateClaims::default() }));
    assert_eq!(log.claim(4, plan.clone(), &jobs), None);
    assert_eq!(log.claim(4, UpdateClaims { released: vec![id(3)], ..plan }, &jobs).as_ref(), Some(&jobs[3]));
    let later_plan = UpdateClaims { planned_at: log.state.next_slot(), ..UpdateClaims::default() };
    assert_eq!(log.claim(5, later_plan, &jobs).as_ref(), Some(&jobs[0]));
}

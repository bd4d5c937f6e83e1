//! What keeps the state and its checkpoints from growing out of hand.

use super::*;
use crate::access::{AccessChange, Acl, Acls, UserChange, Verifier};

#[test]
fn many_producers_space_checkpoints_out() {
    let mut log = Log::with_topic();
    log.run(append(1, (0..100_000).map(|id| batch(1, Some((id, 0, 0)))).collect()));
    let checkpoint_bytes = Checkpoint::from(&log.state).encoded_len() as u64;
    let closes = |log: &Log| log.draft(&[submission(9, 0, 0, append(2, vec![batch(1, None)]))]).closes_volume;
    while !closes(&log) {
        log.state.next_slot.index += 100;
    }
    assert!(checkpoint_bytes / log.state.next_slot.index < 1500, "{:?}", log.state.next_slot);
}

#[test]
fn a_user_or_an_acl_that_nobody_checked_is_refused() {
    let mut log = Log::with_topic();
    let user = UserChange { name: "u".into(), verifiers: vec![Verifier::default()], ..UserChange::default() };
    for change in [AccessChange::User(user), AccessChange::AddAcls(Acls { acls: vec![Acl::default()] })] {
        assert_eq!(log.run(change.into()).refusal(), Some(Refusal::Invalid));
    }
    assert_eq!((log.state.access().users().count(), log.state.access().acls().count()), (0, 0));
}

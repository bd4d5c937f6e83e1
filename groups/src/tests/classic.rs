//! Rebalances, timeouts and static members in the classic protocol.

use super::*;

fn of_instance(instance_id: &str) -> JoinGroup {
    JoinGroup { instance_id: Some(instance_id.into()), ..join("") }
}

#[test]
fn a_new_group_waits_while_members_keep_coming_and_then_has_one_generation() {
    let mut harness = Harness::new(3);
    let first = harness.send(MembershipRequest::Join(join("")));
    harness.wait(seconds(2));
    let second = harness.send(MembershipRequest::Join(join("")));
    harness.wait(seconds(3));
    assert!(harness.responses.is_empty());
    harness.wait(seconds(1));
    let [leader, follower] = [first, second].map(|request_id| harness.joined(request_id));
    assert_eq!((leader.generation, leader.members.len(), follower.members.len()), (1, 2, 0));

    let early = harness.sync(&follower);
    assert_eq!(harness.commit(&identity(&follower.member_id, 1), 0), Err(GroupError::Rebalancing));
    let late = harness.sync(&leader);
    assert_eq!([harness.synced(late), harness.synced(early)], [[topic_partition(0)], [topic_partition(1)]]);
    assert_eq!(harness.commits, 3);
}

#[test]
fn a_new_member_is_given_an_id_first_and_leaves_nothing_if_it_never_returns() {
    let mut harness = Harness::new(1);
    let join_without_id = || MembershipRequest::Join(JoinGroup { requires_known_member_id: true, ..join("") });
    let Err(GroupError::MemberIdRequired(id)) = harness.call(join_without_id()) else { panic!() };
    assert!(!harness.machine.is_idle());
    harness.wait(seconds(10));
    assert_eq!((harness.machine.is_idle(), harness.commits), (true, 0));
    assert_eq!(harness.call(MembershipRequest::Join(join(&id))), Err(GroupError::UnknownMember));

    let Err(GroupError::MemberIdRequired(id)) = harness.call(join_without_id()) else { panic!() };
    assert_eq!(harness.form_group([join(&id)])[0].member_id, id);
}

#[test]
fn heartbeats_and_commits_keep_a_member_without_a_write_and_silence_removes_it() {
    let mut harness = Harness::new(2);
    let [active, silent] = harness.form_group([join(""), join("")]);
    let commits = harness.commits;
    for _ in 0..20 {
        harness.wait(seconds(9));
        assert_eq!(harness.heartbeat(&active), Ok(()));
        harness.call(MembershipRequest::KeepAlive(silent.member_id.clone())).unwrap();
    }
    harness.wait(seconds(9));
    assert_eq!((harness.heartbeat(&active), harness.commits), (Ok(()), commits));
    harness.wait(seconds(1));
    assert_eq!(harness.heartbeat(&active), Err(GroupError::Rebalancing));
    assert_eq!(harness.heartbeat(&silent), Err(GroupError::UnknownMember));
    assert_eq!([harness.commit(&silent, 1), harness.commit(&active, 0)], [Err(GroupError::UnknownMember), Ok(())]);

    let again = harness.send(MembershipRequest::Join(join(&active.member_id)));
    assert_eq!(harness.joined(again).generation, 2);
    assert_eq!(harness.commit(&active, 0), Err(GroupError::IllegalGeneration));
}

#[test]
fn a_member_waiting_in_join_or_sync_does_not_expire_and_one_that_sends_neither_does() {
    let mut harness = Harness::new(2);
    let [laggard] = harness.form_group([join("")]);
    let [first, second] = [(); 2].map(|()| harness.send(MembershipRequest::Join(join(""))));
    for _ in 0..6 {
        assert_eq!(harness.heartbeat(&laggard), Err(GroupError::Rebalancing));
        harness.wait(seconds(5));
    }
    let [leader, follower] = [first, second].map(|request_id| harness.joined(request_id));
    assert_eq!((leader.members.len(), harness.heartbeat(&laggard)), (2, Err(GroupError::UnknownMember)));

    let delayed = harness.sync(&follower);
    for _ in 0..6 {
        assert_eq!((harness.heartbeat(&identity(&leader.member_id, 2)), harness.responses.len()), (Ok(()), 0));
        harness.wait(seconds(5));
    }
    assert_eq!(harness.responses.remove(&delayed), Some(Err(GroupError::Rebalancing)));
    assert_eq!(Vec::from_iter(harness.membership().members().map(|member| member.id.clone())), [follower.member_id]);
}

#[test]
fn a_follower_that_joins_unchanged_is_answered_at_once_and_a_leader_starts_a_rebalance() {
    let mut harness = Harness::new(2);
    let [leader, follower] = harness.form_group([join(""), join("")]);
    let again = harness.send(MembershipRequest::Join(join(&follower.member_id)));
    assert_eq!((harness.joined(again).generation, harness.heartbeat(&leader)), (1, Ok(())));

    let [superseded, last] = [(); 2].map(|()| harness.send(MembershipRequest::Join(join(&leader.member_id))));
    assert_eq!(harness.responses.remove(&superseded), Some(Err(GroupError::Rebalancing)));
    assert_eq!(
        harness.call(MembershipRequest::Leave(vec![follower, identity("nobody", -1)])),
        Ok(MembershipResponse::Left(vec![Ok(()), Err(GroupError::UnknownMember)]))
    );
    assert_eq!(harness.joined(last).members.len(), 1);
    harness.call(MembershipRequest::Leave(vec![leader])).unwrap();
    assert_eq!(
        (harness.membership().state(), harness.membership().metadata.generation, harness.machine.is_idle()),
        (GroupState::Empty, 3, true)
    );
}

#[test]
fn the_protocol_is_the_common_one_that_most_prefer_and_an_incompatible_member_is_refused() {
    let mut harness = Harness::new(3);
    let supporting = |names: &[&str]| {
        let protocols = names.iter().map(|name| Protocol { name: (*name).into(), metadata: Vec::new() }).collect();
        JoinGroup { protocols, ..join("") }
    };
    harness.form_group([supporting(&["x", "a", "b"]), supporting(&["x", "b", "a"]), supporting(&["a", "b"])]);
    assert_eq!(harness.membership().metadata.protocol, "a");
    for incompatible in
        [supporting(&["x"]), supporting(&[]), JoinGroup { protocol_type: "connect".into(), ..supporting(&["a"]) }]
    {
        assert_eq!(harness.call(MembershipRequest::Join(incompatible)), Err(GroupError::InconsistentProtocol));
    }
    assert_eq!(
        harness.call(MembershipRequest::Join(JoinGroup { session_timeout_ms: 5999, ..join("") })),
        Err(GroupError::InvalidSessionTimeout)
    );
    assert_eq!(harness.membership().state(), GroupState::Stable);
}

#[test]
fn a_static_member_returns_to_its_assignment_and_fences_its_predecessor() {
    let mut harness = Harness::new(2);
    let [old, other] = harness.form_group([of_instance("a"), of_instance("b")]);
    let back = harness.send(MembershipRequest::Join(of_instance("a")));
    let joined = harness.joined(back);
    assert_eq!((joined.generation, &joined.leader, joined.members.len()), (1, &old.member_id, 0));
    let request_id = harness.sync(&joined);
    assert_eq!((harness.synced(request_id), harness.heartbeat(&other)), (vec![topic_partition(0)], Ok(())));
    let old = MemberIdentity { instance_id: Some("a".into()), ..old };
    assert_eq!([harness.heartbeat(&old), harness.commit(&old, 0)], [const { Err(GroupError::FencedInstance) }; 2]);

    let back = harness.send(MembershipRequest::Join(JoinGroup { can_skip_assignment: true, ..of_instance("a") }));
    let joined = harness.joined(back);
    assert_eq!((joined.skips_assignment, &joined.leader, joined.members.len()), (true, &joined.member_id, 2));
}

#[test]
fn a_static_member_that_misses_a_rebalance_keeps_its_place_until_its_session_ends() {
    let mut harness = Harness::new(2);
    harness.form_group([JoinGroup { session_timeout_ms: 100_000, ..of_instance("away") }]);
    let new_member = harness.send(MembershipRequest::Join(join("")));
    harness.wait(seconds(30));
    let joined = harness.joined(new_member);
    assert_eq!((&joined.leader, joined.members.len()), (&joined.member_id, 2));
    harness.wait(seconds(69));
    assert!(harness.membership().instance("away").is_some());
    harness.wait(seconds(1));
    assert_eq!(harness.membership().state(), GroupState::Empty);
}

#[test]
fn neither_a_new_coordinator_nor_a_paused_one_times_members_out_for_its_own_absence() {
    let mut harness = Harness::new(1);
    let [member] = harness.form_group([join("")]);
    harness.wait(seconds(9));
    harness.fail_over();
    harness.wait(seconds(9));
    assert_eq!(harness.heartbeat(&member), Ok(()));
    harness.now += seconds(3600);
    assert_eq!(harness.heartbeat(&member), Ok(()));
    harness.fail_over();
    harness.wait(seconds(10));
    assert!(harness.membership().is_empty());
}

#[test]
fn a_membership_has_a_limit_on_its_size() {
    let mut harness = Harness::new(1);
    let large = || {
        MembershipRequest::Join(JoinGroup {
            protocols: vec![Protocol { name: "p".into(), metadata: vec![0; 15 << 20] }],
            ..join("")
        })
    };
    (0..4).for_each(|_| _ = harness.send(large()));
    assert_eq!(harness.call(large()), Err(GroupError::GroupFull));

    harness.wait(seconds(6));
    let leader = harness.membership().metadata.leader;
    let (by, assignments) = (identity(&leader, 1), vec![(leader, vec![0; 5 << 20])]);
    assert_eq!(
        harness.call(MembershipRequest::Sync(SyncGroup { identity: by, assignments, ..SyncGroup::default() })),
        Err(GroupError::GroupFull)
    );
}

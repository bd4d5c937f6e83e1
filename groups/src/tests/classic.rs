use super::*;

fn of_instance(instance_id: &str) -> Join {
    Join { instance_id: Some(instance_id.into()), ..join("") }
}

#[test]
fn a_new_group_waits_while_members_keep_coming_and_then_has_one_generation() {
    let mut scene = Scene::new(3);
    let first = scene.send(Call::Join(join("")));
    scene.wait(seconds(2));
    let second = scene.send(Call::Join(join("")));
    scene.wait(seconds(3));
    assert!(scene.answers.is_empty());
    scene.wait(seconds(1));
    let [leader, follower] = [first, second].map(|ticket| scene.joined(ticket));
    assert_eq!((leader.generation, leader.members.len(), follower.members.len()), (1, 2, 0));

    let early = scene.sync(&follower);
    assert_eq!(scene.commit(&by(&follower.member_id, 1), 0), Err(GroupError::Rebalancing));
    let late = scene.sync(&leader);
    assert_eq!([scene.synced(late), scene.synced(early)], [[part(0)], [part(1)]]);
    assert_eq!(scene.commits, 3);
}

#[test]
fn a_newcomer_takes_an_id_first_and_leaves_nothing_if_it_never_returns() {
    let mut scene = Scene::new(1);
    let knock = || Call::Join(Join { takes_id_first: true, ..join("") });
    let Err(GroupError::MemberIdRequired(id)) = scene.call(knock()) else { panic!() };
    assert!(!scene.machine.is_idle());
    scene.wait(seconds(10));
    assert_eq!((scene.machine.is_idle(), scene.commits), (true, 0));
    assert_eq!(scene.call(Call::Join(join(&id))), Err(GroupError::UnknownMember));

    let Err(GroupError::MemberIdRequired(id)) = scene.call(knock()) else { panic!() };
    assert_eq!(scene.form([join(&id)])[0].member_id, id);
}

#[test]
fn heartbeats_and_commits_keep_a_member_and_write_no_roster_and_silence_ends_it() {
    let mut scene = Scene::new(2);
    let [lively, silent] = scene.form([join(""), join("")]);
    let commits = scene.commits;
    for _ in 0..20 {
        scene.wait(seconds(9));
        assert_eq!(scene.heartbeat(&lively), Ok(()));
        scene.call(Call::Touch(silent.member_id.clone())).unwrap();
    }
    scene.wait(seconds(9));
    assert_eq!((scene.heartbeat(&lively), scene.commits), (Ok(()), commits));
    scene.wait(seconds(1));
    assert_eq!(scene.heartbeat(&lively), Err(GroupError::Rebalancing));
    assert_eq!(scene.heartbeat(&silent), Err(GroupError::UnknownMember));
    assert_eq!([scene.commit(&silent, 1), scene.commit(&lively, 0)], [Err(GroupError::UnknownMember), Ok(())]);

    let again = scene.send(Call::Join(join(&lively.member_id)));
    assert_eq!(scene.joined(again).generation, 2);
    assert_eq!(scene.commit(&lively, 0), Err(GroupError::IllegalGeneration));
}

#[test]
fn a_member_parked_in_join_or_sync_does_not_expire_and_one_that_shirks_does() {
    let mut scene = Scene::new(2);
    let [shirker] = scene.form([join("")]);
    let [first, second] = [(); 2].map(|()| scene.send(Call::Join(join(""))));
    for _ in 0..6 {
        assert_eq!(scene.heartbeat(&shirker), Err(GroupError::Rebalancing));
        scene.wait(seconds(5));
    }
    let [leader, follower] = [first, second].map(|ticket| scene.joined(ticket));
    assert_eq!((leader.members.len(), scene.heartbeat(&shirker)), (2, Err(GroupError::UnknownMember)));

    let parked = scene.sync(&follower);
    for _ in 0..6 {
        assert_eq!((scene.heartbeat(&by(&leader.member_id, 2)), scene.answers.len()), (Ok(()), 0));
        scene.wait(seconds(5));
    }
    assert_eq!(scene.answers.remove(&parked), Some(Err(GroupError::Rebalancing)));
    assert_eq!(Vec::from_iter(scene.roster().members().map(|member| member.id.clone())), [follower.member_id]);
}

#[test]
fn a_follower_that_joins_unchanged_is_answered_at_once_and_a_leader_starts_a_rebalance() {
    let mut scene = Scene::new(2);
    let [leader, follower] = scene.form([join(""), join("")]);
    let again = scene.send(Call::Join(join(&follower.member_id)));
    assert_eq!((scene.joined(again).generation, scene.heartbeat(&leader)), (1, Ok(())));

    let [superseded, last] = [(); 2].map(|()| scene.send(Call::Join(join(&leader.member_id))));
    assert_eq!(scene.answers.remove(&superseded), Some(Err(GroupError::Rebalancing)));
    assert_eq!(
        scene.call(Call::Leave(vec![follower, by("nobody", -1)])),
        Ok(Answer::Left(vec![Ok(()), Err(GroupError::UnknownMember)]))
    );
    assert_eq!(scene.joined(last).members.len(), 1);
    scene.call(Call::Leave(vec![leader])).unwrap();
    assert_eq!(
        (scene.roster().phase(), scene.roster().metadata.generation, scene.machine.is_idle()),
        (GroupState::Empty, 3, true)
    );
}

#[test]
fn the_protocol_is_the_common_one_that_most_prefer_and_a_stranger_is_refused() {
    let mut scene = Scene::new(3);
    let speaking = |names: &[&str]| {
        let protocols = names.iter().map(|name| Protocol { name: (*name).into(), metadata: Vec::new() }).collect();
        Join { protocols, ..join("") }
    };
    scene.form([speaking(&["x", "a", "b"]), speaking(&["x", "b", "a"]), speaking(&["a", "b"])]);
    assert_eq!(scene.roster().metadata.protocol, "a");
    for stranger in [speaking(&["x"]), speaking(&[]), Join { protocol_type: "connect".into(), ..speaking(&["a"]) }] {
        assert_eq!(scene.call(Call::Join(stranger)), Err(GroupError::InconsistentProtocol));
    }
    assert_eq!(
        scene.call(Call::Join(Join { session_timeout_ms: 5999, ..join("") })),
        Err(GroupError::InvalidSessionTimeout)
    );
    assert_eq!(scene.roster().phase(), GroupState::Stable);
}

#[test]
fn a_static_member_returns_to_its_assignment_and_fences_its_predecessor() {
    let mut scene = Scene::new(2);
    let [old, other] = scene.form([of_instance("a"), of_instance("b")]);
    let back = scene.send(Call::Join(of_instance("a")));
    let joined = scene.joined(back);
    assert_eq!((joined.generation, &joined.leader, joined.members.len()), (1, &old.member_id, 0));
    let ticket = scene.sync(&joined);
    assert_eq!((scene.synced(ticket), scene.heartbeat(&other)), (vec![part(0)], Ok(())));
    let old = MemberIdentity { instance_id: Some("a".into()), ..old };
    assert_eq!([scene.heartbeat(&old), scene.commit(&old, 0)], [const { Err(GroupError::FencedInstance) }; 2]);

    let back = scene.send(Call::Join(Join { can_skip_assignment: true, ..of_instance("a") }));
    let joined = scene.joined(back);
    assert_eq!((joined.skips_assignment, &joined.leader, joined.members.len()), (true, &joined.member_id, 2));
}

#[test]
fn a_static_member_that_misses_a_rebalance_keeps_its_place_until_its_session_ends() {
    let mut scene = Scene::new(2);
    scene.form([Join { session_timeout_ms: 100_000, ..of_instance("away") }]);
    let newcomer = scene.send(Call::Join(join("")));
    scene.wait(seconds(30));
    let joined = scene.joined(newcomer);
    assert_eq!((&joined.leader, joined.members.len()), (&joined.member_id, 2));
    scene.wait(seconds(69));
    assert!(scene.roster().instance("away").is_some());
    scene.wait(seconds(1));
    assert_eq!(scene.roster().phase(), GroupState::Empty);
}

#[test]
fn neither_a_new_coordinator_nor_a_paused_one_blames_members_for_its_own_absence() {
    let mut scene = Scene::new(1);
    let [member] = scene.form([join("")]);
    scene.wait(seconds(9));
    scene.fail_over();
    scene.wait(seconds(9));
    assert_eq!(scene.heartbeat(&member), Ok(()));
    scene.now += seconds(3600);
    assert_eq!(scene.heartbeat(&member), Ok(()));
    scene.fail_over();
    scene.wait(seconds(10));
    assert!(scene.roster().is_empty());
}

#[test]
fn a_roster_has_a_limit_on_its_size() {
    let mut scene = Scene::new(1);
    let wordy =
        || Call::Join(Join { protocols: vec![Protocol { name: "p".into(), metadata: vec![0; 15 << 20] }], ..join("") });
    (0..4).for_each(|_| _ = scene.send(wordy()));
    assert_eq!(scene.call(wordy()), Err(GroupError::GroupFull));

    scene.wait(seconds(6));
    let leader = scene.roster().metadata.leader;
    let (by, assignments) = (by(&leader, 1), vec![(leader, vec![0; 5 << 20])]);
    assert_eq!(scene.call(Call::Sync(Sync { by, assignments, ..Sync::default() })), Err(GroupError::GroupFull));
}

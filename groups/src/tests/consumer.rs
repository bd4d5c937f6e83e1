use super::*;

/// The member's epoch and partitions.
#[track_caller]
fn told(beaten: Result<ConsumerHeartbeatResult, GroupError>) -> (i32, Vec<u32>) {
    let beaten = beaten.unwrap();
    (beaten.epoch, beaten.assignment.unwrap().iter().map(|part| part.partition).collect())
}

fn of_instance(beat: ConsumerHeartbeat) -> ConsumerHeartbeat {
    ConsumerHeartbeat { by: MemberIdentity { instance_id: Some("i".into()), ..beat.by }, ..beat }
}

#[test]
fn a_partition_passes_on_only_once_its_owner_has_let_go_and_the_owner_commits_until_then() {
    let (mut scene, both) = (Scene::new(2), [part(0), part(1)]);
    assert_eq!(told(scene.beat(beat("a", 0, &[]))), (2, vec![0, 1]));
    let waiting = scene.beat(beat("b", 0, &[])).unwrap();
    assert_eq!((waiting.epoch, waiting.assignment, waiting.interval.as_millis()), (3, Some(Vec::new()), 250));
    for _ in 0..2 {
        assert_eq!(told(scene.beat(beat("a", 2, &both))), (2, vec![0]));
        assert_eq!(told(scene.beat(beat("b", 3, &[]))), (3, vec![]));
        scene.fail_over();
    }
    assert_eq!((scene.commit(&by("a", 2), 1), scene.roster().phase()), (Ok(()), GroupState::Reconciling));

    assert_eq!(told(scene.beat(beat("a", 2, &both[..1]))), (3, vec![0]));
    assert_eq!(told(scene.beat(beat("b", 3, &[]))), (3, vec![1]));
    assert_eq!([scene.commit(&by("a", 2), 0), scene.commit(&by("a", 2), 1)], [Ok(()), Err(GroupError::StaleEpoch)]);

    let commits = scene.commits;
    let idle = scene.beat(ConsumerHeartbeat { by: by("a", 3), ..ConsumerHeartbeat::default() }).unwrap();
    assert_eq!(
        (idle.assignment, idle.interval, scene.commits, scene.roster().phase()),
        (None, seconds(5), commits, GroupState::Stable)
    );
}

#[test]
fn a_member_that_missed_one_answer_carries_on_and_any_other_epoch_is_fenced() {
    let mut scene = Scene::new(2);
    scene.beat(beat("a", 0, &[])).unwrap();
    scene.beat(beat("b", 0, &[])).unwrap();
    assert_eq!(told(scene.beat(beat("a", 2, &[part(0)]))), (3, vec![0]));
    assert_eq!(told(scene.beat(beat("a", 2, &[part(0)]))), (3, vec![0]));
    for (epoch, owned) in [(2, part(1)), (4, part(0))] {
        assert_eq!(scene.beat(beat("a", epoch, &[owned])), Err(GroupError::FencedEpoch));
    }
    assert_eq!(scene.beat(beat("c", 3, &[])), Err(GroupError::UnknownMember));
    assert_eq!(told(scene.beat(beat("a", 0, &[]))), (3, vec![0]));
    assert_eq!([scene.commit(&by("a", 2), 0), scene.commit(&by("a", 3), 0)], [Err(GroupError::StaleEpoch), Ok(())]);
}

#[test]
fn a_member_that_is_silent_or_will_not_let_go_is_removed() {
    let (mut scene, both) = (Scene::new(2), [part(0), part(1)]);
    scene.beat(beat("miser", 0, &[])).unwrap();
    scene.beat(beat("b", 0, &[])).unwrap();
    for _ in 0..6 {
        assert_eq!(told(scene.beat(beat("miser", 2, &both))), (2, vec![0]));
        scene.wait(seconds(5));
    }
    assert_eq!(scene.beat(beat("miser", 2, &both)), Err(GroupError::UnknownMember));
    assert_eq!(told(scene.beat(beat("b", 3, &[]))), (4, vec![0, 1]));
    scene.wait(seconds(44));
    assert_eq!(scene.roster().len(), 1);
    scene.wait(seconds(1));
    assert!(scene.machine.is_idle() && scene.roster().is_empty());
}

#[test]
fn a_static_member_steps_out_and_its_successor_has_its_partitions_with_no_new_epoch() {
    let mut scene = Scene::new(1);
    assert_eq!(told(scene.beat(of_instance(beat("old", 0, &[])))), (2, vec![0]));
    assert_eq!(
        scene.beat(of_instance(beat("new", 0, &[]))),
        Err(GroupError::UnreleasedInstance("i".into(), "old".into()))
    );
    assert_eq!(scene.beat(of_instance(beat("old", -2, &[]))).unwrap().epoch, -2);
    assert_eq!(scene.commit(&by("old", 2), 0), Err(GroupError::StaleEpoch));
    assert_eq!(told(scene.beat(of_instance(beat("new", 0, &[])))), (2, vec![0]));
    assert_eq!(scene.beat(of_instance(beat("old", 2, &[]))), Err(GroupError::FencedInstance));
}

#[test]
fn an_expression_follows_the_topics_as_they_come_grow_and_go() {
    let mut scene = Scene::new(1);
    let mut epoch = scene
        .beat(ConsumerHeartbeat { topics: None, regex: Some(r"\Qa.\E\d+|t".into()), ..beat("m", 0, &[]) })
        .unwrap()
        .epoch;
    let mut count = |scene: &mut Scene| {
        let beaten = scene.beat(ConsumerHeartbeat { topics: Some(Vec::new()), ..beat("m", epoch, &[]) }).unwrap();
        epoch = beaten.epoch;
        (epoch, beaten.assignment.unwrap().len())
    };
    scene.create(2, "ab1", 5);
    scene.create(3, "tt", 5);
    assert_eq!(count(&mut scene), (2, 1));
    scene.create(4, "a.1", 2);
    assert_eq!(count(&mut scene), (3, 3));
    scene.run(Request::AlterTopic { topic: 4.into(), partitions: Some(3), config: None }).unwrap();
    scene.fail_over();
    assert_eq!(count(&mut scene), (4, 4));
    scene.run(Request::DeleteTopic { topic: 1.into(), purge: false }).unwrap();
    assert_eq!(count(&mut scene), (5, 3));
}

#[test]
fn a_bad_heartbeat_says_what_is_wrong_and_changes_nothing() {
    let (mut scene, good) = (Scene::new(1), || beat("m", 0, &[]));
    let bad = [
        (beat("", 0, &[]), "member id is empty"),
        (beat("m", 0, &[part(0)]), "no partitions"),
        (beat("m", -2, &[]), "only a static member"),
        (beat("m", -3, &[]), "below -2"),
        (beat("m", 1, &[]), "no such group"),
        (ConsumerHeartbeat { topics: None, ..good() }, "must subscribe"),
        (ConsumerHeartbeat { rebalance_timeout_ms: None, ..good() }, "rebalance timeout"),
        (ConsumerHeartbeat { assignor: Some("sticky".into()), ..good() }, "uniform and range"),
        (ConsumerHeartbeat { regex: Some("a)|(b".into()), ..good() }, "not a regular expression"),
        (ConsumerHeartbeat { regex: Some("(a{1000}){1000}".into()), ..good() }, "not a regular expression"),
    ];
    for (beat, cause) in bad {
        let error = scene.beat(beat).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(scene.commits, 0);
    assert!(!scene.beat(ConsumerHeartbeat { may_lack_id: true, ..beat("", 0, &[]) }).unwrap().member_id.is_empty());
}

#[test]
fn a_classic_group_takes_a_new_kind_of_member_and_is_classic_again_when_that_has_left() {
    let mut scene = Scene::new(2);
    let [guest] = scene.form([join("")]);
    assert_eq!(told(scene.beat(beat("new", 0, &[]))), (2, vec![1]));
    assert_eq!([scene.heartbeat(&guest), scene.commit(&guest, 0)], [Err(GroupError::Rebalancing), Ok(())]);
    let ticket = scene.send(Call::Join(join(&guest.member_id)));
    let joined = scene.joined(ticket);
    let ticket = scene.sync(&joined);
    assert_eq!((joined.generation, &*joined.leader, scene.synced(ticket)), (2, "", vec![part(0)]));
    assert_eq!((scene.heartbeat(&by(&guest.member_id, 2)), scene.roster().phase()), (Ok(()), GroupState::Stable));

    scene.beat(beat("new", -1, &[])).unwrap();
    assert_eq!(scene.heartbeat(&by(&guest.member_id, 2)), Err(GroupError::Rebalancing));
    let ticket = scene.send(Call::Join(join(&guest.member_id)));
    assert_eq!((scene.joined(ticket).leader, scene.roster().metadata.is_server_assigned), (guest.member_id, false));
}

#[test]
fn a_group_whose_assignments_the_server_cannot_make_stays_classic() {
    let mut scene = Scene::new(1);
    let [worker] = scene.form([Join { protocol_type: "connect".into(), ..join("") }]);
    assert!(matches!(scene.beat(beat("new", 0, &[])), Err(GroupError::NoSuchGroup(_))));
    assert_eq!(scene.heartbeat(&worker), Ok(()));
}

#[test]
fn a_classic_member_keeps_a_topic_that_was_made_again_until_it_lets_go() {
    let mut scene = Scene::new(1);
    scene.form([join("")]);
    scene.run(Request::DeleteTopic { topic: 1.into(), purge: false }).unwrap();
    scene.create(2, "t", 1);
    assert_eq!(told(scene.beat(beat("!", 0, &[]))).1, [0; 0]);
}

#[test]
fn each_revocation_has_its_own_time() {
    let (mut scene, all) = (Scene::new(6), [0, 1, 2, 3, 4, 5].map(part));
    scene.beat(beat("a", 0, &[])).unwrap();
    scene.beat(beat("b", 0, &[])).unwrap();
    let kept = scene.beat(beat("a", 2, &all)).unwrap().assignment.unwrap();
    scene.beat(beat("c", 0, &[])).unwrap();
    for _ in 0..2 {
        scene.wait(seconds(20));
        assert_eq!(told(scene.beat(beat("a", 2, &kept))).1.len(), 2);
    }
}

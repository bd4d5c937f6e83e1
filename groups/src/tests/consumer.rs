//! KIP-848's protocol, and migration to and from it.

use siltlog_metadata::groups::GroupType;
use siltlog_metadata::{AlterTopic, DeleteTopic};

use super::*;

/// The epoch and the partitions that a heartbeat's response gives the member.
#[track_caller]
fn epoch_and_partitions(result: Result<ConsumerHeartbeatResult, GroupError>) -> (i32, Vec<u32>) {
    let result = result.unwrap();
    (result.epoch, result.assignment.unwrap().iter().map(|partition| partition.partition).collect())
}

fn of_instance(heartbeat: ConsumerHeartbeat) -> ConsumerHeartbeat {
    ConsumerHeartbeat { identity: MemberIdentity { instance_id: Some("i".into()), ..heartbeat.identity }, ..heartbeat }
}

#[test]
fn a_partition_moves_only_once_its_owner_has_revoked_it_and_the_owner_commits_until_then() {
    let (mut harness, both) = (Harness::new(2), [topic_partition(0), topic_partition(1)]);
    assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("a", 0, &[]))), (2, vec![0, 1]));
    let waiting = harness.consumer_heartbeat(full_heartbeat("b", 0, &[])).unwrap();
    assert_eq!((waiting.epoch, waiting.assignment, waiting.interval.as_millis()), (3, Some(Vec::new()), 250));
    for _ in 0..2 {
        assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("a", 2, &both))), (2, vec![0]));
        assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("b", 3, &[]))), (3, vec![]));
        harness.fail_over();
    }
    assert_eq!((harness.commit(&identity("a", 2), 1), harness.membership().state()), (Ok(()), GroupState::Reconciling));

    assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("a", 2, &both[..1]))), (3, vec![0]));
    assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("b", 3, &[]))), (3, vec![1]));
    assert_eq!(
        [harness.commit(&identity("a", 2), 0), harness.commit(&identity("a", 2), 1)],
        [Ok(()), Err(GroupError::StaleEpoch)]
    );

    let commits = harness.commits;
    let idle = harness
        .consumer_heartbeat(ConsumerHeartbeat { identity: identity("a", 3), ..ConsumerHeartbeat::default() })
        .unwrap();
    assert_eq!(
        (idle.assignment, idle.interval, harness.commits, harness.membership().state()),
        (None, seconds(5), commits, GroupState::Stable)
    );
}

#[test]
fn a_member_that_missed_one_answer_carries_on_and_any_other_epoch_is_fenced() {
    let mut harness = Harness::new(2);
    harness.consumer_heartbeat(full_heartbeat("a", 0, &[])).unwrap();
    harness.consumer_heartbeat(full_heartbeat("b", 0, &[])).unwrap();
    assert_eq!(
        epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("a", 2, &[topic_partition(0)]))),
        (3, vec![0])
    );
    assert_eq!(
        epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("a", 2, &[topic_partition(0)]))),
        (3, vec![0])
    );
    for (epoch, owned) in [(2, topic_partition(1)), (4, topic_partition(0))] {
        assert_eq!(harness.consumer_heartbeat(full_heartbeat("a", epoch, &[owned])), Err(GroupError::FencedEpoch));
    }
    assert_eq!(harness.consumer_heartbeat(full_heartbeat("c", 3, &[])), Err(GroupError::UnknownMember));
    assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("a", 0, &[]))), (3, vec![0]));
    assert_eq!(
        [harness.commit(&identity("a", 2), 0), harness.commit(&identity("a", 3), 0)],
        [Err(GroupError::StaleEpoch), Ok(())]
    );
}

#[test]
fn a_member_that_is_silent_or_does_not_revoke_is_removed() {
    let (mut harness, both) = (Harness::new(2), [topic_partition(0), topic_partition(1)]);
    harness.consumer_heartbeat(full_heartbeat("stuck", 0, &[])).unwrap();
    harness.consumer_heartbeat(full_heartbeat("b", 0, &[])).unwrap();
    for _ in 0..6 {
        assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("stuck", 2, &both))), (2, vec![0]));
        harness.wait(seconds(5));
    }
    assert_eq!(harness.consumer_heartbeat(full_heartbeat("stuck", 2, &both)), Err(GroupError::UnknownMember));
    assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("b", 3, &[]))), (4, vec![0, 1]));
    harness.wait(seconds(44));
    assert_eq!(harness.membership().len(), 1);
    harness.wait(seconds(1));
    assert!(harness.machine.is_idle() && harness.membership().is_empty());
}

#[test]
fn a_static_member_leaves_temporarily_and_its_successor_has_its_partitions_with_no_new_epoch() {
    let mut harness = Harness::new(1);
    assert_eq!(
        epoch_and_partitions(harness.consumer_heartbeat(of_instance(full_heartbeat("old", 0, &[])))),
        (2, vec![0])
    );
    assert_eq!(
        harness.consumer_heartbeat(of_instance(full_heartbeat("new", 0, &[]))),
        Err(GroupError::UnreleasedInstance("i".into(), "old".into()))
    );
    assert_eq!(harness.consumer_heartbeat(of_instance(full_heartbeat("old", -2, &[]))).unwrap().epoch, -2);
    assert_eq!(harness.commit(&identity("old", 2), 0), Err(GroupError::StaleEpoch));
    assert_eq!(
        epoch_and_partitions(harness.consumer_heartbeat(of_instance(full_heartbeat("new", 0, &[])))),
        (2, vec![0])
    );
    assert_eq!(harness.consumer_heartbeat(of_instance(full_heartbeat("old", 2, &[]))), Err(GroupError::FencedInstance));
}

#[test]
fn an_expression_follows_the_topics_as_they_come_grow_and_go() {
    let mut harness = Harness::new(1);
    let mut epoch = harness
        .consumer_heartbeat(ConsumerHeartbeat {
            topics: None,
            regex: Some(r"\Qa.\E\d+|t".into()),
            ..full_heartbeat("m", 0, &[])
        })
        .unwrap()
        .epoch;
    let mut count = |harness: &mut Harness| {
        let result = harness
            .consumer_heartbeat(ConsumerHeartbeat { topics: Some(Vec::new()), ..full_heartbeat("m", epoch, &[]) })
            .unwrap();
        epoch = result.epoch;
        (epoch, result.assignment.unwrap().len())
    };
    harness.create(2, "ab1", 5);
    harness.create(3, "tt", 5);
    assert_eq!(count(&mut harness), (2, 1));
    harness.create(4, "a.1", 2);
    assert_eq!(count(&mut harness), (3, 3));
    harness.run(Request::AlterTopic(AlterTopic::new(4.into(), Some(3), None))).unwrap();
    harness.fail_over();
    assert_eq!(count(&mut harness), (4, 4));
    harness.run(Request::DeleteTopic(DeleteTopic { topic: 1.into(), purge: false })).unwrap();
    assert_eq!(count(&mut harness), (5, 3));
}

#[test]
fn a_bad_heartbeat_says_what_is_wrong_and_changes_nothing() {
    let (mut harness, good) = (Harness::new(1), || full_heartbeat("m", 0, &[]));
    let bad = [
        (full_heartbeat("", 0, &[]), "member id is empty"),
        (full_heartbeat("m", 0, &[topic_partition(0)]), "no partitions"),
        (full_heartbeat("m", -2, &[]), "only a static member"),
        (full_heartbeat("m", -3, &[]), "below -2"),
        (full_heartbeat("m", 1, &[]), "no such group"),
        (ConsumerHeartbeat { topics: None, ..good() }, "must subscribe"),
        (ConsumerHeartbeat { rebalance_timeout_ms: None, ..good() }, "rebalance timeout"),
        (ConsumerHeartbeat { assignor: Some("sticky".into()), ..good() }, "uniform and range"),
        (ConsumerHeartbeat { regex: Some("a)|(b".into()), ..good() }, "not a regular expression"),
        (ConsumerHeartbeat { regex: Some("(a{1000}){1000}".into()), ..good() }, "not a regular expression"),
    ];
    for (heartbeat, cause) in bad {
        let error = harness.consumer_heartbeat(heartbeat).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(harness.commits, 0);
    assert!(
        !harness
            .consumer_heartbeat(ConsumerHeartbeat { may_lack_id: true, ..full_heartbeat("", 0, &[]) })
            .unwrap()
            .member_id
            .is_empty()
    );
}

#[test]
fn a_classic_group_takes_a_new_kind_of_member_and_is_classic_again_when_that_has_left() {
    let mut harness = Harness::new(2);
    let [classic] = harness.form_group([join("")]);
    assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("new", 0, &[]))), (2, vec![1]));
    assert_eq!([harness.heartbeat(&classic), harness.commit(&classic, 0)], [Err(GroupError::Rebalancing), Ok(())]);
    let request_id = harness.send(MembershipRequest::Join(join(&classic.member_id)));
    let joined = harness.joined(request_id);
    let request_id = harness.sync(&joined);
    assert_eq!((joined.generation, &*joined.leader, harness.synced(request_id)), (2, "", vec![topic_partition(0)]));
    assert_eq!(
        (harness.heartbeat(&identity(&classic.member_id, 2)), harness.membership().state()),
        (Ok(()), GroupState::Stable)
    );

    harness.consumer_heartbeat(full_heartbeat("new", -1, &[])).unwrap();
    assert_eq!(harness.heartbeat(&identity(&classic.member_id, 2)), Err(GroupError::Rebalancing));
    let request_id = harness.send(MembershipRequest::Join(join(&classic.member_id)));
    assert_eq!(
        (harness.joined(request_id).leader, harness.membership().metadata.group_type() == GroupType::Consumer),
        (classic.member_id, false)
    );
}

#[test]
fn a_group_whose_assignments_the_server_cannot_make_stays_classic() {
    let mut harness = Harness::new(1);
    let [worker] = harness.form_group([JoinGroup { protocol_type: "connect".into(), ..join("") }]);
    assert!(matches!(harness.consumer_heartbeat(full_heartbeat("new", 0, &[])), Err(GroupError::NoSuchGroup(_))));
    assert_eq!(harness.heartbeat(&worker), Ok(()));
}

#[test]
fn a_classic_member_keeps_a_topic_that_was_made_again_until_it_lets_go() {
    let mut harness = Harness::new(1);
    harness.form_group([join("")]);
    harness.run(Request::DeleteTopic(DeleteTopic { topic: 1.into(), purge: false })).unwrap();
    harness.create(2, "t", 1);
    assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("!", 0, &[]))).1, [0; 0]);
}

#[test]
fn each_revocation_has_its_own_timeout() {
    let (mut harness, all) = (Harness::new(6), [0, 1, 2, 3, 4, 5].map(topic_partition));
    harness.consumer_heartbeat(full_heartbeat("a", 0, &[])).unwrap();
    harness.consumer_heartbeat(full_heartbeat("b", 0, &[])).unwrap();
    let kept = harness.consumer_heartbeat(full_heartbeat("a", 2, &all)).unwrap().assignment.unwrap();
    harness.consumer_heartbeat(full_heartbeat("c", 0, &[])).unwrap();
    for _ in 0..2 {
        harness.wait(seconds(20));
        assert_eq!(epoch_and_partitions(harness.consumer_heartbeat(full_heartbeat("a", 2, &kept))).1.len(), 2);
    }
}

//! Tests of consumer groups with raw requests: who is fenced, what survives a change of coordinator, and what it costs.

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use siltlog_rig::{Node, RequestKind, Siltlog, Store, Tool, skipped_without, wait_for, wait_until};

use crate::BINARY;
use crate::wire::{Wire, name, text};

const NO_INITIAL_DELAY: [&str; 2] = ["--group-initial-delay", "0s"];
/// The version of OffsetCommit that tests use.
pub const COMMIT: i16 = 8;

/// A member's id and generation.
#[derive(Clone)]
pub struct GroupMember(pub StrBytes, pub i32);

pub fn coordinator_of(node: &Node, group: &str) -> String {
    let found = Wire::connect(node.address()).call(&FindCoordinatorRequest::default().with_key(text(group)), 3);
    format!("{}:{}", found.host, found.port)
}

pub fn join(group: &str, member_id: &StrBytes) -> JoinGroupRequest {
    let protocol = JoinGroupRequestProtocol::default().with_name(text("p")).with_metadata(Bytes::from("wish"));
    JoinGroupRequest::default()
        .with_group_id(text(group).into())
        .with_member_id(member_id.clone())
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type(text("opaque"))
        .with_protocols(vec![protocol])
}

pub fn sync(group: &str, member: &GroupMember) -> SyncGroupRequest {
    let own =
        SyncGroupRequestAssignment::default().with_member_id(member.0.clone()).with_assignment(Bytes::from("task"));
    SyncGroupRequest::default()
        .with_group_id(text(group).into())
        .with_member_id(member.0.clone())
        .with_generation_id(member.1)
        .with_protocol_type(Some(text("opaque")))
        .with_protocol_name(Some(text("p")))
        .with_assignments(vec![own])
}

pub fn heartbeat(group: &str, member: &GroupMember) -> HeartbeatRequest {
    HeartbeatRequest::default()
        .with_group_id(text(group).into())
        .with_member_id(member.0.clone())
        .with_generation_id(member.1)
}

/// Builds an OffsetCommit request for partition 0. With no `member`, it comes from outside the group.
pub fn commit(group: &str, member: Option<&GroupMember>, topic: &str, offset: i64) -> OffsetCommitRequest {
    let partition =
        OffsetCommitRequestPartition::default().with_committed_offset(offset).with_committed_metadata(Some(text("m")));
    OffsetCommitRequest::default()
        .with_group_id(text(group).into())
        .with_member_id(member.map(|member| member.0.clone()).unwrap_or_default())
        .with_generation_id_or_member_epoch(member.map_or(-1, |member| member.1))
        .with_topics(vec![OffsetCommitRequestTopic::default().with_name(name(topic)).with_partitions(vec![partition])])
}

impl Wire {
    /// Joins and syncs, which makes a stable group with this one member.
    pub fn create_group(&mut self, group: &str) -> GroupMember {
        let joined = self.call(&join(group, &text("")), 3);
        let member = GroupMember(joined.member_id, joined.generation_id);
        assert_eq!((joined.error_code, self.call(&sync(group, &member), 3).assignment), (0, "task".into()));
        member
    }

    pub fn commit(&mut self, group: &str, member: Option<&GroupMember>, topic: &str, offset: i64) -> i16 {
        self.call(&commit(group, member, topic, offset), COMMIT).topics[0].partitions[0].error_code
    }

    pub fn committed(&mut self, group: &str, topic: &str) -> i64 {
        let topic_request = OffsetFetchRequestTopic::default().with_name(name(topic)).with_partition_indexes(vec![0]);
        let request =
            OffsetFetchRequest::default().with_group_id(text(group).into()).with_topics(Some(vec![topic_request]));
        self.call(&request, 7).topics[0].partitions[0].committed_offset
    }

    fn heartbeat(&mut self, group: &str, member: &GroupMember) -> i16 {
        self.call(&heartbeat(group, member), 4).error_code
    }
}

fn with_topic(store: &Store) -> Siltlog {
    let siltlog = Siltlog::new(BINARY, store);
    siltlog.create_topic("t", 1);
    siltlog
}

#[test]
fn a_generation_and_its_offsets_outlive_their_coordinator_and_a_zombie_of_either_kind_is_fenced() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let (mut zombie, successor) = (siltlog.serve(&NO_INITIAL_DELAY), siltlog.serve(&NO_INITIAL_DELAY));
    let group =
        (0..).map(|n| format!("g{n}")).find(|group| coordinator_of(&successor, group) == zombie.address()).unwrap();
    let (mut old, mut new) = (Wire::connect(zombie.address()), Wire::connect(successor.address()));
    // These requests go through the node that is not the group's coordinator.
    let first = new.create_group(&group);
    assert_eq!(new.commit(&group, Some(&first), "t", 10), 0);

    let second = zombie.pause_during(|| {
        old.send(&commit(&group, Some(&first), "t", 11), COMMIT);
        wait_until("the successor takes over", || {
            coordinator_of(&successor, &group) == successor.address() && siltlog.writers().len() == 1
        });
        assert_eq!((new.heartbeat(&group, &first), new.committed(&group, "t")), (0, 10));
        let leave = LeaveGroupRequest::default().with_group_id(text(&group).into()).with_member_id(first.0.clone());
        assert_eq!(new.call(&leave, 2).error_code, 0);
        let second = new.create_group(&group);
        assert_eq!(new.commit(&group, Some(&second), "t", 50), 0);
        second
    });
    assert_ne!(old.receive::<OffsetCommitResponse>(COMMIT).topics[0].partitions[0].error_code, 0);
    let commit_at_coordinator = |wire: &mut Wire, member: &GroupMember| {
        let code =
            || Some(wire.commit(&group, Some(member), "t", 12)).filter(|code| *code != Code::NotCoordinator.code());
        wait_for("the group has a coordinator", code)
    };
    assert_eq!(commit_at_coordinator(&mut old, &first), Code::UnknownMemberId.code());
    assert_eq!(commit_at_coordinator(&mut new, &GroupMember(second.0, second.1 - 1)), Code::IllegalGeneration.code());
    assert_eq!((old.committed(&group, "t"), new.committed(&group, "t")), (50, 50));
}

#[test]
fn commits_delayed_at_a_paused_coordinator_or_on_a_closed_connection_never_rewind_an_offset() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let flags = ["--group-initial-delay", "0s", "--flush-interval", "100ms"];
    let (mut paused, successor) = (siltlog.serve(&flags), siltlog.serve(&flags));
    let address = paused.address().to_owned();
    let group = &(0..).map(|n| format!("g{n}")).find(|group| coordinator_of(&successor, group) == address).unwrap();
    let (mut old, mut new) = (Wire::connect(&address), Wire::connect(successor.address()));
    let member = &old.create_group(group);
    let send_backlog = |wire: &mut Wire| {
        for offset in 1..=20 {
            wire.send(&heartbeat(group, member), 4);
            wire.send(&commit(group, Some(member), "t", offset), COMMIT);
        }
    };
    let drain = |wire: &mut Wire| {
        for _ in 1..=20 {
            wire.receive::<HeartbeatResponse>(4);
            wire.receive::<OffsetCommitResponse>(COMMIT);
        }
    };

    paused.pause_during(|| {
        send_backlog(&mut old);
        wait_until("the successor accepts a commit", || {
            coordinator_of(&successor, group) == successor.address() && new.commit(group, Some(member), "t", 100) == 0
        });
    });
    drain(&mut old);
    assert_eq!(new.committed(group, "t"), 100);

    wait_until("the group is back at its first coordinator", || {
        coordinator_of(&successor, group) == address && old.commit(group, Some(member), "t", 101) == 0
    });
    paused.pause_during(|| {
        send_backlog(&mut old);
        old.stop_writing();
    });
    old.receive::<HeartbeatResponse>(4);
    old.receive::<OffsetCommitResponse>(COMMIT);
    wait_until("a new connection commits", || Wire::connect(&address).commit(group, Some(member), "t", 200) == 0);
    while old.read_frame().is_some() {}
    assert_eq!(new.committed(group, "t"), 200);
}

#[test]
fn heartbeats_and_unchanged_offsets_cost_no_put_and_pipelined_commits_share_puts_in_order() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = with_topic(&store);
    let (writer, reader) = (siltlog.serve(&NO_INITIAL_DELAY), siltlog.serve(&["--roles", "reader"]));
    for (node, group) in [(&writer, "direct"), (&reader, "relayed")] {
        let mut wire = Wire::connect(node.address());
        let member = wire.create_group(group);
        store.proxy().clear();
        (1..=500).for_each(|offset| wire.send(&commit(group, Some(&member), "t", offset), COMMIT));
        (1..=500).for_each(|_| {
            assert_eq!(wire.receive::<OffsetCommitResponse>(COMMIT).topics[0].partitions[0].error_code, 0)
        });
        assert_eq!(wire.committed(group, "t"), 500);
        assert!(store.proxy().totals(RequestKind::Put).requests < 100);

        store.proxy().clear();
        for _ in 0..3 {
            assert_eq!((wire.heartbeat(group, &member), wire.commit(group, Some(&member), "t", 500)), (0, 0));
            assert_eq!(wire.commit(group, None, "t", 7), Code::UnknownMemberId.code());
        }
        assert_eq!(store.proxy().totals(RequestKind::Put).requests, 0);
    }
}

#[test]
fn a_bad_partition_fails_alone_and_offsets_go_with_their_topic_and_come_back_with_it() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let node = siltlog.serve(&[]);
    let mut wire = Wire::connect(node.address());
    let mut request = commit("g", None, "t", 5);
    let good = request.topics[0].partitions[0].clone();
    let oversized = good.clone().with_committed_offset(9).with_committed_metadata(Some(text(&"m".repeat(4097))));
    request.topics[0].partitions.extend([good.with_partition_index(1), oversized]);
    let codes =
        Vec::from_iter(wire.call(&request, COMMIT).topics[0].partitions.iter().map(|partition| partition.error_code));
    assert_eq!(codes, [0, Code::UnknownTopicOrPartition.code(), Code::OffsetMetadataTooLarge.code()]);
    assert_eq!(wire.commit("none", Some(&GroupMember(text("m"), 3)), "t", 1), Code::IllegalGeneration.code());

    siltlog.run(&["topic", "delete", "t", "--yes"]).success();
    siltlog.create_topic("t", 1);
    assert_eq!(wire.committed("g", "t"), -1);
    siltlog.run(&["topic", "restore", "t", "--as", "u"]).success();
    assert_eq!(wire.committed("g", "u"), 5);
}

#[test]
fn offsets_expire_only_if_they_were_committed_with_a_retention_time() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let node = siltlog.serve(&["--compact-interval", "50ms"]);
    let mut wire = Wire::connect(node.address());
    assert_eq!(wire.commit("lasting", None, "t", 5), 0);
    assert_eq!(
        wire.call(&commit("brief", None, "t", 5).with_retention_time_ms(1), 4).topics[0].partitions[0].error_code,
        0
    );
    wait_until("the offset expires", || wire.committed("brief", "t") == -1);
    assert_eq!(wire.committed("lasting", "t"), 5);
}

#[test]
fn with_no_writer_a_reader_gives_offsets_and_says_that_there_is_no_coordinator() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    siltlog.run(&["group", "reset", "g", "--topic", "t", "--to", "end", "--yes"]).success();
    let reader = siltlog.serve(&["--roles", "reader"]);
    let mut wire = Wire::connect(reader.address());
    assert_eq!((coordinator_of(&reader, "g"), wire.committed("g", "t")), (reader.address().to_owned(), 0));
    assert_eq!(wire.commit("g", None, "t", 1), Code::CoordinatorNotAvailable.code());
    assert_eq!(wire.call(&join("g", &text("")), 9).error_code, Code::CoordinatorNotAvailable.code());
}

#[test]
fn sigterm_answers_a_waiting_join_and_the_next_node_ends_the_rebalance() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let mut node = siltlog.serve(&NO_INITIAL_DELAY);
    let (mut leader, mut newcomer) = (Wire::connect(node.address()), Wire::connect(node.address()));
    let member = leader.create_group("g");
    let id = newcomer.call(&join("g", &text("")), 9).member_id;
    newcomer.send(&join("g", &id), 9);
    let state = || siltlog.run(&["group", "describe", "g", "--json"]).success();
    wait_until("the chain knows of the rebalance", || state().contains("PreparingRebalance"));
    assert!(node.terminate().success());
    assert_eq!(newcomer.receive::<JoinGroupResponse>(9).error_code, Code::NotCoordinator.code());

    node.restart();
    let (mut leader, mut newcomer) = (Wire::connect(node.address()), Wire::connect(node.address()));
    assert_eq!(leader.heartbeat("g", &member), Code::RebalanceInProgress.code());
    newcomer.send(&join("g", &id), 9);
    let joined = leader.call(&join("g", &member.0), 9);
    assert_eq!((joined.generation_id, joined.leader, joined.members.len()), (member.1 + 1, member.0, 2));
}

#[test]
fn an_operator_cannot_move_or_delete_an_active_group_unless_by_force() {
    let store = Store::directory();
    let siltlog = with_topic(&store);
    let node = siltlog.serve(&NO_INITIAL_DELAY);
    let mut wire = Wire::connect(node.address());
    let member = wire.create_group("g");
    assert_eq!(wire.commit("g", Some(&member), "t", 5), 0);
    let reset = ["group", "reset", "g", "--topic", "t", "--to", "start", "--yes"];
    siltlog.run(&reset).assert_fails(1, "has active members");
    siltlog.run(&["group", "delete", "g", "--yes"]).assert_fails(1, "has active members");
    let deleted = wire.call(&DeleteGroupsRequest::default().with_groups_names(vec![text("g").into()]), 2);
    assert_eq!((deleted.results[0].error_code, wire.committed("g", "t")), (Code::NonEmptyGroup.code(), 5));

    siltlog.run(&[&reset[..], &["--force"]].concat()).success();
    assert_eq!(wire.commit("g", Some(&member), "t", 6), Code::UnknownMemberId.code());
    assert_eq!(wire.committed("g", "t"), 0);
    wait_until("the member learns that it has been removed", || {
        wire.heartbeat("g", &member) == Code::UnknownMemberId.code()
    });
    assert!(wire.create_group("g").1 > member.1);
}

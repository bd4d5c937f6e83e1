//! The state machine, with time as an argument. Its changes go through the real `decide` and `apply`.

mod classic;
mod consumer;
mod coordinator;
mod model;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use siltlog_metadata::groups::{
    GroupMembership, GroupOperation, GroupState, MemberIdentity, MembershipUpdate, OffsetAndMetadata, OffsetCommit,
    Protocol,
};
use siltlog_metadata::{
    self, Commit, CreateTopic, Epoch, NodeInfo, Offset, Request, Session, State, Submission, TopicIdPartition, decide,
};
use tokio::time::Instant;

use crate::embedded::{Assignment, encode_assignment};
use crate::machine::{GroupStateMachine, MemberResult, RequestId, StepContext};
use crate::{
    ConsumerHeartbeat, ConsumerHeartbeatResult, GroupError, GroupOptions, JoinGroup, JoinGroupResult,
    MembershipRequest, MembershipResponse, SyncGroup,
};

const GROUP: &str = "g";

/// A chain in memory with the topic `t`, and the state machine of one group.
struct Harness {
    state: State,
    machine: GroupStateMachine,
    now: Instant,
    count: u64,
    responses: BTreeMap<RequestId, MemberResult>,
    /// How often the membership has been committed.
    commits: u32,
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn options() -> GroupOptions {
    GroupOptions::new(Duration::ZERO)
}

fn topic_partition(partition: u32) -> TopicIdPartition {
    TopicIdPartition { topic: 1.into(), partition }
}

fn identity(member_id: &str, generation: i32) -> MemberIdentity {
    MemberIdentity { member_id: member_id.into(), instance_id: None, generation_or_member_epoch: generation }
}

/// An encoded subscription to `t`, in version 1.
fn subscription(owned: &[TopicIdPartition]) -> Vec<u8> {
    let mut bytes = b"\0\x01\0\0\0\x01\0\x01t\xff\xff\xff\xff\0\0\0\x01\0\x01t".to_vec();
    bytes.put_u32(owned.len() as u32);
    owned.iter().for_each(|partition| bytes.put_u32(partition.partition));
    bytes
}

/// A JoinGroup with a session timeout of 10 s and a rebalance timeout of 30 s.
fn join(member_id: &str) -> JoinGroup {
    JoinGroup {
        member_id: member_id.into(),
        session_timeout_ms: 10_000,
        rebalance_timeout_ms: 30_000,
        protocol_type: "consumer".into(),
        protocols: vec![Protocol { name: "range".into(), metadata: subscription(&[]) }],
        ..JoinGroup::default()
    }
}

/// A heartbeat with every field, and a rebalance timeout of 30 s.
fn full_heartbeat(member_id: &str, epoch: i32, owned: &[TopicIdPartition]) -> ConsumerHeartbeat {
    ConsumerHeartbeat {
        identity: identity(member_id, epoch),
        rebalance_timeout_ms: Some(30_000),
        topics: Some(vec!["t".into()]),
        owned: Some(owned.iter().copied().collect()),
        ..ConsumerHeartbeat::default()
    }
}

impl Harness {
    fn new(partitions: u32) -> Self {
        let (now, responses) = (Instant::now(), BTreeMap::new());
        let machine = GroupStateMachine::new(GroupMembership::default(), options(), now);
        let mut harness = Self { state: State::default(), machine, now, count: 0, responses, commits: 0 };
        harness.run(Request::Join(NodeInfo::default())).unwrap();
        harness.create(1, "t", partitions);
        harness
    }

    fn create(&mut self, id: u128, name: &str, partitions: u32) {
        self.run(Request::CreateTopic(CreateTopic {
            topic: id.into(),
            name: name.into(),
            partitions,
            config: BTreeMap::new(),
        }))
        .unwrap();
    }

    fn run(&mut self, request: Request) -> Result<(), GroupError> {
        self.state.effects(&request)?;
        let session = Session { id: 0.into(), epoch: Epoch::ZERO };
        let number = self.state.next_number(session.id);
        let submission = Submission { session, number, request: Arc::new(request), inline_at: None, in_doubt: false };
        let decision = decide(&self.state, &[submission], siltlog_metadata::CommitContext::new(0, u64::MAX));
        let commit = Commit { slot: self.state.next_slot(), facts: decision.facts, ..Commit::default() };
        self.state.apply(&commit, 0).unwrap();
        Ok(())
    }

    /// The membership as the chain has it.
    fn membership(&self) -> GroupMembership {
        self.state.group(GROUP).map(|group| group.membership.clone()).unwrap_or_default()
    }

    /// Takes one step of the machine, and commits its changes whenever a group task would.
    fn step(&mut self, step: impl FnOnce(&mut GroupStateMachine, RequestId, StepContext<'_>)) -> RequestId {
        self.count += 1;
        step(
            &mut self.machine,
            self.count,
            StepContext { now: self.now, state: &self.state, random: self.count.into() },
        );
        let responses = self.machine.take_responses();
        let is_awaited = responses
            .iter()
            .any(|(_, outcome)| outcome.as_ref().is_ok_and(|response| *response != MembershipResponse::Heartbeat));
        if self.machine.has_metadata_changes() || (is_awaited && self.machine.has_changes()) {
            let (replaces, change) = (self.machine.stamp(), self.machine.take_changes(self.count));
            self.run(
                GroupOperation::UpdateMembership(MembershipUpdate { coordinator: 0.into(), replaces, change })
                    .of(GROUP),
            )
            .unwrap();
            self.commits += 1;
        }
        for (request_id, outcome) in responses {
            assert!(self.responses.insert(request_id, outcome).is_none(), "a request was answered twice");
        }
        self.count
    }

    fn send(&mut self, call: MembershipRequest) -> RequestId {
        self.step(|machine, request_id, context| machine.handle(request_id, call, context))
    }

    #[track_caller]
    fn call(&mut self, call: MembershipRequest) -> MemberResult {
        let request_id = self.send(call);
        self.responses.remove(&request_id).expect("the response is delayed")
    }

    fn wait(&mut self, span: Duration) {
        let until = self.now + span;
        while self.machine.next_tick_at() <= until {
            self.now = self.now.max(self.machine.next_tick_at());
            self.step(|machine, _, context| machine.tick(context));
        }
        self.now = until;
    }

    /// Another coordinator takes over, with only the chain to go by.
    fn fail_over(&mut self) {
        self.machine = GroupStateMachine::new(self.membership(), options(), self.now);
    }

    #[track_caller]
    fn joined(&mut self, request_id: RequestId) -> JoinGroupResult {
        match self.responses.remove(&request_id) {
            Some(Ok(MembershipResponse::Joined(joined))) => joined,
            other => panic!("not joined: {other:?}"),
        }
    }

    /// Sends SyncGroup. The leader gives each member the partition whose number is the member's index.
    fn sync(&mut self, joined: &JoinGroupResult) -> RequestId {
        let assign = |(member, index): (&Arc<_>, u32)| {
            let member: &siltlog_metadata::groups::GroupMember = member;
            (member.id.clone(), encode_assignment(0, &[topic_partition(index)], &self.state))
        };
        let assignments = joined.members.iter().zip(0..).map(assign).collect();
        self.send(MembershipRequest::Sync(SyncGroup {
            identity: identity(&joined.member_id, joined.generation),
            assignments,
            ..SyncGroup::default()
        }))
    }

    #[track_caller]
    fn synced(&mut self, request_id: RequestId) -> Vec<TopicIdPartition> {
        match self.responses.remove(&request_id) {
            Some(Ok(MembershipResponse::Synced(synced))) => {
                Assignment::decode(&synced.assignment, &self.state).unwrap().partitions
            }
            other => panic!("not synced: {other:?}"),
        }
    }

    /// Forms a stable classic group, whose leader is the first member.
    fn form_group<const N: usize>(&mut self, joins: [JoinGroup; N]) -> [MemberIdentity; N] {
        let request_ids = joins.map(|join| self.send(MembershipRequest::Join(join)));
        self.wait(seconds(6));
        let joined = request_ids.map(|request_id| self.joined(request_id));
        joined
            .each_ref()
            .map(|joined| self.sync(joined))
            .into_iter()
            .for_each(|request_id| drop(self.synced(request_id)));
        assert_eq!((self.membership().state(), &joined[0].leader), (GroupState::Stable, &joined[0].member_id));
        joined.map(|joined| identity(&joined.member_id, joined.generation))
    }

    fn heartbeat(&mut self, by: &MemberIdentity) -> Result<(), GroupError> {
        self.call(MembershipRequest::Heartbeat(by.clone())).map(drop)
    }

    #[track_caller]
    fn consumer_heartbeat(&mut self, heartbeat: ConsumerHeartbeat) -> Result<ConsumerHeartbeatResult, GroupError> {
        self.call(MembershipRequest::ConsumerHeartbeat(heartbeat)).map(|response| match response {
            MembershipResponse::ConsumerHeartbeat(result) => result,
            other => panic!("not a heartbeat's answer: {other:?}"),
        })
    }

    fn commit(&mut self, by: &MemberIdentity, partition: u32) -> Result<(), GroupError> {
        let (seen, offsets) = (
            self.state.next_slot(),
            vec![OffsetAndMetadata::new(topic_partition(partition), Offset(self.count as i64))],
        );
        self.run(
            GroupOperation::Commit(OffsetCommit { seen, member: by.clone(), offsets, ..OffsetCommit::default() })
                .of(GROUP),
        )
    }
}

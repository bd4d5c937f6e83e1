//! The machines, with time as an argument. Their changes go through the real `decide` and `apply`.

mod classic;
mod consumer;
mod coordinator;
mod model;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use siltlog_metadata::groups::request::{GroupOperation, MembershipUpdate, OffsetCommit};
use siltlog_metadata::groups::{
    GroupMembership, GroupState, MemberIdentity, OffsetAndMetadata, Protocol, TopicIdPartition,
};
use siltlog_metadata::{self, Commit, NodeInfo, Request, Session, State, Submission, decide};
use tokio::time::Instant;

use crate::embedded::{Assignment, encode_assignment};
use crate::machine::{Machine, Outcome, Ticket, Turn};
use crate::{Answer, Call, ConsumerHeartbeat, ConsumerHeartbeatResult, GroupError, GroupOptions, Join, Joined, Sync};

const GROUP: &str = "g";

/// A chain in memory with the topic `t`, and the coordinator of one group.
struct Scene {
    state: State,
    machine: Machine,
    now: Instant,
    count: u64,
    answers: BTreeMap<Ticket, Outcome>,
    /// How often the roster has been committed.
    commits: u32,
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn options() -> GroupOptions {
    GroupOptions::new(Duration::ZERO)
}

fn part(partition: u32) -> TopicIdPartition {
    TopicIdPartition { topic: 1.into(), partition }
}

fn by(member_id: &str, generation: i32) -> MemberIdentity {
    MemberIdentity { member_id: member_id.into(), instance_id: None, generation }
}

/// To `t`, in version 1.
fn subscription(owned: &[TopicIdPartition]) -> Vec<u8> {
    let mut bytes = b"\0\x01\0\0\0\x01\0\x01t\xff\xff\xff\xff\0\0\0\x01\0\x01t".to_vec();
    bytes.put_u32(owned.len() as u32);
    owned.iter().for_each(|part| bytes.put_u32(part.partition));
    bytes
}

/// With a session of 10 s, and 30 s for a rebalance.
fn join(member_id: &str) -> Join {
    Join {
        member_id: member_id.into(),
        session_timeout_ms: 10_000,
        rebalance_timeout_ms: 30_000,
        protocol_type: "consumer".into(),
        protocols: vec![Protocol { name: "range".into(), metadata: subscription(&[]) }],
        ..Join::default()
    }
}

/// A full heartbeat, with 30 s for a rebalance.
fn beat(member_id: &str, epoch: i32, owned: &[TopicIdPartition]) -> ConsumerHeartbeat {
    ConsumerHeartbeat {
        by: by(member_id, epoch),
        rebalance_timeout_ms: Some(30_000),
        topics: Some(vec!["t".into()]),
        owned: Some(owned.iter().copied().collect()),
        ..ConsumerHeartbeat::default()
    }
}

impl Scene {
    fn new(partitions: u32) -> Self {
        let (now, answers) = (Instant::now(), BTreeMap::new());
        let machine = Machine::new(GroupMembership::default(), options(), now);
        let mut scene = Self { state: State::default(), machine, now, count: 0, answers, commits: 0 };
        scene.run(Request::Join(NodeInfo::default())).unwrap();
        scene.create(1, "t", partitions);
        scene
    }

    fn create(&mut self, id: u128, name: &str, partitions: u32) {
        self.run(Request::CreateTopic { topic: id.into(), name: name.into(), partitions, config: BTreeMap::new() })
            .unwrap();
    }

    fn run(&mut self, request: Request) -> Result<(), GroupError> {
        self.state.effects(&request)?;
        let session = Session { id: 0.into(), epoch: 0 };
        let number = self.state.next_number(session.id);
        let submission = Submission { session, number, request: Arc::new(request), inline_at: None, in_doubt: false };
        let decision = decide(&self.state, &[submission], siltlog_metadata::CommitContext::new(0, u64::MAX));
        let commit = Commit { slot: self.state.next_slot(), facts: decision.facts, ..Commit::default() };
        self.state.apply(&commit, 0).unwrap();
        Ok(())
    }

    /// As the chain has it.
    fn roster(&self) -> GroupMembership {
        self.state.group(GROUP).map(|group| group.membership.clone()).unwrap_or_default()
    }

    fn step(&mut self, step: impl FnOnce(&mut Machine, Ticket, Turn<'_>)) -> Ticket {
        self.count += 1;
        step(&mut self.machine, self.count, Turn { now: self.now, state: &self.state, random: self.count.into() });
        let answers = self.machine.take_answers();
        let is_awaited =
            answers.iter().any(|(_, outcome)| outcome.as_ref().is_ok_and(|answer| *answer != Answer::Alive));
        if self.machine.has_news() || (is_awaited && self.machine.has_changes()) {
            let (replaces, change) = (self.machine.stamp(), self.machine.take_changes(self.count));
            self.run(
                GroupOperation::UpdateMembership(MembershipUpdate { coordinator: 0.into(), replaces, change })
                    .of(GROUP),
            )
            .unwrap();
            self.commits += 1;
        }
        for (ticket, outcome) in answers {
            assert!(self.answers.insert(ticket, outcome).is_none(), "a call was answered twice");
        }
        self.count
    }

    fn send(&mut self, call: Call) -> Ticket {
        self.step(|machine, ticket, turn| machine.call(ticket, call, turn))
    }

    #[track_caller]
    fn call(&mut self, call: Call) -> Outcome {
        let ticket = self.send(call);
        self.answers.remove(&ticket).expect("the call is parked")
    }

    fn wait(&mut self, span: Duration) {
        let until = self.now + span;
        while self.machine.due_at() <= until {
            self.now = self.now.max(self.machine.due_at());
            self.step(|machine, _, turn| machine.tick(turn));
        }
        self.now = until;
    }

    /// Another coordinator takes over, with only the chain to go by.
    fn fail_over(&mut self) {
        self.machine = Machine::new(self.roster(), options(), self.now);
    }

    #[track_caller]
    fn joined(&mut self, ticket: Ticket) -> Joined {
        match self.answers.remove(&ticket) {
            Some(Ok(Answer::Joined(joined))) => joined,
            other => panic!("not joined: {other:?}"),
        }
    }

    /// The leader gives each member the partition of its place in the list.
    fn sync(&mut self, joined: &Joined) -> Ticket {
        let assign = |(member, place): (&Arc<_>, u32)| {
            let member: &siltlog_metadata::groups::GroupMember = member;
            (member.id.clone(), encode_assignment(0, &[part(place)], &self.state))
        };
        let assignments = joined.members.iter().zip(0..).map(assign).collect();
        self.send(Call::Sync(Sync { by: by(&joined.member_id, joined.generation), assignments, ..Sync::default() }))
    }

    #[track_caller]
    fn synced(&mut self, ticket: Ticket) -> Vec<TopicIdPartition> {
        match self.answers.remove(&ticket) {
            Some(Ok(Answer::Synced(synced))) => Assignment::decode(&synced.assignment, &self.state).unwrap().parts,
            other => panic!("not synced: {other:?}"),
        }
    }

    /// A stable classic group. The first is the leader.
    fn form<const N: usize>(&mut self, joins: [Join; N]) -> [MemberIdentity; N] {
        let tickets = joins.map(|join| self.send(Call::Join(join)));
        self.wait(seconds(6));
        let joined = tickets.map(|ticket| self.joined(ticket));
        joined.each_ref().map(|joined| self.sync(joined)).into_iter().for_each(|ticket| drop(self.synced(ticket)));
        assert_eq!((self.roster().phase(), &joined[0].leader), (GroupState::Stable, &joined[0].member_id));
        joined.map(|joined| by(&joined.member_id, joined.generation))
    }

    fn heartbeat(&mut self, by: &MemberIdentity) -> Result<(), GroupError> {
        self.call(Call::Heartbeat(by.clone())).map(drop)
    }

    #[track_caller]
    fn beat(&mut self, beat: ConsumerHeartbeat) -> Result<ConsumerHeartbeatResult, GroupError> {
        self.call(Call::Beat(beat)).map(|answer| match answer {
            Answer::Beaten(beaten) => beaten,
            other => panic!("not a heartbeat's answer: {other:?}"),
        })
    }

    fn commit(&mut self, by: &MemberIdentity, partition: u32) -> Result<(), GroupError> {
        let (seen, offsets) =
            (self.state.next_slot(), vec![OffsetAndMetadata::bare(part(partition), self.count as i64)]);
        self.run(
            GroupOperation::Commit(OffsetCommit { seen, by: by.clone(), offsets, ..OffsetCommit::default() }).of(GROUP),
        )
    }
}

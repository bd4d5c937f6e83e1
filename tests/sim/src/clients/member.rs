//! Members of one group, in either protocol, who commit offsets that tell whose they are and in what order they were sent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use siltlog_groups::{
    CommitOffsets, ConsumerHeartbeat, GroupError, JoinGroup, MembershipRequest, MembershipResponse, SyncGroup,
};
use siltlog_metadata::groups::{MemberIdentity, OffsetAndMetadata, Protocol};
use siltlog_metadata::{NodeId, Offset, TopicIdPartition};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::history::PLAIN;
use crate::ledger::{SHARED, SPAN};
use crate::process::Process;
use crate::world::World;

const SESSION_MS: i32 = 6000;
const REBALANCE_MS: i32 = 5000;
/// The topic's name, as a subscription or an assignment has it, after the version.
const ONE_TOPIC: [u8; 10] = [0, 0, 0, 0, 0, 1, 0, 2, b't', b'1'];
const NO_USER_DATA: [u8; 4] = [255; 4];

struct Member {
    world: Arc<World>,
    is_classic: bool,
    by: MemberIdentity,
    /// With the last offset sent for each.
    owned: BTreeMap<TopicIdPartition, i64>,
    /// The node that it takes for its coordinator.
    coordinator: Option<NodeId>,
    /// A commit that it gave up on would be overtaken by the next at the same node, as on a second connection.
    abandoned: BTreeMap<NodeId, oneshot::Receiver<Vec<Result<(), GroupError>>>>,
}

/// One member after another. The last stays for ever, with its heartbeats and its unchanged commits.
pub async fn live(world: Arc<World>) {
    loop {
        let is_classic = world.chance(world.plan.classic_members);
        let member_id = if is_classic { String::new() } else { world.draw(0..u64::MAX).to_string() };
        let by = MemberIdentity { member_id, instance_id: None, generation: 0 };
        let (owned, abandoned) = (BTreeMap::new(), BTreeMap::new());
        let mut member = Member { world: world.clone(), is_classic, by, owned, coordinator: None, abandoned };
        while !world.meets_fault(0.03) {
            let outcome = if is_classic { member.heartbeat().await } else { member.beat().await };
            if outcome.as_ref().is_err_and(|error| member.is_fenced_by(error)) {
                world.note((&member.by.member_id, "is fenced", &outcome.err().map(|error| error.to_string())));
                member.owned.clear();
                member.by.generation = 0;
            }
            // So that it goes on committing, as a zombie.
            for _ in 0..if world.meets_fault(0.03) { 30 } else { 1 } {
                member.commit().await;
                world.sleep_ms(if world.is_stormy() { 0..600 } else { 1000..2000 }).await;
            }
        }
        if world.chance(0.7) {
            let leave = ConsumerHeartbeat {
                identity: MemberIdentity { generation: -1, ..member.by.clone() },
                ..ConsumerHeartbeat::default()
            };
            let _ = member
                .call(if is_classic {
                    MembershipRequest::Leave(vec![member.by.clone()])
                } else {
                    MembershipRequest::ConsumerHeartbeat(leave)
                })
                .await;
        }
    }
}

impl Member {
    fn is_fenced_by(&mut self, error: &GroupError) -> bool {
        match error {
            GroupError::UnknownMember if self.is_classic => self.by.member_id.clear(),
            GroupError::MemberIdRequired(id) => self.by.member_id = id.clone(),
            GroupError::UnknownMember | GroupError::NoSuchGroup(_) | GroupError::FencedEpoch => {}
            GroupError::IllegalGeneration | GroupError::Rebalancing => {}
            GroupError::NotCoordinator | GroupError::Unavailable(_) => return false,
            error => panic!("a member was refused for no good reason: {error}"),
        }
        true
    }

    fn find_coordinator(&mut self) -> Option<Process> {
        let nodes = self.world.live_nodes();
        if self.coordinator.is_none() {
            self.coordinator = Some(self.world.pick(&nodes)?.manifest.snapshot().coordinator(SHARED)?.id);
        }
        let node = nodes.into_iter().find(|node| Some(node.me().id) == self.coordinator);
        self.coordinator.take_if(|_| node.is_none());
        node
    }

    async fn call(&mut self, call: MembershipRequest) -> Result<MembershipResponse, GroupError> {
        let node = self.find_coordinator().ok_or(GroupError::NotCoordinator)?;
        let patience =
            Duration::from_secs(if matches!(call, MembershipRequest::Join(_) | MembershipRequest::Sync(_)) {
                8
            } else {
                2
            });
        let answer =
            timeout(patience, node.pid.run(async move { node.node().groups.handle(SHARED, call).await })).await;
        let outcome = answer.ok().and_then(Result::ok).unwrap_or(Err(GroupError::NotCoordinator));
        self.coordinator.take_if(|_| matches!(outcome, Err(GroupError::NotCoordinator | GroupError::Unavailable(_))));
        outcome
    }

    /// As an eager consumer: it has given up everything before it joins.
    async fn heartbeat(&mut self) -> Result<(), GroupError> {
        if self.by.generation > 0 {
            return self.call(MembershipRequest::Heartbeat(self.by.clone())).await.map(drop);
        }
        let join = JoinGroup {
            member_id: self.by.member_id.clone(),
            session_timeout_ms: SESSION_MS,
            rebalance_timeout_ms: REBALANCE_MS,
            protocol_type: "consumer".into(),
            protocols: vec![Protocol { name: "random".into(), metadata: [&ONE_TOPIC[..], &NO_USER_DATA].concat() }],
            requires_known_member_id: true,
            ..JoinGroup::default()
        };
        let MembershipResponse::Joined(joined) = self.call(MembershipRequest::Join(join)).await? else {
            panic!("not a join's answer")
        };
        let owners = PLAIN.map(|part| (self.world.pick(&joined.members).map(|member| &member.id), part.1));
        let assignments = joined.members.iter().map(|member| {
            let own = Vec::from_iter(owners.iter().filter(|owner| owner.0 == Some(&member.id)).map(|owner| owner.1));
            let numbers = [own.len() as u32].into_iter().chain(own).flat_map(u32::to_be_bytes);
            (member.id.clone(), ONE_TOPIC.into_iter().chain(numbers).chain(NO_USER_DATA).collect())
        });
        let by = MemberIdentity { generation: joined.generation, ..self.by.clone() };
        let sync = SyncGroup { identity: by.clone(), assignments: assignments.collect(), ..SyncGroup::default() };
        let MembershipResponse::Synced(synced) = self.call(MembershipRequest::Sync(sync)).await? else {
            panic!("not a sync's answer")
        };
        let numbers = synced.assignment.get(ONE_TOPIC.len() + 4..).unwrap_or_default().chunks(4);
        let partitions = numbers.filter(|number| *number != NO_USER_DATA).map(|number| u32::from(number[3]));
        self.take(
            by.generation,
            partitions.map(|partition| TopicIdPartition { topic: PLAIN[0].topic(), partition }).collect(),
        );
        Ok(())
    }

    async fn beat(&mut self) -> Result<(), GroupError> {
        let beat = ConsumerHeartbeat {
            identity: self.by.clone(),
            rebalance_timeout_ms: Some(REBALANCE_MS as u32),
            topics: Some(vec!["t1".into()]),
            owned: Some(self.owned.keys().copied().collect()),
            ..ConsumerHeartbeat::default()
        };
        let MembershipResponse::ConsumerHeartbeat(beaten) =
            self.call(MembershipRequest::ConsumerHeartbeat(beat)).await?
        else {
            panic!("not a heartbeat's answer")
        };
        self.take(beaten.epoch, beaten.assignment.expect("a full heartbeat gets the assignment").into_iter().collect());
        Ok(())
    }

    fn take(&mut self, generation: i32, parts: BTreeSet<TopicIdPartition>) {
        self.by.generation = generation;
        self.owned.retain(|part, _| parts.contains(part));
        for part in parts {
            self.owned.entry(part).or_insert_with(|| {
                self.world.note((&self.by.member_id, "gets", part.partition, generation));
                let mut chain = self.world.chain.lock();
                chain.ledger.granted(part, generation);
                i64::from(generation) * SPAN + chain.ledger.next_number()
            });
        }
    }

    async fn commit(&mut self) {
        let Some(node) = self.find_coordinator().filter(|_| !self.owned.is_empty()) else { return };
        self.abandoned.retain(|_, outcome| outcome.try_recv() == Err(oneshot::error::TryRecvError::Empty));
        if self.abandoned.contains_key(&node.me().id) {
            return;
        }
        let commits = Vec::from_iter((0..self.world.draw(1..3)).map(|_| {
            for offset in self.owned.values_mut().filter(|_| self.world.meets_fault(0.7)) {
                *offset += self.world.chain.lock().ledger.next_number() - *offset % SPAN;
            }
            let offsets =
                self.owned.iter().map(|(part, offset)| OffsetAndMetadata::new(*part, Offset(*offset))).collect();
            CommitOffsets { identity: self.by.clone(), offsets, retention: None }
        }));
        let (id, sent, seen) = (node.me().id, commits.clone(), node.manifest.snapshot().next_slot());
        let mut answer = node.pid.run(async move { node.node().groups.commit_offsets(SHARED, &sent, seen).await });
        let Ok(outcomes) = timeout(Duration::from_secs(2), &mut answer).await else {
            self.abandoned.insert(id, answer);
            self.coordinator = None;
            return;
        };
        let mut chain = self.world.chain.lock();
        for (commit, _) in commits.iter().zip(outcomes.unwrap_or_default()).filter(|(_, outcome)| outcome.is_ok()) {
            commit.offsets.iter().for_each(|offset| chain.ledger.acknowledged(offset));
        }
    }
}

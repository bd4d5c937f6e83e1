//! The members of one consumer group, in either protocol. Each offset that they commit shows which member sent it, and
//! in what order.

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

use crate::checkers::groups::{OFFSETS_PER_GENERATION, SHARED_GROUP};
use crate::process::Process;
use crate::topics::PLAIN;
use crate::world::World;

const SESSION_TIMEOUT_MS: i32 = 6000;
const REBALANCE_TIMEOUT_MS: i32 = 5000;
/// The start of a subscription or an assignment in the classic protocol: the version, a count of one topic, and that
/// topic's name.
const ONE_TOPIC: [u8; 10] = [0, 0, 0, 0, 0, 1, 0, 2, b't', b'1'];
const NO_USER_DATA: [u8; 4] = [255; 4];

struct Member {
    world: Arc<World>,
    is_classic: bool,
    identity: MemberIdentity,
    /// The partitions that the member believes it owns, each with the last offset that it sent.
    owned: BTreeMap<TopicIdPartition, i64>,
    /// The node that the member believes to be its coordinator.
    coordinator: Option<NodeId>,
    /// The offset commit that timed out at each node. Until that finishes the member sends no other there, because the
    /// new one could overtake it, as on a second connection.
    timed_out_commits: BTreeMap<NodeId, oneshot::Receiver<Vec<Result<(), GroupError>>>>,
}

/// Runs one member after another, each of which ends by leaving or by going silent. The last runs forever, sending
/// heartbeats and committing unchanged offsets.
pub async fn run(world: Arc<World>) {
    loop {
        let is_classic = world.chance(world.config.classic_member_share);
        let member_id = if is_classic { String::new() } else { world.draw(0..u64::MAX).to_string() };
        let identity = MemberIdentity { member_id, instance_id: None, generation_or_member_epoch: 0 };
        let (owned, timed_out_commits) = (BTreeMap::new(), BTreeMap::new());
        let mut member =
            Member { world: world.clone(), is_classic, identity, owned, coordinator: None, timed_out_commits };
        while !world.should_inject(0.03) {
            let outcome = if is_classic { member.classic_heartbeat().await } else { member.consumer_heartbeat().await };
            if outcome.as_ref().is_err_and(|error| member.is_fenced_by(error)) {
                world.trace((&member.identity.member_id, "is fenced", &outcome.err().map(|error| error.to_string())));
                member.owned.clear();
                member.identity.generation_or_member_epoch = 0;
            }
            // Sometimes the member commits many times without a heartbeat, so that it goes on committing as a zombie.
            for _ in 0..if world.should_inject(0.03) { 30 } else { 1 } {
                member.commit().await;
                world.sleep_ms(if world.faults_enabled() { 0..600 } else { 1000..2000 }).await;
            }
        }
        if world.chance(0.7) {
            let leave = ConsumerHeartbeat {
                identity: MemberIdentity { generation_or_member_epoch: -1, ..member.identity.clone() },
                ..ConsumerHeartbeat::default()
            };
            let _ = member
                .call(if is_classic {
                    MembershipRequest::Leave(vec![member.identity.clone()])
                } else {
                    MembershipRequest::ConsumerHeartbeat(leave)
                })
                .await;
        }
    }
}

impl Member {
    /// Returns whether `error` means that the member must join again, and updates its member id as the error demands.
    fn is_fenced_by(&mut self, error: &GroupError) -> bool {
        match error {
            GroupError::UnknownMember if self.is_classic => self.identity.member_id.clear(),
            GroupError::MemberIdRequired(id) => self.identity.member_id = id.clone(),
            GroupError::UnknownMember | GroupError::NoSuchGroup(_) | GroupError::FencedEpoch => {}
            GroupError::IllegalGeneration | GroupError::Rebalancing => {}
            GroupError::NotCoordinator | GroupError::Unavailable(_) => return false,
            error => panic!("a member was refused for no good reason: {error}"),
        }
        true
    }

    fn find_coordinator(&mut self) -> Option<Process> {
        let processes = self.world.live_nodes();
        if self.coordinator.is_none() {
            self.coordinator = Some(self.world.pick(&processes)?.manifest.snapshot().coordinator(SHARED_GROUP)?.id);
        }
        let process = processes.into_iter().find(|process| Some(process.me().id) == self.coordinator);
        self.coordinator.take_if(|_| process.is_none());
        process
    }

    async fn call(&mut self, request: MembershipRequest) -> Result<MembershipResponse, GroupError> {
        let process = self.find_coordinator().ok_or(GroupError::NotCoordinator)?;
        let awaits_rebalance = matches!(request, MembershipRequest::Join(_) | MembershipRequest::Sync(_));
        let max_wait = Duration::from_secs(if awaits_rebalance { 8 } else { 2 });
        let response = timeout(
            max_wait,
            process.pid.run(async move { process.node().groups.handle(SHARED_GROUP, request).await }),
        )
        .await;
        let outcome = response.ok().and_then(Result::ok).unwrap_or(Err(GroupError::NotCoordinator));
        self.coordinator.take_if(|_| matches!(outcome, Err(GroupError::NotCoordinator | GroupError::Unavailable(_))));
        outcome
    }

    /// Sends a heartbeat in the classic protocol, or joins and syncs if the member has no generation. Like an eager
    /// consumer, it has given up all its partitions before it joins.
    async fn classic_heartbeat(&mut self) -> Result<(), GroupError> {
        if self.identity.generation_or_member_epoch > 0 {
            return self.call(MembershipRequest::Heartbeat(self.identity.clone())).await.map(drop);
        }
        let join = JoinGroup {
            member_id: self.identity.member_id.clone(),
            session_timeout_ms: SESSION_TIMEOUT_MS,
            rebalance_timeout_ms: REBALANCE_TIMEOUT_MS,
            protocol_type: "consumer".into(),
            protocols: vec![Protocol { name: "random".into(), metadata: [&ONE_TOPIC[..], &NO_USER_DATA].concat() }],
            requires_known_member_id: true,
            ..JoinGroup::default()
        };
        let MembershipResponse::Joined(joined) = self.call(MembershipRequest::Join(join)).await? else {
            panic!("not a JoinGroup response")
        };
        let owners =
            PLAIN.map(|partition| (self.world.pick(&joined.members).map(|member| &member.id), partition.index));
        let assignments = joined.members.iter().map(|member| {
            let own = Vec::from_iter(owners.iter().filter(|owner| owner.0 == Some(&member.id)).map(|owner| owner.1));
            let numbers = [own.len() as u32].into_iter().chain(own).flat_map(u32::to_be_bytes);
            (member.id.clone(), ONE_TOPIC.into_iter().chain(numbers).chain(NO_USER_DATA).collect())
        });
        let identity = MemberIdentity { generation_or_member_epoch: joined.generation, ..self.identity.clone() };
        let sync = SyncGroup { identity: identity.clone(), assignments: assignments.collect(), ..SyncGroup::default() };
        let MembershipResponse::Synced(synced) = self.call(MembershipRequest::Sync(sync)).await? else {
            panic!("not a SyncGroup response")
        };
        let numbers = synced.assignment.get(ONE_TOPIC.len() + 4..).unwrap_or_default().chunks(4);
        let partitions = numbers.filter(|number| *number != NO_USER_DATA).map(|number| u32::from(number[3]));
        self.accept_assignment(
            identity.generation_or_member_epoch,
            partitions.map(|partition| TopicIdPartition { topic: PLAIN[0].topic(), partition }).collect(),
        );
        Ok(())
    }

    /// Sends a heartbeat in the protocol of KIP-848, and accepts the assignment in the response.
    async fn consumer_heartbeat(&mut self) -> Result<(), GroupError> {
        let heartbeat = ConsumerHeartbeat {
            identity: self.identity.clone(),
            rebalance_timeout_ms: Some(REBALANCE_TIMEOUT_MS as u32),
            topics: Some(vec!["t1".into()]),
            owned: Some(self.owned.keys().copied().collect()),
            ..ConsumerHeartbeat::default()
        };
        let MembershipResponse::ConsumerHeartbeat(response) =
            self.call(MembershipRequest::ConsumerHeartbeat(heartbeat)).await?
        else {
            panic!("not a ConsumerGroupHeartbeat response")
        };
        self.accept_assignment(
            response.epoch,
            response.assignment.expect("a full heartbeat gets the assignment").into_iter().collect(),
        );
        Ok(())
    }

    fn accept_assignment(&mut self, generation: i32, partitions: BTreeSet<TopicIdPartition>) {
        self.identity.generation_or_member_epoch = generation;
        self.owned.retain(|partition, _| partitions.contains(partition));
        for partition in partitions {
            self.owned.entry(partition).or_insert_with(|| {
                self.world.trace((&self.identity.member_id, "gets", partition.partition, generation));
                let mut chain = self.world.chain.lock();
                chain.groups.on_assigned(partition, generation);
                i64::from(generation) * OFFSETS_PER_GENERATION + chain.groups.next_sequence()
            });
        }
    }

    /// Sends one or two offset commits together, and reports those that are acknowledged to the checker.
    async fn commit(&mut self) {
        let Some(process) = self.find_coordinator().filter(|_| !self.owned.is_empty()) else { return };
        self.timed_out_commits.retain(|_, outcome| outcome.try_recv() == Err(oneshot::error::TryRecvError::Empty));
        if self.timed_out_commits.contains_key(&process.me().id) {
            return;
        }
        let commits = Vec::from_iter((0..self.world.draw(1..3)).map(|_| {
            for offset in self.owned.values_mut().filter(|_| self.world.should_inject(0.7)) {
                *offset += self.world.chain.lock().groups.next_sequence() - *offset % OFFSETS_PER_GENERATION;
            }
            let offsets = self
                .owned
                .iter()
                .map(|(partition, offset)| OffsetAndMetadata::new(*partition, Offset(*offset)))
                .collect();
            CommitOffsets { identity: self.identity.clone(), offsets, retention: None }
        }));
        let (id, sent, seen) = (process.me().id, commits.clone(), process.manifest.snapshot().next_slot());
        let mut response =
            process.pid.run(async move { process.node().groups.commit_offsets(SHARED_GROUP, &sent, seen).await });
        let Ok(outcomes) = timeout(Duration::from_secs(2), &mut response).await else {
            self.timed_out_commits.insert(id, response);
            self.coordinator = None;
            return;
        };
        let mut chain = self.world.chain.lock();
        for (commit, _) in commits.iter().zip(outcomes.unwrap_or_default()).filter(|(_, outcome)| outcome.is_ok()) {
            commit.offsets.iter().for_each(|offset| chain.groups.on_acknowledged(offset));
        }
    }
}

//! A scenario for a consumer group that uses the classic protocol.
//!
//! A broker holds back its response to some JoinGroup and SyncGroup requests. Nothing shows that it has received such a
//! request, unless the request begins a rebalance. So the others are sent together with the request that releases them
//! all, where their order cannot matter.

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use siltlog_rig::wait_for;

use super::super::brokers::Connection;
use super::super::generator::Generator;
use super::super::harness::{Diverged, Harness, RequestPair, ScenarioResult};
use super::TIMEOUT_MS;
use super::offsets::{self, Sender, group};
use crate::wire::text;

/// What the scenario knows of the group, from Kafka's responses.
#[derive(Default)]
struct Group {
    state: String,
    generation: i32,
    leader: String,
    protocol: Option<StrBytes>,
    members: Vec<Sender>,
    /// The members that have left or been replaced.
    former: Vec<Sender>,
    /// The member ids that were assigned with MEMBER_ID_REQUIRED, and have not yet been used to join.
    pending: Vec<String>,
    /// The JoinGroup request that began this rebalance and still awaits its response, with its member's id.
    waiting_join: Option<(String, RequestPair<JoinGroupRequest>, [Connection; 2])>,
    /// The last JoinGroup request that was accepted. Every member supports its protocols.
    last_join: JoinGroupRequest,
}

const DEAD: &str = "Dead";
const PREPARING: &str = "PreparingRebalance";
const COMPLETING: &str = "CompletingRebalance";

pub fn run(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 2, &[]), ("b", 1, &[])])?;
    let mut group = Group { state: DEAD.into(), ..Group::default() };
    for step in 0..110 {
        // A member id begins with the client id, so a new client id in each step lets the two brokers' members be
        // matched.
        harness.client_id = format!("client{step}");
        let senders = group.senders(harness);
        match (harness.rng.in_range(0..26), &*group.state) {
            (0..6, PREPARING) => group.rejoin_all(harness)?,
            (0..6, COMPLETING) => group.sync_all(harness)?,
            (6..9, PREPARING) | (9..11, _) => drop(harness.call(|g| heartbeat(g, &senders))?),
            (0..9, _) => group.join(harness, &senders)?,
            (11..13, _) => group.sync(harness, &senders)?,
            (13..15, _) => group.leave(harness, &senders)?,
            // Kafka uses the previous generation's subscriptions until the next generation begins.
            (16, state) if state != PREPARING => drop(harness.call(offsets::offset_delete)?),
            // Siltlog does not store pending member ids, so they would outlive the deletion of a group that has only
            // offsets.
            (15, _) if group.pending.is_empty() => drop(harness.call(offsets::delete_groups)?),
            (17, _) if harness.rng.one_in(3) => recreate_topic(harness)?,
            _ => offsets::step(harness, &senders)?,
        }
        group.refresh(harness)?;
    }
    Ok(())
}

impl Group {
    /// Returns the identities that a request may use: the members, the pending members, and sometimes a former member.
    fn senders(&self, harness: &Harness<'_>) -> Vec<Sender> {
        let pending = self.pending.iter().map(|id| Sender { id: id.clone(), ..Sender::NON_MEMBER });
        let former = self.former.last().filter(|_| harness.rng.fork().one_in(3)).cloned();
        self.members.iter().cloned().chain(pending).chain(former).collect()
    }

    /// Describes the group to update this model. Also receives the response to the waiting JoinGroup, if that is due.
    fn refresh(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let (_, response) = harness.call_in(4.., describe)?;
        let group = &response.groups[0];
        self.state = group.group_state.to_string();
        let is_member = |id: &str| group.members.iter().any(|member| *member.member_id == *id);
        if let Some((_, generated, connections)) =
            self.waiting_join.take_if(|(id, ..)| self.state != PREPARING || !is_member(id))
        {
            // No client reads the member id in an error response, and Kafka's depends on timing.
            let without_id_on_error = |response: JoinGroupResponse| {
                if response.error_code == 0 { response } else { response.with_member_id(text("")) }
            };
            let responses =
                connections.map(|mut connection| connection.receive(generated.version).map(without_id_on_error));
            self.record_join(harness.compare(generated, responses)?);
        }
        self.former.extend(self.members.drain(..).filter(|member| !is_member(&member.id)));
        self.pending.retain(|id| !is_member(id));
        self.members.extend(group.members.iter().map(|member| Sender {
            id: member.member_id.to_string(),
            instance: member.group_instance_id.clone(),
            generation: self.generation,
        }));
        self.members.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(())
    }

    fn record_join(&mut self, (request, response): (JoinGroupRequest, JoinGroupResponse)) {
        if response.error_code == Code::MemberIdRequired.code() {
            self.pending.push(response.member_id.to_string());
        } else if response.error_code == 0 {
            // If the protocol version cannot tell a static leader's replacement to skip the assignment, the response
            // names the old leader.
            let replaces_leader = request.member_id.is_empty()
                && self
                    .members
                    .iter()
                    .any(|old| old.id == *response.leader && old.instance == request.group_instance_id)
                && request.group_instance_id.is_some();
            self.leader = if replaces_leader { response.member_id } else { response.leader }.to_string();
            (self.generation, self.protocol, self.last_join) =
                (response.generation_id, response.protocol_name, request);
        }
    }

    /// Sends a JoinGroup request, and waits until each broker has either responded or started a rebalance.
    fn join(&mut self, harness: &mut Harness<'_>, senders: &[Sender]) -> ScenarioResult {
        let generated = harness.generate(.., |g| {
            let new_member =
                Sender { instance: g.one_in(3).then(|| text(g.pick(&["i1", "i2"]))), ..Sender::NON_MEMBER };
            let is_new = self.state == DEAD || senders.len() < 4 && g.coin_flip();
            join(g, &if is_new { new_member } else { Sender::pick_from(g, senders) })
        });
        let (connections, describe_request, join_request) =
            (harness.send_on_new_connections(&generated), harness.generate(5..=5, describe), &generated.requests[0]);
        let has_other_pending =
            !self.members.is_empty() && self.pending.iter().any(|id| **id != *join_request.member_id);
        let [kafka_waiting, siltlog_waiting] = [0, 1].map(|side| {
            wait_for("the join is answered or waiting", || {
                let group = harness.brokers.control[side].call(&describe_request.requests[side], 5).groups.remove(0);
                let is_waiting = &*group.group_state == PREPARING && (group.members.len() > 1 || has_other_pending);
                (is_waiting || connections[side].has_response()).then(|| is_waiting.then_some(group.members))
            })
        });
        if kafka_waiting.is_none() && siltlog_waiting.is_some() {
            let [mut kafka, _] = connections;
            let kafka_response = kafka.receive::<JoinGroupResponse>(generated.version);
            return harness.compare(generated, [kafka_response, None]).and(Err(Diverged));
        }
        let Some(members) = kafka_waiting else {
            let (request, response) = harness.receive_and_compare(generated, connections)?;
            let is_uncreated = self.state == DEAD && response.error_code != 0;
            self.record_join((request, response));
            return if is_uncreated { offsets::create_group(harness) } else { Ok(()) };
        };
        let new = members.iter().find(|member| self.members.iter().all(|old| old.id != *member.member_id));
        let id = new.map_or(&join_request.member_id, |member| &member.member_id).to_string();
        self.last_join = join_request.clone();
        self.waiting_join = Some((id, generated, connections));
        Ok(())
    }

    /// Has every member and pending member join, which completes the rebalance.
    fn rejoin_all(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let pending = self.pending.drain(..).map(|id| Sender { id, ..Sender::NON_MEMBER });
        let is_waiting = |member: &Sender| self.waiting_join.as_ref().is_some_and(|(id, ..)| *id == member.id);
        let mut calls = Vec::new();
        for sender in self.members.iter().cloned().chain(pending).filter(|member| !is_waiting(member)) {
            let generated = harness.generate(.., |g| {
                let request = join(g, &sender).with_session_timeout_ms(TIMEOUT_MS);
                request
                    .with_protocol_type(self.last_join.protocol_type.clone())
                    .with_protocols(self.last_join.protocols.clone())
            });
            calls.push((harness.send_on_new_connections(&generated), generated));
        }
        calls.into_iter().try_for_each(|(connections, generated)| {
            harness.receive_and_compare(generated, connections).map(|response| self.record_join(response))
        })
    }

    fn sync_from(&self, g: &Generator<'_>, sender: &Sender) -> SyncGroupRequest {
        let request = sync(g, sender, &self.members).with_protocol_name(self.protocol.clone());
        request.with_protocol_type(Some(self.last_join.protocol_type.clone()))
    }

    /// Has the leader and a random subset of the other members send SyncGroup together.
    fn sync_all(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let mut calls = Vec::new();
        for sender in
            Vec::from_iter(self.members.iter().filter(|member| member.id == self.leader || harness.rng.coin_flip()))
        {
            let generated = harness.generate(.., |g| self.sync_from(g, sender));
            calls.push((harness.send_on_new_connections(&generated), generated));
        }
        calls
            .into_iter()
            .try_for_each(|(connections, generated)| harness.receive_and_compare(generated, connections).map(drop))
    }

    /// Sends one SyncGroup request, from a sender that will not be made to wait for the leader.
    fn sync(&mut self, harness: &mut Harness<'_>, senders: &[Sender]) -> ScenarioResult {
        let may_wait = |sender: &Sender| {
            self.state == COMPLETING && sender.generation == self.generation && sender.id != self.leader
        };
        let result = harness.call(|g| {
            let sender =
                Some(Sender::pick_from(g, senders)).filter(|sender| !may_wait(sender)).unwrap_or(Sender::NON_MEMBER);
            let mut request = self.sync_from(g, &sender).with_group_id(group(g));
            if g.version_in(5..) {
                request.protocol_type = g.usually(request.protocol_type, &[None, Some(text("other"))]);
                request.protocol_name = g.usually(request.protocol_name, &[None, Some(text("other"))]);
            }
            request
        });
        result.map(drop)
    }

    fn leave(&mut self, harness: &mut Harness<'_>, senders: &[Sender]) -> ScenarioResult {
        let must_stay = |sender: &Sender| {
            let is_named = |member: &&Sender| {
                member.id == sender.id || member.instance.is_some() && member.instance == sender.instance
            };
            match self.members.iter().find(is_named) {
                // Among several remaining members, Kafka chooses the next leader by the hashes of their ids.
                Some(member) if member.id == self.leader && self.members.len() > 2 => true,
                // The next two cases differ on purpose, and scripted scenarios cover them.
                Some(member) => !self.pending.is_empty() && (member.id == self.leader || self.members.len() <= 2),
                None => self.pending.contains(&sender.id) && self.state != PREPARING && !self.members.is_empty(),
            }
        };
        let (request, response) = harness.call(|g| {
            let leavers = g.distinct(2, || {
                Some(Sender::pick_from(g, senders)).filter(|sender| !must_stay(sender)).unwrap_or(Sender::NON_MEMBER)
            });
            leave(g, &leavers)
        })?;
        let gone = response.members.into_iter().filter(|member| member.error_code == 0).map(|member| member.member_id);
        let gone = Vec::from_iter(gone.chain((response.error_code == 0).then_some(request.member_id)));
        self.pending.retain(|id| !gone.contains(&text(id)));
        Ok(())
    }
}

/// Deletes the topic `b` and creates it again. Its committed offsets must be deleted with it.
fn recreate_topic(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.call_in(..6, |g| {
        message!(g, DeleteTopicsRequest { topic_names: vec![g.prefixed("b").into()], timeout_ms: TIMEOUT_MS })
    })?;
    harness.await_topics()?;
    harness.create_topics(&[("b", 1, &[])])
}

pub fn describe(g: &Generator<'_>) -> DescribeGroupsRequest {
    message!(g, DescribeGroupsRequest { groups: vec![g.prefixed("g").into()] })
}

/// Encodes a subscription, or with `partitions` an assignment, in the consumer protocol: a version, one topic, and no
/// user data.
pub fn consumer_protocol_bytes(topic: &str, partitions: Option<&[i32]>) -> Bytes {
    let mut bytes = vec![0, 0, 0, 0, 0, 1];
    bytes.put_i16(topic.len() as i16);
    bytes.put_slice(topic.as_bytes());
    if let Some(partitions) = partitions {
        bytes.put_i32(partitions.len() as i32);
        partitions.iter().for_each(|index| bytes.put_i32(*index));
    }
    bytes.put_i32(-1);
    bytes.into()
}

pub fn join(g: &Generator<'_>, sender: &Sender) -> JoinGroupRequest {
    // All members list the protocols in the same order of preference, because Kafka breaks a tie by the hashes of the
    // names.
    let names = g.usually(g.pick(&[&["range"][..], &["range"], &["sticky", "range"]]), &[&[], &["sticky"]]);
    let metadata = consumer_protocol_bytes(
        &g.prefixed(if sender.instance.is_none() && sender.id.starts_with("client") {
            g.usually("a", &["b"])
        } else {
            "a"
        }),
        None,
    );
    let protocol = |name: &&str| message!(g, JoinGroupRequestProtocol { name: text(name), metadata: metadata.clone() });
    message!(g, JoinGroupRequest {
        group_id: g.prefixed("g").into(),
        session_timeout_ms: g.usually(TIMEOUT_MS, &[5999, 1_800_000, 1_800_001, -1]),
        rebalance_timeout_ms[1..]: TIMEOUT_MS,
        member_id: g.member(&sender.id),
        group_instance_id[5..]: sender.instance.clone(),
        protocol_type: text(g.usually("consumer", &["", "connect"])),
        protocols: names.iter().map(protocol).collect(),
        reason[8..]: g.coin_flip().then(|| text("why")),
    })
}

pub fn sync(g: &Generator<'_>, sender: &Sender, members: &[Sender]) -> SyncGroupRequest {
    let assignments = members.iter().zip(0..).filter(|_| members.len() == 1 || !g.one_in(6)).map(|(member, index)| {
        let assignment = consumer_protocol_bytes(&g.prefixed("a"), Some(&[index]));
        message!(g, SyncGroupRequestAssignment { member_id: g.member(&member.id), assignment: assignment })
    });
    message!(g, SyncGroupRequest {
        group_id: g.prefixed("g").into(),
        generation_id: sender.generation,
        member_id: g.member(&sender.id),
        group_instance_id[3..]: sender.instance.clone(),
        protocol_type[5..]: Some(text("consumer")),
        protocol_name[5..]: Some(text("range")),
        assignments: assignments.collect(),
    })
}

pub fn heartbeat(g: &Generator<'_>, senders: &[Sender]) -> HeartbeatRequest {
    let sender = Sender::pick_from(g, senders);
    message!(g, HeartbeatRequest {
        group_id: group(g),
        generation_id: sender.generation,
        member_id: g.member(&sender.id),
        group_instance_id[3..]: sender.instance,
    })
}

pub fn leave(g: &Generator<'_>, leavers: &[Sender]) -> LeaveGroupRequest {
    let identity = |sender: &Sender| {
        let id = if sender.instance.is_some() && g.coin_flip() { "" } else { &sender.id };
        message!(g, MemberIdentity { member_id: g.member(id), group_instance_id: sender.instance.clone() })
    };
    message!(g, LeaveGroupRequest {
        group_id: group(g),
        member_id[..3]: g.member(&leavers[0].id),
        members[3..]: g.usually(leavers.iter().map(identity).collect(), &[Vec::new()]),
    })
}

/// Returns a valid JoinGroup request that subscribes to `topic`.
pub fn valid_join(g: &Generator<'_>, sender: &Sender, topic: &str) -> JoinGroupRequest {
    let protocol = message!(
        g,
        JoinGroupRequestProtocol { name: text("range"), metadata: consumer_protocol_bytes(&g.prefixed(topic), None) }
    );
    join(g, sender)
        .with_session_timeout_ms(TIMEOUT_MS)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol])
}

/// Creates a stable group with one static member, which is assigned partition 0 of the topic `a`.
pub fn create_stable_group(harness: &mut Harness<'_>) -> ScenarioResult<Sender> {
    let sender = Sender { instance: Some(text("founder")), ..Sender::NON_MEMBER };
    let (_, joined) = harness.call_in(5.., |g| valid_join(g, &sender, "a"))?;
    let sender = Sender { id: joined.member_id.to_string(), generation: joined.generation_id, ..sender };
    harness.call(|g| sync(g, &sender, std::slice::from_ref(&sender))).map(|_| sender)
}

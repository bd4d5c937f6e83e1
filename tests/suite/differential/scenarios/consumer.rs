//! A scenario for a consumer group that uses the protocol of KIP-848. Sometimes it has classic members too.
//!
//! The members ask for the range assignor, because the two brokers' uniform assignors may pick different balanced
//! assignments.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::super::generator::Generator;
use super::super::harness::{Diverged, Harness, ScenarioResult};
use super::offsets::{self, Sender};
use super::{TIMEOUT_MS, classic};
use crate::wire::text;

/// What the scenario knows of the group, from Kafka's responses.
#[derive(Default)]
struct Group {
    members: Vec<Sender>,
    classic_members: Vec<Sender>,
    /// The assignment that each member was last sent.
    assignments: BTreeMap<String, Vec<(Uuid, Vec<i32>)>>,
}

/// The member epochs with which a member joins, leaves, or, if it is static, leaves for a while.
const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
const STATIC_LEAVE_EPOCH: i32 = -2;

pub fn run(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 4, &[]), ("b", 2, &[]), ("c", 1, &[])])?;
    let (mut group, has_classic_members) = (Group::default(), harness.rng.one_in(3));
    if has_classic_members && harness.rng.coin_flip() {
        classic::create_stable_group(harness)?;
    }
    harness.tag = Some("in a group of KIP-848");
    for step in 0..110 {
        harness.client_id = format!("client{step}");
        let senders = [&group.members[..], &group.classic_members].concat();
        match harness.rng.in_range(0..24) {
            0..4 if has_classic_members && !group.members.is_empty() => group.classic_member_step(harness)?,
            0..14 => group.send_heartbeat(harness)?,
            14 if harness.rng.coin_flip() => drop(harness.call(offsets::delete_groups)?),
            14 => drop(harness.call(|g| classic::leave(g, &[Sender::pick_from(g, &senders)]))?),
            16 => drop(harness.call(offsets::offset_delete)?),
            17 if harness.rng.coin_flip() && group.members.iter().any(|member| member.generation > 0) => {
                group.grow_topic(harness)?
            }
            15 => drop(harness.call(|g| classic::heartbeat(g, &senders))?),
            _ => {
                offsets::step(harness, &senders)?;
                continue;
            }
        }
        let had_classic_members = !group.classic_members.is_empty();
        group.refresh(harness)?;
        // The group has become classic again, and Kafka has picked its leader by the hashes of the member ids.
        if had_classic_members && group.members.is_empty() {
            break;
        }
    }
    Ok(())
}

impl Group {
    /// Describes the group to update this model. If Kafka has yet to compute an assignment, this makes it do so.
    fn refresh(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let (_, mut response) = harness
            .call_in(1.., |g| message!(g, ConsumerGroupDescribeRequest { group_ids: vec![g.prefixed("g").into()] }))?;
        let mut members = std::mem::take(&mut response.groups[0].members);
        members.sort_by(|a, b| a.member_id.cmp(&b.member_id));
        [self.classic_members, self.members] = [0, 1].map(|kind| {
            let of_kind = members.iter().filter(|member| member.member_type == kind).map(|member| Sender {
                id: member.member_id.to_string(),
                instance: member.instance_id.clone(),
                generation: member.member_epoch,
            });
            of_kind.collect()
        });
        if &*response.groups[0].group_state != "Assigning" {
            return Ok(());
        }
        self.trigger_assignment(harness)?;
        self.refresh(harness)
    }

    /// Sends a member's heartbeat, because Kafka computes a new assignment only when it gets one.
    fn trigger_assignment(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let sender = self.members.iter().find(|member| member.generation > 0).ok_or(Diverged)?;
        let heartbeat = |g: &Generator<'_>| {
            message!(
                g,
                ConsumerGroupHeartbeatRequest {
                    group_id: g.prefixed("g").into(),
                    member_id: g.member(&sender.id),
                    member_epoch: sender.generation
                }
            )
        };
        harness.call(heartbeat).map(|(_, response)| self.record_assignment(response))
    }

    fn grow_topic(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        harness.call(|g| {
            let count = g.namespace.topics[&g.namespace.name("b")].partitions + 1;
            let topic =
                message!(g, CreatePartitionsTopic { name: g.prefixed("b").into(), count: count, assignments: None });
            message!(g, CreatePartitionsRequest { topics: vec![topic], timeout_ms: TIMEOUT_MS })
        })?;
        harness.await_topics()?;
        self.trigger_assignment(harness)
    }

    fn send_heartbeat(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        let fresh_id = harness.client_id.replace("client", "static");
        let (_, response) = harness.call(|g| self.heartbeat(g, &fresh_id))?;
        self.record_assignment(response);
        Ok(())
    }

    fn record_assignment(&mut self, response: ConsumerGroupHeartbeatResponse) {
        if let Some((id, assignment)) = response.member_id.zip(response.assignment) {
            let mut assignments =
                Vec::from_iter(assignment.topic_partitions.into_iter().map(|topic| (topic.topic_id, topic.partitions)));
            assignments.sort();
            self.assignments.insert(id.to_string(), assignments);
        }
    }

    fn heartbeat(&self, g: &Generator<'_>, fresh_id: &str) -> ConsumerGroupHeartbeatRequest {
        let sender = match g.in_range(0..12) {
            _ if self.members.is_empty() && !g.one_in(4) => new_member(g, fresh_id),
            0..2 => new_member(g, fresh_id),
            2 => Sender {
                generation: g.pick(&[LEAVE_EPOCH, STATIC_LEAVE_EPOCH, STATIC_LEAVE_EPOCH, -3]),
                ..Sender::pick_from(g, &self.members)
            },
            _ => Sender::pick_from(g, &self.members),
        };
        if self
            .members
            .iter()
            .any(|member| member.id == sender.id && (1..member.generation).contains(&sender.generation))
        {
            g.tag("its previous epoch");
        }
        let is_first = sender.generation == JOIN_EPOCH;
        let sets_field = || if is_first { !g.one_in(24) } else { g.one_in(5) };
        let topics = g.usually(&["a", "b"][..], &[&["a"], &["b", "missing"], &["a", "a"]]);
        let topics = (sets_field() || is_first).then(|| g.usually(topics, &[if is_first { topics } else { &[] }]));
        let assignments = self.assignments.get(&sender.id).filter(|_| !is_first).into_iter().flatten();
        let owned = assignments.map(|(id, partitions)| {
            message!(g, TopicPartitions { topic_id: g.uuid(*id), partitions: partitions.clone() })
        });
        let all_of_a =
            message!(g, TopicPartitions { topic_id: g.id_of(&g.prefixed("a")), partitions: vec![0, 1, 2, 3] });
        message!(g, ConsumerGroupHeartbeatRequest {
            group_id: g.usually(g.prefixed("g"), &[g.prefixed(if is_first { "g" } else { "other" }), text("")]).into(),
            // A member id that the broker generated would sort differently at each broker, and so change the
            // assignment.
            member_id: if sender.id.is_empty() && is_first && g.version == 0 {
                text(fresh_id)
            } else {
                g.member(&sender.id)
            },
            member_epoch: sender.generation,
            instance_id: sender.instance,
            rack_id: g.usually(None, &[Some(text("rack")), Some(text("rack")), Some(text(""))]),
            rebalance_timeout_ms: if sets_field() { TIMEOUT_MS } else { -1 },
            subscribed_topic_names: topics.map(|topics| topics.iter().map(|name| g.prefixed(name).into()).collect()),
            // A valid pattern is left to a scripted scenario, because Kafka resolves it in the background.
            subscribed_topic_regex[1..]: g.usually(None, &[Some(text("")), Some(text("(")), Some(text("a(?=b)"))]),
            server_assignor: (is_first || sets_field()).then(|| text(g.usually("range", &["other"]))),
            topic_partitions: (sets_field() || !is_first && g.coin_flip())
                .then(|| g.usually(owned.collect(), &[vec![all_of_a]])),
        })
    }

    fn classic_member_step(&mut self, harness: &mut Harness<'_>) -> ScenarioResult {
        match harness.rng.in_range(0..4) {
            0 if self.classic_members.is_empty() && harness.rng.coin_flip() => {
                let sender = Sender { instance: Some(text("guest")), ..Sender::NON_MEMBER };
                harness.call_in(5.., |g| classic_member_join(g, &sender)).map(drop)
            }
            0 if self.classic_members.is_empty() => {
                let (_, response) = harness.call(|g| classic_member_join(g, &Sender::NON_MEMBER))?;
                if response.error_code == Code::MemberIdRequired.code() {
                    harness.call_in(4.., |g| {
                        classic_member_join(g, &Sender { id: response.member_id.to_string(), ..Sender::NON_MEMBER })
                    })?;
                }
                Ok(())
            }
            0 | 1 if !self.classic_members.is_empty() => {
                harness.call(|g| classic_member_join(g, &g.pick(&self.classic_members))).map(drop)
            }
            2 => harness.call(|g| classic::sync(g, &Sender::pick_from(g, &self.classic_members), &[])).map(drop),
            _ => harness.call(|g| classic::heartbeat(g, &self.classic_members)).map(drop),
        }
    }
}

fn new_member(g: &Generator<'_>, fresh_id: &str) -> Sender {
    let instance = g.one_in(3).then(|| text(g.usually(g.pick(&["i1", "i2"]), &[""])));
    let id = if instance.is_some() { fresh_id } else { g.usually(g.pick(&["m1", "m2", "m3"]), &[""]) };
    Sender { id: id.into(), instance, generation: JOIN_EPOCH }
}

/// Only a static classic member shares a topic with the others, because only it sorts alike at both brokers.
fn classic_member_join(g: &Generator<'_>, sender: &Sender) -> JoinGroupRequest {
    classic::valid_join(g, sender, if sender.instance.is_some() { "a" } else { "c" })
}

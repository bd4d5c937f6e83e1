//! A group of KIP-848's protocol, at times with classic members as its guests.
//!
//! Its members ask for the range assignor, since which even shares the uniform one picks is each broker's own affair.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::super::draw::Draw;
use super::super::stage::{Parted, Played, Stage};
use super::offsets::{self, Caller};
use super::{PATIENCE_MS, classic};
use crate::wire::text;

#[derive(Default)]
struct Group {
    members: Vec<Caller>,
    guests: Vec<Caller>,
    /// What each member was last told that it has.
    told: BTreeMap<String, Vec<(Uuid, Vec<i32>)>>,
}

const JOINS: i32 = 0;
const LEAVES: i32 = -1;
const STEPS_OUT: i32 = -2;

pub fn play(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 4, &[]), ("b", 2, &[]), ("c", 1, &[])])?;
    let (mut group, has_guests) = (Group::default(), stage.dice.one_in(3));
    if has_guests && stage.dice.flip() {
        classic::found(stage)?;
    }
    stage.quirk = Some("in a group of KIP-848");
    for step in 0..110 {
        stage.client_id = format!("client{step}");
        let callers = [&group.members[..], &group.guests].concat();
        match stage.dice.within(0..24) {
            0..4 if has_guests && !group.members.is_empty() => group.guest_step(stage)?,
            0..14 => group.beat(stage)?,
            14 if stage.dice.flip() => drop(stage.ask(offsets::delete_groups)?),
            14 => drop(stage.ask(|d| classic::leave(d, &[Caller::among(d, &callers)]))?),
            16 => drop(stage.ask(offsets::offset_delete)?),
            17 if stage.dice.flip() && group.members.iter().any(|one| one.generation > 0) => group.grow_topic(stage)?,
            15 => drop(stage.ask(|d| classic::heartbeat(d, &callers))?),
            _ => {
                offsets::step(stage, &callers)?;
                continue;
            }
        }
        let had_guests = !group.guests.is_empty();
        group.look(stage)?;
        // It is classic again, with a leader that Kafka has picked by the hashes of the ids.
        if had_guests && group.members.is_empty() {
            break;
        }
    }
    Ok(())
}

impl Group {
    fn look(&mut self, stage: &mut Stage<'_>) -> Played {
        let (_, mut answer) =
            stage.ask_in(1.., |d| new!(d, ConsumerGroupDescribeRequest { group_ids: vec![d.own("g").into()] }))?;
        let mut members = std::mem::take(&mut answer.groups[0].members);
        members.sort_by(|a, b| a.member_id.cmp(&b.member_id));
        [self.guests, self.members] = [0, 1].map(|kind| {
            let of_kind = members.iter().filter(|one| one.member_type == kind).map(|one| Caller {
                id: one.member_id.to_string(),
                instance: one.instance_id.clone(),
                generation: one.member_epoch,
            });
            of_kind.collect()
        });
        if &*answer.groups[0].group_state != "Assigning" {
            return Ok(());
        }
        self.prompt(stage)?;
        self.look(stage)
    }

    /// Kafka assigns only at a heartbeat.
    fn prompt(&mut self, stage: &mut Stage<'_>) -> Played {
        let by = self.members.iter().find(|member| member.generation > 0).ok_or(Parted)?;
        let beat = |d: &Draw<'_>| {
            new!(
                d,
                ConsumerGroupHeartbeatRequest {
                    group_id: d.own("g").into(),
                    member_id: d.member(&by.id),
                    member_epoch: by.generation
                }
            )
        };
        stage.ask(beat).map(|(_, answer)| self.hear(answer))
    }

    fn grow_topic(&mut self, stage: &mut Stage<'_>) -> Played {
        stage.ask(|d| {
            let count = d.world.topics[&d.world.name("b")].partitions + 1;
            let topic = new!(d, CreatePartitionsTopic { name: d.own("b").into(), count: count, assignments: None });
            new!(d, CreatePartitionsRequest { topics: vec![topic], timeout_ms: PATIENCE_MS })
        })?;
        stage.settle()?;
        self.prompt(stage)
    }

    fn beat(&mut self, stage: &mut Stage<'_>) -> Played {
        let successor = stage.client_id.replace("client", "static");
        let (_, answer) = stage.ask(|d| self.heartbeat(d, &successor))?;
        self.hear(answer);
        Ok(())
    }

    fn hear(&mut self, answer: ConsumerGroupHeartbeatResponse) {
        if let Some((id, assignment)) = answer.member_id.zip(answer.assignment) {
            let mut told =
                Vec::from_iter(assignment.topic_partitions.into_iter().map(|one| (one.topic_id, one.partitions)));
            told.sort();
            self.told.insert(id.to_string(), told);
        }
    }

    fn heartbeat(&self, d: &Draw<'_>, successor: &str) -> ConsumerGroupHeartbeatRequest {
        let by = match d.within(0..12) {
            _ if self.members.is_empty() && !d.one_in(4) => newcomer(d, successor),
            0..2 => newcomer(d, successor),
            2 => Caller { generation: d.pick(&[LEAVES, STEPS_OUT, STEPS_OUT, -3]), ..Caller::among(d, &self.members) },
            _ => Caller::among(d, &self.members),
        };
        if self.members.iter().any(|one| one.id == by.id && (1..one.generation).contains(&by.generation)) {
            d.note("its previous epoch");
        }
        let is_first = by.generation == JOINS;
        let says = || if is_first { !d.one_in(24) } else { d.one_in(5) };
        let topics = d.mostly(&["a", "b"][..], &[&["a"], &["b", "missing"], &["a", "a"]]);
        let topics = (says() || is_first).then(|| d.mostly(topics, &[if is_first { topics } else { &[] }]));
        let told = self.told.get(&by.id).filter(|_| !is_first).into_iter().flatten();
        let owned = told.map(|(id, all)| new!(d, TopicPartitions { topic_id: d.uuid(*id), partitions: all.clone() }));
        let all_of_a = new!(d, TopicPartitions { topic_id: d.id_of(&d.own("a")), partitions: vec![0, 1, 2, 3] });
        new!(d, ConsumerGroupHeartbeatRequest {
            group_id: d.mostly(d.own("g"), &[d.own(if is_first { "g" } else { "other" }), text("")]).into(),
            // One that the broker drew would have another place in each broker's order of members.
            member_id: if by.id.is_empty() && is_first && d.version == 0 { text(successor) } else { d.member(&by.id) },
            member_epoch: by.generation,
            instance_id: by.instance,
            rack_id: d.mostly(None, &[Some(text("rack")), Some(text("rack")), Some(text(""))]),
            rebalance_timeout_ms: if says() { PATIENCE_MS } else { -1 },
            subscribed_topic_names: topics.map(|topics| topics.iter().map(|suffix| d.own(suffix).into()).collect()),
            // Kafka looks for what matches a valid one in its own time.
            subscribed_topic_regex[1..]: d.mostly(None, &[Some(text("")), Some(text("(")), Some(text("a(?=b)"))]),
            server_assignor: (is_first || says()).then(|| text(d.mostly("range", &["other"]))),
            topic_partitions: (says() || !is_first && d.flip()).then(|| d.mostly(owned.collect(), &[vec![all_of_a]])),
        })
    }

    fn guest_step(&mut self, stage: &mut Stage<'_>) -> Played {
        match stage.dice.within(0..4) {
            0 if self.guests.is_empty() && stage.dice.flip() => {
                let by = Caller { instance: Some(text("guest")), ..Caller::NOBODY };
                stage.ask_in(5.., |d| guest_join(d, &by)).map(drop)
            }
            0 if self.guests.is_empty() => {
                let (_, answer) = stage.ask(|d| guest_join(d, &Caller::NOBODY))?;
                if answer.error_code == Code::MemberIdRequired.code() {
                    stage.ask_in(4.., |d| {
                        guest_join(d, &Caller { id: answer.member_id.to_string(), ..Caller::NOBODY })
                    })?;
                }
                Ok(())
            }
            0 | 1 if !self.guests.is_empty() => stage.ask(|d| guest_join(d, &d.pick(&self.guests))).map(drop),
            2 => stage.ask(|d| classic::sync(d, &Caller::among(d, &self.guests), &[])).map(drop),
            _ => stage.ask(|d| classic::heartbeat(d, &self.guests)).map(drop),
        }
    }
}

fn newcomer(d: &Draw<'_>, successor: &str) -> Caller {
    let instance = d.one_in(3).then(|| text(d.mostly(d.pick(&["i1", "i2"]), &[""])));
    let id = if instance.is_some() { successor } else { d.mostly(d.pick(&["m1", "m2", "m3"]), &[""]) };
    Caller { id: id.into(), instance, generation: JOINS }
}

/// Only a static guest shares a topic, since only it has the same place in both brokers' order of members.
fn guest_join(d: &Draw<'_>, by: &Caller) -> JoinGroupRequest {
    classic::sound_join(d, by, if by.instance.is_some() { "a" } else { "c" })
}

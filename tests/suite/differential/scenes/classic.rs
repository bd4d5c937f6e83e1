//! A group of the classic protocol.
//!
//! Nothing shows that a broker has taken in a call which it parks, unless the call begins a rebalance. So the others are
//! made together with the one that releases them all, where their order cannot matter.

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use siltlog_rig::wait_for;

use super::super::draw::Draw;
use super::super::pair::Line;
use super::super::stage::{Drawn, Parted, Played, Stage};
use super::PATIENCE_MS;
use super::offsets::{self, Caller, group};
use crate::wire::text;

#[derive(Default)]
struct Group {
    state: String,
    generation: i32,
    leader: String,
    protocol: Option<StrBytes>,
    members: Vec<Caller>,
    /// Those that have left or been replaced.
    former: Vec<Caller>,
    /// Ids that were given out, and have not come back.
    invited: Vec<String>,
    /// The join that began this rebalance, with its member's id.
    parked: Option<(String, Drawn<JoinGroupRequest>, [Line; 2])>,
    /// The last join that was accepted. Its protocols suit every member.
    terms: JoinGroupRequest,
}

const DEAD: &str = "Dead";
const PREPARING: &str = "PreparingRebalance";
const COMPLETING: &str = "CompletingRebalance";

pub fn play(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 2, &[]), ("b", 1, &[])])?;
    let mut group = Group { state: DEAD.into(), ..Group::default() };
    for step in 0..110 {
        // A member's id begins with its client's, which is how the two brokers' members are told apart.
        stage.client_id = format!("client{step}");
        let callers = group.callers(stage);
        match (stage.dice.within(0..26), &*group.state) {
            (0..6, PREPARING) => group.rejoin_all(stage)?,
            (0..6, COMPLETING) => group.sync_all(stage)?,
            (6..9, PREPARING) | (9..11, _) => drop(stage.ask(|d| heartbeat(d, &callers))?),
            (0..9, _) => group.join(stage, &callers)?,
            (11..13, _) => group.sync(stage, &callers)?,
            (13..15, _) => group.leave(stage, &callers)?,
            // Kafka goes by the subscriptions of the last generation until the next begins.
            (16, state) if state != PREPARING => drop(stage.ask(offsets::offset_delete)?),
            // Ids that were handed out are not stored, so they outlast a group that has only offsets.
            (15, _) if group.invited.is_empty() => drop(stage.ask(offsets::delete_groups)?),
            (17, _) if stage.dice.one_in(3) => recreate_topic(stage)?,
            _ => offsets::step(stage, &callers)?,
        }
        group.look(stage)?;
    }
    Ok(())
}

impl Group {
    fn callers(&self, stage: &Stage<'_>) -> Vec<Caller> {
        let invited = self.invited.iter().map(|id| Caller { id: id.clone(), ..Caller::NOBODY });
        let former = self.former.last().filter(|_| stage.dice.fork().one_in(3)).cloned();
        self.members.iter().cloned().chain(invited).chain(former).collect()
    }

    /// Learns how the group stands, and takes the answer to the parked join if that is due.
    fn look(&mut self, stage: &mut Stage<'_>) -> Played {
        let (_, answer) = stage.ask_in(4.., describe)?;
        let group = &answer.groups[0];
        self.state = group.group_state.to_string();
        let is_member = |id: &str| group.members.iter().any(|member| *member.member_id == *id);
        if let Some((_, drawn, lines)) = self.parked.take_if(|(id, ..)| self.state != PREPARING || !is_member(id)) {
            // No client reads the id in a refusal, and Kafka's varies with the moment of it.
            let tidy = |answer: JoinGroupResponse| {
                if answer.error_code == 0 { answer } else { answer.with_member_id(text("")) }
            };
            let answers = lines.map(|mut line| line.receive(drawn.version).map(tidy));
            self.hear(stage.judge(drawn, answers)?);
        }
        self.former.extend(self.members.drain(..).filter(|member| !is_member(&member.id)));
        self.invited.retain(|id| !is_member(id));
        self.members.extend(group.members.iter().map(|member| Caller {
            id: member.member_id.to_string(),
            instance: member.group_instance_id.clone(),
            generation: self.generation,
        }));
        self.members.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(())
    }

    fn hear(&mut self, (request, answer): (JoinGroupRequest, JoinGroupResponse)) {
        if answer.error_code == Code::MemberIdRequired.code() {
            self.invited.push(answer.member_id.to_string());
        } else if answer.error_code == 0 {
            // A static leader's successor is told the old leader's id, if it cannot be told not to assign.
            let is_heir = request.member_id.is_empty()
                && self.members.iter().any(|old| old.id == *answer.leader && old.instance == request.group_instance_id)
                && request.group_instance_id.is_some();
            self.leader = if is_heir { answer.member_id } else { answer.leader }.to_string();
            (self.generation, self.protocol, self.terms) = (answer.generation_id, answer.protocol_name, request);
        }
    }

    fn join(&mut self, stage: &mut Stage<'_>, callers: &[Caller]) -> Played {
        let drawn = stage.draw(.., |d| {
            let newcomer = Caller { instance: d.one_in(3).then(|| text(d.pick(&["i1", "i2"]))), ..Caller::NOBODY };
            let is_new = self.state == DEAD || callers.len() < 4 && d.flip();
            join(d, &if is_new { newcomer } else { Caller::among(d, callers) })
        });
        let (lines, request, asked) = (stage.begin(&drawn), stage.draw(5..=5, describe), &drawn.requests[0]);
        let is_awaited = !self.members.is_empty() && self.invited.iter().any(|id| **id != *asked.member_id);
        let [parked, ours] = [0, 1].map(|side| {
            wait_for("the join is answered or parked", || {
                let group = stage.pair.asides[side].call(&request.requests[side], 5).groups.remove(0);
                let is_parked = &*group.group_state == PREPARING && (group.members.len() > 1 || is_awaited);
                (is_parked || lines[side].has_answer()).then(|| is_parked.then_some(group.members))
            })
        });
        if parked.is_none() && ours.is_some() {
            let [mut kafka, _] = lines;
            let theirs = kafka.receive::<JoinGroupResponse>(drawn.version);
            return stage.judge(drawn, [theirs, None]).and(Err(Parted));
        }
        let Some(members) = parked else {
            let (request, answer) = stage.finish(drawn, lines)?;
            let is_unborn = self.state == DEAD && answer.error_code != 0;
            self.hear((request, answer));
            return if is_unborn { offsets::found(stage) } else { Ok(()) };
        };
        let new = members.iter().find(|member| self.members.iter().all(|old| old.id != *member.member_id));
        let id = new.map_or(&asked.member_id, |member| &member.member_id).to_string();
        self.terms = asked.clone();
        self.parked = Some((id, drawn, lines));
        Ok(())
    }

    fn rejoin_all(&mut self, stage: &mut Stage<'_>) -> Played {
        let invited = self.invited.drain(..).map(|id| Caller { id, ..Caller::NOBODY });
        let is_parked = |one: &Caller| self.parked.as_ref().is_some_and(|(id, ..)| *id == one.id);
        let mut calls = Vec::new();
        for by in self.members.iter().cloned().chain(invited).filter(|one| !is_parked(one)) {
            let drawn = stage.draw(.., |d| {
                let request = join(d, &by).with_session_timeout_ms(PATIENCE_MS);
                request
                    .with_protocol_type(self.terms.protocol_type.clone())
                    .with_protocols(self.terms.protocols.clone())
            });
            calls.push((stage.begin(&drawn), drawn));
        }
        calls.into_iter().try_for_each(|(lines, drawn)| stage.finish(drawn, lines).map(|answer| self.hear(answer)))
    }

    fn sync_by(&self, d: &Draw<'_>, by: &Caller) -> SyncGroupRequest {
        let request = sync(d, by, &self.members).with_protocol_name(self.protocol.clone());
        request.with_protocol_type(Some(self.terms.protocol_type.clone()))
    }

    fn sync_all(&mut self, stage: &mut Stage<'_>) -> Played {
        let mut calls = Vec::new();
        for by in Vec::from_iter(self.members.iter().filter(|one| one.id == self.leader || stage.dice.flip())) {
            let drawn = stage.draw(.., |d| self.sync_by(d, by));
            calls.push((stage.begin(&drawn), drawn));
        }
        calls.into_iter().try_for_each(|(lines, drawn)| stage.finish(drawn, lines).map(drop))
    }

    fn sync(&mut self, stage: &mut Stage<'_>, callers: &[Caller]) -> Played {
        let may_park =
            |by: &Caller| self.state == COMPLETING && by.generation == self.generation && by.id != self.leader;
        let asked = stage.ask(|d| {
            let by = Some(Caller::among(d, callers)).filter(|by| !may_park(by)).unwrap_or(Caller::NOBODY);
            let mut request = self.sync_by(d, &by).with_group_id(group(d));
            if d.is_in(5..) {
                request.protocol_type = d.mostly(request.protocol_type, &[None, Some(text("other"))]);
                request.protocol_name = d.mostly(request.protocol_name, &[None, Some(text("other"))]);
            }
            request
        });
        asked.map(drop)
    }

    fn leave(&mut self, stage: &mut Stage<'_>, callers: &[Caller]) -> Played {
        let stays = |by: &Caller| {
            let is_meant = |one: &&Caller| one.id == by.id || one.instance.is_some() && one.instance == by.instance;
            match self.members.iter().find(is_meant) {
                // Kafka's choice among several successors goes by the hashes of their ids.
                Some(one) if one.id == self.leader && self.members.len() > 2 => true,
                // These two have scripted scenes.
                Some(one) => !self.invited.is_empty() && (one.id == self.leader || self.members.len() <= 2),
                None => self.invited.contains(&by.id) && self.state != PREPARING && !self.members.is_empty(),
            }
        };
        let (request, answer) = stage.ask(|d| {
            let leavers =
                d.distinct(2, || Some(Caller::among(d, callers)).filter(|by| !stays(by)).unwrap_or(Caller::NOBODY));
            leave(d, &leavers)
        })?;
        let gone = answer.members.into_iter().filter(|one| one.error_code == 0).map(|one| one.member_id);
        let gone = Vec::from_iter(gone.chain((answer.error_code == 0).then_some(request.member_id)));
        self.invited.retain(|id| !gone.contains(&text(id)));
        Ok(())
    }
}

/// Its offsets must go with it.
fn recreate_topic(stage: &mut Stage<'_>) -> Played {
    stage.ask_in(..6, |d| {
        new!(d, DeleteTopicsRequest { topic_names: vec![d.own("b").into()], timeout_ms: PATIENCE_MS })
    })?;
    stage.settle()?;
    stage.create(&[("b", 1, &[])])
}

pub fn describe(d: &Draw<'_>) -> DescribeGroupsRequest {
    new!(d, DescribeGroupsRequest { groups: vec![d.own("g").into()] })
}

/// What consumers pass through their coordinator: a version, `topics` with or without partitions, and no user data.
pub fn embedded(topic: &str, partitions: Option<&[i32]>) -> Bytes {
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

pub fn join(d: &Draw<'_>, by: &Caller) -> JoinGroupRequest {
    // All in one order of preference, since Kafka settles a tie by the hashes of the names.
    let names = d.mostly(d.pick(&[&["range"][..], &["range"], &["sticky", "range"]]), &[&[], &["sticky"]]);
    let metadata = embedded(
        &d.own(if by.instance.is_none() && by.id.starts_with("client") { d.mostly("a", &["b"]) } else { "a" }),
        None,
    );
    let protocol = |name: &&str| new!(d, JoinGroupRequestProtocol { name: text(name), metadata: metadata.clone() });
    new!(d, JoinGroupRequest {
        group_id: d.own("g").into(),
        session_timeout_ms: d.mostly(PATIENCE_MS, &[5999, 1_800_000, 1_800_001, -1]),
        rebalance_timeout_ms[1..]: PATIENCE_MS,
        member_id: d.member(&by.id),
        group_instance_id[5..]: by.instance.clone(),
        protocol_type: text(d.mostly("consumer", &["", "connect"])),
        protocols: names.iter().map(protocol).collect(),
        reason[8..]: d.flip().then(|| text("why")),
    })
}

pub fn sync(d: &Draw<'_>, by: &Caller, members: &[Caller]) -> SyncGroupRequest {
    let shares = members.iter().zip(0..).filter(|_| members.len() == 1 || !d.one_in(6)).map(|(member, index)| {
        let assignment = embedded(&d.own("a"), Some(&[index]));
        new!(d, SyncGroupRequestAssignment { member_id: d.member(&member.id), assignment: assignment })
    });
    new!(d, SyncGroupRequest {
        group_id: d.own("g").into(),
        generation_id: by.generation,
        member_id: d.member(&by.id),
        group_instance_id[3..]: by.instance.clone(),
        protocol_type[5..]: Some(text("consumer")),
        protocol_name[5..]: Some(text("range")),
        assignments: shares.collect(),
    })
}

pub fn heartbeat(d: &Draw<'_>, callers: &[Caller]) -> HeartbeatRequest {
    let by = Caller::among(d, callers);
    new!(d, HeartbeatRequest {
        group_id: group(d),
        generation_id: by.generation,
        member_id: d.member(&by.id),
        group_instance_id[3..]: by.instance,
    })
}

pub fn leave(d: &Draw<'_>, leavers: &[Caller]) -> LeaveGroupRequest {
    let identity = |by: &Caller| {
        let id = if by.instance.is_some() && d.flip() { "" } else { &by.id };
        new!(d, MemberIdentity { member_id: d.member(id), group_instance_id: by.instance.clone() })
    };
    new!(d, LeaveGroupRequest {
        group_id: group(d),
        member_id[..3]: d.member(&leavers[0].id),
        members[3..]: d.mostly(leavers.iter().map(identity).collect(), &[Vec::new()]),
    })
}

/// A join that is valid.
pub fn sound_join(d: &Draw<'_>, by: &Caller, topic: &str) -> JoinGroupRequest {
    let protocol = new!(d, JoinGroupRequestProtocol { name: text("range"), metadata: embedded(&d.own(topic), None) });
    join(d, by).with_session_timeout_ms(PATIENCE_MS).with_protocol_type(text("consumer")).with_protocols(vec![protocol])
}

/// Makes a stable group of one static member, which has partition 0 of the topic `a`.
pub fn found(stage: &mut Stage<'_>) -> Played<Caller> {
    let by = Caller { instance: Some(text("founder")), ..Caller::NOBODY };
    let (_, joined) = stage.ask_in(5.., |d| sound_join(d, &by, "a"))?;
    let by = Caller { id: joined.member_id.to_string(), generation: joined.generation_id, ..by };
    stage.ask(|d| sync(d, &by, std::slice::from_ref(&by))).map(|_| by)
}

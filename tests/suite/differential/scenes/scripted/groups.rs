//! Groups of both protocols.

use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
use kafka_protocol::messages::*;
use siltlog_rig::wait_until;

use super::super::offsets::Caller;
use super::super::{PATIENCE_MS, classic};
use crate::differential::draw::Draw;
use crate::differential::stage::{Played, Stage};
use crate::groups::{Seat, commit};
use crate::wire::{name, text};

fn leave(d: &Draw<'_>, id: &str) -> LeaveGroupRequest {
    new!(d, LeaveGroupRequest { group_id: d.own("g").into(), member_id: d.member(id) })
}

pub fn an_invited_member_of_no_group(stage: &mut Stage<'_>) -> Played {
    stage.quirk = Some("only invited");
    stage.ask_in(4.., |d| classic::sound_join(d, &Caller::NOBODY, "a"))?;
    stage.ask_in(6.., classic::describe)?;
    let member = classic::found(stage)?;
    stage.ask_in(..3, |d| leave(d, &member.id))?;
    stage.ask(classic::describe).map(drop)
}

pub fn an_invited_member_leaves(stage: &mut Stage<'_>) -> Played {
    let member = classic::found(stage)?;
    let (_, invited) = stage.ask_in(4.., |d| classic::sound_join(d, &Caller::NOBODY, "a"))?;
    stage.ask_in(..3, |d| leave(d, &invited.member_id))?;
    stage.quirk = Some("an invited member has left");
    let asked = stage.ask(|d| {
        new!(d, HeartbeatRequest { group_id: d.own("g").into(), generation_id: 1, member_id: d.member(&member.id) })
    });
    asked.map(drop)
}

pub fn a_static_successor_subscribes_to_another_topic(stage: &mut Stage<'_>) -> Played {
    let by = Caller { id: String::new(), ..classic::found(stage)? };
    stage.quirk = Some("a successor with another topic");
    stage.ask_in(9.., |d| classic::sound_join(d, &by, "b")).map(drop)
}

fn first_beat(d: &Draw<'_>, id: &str, instance: Option<&str>) -> ConsumerGroupHeartbeatRequest {
    new!(
        d,
        ConsumerGroupHeartbeatRequest {
            group_id: d.own("g").into(),
            member_id: text(id),
            instance_id: instance.map(text),
            rebalance_timeout_ms: PATIENCE_MS,
            subscribed_topic_names: Some(vec![name(&d.own("a"))]),
            topic_partitions: Some(Vec::new()),
        }
    )
}

pub fn an_empty_group_changes_protocol(stage: &mut Stage<'_>) -> Played {
    // In version 0 the broker may draw the member's id.
    let (_, joined) = stage.ask_in(..1, |d| first_beat(d, "", None))?;
    let id = joined.member_id.unwrap();
    stage.ask(|d| first_beat(d, &d.member(&id), None).with_member_epoch(-1))?;
    stage.quirk = Some("in another protocol");
    classic::found(stage).map(drop)
}

pub fn a_static_member_joins_again(stage: &mut Stage<'_>) -> Played {
    stage.quirk = Some("its own successor");
    (0..2).try_for_each(|_| stage.ask(|d| first_beat(d, "m1", Some("i1"))).map(drop))
}

pub fn a_member_commits_from_before_it_joined_again(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 1, &[])])?;
    let (_, joined) = stage.ask(|d| first_beat(d, "m1", None).with_rack_id(Some(text("rack"))))?;
    stage
        .ask(|d| first_beat(d, "m1", None).with_subscribed_topic_names(Some(vec![d.own("a").into(), name("other")])))?;
    stage.ask(|d| new!(d, ConsumerGroupDescribeRequest { group_ids: vec![d.own("g").into()] }))?;
    let seat = Seat(text("m1"), joined.member_epoch);
    stage.ask_in(9.., |d| commit(&d.own("g"), Some(&seat), &d.own("a"), 0)).map(drop)
}

pub fn a_member_commits_as_another_instance(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 1, &[])])?;
    let seat = Seat(text("m1"), stage.ask(|d| first_beat(d, "m1", None))?.1.member_epoch);
    stage.ask_in(9.., |d| commit(&d.own("g"), Some(&seat), &d.own("a"), -1))?;
    stage.ask_in(2..8, |d| new!(d, OffsetFetchRequest { group_id: d.own("g").into(), topics: None }))?;
    stage.quirk = Some("in a group of KIP-848");
    stage
        .ask_in(9.., |d| commit(&d.own("g"), Some(&seat), &d.own("a"), 0).with_group_instance_id(Some(text("i1"))))
        .map(drop)
}

pub fn a_member_is_assigned_what_it_does_not_subscribe_to(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 1, &[])])?;
    let (_, joined) = stage.ask_in(..4, |d| classic::sound_join(d, &Caller::NOBODY, "b"))?;
    let by = [Caller { id: joined.member_id.to_string(), instance: None, generation: joined.generation_id }];
    stage.ask(|d| classic::sync(d, &by[0], &by))?;
    let asked = stage.ask(|d| {
        let topic = new!(d, OffsetDeleteRequestTopic { name: d.own("a").into(), partitions: vec![Default::default()] });
        new!(d, OffsetDeleteRequest { group_id: d.own("g").into(), topics: vec![topic] })
    });
    asked.map(drop)
}

/// It waits for a partition meanwhile.
pub fn a_member_misses_its_epoch_twice(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 4, &[])])?;
    let join = |d: &Draw<'_>, id| first_beat(d, id, None).with_server_assignor(Some(text("range")));
    let [_, epoch, _] = ["m1", "m2", "m3"].map(|id| stage.ask(|d| join(d, id)).map(|(_, joined)| joined.member_epoch));
    let epoch = epoch?;
    stage.quirk = Some("its previous epoch");
    let beat = |d: &Draw<'_>| join(d, "m2").with_member_epoch(epoch).with_rebalance_timeout_ms(-1);
    (0..3).try_for_each(|_| stage.ask(beat).map(drop))
}

pub fn a_member_subscribes_to_a_pattern(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 2, &[]), ("ab", 1, &[]), ("b1", 3, &[])])?;
    stage.quirk = Some("a pattern");
    let join = |d: &Draw<'_>| {
        let request = first_beat(d, "m1", None).with_subscribed_topic_names(Some(Vec::new()));
        request.with_subscribed_topic_regex(Some(d.own("(a|b[0-9]+)")))
    };
    stage.ask_in(1.., join)?;
    let request = stage.draw(1.., join).requests;
    wait_until("Kafka has matched the pattern", || {
        stage.pair.asides[0].call(&request[0], 1).assignment.is_some_and(|given| !given.topic_partitions.is_empty())
    });
    stage.quirk = Some("a pattern that Kafka has matched");
    stage.ask_in(1.., join).map(drop)
}

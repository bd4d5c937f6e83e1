//! Scripted scenarios for consumer groups of both protocols.

use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
use kafka_protocol::messages::*;
use siltlog_rig::wait_until;

use super::super::offsets::Sender;
use super::super::{TIMEOUT_MS, classic};
use crate::differential::generator::Generator;
use crate::differential::harness::{Harness, ScenarioResult};
use crate::groups::{GroupMember, commit};
use crate::wire::{name, text};

fn leave(g: &Generator<'_>, id: &str) -> LeaveGroupRequest {
    message!(g, LeaveGroupRequest { group_id: g.prefixed("g").into(), member_id: g.member(id) })
}

pub fn a_group_has_only_a_pending_member(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.tag = Some("only a pending member");
    harness.call_in(4.., |g| classic::valid_join(g, &Sender::NON_MEMBER, "a"))?;
    harness.call_in(6.., classic::describe)?;
    let member = classic::create_stable_group(harness)?;
    harness.call_in(..3, |g| leave(g, &member.id))?;
    harness.call(classic::describe).map(drop)
}

pub fn a_pending_member_leaves(harness: &mut Harness<'_>) -> ScenarioResult {
    let member = classic::create_stable_group(harness)?;
    let (_, pending) = harness.call_in(4.., |g| classic::valid_join(g, &Sender::NON_MEMBER, "a"))?;
    harness.call_in(..3, |g| leave(g, &pending.member_id))?;
    harness.tag = Some("a pending member has left");
    let result = harness.call(|g| {
        message!(
            g,
            HeartbeatRequest { group_id: g.prefixed("g").into(), generation_id: 1, member_id: g.member(&member.id) }
        )
    });
    result.map(drop)
}

pub fn a_static_member_rejoins_with_another_topic(harness: &mut Harness<'_>) -> ScenarioResult {
    let sender = Sender { id: String::new(), ..classic::create_stable_group(harness)? };
    harness.tag = Some("a static member with another topic");
    harness.call_in(9.., |g| classic::valid_join(g, &sender, "b")).map(drop)
}

fn joining_heartbeat(g: &Generator<'_>, id: &str, instance: Option<&str>) -> ConsumerGroupHeartbeatRequest {
    message!(
        g,
        ConsumerGroupHeartbeatRequest {
            group_id: g.prefixed("g").into(),
            member_id: text(id),
            instance_id: instance.map(text),
            rebalance_timeout_ms: TIMEOUT_MS,
            subscribed_topic_names: Some(vec![name(&g.prefixed("a"))]),
            topic_partitions: Some(Vec::new()),
        }
    )
}

pub fn an_empty_group_changes_protocol(harness: &mut Harness<'_>) -> ScenarioResult {
    // In version 0 the broker may generate the member id.
    let (_, joined) = harness.call_in(..1, |g| joining_heartbeat(g, "", None))?;
    let id = joined.member_id.unwrap();
    harness.call(|g| joining_heartbeat(g, &g.member(&id), None).with_member_epoch(-1))?;
    harness.tag = Some("in another protocol");
    classic::create_stable_group(harness).map(drop)
}

pub fn a_static_member_joins_again(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.tag = Some("a static member joins twice");
    (0..2).try_for_each(|_| harness.call(|g| joining_heartbeat(g, "m1", Some("i1"))).map(drop))
}

pub fn a_member_commits_from_before_it_joined_again(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 1, &[])])?;
    let (_, joined) = harness.call(|g| joining_heartbeat(g, "m1", None).with_rack_id(Some(text("rack"))))?;
    harness.call(|g| {
        joining_heartbeat(g, "m1", None).with_subscribed_topic_names(Some(vec![g.prefixed("a").into(), name("other")]))
    })?;
    harness.call(|g| message!(g, ConsumerGroupDescribeRequest { group_ids: vec![g.prefixed("g").into()] }))?;
    let member_identity = GroupMember(text("m1"), joined.member_epoch);
    harness.call_in(9.., |g| commit(&g.prefixed("g"), Some(&member_identity), &g.prefixed("a"), 0)).map(drop)
}

pub fn a_member_commits_as_another_instance(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 1, &[])])?;
    let member_identity = GroupMember(text("m1"), harness.call(|g| joining_heartbeat(g, "m1", None))?.1.member_epoch);
    harness.call_in(9.., |g| commit(&g.prefixed("g"), Some(&member_identity), &g.prefixed("a"), -1))?;
    harness.call_in(2..8, |g| message!(g, OffsetFetchRequest { group_id: g.prefixed("g").into(), topics: None }))?;
    harness.tag = Some("in a group of KIP-848");
    harness
        .call_in(9.., |g| {
            commit(&g.prefixed("g"), Some(&member_identity), &g.prefixed("a"), 0)
                .with_group_instance_id(Some(text("i1")))
        })
        .map(drop)
}

pub fn a_member_is_assigned_what_it_does_not_subscribe_to(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 1, &[])])?;
    let (_, joined) = harness.call_in(..4, |g| classic::valid_join(g, &Sender::NON_MEMBER, "b"))?;
    let sender = [Sender { id: joined.member_id.to_string(), instance: None, generation: joined.generation_id }];
    harness.call(|g| classic::sync(g, &sender[0], &sender))?;
    let result = harness.call(|g| {
        let topic = message!(
            g,
            OffsetDeleteRequestTopic { name: g.prefixed("a").into(), partitions: vec![Default::default()] }
        );
        message!(g, OffsetDeleteRequest { group_id: g.prefixed("g").into(), topics: vec![topic] })
    });
    result.map(drop)
}

/// The member is also waiting for a partition that another member still owns.
pub fn a_member_misses_its_epoch_twice(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 4, &[])])?;
    let join = |g: &Generator<'_>, id| joining_heartbeat(g, id, None).with_server_assignor(Some(text("range")));
    let [_, epoch, _] =
        ["m1", "m2", "m3"].map(|id| harness.call(|g| join(g, id)).map(|(_, joined)| joined.member_epoch));
    let epoch = epoch?;
    harness.tag = Some("its previous epoch");
    let heartbeat = |g: &Generator<'_>| join(g, "m2").with_member_epoch(epoch).with_rebalance_timeout_ms(-1);
    (0..3).try_for_each(|_| harness.call(heartbeat).map(drop))
}

pub fn a_member_subscribes_to_a_pattern(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 2, &[]), ("ab", 1, &[]), ("b1", 3, &[])])?;
    harness.tag = Some("a pattern");
    let join = |g: &Generator<'_>| {
        let request = joining_heartbeat(g, "m1", None).with_subscribed_topic_names(Some(Vec::new()));
        request.with_subscribed_topic_regex(Some(g.prefixed("(a|b[0-9]+)")))
    };
    harness.call_in(1.., join)?;
    let request = harness.generate(1.., join).requests;
    wait_until("Kafka has matched the pattern", || {
        harness.brokers.control[0]
            .call(&request[0], 1)
            .assignment
            .is_some_and(|given| !given.topic_partitions.is_empty())
    });
    harness.tag = Some("a pattern that Kafka has matched");
    harness.call_in(1.., join).map(drop)
}

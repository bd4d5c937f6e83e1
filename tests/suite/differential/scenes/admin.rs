//! Topics come, grow, change and go.

use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::create_topics_request::*;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::super::draw::Draw;
use super::super::stage::{Played, Stage};
use super::{PATIENCE_MS, cluster, configs};
use crate::wire::name;

pub fn play(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 3, &[]), ("b", 1, &[("cleanup.policy", "compact")])])?;
    for _ in 0..90 {
        match stage.dice.within(0..20) {
            0..3 => stage.ask(create_topics).and_then(|_| stage.settle())?,
            3 => stage.ask(delete_topics).and_then(|_| stage.settle())?,
            4 => stage.ask(create_partitions).and_then(|_| stage.settle())?,
            5..11 => configs::step(stage)?,
            _ => cluster::step(stage)?,
        }
    }
    Ok(())
}

pub fn new_name(d: &Draw<'_>) -> TopicName {
    let longest = "x".repeat(249 - d.world.prefix.len());
    match d.within(0..12) {
        0 => name(d.pick(&["", ".", "no/slash", "é"])),
        1 => d.own(&(longest + d.pick(&["", "x"]))).into(),
        _ => d.own(d.pick(&["a", "b", "c", "C", "d", "e", "f.g", "f_g"])).into(),
    }
}

fn replicas(d: &Draw<'_>) -> Vec<BrokerId> {
    d.mostly(vec![d.broker()], &[Vec::new(), vec![d.broker(); 2]])
}

fn create_topics(d: &Draw<'_>) -> CreateTopicsRequest {
    let topics = d.some(3, || new_name(d)).into_iter().map(|name| {
        let settings = if d.one_in(3) { configs::settings(d) } else { Vec::new() };
        let settings =
            settings.into_iter().map(|(name, value)| new!(d, CreatableTopicConfig { name: name, value: value }));
        let topic = new!(d, CreatableTopic { name: name, configs: settings.collect() });
        if !d.one_in(5) {
            let topic = topic.with_num_partitions(d.mostly(d.pick(&[-1, 1, 2, 4]), &[0, -2]));
            return topic.with_replication_factor(d.mostly(d.pick(&[-1, 1]), &[0, -2]));
        }
        let placed = (0..d.within(1..4)).map(|index| {
            new!(d, CreatableReplicaAssignment { partition_index: d.mostly(index, &[0, 7]), broker_ids: replicas(d) })
        });
        let topic = topic.with_assignments(placed.collect());
        topic.with_num_partitions(d.mostly(-1, &[1])).with_replication_factor(d.mostly(-1, &[1]))
    });
    new!(d, CreateTopicsRequest { topics: topics.collect(), timeout_ms: PATIENCE_MS, validate_only: d.one_in(4) })
}

fn delete_topics(d: &Draw<'_>) -> DeleteTopicsRequest {
    let names = d.some(2, || d.topic());
    let either = |name: &TopicName| {
        let (by_name, by_id) = d.mostly(d.pick(&[(true, false), (false, true)]), &[(true, true), (false, false)]);
        let topic_id = if by_id { d.id_of(name) } else { Uuid::nil() };
        new!(d, DeleteTopicState { name: by_name.then(|| name.clone()), topic_id: topic_id })
    };
    new!(d, DeleteTopicsRequest {
        topics[6..]: names.iter().map(either).collect(),
        topic_names[..6]: names,
        timeout_ms: PATIENCE_MS,
    })
}

fn create_partitions(d: &Draw<'_>) -> CreatePartitionsRequest {
    let topics = d.some(2, || d.topic()).into_iter().map(|name| {
        let (count, more) = (d.world.topics.get(name.as_str()).map_or(1, |topic| topic.partitions), d.within(1..3));
        let placed =
            (0..d.mostly(more, &[0, 3])).map(|_| new!(d, CreatePartitionsAssignment { broker_ids: replicas(d) }));
        new!(
            d,
            CreatePartitionsTopic {
                name: name,
                count: count + if d.one_in(4) { d.pick(&[0, -1, -9]) } else { more },
                assignments: d.one_in(3).then(|| placed.collect()),
            }
        )
    });
    new!(d, CreatePartitionsRequest { topics: topics.collect(), timeout_ms: PATIENCE_MS, validate_only: d.one_in(4) })
}

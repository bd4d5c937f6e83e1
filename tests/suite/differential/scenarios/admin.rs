//! A scenario that creates, grows, reconfigures and deletes topics.

use kafka_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use kafka_protocol::messages::create_topics_request::*;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::*;
use uuid::Uuid;

use super::super::generator::Generator;
use super::super::harness::{Harness, ScenarioResult};
use super::{TIMEOUT_MS, cluster, configs};
use crate::wire::name;

pub fn run(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 3, &[]), ("b", 1, &[("cleanup.policy", "compact")])])?;
    for _ in 0..90 {
        match harness.rng.in_range(0..20) {
            0..3 => harness.call(create_topics).and_then(|_| harness.await_topics())?,
            3 => harness.call(delete_topics).and_then(|_| harness.await_topics())?,
            4 => harness.call(create_partitions).and_then(|_| harness.await_topics())?,
            5..11 => configs::step(harness)?,
            _ => cluster::step(harness)?,
        }
    }
    Ok(())
}

/// Returns a name for a new topic. It may be invalid, at or over the length limit, or collide with another name.
pub fn new_name(g: &Generator<'_>) -> TopicName {
    let longest = "x".repeat(249 - g.namespace.prefix.len());
    match g.in_range(0..12) {
        0 => name(g.pick(&["", ".", "no/slash", "é"])),
        1 => g.prefixed(&(longest + g.pick(&["", "x"]))).into(),
        _ => g.prefixed(g.pick(&["a", "b", "c", "C", "d", "e", "f.g", "f_g"])).into(),
    }
}

fn replicas(g: &Generator<'_>) -> Vec<BrokerId> {
    g.usually(vec![g.broker()], &[Vec::new(), vec![g.broker(); 2]])
}

fn create_topics(g: &Generator<'_>) -> CreateTopicsRequest {
    let topics = g.distinct_or_repeated(3, || new_name(g)).into_iter().map(|name| {
        let settings = if g.one_in(3) { configs::settings(g) } else { Vec::new() };
        let settings =
            settings.into_iter().map(|(name, value)| message!(g, CreatableTopicConfig { name: name, value: value }));
        let topic = message!(g, CreatableTopic { name: name, configs: settings.collect() });
        if !g.one_in(5) {
            let topic = topic.with_num_partitions(g.usually(g.pick(&[-1, 1, 2, 4]), &[0, -2]));
            return topic.with_replication_factor(g.usually(g.pick(&[-1, 1]), &[0, -2]));
        }
        let assignments = (0..g.in_range(1..4)).map(|index| {
            message!(
                g,
                CreatableReplicaAssignment { partition_index: g.usually(index, &[0, 7]), broker_ids: replicas(g) }
            )
        });
        let topic = topic.with_assignments(assignments.collect());
        topic.with_num_partitions(g.usually(-1, &[1])).with_replication_factor(g.usually(-1, &[1]))
    });
    message!(g, CreateTopicsRequest { topics: topics.collect(), timeout_ms: TIMEOUT_MS, validate_only: g.one_in(4) })
}

fn delete_topics(g: &Generator<'_>) -> DeleteTopicsRequest {
    let names = g.distinct_or_repeated(2, || g.topic());
    let by_name_or_id = |name: &TopicName| {
        let (by_name, by_id) = g.usually(g.pick(&[(true, false), (false, true)]), &[(true, true), (false, false)]);
        let topic_id = if by_id { g.id_of(name) } else { Uuid::nil() };
        message!(g, DeleteTopicState { name: by_name.then(|| name.clone()), topic_id: topic_id })
    };
    message!(g, DeleteTopicsRequest {
        topics[6..]: names.iter().map(by_name_or_id).collect(),
        topic_names[..6]: names,
        timeout_ms: TIMEOUT_MS,
    })
}

fn create_partitions(g: &Generator<'_>) -> CreatePartitionsRequest {
    let topics = g.distinct_or_repeated(2, || g.topic()).into_iter().map(|name| {
        let (count, more) =
            (g.namespace.topics.get(name.as_str()).map_or(1, |topic| topic.partitions), g.in_range(1..3));
        let assignments =
            (0..g.usually(more, &[0, 3])).map(|_| message!(g, CreatePartitionsAssignment { broker_ids: replicas(g) }));
        message!(
            g,
            CreatePartitionsTopic {
                name: name,
                count: count + if g.one_in(4) { g.pick(&[0, -1, -9]) } else { more },
                assignments: g.one_in(3).then(|| assignments.collect()),
            }
        )
    });
    message!(
        g,
        CreatePartitionsRequest { topics: topics.collect(), timeout_ms: TIMEOUT_MS, validate_only: g.one_in(4) }
    )
}

//! Scripted scenarios for topics, settings and records.

use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Record};

use super::super::batches::BASE_TIME_MS;
use super::super::log::produce_to;
use crate::differential::harness::{Harness, ScenarioResult};
use crate::wire::{self, text};

/// Sends requests that change nothing, either because they only read or validate, or because they are refused.
pub fn requests_that_change_nothing(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 1, &[]), ("b", 1, &[])])?;
    harness.call(|g| {
        let topic =
            message!(g, CreatableTopic { name: g.prefixed("c").into(), num_partitions: 1, replication_factor: 3 });
        message!(g, CreateTopicsRequest { topics: vec![topic], validate_only: true })
    })?;
    harness.call_in(5.., |g| {
        let setting = message!(g, CreatableTopicConfig { name: text("flush.ms"), value: Some(text("+5")) });
        let topic =
            message!(g, CreatableTopic { name: g.prefixed("c").into(), num_partitions: 1, replication_factor: 1 });
        message!(g, CreateTopicsRequest { topics: vec![topic.with_configs(vec![setting])], validate_only: true })
    })?;
    harness.call_in(1.., |_| ListConfigResourcesRequest::default())?;
    (0..3).try_for_each(|version| harness.call_in(version..=version, |_| wire::produce("t", &[])).map(drop))?;
    let topic = text(&harness.namespace.name("a"));
    for (kind, resource, setting, value) in
        [(2, topic, "remote.storage.enable", "true"), (4, text(""), "log.retention.ms", "5")]
    {
        harness.call(|_| {
            let configs = vec![message!(g, AlterableConfig { name: text(setting), value: Some(text(value)) })];
            let resource = message!(
                g,
                AlterConfigsResource { resource_type: kind, resource_name: resource.clone(), configs: configs }
            );
            message!(g, IncrementalAlterConfigsRequest { resources: vec![resource], validate_only: true })
        })?;
    }
    harness.call_in(12.., |g| {
        let by_name = message!(g, MetadataRequestTopic { name: Some(g.prefixed("a").into()) });
        let by_id = message!(g, MetadataRequestTopic { name: None, topic_id: g.id_of(&g.prefixed("b")) });
        message!(g, MetadataRequest { topics: Some(vec![by_name, by_id]) })
    })?;
    let result = harness.call_in(12..=12, |g| {
        let mut request = wire::fetch(&g.prefixed("a"), &[(0, 0)]);
        request.topics[0].partitions[0].last_fetched_epoch = 1;
        request
    });
    result.map(drop)
}

/// Each case has its own partition, so that the others can continue after the brokers diverge in one.
pub fn producers(harness: &mut Harness<'_>) -> ScenarioResult {
    harness.create_topics(&[("a", 5, &[])])?;
    let send = |harness: &mut Harness<'_>, index, first, timestamp_ms| {
        let mut builder = BatchBuilder::default();
        builder.push(&Record { timestamp_ms, ..Record::default() });
        let batch = builder
            .finish(Codec::None, Some(BatchSequence { producer_id: 1 << 62, producer_epoch: 0, base_sequence: first }));
        harness.call_in(3..13, |g| produce_to(g, &g.prefixed("a"), index, batch.clone())).map(drop)
    };
    harness.call(|g| produce_to(g, &g.prefixed("a"), 1, wire::batch("another producer's")))?;
    harness.call(|g| produce_to(g, &g.prefixed("a"), 3, wire::batch("another producer's")))?;

    let (small, large) = (wire::batch("small"), wire::batch(&"x".repeat(300)));
    for batch in [&small, &large] {
        harness.call(|g| produce_to(g, &g.prefixed("a"), 4, batch.clone()))?;
    }
    harness.call_in(..13, |g| wire::fetch(&g.prefixed("a"), &[(4, 0), (3, 0)]).with_max_bytes(300))?;

    harness.tag = Some("two batches for a partition");
    let _ = harness
        .call_in(3..13, |g| wire::produce(&g.prefixed("a"), &[(0, wire::batch("one")), (0, wire::batch("two"))]));

    harness.tag = Some("after a refusal");
    send(harness, 1, 0, i64::MAX / 2)?;
    let _ = send(harness, 1, 1, BASE_TIME_MS);

    harness.tag = Some("from Java");
    harness.call_in(3.., |_| {
        message!(
            g,
            ApiVersionsRequest {
                client_software_name: text("apache-kafka-java"),
                client_software_version: text("4.4.0")
            }
        )
    })?;
    (0..7).chain([0]).try_for_each(|first| send(harness, 2, first, BASE_TIME_MS))?;
    send(harness, 3, 5, BASE_TIME_MS)
}

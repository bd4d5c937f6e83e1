//! Topics, settings and records.

use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, Record};

use super::super::batches::DAWN_MS;
use super::super::log::produce_to;
use crate::differential::stage::{Played, Stage};
use crate::wire::{self, text};

pub fn rehearsals(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 1, &[]), ("b", 1, &[])])?;
    stage.ask(|d| {
        let topic = new!(d, CreatableTopic { name: d.own("c").into(), num_partitions: 1, replication_factor: 3 });
        new!(d, CreateTopicsRequest { topics: vec![topic], validate_only: true })
    })?;
    stage.ask_in(5.., |d| {
        let setting = new!(d, CreatableTopicConfig { name: text("flush.ms"), value: Some(text("+5")) });
        let topic = new!(d, CreatableTopic { name: d.own("c").into(), num_partitions: 1, replication_factor: 1 });
        new!(d, CreateTopicsRequest { topics: vec![topic.with_configs(vec![setting])], validate_only: true })
    })?;
    stage.ask_in(1.., |_| ListConfigResourcesRequest::default())?;
    (0..3).try_for_each(|version| stage.ask_in(version..=version, |_| wire::produce("t", &[])).map(drop))?;
    let topic = text(&stage.world.name("a"));
    for (kind, resource, setting, value) in
        [(2, topic, "remote.storage.enable", "true"), (4, text(""), "log.retention.ms", "5")]
    {
        stage.ask(|_| {
            let configs = vec![new!(d, AlterableConfig { name: text(setting), value: Some(text(value)) })];
            let resource = new!(
                d,
                AlterConfigsResource { resource_type: kind, resource_name: resource.clone(), configs: configs }
            );
            new!(d, IncrementalAlterConfigsRequest { resources: vec![resource], validate_only: true })
        })?;
    }
    stage.ask_in(12.., |d| {
        let by_name = new!(d, MetadataRequestTopic { name: Some(d.own("a").into()) });
        let by_id = new!(d, MetadataRequestTopic { name: None, topic_id: d.id_of(&d.own("b")) });
        new!(d, MetadataRequest { topics: Some(vec![by_name, by_id]) })
    })?;
    let asked = stage.ask_in(12..=12, |d| {
        let mut request = wire::fetch(&d.own("a"), &[(0, 0)]);
        request.topics[0].partitions[0].last_fetched_epoch = 1;
        request
    });
    asked.map(drop)
}

/// Each story has a partition of its own, so that one's parting does not end the others.
pub fn producers(stage: &mut Stage<'_>) -> Played {
    stage.create(&[("a", 5, &[])])?;
    let send = |stage: &mut Stage<'_>, index, first, timestamp_ms| {
        let mut builder = BatchBuilder::default();
        builder.push(&Record { timestamp_ms, ..Record::default() });
        let batch = builder
            .finish(Codec::None, Some(BatchSequence { producer_id: 1 << 62, producer_epoch: 0, base_sequence: first }));
        stage.ask_in(3..13, |d| produce_to(d, &d.own("a"), index, batch.clone())).map(drop)
    };
    stage.ask(|d| produce_to(d, &d.own("a"), 1, wire::batch("another producer's")))?;
    stage.ask(|d| produce_to(d, &d.own("a"), 3, wire::batch("another producer's")))?;

    let (small, large) = (wire::batch("small"), wire::batch(&"x".repeat(300)));
    for batch in [&small, &large] {
        stage.ask(|d| produce_to(d, &d.own("a"), 4, batch.clone()))?;
    }
    stage.ask_in(..13, |d| wire::fetch(&d.own("a"), &[(4, 0), (3, 0)]).with_max_bytes(300))?;

    stage.quirk = Some("two batches for a partition");
    let _ = stage.ask_in(3..13, |d| wire::produce(&d.own("a"), &[(0, wire::batch("one")), (0, wire::batch("two"))]));

    stage.quirk = Some("after a refusal");
    send(stage, 1, 0, i64::MAX / 2)?;
    let _ = send(stage, 1, 1, DAWN_MS);

    stage.quirk = Some("from Java");
    stage.ask_in(3.., |_| {
        new!(
            d,
            ApiVersionsRequest {
                client_software_name: text("apache-kafka-java"),
                client_software_version: text("4.4.0")
            }
        )
    })?;
    (0..7).chain([0]).try_for_each(|first| send(stage, 2, first, DAWN_MS))?;
    send(stage, 3, 5, DAWN_MS)
}

//! The admin APIs refuse bad requests with the error codes that Kafka's clients turn into exceptions.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::*;
use siltlog_rig::{Siltlog, Store};

use crate::BINARY;
use crate::wire::{self, Wire, name, text};

fn topic(topic: &str, partitions: i32, config: &[(&str, &str)]) -> CreatableTopic {
    let configs = config
        .iter()
        .map(|(name, value)| CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value))));
    CreatableTopic::default()
        .with_name(name(topic))
        .with_num_partitions(partitions)
        .with_replication_factor(3)
        .with_configs(configs.collect())
}

fn create(wire: &mut Wire, topics: Vec<CreatableTopic>, validate_only: bool) -> Vec<Option<Code>> {
    let response = wire.call(&CreateTopicsRequest::default().with_topics(topics).with_validate_only(validate_only), 7);
    response.topics.iter().map(|topic| Code::try_from_code(topic.error_code)).collect()
}

#[test]
fn each_topic_of_a_request_is_created_or_refused_by_itself() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("taken", 1);
    let node = siltlog.serve(&["--no-auto-create", "--default-partitions", "5", "--default-retention", "14d"]);
    let mut wire = Wire::connect(node.address());
    let (topics, expected): (Vec<_>, Vec<_>) = [
        (topic("good", -1, &[]), None),
        (topic("taken", 1, &[]), Some(Code::TopicAlreadyExists)),
        (topic("no/slash", 1, &[]), Some(Code::InvalidTopicException)),
        (topic("none", 0, &[]), Some(Code::InvalidPartitions)),
        (topic("vast", i32::MAX, &[]), Some(Code::InvalidPartitions)),
        (topic("odd", 1, &[("retention.ms", "soon")]), Some(Code::InvalidConfig)),
        (topic("lonely", 1, &[]).with_replication_factor(0), Some(Code::InvalidReplicationFactor)),
    ]
    .into_iter()
    .unzip();
    assert_eq!(create(&mut wire, topics.clone(), true), expected);
    assert_eq!(wire.call(&wire::metadata("good"), 12).topics[0].error_code, Code::UnknownTopicOrPartition.code());
    assert_eq!(create(&mut wire, topics, false), expected);

    let good: serde_json::Value = siltlog.run(&["topic", "describe", "good", "--json"]).success().parse().unwrap();
    assert_eq!(
        (good["partitions"].as_array().unwrap().len(), good["config"]["retention.ms"].as_str()),
        (5, Some("1209600000"))
    );
}

#[test]
fn unsupported_requests_are_refused_and_not_ignored() {
    let store = Store::directory();
    let node = Siltlog::new(BINARY, &store).serve(&[]);
    let mut wire = Wire::connect(node.address());
    create(&mut wire, vec![topic("table", 2, &[("cleanup.policy", "compact")])], false);

    let shrunk = create_partitions_request::CreatePartitionsTopic::default().with_name(name("table")).with_count(1);
    assert_eq!(
        wire.call(&CreatePartitionsRequest::default().with_topics(vec![shrunk]), 3).results[0].error_code,
        Code::InvalidPartitions.code()
    );
    let trimmed = delete_records_request::DeleteRecordsTopic::default()
        .with_name(name("table"))
        .with_partitions(vec![Default::default()]);
    let response = wire.call(&DeleteRecordsRequest::default().with_topics(vec![trimmed]), 2);
    assert_eq!(response.topics[0].partitions[0].error_code, Code::PolicyViolation.code());
    assert_eq!(wire.produce("table", wire::batch("keyless")).error_code, Code::InvalidRecord.code());

    let internal_topic = wire.call(&wire::metadata("__consumer_offsets"), 12);
    assert_eq!(internal_topic.topics[0].error_code, Code::UnknownTopicOrPartition.code());

    let broker = alter_configs_request::AlterConfigsResource::default().with_resource_type(4);
    assert_eq!(
        wire.call(&AlterConfigsRequest::default().with_resources(vec![broker]), 2).responses[0].error_code,
        Code::InvalidRequest.code()
    );
}

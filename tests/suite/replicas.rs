//! Tools such as Terraform draw conclusions from a topic's replicas. They must find the topic healthy, and never be led
//! to replace it and lose its records.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_partition_reassignments_request::{ReassignablePartition, ReassignableTopic};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::*;
use siltlog_rig::{Siltlog, Store, repository, wait_until};

use crate::BINARY;
use crate::wire::{self, LATEST, Wire, batch, name, text};

/// Builds a request that gives partitions these lists of replicas, from partition 0 on.
pub fn reassignment(topic: &str, lists: &[Vec<BrokerId>]) -> AlterPartitionReassignmentsRequest {
    let partitions = lists.iter().zip(0..).map(|(ids, index)| {
        ReassignablePartition::default().with_partition_index(index).with_replicas(Some(ids.clone()))
    });
    let topic = ReassignableTopic::default().with_name(name(topic)).with_partitions(partitions.collect());
    AlterPartitionReassignmentsRequest::default().with_topics(vec![topic])
}

impl Wire {
    /// Returns each partition's replicas. Asserts that the first is the leader, and that all are live and in sync.
    pub fn replicas(&mut self, topic: &str) -> Vec<Vec<BrokerId>> {
        let mut metadata = self.call(&wire::metadata(topic).with_allow_auto_topic_creation(false), 9);
        let brokers = BTreeSet::from_iter(metadata.brokers.iter().map(|broker| broker.node_id));
        let replicas = metadata.topics.remove(0).partitions.into_iter().map(|partition| {
            let ids = partition.replica_nodes;
            assert_eq!((ids[0], &ids), (partition.leader_id, &partition.isr_nodes));
            assert!(ids.iter().all(|id| brokers.contains(id)), "{ids:?} are not all among {brokers:?}");
            assert_eq!(BTreeSet::from_iter(&ids).len(), ids.len().min(brokers.len()), "{ids:?} needlessly repeat");
            ids
        });
        replicas.collect()
    }

    fn reassign(&mut self, request: &AlterPartitionReassignmentsRequest) -> Vec<Option<Code>> {
        let partitions = self.call(request, 1).responses.remove(0).partitions;
        partitions.iter().map(|partition| Code::try_from_code(partition.error_code)).collect()
    }
}

/// A `kafka_topic` of the Kafka provider for Terraform.
struct Resource<'a> {
    topic: &'a str,
    factor: i16,
    settings: &'a [(&'a str, &'a str)],
}

#[derive(Debug, PartialEq)]
enum Applied {
    Created,
    Unchanged,
    Updated,
    Replaced,
}

impl Resource<'_> {
    /// Does what `terraform apply` does with version 0.13 of the provider: sends the same requests, and decides alike.
    fn apply(&self, wire: &mut Wire) -> Applied {
        let replicas = wire.replicas(self.topic);
        if replicas.is_empty() {
            self.create(wire);
            return Applied::Created;
        }
        let has_factor = self.accepts(&replicas);
        if has_factor && self.has_settings(wire) {
            return Applied::Unchanged;
        }
        let apis = wire.call(&ApiVersionsRequest::default(), 0).api_keys;
        let offers = |key: ApiKey| apis.iter().any(|api| api.api_key == key as i16);
        if !(has_factor || offers(ApiKey::AlterPartitionReassignments) && offers(ApiKey::ListPartitionReassignments)) {
            wire.call(&DeleteTopicsRequest::default().with_topic_names(vec![name(self.topic)]), 3);
            self.create(wire);
            return Applied::Replaced;
        }
        self.replace_settings(wire);
        if !has_factor {
            self.change_factor(wire);
        }
        assert!(self.accepts(&wire.replicas(self.topic)) && self.has_settings(wire), "the provider would wait forever");
        Applied::Updated
    }

    /// Whether the provider is content with these replicas. It takes a factor of -1 to mean any number but one.
    fn accepts(&self, replicas: &[Vec<BrokerId>]) -> bool {
        replicas.iter().all(|ids| ids.len() as i16 == self.factor || self.factor == -1 && ids.len() > 1)
    }

    fn has_settings(&self, wire: &mut Wire) -> bool {
        let topic = describe_configs_request::DescribeConfigsResource::default().with_resource_type(2);
        let topic = topic.with_resource_name(text(self.topic)).with_configuration_keys(None);
        let all =
            wire.call(&DescribeConfigsRequest::default().with_resources(vec![topic]), 2).results.remove(0).configs;
        let overrides = all.iter().filter(|config| config.config_source == 1);
        BTreeMap::from_iter(overrides.map(|config| (&*config.name, config.value.as_deref().unwrap())))
            == BTreeMap::from_iter(self.settings.iter().copied())
    }

    fn create(&self, wire: &mut Wire) {
        assert_eq!(self.try_create(wire), None);
    }

    fn try_create(&self, wire: &mut Wire) -> Option<Code> {
        let settings = self.settings.iter().map(|(setting, value)| {
            CreatableTopicConfig::default().with_name(text(setting)).with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default().with_name(name(self.topic)).with_num_partitions(4);
        let topic = topic.with_replication_factor(self.factor).with_configs(settings.collect());
        Code::try_from_code(wire.call(&CreateTopicsRequest::default().with_topics(vec![topic]), 3).topics[0].error_code)
    }

    fn replace_settings(&self, wire: &mut Wire) {
        let settings = self.settings.iter().map(|(setting, value)| {
            alter_configs_request::AlterableConfig::default().with_name(text(setting)).with_value(Some(text(value)))
        });
        let topic = alter_configs_request::AlterConfigsResource::default().with_resource_type(2);
        let topic = topic.with_resource_name(text(self.topic)).with_configs(settings.collect());
        assert_eq!(
            wire.call(&AlterConfigsRequest::default().with_resources(vec![topic]), 1).responses[0].error_code,
            0
        );
    }

    /// Reassigns as the provider does: drops replicas from the end of each list, or adds brokers that are not in it.
    fn change_factor(&self, wire: &mut Wire) {
        let brokers = wire.call(&wire::metadata(self.topic), 9).brokers;
        let resized = |ids: &Vec<BrokerId>| {
            let spare = brokers.iter().rev().map(|broker| broker.node_id).filter(|id| !ids.contains(id));
            Vec::from_iter(ids.iter().copied().chain(spare).take(self.factor as usize))
        };
        let lists = Vec::from_iter(wire.replicas(self.topic).iter().map(resized));
        let response = wire.call(&reassignment(self.topic, &lists), 0);
        assert!(response.responses[0].partitions.iter().all(|partition| partition.error_code == 0), "{response:?}");
        let pending = wire.call(&ListPartitionReassignmentsRequest::default(), 0);
        assert_eq!((pending.error_code, pending.topics.len()), (0, 0));
    }
}

#[test]
fn terraform_finds_a_topic_as_it_made_it_whatever_the_replication_factor() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let mut node = siltlog.serve(&[]);
    for factor in [3, -1, 1, 2, 5] {
        let (topic, mut wire) = (&format!("factor{factor}"), Wire::connect(node.address()));
        let resource = Resource { topic, factor, settings: &[("min.insync.replicas", "2")] };
        assert_eq!(resource.apply(&mut wire), Applied::Created);
        assert_eq!(wire.produce(topic, batch("kept")).error_code, 0);
        assert_eq!(resource.apply(&mut wire), Applied::Unchanged, "with a factor of {factor}");

        let resource = Resource { settings: &[("retention.bytes", "1000000")], ..resource };
        assert_eq!(resource.apply(&mut wire), Applied::Updated);
        node.kill();
        node.restart();
        let mut wire = Wire::connect(node.address());
        assert_eq!((resource.apply(&mut wire), wire.list_offset(topic, LATEST).offset), (Applied::Unchanged, 1));
    }
    assert!(!siltlog.run(&["topic", "describe", "factor2", "--json"]).success().contains("replication"));
}

#[test]
fn terraform_keeps_the_records_of_a_topic_in_a_store_of_the_first_format() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let fixture = repository("tests/fixtures/format-1/young");
    siltlog.run_script(&format!("cp -R '{fixture}'/. \"$SILTLOG_STORE\"")).success();
    let read = || siltlog.run(&["consume", "orders", "-p", "0"]).success();
    let (before, nodes) = (read(), [(); 2].map(|()| siltlog.serve(&["--roles", "writer,reader"])));
    let mut wire = Wire::connect(nodes[0].address());
    wait_until("both nodes are listed", || wire.call(&wire::metadata("orders"), 9).brokers.len() == 2);

    let outcomes = [3, -1, 1, 1, 2, 2].map(|factor| {
        Resource { topic: "orders", factor, settings: &[("max.message.bytes", "2000000")] }.apply(&mut wire)
    });

    use Applied::*;
    assert_eq!(outcomes, [Unchanged, Unchanged, Updated, Unchanged, Updated, Unchanged]);
    assert_eq!(Wire::connect(nodes[1].address()).replicas("orders")[0].len(), 2);
    assert!(!before.is_empty() && read() == before);
}

#[test]
fn a_reassignment_that_would_not_take_effect_is_refused() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 2);
    let nodes = [(); 2].map(|()| siltlog.serve(&["--roles", "writer,reader"]));
    let mut wire = Wire::connect(nodes[0].address());
    wait_until("both nodes are listed", || wire.call(&wire::metadata("t"), 9).brokers.len() == 2);
    let before = wire.replicas("t");
    let [leader, follower] = [before[0][0], before[0][1]];
    let (invalid, bad_factor) = (Some(Code::InvalidReplicaAssignment), Some(Code::InvalidReplicationFactor));

    assert_eq!(wire.reassign(&reassignment("t", &before)), [None, None]);
    let moved = [vec![follower, leader, follower], before[1].clone()];
    assert_eq!(wire.reassign(&reassignment("t", &moved)), [invalid, None]);
    assert_eq!(wire.reassign(&reassignment("t", &[vec![leader]])), [invalid]);
    for lists in [
        [vec![leader], vec![leader, follower]],
        [vec![leader], vec![leader, leader]],
        [vec![leader], vec![BrokerId(-7)]],
    ] {
        assert_eq!(wire.reassign(&reassignment("t", &lists)), [invalid, invalid], "{lists:?}");
    }
    let fewer = reassignment("t", &[vec![leader], vec![leader]]);
    assert_eq!(wire.reassign(&fewer.with_allow_replication_factor_change(false)), [bad_factor; 2]);
    let too_many = [leader, follower].repeat(33);
    assert_eq!(wire.reassign(&reassignment("t", &[too_many.clone(), too_many])), [bad_factor; 2]);
    assert_eq!(Resource { topic: "crowded", factor: 65, settings: &[] }.try_create(&mut wire), bad_factor);
    assert_eq!(wire.replicas("t"), before);
}

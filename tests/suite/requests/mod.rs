//! Sends every advertised version of every Kafka API, in a request that fills each of its arrays, and checks the
//! response. Other tests replay the recorded requests.

mod access;
mod groups;
mod transactions;

use std::collections::BTreeSet;
use std::fmt::Debug;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request};
use serde_json::Value;
use siltlog_rig::{Siltlog, Store};

pub use self::access::acl;
use crate::BINARY;
use crate::differential::tree;
use crate::replicas::reassignment;
use crate::wire::{self, Wire, batch, name, text};

/// Calls every version of every API in turn, and records the requests that it sent.
pub struct ApiSweep {
    wire: Wire,
    /// The API version that is being checked.
    version: i16,
    has_logins: bool,
    pub sent: Vec<SentRequest>,
    /// The names of the topics that the sweep has created. Its groups, transactional ids and users have the same names.
    pub names: BTreeSet<String>,
}

/// A request as it was sent, so that it can be replayed.
pub struct SentRequest {
    pub key: ApiKey,
    pub version: i16,
    pub frame: Vec<u8>,
    decode_response: fn(&mut bytes::Bytes, i16) -> Value,
}

impl SentRequest {
    /// Sends the request again. Returns the response as a JSON tree, or `None` if the connection is closed instead.
    pub fn replay(&self, wire: &mut Wire) -> Option<Value> {
        wire.write_frame(&self.frame);
        let mut response = wire.read_frame()?;
        ResponseHeader::decode(&mut response, self.key.response_header_version(self.version)).unwrap();
        Some((self.decode_response)(&mut response, self.version))
    }
}

#[test]
fn every_advertised_version_of_every_api_works() {
    let store = Store::directory();
    let node = Siltlog::new(BINARY, &store).serve(&["--default-partitions", "3", "--group-initial-delay", "0s"]);
    assert!(ApiSweep::run(node.address()).sent.len() > 140);
}

impl ApiSweep {
    /// Runs the sweep. The node must give new topics three partitions, and the sweep is slow unless the node's initial
    /// rebalance delay is zero.
    pub fn run(address: &str) -> Self {
        Self::run_on(Wire::connect(address))
    }

    /// Runs the sweep on an open connection, which may have logged in.
    pub fn run_on(wire: Wire) -> Self {
        let mut sweep = Self { wire, version: 0, has_logins: false, sent: Vec::new(), names: BTreeSet::new() };
        let apis = sweep.call(ApiVersionsRequest::default()).api_keys;
        sweep.has_logins = apis.iter().any(|api| api.api_key == ApiKey::SaslHandshake as i16);
        for api in apis {
            let key = ApiKey::try_from(api.api_key).unwrap();
            let first = if key == ApiKey::Produce { 3 } else { api.min_version };
            for version in first..=api.max_version {
                println!("{key:?} v{version}");
                sweep.version = version;
                sweep.names.insert(format!("{key:?}{version}"));
                sweep.check_api(key, &format!("{key:?}{version}"));
            }
        }
        sweep
    }

    /// Sends a request in the version that is being checked, and records it.
    fn call<R: Request<Response: Debug>>(&mut self, request: R) -> R::Response {
        let (key, frame) = (ApiKey::try_from(R::KEY).unwrap(), wire::frame(&request, self.version, 1));
        let decode_response = |response: &mut _, version| tree::of(&R::Response::decode(response, version).unwrap());
        self.sent.push(SentRequest { key, version: self.version, frame, decode_response });
        self.wire.call(&request, self.version)
    }

    /// Creates `topic` with a record in partitions 0 and 2, and checks one version of the API `key` against it.
    fn check_api(&mut self, key: ApiKey, topic: &str) {
        let metadata = self.wire.call(&wire::metadata(topic), 12);
        let (id, broker, version) = (metadata.topics[0].topic_id, metadata.controller_id, self.version);
        self.wire.call(&wire::produce(topic, &[(0, batch("zero")), (2, batch("two"))]), wire::PRODUCE);
        match key {
            ApiKey::ApiVersions => assert_eq!(self.call(wire::api_versions()).error_code, 0),
            ApiKey::Metadata => {
                let response = self.call(wire::metadata(topic));
                assert_eq!(
                    (response.topics[0].partitions.len(), response.topics[0].partitions[2].leader_id),
                    (3, broker)
                );
                assert!(
                    self.call(MetadataRequest::default().with_topics((version == 0).then(Vec::new))).topics.len() > 1
                );
            }
            ApiKey::Produce => {
                let mut request = wire::produce(topic, &[(2, batch("a")), (1, batch("b")), (3, batch("c"))]);
                request.topic_data[0].topic_id = id;
                let responses = self.call(request).responses.remove(0).partition_responses;
                assert_eq!(
                    responses
                        .iter()
                        .map(|partition| (partition.index, partition.error_code, partition.base_offset))
                        .collect::<Vec<_>>(),
                    [(2, 0, 1), (1, 0, 0), (3, 3, -1)]
                );
            }
            ApiKey::Fetch => {
                let mut request = wire::fetch(topic, &[(0, 0), (1, 0), (2, 0), (3, 0)]).with_isolation_level(1);
                request.topics[0].topic_id = id;
                if version >= 7 {
                    request
                        .forgotten_topics_data
                        .push(fetch_request::ForgottenTopic::default().with_partitions(vec![1, 2]));
                }
                let partitions = self.call(request).responses.remove(0).partitions;
                let seen = partitions.iter().map(|partition| {
                    (
                        partition.error_code,
                        partition.high_watermark,
                        partition.last_stable_offset,
                        partition.records.clone().unwrap(),
                    )
                });
                assert_eq!(
                    seen.collect::<Vec<_>>(),
                    [(0, 1, 1, batch("zero")), (0, 0, 0, "".into()), (0, 1, 1, batch("two")), (3, -1, -1, "".into())]
                );
                assert!(partitions.iter().all(|partition| partition.preferred_read_replica == -1));
            }
            ApiKey::ListOffsets => {
                assert_eq!(self.call(wire::list_offsets(topic, 1)).topics[0].partitions[0].timestamp, 1000)
            }
            ApiKey::OffsetForLeaderEpoch => {
                let requested =
                    offset_for_leader_epoch_request::OffsetForLeaderTopic::default().with_topic(name(topic));
                let request = OffsetForLeaderEpochRequest::default()
                    .with_topics(vec![requested.with_partitions(vec![Default::default()])]);
                assert_eq!(self.call(request).topics[0].partitions[0].end_offset, 1);
            }
            ApiKey::InitProducerId => {
                let ids = [(); 2]
                    .map(|()| self.call(InitProducerIdRequest::default().with_transactional_id(None)).producer_id.0);
                assert!(ids[0] >= 0 && ids[0] != ids[1]);
            }
            ApiKey::FindCoordinator if version < 4 => {
                assert_eq!(self.call(FindCoordinatorRequest::default().with_key(text("g"))).node_id, broker)
            }
            ApiKey::FindCoordinator => {
                assert_eq!(
                    self.call(FindCoordinatorRequest::default().with_coordinator_keys(vec![text("g")])).coordinators[0]
                        .node_id,
                    broker
                );
            }
            ApiKey::OffsetCommit | ApiKey::OffsetFetch | ApiKey::OffsetDelete | ApiKey::DeleteGroups => {
                self.check_offsets(key, topic)
            }
            ApiKey::JoinGroup
            | ApiKey::SyncGroup
            | ApiKey::Heartbeat
            | ApiKey::LeaveGroup
            | ApiKey::ListGroups
            | ApiKey::DescribeGroups => self.check_classic_group(key, topic),
            ApiKey::ConsumerGroupHeartbeat | ApiKey::ConsumerGroupDescribe => self.check_consumer_group(key, topic, id),
            ApiKey::AddPartitionsToTxn
            | ApiKey::AddOffsetsToTxn
            | ApiKey::TxnOffsetCommit
            | ApiKey::EndTxn
            | ApiKey::WriteTxnMarkers
            | ApiKey::DescribeProducers
            | ApiKey::DescribeTransactions
            | ApiKey::ListTransactions => self.check_transaction(key, topic),
            ApiKey::DescribeAcls | ApiKey::CreateAcls | ApiKey::DeleteAcls if !self.has_logins => {
                self.check_disabled_acls(key, topic)
            }
            ApiKey::SaslHandshake
            | ApiKey::SaslAuthenticate
            | ApiKey::DescribeAcls
            | ApiKey::CreateAcls
            | ApiKey::DeleteAcls
            | ApiKey::DescribeUserScramCredentials
            | ApiKey::AlterUserScramCredentials
            | ApiKey::DescribeClientQuotas => self.check_access(key, topic),
            ApiKey::DescribeCluster => {
                assert_eq!(Some(self.call(DescribeClusterRequest::default()).cluster_id), metadata.cluster_id)
            }
            ApiKey::DescribeLogDirs => {
                let requested = describe_log_dirs_request::DescribableLogDirTopic::default()
                    .with_topic(name(topic))
                    .with_partitions(vec![0]);
                let response = self.call(DescribeLogDirsRequest::default().with_topics(Some(vec![requested])));
                assert_eq!(response.results[0].topics[0].partitions[0].partition_size, batch("zero").len() as i64);
            }
            ApiKey::DescribeTopicPartitions => {
                let request = DescribeTopicPartitionsRequest::default()
                    .with_topics(vec![
                        describe_topic_partitions_request::TopicRequest::default().with_name(name(topic)),
                    ])
                    .with_cursor(Some(
                        describe_topic_partitions_request::Cursor::default()
                            .with_topic_name(name(topic))
                            .with_partition_index(1),
                    ))
                    .with_response_partition_limit(1);
                let page = self.call(request);
                assert_eq!(
                    (page.topics[0].partitions[0].partition_index, page.next_cursor.unwrap().partition_index),
                    (1, 2)
                );
            }
            _ => self.check_admin(key, topic, id),
        }
    }

    fn check_admin(&mut self, key: ApiKey, topic: &str, id: uuid::Uuid) {
        let (setting, value) = (text("retention.ms"), Some(text("5")));
        let partition_count = |sweep: &mut Self, topic: &str| {
            sweep.wire.call(&wire::metadata(topic).with_allow_auto_topic_creation(false), 12).topics[0].partitions.len()
        };
        let resource = describe_configs_request::DescribeConfigsResource::default()
            .with_resource_type(2)
            .with_resource_name(text(topic));
        let describe = DescribeConfigsRequest::default()
            .with_resources(vec![resource.with_configuration_keys(Some(vec![setting.clone()]))]);
        match key {
            ApiKey::CreateTopics => {
                let new = create_topics_request::CreatableTopic::default()
                    .with_name(name(&format!("{topic}-new")))
                    .with_num_partitions(-1)
                    .with_replication_factor(-1)
                    .with_assignments(vec![
                        create_topics_request::CreatableReplicaAssignment::default().with_broker_ids(vec![1.into()]),
                    ])
                    .with_configs(vec![
                        create_topics_request::CreatableTopicConfig::default().with_name(setting).with_value(value),
                    ]);
                assert_eq!(self.call(CreateTopicsRequest::default().with_topics(vec![new])).topics[0].error_code, 0);
                assert_eq!(partition_count(self, &format!("{topic}-new")), 1);
            }
            ApiKey::DeleteTopics => {
                let request = match self.version {
                    6.. => DeleteTopicsRequest::default()
                        .with_topics(vec![delete_topics_request::DeleteTopicState::default().with_topic_id(id)]),
                    _ => DeleteTopicsRequest::default().with_topic_names(vec![name(topic)]),
                };
                assert_eq!(self.call(request.with_timeout_ms(30_000)).responses[0].name, Some(name(topic)));
                assert_eq!(partition_count(self, topic), 0);
            }
            ApiKey::CreatePartitions => {
                let assignment =
                    create_partitions_request::CreatePartitionsAssignment::default().with_broker_ids(vec![1.into()]);
                let grown =
                    create_partitions_request::CreatePartitionsTopic::default().with_name(name(topic)).with_count(4);
                self.call(
                    CreatePartitionsRequest::default()
                        .with_topics(vec![grown.with_assignments(Some(vec![assignment]))]),
                );
                assert_eq!(partition_count(self, topic), 4);
            }
            ApiKey::AlterPartitionReassignments => {
                let leaders = Vec::from_iter(self.wire.replicas(topic).iter().map(|ids| vec![ids[0]]));
                assert_eq!(self.call(reassignment(topic, &leaders)).responses[0].partitions[2].error_code, 0);
                assert_eq!(self.wire.replicas(topic), leaders);
            }
            ApiKey::ListPartitionReassignments => {
                let requested = list_partition_reassignments_request::ListPartitionReassignmentsTopics::default();
                let requested = requested.with_name(name(topic)).with_partition_indexes(vec![0]);
                let listed = self.call(ListPartitionReassignmentsRequest::default().with_topics(Some(vec![requested])));
                assert_eq!((listed.error_code, listed.topics.len()), (0, 0));
            }
            ApiKey::DeleteRecords => {
                let all = delete_records_request::DeleteRecordsPartition::default().with_offset(-1);
                let requested = delete_records_request::DeleteRecordsTopic::default()
                    .with_name(name(topic))
                    .with_partitions(vec![all]);
                assert_eq!(
                    self.call(DeleteRecordsRequest::default().with_topics(vec![requested])).topics[0].partitions[0]
                        .low_watermark,
                    1
                );
            }
            ApiKey::DescribeConfigs => assert_eq!(
                self.call(describe.with_include_synonyms(true)).results[0].configs[0].value,
                Some(text("-1"))
            ),
            ApiKey::AlterConfigs => {
                let config =
                    alter_configs_request::AlterableConfig::default().with_name(setting).with_value(value.clone());
                let resource = alter_configs_request::AlterConfigsResource::default()
                    .with_resource_type(2)
                    .with_resource_name(text(topic));
                self.call(AlterConfigsRequest::default().with_resources(vec![resource.with_configs(vec![config])]));
                assert_eq!(self.wire.call(&describe, 4).results[0].configs[0].value, value);
            }
            ApiKey::IncrementalAlterConfigs => {
                let config = incremental_alter_configs_request::AlterableConfig::default()
                    .with_name(setting)
                    .with_value(value.clone());
                let resource = incremental_alter_configs_request::AlterConfigsResource::default()
                    .with_resource_type(2)
                    .with_resource_name(text(topic));
                self.call(
                    IncrementalAlterConfigsRequest::default().with_resources(vec![resource.with_configs(vec![config])]),
                );
                assert_eq!(self.wire.call(&describe, 4).results[0].configs[0].value, value);
            }
            ApiKey::ListConfigResources => {
                let kinds = if self.version == 0 { Vec::new() } else { vec![2] };
                let listed =
                    self.call(ListConfigResourcesRequest::default().with_resource_types(kinds)).config_resources;
                assert_eq!(listed.iter().any(|resource| resource.resource_name == text(topic)), self.version > 0);
            }
            _ => panic!("{key:?} is advertised, so it needs a call here"),
        }
    }
}

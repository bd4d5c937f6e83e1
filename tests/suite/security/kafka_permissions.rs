//! Replays every version of every advertised Kafka API without a login, and as users who lack permissions.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::*;
use serde_json::Value;
use siltlog_metadata::access::AclOperation;
use siltlog_metadata::access::AclOperation::*;
use siltlog_metadata::access::ResourceType::{self, Cluster, Group, Topic, TransactionalId};
use siltlog_rig::{Kafka, Node, Tool, heavy_test_lock, skipped_without, wait_until};

use super::{SecuredStore, http_as, wire_as};
use crate::requests::{ApiSweep, SentRequest, acl};
use crate::wire::{self, Wire, batch, name, text};

const FLAGS: &[&str] = &["--default-partitions", "3", "--group-initial-delay", "0s", "--roles", "writer,reader"];
const DENIALS: [Code; 4] = [
    Code::TopicAuthorizationFailed,
    Code::GroupAuthorizationFailed,
    Code::ClusterAuthorizationFailed,
    Code::TransactionalIdAuthorizationFailed,
];

/// Returns the permissions that the sweep's requests for this API need, each on every resource of its type.
fn needs(key: ApiKey) -> &'static [(AclOperation, ResourceType)] {
    use ApiKey as K;
    match key {
        K::ApiVersions | K::SaslHandshake | K::SaslAuthenticate | K::DescribeCluster => &[],
        K::Produce | K::InitProducerId => &[(Write, Topic)],
        K::Fetch | K::DescribeProducers => &[(Read, Topic)],
        K::Metadata | K::DescribeTopicPartitions | K::ListOffsets | K::OffsetForLeaderEpoch => &[(Describe, Topic)],
        K::CreateTopics => &[(Create, Topic), (DescribeConfigs, Topic)],
        K::DeleteTopics | K::DeleteRecords => &[(Delete, Topic)],
        K::CreatePartitions => &[(Alter, Topic)],
        K::DescribeConfigs => &[(DescribeConfigs, Topic)],
        K::AlterConfigs | K::IncrementalAlterConfigs => &[(AlterConfigs, Topic)],
        K::FindCoordinator | K::ListGroups | K::DescribeGroups => &[(Describe, Group)],
        K::JoinGroup | K::SyncGroup | K::Heartbeat | K::LeaveGroup => &[(Read, Group)],
        K::ConsumerGroupHeartbeat => &[(Read, Group), (Describe, Topic)],
        K::ConsumerGroupDescribe | K::OffsetFetch => &[(Describe, Group), (Describe, Topic)],
        K::OffsetCommit => &[(Read, Group), (Read, Topic)],
        K::OffsetDelete => &[(Delete, Group), (Read, Topic)],
        K::DeleteGroups => &[(Delete, Group)],
        K::AddPartitionsToTxn => &[(Write, TransactionalId), (Write, Topic)],
        K::AddOffsetsToTxn => &[(Write, TransactionalId), (Read, Group)],
        K::TxnOffsetCommit => &[(Write, TransactionalId), (Read, Group), (Read, Topic)],
        K::EndTxn => &[(Write, TransactionalId)],
        K::DescribeTransactions | K::ListTransactions => &[(Describe, TransactionalId)],
        K::DescribeLogDirs | K::DescribeAcls | K::DescribeUserScramCredentials => &[(Describe, Cluster)],
        K::WriteTxnMarkers | K::CreateAcls | K::DeleteAcls | K::AlterUserScramCredentials => &[(Alter, Cluster)],
        K::ListPartitionReassignments => &[(Describe, Cluster)],
        K::AlterPartitionReassignments => &[(Alter, Cluster)],
        K::ListConfigResources | K::DescribeClientQuotas => &[(DescribeConfigs, Cluster)],
        _ => panic!("{key:?} is advertised, so its permissions must be listed here"),
    }
}

/// Returns every scalar in `tree`, with the name of the field that holds it.
fn leaves<'a>(tree: &'a Value, field: &'a str) -> Vec<(&'a str, &'a Value)> {
    match tree {
        Value::Array(items) => items.iter().flat_map(|item| leaves(item, field)).collect(),
        Value::Object(fields) => fields.iter().flat_map(|(field, value)| leaves(value, field)).collect(),
        leaf => vec![(field, leaf)],
    }
}

fn codes(response: &Value) -> BTreeSet<i16> {
    let codes = leaves(response, "").into_iter().filter(|(field, _)| field.ends_with("error_code"));
    codes.map(|(_, code)| code.as_i64().unwrap() as i16).collect()
}

fn is_denied(response: &Value) -> bool {
    DENIALS.iter().any(|denial| codes(response).contains(&denial.code()))
}

/// Returns the names of the sweep's topics, groups and ids that are in the response but were not in the request. Each
/// such name contains an API's name, so it cannot match by chance.
fn leaked_names(sent: &SentRequest, response: &Value, sweep: &ApiSweep) -> Vec<String> {
    let texts = leaves(response, "").into_iter().filter_map(|(_, leaf)| leaf.as_str());
    let words = texts.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric()));
    let request_text = String::from_utf8_lossy(&sent.frame);
    words.filter(|word| sweep.names.contains(*word) && !request_text.contains(word)).map(str::to_owned).collect()
}

/// Returns whether the response is a listing with no entries.
fn is_empty_listing(response: &Value) -> bool {
    let lists = ["topics", "groups", "transaction_states", "results"];
    lists.iter().any(|list| response[list].as_array().is_some_and(Vec::is_empty))
}

fn run_sweep() -> (SecuredStore, Node, ApiSweep) {
    let secured = SecuredStore::new();
    let node = secured.serve(FLAGS);
    let sweep = ApiSweep::run_on(wire_as("root", &node));
    (secured, node, sweep)
}

/// Returns whether the request names a topic by an id that has been deleted, to which no ACL can apply.
fn is_of_a_deleted_id(sent: &SentRequest) -> bool {
    (sent.key, sent.version) == (ApiKey::DeleteTopics, 6)
}

#[test]
fn every_api_requires_a_login_and_reveals_nothing_to_a_user_with_no_permissions() {
    let (secured, node, sweep) = run_sweep();
    // A reader relays requests about groups and transactions.
    let reader = secured.serve(&["--roles", "reader"]);
    let head = || serde_json::from_str::<Value>(&secured.run("inspect")).unwrap()["head"].clone();
    let before = head();
    for node in [&node, &reader] {
        let mut ann = wire_as("ann", node);
        for sent in &sweep.sent {
            let title = format!("{:?} v{}", sent.key, sent.version);
            let without_login = sent.replay(&mut Wire::connect(node.address()));
            assert_eq!(
                without_login.is_some(),
                [ApiKey::ApiVersions, ApiKey::SaslHandshake].contains(&sent.key),
                "{title}"
            );
            let response = sent.replay(&mut ann).expect(&title);
            let gives_nothing = is_denied(&response) || is_empty_listing(&response) || is_of_a_deleted_id(sent);
            assert!(gives_nothing || needs(sent.key).is_empty(), "{title}: {response}");
            assert_eq!(leaked_names(sent, &response, &sweep), [""; 0], "{title}: {response}");
        }
    }
    assert_eq!(head(), before, "something was committed");
    assert!(node.log().contains("it sent Produce without logging in"));
}

#[test]
fn every_api_needs_each_of_its_permissions_and_no_other() {
    let (_secured, node, sweep) = run_sweep();
    let (mut root, mut ann) = (wire_as("root", &node), wire_as("ann", &node));
    let mut grant = |permissions: Vec<(AclOperation, ResourceType)>| {
        let everything = DeleteAclsFilter::default().with_resource_name_filter(None).with_host_filter(None);
        let everything = everything.with_resource_type_filter(1).with_pattern_type_filter(1).with_operation(1);
        let everything = everything.with_permission_type(1).with_principal_filter(Some(text("User:ann")));
        root.call(&DeleteAclsRequest::default().with_filters(vec![everything]), 3);
        let on_all =
            |(operation, kind)| acl("ann", kind, if kind == Cluster { "kafka-cluster" } else { "*" }, operation);
        let created =
            root.call(&CreateAclsRequest::default().with_creations(permissions.into_iter().map(on_all).collect()), 3);
        assert!(created.results.iter().all(|result| result.error_code == 0));
    };
    for requests in sweep.sent.chunk_by(|a, b| a.key == b.key) {
        let (key, needs) = (requests[0].key, needs(requests[0].key));
        for lacking in needs {
            // The user gets every permission except this one and those that imply it or are accepted in its place.
            let satisfies = |&(operation, kind): &(AclOperation, ResourceType)| match (lacking.0, key) {
                _ if (operation, kind) == *lacking => true,
                (Describe, _) if kind == lacking.1 => [Read, Write, Delete, Alter].contains(&operation),
                (DescribeConfigs, _) if kind == lacking.1 => operation == AlterConfigs,
                (_, ApiKey::InitProducerId) => operation == IdempotentWrite,
                (_, ApiKey::OffsetForLeaderEpoch | ApiKey::WriteTxnMarkers) => operation == ClusterAction,
                (_, ApiKey::ListGroups) => kind == Cluster,
                (Create, _) => operation == Create,
                _ => false,
            };
            let kinds = [Topic, Group, Cluster, TransactionalId].into_iter();
            let others = kinds.flat_map(|kind| kind.operations().iter().map(move |operation| (*operation, kind)));
            grant(others.filter(|permission| !satisfies(permission)).collect());
            let mut responses = requests.iter().map(|sent| (sent, sent.replay(&mut ann).unwrap()));
            // The sweep has already created these topics, so the response would not describe their settings anyway.
            let is_moot = key == ApiKey::CreateTopics && lacking.0 == DescribeConfigs;
            let is_refused = |(sent, response): &(&SentRequest, Value)| {
                is_denied(response) || is_empty_listing(response) || is_of_a_deleted_id(sent) || is_moot
            };
            let allowed =
                responses.find(|exchange| !is_refused(exchange)).map(|(sent, response)| (sent.version, response));
            assert_eq!(allowed, None, "{key:?} without {lacking:?}");
        }
        grant(needs.to_vec());
        for sent in requests {
            let response = sent.replay(&mut ann).unwrap();
            assert!(!is_denied(&response), "{key:?} v{}: {response}", sent.version);
        }
    }
}

#[test]
fn a_user_with_no_permissions_gets_the_error_codes_that_kafka_gives() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let _turn = heavy_test_lock();
    let (_secured, node, sweep) = run_sweep();
    // Only Kafka's controller listener has a login, so its clients are anonymous and have no permissions.
    let kafka = Kafka::start(&[
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:root",
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "sasl.mechanism.controller.protocol=PLAIN",
        "listener.name.controller.sasl.enabled.mechanisms=PLAIN",
        "listener.name.controller.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \
         required username=\"root\" password=\"x\" user_root=\"x\";",
    ]);
    let (mut to_kafka, mut to_siltlog, mut differences) =
        (Wire::connect(kafka.address()), wire_as("ann", &node), Vec::new());
    // Requests that name a topic by id are left out, because Kafka does not have the ids of Siltlog's topics.
    for sent in
        sweep.sent.iter().filter(|sent| !matches!((sent.key, sent.version), (ApiKey::Produce | ApiKey::Fetch, 13..)))
    {
        let [kafka_codes, siltlog_codes] =
            [&mut to_kafka, &mut to_siltlog].map(|wire| codes(&sent.replay(wire).unwrap()));
        differences.extend((kafka_codes != siltlog_codes).then_some((
            sent.key,
            sent.version,
            kafka_codes,
            siltlog_codes,
        )));
    }
    assert_eq!(differences, []);
}

#[test]
fn listings_and_patterns_have_only_what_the_user_may_describe() {
    let secured = SecuredStore::new();
    let node = secured.serve(FLAGS);
    let (mut root, mut ann) = (wire_as("root", &node), wire_as("ann", &node));
    let ids = ["open", "secret"].map(|topic| root.call(&wire::metadata(topic), 12).topics[0].topic_id);
    for (group, topic) in [("open", "open"), ("open", "secret"), ("secret", "open")] {
        assert_eq!(root.commit(group, None, topic, 0), 0);
    }
    let grants: [AclCreation; 3] = [
        acl("ann", Topic, "open", Read),
        acl("ann", Group, "open", Read),
        acl("ann", Cluster, "kafka-cluster", Create),
    ];
    root.call(&CreateAclsRequest::default().with_creations(grants.into()), 3);

    let all =
        offset_fetch_request::OffsetFetchRequestGroup::default().with_group_id(text("open").into()).with_topics(None);
    let by_id = metadata_request::MetadataRequestTopic::default().with_name(None).with_topic_id(ids[1]);
    let mut produce = wire::produce("", &[(0, batch("v"))]);
    produce.topic_data[0].topic_id = ids[1];
    let to_delete = delete_topics_request::DeleteTopicState::default().with_topic_id(ids[1]);
    let by_ids = [
        format!("{:?}", ann.call(&MetadataRequest::default().with_topics(Some(vec![by_id])), 12)),
        format!("{:?}", ann.call(&produce, 13)),
        format!("{:?}", ann.call(&DeleteTopicsRequest::default().with_topics(vec![to_delete]), 6)),
    ];
    assert!(
        by_ids.iter().all(|response| response.contains("error_code: 29") && !response.contains("secret")),
        "{by_ids:?}"
    );
    secured.run("acl add ann --cluster --allow describe-configs");
    let http = http_as("ann", &node);
    for listing in [
        format!("{:?}", ann.call(&MetadataRequest::default().with_topics(None), 12)),
        format!("{:?}", ann.call(&DescribeTopicPartitionsRequest::default(), 0)),
        format!("{:?}", ann.call(&ListGroupsRequest::default(), 5)),
        format!("{:?}", ann.call(&OffsetFetchRequest::default().with_groups(vec![all]), 9)),
        http.get("/v1/topics").body,
        http.get("/v1/usage").body,
        http.get("/v1/groups").body,
        http.get("/v1/groups?brief=true").body,
        http.get("/v1/groups/open").body,
        {
            secured.run("acl add ann --cluster --allow describe");
            http.get("/metrics").body
        },
    ] {
        assert!(listing.contains("\"open\"") && !listing.contains("secret"), "{listing}");
    }
    assert_eq!(http.get("/v1/topics/open").ok()["config"], serde_json::json!({}));
    assert_eq!(http.get("/v1/usage").ok()[0].get("retention_ms"), None);
    let denied = ann.call(&wire::produce("secret", &vec![(0, batch("v")); 5000]), wire::PRODUCE).responses.remove(0);
    let messages = denied
        .partition_responses
        .iter()
        .filter(|partition| partition.error_message.as_ref().is_some_and(|why| !why.is_empty()));
    assert_eq!(messages.count(), 1000, "the response must not be many times the size of the request");
    assert_eq!(ann.call(&wire::metadata("new"), 12).topics[0].error_code, Code::TopicAuthorizationFailed.code());
    assert!(!secured.run("topic list").contains("new"), "ann may create topics, but may not describe this one");

    let heartbeat =
        ConsumerGroupHeartbeatRequest::default().with_group_id(text("open").into()).with_member_id(text("m"));
    let join = heartbeat.clone().with_rebalance_timeout_ms(600_000).with_topic_partitions(Some(Vec::new()));
    let joined = ann.call(&join.clone().with_subscribed_topic_regex(Some(text(".*"))), 1);
    let topics = |response: ConsumerGroupHeartbeatResponse| {
        BTreeSet::from_iter(
            response
                .assignment
                .into_iter()
                .flat_map(|assignment| assignment.topic_partitions)
                .map(|topic| topic.topic_id),
        )
    };
    let heartbeat = heartbeat.with_member_epoch(joined.member_epoch);
    assert_eq!(topics(joined), [ids[0]].into());
    assert_eq!(ann.call(&join.with_subscribed_topic_names(Some(vec![name("secret")])), 1).error_code, 29);
    secured.run("acl add ann --topic secret --allow describe");
    wait_until("the pattern has the other topic too", || topics(ann.call(&heartbeat, 1)) == ids.into());
}

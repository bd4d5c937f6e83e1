//! Every version of every advertised API, sent again by strangers and by users who lack rights.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::*;
use serde_json::Value;
use siltlog_metadata::access::AclOperation;
use siltlog_metadata::access::AclOperation::*;
use siltlog_metadata::access::ResourceType::{self, Cluster, Group, Topic, TransactionalId};
use siltlog_rig::{Kafka, Node, Tool, heavy_turn, skipped_without, wait_until};

use super::{Realm, http_as, wire_as};
use crate::requests::{Sent, Tour, acl};
use crate::wire::{self, Wire, batch, name, text};

const FLAGS: &[&str] = &["--default-partitions", "3", "--group-initial-delay", "0s", "--roles", "writer,reader"];
const DENIALS: [Code; 4] = [
    Code::TopicAuthorizationFailed,
    Code::GroupAuthorizationFailed,
    Code::ClusterAuthorizationFailed,
    Code::TransactionalIdAuthorizationFailed,
];

/// What the tour's requests need, each on every resource of its kind.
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
        _ => panic!("{key:?} is advertised, so it needs rights here"),
    }
}

fn leaves<'a>(tree: &'a Value, field: &'a str) -> Vec<(&'a str, &'a Value)> {
    match tree {
        Value::Array(items) => items.iter().flat_map(|item| leaves(item, field)).collect(),
        Value::Object(fields) => fields.iter().flat_map(|(field, value)| leaves(value, field)).collect(),
        leaf => vec![(field, leaf)],
    }
}

fn codes(answer: &Value) -> BTreeSet<i16> {
    let codes = leaves(answer, "").into_iter().filter(|(field, _)| field.ends_with("error_code"));
    codes.map(|(_, code)| code.as_i64().unwrap() as i16).collect()
}

fn is_denied(answer: &Value) -> bool {
    DENIALS.iter().any(|denial| codes(answer).contains(&denial.code()))
}

/// Those of the tour's topics, groups and ids that the answer has and the request had not. Each has its API's name in it.
fn news(sent: &Sent, answer: &Value, tour: &Tour) -> Vec<String> {
    let texts = leaves(answer, "").into_iter().filter_map(|(_, leaf)| leaf.as_str());
    let words = texts.flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric()));
    let asked = String::from_utf8_lossy(&sent.frame);
    words.filter(|word| tour.names.contains(*word) && !asked.contains(word)).map(str::to_owned).collect()
}

/// An answer that only lists, and has nothing to list.
fn is_empty_listing(answer: &Value) -> bool {
    let lists = ["topics", "groups", "transaction_states", "results"];
    lists.iter().any(|list| answer[list].as_array().is_some_and(Vec::is_empty))
}

fn take_tour() -> (Realm, Node, Tour) {
    let realm = Realm::new();
    let node = realm.serve(FLAGS);
    let tour = Tour::take_on(wire_as("root", &node));
    (realm, node, tour)
}

/// It names a topic by an id that is gone, and so is nobody's.
fn is_of_a_deleted_id(sent: &Sent) -> bool {
    (sent.key, sent.version) == (ApiKey::DeleteTopics, 6)
}

#[test]
fn every_api_refuses_a_stranger_and_gives_a_user_with_no_rights_nothing() {
    let (realm, node, tour) = take_tour();
    // A reader relays requests about groups and transactions.
    let reader = realm.serve(&["--roles", "reader"]);
    let head = || serde_json::from_str::<Value>(&realm.run("inspect")).unwrap()["head"].clone();
    let before = head();
    for node in [&node, &reader] {
        let mut ann = wire_as("ann", node);
        for sent in &tour.sent {
            let title = format!("{:?} v{}", sent.key, sent.version);
            let to_stranger = sent.again(&mut Wire::connect(node.address()));
            assert_eq!(
                to_stranger.is_some(),
                [ApiKey::ApiVersions, ApiKey::SaslHandshake].contains(&sent.key),
                "{title}"
            );
            let answer = sent.again(&mut ann).expect(&title);
            let gives_nothing = is_denied(&answer) || is_empty_listing(&answer) || is_of_a_deleted_id(sent);
            assert!(gives_nothing || needs(sent.key).is_empty(), "{title}: {answer}");
            assert_eq!(news(sent, &answer, &tour), [""; 0], "{title}: {answer}");
        }
    }
    assert_eq!(head(), before, "something was committed");
    assert!(node.log().contains("it sent Produce without logging in"));
}

#[test]
fn every_api_needs_each_of_its_rights_and_no_other() {
    let (_realm, node, tour) = take_tour();
    let (mut root, mut ann) = (wire_as("root", &node), wire_as("ann", &node));
    let mut grant = |rights: Vec<(AclOperation, ResourceType)>| {
        let everything = DeleteAclsFilter::default().with_resource_name_filter(None).with_host_filter(None);
        let everything = everything.with_resource_type_filter(1).with_pattern_type_filter(1).with_operation(1);
        let everything = everything.with_permission_type(1).with_principal_filter(Some(text("User:ann")));
        root.call(&DeleteAclsRequest::default().with_filters(vec![everything]), 3);
        let on_all =
            |(operation, kind)| acl("ann", kind, if kind == Cluster { "kafka-cluster" } else { "*" }, operation);
        let created =
            root.call(&CreateAclsRequest::default().with_creations(rights.into_iter().map(on_all).collect()), 3);
        assert!(created.results.iter().all(|result| result.error_code == 0));
    };
    for all in tour.sent.chunk_by(|a, b| a.key == b.key) {
        let (key, needs) = (all[0].key, needs(all[0].key));
        for lacking in needs {
            // Every other right there is, but for those that imply this one or stand in for it.
            let stands_in = |&(operation, kind): &(AclOperation, ResourceType)| match (lacking.0, key) {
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
            grant(others.filter(|right| !stands_in(right)).collect());
            let mut answers = all.iter().map(|sent| (sent, sent.again(&mut ann).unwrap()));
            // The tour has made these topics already, so they are not described.
            let is_moot = key == ApiKey::CreateTopics && lacking.0 == DescribeConfigs;
            let is_refused = |(sent, answer): &(&Sent, Value)| {
                is_denied(answer) || is_empty_listing(answer) || is_of_a_deleted_id(sent) || is_moot
            };
            let allowed = answers.find(|one| !is_refused(one)).map(|(sent, answer)| (sent.version, answer));
            assert_eq!(allowed, None, "{key:?} without {lacking:?}");
        }
        grant(needs.to_vec());
        for sent in all {
            let answer = sent.again(&mut ann).unwrap();
            assert!(!is_denied(&answer), "{key:?} v{}: {answer}", sent.version);
        }
    }
}

#[test]
fn a_user_with_no_rights_gets_the_codes_that_kafka_gives() {
    if skipped_without(&[Tool::Java]) {
        return;
    }
    let _turn = heavy_turn();
    let (_realm, node, tour) = take_tour();
    // Only its controller has a login, so its clients are nobody.
    let kafka = Kafka::start(&[
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users=User:root",
        "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "sasl.mechanism.controller.protocol=PLAIN",
        "listener.name.controller.sasl.enabled.mechanisms=PLAIN",
        "listener.name.controller.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \
         required username=\"root\" password=\"x\" user_root=\"x\";",
    ]);
    let (mut theirs, mut ours, mut differences) = (Wire::connect(kafka.address()), wire_as("ann", &node), Vec::new());
    // Kafka does not have our topics' ids.
    for sent in
        tour.sent.iter().filter(|sent| !matches!((sent.key, sent.version), (ApiKey::Produce | ApiKey::Fetch, 13..)))
    {
        let [theirs, ours] = [&mut theirs, &mut ours].map(|wire| codes(&sent.again(wire).unwrap()));
        differences.extend((theirs != ours).then_some((sent.key, sent.version, theirs, ours)));
    }
    assert_eq!(differences, []);
}

#[test]
fn listings_and_patterns_have_only_what_the_user_may_describe() {
    let realm = Realm::new();
    let node = realm.serve(FLAGS);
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
    let doomed = delete_topics_request::DeleteTopicState::default().with_topic_id(ids[1]);
    let by_ids = [
        format!("{:?}", ann.call(&MetadataRequest::default().with_topics(Some(vec![by_id])), 12)),
        format!("{:?}", ann.call(&produce, 13)),
        format!("{:?}", ann.call(&DeleteTopicsRequest::default().with_topics(vec![doomed]), 6)),
    ];
    assert!(by_ids.iter().all(|answer| answer.contains("error_code: 29") && !answer.contains("secret")), "{by_ids:?}");
    realm.run("acl add ann --cluster --allow describe-configs");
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
            realm.run("acl add ann --cluster --allow describe");
            http.get("/metrics").body
        },
    ] {
        assert!(listing.contains("\"open\"") && !listing.contains("secret"), "{listing}");
    }
    assert_eq!(http.get("/v1/topics/open").ok()["config"], serde_json::json!({}));
    assert_eq!(http.get("/v1/usage").ok()[0].get("retention_ms"), None);
    let denied = ann.call(&wire::produce("secret", &vec![(0, batch("v")); 5000]), wire::PRODUCE).responses.remove(0);
    let messages =
        denied.partition_responses.iter().filter(|one| one.error_message.as_ref().is_some_and(|why| !why.is_empty()));
    assert_eq!(messages.count(), 1000, "the answer is not many times the request");
    assert_eq!(ann.call(&wire::metadata("new"), 12).topics[0].error_code, Code::TopicAuthorizationFailed.code());
    assert!(!realm.run("topic list").contains("new"), "it may create the topic, but not name it");

    let beat = ConsumerGroupHeartbeatRequest::default().with_group_id(text("open").into()).with_member_id(text("m"));
    let join = beat.clone().with_rebalance_timeout_ms(600_000).with_topic_partitions(Some(Vec::new()));
    let joined = ann.call(&join.clone().with_subscribed_topic_regex(Some(text(".*"))), 1);
    let topics = |answer: ConsumerGroupHeartbeatResponse| {
        BTreeSet::from_iter(answer.assignment.into_iter().flat_map(|all| all.topic_partitions).map(|one| one.topic_id))
    };
    let beat = beat.with_member_epoch(joined.member_epoch);
    assert_eq!(topics(joined), [ids[0]].into());
    assert_eq!(ann.call(&join.with_subscribed_topic_names(Some(vec![name("secret")])), 1).error_code, 29);
    realm.run("acl add ann --topic secret --allow describe");
    wait_until("the pattern has the other topic too", || topics(ann.call(&beat, 1)) == ids.into());
}

//! Metadata and DescribeTopicPartitions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, MetadataRequest, MetadataResponse,
};
use siltlog_admin::{AdminError, check_topic_name};
use siltlog_metadata::access::AclOperation::Describe;
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::{State, Topic, TopicRef};
use siltlog_segment::LEADER_EPOCH;

use super::replicas::Replicas;
use crate::kafka::brokers::{Broker, Brokers};
use crate::kafka::codes::{self, Failure};
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{by_id, by_name, text, topic_name, uuid};
use crate::kafka::rights::{Head, LazyAuthorizer, allow, authorized_operations};

/// How long topics that are already known wait for the head. A slow store must not stop clients from finding them.
const KNOWN_TOPICS_TIMEOUT: Duration = Duration::from_secs(1);
/// These are never created automatically. Tools would take an ordinary topic with one of these names for Kafka's own.
const KAFKA_INTERNAL_TOPICS: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];
/// Kafka's `max.request.partition.size.limit`.
const MAX_PAGE_PARTITIONS: i32 = 2000;
const DENIED: Code = Code::TopicAuthorizationFailed;
const NO_LEADER_EPOCH: i32 = -1;

fn may_describe(authorizer: &Authorizer, topic: &str) -> bool {
    authorizer.may(Describe, Resource::Topic(topic))
}

pub(in crate::kafka) async fn metadata(
    context: &RequestContext,
    request: MetadataRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<MetadataResponse> {
    let requested = request.topics.as_deref().unwrap_or_default();
    // Versions before 12 may have the fields to ask by topic id, but Kafka refuses a request that uses them.
    if context.version < 12 && requested.iter().any(|topic| topic.name.is_none() || !topic.topic_id.is_nil()) {
        let refusals = requested.iter().map(|topic| {
            let response = MetadataResponseTopic::default().with_error_code(Code::InvalidRequest.code());
            response.with_name(Some(topic.name.clone().unwrap_or_default())).with_topic_id(topic.topic_id)
        });
        return Ok(MetadataResponse::default().with_topics(refusals.collect()));
    }
    // The brokers are listed lazily, after the wait for the head. A list from before it could lack a new node that the
    // client already uses.
    let (manifest, brokers) = (&context.node().manifest, LazyLock::new(|| context.brokers()));
    let operations = |authorizer: &Authorizer, name: &str| {
        authorized_operations(request.include_topic_authorized_operations, authorizer, Resource::Topic(name))
    };
    let describe = |authorizer: &Authorizer, topic: &Topic| {
        describe_topic(topic, &brokers, leader_epoch(context))
            .with_topic_authorized_operations(operations(authorizer, &topic.name))
    };
    // A null list asks for all topics, and in version 0 so does an empty one.
    let topics = match request.topics.filter(|topics| context.version > 0 || !topics.is_empty()) {
        None => {
            let (head, authorizer) = (manifest.sync().await.context("cannot list the topics")?, acls.known());
            Brokers::wait_until_stable(context.server(), context.read_at).await;
            head.topics()
                .filter(|topic| may_describe(&authorizer, &topic.name))
                .map(|topic| describe(&authorizer, topic))
                .collect()
        }
        Some(topics) => {
            let mut seen = BTreeSet::new();
            let named = topics.iter().map(|topic| match &topic.name {
                Some(name) if topic.topic_id.is_nil() => by_name(name),
                _ => by_id(topic.topic_id),
            });
            let requested: Vec<TopicRef> = named.filter(|topic| seen.insert(topic.clone())).collect();
            let (state, errors) = find_or_create(context, acls, &requested, request.allow_auto_topic_creation).await;
            let authorizer = acls.known();
            Brokers::wait_until_stable(context.server(), context.read_at).await;
            let answer = |topic: &TopicRef| match (topic, state.find(topic), errors.get(topic).copied()) {
                (_, Some(found), _) if may_describe(&authorizer, &found.name) => describe(&authorizer, found),
                (_, _, Some(code @ Code::LeaderNotAvailable)) => topic_error(topic, code),
                (TopicRef::Name(name), ..) if allow(&authorizer, Describe, Resource::Topic(name)).is_err() => {
                    topic_error(topic, DENIED)
                }
                (_, Some(_), _) | (_, _, Some(Code::TopicAuthorizationFailed)) => topic_error(topic, DENIED),
                (TopicRef::Name(name), None, code) => topic_error(topic, code.unwrap_or(missing_topic_code(topic)))
                    .with_topic_authorized_operations(operations(&authorizer, name)),
                (TopicRef::Id(_), None, code) => topic_error(topic, code.unwrap_or(missing_topic_code(topic))),
            };
            requested.iter().map(answer).collect()
        }
    };
    let cluster_operations =
        authorized_operations(request.include_cluster_authorized_operations, &acls.known(), Resource::Cluster);
    let broker = |(id, node): (_, &Broker)| {
        MetadataResponseBroker::default().with_node_id(id).with_host(node.host.clone()).with_port(node.port)
    };
    Ok(MetadataResponse::default()
        .with_brokers(brokers.all().map(broker).collect())
        .with_cluster_id(Some(text(&manifest.cluster_id().to_string())))
        .with_controller_id(brokers.nearest().0)
        .with_cluster_authorized_operations(cluster_operations)
        .with_topics(topics))
}

/// Creates the missing topics, if that is allowed. Returns the state to answer from, and an error for each topic that
/// could not be looked up or created.
async fn find_or_create(
    context: &RequestContext,
    acls: LazyAuthorizer<'_>,
    requested: &[TopicRef],
    may_create: bool,
) -> (Arc<State>, BTreeMap<TopicRef, Code>) {
    let node = context.node();
    let (known, authorizer) = (node.manifest.snapshot(), acls.known());
    if requested.iter().all(|topic| known.find(topic).is_some_and(|found| may_describe(&authorizer, &found.name))) {
        if !requested.is_empty() {
            let _ = tokio::time::timeout(KNOWN_TOPICS_TIMEOUT, node.manifest.sync()).await;
        }
        return (node.manifest.snapshot(), BTreeMap::new());
    }
    let Ok(head) = node.manifest.sync().await else {
        return (known, requested.iter().map(|topic| (topic.clone(), Code::LeaderNotAvailable)).collect());
    };
    let auto_create = may_create && context.server().options.auto_create;
    let authorizer = &acls.known();
    let missing = requested.iter().filter(|topic| auto_create && head.find(topic).is_none());
    let failures = missing.map(|topic| async move {
        let TopicRef::Name(name) = topic else { return None };
        if let Err(denied) = authorizer.check(Describe, Resource::Topic(name)).and(authorizer.check_create(name)) {
            return Some((topic.clone(), codes::of_denial(&denied)));
        }
        if KAFKA_INTERNAL_TOPICS.contains(&&**name) {
            return None;
        }
        let code = match node.admin.ensure_topic(name).await.err()? {
            AdminError::Unavailable(_) | AdminError::OutcomeUnknown(_) => Code::LeaderNotAvailable,
            error => Failure::from(error).code,
        };
        Some((topic.clone(), code))
    });
    let failures = join_all(failures).await.into_iter().flatten().collect();
    (node.manifest.snapshot(), failures)
}

/// The leader epoch that this client is told, which is none for librdkafka 2.10 and later.
///
/// That client forgets a partition's leader epoch when it drops the leader. It takes the next epoch that it is given
/// for a new one, and validates its position with OffsetForLeaderEpoch. If it drops that leader too before the answer
/// comes, two of its threads can deadlock, and the consumer stops for good with no error. It validates nothing if it is
/// given no epoch, and it has no need to, because the log is never truncated.
fn leader_epoch(context: &RequestContext) -> i32 {
    if context.client.is_recent_librdkafka.load(Relaxed) { NO_LEADER_EPOCH } else { LEADER_EPOCH }
}

fn describe_topic(topic: &Topic, brokers: &Brokers, leader_epoch: i32) -> MetadataResponseTopic {
    let replicas = Replicas::new(topic, brokers);
    let partitions = brokers.leaders(topic).into_iter().zip(0..).map(|(leader, index)| {
        MetadataResponsePartition::default()
            .with_partition_index(index)
            .with_leader_id(leader)
            .with_leader_epoch(leader_epoch)
            .with_replica_nodes(replicas.led_by(leader))
            .with_isr_nodes(replicas.led_by(leader))
    });
    MetadataResponseTopic::default()
        .with_name(Some(topic_name(&topic.name)))
        .with_topic_id(uuid(topic.id))
        .with_partitions(partitions.collect())
}

fn topic_error(topic: &TopicRef, code: Code) -> MetadataResponseTopic {
    let response = MetadataResponseTopic::default().with_error_code(code.code());
    match topic {
        TopicRef::Name(name) => response.with_name(Some(topic_name(name))),
        TopicRef::Id(id) => response.with_topic_id(uuid(*id)).with_name(None),
    }
}

fn missing_topic_code(topic: &TopicRef) -> Code {
    match topic {
        TopicRef::Name(name) if check_topic_name(name).is_err() => Code::InvalidTopicException,
        _ => codes::no_such_topic(topic),
    }
}

/// Describes topics in the order of their names, one page of partitions at a time.
pub(in crate::kafka) async fn describe_topic_partitions(
    context: &RequestContext,
    request: DescribeTopicPartitionsRequest,
    head: Head,
) -> Result<DescribeTopicPartitionsResponse> {
    let state = head.state.context("cannot describe the topics")?;
    let (brokers, authorizer) = (context.brokers(), head.authorizer);
    let mut names: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let (from_name, from_index) =
        request.cursor.as_ref().map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
    let is_cursor_elsewhere = request.cursor.is_some() && !names.is_empty() && !names.contains(from_name);
    if names.is_empty() {
        names = state.topics().map(|topic| &*topic.name).filter(|name| may_describe(&authorizer, name)).collect();
    }
    let mut partitions_left = request.response_partition_limit.clamp(1, MAX_PAGE_PARTITIONS) as u32;
    let mut response = DescribeTopicPartitionsResponse::default();
    let cursor =
        |name, index: u32| Some(Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index as i32));
    let entry = |name| DescribeTopicPartitionsResponseTopic::default().with_name(Some(topic_name(name)));
    if is_cursor_elsewhere || from_index < 0 {
        return Ok(response
            .with_topics(names.iter().map(|name| entry(name).with_error_code(Code::InvalidRequest.code())).collect()));
    }
    for &name in names.range(from_name..) {
        if partitions_left == 0 {
            return Ok(response.with_next_cursor(cursor(name, 0)));
        }
        if !may_describe(&authorizer, name) {
            response.topics.push(entry(name).with_error_code(DENIED.code()));
            continue;
        }
        let entry = entry(name).with_topic_authorized_operations(authorizer.bits(Resource::Topic(name)));
        let Some(topic) = state.topic_named(name) else {
            response.topics.push(entry.with_error_code(missing_topic_code(&by_name(name)).code()));
            continue;
        };
        let first = if name == from_name { (from_index as u32).min(topic.partition_count()) } else { 0 };
        let end = topic.partition_count().min(first + partitions_left);
        partitions_left -= end - first;
        let (leaders, replicas) = (brokers.leaders(topic), Replicas::new(topic, &brokers));
        let partitions = (first..end).map(|index| {
            let leader = leaders[index as usize];
            DescribeTopicPartitionsResponsePartition::default()
                .with_partition_index(index as i32)
                .with_leader_id(leader)
                .with_leader_epoch(leader_epoch(context))
                .with_replica_nodes(replicas.led_by(leader))
                .with_isr_nodes(replicas.led_by(leader))
                .with_eligible_leader_replicas(Some(Vec::new()))
                .with_last_known_elr(Some(Vec::new()))
        });
        response.topics.push(entry.with_topic_id(uuid(topic.id)).with_partitions(partitions.collect()));
        if end < topic.partition_count() {
            return Ok(response.with_next_cursor(cursor(name, end)));
        }
    }
    Ok(response)
}

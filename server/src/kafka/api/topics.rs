//! Creating, growing, trimming and deleting topics. A request's topics are handled together, so they share commits.

use std::collections::BTreeMap;

use anyhow::Result;
use futures_util::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteRecordsRequest, DeleteRecordsResponse, DeleteTopicsRequest, DeleteTopicsResponse,
};
use siltlog_admin::{AdminError, ConfigEdit, EditOp, ExecutionMode, NewTopic, TopicChange};
use siltlog_metadata::access::AclOperation::{Alter, Delete, Describe, DescribeConfigs};
use siltlog_metadata::access::{Authorizer, Resource};
use siltlog_metadata::settings::SETTINGS;
use siltlog_metadata::{Offset, TopicRef};
use siltlog_node::Node;

use super::configs::{config_source, execution_mode};
use super::replicas::check_factor;
use crate::kafka::codes::{self, Failure};
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{by_id, by_name, partition_index, repeated, text, topic_name, uuid};
use crate::kafka::rights::check_topic;

/// In DeleteRecords, this offset stands for the partition's end.
const HIGH_WATERMARK: i64 = -1;

fn check_not_repeated(is_repeated: bool) -> Result<(), Failure> {
    if is_repeated { Err(Failure::invalid_request("the request names the topic twice")) } else { Ok(()) }
}

pub(in crate::kafka) async fn create_topics(
    context: &RequestContext,
    request: CreateTopicsRequest,
    authorizer: Authorizer,
) -> Result<CreateTopicsResponse> {
    let duplicates = repeated(request.topics.iter().map(|topic| &topic.name));

    let create = async |topic: &CreatableTopic| -> Result<_, Failure> {
        check_not_repeated(duplicates.contains(&topic.name))?;
        authorizer.check_create(&topic.name)?;
        let mut new = NewTopic { name: topic.name.to_string(), partitions: None, config: Vec::new() };
        let parsed = fill_new_topic(&mut new, topic);
        // An error in the name or the settings is reported ahead of one in the counts, so even then a dry run is made.
        let (factor, mode) =
            (parsed.clone().unwrap_or_default(), execution_mode(request.validate_only || parsed.is_err()));
        let created = context.node().admin.create_with_replication_factor(&new, factor, mode).await?;
        parsed.map(|_| created)
    };
    let created = join_all(request.topics.iter().map(create).collect::<Vec<_>>()).await;
    let results = request.topics.iter().zip(created).map(|(topic, created)| {
        let (code, message) = codes::code_and_message(&created);
        let result = CreatableTopicResult::default()
            .with_name(topic.name.clone())
            .with_error_code(code)
            .with_error_message(message);
        let Ok((id, partitions, config)) = created else { return result };
        if !authorizer.may(DescribeConfigs, Resource::Topic(&topic.name)) {
            let code = if context.version >= 5 { Code::TopicAuthorizationFailed.code() } else { 0 };
            return result.with_topic_id(uuid(id)).with_topic_config_error_code(code);
        }
        let configs = SETTINGS.iter().map(|setting| {
            CreatableTopicConfigs::default()
                .with_name(setting.name.into())
                .with_value(Some(text(config.value(setting.name))))
                .with_config_source(config_source(&config, setting))
        });
        let result = result.with_topic_id(uuid(id)).with_num_partitions(partitions as i32);
        result.with_replication_factor(config.replication_factor() as i16).with_configs(Some(configs.collect()))
    });
    Ok(CreateTopicsResponse::default().with_topics(results.collect()))
}

/// Copies the settings and the partition count from the request into `new`. Returns the replication factor, unless the
/// client leaves that to the default. Only the counts are taken from an assignment, since any node serves any
/// partition.
fn fill_new_topic(new: &mut NewTopic, topic: &CreatableTopic) -> Result<Option<u16>, Failure> {
    let mut settings = BTreeMap::new();
    for config in &topic.configs {
        let null = || Failure::new(Code::InvalidConfig, format!("{} cannot be null", config.name));
        settings.insert(config.name.to_string(), EditOp::Set(config.value.as_ref().ok_or_else(null)?.to_string()));
    }
    new.config = settings.into_iter().map(|(name, op)| ConfigEdit { name, op }).collect();
    let mut partitions = (topic.num_partitions != -1).then_some(topic.num_partitions.max(0) as u32);
    let mut factor = (topic.replication_factor != -1).then_some(topic.replication_factor.max(0) as usize);
    if let Some(first) = topic.assignments.first() {
        if partitions.is_some() || factor.is_some() {
            return Err(Failure::invalid_request(
                "with an assignment, the partition count and replication factor must be -1",
            ));
        }
        let mut indexes: Vec<i32> = topic.assignments.iter().map(|assignment| assignment.partition_index).collect();
        indexes.sort_unstable();
        if !indexes.iter().copied().eq(0..indexes.len() as i32) {
            return Err(Failure::new(
                Code::InvalidReplicaAssignment,
                "the assignment's partitions must count up from 0",
            ));
        }
        check_replicas(topic.assignments.iter().map(|assignment| &assignment.broker_ids[..]))?;
        (partitions, factor) = (Some(indexes.len() as u32), Some(first.broker_ids.len()));
    }
    let factor = factor.map(check_factor).transpose()?;
    new.partitions = partitions;
    Ok(factor)
}

/// Checks each partition's list of brokers as Kafka would, although the lists are not stored.
fn check_replicas<'a>(mut lists: impl Iterator<Item = &'a [BrokerId]>) -> Result<(), Failure> {
    let mut factor = None;
    let is_valid =
        |ids: &[_]| !ids.is_empty() && *factor.get_or_insert(ids.len()) == ids.len() && repeated(ids).is_empty();
    let why = "every partition needs the same number of replicas, at least one, each on another broker";
    lists.all(is_valid).then_some(()).ok_or_else(|| Failure::new(Code::InvalidReplicaAssignment, why))
}

pub(in crate::kafka) async fn delete_topics(
    context: &RequestContext,
    request: DeleteTopicsRequest,
    authorizer: Authorizer,
) -> Result<DeleteTopicsResponse> {
    let mut topics = request.topics;
    topics.extend(request.topic_names.into_iter().map(|name| DeleteTopicState::default().with_name(Some(name))));
    let duplicates = repeated(topics.iter().map(|topic| (&topic.name, topic.topic_id)));
    let state = context.node().manifest.snapshot();
    let delete = async |topic: &DeleteTopicState| -> Result<_, Failure> {
        check_not_repeated(duplicates.contains(&(&topic.name, topic.topic_id)))?;
        let topic = match (&topic.name, topic.topic_id.is_nil()) {
            (Some(name), true) => by_name(name),
            (None, false) => by_id(topic.topic_id),
            _ => return Err(Failure::invalid_request("give either a topic's name or its id")),
        };
        // As in Kafka, a client that may not describe a topic is not told whether it exists.
        check_topic(&authorizer, &state, Describe, &topic)?;
        check_topic(&authorizer, &state, Delete, &topic)?;
        Ok(context.node().admin.delete_topic(&topic, false).await?)
    };
    let deleted = join_all(topics.iter().map(delete).collect::<Vec<_>>()).await;
    let results = topics.iter().zip(deleted).map(|(topic, deleted)| {
        let (code, message) = codes::code_and_message(&deleted);
        let (id, name) =
            deleted.map_or((topic.topic_id, topic.name.clone()), |(id, name)| (uuid(id), Some(topic_name(&name))));
        let name = name.or((context.version < 6).then(|| topic_name("")));
        DeletableTopicResult::default()
            .with_name(name)
            .with_topic_id(id)
            .with_error_code(code)
            .with_error_message(message)
    });
    Ok(DeleteTopicsResponse::default().with_responses(results.collect()))
}

pub(in crate::kafka) async fn create_partitions(
    context: &RequestContext,
    request: CreatePartitionsRequest,
    authorizer: Authorizer,
) -> Result<CreatePartitionsResponse> {
    let duplicates = repeated(request.topics.iter().map(|topic| &topic.name));
    let (mut additions, authorizer) = (Vec::new(), &authorizer);
    for topic in &request.topics {
        let is_repeated = duplicates.contains(&topic.name);
        additions.push(async move {
            let outcome = async {
                check_not_repeated(is_repeated)?;
                authorizer.check(Alter, Resource::Topic(&topic.name))?;
                add_partitions(context, topic, request.validate_only).await
            }
            .await;
            let (code, message) = codes::code_and_message(&outcome);
            CreatePartitionsTopicResult::default()
                .with_name(topic.name.clone())
                .with_error_code(code)
                .with_error_message(message)
        });
    }
    Ok(CreatePartitionsResponse::default().with_results(join_all(additions).await))
}

/// Raises one topic's partition count. An assignment for the new partitions is checked, and then ignored.
async fn add_partitions(
    context: &RequestContext,
    topic: &CreatePartitionsTopic,
    validate_only: bool,
) -> Result<(), Failure> {
    let (node, name) = (context.node(), by_name(&topic.name));
    let change = TopicChange { partitions: Some(topic.count.max(0) as u32), ..TopicChange::default() };
    if let Some(assignments) = &topic.assignments {
        node.admin.alter_topic(&name, &change, ExecutionMode::DryRun).await?;
        let count = node.manifest.snapshot().find(&name).map(|found| found.partition_count() as usize);
        if count.is_some_and(|count| count + assignments.len() != topic.count as usize) {
            return Err(Failure::new(Code::InvalidReplicaAssignment, "each new partition needs one assignment"));
        }
        check_replicas(assignments.iter().map(|assignment| &assignment.broker_ids[..]))?;
    }
    Ok(node.admin.alter_topic(&name, &change, execution_mode(validate_only)).await.map(drop)?)
}

pub(in crate::kafka) async fn delete_records(
    context: &RequestContext,
    request: DeleteRecordsRequest,
    authorizer: Authorizer,
) -> Result<DeleteRecordsResponse> {
    // If a partition is named twice, only its last offset counts, even if that deletes less.
    let mut requested = BTreeMap::<_, BTreeMap<_, _>>::new();
    for topic in request.topics {
        let offsets = topic.partitions.iter().map(|partition| (partition.partition_index, partition.offset));
        requested.entry(topic.name).or_default().extend(offsets);
    }
    let authorizer = &authorizer;
    let trims = requested.into_iter().map(|(name, offsets)| async move {
        let trim_point = |(index, offset): (&i32, &i64)| {
            (partition_index(*index), (*offset != HIGH_WATERMARK).then_some(Offset(*offset)))
        };
        let (node, topic, trim_points) =
            (context.node(), by_name(&name), Vec::from_iter(offsets.iter().map(trim_point)));
        let start_offsets = match authorizer.check(Delete, Resource::Topic(&name)) {
            Ok(()) => trim(node, &topic, &trim_points).await,
            Err(denied) => vec![Err(denied.into()); trim_points.len()],
        };
        let results = offsets.into_keys().zip(start_offsets).map(|(index, start_offset)| {
            let result = DeleteRecordsPartitionResult::default().with_partition_index(index);
            result
                .with_error_code(codes::code_and_message(&start_offset).0)
                .with_low_watermark(start_offset.unwrap_or(Offset::NONE).0)
        });
        DeleteRecordsTopicResult::default().with_partitions(results.collect()).with_name(name)
    });
    Ok(DeleteRecordsResponse::default().with_topics(join_all(trims).await))
}

/// Removes the records before each partition's trim point, where `None` is its end. Returns each partition's new start
/// offset. A missing partition is reported ahead of a topic that cannot be trimmed.
async fn trim(node: &Node, topic: &TopicRef, trim_points: &[(u32, Option<Offset>)]) -> Vec<Result<Offset, Failure>> {
    let start_offsets = node.admin.trim_topic(&node.reader, topic, trim_points).await.unwrap_or_else(|error| {
        let state = node.manifest.snapshot();
        let is_missing = |index| state.find(topic).is_some_and(|topic| topic.partition(index).is_none());
        let error = |index| match error {
            AdminError::NotTrimmable if is_missing(index) => AdminError::NoSuchPartition,
            _ => error.clone(),
        };
        trim_points.iter().map(|(index, _)| Err(error(*index))).collect()
    });
    start_offsets.into_iter().map(|start_offset| Ok(start_offset?)).collect()
}

//! ApiVersions, DescribeCluster and DescribeLogDirs, which ask about the nodes themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, DescribeClusterRequest, DescribeClusterResponse,
    DescribeLogDirsRequest, DescribeLogDirsResponse,
};
use siltlog_metadata::access::{Denied, Resource};

use super::transactions::wake;
use crate::kafka::api_info::ApiInfo;
use crate::kafka::brokers::{Broker, is_recent_librdkafka};
use crate::kafka::codes;
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{text, topic_name};
use crate::kafka::rights::{AnyClient, LazyAuthorizer, authorized_operations};

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

fn advertised(api: &ApiInfo) -> ApiVersion {
    ApiVersion::default()
        .with_api_key(api.key as i16)
        .with_min_version(api.min_advertised_version())
        .with_max_version(*api.versions.end())
}

/// Lists the APIs. It also notes which client library is calling, since some get special treatment.
pub(in crate::kafka) async fn api_versions(
    context: &RequestContext,
    request: ApiVersionsRequest,
    _: AnyClient,
) -> Result<ApiVersionsResponse> {
    if is_recent_librdkafka(&request.client_software_name, &request.client_software_version)
        && !context.client.is_recent_librdkafka.swap(true, Relaxed)
    {
        wake::watch_new_connection(context);
    }
    if request.client_software_name.as_str() == "apache-kafka-java" {
        context.client.is_java.store(true, Relaxed);
    }
    if context.version >= 3
        && !(is_valid_software_field(&request.client_software_name)
            && is_valid_software_field(&request.client_software_version))
    {
        return Ok(ApiVersionsResponse::default().with_error_code(Code::InvalidRequest.code()));
    }
    let response =
        ApiVersionsResponse::default().with_api_keys(context.server().advertised.iter().map(advertised).collect());
    if context.version < 3 {
        return Ok(response);
    }
    // Clients use the transaction protocol of KIP-890 only if this feature is listed.
    let (name, level) = (text("transaction.version"), 2);
    let supported =
        SupportedFeatureKey::default().with_name(name.clone()).with_min_version(level).with_max_version(level);
    let finalized =
        FinalizedFeatureKey::default().with_name(name).with_min_version_level(level).with_max_version_level(level);
    Ok(response
        .with_supported_features(vec![supported])
        .with_finalized_features_epoch(1)
        .with_finalized_features(vec![finalized]))
}

/// Kafka requires a client's software name and version to be letters and digits, with dots and dashes between them.
fn is_valid_software_field(text: &str) -> bool {
    let is_separator = |c: char| c == '.' || c == '-';
    !text.is_empty()
        && text.trim_matches(is_separator) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || is_separator(c))
}

/// The response to an ApiVersions request that is too new. It tells the client which versions it may ask in.
pub(in crate::kafka) fn unsupported_api_versions(context: &RequestContext) -> ApiVersionsResponse {
    let ours = context.server().advertised.iter().find(|api| api.key == ApiKey::ApiVersions).map(advertised);
    ApiVersionsResponse::default()
        .with_error_code(Code::UnsupportedVersion.code())
        .with_api_keys(ours.into_iter().collect())
}

pub(in crate::kafka) async fn describe_cluster(
    context: &RequestContext,
    request: DescribeClusterRequest,
    acls: LazyAuthorizer<'_>,
) -> Result<DescribeClusterResponse> {
    let response = DescribeClusterResponse::default();
    if request.endpoint_type != BROKER_ENDPOINTS {
        let code = if request.endpoint_type == CONTROLLER_ENDPOINTS {
            Code::MismatchedEndpointType
        } else {
            Code::UnsupportedEndpointType
        };
        return Ok(response
            .with_error_code(code.code())
            .with_error_message(Some(text("this is a broker, and there are no controllers"))));
    }
    let (brokers, includes_operations) = (context.brokers(), request.include_cluster_authorized_operations);
    let authorizer = if includes_operations { acls.confirmed().await } else { acls.known() };
    let broker = |(id, node): (_, &Broker)| {
        DescribeClusterBroker::default().with_broker_id(id).with_host(node.host.clone()).with_port(node.port)
    };
    Ok(response
        .with_cluster_id(text(&context.node().manifest.cluster_id().to_string()))
        .with_controller_id(brokers.nearest().0)
        .with_brokers(brokers.all().map(broker).collect())
        .with_cluster_authorized_operations(authorized_operations(includes_operations, &authorizer, Resource::Cluster)))
}

/// Describes the bucket as the broker's only log directory.
pub(in crate::kafka) async fn describe_log_dirs(
    context: &RequestContext,
    request: DescribeLogDirsRequest,
    allowed: Result<(), Denied>,
) -> Result<DescribeLogDirsResponse> {
    if let Err(denied) = allowed {
        let code = codes::of_denial(&denied).code();
        // Before version 3 the response has no error code, and a denied client gets an empty list.
        return Ok(DescribeLogDirsResponse::default().with_error_code(if context.version >= 3 { code } else { 0 }));
    }
    let manifest = &context.node().manifest;
    let directory = DescribeLogDirsResult::default().with_log_dir(text(manifest.store().url()));
    let answer = |directory| Ok(DescribeLogDirsResponse::default().with_results(vec![directory]));
    let Ok(state) = manifest.sync().await else {
        return answer(directory.with_error_code(Code::KafkaStorageError.code()));
    };
    let mut requested = BTreeMap::<&str, BTreeSet<i32>>::new();
    for topic in request.topics.iter().flatten() {
        requested.entry(&topic.topic).or_default().extend(&topic.partitions);
    }
    let topics = state.topics().filter_map(|topic| {
        let is_requested = |index: i32| {
            request.topics.is_none() || requested.get(&*topic.name).is_some_and(|requested| requested.contains(&index))
        };
        let partitions =
            topic.partitions().filter(|(index, _)| is_requested(*index as i32)).map(|(index, partition)| {
                DescribeLogDirsPartition::default()
                    .with_partition_index(index as i32)
                    .with_partition_size(partition.stored_bytes() as i64)
            });
        let topic =
            DescribeLogDirsTopic::default().with_name(topic_name(&topic.name)).with_partitions(partitions.collect());
        (!topic.partitions.is_empty()).then_some(topic)
    });
    answer(directory.with_topics(topics.collect()))
}

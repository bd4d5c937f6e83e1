//! Describing and altering settings. Only a topic's settings can be altered. Those of a broker or a group come from the
//! node's flags.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, ListConfigResourcesRequest,
    ListConfigResourcesResponse, alter_configs_response, incremental_alter_configs_response,
};
use siltlog_admin::{AdminError, ConfigEdit, EditOp, ExecutionMode, TopicChange, check_config, check_topic_name};
use siltlog_groups::SESSION_TIMEOUTS;
use siltlog_metadata::access::AclOperation::{AlterConfigs, DescribeConfigs};
use siltlog_metadata::access::{Authorizer, Denied, Resource};
use siltlog_metadata::settings::{DEFAULT_REPLICATION_FACTOR, SETTINGS, Setting, SettingType};
use siltlog_metadata::transactions::{MAX_TIMEOUT_MS, TRANSACTIONAL_ID_EXPIRY_MS};
use siltlog_metadata::{PRODUCER_EXPIRY_MS, State, TopicConfig, show_address};

use super::groups::offset_commit::MAX_METADATA_BYTES;
use crate::kafka::codes::{self, Failure};
use crate::kafka::context::RequestContext;
use crate::kafka::convert::{by_name, repeated, text};
use crate::kafka::rights::Head;

// Kafka's numbers for the types of resource that have settings.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;
const RESOURCE_TYPES: [i8; 5] = [TOPIC, BROKER, LOGGER, CLIENT_METRICS, GROUP];

/// Kafka's reassignment tool ends by removing these from every broker. No node has them, so that succeeds.
const THROTTLES: [&str; 3] = [
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
    "replica.alter.log.dirs.io.max.bytes.per.second",
];

// Kafka's numbers for where a setting's value comes from.
const SOURCE_TOPIC: i8 = 1;
const SOURCE_STATIC_BROKER: i8 = 4;
const SOURCE_DEFAULT: i8 = 5;

// Kafka's numbers for the operations of IncrementalAlterConfigs.
const OPERATION_SET: i8 = 0;
const OPERATION_DELETE: i8 = 1;
const OPERATION_APPEND: i8 = 2;
const OPERATION_SUBTRACT: i8 = 3;

pub(super) fn config_source(config: &TopicConfig, setting: &Setting) -> i8 {
    if config.overrides().contains_key(setting.name) { SOURCE_TOPIC } else { SOURCE_DEFAULT }
}

pub(super) fn execution_mode(validate_only: bool) -> ExecutionMode {
    if validate_only { ExecutionMode::DryRun } else { ExecutionMode::Commit }
}

/// The resource on which a client needs a right to see or alter these settings.
fn acl_resource(kind: i8, name: &str) -> Resource<'_> {
    match kind {
        TOPIC => Resource::Topic(name),
        GROUP => Resource::Group(name),
        _ => Resource::Cluster,
    }
}

fn parse_edit(name: &str, operation: i8, value: Option<&str>) -> Result<ConfigEdit, Failure> {
    let value = || value.map(str::to_owned).ok_or_else(|| Failure::invalid_request(format!("{name} cannot be null")));
    let op = match operation {
        OPERATION_SET => EditOp::Set(value()?),
        OPERATION_DELETE => EditOp::Unset,
        OPERATION_APPEND => EditOp::Append(value()?),
        OPERATION_SUBTRACT => EditOp::Subtract(value()?),
        _ => return Err(Failure::invalid_request(format!("{operation} is not an operation on a setting"))),
    };
    Ok(ConfigEdit { name: name.to_owned(), op })
}

pub(in crate::kafka) async fn describe_configs(
    context: &RequestContext,
    request: DescribeConfigsRequest,
    head: Head,
) -> Result<DescribeConfigsResponse> {
    let unknown_type =
        request.resources.iter().map(|resource| resource.resource_type).find(|kind| !RESOURCE_TYPES.contains(kind));
    let invalid = unknown_type.map(|kind| Failure::invalid_request(format!("{kind} is not a type of resource")));
    let mut seen = BTreeSet::new();
    let resources =
        request.resources.iter().filter(|resource| seen.insert((resource.resource_type, &resource.resource_name)));
    let results = resources.map(|resource| {
        let entries = invalid.clone().map_or(Ok(()), Err).and_then(|()| {
            let state =
                head.authorize_admin(DescribeConfigs, acl_resource(resource.resource_type, &resource.resource_name))?;
            entries(context, state, resource)
        });
        let (code, message) = codes::code_and_message(&entries);
        let mut entries = entries.unwrap_or_default();
        if let Some(keys) = resource.configuration_keys.as_ref().filter(|keys| !keys.is_empty()) {
            entries.retain(|entry| keys.contains(&entry.name));
        }
        for entry in &mut entries {
            entry.synonyms.retain(|_| request.include_synonyms);
            entry.documentation.take_if(|_| !request.include_documentation);
        }
        DescribeConfigsResult::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone())
            .with_error_code(code)
            .with_error_message(message)
            .with_configs(entries)
    });
    Ok(DescribeConfigsResponse::default().with_results(results.collect()))
}

/// All the settings of one resource, with their synonyms and documentation.
fn entries(
    context: &RequestContext,
    state: &State,
    resource: &DescribeConfigsResource,
) -> Result<Vec<DescribeConfigsResourceResult>, Failure> {
    let name = resource.resource_name.as_str();
    match resource.resource_type {
        TOPIC => {
            check_topic_name(name)?;
            let config = &state.topic_named(name).ok_or(AdminError::NoSuchTopic(by_name(name)))?.config;
            let describe = |setting: &Setting| {
                let source = config_source(config, setting);
                let mut entry = entry(setting.name, config.value(setting.name), source, setting.kind);
                entry
                    .synonyms
                    .extend((source != SOURCE_DEFAULT).then(|| synonym(setting.name, setting.default, SOURCE_DEFAULT)));
                entry.with_documentation(Some(setting.meaning.into()))
            };
            Ok(SETTINGS.iter().map(describe).collect())
        }
        // The empty name asks for the defaults that have been altered for the whole cluster, and there are none.
        BROKER if name.is_empty() => Ok(Vec::new()),
        BROKER if name.parse().is_ok_and(|id| context.brokers().nearest().1.ids.contains(&id)) => {
            Ok(broker_entries(context, name))
        }
        BROKER => Err(Failure::invalid_request(format!("{name:?} is not this broker's id"))),
        GROUP | CLIENT_METRICS if name.is_empty() => Err(Failure::invalid_request("the resource's name is empty")),
        GROUP => {
            let options = context.node().groups.options();
            let all = [
                ("consumer.heartbeat.interval.ms", options.heartbeat_interval()),
                ("consumer.session.timeout.ms", options.session_timeout),
            ];
            let fixed = |(name, time): (_, Duration)| {
                entry(name, &time.as_millis().to_string(), SOURCE_STATIC_BROKER, SettingType::Int(0, 0))
            };
            Ok(all.into_iter().map(|setting| fixed(setting).with_read_only(true)).collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// The broker settings that have a counterpart here.
fn broker_entries(context: &RequestContext, id: &str) -> Vec<DescribeConfigsResourceResult> {
    let (defaults, brokers) = (context.node().admin.defaults(), context.brokers());
    let ((_, node), groups) = (brokers.nearest(), context.node().groups.options());
    let (int, long) = (SettingType::Int(0, 0), SettingType::Long(0));
    let protocol = match (context.frontend().authenticator.needs_login(), context.frontend().tls.is_some()) {
        (true, true) => "SASL_SSL",
        (true, false) => "SASL_PLAINTEXT",
        (false, true) => "SSL",
        (false, false) => "PLAINTEXT",
    };
    let node_settings = [
        (
            "advertised.listeners",
            format!("{protocol}://{}", show_address(&node.host, node.port)),
            SettingType::ListOf(&[]),
        ),
        ("auto.create.topics.enable", context.server().options.auto_create.to_string(), SettingType::Bool),
        ("broker.id", id.to_owned(), int),
        ("default.replication.factor", DEFAULT_REPLICATION_FACTOR.to_string(), int),
        ("delete.topic.enable", "true".into(), SettingType::Bool),
        ("group.consumer.session.timeout.ms", groups.session_timeout.as_millis().to_string(), int),
        ("group.initial.rebalance.delay.ms", groups.initial_rebalance_delay.as_millis().to_string(), int),
        ("group.max.session.timeout.ms", SESSION_TIMEOUTS.end().as_millis().to_string(), int),
        ("group.max.size", groups.max_members.to_string(), int),
        ("group.min.session.timeout.ms", SESSION_TIMEOUTS.start().as_millis().to_string(), int),
        (
            "log.retention.ms",
            defaults.retention.map_or("-1".into(), |retention| retention.as_millis().to_string()),
            long,
        ),
        ("node.id", id.to_owned(), int),
        ("num.partitions", defaults.partitions.to_string(), int),
        ("offset.metadata.max.bytes", MAX_METADATA_BYTES.to_string(), int),
        ("producer.id.expiration.ms", PRODUCER_EXPIRY_MS.to_string(), int),
        ("socket.request.max.bytes", context.frontend().limits.request_bytes.to_string(), int),
        ("transaction.max.timeout.ms", MAX_TIMEOUT_MS.to_string(), int),
        ("transactional.id.expiration.ms", TRANSACTIONAL_ID_EXPIRY_MS.to_string(), int),
    ];
    let topic_defaults = [
        ("compression.type", "compression.type"),
        ("log.cleanup.policy", "cleanup.policy"),
        ("log.message.timestamp.type", "message.timestamp.type"),
        ("log.retention.bytes", "retention.bytes"),
        ("message.max.bytes", "max.message.bytes"),
        ("min.insync.replicas", "min.insync.replicas"),
    ];
    let node_settings =
        node_settings.into_iter().map(|(name, value, kind)| entry(name, &value, SOURCE_STATIC_BROKER, kind));
    let topic_defaults = topic_defaults.into_iter().filter_map(|(name, topic_name)| {
        Setting::named(topic_name).map(|setting| entry(name, setting.default, SOURCE_DEFAULT, setting.kind))
    });
    node_settings.chain(topic_defaults).map(|entry| entry.with_read_only(true)).collect()
}

fn entry(name: &'static str, value: &str, source: i8, kind: SettingType) -> DescribeConfigsResourceResult {
    let config_type = match kind {
        SettingType::Bool => 1,
        SettingType::OneOf(_) => 2,
        SettingType::Int(..) => 3,
        SettingType::Long(_) => 5,
        SettingType::Ratio => 6,
        SettingType::ListOf(_) => 7,
    };
    DescribeConfigsResourceResult::default()
        .with_name(name.into())
        .with_value(Some(text(value)))
        .with_config_source(source)
        .with_config_type(config_type)
        .with_synonyms(vec![synonym(name, value, source)])
        .with_documentation(None)
}

fn synonym(name: &'static str, value: &str, source: i8) -> DescribeConfigsSynonym {
    DescribeConfigsSynonym::default().with_name(name.into()).with_value(Some(text(value))).with_source(source)
}

/// The edits to one resource. AlterConfigs and IncrementalAlterConfigs are both turned into these.
struct ResourceChange<'a> {
    kind: i8,
    name: &'a str,
    edits: Result<Vec<ConfigEdit>, Failure>,
}

/// Applies the changes together, so that they share commits, and returns an outcome for each. If `replaces` is set, the
/// settings that a change does not name go back to their defaults.
async fn alter(
    context: &RequestContext,
    authorizer: &Authorizer,
    changes: Vec<ResourceChange<'_>>,
    replaces: bool,
    mode: ExecutionMode,
) -> Vec<Result<(), Failure>> {
    let duplicates = repeated(changes.iter().map(|change| (change.kind, change.name)));
    let mut alterations = Vec::new();
    for ResourceChange { kind, name, edits } in changes {
        let is_repeated = duplicates.contains(&(kind, name));
        alterations.push(async move {
            let mut edits = edits?;
            authorizer.check(AlterConfigs, acl_resource(kind, name))?;
            let removes_throttle = |edit: &ConfigEdit| edit.op == EditOp::Unset && THROTTLES.contains(&&*edit.name);
            if kind == BROKER && !edits.is_empty() && edits.iter().all(removes_throttle) {
                return Ok(());
            }
            if kind != TOPIC {
                return Err(Failure::invalid_request(
                    "only a topic's settings can be altered; a node's are flags of `siltlog serve`",
                ));
            }
            if is_repeated || !repeated(edits.iter().map(|edit| &edit.name)).is_empty() {
                return Err(Failure::invalid_request("the request names a resource or a setting twice"));
            }
            if name.is_empty() {
                return Err(Failure::invalid_request("there are no settings for all topics"));
            }
            check_topic_name(name)?;
            edits.retain(|edit| edit.op != EditOp::Unset || Setting::named(&edit.name).is_some());
            let change = TopicChange { partitions: None, edits, replaces_config: replaces };
            let altered = context.node().admin.alter_topic(&by_name(name), &change, mode).await;
            // An invalid setting is reported ahead of a missing topic.
            if let Err(AdminError::NoSuchTopic(_)) = altered {
                check_config(&change.edits)?;
            }
            Ok(altered.map(drop)?)
        });
    }
    join_all(alterations).await
}

pub(in crate::kafka) async fn alter_configs(
    context: &RequestContext,
    request: AlterConfigsRequest,
    authorizer: Authorizer,
) -> Result<AlterConfigsResponse> {
    let changes = request.resources.iter().map(|resource| ResourceChange {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: resource
            .configs
            .iter()
            .map(|config| parse_edit(&config.name, OPERATION_SET, config.value.as_deref()))
            .collect(),
    });
    let altered = alter(context, &authorizer, changes.collect(), true, execution_mode(request.validate_only)).await;
    let responses =
        request.resources.iter().zip(altered.iter().map(codes::code_and_message)).map(|(resource, (code, message))| {
            let response = alter_configs_response::AlterConfigsResourceResponse::default()
                .with_error_code(code)
                .with_error_message(message);
            response.with_resource_type(resource.resource_type).with_resource_name(resource.resource_name.clone())
        });
    Ok(AlterConfigsResponse::default().with_responses(responses.collect()))
}

pub(in crate::kafka) async fn incremental_alter_configs(
    context: &RequestContext,
    request: IncrementalAlterConfigsRequest,
    authorizer: Authorizer,
) -> Result<IncrementalAlterConfigsResponse> {
    let changes = request.resources.iter().map(|resource| ResourceChange {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: resource
            .configs
            .iter()
            .map(|config| parse_edit(&config.name, config.config_operation, config.value.as_deref()))
            .collect(),
    });
    let altered = alter(context, &authorizer, changes.collect(), false, execution_mode(request.validate_only)).await;
    let responses =
        request.resources.iter().zip(altered.iter().map(codes::code_and_message)).map(|(resource, (code, message))| {
            incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone())
                .with_error_code(code)
                .with_error_message(message)
        });
    Ok(IncrementalAlterConfigsResponse::default().with_responses(responses.collect()))
}

pub(in crate::kafka) async fn list_config_resources(
    context: &RequestContext,
    request: ListConfigResourcesRequest,
    allowed: Result<(), Denied>,
) -> Result<ListConfigResourcesResponse> {
    let response = ListConfigResourcesResponse::default();
    if let Err(denied) = allowed {
        return Ok(response.with_error_code(codes::of_denial(&denied).code()));
    }
    let resource_types = &request.resource_types;
    if resource_types.iter().any(|kind| !RESOURCE_TYPES.contains(kind)) {
        return Ok(response.with_error_code(Code::UnsupportedVersion.code()));
    }
    let Ok(state) = context.node().manifest.sync().await else {
        return Ok(response.with_error_code(Code::KafkaStorageError.code()));
    };
    let topics = state.topics().map(|topic| (TOPIC, topic.name.to_string()));
    let brokers = context.brokers();
    let all = topics.chain(brokers.all().map(|(id, _)| (BROKER, id.0.to_string())));
    // Version 0 lists only the resources for client metrics, and there are none.
    let listed =
        all.filter(|(kind, _)| context.version > 0 && (resource_types.is_empty() || resource_types.contains(kind)));
    let resource =
        |(kind, name): (i8, String)| ConfigResource::default().with_resource_type(kind).with_resource_name(text(&name));
    Ok(response.with_config_resources(listed.map(resource).collect()))
}

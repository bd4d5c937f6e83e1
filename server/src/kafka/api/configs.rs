//! Describing and altering settings. A topic's can be altered; a broker's and a group's come from the node's flags.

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

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;
const KINDS: [i8; 5] = [TOPIC, BROKER, LOGGER, CLIENT_METRICS, GROUP];

/// Kafka's reassignment tool ends by removing these from every broker. No node has them, so that succeeds.
const THROTTLES: [&str; 3] = [
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
    "replica.alter.log.dirs.io.max.bytes.per.second",
];

const SET_ON_TOPIC: i8 = 1;
const SET_AT_START: i8 = 4;
const DEFAULT: i8 = 5;

pub(super) fn source(config: &TopicConfig, setting: &Setting) -> i8 {
    if config.overrides().contains_key(setting.name) { SET_ON_TOPIC } else { DEFAULT }
}

pub(super) fn mode(validate_only: bool) -> ExecutionMode {
    if validate_only { ExecutionMode::DryRun } else { ExecutionMode::Commit }
}

fn guarded(kind: i8, name: &str) -> Resource<'_> {
    match kind {
        TOPIC => Resource::Topic(name),
        GROUP => Resource::Group(name),
        _ => Resource::Cluster,
    }
}

fn edit(name: &str, operation: i8, value: Option<&str>) -> Result<ConfigEdit, Failure> {
    let value = || value.map(str::to_owned).ok_or_else(|| Failure::invalid_request(format!("{name} cannot be null")));
    let op = match operation {
        0 => EditOp::Set(value()?),
        1 => EditOp::Unset,
        2 => EditOp::Append(value()?),
        3 => EditOp::Subtract(value()?),
        _ => return Err(Failure::invalid_request(format!("{operation} is not an operation on a setting"))),
    };
    Ok(ConfigEdit { name: name.to_owned(), op })
}

pub(in crate::kafka) async fn describe_configs(
    context: &RequestContext,
    request: DescribeConfigsRequest,
    head: Head,
) -> Result<DescribeConfigsResponse> {
    let odd = request.resources.iter().map(|resource| resource.resource_type).find(|kind| !KINDS.contains(kind));
    let invalid = odd.map(|kind| Failure::invalid_request(format!("{kind} is not a type of resource")));
    let mut seen = BTreeSet::new();
    let resources =
        request.resources.iter().filter(|resource| seen.insert((resource.resource_type, &resource.resource_name)));
    let results = resources.map(|resource| {
        let entries = invalid.clone().map_or(Ok(()), Err).and_then(|()| {
            let on = guarded(resource.resource_type, &resource.resource_name);
            entries(context, head.authorize_admin(DescribeConfigs, on)?, resource)
        });
        let (code, message) = codes::fields(&entries);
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
                let source = source(config, setting);
                let mut entry = entry(setting.name, config.value(setting.name), source, setting.kind);
                entry.synonyms.extend((source != DEFAULT).then(|| synonym(setting.name, setting.default, DEFAULT)));
                entry.with_documentation(Some(setting.meaning.into()))
            };
            Ok(SETTINGS.iter().map(describe).collect())
        }
        // The empty name asks for the cluster's altered defaults.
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
                entry(name, &time.as_millis().to_string(), SET_AT_START, SettingType::Int(0, 0))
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
    let own = [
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
        ("log.retention.ms", defaults.retention.map_or("-1".into(), |keep| keep.as_millis().to_string()), long),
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
    let own = own.into_iter().map(|(name, value, kind)| entry(name, &value, SET_AT_START, kind));
    let topic_defaults = topic_defaults.into_iter().filter_map(|(name, topic_name)| {
        Setting::named(topic_name).map(|setting| entry(name, setting.default, DEFAULT, setting.kind))
    });
    own.chain(topic_defaults).map(|entry| entry.with_read_only(true)).collect()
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

/// Both forms of the request come down to this.
struct Change<'a> {
    kind: i8,
    name: &'a str,
    edits: Result<Vec<ConfigEdit>, Failure>,
}

async fn alter(
    context: &RequestContext,
    authorizer: &Authorizer,
    changes: Vec<Change<'_>>,
    replaces: bool,
    mode: ExecutionMode,
) -> Vec<Result<(), Failure>> {
    let twice = repeated(changes.iter().map(|change| (change.kind, change.name)));
    let mut alterations = Vec::new();
    for Change { kind, name, edits } in changes {
        let is_repeated = twice.contains(&(kind, name));
        alterations.push(async move {
            let mut edits = edits?;
            authorizer.check(AlterConfigs, guarded(kind, name))?;
            let unthrottles = |edit: &ConfigEdit| edit.op == EditOp::Unset && THROTTLES.contains(&&*edit.name);
            if kind == BROKER && !edits.is_empty() && edits.iter().all(unthrottles) {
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
    let changes = request.resources.iter().map(|resource| Change {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: resource.configs.iter().map(|config| edit(&config.name, 0, config.value.as_deref())).collect(),
    });
    let altered = alter(context, &authorizer, changes.collect(), true, mode(request.validate_only)).await;
    let responses =
        request.resources.iter().zip(altered.iter().map(codes::fields)).map(|(resource, (code, message))| {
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
    let changes = request.resources.iter().map(|resource| Change {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: resource
            .configs
            .iter()
            .map(|config| edit(&config.name, config.config_operation, config.value.as_deref()))
            .collect(),
    });
    let altered = alter(context, &authorizer, changes.collect(), false, mode(request.validate_only)).await;
    let responses =
        request.resources.iter().zip(altered.iter().map(codes::fields)).map(|(resource, (code, message))| {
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
    let kinds = &request.resource_types;
    if kinds.iter().any(|kind| !KINDS.contains(kind)) {
        return Ok(response.with_error_code(Code::UnsupportedVersion.code()));
    }
    let Ok(state) = context.node().manifest.sync().await else {
        return Ok(response.with_error_code(Code::KafkaStorageError.code()));
    };
    let topics = state.topics().map(|topic| (TOPIC, topic.name.to_string()));
    let brokers = context.brokers();
    let all = topics.chain(brokers.all().map(|(id, _)| (BROKER, id.0.to_string())));
    // Version 0 lists only client metrics.
    let listed = all.filter(|(kind, _)| context.version > 0 && (kinds.is_empty() || kinds.contains(kind)));
    let resource =
        |(kind, name): (i8, String)| ConfigResource::default().with_resource_type(kind).with_resource_name(text(&name));
    Ok(response.with_config_resources(listed.map(resource).collect()))
}

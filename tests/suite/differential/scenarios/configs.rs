//! Generates the requests that describe, list and alter settings, with values at the limits of each type.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{alter_configs_request as legacy, incremental_alter_configs_request as incremental, *};
use kafka_protocol::protocol::StrBytes;
use siltlog_metadata::settings::{SETTINGS, SettingType};

use super::super::generator::Generator;
use super::super::harness::{Harness, ScenarioResult};
use crate::wire::text;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
/// The resource types of broker loggers, client metrics and groups.
pub const OTHER_RESOURCE_TYPES: [i8; 3] = [8, 16, 32];

/// Sends one random request about settings. After a change, it compares the settings of a topic that was named.
pub fn step(harness: &mut Harness<'_>) -> ScenarioResult {
    let altered = match harness.rng.in_range(0..10) {
        0..2 => return harness.call(describe_configs).map(drop),
        2 => return harness.call(list_config_resources).map(drop),
        3..6 => {
            Vec::from_iter(harness.call(alter_configs)?.0.resources.into_iter().map(|resource| resource.resource_name))
        }
        _ => Vec::from_iter(
            harness.call(incremental_alter_configs)?.0.resources.into_iter().map(|resource| resource.resource_name),
        ),
    };
    harness.brokers.await_metadata();
    let topic = |name: &StrBytes| {
        message!(
            g,
            DescribeConfigsResource { resource_type: TOPIC, resource_name: name.clone(), configuration_keys: None }
        )
    };
    let Some(name) = altered.iter().find(|name| harness.namespace.topics.contains_key(name.as_str())) else {
        return Ok(());
    };
    harness.call(|_| message!(g, DescribeConfigsRequest { resources: vec![topic(name)] })).map(drop)
}

fn setting_name(g: &Generator<'_>) -> &'static str {
    let known = SETTINGS
        .iter()
        .map(|setting| setting.name)
        .filter(|name| !name.starts_with("siltlog.") && !name.starts_with("confluent."));
    let any = g.pick(&Vec::from_iter(known));
    g.usually(g.pick(&[any, any, any, "cleanup.policy"]), &["no.such.setting", "", "log.retention.ms"])
}

fn value(g: &Generator<'_>, name: &str) -> Option<StrBytes> {
    let number = |least: i64, most: i64| {
        let (least, most) = (i128::from(least), i128::from(most));
        let near = g.pick(&[least - 1, least, least + 1, -1, 0, 1, 5, 1 << 20, most, most + 1]);
        g.usually(near.to_string(), &[format!(" {near} "), format!("+{near}"), format!("0{near}"), format!("{near}.0")])
    };
    let value =
        match SETTINGS.iter().find(|setting| setting.name == name).map_or(SettingType::Bool, |setting| setting.kind) {
            SettingType::Bool => g.pick(&["true", "false", "TRUE", " false", "1"]).into(),
            SettingType::Int(least, most) => number(least.into(), most.into()),
            SettingType::Long(least) => number(least, i64::MAX),
            SettingType::Ratio => g.pick(&["0", "1", "0.25", ".50", "1.01", "-0.1", "1e-1"]).into(),
            SettingType::OneOf(words) => {
                g.usually(g.pick(words).into(), &[words[0].to_uppercase(), format!(" {}", words[0])])
            }
            SettingType::ListOf([]) => g.pick(&["", "*", "0:1", "0:1,1:1", "*,0:1", "0", "a:b"]).into(),
            SettingType::ListOf(words) => {
                g.usually(g.distinct(2, || g.usually(g.pick(words), &["", "other"])), &[vec![words[0]; 2]]).join(",")
            }
        };
    g.usually(Some(text(&value)), &[None, Some(text("")), Some(text("soon"))])
}

pub fn settings(g: &Generator<'_>) -> Vec<(StrBytes, Option<StrBytes>)> {
    g.distinct_or_repeated(2, || setting_name(g)).into_iter().map(|name| (text(name), value(g, name))).collect()
}

fn resource(g: &Generator<'_>) -> (i8, StrBytes) {
    match g.in_range(0..16) {
        0 => (g.pick(&[0, 3, 99]), g.prefixed("a")),
        1 => (BROKER, text(g.pick(&["0", "first"]))),
        _ => (TOPIC, g.topic().0),
    }
}

fn describe_configs(g: &Generator<'_>) -> DescribeConfigsRequest {
    let any = || match g.in_range(0..8) {
        0 => (BROKER, text(&g.pick(&[g.broker().to_string(), String::new()]))),
        1 => (g.pick(&OTHER_RESOURCE_TYPES[1..]), g.prefixed("a")),
        _ => resource(g),
    };
    let keys = g.pick(&[None, Some(Vec::new()), Some(g.distinct_or_repeated(3, || text(setting_name(g))))]);
    let resources = g.distinct_or_repeated(2, any).into_iter().map(|(kind, name)| {
        message!(
            g,
            DescribeConfigsResource { resource_type: kind, resource_name: name, configuration_keys: keys.clone() }
        )
    });
    message!(g, DescribeConfigsRequest {
        resources: resources.collect(),
        include_synonyms: g.coin_flip(),
        include_documentation[3..]: g.coin_flip(),
    })
}

fn list_config_resources(g: &Generator<'_>) -> ListConfigResourcesRequest {
    let kinds = g
        .distinct_or_repeated(3, || g.usually(g.pick(&[TOPIC, TOPIC, BROKER, g.pick(&OTHER_RESOURCE_TYPES)]), &[0, 3]));
    message!(g, ListConfigResourcesRequest { resource_types[1..]: g.usually(kinds, &[Vec::new()]) })
}

/// No resource is named twice, because Kafka would then never respond.
fn alter_configs(g: &Generator<'_>) -> AlterConfigsRequest {
    let resources = g.distinct(2, || resource(g)).into_iter().map(|(kind, name)| {
        let all = settings(g)
            .into_iter()
            .map(|(name, value)| message!(g, legacy::AlterableConfig { name: name, value: value }));
        let configs = g.usually(all.collect(), &[Vec::new()]);
        message!(g, legacy::AlterConfigsResource { resource_type: kind, resource_name: name, configs: configs })
    });
    message!(g, AlterConfigsRequest { resources: resources.collect(), validate_only: g.one_in(5) })
}

fn incremental_alter_configs(g: &Generator<'_>) -> IncrementalAlterConfigsRequest {
    let resources = g.distinct(2, || resource(g)).into_iter().map(|(kind, name)| {
        let is_topic = g.namespace.topics.contains_key(name.as_str());
        let changes = settings(g).into_iter().map(|(name, value)| {
            let is_list = name.ends_with("policy") || name.ends_with("throttled.replicas");
            let operation = if is_list { g.in_range(0..4) } else { g.usually(g.pick(&[0, 0, 0, 1]), &[2, 3, 4]) };
            let operation = if is_topic { operation } else { operation % 2 };
            message!(g, incremental::AlterableConfig { name: name, config_operation: operation, value: value })
        });
        message!(
            g,
            incremental::AlterConfigsResource { resource_type: kind, resource_name: name, configs: changes.collect() }
        )
    });
    message!(g, IncrementalAlterConfigsRequest { resources: resources.collect(), validate_only: g.one_in(5) })
}

//! Settings are described, listed and altered, with values at the edges of what each kind takes.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{alter_configs_request as whole, incremental_alter_configs_request as partial, *};
use kafka_protocol::protocol::StrBytes;
use siltlog_metadata::settings::{SETTINGS, SettingType};

use super::super::draw::Draw;
use super::super::stage::{Played, Stage};
use crate::wire::text;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
/// Broker loggers, client metrics and groups.
pub const OTHER_KINDS: [i8; 3] = [8, 16, 32];

pub fn step(stage: &mut Stage<'_>) -> Played {
    let altered = match stage.dice.within(0..10) {
        0..2 => return stage.ask(describe_configs).map(drop),
        2 => return stage.ask(list_config_resources).map(drop),
        3..6 => Vec::from_iter(stage.ask(alter_configs)?.0.resources.into_iter().map(|one| one.resource_name)),
        _ => Vec::from_iter(stage.ask(incremental_alter_configs)?.0.resources.into_iter().map(|one| one.resource_name)),
    };
    stage.pair.await_metadata();
    let topic = |name: &StrBytes| {
        new!(d, DescribeConfigsResource { resource_type: TOPIC, resource_name: name.clone(), configuration_keys: None })
    };
    let Some(name) = altered.iter().find(|name| stage.world.topics.contains_key(name.as_str())) else { return Ok(()) };
    stage.ask(|_| new!(d, DescribeConfigsRequest { resources: vec![topic(name)] })).map(drop)
}

fn setting_name(d: &Draw<'_>) -> &'static str {
    let known = SETTINGS.iter().map(|setting| setting.name).filter(|name| !name.starts_with("siltlog."));
    let any = d.pick(&Vec::from_iter(known));
    d.mostly(d.pick(&[any, any, any, "cleanup.policy"]), &["no.such.setting", "", "log.retention.ms"])
}

fn value(d: &Draw<'_>, name: &str) -> Option<StrBytes> {
    let number = |least: i64, most: i64| {
        let (least, most) = (i128::from(least), i128::from(most));
        let near = d.pick(&[least - 1, least, least + 1, -1, 0, 1, 5, 1 << 20, most, most + 1]);
        d.mostly(near.to_string(), &[format!(" {near} "), format!("+{near}"), format!("0{near}"), format!("{near}.0")])
    };
    let value =
        match SETTINGS.iter().find(|setting| setting.name == name).map_or(SettingType::Bool, |setting| setting.kind) {
            SettingType::Bool => d.pick(&["true", "false", "TRUE", " false", "1"]).into(),
            SettingType::Int(least, most) => number(least.into(), most.into()),
            SettingType::Long(least) => number(least, i64::MAX),
            SettingType::Ratio => d.pick(&["0", "1", "0.25", ".50", "1.01", "-0.1", "1e-1"]).into(),
            SettingType::OneOf(words) => {
                d.mostly(d.pick(words).into(), &[words[0].to_uppercase(), format!(" {}", words[0])])
            }
            SettingType::ListOf([]) => d.pick(&["", "*", "0:1", "0:1,1:1", "*,0:1", "0", "a:b"]).into(),
            SettingType::ListOf(words) => {
                d.mostly(d.distinct(2, || d.mostly(d.pick(words), &["", "other"])), &[vec![words[0]; 2]]).join(",")
            }
        };
    d.mostly(Some(text(&value)), &[None, Some(text("")), Some(text("soon"))])
}

pub fn settings(d: &Draw<'_>) -> Vec<(StrBytes, Option<StrBytes>)> {
    d.some(2, || setting_name(d)).into_iter().map(|name| (text(name), value(d, name))).collect()
}

fn resource(d: &Draw<'_>) -> (i8, StrBytes) {
    match d.within(0..16) {
        0 => (d.pick(&[0, 3, 99]), d.own("a")),
        1 => (BROKER, text(d.pick(&["0", "first"]))),
        _ => (TOPIC, d.topic().0),
    }
}

fn describe_configs(d: &Draw<'_>) -> DescribeConfigsRequest {
    let any = || match d.within(0..8) {
        0 => (BROKER, text(&d.pick(&[d.broker().to_string(), String::new()]))),
        1 => (d.pick(&OTHER_KINDS[1..]), d.own("a")),
        _ => resource(d),
    };
    let keys = d.pick(&[None, Some(Vec::new()), Some(d.some(3, || text(setting_name(d))))]);
    let resources = d.some(2, any).into_iter().map(|(kind, name)| {
        new!(d, DescribeConfigsResource { resource_type: kind, resource_name: name, configuration_keys: keys.clone() })
    });
    new!(d, DescribeConfigsRequest {
        resources: resources.collect(),
        include_synonyms: d.flip(),
        include_documentation[3..]: d.flip(),
    })
}

fn list_config_resources(d: &Draw<'_>) -> ListConfigResourcesRequest {
    let kinds = d.some(3, || d.mostly(d.pick(&[TOPIC, TOPIC, BROKER, d.pick(&OTHER_KINDS)]), &[0, 3]));
    new!(d, ListConfigResourcesRequest { resource_types[1..]: d.mostly(kinds, &[Vec::new()]) })
}

/// No resource comes twice, since Kafka then never answers.
fn alter_configs(d: &Draw<'_>) -> AlterConfigsRequest {
    let resources = d.distinct(2, || resource(d)).into_iter().map(|(kind, name)| {
        let all =
            settings(d).into_iter().map(|(name, value)| new!(d, whole::AlterableConfig { name: name, value: value }));
        let configs = d.mostly(all.collect(), &[Vec::new()]);
        new!(d, whole::AlterConfigsResource { resource_type: kind, resource_name: name, configs: configs })
    });
    new!(d, AlterConfigsRequest { resources: resources.collect(), validate_only: d.one_in(5) })
}

fn incremental_alter_configs(d: &Draw<'_>) -> IncrementalAlterConfigsRequest {
    let resources = d.distinct(2, || resource(d)).into_iter().map(|(kind, name)| {
        let is_topic = d.world.topics.contains_key(name.as_str());
        let changes = settings(d).into_iter().map(|(name, value)| {
            let is_list = name.ends_with("policy") || name.ends_with("throttled.replicas");
            let operation = if is_list { d.within(0..4) } else { d.mostly(d.pick(&[0, 0, 0, 1]), &[2, 3, 4]) };
            let operation = if is_topic { operation } else { operation % 2 };
            new!(d, partial::AlterableConfig { name: name, config_operation: operation, value: value })
        });
        new!(d, partial::AlterConfigsResource { resource_type: kind, resource_name: name, configs: changes.collect() })
    });
    new!(d, IncrementalAlterConfigsRequest { resources: resources.collect(), validate_only: d.one_in(5) })
}

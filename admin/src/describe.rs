//! A topic's settings and partitions, as `siltlog topic describe` and the HTTP API show them. The field names are part
//! of the product's interface.

use std::collections::BTreeMap;

use serde::Serialize;
use siltlog_metadata::access::{AclOperation, Authorizer, Resource};
use siltlog_metadata::settings::{REPLICATION_FACTOR_KEY, SETTINGS, Setting};
use siltlog_metadata::{Offset, State, Topic, TopicId};
use utoipa::ToSchema;

use crate::{ErasureReport, TopicMirrorReport};

/// A topic's settings and partitions.
#[derive(Debug, Clone, Serialize, ToSchema)]
pub struct TopicReport {
    pub name: String,
    #[schema(value_type = String)]
    pub id: TopicId,
    /// The settings that were set explicitly, and always those that decide how long records are kept.
    pub config: BTreeMap<String, String>,
    /// The settings that have no effect on this topic, each with the policy that `cleanup.policy` would need for it.
    pub not_in_force: BTreeMap<&'static str, &'static str>,
    pub stored_bytes: u64,
    pub partitions: Vec<PartitionReport>,
    /// The names of the Iceberg tables that follow the topic.
    pub tables: Vec<String>,
    /// The topic's erasures, and where their bytes remain. It is absent if there have been none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub erasures: Option<ErasureReport>,
    /// Where the topic is copied from, or was until it was promoted. It is absent if the topic was never mirrored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<TopicMirrorReport>,
    /// When the topic was deleted, in milliseconds since 1970. It is absent for a live topic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<i64>,
}

/// One partition's offsets and size.
#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
pub struct PartitionReport {
    pub partition: u32,
    #[schema(value_type = i64)]
    pub start_offset: Offset,
    /// The first offset of the oldest open transaction, or the end offset if none is open.
    #[schema(value_type = i64)]
    pub stable_offset: Offset,
    #[schema(value_type = i64)]
    pub end_offset: Offset,
    /// The number of committed records. It is less than the number of offsets where there are gaps or transactions.
    pub records: u64,
    pub stored_bytes: u64,
}

const ALWAYS_SHOWN: [&str; 3] = ["cleanup.policy", "retention.bytes", "retention.ms"];

impl TopicReport {
    /// Describes the topic, leaving out its settings unless `authorizer` allows describing them.
    pub fn visible_to(state: &State, topic: &Topic, authorizer: &Authorizer) -> Self {
        let mut report = Self::new(state, topic);
        if !authorizer.may(AclOperation::DescribeConfigs, Resource::Topic(&topic.name)) {
            report.config.clear();
            report.not_in_force.clear();
            report.mirror.iter_mut().for_each(TopicMirrorReport::hide_details);
        }
        if !authorizer.may(AclOperation::Describe, Resource::Cluster) {
            report.erasures.iter_mut().for_each(ErasureReport::hide_backup_urls);
        }
        report
    }

    pub fn new(state: &State, topic: &Topic) -> Self {
        let shown = SETTINGS.iter().filter(|setting| ALWAYS_SHOWN.contains(&setting.name));
        let mut config: BTreeMap<_, _> =
            shown.map(|setting| (setting.name.to_owned(), setting.default.to_owned())).collect();
        config.extend(topic.config.overrides().clone());
        config.remove(REPLICATION_FACTOR_KEY);
        let missing_policy = |setting: &Setting| Some((setting.name, topic.config.missing_policy(setting.name)?));
        let partitions = topic.partitions().map(|(index, partition)| PartitionReport {
            partition: index,
            start_offset: partition.start_offset(),
            stable_offset: partition.stable_offset(),
            end_offset: partition.end_offset(),
            records: partition.record_count(),
            stored_bytes: partition.stored_bytes(),
        });
        let mut tables = Vec::from_iter(state.tables_of(topic.id).map(|table| table.definition.name.clone()));
        tables.sort();
        Self {
            name: topic.name.to_string(),
            id: topic.id,
            config,
            not_in_force: SETTINGS.iter().filter_map(missing_policy).collect(),
            stored_bytes: topic.stored_bytes(),
            partitions: partitions.collect(),
            tables,
            erasures: ErasureReport::new(state, topic.id),
            mirror: TopicMirrorReport::new(state, topic),
            deleted_at: topic.deleted_at_ms,
        }
    }

    pub fn record_count(&self) -> u64 {
        self.partitions.iter().map(|partition| partition.records).sum()
    }
}

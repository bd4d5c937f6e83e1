//! Applies edits to a topic's settings, and checks the result.

use std::collections::BTreeMap;

use siltlog_metadata::TopicConfig;
use siltlog_metadata::settings::{Setting, SettingType, list_items};

use crate::AdminError;

/// One change to a topic's settings.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigEdit {
    pub name: String,
    pub op: EditOp,
}

/// What a [`ConfigEdit`] does to its setting. These are the operations of Kafka's IncrementalAlterConfigs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EditOp {
    Set(String),
    /// Returns the setting to its default.
    Unset,
    /// Adds comma-separated items to a setting that is a list.
    Append(String),
    /// Removes comma-separated items from a setting that is a list.
    Subtract(String),
}

/// Checks the settings of a new topic.
pub fn check_config(edits: &[ConfigEdit]) -> Result<(), AdminError> {
    edit(BTreeMap::new(), edits).map(drop)
}

/// Returns `config` with `edits` applied, each value checked and normalised.
pub(crate) fn edit(
    mut config: BTreeMap<String, String>,
    edits: &[ConfigEdit],
) -> Result<BTreeMap<String, String>, AdminError> {
    let invalid = |message| AdminError::InvalidConfig(message);
    for ConfigEdit { name, op } in edits {
        let setting = Setting::named(name).ok_or_else(|| invalid(format!("Unknown topic config name: {name}")))?;
        let current = config.get(name).map_or(setting.default, String::as_str);
        let value = match op {
            EditOp::Set(value) => value.clone(),
            EditOp::Unset => {
                config.remove(name);
                continue;
            }
            _ if !matches!(setting.kind, SettingType::ListOf(_)) => {
                return Err(invalid(format!("{name} is not a list")));
            }
            EditOp::Append(items) => Vec::from_iter(list_items(current).chain([items.trim_end_matches(',')])).join(","),
            EditOp::Subtract(items) => list_items(current)
                .filter(|item| !list_items(items).any(|removed| removed == *item))
                .collect::<Vec<_>>()
                .join(","),
        };
        let shown: String = value.chars().take(100).collect();
        let value = setting
            .normalise(&value)
            .map_err(|requirement| invalid(format!("Invalid value {shown:?} for {name}: it must be {requirement}")))?;
        config.insert(name.clone(), value);
    }
    let parsed = TopicConfig::new(config.clone());
    if parsed.number("min.compaction.lag.ms") > parsed.number("max.compaction.lag.ms") {
        return Err(invalid("min.compaction.lag.ms must not be more than max.compaction.lag.ms".into()));
    }
    Ok(config)
}

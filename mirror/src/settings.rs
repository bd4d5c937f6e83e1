//! Decides which of the source's settings a copy gets. It does no I/O.

use std::collections::BTreeMap;

use siltlog_metadata::mirrors::RETENTION_SETTINGS;
use siltlog_metadata::settings::Setting;

use crate::MirrorError;
use crate::problem::Problem;

/// A topic's settings at the source, as far as Siltlog has them.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct SourceSettings {
    /// The values that differ from Siltlog's defaults.
    pub kept: BTreeMap<String, String>,
    /// The settings that Siltlog does not have or does not accept, each as `KEY=VALUE`.
    pub unkept: Vec<String>,
}

/// These describe the source's brokers and files, so nothing is lost with them.
const BROKERS_OWN: [&str; 5] = [
    "follower.replication.throttled.replicas",
    "internal.segment.bytes",
    "leader.replication.throttled.replicas",
    "message.downconversion.enable",
    "message.format.version",
];
/// The state holds the list for each topic, so it is bounded.
const MAX_UNKEPT: usize = 50;
const MAX_UNKEPT_CHARS: usize = 100;

impl SourceSettings {
    /// `given` holds the settings that the user has chosen for the copy.
    pub fn new(source: BTreeMap<String, String>, given: &BTreeMap<String, String>) -> Result<Self, Problem> {
        let mut settings = Self::default();
        for (name, value) in source.into_iter().filter(|(name, _)| !BROKERS_OWN.contains(&name.as_str())) {
            let known =
                Setting::named(&name).and_then(|setting| Some((setting.default, setting.normalise(&value).ok()?)));
            let shown = || format!("{name}={}", value.escape_debug()).chars().take(MAX_UNKEPT_CHARS).collect();
            match known {
                Some((default, value)) if value == default => {}
                Some((_, value)) => _ = settings.kept.insert(name, value),
                // With the default in its place, the copy could drop records that the source keeps.
                None if RETENTION_SETTINGS.contains(&name.as_str()) && !given.contains_key(&name) => {
                    return Err(Problem::Retention(shown()));
                }
                None => settings.unkept.push(shown()),
            }
        }
        settings.unkept.truncate(MAX_UNKEPT);
        Ok(settings)
    }
}

/// Checks the settings that the user has given, and returns them as they are stored.
pub(crate) fn check_given(given: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>, MirrorError> {
    let check = |(name, value): (&String, &String)| {
        let setting = Setting::named(name).ok_or_else(|| format!("there is no topic setting {name:?}"))?;
        let value = setting.normalise(value).map_err(|valid| format!("{name} must be {valid}, not {value:?}"))?;
        Ok((name.clone(), value))
    };
    given.iter().map(check).collect::<Result<_, String>>().map_err(MirrorError::InvalidConfig)
}

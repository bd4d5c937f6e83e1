//! The settings of a table that can change while it exists, with their defaults.

use std::time::Duration;

use siltlog_export::Pins;
use siltlog_metadata::tables::TableSettings;

use super::TableAdminError;

/// Changes to a table's settings. What is `None` stays as it is.
#[derive(Debug, Clone, Default)]
pub struct SettingsChange {
    /// The JSON text of a `--schema` file. An object with no fields removes all pins.
    pub schema: Option<String>,
    pub every: Option<Duration>,
    /// `Some(None)` keeps rows for ever.
    pub retention: Option<Option<Duration>>,
    pub keep_snapshots: Option<Duration>,
}

const DEFAULT_EVERY_MS: i64 = 60_000;
const DEFAULT_SNAPSHOT_RETENTION_MS: i64 = 86_400_000;

impl SettingsChange {
    /// The settings of a new table.
    pub(super) fn apply_to_defaults(&self) -> Result<TableSettings, TableAdminError> {
        self.apply_to(&TableSettings {
            pins: String::new(),
            every_ms: DEFAULT_EVERY_MS,
            retention_ms: None,
            snapshot_retention_ms: DEFAULT_SNAPSHOT_RETENTION_MS,
        })
    }

    pub(super) fn apply_to(&self, settings: &TableSettings) -> Result<TableSettings, TableAdminError> {
        let mut settings = settings.clone();
        if let Some(schema) = &self.schema {
            settings.pins = stored_pins(schema)?;
        }
        settings.every_ms = self.every.map_or(settings.every_ms, millis);
        settings.retention_ms = self.retention.map_or(settings.retention_ms, |retention| retention.map(millis));
        settings.snapshot_retention_ms = self.keep_snapshots.map_or(settings.snapshot_retention_ms, millis);
        settings.check().map_err(|why| TableAdminError::Invalid(why.to_owned()))?;
        Ok(settings)
    }
}

/// Checks a schema, and returns it without its white space, since it is kept in every node's memory.
fn stored_pins(schema: &str) -> Result<String, TableAdminError> {
    let pins: Pins =
        schema.parse().map_err(|error| TableAdminError::Invalid(format!("cannot use the schema: {error}")))?;
    Ok(if pins == Pins::default() { String::new() } else { pins.to_string() })
}

fn millis(span: Duration) -> i64 {
    span.as_millis().try_into().unwrap_or(i64::MAX)
}

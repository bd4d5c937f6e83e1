//! The rules for a table's name, location and settings.

use super::{TableDefinition, TableSettings};
use crate::check_name;

/// The folder of a store that holds the tables which have no location of their own.
pub const TABLES_FOLDER: &str = "tables";
pub const MAX_PINS_BYTES: usize = 64 << 10;
/// The limit on a table's location, and on the URLs of its store and its registry.
pub const MAX_URL_BYTES: usize = 4096;
pub const MIN_EVERY_MS: i64 = 1000;
/// About a thousand years. With this limit, adding a setting to a time cannot overflow.
const MAX_DURATION_MS: i64 = 1000 * 366 * 24 * 60 * 60 * 1000;

impl TableDefinition {
    /// Says what is wrong with the definition, whatever the state.
    pub fn check(&self) -> Result<(), &'static str> {
        check_name(&self.name)?;
        self.settings.check()?;
        let mut urls = [&self.store_url].into_iter().chain(&self.location).chain(&self.registry);
        Err(if urls.any(|url| !(1..=MAX_URL_BYTES).contains(&url.len())) {
            "a URL must be from 1 to 4,096 bytes long"
        } else if self.registry.as_deref().is_some_and(has_credentials) {
            "the registry's URL must not hold credentials, because anyone who reads the store would see them"
        } else if self.location.as_ref().unwrap_or(&self.name).ends_with(".metadata.json") {
            "engines would take a table whose path ends in .metadata.json for a file"
        } else if self.is_ordered_by_time && !self.is_upsert {
            "only an upsert table can be ordered by time"
        } else {
            return Ok(());
        })
    }

    /// Whether `other` lies at this table's location, inside it or around it. One table's sweep would then delete the
    /// other's files.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        // A table without a location moves with its store, which is now where this definition says.
        let [ours, theirs] = [self, other].map(|table| table.comparable_folder(&self.store_url));
        ours.starts_with(&theirs) || theirs.starts_with(&ours)
    }

    /// The table's location with one final slash. It is in lower case, since some file systems ignore case.
    fn comparable_folder(&self, store_url: &str) -> String {
        let inside = || format!("{}/{TABLES_FOLDER}/{}", store_url.trim_end_matches('/'), self.name);
        let url = self.location.clone().unwrap_or_else(inside).to_ascii_lowercase();
        format!("{}/", url.strip_prefix("file://").unwrap_or(&url).trim_end_matches('/'))
    }
}

impl TableSettings {
    /// Says what is wrong with the settings. The pins are only measured here, not parsed.
    pub fn check(&self) -> Result<(), &'static str> {
        let mut durations = [self.every_ms, self.snapshot_retention_ms].into_iter().chain(self.retention_ms);
        Err(if self.pins.len() > MAX_PINS_BYTES {
            "a table's schema must be at most 64 KiB"
        } else if self.every_ms < MIN_EVERY_MS {
            "the time between a table's commits must be at least 1s"
        } else if self.retention_ms.is_some_and(|retention_ms| retention_ms <= 0) {
            "a table's retention must be more than 0"
        } else if durations.any(|duration_ms| !(0..=MAX_DURATION_MS).contains(&duration_ms)) {
            "a table's durations must be from 0 to 1,000 years"
        } else {
            return Ok(());
        })
    }
}

fn has_credentials(url: &str) -> bool {
    let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    after_scheme.split('/').next().is_some_and(|authority| authority.contains('@'))
}

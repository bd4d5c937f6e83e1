//! Where a table's files lie, and the places where they must not.

use siltlog_export::LEDGER_FOLDER;
use siltlog_metadata::tables::{TABLES_FOLDER, TableDefinition};
use siltlog_store::{Access, Location, OpenOptions, Store};

use super::TableAdminError;
use crate::Admin;

/// Every Iceberg table that can be read by its path has this file.
const VERSION_HINT: &str = "metadata/version-hint.text";

/// The URL of a table of the store at `store_url`.
pub(super) fn table_url(store_url: &str, definition: &TableDefinition) -> String {
    let in_store = || format!("{}/{TABLES_FOLDER}/{}", store_url.trim_end_matches('/'), definition.name);
    definition.location.clone().unwrap_or_else(in_store)
}

impl Admin {
    /// Returns `to` in the form that is stored, unless a table there would overlap the store, or lie inside an export
    /// or a table. Each of those deletes or reads files under its own folder that it takes for its own.
    pub(super) async fn check_destination(&self, to: &Location) -> Result<String, TableAdminError> {
        let real = to.resolved();
        let refuse = |why: String| Err(TableAdminError::Conflict(format!("{why}; choose another location")));
        if matches!(&real, Location::Directory(path) if path.to_str().is_none()) {
            return Err(TableAdminError::Invalid(format!("a table's path must be valid UTF-8, and {to} is not")));
        }
        if let Ok(store) = siltlog_tables::store_url(self.manifest.store()).parse::<Location>() {
            if store.contains(&real) {
                return refuse(format!(
                    "{to} lies inside the store, where tables have a place of their own by default"
                ));
            }
            if real.contains(&store) {
                return refuse(format!("the store lies inside {to}"));
            }
        }
        for outer in std::iter::successors(real.parent(), Location::parent) {
            if let Some(what) = self.occupant_of(&outer).await {
                return refuse(format!("{to} lies inside the {what} at {outer}"));
            }
        }
        Ok(real.to_string())
    }

    /// Says whether `location` is the root of an export or of a table. A place that cannot be read counts as neither,
    /// since the credentials may reach no higher than the new table.
    async fn occupant_of(&self, location: &Location) -> Option<&'static str> {
        let options = OpenOptions { access: Access::Read, instance_credentials: self.instance_credentials };
        let store = Store::open(location, options, self.manifest.host().clone()).await.ok()?;
        if store.list(LEDGER_FOLDER, "").await.is_ok_and(|ledgers| !ledgers.is_empty()) {
            return Some("export");
        }
        store.exists(VERSION_HINT).await.ok()?.then_some("table")
    }
}

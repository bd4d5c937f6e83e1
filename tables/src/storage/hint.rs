//! Keeps `version-hint.text`, by which engines that have no catalog find the newest version. They trust it without
//! looking further, and fail if it ends in a newline. Siltlog itself never relies on it.

use super::names::HINT_PATH;
use super::{StoredMetadata, TableStore, TableVersion};
use crate::TableError;

impl TableStore {
    /// Makes the hint name the newest version. A process may have died before it wrote the hint, or an old write may
    /// have landed late. If the hint names `current`, this costs one GET.
    pub async fn repair_hint(&self, current: &TableVersion) -> Result<(), TableError> {
        let found = self.store.get(&self.key(HINT_PATH)).await?;
        let is_named = |stored| found.as_deref() == hint_for(stored).as_ref().map(String::as_bytes);
        if is_named(&current.stored) {
            return Ok(());
        }
        match self.newest(current.stored.version).await? {
            Some(newest) if !is_named(&newest) => self.move_hint(&newest).await,
            _ => Ok(()),
        }
    }

    /// Writes the hint for `stored`, and again for any newer version, whose own hint it may have overwritten.
    pub(super) async fn move_hint(&self, stored: &StoredMetadata) -> Result<(), TableError> {
        let mut newer = None;
        loop {
            let stored = newer.as_ref().unwrap_or(stored);
            match hint_for(stored) {
                Some(hint) => self.put(HINT_PATH, hint.into()).await?,
                None => self.store.delete(&[self.key(HINT_PATH)]).await?,
            }
            if !self.is_superseded(stored).await? {
                return Ok(());
            }
            match self.newest(stored.version).await? {
                Some(newest) => newer = Some(newest),
                None => return Ok(()),
            }
        }
    }
}

/// A deleted table has no hint, so that a query of it fails instead of finding no rows.
fn hint_for(stored: &StoredMetadata) -> Option<String> {
    (!stored.is_dropped()).then(|| stored.version.to_string())
}

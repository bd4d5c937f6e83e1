//! Deletes from a backup what no catalog can refer to again.
//!
//! A catalog refers only to what the one before it refers to, and to objects of its own generation. So an object that a
//! committed catalog does not refer to, and whose generation is not later than that catalog's, is dead for good.

use std::collections::BTreeSet;
use std::sync::Arc;

use siltlog_manifest::chain::keys::{COMMITS, MANIFEST, PAGES, SEGMENTS, parse_volume_folder};

use crate::catalog::KEPT_CATALOGS;
use crate::copy::abandon_uploads;
use crate::keys::{self, CATALOGS, OBJECTS, POINTS};
use crate::{Backup, BackupError, Catalog};

impl Backup {
    /// Deletes what is dead now that `catalog` has been committed, and returns the bytes freed. It leaves alone every
    /// key that a backup would not have written.
    pub async fn sweep(&self, catalog: &Catalog) -> Result<u64, BackupError> {
        let (mut live, mut generations) = (BTreeSet::new(), 0..=catalog.number);
        for point in &catalog.points {
            live.extend(point.keys());
            match self.read_copies(point).await {
                Ok(copies) => live.extend(copies.into_values().map(|copy| copy.key)),
                // The point may need any copy that is as old as it is.
                Err(error @ BackupError::Damaged { .. }) => {
                    tracing::warn!("older copies are not deleted while point {} is kept: {error}", point.number);
                    generations = (point.generation + 1).max(*generations.start())..=catalog.number;
                }
                Err(error) => return Err(error),
            }
        }
        let (number, live) = (catalog.number, Arc::new(live));
        let is_dead = move |key: &str| {
            keys::generation(key).is_some_and(|generation| generations.contains(&generation)) && !live.contains(key)
        };
        let mut freed_bytes = 0;
        for folder in [POINTS, OBJECTS] {
            let mut dead = self.store.list_objects(folder).await?;
            dead.retain(|object| is_dead(&object.key));
            freed_bytes += dead.iter().map(|object| object.size_bytes).sum::<u64>();
            self.store.delete(&Vec::from_iter(dead.into_iter().map(|object| object.key))).await?;
            let is_dead = is_dead.clone();
            let is_left_over = move |key: &str, _| is_dead(key) || is_old_folder(key, folder, number);
            freed_bytes += self.store.clear_staging(folder, is_left_over).await?.1;
        }
        abandon_uploads(&self.store, |key| keys::generation(key).is_some_and(|generation| generation <= number))
            .await?;
        let mut old = self.store.list(CATALOGS, "").await?;
        old.retain(|key| keys::parse_catalog(key).is_some_and(|old| old + KEPT_CATALOGS <= number));
        self.store.delete(&old).await?;
        Ok(freed_bytes)
    }
}

/// Whether `key` is one of the folders of a generation up to `last`. Such a folder is removed if it is empty.
fn is_old_folder(key: &str, top: &str, last: u64) -> bool {
    keys::split_generation(key, top).is_some_and(|(generation, rest)| {
        generation <= last
            && (["", MANIFEST, COMMITS, PAGES, SEGMENTS].contains(&rest) || parse_volume_folder(rest).is_some())
    })
}

//! `siltlog restore --damaged`: verifies a store, and replaces what is damaged with the copies in a backup.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use siltlog_backup::{Backup, CopyOptions};
use siltlog_compactor::{Compactor, CompactorOptions, VerifyDepth, verify_chain};
use siltlog_manifest::{Manifest, ManifestError, ManifestOptions};
use siltlog_store::{Access, Store};

use crate::store::{MEMORY_BYTES, StoreArgs};
use crate::terminal::{self, count, note};

pub async fn put_back(store: &StoreArgs, backup: &Backup, as_json: bool) -> Result<()> {
    let (store, mut restored) = (store.open(Access::Write).await?, Vec::new());
    // A damaged commit or page hides whatever damage lies behind it, so the store is verified until nothing changes.
    let damaged = loop {
        let (manifest, damaged) = find_damage(&store).await?;
        let untried = Vec::from_iter(damaged.iter().filter(|key| !restored.contains(*key)).cloned());
        if untried.is_empty() {
            break damaged;
        }
        let head = manifest.map(|manifest| manifest.snapshot());
        let written = backup.put_back(&untried, (&store, head.as_deref()), &CopyOptions::new(MEMORY_BYTES)).await?;
        if written.is_empty() {
            break damaged;
        }
        restored.extend(written);
    };
    if as_json {
        // An error from printing is ignored, because the exit status must report damage even if nobody reads this.
        let _ = terminal::print_json(&json!({ "ok": damaged.is_empty(), "restored": restored, "damaged": damaged }));
    } else {
        restored.iter().for_each(|key| note(format_args!("restored {key}")));
        damaged.iter().for_each(|key| note(format_args!("the backup has no intact copy of {key}")));
        if damaged.is_empty() {
            note("the store has no damage");
        }
    }
    ensure!(
        damaged.is_empty(),
        "the store still has {}; see `siltlog verify --repair`",
        count(damaged.len(), "damaged or missing object")
    );
    Ok(())
}

/// Returns the store's manifest, if it opens, and the keys of the objects that are damaged or missing.
async fn find_damage(store: &Store) -> Result<(Option<Manifest>, Vec<String>)> {
    let (manifest, mut keys) = match Manifest::open(store.clone(), ManifestOptions::new(Access::Read)).await {
        Ok(manifest) => {
            let (_progress, watcher) = terminal::progress_watcher();
            let options =
                CompactorOptions { watcher: Some(watcher), ..CompactorOptions::new(MEMORY_BYTES, Duration::ZERO) };
            let report = Compactor::new(manifest.clone(), options).verify(VerifyDepth::Deep).await?;
            (Some(manifest), Vec::from_iter(report.damage.into_iter().map(|damage| damage.key)))
        }
        Err(ManifestError::Corrupt { key, .. } | ManifestError::Missing { key, .. }) => (None, vec![key]),
        Err(error) => return Err(error.into()),
    };
    keys.extend(verify_chain(store).await?.0.into_iter().map(|damage| damage.key));
    keys.sort_unstable();
    keys.dedup();
    Ok((manifest, keys))
}

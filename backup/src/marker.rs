//! The markers by which a backup or a restore takes an empty location for one cluster's objects.

use bytes::Bytes;
use siltlog_manifest::chain::keys::{BACKUP_MARKER, CHECKPOINTS, COMMITS, RESTORE_MARKER};
use siltlog_metadata::ClusterId;
use siltlog_store::{PROBES, ProbeDepth, Store, StoreError};

use crate::catalog::create_or_read;
use crate::{Backup, BackupError};

/// How a location stands to a cluster that wants it.
pub(crate) enum Claim {
    Granted,
    /// The location has the marker of another cluster.
    Taken,
    /// The location has no marker, and has this object.
    NotEmpty(String),
}

impl Backup {
    /// Makes sure that the location is a backup of `cluster`, and makes it one if it is empty.
    pub(crate) async fn claim(&self, cluster: ClusterId) -> Result<(), BackupError> {
        let url = self.store.url();
        // The catalog decides where there is one, so that a backup outlives the loss of its marker.
        let why = match self.catalog().await?.points.last() {
            Some(point) if point.cluster == cluster => {
                create_or_read(&self.store, BACKUP_MARKER, &text(cluster)).await?;
                return probe(&self.store).await;
            }
            Some(point) => format!("is a backup of cluster {}, and this store is cluster {cluster}", point.cluster),
            None => match claim(&self.store, BACKUP_MARKER, cluster).await? {
                Claim::Granted => return Ok(()),
                Claim::Taken => "is a backup of another cluster".into(),
                Claim::NotEmpty(_) if self.holds_store().await? => "is a store, not a backup".into(),
                Claim::NotEmpty(key) => format!("is not a backup, and is not empty: it has {key}"),
            },
        };
        Err(BackupError::Refused(format!("{url} {why}; back up to a new or empty place")))
    }

    /// Whether the location is a store, or is being made into one.
    pub(crate) async fn holds_store(&self) -> Result<bool, StoreError> {
        let has_any = async |folder| Ok::<_, StoreError>(!self.store.list(folder, "").await?.is_empty());
        Ok(has_any(CHECKPOINTS).await? || has_any(COMMITS).await? || self.store.exists(RESTORE_MARKER).await?)
    }
}

/// Puts `marker` in a location that is empty. Nothing is written to any other.
pub(crate) async fn claim(store: &Store, marker: &str, cluster: ClusterId) -> Result<Claim, BackupError> {
    // The marker is read after the listing, because a rival may just have written both it and the object.
    let other = store.find_key(|key| key.split_once('/').is_none_or(|(folder, _)| folder != PROBES)).await?;
    let found = match (store.get(marker).await?, other) {
        (Some(found), _) => found,
        (None, Some(key)) => return Ok(Claim::NotEmpty(key)),
        (None, None) => {
            probe(store).await?;
            create_or_read(store, marker, &text(cluster)).await?
        }
    };
    Ok(if found == text(cluster) { Claim::Granted } else { Claim::Taken })
}

/// Tests put-if-absent, without which two runs could each commit a catalog and delete the other's copies.
async fn probe(store: &Store) -> Result<(), BackupError> {
    store
        .probe(ProbeDepth::Brief)
        .await
        .map_err(|error| BackupError::Refused(format!("cannot write to {}: {error}", store.url())))
}

fn text(cluster: ClusterId) -> Bytes {
    format!("{cluster}\n").into()
}

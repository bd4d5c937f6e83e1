//! Replaces a store's damaged objects with their copies.

use std::collections::BTreeSet;

use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::keys::Object;
use siltlog_manifest::chain::{Chain, StoredCommit};
use siltlog_metadata::{Slot, State};
use siltlog_store::Store;

use crate::copy::Copier;
use crate::references::{ReferencedObject, referenced_objects};
use crate::restore::copy_to_store;
use crate::{Backup, BackupError, CopyOptions};

impl Backup {
    /// Writes to `store` each object among `keys` of which some point has an intact copy, and returns their keys.
    /// `head` is the store's state, if it opens.
    pub async fn put_back(
        &self,
        keys: &[String],
        (store, head): (&Store, Option<&State>),
        options: &CopyOptions,
    ) -> Result<Vec<String>, BackupError> {
        let mut wanted = BTreeSet::from_iter(keys.iter().filter_map(|key| Object::parse(key)));
        let mut written = Vec::new();
        for point in self.catalog_with_points().await?.points.iter().rev() {
            let attempt = async {
                if !self.read_copies(point).await?.keys().any(|object| wanted.contains(object)) {
                    return Ok(());
                }
                let contents = self.read_point(point).await?;
                let manifest = self.manifest(&contents);
                let copier = Copier::new(manifest.store(), options);
                for referenced in referenced_objects(&manifest, &contents.state, options).await? {
                    let object = referenced.object;
                    if wanted.contains(&object) && unless_damaged(put(&copier, &referenced, store, head).await)? {
                        wanted.remove(&object);
                        written.push(object.key());
                    }
                }
                Ok(())
            };
            unless_damaged(attempt.await)?;
        }
        Ok(written)
    }
}

/// Writes one object, and returns whether it did.
async fn put(
    copier: &Copier<'_>,
    referenced: &ReferencedObject,
    store: &Store,
    head: Option<&State>,
) -> Result<bool, BackupError> {
    // The key of a segment or a page has a random id, so it means the same bytes in every store.
    let Object::Commit(slot) = referenced.object else {
        return copy_to_store(copier, referenced, store).await.map(|_| true);
    };
    let (bytes, _memory) = copier.read_whole(referenced).await?;
    let Ok(copy) = StoredCommit::decode(slot, &bytes) else { return Ok(false) };
    let is_own = head.is_some_and(|head| points_into(head, referenced)) || fits_chain(store, &copy).await?;
    if is_own {
        store.upload_copy(&referenced.object.key(), &[bytes], None).await?;
    }
    Ok(is_own)
}

/// Whether an extent of `state` lies in one of the object's blocks.
fn points_into(state: &State, referenced: &ReferencedObject) -> bool {
    let partitions = state.all_topics().flat_map(|topic| topic.partitions());
    partitions.flat_map(|(_, partition)| partition.extents()).any(|extent| referenced.blocks.contains(&extent.block))
}

/// Whether the commits on either side show `copy` to be of this store's chain. Another cluster's commit for the same
/// slot must never be taken for it.
async fn fits_chain(store: &Store, StoredCommit { commit, .. }: &StoredCommit) -> Result<bool, BackupError> {
    let chain = Chain::new(store.clone());
    let read = async |slot| match chain.read_commit(slot).await {
        Err(ManifestError::Corrupt { .. }) => Ok(None),
        read => read,
    };
    if let Some(next) = read(commit.slot.next(commit.closes_volume)).await? {
        return Ok(next.commit.parent == commit.id);
    }
    let parent = match (commit.slot.index.checked_sub(1), commit.slot.volume.checked_sub(1)) {
        (Some(index), _) => read(Slot { index, ..commit.slot }).await?.map(|parent| parent.commit.id),
        (None, Some(volume)) => {
            let state = chain.newest_checkpoint(volume).await?;
            state.filter(|state| state.next_slot() == commit.slot).map(|state| state.last_commit())
        }
        (None, None) => None,
    };
    Ok(parent == Some(commit.parent))
}

/// Goes on past a damaged copy, since another point may have an intact one.
fn unless_damaged<T: Default>(outcome: Result<T, BackupError>) -> Result<T, BackupError> {
    match outcome {
        Err(error @ BackupError::Damaged { .. }) => {
            tracing::warn!("{error}");
            Ok(T::default())
        }
        outcome => outcome,
    }
}

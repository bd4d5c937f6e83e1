//! Tells a backup that is merely behind from one that has diverged. Verifying either alone would find nothing wrong.

use siltlog_manifest::chain::Chain;
use siltlog_manifest::{Manifest, ManifestError};
use siltlog_metadata::State;

/// How a copy of a store relates to its original.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyRelation {
    /// The copy is the original as it is, or as it once was.
    Copy,
    /// The copy has another cluster id.
    OtherCluster,
    /// The copy has a commit that the original lacks.
    Diverged,
    /// The original has collected the commits that would tell.
    TooOld,
}

/// Looks for the copy's last commit in the original. Each commit names its parent, so an intact chain that ends in one
/// of the original's commits is the original's throughout.
pub async fn copy_relation(copy: &State, original: &Manifest) -> Result<CopyRelation, ManifestError> {
    let (head, slot) = (original.sync().await?, copy.last_slot());
    if head.cluster() != copy.cluster() {
        return Ok(CopyRelation::OtherCluster);
    }
    let is_in_chain = match head.has_commit(slot, copy.last_commit()) {
        Some(is_in_chain) => is_in_chain,
        None => {
            let chain = Chain::new(original.store().clone());
            let found = chain.read_commit(slot).await?;
            if chain.is_retired(slot.volume).await? {
                return Ok(CopyRelation::TooOld);
            }
            found.is_some_and(|link| link.commit.id == copy.last_commit())
        }
    };
    Ok(if is_in_chain { CopyRelation::Copy } else { CopyRelation::Diverged })
}

//! Repairs damaged commits and checkpoints where that loses nothing. It needs no running manifest.

use std::time::Duration;

use siltlog_manifest::ManifestError;
use siltlog_manifest::chain::envelope::{self, COMMIT_MAGIC};
use siltlog_manifest::chain::{Chain, StoredCommit, keys};
use siltlog_metadata::{Commit, CommitId, Slot};
use siltlog_store::{Backoff, CreateOutcome, Store};
use tokio::time::timeout;

use super::chain::check_chain;
use super::{ChainRebuild, Damage};
use crate::CompactError;
use crate::collect::{mark_retired, write_spare};

/// How long to wait for a running node's checkpoint. The node looks at the bucket once a second, and then has to write
/// it.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(8);

/// Repairs what it can, and returns the damage that it has repaired.
pub async fn repair_chain(store: &Store) -> Result<Vec<Damage>, CompactError> {
    let (chain, mut repaired) = (Chain::new(store.clone()), Vec::<Damage>::new());
    // A check stops at a damaged commit, so repairing one can reveal the next.
    loop {
        let (check, count) = (check_chain(&chain).await?, repaired.len());
        for damage in check.damage {
            let is_new = repaired.iter().all(|earlier| earlier.key != damage.key);
            let is_repaired = match check.rebuilt.iter().find(|(key, _)| *key == damage.key) {
                _ if !is_new => false,
                Some((key, state)) => chain.write_state(key, state.clone()).await.map(|()| true)?,
                None => match keys::parse_commit(&damage.key) {
                    Some(slot) => repair_commit(&chain, slot).await?,
                    None => false,
                },
            };
            repaired.extend(is_repaired.then_some(damage));
        }
        if repaired.len() == count {
            return Ok(repaired);
        }
    }
}

/// The object in `slot` with one flipped bit put right, if that is all that is wrong with its facts.
pub(super) async fn corrected_commit(chain: &Chain, slot: Slot) -> Result<Option<bytes::Bytes>, CompactError> {
    let Some(mut bytes) = chain.store().get(&keys::commit(slot)).await?.map(Vec::from) else { return Ok(None) };
    let is_corrected = envelope::correct_bit(COMMIT_MAGIC, &mut bytes);
    Ok(Some(bytes.into()).filter(|bytes| is_corrected && StoredCommit::decode(slot, bytes).is_ok()))
}

/// Corrects a flipped bit in the commit, or else retires its volume behind a later checkpoint. Returns whether either
/// worked.
async fn repair_commit(chain: &Chain, slot: Slot) -> Result<bool, CompactError> {
    if let Some(bytes) = corrected_commit(chain, slot).await? {
        chain.store().upload(&keys::commit(slot), &[bytes]).await?;
        return Ok(true);
    }
    let mut later = chain.newest_checkpoint(slot.volume).await?;
    // If the commit is intact and yet does not fit the chain, there are two histories, and a checkpoint may belong to
    // the other one.
    if !matches!(chain.read_commit(slot).await, Ok(None) | Err(ManifestError::Corrupt { .. })) {
        return Ok(false);
    }
    if later.is_none() && close_volume(chain, slot).await? {
        let waiting = async {
            let mut backoff = Backoff::default();
            loop {
                match chain.newest_checkpoint(slot.volume).await {
                    Ok(None) => backoff.pause(chain.store().host()).await,
                    found => return found,
                }
            }
        };
        later = timeout(CHECKPOINT_TIMEOUT, waiting).await.unwrap_or(Ok(None))?;
    }
    // A checkpoint after the commit includes all its effects, so the commit's volume is no longer needed.
    let Some(state) = later else { return Ok(false) };
    write_spare(chain, &state).await?;
    mark_retired(chain, state.next_slot().volume - 1).await?;
    Ok(true)
}

/// Adds an empty commit that closes the volume, upon which a node that read `damaged` while it was intact writes a
/// checkpoint. Returns whether a node may be running to do so.
async fn close_volume(chain: &Chain, damaged: Slot) -> Result<bool, CompactError> {
    let (store, host) = (chain.store(), chain.store().host());
    let read = async |slot| match chain.read_commit(slot).await {
        Err(ManifestError::Corrupt { .. }) => Ok(None),
        read => read,
    };
    if !ChainRebuild::plan(store).await?.is_some_and(|rebuild| rebuild.lists_writers()) {
        return Ok(false);
    }
    let Some(last_slot) = chain.last_listed(damaged.volume).await? else { return Ok(false) };
    let Some(last) = read(last_slot).await? else { return Ok(false) };
    let (slot, parent) = (last_slot.next(last.commit.closes_volume), last.commit.id);
    if chain.is_retired(slot.volume).await? {
        return Ok(false);
    }
    let (id, time_ms) = (CommitId::from_random(host.random()), host.now_ms());
    let closing = StoredCommit::encode(
        Commit { id, parent, slot, time_ms, closes_volume: true, ..Commit::default() },
        last.format_level(),
    );
    if store.create(&keys::commit(slot), &[closing.envelope], 0).await? == CreateOutcome::ReportedExisting {
        tracing::warn!("a node is still committing, and its next checkpoint will let a repair lose nothing");
    }
    Ok(true)
}

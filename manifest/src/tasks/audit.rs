//! Looks for commits that have been deleted or overwritten.
//!
//! The protocol survives neither, so a process that finds one stops. An audit ignores the store's own errors, since
//! the next commit meets them anyway.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use siltlog_metadata::{CommitId, Slot, State};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::chain::{Chain, keys};
use crate::error::ManifestError;
use crate::pipeline::Pipeline;

/// What an audit has found in the slot of the next commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum NextSlot {
    /// Another process has committed there. A PUT could only lose, or overwrite that on a store that ignores its
    /// condition.
    Taken,
    MayBeFree,
}

/// A commit that this process has put in its slot.
pub(super) struct OwnCommit {
    pub slot: Slot,
    pub id: CommitId,
    pub e_tag: Option<String>,
    pub won_at: Instant,
}

/// A commit is not audited before this age. By then a rival that had not seen it has audited the slot, or has sent its
/// own commit and been answered.
const MIN_AGE: Duration = Duration::from_secs(2);
/// While commits follow each other closely, they are audited together when the first is this old.
const MAX_AGE: Duration = Duration::from_secs(12);
/// S3 charges as much for a listing as for this many reads.
const READS_PER_LISTING: usize = 12;

/// Starts a task that audits, once, each commit that is sent to it. If an overwritten commit has no successor, nothing
/// else would ever show the loss.
pub(super) fn start(pipeline: &Arc<Pipeline>) -> mpsc::UnboundedSender<OwnCommit> {
    let (sender, commits) = mpsc::unbounded_channel();
    pipeline.background().spawn(audit_own_commits(pipeline.clone(), commits));
    sender
}

async fn audit_own_commits(pipeline: Arc<Pipeline>, mut commits: mpsc::UnboundedReceiver<OwnCommit>) {
    let mut waiting = VecDeque::<OwnCommit>::new();
    loop {
        let next = match waiting.front().zip(waiting.back()) {
            Some((first, last)) => {
                timeout_at((first.won_at + MAX_AGE).min(last.won_at + MIN_AGE), commits.recv()).await
            }
            None => Ok(commits.recv().await),
        };
        match next {
            Ok(Some(commit)) => waiting.push_back(commit),
            Ok(None) => return,
            Err(_) => {
                let count = waiting.partition_point(|commit| commit.won_at.elapsed() >= MIN_AGE);
                let due = Vec::from_iter(waiting.drain(..count));
                for volume in due.chunk_by(|commit, next| commit.slot.volume == next.slot.volume) {
                    let _ = stop_if_damaged(&pipeline, check_own_commits(pipeline.chain(), volume).await);
                }
            }
        }
    }
}

/// Fails if one of `commits`, which lie in order in one volume, has been overwritten. A commit is not read if a listing
/// shows that its ETag is unchanged.
async fn check_own_commits(chain: &Chain, commits: &[OwnCommit]) -> Result<(), ManifestError> {
    let mut e_tags = BTreeMap::new();
    if commits.len() > READS_PER_LISTING {
        let first = commits[0].slot;
        let after = first.index.checked_sub(1).map(|index| keys::commit(Slot { index, ..first })).unwrap_or_default();
        let listed = chain.store().list_objects_after(&keys::volume(first.volume), &after).await?;
        e_tags.extend(listed.into_iter().filter_map(|object| Some((keys::parse_commit(&object.key)?, object.e_tag?))));
    }
    let is_unchanged = |commit: &OwnCommit| {
        let both = commit.e_tag.as_ref().zip(e_tags.get(&commit.slot));
        both.is_some_and(|(ours, listed)| ours.trim_matches('"') == listed.trim_matches('"'))
    };
    let reads = commits.iter().filter(|commit| !is_unchanged(commit)).map(|own| check_commit(chain, own.slot, own.id));
    let mut reads = futures_util::stream::iter(Vec::from_iter(reads)).buffered(READS_PER_LISTING);
    while reads.next().await.transpose()?.is_some() {}
    Ok(())
}

/// Audits what the commit after `tip` builds on, before that commit is sent.
pub(super) async fn before_commit(pipeline: &Pipeline, tip: &State) -> Result<NextSlot, ManifestError> {
    let key = keys::commit(tip.next_slot());
    let (audited, is_taken) = tokio::join!(biased; check_tip(pipeline.chain(), tip), pipeline.store().exists(&key));
    stop_if_damaged(pipeline, audited)?;
    Ok(if matches!(is_taken, Ok(true)) { NextSlot::Taken } else { NextSlot::MayBeFree })
}

/// Audits what the commit after `tip` builds on while that commit is on its way, so that no acknowledgement waits.
pub(super) async fn beside_commit(pipeline: Arc<Pipeline>, tip: Arc<State>) {
    let _ = stop_if_damaged(&pipeline, check_tip(pipeline.chain(), &tip).await);
}

/// Fails the manifest if the audit has found damage, and passes that error on.
fn stop_if_damaged(pipeline: &Pipeline, audited: Result<(), ManifestError>) -> Result<(), ManifestError> {
    match audited {
        Ok(()) | Err(ManifestError::Store(_)) => Ok(()),
        Err(damage) => {
            pipeline.fail(damage.clone());
            Err(damage)
        }
    }
}

/// Fails if the last commit of `tip` is gone or has been replaced, or if a later commit shows the next slot to be a
/// hole.
async fn check_tip(chain: &Chain, tip: &State) -> Result<(), ManifestError> {
    let (parent, slot) = (tip.last_slot(), tip.next_slot());
    let exists = async |slot| Ok::<_, ManifestError>(chain.store().exists(&keys::commit(slot)).await?);
    let has_parent = async { Ok(parent == slot || check_commit(chain, parent, tip.last_commit()).await?) };
    let (has_parent, has_successor) = tokio::try_join!(biased; has_parent, exists(slot.next(false)))?;
    // The parent of a volume's first commit may rightly have been retired.
    let (missing, proof) = if !has_parent && slot.index > 0 {
        (parent, "this process has read it".into())
    } else if has_successor && !exists(slot).await? {
        (slot, format!("{} exists", keys::commit(slot.next(false))))
    } else {
        return Ok(());
    };
    match chain.is_retired(slot.volume).await? {
        true => Ok(()),
        false => Err(ManifestError::Missing { key: keys::commit(missing), proof }),
    }
}

/// Returns whether `slot` has an object, and fails if that is another commit than `id`.
async fn check_commit(chain: &Chain, slot: Slot, id: CommitId) -> Result<bool, ManifestError> {
    match chain.read_commit(slot).await {
        // In a retired volume, a paused process may have filled the slot again, which harms nothing.
        Ok(Some(found)) if found.commit.id != id && !chain.is_retired(slot.volume).await? => {
            Err(ManifestError::Unusable(format!(
                "{} has been overwritten: it held commit {id}, and now holds {}. The store has not enforced \
                 put-if-absent, so what was acknowledged in the first is lost. Move the log to a store that enforces it",
                keys::commit(slot),
                found.commit.id
            )))
        }
        Ok(found) => Ok(found.is_some()),
        Err(error @ ManifestError::Store(_)) => Err(error),
        // This process has applied the commit already, and its next checkpoint makes up for the damage.
        Err(_) => Ok(true),
    }
}

#[cfg(test)]
mod tests {
    use siltlog_metadata::Request;
    use siltlog_store::Access;
    use siltlog_store::RequestKind::{Get, List, Put};
    use siltlog_store::faulty::{Bucket, Client, Fault};
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::{Manifest, ManifestOptions};

    async fn open(client: &Client) -> Manifest {
        Manifest::open(client.store.clone(), ManifestOptions::new(Access::Create)).await.unwrap()
    }

    async fn commit_often(manifest: &Manifest, count: usize) {
        for _ in 0..count {
            let _ = manifest.submit(Request::RaiseFloor(0)).await;
            sleep(Duration::from_millis(80)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_process_stops_when_any_commit_of_its_own_is_overwritten() {
        for successors in [0, 3, 300] {
            let bucket = Bucket::default();
            let (ours, theirs) = (bucket.client(1), bucket.client(2));
            let (manifest, rival) = (open(&ours).await, open(&theirs).await);
            let key = keys::commit(manifest.sync().await.unwrap().next_slot());
            commit_often(&manifest, 1).await;
            theirs.inject_once(Put, keys::COMMITS, Fault::IgnoreCondition);
            commit_often(&rival, 1).await;
            drop(rival);
            commit_often(&manifest, successors).await;

            let error = timeout(2 * MIN_AGE, manifest.failed()).await.expect("it goes on");
            assert!(error.to_string().starts_with(&format!("{key} has been overwritten")), "{error}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_process_audits_a_hundred_commits_with_one_listing() {
        let client = Bucket::default().client(1);
        let manifest = open(&client).await;
        let requests = || [List, Get].map(|kind| client.store.meter().usage(kind).requests);
        let before = requests();
        commit_often(&manifest, 1000).await;
        let [listings, reads] = [0, 1].map(|at| requests()[at] - before[at]);
        // The reads are the audits of the last commit, once a second.
        assert!((8..=11).contains(&listings) && reads <= 110, "{listings} listings and {reads} reads");
    }
}

//! Commits the process's submissions. Its tasks outlive any request, so a caller that goes away cancels nothing.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use siltlog_store::{Backoff, ProbeDepth, StoreError};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::follower::Follower;
use super::head::Head;
use super::queue::Load;
use crate::chain::envelope::{self, COMMIT_MAGIC};
use crate::chain::{Link, Race, keys};
use crate::state::{Commit, State, Turn, decide};
use crate::{CommitId, ManifestError, ManifestOptions, Slot};

/// A commit that won its slot, and the state that it leads to. Neither is true until the volume is seen not to be retired.
struct Won {
    link: Link,
    after: Arc<State>,
}

/// How many won commits may await their check before the next PUT waits too.
const UNCHECKED_COMMITS: usize = 16;
/// Deleting commits from outside is no fault that the protocol can survive, but it should not go unnoticed for long.
const AUDIT_SPACING: Duration = Duration::from_secs(1);

pub(super) fn start(head: &Arc<Head>, follower: Follower, options: ManifestOptions) {
    let (wins, unchecked) = mpsc::channel(UNCHECKED_COMMITS);
    head.spawn(commit(head.clone(), follower.clone(), wins, options));
    head.spawn(confirm(head.clone(), follower, unchecked));
}

async fn commit(head: Arc<Head>, follower: Follower, wins: mpsc::Sender<Won>, options: ManifestOptions) {
    let ManifestOptions { volume_commits, probes_late: mut needs_probe, .. } = options;
    let host = head.chain.store().host().clone();
    let mut tip = head.snapshot();
    let mut audited_at = Instant::now();
    loop {
        let Load { submissions, records, .. } = {
            let mut queue = head.queue.lock();
            let confirmed = head.snapshot();
            if confirmed.next_slot() >= tip.next_slot() {
                tip = confirmed;
            }
            let load = queue.load(&tip);
            if load.is_all && load.submissions.is_empty() {
                head.is_free.send_if_modified(|is_free| !std::mem::replace(is_free, true));
            }
            load
        };
        let now_ms = host.now_ms();
        let decision = decide(&tip, &submissions, Turn { now_ms, volume_commits });
        if decision.facts.is_empty() {
            head.work.notified().await;
            continue;
        }
        if std::mem::take(&mut needs_probe)
            && let Err(error) = head.chain.store().probe(ProbeDepth::Brief).await
        {
            return head.fail(error.into());
        }
        if audited_at.elapsed() > AUDIT_SPACING {
            audited_at = Instant::now();
            let audit = audit(head.clone(), tip.next_slot());
            // A process that keeps winning cannot have missed a commit, so its acknowledgements need not wait.
            let is_winning = head.last_won.lock().is_some_and(|at| at.elapsed() < AUDIT_SPACING);
            if is_winning {
                head.spawn(audit.map(drop));
            } else if audit.await.is_err() {
                return;
            }
        }
        let commit = Commit {
            id: CommitId::random(&host),
            parent: tip.last_commit(),
            slot: tip.next_slot(),
            time_ms: now_ms,
            closes_volume: decision.closes_volume,
            facts: decision.facts,
        };
        head.queue.lock().attempt(&commit);
        let facts = envelope::seal(COMMIT_MAGIC, &commit);
        let link = Link { commit, records_position: facts.len() as u64 };
        let mut after = tip.clone();
        link.apply_to(Arc::make_mut(&mut after)).expect("about to commit facts that contradict the state");
        let body: Vec<_> = [facts].into_iter().chain(records).collect();
        if head.chain.race(&link.commit, &body, |error| head.report(error)).await == Race::Lost {
            catch_up(&head, &follower).await;
            continue;
        }
        let closes_volume = link.commit.closes_volume;
        tip = after.clone();
        if wins.send(Won { link, after }).await.is_err() {
            return;
        }
        if closes_volume {
            // A false win inside a retired volume is harmless, but its successor would lie outside that volume.
            let _ = head.state.subscribe().wait_for(|state| state.next_slot() >= tip.next_slot()).await;
        }
    }
}

/// Stops the process if the chain has lost commits. The store's own errors are left for the commit to meet.
async fn audit(head: Arc<Head>, slot: Slot) -> Result<(), ManifestError> {
    match head.chain.audit(slot).await {
        Ok(()) | Err(ManifestError::Store(_)) => Ok(()),
        Err(damage) => {
            head.fail(damage.clone());
            Err(damage)
        }
    }
}

async fn confirm(head: Arc<Head>, follower: Follower, mut unchecked: mpsc::Receiver<Won>) {
    let mut wins = Vec::new();
    while unchecked.recv_many(&mut wins, UNCHECKED_COMMITS).await > 0 {
        let after = wins[wins.len() - 1].after.clone();
        let links: Vec<Link> = wins.drain(..).map(|won| won.link).collect();
        let mut backoff = Backoff::default();
        let stands = loop {
            match wins_stand(&head, &links).await {
                Ok(stands) => break stands,
                Err(error) => head.report(&error),
            }
            backoff.pause(head.chain.store().host()).await;
        };
        if !stands {
            catch_up(&head, &follower).await;
            continue;
        }
        if after.next_slot().index == 0 {
            head.write_checkpoint(&after);
        }
        *head.last_won.lock() = Some(Instant::now());
        if let Err(error) = head.publish(&links, Some(after)) {
            return head.fail(error);
        }
    }
}

/// A paused process can win a slot whose real commit has been deleted. The marker, read afterwards, tells.
async fn wins_stand(head: &Head, links: &[Link]) -> Result<bool, StoreError> {
    for link in links.iter().filter(|link| link.commit.slot.index == 0) {
        // A rival may have made the volume's folder, and not synced it yet.
        head.chain.store().settle(&keys::commit(link.commit.slot)).await?;
    }
    Ok(!head.chain.is_retired(links[0].commit.slot.volume).await?)
}

async fn catch_up(head: &Head, follower: &Follower) {
    let mut backoff = Backoff::default();
    while let Err(ManifestError::Store(_)) = follower.sync().await {
        backoff.pause(head.chain.store().host()).await;
    }
}

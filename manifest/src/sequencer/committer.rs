//! Commits the process's submissions, and as the sequencer its guests' too. Its tasks outlive any request, so a caller
//! that goes away cancels nothing.

use std::sync::Arc;
use std::time::Duration;

use siltlog_guards::Guard;
use siltlog_metadata::{Claim, Commit, CommitContext, CommitId, State, decide};
use siltlog_store::{Backoff, Now, ProbeDepth, StoreError};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::audit::{self, NextSlot, OwnCommit};
use super::follower::Follower;
use super::head::Head;
use super::queue::Load;
use super::route::Route;
use crate::chain::{Link, Race, keys};
use crate::{ManifestError, ManifestOptions};

/// A commit that won its slot, and the state that it leads to. Neither is true until the volume is seen not to be retired.
struct Won {
    link: Link,
    after: Arc<State>,
}

/// How many won commits may await their check before the next PUT waits too.
const UNCHECKED_COMMITS: usize = 16;
/// The protocol cannot survive a commit that is deleted or overwritten, but that should not go unnoticed for long.
const AUDIT_SPACING: Duration = Duration::from_secs(1);
/// A process without the role that has won this many slots back to back leaves a gap, or it could starve the sequencer.
const WINS_BEFORE_GAP: u32 = 4;

pub(super) fn start(head: &Arc<Head>, follower: Follower, options: ManifestOptions) {
    let (wins, unchecked) = mpsc::channel(UNCHECKED_COMMITS);
    head.spawn(commit(head.clone(), follower.clone(), wins, options));
    head.spawn(confirm(head.clone(), follower, unchecked));
}

async fn commit(head: Arc<Head>, follower: Follower, wins: mpsc::Sender<Won>, options: ManifestOptions) {
    let ManifestOptions { volume_commits, max_producers, probes_late: mut needs_probe, .. } = options;
    let (host, mut stirred) = (head.host().clone(), head.stirred.subscribe());
    let mut tip = head.snapshot();
    let (mut audited_at, own_commits) = (Instant::now(), audit::start(&head));
    let (mut was_full, mut streak) = (false, 0);
    loop {
        stirred.mark_unchanged();
        let confirmed = head.snapshot();
        let is_confirmed = confirmed.next_slot() >= tip.next_slot();
        tip = if is_confirmed { confirmed } else { tip };
        let route = head.route(&tip);
        if !route.commits() {
            set_free(&head);
            head.rest(&mut stirred).await;
            continue;
        }
        if route == Route::Sequence && !was_full && head.rhythm.lock().has_company() {
            // Guests cut their segments in answer to the last commit's outcome.
            let commit_at = head.rhythm.lock().commit_at();
            if !is_confirmed {
                head.rest(&mut stirred).await;
                continue;
            } else if Instant::now() < commit_at {
                let _ = tokio::time::timeout_at(commit_at, stirred.changed()).await;
                continue;
            }
        }
        head.rhythm.lock().hurried_to = None;
        let Load { submissions, records, is_full, .. } = load(&head, &mut tip);
        was_full = is_full;
        let (Now { stamp_ms: now_ms, removal_ms }, me) = (host.now(), head.peers.get().map(|peers| &*peers.me));
        let claim = match route {
            Route::Claim { evicts } => me.map(|claimant| Claim { claimant, evicts }),
            _ => None,
        };
        // The state may have moved on since the route was chosen, and with it the reasons for a claim.
        if claim.is_some() && head.route(&tip) != route {
            continue;
        }
        let decision =
            decide(&tip, &submissions, CommitContext { now_ms, removal_ms, volume_commits, max_producers, claim });
        if decision.facts.is_empty() {
            streak = 0;
            head.rest(&mut stirred).await;
            continue;
        }
        if std::mem::take(&mut needs_probe)
            && let Err(error) = head.chain.store().probe(ProbeDepth::Brief).await
        {
            return head.fail(error.into());
        }
        if audited_at.elapsed() > AUDIT_SPACING {
            audited_at = Instant::now();
            // A process that keeps winning cannot have missed a commit, so its acknowledgements need not wait.
            let is_winning = head.rhythm.lock().won_at.is_some_and(|at| at.elapsed() < AUDIT_SPACING);
            if is_winning {
                head.spawn(audit::beside_commit(head.clone(), tip.clone()));
            } else {
                let Ok(next_slot) = audit::before_commit(&head, &tip).await else { return };
                if next_slot == NextSlot::Taken {
                    streak = 0;
                    lose_slot(&head, &follower).await;
                    continue;
                }
            }
        }
        let commit = Commit {
            id: CommitId::from_random(host.random()),
            parent: tip.last_commit(),
            slot: tip.next_slot(),
            time_ms: now_ms,
            closes_volume: decision.closes_volume,
            facts: decision.facts,
            committer: me.map(|me| me.id),
        };
        head.queue.lock().attempt(&commit);
        let link = Link::seal(commit, tip.format_level());
        let mut after = tip.clone();
        link.apply_to(Arc::make_mut(&mut after)).expect("about to commit facts that contradict the state");
        let body: Vec<_> = [link.envelope.clone()].into_iter().chain(records).collect();
        let sent_at = *head.rhythm.lock().sent_at.insert(Instant::now());
        let Race::Won(e_tag) = head.chain.race(&link.commit, &body, |error| head.report(error)).await else {
            streak = 0;
            head.commits.lock().lost += 1;
            lose_slot(&head, &follower).await;
            continue;
        };
        let _ =
            own_commits.send(OwnCommit { slot: link.commit.slot, id: link.commit.id, e_tag, won_at: Instant::now() });
        let closes_volume = link.commit.closes_volume;
        tip = after.clone();
        if wins.send(Won { link, after }).await.is_err() {
            return;
        }
        if closes_volume {
            // A false win inside a retired volume is harmless, but its successor would lie outside that volume.
            let _ = head.state.subscribe().wait_for(|state| state.next_slot() >= tip.next_slot()).await;
        }
        streak += 1;
        if route == Route::Race && tip.sequencer().is_some() && streak % WINS_BEFORE_GAP == 0 {
            tokio::time::sleep(sent_at.elapsed().min(AUDIT_SPACING) * 2).await;
        }
    }
}

/// Brings `tip` up to date, and gathers what can go into the commit after it.
fn load(head: &Head, tip: &mut Arc<State>) -> Load {
    let mut queue = head.queue.lock();
    let confirmed = head.snapshot();
    if confirmed.next_slot() >= tip.next_slot() {
        *tip = confirmed;
    }
    let mut load = queue.load(tip);
    if load.is_all && load.submissions.is_empty() {
        set_free(head);
    }
    head.guests.lock().load(tip, &mut load);
    load
}

fn set_free(head: &Head) {
    head.is_free.send_if_modified(|is_free| !std::mem::replace(is_free, true));
}

async fn lose_slot(head: &Head, follower: &Follower) {
    head.rhythm.lock().losses += 1;
    head.stir();
    catch_up(head, follower).await;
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
            backoff.pause(head.host()).await;
        };
        if !stands {
            catch_up(&head, &follower).await;
            continue;
        }
        head.commits.lock().won += links.len() as u64;
        if after.next_slot().index == 0 {
            head.write_checkpoint(&after);
        }
        {
            let mut rhythm = head.rhythm.lock();
            (rhythm.won_at, rhythm.losses) = (Some(Instant::now()), 0);
            rhythm.wins = rhythm.wins.saturating_add(links.len() as u32);
        }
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
    Ok(!head.chain.is_retired(links[0].commit.slot.volume).await? || !Guard::WinnerChecksMarker.is_on())
}

async fn catch_up(head: &Head, follower: &Follower) {
    let mut backoff = Backoff::default();
    while let Err(ManifestError::Store(_)) = follower.sync().await {
        backoff.pause(head.host()).await;
    }
}

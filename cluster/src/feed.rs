//! The feed of commits: followers long-poll the sequencer, which is quicker and cheaper than polling the bucket.

use std::time::Duration;

use siltlog_manifest::NodeHandle;
use siltlog_manifest::chain::StoredCommit;
use siltlog_metadata::{NodeInfo, Slot};
use siltlog_store::Backoff;
use tokio::time::{Instant, timeout};

use crate::context::NodeContext;
use crate::network::PeerError;
use crate::peers::CALL_TIMEOUT;
use crate::protocol::membership::{FeedResponse, LastCommit, PeerMessage, StoreMatch};

/// How long a poll waits for a commit.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// Answers a follower's poll for the commits from `from` on. `spacing` is this node's flush interval.
pub(crate) async fn answer(manifest: &NodeHandle, from: Slot, spacing: Duration) -> FeedResponse {
    let has_commits = timeout(MAX_WAIT, manifest.subscribe().wait_for(|state| state.next_slot() > from)).await.is_ok();
    let (commits, flush_deadline) = manifest.recent_commits(from);
    let commits = if has_commits { commits } else { Some(Vec::new()) };
    FeedResponse {
        is_behind: commits.is_none(),
        commits: commits.unwrap_or_default(),
        spacing_ms: spacing.as_millis() as u32,
        flush_in_us: flush_deadline.saturating_duration_since(Instant::now()).as_micros() as u32,
    }
}

/// Follows whichever other node is the sequencer.
pub(crate) async fn follow_forever(context: NodeContext) {
    let mut states = context.manifest().subscribe();
    loop {
        let sequencer = states.borrow_and_update().sequencer().cloned();
        match sequencer.filter(|sequencer| sequencer.id != context.me().id) {
            Some(sequencer) => {
                _ = context.manifest().while_sequencer_is(sequencer.id, follow(&context, &sequencer)).await
            }
            None => _ = states.changed().await,
        }
    }
}

async fn follow(context: &NodeContext, sequencer: &NodeInfo) {
    let (mut backoff, mut is_store_checked) = (Backoff::default(), false);
    loop {
        let Err(error) = poll(context, sequencer, &mut is_store_checked).await else {
            backoff = Backoff::default();
            continue;
        };
        if backoff.attempts() == 0 {
            // The heartbeats may not have reached this sequencer yet, and a miss is noted only for a known contact.
            context.peers().refresh();
            context.record_miss(sequencer, &error);
            // The sequencer may have passed the role on as it left.
            let _ = context.sync().await;
        }
        backoff.pause(context.manifest().store().host()).await;
    }
}

/// Asks the sequencer for new commits once, and applies them. The first that it sends must also be in this node's
/// bucket, which `is_store_checked` remembers.
async fn poll(context: &NodeContext, sequencer: &NodeInfo, is_store_checked: &mut bool) -> Result<(), PeerError> {
    let (manifest, peers) = (context.manifest(), context.peers());
    if peers.store_match(sequencer.id) == StoreMatch::Different {
        return Err(PeerError::other_store());
    }
    let mut slot = manifest.snapshot().next_slot();
    let PeerMessage::Feed(feed) = peers.call(sequencer, PeerMessage::Follow(slot), MAX_WAIT + CALL_TIMEOUT).await?
    else {
        return Err(PeerError::not_understood());
    };
    let flush_deadline = Instant::now() + Duration::from_micros(feed.flush_in_us.into());
    if feed.is_behind {
        // The sequencer has a commit in this slot, so a bucket without one is not the sequencer's.
        return if context.sync().await?.next_slot() > slot { Ok(()) } else { Err(PeerError::other_store()) };
    }
    let mut commits = Vec::new();
    for envelope in &feed.commits {
        let stored = commits.push_mut(StoredCommit::decode(slot, envelope).map_err(|_| PeerError::not_understood())?);
        slot = slot.next(stored.commit.closes_volume);
    }
    let Some(last) = commits.last() else { return Ok(()) };
    if !*is_store_checked {
        context.check_last_commit_in_bucket(LastCommit { slot: last.commit.slot, id: last.commit.id }).await?;
        *is_store_checked = true;
    }
    peers.record_answer(sequencer.id);
    let spacing = Duration::from_millis(feed.spacing_ms.into());
    manifest.apply_feed(&commits, flush_deadline, spacing).map_err(|error| PeerError::Foreign(error.to_string()))
}

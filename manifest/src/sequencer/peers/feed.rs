//! The commit feed: followers long-poll the sequencer, which is quicker and cheaper than polling the bucket.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use siltlog_metadata::{NodeInfo, Slot};
use siltlog_store::Backoff;
use tokio::time::{Instant, timeout};

use super::message::{Feed, Mark, Speech, StoreMatch};
use super::{CALL_TIMEOUT, PeerError, Peers, not_understood, other_store};
use crate::chain::Link;
use crate::sequencer::head::Head;

/// The envelopes of the latest confirmed commits, with no gap.
#[derive(Default)]
pub struct Backlog {
    commits: VecDeque<(Slot, Bytes)>,
    size_bytes: usize,
}

const BACKLOG_COMMITS: usize = 1024;
const BACKLOG_BYTES: usize = 2 << 20;
/// How long a poll waits for a commit.
const HOLD: Duration = Duration::from_secs(5);

impl Backlog {
    pub fn push(&mut self, link: &Link) {
        while self.commits.len() >= BACKLOG_COMMITS || self.size_bytes > BACKLOG_BYTES {
            self.size_bytes -= self.commits.pop_front().map_or(0, |(_, envelope)| envelope.len());
        }
        self.size_bytes += link.envelope.len();
        self.commits.push_back((link.commit.slot, link.envelope.clone()));
    }

    fn since(&self, from: Slot) -> Option<Vec<Bytes>> {
        let at = self.commits.binary_search_by_key(&from, |(slot, _)| *slot).ok()?;
        Some(self.commits.range(at..).map(|(_, envelope)| envelope.clone()).collect())
    }
}

pub(super) async fn serve(head: &Head, peers: &Peers, from: Slot) -> Feed {
    let has_news = timeout(HOLD, head.state.subscribe().wait_for(|state| state.next_slot() > from)).await.is_ok();
    // The backlog and the beat are brought up to date under this lock, just after the state.
    let _settled = head.queue.lock();
    let commits = if has_news { peers.backlog.lock().since(from) } else { Some(Vec::new()) };
    let beat_in = head.rhythm.lock().beat_at.saturating_duration_since(Instant::now());
    Feed {
        is_behind: commits.is_none(),
        commits: commits.unwrap_or_default(),
        spacing_ms: peers.flush_interval.as_millis() as u32,
        beat_in_us: beat_in.as_micros() as u32,
    }
}

pub async fn follow_for_ever(head: Arc<Head>, peers: Arc<Peers>) {
    let mut states = head.state.subscribe();
    loop {
        let sequencer = states.borrow_and_update().sequencer().cloned();
        match sequencer.filter(|sequencer| sequencer.id != peers.me.id) {
            Some(sequencer) => _ = head.unless_deposed(sequencer.id, follow(&head, &peers, &sequencer)).await,
            None => _ = states.changed().await,
        }
    }
}

async fn follow(head: &Arc<Head>, peers: &Peers, sequencer: &NodeInfo) {
    let (mut backoff, mut is_vetted) = (Backoff::default(), false);
    loop {
        let Err(error) = poll(head, peers, sequencer, &mut is_vetted).await else {
            backoff = Backoff::default();
            continue;
        };
        if backoff.attempts() == 0 {
            // The greeter may not have seen this sequencer yet, and a miss is noted only for a known contact.
            peers.contacts.lock().review(&head.snapshot());
            peers.missed(head, sequencer, &error);
            // It may have handed the role over as it left.
            let _ = peers.follower.sync().await;
        }
        backoff.pause(head.host()).await;
    }
}

async fn poll(head: &Arc<Head>, peers: &Peers, sequencer: &NodeInfo, is_vetted: &mut bool) -> Result<(), PeerError> {
    if peers.contacts.lock().store_match(sequencer.id) == StoreMatch::Different {
        return Err(other_store());
    }
    let mut slot = head.snapshot().next_slot();
    let Speech::Feed(feed) = peers.call(sequencer, Speech::Follow(slot), HOLD + CALL_TIMEOUT).await? else {
        return Err(not_understood());
    };
    let beat_at = Instant::now() + Duration::from_micros(feed.beat_in_us.into());
    if feed.is_behind {
        let state = peers.follower.sync().await.map_err(|error| PeerError::Lost(error.to_string()))?;
        return if state.next_slot() > slot { Ok(()) } else { Err(other_store()) };
    }
    let mut links = Vec::new();
    for envelope in &feed.commits {
        let link = links.push_mut(Link::open(slot, envelope).map_err(|_| not_understood())?);
        slot = slot.next(link.commit.closes_volume);
    }
    let Some(last) = links.last() else { return Ok(()) };
    if !*is_vetted {
        peers.vet_in_bucket(Mark { slot: last.commit.slot, commit: last.commit.id }).await?;
        *is_vetted = true;
    }
    peers.contacts.lock().answered(sequencer.id);
    {
        let mut rhythm = head.rhythm.lock();
        (rhythm.beat_at, rhythm.fed_at) = (beat_at, Some(Instant::now()));
        rhythm.spacing = Duration::from_millis(feed.spacing_ms.into());
    }
    head.publish(&links, None).map_err(|error| PeerError::Foreign(error.to_string()))
}

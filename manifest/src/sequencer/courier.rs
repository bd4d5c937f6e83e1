//! Hands the process's submissions to the sequencer, again and again until the chain shows their outcomes.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::wire::SubmissionBatch;
use siltlog_metadata::{NodeId, NodeInfo, SessionId};
use siltlog_store::Backoff;
use tokio::time::Instant;

use super::head::Head;
use super::route::Route;
use super::{inbox, peers};

enum Way {
    Peer(Arc<NodeInfo>),
    Inbox,
}

/// How far the session's submissions have been handed over.
struct Sent {
    sequencer: NodeId,
    is_by_inbox: bool,
    until: (SessionId, u64),
    /// When the first of them was.
    since: Instant,
}

const LOSSES_BEFORE_INBOX: u32 = 3;
const PEER_RESEND: Duration = Duration::from_secs(1);
const INBOX_RESEND: Duration = Duration::from_secs(5);

pub(super) async fn run(head: Arc<Head>) {
    let mut stirred = head.stirred.subscribe();
    let (mut sent, mut backoff) = (None::<Sent>, Backoff::default());
    loop {
        stirred.mark_unchanged();
        inbox::withdraw(&head);
        let state = head.snapshot();
        let way = match head.route(&state) {
            Route::Forward(sequencer) => Some(Way::Peer(sequencer)),
            Route::Inbox => Some(Way::Inbox),
            Route::Race if head.rhythm.lock().losses >= LOSSES_BEFORE_INBOX => Some(Way::Inbox),
            Route::Race | Route::Sequence | Route::Claim { .. } => None,
        };
        let Some((way, sequencer)) = way.zip(state.sequencer().map(|sequencer| sequencer.id)) else {
            drop(state);
            head.rest(&mut stirred).await;
            continue;
        };
        let is_by_inbox = matches!(way, Way::Inbox);
        let patience = head.rhythm.lock().spacing + if is_by_inbox { INBOX_RESEND } else { PEER_RESEND };
        let handed = {
            let mut queue = head.queue.lock();
            let waited = queue.waited().unwrap_or_default();
            sent.take_if(|sent| {
                (sent.sequencer, sent.is_by_inbox) != (sequencer, is_by_inbox)
                    || sent.since.elapsed().min(waited) > patience
            });
            queue.hand_over(&state, sent.as_ref().map(|sent| sent.until))
        };
        drop(state);
        let Some(last) = handed.last().map(|last| last.submission.clone()) else {
            head.rest(&mut stirred).await;
            continue;
        };
        let parcel = SubmissionBatch::pack(&handed);
        let is_taken = match way {
            Way::Peer(sequencer) => peers::forward(&head, &sequencer, parcel).await,
            Way::Inbox => inbox::post(&head, &last, parcel).await,
        };
        if is_taken {
            let since = sent.map_or_else(Instant::now, |sent| sent.since);
            sent = Some(Sent { sequencer, is_by_inbox, until: (last.session.id, last.number + 1), since });
            backoff = Backoff::default();
        } else {
            let _ = head.unless_deposed(sequencer, backoff.pause(head.host())).await;
        }
    }
}

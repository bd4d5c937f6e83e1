//! Sends the process's submissions to the sequencer, directly or through the inbox, again and again until the chain
//! shows their outcomes.

use std::sync::Arc;
use std::time::Duration;

use siltlog_metadata::{NodeId, NodeInfo, State, SubmissionBatch};
use siltlog_store::Backoff;
use tokio::time::Instant;

use super::inbox;
use crate::node::ForwardOutcome;
use crate::pipeline::Pipeline;
use crate::submissions::queue::SubmissionId;
use crate::submissions::route::CommitRoute;

/// How submissions get to the sequencer.
enum Transport {
    Peer(Arc<NodeInfo>),
    Inbox,
}

/// How far the submissions have been sent, and where to.
struct Progress {
    sequencer: NodeId,
    is_by_inbox: bool,
    /// The first submission that has not been sent.
    next: SubmissionId,
    /// When the first batch was accepted.
    began_at: Instant,
}

const LOSSES_BEFORE_INBOX: u32 = 3;
const PEER_RESEND_TIMEOUT: Duration = Duration::from_secs(1);
const INBOX_RESEND_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn start(pipeline: &Arc<Pipeline>) {
    pipeline.background().spawn(forward_forever(pipeline.clone()));
}

async fn forward_forever(pipeline: Arc<Pipeline>) {
    let mut wakeups = pipeline.wakeups();
    let (mut progress, mut backoff) = (None::<Progress>, Backoff::default());
    loop {
        wakeups.mark_unchanged();
        inbox::delete_settled(&pipeline);
        let state = pipeline.snapshot();
        let sequencer = state.sequencer().map(|sequencer| sequencer.id);
        let Some((transport, sequencer)) = choose_transport(&pipeline, &state).zip(sequencer) else {
            drop(state);
            pipeline.wait_for_work(&mut wakeups).await;
            continue;
        };
        let is_by_inbox = matches!(transport, Transport::Inbox);
        let spacing = pipeline.pacing().spacing();
        let submissions = pipeline.next_to_forward(&state, |ready_for| {
            progress.take_if(|progress| {
                (progress.sequencer, progress.is_by_inbox) != (sequencer, is_by_inbox)
                    || progress.is_overdue(Instant::now(), ready_for, spacing)
            });
            progress.as_ref().map(|progress| progress.next)
        });
        drop(state);
        let Some(last) = submissions.last().map(|last| last.submission.clone()) else {
            pipeline.wait_for_work(&mut wakeups).await;
            continue;
        };
        let batch = SubmissionBatch::pack(&submissions);
        let is_accepted = match transport {
            Transport::Peer(sequencer) => send_to_peer(&pipeline, &sequencer, batch).await,
            Transport::Inbox => inbox::put(&pipeline, &last, batch).await,
        };
        if is_accepted {
            let began_at = progress.map_or_else(Instant::now, |progress| progress.began_at);
            progress = Some(Progress { sequencer, is_by_inbox, next: (last.session.id, last.number + 1), began_at });
            backoff = Backoff::default();
        } else {
            let _ = pipeline.while_sequencer_is(sequencer, backoff.pause(pipeline.host())).await;
        }
    }
}

/// Returns `None` if the submissions are left to this process's committer alone.
fn choose_transport(pipeline: &Pipeline, state: &State) -> Option<Transport> {
    match pipeline.route(state) {
        CommitRoute::Forward(sequencer) => Some(Transport::Peer(sequencer)),
        CommitRoute::Inbox => Some(Transport::Inbox),
        CommitRoute::Race if pipeline.activity().losses_since_win() >= LOSSES_BEFORE_INBOX => Some(Transport::Inbox),
        CommitRoute::Race | CommitRoute::Sequence | CommitRoute::Claim { .. } => None,
    }
}

/// Returns whether the sequencer accepted the batch.
async fn send_to_peer(pipeline: &Pipeline, sequencer: &NodeInfo, batch: SubmissionBatch) -> bool {
    let Some(client) = pipeline.sequencer_client() else { return false };
    let call = client.forward(sequencer, &pipeline.snapshot(), batch);
    let outcome = pipeline.while_sequencer_is(sequencer.id, call).await;
    if outcome == Some(ForwardOutcome::Failed) {
        pipeline.wake();
    }
    outcome == Some(ForwardOutcome::Accepted)
}

impl Progress {
    /// Whether the first submission has gone without an outcome for so long that everything must be sent again.
    fn is_overdue(&self, now: Instant, ready_for: Duration, spacing: Duration) -> bool {
        let timeout = spacing + if self.is_by_inbox { INBOX_RESEND_TIMEOUT } else { PEER_RESEND_TIMEOUT };
        (now - self.began_at).min(ready_for) > timeout
    }
}

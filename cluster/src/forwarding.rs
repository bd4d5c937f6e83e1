//! Carries a writer's submissions to the sequencer. The manifest decides what to send, and when to send it again.

use futures_util::future::BoxFuture;
use siltlog_manifest::{ForwardOutcome, SequencerClient, SequencerContact};
use siltlog_metadata::{NodeId, NodeInfo, State, SubmissionBatch};

use crate::context::NodeContext;
use crate::network::PeerError;
use crate::peers::{CALL_TIMEOUT, Peers};
use crate::protocol::membership::{ForwardRequest, LastCommit, PeerMessage};

impl SequencerClient for Peers {
    fn contact(&self, sequencer: NodeId) -> SequencerContact {
        Peers::contact(self, sequencer)
    }

    fn forward<'a>(
        &'a self,
        sequencer: &'a NodeInfo,
        state: &State,
        batch: SubmissionBatch,
    ) -> BoxFuture<'a, ForwardOutcome> {
        let request = ForwardRequest { sender: self.me().id, last_commit: LastCommit::of(state), batch };
        Box::pin(async move {
            match self.call(sequencer, PeerMessage::Forward(request), CALL_TIMEOUT).await {
                Ok(PeerMessage::Accepted(true)) => ForwardOutcome::Accepted,
                Ok(_) => ForwardOutcome::Declined,
                Err(error) => {
                    self.record_miss(sequencer.id, &error);
                    ForwardOutcome::Failed
                }
            }
        })
    }
}

/// Gives a peer's submissions to this node's manifest, and returns whether it took them.
pub(crate) async fn answer(context: &NodeContext, request: ForwardRequest) -> Result<bool, PeerError> {
    context.check_last_commit(request.last_commit).await?;
    let submissions = request.batch.unpack().map_err(|_| PeerError::not_understood())?;
    // A writer joins through the bucket, so being listed shows that its segments are in this one.
    Ok(context.manifest().snapshot().is_listed(request.sender) && context.manifest().accept_forwarded(submissions))
}

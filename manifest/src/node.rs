//! What the manifest needs from the cluster when its process is a node, and not a one-off command.
//!
//! All of it decides only how fast submissions land. Without it, processes still meet in the bucket.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use siltlog_metadata::{NodeId, NodeInfo, State, SubmissionBatch};
use tokio::time::Instant;

/// Describes the node that a manifest belongs to.
pub struct AttachOptions {
    pub me: Arc<NodeInfo>,
    /// The time between this node's commits while it is the sequencer for other writers.
    pub flush_interval: Duration,
    /// The memory budget for the submissions that other processes forward to this node.
    pub forwarded_bytes: usize,
    pub client: Arc<dyn SequencerClient>,
}

/// How the manifest reaches the sequencer.
///
/// The manifest keeps its client for good. So a client must hold neither a [`crate::Manifest`] nor a
/// [`crate::NodeHandle`], or that cycle of references would never be freed.
pub trait SequencerClient: Send + Sync {
    /// Tells how the calls to `sequencer` have gone. This is asked for every segment, so it must be quick.
    fn contact(&self, sequencer: NodeId) -> SequencerContact;

    /// Sends `batch` to `sequencer`. `state` is this node's, by which the sequencer checks that the two have one store.
    fn forward<'a>(
        &'a self,
        sequencer: &'a NodeInfo,
        state: &State,
        batch: SubmissionBatch,
    ) -> BoxFuture<'a, ForwardOutcome>;
}

/// How this node's calls to the sequencer have gone.
#[derive(Debug, Clone, Copy)]
pub struct SequencerContact {
    pub reachability: Reachability,
    /// When the sequencer last answered, if it ever has.
    pub answered_at: Option<Instant>,
}

/// Whether a peer answers this node's calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reachability {
    /// The peer has not missed enough calls since its last answer to be doubted, or has not been called yet.
    Answering,
    /// Calls to the peer time out, or show that it does not have this store.
    Silent,
    /// Nothing listens at the peer's address, or another node does.
    Gone,
    /// The peer is alive, but has another secret or version.
    Refusing,
}

/// What came of sending submissions to the sequencer. Only the chain shows whether they land.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ForwardOutcome {
    Accepted,
    /// The node answered, but has no room, is not the sequencer, or does not list this writer.
    Declined,
    /// The call failed, which may have changed what [`SequencerClient::contact`] says.
    Failed,
}

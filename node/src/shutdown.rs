//! The order in which a stopping node lets its Kafka clients go, so that no record is repeated, reordered or failed.
//!
//! 1. Connections start no more requests, and answer those that they have started. They stay open, and so does the
//!    port. While the node is in Metadata, a client that lost its connection would use up its retries here, and sarama
//!    has only three.
//! 2. The port closes, and then all connections close together. Clients queue their unanswered requests again.
//! 3. Only then may a writer leave Metadata. librdkafka hangs up on a node that is not listed and resends what that
//!    node has not answered, and any client would send newer records to a partition's new node ahead of the unanswered
//!    ones.

use std::time::Duration;

use siltlog_writer::Writer;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// Tells a node's listeners and connections how far its shutdown has come, and waits for them at each step.
#[derive(Clone, Default)]
pub struct Shutdown {
    begun: CancellationToken,
    /// The connections that have yet to answer a request which they have started.
    answering: TaskTracker,
    close_ports: CancellationToken,
    open_ports: TaskTracker,
    close_connections: CancellationToken,
    /// The connections whose clients may still count on an answer from this node.
    open_connections: TaskTracker,
}

/// How long clients that do not read their answers can delay step 2, both before and after the last append has its
/// outcome.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long clients that do not close their end can delay step 3. This is well within sarama's retries.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(150);

impl Shutdown {
    /// A token that is cancelled when step 1 begins. Cancelling it affects only its holder.
    pub fn token(&self) -> CancellationToken {
        self.begun.child_token()
    }

    pub fn has_begun(&self) -> bool {
        self.begun.is_cancelled()
    }

    /// A listener holds this token until it has closed its port, which it does when [`Self::may_close_port`] resolves.
    pub fn register_port(&self) -> TaskTrackerToken {
        self.open_ports.token()
    }

    pub async fn may_close_port(&self) {
        self.close_ports.cancelled().await;
    }

    /// A connection holds the first token until its client has its answers. It holds the second until its client has no
    /// unanswered requests here.
    pub fn register_connection(&self) -> (TaskTrackerToken, TaskTrackerToken) {
        (self.answering.token(), self.open_connections.token())
    }

    /// Resolves at once unless the node is stopping, and then at step 2.
    pub async fn may_close_connection(&self) {
        if self.has_begun() {
            self.close_connections.cancelled().await;
        }
    }

    pub(crate) fn begin(&self) {
        self.begun.cancel();
    }

    /// Waits for the end of step 1, however long the store takes, and then carries out step 2.
    pub(crate) async fn close_connections(&self, writer: &Writer) {
        self.answering.close();
        let overdue = async {
            sleep(ANSWER_TIMEOUT).await;
            writer.drain().await;
            sleep(ANSWER_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            () = self.answering.wait() => {}
            () = overdue => {}
        }
        self.close_ports.cancel();
        self.open_ports.close();
        self.open_ports.wait().await;
        self.close_connections.cancel();
        self.open_connections.close();
        let _ = timeout(CLOSE_TIMEOUT, self.open_connections.wait()).await;
    }
}

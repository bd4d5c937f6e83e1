//! The order in which a stopping node lets its Kafka clients go, so that they repeat, reorder and fail no record.
//!
//! 1. Connections start no more requests, and answer those that they have started. They stay open, and so does the port:
//!    while the node is in Metadata, a client that lost its connection would use up its retries here, and sarama has only
//!    three.
//! 2. All connections close together, and clients queue their unanswered requests again.
//! 3. Only then may the node leave Metadata. librdkafka hangs up on a node that is not listed and resends what that has
//!    not answered, and any client would send newer records to a partition's new node ahead of the unanswered ones.

use std::time::Duration;

use siltlog_writer::Writer;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub(super) struct Shutdown {
    stop: CancellationToken,
    answering: TaskTracker,
    close: CancellationToken,
    open: TaskTracker,
}

/// How long clients that do not read their answers can delay step 2, before and after the last append has its outcome.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long clients that do not close their end can delay step 3. It is well within sarama's retries.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(150);

impl Shutdown {
    pub fn new(stop: CancellationToken) -> Self {
        Self { stop, answering: TaskTracker::new(), close: CancellationToken::new(), open: TaskTracker::new() }
    }

    /// A connection holds the first token until its client has its answers, and the second until the client has no unanswered
    /// requests here.
    pub fn register(&self) -> (TaskTrackerToken, TaskTrackerToken) {
        (self.answering.token(), self.open.token())
    }

    pub fn has_begun(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Waits for step 2, if the node is stopping.
    pub async fn may_close(&self) {
        if self.stop.is_cancelled() {
            self.close.cancelled().await;
        }
    }

    /// Waits for the end of step 1, however long the store takes.
    pub async fn answered(&self, writer: &Writer) {
        self.answering.close();
        let overdue = async {
            sleep(ANSWER_TIMEOUT).await;
            writer.drain().await;
            sleep(ANSWER_TIMEOUT).await;
        };
        tokio::select! {
            () = self.answering.wait() => {}
            () = overdue => {}
        }
    }

    /// Carries out step 2.
    pub async fn close(&self) {
        self.close.cancel();
        self.open.close();
        let _ = timeout(CLOSE_TIMEOUT, self.open.wait()).await;
    }
}

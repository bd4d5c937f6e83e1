//! The inbox: the way to a busy sequencer for a process that can reach only the bucket. Each object in it is a batch of
//! submissions.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use siltlog_metadata::{Submission, SubmissionBatch};
use siltlog_store::StoreError;
use tokio::time::{Instant, sleep};

use crate::chain::envelope::{self, SUBMISSION_BATCH_MAGIC, rejected};
use crate::chain::keys;
use crate::error::ManifestError;
use crate::pipeline::Pipeline;

/// The inbox is seldom listed, because a listing costs as much as a PUT.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The interval after an object was found. Its sender is likely to send the next as soon as that one has landed.
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(200);
const FAST_POLL_PERIOD: Duration = Duration::from_secs(3);
/// With fewer commits than this between polls, other processes can easily win a slot for themselves.
const BUSY_WINS: u32 = 2;
const PARALLEL_READS: usize = 4;

/// Puts `batch` in the inbox, and returns whether it is there. `last` is the last submission in it.
pub(crate) async fn put(pipeline: &Pipeline, last: &Submission, batch: SubmissionBatch) -> bool {
    let key = keys::inbox_object(last.session.epoch, pipeline.host().random());
    let body = [envelope::encode(SUBMISSION_BATCH_MAGIC, pipeline.snapshot().format_level().0, &batch)];
    let write = async {
        let outcome = pipeline.store().upload(&key, &body).await;
        pipeline.inbox_objects().record(key, last);
        outcome.inspect_err(|error| pipeline.report(error)).is_ok()
    };
    pipeline.background().track_write(write).await
}

/// Deletes this process's inbox objects that are settled, since a sequencer that has gone idle would not.
pub(crate) fn delete_settled(pipeline: &Pipeline) {
    pipeline.background().delete(pipeline.inbox_objects().take_settled(&pipeline.snapshot()));
}

/// Runs in every writer, but lists the inbox only while that writer is a busy sequencer.
pub(crate) async fn poll_forever(pipeline: Arc<Pipeline>) {
    let mut found_at = None::<Instant>;
    loop {
        let expects_more = found_at.is_some_and(|at| at.elapsed() < FAST_POLL_PERIOD);
        sleep(if expects_more { FAST_POLL_INTERVAL } else { POLL_INTERVAL }).await;
        let is_busy = pipeline.activity().take_recent_wins() >= BUSY_WINS;
        if (is_busy || expects_more) && pipeline.is_sequencer(&pipeline.snapshot()) {
            match drain(&pipeline).await {
                Ok(true) => found_at = Some(Instant::now()),
                Ok(false) => {}
                Err(error) => pipeline.report(&error),
            }
        }
    }
}

/// Takes what is in the inbox and deletes it. Returns whether anything was taken.
async fn drain(pipeline: &Pipeline) -> Result<bool, StoreError> {
    let store = pipeline.store();
    let listed = store.list(keys::INBOX, "").await?.into_iter().filter(|key| keys::parse_inbox_object(key).is_some());
    let reads = listed.map(|key| async move { take(pipeline, &key).await.then_some(key) });
    let reads = futures_util::stream::iter(reads.collect::<Vec<_>>()).buffered(PARALLEL_READS);
    let taken: Vec<String> = reads.collect::<Vec<_>>().await.into_iter().flatten().collect();
    store.delete(&taken).await?;
    Ok(!taken.is_empty())
}

/// Returns whether the object may be deleted. That loses nothing, since its sender writes another if no outcome
/// follows.
async fn take(pipeline: &Pipeline, key: &str) -> bool {
    let Ok(Some(bytes)) = pipeline.store().get(key).await else { return false };
    let batch: Result<SubmissionBatch, ManifestError> = envelope::decode(key, SUBMISSION_BATCH_MAGIC, &bytes);
    match batch.and_then(|batch| batch.unpack().map_err(|why| rejected(key, why))) {
        Ok(submissions) => pipeline.accept_forwarded(submissions),
        Err(error) => {
            let why = if matches!(error, ManifestError::Upgrade { .. }) {
                error.to_string()
            } else {
                format!("{key} is damaged")
            };
            tracing::warn!("{why}; its sender will have to commit for itself");
            true
        }
    }
}

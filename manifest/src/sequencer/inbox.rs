//! The way to a busy sequencer for those who have only the bucket. Each object in the inbox, a **letter**, is a parcel.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use siltlog_metadata::wire::SubmissionBatch;
use siltlog_metadata::{Session, Submission};
use siltlog_store::StoreError;
use tokio::time::Instant;

use super::head::Head;
use crate::ManifestError;
use crate::chain::envelope::{self, PARCEL_MAGIC, rejected};
use crate::chain::keys;

/// One that this process has posted.
pub(super) struct Letter {
    key: String,
    session: Session,
    last_number: u64,
}

/// A listing costs as much as a PUT.
const LOOK_SPACING: Duration = Duration::from_secs(2);
/// Whoever has sent one letter is likely to send the next as soon as that has landed.
const EAGER_SPACING: Duration = Duration::from_millis(200);
const EAGERNESS: Duration = Duration::from_secs(3);
/// With fewer commits than this between looks, others have no trouble winning a slot for themselves.
const BUSY_WINS: u32 = 2;
const PARALLEL_LETTERS: usize = 4;

/// Returns whether the letter is in the bucket. `last` is the last submission in it.
pub(super) async fn post(head: &Head, last: &Submission, parcel: SubmissionBatch) -> bool {
    let key = keys::letter(last.session.epoch, head.host().random());
    let body = [envelope::seal(PARCEL_MAGIC, head.snapshot().format_level().0, &parcel)];
    let (store, letter) =
        (head.chain.store(), Letter { key: key.clone(), session: last.session, last_number: last.number });
    let posting = async {
        let outcome = store.upload(&key, &body).await;
        head.letters.lock().push(letter);
        outcome.inspect_err(|error| head.report(error)).is_ok()
    };
    head.chores.track_future(posting).await
}

/// Deletes our letters that are settled, since a sequencer that has gone quiet would not.
pub(super) fn withdraw(head: &Head) {
    let state = head.snapshot();
    let is_settled = |letter: &mut Letter| state.has_passed(letter.session, letter.last_number);
    let settled: Vec<String> = head.letters.lock().extract_if(.., is_settled).map(|letter| letter.key).collect();
    if !settled.is_empty() {
        let store = head.chain.store().clone();
        // If this fails they are the collector's.
        head.spawn(head.chores.track_future(async move { drop(store.delete(&settled).await) }));
    }
}

/// Runs in every writer, and looks only while that is a busy sequencer.
pub(super) async fn empty_for_ever(head: Arc<Head>) {
    let mut found_at = None::<Instant>;
    loop {
        let is_eager = found_at.is_some_and(|at| at.elapsed() < EAGERNESS);
        tokio::time::sleep(if is_eager { EAGER_SPACING } else { LOOK_SPACING }).await;
        let is_busy = std::mem::take(&mut head.rhythm.lock().wins) >= BUSY_WINS;
        if (is_busy || is_eager) && head.is_sequencer(&head.snapshot()) {
            match empty(&head).await {
                Ok(true) => found_at = Some(Instant::now()),
                Ok(false) => {}
                Err(error) => head.report(&error),
            }
        }
    }
}

/// Returns whether there was anything to take.
async fn empty(head: &Head) -> Result<bool, StoreError> {
    let store = head.chain.store();
    let listed = store.list(keys::INBOX, "").await?.into_iter().filter(|key| keys::parse_letter(key).is_some());
    let takings = listed.map(|key| async move { take(head, &key).await.then_some(key) });
    let takings = futures_util::stream::iter(takings.collect::<Vec<_>>()).buffered(PARALLEL_LETTERS);
    let taken: Vec<String> = takings.collect::<Vec<_>>().await.into_iter().flatten().collect();
    store.delete(&taken).await?;
    Ok(!taken.is_empty())
}

/// Returns whether the letter is done with. Its sender posts another if no outcome follows.
async fn take(head: &Head, key: &str) -> bool {
    let Ok(Some(bytes)) = head.chain.store().get(key).await else { return false };
    let parcel: Result<SubmissionBatch, ManifestError> = envelope::open(key, PARCEL_MAGIC, &bytes);
    match parcel.and_then(|parcel| parcel.unpack().map_err(|why| rejected(key, why))) {
        Ok(handed) => head.admit(handed),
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

use std::sync::Arc;

use siltlog_manifest::Manifest;
use siltlog_metadata::State;
use siltlog_reader::ReadError;

/// Makes a report, and again from a newer state if a compactor has collected what it was reading.
pub async fn with_steady_index<T, F: Future<Output = Result<T, ReadError>>>(
    manifest: &Manifest,
    report: impl Fn(Arc<State>) -> F,
) -> Result<T, ReadError> {
    loop {
        let state = manifest.snapshot();
        let floor = state.floor();
        let outcome = report(state).await;
        if !matches!(outcome, Err(ReadError::Damaged { .. })) || manifest.sync().await?.floor() <= floor {
            return outcome;
        }
    }
}

//! Lets a report survive a compactor that collects objects while the report is reading them.

use std::sync::Arc;

use siltlog_manifest::Manifest;
use siltlog_metadata::State;
use siltlog_reader::ReadError;

/// Runs `report` on the current state. If it finds an object damaged or missing and the floor has risen since, a
/// compactor may have collected that object, so it runs again on the newer state.
pub async fn retry_if_collected<T, F: Future<Output = Result<T, ReadError>>>(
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

//! Stages the files of one attempt at a destination.

use std::sync::atomic::{AtomicU32, Ordering};

use parquet::file::metadata::KeyValue;
use siltlog_store::Store;

use super::keys::{UPLOADS_FOLDER, staged_key};
use super::{Attempt, Destination};
use crate::table::{Partitioning, Period, RUN_KEY};
use crate::write::FileTarget;

/// Gives each file its final key, and uploads it under the staged name for that.
pub(crate) struct StagingArea {
    store: Store,
    attempt: Attempt,
    partitioning: Partitioning,
    file_count: AtomicU32,
}

impl Destination {
    pub(crate) fn staging_area(&self, attempt: &Attempt, partitioning: Partitioning) -> StagingArea {
        StagingArea { store: self.store.clone(), attempt: attempt.clone(), partitioning, file_count: 0.into() }
    }
}

impl FileTarget for StagingArea {
    fn store(&self) -> &Store {
        &self.store
    }

    fn next_key(&self, period: Period) -> String {
        self.attempt.file_key(self.partitioning, period, self.file_count.fetch_add(1, Ordering::Relaxed))
    }

    fn upload_key(&self, key: &str) -> String {
        staged_key(key)
    }

    fn uploads_folder(&self) -> String {
        UPLOADS_FOLDER.into()
    }

    fn footer(&self) -> Option<KeyValue> {
        Some(KeyValue::new(RUN_KEY.into(), self.attempt.run.to_string()))
    }
}

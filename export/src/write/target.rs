//! Says where a writer's files go. An export stages them under other names, and a table writes them in place.

use parquet::file::metadata::{KeyValue, ParquetMetaData};
use siltlog_store::Store;

use crate::table::Period;

/// Names the files of one attempt, and is told of each that is complete.
pub trait FileTarget: Send + Sync {
    fn store(&self) -> &Store;

    /// Returns the key of a new file for the rows of `period`.
    fn next_key(&self, period: Period) -> String;

    /// The key that the file `key` is uploaded to.
    fn upload_key(&self, key: &str) -> String {
        key.to_owned()
    }

    /// The folder for the notes of unfinished multipart uploads.
    fn uploads_folder(&self) -> String;

    /// What each file's footer has beside the description of its columns.
    fn footer(&self) -> Option<KeyValue> {
        None
    }

    /// Is called when a file's footer has been written, before the end of its upload.
    fn on_file(&self, _key: &str, _period: Period, _size_bytes: u64, _metadata: &ParquetMetaData) {}
}

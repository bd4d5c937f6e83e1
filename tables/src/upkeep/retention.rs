//! Finds the files that have rows past a table's own retention.
//!
//! A record without a timestamp is dated 1969, and nothing says how old it is. So rows dated before 1970 never expire.

use std::ops::RangeInclusive;
use std::sync::Arc;

use siltlog_export::write::RowEdit;

use crate::columns::TableColumns;
use crate::storage::DataFile;
use crate::sync::RewriteJob;

/// A file that also has rows to keep is rewritten once a row is overdue by one part in this many of the retention.
const SLACK_SHARE: i64 = 10;
/// With this much slack, a day's file expires whole and is never rewritten.
const MAX_SLACK_MS: i64 = 24 * 60 * 60 * 1000;

/// Returns the files whose rows have all expired, and the jobs that take the expired rows out of others.
pub(super) fn plan<'a>(
    files: &[&'a DataFile],
    columns: &TableColumns,
    retention_ms: i64,
    cutoff_ms: i64,
) -> (Vec<&'a DataFile>, Vec<RewriteJob>) {
    let overdue_ms = cutoff_ms.saturating_sub((retention_ms / SLACK_SHARE).min(MAX_SLACK_MS));
    let (mut dropped, mut jobs, unexpired) = (Vec::new(), Vec::new(), cutoff_ms.max(0)..=i64::MAX);
    for file in files.iter().copied() {
        match columns.times_ms(file) {
            None | Some([_, ..0]) => {}
            // The two kinds of row are parted, because the file's bounds would hide when the dated ones expire.
            Some([..0, _]) => jobs.extend([keeping(file, i64::MIN..=-1), keeping(file, unexpired.clone())]),
            Some([_, max_ms]) if max_ms < cutoff_ms => dropped.push(file),
            Some([min_ms, _]) if min_ms < overdue_ms => jobs.push(keeping(file, unexpired.clone())),
            Some(_) => {}
        }
    }
    (dropped, jobs)
}

pub(super) fn is_undated(file: &DataFile, columns: &TableColumns) -> bool {
    columns.times_ms(file).is_some_and(|[_, max_ms]| max_ms < 0)
}

fn keeping(file: &DataFile, times_ms: RangeInclusive<i64>) -> RewriteJob {
    let edit: Arc<RowEdit> =
        Arc::new(move |row, keep| if times_ms.contains(&row.record.timestamp_ms) { keep(row) } else { Ok(()) });
    RewriteJob { files: vec![file.clone()], edit: Some(edit) }
}

//! Builds and parses the keys of the objects at a destination. These keys are part of the stored format.

use crate::table::{Partitioning, Period};

/// One attempt to commit a run. Several processes may attempt the same run number, and at most one succeeds.
#[derive(Debug, Clone)]
pub(crate) struct Attempt {
    pub run: u64,
    /// 16 random hex digits, which keep the files of competing attempts apart.
    pub id: String,
}

/// The folder that holds an export's own state. Most query engines skip names that begin with `_`.
pub const STATE_FOLDER: &str = "_siltlog";
/// The folder of the ledgers. Every export has it, so it also tells an export from any other folder.
pub const LEDGER_FOLDER: &str = "_siltlog/runs";
/// Holds the newest ledger, as a Parquet file with no rows, once its run's files are in place.
pub(super) const PUBLISHED_FOLDER: &str = "_siltlog/published";
/// Holds files that have been written but not yet moved to their final keys.
pub(super) const STAGED_FOLDER: &str = "_siltlog/staged";
/// Holds the ids of unfinished multipart uploads, so that a later run can abort them.
pub(super) const UPLOADS_FOLDER: &str = "_siltlog/uploads";

impl Attempt {
    /// Returns the final key of this attempt's data file `number`.
    pub fn file_key(&self, partitioning: Partitioning, period: Period, number: u32) -> String {
        format!("{}{}{number:05}.parquet", partitioning.folder(period), self.prefix())
    }

    /// Returns what the names of all this attempt's files begin with.
    pub(super) fn prefix(&self) -> String {
        format!("part-{:06}-{}-", self.run, self.id)
    }
}

pub(super) fn ledger_key(run: u64) -> String {
    format!("{LEDGER_FOLDER}/{run:010}.json")
}

pub(super) fn run_of_ledger(key: &str) -> Option<u64> {
    key.strip_prefix(LEDGER_FOLDER)?
        .strip_prefix('/')?
        .strip_suffix(".json")?
        .parse()
        .ok()
        .filter(|run| ledger_key(*run) == key)
}

/// Returns the key of a published ledger. Its folders are named like those of the data files; otherwise an engine that
/// reads it would drop the columns that come from folder names.
pub(super) fn published_key(run: u64, partitioning: Partitioning) -> String {
    format!("{PUBLISHED_FOLDER}/{}{run:010}.parquet", partitioning.folder(partitioning.period(0)))
}

pub(super) fn run_of_published(key: &str) -> Option<u64> {
    key.rsplit('/').next()?.strip_suffix(".parquet")?.parse().ok()
}

/// Returns the key under which the data file `key` is staged.
pub(super) fn staged_key(key: &str) -> String {
    format!("{STAGED_FOLDER}/{}", key.rsplit('/').next().unwrap_or(key).trim_end_matches(".parquet"))
}

/// Returns the run that wrote a data file, whether it is staged or in place. Other tools' files also begin with
/// `part-`, so the name must hold an attempt id too.
pub(crate) fn run_of_file(key: &str) -> Option<u64> {
    let mut parts = key.rsplit('/').next()?.strip_prefix("part-")?.split('-');
    let (run, attempt) = (parts.next()?, parts.next()?);
    run.parse().ok().filter(|_| attempt.len() == 16 && attempt.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Whether `key` has exactly the form of [`Attempt::file_key`]. A copy that a user has made beside a data file does
/// not, so it is never rewritten or deleted.
pub(super) fn is_data_file(key: &str, partitioning: Partitioning) -> bool {
    let (folder, name) = key.rsplit_once('/').unwrap_or(("", key));
    let number = name.strip_suffix(".parquet").and_then(|name| name.splitn(4, '-').nth(3)).unwrap_or_default();
    partitioning.depth_of(folder) == Some(partitioning.columns().len())
        && run_of_file(key).is_some()
        && number.parse::<u32>().is_ok_and(|parsed| format!("{parsed:05}") == number)
}

/// Whether `key` may exist in a destination that counts as empty: it is the export's own state, or something that a
/// file manager or a file system leaves in an empty folder.
pub(super) fn is_ignorable(key: &str) -> bool {
    key.split('/')
        .next()
        .is_some_and(|top| top == STATE_FOLDER || top == "lost+found" || top.starts_with('.') || top.is_empty())
}

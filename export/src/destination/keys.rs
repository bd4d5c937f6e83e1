//! The names of the objects at a destination.

use crate::table::{Partitioning, Period};

/// One try at making a run.
#[derive(Debug, Clone)]
pub(crate) struct Attempt {
    pub run: u64,
    pub id: String,
}

/// Most query engines pass over names that begin with `_`.
const OURS: &str = "_siltlog";
/// Every export has this folder.
pub const LEDGERS: &str = "_siltlog/runs";
pub(super) const PUBLISHED: &str = "_siltlog/published";
pub(super) const STAGED: &str = "_siltlog/staged";
pub(super) const NOTES: &str = "_siltlog/uploads";

impl Attempt {
    pub fn file_key(&self, partitioning: Partitioning, period: Period, number: u32) -> String {
        format!("{}{}{number:05}.parquet", partitioning.folder(period), self.prefix())
    }

    pub(super) fn prefix(&self) -> String {
        format!("part-{:06}-{}-", self.run, self.id)
    }
}

pub(super) fn ledger_key(run: u64) -> String {
    format!("{LEDGERS}/{run:010}.json")
}

pub(super) fn run_of_ledger(key: &str) -> Option<u64> {
    key.strip_prefix(LEDGERS)?
        .strip_prefix('/')?
        .strip_suffix(".json")?
        .parse()
        .ok()
        .filter(|run| ledger_key(*run) == key)
}

/// Its folders are named like those of the data, or engines that read it would drop the columns that folders give.
pub(super) fn published_key(run: u64, partitioning: Partitioning) -> String {
    format!("{PUBLISHED}/{}{run:010}.parquet", partitioning.folder(partitioning.period(0)))
}

pub(super) fn run_of_published(key: &str) -> Option<u64> {
    key.rsplit('/').next()?.strip_suffix(".parquet")?.parse().ok()
}

pub(super) fn staged_key(key: &str) -> String {
    format!("{STAGED}/{}", key.rsplit('/').next().unwrap_or(key).trim_end_matches(".parquet"))
}

/// Of a file in place or staged. Other tools' files also begin with `part-`, so the attempt must be there too.
pub(crate) fn run_of_file(key: &str) -> Option<u64> {
    let mut parts = key.rsplit('/').next()?.strip_prefix("part-")?.split('-');
    let (run, attempt) = (parts.next()?, parts.next()?);
    run.parse().ok().filter(|_| attempt.len() == 16 && attempt.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Whether it has just the form of [`Attempt::file_key`]. A copy that somebody has made beside it has not.
pub(super) fn is_data(key: &str, partitioning: Partitioning) -> bool {
    let (folder, name) = key.rsplit_once('/').unwrap_or(("", key));
    let number = name.strip_suffix(".parquet").and_then(|name| name.splitn(4, '-').nth(3)).unwrap_or_default();
    partitioning.depth_of(folder) == Some(partitioning.columns().len())
        && run_of_file(key).is_some()
        && number.parse::<u32>().is_ok_and(|parsed| format!("{parsed:05}") == number)
}

/// Ours, or what a file manager or a file system leaves in an empty folder.
pub(super) fn is_hidden(key: &str) -> bool {
    key.split('/')
        .next()
        .is_some_and(|top| top == OURS || top == "lost+found" || top.starts_with('.') || top.is_empty())
}

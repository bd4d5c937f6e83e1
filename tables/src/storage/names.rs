//! The names of a table's files. No folder is named like `date=…`, because engines would make a column of it, in place
//! of any real column of that name.

use std::sync::Arc;

use parking_lot::Mutex;
use siltlog_export::{Partitioning, Period};
use siltlog_store::Host;

use super::{TableStore, TableVersion};

/// One try at committing a version. Its clones share the list of the names that it has given out.
#[derive(Debug, Clone)]
pub struct Attempt {
    pub version: u64,
    /// A random number, which is also the id of the attempt's snapshot.
    pub id: i64,
    state: Arc<Mutex<AttemptState>>,
}

#[derive(Debug, Default)]
struct AttemptState {
    paths: Vec<String>,
    /// Its metadata file has been sent, so it may be committed whatever the answer was.
    may_be_committed: bool,
}

/// What a file's name says about the attempt that wrote it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub version: u64,
    pub id: i64,
}

/// It holds data files and delete files.
pub(super) const DATA_FOLDER: &str = "data";
/// Manifests and manifest lists lie apart from the metadata files, so that a listing of those stays short.
pub(super) const MANIFESTS_FOLDER: &str = "manifests";
/// It holds side files, which only Siltlog reads.
pub(super) const KEYS_FOLDER: &str = "keys";
pub(super) const METADATA_FOLDER: &str = "metadata";
pub(super) const RETIRED_FOLDER: &str = "retired";
pub(super) const UPLOADS_FOLDER: &str = "uploads";
pub(super) const HINT_PATH: &str = "metadata/version-hint.text";

impl Attempt {
    /// Begins an attempt at the version after `base`.
    pub fn new(base: Option<&TableVersion>, host: &Host) -> Self {
        let version = base.map_or(0, |base| base.stored.version) + 1;
        Self { version, id: (host.random() as i64 & i64::MAX).max(1), state: Arc::default() }
    }

    pub(super) fn origin(&self) -> Origin {
        Origin { version: self.version, id: self.id }
    }

    /// Gives out a name that no other file has had. The label is only for people.
    pub(super) fn new_path(&self, folder: &str, label: &str, extension: &str) -> String {
        let paths = &mut self.state.lock().paths;
        let path = format!("{folder}/{label}-v{}-{:016x}-{}.{extension}", self.version, self.id, paths.len());
        paths.push(path.clone());
        path
    }

    /// Records that the attempt's metadata file is about to be sent.
    pub(super) fn begin_commit(&self) {
        let was_sent = std::mem::replace(&mut self.state.lock().may_be_committed, true);
        assert!(!was_sent, "about to commit an attempt twice");
    }

    /// Returns the names that were given out, or none if the attempt may have been committed.
    pub(super) fn discardable_paths(&self) -> Vec<String> {
        let state = self.state.lock();
        if state.may_be_committed { Vec::new() } else { state.paths.clone() }
    }
}

impl TableStore {
    /// Returns a new key for a data file of `period`.
    pub fn data_key(&self, attempt: &Attempt, partitioning: Partitioning, period: Period) -> String {
        let folder = partitioning.folder(period);
        let values = folder.split_terminator('/').filter_map(|part| Some(format!("{:0>2}", part.split_once('=')?.1)));
        let label = Vec::from_iter(values).join("T");
        self.key(&attempt.new_path(DATA_FOLDER, if label.is_empty() { "all" } else { &label }, "parquet"))
    }

    /// Returns a new key for a side file.
    pub fn side_key(&self, attempt: &Attempt) -> String {
        self.key(&attempt.new_path(KEYS_FOLDER, "keys", "bin"))
    }
}

impl Origin {
    /// Parses a path that [`Attempt::new_path`] gave out. Returns `None` for any other, which is not Siltlog's.
    pub fn of(path: &str) -> Option<Self> {
        let (folder, name) = path.split_once('/')?;
        let extension = match folder {
            DATA_FOLDER => ".parquet",
            MANIFESTS_FOLDER => ".avro",
            KEYS_FOLDER => ".bin",
            _ => return None,
        };
        let mut parts = name.strip_suffix(extension)?.rsplitn(4, '-');
        let (count, id, version, label) = (parts.next()?, parts.next()?, parts.next()?, parts.next()?);
        let is_label = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let origin = Self { version: parse_number(version.strip_prefix('v')?)?, id: i64::from_str_radix(id, 16).ok()? };
        (is_label && id.len() == 16 && parse_number(count).is_some()).then_some(origin)
    }
}

pub(super) fn metadata_path(version: u64) -> String {
    format!("{METADATA_FOLDER}/v{version}.metadata.json")
}

pub(super) fn version_of_metadata(path: &str) -> Option<u64> {
    let number = path.strip_prefix(METADATA_FOLDER)?.strip_prefix("/v")?.strip_suffix(".metadata.json")?;
    parse_number(number).filter(|version| *version > 0)
}

pub(super) fn retired_path(volume: u64) -> String {
    format!("{RETIRED_FOLDER}/{volume:010}")
}

/// Parses a number only as it is printed, and only if Iceberg's long can hold it.
fn parse_number(text: &str) -> Option<u64> {
    text.parse().ok().filter(|number: &u64| number.to_string() == text && *number < i64::MAX as u64)
}

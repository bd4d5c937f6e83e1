//! Where a table's files lie, and the steps that move it from one version to the next.
//!
//! A commit is the put-if-absent of `metadata/vN.metadata.json`. Every other file has in its name the version that it
//! was written for and the id of the *attempt* that wrote it, and can be committed only in that version. Versions come
//! in *volumes*, and a volume gets a `retired` marker before any of its metadata files is deleted.
//!
//! Invariant: a version counts only if its volume was not retired after its file was written or read. So a paused
//! process that takes a deleted file's name again changes nothing.
//!
//! Invariant: a file that has left the table never comes back. So a sweep that goes by any committed version, however
//! old, deletes nothing that a later one needs.

mod commit;
mod files;
mod hint;
mod load;
mod manifests;
mod names;
mod sweep;
#[cfg(test)]
mod tests;
mod versions;

use siltlog_metadata::tables::TABLES_FOLDER;
use siltlog_store::{Location, OpenError, OpenOptions, Store};

pub use self::commit::TableChange;
pub use self::files::{DataFile, DeleteFile};
pub use self::load::TableVersion;
pub use self::names::Attempt;
#[cfg(test)]
use self::sweep::SweepSummary;
pub use self::versions::{DROPPED_PROPERTY, ERASED_PROPERTY, StoredMetadata};
use crate::TableError;

/// The folder that holds one table. A *path* is relative to that folder, and a *key* to the store.
#[derive(Clone)]
pub struct TableStore {
    store: Store,
    /// What every key begins with: nothing, or a folder and its slash.
    prefix: String,
    url: String,
    volume_versions: u64,
}

const VOLUME_VERSIONS: u64 = 100;
const PARALLEL_REQUESTS: usize = 8;
const TINY_FILE_BYTES: usize = 4096;
/// Iceberg stores locations unescaped, and engines take other marks for parts of a URL or for wildcards.
const ALLOWED_MARKS: &str = " -_./+,=@~()";

/// Returns the URL of a store. It is the same however a directory was named when the store was opened.
pub fn store_url(log: &Store) -> String {
    log.directory_root().map_or_else(|| log.url().to_owned(), |root| format!("file://{}", root.display()))
}

impl TableStore {
    /// Opens the folder at `location`, or else the one for the table `name` in the log's store.
    pub async fn open(
        log: &Store,
        name: &str,
        location: Option<&str>,
        options: OpenOptions,
    ) -> Result<Self, TableError> {
        let (store, prefix) = match location {
            None => {
                // The store would escape any other name, and its key would then differ from its URL.
                let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
                if !is_plain || matches!(name, "" | "." | "..") {
                    return Err(TableError::Refused(format!("{name:?} cannot be the name of a table's folder")));
                }
                (log.clone(), format!("{TABLES_FOLDER}/{name}/"))
            }
            Some(location) => {
                let refuse = |error| match error {
                    OpenError::NoStore(url) => TableError::NoDirectory(url),
                    error => TableError::Refused(error.to_string()),
                };
                let parsed: Location = location.parse().map_err(refuse)?;
                check_url(location)?;
                (Store::open(&parsed, options, log.host().clone()).await.map_err(refuse)?, String::new())
            }
        };
        let url = format!("{}/{prefix}", store_url(&store)).trim_end_matches('/').to_owned();
        check_url(&url)?;
        Ok(Self { store, prefix, url, volume_versions: VOLUME_VERSIONS })
    }

    /// Changes the size of a volume. Every process that touches the table must use the same size.
    pub fn with_volume_size(self, versions: u64) -> Self {
        Self { volume_versions: versions, ..self }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The folder for the notes of multipart uploads.
    pub fn uploads_folder(&self) -> String {
        self.key(names::UPLOADS_FOLDER)
    }

    /// Whether the folder has no files at all.
    pub async fn is_vacant(&self) -> Result<bool, TableError> {
        Ok(match self.prefix.strip_suffix('/') {
            Some(folder) => self.store.list(folder, "").await?.is_empty(),
            None => self.store.find_key(|_| true).await?.is_none(),
        })
    }

    /// Returns the key of the file at `path`.
    pub fn key(&self, path: &str) -> String {
        format!("{}{path}", self.prefix)
    }

    /// Returns the path of one of the table's files, which stays the same if the table is moved.
    pub fn path<'a>(&self, key: &'a str) -> &'a str {
        key.strip_prefix(&self.prefix).expect("the key is one of this table's")
    }

    fn url_of(&self, path: &str) -> String {
        format!("{}/{path}", self.url)
    }

    /// Reads a file that a version refers to.
    async fn get(&self, path: &str) -> Result<bytes::Bytes, TableError> {
        self.store.get(&self.key(path)).await?.ok_or_else(|| TableError::Missing { key: self.url_of(path) })
    }

    /// Writes a file. A tiny one may use a directory's reserve, so that a full disk does not stop a table's deletion.
    async fn put(&self, path: &str, bytes: Vec<u8>) -> Result<(), TableError> {
        let (key, is_tiny, body) = (self.key(path), bytes.len() <= TINY_FILE_BYTES, [bytes.into()]);
        Ok(if is_tiny {
            self.store.upload_copy(&key, &body, None).await
        } else {
            self.store.upload(&key, &body).await
        }?)
    }
}

fn check_url(url: &str) -> Result<(), TableError> {
    let path = url.split_once("://").map_or(url, |(_, path)| path);
    match path.chars().find(|mark| !mark.is_alphanumeric() && !ALLOWED_MARKS.contains(*mark)) {
        None => Ok(()),
        Some(mark) => Err(TableError::Refused(format!(
            "query engines cannot read a table at {url:?}, because of the {mark:?} in it; give the table another place \
             with --to"
        ))),
    }
}

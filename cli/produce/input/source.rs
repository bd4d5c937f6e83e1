//! Finds the inputs that the command line names, and opens their bytes: stdin, a file, or an object in S3.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::builder::TypedValueParser;
use siltlog_export::{LEDGER_FOLDER, STATE_FOLDER};
use siltlog_store::{Access, Host, Location, Store};

use super::Stream;
use super::object::S3Object;
use crate::store::{StoreArgs, StoreUrl};
use crate::terminal::BadUsage;

/// An input that has been found but not opened.
pub enum Input {
    Stdin,
    /// A file, or a named pipe. A pipe has no size, and can be read only once.
    File {
        path: PathBuf,
        size_bytes: Option<u64>,
    },
    Object(S3Object),
}

/// Bytes that can be read in any order, as Parquet needs.
pub enum Seekable {
    File { file: File, size_bytes: u64 },
    Object(S3Object),
}

/// Opens each bucket once, since that may ask for credentials.
struct BucketCache<'a> {
    settings: &'a StoreArgs,
    opened: BTreeMap<String, Store>,
}

impl Input {
    /// Finds all the inputs, so that a misspelt name fails before anything is stored. The folder of an export stands
    /// for its data files.
    pub async fn find_all(settings: &StoreArgs, names: &[PathBuf]) -> Result<Vec<Self>> {
        let (mut inputs, mut buckets) = (Vec::new(), BucketCache { settings, opened: BTreeMap::new() });
        for name in names {
            let is_url = name.to_str().is_some_and(|name| name.contains("://")) && !name.exists();
            let parse = || StoreUrl.parse_ref(&clap::Command::default(), None, name.as_os_str());
            // The error does not quote the URL, which may have keys in it.
            let unreadable = |_| BadUsage("an input's URL must be s3://bucket/key; pipe in any other from curl".into());
            let location = if is_url { parse().map_err(unreadable)? } else { Location::Directory(name.clone()) };
            let found = match &location {
                Location::Directory(path) if path.as_os_str() == "-" => Ok(vec![Self::Stdin]),
                Location::Directory(path) => find_files(path),
                Location::S3 { bucket, prefix } => buckets.find(bucket, prefix).await,
            };
            inputs.extend(found.with_context(|| format!("cannot read {location}"))?);
        }
        Ok(if names.is_empty() { vec![Self::Stdin] } else { inputs })
    }

    pub fn name(&self) -> String {
        match self {
            Self::Stdin => "stdin".into(),
            Self::File { path, .. } => path.display().to_string(),
            Self::Object(object) => object.url.clone(),
        }
    }

    /// Returns a name that is the same from any working directory. A pipe has none, since its name says nothing about
    /// what comes through it.
    pub fn canonical_name(&self) -> Option<String> {
        match self {
            Self::File { path, size_bytes: Some(_) } => Some(path.canonicalize().ok()?.display().to_string()),
            Self::Object(object) => Some(object.url.clone()),
            _ => None,
        }
    }

    pub fn size_bytes(&self) -> Option<u64> {
        match self {
            Self::Stdin => None,
            Self::File { size_bytes, .. } => *size_bytes,
            Self::Object(object) => Some(object.size_bytes),
        }
    }

    pub fn is_pipe(&self) -> bool {
        self.size_bytes().is_none()
    }

    pub(super) fn stream(&self) -> io::Result<Stream> {
        Ok(match self {
            Self::Stdin => Box::new(io::stdin()),
            Self::File { path, .. } => Box::new(File::open(path)?),
            Self::Object(object) => Box::new(object.clone().into_stream()),
        })
    }

    pub(super) fn seekable(&self) -> io::Result<Option<Seekable>> {
        Ok(match self {
            Self::File { path, size_bytes: Some(size_bytes) } => {
                Some(Seekable::File { file: File::open(path)?, size_bytes: *size_bytes })
            }
            Self::Object(object) => Some(Seekable::Object(object.clone())),
            _ => None,
        })
    }
}

impl Seekable {
    /// Copies a stream to a temporary file. The file has no name, so nothing is left behind when the process is killed.
    pub(super) fn spool(mut stream: Stream) -> Result<Self> {
        let context = || format!("cannot copy it to a temporary file in {}", std::env::temp_dir().display());
        let mut file = tempfile::tempfile().with_context(context)?;
        let size_bytes = io::copy(&mut stream, &mut file).with_context(context)?;
        Ok(Self::File { file, size_bytes })
    }

    pub fn size_bytes(&self) -> u64 {
        match self {
            Self::File { size_bytes, .. } => *size_bytes,
            Self::Object(object) => object.size_bytes,
        }
    }

    /// Reads `size_bytes` at `start`. On S3, up to `cache_bytes` of the ranges around earlier reads are kept.
    pub fn read(&self, start: u64, size_bytes: usize, cache_bytes: usize) -> io::Result<Bytes> {
        match self {
            Self::File { file, .. } => {
                let mut bytes = vec![0; size_bytes];
                file.read_exact_at(&mut bytes, start).map(|()| bytes.into())
            }
            Self::Object(object) => object.read_cached(start..start + size_bytes as u64, cache_bytes),
        }
    }
}

const NOT_AN_EXPORT: &str = "it is a directory, and not that of an export; name the files in it";

/// Returns the file at `path`, or the data files of the export there in order of time.
fn find_files(path: &Path) -> Result<Vec<Input>> {
    let found = path.metadata()?;
    let is_ledger = path.ancestors().any(|folder| folder.ends_with(STATE_FOLDER));
    ensure!(!is_ledger, "it is an export's own bookkeeping; name the export's folder, or only its .parquet files");
    if !found.is_dir() {
        return Ok(vec![Input::File { path: path.to_owned(), size_bytes: found.is_file().then_some(found.len()) }]);
    }
    ensure!(path.join(LEDGER_FOLDER).is_dir(), NOT_AN_EXPORT);
    let (mut folders, mut files) = (vec![path.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir()? {
            let entry = entry?;
            let (name, found) = (entry.file_name().to_string_lossy().into_owned(), entry.path().metadata()?);
            if found.is_dir() && !is_hidden_name(&name) {
                folders.push(entry.path());
            } else if is_visible_parquet_file(&name) {
                files.push((entry.path(), found.len()));
            }
        }
    }
    files.sort_by_cached_key(|(path, _)| time_order(&path.to_string_lossy()));
    Ok(files.into_iter().map(|(path, size_bytes)| Input::File { path, size_bytes: Some(size_bytes) }).collect())
}

/// Returns a key that sorts an export's files by time. As text, `hour=10` would come before `hour=2`.
fn time_order(key: &str) -> Vec<(Option<u8>, String)> {
    key.split('/').map(|name| (name.strip_prefix("hour=").and_then(|hour| hour.parse().ok()), name.into())).collect()
}

fn is_hidden_name(name: &str) -> bool {
    name == STATE_FOLDER || name.starts_with('.')
}

/// Whether a file in an export's folder is read. Unlike the export itself, this takes a Parquet file of any name.
fn is_visible_parquet_file(key: &str) -> bool {
    key.ends_with(".parquet") && !key.split('/').any(is_hidden_name)
}

impl BucketCache<'_> {
    async fn find(&mut self, bucket: &str, key: &str) -> Result<Vec<Input>> {
        let url = Location::S3 { bucket: bucket.into(), prefix: key.into() }.to_string();
        // The store escapes other characters in a key, but takes its prefix as it is.
        let is_plain = key.bytes().all(|c| c.is_ascii_alphanumeric() || b"/._-=".contains(&c));
        let (prefix, rest) = if is_plain { ("", key) } else { (key, "") };
        let store = self.open(bucket, prefix).await?;
        if !key.is_empty()
            && let Some(size_bytes) = store.size(rest).await?
        {
            return Ok(vec![Input::Object(S3Object::new(store, rest.into(), url, size_bytes))]);
        }
        let folder = self.open(bucket, key).await?;
        let is_export = !folder.list(LEDGER_FOLDER, "").await?.is_empty();
        ensure!(is_export, "there is no such object, and no export under that prefix");
        let mut listed = folder.list_objects("").await?;
        listed.retain(|object| is_visible_parquet_file(&object.key));
        listed.sort_by_cached_key(|object| time_order(&object.key));
        let inputs = listed.into_iter().map(|object| {
            let url = format!("{url}/{}", object.key);
            Input::Object(S3Object::new(folder.clone(), object.key, url, object.size_bytes))
        });
        Ok(inputs.collect())
    }

    async fn open(&mut self, bucket: &str, prefix: &str) -> Result<Store> {
        let location = Location::S3 { bucket: bucket.into(), prefix: prefix.into() };
        if let Some(store) = self.opened.get(&location.to_string()) {
            return Ok(store.clone());
        }
        let store = self.settings.open_at(&location, Host::system(), Access::Read).await?;
        self.opened.insert(location.to_string(), store.clone());
        Ok(store)
    }
}

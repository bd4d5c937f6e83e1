//! A store for a test, with direct access through which the test can inspect its objects and damage them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use tempfile::TempDir;

use crate::minio::{self, ACCESS_KEY, BUCKET, Minio, PREFIX, REGION, SECRET_KEY};
use crate::{Proxy, RUNTIME};

/// An empty store, removed on drop. Its own reads and writes bypass the proxy, and are not counted.
pub struct Store {
    url: String,
    objects: Box<dyn ObjectStore>,
    proxy: Option<Proxy>,
    minio: Option<Minio>,
    scratch: TempDir,
}

impl Store {
    /// Creates a store in a temporary directory.
    pub fn directory() -> Self {
        let scratch = TempDir::new().expect("create a directory");
        let root = scratch.path().join("store");
        fs::create_dir(&root).expect("create the store's directory");
        let objects = Box::new(LocalFileSystem::new_with_prefix(&root).expect("open the store's directory"));
        Self { url: root.display().to_string(), objects, proxy: None, minio: None, scratch }
    }

    /// Starts a MinIO for the store. Needs [`Tool::Minio`](crate::Tool::Minio).
    pub fn minio() -> Self {
        let minio = Minio::start();
        Self {
            url: format!("s3://{BUCKET}/{PREFIX}"),
            objects: Box::new(PrefixStore::new(minio::connect(&minio.address), PREFIX)),
            proxy: None,
            minio: Some(minio),
            scratch: TempDir::new().expect("create a directory"),
        }
    }

    /// Starts a MinIO behind a [`Proxy`], which only counts requests until it is told to do more.
    pub fn proxied() -> Self {
        let store = Self::minio();
        Self { proxy: store.minio.as_ref().map(|minio| Proxy::start(&minio.address)), ..store }
    }

    /// Returns a destination for an export, next to this store in its folder or bucket. Its objects last as long as
    /// this store does.
    pub fn sibling(&self, name: &str) -> Self {
        let (url, objects): (_, Box<dyn ObjectStore>) = match &self.minio {
            Some(minio) => {
                (format!("s3://{BUCKET}/{name}"), Box::new(PrefixStore::new(minio::connect(&minio.address), name)))
            }
            None => {
                let files = LocalFileSystem::new_with_prefix(self.scratch()).expect("open the scratch directory");
                (self.scratch().join(name).display().to_string(), Box::new(PrefixStore::new(files, name)))
            }
        };
        Self { url, objects, proxy: None, minio: None, scratch: TempDir::new().expect("create a directory") }
    }

    /// The value for `--store`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The host and port that S3 requests go to, or `None` for a directory.
    pub fn s3_address(&self) -> Option<&str> {
        self.proxy.as_ref().map(Proxy::address).or(self.minio.as_ref().map(|minio| minio.address.as_str()))
    }

    /// The variables with which a process reaches this store.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let settings = [
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
            ("AWS_REGION", REGION),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ];
        let mut env = Vec::from(settings.map(|(name, value)| (name, value.to_owned())));
        if let Some(address) = self.s3_address() {
            // Should a bug ever ask for instance credentials, the request stays on our own server.
            let names = ["AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"];
            env.extend(names.map(|name| (name, format!("http://{address}"))));
        }
        env
    }

    /// A directory outside the store that lives as long as it does.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// Writes a file in [`Self::scratch`], and returns its path.
    pub fn scratch_file(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.scratch().join(name);
        fs::write(&path, contents).expect("write a scratch file");
        path.display().to_string()
    }

    pub fn proxy(&self) -> &Proxy {
        self.proxy.as_ref().expect("the store was made by `Store::proxied`")
    }

    /// Starts a second proxy to the same MinIO, so that some processes' requests can be counted or broken separately.
    pub fn another_proxy(&self) -> Proxy {
        Proxy::start(&self.minio.as_ref().expect("the store is on MinIO").address)
    }

    /// Returns a client for code that runs in this process. Like Siltlog, it goes through the proxy if there is one.
    pub fn s3_client(&self) -> Arc<dyn ObjectStore> {
        Arc::new(PrefixStore::new(minio::connect(self.s3_address().expect("the store is on MinIO")), PREFIX))
    }

    /// Deletes the bucket with everything in it. Needs [`Tool::Curl`](crate::Tool::Curl).
    pub fn delete_bucket(&self) {
        self.minio.as_ref().expect("the store is on MinIO").delete_bucket();
    }

    pub fn kill_minio(&mut self) {
        self.minio.as_mut().expect("the store is on MinIO").kill();
    }

    /// Brings MinIO back with its data, at the same address.
    pub fn restart_minio(&mut self) {
        self.minio.as_mut().expect("the store is on MinIO").restart();
    }

    /// The keys under the folder `prefix` (all, if it is empty), sorted.
    pub fn list(&self, prefix: &str) -> Vec<String> {
        self.sizes(prefix).into_keys().collect()
    }

    /// Like [`Self::list`], with each object's size in bytes.
    pub fn sizes(&self, prefix: &str) -> BTreeMap<String, u64> {
        let listing = self.objects.list(Some(&prefix.into())).map_ok(|object| (object.location.into(), object.size));
        RUNTIME.block_on(listing.try_collect()).expect("list the store")
    }

    /// The total size of the objects under the folder `prefix`.
    pub fn size_bytes(&self, prefix: &str) -> u64 {
        self.sizes(prefix).values().sum()
    }

    /// How many multipart uploads were begun and neither completed nor aborted. No listing shows their bytes.
    pub fn unfinished_uploads(&self) -> usize {
        self.minio.as_ref().expect("the store is on MinIO").unfinished_uploads()
    }

    pub fn read(&self, key: &str) -> Vec<u8> {
        let bytes = RUNTIME.block_on(async { self.objects.get(&key.into()).await?.bytes().await });
        bytes.expect("read an object").into()
    }

    /// Creates or overwrites an object.
    pub fn write(&self, key: &str, bytes: impl Into<Vec<u8>>) {
        RUNTIME.block_on(self.objects.put(&key.into(), bytes.into().into())).expect("write an object");
    }

    pub fn delete(&self, key: &str) {
        RUNTIME.block_on(self.objects.delete(&key.into())).expect("delete an object");
    }

    /// Inverts the byte at `position`; doing it again repairs the object.
    pub fn flip_byte(&self, key: &str, position: usize) {
        let mut bytes = self.read(key);
        bytes[position] ^= 0xff;
        self.write(key, bytes);
    }
}

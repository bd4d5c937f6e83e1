//! The [`Store`] handle, and its basic requests: create, upload, get, head and delete.

use std::borrow::Cow;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Attribute, Attributes, ObjectStore, ObjectStoreExt, PutMode, PutOptions, PutPayload};

use crate::directory::Directory;
use crate::error::is_missing_bucket;
use crate::hedge::Hedger;
use crate::reserve::Reserve;
use crate::s3::S3;
use crate::{Host, Meter, RequestKind, RequestUsage, StoreError, StoreErrorKind};

/// A bucket, or a prefix or directory that stands for one. Keys are relative to it.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Inner>, Option<KeyMap>);

/// Gives the key under which an object really lies.
type KeyMap = Arc<dyn Fn(&str) -> String + Send + Sync>;

/// The state that all clones of a [`Store`] share.
pub(crate) struct Inner {
    pub objects: Arc<dyn ObjectStore>,
    pub s3: Option<S3>,
    pub directory: Option<Directory>,
    pub reserve: OnceLock<Reserve>,
    pub is_serving: AtomicBool,
    pub allows_multi_drive_minio: AtomicBool,
    pub hedger: OnceLock<Hedger>,
    url: String,
    meter: Meter,
    host: Host,
}

/// The store's answer to a put-if-absent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CreateOutcome {
    /// This request created the object.
    Created,
    /// The store answered that the key exists. That proves nothing, since S3 also says it of a conflict that left no
    /// object. Read the key to learn what is there.
    ReportedExisting,
}

/// Reads are retried for this long. Callers then pass the error on to a client, which will ask again.
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// Uploads are retried for this long.
pub(crate) const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// Requests of unknown size get the deadline of one this large.
pub(crate) const UNKNOWN_SIZE_BYTES: u64 = 64 << 20;
/// The most keys that S3 lists or deletes in one request.
pub(crate) const KEYS_PER_REQUEST: usize = 1000;

impl Store {
    /// A store over any object_store implementation, such as a simulated one.
    pub fn from_object_store(objects: Arc<dyn ObjectStore>, host: Host) -> Self {
        let url = objects.to_string();
        Self::assemble(objects, None, url, None, host)
    }

    pub(crate) fn assemble(
        objects: Arc<dyn ObjectStore>,
        s3: Option<S3>,
        url: String,
        directory: Option<Directory>,
        host: Host,
    ) -> Self {
        let inner = Inner {
            objects,
            s3,
            reserve: OnceLock::new(),
            is_serving: AtomicBool::new(false),
            allows_multi_drive_minio: AtomicBool::new(false),
            hedger: OnceLock::new(),
            url,
            directory,
            meter: Meter::default(),
            host,
        };
        Self(Arc::new(inner), None)
    }

    /// A handle that reads each object from the key that `map` gives for it. Listings and writes are not mapped.
    pub fn reading_from(&self, map: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        Self(self.0.clone(), Some(Arc::new(map)))
    }

    /// The key from which a read of `key` is answered.
    pub fn stored_key<'a>(&self, key: &'a str) -> Cow<'a, str> {
        self.1.as_ref().map_or(Cow::Borrowed(key), |map| Cow::Owned(map(key)))
    }

    pub fn url(&self) -> &str {
        &self.0.url
    }

    pub fn is_directory(&self) -> bool {
        self.0.directory.is_some()
    }

    /// The canonical path of the store, if it is a directory.
    pub fn directory_root(&self) -> Option<&std::path::Path> {
        self.0.directory.as_ref().map(Directory::root)
    }

    pub fn meter(&self) -> &Meter {
        &self.0.meter
    }

    pub fn host(&self) -> &Host {
        &self.0.host
    }

    /// From now on, an upload or read that is far slower than usual is sent a second time. This does nothing on a
    /// directory, which would not gain by it.
    pub fn enable_hedging(&self) {
        if !self.is_directory() {
            self.0.hedger.get_or_init(Hedger::new);
        }
    }

    /// Makes one attempt at a put-if-absent. `timeouts` counts the caller's earlier attempts that timed out, and
    /// lengthens the deadline.
    pub async fn create(&self, key: &str, body: &[Bytes], timeouts: u32) -> Result<CreateOutcome, StoreError> {
        Ok(self.attempt(RequestKind::Put, key, size_bytes(body), timeouts, self.put_if_absent(key, body)).await?.0)
    }

    /// Like [`Self::create`], but hedged. The two requests may collide, so the caller must be able to tell its own
    /// object from another's. It also returns the new object's ETag, if the store gave one.
    pub async fn create_hedged(
        &self,
        key: &str,
        body: &[Bytes],
        timeouts: u32,
    ) -> Result<(CreateOutcome, Option<String>), StoreError> {
        self.attempt_hedged(RequestKind::Put, key, size_bytes(body), timeouts, || self.put_if_absent(key, body)).await
    }

    async fn put_if_absent(&self, key: &str, body: &[Bytes]) -> object_store::Result<(CreateOutcome, Option<String>)> {
        match self.put(key, body, PutMode::Create.into()).await {
            Ok(e_tag) => Ok((CreateOutcome::Created, e_tag)),
            Err(object_store::Error::AlreadyExists { .. }) => Ok((CreateOutcome::ReportedExisting, None)),
            Err(error) => Err(error),
        }
    }

    /// Writes an object, retrying after transient errors. The key must never be given other bytes, because an attempt
    /// that failed may still land later.
    pub async fn upload(&self, key: &str, body: &[Bytes]) -> Result<(), StoreError> {
        if self.reserve_for(key).is_none() {
            self.check_room(size_bytes(body))?;
        }
        self.put_with_retries(key, body, None).await
    }

    /// Like [`Self::upload`], for a copy of records that are already in the store, which may use half of a directory's
    /// reserve. `class` is an S3 storage class, and must be `None` for a directory.
    pub async fn upload_copy(&self, key: &str, body: &[Bytes], class: Option<&'static str>) -> Result<(), StoreError> {
        if self.reserve_for(key).is_none() {
            self.make_room_for_copy(size_bytes(body))?;
        }
        self.put_with_retries(key, body, class).await
    }

    async fn put_with_retries(&self, key: &str, body: &[Bytes], class: Option<&'static str>) -> Result<(), StoreError> {
        let put = || self.put(key, body, PutOptions { attributes: attributes(class), ..PutOptions::default() });
        self.hedged_request_with_retries(RequestKind::Put, key, size_bytes(body), UPLOAD_TIMEOUT, put).await.map(drop)
    }

    /// The whole object, or `None` if there is none.
    pub async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        let key = &*self.stored_key(key);
        let get = || self.read(key);
        self.request_with_retries(RequestKind::Get, key, UNKNOWN_SIZE_BYTES, READ_TIMEOUT, get).await
    }

    pub async fn exists(&self, key: &str) -> Result<bool, StoreError> {
        Ok(self.size(key).await?.is_some())
    }

    /// The object's size, or `None` if there is no object.
    pub async fn size(&self, key: &str) -> Result<Option<u64>, StoreError> {
        let stored_key = &*self.stored_key(key);
        let head = || async {
            Ok(none_if_missing(self.0.objects.head(&Path::from(stored_key)).await)?.map(|object| object.size))
        };
        match self.hedged_request_with_retries(RequestKind::Head, stored_key, 0, READ_TIMEOUT, head).await {
            // The answer to a GET has a body, which says why the request is refused.
            Err(error) if error.kind == StoreErrorKind::HeadRefused => {
                Err(self.get_range(key, 0..1).await.err().unwrap_or(error))
            }
            outcome => outcome,
        }
    }

    /// Deletes those of `keys` that exist.
    pub async fn delete(&self, keys: &[String]) -> Result<(), StoreError> {
        for keys in keys.chunks(KEYS_PER_REQUEST) {
            let delete = || {
                let paths: Vec<_> = keys.iter().map(|key| Ok(Path::from(key.as_str()))).collect();
                let deleted = self.0.objects.delete_stream(futures_util::stream::iter(paths).boxed());
                deleted.map(none_if_missing).try_for_each(|_| async { Ok(()) })
            };
            self.request_with_retries(RequestKind::Delete, &keys[0], UNKNOWN_SIZE_BYTES, READ_TIMEOUT, delete).await?;
        }
        // The reserve takes back what it has released before another program can use the freed space.
        if let Some(reserve) = self.0.reserve.get() {
            reserve.refill();
        }
        Ok(())
    }

    /// Makes sure that `key`, which another writer may have created, survives a power cut. On a directory a name can be
    /// read before its creator has synced the folders above it. This does nothing on a bucket.
    pub async fn ensure_durable(&self, key: &str) -> Result<(), StoreError> {
        let owned_key = key.to_owned();
        self.on_directory(RequestKind::Get, key, move |directory| directory.sync_above(&owned_key)).await
    }

    /// Deletes what interrupted writes have left under `prefix` in a directory: the staging files and empty folders
    /// that `is_dead` accepts, given the key and its modification time. Returns the keys of the other staging files,
    /// and the bytes freed.
    ///
    /// A staging file's name is reused once it is free, so deleting a live writer's file could make that writer publish
    /// another's half-written one. Accept only keys whose contents can no longer matter.
    pub async fn clear_staging(
        &self,
        prefix: &str,
        is_dead: impl Fn(&str, i64) -> bool + Send + 'static,
    ) -> Result<(Vec<String>, u64), StoreError> {
        let owned_prefix = prefix.to_owned();
        let clear = move |directory: &Directory| directory.clear_staging(&owned_prefix, &is_dead);
        self.on_directory(RequestKind::Delete, prefix, clear).await
    }

    /// Runs blocking `work` if the store is a directory. For any other store it returns the default value.
    pub(crate) async fn on_directory<T: Default + Send + 'static>(
        &self,
        kind: RequestKind,
        key: &str,
        work: impl FnOnce(&Directory) -> std::io::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        if !self.is_directory() {
            return Ok(T::default());
        }
        let inner = self.0.clone();
        let done = self.0.host.offload(move || inner.directory.as_ref().map(work).transpose()).await;
        done.map(Option::unwrap_or_default).map_err(|error| {
            StoreError::new(kind, key, &object_store::Error::Generic { store: "directory", source: error.into() })
        })
    }

    /// Makes one PUT, and returns the object's ETag.
    async fn put(&self, key: &str, body: &[Bytes], options: PutOptions) -> object_store::Result<Option<String>> {
        self.count(RequestKind::Put, RequestUsage { bytes: size_bytes(body), ..RequestUsage::default() });
        let payload = PutPayload::from_iter(body.iter().cloned());
        let path = Path::from(key);
        let put = || self.0.objects.put_opts(&path, payload.clone(), options.clone());
        self.write_with_reserve(key, size_bytes(body), put).await.map(|put| put.e_tag)
    }

    async fn read(&self, key: &str) -> object_store::Result<Option<Bytes>> {
        let Some(object) = none_if_missing(self.0.objects.get(&Path::from(key)).await)? else { return Ok(None) };
        let bytes = object.bytes().await?;
        self.count(RequestKind::Get, RequestUsage { bytes: bytes.len() as u64, ..RequestUsage::default() });
        Ok(Some(bytes))
    }

    /// Fails if the store's directory has been moved, deleted or unmounted since it was opened.
    pub(crate) fn check_directory(&self, kind: RequestKind, key: &str) -> Result<(), StoreError> {
        if self.0.directory.as_ref().is_none_or(Directory::is_in_place) {
            return Ok(());
        }
        let cause = format!("{} is no longer the directory that was opened", self.0.url);
        Err(StoreError { request: kind, key: key.to_owned(), kind: StoreErrorKind::Moved, cause })
    }

    /// Adds to the meter.
    pub(crate) fn count(&self, kind: RequestKind, usage: RequestUsage) {
        self.0.meter.add(kind, usage);
    }
}

pub(crate) fn attributes(class: Option<&'static str>) -> Attributes {
    class.into_iter().map(|class| (Attribute::StorageClass, class)).collect()
}

pub(crate) fn size_bytes(body: &[Bytes]) -> u64 {
    body.iter().map(|piece| piece.len() as u64).sum()
}

/// Turns a missing object into `None`. A missing bucket stays an error.
pub(crate) fn none_if_missing<T>(answer: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match answer {
        Err(error @ object_store::Error::NotFound { .. }) if !is_missing_bucket(&error) => Ok(None),
        answer => answer.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faulty::{Bucket, Fault};
    use crate::{Access, Location, OpenError, OpenOptions, ProbeDepth};

    async fn assert_store_contract(store: Store) {
        let body = |text: &'static str| [Bytes::from(text), Bytes::from("!")];
        assert_eq!(store.get("a/2").await.unwrap(), None);
        assert_eq!(store.create("a/2", &body("first"), 0).await.unwrap(), CreateOutcome::Created);
        assert_eq!(store.create("a/2", &body("second"), 0).await.unwrap(), CreateOutcome::ReportedExisting);
        assert_eq!(store.get("a/2").await.unwrap().unwrap(), "first!");
        assert_eq!(store.meter().usage(RequestKind::Put), RequestUsage { requests: 2, failures: 0, bytes: 13 });
        assert_eq!(store.meter().usage(RequestKind::Get), RequestUsage { requests: 2, failures: 0, bytes: 6 });
        assert_eq!(store.get_range("a/2", 3..99).await.unwrap().unwrap(), "st!");
        assert_eq!(store.get_range("a/2", 50..99).await.unwrap().unwrap(), "");
        let ranges = store.get_ranges("a/2", &[0..2, 3..9, 9..12], |bytes| bytes.len() as u32).await.unwrap().unwrap();
        assert!(ranges.iter().map(|range| (&range.bytes[..], range.checksum)).eq([
            (&b"fi"[..], 2),
            (b"st!", 3),
            (b"", 0)
        ]));
        store.upload("a/1", &[]).await.unwrap();
        store.ensure_durable("a/1").await.unwrap();
        assert_eq!(store.list("a", "").await.unwrap(), ["a/1", "a/2"]);
        assert_eq!(store.list("a", "a/1").await.unwrap(), ["a/2"]);
        store.delete(&["a/1".into(), "a/none".into()]).await.unwrap();
        assert!(!store.exists("a/1").await.unwrap() && store.exists("a/2").await.unwrap());
        store.probe(ProbeDepth::Thorough).await.unwrap();
        assert_eq!(store.list("", "").await.unwrap(), ["a/2"]);

        let mut upload = store.begin_upload(crate::UPLOADS, "a/3", None).await.unwrap();
        upload.send_part(body("one").into(), crate::Budget::new(4).take(4).await).unwrap();
        assert!(!store.exists("a/3").await.unwrap());
        upload.finish(body("two").into()).await.unwrap();
        assert_eq!(store.get("a/3").await.unwrap().unwrap(), "one!two!");
        let sizes: Vec<_> = store.list_objects("").await.unwrap().iter().map(|object| object.size_bytes).collect();
        assert_eq!(sizes, [6, 8]);

        let moves = [("a/3", "b/3"), ("a/4", "c/4")].map(|(from, to)| (from.to_owned(), to.to_owned()));
        for _ in 0..2 {
            assert_eq!(store.rename_all(moves.to_vec()).await.unwrap(), ["a/4"]);
        }
        assert_eq!(store.get("b/3").await.unwrap().unwrap(), "one!two!");
        assert_eq!(store.find_key(|key| key.ends_with('3')).await.unwrap().unwrap(), "b/3");
        assert_eq!(store.find_key(|key| key.ends_with('4')).await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_directory_keeps_the_contract_and_is_made_only_on_request() {
        let scratch = tempfile::tempdir().unwrap();
        let location = Location::Directory(scratch.path().join("new/a store"));
        let open = |access| Store::open(&location, OpenOptions { access, instance_credentials: false }, Host::system());
        assert!(matches!(open(Access::Read).await, Err(OpenError::NoStore(_))));
        assert_store_contract(open(Access::Create).await.unwrap()).await;
    }

    #[tokio::test]
    async fn only_the_staging_files_and_empty_folders_of_dead_keys_are_cleared() {
        let scratch = tempfile::tempdir().unwrap();
        let options = OpenOptions { access: Access::Create, instance_credentials: false };
        let store = Store::open(&Location::Directory(scratch.path().into()), options, Host::system()).await.unwrap();
        let names = ["a/dead/1#1", "a/dead-too/1", "a/dead-too/1#x", "a/live/1#2"];
        for path in names.map(|name| scratch.path().join(name)) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, "half").unwrap();
        }
        let cleared = store.clear_staging("a", |key, _| key.starts_with("a/dead")).await.unwrap();
        assert_eq!(cleared, (vec!["a/live/1".to_owned()], 4));
        assert_eq!(names.map(|name| scratch.path().join(name).exists()), [false, true, true, true]);
        assert!(!scratch.path().join("a/dead").exists());
    }

    #[tokio::test(start_paused = true)]
    async fn the_test_bucket_keeps_the_contract() {
        assert_store_contract(Bucket::default().client(1).store).await;
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_is_retried_after_errors_and_timeouts_but_not_forever() {
        let client = Bucket::default().client(1);
        let mut faults = vec![Fault::Delay(Duration::from_secs(3600)), Fault::LoseReply, Fault::Refuse];
        client.inject(move |_, _| faults.pop());
        client.store.upload("k", &["v".into()]).await.unwrap();
        assert_eq!(client.store.meter().usage(RequestKind::Put), RequestUsage { requests: 4, failures: 3, bytes: 4 });
        client.inject(|_, _| Some(Fault::Refuse));
        assert!(client.store.upload("k2", &[]).await.unwrap_err().to_string().starts_with("PUT k2 failed"));
    }
}

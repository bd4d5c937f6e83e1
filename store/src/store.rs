use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::time::Instant;

use crate::directory::Directory;
use crate::error::is_missing_bucket;
use crate::{Backoff, Host, Meter, RequestKind, StoreError, Trouble, Usage};

/// A bucket, or a prefix or directory that stands for one. Keys are relative to it.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    objects: Arc<dyn ObjectStore>,
    url: String,
    directory: Option<Directory>,
    meter: Meter,
    host: Host,
}

/// The store's answer to a put-if-absent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Created {
    Yes,
    /// Proves nothing: S3 also says this of a conflict that left no object. Read the key to learn what is there.
    SaidToExist,
}

/// A request gets this long, and a second more for each MiB; after timeouts, up to eight times that.
const DEADLINE: Duration = Duration::from_secs(10);
/// Reads are tried again for this long. Callers pass the error on to a client that will ask again.
const READ_PATIENCE: Duration = Duration::from_secs(3);
const UPLOAD_PATIENCE: Duration = Duration::from_secs(30);
/// Requests of unknown size get the deadline of one this large.
const UNKNOWN_SIZE_BYTES: u64 = 64 << 20;
const KEYS_PER_REQUEST: usize = 1000;

impl Store {
    /// A store over any object_store implementation, such as a simulated one.
    pub fn over(objects: Arc<dyn ObjectStore>, host: Host) -> Self {
        let url = objects.to_string();
        Self::assemble(objects, url, None, host)
    }

    pub(crate) fn assemble(
        objects: Arc<dyn ObjectStore>,
        url: String,
        directory: Option<Directory>,
        host: Host,
    ) -> Self {
        Self(Arc::new(Inner { objects, url, directory, meter: Meter::default(), host }))
    }

    pub fn url(&self) -> &str {
        &self.0.url
    }

    pub fn is_directory(&self) -> bool {
        self.0.directory.is_some()
    }

    pub fn meter(&self) -> &Meter {
        &self.0.meter
    }

    pub fn host(&self) -> &Host {
        &self.0.host
    }

    /// One put-if-absent. `timeouts` counts the caller's earlier tries that timed out, and lengthens the deadline.
    pub async fn create(&self, key: &str, body: &[Bytes], timeouts: u32) -> Result<Created, StoreError> {
        self.attempt(RequestKind::Put, key, size_bytes(body), timeouts, async {
            match self.put(key, body, PutMode::Create).await {
                Ok(()) => Ok(Created::Yes),
                Err(object_store::Error::AlreadyExists { .. }) => Ok(Created::SaidToExist),
                Err(error) => Err(error),
            }
        })
        .await
    }

    /// Writes an object whose key only ever gets these bytes, riding out passing trouble.
    pub async fn upload(&self, key: &str, body: &[Bytes]) -> Result<(), StoreError> {
        let put = || self.put(key, body, PutMode::Overwrite);
        self.persist(RequestKind::Put, key, size_bytes(body), UPLOAD_PATIENCE, put).await
    }

    /// The whole object, or `None` if there is none.
    pub async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        let get = || self.read(key, GetOptions::new());
        self.persist(RequestKind::Get, key, UNKNOWN_SIZE_BYTES, READ_PATIENCE, get).await
    }

    /// As much of `range` as the object has, or `None` if there is no object.
    pub async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>, StoreError> {
        let get = || async {
            match self.read(key, GetOptions::new().with_range(Some(range.clone()))).await {
                // A range past the end is an error like any other, but there the object is short, not the store down.
                Err(error @ object_store::Error::Generic { .. }) => {
                    self.count(RequestKind::Head, Usage { requests: 1, ..Usage::default() });
                    match self.0.objects.head(&Path::from(key)).await {
                        Ok(found) if found.size <= range.start => Ok(Some(Bytes::new())),
                        _ => Err(error),
                    }
                }
                answer => answer,
            }
        };
        self.persist(RequestKind::Get, key, range.end - range.start, READ_PATIENCE, get).await
    }

    pub async fn exists(&self, key: &str) -> Result<bool, StoreError> {
        let head = || async { Ok(found(self.0.objects.head(&Path::from(key)).await)?.is_some()) };
        self.persist(RequestKind::Head, key, 0, READ_PATIENCE, head).await
    }

    /// The keys under `prefix` that sort after `after`, in order. A listing is not a snapshot.
    pub async fn list(&self, prefix: &str, after: &str) -> Result<Vec<String>, StoreError> {
        let list = || {
            let prefix = Path::from(prefix);
            let listing = match after {
                "" => self.0.objects.list(Some(&prefix)),
                after => self.0.objects.list_with_offset(Some(&prefix), &Path::from(after)),
            };
            listing.map_ok(|object| String::from(object.location)).try_collect::<Vec<_>>()
        };
        let mut keys = self.persist(RequestKind::List, prefix, UNKNOWN_SIZE_BYTES, READ_PATIENCE, list).await?;
        self.count(RequestKind::List, Usage { requests: (keys.len() / KEYS_PER_REQUEST) as u64, ..Usage::default() });
        keys.sort_unstable();
        Ok(keys)
    }

    /// Deletes those of `keys` that exist.
    pub async fn delete(&self, keys: &[String]) -> Result<(), StoreError> {
        for keys in keys.chunks(KEYS_PER_REQUEST) {
            let delete = || {
                let paths: Vec<_> = keys.iter().map(|key| Ok(Path::from(key.as_str()))).collect();
                let deleted = self.0.objects.delete_stream(futures_util::stream::iter(paths).boxed());
                deleted.map(found).try_for_each(|_| async { Ok(()) })
            };
            self.persist(RequestKind::Delete, &keys[0], 0, READ_PATIENCE, delete).await?;
        }
        Ok(())
    }

    /// Makes sure that `key`, which another writer created, outlives a power cut. On a directory a name can be read
    /// before its creator has synced the folders above it.
    pub async fn settle(&self, key: &str) -> Result<(), StoreError> {
        if !self.is_directory() {
            return Ok(());
        }
        let (inner, owned_key) = (self.0.clone(), key.to_owned());
        let sync = move || inner.directory.iter().try_for_each(|directory| directory.sync_above(&owned_key));
        self.0.host.offload(sync).await.map_err(|error| {
            StoreError::new(
                RequestKind::Get,
                key,
                &object_store::Error::Generic { store: "fsync", source: error.into() },
            )
        })
    }

    async fn put(&self, key: &str, body: &[Bytes], mode: PutMode) -> object_store::Result<()> {
        self.count(RequestKind::Put, Usage { bytes: size_bytes(body), ..Usage::default() });
        let payload = PutPayload::from_iter(body.iter().cloned());
        self.0.objects.put_opts(&Path::from(key), payload, mode.into()).await.map(drop)
    }

    async fn read(&self, key: &str, options: GetOptions) -> object_store::Result<Option<Bytes>> {
        let Some(object) = found(self.0.objects.get_opts(&Path::from(key), options).await)? else { return Ok(None) };
        let bytes = object.bytes().await?;
        self.count(RequestKind::Get, Usage { bytes: bytes.len() as u64, ..Usage::default() });
        Ok(Some(bytes))
    }

    async fn persist<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        patience: Duration,
        request: impl Fn() -> F,
    ) -> Result<T, StoreError> {
        let give_up_at = Instant::now() + patience;
        let (mut backoff, mut timeouts) = (Backoff::default(), 0);
        loop {
            let error = match self.attempt(kind, key, size_bytes, timeouts, request()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            timeouts += u32::from(error.trouble == Trouble::TimedOut);
            let may_pass = error.trouble.may_pass() && Instant::now() < give_up_at;
            // One retry is always due: the first attempt may have used up the patience on a dead connection.
            if backoff.attempts() >= 1 && !may_pass {
                return Err(error);
            }
            tracing::debug!("{error}; trying again");
            backoff.pause(&self.0.host).await;
        }
    }

    async fn attempt<T>(
        &self,
        kind: RequestKind,
        key: &str,
        size_bytes: u64,
        timeouts: u32,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, StoreError> {
        self.check_directory(kind, key)?;
        self.count(kind, Usage { requests: 1, ..Usage::default() });
        let deadline = (DEADLINE + Duration::from_secs(size_bytes >> 20)) * (1 << timeouts.min(3));
        let error = match tokio::time::timeout(deadline, request).await {
            Ok(Ok(answer)) => return self.check_directory(kind, key).map(|()| answer),
            Ok(Err(error)) => StoreError::new(kind, key, &error),
            Err(_) => {
                let cause = format!("no answer in {} s", deadline.as_secs());
                StoreError { kind, key: key.to_owned(), trouble: Trouble::TimedOut, cause }
            }
        };
        self.count(kind, Usage { failures: 1, ..Usage::default() });
        Err(error)
    }

    fn check_directory(&self, kind: RequestKind, key: &str) -> Result<(), StoreError> {
        if self.0.directory.as_ref().is_none_or(Directory::is_in_place) {
            return Ok(());
        }
        let cause = format!("{} is no longer the directory that was opened", self.0.url);
        Err(StoreError { kind, key: key.to_owned(), trouble: Trouble::Moved, cause })
    }

    fn count(&self, kind: RequestKind, usage: Usage) {
        self.0.meter.add(kind, usage);
    }
}

fn size_bytes(body: &[Bytes]) -> u64 {
    body.iter().map(|piece| piece.len() as u64).sum()
}

fn found<T>(answer: object_store::Result<T>) -> object_store::Result<Option<T>> {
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

    async fn keeps_the_contract(store: Store) {
        let body = |text: &'static str| [Bytes::from(text), Bytes::from("!")];
        assert_eq!(store.get("a/2").await.unwrap(), None);
        assert_eq!(store.create("a/2", &body("first"), 0).await.unwrap(), Created::Yes);
        assert_eq!(store.create("a/2", &body("second"), 0).await.unwrap(), Created::SaidToExist);
        assert_eq!(store.get("a/2").await.unwrap().unwrap(), "first!");
        assert_eq!(store.meter().usage(RequestKind::Put), Usage { requests: 2, failures: 0, bytes: 13 });
        assert_eq!(store.meter().usage(RequestKind::Get), Usage { requests: 2, failures: 0, bytes: 6 });
        assert_eq!(store.get_range("a/2", 3..99).await.unwrap().unwrap(), "st!");
        assert_eq!(store.get_range("a/2", 50..99).await.unwrap().unwrap(), "");
        store.upload("a/1", &[]).await.unwrap();
        store.settle("a/1").await.unwrap();
        assert_eq!(store.list("a", "").await.unwrap(), ["a/1", "a/2"]);
        assert_eq!(store.list("a", "a/1").await.unwrap(), ["a/2"]);
        store.delete(&["a/1".into(), "a/none".into()]).await.unwrap();
        assert!(!store.exists("a/1").await.unwrap() && store.exists("a/2").await.unwrap());
        store.probe(ProbeDepth::Thorough).await.unwrap();
        assert_eq!(store.list("", "").await.unwrap(), ["a/2"]);
    }

    #[tokio::test]
    async fn a_directory_keeps_the_contract_and_is_made_only_on_request() {
        let scratch = tempfile::tempdir().unwrap();
        let location = Location::Directory(scratch.path().join("new/a store"));
        let open = |access| Store::open(&location, OpenOptions { access, instance_credentials: false }, Host::system());
        assert!(matches!(open(Access::Read).await, Err(OpenError::NoStore(_))));
        keeps_the_contract(open(Access::Create).await.unwrap()).await;
    }

    #[tokio::test(start_paused = true)]
    async fn the_test_bucket_keeps_the_contract() {
        keeps_the_contract(Bucket::default().client(1).store).await;
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_outlasts_errors_and_silence_but_not_for_ever() {
        let client = Bucket::default().client(1);
        let mut faults = vec![Fault::Delay(Duration::from_secs(3600)), Fault::LoseReply, Fault::Refuse];
        client.inject(move |_, _| faults.pop());
        client.store.upload("k", &["v".into()]).await.unwrap();
        assert_eq!(client.store.meter().usage(RequestKind::Put), Usage { requests: 4, failures: 3, bytes: 4 });
        client.inject(|_, _| Some(Fault::Refuse));
        assert!(client.store.upload("k2", &[]).await.unwrap_err().to_string().starts_with("PUT k2 failed"));
    }
}

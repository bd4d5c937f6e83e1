//! Reads an object in S3 by ranges, from a thread that may block.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use siltlog_store::{Backoff, ObjectVersion, Store};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::store::COMMAND_TIMEOUT;

/// An input in S3. All its reads see one version of the object, or fail.
pub struct S3Object {
    pub url: String,
    pub size_bytes: u64,
    store: Store,
    key: String,
    /// The version of the first read. Ranges of two versions would join into records that nobody wrote.
    version: Arc<OnceLock<ObjectVersion>>,
    runtime: Handle,
    /// The cached ranges with their start positions, the most recently used first.
    cache: Mutex<VecDeque<(u64, Bytes)>>,
}

/// Reads the object from start to end. The next range is fetched while the current one is read.
pub struct S3Stream {
    object: S3Object,
    current: Bytes,
    next: Option<JoinHandle<io::Result<Bytes>>>,
    requested_bytes: u64,
}

/// The smallest and the largest range of a stream. Ranges start small, since every input is opened once only to detect
/// its format.
const STREAM_RANGE_BYTES: Range<u64> = 256 << 10..4 << 20;
/// The least that a cached read fetches. Parquet's pages can be a few kilobytes each, and a request for each would take
/// most of the time.
const CACHED_RANGE_BYTES: u64 = 512 << 10;

impl S3Object {
    pub fn new(store: Store, key: String, url: String, size_bytes: u64) -> Self {
        Self {
            url,
            size_bytes,
            store,
            key,
            version: Arc::default(),
            runtime: Handle::current(),
            cache: Mutex::default(),
        }
    }

    pub fn into_stream(self) -> S3Stream {
        S3Stream { object: self, current: Bytes::new(), next: None, requested_bytes: 0 }
    }

    /// Reads `range` through a cache of about `cache_bytes`. This blocks.
    pub fn read_cached(&self, range: Range<u64>, cache_bytes: usize) -> io::Result<Bytes> {
        let mut cache = self.cache.lock();
        let has_range =
            |(start, bytes): &(u64, Bytes)| *start <= range.start && range.end <= start + bytes.len() as u64;
        let (start, bytes) = match cache.iter().position(has_range).and_then(|at| cache.remove(at)) {
            Some(found) => found,
            None if range.end - range.start >= CACHED_RANGE_BYTES => return self.runtime.block_on(self.fetch(range)),
            None => {
                let end = (range.start + CACHED_RANGE_BYTES).min(self.size_bytes).max(range.end);
                (range.start, self.runtime.block_on(self.fetch(range.start..end))?)
            }
        };
        cache.truncate(cache_bytes / CACHED_RANGE_BYTES as usize);
        cache.push_front((start, bytes.clone()));
        // The bytes are copied, since a slice would keep the whole range in memory for as long as one of its pages is
        // in use.
        Ok(Bytes::copy_from_slice(&bytes[(range.start - start) as usize..(range.end - start) as usize]))
    }

    fn fetch(&self, range: Range<u64>) -> impl Future<Output = io::Result<Bytes>> + use<> {
        let (store, key, first, size_bytes) =
            (self.store.clone(), self.key.clone(), self.version.clone(), self.size_bytes);
        let is_same = move |version: &ObjectVersion| {
            version.size_bytes == size_bytes && version == first.get_or_init(|| version.clone())
        };
        async move {
            let (began, mut backoff) = (Instant::now(), Backoff::default());
            loop {
                match store.get_range_and_version(&key, range.clone()).await {
                    Ok(Some((bytes, version)))
                        if is_same(&version) && bytes.len() as u64 == range.end - range.start =>
                    {
                        return Ok(bytes);
                    }
                    Ok(_) => return Err(io::Error::other("it was replaced or deleted while it was being read")),
                    Err(error) if error.kind.is_retriable() && began.elapsed() < COMMAND_TIMEOUT => {
                        backoff.pause(store.host()).await
                    }
                    Err(error) => return Err(io::Error::other(error)),
                }
            }
        }
    }
}

/// A clone starts with an empty cache of its own, which is freed when the clone is dropped.
impl Clone for S3Object {
    fn clone(&self) -> Self {
        let (url, store, key, runtime) = (self.url.clone(), self.store.clone(), self.key.clone(), self.runtime.clone());
        Self {
            url,
            size_bytes: self.size_bytes,
            store,
            key,
            version: self.version.clone(),
            runtime,
            cache: Mutex::default(),
        }
    }
}

impl S3Stream {
    fn request(&mut self) -> Option<JoinHandle<io::Result<Bytes>>> {
        let start = self.requested_bytes;
        let size_bytes = start.clamp(STREAM_RANGE_BYTES.start, STREAM_RANGE_BYTES.end);
        self.requested_bytes = (start + size_bytes).min(self.object.size_bytes);
        (start < self.requested_bytes)
            .then(|| self.object.runtime.spawn(self.object.fetch(start..self.requested_bytes)))
    }
}

impl Read for S3Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            let is_first = self.requested_bytes == 0;
            let Some(fetching) = self.next.take().or_else(|| self.request()) else { return Ok(0) };
            self.next = if is_first { None } else { self.request() };
            self.current = self.object.runtime.block_on(fetching)??;
        }
        (&mut self.current).reader().read(buffer)
    }
}

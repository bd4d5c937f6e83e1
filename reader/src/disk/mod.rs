//! The disk tier of the block cache. Any failure in it counts as a miss, never as an error.
//!
//! Each block is a file, so that a block which leaves the cache leaves the disk too. A cache library that packs its
//! entries into large files keeps their bytes until it happens to write over them.

mod files;
mod index;
mod space;

use std::collections::BTreeSet;
use std::fs::TryLockError;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use siltlog_segment::checksum;
use siltlog_store::{Budget, Grant};
use tokio::sync::{mpsc, oneshot, watch};

use self::files::CacheFiles;
use self::index::DiskIndex;
use self::space::FreeSpaceCheck;
use crate::block_key::BlockKey;

/// A cache directory, locked for this process.
pub struct DiskCache {
    shared: Arc<DiskState>,
    /// The queue of the thread that changes the files. Writes and removals are sent under the index's lock, so the
    /// files change in the same order as the index.
    jobs: mpsc::UnboundedSender<DiskJob>,
    /// Bounds the memory of the blocks that are waiting to be written.
    queue: Budget,
    is_closed: watch::Sender<bool>,
}

/// The state that the cache shares with the thread that changes its files.
struct DiskState {
    files: CacheFiles,
    index: Mutex<DiskIndex>,
    /// This is set while the disk does not keep up at all, so that reads from the bucket stop waiting for it.
    is_stalled: AtomicBool,
}

/// One item of work for the thread that changes the files.
enum DiskJob {
    Write(BlockKey, Bytes, Grant),
    Remove(BlockKey),
    /// The thread answers once it has done all the earlier jobs.
    Flush(oneshot::Sender<()>),
}

/// Why the disk cache could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("the cache directory {} is in use by another process; give each node its own --cache-dir", .0.display())]
    InUse(PathBuf),
    #[error("cannot use the cache directory {}: {cause}", directory.display())]
    Unusable { directory: PathBuf, cause: String },
}

/// The smallest disk cache that may be configured.
pub const MIN_DISK_BYTES: u64 = 32 << 20;
const MIN_QUEUE_BYTES: usize = 4 << 20;
/// The memory that a queued block takes in addition to its bytes.
const JOB_OVERHEAD_BYTES: usize = 1 << 10;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);

impl DiskCache {
    /// Locks `directory` and indexes the blocks in it. `size_bytes` bounds the files, and `memory_bytes` the blocks
    /// that are waiting to be written.
    pub async fn open(directory: &Path, size_bytes: u64, memory_bytes: usize) -> Result<Self, DiskError> {
        let unusable = |cause: &dyn std::fmt::Display| DiskError::Unusable {
            directory: directory.into(),
            cause: cause.to_string(),
        };
        let path = directory.to_owned();
        let scan = move || {
            let files = CacheFiles::claim(&path)?;
            files.scan().map(|blocks| (files, blocks)).map_err(TryLockError::Error)
        };
        let (files, blocks) = match tokio::task::spawn_blocking(scan).await.map_err(|error| unusable(&error))? {
            Ok(found) => found,
            Err(TryLockError::WouldBlock) => return Err(DiskError::InUse(directory.into())),
            Err(TryLockError::Error(error)) => return Err(unusable(&error)),
        };
        let (mut index, (jobs, queued)) = (DiskIndex::new(size_bytes), mpsc::unbounded_channel());
        for evicted in blocks.into_iter().flat_map(|(key, size_bytes)| index.insert(key, size_bytes, None)) {
            let _ = jobs.send(DiskJob::Remove(evicted));
        }
        let shared = Arc::new(DiskState { files, index: Mutex::new(index), is_stalled: AtomicBool::new(false) });
        let (thread, worker) = (std::thread::Builder::new().name("disk-cache".into()), shared.clone());
        thread.spawn(move || worker.run_jobs(queued)).map_err(|error| unusable(&error))?;
        let queue = Budget::new((memory_bytes / 2).max(MIN_QUEUE_BYTES));
        Ok(Self { shared, jobs, queue, is_closed: watch::Sender::new(false) })
    }

    /// Returns the block if it is cached and matches the checksum in its key. A file that does not is removed.
    pub(crate) async fn read(&self, key: BlockKey) -> Option<Bytes> {
        let entry = self.shared.index.lock().get(key)?;
        if entry.unwritten.is_some() {
            return entry.unwritten;
        }
        let shared = self.shared.clone();
        let read = move || shared.files.read(key, entry.size_bytes).ok().filter(|bytes| checksum(bytes) == key.crc32c);
        let bytes = tokio::task::spawn_blocking(read).await.ok()?;
        if bytes.is_none() {
            self.remove(&mut self.shared.index.lock(), key);
        }
        bytes.map(Bytes::from)
    }

    /// Queues the block to be written. It waits for room in the queue, but gives up if the disk is stalled.
    pub(crate) async fn write(&self, key: BlockKey, bytes: &Bytes) {
        let timeout = if self.shared.is_stalled.load(Relaxed) { Duration::ZERO } else { QUEUE_TIMEOUT };
        if let Ok(grant) = tokio::time::timeout(timeout, self.queue.take(bytes.len() + JOB_OVERHEAD_BYTES)).await {
            self.write_reserved(key, bytes, grant);
        } else if !self.shared.is_stalled.swap(true, Relaxed) {
            tracing::warn!("the disk cache is not taking writes, so some blocks will be read from the bucket again");
        }
    }

    /// Takes room in the write queue for a block, if that needs no wait.
    pub(crate) fn try_reserve(&self, size_bytes: usize) -> Option<Grant> {
        self.queue.try_take(size_bytes + JOB_OVERHEAD_BYTES)
    }

    /// Queues the block to be written, unless it is already cached, excluded or too large.
    pub(crate) fn write_reserved(&self, key: BlockKey, bytes: &Bytes, grant: Grant) {
        let (mut index, size_bytes) = (self.shared.index.lock(), bytes.len() as u64);
        if index.admits(key, size_bytes) {
            let removals = index.insert(key, size_bytes, Some(bytes.clone())).into_iter().map(DiskJob::Remove);
            removals.chain([DiskJob::Write(key, bytes.clone(), grant)]).for_each(|job| drop(self.jobs.send(job)));
        }
    }

    /// The keys of the cached blocks and of the excluded ones.
    pub(crate) fn keys(&self) -> BTreeSet<BlockKey> {
        let index = self.shared.index.lock();
        index.keys().chain(index.excluded.iter().copied()).collect()
    }

    /// Deletes blocks that nothing will read again.
    pub(crate) fn discard(&self, keys: impl IntoIterator<Item = BlockKey>) {
        for key in keys {
            let mut index = self.shared.index.lock();
            index.excluded.remove(&key);
            self.remove(&mut index, key);
        }
    }

    /// Deletes blocks that may still be read, and keeps them out of the cache until they are discarded.
    pub(crate) fn exclude(&self, keys: impl IntoIterator<Item = BlockKey>) {
        for key in keys {
            let mut index = self.shared.index.lock();
            index.excluded.insert(key);
            self.remove(&mut index, key);
        }
    }

    fn remove(&self, index: &mut DiskIndex, key: BlockKey) {
        if index.remove(key) {
            let _ = self.jobs.send(DiskJob::Remove(key));
        }
    }

    /// Stops the sweeper, and waits a limited time for the queued writes.
    pub(crate) async fn close(&self) {
        self.is_closed.send_replace(true);
        let (flush, flushed) = oneshot::channel();
        let _ = self.jobs.send(DiskJob::Flush(flush));
        if !matches!(tokio::time::timeout(QUEUE_TIMEOUT, flushed).await, Ok(Ok(()))) {
            tracing::warn!("the disk cache did not finish its writes");
        }
    }

    /// Resolves once [`Self::close`] has been called.
    pub(crate) async fn closed(&self) {
        let _ = self.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }
}

impl DiskState {
    fn run_jobs(&self, mut jobs: mpsc::UnboundedReceiver<DiskJob>) {
        let (mut space, mut last_failure) = (FreeSpaceCheck::default(), None);
        while let Some(job) = jobs.blocking_recv() {
            let outcome = match job {
                DiskJob::Write(key, bytes, _grant) => self.write(key, &bytes, &mut space),
                DiskJob::Remove(key) => self.files.remove(key),
                DiskJob::Flush(flushed) => {
                    let _ = flushed.send(());
                    continue;
                }
            };
            self.is_stalled.store(false, Relaxed);
            if let Err(error) = outcome
                && last_failure.replace(error.kind()) != Some(error.kind())
            {
                tracing::warn!("cannot change the cache at {}: {error}", self.files.folder().display());
            }
        }
    }

    fn write(&self, key: BlockKey, bytes: &[u8], space: &mut FreeSpaceCheck) -> std::io::Result<()> {
        let has_room = space.has_room(self.files.folder(), bytes.len() as u64);
        let written = if has_room { self.files.write(key, bytes) } else { Ok(()) };
        if has_room && written.is_ok() && self.index.lock().mark_written(key) {
            return Ok(());
        }
        // The file must go with its index entry, because no sweep would ever remove a file that the index does not
        // have.
        self.index.lock().remove(key);
        written.and(self.files.remove(key))
    }
}

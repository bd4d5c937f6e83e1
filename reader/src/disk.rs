//! The SSD tier. Anything wrong with it is a miss, never an error.
//!
//! Each block is a file, so that a block which leaves the cache leaves the disk too. A cache library that packs its entries
//! into large files keeps their bytes until it happens to write over them.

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

use crate::cache::BlockKey;
use crate::disk_files::Files;
use crate::disk_index::Index;
use crate::space::Space;

/// A cache directory, locked for this process.
pub struct DiskCache {
    shared: Arc<Shared>,
    /// To the thread that changes the files. Each job is sent under the index's lock, so the two agree on their order.
    jobs: mpsc::UnboundedSender<Job>,
    /// For the blocks that are waiting to be written.
    queue: Budget,
    is_closed: watch::Sender<bool>,
}

struct Shared {
    files: Files,
    index: Mutex<Index>,
    /// Set while the disk does not keep up at all, so that reads from the bucket stop waiting for it.
    is_stalled: AtomicBool,
}

enum Job {
    Write(BlockKey, Bytes, Grant),
    Remove(BlockKey),
    /// Answered once the jobs before it are done.
    Flush(oneshot::Sender<()>),
}

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("the cache directory {} is in use by another process; give each node its own --cache-dir", .0.display())]
    InUse(PathBuf),
    #[error("cannot use the cache directory {}: {cause}", directory.display())]
    Unusable { directory: PathBuf, cause: String },
}

pub const MIN_DISK_BYTES: u64 = 32 << 20;
const MIN_QUEUE_BYTES: usize = 4 << 20;
/// What a waiting block costs beside its bytes.
const JOB_BYTES: usize = 1 << 10;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);

impl DiskCache {
    /// `memory_bytes` is for the blocks that are waiting to be written.
    pub async fn open(directory: &Path, size_bytes: u64, memory_bytes: usize) -> Result<Self, DiskError> {
        let unusable = |cause: &dyn std::fmt::Display| DiskError::Unusable {
            directory: directory.into(),
            cause: cause.to_string(),
        };
        let path = directory.to_owned();
        let scan = move || {
            let files = Files::claim(&path)?;
            files.scan().map(|blocks| (files, blocks)).map_err(TryLockError::Error)
        };
        let (files, blocks) = match tokio::task::spawn_blocking(scan).await.map_err(|error| unusable(&error))? {
            Ok(found) => found,
            Err(TryLockError::WouldBlock) => return Err(DiskError::InUse(directory.into())),
            Err(TryLockError::Error(error)) => return Err(unusable(&error)),
        };
        let (mut index, (jobs, queued)) = (Index::new(size_bytes), mpsc::unbounded_channel());
        for evicted in blocks.into_iter().flat_map(|(key, size_bytes)| index.insert(key, size_bytes, None)) {
            let _ = jobs.send(Job::Remove(evicted));
        }
        let shared = Arc::new(Shared { files, index: Mutex::new(index), is_stalled: AtomicBool::new(false) });
        let (thread, worker) = (std::thread::Builder::new().name("disk-cache".into()), shared.clone());
        thread.spawn(move || worker.run_jobs(queued)).map_err(|error| unusable(&error))?;
        let queue = Budget::new((memory_bytes / 2).max(MIN_QUEUE_BYTES));
        Ok(Self { shared, jobs, queue, is_closed: watch::Sender::new(false) })
    }

    /// The block, if it is here and has the checksum that is in its key.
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

    pub(crate) async fn write(&self, key: BlockKey, bytes: &Bytes) {
        let patience = if self.shared.is_stalled.load(Relaxed) { Duration::ZERO } else { QUEUE_TIMEOUT };
        if let Ok(room) = tokio::time::timeout(patience, self.queue.take(bytes.len() + JOB_BYTES)).await {
            self.write_reserved(key, bytes, room);
        } else if !self.shared.is_stalled.swap(true, Relaxed) {
            tracing::warn!("the disk cache is not taking writes, so some blocks will be read from the bucket again");
        }
    }

    /// Room in the queue for a block, if there is room now.
    pub(crate) fn try_reserve(&self, size_bytes: usize) -> Option<Grant> {
        self.queue.try_take(size_bytes + JOB_BYTES)
    }

    pub(crate) fn write_reserved(&self, key: BlockKey, bytes: &Bytes, room: Grant) {
        let (mut index, size_bytes) = (self.shared.index.lock(), bytes.len() as u64);
        if index.wants(key, size_bytes) {
            let removals = index.insert(key, size_bytes, Some(bytes.clone())).into_iter().map(Job::Remove);
            removals.chain([Job::Write(key, bytes.clone(), room)]).for_each(|job| drop(self.jobs.send(job)));
        }
    }

    /// The blocks that are here, and those that are barred.
    pub(crate) fn keys(&self) -> BTreeSet<BlockKey> {
        let index = self.shared.index.lock();
        index.keys().chain(index.barred.iter().copied()).collect()
    }

    /// Deletes blocks that nothing will read again.
    pub(crate) fn discard(&self, keys: impl IntoIterator<Item = BlockKey>) {
        for key in keys {
            let mut index = self.shared.index.lock();
            index.barred.remove(&key);
            self.remove(&mut index, key);
        }
    }

    /// Deletes blocks that may still be read, and keeps them out until they are discarded.
    pub(crate) fn bar(&self, keys: impl IntoIterator<Item = BlockKey>) {
        for key in keys {
            let mut index = self.shared.index.lock();
            index.barred.insert(key);
            self.remove(&mut index, key);
        }
    }

    fn remove(&self, index: &mut Index, key: BlockKey) {
        if index.remove(key) {
            let _ = self.jobs.send(Job::Remove(key));
        }
    }

    pub(crate) async fn close(&self) {
        self.is_closed.send_replace(true);
        let (flush, flushed) = oneshot::channel();
        let _ = self.jobs.send(Job::Flush(flush));
        if !matches!(tokio::time::timeout(QUEUE_TIMEOUT, flushed).await, Ok(Ok(()))) {
            tracing::warn!("the disk cache did not finish its writes");
        }
    }

    pub(crate) async fn closed(&self) {
        let _ = self.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }
}

impl Shared {
    fn run_jobs(&self, mut jobs: mpsc::UnboundedReceiver<Job>) {
        let (mut space, mut last_failure) = (Space::default(), None);
        while let Some(job) = jobs.blocking_recv() {
            let outcome = match job {
                Job::Write(key, bytes, _room) => self.write(key, &bytes, &mut space),
                Job::Remove(key) => self.files.remove(key),
                Job::Flush(flushed) => {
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

    fn write(&self, key: BlockKey, bytes: &[u8], space: &mut Space) -> std::io::Result<()> {
        let has_room = space.has_room(self.files.folder(), bytes.len() as u64);
        let written = if has_room { self.files.write(key, bytes) } else { Ok(()) };
        if has_room && written.is_ok() && self.index.lock().mark_written(key) {
            return Ok(());
        }
        // No sweep would ever remove a file that the index does not have.
        self.index.lock().remove(key);
        written.and(self.files.remove(key))
    }
}

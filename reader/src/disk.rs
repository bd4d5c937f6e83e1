//! The SSD tier. Anything wrong with it is a miss, never an error.

use std::fs::{File, TryLockError};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use foyer::{
    BlockEngineConfig, DeviceBuilder, FsDeviceBuilder, HybridCache, HybridCacheBuilder, HybridCachePolicy, Load,
    PsyncIoEngineConfig, RecoverMode,
};
use siltlog_manifest::ClusterId;
use siltlog_store::{Budget, Grant};

use crate::cache::BlockKey;
use crate::space::Space;

/// A cache directory, locked for this process.
pub struct DiskCache {
    /// Only its storage half is used. Its own look-up would write an entry again on each hit in memory, and would
    /// pass the disk's errors on.
    foyer: HybridCache<Vec<u8>, Bytes>,
    /// foyer silently drops what overflows its write buffer, so writers wait for room here instead.
    queue: Budget,
    /// Set while the disk does not keep up at all, so that reads from the bucket stop waiting for it.
    is_stalled: Arc<AtomicBool>,
    space: Space,
    _lock: File,
}

#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("the cache directory {} is in use by another process; give each node its own --cache-dir", .0.display())]
    InUse(PathBuf),
    #[error("cannot use the cache directory {}: {cause}", directory.display())]
    Unusable { directory: PathBuf, cause: String },
}

pub const MIN_DISK_BYTES: u64 = 32 << 20;
/// A block is stored in pieces of at most this size, since an entry must fit in one of foyer's files.
const PIECE_BYTES: usize = 2 << 20;
/// foyer pads each entry to a page, after a header.
const PADDING_BYTES: usize = 8 << 10;
/// foyer keeps each of its files open.
const MAX_FILES: u64 = 512;
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);

impl DiskCache {
    /// `memory_bytes` is for its write buffers.
    pub async fn open(directory: &Path, size_bytes: u64, memory_bytes: usize) -> Result<Self, DiskError> {
        let unusable = |cause: &dyn std::fmt::Display| DiskError::Unusable {
            directory: directory.into(),
            cause: cause.to_string(),
        };
        let file_bytes = (size_bytes / MAX_FILES).max(4 << 20).next_multiple_of(4 << 20);
        let files = directory.join("siltlog-blocks");
        let lock = match claim(directory, &files, &format!("{size_bytes} bytes in files of {file_bytes}\n")) {
            Ok(lock) => lock,
            Err(TryLockError::WouldBlock) => return Err(DiskError::InUse(directory.into())),
            Err(TryLockError::Error(error)) => return Err(unusable(&error)),
        };
        // One buffer fills while the other is written.
        let buffer_bytes = (memory_bytes / 2).max(2 * PIECE_BYTES).next_multiple_of(1 << 20);
        let device = FsDeviceBuilder::new(&files)
            .with_capacity(size_bytes as usize)
            .build()
            .map_err(|error| unusable(&error))?;
        let engine = BlockEngineConfig::new(device)
            .with_block_size(file_bytes as usize)
            .with_flushers(1)
            .with_buffer_pool_size(buffer_bytes)
            .with_submit_queue_size_threshold(usize::MAX);
        let foyer = HybridCacheBuilder::new()
            .with_policy(HybridCachePolicy::WriteOnInsertion)
            .with_flush_on_close(false)
            .memory(1)
            .with_shards(1)
            .storage()
            .with_io_engine_config(PsyncIoEngineConfig::new())
            .with_engine_config(engine)
            .with_recover_mode(RecoverMode::Quiet)
            .build()
            .await
            .map_err(|error| unusable(&error))?;
        let space = Space::new(files, size_bytes, buffer_bytes as u64);
        Ok(Self { foyer, space, queue: Budget::new(buffer_bytes), is_stalled: Arc::default(), _lock: lock })
    }

    pub(crate) async fn read(&self, cluster: ClusterId, key: BlockKey, size_bytes: usize) -> Option<Bytes> {
        let mut pieces = Vec::new();
        for piece in 0..size_bytes.div_ceil(PIECE_BYTES) {
            pieces.push(match self.foyer.storage().load(&piece_key(cluster, key, piece)).await {
                Ok(Load::Entry { value, .. }) => value,
                Ok(Load::Piece { piece, .. }) => piece.value().clone(),
                Ok(Load::Miss | Load::Throttled) => return None,
                Err(error) => {
                    tracing::debug!("the disk cache could not be read: {error}");
                    return None;
                }
            });
        }
        Some(if pieces.len() == 1 { pieces.remove(0) } else { pieces.concat().into() })
    }

    pub(crate) async fn write(&self, cluster: ClusterId, key: BlockKey, bytes: &Bytes) {
        for (piece, start) in (0..bytes.len()).step_by(PIECE_BYTES).enumerate() {
            let bytes = bytes.slice(start..bytes.len().min(start + PIECE_BYTES));
            let patience = if self.is_stalled.load(Relaxed) { Duration::ZERO } else { QUEUE_PATIENCE };
            let Ok(room) = tokio::time::timeout(patience, self.queue.take(bytes.len() + PADDING_BYTES)).await else {
                if !self.is_stalled.swap(true, Relaxed) {
                    tracing::warn!(
                        "the disk cache is not taking writes, so some blocks will be read from the bucket again"
                    );
                }
                return;
            };
            self.enqueue(piece_key(cluster, key, piece), bytes, room);
        }
    }

    /// Room for a block of one piece, if there is room now.
    pub(crate) fn try_reserve(&self, size_bytes: usize) -> Option<Grant> {
        self.queue.try_take(size_bytes + PADDING_BYTES).filter(|_| size_bytes <= PIECE_BYTES)
    }

    pub(crate) fn write_reserved(&self, cluster: ClusterId, key: BlockKey, bytes: &Bytes, room: Grant) {
        self.enqueue(piece_key(cluster, key, 0), bytes.clone(), room);
    }

    fn enqueue(&self, key: Vec<u8>, bytes: Bytes, room: Grant) {
        if !self.space.has_room() {
            return;
        }
        self.foyer.insert(key, bytes);
        let (storage, is_stalled) = (self.foyer.storage().clone(), self.is_stalled.clone());
        tokio::spawn(async move {
            storage.wait().await;
            is_stalled.store(false, Relaxed);
            drop(room);
        });
    }

    pub(crate) async fn close(&self) {
        if !matches!(tokio::time::timeout(QUEUE_PATIENCE, self.foyer.close()).await, Ok(Ok(()))) {
            tracing::warn!("the disk cache did not finish its writes");
        }
    }
}

/// Locks the directory, which foyer does not do. What was laid out for another size, or is not plain files, is thrown away.
fn claim(directory: &Path, files: &Path, layout: &str) -> Result<File, TryLockError> {
    let open = || {
        std::fs::create_dir_all(directory)?;
        File::options().read(true).write(true).create(true).truncate(false).open(directory.join("siltlog.lock"))
    };
    let mut lock = open().map_err(TryLockError::Error)?;
    lock.try_lock()?;
    let mut reset = || {
        let mut found = Vec::new();
        lock.read_to_end(&mut found)?;
        let is_file = |entry: std::io::Result<std::fs::DirEntry>| entry.is_ok_and(|entry| entry.path().is_file());
        if found != layout.as_bytes() || !files.read_dir().is_ok_and(|mut entries| entries.all(is_file)) {
            if files.exists() {
                std::fs::remove_dir_all(files).or_else(|_| std::fs::remove_file(files))?;
            }
            lock.set_len(0)?;
            lock.rewind()?;
            lock.write_all(layout.as_bytes())?;
        }
        std::fs::create_dir_all(files)
    };
    reset().map_err(TryLockError::Error)?;
    Ok(lock)
}

/// The directory may have served another cluster before.
fn piece_key(cluster: ClusterId, key: BlockKey, piece: usize) -> Vec<u8> {
    let ids = [u128::from(cluster), u128::from(key.segment)].map(u128::to_be_bytes);
    [ids.as_flattened(), &key.position.to_be_bytes(), &key.crc32c.to_be_bytes(), &(piece as u32).to_be_bytes()].concat()
}

//! Disk space that a directory store keeps free of records. Freeing space takes commits and a checkpoint, so without
//! this reserve a full store could never free itself.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, statvfs};

use crate::{RequestKind, Store, StoreError, StoreErrorKind};

/// The reserve is the allocated disk blocks of one file, which all processes on the directory share. The blocks lie
/// beyond the file's end, so a copy of the store does not carry them.
pub(crate) struct Reserve {
    root: PathBuf,
    size_bytes: u64,
    /// Writes to these folders may use the whole reserve.
    folders: &'static [&'static str],
}

/// Listings hide this name, because it has the form of a staging file's.
const FILE_NAME: &str = "reserve#0";
/// The size of the reserve. A small disk reserves a quarter of its capacity instead.
const MAX_SIZE_BYTES: u64 = 64 << 20;
/// What a write needs beyond its own bytes, for its folders and the file system's records.
const OVERHEAD_BYTES: u64 = 64 << 10;

impl Store {
    /// Makes a directory keep a reserve from now on. Writes to `folders` may use all of it. This does nothing on a
    /// bucket.
    pub fn keep_reserve(&self, folders: &'static [&'static str]) {
        if let Some(reserve) = self.0.directory.as_ref().and_then(|directory| Reserve::new(directory.root(), folders)) {
            self.0.reserve.get_or_init(|| reserve);
        }
    }

    /// Fails unless this many bytes of records fit beside a whole reserve.
    pub fn check_room(&self, size_bytes: u64) -> Result<(), StoreError> {
        if self.0.reserve.get().is_none_or(|reserve| reserve.has_room(size_bytes)) {
            Ok(())
        } else {
            Err(disk_full_error())
        }
    }

    /// Fails once a quarter of the reserve is used, so that frequent small commits leave the remainder to work that
    /// frees space.
    pub fn check_reserve(&self) -> Result<(), StoreError> {
        let is_low = |reserve: &Reserve| reserve.available_bytes() < reserve.size_bytes / 4 * 3;
        if self.0.reserve.get().is_some_and(is_low) { Err(disk_full_error()) } else { Ok(()) }
    }

    /// How many bytes the compactor's copies may take at present. It is 0 for a store without a reserve, whose free
    /// space is unknown.
    pub fn room_for_copy(&self) -> u64 {
        let room =
            |reserve: &Reserve| reserve.available_bytes().saturating_sub(reserve.size_bytes / 2 + OVERHEAD_BYTES);
        self.0.reserve.get().map_or(0, room)
    }

    /// Makes room for `size_bytes` of a copy, from up to half of the reserve. An object that has both live and dead
    /// records can be deleted only after the live ones have been copied.
    pub(crate) fn make_room_for_copy(&self, size_bytes: u64) -> Result<(), StoreError> {
        let Some(reserve) = self.0.reserve.get() else { return Ok(()) };
        let (needed_bytes, kept_bytes) = (size_bytes + OVERHEAD_BYTES, reserve.size_bytes / 2);
        if reserve.available_bytes() < needed_bytes + kept_bytes {
            return Err(disk_full_error());
        }
        if reserve.free_bytes() < needed_bytes && reserve.allocated_bytes() > kept_bytes {
            // The space is released all at once, because the parts of an upload are written concurrently and cannot be
            // retried.
            reserve.release(reserve.allocated_bytes().saturating_sub(kept_bytes));
        }
        Ok(())
    }

    /// The reserve, if `key` may use all of it.
    pub(crate) fn reserve_for(&self, key: &str) -> Option<&Reserve> {
        self.0.reserve.get().filter(|reserve| reserve.folders.iter().any(|folder| Path::new(key).starts_with(folder)))
    }

    /// Runs `write`, which stores `size_bytes` at `key`. If the disk is full and the key may use the reserve, it
    /// releases some of the reserve and tries again.
    pub(crate) async fn write_with_reserve<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        key: &str,
        size_bytes: u64,
        write: impl Fn() -> F,
    ) -> object_store::Result<T> {
        let Some(reserve) = self.reserve_for(key) else { return write().await };
        // The reserve is released in growing steps, because another program that is filling the disk would take
        // whatever is not used at once.
        let mut release_bytes = size_bytes + OVERHEAD_BYTES;
        loop {
            let answer = write().await;
            let is_full = |error| StoreError::new(RequestKind::Put, key, error).kind == StoreErrorKind::Full;
            if !answer.as_ref().is_err_and(is_full) || release_bytes == u64::MAX || !reserve.release(release_bytes) {
                return answer;
            }
            release_bytes = if release_bytes < reserve.size_bytes { release_bytes * 2 } else { u64::MAX };
        }
    }
}

impl Reserve {
    /// Returns `None` on a file system that does not report its size.
    fn new(root: &Path, folders: &'static [&'static str]) -> Option<Self> {
        let disk = statvfs(root).ok()?;
        let size_bytes = (disk.f_blocks.saturating_mul(disk.f_frsize) / 4).min(MAX_SIZE_BYTES);
        (size_bytes > 0).then(|| Self { root: root.to_owned(), size_bytes, folders })
    }

    /// Allocates again what was released, if that much space is free.
    pub fn refill(&self) {
        self.has_room(0);
    }

    /// Whether `size_bytes` fit beside a whole reserve. If they do, the reserve is refilled first.
    fn has_room(&self, size_bytes: u64) -> bool {
        let missing_bytes = self.size_bytes.saturating_sub(self.allocated_bytes());
        if self.free_bytes() < missing_bytes + size_bytes + OVERHEAD_BYTES {
            return false;
        }
        // On a file system that cannot preallocate blocks, the test above still keeps that much space free of records.
        let is_full = |error: io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        missing_bytes == 0 || !self.open().and_then(|file| allocate(&file, self.size_bytes)).is_err_and(is_full)
    }

    /// Gives up to `size_bytes` back to the file system. Returns whether there was anything to release.
    fn release(&self, size_bytes: u64) -> bool {
        let allocated_bytes = self.allocated_bytes();
        let Some(file) = (allocated_bytes > 0).then(|| self.open().ok()).flatten() else { return false };
        // Blocks beyond a file's end can only be freed all together, so those that are to stay are allocated again.
        let is_released = file.set_len(0).is_ok();
        if allocated_bytes > size_bytes {
            // If this fails the space stays free, and records are refused until the reserve is whole again.
            let _ = allocate(&file, allocated_bytes - size_bytes);
        }
        is_released
    }

    fn open(&self) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).open(self.root.join(FILE_NAME))
    }

    /// How much of the reserve is allocated now.
    fn allocated_bytes(&self) -> u64 {
        self.root.join(FILE_NAME).metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    /// The space that a write could get if it used the whole reserve.
    fn available_bytes(&self) -> u64 {
        self.allocated_bytes().saturating_add(self.free_bytes())
    }

    /// The disk's free space. It counts as unlimited if it cannot be read, so that the write goes ahead and reports the
    /// real error.
    fn free_bytes(&self) -> u64 {
        statvfs(&self.root).map_or(u64::MAX, |disk| {
            let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
            blocks.saturating_mul(disk.f_frsize)
        })
    }
}

fn allocate(file: &File, size_bytes: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::KEEP_SIZE, 0, size_bytes)?)
}

fn disk_full_error() -> StoreError {
    let cause = "the disk is full, apart from the store's reserve".into();
    StoreError { request: RequestKind::Put, key: "records".into(), kind: StoreErrorKind::Full, cause }
}

//! The files of the disk cache: a lock file, and a folder with one file for each block. Only their owner can read them.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::block_key::BlockKey;

/// A cache directory that this process has locked.
pub(super) struct CacheFiles {
    folder: PathBuf,
    _lock: File,
}

const FOLDER: &str = "siltlog-blocks";
const LOCK: &str = "siltlog.lock";
const FOLDER_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const STICKY_BIT: u32 = 0o1000;

impl CacheFiles {
    /// Locks `directory` for this process, and closes it to other users.
    pub fn claim(directory: &Path) -> Result<Self, TryLockError> {
        let open = || {
            create_folder(directory)?;
            File::options().write(true).create(true).truncate(false).mode(FILE_MODE).open(directory.join(LOCK))
        };
        let lock = open().map_err(TryLockError::Error)?;
        lock.try_lock()?;
        let folder = directory.join(FOLDER);
        make_private(directory, &folder, &lock).map_err(TryLockError::Error)?;
        Ok(Self { folder, _lock: lock })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Lists the cached blocks and their sizes, oldest first. Anything else in the folder is deleted, since it may hold
    /// records that nothing would ever remove.
    pub fn scan(&self) -> io::Result<Vec<(BlockKey, u64)>> {
        let mut blocks = Vec::new();
        for entry in self.folder.read_dir()? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            match entry.file_name().to_str().and_then(parse_name).filter(|_| metadata.is_file()) {
                Some(key) => {
                    if metadata.mode() & 0o777 != FILE_MODE {
                        fs::set_permissions(entry.path(), Permissions::from_mode(FILE_MODE))?;
                    }
                    blocks.push((metadata.modified()?, key, metadata.len()));
                }
                None if metadata.is_dir() => fs::remove_dir_all(entry.path())?,
                None => fs::remove_file(entry.path())?,
            }
        }
        blocks.sort_unstable();
        Ok(blocks.into_iter().map(|(_, key, size_bytes)| (key, size_bytes)).collect())
    }

    pub fn read(&self, key: BlockKey, size_bytes: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(size_bytes as usize);
        File::open(self.path(key))?.take(size_bytes).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Writes a block's file. It is not synced, since a file that a crash has truncated fails its checksum.
    pub fn write(&self, key: BlockKey, bytes: &[u8]) -> io::Result<()> {
        let create = || File::options().write(true).create(true).truncate(true).mode(FILE_MODE).open(self.path(key));
        let mut file = match create() {
            // The cache's folder may be deleted at any time, and is then created again.
            Err(error) if error.kind() == ErrorKind::NotFound => create_folder(&self.folder).and_then(|()| create())?,
            file => file?,
        };
        file.write_all(bytes)
    }

    pub fn remove(&self, key: BlockKey) -> io::Result<()> {
        match fs::remove_file(self.path(key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn path(&self, key: BlockKey) -> PathBuf {
        self.folder.join(name(key))
    }
}

fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path)
}

/// Creates the folder of blocks, and makes it and the lock file accessible only to their owner.
fn make_private(directory: &Path, folder: &Path, lock: &File) -> io::Result<()> {
    lock.set_permissions(Permissions::from_mode(FILE_MODE))?;
    // The first release recorded its cache layout in the lock file. If it found that record unchanged after a rollback,
    // it would leave these files beside its own.
    lock.set_len(0)?;
    if folder.symlink_metadata().is_ok_and(|metadata| !metadata.is_dir()) {
        fs::remove_file(folder)?;
    }
    create_folder(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(FOLDER_MODE))?;
    // The directory itself may be /tmp, a mount point or somebody else's, so its mode is changed only if it holds
    // nothing but the cache.
    let is_ours = |entry: io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| entry.file_name() == FOLDER || entry.file_name() == LOCK)
    };
    if directory.metadata()?.mode() & STICKY_BIT == 0 && directory.read_dir().is_ok_and(|mut all| all.all(is_ours)) {
        let _ = fs::set_permissions(directory, Permissions::from_mode(FOLDER_MODE));
    }
    Ok(())
}

/// The name of a block's file. Segment ids are random and the checksum is that of the bytes, so a name means the same
/// block in every store and every copy of one.
fn name(BlockKey { segment, position, crc32c }: BlockKey) -> String {
    format!("{segment}-{position}-{crc32c:08x}")
}

fn parse_name(text: &str) -> Option<BlockKey> {
    let [segment, position, crc32c] = Vec::from_iter(text.split('-'))[..] else { return None };
    let (segment, crc32c) = (u128::from_str_radix(segment, 16).ok()?.into(), u32::from_str_radix(crc32c, 16).ok()?);
    Some(BlockKey { segment, position: position.parse().ok()?, crc32c }).filter(|key| name(*key) == text)
}

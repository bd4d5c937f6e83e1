//! A cache directory: a lock, and a folder with one file for each block. Only its owner can read any of it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::cache::BlockKey;

pub(crate) struct Files {
    folder: PathBuf,
    _lock: File,
}

const FOLDER: &str = "siltlog-blocks";
const LOCK: &str = "siltlog.lock";
const FOLDER_MODE: u32 = 0o700;
const FILE_MODE: u32 = 0o600;
const STICKY_BIT: u32 = 0o1000;

impl Files {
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

    /// The blocks and their sizes, oldest first. Anything else in the folder is deleted, since it may hold records that
    /// nothing would ever remove.
    pub fn scan(&self) -> io::Result<Vec<(BlockKey, u64)>> {
        let mut blocks = Vec::new();
        for entry in self.folder.read_dir()? {
            let entry = entry?;
            let found = entry.metadata()?;
            match entry.file_name().to_str().and_then(parse_name).filter(|_| found.is_file()) {
                Some(key) => {
                    if found.mode() & 0o777 != FILE_MODE {
                        fs::set_permissions(entry.path(), Permissions::from_mode(FILE_MODE))?;
                    }
                    blocks.push((found.modified()?, key, found.len()));
                }
                None if found.is_dir() => fs::remove_dir_all(entry.path())?,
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

    /// Nothing is synced, since a file that a crash has cut short fails its checksum.
    pub fn write(&self, key: BlockKey, bytes: &[u8]) -> io::Result<()> {
        let create = || File::options().write(true).create(true).truncate(true).mode(FILE_MODE).open(self.path(key));
        let mut file = match create() {
            // The cache may be deleted at any time.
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

fn make_private(directory: &Path, folder: &Path, lock: &File) -> io::Result<()> {
    lock.set_permissions(Permissions::from_mode(FILE_MODE))?;
    // The first release kept its layout here, and would leave our files beside its own if it found that unchanged.
    lock.set_len(0)?;
    if folder.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
        fs::remove_file(folder)?;
    }
    create_folder(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(FOLDER_MODE))?;
    // The directory itself may be /tmp, a mount point or somebody else's, and then it stays as it is.
    let is_ours =
        |entry: io::Result<fs::DirEntry>| entry.is_ok_and(|one| one.file_name() == FOLDER || one.file_name() == LOCK);
    if directory.metadata()?.mode() & STICKY_BIT == 0 && directory.read_dir().is_ok_and(|mut all| all.all(is_ours)) {
        let _ = fs::set_permissions(directory, Permissions::from_mode(FOLDER_MODE));
    }
    Ok(())
}

/// Segment ids are random and the checksum is that of the bytes, so a name means the same in every store and copy.
fn name(BlockKey { segment, position, crc32c }: BlockKey) -> String {
    format!("{segment}-{position}-{crc32c:08x}")
}

fn parse_name(text: &str) -> Option<BlockKey> {
    let [segment, position, crc32c] = Vec::from_iter(text.split('-'))[..] else { return None };
    let (segment, crc32c) = (u128::from_str_radix(segment, 16).ok()?.into(), u32::from_str_radix(crc32c, 16).ok()?);
    Some(BlockKey { segment, position: position.parse().ok()?, crc32c }).filter(|key| name(*key) == text)
}

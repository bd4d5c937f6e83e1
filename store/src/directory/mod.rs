//! The file system operations that a directory needs, beyond those of object_store, to behave like a bucket.

mod clock;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) use self::clock::DirectoryClock;

/// The root folder of a store on a file system.
pub(crate) struct Directory {
    root: PathBuf,
    /// The device and inode that the root had when it was opened.
    identity: (u64, u64),
    /// While this is open, no other directory can be given the same inode.
    _handle: File,
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        let root = path.canonicalize()?;
        let handle = File::open(&root)?;
        let metadata = handle.metadata()?;
        Ok(Self { root, identity: (metadata.dev(), metadata.ino()), _handle: handle })
    }

    /// Creates the directory and syncs the parents of the new folders, so that a power cut cannot lose the store's own
    /// name.
    pub fn create(path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
        std::fs::create_dir_all(&path)?;
        path.ancestors().skip(1).take(missing).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether the root is still the directory that was opened. Without this check, object_store would create a missing
    /// root again and write the next commit into an empty store.
    pub fn is_in_place(&self) -> bool {
        self.root.metadata().is_ok_and(|metadata| (metadata.dev(), metadata.ino()) == self.identity)
    }

    /// See [`crate::Store::clear_staging`]. object_store stages `key` as `key#N`, and hides such names from listings.
    pub fn clear_staging(&self, folder: &str, is_dead: &dyn Fn(&str, i64) -> bool) -> io::Result<(Vec<String>, u64)> {
        let (mut kept, mut freed_bytes) = (Vec::new(), 0);
        let entries = match self.root.join(folder).read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((kept, freed_bytes)),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            let key = Path::new(folder).join(entry.file_name()).to_string_lossy().into_owned();
            let staged = key.rsplit_once('#').filter(|(_, number)| number.parse::<u64>().is_ok());
            // Nearly all entries are ordinary files, and a long history has too many to ask about each.
            if staged.is_none() && entry.file_type().is_ok_and(|kind| kind.is_file()) {
                continue;
            }
            // It may have been published or removed since the folder was read.
            let Ok(metadata) = entry.metadata() else { continue };
            let is_dead_now = |key| is_dead(key, metadata.mtime().saturating_mul(1000));
            match staged {
                _ if metadata.is_dir() => {
                    let (inner, inner_bytes) = self.clear_staging(&key, is_dead)?;
                    kept.extend(inner);
                    freed_bytes += inner_bytes;
                    if is_dead_now(&key) {
                        // This fails, harmlessly, if the folder is not empty.
                        let _ = std::fs::remove_dir(entry.path());
                    }
                }
                Some((key, _)) if is_dead_now(key) => {
                    freed_bytes += metadata.len();
                    match std::fs::remove_file(entry.path()) {
                        Err(error) if error.kind() == ErrorKind::NotFound => {}
                        removed => removed?,
                    }
                }
                Some((key, _)) => kept.push(key.to_owned()),
                None => {}
            }
        }
        Ok((kept, freed_bytes))
    }

    /// Moves a file, and returns whether `to` exists afterwards. It syncs nothing.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<bool> {
        let (from, to) = (self.root.join(from), self.root.join(to));
        loop {
            match std::fs::rename(&from, &to) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                // Another process may remove the new folder while it is still empty, so the rename is tried in a loop.
                Err(_) if from.try_exists()? => to.parent().map_or(Ok(()), std::fs::create_dir_all)?,
                _ => return to.try_exists(),
            }
        }
    }

    /// Syncs the folders from the one that holds `key` up to the root.
    pub fn sync_above(&self, key: &str) -> io::Result<()> {
        Path::new(key).ancestors().skip(1).try_for_each(|folder| self.sync(folder))
    }

    pub fn sync(&self, folder: impl AsRef<Path>) -> io::Result<()> {
        match File::open(self.root.join(folder)).and_then(|folder| folder.sync_all()) {
            // The folder has been collected since, or is on a mount where no write can be pending.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ReadOnlyFilesystem | ErrorKind::InvalidInput
                ) =>
            {
                Ok(())
            }
            synced => synced,
        }
    }
}

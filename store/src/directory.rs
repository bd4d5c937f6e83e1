//! What a directory needs beyond object_store to behave like a bucket.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(crate) struct Directory {
    root: PathBuf,
    identity: (u64, u64),
    /// While this is open, no other directory can be given the same inode.
    _held: File,
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        let root = path.canonicalize()?;
        let held = File::open(&root)?;
        let found = held.metadata()?;
        Ok(Self { root, identity: (found.dev(), found.ino()), _held: held })
    }

    /// A power cut must not take the store's own name with it.
    pub fn create(path: &Path) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
        std::fs::create_dir_all(&path)?;
        path.ancestors().skip(1).take(missing).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// object_store would make a missing root again, and write the next commit into an empty store.
    pub fn is_in_place(&self) -> bool {
        self.root.metadata().is_ok_and(|found| (found.dev(), found.ino()) == self.identity)
    }

    /// See [`crate::Store::clear_staging`]. object_store stages `key` as `key#N`, and hides such names from listings.
    pub fn clear_staging(&self, folder: &str, is_dead: &dyn Fn(&str, i64) -> bool) -> io::Result<(Vec<String>, u64)> {
        let (mut spared, mut freed_bytes) = (Vec::new(), 0);
        let entries = match self.root.join(folder).read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok((spared, freed_bytes)),
            entries => entries?,
        };
        for entry in entries {
            let entry = entry?;
            let key = Path::new(folder).join(entry.file_name()).to_string_lossy().into_owned();
            let staged = key.rsplit_once('#').filter(|(_, number)| number.parse::<u64>().is_ok());
            // It may have been published or removed since the folder was read.
            let Ok(found) = entry.metadata() else { continue };
            let is_dead_now = |key| is_dead(key, found.mtime().saturating_mul(1000));
            match staged {
                _ if found.is_dir() => {
                    let (inner, inner_bytes) = self.clear_staging(&key, is_dead)?;
                    spared.extend(inner);
                    freed_bytes += inner_bytes;
                    if is_dead_now(&key) {
                        // It fails if anything is still in it.
                        let _ = std::fs::remove_dir(entry.path());
                    }
                }
                Some((key, _)) if is_dead_now(key) => {
                    freed_bytes += found.len();
                    match std::fs::remove_file(entry.path()) {
                        Err(error) if error.kind() == ErrorKind::NotFound => {}
                        removed => removed?,
                    }
                }
                Some((key, _)) => spared.push(key.to_owned()),
                None => {}
            }
        }
        Ok((spared, freed_bytes))
    }

    /// Returns whether the file is at `to` now. Nothing is synced.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<bool> {
        let (from, to) = (self.root.join(from), self.root.join(to));
        loop {
            match std::fs::rename(&from, &to) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                // A rival may remove the folder again while it is empty.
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
            // Collected since, or mounted where nothing can be waiting to be written.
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

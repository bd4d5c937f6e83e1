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

    /// Syncs the folders from the one that holds `key` up to the root.
    pub fn sync_above(&self, key: &str) -> io::Result<()> {
        let path = self.root.join(key);
        for folder in path.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.root)) {
            match File::open(folder).and_then(|folder| folder.sync_all()) {
                // Collected since, or mounted where nothing can be waiting to be written.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::NotFound | ErrorKind::ReadOnlyFilesystem | ErrorKind::InvalidInput
                    ) => {}
                synced => synced?,
            }
        }
        Ok(())
    }
}

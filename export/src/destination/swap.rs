//! Replaces all the files of a table in a directory atomically.
//!
//! Only a whole directory can be exchanged atomically, and a table spans many. So a copy of the destination, as it
//! should end up, is built beside it from hard links, and the two are exchanged. The original is then brought up to
//! date and exchanged back, so that mounts of it and shells inside it still see the destination. Either directory is a
//! complete destination, so after a kill the next run continues with the one that has the name, and deletes the other.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

/// A local destination that is locked against other runs. Without the lock, another run could commit into the copy, and
/// that commit would be lost.
pub struct LockedDirectory {
    root: PathBuf,
    /// The path beside `root` at which the copy is built.
    copy: PathBuf,
    _lock: File,
}

/// All the folders and files of a directory, by their paths within it. Folders come before what they hold.
#[derive(Default)]
struct DirectoryTree {
    folders: Vec<PathBuf>,
    files: BTreeSet<PathBuf>,
}

impl LockedDirectory {
    /// Locks the directory, and deletes a copy that a killed run left. If another run holds the lock, this calls
    /// `on_wait` and blocks.
    pub fn lock(path: &Path, on_wait: impl Fn()) -> io::Result<Self> {
        let root = path.canonicalize()?;
        let mut name = OsString::from(".");
        name.extend([root.file_name().ok_or(ErrorKind::InvalidInput)?, ".siltlog-swap".as_ref()]);
        let copy = root.with_file_name(name);
        loop {
            let lock = File::open(&root)?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    on_wait();
                    lock.lock()?;
                }
                outcome => outcome?,
            }
            // A directory that was opened during another run's exchange may no longer have the destination's name.
            if lock.metadata()?.ino() == root.metadata()?.ino() {
                remove(&copy)?;
                return Ok(Self { root, copy, _lock: lock });
            }
        }
    }

    /// Atomically moves each staged file to its key and deletes the files that `is_replaced` accepts. This blocks.
    /// After an error the destination has either the old table or the new one, and the caller can finish file by file.
    pub(super) fn replace_files(
        &self,
        moves: &[(String, String)],
        is_replaced: impl Fn(&str) -> bool,
    ) -> io::Result<()> {
        let mut tree = DirectoryTree::default();
        tree.add(&self.root, Path::new(""))?;
        let (replaced, kept): (Vec<_>, Vec<_>) =
            tree.files.iter().partition(|file| file.to_str().is_some_and(&is_replaced));
        let moves = BTreeMap::from_iter(moves.iter().map(|(from, to)| (Path::new(from), Path::new(to))));
        if replaced.is_empty()
            || moves.iter().any(|(from, to)| !tree.files.contains(*from) && !tree.files.contains(*to))
        {
            return Ok(());
        }
        let touched =
            replaced.iter().map(|file| file.as_path()).chain(moves.iter().flat_map(|(from, to)| [*from, *to]));
        let touched = BTreeSet::from_iter(touched.flat_map(|file| file.ancestors().skip(1)));
        let links = kept.iter().map(|file| (file.as_path(), moves.get(file.as_path()).copied().unwrap_or(file)));
        let _copy_lock = self.make_copy(&tree.folders, links, &touched).and_then(|lock| self.exchange().map(|()| lock));
        let _copy_lock = _copy_lock.or_else(|error| remove(&self.copy).and(Err(error)))?;

        // After the exchange, the original directory is at the copy's path.
        let original = &self.copy;
        let updated = (|| {
            touched.iter().try_for_each(|folder| fs::create_dir_all(original.join(folder)))?;
            for (from, to) in moves.iter().filter(|(from, _)| tree.files.contains(**from)) {
                fs::rename(original.join(from), original.join(to))?;
            }
            replaced.iter().try_for_each(|file| fs::remove_file(original.join(file)))?;
            touched.iter().try_for_each(|folder| sync(&original.join(folder)))
        })();
        updated.and_then(|()| self.exchange()).and_then(|()| remove(&self.copy))
    }

    /// Builds the copy and returns a lock on it, so that a run which opens the copy under the destination's name waits
    /// too.
    fn make_copy<'a>(
        &self,
        folders: &[PathBuf],
        mut links: impl Iterator<Item = (&'a Path, &'a Path)>,
        new_folders: &BTreeSet<&Path>,
    ) -> io::Result<File> {
        for folder in folders {
            fs::create_dir(self.copy.join(folder))?;
            fs::set_permissions(self.copy.join(folder), self.root.join(folder).metadata()?.permissions())?;
        }
        new_folders.iter().try_for_each(|folder| fs::create_dir_all(self.copy.join(folder)))?;
        links.try_for_each(|(from, to)| fs::hard_link(self.root.join(from), self.copy.join(to)))?;
        let mut all = folders.iter().map(PathBuf::as_path).chain(new_folders.iter().copied());
        all.try_for_each(|folder| sync(&self.copy.join(folder)))?;
        let lock = File::open(&self.copy)?;
        lock.lock().map(|()| lock)
    }

    fn exchange(&self) -> io::Result<()> {
        renameat_with(CWD, &self.root, CWD, &self.copy, RenameFlags::EXCHANGE)?;
        self.root.parent().map_or(Ok(()), sync)
    }
}

impl DirectoryTree {
    fn add(&mut self, root: &Path, folder: &Path) -> io::Result<()> {
        self.folders.push(folder.to_owned());
        for entry in root.join(folder).read_dir()? {
            let entry = entry?;
            match entry.file_type()?.is_dir() {
                true => self.add(root, &folder.join(entry.file_name()))?,
                false => drop(self.files.insert(folder.join(entry.file_name()))),
            }
        }
        Ok(())
    }
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

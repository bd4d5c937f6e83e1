//! Replaces all the files of a table in a directory at one moment.
//!
//! Only a whole directory can be exchanged at once, and a table lies in many. So a copy of the destination as it is to be
//! is made beside it, of hard links, and the two are exchanged. The original is then brought up to date and exchanged
//! back, so that mounts of it, and shells that are in it, stay with it. Either directory is a whole destination, so after
//! a kill the next run goes on with the one that has the name, and deletes the other.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

/// A destination that no other run is using. One that did could commit into the copy, and that commit would be lost.
pub struct LockedDirectory {
    root: PathBuf,
    copy: PathBuf,
    _lock: File,
}

/// All the folders and files of a directory, by their paths within it. Folders come before what they hold.
#[derive(Default)]
struct Tree {
    folders: Vec<PathBuf>,
    files: BTreeSet<PathBuf>,
}

impl LockedDirectory {
    /// Blocks, and calls `on_wait` first, while another run has it.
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
            // What was opened in the middle of another run's swap may no longer have the name.
            if lock.metadata()?.ino() == root.metadata()?.ino() {
                remove(&copy)?;
                return Ok(Self { root, copy, _lock: lock });
            }
        }
    }

    /// Blocks. Moves each staged file to its key, and deletes the files that `is_replaced` accepts. After an error the
    /// destination has one table or the other, and the caller can finish file by file.
    pub(super) fn swap(&self, moves: &[(String, String)], is_replaced: impl Fn(&str) -> bool) -> io::Result<()> {
        let mut tree = Tree::default();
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

    /// Returns the copy's lock, so that a run which opens the copy under the destination's name waits too.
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

impl Tree {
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

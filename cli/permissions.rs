//! Keeps a directory store, which holds records and password verifiers, private from the machine's other users.
//!
//! It works through the process's umask, so that every file and folder is private from the moment that it exists, and a
//! default ACL that the operator has set still applies.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use rustix::process::{geteuid, umask};
use siltlog_manifest::chain::keys::MANIFEST;
use siltlog_store::Access;

const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const PRIVATE: u32 = GROUP | OTHERS;
const SETGID: u32 = 0o2000;

/// Gives what this process creates from now on no more access than the store at `root` has.
pub fn restrict(root: &Path, access: Access) -> Result<()> {
    if access == Access::Read {
        return Ok(());
    }
    // The folders above the store are not part of it, and get the usual modes.
    if let Some(parent) = root.parent().filter(|_| access == Access::Create && !root.exists()) {
        create_durably(parent).with_context(|| format!("cannot open {}", root.display()))?;
    }
    let (root_mode, manifest) = (root.metadata().map_or(0, |found| found.mode()), root.join(MANIFEST).metadata().ok());
    let inherited = umask(Mode::from_raw_mode(PRIVATE)).as_raw_mode();
    let mask = mask(root_mode, manifest.as_ref().map(MetadataExt::mode), inherited);
    umask(Mode::from_raw_mode(mask));
    if let Some(manifest) = manifest.filter(|manifest| geteuid().is_root() && manifest.uid() != 0) {
        let is_readable = mask & 0o004 == 0 || (mask & 0o040 == 0 && manifest.mode() & SETGID != 0);
        ensure!(
            is_readable,
            "{} is private to user {owner}, who could not read what root writes there; run this as that user, as with \
             `sudo -u '#{owner}'`",
            root.display(),
            owner = manifest.uid(),
        );
    }
    Ok(())
}

/// Whether the modes of the store at `root` let every user of the machine read it.
pub fn is_open_to_all(root: &Path) -> bool {
    let allows = |path: &Path| path.metadata().is_ok_and(|found| found.mode() & 0o001 != 0);
    root.join(MANIFEST).canonicalize().is_ok_and(|manifest| manifest.ancestors().all(allows))
}

/// Creates `folder` and syncs each new folder's parent, so that a power cut cannot lose the store by losing a folder
/// above it.
pub fn create_durably(folder: &Path) -> std::io::Result<()> {
    let folder = std::path::absolute(Path::new(".").join(folder))?;
    let missing = folder.ancestors().take_while(|folder| !folder.exists()).count();
    std::fs::create_dir_all(&folder)?;
    folder.ancestors().skip(1).take(missing).try_for_each(|folder| std::fs::File::open(folder)?.sync_all())
}

/// The umask for a store whose directory has `root_mode`. If the store already holds a log, the mode of its `manifest`
/// folder says who uses it, and those users must be able to read new objects too.
fn mask(root_mode: u32, manifest_mode: Option<u32>, inherited: u32) -> u32 {
    let mode = match manifest_mode {
        _ if root_mode & PRIVATE == 0 => return PRIVATE,
        Some(mode) => mode,
        None if is_shared(root_mode) => root_mode & !OTHERS | SETGID,
        None => return PRIVATE,
    };
    (!mode & PRIVATE) | (inherited & if is_shared(mode) { OTHERS } else { PRIVATE })
}

/// Whether a folder was opened to its group on purpose. The 755 or 775 of a plain `mkdir` says no such thing.
fn is_shared(mode: u32) -> bool {
    mode & GROUP != 0 && (mode & SETGID != 0 || mode & OTHERS == 0)
}

//! Whether the cache's disk has room. After a failed write foyer never uses that file again, so it is not given any.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub(crate) struct Space {
    files: PathBuf,
    /// What the files may grow to.
    size_bytes: u64,
    /// What may be on its way to them.
    margin_bytes: u64,
    /// The last look while the disk was nearly full, and whether the cache fitted nonetheless.
    scarce: Mutex<Option<(Instant, bool)>>,
}

const LOOK_SPACING: Duration = Duration::from_secs(1);

impl Space {
    pub fn new(files: PathBuf, size_bytes: u64, margin_bytes: u64) -> Self {
        Self { files, size_bytes, margin_bytes, scarce: Mutex::default() }
    }

    pub fn has_room(&self) -> bool {
        let free_bytes = rustix::fs::statvfs(&self.files).map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize);
        let mut scarce = self.scarce.lock();
        if free_bytes >= self.margin_bytes {
            // Not at once, or a disk on the brink would be warned of again and again.
            scarce.take_if(|_| free_bytes / 2 >= self.margin_bytes);
            return true;
        }
        if let Some((_, fits)) = scarce.filter(|(at, _)| at.elapsed() < LOOK_SPACING) {
            return fits;
        }
        // Files that have all their room are only written over.
        let files = self.files.read_dir().into_iter().flatten().flatten();
        let fits = files.flat_map(|file| file.metadata()).map(|file| file.blocks() * 512).sum::<u64>() + free_bytes
            >= self.size_bytes;
        if scarce.replace((Instant::now(), fits)).is_none_or(|(_, fitted)| fitted) && !fits {
            tracing::warn!(
                "the cache's disk is full, so new blocks will be read from the bucket again; free some space at {}, or lower \
                 --cache-size",
                self.files.display()
            );
        }
        fits
    }
}

//! Checks that the cache's disk has room. The cache leaves the last few megabytes to whatever else uses the disk.

use std::path::Path;

/// Remembers whether the disk was full at the last check, so that the warning is logged once.
#[derive(Default)]
pub(super) struct FreeSpaceCheck {
    is_full: bool,
}

const MARGIN_BYTES: u64 = 4 << 20;

impl FreeSpaceCheck {
    /// Whether a file of `size_bytes` fits. It logs a warning when the disk becomes too full.
    pub fn has_room(&mut self, folder: &Path, size_bytes: u64) -> bool {
        let free_bytes = rustix::fs::statvfs(folder).map_or(u64::MAX, |disk| disk.f_bavail * disk.f_frsize);
        let has_room = free_bytes >= size_bytes + MARGIN_BYTES;
        if !has_room && !self.is_full {
            tracing::warn!(
                "the cache's disk is full, so new blocks will be read from the bucket again; free some space at {}, or lower \
                 --cache-size",
                folder.display()
            );
        }
        // The disk counts as free again only with much more room, or a nearly full disk would be warned of again and
        // again.
        self.is_full = !has_room || (self.is_full && free_bytes < 16 * MARGIN_BYTES);
        has_room
    }
}

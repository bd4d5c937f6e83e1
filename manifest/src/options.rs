//! The settings with which a process opens the manifest.

use siltlog_store::Access;

use crate::submissions::queue::MAX_INLINE_BYTES;

/// How a process opens the manifest, and the limits on the commits that it makes.
#[derive(Debug, Clone, Copy)]
pub struct ManifestOptions {
    pub access: Access,
    /// The least number of commits between checkpoints.
    pub volume_commits: u64,
    /// The limit on producers in the state. It applies only to the commits that this process makes.
    pub max_producers: u64,
    /// Puts off the test of put-if-absent until the first commit, for a process that may find nothing to write.
    pub defers_probe: bool,
    /// A larger segment is uploaded as an object of its own. Values above [`MAX_INLINE_BYTES`] count as that.
    pub inline_bytes: usize,
}

impl ManifestOptions {
    pub const VOLUME_COMMITS: u64 = 1000;

    pub fn new(access: Access) -> Self {
        Self {
            access,
            volume_commits: Self::VOLUME_COMMITS,
            max_producers: siltlog_metadata::MAX_PRODUCERS,
            defers_probe: false,
            inline_bytes: MAX_INLINE_BYTES,
        }
    }
}

//! Keeps a bucket small and quick to read: seals, retains, compacts, pages and collects. Also verifies a store.
//!
//! Invariant: a job reads a snapshot, writes new objects, and submits a swap that names its inputs; nothing is deleted
//! until the manifest can never refer to it again. So a compactor may be killed at any instant, or run twice at once.

mod census;
mod clean;
mod collect;
mod error;
mod expire;
mod feed;
mod full;
mod merge;
mod notes;
mod output;
mod pack;
mod page;
mod pass;
mod retain;
mod rewrite;
mod scrub;
mod seal;
mod shape;
mod summary;
mod swap;
mod sweep;
#[cfg(test)]
mod tests;
mod verify;

use std::time::Duration;

pub use error::CompactError;
use parking_lot::Mutex;
pub use shape::SizeTargets;
use siltlog_guards::CLOCK_TOLERANCE_MS;
use siltlog_manifest::Manifest;
use siltlog_metadata::{Decided, Refusal, Request, TopicId};
use siltlog_reader::{Progress, Reader, Watcher};
use siltlog_store::Budget;
pub use summary::Summary;
pub use verify::{
    CopyRelation, Damage, Depth, Lost, LostCommit, Rebuild, VerifyReport, copy_relation, repair_chain, verify_chain,
};

use crate::notes::Notes;

pub struct Compactor {
    manifest: Manifest,
    /// Its own, with no disk: the server's cache stays its consumers', and what is copied comes from the bucket.
    reader: Reader,
    options: Options,
    /// For parts of segments that are on their way to the store.
    uploads: Budget,
    notes: Mutex<Notes>,
    summary: Mutex<Summary>,
}

pub struct Options {
    pub memory_bytes: usize,
    /// How long an object outlasts the last reference to it, and how long an upload may take to be committed.
    pub gc_grace: Duration,
    pub shape: SizeTargets,
    pub watcher: Option<Watcher>,
    /// Hears whether each pass of [`Compactor::run_for_ever`] did all that was due.
    pub on_pass: Option<Box<dyn Fn(bool) + Send + Sync>>,
}

/// A partition.
type Part = (TopicId, u32);

/// How much a pass insists on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PassMode {
    /// Another pass comes after this long, so small jobs are left to grow.
    Lazy { interval: Duration },
    /// Everything that is due.
    Due,
    /// No dead record may be left in the bucket, however little there is to gain.
    Thorough,
}

pub const MIN_MEMORY_BYTES: usize = 32 << 20;
const COMMIT_TIMEOUT: Duration = Duration::from_secs(120);
const DAY_MS: i64 = 24 * 60 * 60 * 1000;

impl Options {
    pub fn new(memory_bytes: usize, gc_grace: Duration) -> Self {
        Self { memory_bytes, gc_grace, shape: SizeTargets::default(), watcher: None, on_pass: None }
    }
}

impl Compactor {
    /// Half of the memory is either two windows of input or the keys of a compaction, and an eighth is for uploads.
    /// The rest is for a small cache, blocks on their way in and out, the index and the allocator.
    pub fn new(manifest: Manifest, mut options: Options) -> Self {
        options.memory_bytes = options.memory_bytes.max(MIN_MEMORY_BYTES);
        Self {
            reader: Reader::new(manifest.clone(), options.memory_bytes / 8, None),
            uploads: Budget::new(options.memory_bytes / 8),
            notes: Mutex::default(),
            summary: Mutex::default(),
            manifest,
            options,
        }
    }

    /// How much input is read at once, when nothing else needs the memory.
    fn window_bytes(&self) -> usize {
        (self.options.memory_bytes / 4).min(self.options.shape.segment_bytes as usize)
    }

    fn now_ms(&self) -> i64 {
        self.manifest.host().now_ms()
    }

    /// What decides whether something is old enough to be removed. While the clocks disagree, it is the earliest of them.
    fn removal_ms(&self) -> i64 {
        self.manifest.host().now().removal_ms
    }

    /// Whether only a wrong clock can have given this time.
    fn is_future(&self, time_ms: i64) -> bool {
        time_ms > self.now_ms().saturating_add(CLOCK_TOLERANCE_MS)
    }

    fn tell(&self, progress: Progress) {
        self.options.watcher.iter().for_each(|watcher| watcher(progress));
    }

    async fn submit(&self, request: Request) -> Result<Decided, CompactError> {
        let decided = self.manifest.within(COMMIT_TIMEOUT, self.manifest.submit(request)).await?;
        match decided.refusal() {
            // The state will show whether it landed.
            Some(Refusal::OutcomeUnknown) => Err(CompactError::Overtaken),
            _ => Ok(decided),
        }
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

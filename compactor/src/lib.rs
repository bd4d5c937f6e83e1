//! Keeps a bucket small and quick to read, and verifies it.
//!
//! Invariant: a job reads a snapshot, writes new objects, and submits a swap that names its inputs; nothing is deleted
//! until the manifest can never refer to it again. So a compactor may be killed at any instant, or run twice at once.
//!
//! A pass (`pass.rs`) runs the jobs in this order:
//!
//! 1. `expire.rs` and `retain.rs` remove what has outlived its retention, and `erase/` what has been erased.
//! 2. `seal.rs` rewrites the writers' many fresh segments into a few that are sorted and compressed.
//! 3. `clean/` keeps the latest record of each key, as Kafka's log cleaner does.
//! 4. `merge.rs` merges small segments, and `reclaim.rs` rewrites those that hold dead records.
//! 5. `repack/` rewrites finished segments in a smaller form.
//! 6. `page.rs` moves the extents of finished segments out of the state.
//! 7. `collect.rs` and `sweep.rs` delete the objects that nothing refers to. Like `reclaim.rs`, they look only at what
//!    has changed since the last sweep (`baseline.rs`), and `liveness.rs` has their proofs.
//!
//! Sealing, erasing, merging, reclaiming and repacking share one copy loop (`rewrite.rs`). It reads through
//! `prefetch.rs`, writes through `segment_writer.rs`, and commits through `swap.rs`. `verify/` finds and repairs
//! damage.
//!
//! Compactors that share a store divide each plan's jobs through `job_queue.rs`, by the claims of `claims.rs`.

mod avro_layout;
mod baseline;
mod block_encoder;
mod claims;
mod clean;
mod collect;
mod disk_full;
mod erase;
mod error;
mod expire;
mod fresh_windows;
mod hints;
mod import;
mod index_diff;
mod job_queue;
mod liveness;
mod merge;
mod object_writer;
mod page;
mod pass;
mod pins;
mod placements;
mod prefetch;
mod reclaim;
mod references;
mod repack;
mod retain;
mod rewrite;
mod seal;
mod segment_usage;
mod segment_writer;
mod sizing;
mod summary;
mod swap;
mod sweep;
#[cfg(test)]
mod tests;
mod verify;

use std::time::Duration;

pub use erase::FrozenEraser;
pub use error::CompactError;
pub use import::{ImportedBatch, ImportedRun, ImportedSegments};
pub use object_writer::OutputFolders;
use parking_lot::Mutex;
use siltlog_guards::CLOCK_TOLERANCE_MS;
use siltlog_manifest::Manifest;
use siltlog_metadata::{Refusal, Request, Slot, SubmissionOutcome, TopicId};
use siltlog_reader::{Progress, ProgressCallback, Reader};
use siltlog_store::Budget;
pub use sizing::SizeTargets;
pub use summary::PassSummary;
pub use verify::{
    ChainRebuild, CopyRelation, Damage, LostCommit, LostRange, VerifyDepth, VerifyReport, copy_relation, repair_chain,
    verify_chain,
};

use crate::claims::Claims;
use crate::hints::Hints;

/// Runs the jobs against one store, and verifies it.
pub struct Compactor {
    manifest: Manifest,
    /// The compactor has a reader of its own, with no disk cache. So it evicts nothing that the node's consumers need,
    /// and what it copies comes from the bucket.
    reader: Reader,
    options: CompactorOptions,
    /// The budget for parts of objects that are on their way to the store.
    uploads: Budget,
    hints: Mutex<Hints>,
    claims: Mutex<Claims>,
    /// No job that is under way was planned from a state whose next slot is before this.
    planned_at: Mutex<Slot>,
    /// What the current pass has done so far.
    summary: Mutex<PassSummary>,
}

/// A compactor's budget, grace period and observers.
pub struct CompactorOptions {
    pub memory_bytes: usize,
    /// The grace period: how long an object outlasts the last reference to it, and how long an upload may take to be
    /// committed.
    pub gc_grace: Duration,
    pub size_targets: SizeTargets,
    pub output: OutputFolders,
    /// Is told of each job's progress.
    pub watcher: Option<ProgressCallback>,
    /// Is called after each pass of [`Compactor::run_forever`], with whether the pass did all that was due.
    pub on_pass: Option<Box<dyn Fn(bool) + Send + Sync>>,
}

/// A topic's id and the index of one of its partitions.
type PartitionId = (TopicId, u32);

/// How much work a pass may leave for later.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PassMode {
    /// Another pass comes after `interval`, so small jobs are left to grow.
    Background { interval: Duration },
    /// The pass does everything that is due.
    Due,
    /// No dead record may be left in the bucket, however little there is to gain.
    Thorough,
}

/// A compactor that is given less memory uses this much all the same.
pub const MIN_MEMORY_BYTES: usize = 32 << 20;
/// The memory that a fresh extent takes in the state, and in a checkpoint while one is being written.
const FRESH_EXTENT_BYTES: usize = 96;
const COMMIT_TIMEOUT: Duration = Duration::from_secs(120);
const DAY_MS: i64 = 24 * 60 * 60 * 1000;

impl CompactorOptions {
    pub fn new(memory_bytes: usize, gc_grace: Duration) -> Self {
        Self {
            memory_bytes,
            gc_grace,
            size_targets: SizeTargets::default(),
            output: OutputFolders::default(),
            watcher: None,
            on_pass: None,
        }
    }
}

impl Compactor {
    /// Half of the memory is either two windows of input or the keys of a compaction, and an eighth is for uploads.
    /// The rest is for a small cache, blocks on their way in and out, the index and the allocator.
    pub fn new(manifest: Manifest, mut options: CompactorOptions) -> Self {
        options.memory_bytes = options.memory_bytes.max(MIN_MEMORY_BYTES);
        Self {
            reader: Reader::new(manifest.clone(), options.memory_bytes / 8, None),
            uploads: Budget::new(options.memory_bytes / 8),
            hints: Mutex::default(),
            claims: Mutex::new(Claims::new(manifest.host().random() as u64)),
            planned_at: Mutex::new(manifest.snapshot().next_slot()),
            summary: Mutex::default(),
            manifest,
            options,
        }
    }

    /// How much input is read at once, when nothing else needs the memory.
    fn window_bytes(&self) -> usize {
        // A backlog takes its share first. The windows grow again as it is worked off.
        let (memory_bytes, fresh_count) = (self.options.memory_bytes, self.manifest.snapshot().fresh_count() as usize);
        let free_bytes = memory_bytes.saturating_sub(fresh_count * FRESH_EXTENT_BYTES).max(memory_bytes / 4);
        (free_bytes / 4).min(self.options.size_targets.segment_bytes as usize)
    }

    /// Declares that every job from now on will be planned from the present state or a later one.
    fn begin_planning(&self) {
        *self.planned_at.lock() = self.manifest.snapshot().next_slot();
    }

    fn now_ms(&self) -> i64 {
        self.manifest.host().now_ms()
    }

    /// The time that decides whether something is old enough to be removed. While the clocks disagree, it is the
    /// earliest of them.
    fn removal_ms(&self) -> i64 {
        self.manifest.host().now().removal_ms
    }

    /// Whether only a wrong clock can have given this time.
    fn is_future(&self, time_ms: i64) -> bool {
        time_ms > self.now_ms().saturating_add(CLOCK_TOLERANCE_MS)
    }

    fn report_progress(&self, progress: Progress) {
        self.options.watcher.iter().for_each(|watcher| watcher(progress));
    }

    /// Submits a request and waits for its outcome. A refusal is not an error here, and the caller finds it in the
    /// result.
    async fn submit(&self, request: Request) -> Result<SubmissionOutcome, CompactError> {
        if matches!(request, Request::Swap(_)) {
            self.finish_claims();
        }
        let decided = self.manifest.submit_within(COMMIT_TIMEOUT, request).await?;
        match decided.refusal() {
            // The next round starts from the head, which shows whether the request landed.
            Some(Refusal::OutcomeUnknown) => Err(CompactError::Conflict),
            _ => Ok(decided),
        }
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

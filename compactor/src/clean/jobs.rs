//! Divides the dirty partitions into jobs, so that several compactors can clean one topic.

use siltlog_metadata::claims::{Claim, Job};
use siltlog_metadata::{Slot, TopicIdPartition};

use super::PartitionToClean;
use crate::job_queue::{JobQueue, PlannedJob};
use crate::{CompactError, Compactor};

/// The work is cut into about this many jobs, since each one costs a commit.
const JOB_COUNT: u64 = 16;
/// A job is at least this many times the least work that is worth a claim. Small partitions share blocks, which each
/// job has to read again.
const MIN_JOB_FACTOR: u64 = 4;

impl Compactor {
    /// `partitions` must be sorted by affinity. A job has partitions of only one.
    pub(super) fn cleaning_jobs<'a>(
        &self,
        partitions: &'a [PartitionToClean],
        planned_at: Slot,
    ) -> JobQueue<'_, &'a [PartitionToClean]> {
        let state = self.manifest.snapshot();
        // A partition that is stuck behind a fresh extent which cannot be sealed is dirty in every pass. It must not be
        // claimed each time, or an idle node would keep writing.
        let size_bytes = |dirty: &PartitionToClean| {
            let partition = state.any_partition(dirty.partition_id.0, dirty.partition_id.1);
            let first = partition.and_then(|partition| partition.extents_from(dirty.offsets.start).next());
            if first.is_some_and(|first| first.is_fresh()) { 0 } else { dirty.size_bytes }
        };
        let total_bytes: u64 = partitions.iter().map(size_bytes).sum();
        let job_bytes = (total_bytes / JOB_COUNT).max(MIN_JOB_FACTOR * self.options.size_targets.exclusive_bytes);
        let mut filled_bytes = 0;
        let continues = |last: &PartitionToClean, next: &PartitionToClean| {
            filled_bytes += size_bytes(last);
            let continues = last.affinity == next.affinity && filled_bytes < job_bytes;
            filled_bytes = if continues { filled_bytes } else { 0 };
            continues
        };
        let jobs = partitions.chunk_by(continues).map(|job| {
            let ids = job.iter().map(|dirty| dirty.partition_id);
            PlannedJob::new(Job::cleaning(ids.map(|(topic, partition)| TopicIdPartition { topic, partition })), job)
        });
        JobQueue::new(self, planned_at, total_bytes, jobs)
    }

    /// Waits for the rewrites that others have begun of segments which the partitions may have records in. Otherwise
    /// either their swap or the cleaner's would be refused.
    pub(super) async fn wait_for_rewrites(&self, partitions: &[PartitionToClean]) -> Result<(), CompactError> {
        let may_conflict = |claim: &Claim| {
            let (state, segments) = (self.manifest.snapshot(), &claim.job.segments);
            let found =
                partitions.iter().filter_map(|dirty| state.any_partition(dirty.partition_id.0, dirty.partition_id.1));
            let mut extents = found.flat_map(|partition| partition.extents());
            !segments.is_empty() && extents.any(|extent| extent.is_page() || segments.contains(&extent.block.segment))
        };
        self.wait_for_rivals(may_conflict).await
    }
}

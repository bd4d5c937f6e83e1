//! Models what the compactor does with a steady workload: how it seals, merges, repacks and collects.

use super::{FreshObjects, MAX_GET_BYTES, MIB, Workload};

/// How the records of a workload lie in the bucket, once the oldest have reached their retention.
pub(super) struct History {
    /// The sealed and repacked records that retention keeps.
    pub retained_bytes: f64,
    /// The fresh records, and the objects that have been replaced and wait to be collected.
    pub transient_bytes: f64,
    /// The share of the retained records that is repacked.
    pub repacked_share: f64,
    seal_jobs_per_second: f64,
    /// The fresh bytes that one job seals.
    seal_job_bytes: f64,
    /// The size of a segment as it is sealed.
    segment_bytes: f64,
    /// The size of the segments that make up most of the history.
    finished_segment_bytes: f64,
    finished_per_second: f64,
    merging: Rewrite,
    repacking: Rewrite,
}

/// The bytes that one kind of job reads and writes each second.
#[derive(Default, Clone, Copy)]
struct Rewrite {
    read_bytes: f64,
    written_bytes: f64,
}

const PASS_SECONDS: f64 = 54.0;
const GRACE_SECONDS: f64 = 600.0;
/// The compactor's share of the default `--memory`, in a node that has other roles too.
const COMPACTOR_BYTES: f64 = 244.0 * MIB;
const SEAL_WINDOW_BYTES: f64 = COMPACTOR_BYTES / 4.0;
const PART_BYTES: f64 = COMPACTOR_BYTES / 24.0;
const FINISHED_SEGMENT_BYTES: f64 = 48.0 * MIB;
/// The fewest segments that are merged.
const MERGE_COUNT: f64 = 8.0;
const DAY_SECONDS: f64 = 86_400.0;
/// A segment is rewritten only to repack it if its records will stay this long.
const PAYBACK_SECONDS: f64 = DAY_SECONDS;
/// What one compactor reads in a second for such rewrites. It reads twice as much during a pass, and then pauses.
const MAX_REPACK_RATE: f64 = 8.0 * MIB;
const KEYS_PER_LIST: f64 = 1000.0;
/// A compactor claims each job with a commit of its own once this much work is due.
const MIN_CLAIMED_BYTES: f64 = 8.0 * MIB;
/// What a record adds to the key index of a repacked segment, if no other record of its block has its key.
const KEY_INDEX_BYTES: f64 = 1.3;

impl History {
    pub fn new(workload: &Workload) -> Self {
        let (rate, retention) = (workload.bytes_per_second, workload.retention.as_secs_f64());
        let sealed_rate = rate * workload.stored_ratio;
        // The compactor waits for a MiB of fresh records before it seals them, but for ten passes at most.
        let seal_seconds = (MIB / rate).clamp(PASS_SECONDS, 10.0 * PASS_SECONDS);
        let seal_jobs_per_second = (rate * seal_seconds / SEAL_WINDOW_BYTES).ceil() / seal_seconds;
        let segment_bytes = sealed_rate / seal_jobs_per_second;

        // A segment that is sealed small is finished by a merge, unless it grows too old for one first.
        let is_small = segment_bytes < FINISHED_SEGMENT_BYTES;
        let span_seconds = if workload.storage_class.is_some() { DAY_SECONDS } else { f64::MAX }.min(retention / 8.0);
        let merge_seconds = (FINISHED_SEGMENT_BYTES / sealed_rate).max(MERGE_COUNT / seal_jobs_per_second);
        let is_finished_by_merge = is_small && merge_seconds <= span_seconds;
        let (unfinished_seconds, finished_per_second) = match (is_small, is_finished_by_merge) {
            (false, _) => (0.0, seal_jobs_per_second),
            (true, true) => (merge_seconds / 2.0, 1.0 / merge_seconds),
            (true, false) => (span_seconds, seal_jobs_per_second.min(1.0 / span_seconds)),
        };

        // A merge that finishes a segment also repacks it. Any other finished segment needs a rewrite of its own, which
        // it gets only if its records will stay long enough.
        let finished_seconds = (retention - seal_seconds - unfinished_seconds).max(0.0);
        let is_worthwhile = is_finished_by_merge || finished_seconds >= PAYBACK_SECONDS;
        let index_rate = KEY_INDEX_BYTES * rate / workload.record_bytes;
        let repacked_rate = workload.repacked_ratio.filter(|_| is_worthwhile).map(|ratio| rate * ratio + index_rate);
        let repacked_seconds = if repacked_rate.is_some() { finished_seconds } else { 0.0 };
        let finished_rate = repacked_rate.unwrap_or(sealed_rate);
        let rewrite = |written_bytes| Rewrite { read_bytes: sealed_rate, written_bytes };
        let merging = is_small.then(|| rewrite(if is_finished_by_merge { finished_rate } else { sealed_rate }));
        let repacking = repacked_rate.filter(|_| !is_finished_by_merge).map(rewrite);
        let (merging, repacking) = (merging.unwrap_or_default(), repacking.unwrap_or_default());

        // A fresh object stays until a pass seals it. Whatever has been replaced stays for one to two grace periods.
        let replaced_rate = rate + merging.read_bytes + repacking.read_bytes;
        Self {
            retained_bytes: sealed_rate * (retention - repacked_seconds) + finished_rate * repacked_seconds,
            transient_bytes: rate * PASS_SECONDS + replaced_rate * 1.5 * GRACE_SECONDS,
            repacked_share: if repacked_seconds > 0.0 { repacked_seconds / retention } else { 0.0 },
            seal_jobs_per_second,
            seal_job_bytes: rate / seal_jobs_per_second,
            segment_bytes,
            finished_segment_bytes: segment_bytes.max(FINISHED_SEGMENT_BYTES) * finished_rate / sealed_rate,
            finished_per_second,
            merging,
            repacking,
        }
    }

    /// The writes and the reads each second with which the compactor seals, merges and collects.
    pub fn compactor_requests(&self, fresh: &FreshObjects) -> (f64, f64) {
        let jobs = self.seal_jobs_per_second;
        let commits = jobs * commits(self.seal_job_bytes);
        // A segment that is sealed small is later merged about once.
        let writes = jobs * puts(self.segment_bytes) + commits + self.merging.written_bytes / PART_BYTES;
        let reads = fresh.gets() + commits + self.merging.read_bytes / MAX_GET_BYTES;
        // A collection lists the recent objects, and takes a few commits, a checkpoint and a marker. The whole bucket
        // is listed once a day.
        let recent_objects = 2.0 * GRACE_SECONDS * (fresh.commits + fresh.segments.count);
        let full_scans = self.retained_bytes / self.finished_segment_bytes / KEYS_PER_LIST / DAY_SECONDS;
        (writes + (recent_objects / KEYS_PER_LIST + 11.0) / GRACE_SECONDS + full_scans, reads)
    }

    /// The fewest compactors that keep up with the repacking.
    pub fn repacking_compactors(&self) -> u32 {
        ((self.repacking.read_bytes / MAX_REPACK_RATE).ceil() as u32).max(1)
    }

    /// The writes and the reads each second that repack the segments which no merge has repacked.
    pub fn repacking_requests(&self) -> (f64, f64) {
        let (Rewrite { read_bytes, written_bytes }, segments) = (self.repacking, self.finished_per_second);
        if read_bytes == 0.0 {
            return (0.0, 0.0);
        }
        let commits = segments * commits(read_bytes / segments);
        (segments * puts(written_bytes / segments) + commits, commits + read_bytes / MAX_GET_BYTES)
    }
}

/// The writes that store a segment. A multipart upload takes three besides its parts: one begins it, one stores a note
/// of its id, and one completes it.
fn puts(size_bytes: f64) -> f64 {
    if size_bytes < PART_BYTES { 1.0 } else { (size_bytes / PART_BYTES).ceil() + 3.0 }
}

/// The commits of a job that reads this much: one that ends it, and one that claims it if it is large.
fn commits(size_bytes: f64) -> f64 {
    if size_bytes < MIN_CLAIMED_BYTES { 1.0 } else { 2.0 }
}

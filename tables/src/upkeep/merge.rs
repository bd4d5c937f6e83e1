//! Chooses the files to merge, and those whose deletes are folded in.
//!
//! A file is merged only with smaller files that together come near its own size. So a row is rewritten a number of
//! times that grows with the logarithm of its period's size, and not with the number of syncs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::live_rows;
use crate::TableSizes;
use crate::storage::DataFile;
use crate::sync::RewriteJob;

pub(super) struct MergePolicy {
    pub sizes: TableSizes,
    /// A period that has a file of this version or a later one is open, which means that it is still being written.
    pub last_ingest_version: u64,
    /// More records will soon follow, so an open period's files are left to pile up a little.
    pub expects_more: bool,
}

/// An open period's files are merged this many at a time.
const OPEN_MERGE_FILES: usize = 8;
/// Any other period is left with at most this many files that are not finished.
const MAX_SMALL_FILES: usize = 3;
/// In a period that is not open, a file is merged with the smaller ones unless it is this many times their size.
const CLOSED_SIZE_RATIO: u64 = 8;
/// The footers of all of a merge's files are in memory at once.
const MAX_MERGE_FILES: usize = 128;
/// A file is rewritten once one row in this many is deleted.
const FOLD_SHARE: u64 = 4;

impl MergePolicy {
    /// Files for which `is_apart` differs are not merged with each other.
    pub fn plan(&self, files: &[&DataFile], is_apart: impl Fn(&DataFile) -> bool) -> Vec<RewriteJob> {
        let mut periods = BTreeMap::<_, Vec<&DataFile>>::new();
        files.iter().for_each(|file| periods.entry((file.period, is_apart(file))).or_default().push(file));
        let mut jobs = Vec::new();
        for mut files in periods.into_values() {
            files.sort_by_key(|file| Reverse(live_bytes(file)));
            let is_open = files.iter().any(|file| file.version >= self.last_ingest_version);
            let sizes = Vec::from_iter(files.iter().map(|file| live_bytes(file)));
            let mut merged = files.split_off(files.len() - self.merge_count(&sizes, is_open));
            merged.sort_by_key(|file| (file.version, &file.key));
            let folded = files.into_iter().filter(|file| FOLD_SHARE * (file.rows - live_rows(file)) >= file.rows);
            let groups = folded.map(|file| vec![file]).chain((!merged.is_empty()).then_some(merged));
            jobs.extend(groups.map(|files| RewriteJob { files: files.into_iter().cloned().collect(), edit: None }));
        }
        jobs
    }

    /// How many of a period's smallest files to merge. `sizes` is in descending order.
    fn merge_count(&self, sizes: &[u64], is_open: bool) -> usize {
        let TableSizes { finished_file_bytes, tiny_file_bytes, .. } = self.sizes;
        let small = &sizes[sizes.partition_point(|size| *size >= finished_file_bytes)..];
        let (mut count, mut below_bytes, ratio) = (0, 0, if is_open { 1 } else { CLOSED_SIZE_RATIO });
        let waits = is_open && self.expects_more;
        for (below, size) in small.iter().rev().copied().enumerate().take(MAX_MERGE_FILES) {
            if below_bytes >= 2 * finished_file_bytes {
                break;
            }
            let is_surplus = !waits && small.len() - below >= MAX_SMALL_FILES;
            if size <= ratio * below_bytes || size < tiny_file_bytes || is_surplus {
                count = below + 1;
            }
            below_bytes += size;
        }
        let is_due = match is_open {
            true if waits => count >= OPEN_MERGE_FILES || below_bytes >= 2 * finished_file_bytes,
            true => small.len() > MAX_SMALL_FILES,
            false => true,
        };
        if is_due && count >= 2 { count } else { 0 }
    }
}

/// About how large a file would be without its deleted rows.
fn live_bytes(file: &DataFile) -> u64 {
    (u128::from(file.size_bytes) * u128::from(live_rows(file)) / u128::from(file.rows.max(1))) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SyncOptions;

    /// Adds `count` files to one period, merging after each. Returns the files, the most that there were after any
    /// merge, and how many times each byte was written.
    fn append(policy: &MergePolicy, count: u64, size_bytes: u64) -> (Vec<u64>, usize, u64) {
        let (mut sizes, mut most, mut written_bytes) = (Vec::new(), 0, 0);
        for _ in 0..count {
            sizes.push(size_bytes);
            written_bytes += size_bytes + settle(policy, &mut sizes, true);
            most = most.max(sizes.iter().filter(|size| **size < policy.sizes.finished_file_bytes).count());
        }
        (sizes, most, written_bytes / (count * size_bytes))
    }

    fn settle(policy: &MergePolicy, sizes: &mut Vec<u64>, is_open: bool) -> u64 {
        sizes.sort_unstable_by_key(|size| Reverse(*size));
        let count = policy.merge_count(sizes, is_open);
        if count == 0 {
            return 0;
        }
        let merged_bytes = sizes.drain(sizes.len() - count..).sum();
        sizes.push(merged_bytes);
        merged_bytes + settle(policy, sizes, is_open)
    }

    #[test]
    fn a_day_of_syncs_leaves_few_files_and_rewrites_each_byte_a_few_times() {
        for (expects_more, syncs, max_files) in [(true, 1440, 16), (false, 24, 3)] {
            let policy = MergePolicy { sizes: SyncOptions::for_node(0).sizes, last_ingest_version: 0, expects_more };
            for size_bytes in [30 << 10, 300 << 10, 3 << 20, 30 << 20] {
                let (mut sizes, most, writes) = append(&policy, syncs, size_bytes);
                assert!(most <= max_files && writes <= 8, "{syncs} of {size_bytes}: {most} files, {writes} writes");
                settle(&policy, &mut sizes, false);
                assert!(sizes.iter().filter(|size| **size < 64 << 20).count() <= 3, "{sizes:?}");
            }
        }
    }
}

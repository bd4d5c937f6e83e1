//! Decides which records share a segment, and when a segment has stopped growing. It does no I/O.

use siltlog_metadata::{Sealed, StorageClass, Topic, TopicConfig, TopicId};
use siltlog_segment::BLOCK_BYTES;

use crate::DAY_MS;

/// The sizes that the compactor aims for. Tests shrink them, to reach with a few records what otherwise takes years.
#[derive(Debug, Clone, Copy)]
pub struct SizeTargets {
    /// The size up to which a segment is filled.
    pub segment_bytes: u64,
    /// A segment this large is not merged again. Once repacked, a smaller one is not either.
    pub finished_segment_bytes: u64,
    /// A topic with this much in one job gets a segment of its own.
    pub exclusive_bytes: u64,
    /// A smaller segment costs more in requests than in bytes, so rewriting it does not count towards write
    /// amplification.
    pub small_segment_bytes: u64,
    /// The size of a block before compression.
    pub block_bytes: usize,
    /// The fewest segments that are worth a merge.
    pub merge_count: usize,
    /// This many finished extents in a row move from the state into a page.
    pub min_extents_to_page: usize,
    /// The most extents in one list of a page.
    pub list_extents: usize,
    /// The most keys in the cleaner's offset map, if memory allows that many.
    pub max_keys: usize,
}

/// Records with the same affinity may share a segment, because they will leave it at about the same time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentAffinity {
    /// The topic that has the segment to itself, if one has.
    pub only_topic: Option<TopicId>,
    pub class: StorageClass,
    pub repacks: bool,
    compacts: bool,
    is_limited_by_size: bool,
    /// The base-2 logarithm of `retention.ms`, so that topics with a similar retention go together.
    retention_magnitude: Option<u32>,
}

/// The cheaper storage classes bill a smaller object as if it were this large.
pub(crate) const MIN_CLASS_BYTES: u64 = 128 << 10;
/// The limit on write amplification. A record is written at most four times its size, and a little of that is left for
/// the index.
const MAX_WRITTEN_PERCENT: u128 = 390;
/// Records that compress better than this count as if they did not, so that a segment's lists stay small.
const MAX_COMPRESSION_RATIO: u64 = 16;
/// A segment that repacking has shrunk is finished at a size this many times smaller. Otherwise a finished segment
/// would become small enough to be merged again, and its records would be repacked twice.
const REPACKED_DIVISOR: u64 = 4;

impl Default for SizeTargets {
    fn default() -> Self {
        Self {
            segment_bytes: 256 << 20,
            finished_segment_bytes: 48 << 20,
            exclusive_bytes: 8 << 20,
            small_segment_bytes: 256 << 10,
            block_bytes: BLOCK_BYTES,
            merge_count: 8,
            min_extents_to_page: 8,
            list_extents: 128,
            max_keys: usize::MAX,
        }
    }
}

impl SizeTargets {
    /// Whether the segment may be merged again.
    pub(crate) fn is_mergeable(&self, segment: &Sealed, config: &TopicConfig, now_ms: i64) -> bool {
        let class_span_ms = (config.storage_class != StorageClass::Standard).then_some(DAY_MS);
        let span_ms = span_ms(config).into_iter().chain(class_span_ms).min();
        let finished_bytes = self.finished_segment_bytes / if is_shrunk(segment) { REPACKED_DIVISOR } else { 1 };
        segment.class == StorageClass::Standard
            && segment.size_bytes < finished_bytes
            && segment.batch_bytes / MAX_COMPRESSION_RATIO < self.finished_segment_bytes
            && span_ms.is_none_or(|span_ms| now_ms.saturating_sub(segment.born_ms) < span_ms)
            && (segment.size_bytes < self.small_segment_bytes || affords_merges(segment, 1))
    }

    /// How many times larger a merge must make the segment, to be worth one of the few merges that it can afford.
    pub(crate) fn required_growth(&self, segment: &Sealed) -> u64 {
        let count = self.merge_count as u64;
        match segment.size_bytes < self.small_segment_bytes {
            true => count / 2,
            false if affords_merges(segment, 2) => count,
            false => count * 4,
        }
    }

    /// Whether this much fits in one segment.
    pub(crate) fn fits_in_segment(&self, stored_bytes: u64, batch_bytes: u64) -> bool {
        stored_bytes <= self.segment_bytes && batch_bytes <= self.segment_bytes.saturating_mul(MAX_COMPRESSION_RATIO)
    }
}

/// How much time one segment may cover, and so how long it can hold on to expired records.
pub(crate) fn span_ms(config: &TopicConfig) -> Option<i64> {
    config.retention_ms.map(|retention_ms| retention_ms / 8)
}

/// Whether the segment has been repacked, and takes clearly less room than its batches did.
fn is_shrunk(segment: &Sealed) -> bool {
    segment.is_repacked && segment.size_bytes <= segment.batch_bytes / 10 * 9
}

/// Whether `more` merges keep the segment within [`MAX_WRITTEN_PERCENT`]. Its records were written once as they came,
/// once when they were sealed, and once for each merge.
fn affords_merges(segment: &Sealed, more: u32) -> bool {
    let (stored, produced) = (u128::from(segment.size_bytes), u128::from(segment.batch_bytes));
    (produced + stored * u128::from(1 + segment.merges + more)) * 100 <= produced * MAX_WRITTEN_PERCENT
}

impl SegmentAffinity {
    pub fn new(topic: &Topic, is_exclusive: bool) -> Self {
        let config = &topic.config;
        Self {
            only_topic: is_exclusive.then_some(topic.id),
            class: config.storage_class,
            repacks: config.repacks,
            compacts: config.compacts,
            is_limited_by_size: config.retention_bytes.is_some(),
            retention_magnitude: config.retention_ms.map(|retention_ms| retention_ms.max(1).ilog2()),
        }
    }
}

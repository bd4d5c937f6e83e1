//! Adds up how much of each sealed segment is still in use, and decides whether it is due to be rewritten.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{BlockLocation, Sealed, State, StorageClass};
use siltlog_reader::{PartitionExtent, ReadError};

use crate::baseline::BaselineState;
use crate::index_diff::{Side, diff_indexes};
use crate::placements::PARALLEL_SEGMENTS;
use crate::sizing::{MIN_CLASS_BYTES, span_ms};
use crate::{Compactor, DAY_MS, PartitionId, PassMode};

/// How much of a sealed segment is still in use, added up from the extents that point into it.
#[derive(Default)]
pub(crate) struct SegmentUsage {
    pub extent_count: usize,
    pub batch_bytes: u64,
    pub stored_bytes: u64,
    /// About how many bytes of its extents lie before their partitions' start offsets.
    trimmed_bytes: u64,
    has_trimmed: bool,
    /// Whether any extent will not soon be removed by its age.
    is_long_lived: bool,
    is_limited_by_size: bool,
    /// How much time the segment may cover, and so how long retention may take to move through it.
    pub span_ms: i64,
    pub has_wrong_class: bool,
    /// Whether a wrong clock has dated the segment in the future, so that it would never grow old.
    is_misdated: bool,
    pub is_damaged: bool,
}

/// The usage of some sealed segments, or of all.
#[derive(Default)]
pub(crate) struct IndexUsage {
    pub segments: BTreeMap<Object, (Arc<Sealed>, SegmentUsage)>,
    /// The partitions whose first page lists extents that have been trimmed away.
    pub to_prune: BTreeSet<PartitionId>,
}

impl Compactor {
    /// Walks the whole index. It fails with the errors of the pages that cannot be read, because their extents would be
    /// taken for dead bytes.
    pub(crate) async fn full_usage(&self, state: &State, mode: PassMode) -> Result<IndexUsage, Vec<ReadError>> {
        let (mut usage, now_ms) = (IndexUsage::default(), self.now_ms());
        let visit = |located: &PartitionExtent<'_>| self.add_extent(&mut usage, located, mode, now_ms);
        let unreadable = self.reader.visit_extents(state, visit).await;
        if unreadable.is_empty() { Ok(usage) } else { Err(unreadable.into_iter().map(|(_, error)| error).collect()) }
    }

    /// Finds the usage of the segments that may have become due since the baseline.
    pub(crate) async fn usage_since(
        &self,
        baseline: &BaselineState,
        state: &State,
        mode: PassMode,
    ) -> Result<IndexUsage, ReadError> {
        let (mut usage, now_ms) = (IndexUsage::default(), self.now_ms());
        // This has the segments that have lost an extent, each with the batch bytes of those extents.
        let mut dropped = BTreeMap::<Object, (Arc<Sealed>, u64)>::new();
        let visit = |side, located: &PartitionExtent<'_>| match (side, &located.extent.block.location) {
            (Side::Old, BlockLocation::Sealed(sealed)) => {
                let entry = dropped.entry(Object::of(&located.extent.block)).or_insert_with(|| (sealed.clone(), 0));
                entry.1 += located.extent.totals.batch_bytes;
            }
            (Side::Old, _) => {}
            (Side::New | Side::Both, _) => self.add_extent(&mut usage, located, mode, now_ms),
        };
        diff_indexes(&self.reader, [&baseline.state, state], visit).await?;

        // An older segment may have more extents below the pages that were not opened, unless all its bytes were seen.
        let mut to_look_up = BTreeMap::new();
        for (object, (sealed, dropped_bytes)) in dropped {
            to_look_up.extend((dropped_bytes < sealed.batch_bytes).then_some((object, sealed)));
        }
        usage.segments.retain(|object, (sealed, seen)| {
            let is_exact = seen.batch_bytes == sealed.batch_bytes || baseline.predates(*object);
            if is_exact {
                to_look_up.remove(object);
            } else if seen.has_trimmed || seen.has_wrong_class || seen.is_misdated {
                to_look_up.insert(*object, sealed.clone());
            }
            is_exact
        });
        let look_up = |(object, sealed)| self.segment_extents(state, object, sealed);
        let mut found = futures_util::stream::iter(to_look_up).map(look_up).buffered(PARALLEL_SEGMENTS);
        while let Some(extents) = found.try_next().await? {
            extents.iter().for_each(|located| self.add_to_segment(&mut usage, located, mode, now_ms));
        }
        Ok(usage)
    }

    async fn segment_extents<'a>(
        &self,
        state: &'a State,
        object: Object,
        sealed: Arc<Sealed>,
    ) -> Result<Vec<PartitionExtent<'a>>, ReadError> {
        self.extents_at(state, &self.placements(object, sealed).await?).await
    }

    /// Adds an extent whose ordinal counts from the start of its partition.
    fn add_extent(&self, usage: &mut IndexUsage, located: &PartitionExtent<'_>, mode: PassMode, now_ms: i64) {
        let top = (located.ordinal == 0).then(|| located.partition.extents().next()).flatten();
        if top.is_some_and(|top| top.is_page() && top.offsets.start < located.extent.offsets.start) {
            usage.to_prune.insert((located.topic.id, located.partition_index));
        }
        self.add_to_segment(usage, located, mode, now_ms);
    }

    fn add_to_segment(&self, all: &mut IndexUsage, located: &PartitionExtent<'_>, mode: PassMode, now_ms: i64) {
        let (extent, config, start_offset) = (&located.extent, &located.topic.config, located.partition.start_offset());
        let BlockLocation::Sealed(sealed) = &extent.block.location else { return };
        let entry = all.segments.entry(Object::of(&extent.block));
        let (_, usage) = entry.or_insert_with(|| (sealed.clone(), SegmentUsage::default()));
        let batch_bytes = extent.totals.batch_bytes;
        usage.is_damaged |= usage.extent_count == 0 && self.is_damaged(extent);
        usage.extent_count += 1;
        usage.batch_bytes += batch_bytes;
        usage.stored_bytes += extent.totals.stored_bytes;
        usage.trimmed_bytes += batch_bytes - extent.share_from(start_offset, batch_bytes);
        usage.has_trimmed |= extent.offsets.start < start_offset;
        let span_ms = span_ms(config).unwrap_or(0);
        let expires_at_ms = config.retention_ms.map(|retention_ms| extent.latest_ms().saturating_add(retention_ms));
        usage.is_long_lived |= expires_at_ms.is_none_or(|at_ms| at_ms > now_ms.saturating_add(2 * span_ms));
        usage.is_misdated |= usage.extent_count == 1 && self.is_future(sealed.made_ms);
        usage.is_limited_by_size |= config.retention_bytes.is_some();
        usage.span_ms = usage.span_ms.max(span_ms);
        usage.has_wrong_class |= sealed.class != config.storage_class
            && !self.manifest.store().is_directory()
            && sealed.class != self.usable_class(config.storage_class)
            && (sealed.class != StorageClass::Standard
                || (sealed.size_bytes >= MIN_CLASS_BYTES
                    && (mode == PassMode::Thorough
                        || !self.options.size_targets.is_mergeable(sealed, config, now_ms))));
    }
}

impl SegmentUsage {
    /// Whether the segment holds any record that the log no longer has there.
    pub fn has_dead(&self, sealed: &Sealed) -> bool {
        self.batch_bytes < sealed.batch_bytes || self.has_trimmed
    }

    /// Whether the segment should be rewritten now. Its age is taken at `until_ms`.
    pub fn is_due(&self, sealed: &Sealed, mode: PassMode, until_ms: i64) -> bool {
        let dropped_bytes = sealed.batch_bytes.saturating_sub(self.batch_bytes);
        // If `retention.bytes` applies, it will go on to empty the segment, so a copy would be wasted.
        let is_half_dead = (dropped_bytes + self.trimmed_bytes) * 2 >= sealed.batch_bytes && !self.is_limited_by_size;
        let is_old = self.due_at_ms(sealed).is_some_and(|at_ms| at_ms <= until_ms);
        let is_worthwhile = mode == PassMode::Thorough || (self.is_long_lived && is_half_dead) || is_old;
        !self.is_damaged && (self.has_wrong_class || self.is_misdated || (self.has_dead(sealed) && is_worthwhile))
    }

    /// When the segment's age will make it due, if it has dead records that are worth a rewrite.
    pub fn due_at_ms(&self, sealed: &Sealed) -> Option<i64> {
        let has_dropped = self.batch_bytes < sealed.batch_bytes;
        let max_age_ms = if has_dropped { DAY_MS } else { self.span_ms.max(DAY_MS) };
        let is_waiting = (has_dropped || self.has_trimmed) && self.is_long_lived && !self.is_damaged;
        is_waiting.then(|| sealed.made_ms.saturating_add(max_age_ms))
    }
}

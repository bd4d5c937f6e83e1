//! Finds the live segments that have erased records among their dead bytes.
//!
//! Those records may have been trimmed, expired or compacted away long before the erasure, so they need not lie in its
//! ranges. A segment's table of contents says which partitions and offsets it was written for.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::StreamExt;
use parking_lot::Mutex;
use siltlog_guards::Guard;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{BlockLocation, Extent, Offset, Sealed, State, TopicId};
use siltlog_reader::ReadError;
use siltlog_records::erased::ErasedRecords;
use siltlog_segment::PlacedBatch;

use super::search::{Held, PARALLEL_SEARCHES};
use super::{Findings, Obstacle, Targets};
use crate::prefetch::leaves;
use crate::{CompactError, Compactor, PartitionId, PassMode};

impl Compactor {
    /// Searches the dead bytes of every segment that one state refers to. No live extent may have an erased record.
    pub(super) async fn search_dead(&self, mode: PassMode, targets: &Targets) -> Result<Findings, CompactError> {
        let (state, mut findings) = (self.manifest.snapshot(), Findings::default());
        let segments = match self.full_usage(&state, mode).await {
            Ok(usage) => usage.segments,
            // A page that cannot be read may refer to any segment.
            Err(errors) => {
                errors.into_iter().try_for_each(|error| self.note_unreadable(error).map(drop))?;
                targets.keys().for_each(|topic| findings.obstruct(*topic, Obstacle::Damage));
                return Ok(findings);
            }
        };
        let mut segments = Vec::from_iter(segments);
        segments.retain(|(_, (sealed, usage))| usage.has_dead(sealed) && Guard::ErasesDeadBytes.is_on());
        for group in segments.chunks(8 * PARALLEL_SEARCHES) {
            let searches = group.iter().map(|(object, (sealed, _))| {
                self.search_segment(Some(&state), std::slice::from_ref(&state), *object, sealed, targets)
            });
            let searches = futures_util::stream::iter(Vec::from_iter(searches)).buffered(PARALLEL_SEARCHES);
            for ((object, (sealed, usage)), outcome) in group.iter().zip(searches.collect::<Vec<_>>().await) {
                let topics = match outcome {
                    // Bytes that cannot be read may be anything. A copy leaves them behind if they are dead.
                    Err(ReadError::Damaged { .. }) => targets.keys().copied().collect(),
                    outcome => outcome?,
                };
                topics.into_iter().for_each(|topic| findings.add(topic, *object, sealed, usage.is_damaged));
            }
            Box::pin(self.seal_if_urgent(mode)).await?;
        }
        Ok(findings)
    }

    /// The topics that have erased records in the segment. The extents that are live in `searched` are known to have
    /// none. Keys are decoded with the schemas of `schemas`.
    pub(super) async fn search_segment(
        &self,
        searched: Option<&State>,
        schemas: &[Arc<State>],
        object: Object,
        sealed: &Arc<Sealed>,
        targets: &Targets,
    ) -> Result<BTreeSet<TopicId>, ReadError> {
        let Object::Segment { id, .. } = object else { unreachable!("only segments are sealed") };
        let (contents, home) = (self.checked_contents(object, sealed).await?, BlockLocation::Sealed(sealed.clone()));
        let damaged =
            |why: siltlog_metadata::Contradiction| ReadError::Damaged { key: object.key(), why: why.to_string() };
        let (blocks, mut topics) = (contents.block_table.open(Some((id, &home))).map_err(damaged)?, BTreeSet::new());
        for listed in &contents.extents {
            let (topic, index) = (listed.topic, listed.partition);
            let Some(target) = targets.get(&topic).filter(|_| !topics.contains(&topic)) else { continue };
            let (extent, erasures) = (blocks.extent(&listed.extent).map_err(damaged)?, target.erasures.clone());
            let end_offset = erasures.last().end_offset(index);
            if extent.offsets.start >= end_offset {
                continue;
            }
            if let Some(state) = searched
                && self.is_wholly_live(state, (topic, index), &extent).await?
            {
                continue;
            }
            let mut leaves = leaves(&self.reader, [(&extent, Offset::ZERO)]).await?.concat();
            leaves.retain(|leaf| leaf.offsets.start < end_offset);
            let erased = Mutex::new(ErasedRecords::new(schemas, erasures, index));
            // A copy leaves dead bytes behind whatever they are, so a key that cannot be decoded is reason enough.
            let has_dead_only = searched.is_some();
            let examine = move |placed: &PlacedBatch| {
                let mut erased = erased.lock();
                let may_have = !erased.offsets_in(placed)?.is_empty() || (has_dead_only && erased.has_met_undecoded());
                Ok(if may_have { Held::Erased } else { Held::Nothing })
            };
            if self.search_leaves(leaves, examine).await? == Held::Erased {
                topics.insert(topic);
            }
        }
        Ok(topics)
    }

    /// Whether the index still has this extent of a table of contents, with all its records.
    async fn is_wholly_live(&self, state: &State, id: PartitionId, listed: &Extent) -> Result<bool, ReadError> {
        let partition = state.any_partition(id.0, id.1);
        let Some(partition) = partition.filter(|partition| partition.start_offset() <= listed.offsets.start) else {
            return Ok(false);
        };
        let live = self.reader.walk(partition, listed.offsets.start).next_where(1, |_| true).await?;
        Ok(live.is_some_and(|live| (live.block.segment, &live.offsets) == (listed.block.segment, &listed.offsets)))
    }
}

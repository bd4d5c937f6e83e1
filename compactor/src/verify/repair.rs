//! Repairs damaged segments and pages where that loses nothing, and on request gives up the rest.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Abort, Extent, Marker, Offset, Removal, Totals};

use super::{Finding, VerifyDepth, VerifyReport};
use crate::segment_writer::{ExtentEdit, SegmentOptions};
use crate::swap::Swap;
use crate::{CompactError, Compactor, PartitionId};

/// The most rounds of repair. Repairing a page can reveal damage in what it lists, and a repaired footer leaves a
/// segment to rewrite.
const MAX_ROUNDS: usize = 8;

impl Compactor {
    /// Rebuilds damaged lists, and moves what is live out of objects whose damage costs no record. Returns the damage
    /// that remains.
    pub async fn repair(&self, mut report: VerifyReport) -> Result<VerifyReport, CompactError> {
        for _ in 0..MAX_ROUNDS {
            let has_new_lists = self.rebuild_lists(&report.findings).await?;
            if !has_new_lists && !self.evacuate(&report.findings).await? {
                break;
            }
            // What a damaged page hid has not been checked at all.
            let was_hidden = report.findings.iter().any(|finding| finding.is_lost && finding.extent.is_page());
            let damaged = objects(&report.findings);
            let again = self.verify_where(VerifyDepth::Deep, |object| was_hidden || damaged.contains(object)).await?;
            report = VerifyReport { checked_bytes: report.checked_bytes.max(again.checked_bytes), ..again };
        }
        Ok(report)
    }

    /// Takes the lost offsets out of their partitions, except those whose records can still be found. Consumers then
    /// pass over them as over a gap left by compaction. Returns how many records were dropped.
    pub async fn drop_lost(&self, report: &VerifyReport) -> Result<u64, CompactError> {
        let (state, mut swap) = (self.manifest.sync().await?, Swap::new(self));
        let lost: Vec<&Finding> = report.findings.iter().filter(|finding| finding.is_lost).collect();
        swap.is_salvaged = lost.iter().any(|finding| finding.extent.is_page());
        let (mut gaps_until, mut dropped) = (BTreeMap::<PartitionId, Offset>::new(), 0);
        for (finding, mut found) in lost.iter().zip(self.salvage(&state, &lost).await?) {
            let Finding { partition_id, extent, .. } = finding;
            let partition = state.any_partition(partition_id.0, partition_id.1);
            // Segments that key compaction has replaced look just like those that the page listed, so salvaging them
            // could bring removed records back.
            if extent.is_page()
                && partition.is_none_or(|partition| partition.cleaning().until_offset() > extent.offsets.start)
            {
                found.clear();
            }
            dropped += extent.totals.records.saturating_sub(found.iter().sum::<Totals>().records);
            // Without its marker, an aborted transaction's other records would pass for committed.
            let marker = |abort: &Abort| {
                let (producer_id, time_ms) = (abort.producer_id, extent.written_ms);
                let block = Marker { producer_id, producer_epoch: 0, commits: false, time_ms }.block();
                Extent::marker(abort.marker_offset(), block, time_ms, Some(*abort))
            };
            found.extend(extent.abort_list().iter().map(marker));
            swap.add(ExtentEdit { partition_id: *partition_id, old: vec![extent.clone()], new: found });
            let until = gaps_until.entry(*partition_id).or_default();
            *until = extent.offsets.end.max(*until);
        }
        for (partition_id, gaps_until) in gaps_until {
            let config = state.any_topic(partition_id.0).ok_or(CompactError::Conflict)?.config.clone();
            swap.remove(partition_id, Removal { drops_lost: true, ..Removal::new(&config, gaps_until, None, None) });
        }
        if swap.commit().await?.is_empty() { Ok(dropped) } else { Err(CompactError::Conflict) }
    }

    /// Replaces each list whose every record can be found. Returns whether there was one.
    async fn rebuild_lists(&self, findings: &[Finding]) -> Result<bool, CompactError> {
        let (state, mut swap, mut has_edits) = (self.manifest.sync().await?, Swap::new(self), false);
        let lists: Vec<&Finding> =
            findings.iter().filter(|finding| finding.is_lost && finding.extent.height > 0).collect();
        for (Finding { partition_id, extent, .. }, found) in lists.iter().zip(self.salvage(&state, &lists).await?) {
            let Some(partition) = state.any_partition(partition_id.0, partition_id.1) else { continue };
            // Records before the start offset need not be found. How many those were is known only if the extent has no
            // gaps.
            let skipped = found.first().map_or(0, |first| first.offsets.start - extent.offsets.start);
            let is_dense = extent.totals.records == (extent.offsets.end - extent.offsets.start) as u64;
            let is_dead = is_dense && extent.offsets.start + skipped <= partition.start_offset();
            let (found_totals, listed_totals) = (found.iter().sum::<Totals>(), extent.totals);
            if (found_totals.records, found_totals.batch_bytes) == (listed_totals.records, listed_totals.batch_bytes)
                || (is_dead && found_totals.records + skipped as u64 == listed_totals.records)
            {
                swap.add(ExtentEdit { partition_id: *partition_id, old: vec![extent.clone()], new: found });
                swap.is_salvaged |= extent.is_page();
                has_edits = true;
            }
        }
        swap.commit().await.map(|_| has_edits)
    }

    /// Copies what is live out of the objects in which nothing live is damaged. Returns whether there was one.
    async fn evacuate(&self, findings: &[Finding]) -> Result<bool, CompactError> {
        self.begin_planning();
        let state = self.manifest.sync().await?;
        let with_loss = objects(findings.iter().filter(|finding| finding.is_lost));
        let without_loss: BTreeSet<Object> = &objects(findings) - &with_loss;
        let (mut extents, _) = self.extents_in(&state, |object| without_loss.contains(&object)).await;
        let (has_work, mut swap, mut opened_until) = (!extents.is_empty(), Swap::new(self), BTreeMap::new());
        for located in extents.extract_if(.., |located| located.extent.is_page()) {
            let (partition_id, offsets) = ((located.topic.id, located.partition_index), &located.extent.offsets);
            // A list within one that is being opened waits for the next round.
            if opened_until.get(&partition_id).is_none_or(|until| offsets.start >= *until) {
                opened_until.insert(partition_id, offsets.end);
                let mut children = self.reader.children(&located.extent).await?.to_vec();
                children.retain(|child| child.offsets.end > located.partition.start_offset());
                swap.add(ExtentEdit { partition_id, old: vec![located.extent], new: children });
            }
        }
        swap.commit().await?;
        extents.sort_by_key(|located| located.extent.block.segment);
        for inputs in extents.chunk_by(|a, b| a.extent.block.segment == b.extent.block.segment) {
            let segment_options =
                SegmentOptions { merges: inputs[0].extent.sealed().map_or(0, |sealed| sealed.merges), is_final: false };
            self.rewrite(inputs.to_vec(), segment_options).await?;
        }
        Ok(has_work)
    }
}

/// The objects in which the findings lie.
fn objects<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> BTreeSet<Object> {
    findings.into_iter().filter_map(|finding| Object::parse(&finding.key)).collect()
}

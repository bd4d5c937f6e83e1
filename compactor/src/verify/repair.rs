//! Mends what can be mended without loss, and on request gives up the rest.

use std::collections::{BTreeMap, BTreeSet};

use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{Abort, Extent, Marker, Removal, Totals};

use super::{Depth, Finding, VerifyReport};
use crate::output::{Edit, Purpose};
use crate::swap::Swap;
use crate::{CompactError, Compactor, Part};

/// Mending a page can show damage in what it lists, and a mended footer leaves a segment to rewrite.
const ROUNDS: usize = 8;

impl Compactor {
    /// Rebuilds damaged lists, and moves what is live out of objects whose damage costs no record. Returns what remains.
    pub async fn repair(&self, mut verdict: VerifyReport) -> Result<VerifyReport, CompactError> {
        for _ in 0..ROUNDS {
            let has_new_lists = self.rebuild_lists(&verdict.findings).await?;
            if !has_new_lists && !self.evacuate(&verdict.findings).await? {
                break;
            }
            // What a damaged page hid has not been checked at all.
            let was_hidden = verdict.findings.iter().any(|finding| finding.is_lost && finding.extent.is_page());
            let damaged = objects(&verdict.findings);
            let again = self.verify_some(Depth::Deep, |object| was_hidden || damaged.contains(object)).await?;
            verdict = VerifyReport { checked_bytes: verdict.checked_bytes.max(again.checked_bytes), ..again };
        }
        Ok(verdict)
    }

    /// Takes the lost offsets out of their partitions, but for those whose records can still be found. Consumers then
    /// pass over them as over a gap left by compaction. Returns how many records that cost.
    pub async fn drop_lost(&self, verdict: &VerifyReport) -> Result<u64, CompactError> {
        let (state, mut swap) = (self.manifest.sync().await?, Swap::new(self));
        let lost: Vec<&Finding> = verdict.findings.iter().filter(|finding| finding.is_lost).collect();
        let (mut gaps_until, mut dropped) = (BTreeMap::<Part, i64>::new(), 0);
        for (finding, mut found) in lost.iter().zip(self.salvage(&state, &lost).await?) {
            let Finding { part, extent, .. } = finding;
            let partition = state.any_partition(part.0, part.1);
            // Segments that were replaced by key compaction look just like those that the page listed.
            if extent.is_page()
                && partition.is_none_or(|partition| partition.cleaning().until_offset > extent.offsets.start)
            {
                found.clear();
            }
            dropped += extent.totals.records.saturating_sub(found.iter().sum::<Totals>().records);
            // Without its marker, an aborted transaction's other records would pass for committed.
            let marker = |abort: &Abort| {
                let (producer_id, time_ms) = (abort.producer_id, extent.written_ms);
                let block = Marker { producer_id, producer_epoch: 0, commits: false, time_ms }.block();
                Extent::marker(abort.marker_offset, block, time_ms, Some(*abort))
            };
            found.extend(extent.abort_list().iter().map(marker));
            swap.add(Edit { part: *part, old: vec![extent.clone()], new: found });
            let until = gaps_until.entry(*part).or_default();
            *until = extent.offsets.end.max(*until);
        }
        for (part, gaps_until) in gaps_until {
            let config = state.any_topic(part.0).ok_or(CompactError::Overtaken)?.config.clone();
            swap.remove(part, Removal { config, gaps_until, compacted_ms: None, cleaning: None });
        }
        if swap.commit().await?.is_empty() { Ok(dropped) } else { Err(CompactError::Overtaken) }
    }

    /// Replaces each list whose every record can be found. Returns whether there was one.
    async fn rebuild_lists(&self, findings: &[Finding]) -> Result<bool, CompactError> {
        let (state, mut swap, mut has_edits) = (self.manifest.sync().await?, Swap::new(self), false);
        let lists: Vec<&Finding> =
            findings.iter().filter(|finding| finding.is_lost && finding.extent.height > 0).collect();
        for (Finding { part, extent, .. }, found) in lists.iter().zip(self.salvage(&state, &lists).await?) {
            let Some(partition) = state.any_partition(part.0, part.1) else { continue };
            // What lay before the start need not be found. Only where there are no gaps is it known how much that was.
            let skipped = found.first().map_or(0, |first| first.offsets.start - extent.offsets.start);
            let is_dense = extent.totals.records == (extent.offsets.end - extent.offsets.start) as u64;
            let is_dead = is_dense && extent.offsets.start + skipped <= partition.start_offset();
            let (has, had) = (found.iter().sum::<Totals>(), extent.totals);
            if (has.records, has.batch_bytes) == (had.records, had.batch_bytes)
                || (is_dead && has.records + skipped as u64 == had.records)
            {
                swap.add(Edit { part: *part, old: vec![extent.clone()], new: found });
                has_edits = true;
            }
        }
        swap.commit().await.map(|_| has_edits)
    }

    /// Copies what is live out of the objects in which nothing live is damaged. Returns whether there was one.
    async fn evacuate(&self, findings: &[Finding]) -> Result<bool, CompactError> {
        let state = self.manifest.sync().await?;
        let harmed = objects(findings.iter().filter(|finding| finding.is_lost));
        let sound: BTreeSet<Object> = &objects(findings) - &harmed;
        let (mut extents, _) = self.extents_in(&state, |object| sound.contains(&object)).await;
        let (has_work, mut swap, mut opened_until) = (!extents.is_empty(), Swap::new(self), BTreeMap::new());
        for held in extents.extract_if(.., |held| held.extent.is_page()) {
            let (part, offsets) = ((held.topic.id, held.index), &held.extent.offsets);
            // A list within one that is being opened waits for the next round.
            if opened_until.get(&part).is_none_or(|until| offsets.start >= *until) {
                opened_until.insert(part, offsets.end);
                let mut children = self.reader.children(&held.extent).await?.to_vec();
                children.retain(|child| child.offsets.end > held.partition.start_offset());
                swap.add(Edit { part, old: vec![held.extent], new: children });
            }
        }
        swap.commit().await?;
        extents.sort_by_key(|held| held.extent.block.segment);
        for inputs in extents.chunk_by(|a, b| a.extent.block.segment == b.extent.block.segment) {
            let purpose =
                Purpose { merges: inputs[0].extent.sealed().map_or(0, |sealed| sealed.merges), is_final: false };
            self.rewrite(inputs.to_vec(), purpose).await?;
        }
        Ok(has_work)
    }
}

fn objects<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> BTreeSet<Object> {
    findings.into_iter().filter_map(|finding| Object::parse(&finding.key)).collect()
}

//! Works out what a damaged list held, from the segments' own tables of contents.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use siltlog_manifest::chain::keys::{self, Object};
use siltlog_metadata::catalog::Contents;
use siltlog_metadata::{Abort, Block, BlockLocation, Extent, Sealed, State};
use siltlog_reader::{ReadError, read_contents};
use siltlog_segment::{Batches, Placed};

use super::Finding;
use crate::output::leaf;
use crate::pack::share;
use crate::{CompactError, Compactor, Part};

const PARALLEL_SEGMENTS: usize = 16;

impl Compactor {
    /// For each finding, the extents within it that can still be found, in order.
    pub(super) async fn salvage(&self, state: &State, findings: &[&Finding]) -> Result<Vec<Vec<Extent>>, CompactError> {
        let mut found = self.salvage_pages(state, findings).await?;
        for (finding, found) in findings.iter().zip(&mut found).filter(|(finding, _)| finding.extent.height == 1) {
            *found = undamaged(self.salvage_footer(finding.part, &finding.extent).await)?.unwrap_or_default();
        }
        Ok(found)
    }

    /// Goes through every segment in the bucket. None is deleted while a page is damaged, so some are dead: where two
    /// have the same offsets, the newer wins.
    async fn salvage_pages(&self, state: &State, findings: &[&Finding]) -> Result<Vec<Vec<Extent>>, CompactError> {
        let mut pages = BTreeMap::<Part, Vec<usize>>::new();
        for (at, finding) in findings.iter().enumerate().filter(|(_, finding)| finding.extent.is_page()) {
            pages.entry(finding.part).or_default().push(at);
        }
        let store = self.manifest.store();
        let mut segments = if pages.is_empty() { Vec::new() } else { store.inventory(keys::SEGMENTS).await? };
        let epoch =
            |key: &str| if let Some(Object::Segment { epoch, .. }) = Object::parse(key) { Some(epoch) } else { None };
        segments.sort_by_cached_key(|listed| std::cmp::Reverse((epoch(&listed.key), listed.modified_ms)));
        let reads =
            segments.iter().map(async |listed| (listed, read_contents(store, &listed.key, listed.size_bytes).await));
        let mut reads = futures_util::stream::iter(reads).buffered(PARALLEL_SEGMENTS);
        let mut found = vec![BTreeMap::<i64, Extent>::new(); findings.len()];
        while let Some((listed, contents)) = reads.next().await {
            let (Some(Object::Segment { epoch, id }), Some(contents)) =
                (Object::parse(&listed.key), undamaged(contents)?)
            else {
                continue;
            };
            let Some(unplaced) = extents(&contents, id, &BlockLocation::Sealed(Arc::default())) else { continue };
            // It counts as old and finished. If it was in another storage class, it is rewritten in due course.
            let batch_bytes = unplaced.iter().map(|(_, extent)| extent.totals.batch_bytes).sum();
            let (size_bytes, merges) = (listed.size_bytes, u8::MAX.into());
            let home =
                BlockLocation::Sealed(Arc::new(Sealed { epoch, size_bytes, batch_bytes, merges, ..Sealed::default() }));
            for (part, extent) in extents(&contents, id, &home).into_iter().flatten() {
                let partition = state.any_partition(part.0, part.1);
                let is_live = partition.is_some_and(|partition| extent.offsets.end > partition.start_offset());
                for &at in pages.get(&part).into_iter().flatten().filter(|_| is_live) {
                    let (page, Range { start, end }) = (&findings[at].extent.offsets, extent.offsets.clone());
                    let is_free = found[at].range(start + 1..).next().is_none_or(|(_, next)| next.offsets.start >= end);
                    if page.start <= start && end <= page.end && is_free {
                        found[at].insert(end, extent.clone());
                    }
                }
            }
        }
        Ok(found.into_iter().map(|extents| extents.into_values().collect()).collect())
    }

    /// A segment's extents lie one after another in its blocks, in the order of its table of contents.
    async fn salvage_footer(&self, part: Part, parent: &Extent) -> Result<Vec<Extent>, ReadError> {
        let (Block { segment, home, .. }, key) = (&*parent.block, Object::of(&parent.block).key());
        let size_bytes = parent.sealed().map_or(0, |sealed| sealed.size_bytes);
        let contents = read_contents(self.manifest.store(), &key, size_bytes).await?;
        let (Ok(blocks), Some(listed)) =
            (contents.catalog.open(Some((*segment, home))), extents(&contents, *segment, home))
        else {
            return Ok(Vec::new());
        };
        let before = listed.iter().take_while(|(owner, extent)| (*owner, &extent.offsets) != (part, &parent.offsets));
        let start: u64 = before.map(|(_, extent)| extent.totals.batch_bytes).sum();
        let (mut leaves, mut block_start) = (Vec::new(), 0);
        // Each producer's records since its last marker.
        let mut unmarked = BTreeMap::<i64, u64>::new();
        for block in blocks.0 {
            let within = |at: u64| at.saturating_sub(block_start).min(block.plain_bytes() as u64) as usize;
            let bytes = within(start)..within(start + parent.totals.batch_bytes);
            block_start += block.plain_bytes() as u64;
            if bytes.is_empty() {
                continue;
            }
            let read = self.reader.load(vec![block.clone()]).await.into_values().next().expect("one was asked for");
            let Some(read) = undamaged(read)? else { continue };
            let (mut batches, mut position) = (Vec::new(), bytes.start as u32);
            for batch in Batches(read.slice(bytes)).map_while(Result::ok) {
                let end = position + batch.bytes().len() as u32;
                let placed = Placed { base_offset: batch.base_offset(), batch };
                let mut leaf = leaf(&placed, parent, block.clone(), std::mem::replace(&mut position, end)..end);
                match (placed.batch.transactor(), placed.abort_reach()) {
                    (None, _) => {}
                    // Without knowing where it began, its records could not be told from committed ones.
                    (_, Some(u32::MAX)) => return Ok(Vec::new()),
                    (Some(producer_id), Some(reach)) => {
                        let (marker_offset, records) = (placed.base_offset, unmarked.remove(&producer_id).unwrap_or(0));
                        let first_offset = marker_offset - i64::from(reach);
                        leaf.note_marker(Some(Abort { producer_id, first_offset, marker_offset, records }));
                    }
                    (Some(producer_id), None) if placed.batch.is_marker() => drop(unmarked.remove(&producer_id)),
                    (Some(producer_id), None) => *unmarked.entry(producer_id).or_default() += leaf.totals.records,
                }
                batches.push(leaf);
            }
            if let Some(first) = batches.first() {
                let mut whole = Extent::over(&batches, 0, block.clone(), first.bytes.start..position);
                whole.totals.stored_bytes = share(&block, &whole.bytes);
                leaves.push(whole);
            }
        }
        Ok(leaves)
    }
}

fn extents(contents: &Contents, id: siltlog_metadata::SegmentId, home: &BlockLocation) -> Option<Vec<(Part, Extent)>> {
    let blocks = contents.catalog.open(Some((id, home))).ok()?;
    contents
        .extents
        .iter()
        .map(|owned| Some(((owned.topic, owned.partition), blocks.extent(&owned.extent).ok()?)))
        .collect()
}

/// Damage only means that there is less to find.
fn undamaged<T>(read: Result<T, ReadError>) -> Result<Option<T>, ReadError> {
    match read {
        Err(ReadError::Damaged { .. }) => Ok(None),
        read => read.map(Some),
    }
}

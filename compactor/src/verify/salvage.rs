//! Works out what a damaged list held, from the segments' own tables of contents.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use siltlog_manifest::chain::keys::{self, Object};
use siltlog_metadata::{Abort, Block, BlockLocation, Contents, Extent, Offset, OwnedExtent, Sealed, State};
use siltlog_reader::{ReadError, read_contents};
use siltlog_segment::{Batch, PRODUCED_PREFIX_BYTES, PlacedBatch};

use super::Finding;
use crate::object_writer::stored_share;
use crate::segment_writer::batch_leaf;
use crate::{CompactError, Compactor, PartitionId};

const PARALLEL_SEGMENTS: usize = 16;

impl Compactor {
    /// For each finding, the extents within it that can still be found, in order.
    pub(super) async fn salvage(&self, state: &State, findings: &[&Finding]) -> Result<Vec<Vec<Extent>>, CompactError> {
        let mut found = self.salvage_pages(state, findings).await?;
        for (finding, found) in findings.iter().zip(&mut found).filter(|(finding, _)| finding.extent.height == 1) {
            *found =
                ignore_damage(self.salvage_footer(finding.partition_id, &finding.extent).await)?.unwrap_or_default();
        }
        Ok(found)
    }

    /// Finds what damaged pages listed, by going through every segment in the bucket. The bucket may
    /// also hold segments that have been replaced, so where two have the same offsets, the newer wins.
    async fn salvage_pages(&self, state: &State, findings: &[&Finding]) -> Result<Vec<Vec<Extent>>, CompactError> {
        let mut pages = BTreeMap::<PartitionId, Vec<usize>>::new();
        for (index, finding) in findings.iter().enumerate().filter(|(_, finding)| finding.extent.is_page()) {
            pages.entry(finding.partition_id).or_default().push(index);
        }
        let store = self.manifest.store();
        let mut segments = if pages.is_empty() { Vec::new() } else { store.list_objects(keys::SEGMENTS).await? };
        // A collector does not open the baseline's pages, so it may at any moment delete an orphan that came after
        // them. Such a page cannot have listed a later segment, and must not be rebuilt from one.
        let baseline = if pages.is_empty() { None } else { self.load_baseline(None).await? };
        let is_later = |object| baseline.as_ref().is_some_and(|baseline| baseline.predates(object));
        let epoch =
            |key: &str| if let Some(Object::Segment { epoch, .. }) = Object::parse(key) { Some(epoch) } else { None };
        segments.sort_by_cached_key(|listed| std::cmp::Reverse((epoch(&listed.key), listed.modified_ms)));
        let reads =
            segments.iter().map(async |listed| (listed, read_contents(store, &listed.key, listed.size_bytes).await));
        let mut reads = futures_util::stream::iter(reads).buffered(PARALLEL_SEGMENTS);
        let mut found = vec![BTreeMap::<Offset, Extent>::new(); findings.len()];
        while let Some((listed, contents)) = reads.next().await {
            let (Some(Object::Segment { epoch, id }), Some(contents)) =
                (Object::parse(&listed.key), ignore_damage(contents)?)
            else {
                continue;
            };
            let Some(unplaced) = listed_extents(&contents, id, &BlockLocation::Sealed(Arc::default())) else {
                continue;
            };
            // The segment's history is unknown, so it counts as old and finished. If it was in another storage class,
            // it is rewritten in due course.
            let batch_bytes = unplaced.iter().map(|(_, extent)| extent.totals.batch_bytes).sum();
            let (size_bytes, merges) = (listed.size_bytes, u8::MAX.into());
            let (is_repacked, key_index) = (contents.key_index.is_some(), contents.key_index);
            let sealed = Sealed { epoch, size_bytes, batch_bytes, merges, is_repacked, key_index, ..Sealed::default() };
            let home = BlockLocation::Sealed(Arc::new(sealed));
            for (partition_id, extent) in listed_extents(&contents, id, &home).into_iter().flatten() {
                let partition = state.any_partition(partition_id.0, partition_id.1);
                let is_live = partition.is_some_and(|partition| extent.offsets.end > partition.start_offset());
                for &index in pages.get(&partition_id).into_iter().flatten().filter(|_| is_live) {
                    let (page, Range { start, end }) = (&findings[index].extent.offsets, extent.offsets.clone());
                    let is_free =
                        found[index].range(start + 1..).next().is_none_or(|(_, next)| next.offsets.start >= end);
                    let may_be_listed =
                        is_later(Object::of(&findings[index].extent.block)) || !is_later(Object::Segment { epoch, id });
                    if page.start <= start && end <= page.end && is_free && may_be_listed {
                        found[index].insert(end, extent.clone());
                    }
                }
            }
        }
        Ok(found.into_iter().map(|extents| extents.into_values().collect()).collect())
    }

    /// Rebuilds the leaves of a damaged list in a footer, by parsing their batches. They can be located because a
    /// segment's extents lie one after another in its blocks, in the order of its table of contents.
    async fn salvage_footer(&self, partition_id: PartitionId, parent: &Extent) -> Result<Vec<Extent>, ReadError> {
        let (Block { segment, location: home, .. }, key) = (&*parent.block, Object::of(&parent.block).key());
        let size_bytes = parent.sealed().map_or(0, |sealed| sealed.size_bytes);
        let contents = read_contents(self.manifest.store(), &key, size_bytes).await?;
        let (Ok(blocks), Some(listed)) =
            (contents.block_table.open(Some((*segment, home))), listed_extents(&contents, *segment, home))
        else {
            return Ok(Vec::new());
        };
        let is_parent = |(owner, extent): &(_, Extent)| (*owner, &extent.offsets) == (partition_id, &parent.offsets);
        let Some(index) = listed.iter().position(is_parent) else { return Ok(Vec::new()) };
        let plain_bytes = |owned: &OwnedExtent| owned.plain_bytes.unwrap_or(owned.extent.batch_bytes);
        let start: u64 = contents.extents[..index].iter().map(plain_bytes).sum();
        let end = start + plain_bytes(&contents.extents[index]);
        let (mut leaves, mut block_start) = (Vec::new(), 0);
        // How many records each producer has written since its last marker.
        let mut records_since_marker = BTreeMap::<i64, u64>::new();
        for block in blocks.0 {
            let within = |position: u64| position.saturating_sub(block_start).min(block.plain_bytes() as u64) as usize;
            let bytes = within(start)..within(end);
            block_start += block.plain_bytes() as u64;
            if bytes.is_empty() {
                continue;
            }
            let read =
                self.reader.load_blocks(vec![block.clone()]).await.into_values().next().expect("one was asked for");
            let Some(read) = ignore_damage(read)? else { continue };
            let (mut batches, mut position) = (Vec::new(), bytes.start as u32);
            let prefix_bytes = if block.is_repacked { PRODUCED_PREFIX_BYTES } else { 0 };
            for batch in Batch::all_in(read.slice(bytes), block.is_repacked).map_while(Result::ok) {
                let end = position + (prefix_bytes + batch.bytes().len()) as u32;
                let placed = PlacedBatch { base_offset: batch.base_offset(), batch };
                let mut leaf = batch_leaf(&placed, parent, block.clone(), std::mem::replace(&mut position, end)..end);
                match (placed.batch.transactional_producer_id(), placed.abort_reach()) {
                    (None, _) => {}
                    // The marker does not say where its aborted transaction began, so those records could not be told
                    // from committed ones.
                    (_, Some(u32::MAX)) => return Ok(Vec::new()),
                    (Some(producer_id), Some(reach)) => {
                        let (marker_offset, records) =
                            (placed.base_offset, records_since_marker.remove(&producer_id).unwrap_or(0));
                        let first_offset = marker_offset - i64::from(reach);
                        leaf.note_marker(Some(Abort::new(producer_id, first_offset, marker_offset, records)));
                    }
                    (Some(producer_id), None) if placed.batch.is_marker() => {
                        records_since_marker.remove(&producer_id);
                    }
                    (Some(producer_id), None) => {
                        *records_since_marker.entry(producer_id).or_default() += leaf.totals.records
                    }
                }
                batches.push(leaf);
            }
            if let Some(first) = batches.first() {
                let mut combined = Extent::parent_of(&batches, 0, block.clone(), first.bytes.start..position);
                combined.totals.stored_bytes = stored_share(&block, &combined.bytes);
                leaves.push(combined);
            }
        }
        Ok(leaves)
    }
}

/// The extents in a table of contents, with their partitions, or `None` if it is inconsistent.
fn listed_extents(
    contents: &Contents,
    id: siltlog_metadata::SegmentId,
    home: &BlockLocation,
) -> Option<Vec<(PartitionId, Extent)>> {
    let blocks = contents.block_table.open(Some((id, home))).ok()?;
    contents
        .extents
        .iter()
        .map(|owned| Some(((owned.topic, owned.partition), blocks.extent(&owned.extent).ok()?)))
        .collect()
}

/// Turns damage into `None`, since here it only means that there is less to find.
fn ignore_damage<T>(read: Result<T, ReadError>) -> Result<Option<T>, ReadError> {
    match read {
        Err(ReadError::Damaged { .. }) => Ok(None),
        read => read.map(Some),
    }
}

//! Checks the objects that a state refers to. It goes object by object, since many partitions can share each block.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use siltlog_manifest::chain::keys::{self, Object};
use siltlog_metadata::{Block, Extent, Offset, State};
use siltlog_reader::{BlockKey, PartitionExtent, ReadError, batches, read_contents};

use super::key_index::KeyIndexVerifier;
use super::{Finding, VerifyDepth, VerifyReport};
use crate::prefetch::EXTENT_OVERHEAD_BYTES;
use crate::{CompactError, Compactor, PartitionId, Progress};

const PARALLEL_OBJECTS: usize = 8;

impl Compactor {
    /// Checks the index, and then each object that `is_wanted` accepts.
    pub(super) async fn check_objects(
        &self,
        state: &State,
        depth: VerifyDepth,
        is_wanted: impl Fn(&Object) -> bool,
    ) -> Result<VerifyReport, CompactError> {
        let (mut report, mut counts) = self.check_index(state).await?;
        counts.retain(|object, _| is_wanted(object));

        let store = self.manifest.store();
        let listings = [keys::COMMITS, keys::SEGMENTS, keys::PAGES].map(|prefix| store.list_objects(prefix));
        let listed = futures_util::future::try_join_all(listings).await?.into_iter().flatten();
        let sizes: BTreeMap<Object, u64> =
            listed.filter_map(|listed| Some((Object::parse(&listed.key)?, listed.size_bytes))).collect();
        let is_deep = depth == VerifyDepth::Deep;
        if is_deep {
            let total_bytes = counts.keys().filter_map(|object| sizes.get(object)).sum();
            self.report_progress(Progress::Began { job: "reading", total_bytes: Some(total_bytes) });
        }
        // Each walk through the index gathers the extents of as many objects as memory allows.
        while !counts.is_empty() {
            let (mut chunk, mut size_bytes) = (BTreeSet::new(), 0);
            while size_bytes < self.window_bytes()
                && let Some((object, count)) = counts.pop_first()
            {
                size_bytes += count * EXTENT_OVERHEAD_BYTES / 4;
                chunk.insert(object);
            }
            let (mut extents, _) = self.extents_in(state, |object| chunk.contains(&object)).await;
            extents.sort_by_key(|located| Object::of(&located.extent.block));
            let objects = extents.chunk_by(|a, b| Object::of(&a.extent.block) == Object::of(&b.extent.block));
            let checks = objects.map(async |extents| {
                let size_bytes = sizes.get(&Object::of(&extents[0].extent.block)).copied();
                let is_size_right = size_bytes.is_some_and(|size_bytes| {
                    extents.iter().all(|located| has_expected_size(&located.extent, size_bytes))
                });
                // Only reading shows what a short object still has. And a listing is not a snapshot, so an object that
                // it lacks may exist.
                let findings =
                    if is_deep || !is_size_right { self.read_object(extents, size_bytes).await? } else { Vec::new() };
                Ok::<_, ReadError>((findings, size_bytes.filter(|_| is_deep).unwrap_or(0)))
            });
            let mut checks = futures_util::stream::iter(checks).buffer_unordered(PARALLEL_OBJECTS);
            while let Some((findings, size_bytes)) = checks.try_next().await? {
                report.findings.extend(findings);
                report.checked_bytes += size_bytes;
            }
        }
        Ok(report)
    }

    /// Walks the whole index, looking for gaps and for pages that cannot be read. Also returns how many extents point
    /// into each object.
    async fn check_index(&self, state: &State) -> Result<(VerifyReport, BTreeMap<Object, usize>), ReadError> {
        self.report_progress(Progress::Began { job: "checking the index", total_bytes: None });
        let (mut report, mut counts) = (VerifyReport::default(), BTreeMap::<Object, usize>::new());
        let mut ends = BTreeMap::<PartitionId, Offset>::new();
        let visit = |located: &PartitionExtent<'_>| {
            let (extent, partition) = (&located.extent, located.partition);
            *counts.entry(Object::of(&extent.block)).or_default() += 1;
            let end = ends.entry((located.topic.id, located.partition_index)).or_default();
            if extent.offsets.start > partition.gaps_until().max(partition.start_offset()).max(*end)
                && *end >= Offset::ZERO
            {
                let why =
                    format!("the index has nothing for offsets {} to {} before it", *end, extent.offsets.start - 1);
                report.findings.extend(lossless_finding(located, ReadError::damaged(&extent.block, why)));
            }
            // If a page cannot be entered, what follows it has nothing to be compared with.
            *end = if extent.is_page() { Offset::NONE } else { extent.offsets.end };
            report.extents += u64::from(!extent.is_page());
        };
        let unreadable = self.reader.visit_extents(state, visit).await;
        let partitions = || state.all_topics().flat_map(|topic| topic.partitions()).map(|(_, partition)| partition);
        report.records = partitions().map(|partition| partition.record_count()).sum();
        counts.remove(&Object::TransactionMarker);
        report.objects = counts.len() as u64;
        for (located, error) in unreadable {
            report.findings.push(Finding::new(&located, &located.extent, error)?);
        }
        Ok((report, counts))
    }

    /// Reads all of one object, given the extents that point into it.
    async fn read_object(
        &self,
        extents: &[PartitionExtent<'_>],
        size_bytes: Option<u64>,
    ) -> Result<Vec<Finding>, ReadError> {
        let (first, mut findings) = (&extents[0], Vec::new());
        let mut blocks = BTreeMap::<BlockKey, (Arc<Block>, Vec<(&PartitionExtent<'_>, Extent)>)>::new();
        if !first.extent.is_fresh() {
            match self.listed_blocks(&first.extent, size_bytes).await {
                Ok(listed) => {
                    blocks.extend(listed.into_iter().map(|block| (BlockKey::from(&*block), (block, Vec::new()))))
                }
                Err(error @ ReadError::Damaged { .. }) => findings.extend(lossless_finding(first, error)),
                Err(error) => return Err(error),
            }
        }
        for located in extents.iter().filter(|located| !located.extent.is_page()) {
            let mut walk = self.reader.walk_within(&located.extent, located.partition.start_offset());
            loop {
                match walk.next_leaf().await {
                    Ok(None) => break,
                    Ok(Some(leaf)) => {
                        let entry = blocks.entry(BlockKey::from(&*leaf.block));
                        entry.or_insert_with(|| (leaf.block.clone(), Vec::new())).1.push((located, leaf));
                    }
                    // A list can be rebuilt only if its segment has its full size. One that is gone or cut short has
                    // lost records along with its footer.
                    Err(error) => {
                        let is_repairable =
                            size_bytes.is_some_and(|size_bytes| has_expected_size(&located.extent, size_bytes));
                        findings.push(Finding { is_repairable, ..Finding::new(located, &located.extent, error)? });
                    }
                }
            }
        }
        let indexed =
            extents.iter().find(|located| located.extent.sealed().is_some_and(|sealed| sealed.key_index.is_some()));
        let mut keys = KeyIndexVerifier::open(self, &indexed.unwrap_or(first).extent).await;
        while !blocks.is_empty() {
            let (mut window, mut plain_bytes) = (Vec::new(), 0);
            while plain_bytes < self.window_bytes() / PARALLEL_OBJECTS
                && let Some((_, entry)) = blocks.pop_first()
            {
                plain_bytes += window.push_mut(entry).0.plain_bytes();
            }
            let read = self.reader.load_blocks(window.iter().map(|(block, _)| block.clone()).collect()).await;
            for (block, leaves) in window {
                let bytes = &read[&BlockKey::from(&*block)];
                match bytes {
                    Err(error @ ReadError::Damaged { .. }) if leaves.is_empty() => {
                        findings.extend(lossless_finding(first, error.clone()))
                    }
                    Err(error @ ReadError::Unavailable(_)) => return Err(error.clone()),
                    _ => {}
                }
                let mut intact = Vec::new();
                for (located, leaf) in leaves {
                    let checked = bytes.clone().and_then(|bytes| batches(&leaf, &bytes)).and_then(|batches| {
                        let passes_crc = batches.iter().all(|placed| placed.batch.passes_crc());
                        if passes_crc { Ok(batches) } else { Err(ReadError::damaged(&block, "a batch fails its CRC")) }
                    });
                    match checked {
                        Ok(batches) => intact.extend(batches),
                        Err(error) => findings.push(Finding::new(located, &leaf, error)?),
                    }
                }
                keys.check(&block, intact).await;
                self.report_progress(Progress::Advanced { bytes: block.size_bytes.into() });
            }
        }
        match keys.finish() {
            Err(error @ ReadError::Unavailable(_)) => return Err(error),
            // An index that has a damaged block has already been reported.
            Err(error) if findings.is_empty() => findings.extend(lossless_finding(first, error)),
            _ => {}
        }
        Ok(findings)
    }

    /// The blocks of a sealed segment or a page, by its own table of contents.
    async fn listed_blocks(&self, extent: &Extent, size_bytes: Option<u64>) -> Result<Vec<Arc<Block>>, ReadError> {
        let block = &extent.block;
        let expected_bytes = extent.sealed().map(|sealed| sealed.size_bytes);
        if let Some((found, expected)) = size_bytes.zip(expected_bytes).filter(|(found, expected)| found != expected) {
            return Err(ReadError::damaged(block, format_args!("it has {found} bytes, not {expected}")));
        }
        let size_bytes = size_bytes.or(expected_bytes).ok_or_else(|| ReadError::damaged(block, "it is missing"))?;
        let contents = read_contents(self.manifest.store(), &Object::of(block).key(), size_bytes).await?;
        let blocks = contents.block_table.open(Some((block.segment, &block.location)));
        Ok(blocks.map_err(|why| ReadError::damaged(block, why))?.0)
    }
}

/// A finding for damage that costs no record.
fn lossless_finding(located: &PartitionExtent<'_>, error: ReadError) -> Option<Finding> {
    Finding::new(located, &located.extent, error).ok().map(|finding| Finding {
        is_lost: false,
        is_repairable: true,
        ..finding
    })
}

/// Whether an object of `size_bytes` has the size that the extent expects.
fn has_expected_size(extent: &Extent, size_bytes: u64) -> bool {
    keys::block_range(&extent.block).end <= size_bytes
        && extent.sealed().is_none_or(|sealed| sealed.size_bytes == size_bytes)
}

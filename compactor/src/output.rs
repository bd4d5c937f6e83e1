//! A sealed segment in the making. Each run of extents that goes in comes out as one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use siltlog_metadata::{Block, BlockLocation, Extent, Sealed, StorageClass, Totals};
use siltlog_segment::Placed;
use siltlog_store::StoreError;

use crate::pack::Pack;
use crate::shape::{MIN_CLASS_BYTES, Pool};
use crate::{Compactor, Part};

pub(crate) struct Output<'a> {
    compactor: &'a Compactor,
    pack: Pack<'a>,
    sealed: Sealed,
    runs: Vec<Edit>,
}

/// Extents that follow one another in a partition, and those that take their place.
pub(crate) struct Edit {
    pub part: Part,
    pub old: Vec<Extent>,
    pub new: Vec<Extent>,
}

/// Why a segment is being written.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Purpose {
    pub merges: u32,
    /// Whether it gets its topic's storage class even if it is small enough to be merged again.
    pub is_final: bool,
}

impl<'a> Output<'a> {
    pub fn new(compactor: &'a Compactor, epoch: u64, pool: Pool, purpose: Purpose) -> Self {
        let sealed = Sealed {
            epoch,
            born_ms: i64::MAX,
            made_ms: compactor.now_ms(),
            merges: purpose.merges,
            is_exclusive: pool.only_topic.is_some(),
            ..Sealed::default()
        };
        let class_from_bytes = if purpose.is_final { MIN_CLASS_BYTES } else { compactor.options.shape.exclusive_bytes };
        let class = (compactor.usable_class(pool.class), class_from_bytes);
        let pack = Pack::new(compactor, BlockLocation::Sealed(Arc::new(sealed.clone())), class);
        Self { compactor, pack, sealed, runs: Vec::new() }
    }

    /// Whether the segment could take all of `extent` too.
    pub fn has_room_for(&self, extent: &Extent) -> bool {
        let Totals { stored_bytes, batch_bytes, .. } = extent.totals;
        let shape = &self.compactor.options.shape;
        self.pack.is_empty()
            || shape.holds(self.pack.size_bytes() + stored_bytes, self.sealed.batch_bytes + batch_bytes)
    }

    /// Says which extent the next batches come from. `adjoins` if it follows the last one in its partition.
    pub async fn begin(&mut self, part: Part, old: &Extent, adjoins: bool) -> Result<(), StoreError> {
        let born_ms = old.sealed().map_or(old.written_ms, |sealed| sealed.born_ms);
        self.sealed.born_ms = self.sealed.born_ms.min(born_ms).min(self.sealed.made_ms);
        if let Some(run) = self.runs.last_mut().filter(|run| adjoins && run.part == part) {
            run.old.push(old.clone());
            return Ok(());
        }
        // Ending with the partition spares a reader of one partition the bytes of the others.
        if self.pack.open.len() >= self.compactor.options.shape.block_bytes / 2 {
            self.pack.cut().await?;
        }
        self.runs.push(Edit { part, old: vec![old.clone()], new: Vec::new() });
        Ok(())
    }

    /// Takes a batch of the leaf `source`. It has no record before `start_offset`.
    pub async fn push(&mut self, placed: &Placed, source: &Extent, start_offset: i64) -> Result<(), StoreError> {
        let (size_bytes, block_bytes) = (placed.batch.bytes().len(), self.compactor.options.shape.block_bytes);
        if self.pack.open.len() + size_bytes > block_bytes {
            self.pack.cut().await?;
        }
        if self.pack.open.is_empty() {
            self.pack.open.reserve_exact(block_bytes.max(size_bytes));
        }
        let start = self.pack.open.len() as u32;
        match source.abort_at(placed.base_offset) {
            Some(abort) => placed.seal_abort_into(abort.first_offset, &mut self.pack.open),
            None => placed.seal_into(&mut self.pack.open),
        }
        self.sealed.batch_bytes += size_bytes as u64;
        let mut leaf = leaf(placed, source, self.pack.open_block().clone(), start..self.pack.open.len() as u32);
        leaf.offsets.start = leaf.offsets.start.max(start_offset);
        let leaves = &mut self.runs.last_mut().expect("a run has begun").new;
        match leaves.last_mut().filter(|last| Arc::ptr_eq(&last.block, &leaf.block)) {
            Some(last) => {
                last.absorb(&leaf);
                last.bytes.end = leaf.bytes.end;
            }
            None => leaves.push(leaf),
        }
        Ok(())
    }

    /// Writes the footer. Returns the key, unless nothing was left to store.
    pub async fn finish(self) -> Result<(Option<String>, Vec<Edit>), StoreError> {
        let Self { mut pack, sealed, mut runs, .. } = self;
        if pack.is_empty() {
            return Ok((None, runs));
        }
        pack.cut().await?;
        // An extent that lies in one block points straight at it, which spares its readers the footer.
        for run in runs.iter_mut().filter(|run| run.new.len() > 1) {
            run.new = vec![pack.list(&mut run.new, 1).await?];
        }
        for run in &mut runs {
            pack.resolve(&mut run.new).await?;
        }
        let extents: Vec<_> = runs.iter().filter_map(|run| Some((run.part, run.new.first()?))).collect();
        let packed = pack.finish(&extents).await?;
        let home =
            BlockLocation::Sealed(Arc::new(Sealed { size_bytes: packed.size_bytes, class: packed.class, ..sealed }));
        let mut blocks = BTreeMap::new();
        for extent in runs.iter_mut().flat_map(|run| &mut run.new) {
            let described = || Arc::new(Block { home: home.clone(), ..Block::clone(&extent.block) });
            extent.block = blocks.entry(extent.block.position).or_insert_with(described).clone();
        }
        Ok((Some(packed.key), runs))
    }
}

/// The extent of one batch that comes from `source`. Its share of the stored bytes is left for the caller.
pub(crate) fn leaf(placed: &Placed, source: &Extent, block: Arc<Block>, bytes: Range<u32>) -> Extent {
    let mut leaf = Extent {
        offsets: placed.base_offset.max(source.offsets.start)..placed.records_end_offset(),
        height: 0,
        totals: Totals {
            records: placed.batch.record_count() as u64,
            batch_bytes: bytes.len() as u64,
            ..Totals::default()
        },
        block,
        bytes,
        min_timestamp_ms: source.min_timestamp_ms,
        max_timestamp_ms: placed.batch.max_timestamp_ms(),
        written_ms: source.written_ms,
        tombstones_since_ms: placed.tombstones_since_ms(),
        aborts: None,
    };
    if placed.batch.is_marker() {
        leaf.note_marker(source.abort_at(placed.base_offset));
    }
    leaf
}

impl Compactor {
    pub(crate) fn usable_class(&self, class: StorageClass) -> StorageClass {
        let is_usable = !self.manifest.store().is_directory() && !self.notes.lock().refused_classes.contains(&class);
        if is_usable { class } else { StorageClass::Standard }
    }
}

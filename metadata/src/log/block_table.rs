//! Converts extents to and from their stored form, in which they refer to a block table for their blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use prost::Message;

use super::stored_object::Location as StoredLocation;
use crate::apply::{require, require_known};
use crate::{
    Block, BlockLocation, BlockTable, Contradiction, Epoch, Extent, ExtentList, Offset, Sealed, SegmentId,
    StorageClass, StoredBlock, StoredExtent, StoredInline, StoredObject, StoredSealed, Totals,
};

/// Builds a block table while it turns extents into their stored form.
#[derive(Default)]
pub struct BlockTableBuilder {
    block_table: BlockTable,
    objects: BTreeMap<(SegmentId, BlockLocation), u32>,
    blocks: BTreeMap<(u32, u64), u32>,
    /// The object in which the table will be stored, if the table must not describe it.
    host: Option<SegmentId>,
}

/// A block table's blocks, ready to be shared by its extents.
pub struct DecodedBlocks(pub Vec<Arc<Block>>);

impl BlockTableBuilder {
    /// Starts a table that will lie in `host`, which is not finished and so cannot be described yet.
    pub fn inside(host: SegmentId) -> Self {
        Self { host: Some(host), ..Self::default() }
    }

    /// Adds the block unless the table has it already, and returns its index.
    pub fn block(&mut self, block: &Block) -> u32 {
        let BlockTable { objects, blocks } = &mut self.block_table;
        let object = if self.host == Some(block.segment) {
            0
        } else {
            *self.objects.entry((block.segment, block.location.clone())).or_insert_with(|| {
                objects.push(StoredObject { id: block.segment, location: Some(StoredLocation::from(&block.location)) });
                objects.len() as u32
            })
        };
        let Block { position, size_bytes, crc32c, plain_bytes, is_repacked, .. } = *block;
        *self.blocks.entry((object, position)).or_insert_with(|| {
            blocks.push(StoredBlock { object, position, size_bytes, crc32c, plain_bytes, is_repacked });
            blocks.len() as u32 - 1
        })
    }

    pub fn extent(&mut self, extent: &Extent) -> StoredExtent {
        StoredExtent {
            block: self.block(&extent.block),
            position: extent.bytes.start,
            size_bytes: extent.bytes.len() as u32,
            height: extent.height.into(),
            base_offset: extent.offsets.start.0,
            offset_count: (extent.offsets.end - extent.offsets.start) as u64,
            min_timestamp_ms: extent.min_timestamp_ms,
            max_timestamp_ms: extent.max_timestamp_ms,
            written_ms: extent.written_ms,
            tombstones_since_ms: extent.tombstones_since_ms,
            records: extent.totals.records,
            batch_bytes: extent.totals.batch_bytes,
            repacked_bytes: Some(extent.totals.repacked_bytes).filter(|bytes| extent.is_page() && *bytes > 0),
            stored_bytes: extent.totals.stored_bytes,
            hidden: extent.totals.hidden,
            aborts: extent.aborts.as_deref().cloned().map(Box::new),
        }
    }

    /// The table with the blocks that have been added up to now.
    pub(crate) fn so_far(&self) -> &BlockTable {
        &self.block_table
    }

    pub fn finish(self) -> BlockTable {
        self.block_table
    }
}

impl BlockTable {
    /// Decodes the blocks. `host` is the object that the table was read from, unless that is a commit or a checkpoint.
    pub fn open(&self, host: Option<(SegmentId, &BlockLocation)>) -> Result<DecodedBlocks, Contradiction> {
        let mut objects = vec![host.map(|(id, location)| (id, location.clone()))];
        for object in &self.objects {
            let location = object.location.as_ref().ok_or(Contradiction::UNKNOWN_KIND)?;
            if let StoredLocation::Sealed(sealed) = location {
                require_known::<StorageClass>(sealed.class)?;
            }
            objects.push(Some((object.id, location.into())));
        }
        let block = |&StoredBlock { object, position, size_bytes, crc32c, plain_bytes, is_repacked }: &StoredBlock| {
            let object = objects.get(object as usize).and_then(Clone::clone);
            let (segment, location) = object.ok_or(Contradiction("it has a block in no known object"))?;
            Ok(Arc::new(Block { segment, position, size_bytes, plain_bytes, is_repacked, crc32c, location }))
        };
        self.blocks.iter().map(block).collect::<Result<_, _>>().map(DecodedBlocks)
    }

    /// Whether it describes a block or a segment that a binary of format level 1 would misread.
    pub(super) fn has_repacked(&self) -> bool {
        let is_repacked = |object: &StoredObject| matches!(object.location, Some(StoredLocation::Sealed(sealed)) if sealed.is_repacked);
        self.objects.iter().any(is_repacked) || self.blocks.iter().any(|block| block.is_repacked)
    }
}

impl DecodedBlocks {
    pub fn extent(&self, stored: &StoredExtent) -> Result<Extent, Contradiction> {
        let block = self.0.get(stored.block as usize).ok_or(Contradiction("it has an extent in no block"))?;
        let heights = match block.location {
            BlockLocation::Object { .. } | BlockLocation::Commit { .. } | BlockLocation::Marker(_) => 0..=0,
            BlockLocation::Sealed(_) => 0..=1,
            BlockLocation::Page { .. } => 2..=u8::MAX.into(),
        };
        require(heights.contains(&stored.height), "it has an extent in the wrong kind of object")?;
        let (offsets, bytes) =
            block.locate_extent(stored.base_offset(), stored.offset_count, stored.position, stored.size_bytes)?;
        Ok(Extent {
            offsets,
            height: stored.height as u8,
            block: block.clone(),
            bytes,
            min_timestamp_ms: stored.min_timestamp_ms,
            max_timestamp_ms: stored.max_timestamp_ms,
            written_ms: stored.written_ms,
            tombstones_since_ms: stored.tombstones_since_ms,
            aborts: stored.aborts.as_deref().cloned().map(Arc::new),
            totals: Totals {
                records: stored.records,
                hidden: stored.hidden,
                batch_bytes: stored.batch_bytes,
                repacked_bytes: stored.repacked_bytes.unwrap_or(block.repacked_share(stored.batch_bytes)),
                stored_bytes: stored.stored_bytes,
            },
        })
    }

    pub fn extents(&self, stored: &[StoredExtent]) -> Result<Vec<Extent>, Contradiction> {
        stored.iter().map(|extent| self.extent(extent)).collect()
    }
}

impl Block {
    /// Checks that an extent fits in this block, and returns its offsets and its bytes.
    pub(super) fn locate_extent(
        &self,
        base_offset: Offset,
        offset_count: u64,
        position: u32,
        size_bytes: u32,
    ) -> Result<(Range<Offset>, Range<u32>), Contradiction> {
        let end_offset = base_offset
            .non_negative()
            .filter(|_| offset_count > 0)
            .and_then(|base| base.0.checked_add_unsigned(offset_count))
            .map(Offset);
        let end = position.checked_add(size_bytes).filter(|end| *end as usize <= self.plain_bytes());
        Ok((
            base_offset..end_offset.ok_or(Contradiction("it has an extent with no offsets"))?,
            position..end.ok_or(Contradiction("it has an extent outside its block"))?,
        ))
    }
}

impl Extent {
    /// Encodes the list that a parent of `children` will point at, in the object `host`.
    pub fn encode_list(children: &[Self], host: SegmentId) -> Vec<u8> {
        let mut table = BlockTableBuilder::inside(host);
        let extents = children.iter().map(|child| table.extent(child)).collect();
        ExtentList { block_table: table.finish(), extents }.encode_to_vec()
    }

    /// Reads the list that this extent points at in `block`, and checks that it agrees with the extent.
    pub fn children(&self, block: &[u8]) -> Result<Vec<Self>, Contradiction> {
        let list = ExtentList::decode(&block[self.bytes.start as usize..self.bytes.end as usize]);
        let list = list.map_err(|_| Contradiction("a list of extents does not decode"))?;
        let children =
            list.block_table.open(Some((self.block.segment, &self.block.location)))?.extents(&list.extents)?;
        require(
            !children.is_empty()
                && children.iter().all(|child| child.height < self.height)
                && children.is_sorted_by(|a, b| a.offsets.end <= b.offsets.start)
                && Self::parent_of(&children, self.height, self.block.clone(), self.bytes.clone()) == *self,
            "a list of extents disagrees with the extent that points at it",
        )?;
        Ok(children)
    }
}

impl From<&BlockLocation> for StoredLocation {
    fn from(location: &BlockLocation) -> Self {
        match *location {
            BlockLocation::Object { epoch } => Self::FreshInEpoch(epoch.0),
            BlockLocation::Commit { slot, position } => Self::Inline(StoredInline { slot, position }),
            BlockLocation::Page { epoch } => Self::PageInEpoch(epoch.0),
            BlockLocation::Marker(marker) => Self::Marker(marker),
            BlockLocation::Sealed(ref sealed) => {
                let Sealed { epoch, size_bytes, batch_bytes, born_ms, made_ms, merges, is_exclusive, .. } = **sealed;
                Self::Sealed(StoredSealed {
                    epoch: epoch.0,
                    size_bytes,
                    batch_bytes,
                    born_ms,
                    made_ms,
                    merges,
                    is_exclusive,
                    class: sealed.class.into(),
                    is_repacked: sealed.is_repacked,
                    key_index: sealed.key_index,
                })
            }
        }
    }
}

impl From<&StoredLocation> for BlockLocation {
    fn from(stored: &StoredLocation) -> Self {
        match *stored {
            StoredLocation::FreshInEpoch(epoch) => Self::Object { epoch: Epoch(epoch) },
            StoredLocation::Inline(StoredInline { slot, position }) => Self::Commit { slot, position },
            StoredLocation::PageInEpoch(epoch) => Self::Page { epoch: Epoch(epoch) },
            StoredLocation::Marker(marker) => Self::Marker(marker),
            StoredLocation::Sealed(sealed) => {
                let StoredSealed { epoch, size_bytes, batch_bytes, born_ms, made_ms, merges, is_exclusive, .. } =
                    sealed;
                Self::Sealed(Arc::new(Sealed {
                    epoch: Epoch(epoch),
                    size_bytes,
                    batch_bytes,
                    born_ms,
                    made_ms,
                    merges,
                    is_exclusive,
                    class: sealed.class(),
                    is_repacked: sealed.is_repacked,
                    key_index: sealed.key_index,
                }))
            }
        }
    }
}

//! The stored form of extents, in commits, checkpoints, pages and footers alike. Extents refer to a catalog for their
//! blocks, and blocks for their objects, so that what they share is stored once.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost::{Message, Oneof};
use serde::Serialize;

use super::apply::{known, require};
use super::{Aborts, Block, BlockLocation, Contradiction, Extent, Marker, Sealed, StorageClass, Totals};
use crate::{SegmentId, Slot, TopicId};

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct BlockTable {
    #[prost(message, repeated, tag = "1")]
    objects: Vec<StoredObject>,
    #[prost(message, repeated, tag = "2")]
    blocks: Vec<StoredBlock>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
struct StoredObject {
    #[prost(message, required, tag = "1")]
    id: SegmentId,
    #[prost(oneof = "StoredHome", tags = "2, 3, 4, 5, 6")]
    #[serde(flatten)]
    home: Option<StoredHome>,
}

#[derive(Clone, PartialEq, Serialize, Oneof)]
#[serde(rename_all = "snake_case")]
enum StoredHome {
    #[prost(uint64, tag = "2")]
    FreshInEpoch(u64),
    #[prost(message, tag = "3")]
    Riding(StoredRide),
    #[prost(message, tag = "4")]
    Sealed(StoredSealed),
    #[prost(uint64, tag = "5")]
    PageInEpoch(u64),
    #[prost(message, tag = "6")]
    Marker(Marker),
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct StoredRide {
    #[prost(message, required, tag = "1")]
    slot: Slot,
    #[prost(uint64, tag = "2")]
    position: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct StoredSealed {
    #[prost(uint64, tag = "1")]
    epoch: u64,
    #[prost(uint64, tag = "2")]
    size_bytes: u64,
    #[prost(uint64, tag = "3")]
    batch_bytes: u64,
    #[prost(int64, tag = "4")]
    born_ms: i64,
    #[prost(int64, tag = "5")]
    made_ms: i64,
    #[prost(uint32, tag = "6")]
    merges: u32,
    #[prost(bool, tag = "7")]
    is_exclusive: bool,
    #[prost(enumeration = "StorageClass", tag = "8")]
    class: i32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Message)]
struct StoredBlock {
    /// Counts from 1; 0 is the object that holds the catalog.
    #[prost(uint32, tag = "1")]
    object: u32,
    #[prost(uint64, tag = "2")]
    position: u64,
    #[prost(uint32, tag = "3")]
    size_bytes: u32,
    #[prost(fixed32, tag = "4")]
    crc32c: u32,
    #[prost(uint32, optional, tag = "5")]
    #[serde(skip_serializing_if = "Option::is_none")]
    plain_bytes: Option<u32>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct StoredExtent {
    /// Counts from 0.
    #[prost(uint32, tag = "1")]
    block: u32,
    #[prost(uint32, tag = "2")]
    position: u32,
    #[prost(uint32, tag = "3")]
    size_bytes: u32,
    #[prost(uint32, tag = "4")]
    height: u32,
    #[prost(int64, tag = "5")]
    base_offset: i64,
    #[prost(uint64, tag = "6")]
    offset_count: u64,
    #[prost(int64, tag = "7")]
    min_timestamp_ms: i64,
    #[prost(int64, tag = "8")]
    max_timestamp_ms: i64,
    #[prost(int64, tag = "9")]
    written_ms: i64,
    #[prost(int64, optional, tag = "10")]
    #[serde(skip_serializing_if = "Option::is_none")]
    tombstones_since_ms: Option<i64>,
    #[prost(uint64, tag = "11")]
    records: u64,
    #[prost(uint64, tag = "12")]
    batch_bytes: u64,
    #[prost(uint64, tag = "13")]
    stored_bytes: u64,
    #[prost(uint64, tag = "14")]
    hidden: u64,
    #[prost(message, optional, boxed, tag = "15")]
    #[serde(skip_serializing_if = "Option::is_none")]
    aborts: Option<Box<Aborts>>,
}

/// What an extent of height 1 or more points at.
#[derive(Clone, PartialEq, Message)]
struct List {
    #[prost(message, required, tag = "1")]
    catalog: BlockTable,
    #[prost(message, repeated, tag = "2")]
    extents: Vec<StoredExtent>,
}

/// The table of contents of a sealed segment or a page. Readers do not need it, since extents point at blocks. It lets
/// every byte be checked, and says whose records a segment holds even if the manifest is lost.
#[derive(Clone, PartialEq, Serialize, Message)]
pub struct Contents {
    /// Has every block before this one, in order.
    #[prost(message, required, tag = "1")]
    pub catalog: BlockTable,
    #[prost(message, repeated, tag = "2")]
    pub extents: Vec<OwnedExtent>,
}

#[derive(Clone, PartialEq, Serialize, Message)]
pub struct OwnedExtent {
    #[prost(message, required, tag = "1")]
    pub topic: TopicId,
    #[prost(uint32, tag = "2")]
    pub partition: u32,
    #[prost(message, required, tag = "3")]
    #[serde(flatten)]
    pub extent: StoredExtent,
}

/// Fills a catalog as extents are stored.
#[derive(Default)]
pub struct BlockTableBuilder {
    catalog: BlockTable,
    objects: BTreeMap<(SegmentId, BlockLocation), u32>,
    blocks: BTreeMap<(u32, u64), u32>,
    host: Option<SegmentId>,
}

/// A catalog's blocks, ready to be shared by its extents.
pub struct Blocks(pub Vec<Arc<Block>>);

impl BlockTableBuilder {
    /// For a catalog that will lie in `host`, which is not finished and so cannot be described yet.
    pub fn inside(host: SegmentId) -> Self {
        Self { host: Some(host), ..Self::default() }
    }

    pub fn block(&mut self, block: &Block) -> u32 {
        let BlockTable { objects, blocks } = &mut self.catalog;
        let object = if self.host == Some(block.segment) {
            0
        } else {
            *self.objects.entry((block.segment, block.home.clone())).or_insert_with(|| {
                objects.push(StoredObject { id: block.segment, home: Some(StoredHome::from(&block.home)) });
                objects.len() as u32
            })
        };
        let Block { position, size_bytes, crc32c, plain_bytes, .. } = *block;
        *self.blocks.entry((object, position)).or_insert_with(|| {
            blocks.push(StoredBlock { object, position, size_bytes, crc32c, plain_bytes });
            blocks.len() as u32 - 1
        })
    }

    pub fn extent(&mut self, extent: &Extent) -> StoredExtent {
        StoredExtent {
            block: self.block(&extent.block),
            position: extent.bytes.start,
            size_bytes: extent.bytes.len() as u32,
            height: extent.height.into(),
            base_offset: extent.offsets.start,
            offset_count: (extent.offsets.end - extent.offsets.start) as u64,
            min_timestamp_ms: extent.min_timestamp_ms,
            max_timestamp_ms: extent.max_timestamp_ms,
            written_ms: extent.written_ms,
            tombstones_since_ms: extent.tombstones_since_ms,
            records: extent.totals.records,
            batch_bytes: extent.totals.batch_bytes,
            stored_bytes: extent.totals.stored_bytes,
            hidden: extent.totals.hidden,
            aborts: extent.aborts.as_deref().cloned().map(Box::new),
        }
    }

    pub fn finish(self) -> BlockTable {
        self.catalog
    }
}

impl BlockTable {
    /// `host` is the object that the catalog was read from, unless that is a commit or a checkpoint.
    pub fn open(&self, host: Option<(SegmentId, &BlockLocation)>) -> Result<Blocks, Contradiction> {
        let mut objects = vec![host.map(|(id, home)| (id, home.clone()))];
        for object in &self.objects {
            let home = object.home.as_ref().ok_or(Contradiction::UNKNOWN_KIND)?;
            if let StoredHome::Sealed(sealed) = home {
                known::<StorageClass>(sealed.class)?;
            }
            objects.push(Some((object.id, home.into())));
        }
        let block = |&StoredBlock { object, position, size_bytes, crc32c, plain_bytes }: &StoredBlock| {
            let object = objects.get(object as usize).and_then(Clone::clone);
            let (segment, home) = object.ok_or(Contradiction("it has a block in no known object"))?;
            Ok(Arc::new(Block { segment, position, size_bytes, plain_bytes, crc32c, home }))
        };
        self.blocks.iter().map(block).collect::<Result<_, _>>().map(Blocks)
    }
}

impl Blocks {
    pub fn extent(&self, stored: &StoredExtent) -> Result<Extent, Contradiction> {
        let block = self.0.get(stored.block as usize).ok_or(Contradiction("it has an extent in no block"))?;
        let heights = match block.home {
            BlockLocation::Object { .. } | BlockLocation::Commit { .. } | BlockLocation::Marker(_) => 0..=0,
            BlockLocation::Sealed(_) => 0..=1,
            BlockLocation::Page { .. } => 2..=u8::MAX.into(),
        };
        require(heights.contains(&stored.height), "it has an extent in the wrong kind of object")?;
        let (offsets, bytes) =
            block.place(stored.base_offset, stored.offset_count, stored.position, stored.size_bytes)?;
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
                stored_bytes: stored.stored_bytes,
            },
        })
    }

    pub fn extents(&self, stored: &[StoredExtent]) -> Result<Vec<Extent>, Contradiction> {
        stored.iter().map(|extent| self.extent(extent)).collect()
    }
}

impl Block {
    /// The offsets and bytes of an extent in this block.
    pub(super) fn place(
        &self,
        base_offset: i64,
        offset_count: u64,
        position: u32,
        size_bytes: u32,
    ) -> Result<(std::ops::Range<i64>, std::ops::Range<u32>), Contradiction> {
        let end_offset =
            base_offset.checked_add_unsigned(offset_count).filter(|_| offset_count > 0 && base_offset >= 0);
        let end = position.checked_add(size_bytes).filter(|end| *end as usize <= self.plain_bytes());
        Ok((
            base_offset..end_offset.ok_or(Contradiction("it has an extent with no offsets"))?,
            position..end.ok_or(Contradiction("it has an extent outside its block"))?,
        ))
    }
}

impl Extent {
    /// The bytes for a parent of `children` to point at, in the object `host`.
    pub fn encode_list(children: &[Self], host: SegmentId) -> Vec<u8> {
        let mut cataloguer = BlockTableBuilder::inside(host);
        let extents = children.iter().map(|child| cataloguer.extent(child)).collect();
        List { catalog: cataloguer.finish(), extents }.encode_to_vec()
    }

    /// Reads the list that this extent points at in `block`, and checks that it is what the extent says.
    pub fn children(&self, block: &[u8]) -> Result<Vec<Self>, Contradiction> {
        let list = List::decode(&block[self.bytes.start as usize..self.bytes.end as usize]);
        let list = list.map_err(|_| Contradiction("a list of extents does not decode"))?;
        let children = list.catalog.open(Some((self.block.segment, &self.block.home)))?.extents(&list.extents)?;
        require(
            !children.is_empty()
                && children.iter().all(|child| child.height < self.height)
                && children.is_sorted_by(|a, b| a.offsets.end <= b.offsets.start)
                && Self::over(&children, self.height, self.block.clone(), self.bytes.clone()) == *self,
            "a list of extents disagrees with the extent that points at it",
        )?;
        Ok(children)
    }
}

impl From<&BlockLocation> for StoredHome {
    fn from(home: &BlockLocation) -> Self {
        match *home {
            BlockLocation::Object { epoch } => Self::FreshInEpoch(epoch),
            BlockLocation::Commit { slot, position } => Self::Riding(StoredRide { slot, position }),
            BlockLocation::Page { epoch } => Self::PageInEpoch(epoch),
            BlockLocation::Marker(marker) => Self::Marker(marker),
            BlockLocation::Sealed(ref sealed) => {
                let Sealed { epoch, size_bytes, batch_bytes, born_ms, made_ms, merges, is_exclusive, class } = **sealed;
                let class = class.into();
                Self::Sealed(StoredSealed {
                    epoch,
                    size_bytes,
                    batch_bytes,
                    born_ms,
                    made_ms,
                    merges,
                    is_exclusive,
                    class,
                })
            }
        }
    }
}

impl From<&StoredHome> for BlockLocation {
    fn from(stored: &StoredHome) -> Self {
        match *stored {
            StoredHome::FreshInEpoch(epoch) => Self::Object { epoch },
            StoredHome::Riding(StoredRide { slot, position }) => Self::Commit { slot, position },
            StoredHome::PageInEpoch(epoch) => Self::Page { epoch },
            StoredHome::Marker(marker) => Self::Marker(marker),
            StoredHome::Sealed(sealed) => {
                let StoredSealed { epoch, size_bytes, batch_bytes, born_ms, made_ms, merges, is_exclusive, .. } =
                    sealed;
                let class = sealed.class();
                Self::Sealed(Arc::new(Sealed {
                    epoch,
                    size_bytes,
                    batch_bytes,
                    born_ms,
                    made_ms,
                    merges,
                    is_exclusive,
                    class,
                }))
            }
        }
    }
}

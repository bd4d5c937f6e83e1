//! Writes an object of compressed blocks as a stream: a sealed segment or a page.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use siltlog_manifest::chain::keys::Object;
use siltlog_metadata::{
    Block, BlockLocation, BlockTableBuilder, Contents, Extent, KeyIndexLocation, OwnedExtent, SegmentId, StorageClass,
};
use siltlog_reader::{KeyIndexBuilder, encode_contents};
use siltlog_records::key_index::DECODER_VERSION;
use siltlog_segment::{BLOCK_BYTES, checksum};
use siltlog_store::{MIN_PART_BYTES, StoreError, StoreErrorKind, UPLOADS, Upload};
use tokio_util::task::AbortOnDropHandle;

use crate::block_encoder::EncodedBlock;
use crate::{Compactor, PartitionId};

/// An object that is being written. Its blocks are compressed in the background, and uploaded in parts as they come.
pub(crate) struct ObjectWriter<'a> {
    compactor: &'a Compactor,
    /// A placeholder for the open block, for extents that are made before it has a position and a checksum.
    open_block: Arc<Block>,
    /// The lists in the open block, if that is a block of lists.
    open_lists: Vec<u8>,
    /// The blocks that are being compressed, each with its size before that.
    compressing: VecDeque<(AbortOnDropHandle<EncodedBlock>, usize)>,
    /// The blocks that have been compressed and given their positions.
    blocks: Vec<Arc<Block>>,
    /// The key index, once a block has come with its keys.
    key_index: Option<KeyIndexBuilder>,
    /// The key index's own blocks. They are kept apart, because a placeholder's position is an index into `blocks`.
    key_index_blocks: Vec<Arc<Block>>,
    size_bytes: u64,
    /// The bytes that do not fill a part yet.
    unsent: VecDeque<Bytes>,
    /// The multipart upload, once the object has outgrown one part.
    upload: Option<Upload>,

    /// The storage class, and the size from which the object gets it.
    class: (StorageClass, u64),
}

/// Where in its store a compactor writes. Only one that works inside a backup needs other than the default.
#[derive(Debug, Clone)]
pub struct OutputFolders {
    /// What comes before each object's own key. It is empty, or ends in a slash.
    pub objects: String,
    /// The folder for the notes of unfinished uploads.
    pub upload_notes: String,
}

impl Default for OutputFolders {
    fn default() -> Self {
        Self { objects: String::new(), upload_notes: UPLOADS.into() }
    }
}

/// An extent for the table of contents.
pub(crate) struct ListedExtent<'a> {
    pub partition_id: PartitionId,
    pub extent: &'a Extent,
    /// The size of its batches in their blocks, after decompression.
    pub plain_bytes: u64,
}

/// An object that has been uploaded.
pub(crate) struct WrittenObject {
    pub key: String,
    pub size_bytes: u64,
    pub class: StorageClass,
    pub key_index: Option<KeyIndexLocation>,
}

/// Larger parts would save few requests.
const MAX_PART_BYTES: usize = 16 << 20;
/// Lists are read one at a time, so their blocks are smaller than those of records.
const LIST_BLOCK_BYTES: usize = 256 << 10;
/// A key index is held in memory until it has the size of this many blocks. A look-up makes one read for each such
/// group.
const KEY_GROUP_BLOCKS: usize = 4;
const PARALLEL_BLOCKS: usize = 3;

impl<'a> ObjectWriter<'a> {
    pub fn new(compactor: &'a Compactor, location: BlockLocation, class: (StorageClass, u64)) -> Self {
        let segment = SegmentId::from_random(compactor.manifest.host().random());
        Self {
            compactor,
            open_block: Arc::new(Block {
                segment,
                position: 0,
                size_bytes: 0,
                plain_bytes: None,
                is_repacked: false,
                crc32c: 0,
                location,
            }),
            open_lists: Vec::new(),
            compressing: VecDeque::new(),
            blocks: Vec::new(),
            key_index: None,
            key_index_blocks: Vec::new(),
            size_bytes: 0,
            unsent: VecDeque::new(),
            upload: None,

            class,
        }
    }

    /// The placeholder for the open block, whose position is the block's number. [`Self::resolve`] replaces it with the
    /// real block.
    pub fn open_block(&self) -> &Arc<Block> {
        &self.open_block
    }

    pub fn is_empty(&self) -> bool {
        self.open_lists.is_empty() && self.open_block.position == 0
    }

    /// The size of the blocks that have been compressed so far.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Writes `children` as a list, and returns the extent of `height` that points to it.
    pub async fn list(&mut self, children: &mut [Extent], height: u8) -> Result<Extent, StoreError> {
        self.resolve(children).await?;
        assert!(children.is_sorted_by(|a, b| a.offsets.end <= b.offsets.start), "about to list extents out of order");
        assert!(children.iter().all(|child| child.height < height), "about to write a list that no reader accepts");
        if self.open_lists.len() >= LIST_BLOCK_BYTES {
            self.end_lists().await?;
        }
        let start = self.open_lists.len() as u32;
        self.open_lists.extend(Extent::encode_list(children, self.open_block.segment));
        Ok(Extent::parent_of(children, height, self.open_block.clone(), start..self.open_lists.len() as u32))
    }

    /// Ends the open block, which has `size_bytes`, and starts `encode` on it in the background.
    pub async fn add_block(
        &mut self,
        size_bytes: usize,
        encode: impl FnOnce() -> EncodedBlock + Send + 'static,
    ) -> Result<(), StoreError> {
        let host = self.compactor.manifest.host().clone();
        let encoding = AbortOnDropHandle::new(tokio::spawn(async move { host.offload(encode).await }));
        self.compressing.push_back((encoding, size_bytes));
        self.open_block = Arc::new(Block { position: self.open_block.position + 1, ..Block::clone(&self.open_block) });
        // A block that is one large batch counts as several, since encoding takes a multiple of its size.
        while self.compressing.iter().map(|(_, size_bytes)| BLOCK_BYTES.max(*size_bytes)).sum::<usize>()
            >= PARALLEL_BLOCKS * BLOCK_BYTES
        {
            self.place_next().await?;
        }
        Ok(())
    }

    /// Waits until every block has been compressed, and returns them all. A placeholder's position is an index into
    /// the result.
    pub async fn place_all(&mut self) -> Result<&[Arc<Block>], StoreError> {
        self.end_lists().await?;
        while !self.compressing.is_empty() {
            self.place_next().await?;
        }
        Ok(&self.blocks)
    }

    /// Ends the open block, if it holds any list.
    async fn end_lists(&mut self) -> Result<(), StoreError> {
        let lists = std::mem::take(&mut self.open_lists);
        if lists.is_empty() { Ok(()) } else { self.add_block(lists.len(), || EncodedBlock::compressed(lists)).await }
    }

    /// Replaces the placeholders in `extents` with the real blocks, and gives each leaf its share of the stored bytes.
    pub async fn resolve(&mut self, extents: &mut [Extent]) -> Result<(), StoreError> {
        for extent in extents {
            if extent.block.segment != self.open_block.segment || extent.block.size_bytes > 0 {
                continue;
            }
            let number = extent.block.position;
            if number == self.open_block.position {
                self.end_lists().await?;
            }
            while self.blocks.len() as u64 <= number {
                self.place_next().await?;
            }
            extent.block = self.blocks[number as usize].clone();
            if extent.height == 0 {
                extent.totals.stored_bytes = stored_share(&extent.block, &extent.bytes);
            }
        }
        Ok(())
    }

    /// Writes the table of contents and completes the upload. `extents` go in that table, and must have been resolved.
    pub async fn finish(mut self, extents: &[ListedExtent<'_>]) -> Result<WrittenObject, StoreError> {
        self.place_all().await?;
        let key_index = self.finish_key_index().await?;
        let mut block_table = BlockTableBuilder::inside(self.open_block.segment);
        self.blocks.iter().chain(&self.key_index_blocks).for_each(|block| _ = block_table.block(block));
        let owned = |&ListedExtent { partition_id: (topic, partition), extent, plain_bytes }| OwnedExtent {
            topic,
            partition,
            extent: block_table.extent(extent),
            plain_bytes: Some(plain_bytes).filter(|size_bytes| *size_bytes != extent.totals.batch_bytes),
        };
        let extents = extents.iter().map(owned).collect();
        self.append(encode_contents(&Contents { extents, block_table: block_table.finish(), key_index }).into())
            .await?;

        let (key, last_part) = (self.key(), Vec::from(std::mem::take(&mut self.unsent)));
        let (class, class_from_bytes) = self.class;
        let class =
            if self.upload.is_some() || self.size_bytes >= class_from_bytes { class } else { Default::default() };
        if let Some(upload) = self.upload.take() {
            upload.finish(last_part).await?;
        } else {
            let uploaded = self.compactor.manifest.store().upload_copy(&key, &last_part, class_header(class)).await;
            uploaded.inspect_err(|error| self.note_missing_class(error))?;
        }
        let mut summary = self.compactor.summary.lock();
        summary.written_objects += 1;
        summary.written_bytes += self.size_bytes;
        Ok(WrittenObject { key, size_bytes: self.size_bytes, class, key_index })
    }

    /// Waits for the oldest block that is being compressed, and appends it to the object.
    async fn place_next(&mut self) -> Result<(), StoreError> {
        let (next, _) = self.compressing.pop_front().expect("a block is being compressed");
        let EncodedBlock { bytes, plain_bytes, is_repacked, crc32c, keys } =
            next.await.expect("compressing does not panic");
        let (position, size_bytes) = (self.size_bytes, bytes.len() as u32);
        self.blocks.push(Arc::new(Block {
            position,
            size_bytes,
            plain_bytes,
            is_repacked,
            crc32c,
            ..Block::clone(&self.open_block)
        }));
        self.append(bytes).await?;
        let Some(keys) = keys else { return Ok(()) };
        let key_index = self.key_index.get_or_insert_with(|| KeyIndexBuilder::new(DECODER_VERSION));
        key_index.add(position, keys);
        let group_bytes = KEY_GROUP_BLOCKS * self.compactor.options.size_targets.block_bytes;
        for shard in key_index.take_full_group(group_bytes, self.size_bytes) {
            self.append_to_key_index(shard).await?;
        }
        Ok(())
    }

    /// Writes the rest of the key index, if there is one, and returns where its directory is.
    async fn finish_key_index(&mut self) -> Result<Option<KeyIndexLocation>, StoreError> {
        let Some(key_index) = self.key_index.take() else { return Ok(None) };
        let (shards, directory) = key_index.finish(self.size_bytes);
        for shard in shards {
            self.append_to_key_index(shard).await?;
        }
        self.append_to_key_index(directory).await.map(Some)
    }

    async fn append_to_key_index(&mut self, bytes: Bytes) -> Result<KeyIndexLocation, StoreError> {
        let (position, size_bytes, crc32c) = (self.size_bytes, bytes.len() as u32, checksum(&bytes));
        self.key_index_blocks.push(Arc::new(Block { position, size_bytes, crc32c, ..Block::clone(&self.open_block) }));
        self.append(bytes).await.map(|()| KeyIndexLocation { position, size_bytes, crc32c })
    }

    /// Appends bytes to the object, and sends each part that is full. Some stores insist that parts are all of one
    /// size.
    async fn append(&mut self, bytes: Bytes) -> Result<(), StoreError> {
        self.size_bytes += bytes.len() as u64;
        self.unsent.push_back(bytes);
        let part_bytes = (self.compactor.uploads.total_bytes() / 3).clamp(MIN_PART_BYTES, MAX_PART_BYTES);
        while self.unsent.iter().map(Bytes::len).sum::<usize>() >= part_bytes {
            let (mut part, mut room_bytes) = (Vec::new(), part_bytes);
            while room_bytes > 0 {
                let next = &mut self.unsent[0];
                room_bytes -= part.push_mut(next.split_to(next.len().min(room_bytes))).len();
                self.unsent.pop_front_if(|next| next.is_empty());
            }
            let upload = match &mut self.upload {
                Some(upload) => upload,
                None => {
                    let begun = self
                        .compactor
                        .manifest
                        .store()
                        .begin_upload(
                            &self.compactor.options.output.upload_notes,
                            &self.key(),
                            class_header(self.class.0),
                        )
                        .await;
                    let begun = begun.inspect_err(|error| self.note_missing_class(error))?;
                    self.upload.insert(begun)
                }
            };
            upload.send_part(part, self.compactor.uploads.take(part_bytes).await)?;
        }
        Ok(())
    }

    fn key(&self) -> String {
        format!("{}{}", self.compactor.options.output.objects, Object::of(&self.open_block).key())
    }

    /// Remembers a storage class that the store does not have, so that the next attempt uses the standard one.
    /// Otherwise one topic's setting would stop all sealing, and in the end all producers.
    fn note_missing_class(&self, error: &StoreError) {
        if error.kind == StoreErrorKind::NoSuchClass {
            let (class, mut hints) = (self.class.0, self.compactor.hints.lock());
            hints.refused_classes.insert(class);
            hints.problems.insert(format!(
                "the store has no storage class {}, so STANDARD is used; change siltlog.storage.class",
                class.name()
            ));
        }
    }
}

/// The storage class to name in a request. For the standard class none is named, so the bucket's default applies.
fn class_header(class: StorageClass) -> Option<&'static str> {
    (class != StorageClass::Standard).then(|| class.name())
}

/// The share of a block's stored size that falls to `bytes`, a range of its uncompressed form. The shares of a block's
/// extents add up to its size.
pub(crate) fn stored_share(block: &Block, bytes: &Range<u32>) -> u64 {
    let stored_before = |at: u32| u64::from(at) * u64::from(block.size_bytes) / block.plain_bytes() as u64;
    stored_before(bytes.end) - stored_before(bytes.start)
}

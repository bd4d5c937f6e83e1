//! Fuzzes a table of contents, a list of extents or a block, as the first byte says.

use std::sync::Arc;

use bytes::{BufMut, Bytes};
use object_store::memory::InMemory;
use prost::Message;
use siltlog_manifest::chain::keys;
use siltlog_metadata::{Block, Extent, Offset};
use siltlog_reader::{encode_contents, read_contents};
use siltlog_segment::{Batches, PlacedBatch, checksum, compress_block, decompress_block};

use crate::manifest::HISTORY;
use crate::{batch, node};

const CONTENTS: u8 = 0;
const LIST: u8 = 1;
const BLOCK: u8 = 2;
const COMPRESSED_BLOCK: u8 = 3;
const TRAILER_BYTES: usize = 20;

pub fn run(input: &[u8]) -> bool {
    match input.split_first().map(|(kind, bytes)| (kind % 4, bytes)) {
        Some((CONTENTS, bytes)) => contents(bytes),
        Some((LIST, bytes)) => {
            let extents = sealed_extents();
            let block = Arc::new(Block::clone(&extents[0].block));
            Extent::parent_of(&extents, 1, block, 0..bytes.len() as u32).children(bytes).is_ok()
        }
        Some((BLOCK, bytes)) => block(Bytes::copy_from_slice(bytes)),
        Some((_, [high, low, bytes @ ..])) => {
            decompress_block(bytes, u16::from_be_bytes([*high, *low]).into()).is_ok_and(|plain| block(plain.into()))
        }
        _ => false,
    }
}

/// Reads a table of contents whose trailer has been given a correct length and checksums. Whether the table is
/// compressed, and its size when decompressed, are left to the input.
fn contents(bytes: &[u8]) -> bool {
    let Some((table, trailer)) = bytes.split_last_chunk::<TRAILER_BYTES>() else { return false };
    let is_plain = trailer[..4] == trailer[4..8];
    let mut object = table.to_vec();
    object.put_u32(table.len() as u32);
    object.put_slice(&if is_plain { (table.len() as u32).to_be_bytes() } else { [0, 0, trailer[6], trailer[7]] });
    object.put_u32(checksum(table));
    object.put_slice(&trailer[12..16]);
    object.put_u32(checksum(&object[table.len()..]));
    let (size_bytes, sealed_block) = (object.len() as u64, sealed_extents().remove(0).block);
    node::block_on(async {
        let store = node::store(Arc::new(InMemory::new()), 0);
        store.upload("object", &[object.into()]).await.expect("memory does not fail");
        let Ok(contents) = read_contents(&store, "object", size_bytes).await else { return false };
        let blocks = contents.block_table.open(Some((sealed_block.segment, &sealed_block.location)));
        blocks.is_ok_and(|blocks| contents.extents.iter().all(|owned| blocks.extent(&owned.extent).is_ok()))
    })
}

/// Reads a block as a reader does, without the validation that a producer's batch gets first.
fn block(bytes: Bytes) -> bool {
    Batches(bytes).all(|batch| {
        batch.is_ok_and(|batch| {
            let placed = PlacedBatch { base_offset: Offset::ZERO, batch };
            let _ = (placed.records_end_offset(), placed.filter_records(Some(1), |offset, _| offset.0 % 2 == 0));
            placed.for_each(|_, _| ()).is_ok()
        })
    })
}

/// Returns the extents of a partition that has been sealed.
fn sealed_extents() -> Vec<Extent> {
    let partitions = HISTORY.last.topics().flat_map(|topic| topic.partitions());
    let extents = partitions.map(|(_, partition)| Vec::from_iter(partition.extents()));
    extents.into_iter().find(|extents| extents.first().is_some_and(|first| !first.is_fresh())).expect("some are sealed")
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (extents, store) = (sealed_extents(), &HISTORY.store);
    let contents = node::block_on(async {
        let key = keys::block(&extents[0].block).0;
        let size_bytes = store.size(&key).await.expect("memory does not fail").expect("the segment is there");
        read_contents(store, &key, size_bytes).await.expect("read a table of contents")
    });
    let (encoded, block) = (encode_contents(&contents), batch::seeds().concat());
    let plain_trailer = [&[0; 12], &encoded[encoded.len() - 8..]].concat();
    let doubled = block.repeat(2);
    let compressed = compress_block(&doubled).expect("a repeat compresses");
    vec![
        [&[CONTENTS], &encoded[..]].concat(),
        [&[CONTENTS], &contents.encode_to_vec()[..], &plain_trailer].concat(),
        [&[LIST], &Extent::encode_list(&extents, extents[0].block.segment)[..]].concat(),
        [&[BLOCK], &block[..]].concat(),
        [&[COMPRESSED_BLOCK], &(doubled.len() as u16).to_be_bytes()[..], &compressed].concat(),
    ]
}

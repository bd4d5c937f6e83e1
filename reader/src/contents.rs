//! The table of contents of a sealed segment or a page. It is stored as the object's last block, followed by a trailer
//! that gives its size and checksum.

use bytes::{Buf, BufMut};
use prost::Message;
use siltlog_metadata::Contents;
use siltlog_segment::{checksum, compress_block, decompress_block};
use siltlog_store::Store;

use crate::ReadError;

const MAGIC: [u8; 4] = *b"SLTC";
const TRAILER_BYTES: usize = 20;
/// The first read takes this much of the object's end, which covers the table of contents of most objects.
const TAIL_GUESS_BYTES: u64 = 64 << 10;

/// Encodes the table of contents and the trailer, with which the object must end.
pub fn encode_contents(contents: &Contents) -> Vec<u8> {
    let plain = contents.encode_to_vec();
    let plain_bytes = plain.len() as u32;
    let mut bytes = compress_block(&plain).unwrap_or(plain);
    let (size_bytes, crc32c) = (bytes.len(), checksum(&bytes));
    [size_bytes as u32, plain_bytes, crc32c].into_iter().for_each(|word| bytes.put_u32(word));
    bytes.put_slice(&MAGIC);
    bytes.put_u32(checksum(&bytes[size_bytes..]));
    bytes
}

/// Reads and checks the table of contents of the object at `key`, whose whole size is `object_bytes`.
pub async fn read_contents(store: &Store, key: &str, object_bytes: u64) -> Result<Contents, ReadError> {
    let damaged = |why: &str| ReadError::Damaged { key: key.to_owned(), why: why.to_owned() };
    let read_last = async |size_bytes: u64| {
        let range = object_bytes.saturating_sub(size_bytes)..object_bytes.max(1);
        let read = store.get_range(key, range).await.map_err(|error| ReadError::Unavailable(error.to_string()))?;
        read.ok_or_else(|| damaged("it is missing"))
    };
    let mut tail = read_last(TAIL_GUESS_BYTES).await?;
    let trailer = parse_trailer(&tail.split_off(tail.len().saturating_sub(TRAILER_BYTES)));
    let (size_bytes, plain_bytes, crc32c) = trailer.ok_or_else(|| damaged("it does not end in a table of contents"))?;
    if size_bytes > tail.len() {
        tail = read_last((size_bytes + TRAILER_BYTES) as u64).await?;
        tail.truncate(size_bytes);
    }
    let stored = tail.slice(tail.len().saturating_sub(size_bytes)..);
    let plain = match checksum(&stored) == crc32c {
        false => None,
        true if plain_bytes == size_bytes => Some(stored),
        true => decompress_block(&stored, plain_bytes).ok().map(Into::into),
    };
    plain
        .and_then(|plain| Contents::decode(plain).ok())
        .ok_or_else(|| damaged("its table of contents fails its checksum"))
}

/// Whether `tail` ends in a table of contents and a trailer that pass their checksums.
pub fn ends_in_contents(tail: &[u8]) -> bool {
    let (rest, trailer) = tail.split_at(tail.len().saturating_sub(TRAILER_BYTES));
    parse_trailer(trailer)
        .is_some_and(|(size_bytes, _, crc32c)| checksum(&rest[rest.len().saturating_sub(size_bytes)..]) == crc32c)
}

/// Returns the stored size, the uncompressed size and the checksum of the table of contents, if `trailer` is intact.
fn parse_trailer(mut trailer: &[u8]) -> Option<(usize, usize, u32)> {
    let is_intact = trailer.len() == TRAILER_BYTES
        && trailer[12..16] == MAGIC
        && trailer[16..] == checksum(&trailer[..16]).to_be_bytes();
    is_intact.then(|| (trailer.get_u32() as usize, trailer.get_u32() as usize, trailer.get_u32()))
}

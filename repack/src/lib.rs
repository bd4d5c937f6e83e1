//! Turns a block of uncompressed Kafka batches into a much smaller stored form, and back.
//! Invariant: [`unpack`] returns exactly the bytes that [`pack`] was given, or an error.
//!
//! Like things compress best side by side, so a block is taken apart into columns, which one zstd frame then holds.
//! `batches` makes columns of the batches' headers and of the records' offsets and timestamps. `values` makes columns
//! of keys, values and headers, which it cuts where `fields` says. `numbers` and `texts` encode one column each.
//! `docs/format.md` describes the result.

mod batches;
mod body;
mod dictionary;
mod fields;
mod numbers;
mod plain;
mod prediction;
#[cfg(test)]
mod tests;
mod texts;
mod values;
mod varint;

use batches::BatchColumns;
use body::{BodyReader, BodyWriter};
use fields::AvroLayouts;
pub use fields::{AvroLayout, AvroType};
use values::Splitting;

/// The first byte of a packed block.
const VERSION: u8 = 1;

/// The second byte says what the zstd frame holds: the plain form itself, or its columns.
const WHOLE: u8 = 0;
const COLUMNS: u8 = 1;

/// The largest plain form that can be packed.
pub const MAX_PLAIN_BYTES: usize = 1 << 30;

const FAST_LEVEL: i32 = 3;
const THOROUGH_LEVEL: i32 = 7;

/// Why a packed block cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum UnpackError {
    #[error("a repacked block has version {0}, which this Siltlog cannot read; upgrade Siltlog")]
    UnknownVersion(u8),
    #[error("a repacked block is damaged: {0}")]
    Damaged(&'static str),
}

const TRUNCATED: UnpackError = UnpackError::Damaged("it ends too soon");
const WRONG_SIZE: UnpackError = UnpackError::Damaged("its batches do not have the expected size");

/// Returns the stored form of `plain`, or `None` if that is not a block in the plain form.
///
/// The plain form has, for each batch, the producer's codec in one byte, the batch's size as produced in four, and the
/// uncompressed batch. The result is at most 6 bytes longer than `plain` at zstd's level 3.
///
/// Avro values are cut by field if `layout_of` knows the schema id in their frames. A wrong layout can only make the
/// block larger, and [`unpack`] needs none.
pub fn pack(plain: &[u8], layout_of: &dyn Fn(i32) -> Option<AvroLayout>) -> Option<Vec<u8>> {
    let batches = plain::batches(plain).filter(|_| plain.len() <= MAX_PLAIN_BYTES)?;
    let (mut method, mut frame) = (WHOLE, zstd::bulk::compress(plain, FAST_LEVEL).ok()?);
    let (whole_bytes, mut layouts) = (frame.len(), AvroLayouts::new(layout_of));
    for splitting in [Splitting::ByField, Splitting::Whole] {
        let Some(columns) = BatchColumns::split(&batches, splitting, &mut layouts) else { continue };
        let mut body = BodyWriter::default();
        columns.write(&mut body);
        if body.is_within_limits(plain.len()) {
            // The thorough level is several times slower, unless there is little to search or most of it repeats.
            let is_cheap = body.len() < plain.len() / 3 || whole_bytes < plain.len() / 16;
            let candidate = body.compress(if is_cheap { THOROUGH_LEVEL } else { FAST_LEVEL }).ok()?;
            if candidate.len() < frame.len() {
                (method, frame) = (COLUMNS, candidate);
            }
        }
        // Values whose fields repeat each other may be smaller whole. That is tried only if splitting gained little.
        if !columns.has_split_values() || frame.len() < whole_bytes / 5 * 4 {
            break;
        }
    }
    Some([&[VERSION, method][..], &checksum(plain).to_be_bytes(), &frame].concat())
}

/// Returns the plain form of a packed block, which must be `plain_bytes` long.
///
/// Whatever `packed` holds, this takes less than 64 times `plain_bytes` of memory, and time in proportion to the sizes.
pub fn unpack(packed: &[u8], plain_bytes: usize) -> Result<Vec<u8>, UnpackError> {
    match packed.first() {
        Some(&version) if version != VERSION => return Err(UnpackError::UnknownVersion(version)),
        _ if plain_bytes > MAX_PLAIN_BYTES => return Err(WRONG_SIZE),
        _ => {}
    }
    let (&[_, method, crc @ ..], frame) = packed.split_first_chunk::<6>().ok_or(TRUNCATED)?;
    let plain = match method {
        WHOLE => body::decompress(frame, plain_bytes)?,
        COLUMNS => {
            let body = body::decompress(frame, body::max_body_bytes(plain_bytes))?;
            batches::join(&mut BodyReader::new(&body, plain_bytes), plain_bytes)?
        }
        _ => return Err(UnpackError::Damaged("its method is unknown")),
    };
    if plain.len() != plain_bytes {
        return Err(WRONG_SIZE);
    }
    if checksum(&plain) != u32::from_be_bytes(crc) {
        return Err(UnpackError::Damaged("its batches do not match its checksum"));
    }
    Ok(plain)
}

fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

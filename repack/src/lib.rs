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

use std::cell::LazyCell;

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

const SAMPLE_BYTES: usize = 64 << 10;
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
/// uncompressed batch.
///
/// Avro values are cut by field if `layout_of` knows the schema id in their frames. A wrong layout can only make the
/// block larger, and [`unpack`] needs none.
pub fn pack(plain: &[u8], layout_of: &dyn Fn(i32) -> Option<AvroLayout>) -> Option<Vec<u8>> {
    let batches = plain::batches(plain).filter(|_| plain.len() <= MAX_PLAIN_BYTES)?;
    let (mut layouts, mut best) = (AvroLayouts::new(layout_of), None::<Vec<u8>>);
    let whole = LazyCell::new(|| zstd::bulk::compress(plain, FAST_LEVEL).expect("compressing into memory cannot fail"));
    let finish = |method: u8, frame: &[u8]| [&[VERSION, method][..], &checksum(plain).to_be_bytes(), frame].concat();
    for splitting in [Splitting::ByField, Splitting::Whole] {
        let Some(columns) = BatchColumns::split(&batches, splitting, &mut layouts) else { continue };
        let mut body = BodyWriter::default();
        columns.write(&mut body);
        if body.is_within_limits(plain.len()) {
            // The thorough level is several times slower, unless there is little to search or most of it repeats.
            let is_cheap = body.len() < plain.len() / 3 || whole.len() < plain.len() / 16;
            let frame = body.compress(if is_cheap { THOROUGH_LEVEL } else { FAST_LEVEL }).ok()?;
            // Compressing the whole block as well takes a fifth of the time, so a wide lead over a sample is believed.
            if best.is_none() && estimate_whole_bytes(plain).is_some_and(|whole_bytes| frame.len() < whole_bytes / 2) {
                return Some(finish(COLUMNS, &frame));
            }
            best = best.into_iter().chain([frame]).min_by_key(Vec::len);
        }
        // Values whose fields repeat each other may be smaller whole. That is tried only if splitting gained little.
        if !columns.has_split_values() || best.as_ref().is_some_and(|frame| frame.len() < whole.len() / 5 * 4) {
            break;
        }
    }
    Some(match best.filter(|frame| frame.len() < whole.len()) {
        Some(frame) => finish(COLUMNS, &frame),
        None => finish(WHOLE, &whole),
    })
}

/// The size to which `plain` would compress if it all did as well as its middle. It is `None` for a small block.
fn estimate_whole_bytes(plain: &[u8]) -> Option<usize> {
    let sample = plain.get(plain.len() / 2..)?.get(..2 * SAMPLE_BYTES)?;
    Some(zstd::bulk::compress(&sample[..SAMPLE_BYTES], FAST_LEVEL).ok()?.len() * plain.len() / SAMPLE_BYTES)
}

/// Returns the plain form of a packed block, which must be `plain_bytes` long.
///
/// Whatever `packed` holds, this takes less than 64 times `plain_bytes` of memory, and time in proportion to the sizes.
pub fn unpack(packed: &[u8], plain_bytes: usize) -> Result<Vec<u8>, UnpackError> {
    let plain = unpack_within(packed, plain_bytes)?;
    if plain.len() == plain_bytes { Ok(plain) } else { Err(WRONG_SIZE) }
}

/// Like [`unpack`], for a block of at most `plain_bytes`, such as one that no index describes.
pub fn unpack_within(packed: &[u8], plain_bytes: usize) -> Result<Vec<u8>, UnpackError> {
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
    if checksum(&plain) != u32::from_be_bytes(crc) {
        return Err(UnpackError::Damaged("its batches do not match its checksum"));
    }
    Ok(plain)
}

fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

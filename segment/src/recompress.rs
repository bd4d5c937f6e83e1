//! Rebuilds the batches of a repacked block for a consumer, in the codec that their producer used. The consumer is
//! known to have that codec. Small neighbours are joined first, since one large batch is quicker to compress and to
//! read than many small ones.

use std::io::Write;
use std::iter::Peekable;

use bytes::Bytes;

use crate::batch::{at, field, finish_header, flag, set};
use crate::record::{RecordPrefix, TRUNCATED_RECORD};
use crate::{Batch, BatchError, Codec, HEADER_BYTES, PlacedBatch};

/// Compresses the batches that repacking has decompressed.
#[derive(Default)]
pub struct Recompressor {
    zstd: Option<zstd::bulk::Compressor<'static>>,
    /// The records of the batch that is being built.
    records: Vec<u8>,
}

/// Batches are joined up to this size before compression.
const MAX_JOINED_BYTES: usize = 128 << 10;
/// They are also joined only up to this size as they were produced, so that a consumer with a small limit gets them.
const MAX_JOINED_PRODUCED_BYTES: usize = 32 << 10;
/// Most consumers fetch this much of a partition at a time.
const USUAL_FETCH_BYTES: usize = 1 << 20;
/// Batches whose base timestamps are further apart are not joined, because some clients read a record's timestamp delta
/// as 32 bits.
const MAX_JOINED_SPAN_MS: u64 = 1 << 30;
/// A consumer waits for this compression, so it is quick rather than tight.
const ZSTD_LEVEL: i32 = 1;
const GZIP_LEVEL: u32 = 2;

/// Turns the plain form of a repacked block into batches for consumers, back to back. The block must hold the batches
/// of only one partition.
pub fn recompress_block(plain: Bytes) -> Result<Bytes, BatchError> {
    let place = |batch: Batch| PlacedBatch { base_offset: batch.base_offset(), batch };
    let batches: Vec<PlacedBatch> =
        Batch::all_in(plain, true).map(|batch| batch.map(place)).collect::<Result<_, _>>()?;
    let (mut batches, mut recompressor, mut out) =
        (batches.into_iter().peekable(), Recompressor::default(), Vec::new());
    while let Some(next) = batches.peek() {
        let placed = match next.batch.is_decompressed() {
            true => recompressor.next(&mut batches, USUAL_FETCH_BYTES)?,
            false => batches.next().expect("it was seen just now"),
        };
        out.extend_from_slice(placed.batch.bytes());
    }
    out.shrink_to_fit();
    Ok(out.into())
}

impl Recompressor {
    /// Builds the next batch for a consumer from the front of `batches`, which must be consecutive in one partition
    /// and begin with a decompressed one. It joins no more of them than were produced as `max_bytes`.
    pub fn next(
        &mut self,
        batches: &mut Peekable<impl Iterator<Item = PlacedBatch>>,
        max_bytes: usize,
    ) -> Result<PlacedBatch, BatchError> {
        let first = batches.next().expect("the caller has seen a batch");
        self.records.clear();
        self.records.extend_from_slice(first.batch.body());
        let (mut last, mut produced_bytes) = (first.clone(), first.batch.produced_bytes());
        let (mut record_count, mut max_timestamp_ms) = (first.batch.record_count(), first.batch.max_timestamp_ms());
        while let Some(next) = batches.next_if(|next| {
            self.records.len() + next.batch.body().len() <= MAX_JOINED_BYTES
                && produced_bytes + next.batch.produced_bytes() <= max_bytes.min(MAX_JOINED_PRODUCED_BYTES)
                && next.batch.base_timestamp_ms().abs_diff(first.batch.base_timestamp_ms()) <= MAX_JOINED_SPAN_MS
                && continues(&last, next)
        }) {
            self.append_records(&next.batch, first.batch.base_timestamp_ms(), record_count)?;
            produced_bytes += next.batch.produced_bytes();
            record_count += next.batch.record_count();
            max_timestamp_ms = max_timestamp_ms.max(next.batch.max_timestamp_ms());
            last = next;
        }
        let (codec, mut bytes) = (first.batch.produced_codec()?, first.batch.bytes()[..HEADER_BYTES].to_vec());
        // A large batch that only just fits as it was produced would not fit at a quicker level than its producer's.
        let is_near_limit = self.records.len() > MAX_JOINED_BYTES && produced_bytes > max_bytes / 4 * 3;
        if !is_near_limit {
            self.compress_quickly(codec, &mut bytes)?;
        }
        // Readers budget for the produced size, which a quick level can miss by far if the records repeat far apart.
        if is_near_limit || bytes.len() > 2 * produced_bytes {
            bytes.truncate(HEADER_BYTES);
            codec.compress(&self.records, &mut bytes)?;
        }
        let last_offset_delta = (last.end_offset() - first.base_offset - 1) as i32;
        set(&mut bytes, at::ATTRIBUTES, &(first.batch.attributes() | codec as u16).to_be_bytes());
        set(&mut bytes, at::LAST_OFFSET_DELTA, &last_offset_delta.to_be_bytes());
        set(&mut bytes, at::MAX_TIMESTAMP, &max_timestamp_ms.to_be_bytes());
        finish_header(&mut bytes, record_count);
        Ok(PlacedBatch { base_offset: first.base_offset, batch: Batch::split_from(&mut bytes.into())? })
    }

    /// Appends the records of `batch`, as part of a batch that has `base_timestamp_ms` and `record_count` records.
    fn append_records(&mut self, batch: &Batch, base_timestamp_ms: i64, record_count: i32) -> Result<(), BatchError> {
        let (mut remaining, shift_ms) = (batch.body(), batch.base_timestamp_ms() - base_timestamp_ms);
        while !remaining.is_empty() {
            let prefix = RecordPrefix::parse(remaining)?;
            let record = remaining.split_off(..prefix.size_bytes).ok_or(TRUNCATED_RECORD)?;
            prefix.write_moved(record, shift_ms, record_count, &mut self.records);
        }
        Ok(())
    }

    fn compress_quickly(&mut self, codec: Codec, out: &mut Vec<u8>) -> std::io::Result<()> {
        match codec {
            Codec::Zstd => {
                let zstd = match &mut self.zstd {
                    Some(zstd) => zstd,
                    None => self.zstd.insert(zstd::bulk::Compressor::new(ZSTD_LEVEL)?),
                };
                out.write_all(&zstd.compress(&self.records)?)
            }
            Codec::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(out, flate2::Compression::new(GZIP_LEVEL));
                encoder.write_all(&self.records)?;
                encoder.try_finish()
            }
            Codec::None | Codec::Snappy | Codec::Lz4 => codec.compress(&self.records, out),
        }
    }
}

/// Whether the producer of `last` could have sent the records of `next` in the same batch. A transaction ends with a
/// marker, which takes an offset, so two such batches are never in different transactions.
fn continues(last: &PlacedBatch, next: &PlacedBatch) -> bool {
    let (a, b) = (&last.batch, &next.batch);
    let is_whole = |batch: &Batch| i64::from(batch.record_count()) == batch.offset_count();
    let producer = |batch: &Batch| field::<{ at::BASE_SEQUENCE - at::PRODUCER_ID }>(batch.bytes(), at::PRODUCER_ID);
    let is_in_sequence = a
        .sequence()
        .zip(b.sequence())
        .is_none_or(|(first, second)| first.base_sequence.checked_add(a.record_count()) == Some(second.base_sequence));
    last.end_offset() == next.base_offset
        && is_whole(a)
        && is_whole(b)
        && a.produced_codec() == b.produced_codec()
        && a.attributes() == b.attributes()
        // The base timestamp of such a batch is its delete horizon.
        && a.attributes() & flag::DELETE_HORIZON == 0
        // Every record of such a batch has the batch's own timestamp.
        && (a.attributes() & flag::LOG_APPEND_TIME == 0 || a.max_timestamp_ms() == b.max_timestamp_ms())
        && producer(a) == producer(b)
        && is_in_sequence
}

//! Validates a producer's batch, record by record, before it is stored.

use bytes::Bytes;
use siltlog_metadata::Offset;

use crate::batch::{at, field, flag, set};
use crate::record::{self, RecordSource, SkippingSource};
use crate::{Batch, BatchError, Codec, HEADER_BYTES, NO_TIMESTAMP, Rope, checksum_parts};

/// A producer's batch whose every record is valid. It is stored as it was sent, except that the header's greatest
/// timestamp and timestamp type may be corrected.
#[derive(Debug, Clone)]
pub struct CheckedBatch {
    batch: Batch,
    times: TimestampStats,
    stats: RecordStats,
    /// Replaces the batch's own header when it is stored. The original is in a shared request buffer, and cannot be
    /// changed.
    corrected_header: Option<[u8; HEADER_BYTES]>,
}

/// The most that one batch's records may decompress to.
pub const MAX_DECOMPRESSED_BYTES: usize = 256 << 20;
/// The most headers that one record may have. An empty header is stored in two bytes but takes over fifty in a reader's
/// memory.
pub const MAX_HEADERS: usize = 100_000;

/// The range of the timestamps in a batch.
#[derive(Debug, Clone, Copy)]
struct TimestampStats {
    min_ms: i64,
    max_ms: i64,
    /// The least and the greatest timestamp among the records that have one, each with its record's index.
    extremes: Option<[(i64, i32); 2]>,
}

/// What validation has learned about a batch's records, apart from their timestamps.
#[derive(Debug, Default, Clone, Copy)]
struct RecordStats {
    first_keyless: Option<i32>,
    largest_record_bytes: usize,
}

impl CheckedBatch {
    /// Checks that `bytes` is exactly one valid batch, decompressing no more than `limit_bytes`.
    pub fn check(mut bytes: Bytes, limit_bytes: usize) -> Result<Self, BatchError> {
        if bytes.is_empty() {
            return Err(BatchError::Invalid("a produce request needs one batch for each partition, and has none"));
        }
        let batch = Batch::split_from(&mut bytes)?;
        if !bytes.is_empty() {
            return Err(BatchError::Invalid("a produce request may hold only one batch for each partition"));
        }
        check_header(&batch)?;
        let (times, stats) = check_body(&batch, limit_bytes, |_, _, _| {})?;
        let mut checked = Self { batch, times, stats, corrected_header: None };
        // Some clients leave the header's greatest timestamp at -1, and look-up by time relies on that field.
        if checked.batch.max_timestamp_ms() != times.max_ms {
            checked.correct_header(0);
        }
        Ok(checked)
    }

    /// Calls `visit` with each record's index, whether it has a key, and its timestamp. This decompresses the batch
    /// again.
    pub fn visit_records(&self, limit_bytes: usize, visit: impl FnMut(i32, bool, i64)) -> Result<(), BatchError> {
        check_body(&self.batch, limit_bytes, visit).map(drop)
    }

    /// The batch as the producer sent it.
    pub fn as_sent(&self) -> &Batch {
        &self.batch
    }

    pub fn size_bytes(&self) -> usize {
        self.batch.bytes().len()
    }

    pub fn min_timestamp_ms(&self) -> i64 {
        self.times.min_ms
    }

    pub fn max_timestamp_ms(&self) -> i64 {
        self.times.max_ms
    }

    /// The least and greatest timestamp, each with its record's index, leaving out records that have none.
    pub fn timestamp_extremes(&self) -> Option<[(i64, i32); 2]> {
        self.times.extremes
    }

    /// The index of the first record with a null key.
    pub fn first_keyless(&self) -> Option<i32> {
        self.stats.first_keyless
    }

    /// The size of the largest record, after decompression.
    pub fn largest_record_bytes(&self) -> usize {
        self.stats.largest_record_bytes
    }

    /// Gives every record the timestamp `now_ms`. Only the header changes.
    pub fn set_log_append_time(&mut self, now_ms: i64) {
        self.times = TimestampStats { min_ms: now_ms, max_ms: now_ms, extremes: Some([(now_ms, 0); 2]) };
        self.correct_header(flag::LOG_APPEND_TIME);
    }

    /// The CRC32C of everything that [`Self::write_into`] writes. It is derived from the batch's own CRC, so the
    /// records are not read again.
    pub(crate) fn checksum(&self) -> u32 {
        let header = self.corrected_header.unwrap_or_else(|| field(self.batch.bytes(), 0));
        let [uncovered, covered] =
            [crate::checksum(&header[..at::ATTRIBUTES]), u32::from_be_bytes(field(&header, at::CRC))];
        let covered_bytes = (self.size_bytes() - at::ATTRIBUTES) as u64;
        crc_fast::checksum_combine(crc_fast::CrcAlgorithm::Crc32Iscsi, uncovered.into(), covered.into(), covered_bytes)
            as u32
    }

    pub(crate) fn write_into(&self, out: &mut Rope) {
        match &self.corrected_header {
            None => out.push(self.batch.bytes().clone()),
            Some(header) => {
                out.push_slice(header);
                out.push(self.batch.bytes().slice(HEADER_BYTES..));
            }
        }
    }

    fn correct_header(&mut self, flags: u16) {
        let mut header: [u8; HEADER_BYTES] = field(self.batch.bytes(), 0);
        set(&mut header, at::ATTRIBUTES, &(self.batch.attributes() | flags).to_be_bytes());
        set(&mut header, at::MAX_TIMESTAMP, &self.times.max_ms.to_be_bytes());
        let crc = checksum_parts([&header[at::ATTRIBUTES..], self.batch.body()]);
        set(&mut header, at::CRC, &crc.to_be_bytes());
        self.corrected_header = Some(header);
    }
}

fn check_header(batch: &Batch) -> Result<(), BatchError> {
    if !batch.passes_crc() {
        return Err(BatchError::BadCrc);
    }
    if batch.attributes() & flag::LOG_APPEND_TIME != 0 {
        return Err(BatchError::ClaimsLogAppendTime);
    }
    let reason = if batch.base_offset() != Offset::ZERO {
        "its base offset is not 0"
    } else if batch.record_count() <= 0 {
        "it has no records"
    } else if batch.offset_count() != i64::from(batch.record_count()) {
        "its last offset delta disagrees with its record count"
    } else if batch.attributes() & (flag::CONTROL | flag::DELETE_HORIZON) != 0 {
        "only a broker may write control batches and delete horizons"
    } else if batch.sequence().is_some_and(|sequence| sequence.base_sequence < 0 || sequence.producer_epoch < 0) {
        "it has a producer id with a negative sequence or epoch"
    } else if batch.is_transactional() && batch.sequence().is_none() {
        "it is transactional, and has no producer id"
    } else {
        return Ok(());
    };
    Err(BatchError::Invalid(reason))
}

fn check_body(
    batch: &Batch,
    limit_bytes: usize,
    visit: impl FnMut(i32, bool, i64),
) -> Result<(TimestampStats, RecordStats), BatchError> {
    match batch.codec()? {
        Codec::None => check_records(batch, batch.body(), visit),
        codec => {
            check_records(batch, SkippingSource::new(codec.reader(batch.body(), limit_bytes)?, limit_bytes), visit)
        }
    }
}

fn check_records(
    batch: &Batch,
    mut source: impl RecordSource,
    mut visit: impl FnMut(i32, bool, i64),
) -> Result<(TimestampStats, RecordStats), BatchError> {
    let mut times = TimestampStats { min_ms: i64::MAX, max_ms: i64::MIN, extremes: None };
    let mut stats = RecordStats::default();
    let base_timestamp_ms = batch.base_timestamp_ms();
    for index in 0..batch.record_count() {
        let mut header_count = 0;
        let record = record::parse(&mut source, base_timestamp_ms, |_, _| header_count += 1)?;
        if header_count > MAX_HEADERS {
            return Err(BatchError::TooManyHeaders);
        }
        if record.offset_delta != index {
            return Err(BatchError::Invalid("its records' offset deltas do not count up from 0"));
        }
        let time_ms = record.timestamp_ms;
        visit(index, record.key.is_some(), time_ms);
        (times.min_ms, times.max_ms) = (times.min_ms.min(time_ms), times.max_ms.max(time_ms));
        if time_ms != NO_TIMESTAMP {
            let entry = (time_ms, index);
            times.extremes =
                Some(times.extremes.map_or([entry; 2], |[least, most]| [least.min(entry), most.max(entry)]));
        }
        stats.largest_record_bytes = stats.largest_record_bytes.max(record.size_bytes);
        if record.key.is_none() {
            stats.first_keyless.get_or_insert(index);
        }
    }
    if !source.at_end()? {
        return Err(BatchError::Invalid("it holds more than its record count says"));
    }
    Ok((times, stats))
}

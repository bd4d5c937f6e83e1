//! Packs records that wait to be encoded: whole and back to back, in a form that is quick to write and to read.

use std::ops::Range;

use bytes::{Buf, BufMut};
use siltlog_metadata::Offset;
use siltlog_segment::{Header, Record};

use crate::scan::Accumulator;
use crate::table::{Partitioning, Period};

/// The records that one worker has read, packed, with the period of each slice of them.
pub(super) struct PackedRows {
    pub partitioning: Partitioning,
    pub bytes: Vec<u8>,
    pub slices: Vec<PeriodSlice>,
}

/// Consecutive packed rows that all lie in one period.
pub(super) struct PeriodSlice {
    pub period: Period,
    pub bytes: Range<usize>,
    pub count: u64,
}

/// A slice ends at this size, so that rows can be moved and spilled a little at a time.
pub(super) const SLICE_BYTES: usize = 64 << 10;

impl Accumulator for PackedRows {
    fn add(&mut self, partition: u32, offset: Offset, record: &Record<'_>) {
        let (period, out) = (self.partitioning.period(record.timestamp_ms), &mut self.bytes);
        let start = out.len();
        out.put_u32_le(partition);
        out.put_i64_le(offset.0);
        out.put_i64_le(record.timestamp_ms);
        put_field(record.key, out);
        put_field(record.value, out);
        out.put_u32_le(record.headers.len() as u32);
        for header in &record.headers {
            put_field(Some(header.key), out);
            put_field(header.value, out);
        }
        match self
            .slices
            .last_mut()
            .filter(|slice| slice.period == period && out.len() - slice.bytes.start <= SLICE_BYTES)
        {
            Some(slice) => (slice.bytes.end, slice.count) = (out.len(), slice.count + 1),
            None => self.slices.push(PeriodSlice { period, bytes: start..out.len(), count: 1 }),
        }
    }
}

/// Unpacks `bytes`, and gives `visit` each row's partition, offset and record.
pub(super) fn for_each<E>(
    mut bytes: &[u8],
    mut visit: impl FnMut(u32, Offset, &Record<'_>) -> Result<(), E>,
) -> Result<(), E> {
    let mut record = Record::default();
    while !bytes.is_empty() {
        let (partition, offset) = (bytes.get_u32_le(), Offset(bytes.get_i64_le()));
        (record.timestamp_ms, record.key, record.value) =
            (bytes.get_i64_le(), take_field(&mut bytes), take_field(&mut bytes));
        record.headers.clear();
        for _ in 0..bytes.get_u32_le() {
            record
                .headers
                .push(Header { key: take_field(&mut bytes).unwrap_or_default(), value: take_field(&mut bytes) });
        }
        visit(partition, offset, &record)?;
    }
    Ok(())
}

fn put_field(field: Option<&[u8]>, out: &mut Vec<u8>) {
    out.put_i32_le(field.map_or(-1, |bytes| bytes.len() as i32));
    out.extend_from_slice(field.unwrap_or_default());
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(bytes.get_i32_le()).ok()?;
    bytes.split_off(..length)
}

//! Records as they wait to be encoded: back to back, each whole, in a form that is quick to write and to read.

use std::ops::Range;

use bytes::{Buf, BufMut};
use siltlog_segment::{Header, Record};

use crate::scan::Piece;
use crate::table::{Partitioning, Period};

pub(super) struct Rows {
    pub partitioning: Partitioning,
    pub bytes: Vec<u8>,
    pub runs: Vec<Run>,
}

/// Rows of one period.
pub(super) struct Run {
    pub period: Period,
    pub bytes: Range<usize>,
    pub count: u64,
}

/// A run ends after this much, so that rows can be moved and spilled a little at a time.
pub(super) const RUN_BYTES: usize = 64 << 10;

impl Piece for Rows {
    fn add(&mut self, partition: u32, offset: i64, record: &Record<'_>) {
        let (period, out) = (self.partitioning.period(record.timestamp_ms), &mut self.bytes);
        let start = out.len();
        out.put_u32_le(partition);
        out.put_i64_le(offset);
        out.put_i64_le(record.timestamp_ms);
        put(record.key, out);
        put(record.value, out);
        out.put_u32_le(record.headers.len() as u32);
        for header in &record.headers {
            put(Some(header.key), out);
            put(header.value, out);
        }
        match self.runs.last_mut().filter(|run| run.period == period && out.len() - run.bytes.start <= RUN_BYTES) {
            Some(run) => (run.bytes.end, run.count) = (out.len(), run.count + 1),
            None => self.runs.push(Run { period, bytes: start..out.len(), count: 1 }),
        }
    }
}

pub(super) fn for_each(mut bytes: &[u8], mut visit: impl FnMut(u32, i64, &Record<'_>)) {
    let mut record = Record::default();
    while !bytes.is_empty() {
        let (partition, offset) = (bytes.get_u32_le(), bytes.get_i64_le());
        (record.timestamp_ms, record.key, record.value) = (bytes.get_i64_le(), take(&mut bytes), take(&mut bytes));
        record.headers.clear();
        for _ in 0..bytes.get_u32_le() {
            record.headers.push(Header { key: take(&mut bytes).unwrap_or_default(), value: take(&mut bytes) });
        }
        visit(partition, offset, &record);
    }
}

fn put(field: Option<&[u8]>, out: &mut Vec<u8>) {
    out.put_i32_le(field.map_or(-1, |bytes| bytes.len() as i32));
    out.extend_from_slice(field.unwrap_or_default());
}

fn take<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(bytes.get_i32_le()).ok()?;
    bytes.split_off(..length)
}

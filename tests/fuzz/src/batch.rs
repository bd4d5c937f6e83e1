//! Fuzzes a record batch as a producer sends it. If it passes validation, then reading it and removing records from it
//! must agree with what the validation found.

use bytes::Bytes;
use siltlog_metadata::Offset;
use siltlog_segment::{
    BatchBuilder, BatchSequence, CheckedBatch, Codec, FilterOutcome, HEADER_BYTES, Header, PlacedBatch, Record,
    checksum,
};

const LIMIT_BYTES: usize = 1 << 20;
const LENGTH: std::ops::Range<usize> = 8..12;
const CRC: std::ops::Range<usize> = 17..21;

/// Returns the input with its length and checksum corrected.
pub fn fix_length_and_checksum(input: &[u8]) -> Bytes {
    let mut bytes = input.to_vec();
    if bytes.len() >= HEADER_BYTES {
        bytes[LENGTH].copy_from_slice(&((input.len() - LENGTH.end) as u32).to_be_bytes());
        bytes[CRC].copy_from_slice(&checksum(&input[CRC.end..]).to_be_bytes());
    }
    bytes.into()
}

pub fn run(input: &[u8]) -> bool {
    let Ok(checked) = CheckedBatch::check(fix_length_and_checksum(input), LIMIT_BYTES) else { return false };
    let placed = PlacedBatch { base_offset: Offset::ZERO, batch: checked.as_sent().clone() };
    let read = |placed: &PlacedBatch| {
        let mut records = Vec::new();
        let keep = |offset, record: &Record<'_>| records.push((offset, format!("{record:?}")));
        placed.for_each(keep).expect("a batch that was acknowledged cannot be read");
        records
    };
    let mut records = read(&placed);
    assert!(records.iter().map(|(offset, _)| offset.0).eq(0..placed.end_offset().0));
    records.retain(|(offset, _)| offset.0 % 2 == 0);
    if let FilterOutcome::Changed(filtered) =
        placed.filter_records(Some(5), |offset, _| offset.0 % 2 == 0).expect("its records cannot be filtered")
    {
        assert_eq!(read(&filtered), records);
    }
    true
}

/// Returns a valid batch of two records.
pub fn sample(codec: Codec) -> Bytes {
    let mut builder = BatchBuilder::default();
    let headers = vec![Header { key: b"h", value: None }];
    builder.push(&Record { timestamp_ms: 1000, key: Some(b"k"), value: None, headers });
    builder.push(&Record { timestamp_ms: 900, key: None, value: Some(b"aaaaaaaaaaaa"), headers: Vec::new() });
    builder.finish(
        codec,
        (codec == Codec::Gzip).then_some(BatchSequence { producer_id: 1, producer_epoch: 0, base_sequence: 0 }),
    )
}

pub fn seeds() -> Vec<Vec<u8>> {
    [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd].map(|codec| sample(codec).into()).into()
}

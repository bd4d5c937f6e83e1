//! Fuzzes the stored form of a repacked block. The input's first byte says what the rest is: the columns of a block
//! before compression, the records of a batch, or values one to a line. What is packed must unpack to the same bytes.

use siltlog_repack::{AvroLayout, AvroType, pack, unpack};
use siltlog_segment::{BatchBuilder, Codec, Header, Record};

use crate::batch::{fix_length_and_checksum, sample};

const COLUMNS: u8 = 0;
const BATCH: u8 = 1;
const LINES: u8 = 2;

/// The size of a packed block's version, method and checksum, which its zstd frame follows.
const PACKED_HEADER_BYTES: usize = 6;

/// Each line is repeated, because a block of a few records is smaller without columns.
const REPEATS: usize = 40;

pub fn run(input: &[u8]) -> bool {
    match input {
        [COLUMNS, high, low, rest @ ..] if rest.len() >= PACKED_HEADER_BYTES => {
            let (header, body) = rest.split_at(PACKED_HEADER_BYTES);
            let frame = zstd::bulk::compress(body, 1).expect("any bytes can be compressed");
            unpack(&[header, &frame].concat(), u16::from_be_bytes([*high, *low]).into()).is_ok()
        }
        [BATCH, batch @ ..] => round_trip(&plain_form(&fix_length_and_checksum(batch)).repeat(REPEATS)).is_some(),
        [LINES, lines @ ..] => round_trip(&block_of_lines(lines)).is_some(),
        _ => false,
    }
}

fn round_trip(plain: &[u8]) -> Option<Vec<u8>> {
    let packed = pack(plain, &layout)?;
    assert!(unpack(&packed, plain.len()).expect("what was packed cannot be unpacked") == plain);
    Some(packed)
}

/// The schema with the id 1 is a union of every type, and contains itself.
fn layout(schema_id: i32) -> Option<AvroLayout> {
    use AvroType::{Array, Bytes, Fixed, Map, Null, Record, Union, Varint};
    let types = vec![Union((1..8).collect()), Null, Varint, Fixed(4), Bytes, Array(0), Map(1), Record(vec![0, 1, 2])];
    (schema_id == 1).then_some(AvroLayout { types, root: 0 })
}

fn plain_form(batch: &[u8]) -> Vec<u8> {
    [&[0][..], &(batch.len() as u32).to_be_bytes(), batch].concat()
}

fn block_of_lines(lines: &[u8]) -> Vec<u8> {
    let batch = |index: usize| {
        let mut builder = BatchBuilder::default();
        for line in lines.split(|&byte| byte == b'\n').take(16) {
            let headers = vec![Header { key: b"h", value: line.get(..2) }];
            builder.push(&Record { timestamp_ms: index as i64, key: line.get(..9), value: Some(line), headers });
        }
        plain_form(&builder.finish(Codec::None, None))
    };
    (0..REPEATS).flat_map(batch).collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let values: [&[u8]; 3] = [
        b"{\"a\":[1,-2.5,null],\"id-2024\":{\"b\":\"c\\\"\"}}\n[true, 300]\n42",
        b"\0\0\0\0\x09\0\x08\x96\x01\x12\x04\x08\x01\x10\x02\x1d\0\0\x80\x3f\n\x08\x01",
        b"\0\0\0\0\x01\x0c\x08\x04\x02\x07\x06\x02x\0\x09\n\0\0\0\0\x01\x04abcd",
    ];
    let mut seeds = vec![[&[BATCH][..], &sample(Codec::None)].concat()];
    for lines in values {
        let plain = block_of_lines(lines);
        let packed = round_trip(&plain).expect("the block is in the plain form");
        let (header, frame) = packed.split_at(PACKED_HEADER_BYTES);
        let body = zstd::decode_all(frame).expect("the frame is zstd's");
        seeds.push([&[COLUMNS][..], &(plain.len() as u16).to_be_bytes(), header, &body].concat());
        seeds.push([&[LINES], lines].concat());
    }
    seeds
}

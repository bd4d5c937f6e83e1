//! Record batches, sound and with one flaw each.

use bytes::Bytes;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, HEADER_BYTES, Header, Record, checksum};

use super::super::compare::CLOCKS_FROM_MS;
use super::super::draw::Draw;
use super::super::stage::{Played, Stage};
use super::log::produce_to;
use crate::wire;

/// Records are dated in the twenty milliseconds from here.
pub const DAWN_MS: i64 = CLOCKS_FROM_MS - 1_000_000;
/// Always more than an hour ahead.
const FAR_OFF_MS: i64 = 1 << 50;

/// Where a header's fields begin.
const LENGTH: usize = 8;
const LEADER_EPOCH: usize = 12;
const MAGIC: usize = 16;
const CRC: usize = 17;
const ATTRIBUTES: usize = 21;
const LAST_OFFSET_DELTA: usize = 23;
const BASE_TIMESTAMP: usize = 27;
const MAX_TIMESTAMP: usize = 35;
const PRODUCER_ID: usize = 43;
const PRODUCER_EPOCH: usize = 51;
const RECORD_COUNT: usize = 57;

/// The low byte of the attributes.
const FLAGS: usize = ATTRIBUTES + 1;
const TRANSACTIONAL: u8 = 0x10;

pub fn play(stage: &mut Stage<'_>) -> Played {
    const PARTITIONS: i32 = 5;
    stage.create(&[("t", PARTITIONS, &[])])?;
    let mut index = 0;
    for _ in 0..20 {
        let stored = stage.ask(|d| produce_to(d, &d.own("t"), index, flawed(d)));
        let fetched = stored.and_then(|_| stage.ask_in(..13, |d| wire::fetch(&d.own("t"), &[(index, 0)])));
        // Where only one has stored the batch, the scene goes on in another partition.
        index += i32::from(fetched.is_err());
        if index == PARTITIONS {
            break;
        }
    }
    Ok(())
}

pub fn sound(d: &Draw<'_>, count: i32, sequence: Option<BatchSequence>) -> Bytes {
    let (mut builder, oddity) = (BatchBuilder::default(), d.within(0..12));
    for _ in 0..count {
        let (dated_ms, value) = (DAWN_MS + d.within(0..20), vec![b'v'; d.mostly(d.within(0..9), &[150, 300])]);
        builder.push(&Record {
            timestamp_ms: if [0, 2].contains(&oddity) && d.flip() { d.pick(&[-1, 0, FAR_OFF_MS]) } else { dated_ms },
            key: (![1, 2].contains(&oddity) || d.flip()).then(|| d.pick(&[&b"k"[..], b""])),
            value: d.mostly(Some(&value), &[None]),
            headers: Vec::from_iter(d.one_in(4).then(|| Header { key: b"h", value: d.flip().then_some(b"x") })),
        });
    }
    builder.finish(d.pick(&[Codec::None, d.pick(&Codec::ALL)]), sequence)
}

/// Two records that no setting refuses.
pub fn of_producer(d: &Draw<'_>, sequence: BatchSequence, is_transactional: bool) -> Bytes {
    let mut bytes = two_records(d.pick(&[Codec::None, Codec::Lz4]), Some(sequence));
    bytes[FLAGS] |= if is_transactional { TRANSACTIONAL } else { 0 };
    seal(bytes).into()
}

fn two_records(codec: Codec, sequence: Option<BatchSequence>) -> Vec<u8> {
    let mut builder = BatchBuilder::default();
    let record = Record { timestamp_ms: DAWN_MS, key: Some(b"k"), value: Some(b"v"), headers: Vec::new() };
    (0..2).for_each(|_| builder.push(&record));
    builder.finish(codec, sequence).into()
}

/// Mends the length and the CRC.
fn seal(mut bytes: Vec<u8>) -> Vec<u8> {
    let (length, crc) = ((bytes.len() - LEADER_EPOCH) as u32, checksum(&bytes[ATTRIBUTES..]));
    set(&mut bytes, LENGTH, &length.to_be_bytes());
    set(&mut bytes, CRC, &crc.to_be_bytes());
    bytes
}

fn set(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

fn set_count(bytes: &mut [u8], count: i32) {
    set(bytes, RECORD_COUNT, &count.to_be_bytes());
    set(bytes, LAST_OFFSET_DELTA, &(count - 1).to_be_bytes());
}

type Flaw = (&'static str, fn(&mut Vec<u8>));

/// In a batch of two records, whose length and CRC are then mended.
const FLAWS_WITHIN: &[Flaw] = &[
    ("a base offset", |bytes| bytes[7] = 5),
    ("a leader epoch", |bytes| bytes[LEADER_EPOCH] = 5),
    ("no greatest timestamp", |bytes| set(bytes, MAX_TIMESTAMP, &[0xff; 8])),
    ("a false greatest timestamp", |bytes| set(bytes, MAX_TIMESTAMP, &(DAWN_MS + 99).to_be_bytes())),
    ("dates before 1970", |bytes| [BASE_TIMESTAMP, MAX_TIMESTAMP].into_iter().for_each(|at| bytes[at] = 0xff)),
    ("a false last offset", |bytes| bytes[LAST_OFFSET_DELTA + 3] = 5),
    ("a count of none", |bytes| set_count(bytes, 0)),
    ("a negative count", |bytes| set_count(bytes, -1)),
    ("a count too low", |bytes| set_count(bytes, 1)),
    ("a count too high", |bytes| set_count(bytes, 3)),
    ("a body cut short", |bytes| bytes.truncate(HEADER_BYTES + 4)),
    ("an unknown codec", |bytes| bytes[FLAGS] |= 7),
    ("the flag of log append time", |bytes| bytes[FLAGS] |= 0x08),
    ("the flag of a transaction", |bytes| bytes[FLAGS] |= TRANSACTIONAL),
    ("the flag of control", |bytes| bytes[FLAGS] |= 0x20),
    ("the flag of a delete horizon", |bytes| bytes[FLAGS] |= 0x40),
    ("an unknown flag", |bytes| bytes[ATTRIBUTES] |= 0x01),
    ("a producer without a sequence", |bytes| set(bytes, PRODUCER_ID, &[0x7f, 0, 0, 0, 0, 0, 0, 0, 0, 0])),
    ("a producer without an epoch", |bytes| {
        bytes[PRODUCER_ID] = 0x7f;
        set(bytes, PRODUCER_EPOCH + 2, &[0; 4]);
    }),
];

/// As above, where the records are not compressed.
const FLAWS_OF_RECORDS: &[Flaw] = &[
    ("a codec that was not used", |bytes| bytes[FLAGS] |= 1),
    ("a byte after the records", |bytes| bytes.push(0)),
    ("a record of a false length", |bytes| bytes[HEADER_BYTES] ^= 2),
    ("offsets that do not count up", |bytes| bytes[HEADER_BYTES + 3] = 8),
];

const FLAWS_OF_FRAMING: &[Flaw] = &[
    ("a false CRC", |bytes| bytes[CRC] ^= 1),
    ("no bytes", Vec::clear),
    ("a few bytes", |bytes| bytes.truncate(5)),
    ("half a header", |bytes| bytes.truncate(30)),
    ("a byte too few", |bytes| _ = bytes.pop()),
    ("a byte too many", |bytes| bytes.push(0)),
    ("two batches", |bytes| bytes.extend_from_within(..)),
    ("a length of none", |bytes| set(bytes, LENGTH, &[0; 4])),
    ("a negative length", |bytes| bytes[LENGTH] = 0xff),
    ("an older format", |bytes| bytes[MAGIC] = 1),
    ("a newer format", |bytes| bytes[MAGIC] = 3),
];

/// Notes the flaw. It is never null, which Kafka does not answer at all.
fn flawed(d: &Draw<'_>) -> Bytes {
    let flaws = [FLAWS_WITHIN, FLAWS_OF_RECORDS, FLAWS_OF_FRAMING].concat();
    let (flaw, spoil) = d.pick(&flaws);
    let is_among = |flaws: &[Flaw]| flaws.iter().any(|one| one.0 == flaw);
    let codec = if is_among(FLAWS_OF_RECORDS) { Codec::None } else { d.pick(&[Codec::None, Codec::Gzip]) };
    d.note(flaw);
    d.note(if codec == Codec::None { "plain" } else { "compressed" });
    let mut bytes = two_records(codec, None);
    spoil(&mut bytes);
    Bytes::from(if is_among(FLAWS_OF_FRAMING) { bytes } else { seal(bytes) })
}

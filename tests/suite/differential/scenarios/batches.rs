//! Builds valid record batches, and batches with one flaw each. Its scenario produces the flawed ones.

use bytes::Bytes;
use siltlog_segment::{BatchBuilder, BatchSequence, Codec, HEADER_BYTES, Header, Record, checksum};

use super::super::compare::MIN_CLOCK_READING_MS;
use super::super::generator::Generator;
use super::super::harness::{Harness, ScenarioResult};
use super::log::produce_to;
use crate::wire;

/// Records get timestamps in the twenty milliseconds from this one.
pub const BASE_TIME_MS: i64 = MIN_CLOCK_READING_MS - 1_000_000;
/// A timestamp that is always more than an hour in the future, and so past `message.timestamp.after.max.ms`.
const FAR_FUTURE_MS: i64 = 1 << 50;

/// The byte positions of the fields in a batch's header.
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

pub fn run(harness: &mut Harness<'_>) -> ScenarioResult {
    const PARTITIONS: i32 = 5;
    harness.create_topics(&[("t", PARTITIONS, &[])])?;
    let mut index = 0;
    for _ in 0..20 {
        let stored = harness.call(|g| produce_to(g, &g.prefixed("t"), index, flawed(g)));
        let fetched = stored.and_then(|_| harness.call_in(..13, |g| wire::fetch(&g.prefixed("t"), &[(index, 0)])));
        // If only one broker has stored the batch, the scenario continues in the next partition.
        index += i32::from(fetched.is_err());
        if index == PARTITIONS {
            break;
        }
    }
    Ok(())
}

/// Returns a well-formed batch of `count` records. Some have extreme timestamps or no key, which a topic may refuse.
pub fn valid(g: &Generator<'_>, count: i32, sequence: Option<BatchSequence>) -> Bytes {
    let (mut builder, variant) = (BatchBuilder::default(), g.in_range(0..12));
    for _ in 0..count {
        let (usual_ms, value) =
            (BASE_TIME_MS + g.in_range(0..20), vec![b'v'; g.usually(g.in_range(0..9), &[150, 300])]);
        builder.push(&Record {
            timestamp_ms: if [0, 2].contains(&variant) && g.coin_flip() {
                g.pick(&[-1, 0, FAR_FUTURE_MS])
            } else {
                usual_ms
            },
            key: (![1, 2].contains(&variant) || g.coin_flip()).then(|| g.pick(&[&b"k"[..], b""])),
            value: g.usually(Some(&value), &[None]),
            headers: Vec::from_iter(g.one_in(4).then(|| Header { key: b"h", value: g.coin_flip().then_some(b"x") })),
        });
    }
    builder.finish(g.pick(&[Codec::None, g.pick(&Codec::ALL)]), sequence)
}

/// Returns an idempotent or transactional batch of two records, which no topic setting refuses.
pub fn with_sequence(g: &Generator<'_>, sequence: BatchSequence, is_transactional: bool) -> Bytes {
    let mut bytes = two_records(g.pick(&[Codec::None, Codec::Lz4]), Some(sequence));
    bytes[FLAGS] |= if is_transactional { TRANSACTIONAL } else { 0 };
    fix_length_and_crc(bytes).into()
}

fn two_records(codec: Codec, sequence: Option<BatchSequence>) -> Vec<u8> {
    let mut builder = BatchBuilder::default();
    let record = Record { timestamp_ms: BASE_TIME_MS, key: Some(b"k"), value: Some(b"v"), headers: Vec::new() };
    (0..2).for_each(|_| builder.push(&record));
    builder.finish(codec, sequence).into()
}

/// Sets the batch's length and CRC to match its contents.
fn fix_length_and_crc(mut bytes: Vec<u8>) -> Vec<u8> {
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

/// A flaw's label, and the function that puts the flaw into a valid batch.
type Flaw = (&'static str, fn(&mut Vec<u8>));

/// Flaws that are put into a batch of two records, whose length and CRC are then corrected.
const CONTENT_FLAWS: &[Flaw] = &[
    ("a base offset", |bytes| bytes[7] = 5),
    ("a leader epoch", |bytes| bytes[LEADER_EPOCH] = 5),
    ("no greatest timestamp", |bytes| set(bytes, MAX_TIMESTAMP, &[0xff; 8])),
    ("a false greatest timestamp", |bytes| set(bytes, MAX_TIMESTAMP, &(BASE_TIME_MS + 99).to_be_bytes())),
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

/// Like [`CONTENT_FLAWS`], but these need a batch that is not compressed.
const RECORD_FLAWS: &[Flaw] = &[
    ("a codec that was not used", |bytes| bytes[FLAGS] |= 1),
    ("a byte after the records", |bytes| bytes.push(0)),
    ("a record of a false length", |bytes| bytes[HEADER_BYTES] ^= 2),
    ("offsets that do not count up", |bytes| bytes[HEADER_BYTES + 3] = 8),
];

/// Flaws after which the length and the CRC are left as they are.
const FRAMING_FLAWS: &[Flaw] = &[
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

/// Returns a batch with a random flaw, and tags the request with the flaw. The records are never null, because Kafka
/// does not respond to that at all.
fn flawed(g: &Generator<'_>) -> Bytes {
    let flaws = [CONTENT_FLAWS, RECORD_FLAWS, FRAMING_FLAWS].concat();
    let (flaw, corrupt) = g.pick(&flaws);
    let is_among = |flaws: &[Flaw]| flaws.iter().any(|listed| listed.0 == flaw);
    let codec = if is_among(RECORD_FLAWS) { Codec::None } else { g.pick(&[Codec::None, Codec::Gzip]) };
    g.tag(flaw);
    g.tag(if codec == Codec::None { "plain" } else { "compressed" });
    let mut bytes = two_records(codec, None);
    corrupt(&mut bytes);
    Bytes::from(if is_among(FRAMING_FLAWS) { bytes } else { fix_length_and_crc(bytes) })
}

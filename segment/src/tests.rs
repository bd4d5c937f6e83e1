//! Seeded property tests of validating, building, reading and filtering batches.

use std::ops::ControlFlow;

use bytes::Bytes;
use rand::prelude::*;
use siltlog_metadata::Offset;

use crate::batch::{at, set};
use crate::*;

fn random_records<'a>(rng: &mut StdRng, random_bytes: &'a [u8]) -> Vec<Record<'a>> {
    let field = |rng: &mut StdRng| {
        let len = *[0, 1, 63, 64, 200, 9000].choose(rng).unwrap();
        let start = rng.random_range(0..random_bytes.len() - len);
        rng.random_bool(0.8).then(|| &random_bytes[start..start + len])
    };
    (0..rng.random_range(1..30))
        .map(|_| Record {
            timestamp_ms: *[-1, 0, 1_700_000_000_000, rng.random()].choose(rng).unwrap(),
            key: field(rng),
            value: field(rng),
            headers: (0..rng.random_range(0..3)).map(|_| Header { key: b"same", value: field(rng) }).collect(),
        })
        .collect()
}

fn random_bytes() -> Vec<u8> {
    let mut rng = StdRng::seed_from_u64(0);
    (0..20_000).map(|_| rng.random_range(0..16)).collect()
}

fn encode(records: &[Record], codec: Codec) -> Bytes {
    let mut builder = BatchBuilder::default();
    records.iter().for_each(|record| builder.push(record));
    builder.finish(codec, None)
}

fn value(value: &[u8]) -> Record<'_> {
    Record { timestamp_ms: 5, value: Some(value), ..Record::default() }
}

/// Edits a batch, then corrects its length and CRC so that validation gets as far as the edit.
fn edited(batch: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut bytes = batch.to_vec();
    edit(&mut bytes);
    let length = (bytes.len() - at::LEADER_EPOCH) as u32;
    set(&mut bytes, at::LENGTH, &length.to_be_bytes());
    let crc = checksum(&bytes[at::ATTRIBUTES..]);
    set(&mut bytes, at::CRC, &crc.to_be_bytes());
    bytes.into()
}

fn check(bytes: Bytes) -> Result<CheckedBatch, BatchError> {
    CheckedBatch::check(bytes, MAX_DECOMPRESSED_BYTES)
}

fn stored(checked: &CheckedBatch) -> Batch {
    Batch::split_from(&mut FreshSegment::lay_out([(0, checked)]).blocks[0].bytes.to_bytes()).unwrap()
}

fn assert_holds(batch: &Batch, records: &[Record]) {
    let mut seen = 0;
    let stopped = batch.visit::<()>(|delta, record| {
        assert_eq!((delta, record), (seen, &records[seen as usize]));
        seen += 1;
        ControlFlow::Continue(())
    });
    assert_eq!((stopped, seen as usize), (Ok(None), records.len()));
}

#[test]
fn any_records_survive_every_codec_and_are_stored_as_sent() {
    let random_bytes = random_bytes();
    for seed in 0..60 {
        let records = random_records(&mut StdRng::seed_from_u64(seed), &random_bytes);
        for codec in Codec::ALL {
            let sent = encode(&records, codec);
            let checked = check(sent.clone()).unwrap_or_else(|error| panic!("seed {seed}, {codec:?}: {error}"));
            let times = records.iter().map(|record| record.timestamp_ms);
            assert_eq!(Some(checked.min_timestamp_ms()), times.clone().min());
            assert_eq!(Some(checked.max_timestamp_ms()), times.max());
            assert_eq!(checked.first_keyless(), records.iter().position(|r| r.key.is_none()).map(|at| at as i32));
            assert_eq!(stored(&checked).bytes(), &sent);
            assert_holds(&stored(&checked), &records);
        }
    }
}

#[test]
fn whatever_passes_the_check_can_be_read_and_nothing_panics() {
    let random_bytes = random_bytes();
    let mut refused = 0;
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let codec = *Codec::ALL.choose(&mut rng).unwrap();
        let mangled = edited(&encode(&random_records(&mut rng, &random_bytes)[..1], codec), |bytes| {
            let position = rng.random_range(at::ATTRIBUTES..bytes.len().min(90));
            match rng.random_range(0..4) {
                0 => bytes.truncate(position.max(HEADER_BYTES)),
                1 => bytes.insert(position, rng.random()),
                _ => bytes[position] = rng.random(),
            }
        });
        match check(mangled) {
            Ok(checked) => {
                assert_eq!(stored(&checked).visit::<()>(|_, _| ControlFlow::Continue(())), Ok(None), "{seed}")
            }
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 1500, "only {refused} refused");
}

#[test]
fn every_flipped_bit_under_the_crc_and_every_truncation_is_refused() {
    let sent = encode(&[value(b"one"), value(b"two")], Codec::None);
    for position in at::CRC..sent.len() {
        let mut bytes = sent.to_vec();
        bytes[position] ^= 1;
        assert_eq!(check(bytes.into()).unwrap_err(), BatchError::BadCrc);
    }
    for len in 1..sent.len() {
        assert_eq!(check(sent.slice(..len)).unwrap_err(), BatchError::Truncated);
    }
}

#[test]
fn counts_and_deltas_that_would_break_the_offsets_are_refused() {
    let sent = encode(&[value(b"one"), value(b"two")], Codec::None);
    let claim = |count: i32, last_delta: i32| {
        edited(&sent, |bytes| {
            set(bytes, at::RECORD_COUNT, &count.to_be_bytes());
            set(bytes, at::LAST_OFFSET_DELTA, &last_delta.to_be_bytes());
        })
    };
    let skipping = edited(&sent, |bytes| bytes[HEADER_BYTES + 3] = 2);
    let twice = Bytes::from([&sent[..], &sent[..]].concat());
    for bad in [claim(1, 0), claim(3, 2), claim(2, 9), claim(0, -1), claim(i32::MAX, i32::MAX - 1), skipping, twice] {
        assert!(matches!(check(bad), Err(BatchError::Invalid(_))));
    }
}

#[test]
fn a_decompression_bomb_stops_at_the_limit_in_every_codec() {
    let zeros = vec![0; 2 << 20];
    for codec in &Codec::ALL[1..] {
        let bomb = encode(&[value(&zeros)], *codec);
        assert_eq!(
            CheckedBatch::check(bomb.clone(), 1 << 20).unwrap_err(),
            BatchError::TooLarge { limit_bytes: 1 << 20 }
        );
        assert!(CheckedBatch::check(bomb, 3 << 20).is_ok());
    }
}

#[test]
fn a_record_with_more_headers_than_a_reader_can_hold_is_refused() {
    let with = |count| Record { headers: vec![Header { key: b"", value: None }; count], ..Record::default() };
    assert!(check(encode(&[with(MAX_HEADERS), with(MAX_HEADERS)], Codec::Zstd)).is_ok());
    assert_eq!(check(encode(&[with(MAX_HEADERS + 1)], Codec::Zstd)).unwrap_err(), BatchError::TooManyHeaders);
}

#[test]
fn snappy_is_read_in_the_java_clients_framing_too() {
    let records = [value(b"one"), value(b"two")];
    let framed = edited(&encode(&records, Codec::None), |bytes| {
        let body = bytes.split_off(HEADER_BYTES);
        bytes[at::ATTRIBUTES + 1] = Codec::Snappy as u8;
        bytes.extend(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01");
        for part in body.chunks(7) {
            let block = snap::raw::Encoder::new().compress_vec(part).unwrap();
            bytes.extend((block.len() as u32).to_be_bytes());
            bytes.extend(block);
        }
    });
    assert_holds(&stored(&check(framed).unwrap()), &records);
}

#[test]
fn the_greatest_timestamp_comes_from_the_records_not_the_header() {
    for codec in Codec::ALL {
        let correct = encode(&[value(b"one")], codec);
        let unset = edited(&correct, |bytes| set(bytes, at::MAX_TIMESTAMP, &NO_TIMESTAMP.to_be_bytes()));
        assert_eq!(stored(&check(unset).unwrap()).bytes(), &correct);
    }
}

#[test]
fn log_append_time_applies_to_every_record_and_keeps_the_crc_valid() {
    let mut checked = check(encode(&[value(b"one")], Codec::Zstd)).unwrap();
    checked.set_log_append_time(99);
    let batch = stored(&checked);
    assert_holds(&batch, &[Record { timestamp_ms: 99, ..value(b"one") }]);
    assert_eq!(&edited(batch.bytes(), |_| {}), batch.bytes());
}

#[test]
fn blocks_hold_whole_batches_in_order_and_large_ones_are_not_copied() {
    for seed in 0..10 {
        let mut rng = StdRng::seed_from_u64(seed);
        let batches: Vec<_> = (0..30)
            .map(|_| vec![7; *[10, 20_000, 400_000, 1_200_000].choose(&mut rng).unwrap()])
            .map(|bytes| check(encode(&[value(&bytes)], Codec::None)).unwrap())
            .collect();
        for batch in &batches {
            let mut stamped = batch.clone();
            stamped.set_log_append_time(99);
            let block = &FreshSegment::lay_out([(0, &stamped)]).blocks[0];
            assert_eq!(block.crc32c, checksum(&block.bytes.to_bytes()));
        }
        let segment = FreshSegment::lay_out(batches.iter().enumerate().map(|(index, batch)| (index / 4, batch)));
        assert_eq!(
            segment.blocks.iter().flat_map(|block| block.batches.clone()).collect::<Vec<_>>(),
            Vec::from_iter(0..30)
        );
        for block in &segment.blocks {
            let held: Vec<_> =
                batches[block.batches.clone()].iter().map(|batch| &batch.as_sent().bytes()[..]).collect();
            assert_eq!(block.bytes.to_bytes(), held.concat());
            assert_eq!(block.crc32c, checksum(&held.concat()));
            assert!(block.bytes.len() <= BLOCK_BYTES || held.len() == 1);
            for large in held.iter().filter(|bytes| bytes.len() > 100_000) {
                assert!(block.bytes.slices().any(|slice| std::ptr::eq(slice, *large)));
            }
        }
    }
}

#[test]
fn records_that_are_larger_than_the_buffer_are_read_skipped_and_filtered_in_every_codec() {
    let (large, random_bytes) = (vec![7; 1_200_000], random_bytes());
    let mut records = random_records(&mut StdRng::seed_from_u64(3), &random_bytes);
    records.insert(0, Record { key: Some(b"k"), ..value(&large) });
    records.extend([Record { timestamp_ms: 9, key: Some(&large), ..Record::default() }, value(&large), value(&large)]);
    records.extend(std::iter::repeat_n(value(&random_bytes), 70));
    for codec in Codec::ALL {
        let placed =
            PlacedBatch { base_offset: Offset::ZERO, batch: Batch::split_from(&mut encode(&records, codec)).unwrap() };
        assert_holds(&placed.batch, &records);
        // A delete horizon moves the base timestamp, so every record that is kept gets a new prefix.
        for (tombstones_since_ms, parity) in [(None, 0), (Some(1 << 40), 1), (Some(1 << 40), 0)] {
            let is_kept = |offset: i64| offset % 2 == parity || records[offset as usize].key == Some(&large);
            let filtered = placed.filter_records(tombstones_since_ms, |offset, found| {
                let Record { timestamp_ms, key, value, .. } = records[offset.0 as usize];
                assert!(found == RecordKey { timestamp_ms, key, is_tombstone: value.is_none() });
                is_kept(offset.0)
            });
            let Ok(FilterOutcome::Changed(filtered)) = filtered else { panic!("{codec:?} was not filtered") };
            let mut expected = (0..).zip(&records).filter(|(offset, _)| is_kept(*offset));
            filtered
                .for_each(|offset, record| assert!(expected.next() == Some((offset.0, record)), "{codec:?}"))
                .unwrap();
            assert!(expected.next().is_none() && filtered.batch.passes_crc());
            assert_eq!(filtered.tombstones_since_ms(), tombstones_since_ms);
        }
    }
}

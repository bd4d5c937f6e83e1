use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::blocks::{self, Header, Record};
use super::pack_without_layouts;
use super::round_trip;
use super::samples::{self, Order};
use crate::batches::{self, BatchColumns};
use crate::body::{self, BodyReader, BodyWriter};
use crate::fields::AvroLayouts;
use crate::values::Splitting;
use crate::{WHOLE, numbers, plain};

fn columns_of(plain: &[u8], splitting: Splitting) -> Option<BodyWriter> {
    let (mut body, mut layouts) = (BodyWriter::default(), AvroLayouts::new(&samples::avro_layout));
    BatchColumns::split(&plain::batches(plain).unwrap(), splitting, &mut layouts)?.write(&mut body);
    Some(body)
}

/// Returns the body of a block's columns, before compression.
pub fn body_of(plain: &[u8], splitting: Splitting) -> Option<Vec<u8>> {
    columns_of(plain, splitting).map(|body| body::decompress(&body.compress(1).unwrap(), body.len()).unwrap())
}

/// Goes through the columns even if `pack` would find the block smaller without them.
fn assert_columns_round_trip(plain: &[u8]) {
    for splitting in [Splitting::ByField, Splitting::Whole] {
        let body = body_of(plain, splitting).expect("the block can be split");
        assert!(batches::join(&mut BodyReader::new(&body, plain.len()), plain.len()).unwrap() == plain);
    }
    round_trip(plain);
}

#[test]
fn any_batches_come_back_byte_for_byte() {
    for seed in 0..1000 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let plain: Vec<u8> = (0..rng.random_range(0..20)).flat_map(|_| samples::batch(rng)).collect();
        assert_columns_round_trip(&plain);
        assert_eq!(pack_without_layouts(&plain), pack_without_layouts(&plain));
    }
}

#[test]
fn any_numbers_come_back() {
    for seed in 0..3000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let choices: Vec<i64> = (0..rng.random_range(1..9)).map(|_| samples::number(rng)).collect();
        let (mut last, scale) = (samples::number(rng), samples::number(rng));
        let next = |_| {
            last = match seed % 4 {
                0 => samples::number(rng),
                1 => choices[rng.random_range(0..choices.len())],
                2 => last.wrapping_add(scale.wrapping_mul(rng.random_range(-2..9))),
                _ => scale.wrapping_mul(rng.random_range(-300..300)),
            };
            last
        };
        let column: Vec<i64> = (0..seed % 101).map(next).collect();
        let mut body = BodyWriter::default();
        numbers::write(&column, &mut body);
        let body = body::decompress(&body.compress(1).unwrap(), body.len()).unwrap();
        assert_eq!(numbers::read(&mut BodyReader::new(&body, 1000)), Ok(column), "seed {seed}");
    }
}

#[test]
fn integers_of_every_length_keep_their_spelling() {
    let powers = (0..19).map(|exponent| 10i64.pow(exponent)).flat_map(|power| [power - 1, power, power + 1]);
    let groups = (0..10_000).flat_map(|group| [group, group * 10_001]);
    let values = powers.chain(groups).chain([i64::MAX]).map(|number| format!("[{number},{},{}]", -number, !number));
    assert_columns_round_trip(&blocks::of_values(values));
}

#[test]
fn values_beyond_every_limit_come_back() {
    let letters = |number: u32| String::from_iter(number.to_string().bytes().map(|digit| char::from(digit + 49)));
    // Each value has a key of its own, so the block runs out of columns and then of steps.
    assert_columns_round_trip(&blocks::of_values((0..70_000).map(|number| format!("{{\"{}\":1}}", letters(number)))));

    let wrap = |inner: Vec<u8>, _| [vec![0x0a], blocks::varint(inner.len() as u64), inner].concat();
    assert_columns_round_trip(&blocks::of_values([
        format!("{}1{}", "[".repeat(100_000), "]".repeat(100_000)).into_bytes(),
        format!("[{}7]", "1234,".repeat(100_000)).into_bytes(),
        (0..2000).fold(vec![0x08, 1], wrap),
        [&[0, 0, 0, 0, 2][..], &[2, 0, 2].repeat(50_000)].concat(),
        [vec![0, 0, 0, 0, 4], blocks::signed(i64::MAX), vec![0]].concat(),
    ]));
}

#[test]
fn a_block_with_more_items_than_a_reader_accepts_is_stored_another_way() {
    // Each quantity takes one byte, and is both a step of a new shape and a number in a column.
    let plain = blocks::of_values((500..700).map(|count| Order { quantities: vec![1; count], ..Order::new(0) }.avro()));
    assert!(!columns_of(&plain, Splitting::ByField).unwrap().is_within_limits(plain.len()));
    round_trip(&plain);
}

#[test]
fn malformed_records_and_padded_varints_come_back() {
    let header = Header { record_count: 1, ..Header::default() };
    let orders = blocks::of_values((0..300).map(|number| Order::new(number).json()));
    let padded_timestamp = [14, 0, 0x80, 0, 0, 1, 1, 0];
    let padded_length = [0x8c, 0, 0, 0, 0, 1, 1, 0];
    let two_records = Record::default().encode().repeat(2);
    for records in [&padded_timestamp[..], &padded_length, &two_records, &[], &[1], &[100, 0]] {
        assert_eq!(round_trip(&[&orders[..], &header.encode(records)].concat())[1], WHOLE);
    }
    for seed in 0..3000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut batch = samples::batch(rng);
        let mut records = batch.split_off(plain::HEADER_BYTES);
        samples::damage(&mut records, rng);
        let record_count = plain::get(&batch, plain::at::RECORD_COUNT) as i32;
        let plain = Header { record_count, ..Header::default() }.encode(&records);
        if body_of(&plain, Splitting::Whole).is_some() {
            assert_columns_round_trip(&plain);
        }
    }
}

#[test]
fn what_is_not_in_the_plain_form_is_refused() {
    let plain = blocks::of_values(["a", "b"]);
    assert!((1..plain.len()).all(|len| pack_without_layouts(&plain[..len]).is_none()));
    for at in [plain::at::LENGTH.start, plain::at::MAGIC.start, plain::at::CRC.start, plain.len() - 1] {
        let mut changed = plain.clone();
        changed[at] ^= 0x80;
        assert_eq!(pack_without_layouts(&changed), None);
    }
    assert_eq!(pack_without_layouts(&Header { codec: 5, ..Header::default() }.encode(&[])), None);
    assert_eq!(pack_without_layouts(&Header { attributes: 4, ..Header::default() }.encode(&[])), None);
}

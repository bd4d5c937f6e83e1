use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::round_trip::body_of;
use super::samples::{self, Order};
use super::{blocks, round_trip};
use crate::body::BodyWriter;
use crate::values::Splitting;
use crate::{COLUMNS, UnpackError, VERSION, WRONG_SIZE, checksum, numbers, texts, unpack};

fn orders() -> Vec<u8> {
    blocks::of_values((0..60).map(|number| Order::new(number).json()))
}

#[test]
fn a_newer_version_says_to_upgrade() {
    assert!(unpack(&[VERSION + 1], 100).unwrap_err().to_string().contains("upgrade"));
}

#[test]
fn a_truncated_block_or_a_wrong_size_is_an_error() {
    let plain = orders();
    let packed = round_trip(&plain);
    assert!((0..packed.len()).all(|len| unpack(&packed[..len], plain.len()).is_err()));
    for plain_bytes in [0, 1, plain.len() - 1, plain.len() + 1, usize::MAX] {
        assert!(unpack(&packed, plain_bytes).is_err());
    }
}

#[test]
fn no_flipped_bit_gives_other_records() {
    for plain in [orders(), blocks::of_values(["too few for columns"])] {
        let packed = round_trip(&plain);
        for bit in 0..packed.len() * 8 {
            let mut damaged = packed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(unpack(&damaged, plain.len()).ok().is_none_or(|unpacked| unpacked == plain), "bit {bit}");
        }
    }
}

/// Most damage to a packed block stops at zstd, so this damages the body before it is compressed.
#[test]
fn no_damage_to_the_columns_gives_other_records() {
    let mut error_count = 0;
    for seed in 0..200 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let plain = if seed % 4 == 0 { orders() } else { (0..seed % 4).flat_map(|_| samples::batch(rng)).collect() };
        let body = body_of(&plain, Splitting::ByField).unwrap();
        for _ in 0..100 {
            let mut damaged = body.clone();
            (0..rng.random_range(1..4)).for_each(|_| samples::damage(&mut damaged, rng));
            let frame = zstd::bulk::compress(&damaged, -5).unwrap();
            match unpack(&[&[VERSION, COLUMNS][..], &checksum(&plain).to_be_bytes(), &frame].concat(), plain.len()) {
                Ok(unpacked) => assert!(unpacked == plain, "seed {seed}"),
                Err(_) => error_count += 1,
            }
        }
    }
    assert!(error_count > 15_000);
}

/// Unpacks a made-up body for 1 MiB, in which each key of `record_count` records is `literal` 100,000 times over.
fn unpack_repeats(record_count: usize, literal: &[u8]) -> UnpackError {
    let mut body = BodyWriter::default();
    numbers::write(&[record_count as i64], &mut body);
    (0..11).for_each(|_| numbers::write(&[0], &mut body));
    (0..3).for_each(|_| numbers::write(&vec![0; record_count], &mut body));
    for step_count in [100_000, 0, 0] {
        numbers::write(&[], &mut body);
        texts::write(&[literal], &mut body);
        let shapes = (0..record_count).map(|record| record.min(1) as i64).collect();
        for column in [vec![-1], vec![step_count as i64], vec![0; step_count], shapes] {
            numbers::write(&column, &mut body);
        }
    }
    unpack(&[&[VERSION, COLUMNS, 0, 0, 0, 0][..], &body.compress(1).unwrap()].concat(), 1 << 20).unwrap_err()
}

#[test]
fn a_few_bytes_cannot_ask_for_much_memory_or_time() {
    assert_eq!(unpack_repeats(1, &[b'x'; 1 << 19]), WRONG_SIZE);
    assert_eq!(unpack_repeats(100_000, b"x"), WRONG_SIZE);
    assert_eq!(unpack_repeats(100_000, b""), UnpackError::Damaged("a step is malformed"));
    let too_many = UnpackError::Damaged("its columns hold more items than its size allows");
    assert_eq!(unpack_repeats(400_000, b"x"), too_many);

    let zeros = zstd::bulk::compress(&vec![0; 1 << 20], 1).unwrap();
    let error = unpack(&[&[VERSION, COLUMNS, 0, 0, 0, 0][..], &zeros].concat(), 1000).unwrap_err();
    assert_eq!(error, UnpackError::Damaged("its zstd frame does not declare a possible size"));
}

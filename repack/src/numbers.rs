//! A column of 64-bit integers.
//!
//! The numbers are first made small, in whichever of three ways suits them. They are then stored as byte planes: every
//! number's lowest byte, then every number's second byte, and so on. The arithmetic wraps, so any numbers can be
//! stored.

use crate::body::{BodyReader, BodyWriter};
use crate::dictionary::{self, Dictionary};
use crate::{UnpackError, varint};

/// Each number is stored as its distance from the least.
const OFFSETS: u64 = 0;
/// Each number is stored as its difference from the one before.
const DELTAS: u64 = 1;
/// The distinct numbers are stored as one column, and references to them as another.
const DICTIONARY: u64 = 2;

/// A shorter column is stored as offsets, since comparing the encodings would take much time and save little.
const MIN_COUNT_TO_COMPARE: usize = 16;

const MALFORMED: UnpackError = UnpackError::Damaged("a column of numbers is malformed");

pub fn write(numbers: &[i64], body: &mut BodyWriter) {
    let direct = Planes::smallest(numbers);
    // References are no smaller than numbers of one byte.
    if direct.planes.len() > 1
        && let Some(dictionary) = dictionary_of(numbers)
    {
        let parts = [&dictionary.distinct, &dictionary.references].map(|part| Planes::smallest(part));
        if parts.iter().map(Planes::estimated_bits).sum::<f32>() < direct.estimated_bits() {
            body.put_varint(DICTIONARY);
            return parts.iter().for_each(|part| part.write(body));
        }
    }
    direct.write(body);
}

/// Writes positions in a list. They are kept as they are, so that zstd finds the sequences that repeat.
pub fn write_references(references: &[i64], body: &mut BodyWriter) {
    Planes::offsets(references).write(body);
}

/// Returns `None` if too few of the numbers repeat.
fn dictionary_of(numbers: &[i64]) -> Option<Dictionary<i64>> {
    let mut dictionary = Dictionary::default();
    for number in numbers {
        dictionary.push(number);
        if dictionary.distinct.len() > numbers.len() / 3 {
            return None;
        }
    }
    Some(dictionary)
}

/// A column as offsets or as deltas.
struct Planes {
    encoding: u64,
    count: usize,
    /// The least number for offsets, and the first for deltas.
    base: i64,
    /// The greatest common divisor of the offsets or deltas, by which they have been divided.
    scale: u64,
    planes: Vec<Vec<u8>>,
}

impl Planes {
    fn smallest(numbers: &[i64]) -> Self {
        let offsets = Self::offsets(numbers);
        if offsets.planes.is_empty() || numbers.len() < MIN_COUNT_TO_COMPARE {
            return offsets;
        }
        let deltas = Self::deltas(numbers, offsets.scale);
        if deltas.estimated_bits() < offsets.estimated_bits() { deltas } else { offsets }
    }

    fn offsets(numbers: &[i64]) -> Self {
        let base = numbers.iter().copied().min().unwrap_or(0);
        let mut offsets: Vec<u64> = numbers.iter().map(|number| number.abs_diff(base)).collect();
        let scale = common_divisor(&offsets);
        if scale > 1 {
            offsets.iter_mut().for_each(|offset| *offset /= scale);
        }
        Self::new(OFFSETS, base, scale, &offsets)
    }

    /// `scale` is that of the offsets. What divides all of those also divides every difference between them.
    fn deltas(numbers: &[i64], scale: u64) -> Self {
        let delta = |pair: &[i64]| {
            let distance = pair[1].abs_diff(pair[0]);
            let distance = if scale > 1 { distance / scale } else { distance } as i64;
            varint::zigzag(if pair[1] < pair[0] { distance.wrapping_neg() } else { distance })
        };
        let deltas: Vec<u64> = [0].into_iter().chain(numbers.windows(2).map(delta)).collect();
        Self::new(DELTAS, numbers[0], scale, &deltas)
    }

    fn new(encoding: u64, base: i64, scale: u64, stored: &[u64]) -> Self {
        let bits = u64::BITS - stored.iter().fold(0, |all, number| all | number).leading_zeros();
        let plane = |shift| stored.iter().map(|number| (number >> shift) as u8).collect();
        Self { encoding, count: stored.len(), base, scale, planes: (0..bits).step_by(8).map(plane).collect() }
    }

    /// Estimates the size after compression from each plane's entropy, plus its Huffman table.
    fn estimated_bits(&self) -> f32 {
        const TABLE_BITS_PER_SYMBOL: f32 = 3.0;
        let mut bits = 0.0;
        for plane in &self.planes {
            let mut counts = [0u32; 256];
            plane.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
            for count in counts.into_iter().filter(|&count| count > 0).map(|count| count as f32) {
                bits += count * (self.count as f32 / count).log2() + TABLE_BITS_PER_SYMBOL;
            }
        }
        bits
    }

    fn write(&self, body: &mut BodyWriter) {
        body.put_varint(self.encoding);
        body.put_count(self.count);
        body.put_varint(varint::zigzag(self.base));
        body.put_varint(self.scale);
        body.put_varint(self.planes.len() as u64);
        self.planes.iter().for_each(|plane| body.put_stream([&plane[..]]));
    }
}

fn common_divisor(numbers: &[u64]) -> u64 {
    let mut divisor = 0;
    for &number in numbers {
        let mut rest = number;
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        if divisor == 1 {
            break;
        }
    }
    divisor
}

pub fn read(body: &mut BodyReader<'_>) -> Result<Vec<i64>, UnpackError> {
    match body.varint()? {
        DICTIONARY => {
            let distinct = read_planes(body.varint()?, body)?;
            dictionary::resolve(&read_planes(body.varint()?, body)?, &distinct)
        }
        encoding => read_planes(encoding, body),
    }
}

/// Reads a column that must have `count` numbers.
pub fn read_exactly(count: usize, body: &mut BodyReader<'_>) -> Result<Vec<i64>, UnpackError> {
    Some(read(body)?).filter(|numbers| numbers.len() == count).ok_or(UnpackError::Damaged("its columns disagree"))
}

/// Adds up a column of lengths, and checks that none is negative.
pub fn total(lengths: &[i64]) -> Result<usize, UnpackError> {
    let total = lengths.iter().try_fold(0usize, |total, &length| total.checked_add(length.try_into().ok()?));
    total.ok_or(UnpackError::Damaged("a length is impossible"))
}

fn read_planes(encoding: u64, body: &mut BodyReader<'_>) -> Result<Vec<i64>, UnpackError> {
    let count = body.count()?;
    let (base, scale, plane_count) = (varint::unzigzag(body.varint()?), body.varint()? as i64, body.varint()?);
    if plane_count > 8 {
        return Err(MALFORMED);
    }
    let mut numbers = vec![0i64; count];
    for plane in 0..plane_count {
        for (number, &byte) in numbers.iter_mut().zip(body.bytes(count)?) {
            *number |= i64::from(byte) << (8 * plane);
        }
    }
    match encoding {
        OFFSETS => numbers.iter_mut().for_each(|number| *number = base.wrapping_add(number.wrapping_mul(scale))),
        DELTAS => {
            let mut previous = base;
            for number in &mut numbers {
                previous = previous.wrapping_add(varint::unzigzag(*number as u64).wrapping_mul(scale));
                *number = previous;
            }
        }
        _ => return Err(MALFORMED),
    }
    Ok(numbers)
}

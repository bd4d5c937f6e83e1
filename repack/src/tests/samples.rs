//! Made-up records. The orders depend only on their numbers, so that the fixture can rely on them.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::blocks::{Header, Record, nullable, signed, varint};
use crate::{AvroLayout, AvroType};

pub struct Order {
    pub id: i64,
    pub customer: u64,
    pub city: &'static str,
    pub cents: i64,
    pub coupon: Option<String>,
    pub quantities: Vec<i64>,
}

impl Order {
    pub fn new(number: u64) -> Self {
        let mixed = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 16;
        Self {
            id: 9_000_000_000 + number as i64,
            customer: (mixed % 13 + 1).wrapping_mul(0x0123_4567_89ab_cdef) >> 4,
            city: ["Lisbon", "Oslo", "Quito", "Perth", "Zürich"][(mixed >> 8) as usize % 5],
            cents: (mixed >> 12) as i64 % 200 * 50 - 500,
            coupon: (mixed >> 24).is_multiple_of(9).then(|| format!("SAVE{}", mixed % 97)),
            quantities: (0..(mixed >> 32) % 3).map(|line| ((mixed >> (36 + 3 * line)) % 8) as i64).collect(),
        }
    }

    pub fn json(&self) -> Vec<u8> {
        let Self { id, customer, city, cents, coupon, quantities } = self;
        let coupon = coupon.as_ref().map_or("null".to_owned(), |coupon| format!("{coupon:?}"));
        let buyer = format!(r#"{{"customer":{customer},"city":"{city}"}}"#);
        format!(r#"{{"id":{id},"buyer":{buyer},"cents":{cents},"coupon":{coupon},"quantities":{quantities:?}}}"#).into()
    }

    pub fn protobuf(&self) -> Vec<u8> {
        let number = |field: u64, value: i64| [varint(field << 3), varint(value as u64)].concat();
        let bytes = |field: u64, value: &[u8]| [&varint(field << 3 | 2), &varint(value.len() as u64), value].concat();
        let buyer = [&[0x09][..], &self.customer.to_le_bytes(), &bytes(2, self.city.as_bytes())].concat();
        let mut parts = vec![vec![0, 0, 0, 0, 9, 0], number(1, self.id), bytes(2, &buyer), number(3, self.cents)];
        parts.extend(self.coupon.iter().map(|coupon| bytes(4, coupon.as_bytes())));
        parts.extend(self.quantities.iter().map(|&quantity| number(5, quantity)));
        parts.concat()
    }

    /// The order in the layout that has the id 1.
    pub fn avro(&self) -> Vec<u8> {
        let mut parts = vec![vec![0, 0, 0, 0, 1], signed(self.id), self.customer.to_le_bytes().into()];
        parts.extend([nullable(Some(self.city.as_bytes())), signed(self.cents), signed(self.coupon.is_some().into())]);
        parts.extend(self.coupon.iter().map(|coupon| nullable(Some(coupon.as_bytes()))));
        if !self.quantities.is_empty() {
            parts.push(signed(self.quantities.len() as i64));
        }
        parts.extend(self.quantities.iter().map(|&quantity| signed(quantity)));
        parts.push(signed(0));
        parts.concat()
    }
}

/// The id 1 is an order. The ids 2 to 5 are a map of itself, a record of itself, an array of nulls, and a wrong layout.
pub fn avro_layout(schema_id: i32) -> Option<AvroLayout> {
    use AvroType::{Array, Bytes, Fixed, Map, Null, Record, Union, Varint};
    let types = match schema_id {
        1 => vec![Record(vec![1, 2, 3, 1, 4, 6]), Varint, Fixed(8), Bytes, Union(vec![5, 3]), Null, Array(1)],
        2 => vec![Map(1), Union(vec![2, 0, 3]), Null, Varint],
        3 => vec![Record(vec![0, 0])],
        4 => vec![Array(1), Null],
        5 => vec![Union(vec![9, 1]), Fixed(usize::MAX)],
        _ => return None,
    };
    Some(AvroLayout { types, root: 0 })
}

/// Spellings that a parser would accept and then print differently, or would refuse.
const ODD_SCALARS: &str = r#"0 -0 00 007 -007 +7 - 1.0 1.50 1e3 1E+3 -1e-07 .5 5. 0x1f 12abc NaN -Infinity true false null
    nul nullx 9223372036854775807 9223372036854775808 -9223372036854775808 -9223372036854775809 99999999 100000000
    10000000000000000 123456789012345678901234567890 "" "a" "\"" "\\" "\\\"" "\u00e9" "é" "\ud83d" "\/" "a:b" "{" "12""#;

fn json(rng: &mut StdRng, depth: usize) -> String {
    let space = |rng: &mut StdRng| *["", "", "", "", " ", "\n  ", "\t", "\r\n"].choose(rng).unwrap();
    let text = match rng.random_range(if depth == 0 {
        0..2
    } else if depth < 4 {
        0..6
    } else {
        2..6
    }) {
        0 => {
            let member = |rng: &mut StdRng| {
                let key = match rng.random_range(0..8) {
                    0 => format!("user-{}", rng.random::<u32>()),
                    _ => (*["a", "b", "id", "", r#"q\""#].choose(rng).unwrap()).to_owned(),
                };
                format!("{}\"{key}\"{}:{}", space(rng), space(rng), json(rng, depth + 1))
            };
            format!("{{{}}}", Vec::from_iter((0..rng.random_range(0..5)).map(|_| member(rng))).join(","))
        }
        1 => format!("[{}]", Vec::from_iter((0..rng.random_range(0..6)).map(|_| json(rng, depth + 1))).join(",")),
        2 => number(rng).to_string(),
        3 => format!("\"{}\"", "word ".repeat(rng.random_range(0..15))),
        _ => (*Vec::from_iter(ODD_SCALARS.split_whitespace()).choose(rng).unwrap()).to_owned(),
    };
    format!("{}{text}{}", space(rng), space(rng))
}

/// A number of any magnitude, and often an extreme one.
pub fn number(rng: &mut StdRng) -> i64 {
    match rng.random_range(0..8) {
        0 => *[i64::MIN, i64::MAX, -1, 0].choose(rng).unwrap(),
        _ => rng.random::<i64>() >> rng.random_range(0..64),
    }
}

/// Changes, inserts or removes a byte, or cuts off the end.
pub fn damage(bytes: &mut Vec<u8>, rng: &mut StdRng) {
    if bytes.is_empty() {
        return;
    }
    let at = rng.random_range(0..bytes.len());
    let byte = if rng.random() { rng.random() } else { *b"\0\x01\x02\x80\xff\"\\:{".choose(rng).unwrap() };
    match rng.random_range(0..6) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, byte),
        2 => _ = bytes.remove(at),
        _ => bytes[at] = byte,
    }
}

/// A value in one of the formats, or nearly so.
fn value(rng: &mut StdRng) -> Option<Vec<u8>> {
    let order = Order::new(rng.random_range(0..1000));
    let mut value = match rng.random_range(0..12) {
        0 => return None,
        1 => Vec::new(),
        2 => (0..rng.random_range(0..80)).map(|_| rng.random()).collect(),
        3 => number(rng).to_string().into(),
        4 => order.protobuf(),
        5 => order.protobuf().split_off(6),
        6 => order.avro(),
        7 => [0, 0, 0, 0].into_iter().chain((0..rng.random_range(1..12)).map(|_| rng.random_range(0..6))).collect(),
        8 => [&[0, 0, 0, 1, 44], json(rng, 0).as_bytes()].concat(),
        _ => json(rng, 0).into(),
    };
    if rng.random_ratio(1, 4) {
        damage(&mut value, rng);
    }
    Some(value)
}

/// A batch with any header: transactional, a marker, thinned by key compaction, or with fields that make no sense.
pub fn batch(rng: &mut StdRng) -> Vec<u8> {
    let (is_wild, is_marker, has_gaps) = (rng.random_ratio(1, 6), rng.random_ratio(1, 6), rng.random_ratio(1, 3));
    let field = |rng: &mut StdRng, usual: i64| if is_wild { number(rng) } else { usual + rng.random_range(0..3) };
    let (count, mut offset_delta) = (if is_marker { 1 } else { rng.random_range(0..12) }, -1);
    let mut records = Vec::new();
    for _ in 0..count {
        offset_delta += if has_gaps { rng.random_range(1..400) } else { 1 };
        let mut record = Record { offset_delta, timestamp_delta: field(rng, -1), ..Record::default() };
        if is_wild {
            (record.attributes, record.offset_delta) = (rng.random(), number(rng));
        }
        if is_marker {
            (record.key, record.value) = (Some(vec![0, 0, 0, rng.random_range(0..2)]), Some(vec![0; 6]));
        } else {
            (record.key, record.value) = (value(rng), value(rng));
            let header = |rng: &mut StdRng| (b"trace"[..rng.random_range(0..6)].to_vec(), value(rng));
            record.headers = (0..rng.random_range(0..3)).map(|_| header(rng)).collect();
        }
        records.extend(record.encode());
    }
    let header = Header {
        codec: rng.random_range(0..5),
        produced_bytes: field(rng, records.len() as i64 / 2) as u32,
        base_offset: field(rng, 1 << 40),
        leader_epoch: field(rng, 0) as i32,
        attributes: if is_marker { 0x30 } else { rng.random::<u16>() & if is_wild { !0x07 } else { 0x58 } },
        last_offset_delta: field(rng, offset_delta) as i32,
        base_timestamp: field(rng, 1_700_000_000_000),
        max_timestamp: field(rng, 1_700_000_000_000),
        producer_id: field(rng, -1),
        producer_epoch: field(rng, -1) as i16,
        base_sequence: field(rng, i64::from(i32::MAX) - 1) as i32,
        record_count: count,
    };
    header.encode(&records)
}

//! Pins the format: every later version must unpack the blocks in `fixtures/`.

use std::path::Path;

use super::blocks::{self, Header, Record};
use super::round_trip;
use super::samples::Order;
use crate::{COLUMNS, VERSION, WHOLE, unpack};

/// Between them, the blocks use every method, encoding, kind of column and prediction. They must never change.
fn plain_blocks() -> [(&'static str, u8, Vec<u8>); 2] {
    let record = |number: u64| {
        let order = Order::new(number);
        let value = [Order::json, Order::protobuf, Order::avro][number as usize / 100](&order);
        Record {
            key: (!number.is_multiple_of(10)).then(|| order.city.into()),
            value: (!number.is_multiple_of(50)).then_some(value),
            headers: vec![(b"coupon".into(), order.coupon.map(String::into_bytes))],
            ..Record::default()
        }
    };
    let mut columns = blocks::of_records((0..300).map(record));
    let thinned = Header {
        codec: 4,
        produced_bytes: 70,
        base_offset: 1000,
        leader_epoch: 3,
        attributes: 0x10,
        last_offset_delta: 12,
        base_timestamp: 1_700_000_400_000,
        max_timestamp: 1_700_000_400_900,
        producer_id: 8,
        producer_epoch: 2,
        base_sequence: 40,
        record_count: 1,
    };
    let survivor = Record { attributes: 1, timestamp_delta: -5, offset_delta: 9, ..record(1) };
    columns.extend(thinned.encode(&survivor.encode()));
    let marker = Header { codec: 0, base_offset: 1013, attributes: 0x30, base_sequence: -1, ..thinned.clone() };
    let commit = Record { key: Some(vec![0, 0, 0, 1]), value: Some(vec![0; 6]), ..Record::default() };
    columns.extend(Header { last_offset_delta: 0, ..marker }.encode(&commit.encode()));
    columns.extend(Header { base_offset: 1014, base_sequence: 53, record_count: 0, ..thinned.clone() }.encode(&[]));
    [("columns", COLUMNS, columns), ("whole", WHOLE, thinned.encode(b"not a record"))]
}

#[test]
fn the_fixture_unpacks_to_its_records() {
    for (name, method, plain) in plain_blocks() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/version-1-{name}.bin"));
        // A fixture that exists stands for blocks in users' buckets, so it is never written again.
        if std::env::var_os("SILTLOG_NEW_FIXTURE").is_some() && VERSION == 1 && !path.exists() {
            std::fs::write(&path, round_trip(&plain)).unwrap();
        }
        let packed = std::fs::read(&path).unwrap();
        assert_eq!(packed[..2], [1, method]);
        assert!(unpack(&packed, plain.len()).unwrap() == plain, "{name}");
    }
}

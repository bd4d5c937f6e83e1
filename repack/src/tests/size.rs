use super::pack_without_layouts;
use super::samples::Order;
use super::{blocks, round_trip};

fn orders(spell: fn(&Order) -> Vec<u8>) -> Vec<u8> {
    blocks::of_values((0..5000).map(|number| spell(&Order::new(number))))
}

/// An order has about 20 bits of information, and its batch's header has none.
#[test]
fn an_order_takes_a_few_bytes_in_any_format() {
    for spell in [Order::json, Order::protobuf, Order::avro] {
        let size_bytes = round_trip(&orders(spell)).len();
        assert!(size_bytes < 5000 * 4, "{size_bytes}");
    }
}

#[test]
fn avro_is_smaller_with_its_layout() {
    let plain = orders(Order::avro);
    assert!(round_trip(&plain).len() < pack_without_layouts(&plain).unwrap().len() * 2 / 3);
}

#[test]
fn topics_that_share_a_block_take_no_more_than_they_would_apart() {
    let topics = [Order::json, Order::protobuf, Order::avro].map(orders);
    let apart: usize = topics.iter().map(|plain| round_trip(plain).len()).sum();
    assert!(round_trip(&topics.concat()).len() < apart * 11 / 10);
}

#[test]
fn a_key_that_repeats_a_field_takes_next_to_no_room() {
    let record = |order: Order| blocks::Record {
        key: Some(order.city.into()),
        value: Some(order.json()),
        ..blocks::Record::default()
    };
    let keyed = round_trip(&blocks::of_records((0..5000).map(Order::new).map(record)));
    assert!(keyed.len() < round_trip(&orders(Order::json)).len() + 200);
}

//! A year of real flights goes in through the Java client, and comes back through every client.

use siltlog_rig::{
    Client, Siltlog, Store, Tool, assert_each_stored_once, assert_keys_kept_order, flights, heavy_test_lock,
    skipped_without,
};

use crate::BINARY;

#[test]
fn flights_on_a_directory_survive_a_kill_in_mid_stream() {
    if skipped_without(&[Tool::Flights, Tool::Java]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    flights_survive_a_kill_in_mid_stream(&Store::directory());
}

#[test]
fn flights_on_minio_survive_a_kill_in_mid_stream() {
    if skipped_without(&[Tool::Flights, Tool::Java, Tool::Minio]) {
        return;
    }
    let _heavy_guard = heavy_test_lock();
    flights_survive_a_kill_in_mid_stream(&Store::minio());
}

fn flights_survive_a_kill_in_mid_stream(store: &Store) {
    let flights = flights();
    assert_eq!(flights.len(), 336_776);
    assert_eq!(flights.iter().filter(|flight| flight.key.is_none()).count(), 2_512);
    assert!(flights.iter().any(|flight| flight.headers == "airport=EWR,delay=NULL,airport=RDU,note="));

    let siltlog = Siltlog::new(BINARY, store);
    siltlog.create_topic("flights", 24);
    let mut node = siltlog.serve(&[]);
    let mut producer = Client::Java.producer(node.address(), "flights", &[]);

    // Some records are held back, so that the kill is in mid-stream however fast the rest go.
    let (early, late) = flights.split_at(300_000);
    producer.send(early);
    producer.wait_for_acknowledged(100_000);
    node.kill();
    node.wipe_cache();
    node.restart();
    producer.send(late);
    let acknowledged = producer.finish();
    assert_keys_kept_order(&acknowledged);

    // The consumers get a node with an empty cache, so every record comes from the store.
    node.kill();
    node.wipe_cache();
    node.restart();
    for client in Client::ALL {
        if !skipped_without(&[client.tool()]) {
            println!("reading with {client:?}");
            assert_each_stored_once(&acknowledged, &client.consume(node.address(), "flights"));
        }
    }
}

//! Tests the console's main pages in a real browser. The scenarios are in `tests/clients/python/console.py`.

use std::env;

use siltlog_rig::{Process, Siltlog, Store, Tool, chromium, flights_json, heavy_test_lock, python, skipped_without};

use crate::BINARY;

fn run_scenario(name: &str, prepare: impl FnOnce(&Siltlog)) {
    run_scenario_with(&[], name, prepare);
}

/// Fills a store with `prepare`, starts a node with `flags`, and runs the named browser scenario against it.
fn run_scenario_with(flags: &[&str], name: &str, prepare: impl FnOnce(&Siltlog)) {
    if skipped_without(&[Tool::Python, Tool::Chromium, Tool::Flights]) {
        return;
    }
    let _turn = heavy_test_lock();
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    prepare(&siltlog);
    // The node has no compactor, so retention removes nothing during the scenario.
    let node = siltlog.serve(&[&["--roles", "writer,reader"], flags].concat());
    let mut command = python("console.py");
    command.arg(chromium()).args([node.http_address(), node.address(), name]).args(env::var_os("SILTLOG_SCREENSHOTS"));
    Process::run(&mut command, []).success();
}

#[test]
fn every_page_shows_the_flights_wide_and_narrow() {
    run_scenario("flights", |siltlog| {
        let run = |line: &str| siltlog.run(&Vec::from_iter(line.split(' '))).success();
        siltlog.create_topic("flights", 12);
        let flights = flights_json();
        let fields = ["--key-field", "tailnum", "--timestamp-field", "time_hour"];
        siltlog.run(&[&["produce", "flights", flights.to_str().unwrap()][..], &fields].concat()).success();
        run("group reset delays --topic flights --to 19000 --yes");
        for (partition, offset) in [(1, 24_000), (4, 6000), (7, 22_500), (8, 12_000)] {
            run(&format!("group reset delays --topic flights -p {partition} --to {offset} --yes"));
        }
        run("group reset archive --topic flights --to 300 --yes");
        run("topic trim flights --before 2000 --yes");
    });
}

#[test]
fn an_empty_store_is_filled_and_changed_from_the_pages() {
    run_scenario("forms", |_| {});
}

#[test]
fn a_user_mistake_or_a_lost_response_does_no_harm_without_a_warning() {
    run_scenario("mistakes_and_failures", |_| {});
}

#[test]
fn markup_in_keys_values_headers_and_names_stays_text() {
    run_scenario("markup", |_| {});
}

#[test]
fn a_user_with_few_permissions_is_told_what_is_hidden() {
    run_scenario_with(&["--auth"], "limited", |siltlog| {
        ["open", "secret"].into_iter().for_each(|topic| siltlog.create_topic(topic, 1));
        siltlog.run(&["group", "reset", "g", "--topic", "open", "--to", "start", "--yes"]).success();
        siltlog.run_with_input(&["user", "add", "<b>ann"], "<b>ann").success();
        siltlog.run(&["acl", "add", "<b>ann", "--topic", "open", "--allow", "describe"]).success();
    });
}

#[test]
fn a_page_from_another_origin_reads_and_changes_nothing() {
    run_scenario("cross_origin", |_| {});
}

//! Tests the console's Records tab in a real browser. The scenarios are in `tests/clients/python/console_records.py`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::{env, thread};

use siltlog_rig::{
    Http, LoadBalancer, Process, Siltlog, Store, Tool, chromium, heavy_test_lock, python, skipped_without,
    unused_address, wait_until,
};

use super::{RECORDS, numbered};
use crate::BINARY;

/// Runs the named browser scenario. It pauses at each step that it asks for, until `do_step` has returned.
fn run_scenario(name: &str, http_address: &str, mut do_step: impl FnMut(&str)) {
    let mut command = python("console_records.py");
    command.envs(env::var_os("SILTLOG_SCREENSHOTS").map(|directory| ("SCREENSHOTS", directory)));
    let mut browser = Process::spawn(command.arg(chromium()).args([name, http_address]));
    for line in 0.. {
        match &*browser.wait_for_line(line) {
            "done" => break,
            step => do_step(step),
        }
        browser.write_stdin("\n");
    }
    browser.finish().success();
}

/// Runs a scenario against one node. Each step that it asks for is a `siltlog` command line.
fn run_scenario_on_one_node(name: &str) {
    if skipped_without(&[Tool::Python, Tool::Chromium]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let node = siltlog.serve(&["--roles", "writer,reader"]);
    run_scenario(name, node.http_address(), |line| drop(siltlog.run(&Vec::from_iter(line.split(' '))).success()));
}

#[test]
fn live_shows_the_newest_records_keeps_them_and_resumes_exactly() {
    run_scenario_on_one_node("live");
}

#[test]
fn what_the_page_shows_can_be_searched_for_and_removed_records_are_reported() {
    run_scenario_on_one_node("search");
}

#[test]
fn the_produce_form_explains_errors_in_its_own_terms_and_creates_no_topic() {
    run_scenario_on_one_node("produce");
}

#[test]
fn live_misses_and_repeats_nothing_through_a_rolling_restart_behind_haproxy() {
    if skipped_without(&[Tool::Python, Tool::Chromium, Tool::Haproxy]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 3);
    // The nodes are started by hand, because the rig restarts a node on another HTTP port, where the proxy would not
    // find it.
    let [kafka, http] = [(); 2].map(|()| [(); 3].map(|()| unused_address()));
    let start = |index: usize| {
        let flags =
            ["serve", "--roles", "writer,reader", "--kafka-listen", &kafka[index], "--http-listen", &http[index]];
        let mut node = Process::spawn(&mut siltlog.command(&flags));
        node.wait_for_line(1);
        node
    };
    let (mut nodes, mut proxy) = ([0, 1, 2].map(start), LoadBalancer::start(&http));

    let (mut index, requests, address) = (0, AtomicU64::new(0), proxy.address().to_owned());
    run_scenario("restart", &address, |step| match step {
        "stop the node" => while_producing(&http, &requests, || {
            // A killed node breaks off its event streams, and a terminated node ends them cleanly. Both cases are
            // tested.
            if index == 1 { nodes[index].kill() } else { assert!(nodes[index].terminate().success()) }
        }),
        "go on to the next node" => while_producing(&http, &requests, || {
            proxy.switch_to((index + 1) % 3);
            nodes[index] = start(index);
            index += 1;
        }),
        _ => panic!("no step is called {step:?}"),
    });

    // The proxy's log must show that each node served the tail, and that the proxy then answered 502 or 503 for that
    // node.
    let responses = proxy.responses("/v1/topics/t/tail");
    let mut rest = responses.iter();
    for node in 0..3 {
        assert!(rest.any(|response| *response == (node, 200)), "{responses:?}");
        assert!(rest.any(|response| [(node, 502), (node, 503)].contains(response)), "{responses:?}");
    }
    assert_eq!(rest.next_back(), Some(&(0, 200)), "{responses:?}");
}

/// Produces numbered records to whichever node accepts them, from before `change` until after it.
fn while_producing(http_addresses: &[String], requests: &AtomicU64, change: impl FnOnce()) {
    /// Stops the producer thread even if `change` panics.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }

    let mut nodes = http_addresses.iter().map(|address| Http::new(address)).cycle();
    let mut store_six = || {
        let request = requests.fetch_add(1, SeqCst);
        wait_until("a node stores the records", || {
            let node = nodes.next().unwrap().with_header("idempotency-key", &request.to_string());
            let response = node.try_send("POST", RECORDS, numbered(6 * request..6 * request + 6, 3));
            response.is_ok_and(|response| response.status == 200)
        });
    };
    let is_stopped = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&is_stopped);
        scope.spawn(|| {
            while !is_stopped.load(SeqCst) {
                store_six();
            }
            store_six();
        });
        change();
    });
}

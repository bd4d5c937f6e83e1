//! The console's records tab in a real browser. The walks themselves are in `tests/clients/python/console_records.py`.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::{env, thread};

use siltlog_rig::{
    Http, LoadBalancer, Process, Siltlog, Store, Tool, chromium, heavy_turn, python, skipped_without, unused_address,
    wait_until,
};

use super::{RECORDS, numbered};
use crate::BINARY;

/// The walk stands still at each step that it asks for, until `take` has returned.
fn walk(name: &str, http_address: &str, mut take: impl FnMut(&str)) {
    let mut command = python("console_records.py");
    command.envs(env::var_os("SILTLOG_SCREENSHOTS").map(|directory| ("SCREENSHOTS", directory)));
    let mut browser = Process::spawn(command.arg(chromium()).args([name, http_address]));
    for line in 0.. {
        match &*browser.wait_for_line(line) {
            "done" => break,
            step => take(step),
        }
        browser.feed("\n");
    }
    browser.finish().success();
}

/// Each step of such a walk is a command line.
fn walk_at_one_node(name: &str) {
    if skipped_without(&[Tool::Python, Tool::Chromium]) {
        return;
    }
    let (_turn, store) = (heavy_turn(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let node = siltlog.serve(&["--roles", "writer,reader"]);
    walk(name, node.http_address(), |line| drop(siltlog.run(&Vec::from_iter(line.split(' '))).success()));
}

#[test]
fn live_shows_the_newest_records_keeps_them_and_resumes_exactly() {
    walk_at_one_node("live");
}

#[test]
fn what_the_page_shows_can_be_searched_for_and_what_has_gone_is_said_to() {
    walk_at_one_node("search");
}

#[test]
fn produce_explains_in_the_words_of_its_form_and_makes_no_topic() {
    walk_at_one_node("produce");
}

#[test]
fn live_misses_and_repeats_nothing_through_a_rolling_restart_behind_haproxy() {
    if skipped_without(&[Tool::Python, Tool::Chromium, Tool::Haproxy]) {
        return;
    }
    let (_turn, store) = (heavy_turn(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 3);
    // The rig's nodes come back at another HTTP port, where the proxy would not find them.
    let [kafka, http] = [(); 2].map(|()| [(); 3].map(|()| unused_address()));
    let start = |at: usize| {
        let flags = ["serve", "--roles", "writer,reader", "--kafka-listen", &kafka[at], "--http-listen", &http[at]];
        let mut node = Process::spawn(&mut siltlog.command(&flags));
        node.wait_for_line(1);
        node
    };
    let (mut nodes, mut proxy) = ([0, 1, 2].map(start), LoadBalancer::start(&http));

    let (mut at, requests, address) = (0, AtomicU64::new(0), proxy.address().to_owned());
    walk("restart", &address, |step| match step {
        "stop the node" => while_producing(&http, &requests, || {
            // A node that is killed breaks its streams off, and one that is asked to stop ends them.
            if at == 1 { nodes[at].kill() } else { assert!(nodes[at].terminate().success()) }
        }),
        "go on to the next node" => while_producing(&http, &requests, || {
            proxy.switch_to((at + 1) % 3);
            nodes[at] = start(at);
            at += 1;
        }),
        _ => panic!("no step is called {step:?}"),
    });

    // Each node served the tail, and the proxy then refused it in that node's place.
    let answers = proxy.answers("/v1/topics/t/tail");
    let mut rest = answers.iter();
    for node in 0..3 {
        assert!(rest.any(|answer| *answer == (node, 200)), "{answers:?}");
        assert!(rest.any(|answer| [(node, 502), (node, 503)].contains(answer)), "{answers:?}");
    }
    assert_eq!(rest.next_back(), Some(&(0, 200)), "{answers:?}");
}

/// Stores numbered records at whichever node takes them, from before `change` until after it.
fn while_producing(http_addresses: &[String], requests: &AtomicU64, change: impl FnOnce()) {
    /// Ends the producer even if the change panics.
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
            let node = nodes.next().unwrap().with("idempotency-key", &request.to_string());
            let answer = node.try_send("POST", RECORDS, numbered(6 * request..6 * request + 6, 3));
            answer.is_ok_and(|answer| answer.status == 200)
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

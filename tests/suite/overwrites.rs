//! Tests of a writer whose store ignores put-if-absent for a while, as MinIO on several drives can.

use siltlog_rig::{Faults, Node, Proxy, Request, RequestKind, Siltlog, Store, Tool, skipped_without, wait_until};

use crate::BINARY;
use crate::store_copies::copy_objects;
use crate::wire::{self, Wire, batch};

const NO_COMPACTOR: [&str; 2] = ["--roles", "writer,reader"];

fn is_poll(request: &Request) -> bool {
    request.kind == RequestKind::Get && request.status == Some(404)
}

fn wait_for_polls(node: &mut Node, proxy: &Proxy, count: usize) {
    proxy.clear();
    let polls = || proxy.requests().into_iter().filter(is_poll).count();
    wait_until("the node has been idle for a while", || !node.is_running() || polls() >= count);
}

#[test]
fn a_writer_that_has_been_idle_does_not_overwrite_a_commit_that_it_has_not_seen() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let (siltlog, faulty_proxy) = (Siltlog::new(BINARY, &store), store.another_proxy());
    siltlog.create_topic("t", 1);
    let mut node = siltlog.through_proxy(&faulty_proxy).serve(&NO_COMPACTOR);
    let mut wire = Wire::connect(node.address());
    wait_for_polls(&mut node, &faulty_proxy, 3);

    // The node misses the command's commit, since it cannot read the store meanwhile.
    faulty_proxy.inject(Faults { deny: true, ..Faults::default() });
    siltlog.run_with_input(&["produce", "t"], "first\n").success();
    faulty_proxy.inject(Faults { ignore_if_none_match: true, ..Faults::default() });

    assert_eq!(wire.produce("t", batch("second")).base_offset, 1);
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "first\nsecond\n");
}

#[test]
fn a_busy_writer_checks_its_commits_with_a_listing_and_does_not_read_them_back() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let mut node = siltlog.serve(&[NO_COMPACTOR[0], NO_COMPACTOR[1], "--flush-interval", "1ms"]);
    let (mut wire, proxy) = (Wire::connect(node.address()), store.proxy());
    proxy.clear();

    (0..100).for_each(|offset| assert_eq!(wire.produce("t", batch("v")).base_offset, offset));

    let count = |is_wanted: fn(&Request) -> bool| proxy.requests().into_iter().filter(is_wanted).count();
    wait_until("the node has listed its commits", || {
        count(|request| request.kind == RequestKind::List && request.query.contains("commits")) > 0
    });
    let polls = count(is_poll);
    wait_until("the node is idle again", || count(is_poll) > polls + 1);
    assert!(count(|request| request.kind == RequestKind::Get && !is_poll(request)) < 50 && node.is_running());
}

#[test]
fn a_writer_whose_last_commit_is_overwritten_stops_and_says_so() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let (store, rival) = (Store::proxied(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let mut node = siltlog.serve(&NO_COMPACTOR);
    copy_objects(&store, &rival);
    Siltlog::new(BINARY, &rival).run_with_input(&["produce", "t"], "the rival's\n").success();
    let (key, mut wire) = (rival.list("manifest/commits").pop().unwrap(), Wire::connect(node.address()));

    assert_eq!(wire.produce("t", batch("acknowledged")).error_code, 0);
    store.write(&key, rival.read(&key));

    wait_for_polls(&mut node, store.proxy(), 5);
    if node.is_running() {
        // On a busy machine the node may have checked before the commit was overwritten. It checks again before its
        // next commit.
        wire.send(&wire::produce("t", &[(0, batch("next"))]), wire::PRODUCE);
        assert!(
            wire.try_receive::<kafka_protocol::messages::ProduceResponse>(wire::PRODUCE)
                .is_none_or(|response| { response.responses[0].partition_responses[0].error_code != 0 }),
            "the node acknowledged a record on top of an overwritten commit"
        );
    }
    wait_until("the node stops and names the commit", || {
        !node.is_running() && node.log().contains(&format!("{key} has been overwritten"))
    });
}

//! Tests `verify --copy-of`, which checks a copy of a store that another tool has made.

use siltlog_rig::{Siltlog, Store};

use super::parse;
use crate::BINARY;
use crate::wire::{Wire, batch};

#[test]
fn verify_tells_a_copy_that_has_diverged_from_one_that_is_only_behind() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = r#"echo a | siltlog produce t; cp -R "$SILTLOG_STORE" behind; cp -R behind parted
        echo b | siltlog produce t --store parted; siltlog init --store other"#;
    siltlog.run_script(script).success();
    let verify = |copy| siltlog.run(&["verify", "--store", copy, "--copy-of", store.url()]);
    verify("other").assert_fails(1, "another log");
    verify(store.url()).assert_fails(2, "the store itself");
    let is_up_to_date = || {
        let report = siltlog.run(&["verify", "--json", "--store", "behind", "--copy-of", store.url()]).success();
        parse(report)["copy"]["is_up_to_date"].take()
    };
    assert_eq!(is_up_to_date(), true);
    // The first round is decided from the recent commit ids in the state. After 300 more commits, `verify` must read
    // the bucket.
    let node = siltlog.serve(&["--roles", "writer"]);
    let mut wire = Wire::connect(node.address());
    for commits in [0, 300] {
        (0..commits).for_each(|_| assert_eq!(wire.produce("t", batch("c")).error_code, 0));
        assert_eq!(is_up_to_date(), false);
        verify("parted").assert_fails(1, "commits of its own");
    }
    siltlog.run(&["compact", "--gc-grace", "0s"]).success();
    verify("behind").assert_fails(1, "have been collected");
}

#[test]
fn verify_advises_copying_again_when_a_copy_is_damaged() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script =
        r#"echo a | siltlog produce t; siltlog compact --gc-grace 0s; cp -R "$SILTLOG_STORE" copy; rm copy/segments/*"#;
    siltlog.run_script(script).success();
    siltlog.run(&["verify", "--store", "copy", "--copy-of", store.url()]).assert_fails(1, "copy again");
}

//! Tests the console's bill, lag and warnings in a real browser. The scenarios are in
//! `tests/clients/python/console_figures.py`.

use std::env;

use siltlog_rig::{Node, Process, Siltlog, Store, Tool, chromium, heavy_test_lock, python, skipped_without};

use crate::BINARY;

const TOOLS: &[Tool] = &[Tool::Python, Tool::Chromium];

/// A running browser scenario, which prints a line whenever it needs the test to do something.
struct Scenario {
    browser: Process,
    steps: usize,
}

/// Two writers, a reader and a compactor.
struct Cluster {
    nodes: [Node; 3],
    compactor: Process,
}

impl Scenario {
    fn start(name: &str, kafka_address: &str, http_addresses: &[&str]) -> Self {
        let mut command = python("console_figures.py");
        command.arg(chromium()).args([name, kafka_address]).args(http_addresses);
        command.envs(env::var_os("SILTLOG_SCREENSHOTS").map(|directory| ("SCREENSHOTS", directory)));
        Self { browser: Process::spawn(&mut command), steps: 0 }
    }

    /// Waits until the scenario asks for this step. The scenario then pauses until [`Self::resume`].
    fn wait_for(&mut self, step: &str) {
        assert_eq!(self.browser.wait_for_line(self.steps), step);
        self.steps += 1;
    }

    fn resume(&self) {
        self.browser.write_stdin("\n");
    }

    fn finish(self) {
        self.browser.finish().success();
    }
}

impl Cluster {
    fn start(siltlog: &Siltlog) -> Self {
        let serve = |role| siltlog.serve(&["--roles", role, "--group-initial-delay", "0s"]);
        Self { nodes: ["writer", "writer", "reader"].map(serve), compactor: siltlog.serve_compactor(&[]) }
    }

    fn start_scenario(&mut self, name: &str) -> Scenario {
        let line = self.compactor.wait_for_line(0);
        let addresses = Vec::from_iter(self.nodes.iter().map(Node::http_address).chain(line.rsplit(' ').next()));
        Scenario::start(name, self.nodes[0].address(), &addresses)
    }
}

#[test]
fn every_node_shows_all_nodes_and_the_same_bill_and_says_which_nodes_it_leaves_out() {
    if skipped_without(TOOLS) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let mut cluster = Cluster::start(&siltlog);
    let mut scenario = cluster.start_scenario("bill");
    scenario.wait_for("add a writer with another secret");
    let secret = store.scratch_file("secret", "a secret of some length");
    let _unreachable_writer = siltlog.serve(&["--roles", "writer", "--peer-secret-file", &secret]);
    scenario.resume();
    scenario.finish();
}

#[test]
fn a_quiet_partition_a_total_loss_a_stalled_member_and_an_offset_past_the_end_are_all_seen() {
    if skipped_without(TOOLS) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let mut cluster = Cluster::start(&siltlog);
    let mut scenario = cluster.start_scenario("groups");
    scenario.wait_for("trim the 80 records");
    siltlog.run(&["topic", "trim", "t", "--partition", "1", "--before", "80", "--yes"]).success();
    scenario.resume();
    scenario.finish();
}

#[test]
fn a_limited_user_gets_a_first_page_and_is_never_told_that_hidden_groups_are_healthy() {
    if skipped_without(TOOLS) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let script = "siltlog topic create open -c siltlog.storage.class=GLACIER_IR -c retention.ms=604800000
        seq 10 | siltlog produce open; siltlog group reset own --topic open --to start --yes
        seq 100 | siltlog produce secret; siltlog group reset blind --topic secret --to start --yes
        siltlog topic trim open --before 3 --yes; siltlog topic trim secret --before 100 --yes
        for user in ann bob; do echo $user | siltlog user add $user; done
        siltlog acl add ann --cluster --group blind --allow describe
        siltlog acl add bob --topic open --group own --allow describe
        siltlog acl add bob --topic open --allow describe-configs
        siltlog acl add bob --group own --allow read
        seq 50 | siltlog produce secret; siltlog acl add ann --group blind --allow delete";
    siltlog.run_script(script).success();
    let node = siltlog.serve(&["--roles", "writer,reader", "--auth"]);
    Scenario::start("limited", node.address(), &[node.http_address()]).finish();

    // The header has the login `ann:ann` in base64.
    let metrics = node.http().with_header("authorization", "Basic YW5uOmFubg==").get("/metrics").body;
    assert!(metrics.contains("\nsiltlog_groups_hidden 2\n") && !metrics.contains("lost_records{"), "{metrics}");
}

#[test]
fn a_topic_shows_its_ratio_and_how_much_of_it_is_repacked() {
    if skipped_without(TOOLS) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let siltlog = Siltlog::new(BINARY, &store);
    let script = "siltlog topic create empty
        seq 5000 | siltlog produce half; siltlog compact --gc-grace 0s; seq 5000 | siltlog produce half";
    siltlog.run_script(script).success();
    let node = siltlog.serve(&["--roles", "writer,reader"]);
    Scenario::start("ratio", node.address(), &[node.http_address()]).finish();
}

#[test]
fn a_hung_node_is_reported_on_first_load_during_navigation_and_in_a_dialog() {
    if skipped_without(TOOLS) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let mut node = Siltlog::new(BINARY, &store).serve(&[]);
    let mut scenario = Scenario::start("hang", node.address(), &[node.http_address()]);
    for _ in 0..2 {
        scenario.wait_for("pause");
        node.pause_during(|| {
            scenario.resume();
            scenario.wait_for("resume");
        });
        scenario.resume();
    }
    scenario.finish();
}

//! Tests the console's dialogs in a real browser. The scenarios are in `tests/clients/python/console_changes.py`.

use siltlog_rig::{Node, Process, Siltlog, Store, Tool, chromium, heavy_test_lock, python, skipped_without};

use crate::BINARY;

/// Runs the named browser scenario. `prepare` starts the nodes, and the browser opens the first of them.
fn run_scenario(name: &str, prepare: impl FnOnce(&Siltlog) -> Vec<Node>) {
    if skipped_without(&[Tool::Python, Tool::Chromium]) {
        return;
    }
    let (_turn, store) = (heavy_test_lock(), Store::directory());
    let nodes = prepare(&Siltlog::new(BINARY, &store));
    let mut command = python("console_changes.py");
    Process::run(command.arg(chromium()).arg(name).args(nodes.iter().map(Node::http_address)), []).success();
}

fn run(siltlog: &Siltlog, line: &str) {
    siltlog.run(&Vec::from_iter(line.split(' '))).success();
}

#[test]
fn each_dialog_shows_what_will_be_removed_and_acts_on_what_was_shown() {
    run_scenario("losses", |siltlog| {
        siltlog.run_with_input(&["produce", "trimmed"], "a\nb\n").success();
        run(siltlog, "topic trim trimmed --before 1 --yes");
        run(siltlog, "group reset late --topic trimmed --to end --yes");
        vec![siltlog.serve(&["--roles", "writer,reader", "--default-retention", "30d"])]
    });
}

#[test]
fn what_the_user_or_the_node_cannot_do_is_not_offered() {
    run_scenario("permissions", |siltlog| {
        ["t", "gone"].into_iter().for_each(|topic| siltlog.create_topic(topic, 1));
        siltlog.run_with_input(&["user", "add", "ann"], "ann").success();
        siltlog.run_with_input(&["user", "add", "root", "--admin"], "root").success();
        run(siltlog, "topic delete gone --yes");
        run(siltlog, "group reset g --topic t --to start --yes");
        run(siltlog, "acl add ann --topic t --allow read,write");
        run(siltlog, "acl add ann --topic gone --allow describe");
        run(siltlog, "acl add ann --group g --allow read");
        ["writer", "reader"].map(|role| siltlog.serve(&["--roles", role, "--auth"])).into()
    });
}

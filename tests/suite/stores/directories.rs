//! Tests the file permissions of a directory store.

use siltlog_rig::{Siltlog, Store};

use crate::BINARY;

/// A script that writes every kind of object, including a password verifier.
const WRITE_EVERYTHING: &str = "echo a-long-password | siltlog user add root --admin >&2
    echo x | siltlog produce t; siltlog compact --gc-grace 0s; echo y | siltlog produce t";

/// Runs `script`, and returns the distinct file modes in and below `folder`.
fn modes(store: &Store, script: &str, folder: &str) -> String {
    let script = format!("export SILTLOG_STORE=data/log; {script}\nfind {folder} -printf '%m\\n' | sort -u | xargs");
    Siltlog::new(BINARY, store).run_script(&script).success().lines().last().unwrap().to_owned()
}

#[test]
fn a_new_store_is_private_whatever_the_umask_and_an_export_is_not() {
    for first in ["siltlog init", "siltlog topic create other"] {
        let store = Store::directory();
        assert_eq!(modes(&store, &format!("umask 000; {first}; {WRITE_EVERYTHING}"), "data/log"), "600 700");
        assert_eq!(modes(&store, "true", "data -maxdepth 0"), "777");
        assert_eq!(modes(&store, "umask 022; siltlog export t --to lake", "lake"), "644 755");
    }
}

#[test]
fn a_directory_that_the_user_made_keeps_its_mode_and_is_shared_only_on_purpose() {
    for (mode, inside) in [("755", "600 700"), ("777", "600 700"), ("750", "640 750"), ("2775", "2770 660")] {
        let store = Store::directory();
        let script = format!("umask 022; mkdir -p data/log; chmod {mode} data/log; {WRITE_EVERYTHING}");
        assert_eq!(modes(&store, &script, "data/log -mindepth 1"), inside, "in a directory of mode {mode}");
        assert_eq!(modes(&store, "true", "data/log -maxdepth 0"), mode);
    }
}

#[test]
fn a_store_that_others_can_read_stays_readable_until_its_directory_is_closed() {
    let store = Store::directory();
    let open = "umask 022; siltlog topic create t; chmod -R go+rX . ";
    assert_eq!(modes(&store, &format!("{open}; {WRITE_EVERYTHING}"), "data/log"), "644 755");
    assert_eq!(modes(&store, "umask 022; chmod 700 data/log; siltlog topic create u", "data/log -perm 600"), "600");
}

#[test]
fn root_may_not_write_what_the_owner_of_a_private_store_could_not_read() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    // Only root can change the files' owner, and only root could write to them afterwards. So other users skip this
    // step.
    if siltlog.run_script("chown -R 12345 \"$SILTLOG_STORE\"").status.success() {
        siltlog.run(&["topic", "create", "u"]).assert_fails(1, "private to user 12345");
    }
    assert!(!siltlog.run(&["topic", "list"]).success().contains("\nu"));
}

//! Tests `siltlog user` and `siltlog acl`, the safe defaults of `serve`, and that secrets are never shown.

use serde_json::Value;
use siltlog_rig::{Siltlog, Store};

use super::{PASSWORD, SecuredStore, http_as, with_login};
use crate::BINARY;

#[test]
fn users_are_added_altered_and_deleted_and_mistakes_are_refused() {
    let secured = SecuredStore::new();
    let node = secured.serve(&[]);
    let run = |line: &str, input: &str| secured.siltlog.run_with_input(&Vec::from_iter(line.split(' ')), input);
    run("user add ann", "x").assert_fails(1, "already exists");
    run("user add a:b", "x").assert_fails(2, "no colon");
    run("user add bob", "").assert_fails(2, "on stdin");
    run("user add bob", "one\ntwo\n").assert_fails(2, "one line");
    run("user alter bob --admin true", "").assert_fails(1, "no user");
    run("user delete bob", "").assert_fails(1, "no user");

    let status = |password: &str| with_login(&node.http(), "ann", password).get("/v1/overview").status;
    assert_eq!(status(PASSWORD), 403);
    run("user alter ann --password --admin true", "\u{feff} new one \r\n").success();
    assert_eq!([status(" new one "), status(PASSWORD)], [200, 401]);
    assert!(secured.run("user list").lines().nth(1).unwrap().starts_with("ann   yes"));
}

#[test]
fn acls_are_added_listed_and_deleted_and_one_that_could_never_apply_is_refused() {
    let secured = SecuredStore::new();
    for (flags, cause) in [
        ("--topic t", "--allow or --deny"),
        ("--topic a*b --deny read", "no topic could match"),
        ("--group g --allow write", "write means nothing there"),
        ("--topic t --transactional-id x --allow read", "a transactional-id has write, describe"),
        ("--topic t --allow fly", "the operations are"),
        ("--topic t --deny read --host db.example", "an IP address"),
    ] {
        secured
            .siltlog
            .run(&Vec::from_iter(["acl", "add", "ann"].into_iter().chain(flags.split(' '))))
            .assert_fails(2, cause);
    }
    let listed = |flags: &str| {
        let acls: Vec<Value> = serde_json::from_str(&secured.run(&format!("acl list --json{flags}"))).unwrap();
        let show = |acl: &Value| ["operation", "name", "pattern"].map(|field| acl[field].as_str().unwrap()).join(" ");
        Vec::from_iter(acls.iter().map(show))
    };
    secured.run("acl add ann --topic t* --group * --allow read,write");
    secured.run("acl add ann --group g* --literal --deny DescribeConfigs");
    assert_eq!(listed(""), ["read t prefixed", "write t prefixed", "read * literal", "describe-configs g* literal"]);
    assert_eq!(listed(" ann --allow write"), ["write t prefixed"]);
    secured.siltlog.run(&["acl", "delete", "ann", "--topic", "t"]).assert_fails(1, "nothing was deleted");
    secured.run("acl delete ann --topic t* --allow read");
    assert_eq!(listed("").len(), 3);
    secured.run("user delete ann");
    assert_eq!(listed(""), [""; 0]);
}

#[test]
fn a_node_listens_beyond_loopback_without_authentication_only_if_told_to() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    // This address is reserved for documentation and no machine has it, so a node that passes the check fails to bind.
    let [kafka, http] = ["--kafka-listen", "--http-listen"].map(|flag| format!("{flag}=192.0.2.1:0"));
    let serve = |flags: &[&str]| siltlog.run(&[&["serve"], flags].concat());
    serve(&[&kafka]).assert_fails(2, "add --auth, or else --allow-anonymous");
    serve(&[&http, "--roles", "compactor"]).assert_fails(2, "add --auth, or else --allow-anonymous");
    serve(&[&kafka, "--allow-anonymous"]).assert_fails(1, "cannot listen");
    serve(&[&kafka, "--auth"]).assert_fails(1, "unencrypted");
    serve(&["--auth", "--allow-anonymous"]).assert_fails(2, "leave out one");
    serve(&["--auth", "--peer-listen", "127.0.0.1:0"]).assert_fails(1, "needs --peer-secret-file");
}

#[test]
fn no_secret_is_in_a_log_an_error_or_inspect_and_no_password_in_the_store() {
    let secured = SecuredStore::new();
    let node = secured.serve(&["--log", "debug", "--volume-commits", "1"]);
    http_as("root", &node).post("/v1/topics/t/records", "{}").ok();
    let mut shown = with_login(&node.http(), PASSWORD, "ann").get("/").body
        + &with_login(&node.http(), "ann", "rrect").get("/").body;
    for key in secured.store.list("manifest") {
        assert!(!String::from_utf8_lossy(&secured.store.read(&key)).contains("rrect"));
        shown += &secured.siltlog.run(&["inspect", &key]).stdout;
    }
    assert!(shown.contains("\"iterations\": 4096") && shown.contains("\"checkpoint\""));
    shown += &node.log();
    let keys = secured.siltlog.clone().with_env("AWS_ACCESS_KEY_ID", "id").with_env("AWS_SECRET_ACCESS_KEY", "rrect");
    for siltlog in [
        keys.clone().with_env("SILTLOG_STORE", "s3://id:rrect@bucket"),
        keys.with_env("SILTLOG_STORE", "s3://bucket").with_env("AWS_ENDPOINT_URL", "http://id:rrect@127.0.0.1:1"),
    ] {
        let refusal = siltlog.run(&["topic", "list"]).stderr;
        assert!(refusal.contains("has a login in it"), "{refusal}");
        shown += &(refusal + &siltlog.run(&["--help"]).stdout);
    }
    for secret in ["rrect", "salt", "stored_key", "server_key", "secret of some"] {
        assert!(!shown.contains(secret), "{secret} in {shown}");
    }
}

//! Tests credentials that change while a node is running, and the settings that Siltlog shares with the AWS tools.

use std::fs;

use siltlog_rig::{ACCESS_KEY, Certificates, SECRET_KEY, Siltlog, Store, Tool, skipped_without, wait_until};

use super::CustomMinio;
use crate::BINARY;
use crate::wire::{Wire, batch};

fn without_keys(store: &Store) -> Siltlog {
    Siltlog::new(BINARY, store).without_env("AWS_ACCESS_KEY_ID").without_env("AWS_SECRET_ACCESS_KEY")
}

#[test]
fn keys_that_are_rotated_in_their_file_are_used_once_the_old_ones_are_refused() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let store = Store::minio();
    let alias = format!("http://{ACCESS_KEY}:{SECRET_KEY}@{}", store.s3_address().unwrap());
    let admin = Siltlog::new(BINARY, &store).with_env("MC_HOST_minio", &alias);
    admin
        .run_script("mc admin user add minio old old-secret; mc admin policy attach minio readwrite --user old")
        .success();
    let write_keys = |id: &str, secret: &str| {
        store.scratch_file("keys", format!("[default]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\n"))
    };
    let node =
        without_keys(&store).with_env("AWS_SHARED_CREDENTIALS_FILE", &write_keys("old", "old-secret")).serve(&[]);
    node.http().post("/v1/topics/t/records", r#"{"value": "before"}"#).ok();

    write_keys(ACCESS_KEY, SECRET_KEY);
    admin.run_script("mc admin user remove minio old").success();

    node.http().post("/v1/topics/t/records", r#"{"value": "after"}"#).ok();
    assert_eq!(admin.run(&["consume", "t"]).success(), "before\nafter\n");
}

#[test]
fn a_renewal_that_hangs_delays_no_request_while_the_current_keys_are_valid() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    Siltlog::new(BINARY, &store).create_topic("t", 1);
    // Keys with four minutes left are due for renewal.
    let script = format!(
        r#"if [ -e hold ]; then touch renewing; fi
        while [ -e hold ]; do sleep 0.1; done
        printf '{{"Version": 1, "AccessKeyId": "{ACCESS_KEY}", "SecretAccessKey": "{SECRET_KEY}", "Expiration": "%s"}}' \
            "$(date -u -d '4 minutes' +%FT%TZ)""#
    );
    let profile = format!("[default]\ncredential_process = sh {}\n", store.scratch_file("keys.sh", script));
    let node = without_keys(&store).with_env("AWS_CONFIG_FILE", &store.scratch_file("config", profile)).serve(&[]);
    let hold = store.scratch_file("hold", "");
    wait_until("a renewal has begun", || store.scratch().join("renewing").exists());

    assert_eq!(Wire::connect(node.address()).produce("t", batch("meanwhile")).error_code, 0);

    assert!(!node.log().contains("cannot renew"), "the write waited until the renewal timed out");
    fs::remove_file(hold).unwrap();
}

#[test]
fn the_keys_of_a_profile_from_aws_login_come_from_the_aws_cli() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let profile = "[profile work]\nlogin_session = arn:aws:iam::123456789012:user/someone\n";
    let cli = format!(
        r#"#!/bin/sh
        [ "$AWS_PROFILE $*" = "work configure export-credentials --format process" ] || exit 1
        echo '{{"Version": 1, "AccessKeyId": "{ACCESS_KEY}", "SecretAccessKey": "{SECRET_KEY}"}}'"#
    );
    store.scratch_file("aws.sh", cli);
    let siltlog = without_keys(&store)
        .with_env("AWS_CONFIG_FILE", &store.scratch_file("config", profile))
        .with_env("AWS_PROFILE", "work");

    let script = "install -D aws.sh bin/aws; PATH=$PWD/bin:$PATH; echo one | siltlog produce t; siltlog consume t";

    assert_eq!(siltlog.run_script(script).success(), "one\n");
}

#[test]
fn an_endpoint_is_trusted_if_its_authority_is_in_the_ca_bundle() {
    if skipped_without(&[Tool::Minio, Tool::Curl]) {
        return;
    }
    let certificates = Certificates::issue();
    let [authority, certificate, key] = ["authority.pem", "node.pem", "node.key"].map(|name| certificates.path(name));
    let install =
        format!("mkdir certs; cp {authority} certs; cp {certificate} certs/public.crt; cp {key} certs/private.key");
    let minio = CustomMinio::start("drive", &[], &install);
    let with = |name: &str, value: &str| minio.siltlog.clone().with_env(name, value);

    with("AWS_CA_BUNDLE", &authority).run(&["init", "--create-bucket"]).success();

    minio.siltlog.run_script(&format!("printf '[default]\\nca_bundle = {authority}\\n' >config")).success();
    with("AWS_CONFIG_FILE", "config").create_topic("t", 1);
    minio.siltlog.run(&["topic", "list"]).assert_fails(1, "certificate");
    with("AWS_CA_BUNDLE", &key).run(&["topic", "list"]).assert_fails(1, "holds no certificate");
}

//! Tests buckets that are overloaded, in another region, versioned, not yet created, or strict about uploads.

use base64::prelude::*;
use rand::prelude::*;
use siltlog_rig::{
    ACCESS_KEY, Fault, Faults, MultipartStep, Process, Proxy, RequestKind, SECRET_KEY, Siltlog, Store, Tool,
    skipped_without,
};

use super::{CustomMinio, spawn_node};
use crate::BINARY;

#[test]
fn an_export_keeps_every_file_when_the_store_acknowledges_copies_that_it_does_not_make() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    let days =
        String::from_iter((0..12).map(|day| format!("{{\"timestamp\":{},\"value\":\"v\"}}\n", day * 86_400_000)));
    siltlog.run_with_input(&["produce", "t", "--format", "json"], days).success();
    store.proxy().inject(Faults { lose_copies: 0.5, ..Faults::default() });

    let lake = store.sibling("lake");
    siltlog.run(&["export", "t", "--to", lake.url()]).success();
    // This run rewrites existing files, so a lost copy leaves the old file under the same key.
    siltlog.run_with_input(&["produce", "t", "--format", "json"], r#"{"timestamp":0,"value":{"a":1}}"#).success();
    let rewritten = siltlog.run(&["export", "t", "--to", lake.url()]);

    assert!(store.proxy().fault_count(Fault::CopyLost) > 0);
    rewritten.assert_fails(0, "rewrote 12 earlier files");
    assert_eq!(lake.list("").iter().filter(|key| key.starts_with("date=")).count(), 13);
    assert_eq!(lake.list("_siltlog/staged"), [""; 0]);
}

#[test]
fn a_listing_resumes_from_the_page_that_failed() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let (siltlog, proxy) = (Siltlog::new(BINARY, &store), store.proxy());
    siltlog.create_topic("t", 1);
    (0..1000).for_each(|number| store.write(&format!("other/{number}"), "x"));
    proxy.inject(Faults { refuse_later_pages: true, ..Faults::default() });
    let mut cost = Process::spawn(&mut siltlog.command(&["cost", "--json"]));
    cost.wait_for("the second page has failed twice", |_| (proxy.fault_count(Fault::Refused) >= 2).then_some(()));
    proxy.clear_faults();

    let report: serde_json::Value = serde_json::from_str(&cost.finish().success()).unwrap();

    assert_eq!(report["total"]["objects"], store.list("").len());
    let first_pages = proxy.requests().into_iter().filter(|request| request.query.ends_with("prefix=logs%2Fmain%2F"));
    assert_eq!(first_pages.filter(|request| !request.query.contains("continuation-token")).count(), 1);
}

#[test]
fn a_start_up_and_a_command_wait_for_a_store_that_says_to_slow_down() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    siltlog.create_topic("t", 1);
    let proxies = [(); 2].map(|()| store.another_proxy());
    proxies.iter().for_each(|proxy| proxy.inject(Faults { slow_down: true, ..Faults::default() }));
    let mut node = spawn_node(&siltlog.through_proxy(&proxies[0]), &[]);
    let mut verify = Process::spawn(&mut siltlog.through_proxy(&proxies[1]).command(&["verify"]));

    for (process, proxy) in [&mut node, &mut verify].into_iter().zip(&proxies) {
        // The pauses between this many tries add up to about six seconds.
        process.wait_for("it has kept trying", |_| (proxy.fault_count(Fault::Refused) >= 15).then_some(()));
    }
    proxies.iter().for_each(Proxy::clear_faults);

    assert!(node.wait_for_line(0).starts_with("kafka listening"));
    verify.finish().success();
}

#[test]
fn a_bucket_in_another_region_is_followed_there() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store);
    store.proxy().inject(Faults { region: Some("eu-west-1"), ..Faults::default() });
    siltlog.run(&["init"]).success();
    siltlog.run_with_input(&["produce", "t"], "one\n").success();
    store.proxy().clear();

    assert_eq!(siltlog.run(&["consume", "t"]).success(), "one\n");

    assert_eq!(store.proxy().fault_count(Fault::Redirected), 1);
}

#[test]
fn a_bucket_that_demands_an_encryption_header_and_a_checksum_gets_them() {
    if skipped_without(&[Tool::Minio, Tool::Curl, Tool::Mc]) {
        return;
    }
    let master_key = format!("key:{}", BASE64_STANDARD.encode([7; 32]));
    let minio = CustomMinio::start("drive", &[("MINIO_KMS_SECRET_KEY", &master_key)], "true");
    let proxy = Proxy::start(&minio.address);
    let siltlog = minio.siltlog.through_proxy(&proxy);
    siltlog.run_script("mc mb --with-lock minio/bucket").success();
    proxy.inject(Faults { require_encryption: true, require_checksum: true, ..Faults::default() });
    siltlog.run(&["topic", "create", "t"]).assert_fails(1, "is the bucket's default");
    siltlog.run_script("mc encrypt set sse-kms key minio/bucket").success();
    let mut bytes = vec![0; 9 << 20];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    let line = |chunk| format!("{{\"timestamp\":0,\"value_base64\":\"{}\"}}\n", BASE64_STANDARD.encode(chunk));
    let records = String::from_iter(bytes.chunks(100_000).map(line));

    siltlog.run(&["init"]).success();
    siltlog.run_with_input(&["produce", "t", "--format", "json"], records).success();
    proxy.clear();
    siltlog.run(&["export", "t", "--to", "s3://bucket/lake", "--memory", "64MiB"]).success();

    assert!(proxy.requests().iter().any(|request| request.multipart == Some(MultipartStep::Complete)));
    assert!(proxy.fault_count(Fault::Denied) > 0 && proxy.fault_count(Fault::NoChecksum) > 0);
    assert_eq!(siltlog.run_script("mc find minio/bucket/lake --name 'part-*.parquet' | wc -l").success(), "1\n");
    siltlog.run(&["verify", "--deep"]).success();
}

#[test]
fn with_versions_the_collector_does_not_list_past_the_commits_that_it_has_deleted() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let store = Store::proxied();
    let alias = format!("http://{ACCESS_KEY}:{SECRET_KEY}@{}", store.s3_address().unwrap());
    let siltlog = Siltlog::new(BINARY, &store).with_env("MC_HOST_minio", &alias);
    siltlog.run_script("mc version enable minio/bucket").success();
    // The first `compact` seals and begins a cycle of garbage collection, and the second finishes the cycle.
    let cycle = "echo x | siltlog produce t; siltlog compact --gc-grace 1ms; siltlog compact --gc-grace 1ms";
    siltlog.run_script(&[cycle; 2].join("; ")).success();
    store.proxy().clear();

    siltlog.run_script(cycle).success();

    let requests = store.proxy().requests();
    let listings =
        requests.iter().filter(|request| request.kind == RequestKind::List && request.query.contains("commits"));
    for listing in listings {
        assert!(listing.query.contains("start-after") && !listing.query.contains("0000000000"), "{listing:?}");
    }
    let retired = store.list("manifest/retired");
    assert_eq!(retired.len(), 3);
    for marker in retired {
        assert_eq!(store.list(&marker.replace("retired", "commits")), [""; 0]);
    }
}

#[test]
fn a_reader_that_is_waiting_is_alive_and_not_ready() {
    let (store, address) = (Store::directory(), siltlog_rig::unused_address());
    let flags = ["serve", "--roles", "reader", "--kafka-listen", "127.0.0.1:0", "--http-listen", &address];
    let mut reader = siltlog_rig::Process::spawn(&mut Siltlog::new(BINARY, &store).command(&flags));
    reader.wait_for("it says so", |reader| reader.stderr().contains("waiting until the store").then_some(()));
    let http = siltlog_rig::Http::new(&address);
    assert_eq!([http.get("/healthz").status, http.get("/readyz").status], [200, 503]);
}

#[test]
fn a_reader_waits_for_its_directory_or_bucket_and_then_for_the_log_in_it() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let store = Store::minio();
    for (url, init) in
        [("later", &["init"][..]), (store.url(), &["init"]), ("s3://later/log", &["init", "--create-bucket"])]
    {
        let siltlog = Siltlog::new(BINARY, &store).with_env("SILTLOG_STORE", url);
        let [mut waiting, mut stopped] = [(); 2].map(|()| spawn_node(&siltlog, &["--roles", "reader"]));
        for reader in [&mut waiting, &mut stopped] {
            reader.wait_for("it says so", |reader| reader.stderr().contains("waiting until the store").then_some(()));
        }
        assert!(stopped.terminate().success());

        siltlog.run(init).success();

        assert!(waiting.wait_for_line(0).starts_with("kafka listening"));
    }
}

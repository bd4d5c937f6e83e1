//! Runs each role on MinIO, as a user who has only the IAM policy that `init` prints for that role.

use rand::prelude::*;
use siltlog_rig::{MultipartStep, Process, Siltlog, Store, Tool, heavy_test_lock, skipped_without, wait_until};

use super::{parse, with_mc};
use crate::wire::{Wire, batch};

/// Creates a MinIO user with the role's policy, and returns a `siltlog` that has this user's credentials.
fn as_role(root: &Siltlog, role: &str) -> Siltlog {
    let script = format!(
        "siltlog init --policy {role} >{role}.json
        mc admin user add minio {role} secret-of-{role}
        mc admin policy create minio {role} {role}.json
        mc admin policy attach minio {role} --user {role}"
    );
    root.run_script(&script).success();
    let host = root.run_script("echo -n ${AWS_ENDPOINT_URL#http://}").success();
    let secret = format!("secret-of-{role}");
    let user = root.clone().with_env("AWS_ACCESS_KEY_ID", role).with_env("AWS_SECRET_ACCESS_KEY", &secret);
    user.with_env("MC_HOST_minio", &format!("http://{role}:{secret}@{host}"))
}

#[test]
fn each_role_does_all_its_work_under_its_policy() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let _turn = heavy_test_lock();
    let store = Store::proxied();
    let [init, reader, writer, compactor] =
        ["init", "reader", "writer", "compactor"].map(|role| as_role(&with_mc(&store), role));
    store.proxy().clear();
    let report = init.run(&["init"]).success();
    assert!(report.contains("created cluster") && !report.contains(" warning "), "{report}");

    writer.create_topic("t", 1);
    let mut nodes =
        [writer.serve(&["--roles", "writer", "--volume-commits", "2"]), reader.serve(&["--roles", "reader"])];
    let mut wire = Wire::connect(nodes[0].address());
    (0..5).for_each(|_| assert_eq!(wire.produce("t", batch("small")).error_code, 0));
    let mut rng = StdRng::seed_from_u64(1);
    let mut random_lines = |count| {
        let line = |_| Vec::from_iter((0..100_000).map(|_| rng.random_range(32..=255u8)).chain([b'\n']));
        Vec::from_iter((0..count).map(line)).concat()
    };
    // This is too much to be inlined in a commit, and its sealed segment needs a multipart upload.
    writer.run_with_input(&["produce", "large"], random_lines(400)).success();
    assert_eq!(Wire::connect(nodes[1].address()).fetch("t", 0).high_watermark, 5);

    // A command that always loses the race for a slot uses the inbox.
    assert!(nodes[0].terminate().success());
    assert!(!store.list("manifest/checkpoints").is_empty());
    nodes[0] = writer.serve(&["--roles", "writer"]);
    let mut wire = Wire::connect(nodes[0].address());
    store.proxy().model_s3(1);
    let has_put = |folder: &str| {
        store.proxy().requests().iter().any(|request| request.key.starts_with(folder) && request.bytes > 0)
    };
    let slow = store.another_proxy();
    slow.model_slow_s3(1, 5);
    let mut late = Process::spawn(&mut writer.through_proxy(&slow).command(&["topic", "create", "late"]));
    wait_until("the command has committed", || wire.produce("t", batch("small")).error_code == 0 && !late.is_running());
    late.finish().success();
    assert!(has_put("manifest/inbox/"));

    let fast = store.another_proxy();
    let compactor = compactor.through_proxy(&fast);
    writer.run(&["topic", "alter", "t", "-c", "siltlog.storage.class=REDUCED_REDUNDANCY"]).success();
    assert!(nodes.iter_mut().all(|node| node.terminate().success()));
    // With a storage class set, each round makes a finished segment, and eight of those fill a page.
    for _ in 0..9 {
        writer.through_proxy(&fast).run_with_input(&["produce", "t"], random_lines(2)).success();
        compactor.run(&["compact", "--gc-grace", "0s"]).success();
    }
    assert!(!store.list("manifest/pages").is_empty());
    assert!(fast.requests().iter().any(|request| request.multipart == Some(MultipartStep::Complete)));
    // A compactor leaves an object like this if it is killed during a multipart upload.
    store.write(&format!("uploads/segments/0000000000-{:032x}", 1), "gone");
    let mut node = compactor.serve_compactor(&["--compact-interval", "100ms", "--gc-grace", "0s"]);
    node.wait_for("it has aborted the upload", |_| store.list("uploads").is_empty().then_some(()));
    assert!(node.terminate().success());
    assert!(!store.list("manifest/retired").is_empty() && !store.list("manifest/spares").is_empty());

    let reads =
        "siltlog verify --deep; siltlog cost; siltlog group list; siltlog export t --to parquet; siltlog inspect";
    reader.through_proxy(&fast).run_script(reads).success();
    assert_eq!(reader.through_proxy(&fast).run_script("siltlog consume large | wc -l").success(), "400\n");
    let requests = [store.proxy(), &slow, &fast].into_iter().flat_map(|proxy| proxy.requests());
    assert_eq!(
        Vec::from_iter(requests.filter(|request| request.status == Some(403)).map(|request| request.key)),
        [""; 0]
    );
    let left = store.list("probe");
    assert!(left.iter().all(|key| key.starts_with("probe/passed-")), "a denied delete is answered with 200: {left:?}");
}

#[test]
fn a_reader_changes_nothing_a_writer_deletes_no_record_and_no_role_leaves_the_prefix() {
    if skipped_without(&[Tool::Minio, Tool::Mc]) {
        return;
    }
    let store = Store::minio();
    let root = with_mc(&store);
    let script =
        "echo x | siltlog produce t; siltlog compact --gc-grace 0s; echo x >x; mc cp x minio/bucket/logs/main-2/x";
    root.run_script(script).success();
    let [reader, writer, compactor] = ["reader", "writer", "compactor"].map(|role| as_role(&root, role));
    let (objects, log) = (store.sizes(""), "minio/bucket/logs/main");

    reader.run_with_input(&["produce", "t"], "y").assert_fails(1, "AccessDenied");
    reader.serve_until_refused(&["--roles", "writer"]).assert_fails(1, "siltlog init");
    let report = parse(reader.run(&["init", "--json"]).stdout)["checks"].to_string();
    for action in ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload", "s3:GetLifecycleConfiguration"] {
        assert!(report.contains(&format!("lack {action}")), "{action} in {report}");
    }
    let [segment, commit, marker] =
        ["segments", "manifest/checkpoints", "manifest/retired"].map(|at| store.list(at).remove(0));
    for (user, command) in [
        (&reader, format!("cp x {log}/segments/new")),
        (&reader, format!("cp x {log}/manifest/inbox/new")),
        (&reader, format!("rm {log}/{segment}")),
        (&writer, format!("rm {log}/{segment}")),
        (&writer, format!("rm {log}/{commit}")),
        (&compactor, format!("rm {log}/{marker}")),
        (&compactor, format!("cat {log}-2/x")),
        (&compactor, format!("cp x {log}-2/segments/new")),
    ] {
        assert_denied(user, &command);
    }
    // A backup with a reader's rights goes on without a pin, and a writer's rights are enough for one.
    let unpinned = reader.run(&["backup", "--to", "backup"]);
    assert!(unpinned.status.success() && unpinned.stderr.contains("as with --read-only"), "{unpinned:?}");
    assert_eq!(store.sizes(""), objects);
    let pinned = writer.run(&["backup", "--to", "backup"]);
    assert!(pinned.status.success() && !pinned.stderr.contains("warning"), "{pinned:?}");
    assert_ne!(store.sizes(""), objects);
}

#[test]
fn a_compactor_keeps_tables_that_an_analyst_can_read_without_reading_the_log() {
    if skipped_without(&[Tool::Minio, Tool::Mc, Tool::Engines]) {
        return;
    }
    let store = Store::proxied();
    let root = with_mc(&store);
    root.run_script(r#"echo 'a:{"n": 1}' | siltlog produce t -K :; siltlog compact --gc-grace 0s; echo x >x"#)
        .success();
    let [analyst, reader, writer, compactor] =
        ["analyst", "reader", "writer", "compactor"].map(|role| as_role(&root, role));
    store.proxy().clear();
    writer.run(&["table", "create", "t", "--upsert", "--keep-snapshots", "0s", "--no-sync"]).success();
    let script = r#"siltlog table create t --name gone; siltlog table delete gone --yes
        for n in 2 3; do echo "a:{\"n\": $n}" | siltlog produce t -K :; siltlog compact; done
        siltlog table rebuild t --yes"#;
    compactor.run_script(script).success();
    assert!(store.list("tables/gone").iter().all(|key| !key.ends_with(".parquet")));
    let table = parse(reader.run(&["table", "describe", "t", "--json"]).success());
    assert!(table["rows"] == 1 && table["problem"].is_null(), "{table}");

    let query = "import os, sys; from pyiceberg.table import StaticTable
settings = {'s3.endpoint': os.environ['AWS_ENDPOINT_URL'], 's3.region': os.environ['AWS_REGION']}
table = StaticTable.from_metadata(sys.argv[1], settings)
print(table.scan().to_arrow()['n'].to_pylist())";
    let (python, location) = (Tool::Engines.home().join("bin/python"), table["location"].as_str().unwrap());
    assert_eq!(
        Process::run(&mut analyst.program(python.to_str().unwrap(), &["-c", query, location]), []).success(),
        "[3]\n"
    );
    let denied = store.proxy().requests().into_iter().filter(|request| request.status == Some(403));
    assert_eq!(Vec::from_iter(denied.map(|request| request.key)), [""; 0]);

    analyst.run(&["consume", "t"]).assert_fails(1, "AccessDenied");
    store.write("tables/gone/retired/0000000000", "");
    let (objects, log) = (store.sizes(""), "minio/bucket/logs/main");
    let [segment, commit, file] = ["segments", "manifest/commits", "tables/t/data"].map(|at| store.list(at).remove(0));
    for (user, command) in [
        (&analyst, format!("cat {log}/{segment}")),
        (&analyst, format!("cat {log}/{commit}")),
        (&analyst, format!("cp x {log}/tables/t/new")),
        (&analyst, format!("rm {log}/{file}")),
        (&writer, format!("rm {log}/{file}")),
        (&compactor, format!("rm {log}/tables/gone/retired/0000000000")),
    ] {
        assert_denied(user, &command);
    }
    assert_eq!(store.sizes(""), objects);
}

#[track_caller]
fn assert_denied(user: &Siltlog, mc_command: &str) {
    let outcome = user.run_script(&format!("mc {mc_command}"));
    let is_denied = ["Access Denied", "Insufficient permissions"].iter().any(|words| outcome.stderr.contains(words));
    assert!(!outcome.status.success() && is_denied, "{outcome:?}");
}

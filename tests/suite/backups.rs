//! Tests `siltlog backup` and `siltlog restore`.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rand::prelude::*;
use serde_json::{Value, json};
use siltlog_rig::{Process, Siltlog, Store, Tool, heavy_test_lock, repository, skipped_without, wait_until};

use crate::BINARY;
use crate::wire::{Wire, batch};

fn run_json(siltlog: &Siltlog, args: &[&str]) -> Value {
    siltlog.run(&[args, &["--json"]].concat()).success().parse().unwrap()
}

/// Lines that do not compress.
fn random_lines(count: usize, line_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; count * line_bytes];
    StdRng::seed_from_u64(1).fill_bytes(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte = (*byte).max(32));
    bytes.chunks_mut(line_bytes).for_each(|line| line[line_bytes - 1] = b'\n');
    bytes
}

#[test]
fn backups_that_are_killed_under_load_leave_whole_points_in_a_directory() {
    kill_backups_under_load(&Store::directory(), 6);
}

#[test]
fn backups_that_are_killed_under_load_leave_whole_points_on_minio() {
    if !skipped_without(&[Tool::Minio]) {
        kill_backups_under_load(&Store::minio(), 6);
    }
}

#[test]
#[ignore = "takes minutes"]
fn many_backups_that_are_killed_under_load_leave_whole_points() {
    kill_backups_under_load(&Store::directory(), 60);
    if !skipped_without(&[Tool::Minio]) {
        kill_backups_under_load(&Store::minio(), 60);
    }
}

/// Every third run finishes, and the others are killed at random. A third of them all have no pin.
fn kill_backups_under_load(store: &Store, runs: usize) {
    let _turn = heavy_test_lock();
    let (siltlog, backup) = (Siltlog::new(BINARY, store), store.sibling("backup"));
    siltlog.create_topic("t", 1);
    let node = siltlog.serve(&["--roles", "writer", "--volume-commits", "20", "--flush-interval", "20ms"]);
    let _compactor = siltlog.serve_compactor(&["--compact-interval", "200ms", "--gc-grace", "0s"]);
    let acknowledged = AtomicI64::new(0);
    let list = || {
        let listed = siltlog.run(&["restore", "--from", backup.url(), "--list", "--json"]).success();
        let points: Vec<Value> = serde_json::from_str(&listed).unwrap();
        Vec::from_iter(points.iter().map(|point| point["point"].to_string()))
    };
    let back_up = || {
        // For each point, how many records had been acknowledged when its run began.
        let (mut promised, mut rng, mut full_duration) = (BTreeMap::new(), StdRng::seed_from_u64(1), Duration::ZERO);
        for number in 0..runs {
            let wanted = acknowledged.load(SeqCst) + 10;
            wait_until("more has been stored", || acknowledged.load(SeqCst) >= wanted);
            let mut command = siltlog.command(&["backup", "--to", backup.url(), "--keep-last", "10"]);
            command.args((rng.random_range(0..3) == 0).then_some("--read-only"));
            let (before, mut process, began) =
                (acknowledged.load(SeqCst), Process::spawn(&mut command), Instant::now());
            if number % 3 == 0 {
                process.finish().success();
                full_duration = began.elapsed();
            } else {
                let end = full_duration.mul_f64(rng.random());
                wait_until("its time is up", || began.elapsed() >= end);
                process.kill();
            }
            // Each point is restored once, when it is new. The last check shows that later runs have left it whole.
            for point in list() {
                promised.entry(point.clone()).or_insert_with(|| {
                    let to = format!("restored-{point}");
                    siltlog.run(&["restore", "--from", backup.url(), "--point", &point, "--store", &to]).success();
                    siltlog.run(&["verify", "--deep", "--store", &to]).success();
                    let values = siltlog.run(&["consume", "t", "--store", &to]).success();
                    assert!(values.lines().count() as i64 >= before, "point {point} lacks acknowledged records");
                    assert!(values.lines().zip(0..).all(|(line, number)| line == number.to_string()));
                    before
                });
            }
        }
        assert!(promised.len() >= runs / 3);
        siltlog.run(&["restore", "--from", backup.url(), "--check"]).success();
        wait_until("the collector has been at work", || {
            siltlog.run(&["backup", "--to", backup.url()]).success();
            !store.list("manifest/retired").is_empty()
        });
    };
    std::thread::scope(|scope| {
        let backups = scope.spawn(back_up);
        let mut wire = Wire::connect(node.address());
        while !backups.is_finished() {
            let answer = wire.produce("t", batch(&acknowledged.load(SeqCst).to_string()));
            // A compactor with no grace period can make an outcome unknown, and then the end offset tells.
            let end_offset =
                if answer.error_code == 0 { answer.base_offset + 1 } else { wire.list_offset("t", -1).offset };
            acknowledged.fetch_max(end_offset, SeqCst);
        }
    });
}

#[test]
fn a_store_with_large_segments_moves_from_a_directory_through_a_bucket_to_a_bucket_in_spite_of_kills() {
    if skipped_without(&[Tool::Minio]) {
        return;
    }
    let _turn = heavy_test_lock();
    let store = Store::minio();
    let (siltlog, backup, lines) = (Siltlog::new(BINARY, &store), store.sibling("backup"), random_lines(300, 100_000));
    siltlog.run(&["topic", "create", "t", "-c", "siltlog.repack=false", "--store", "old"]).success();
    siltlog.run_with_input(&["produce", "t", "--store", "old"], lines).success();
    siltlog.run(&["compact", "--gc-grace", "0s", "--store", "old"]).success();
    for (args, to) in [
        (&["backup", "--store", "old", "--to", backup.url()][..], &backup),
        (&["restore", "--from", backup.url()], &store),
    ] {
        let mut process = Process::spawn(&mut siltlog.command(args));
        wait_until("an upload has begun", || !to.list("uploads").is_empty() || !process.is_running());
        process.kill();
        // The command may have been quicker than the kill.
        if !(to.url() == store.url() && siltlog.run(&["verify"]).status.success()) {
            siltlog.run(args).success();
            assert_eq!((store.unfinished_uploads(), to.list("uploads").len()), (0, 0));
        }
    }
    siltlog.run_script("siltlog verify --deep; cmp <(siltlog consume t) <(siltlog consume t --store old)").success();
}

#[test]
fn a_restored_store_has_a_new_identity_and_serves_its_groups_users_and_tables() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = format!(
        "cp -R '{}' old; export SILTLOG_STORE=old
        siltlog table sync; siltlog topic trim orders --before 4 --partition 0 --yes
        siltlog table create accounts --name outside --to \"$PWD/lake\"; siltlog table sync
        siltlog backup --to backup",
        repository("tests/fixtures/format-2/collected")
    );
    siltlog.run_script(&script).success();
    let restored = siltlog.run(&["restore", "--from", "backup"]);
    assert!(restored.stderr.contains("copy tables/orders from the old store"), "{restored:?}");
    let inspect = |store| siltlog.run(&["inspect", "--store", store]).success().parse::<Value>().unwrap();
    let (old, new) = (inspect("old"), inspect(store.url()));
    assert!(new["cluster_id"].is_string() && new["cluster_id"] != old["cluster_id"], "{new}");
    assert_eq!(new["writers"], json!([]));
    assert_eq!(run_json(&siltlog, &["group", "describe", "billing"])["members"], 0);

    // The table of `accounts` is built again, that of `orders` is carried over, and the original's is left alone.
    let script =
        "cp -R lake lake-before; mkdir \"$SILTLOG_STORE/tables\"; cp -R old/tables/orders \"$SILTLOG_STORE/tables\"
        echo c:new | siltlog produce accounts -K :; siltlog table sync || true; diff -r lake lake-before";
    siltlog.run_script(script).success();
    let table = |name, store| run_json(&siltlog, &["table", "describe", name, "--store", store]);
    assert_eq!(table("orders", store.url())["rows"], table("orders", "old")["rows"]);
    assert_eq!(table("accounts", store.url())["rows"], table("accounts", "old")["rows"].as_u64().unwrap() + 1);
    assert!(table("outside", store.url())["problem"].as_str().unwrap().contains("--keep-files"));

    let node = siltlog.serve(&[]);
    assert_eq!(Wire::connect(node.address()).produce("orders", batch("new")).error_code, 0);
    siltlog.run(&["backup", "--to", "backup"]).assert_fails(1, "is a backup of cluster");
}

#[test]
fn an_export_goes_on_after_a_move_and_is_refused_if_the_point_lacks_its_records() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = "echo a | siltlog produce t; siltlog backup --to backup
        echo b | siltlog produce t; siltlog export t --to lake; siltlog backup --to backup
        for point in 1 2; do
          siltlog restore --from backup --point $point --store from-$point
          printf 'c\\nd\\n' | siltlog produce t --store from-$point; siltlog compact --gc-grace 0s --store from-$point
        done";
    siltlog.run_script(script).success();
    siltlog.run(&["export", "t", "--to", "lake", "--store", "from-1"]).assert_fails(1, "offset 1");
    assert_eq!(run_json(&siltlog, &["export", "t", "--to", "lake", "--store", "from-2"])["records"], 2);
}

#[test]
fn points_are_chosen_by_time_or_number_and_dropped_by_the_policy() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = "for n in 1 2 3; do echo $n | siltlog produce t; siltlog backup --to backup; done";
    siltlog.run_script(script).success();
    assert_eq!(store.scratch().join("backup").metadata().unwrap().permissions().mode() & 0o777, 0o700);
    let listed = siltlog.run(&["restore", "--from", "backup", "--list"]).success();
    let second = listed.lines().nth(2).unwrap().split_whitespace().nth(1).unwrap();
    for (flags, values) in
        [(format!("--at {second}"), "1\n2\n"), ("--point 1".into(), "1\n"), ("--at -0s".into(), "1\n2\n3\n")]
    {
        let script =
            format!("rm -rf new; siltlog restore --from backup {flags} --store new; siltlog consume t --store new");
        assert_eq!(siltlog.run_script(&script).success(), values);
    }
    siltlog.run(&["restore", "--from", "backup", "--at", "-1d", "--store", "other"]).assert_fails(1, "no point from");
    siltlog.run(&["restore", "--from", "backup", "--at", "2", "--store", "other"]).assert_fails(2, "--point");

    let keep_one = ["backup", "--to", "backup", "--keep-last", "1", "--keep-daily", "0", "--keep-weekly", "0"];
    let report = run_json(&siltlog, &keep_one);
    assert_eq!(["point", "copied_objects", "kept_points", "dropped_points"].map(|name| &report[name]), [4, 0, 1, 3]);
    siltlog.run(&["restore", "--from", "backup", "--point", "1", "--store", "other"]).assert_fails(1, "no point 1");
    assert!(!store.scratch().join("other").exists());

    siltlog.run(&["backup", "--forget", "--to", "elsewhere"]).assert_fails(1, "/backup");
    siltlog.run(&["backup", "--forget", "--to", "backup"]).success();
    siltlog.run(&["backup", "--forget", "--to", "backup"]).assert_fails(1, "it lists none");
}

#[test]
fn a_wrong_place_is_refused_and_left_as_it_is() {
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let script = r#"echo a | siltlog produce t; cp -R "$SILTLOG_STORE" stale; echo b | siltlog produce t
        siltlog backup --to backup; siltlog restore --from backup --prepare --store unfinished
        siltlog init --store other; siltlog backup --store other --to others; mkdir photos; echo x >photos/1.jpg"#;
    siltlog.run_script(script).success();
    let files = || ["backup", "others", "other", "photos", "unfinished"].map(|name| store.sibling(name).sizes(""));
    let (before, inside) = (files(), format!("{}/backup", store.url()));
    for (command, why) in [
        ("backup --to other", "is a store, not a backup"),
        ("backup --to unfinished", "is a store, not a backup"),
        ("backup --to others", "is a backup of cluster"),
        ("backup --to photos", "it has 1.jpg"),
        (&format!("backup --to {inside}"), "inside the store"),
        ("backup --to backup --store stale", "has commits that this store lacks"),
        ("backup --to new --store nowhere", "no Siltlog store"),
        ("restore --from other --store new", "is a store, not a backup"),
        ("restore --from nowhere --store new", "there is no backup"),
        ("restore --from photos --store new", "there is no backup"),
        ("restore --from backup --store other", "is not empty"),
        ("restore --from backup --store others", "is a backup"),
        ("restore --from backup --store backup/new", "inside the backup"),
        ("restore --from others --store unfinished", "of another cluster"),
        ("topic create t --store backup", "is a backup, not a store"),
        ("verify --drop-damaged --yes --store backup", "is a backup, not a store"),
        ("consume t --store backup", "is a backup, not a store"),
        ("topic create t --store unfinished", "has not finished"),
    ] {
        siltlog.run(&Vec::from_iter(command.split(' '))).assert_fails(1, why);
    }
    assert!(!siltlog.run(&["init", "--store", "backup"]).status.success());
    for roles in ["writer", "reader"] {
        Siltlog::new(BINARY, &store.sibling("backup"))
            .serve_until_refused(&["--roles", roles])
            .assert_fails(1, "is a backup, not a store");
    }
    assert_eq!(files(), before);
    assert_eq!(
        siltlog.run_script("ls -A backup; test ! -e new").success(),
        "catalogs\nobjects\npoints\nprobe\nsiltlog-backup\n"
    );
}

#[test]
fn damage_fails_a_backup_and_is_repaired_from_an_earlier_one() {
    let store = Store::directory();
    let (siltlog, backup) = (Siltlog::new(BINARY, &store), store.sibling("backup"));
    let script = "echo a | siltlog produce t; siltlog compact --gc-grace 0s; echo b | siltlog produce t";
    siltlog.run_script(script).success();
    let [segment, commit] = ["segments", "manifest/commits"].map(|folder| store.list(folder).pop().unwrap());
    siltlog.run(&["backup", "--to", "backup"]).success();
    store.flip_byte(&segment, 0);
    siltlog.run(&["backup", "--to", "second"]).assert_fails(1, &format!("{segment} is damaged"));
    siltlog.run(&["restore", "--from", "second", "--list"]).assert_fails(1, "no run");

    // The store does not open without this commit, which hides the damaged segment at first.
    store.delete(&commit);
    let report = run_json(&siltlog, &["restore", "--from", "backup", "--damaged"]);
    assert_eq!(report, json!({"ok": true, "restored": [commit, segment], "damaged": []}));
    assert_eq!(siltlog.run(&["consume", "t"]).success(), "a\nb\n");

    let copy = backup.list("objects").pop().unwrap();
    backup.flip_byte(&copy, 0);
    siltlog.run(&["restore", "--from", "backup", "--check"]).assert_fails(1, &copy);
    siltlog.run(&["restore", "--from", "backup", "--store", "new"]).assert_fails(1, &copy);
    store.delete(&segment);
    siltlog.run(&["restore", "--from", "backup", "--damaged"]).assert_fails(1, "no intact copy");
}
